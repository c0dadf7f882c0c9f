"""The side of a study that uses the GPU. It runs in a process that a fault or a hang may end."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from warploom.bench.persistent.experiment import Experiment, in_turn
from warploom.bench.persistent.results import Measured, Point, written
from warploom.bench.persistent.rig import Rig, Run
from warploom.bench.persistent.tracing import TracingRig
from warploom.errors import LimitError
from warploom.runtime import Timing
from warploom.trace import Trace

POISON = 0xFF
"""As bytes of a float it is NaN, and of an integer -1."""
SAMPLE_SECONDS = 2e-3
"""A sample repeats its call for about this long, so that the wait at its end hardly counts."""
WARMUPS, FEWEST_REPEATS, MOST_REPEATS = 1, 3, 9
POINT_SECONDS = 1.0
"""A point whose rounds would take longer has fewer of them."""
LONGEST_CALL_SECONDS = 1.0

Result = TypeVar("Result")


class SlowError(LimitError):
    """A version is right, but so slow that timing it would hold up the suite."""


class Judge:
    """One point of one experiment."""

    def __init__(self, job: Experiment) -> None:
        self._job, self._rig = job, job.rig
        self._samples: dict[str, tuple[Run, int, float]] = {}

    def check(self, name: str) -> str:
        """What is wrong with a version, if anything is: in a first call, or in calls in a row."""
        run, wait = self._job.version(name).prepare(self._job), self._rig.wait
        if fault := self._fault(run):
            return fault
        start = time.perf_counter()
        in_turn(run, wait)()
        seconds = time.perf_counter() - start
        if seconds > LONGEST_CALL_SECONDS:
            raise SlowError(f"a call took {seconds:.2f} s, and may take {LONGEST_CALL_SECONDS:g}")
        calls = math.ceil(SAMPLE_SECONDS / seconds)
        # The wait leaves the GPU idle, so no version's launches hide behind another's work.
        sample = in_turn(*[run] * calls, wait)
        self._samples[name] = sample, calls, calls * seconds
        return self._fault(sample)

    def time(self, names: Sequence[str], turn: Path) -> dict[str, Measured]:
        """The one byte of `turn` says whose turn it is, from 1, and outlasts this process."""
        samples = {name: self._samples[name] for name in names}
        rounds = int(POINT_SECONDS / sum(seconds for _, _, seconds in samples.values()))
        repeats = min(max(rounds, FEWEST_REPEATS), MOST_REPEATS)
        mark = np.memmap(turn, np.uint8).fill
        runs = {x: in_turn(partial(mark, n), samples[x][0]) for n, x in enumerate(names, 1)}
        timings = self._rig.time(runs, WARMUPS, repeats)
        return {
            name: Measured(Timing(*(x / calls for x in timings[name])), calls, self._job.note)
            for name, (_, calls, _) in samples.items()
        }

    def _fault(self, run: Run) -> str:
        self._rig.fill(self._job.output, POISON)
        run()
        return self._job.fault(self._rig.fetch(self._job.output))


_rig: Rig | None = None
_judge: Judge | None = None


def seat(kind: type[Rig], experiment: type[Experiment], point: Point) -> None:
    """Make a point's data, in place of the last one's."""
    global _rig, _judge
    _rig, _judge = _rig or kind(), None
    _rig.kept.clear()
    _judge = Judge(experiment(_rig, **point))


def ask(method: Callable[..., Result], *arguments: object) -> Result:
    """Call a method of the seated judge."""
    return method(_judge, *arguments)


def trace(experiment: type[Experiment], point: Point, names: Sequence[str]) -> list[Trace]:
    rig = TracingRig()
    job, scenario = experiment(rig, **point), f"{experiment.name} {written(point)}"
    return [rig.trace(scenario, x, partial(job.version(x).prepare, job)) for x in names]
