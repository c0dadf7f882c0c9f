"""Time the examples beside PyTorch's operators and torch.compile, as `warploom bench` would.

Each contender is captured as a graph that walks sets of inputs too large for L2 together. Its
results are poisoned, replayed and compared with float64, and those that were right are then timed
in turns. The exit status is 1 if an example fails or is wrong, and 77 without a GPU.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import warploom as wl
from warploom import bench
from warploom.bench.experiment import L2_MULTIPLE, REST_SECONDS, SHORTEST_REPLAY
from warploom.bench.gpu import Gpu, open_gpu
from warploom.errors import ArgumentError, NoDeviceError, WarploomError
from warploom.jit import Kernel
from warploom.kernels.accuracy import TOLERANCES

if TYPE_CHECKING:
    from benchmark_problems import Case, Problem, Results
    from torch import Tensor

UNCAPTURABLE = {"bincount"}
"""Peers that wait for the device. They are timed without a graph."""


class Entry(NamedTuple):
    """A contender once it has been checked. Only one that was right can be run."""

    findings: dict[str, Any]
    """Fields of its row."""
    run: Callable[[], None] | None = None
    calls: int = 0
    """How many a run makes."""
    keeps: object = None
    """What its graph refers to, and so must stay alive."""


def each(results: Results) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def error_of(result: Tensor, answer: Tensor) -> float:
    """The measure of `warploom.kernels.accuracy`, on the device."""
    if result.shape != answer.shape:
        raise ValueError(f"the result has shape {result.shape}, not {answer.shape}")
    errors = (result.double() - answer).abs_()
    if answer.is_floating_point():
        squares = answer.square().mean(-1, keepdim=True)
        errors /= answer.abs() + squares.maximum(squares.mean()).sqrt()
    worst = float(errors.max())
    return math.inf if math.isnan(worst) else worst


def enter(gpu: Gpu, calls: Sequence[Callable[[], Results]], answer: Results, graph: bool) -> Entry:
    """Capture and check a contender, which has one call for each set."""
    results = [call() for call in calls]  # It compiles here, outside the graph.

    def walk(times: int) -> None:
        for _ in range(times):
            for number, call in enumerate(calls):
                results[number] = call()

    def captured(times: int) -> Callable[[], None]:
        return gpu.capture(partial(walk, times)) if graph else partial(walk, times)

    run = captured(1)
    trial = gpu.time_device({"trial": run}, warmups=1, repeats=2)["trial"]
    walks = math.ceil(SHORTEST_REPLAY / trial.low)
    if walks > 1:
        run = captured(walks)
    for result in each(results[0]):
        result.fill_(math.nan if result.is_floating_point() else -1)
    run()
    error = max(map(error_of, each(results[0]), each(answer)))
    tolerance = TOLERANCES.get(str(each(results[0])[0].dtype).removeprefix("torch."), 0.0)
    findings = {"error": error, "tolerance": tolerance}
    if error > tolerance:
        note = f"error {error:.1e} is over {tolerance:.1e}"
        return Entry(findings | {"status": "wrong", "note": note})
    note = "" if graph else "no graph, as it waits for the device"
    return Entry(
        findings | {"status": "ok", "note": note}, run, walks * len(calls), (calls, results)
    )


def failure(error: Exception) -> Entry:
    first_line = next(iter(str(error).strip().splitlines()), "")
    absent = isinstance(error, ImportError | AttributeError | NotImplementedError)
    note = f"{type(error).__name__}: {first_line}"[:300]
    return Entry({"status": "missing" if absent else "failed", "note": note})


def launch(kernel: Kernel, problem: Problem) -> Results:
    kernel(*problem.arguments)
    return problem.outputs


def measure(
    gpu: Gpu, case: Case, schedules: Iterable[wl.Schedule] = (), skipped: Iterable[str] = ()
) -> list[bench.Row]:
    """A row for the example, one for each further schedule, and one for each peer."""
    from benchmark_problems import Data

    name = case.kernel.__name__
    with gpu.active(f"making the data for {name}"):
        gpu.release_memory()
        make = partial(case.make, Data(gpu.device, case.dtype), **case.sizes)
        first = make()
        count = max(2, math.ceil(L2_MULTIPLE * gpu.l2_bytes / first.bytes))
        sets, answer = [first, *(make() for _ in range(count - 1))], first.answer()

    kernels = {"warploom": case.kernel}
    kernels |= {
        repr(x).removeprefix("Schedule()."): case.kernel.with_schedule(x) for x in schedules
    }
    contenders: dict[str, list[Callable[[], Results]]] = {
        who: [partial(launch, x, one) for one in sets] for who, x in kernels.items()
    }
    contenders |= {
        peer: [one.peers[peer] for one in sets] for peer in first.peers if peer not in skipped
    }
    entries = {}
    for who, calls in contenders.items():
        with gpu.active(f"running {who} on {name}"):
            try:
                entries[who] = enter(gpu, calls, answer, graph=who not in UNCAPTURABLE)
            except Exception as error:  # Peers raise errors of every class.
                entries[who] = failure(error)

    if first.operations:
        time.sleep(REST_SECONDS)
    with gpu.active(f"timing {name}"):
        runs = {who: entry.run for who, entry in entries.items() if entry.run}
        timings = gpu.time_device(runs, warmups=5, repeats=20) if runs else {}
    times = {who: [1e6 * x / entries[who].calls for x in timings[who]] for who in timings}
    best_peer = min((times[who][0] for who in times if who in first.peers), default=None)
    work, unit = (
        (first.operations / 1e6, "TFLOP/s") if first.operations else (first.bytes / 1e3, "GB/s")
    )
    place, rows = (gpu.name, name, case.shape, case.dtype, "device"), []
    for who, entry in entries.items():
        row = bench.Row(*place, contender=who, peer=who in first.peers, **entry.findings)
        if who in times:
            median, low, high = times[who]
            row = row._replace(median_us=median, low_us=low, high_us=high, rate=work / median)
            row = row._replace(unit=unit, speedup=best_peer and best_peer / median)
        rows.append(row)
    return rows


def compile_peer(name: str, device: str) -> None:
    """Leave a case's torch.compile code in PyTorch's disk cache."""
    from benchmark_problems import CASES, COMPILE, Data

    case = CASES[name]
    # A failure comes again when the case is measured, and is reported there.
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        case.make(Data(device, case.dtype), **case.sizes).peers[COMPILE]()


def compile_peers(names: Sequence[str], device: str) -> None:
    """Each case gets a process. This one takes the first, as it must load Inductor anyway."""
    processes = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(max(len(os.sched_getaffinity(0)) - 1, 1), processes) as pool:
        for name in names[1:]:
            pool.submit(compile_peer, name, device)
        compile_peer(names[0], device)


def matching(name: str, cases: Mapping[str, Case]) -> list[str]:
    """A case by its own name, or all those of an example."""
    found = [key for key in cases if name in (key, key.partition("/")[0])]
    if not found:
        raise ArgumentError(f"unknown example {name!r}", hint=f"use one of {', '.join(cases)}")
    return found


def read_schedules(
    options: Iterable[str], cases: Mapping[str, Case]
) -> dict[str, list[wl.Schedule]]:
    schedules: dict[str, list[wl.Schedule]] = {key: [] for key in cases}
    for option in options:
        name, _, text = option.partition("=")
        for key in matching(name, cases):
            schedules[key].append(wl.Schedule.from_json(text))
    return schedules


def run(options: argparse.Namespace) -> int:
    gpu = open_gpu()
    from benchmark_problems import CASES, COMPILE  # It needs PyTorch, which `open_gpu` looks for.

    names = list(dict.fromkeys(key for x in options.names or CASES for key in matching(x, CASES)))
    schedules = read_schedules(options.schedule, CASES)
    if not options.no_compile:
        compile_peers(names, gpu.device)
    rows: list[bench.Row] = []
    for name in names:
        measured = measure(gpu, CASES[name], schedules[name], [COMPILE] * options.no_compile)
        print(bench.table(measured), flush=True)
        rows += measured
        if options.out:
            bench.write_csv(rows, options.out)
    return int(any(row.status != "ok" and not row.peer for row in rows))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="examples, or cases such as int4_gemm/decode")
    parser.add_argument("--out", metavar="FILE.csv", help="also write the rows here")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--schedule",
        action="append",
        default=[],
        metavar="NAME=JSON",
        help="also time this example or case under this schedule; may be repeated",
    )
    try:
        return run(parser.parse_intermixed_args(arguments))
    except WarploomError as error:
        print(error, file=sys.stderr)
        return 77 if isinstance(error, NoDeviceError) else 1


if __name__ == "__main__":
    sys.exit(main())
