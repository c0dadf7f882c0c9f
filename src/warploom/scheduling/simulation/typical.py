"""Races end differently from run to run, so the best prediction is the most typical of several."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.scheduling.comparison import TOLERANCE
from warploom.trace import Trace

MOST_RUNS = 11
_MOST_STEPS = 80_000
"""What the runs may take together. A scenario with more is run once."""


class Outcome(NamedTuple):
    traces: dict[str, Trace]
    steps: int
    """The calls and blocks that the run took."""


def most_typical(run: Callable[[int], Outcome]) -> dict[str, Trace]:
    """Of what `run` gives for the seeds from 0, the one whose starts most agree with the rest."""
    first, steps = run(0)
    count = min(MOST_RUNS, _MOST_STEPS // max(steps, 1))
    if count < 3:  # Of two, neither is the more typical.
        return first
    runs = [first, *(run(seed).traces for seed in range(1, count))]
    ends = (kernel.ends.max() for trace in first.values() for kernel in trace.kernels)
    slack, starts = TOLERANCE * max(ends, default=0.0), list(map(_starts, runs))
    misses = np.zeros(count, np.int64)
    for one, other in combinations(range(count), 2):
        misses[[one, other]] += sum(
            _misses(ours, theirs, slack)
            for ours, theirs in zip(starts[one], starts[other], strict=True)
        )
    return runs[int(misses.argmin())]


def _starts(traces: Mapping[str, Trace]) -> list[NDArray[np.float64]]:
    """Each benchmark's, sorted within each kernel."""
    return [
        np.concatenate([np.zeros(0), *(np.sort(kernel.starts) for kernel in trace.kernels)])
        for trace in traces.values()
    ]


def _misses(ours: NDArray[np.float64], theirs: NDArray[np.float64], slack: float) -> int:
    """Under a time cap one run may have more iterations, whose blocks all count."""
    shared, most = sorted((len(ours), len(theirs)))
    return most - int((np.abs(ours[:shared] - theirs[:shared]) <= slack).sum())
