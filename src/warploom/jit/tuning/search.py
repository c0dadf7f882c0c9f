"""A best-first search: the model's favourites, then the neighbours of whatever measures fastest.

The best few meet again in a final round, since the least of many noisy times is too good.
"""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from warploom import passes
from warploom.errors import ArgumentError, DeviceError, KernelError
from warploom.jit import disk
from warploom.jit.arguments import Call
from warploom.jit.compiler import Variant
from warploom.jit.tuning.problem import Built, Problem, copy_call
from warploom.jit.tuning.space import Space
from warploom.jit.tuning.store import Entry, Record, Trial
from warploom.jit.tuning.trials import Outcome, ProblemRunner
from warploom.jit.tuning.worker import TuningWorker, evaluate_anywhere
from warploom.measure.runner import REPEATS
from warploom.processes import usable_cores
from warploom.schedule import Schedule
from warploom.targets import Target

MOST_CANDIDATES = 5000
MOST_WORKERS = 1024
HOPE = 0.98
"""What a further change is expected to make of a tiling's best time."""
FAILURE_TIME = 2.0
"""What a failure counts as, where the kernel's own schedule takes 1."""
FINALISTS = 8
FINAL_REPEATS = 60
MARGIN = 1.003
"""The speed-up below which a finalist has only been lucky, and the kernel's own schedule stays."""

Submit = Callable[[Sequence[str], int], Future[list[Outcome]]]


@dataclass(frozen=True)
class Budget:
    """`max_candidates` counts those of a search that is resumed, and `seconds` starts anew."""

    max_candidates: int
    seconds: float
    workers: int | None = None

    def __post_init__(self) -> None:
        counts = [("max_candidates", self.max_candidates, MOST_CANDIDATES)]
        counts += [("workers", self.workers, MOST_WORKERS)] if self.workers is not None else []
        for name, value, most in counts:
            if not isinstance(value, int) or not 1 <= value <= most:
                raise ArgumentError(f"{name} must be from 1 to {most}, not {value!r}")
        if not isinstance(self.seconds, int | float) or not 0 < self.seconds <= 1e6:
            raise ArgumentError(f"seconds must be above 0 and at most 1e6, not {self.seconds!r}")


class Tuning(NamedTuple):
    """What a search found."""

    schedule: Schedule
    """The winner, which later calls use."""
    seconds: float
    speedup: float
    """Over the kernel's own schedule."""
    device: str
    trials: tuple[Trial, ...]
    resumed: int
    """How many of the trials an earlier search had made."""
    path: Path | None


class _Frontier:
    """The schedules not yet tried, by the time that they are expected to take.

    A neighbour starts with the time of the trial that it came from. The model, which is slow, is
    asked about it only when it reaches the front.
    """

    def __init__(self, space: Space, earlier: Sequence[Trial]) -> None:
        self._space, self._order = space, count()
        self._seen = {trial.schedule for trial in earlier}
        self._texts = {hash(space.text(trial.schedule)) for trial in earlier}
        self._heap: list[tuple[float, int, Schedule, Trial | None]] = []
        self._best_times: dict[Hashable, float] = {}
        """For each tiling that has been tried. The kernel's own schedule takes 1."""
        for seed in [space.base, *space.seeds()]:
            self._push(0.0, seed, None)
        for trial in earlier:
            self.learn(trial)

    def learn(self, trial: Trial) -> None:
        if not (tiling := self._space.tiling(trial.schedule)):
            return
        taken = 1 / trial.speedup if trial.speedup else FAILURE_TIME
        self._best_times[tiling] = min(self._best_times.get(tiling, taken), taken)
        if trial.speedup:
            for neighbour in self._space.neighbours(trial.schedule):
                self._push(taken, neighbour, trial)

    def pop(self) -> tuple[Schedule, str] | None:
        """The next schedule that gives code of its own, with that code."""
        while self._heap:
            hoped, _, schedule, parent = heapq.heappop(self._heap)
            if schedule in self._seen:
                continue
            expected = self._expected(schedule, parent) if parent else hoped
            if expected > hoped:
                self._push(expected, schedule, parent)
                continue
            self._seen.add(schedule)
            if (text := self._space.text(schedule)) and hash(text) not in self._texts:
                self._texts.add(hash(text))
                return schedule, text
        return None

    def _expected(self, schedule: Schedule, parent: Trial) -> float:
        space = self._space
        if (cost := space.cost(schedule)) == math.inf:
            return cost
        # The model is rough, so only part of the change that it foresees is believed.
        foreseen = math.pow(cost / space.cost(parent.schedule), 0.25) / (parent.speedup or 1)
        return max(foreseen, HOPE * self._best_times.get(space.tiling(schedule), 0))

    def _push(self, expected: float, schedule: Schedule, parent: Trial | None) -> None:
        if expected < math.inf:
            heapq.heappush(self._heap, (expected, next(self._order), schedule, parent))


def search(
    variant: Variant,
    call: Call,
    schedule: Schedule,
    budget: Budget,
    executor: Executor | None = None,
    fresh: bool = False,
    progress: Callable[[Trial], None] | None = None,
) -> Tuning:
    """Find the fastest schedule that keeps the choices of `schedule`, and store it."""
    deadline = time.monotonic() + budget.seconds
    identify = partial(ProblemRunner.identify, call.device or 0)
    device, target = executor.submit(identify).result() if executor else identify()
    problem = problem_for(variant, call, schedule, device, target)
    sizes = variant.rounded(call.sizes)
    context = passes.Context(target, variant.workable(sizes, schedule, target), sizes)
    space = Space(variant.traced.program, context)

    entry, compiler = Entry(variant, call.sizes, schedule, device), disk.key_for("", target)
    record = entry.load() or Record(compiler)
    if fresh or record.compiler != compiler:
        record = Record(compiler, winner=record.winner)
    resumed = len(record.trials)
    entry.save(record)  # A store that cannot be written should say so before the work.

    workers = budget.workers or min(max(usable_cores() - 1, 2), 32)
    with _submitter(problem, target, executor, workers) as submit:
        frontier = _Frontier(space, record.trials)
        for trial in _trials(frontier, submit, budget.max_candidates - resumed, workers, deadline):
            record.trials.append(trial)
            entry.save(record)
            if progress:
                progress(trial)
        record.winner = winner = _final_round(space, record, submit)
    entry.save(record)
    assert winner.seconds and winner.speedup
    trials = tuple(record.trials)
    return Tuning(
        winner.schedule, winner.seconds, winner.speedup, device, trials, resumed, entry.path
    )


def problem_for(
    variant: Variant, call: Call, schedule: Schedule, device: str, target: Target
) -> Problem:
    if not any(0 not in call.views[name].shape for name in variant.outputs):
        program = variant.traced.program
        message = f"{program.name} writes nothing here, so there is nothing to time"
        raise KernelError(message, program.location)
    return copy_call(call, variant, Built.of(variant.code(call, schedule, target)), device)


@contextmanager
def _submitter(
    problem: Problem, target: Target, executor: Executor | None, workers: int
) -> Iterator[Submit]:
    if executor:
        task = evaluate_anywhere, problem, target, ProblemRunner
        yield lambda texts, repeats: executor.submit(*task, texts, repeats)
        return
    worker = TuningWorker(problem, target, ProblemRunner)
    # The final round needs a thread even if all others are stuck with abandoned candidates.
    with ThreadPoolExecutor(workers + 1) as threads:
        try:
            yield lambda texts, repeats: threads.submit(worker.evaluate, texts, repeats)
        finally:
            worker.close()


def _trials(
    frontier: _Frontier, submit: Submit, most: int, workers: int, deadline: float
) -> Iterator[Trial]:
    running: dict[Future[list[Outcome]], Schedule] = {}
    try:
        while time.monotonic() < deadline:
            while most > 0 and len(running) < workers and (candidate := frontier.pop()):
                schedule, text = candidate
                running[submit([text], REPEATS)] = schedule
                most -= 1
            if not running:
                return
            for future in wait(running, deadline - time.monotonic(), FIRST_COMPLETED).done:
                (outcome,) = future.result()
                trial = _as_trial(running.pop(future), outcome)
                frontier.learn(trial)
                yield trial
    finally:
        for future in running:
            future.cancel()


def _as_trial(schedule: Schedule, outcome: Outcome) -> Trial:
    if not (outcome.timing and outcome.baseline):
        return Trial(schedule, outcome.status, note=outcome.note)
    seconds = outcome.timing.median
    return Trial(schedule, "ok", seconds, outcome.baseline.median / seconds)


def _final_round(space: Space, record: Record, submit: Submit) -> Trial:
    """Each finalist is checked once more. If one breaks the round, all are retried alone."""
    timed = sorted((x for x in record.trials if x.speedup), key=lambda x: -(x.speedup or 0))
    holder = [record.winner] if record.winner else []
    schedules = [space.base, *(trial.schedule for trial in [*holder, *timed[:FINALISTS]])]
    texts = {schedule: text for schedule in schedules if (text := space.text(schedule))}
    outcomes = submit(list(texts.values()), FINAL_REPEATS).result()
    if outcomes[0].status not in ("ok", "wrong"):
        outcomes = [submit([text], FINAL_REPEATS).result()[0] for text in texts.values()]
    own, *others = map(_as_trial, texts, outcomes)
    if own.status != "ok":
        raise DeviceError(
            f"the kernel does not repeat its own results ({own.status}: {own.note})",
            hint="candidates are compared with those results, which must not depend on timing",
        )
    best = max(others, key=lambda trial: trial.speedup or -math.inf, default=own)
    return best if (best.speedup or 0) >= MARGIN else own
