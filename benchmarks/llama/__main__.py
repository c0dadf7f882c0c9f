"""Train one Llama in several ways, with the same weights, data and optimizer, and compare them.

Each way compiles in a process of its own. Once all have, they take turns on the GPU. The exit
status is 1 if one fails, or if its loss strays more than 1% from eager PyTorch's.
"""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import warploom as wl
from benchmarks.llama import Job, Outcome, in_worker
from warploom.processes import Worker

WAYS = "eager", "compile", "layers+head", "warploom+layers", "warploom+logits+recompute+layers"
LOSS_TOLERANCE = 0.01
KERNELS_SHOWN = 32


def compiled(way: str, job: Job, worker: Worker, seconds: float) -> bool:
    try:
        worker.call(in_worker, "compile_way", way, job, timeout=seconds)
    except wl.WarploomError as error:
        print(f"{way} failed to compile: {error}\n", flush=True)
        return False
    return True


def run(ways: Sequence[str], job: Job, seconds: float) -> dict[str, Outcome]:
    """Prints each way's outcome, or else why it has none."""
    outcomes, start = {}, time.monotonic()
    with ExitStack() as stack:
        workers = {way: Worker() for way in ways}
        for worker in workers.values():
            stack.callback(worker.stop)
        with ThreadPoolExecutor(len(workers)) as threads:
            ready = {x: threads.submit(compiled, x, job, y, seconds) for x, y in workers.items()}
        print(f"compiling took {time.monotonic() - start:.0f} s\n", flush=True)
        for way in (way for way in workers if ready[way].result()):
            try:
                outcomes[way] = workers[way].call(in_worker, "train_way", way, job, timeout=seconds)
                print(f"{way}\n{described(outcomes[way])}\n", flush=True)
            except wl.WarploomError as error:
                print(f"{way} failed: {error}\n", flush=True)
            workers[way].stop()  # The next way needs the memory.
    return outcomes


def described(outcome: Outcome) -> str:
    times = [1e3 * f(outcome.seconds) for f in (median, min, max)]
    lines = [
        outcome.machine,
        "a step takes {:.2f} ms ({:.2f} to {:.2f})".format(*times),
        f"peak memory {outcome.peak_bytes / 2**30:.2f} GiB",
        "losses " + " ".join(f"{loss:.4f}" for loss in outcome.losses),
    ]
    if outcome.kernels:
        shown = outcome.kernels[:KERNELS_SHOWN]
        lines += [f"{1e3 * spent:8.2f} ms {count:5} x {name[:120]}" for spent, count, name in shown]
    return "\n".join(lines)


def loss_gap(outcome: Outcome, eager: Outcome) -> float:
    """The greatest relative difference at any step."""
    gaps = [abs(x / y - 1) for x, y in zip(outcome.losses, eager.losses, strict=True)]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def compare(outcomes: Mapping[str, Outcome]) -> bool:
    """Prints a table, and says whether all losses are near eager PyTorch's, if that was run."""
    times = {way: median(outcome.seconds) for way, outcome in outcomes.items()}
    peers = [way for way in outcomes if "warploom" not in way]
    eager = outcomes.get("eager")
    gaps = {way: loss_gap(outcome, eager) for way, outcome in outcomes.items() if eager}
    heads = ["ms", "GiB", "loss gap", *(f"x {peer}" for peer in peers)]
    print(f"{'way':36}", *(f"{head:>14}" for head in heads))
    for way, outcome in outcomes.items():
        cells = [f"{1e3 * times[way]:.2f}", f"{outcome.peak_bytes / 2**30:.2f}"]
        cells += [f"{gaps[way]:.3%}" if gaps else ""]
        cells += [f"{times[peer] / times[way]:.3f}" for peer in peers]
        print(f"{way:36}", *(f"{cell:>14}" for cell in cells))
    return all(gap <= LOSS_TOLERANCE for gap in gaps.values())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.llama", description=__doc__)
    parser.add_argument("ways", nargs="*", default=WAYS, help=f"by default {' '.join(WAYS)}")
    parser.add_argument("--config", default="1b", help="1b, tiny or a config.json")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--rate", type=float, default=1e-4, help="AdamW's peak")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--profile", action="store_true", help="also list each way's kernels")
    parser.add_argument("--seconds", type=float, default=600, help="for a way to compile, or run")
    options = parser.parse_intermixed_args(arguments)
    if min(options.steps, options.length) < 2 or options.batch < 1:
        parser.error("--steps and --length must be at least 2, and --batch at least 1")
    job = Job(*(getattr(options, name) for name in Job._fields))
    print(job, end="\n\n", flush=True)
    outcomes = run(options.ways, job, options.seconds)
    return int(not compare(outcomes) or outcomes.keys() != {*options.ways})


if __name__ == "__main__":
    sys.exit(main())
