"""Says how much `tune` gains over the default schedule, on workloads in a drawn order.

    python -m tools.compare_tuning --count 10

It needs a GPU and PyTorch. Each kernel has one turn, at its first size, with the default budget.
The winners are not stored.
"""

from __future__ import annotations

import argparse
import os
import random
import tempfile
import time

import warploom as wl
from benchmarks.harness import Case
from benchmarks.workloads import CASES
from benchmarks.workloads.cases import Work

CLOSE = 1.10


def drawn(seed: int) -> list[Case]:
    firsts = {name.partition("/")[0]: case for name, case in reversed(CASES.items())}
    return random.Random(seed).sample([firsts[name] for name in sorted(firsts)], len(firsts))


def gain(case: Case) -> float | None:
    """None for a case that calls the library, and no kernel of its own."""
    work, start = case.make("cuda", **case.sizes), time.monotonic()
    if not isinstance(work, Work) or not work.call:
        return None
    tuning = work.call.kernel.tune(*work.call.arguments)
    effort = (
        f"{len(tuning.trials)} trials in {time.monotonic() - start:.0f} s on the {tuning.device}"
    )
    print(f"{case.kernel}: {tuning.speedup:.3f} by {tuning.schedule}, of {effort}", flush=True)
    return tuning.speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=10, help="stop after so many cases")
    parser.add_argument("--seed", type=int, default=0, help="for their order")
    options, gains = parser.parse_args(), list[float]()
    with tempfile.TemporaryDirectory() as records:
        os.environ["WARPLOOM_TUNING_DIR"] = records
        for case in drawn(options.seed):
            try:
                gains += filter(None, [gain(case)])
            except wl.WarploomError as error:
                print(f"{case.kernel}: {error}", flush=True)
            if len(gains) == options.count:
                break
    close = sum(x <= CLOSE for x in gains)
    print(f"the default is within {CLOSE - 1:.0%} of the winner in {close} of {len(gains)} cases")


if __name__ == "__main__":
    main()
