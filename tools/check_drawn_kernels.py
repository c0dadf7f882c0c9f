"""Emulate many of the property tests' kernels, and compare each result with NumPy's.

    python tools/check_drawn_kernels.py 20000            seeds 0 to 19,999, on every core
    python tools/check_drawn_kernels.py 412:413 --full   one seed, with its kernel and traceback
    python tools/check_drawn_kernels.py 2000 --gradients their gradients, against autograd's
    python tools/check_drawn_kernels.py 2000 --smooth    those of kernels that are drawn for that
    python tools/check_drawn_kernels.py 2000 --attention those of variants of attention

A finding is a wrong result, a race or other fault, a crash, a refusal of a valid kernel, or a case
that outlasts `--limit`. The exit status is 1 if there is any.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.properties.attention_kernels import AttentionKernel
from tests.properties.cases import FAMILIES, draw_case
from tests.properties.checks import check_call, under_some_schedule
from tests.properties.smooth_kernels import SmoothKernel

_SOURCES = {"smooth": SmoothKernel, "attention": AttentionKernel}
_SAID = {
    "schedule refused": "right once their schedule was refused",
    "overlap refused": "refused for overlapping arguments",
    "no gradient": "without a gradient",
    "gradient refused": "whose gradient was refused",
}


class Result(NamedTuple):
    seed: int
    outcome: str
    seconds: float
    finding: str = ""


def seed_range(text: str) -> range:
    return range(*map(int, text.split(":", 1)))


def outcome_of(seed: int, kind: str) -> str:
    if kind == "results":
        return under_some_schedule(draw_case(seed), check_call)
    from tests.properties import gradient_checks  # It needs PyTorch.

    if kind == "gradients":
        return gradient_checks.check_drawn_gradient(seed)
    return gradient_checks.check_smooth_gradient(seed, kind=_SOURCES[kind])


def check(seed: int, kind: str, limit: float, full: bool) -> Result:
    def give_up(*_: object) -> None:
        raise TimeoutError(f"not done after {limit:g} s of CPU time")

    start = time.process_time()
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, limit)
    try:
        outcome, finding = outcome_of(seed, kind), ""
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        outcome, finding = "found", traceback.format_exc() if full else summary
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return Result(seed, outcome, time.process_time() - start, finding)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("seeds", type=seed_range, help="STOP or START:STOP")
    parser.add_argument("--processes", type=int, help="how many to use; by default one a core")
    parser.add_argument("--family", action="append", help="only the seeds of this family")
    parser.add_argument("--limit", type=float, default=30, help="seconds of CPU time for a case")
    parser.add_argument("--full", action="store_true", help="show each finding's kernel")
    kinds = parser.add_mutually_exclusive_group()
    for kind in "gradients", *_SOURCES:
        kinds.add_argument(f"--{kind}", dest="kind", action="store_const", const=kind)
    parser.set_defaults(kind="results")
    options = parser.parse_args()
    names = [family.__name__ for family in FAMILIES]
    if unknown := set(options.family or ()) - set(names):
        parser.error(f"{min(unknown)} is none of the families: {', '.join(sorted(set(names)))}")
    seeds = [
        seed for seed in options.seeds if names[seed % len(names)] in (options.family or names)
    ]

    outcomes, seconds = Counter[str](), 0.0
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"WARPLOOM_CACHE_DIR": cache, "OPENBLAS_NUM_THREADS": "1"}
        with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
            job = partial(check, kind=options.kind, limit=options.limit, full=options.full)
            for result in pool.map(job, seeds, chunksize=5):
                outcomes[result.outcome] += 1
                seconds += result.seconds
                if result.finding:
                    family = names[result.seed % len(names)]
                    family = options.kind if options.kind in _SOURCES else family
                    print(f"seed {result.seed} ({family}): {result.finding}", flush=True)
                if outcomes.total() % 1000 == 0:
                    print(f"{outcomes.total():,} done", file=sys.stderr, flush=True)
    findings = outcomes.pop("found", 0)
    counts = (
        f"{count:,} {_SAID.get(outcome, outcome)}" for outcome, count in outcomes.most_common()
    )
    summary = ", ".join([*counts, f"{findings:,} findings"])
    print(f"{len(seeds):,} kernels in {seconds:.0f} s of CPU time: {summary}")
    return int(findings > 0)


if __name__ == "__main__":
    sys.exit(main())
