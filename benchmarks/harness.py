"""What a suite's cases are, and how one is measured: as `warploom bench` measures its own."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch

import warploom as wl
from warploom.bench.results import Row, to_rows
from warploom.measure.checker import Comparison, Reference
from warploom.measure.contenders import L2_MULTIPLE, prepare, rest, tensors_of, time_calls
from warploom.measure.pytorch import TorchRunner
from warploom.measure.runner import REPEATS, WARMUPS, count_sets
from warploom.processes import WorkerPool, usable_cores

Call = Callable[[], Any]
"""Does a case's work on one set of data, and returns a tensor or a sequence of them."""

COMPILE_SECONDS = 300.0
COMPILED_PEERS = {"torch.compile", "compile", "compile, unchecked", "flex"}
BY_HAND = "by hand"
CACHED_PEERS = {BY_HAND, "liger"}
"""Their compilers keep a disk cache too, so they are compiled ahead with the rest."""
ABSENT = ImportError, AttributeError, NotImplementedError
"""What a peer raises where this PyTorch lacks it."""


@dataclass
class Work:
    """One set of a case's data, and the ways to work on it."""

    ours: Call
    reference: Call
    """The right results. It is never timed."""
    peers: Mapping[str, Call]
    bytes: int
    """What a call reads and writes. It sets how many sets are needed to overflow L2."""
    flops: int = 0
    """Where they are counted, the rate is in TFLOP/s and not in GB/s."""
    scheduled: Callable[[wl.Schedule], Call] | None = None
    """`ours` under another schedule."""
    uncapturable: Collection[str] = ()
    """The peers that wait for the device, which a graph cannot hold."""

    poisoned: ClassVar[bool] = True
    """Whether results may be overwritten with poison before the call that is checked."""

    def can_capture(self, name: str) -> bool:
        return name not in self.uncapturable

    def checker(self) -> Callable[[Any], Comparison]:
        """A function that gives the comparison of a contender's worst result."""
        references = [Reference(values) for values in tensors_of(self.reference())]

        def check(results: Any) -> Comparison:
            pairs = zip(references, tensors_of(results), strict=True)
            comparisons = [reference.compare(result) for reference, result in pairs]
            return max(comparisons, key=lambda each: (not each.passed, each.error))

        return check

    def rate(self, seconds: float) -> tuple[float, str]:
        if self.flops:
            return self.flops / seconds / 1e12, "TFLOP/s"
        return self.bytes / seconds / 1e9, "GB/s"


class Case(NamedTuple):
    """A kernel at one size."""

    kernel: str
    dtype: str
    sizes: Mapping[str, Any]
    make: Callable[..., Work]
    """Takes a device and the sizes. Each call draws new data from PyTorch's default generator."""

    @property
    def shape(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.sizes.items())


def cases_of(suite: str) -> dict[str, Case]:
    cases: dict[str, Case] = import_module(f"benchmarks.{suite}").CASES
    return cases


def measure(
    runner: TorchRunner, case: Case, schedules: Iterable[wl.Schedule], with_compiled: bool
) -> list[Row]:
    """A row for Warploom's kernel, one for each further schedule, and one for each peer."""
    if with_compiled:
        _reset_compiler()
    with runner.active(f"making the data for {case.kernel}"):
        runner.release_memory()
        sets = _make_sets(case, runner)
        first, check = sets[0], sets[0].checker()

    ways = {"warploom": [work.ours for work in sets]}
    for schedule in schedules:
        name = repr(schedule).removeprefix("Schedule().")
        ways[name] = [_scheduled(case, work, schedule) for work in sets]
    peers = [peer for peer in first.peers if with_compiled or peer not in COMPILED_PEERS]
    ways |= {peer: [work.peers[peer] for work in sets] for peer in peers}

    contenders = {}
    for name, calls in ways.items():
        with runner.active(f"running {name} on {case.kernel}"):
            graph = first.can_capture(name)
            found = prepare(runner, calls, check, graph=graph, poison=first.poisoned, absent=ABSENT)
        if found.run and not graph:
            found = found._replace(note="no graph, as it waits for the device")
        contenders[name] = found

    if first.flops:
        rest()
    with runner.active(f"timing {case.kernel}"):
        timings = time_calls(runner.time, contenders, WARMUPS, REPEATS)
    row = Row(runner.device.name, case.kernel, case.shape, case.dtype, "device", "", False, "ok")
    return to_rows(row, contenders, peers, timings, first.rate)


def _make_sets(case: Case, runner: TorchRunner) -> list[Work]:
    torch.manual_seed(0)
    first = case.make(runner.torch_device, **case.sizes)
    count = count_sets(first.bytes, L2_MULTIPLE * runner.l2_bytes)
    return [first, *(case.make(runner.torch_device, **case.sizes) for _ in range(count - 1))]


def _scheduled(case: Case, work: Work, schedule: wl.Schedule) -> Call:
    if not work.scheduled:
        raise wl.ArgumentError(f"{case.kernel} cannot be given a schedule")
    return work.scheduled(schedule)


def compile_ahead(
    suite: str, cases: Mapping[str, Sequence[wl.Schedule]], device: str, with_compiled: bool
) -> None:
    """Workers fill the disk caches in parallel, for some cases and their further schedules."""
    jobs = [partial(_compile, suite, name, device, None, with_compiled) for name in cases]
    jobs += [
        partial(_compile, suite, name, device, x, False) for name in cases for x in cases[name]
    ]
    workers, count = WorkerPool(), min(usable_cores(), len(jobs)) - 1
    with closing(workers), ThreadPoolExecutor(max(count, 1)) as threads:
        for job in jobs[1:] if count > 1 else ():
            threads.submit(workers.call, job, timeout=COMPILE_SECONDS)
        jobs[0]()  # This process has to load the compilers anyway.


def _compile(
    suite: str, name: str, device: str, schedule: wl.Schedule | None, with_compiled: bool
) -> None:
    case = cases_of(suite)[name]
    if with_compiled:
        _reset_compiler()
    work = case.make(device, **case.sizes)
    ahead = CACHED_PEERS | COMPILED_PEERS if with_compiled else CACHED_PEERS
    calls = [call for peer, call in work.peers.items() if peer in ahead]
    for call in (*calls, _scheduled(case, work, schedule) if schedule else work.ours):
        # A failure comes again when the case is measured, and is reported there.
        with warnings.catch_warnings(action="ignore"), suppress(Exception):
            call()


def _reset_compiler() -> None:
    from torch._inductor import config

    # Without this, a function that has met too many shapes is no longer compiled.
    torch.compiler.reset()
    # A choice that Inductor made while other processes used the GPU must not be kept.
    config.autotune_local_cache = False
    config.compile_threads = 1
