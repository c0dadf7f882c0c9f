"""Scores a prediction against a recording."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.errors import ArgumentError
from warploom.trace import KernelRun, Trace

TOLERANCE = 0.02
"""Of the recorded scenario's length."""


class Score(NamedTuple):
    """Counts of blocks. Those of a launch that only one side has are all wrong."""

    name: str
    blocks: int
    on_time: int
    """With each kernel's starts sorted, those whose predicted start is within the tolerance."""
    on_sm: int
    """Those for which a block of their kernel is predicted on their SM, within the tolerance."""
    same_sm: int
    """Those whose own number is predicted on their SM, at any time."""


class Comparison(NamedTuple):
    length: float
    """Seconds from the recorded scenario's start to its last block's end."""
    benchmarks: list[Score]

    @property
    def total(self) -> Score:
        return add_up("all", self.benchmarks)


def add_up(name: str, scores: Iterable[Score]) -> Score:
    columns = list(zip(*(score[1:] for score in scores), strict=True)) or [()] * 4
    return Score(name, *map(sum, columns))


def start_time(traces: Sequence[Trace]) -> float:
    """When a scenario's benchmarks were let go. For the original's logs, it is an estimate."""
    known = [trace.start_time for trace in traces if trace.start_time is not None]
    seen = [x.iterations[0].copy_in[0] - x.release_time for x in traces if x.iterations]
    return min(known or seen, default=0.0)


def compare(predicted: Sequence[Trace], recorded: Sequence[Trace]) -> Comparison:
    """The two list the same benchmarks in the same order."""
    if len(predicted) != len(recorded):
        raise ArgumentError(f"{len(predicted)} logs are predicted, and {len(recorded)} recorded")
    ends = [float(x.ends.max()) for trace in recorded for x in trace.kernels if x.blocks]
    if not ends:
        raise ArgumentError("the recording has no blocks to compare")
    length, shift = max(ends) - start_time(recorded), start_time(recorded) - start_time(predicted)
    scores = []
    for ours, theirs in zip(predicted, recorded, strict=True):
        pairs = list(zip(ours.kernels, theirs.kernels, strict=False))
        if odd := next(
            (b for a, b in pairs if (a.blocks, a.threads) != (b.blocks, b.threads)), None
        ):
            problem = f"{odd.name} of {theirs.title} has other sizes in the prediction"
            raise ArgumentError(problem, hint="simulate the configuration that was recorded")
        matched = add_up(theirs.title, (_score(*pair, shift, TOLERANCE * length) for pair in pairs))
        blocks = max(sum(kernel.blocks for kernel in side.kernels) for side in (ours, theirs))
        scores.append(matched._replace(blocks=blocks))
    return Comparison(length, scores)


def _score(predicted: KernelRun, recorded: KernelRun, shift: float, slack: float) -> Score:
    starts = predicted.starts + shift
    on_time = np.abs(np.sort(starts) - np.sort(recorded.starts)) <= slack
    on_sm = sum(
        _paired(starts[predicted.sms == sm], recorded.starts[recorded.sms == sm], slack)
        for sm in np.intersect1d(predicted.sms, recorded.sms)
    )
    same_sm = predicted.sms == recorded.sms
    return Score(recorded.name, recorded.blocks, int(on_time.sum()), on_sm, int(same_sm.sum()))


def _paired(ours: NDArray[np.float64], theirs: NDArray[np.float64], slack: float) -> int:
    """The most pairs, of one time from each, that are within `slack`."""
    a, b, pairs = sorted(ours.tolist()), sorted(theirs.tolist()), 0
    while a and b:
        if abs(a[-1] - b[-1]) <= slack:
            pairs += 1
            del a[-1], b[-1]
        else:
            (a if a[-1] > b[-1] else b).pop()
    return pairs
