"""Time a suite's kernels beside their peers, after checking each, as `warploom bench` would.

The exit status is 1 if one of Warploom's kernels fails or is wrong, and 77 without a GPU.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Collection, Iterable, Sequence

import warploom as wl
from warploom import bench
from warploom.measure.pytorch import open_runner

SUITES = "examples", "workloads", "variants", "layers", "gradients"


def matching(name: str, cases: Collection[str]) -> list[str]:
    """A case by its own name, or all those of a kernel."""
    found = [key for key in cases if name in (key, key.partition("/")[0])]
    if not found:
        raise wl.ArgumentError(f"unknown case {name!r}", hint=f"use one of {', '.join(cases)}")
    return found


def read_schedules(options: Iterable[str], cases: Collection[str]) -> dict[str, list[wl.Schedule]]:
    schedules: dict[str, list[wl.Schedule]] = {key: [] for key in cases}
    for option in options:
        name, _, text = option.partition("=")
        for key in matching(name, cases):
            schedules[key].append(wl.Schedule.from_json(text))
    return schedules


def run(options: argparse.Namespace) -> int:
    runner = open_runner()
    from benchmarks import harness  # It needs PyTorch, which `open_runner` looks for.

    cases = harness.cases_of(options.suite)
    names = list(dict.fromkeys(key for x in options.names or cases for key in matching(x, cases)))
    schedules = read_schedules(options.schedule, cases)
    wanted = {name: schedules[name] for name in names}
    harness.compile_ahead(options.suite, wanted, runner.torch_device, not options.no_compile)
    rows: list[bench.Row] = []
    for name in names:
        measured = harness.measure(runner, cases[name], schedules[name], not options.no_compile)
        print(bench.table(measured), flush=True)
        rows += measured
        if options.out:
            bench.write_csv(rows, options.out)
    return int(any(row.status != "ok" and not row.peer for row in rows))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("names", nargs="*", help="kernels, or cases such as int4_gemm/decode")
    parser.add_argument("--out", metavar="FILE.csv", help="also write the rows here")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--schedule",
        action="append",
        default=[],
        metavar="NAME=JSON",
        help="also time this kernel or case under this schedule; may be repeated",
    )
    try:
        return run(parser.parse_intermixed_args(arguments))
    except wl.WarploomError as error:
        print(error, file=sys.stderr)
        return 77 if isinstance(error, wl.NoDeviceError) else 1


if __name__ == "__main__":
    sys.exit(main())
