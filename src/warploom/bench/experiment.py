"""One case, its contenders, and the method by which they are compared.

A contender is captured as a CUDA graph that walks sets of inputs too large for L2 together. The
graph's outputs are poisoned, it is replayed, and they are compared with the float64 answer. The
contenders that were right are then timed in turns, so that the card's heat favours none of them.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from warploom.bench.cases import Case, check_peers
from warploom.bench.gpu import Gpu, open_gpu
from warploom.bench.results import Row, Status, today
from warploom.errors import ArgumentError, ToolError
from warploom.jit import Compiled, Kernel
from warploom.kernels.accuracy import TOLERANCES
from warploom.runtime import Timing
from warploom.schedule import Schedule

if TYPE_CHECKING:
    from warploom.bench.workloads import Call

L2_MULTIPLE = 3
"""The sets together hold this many times what L2 does."""
MOST_SETS = 128
SHORTEST_REPLAY = 500e-6
"""Seconds. A graph repeats its walk until the cost of launching it hardly counts."""
REST_SECONDS = 0.3
"""Before arithmetic is timed, so that no earlier work holds the card at its power limit."""
HOST_CALLS = 100
"""The calls in one sample of host time: too few to fill the driver's queue."""


@dataclass
class _Entry:
    """A contender once it has been captured and checked."""

    status: Status
    note: str = ""
    error: float | None = None
    run: Callable[[], object] | None = None
    keeps: object = None
    """What a graph refers to and so must stay alive: compiled code and its results."""


class Experiment:
    """Add contenders, then `measure`. One that fails or is wrong becomes a row that says so."""

    def __init__(self, case: Case, gpu: Gpu | None = None) -> None:
        self.case, self._gpu = case, gpu or open_gpu()
        from warploom.bench import workloads  # It needs PyTorch, which `open_gpu` looks for.

        wanted = math.ceil(L2_MULTIPLE * self._gpu.l2_bytes / case.bytes)
        count = min(max(2, wanted), MOST_SETS) if case.clock == "device" else 1
        with self._gpu.active(f"making the data for {case}"):
            self._gpu.release_memory()
            self._sets = workloads.make_sets(case, count, self._gpu.device)
            self._answer = workloads.Answer(case, self._sets[0])
        walks = math.ceil(SHORTEST_REPLAY / (count * _least_seconds(case)))
        self._calls = count * walks if case.clock == "device" else HOST_CALLS
        self._entries: dict[str, _Entry] = {}
        self._peers: set[str] = set()
        self.kernel, self._other_arguments = workloads.library_kernel(case)
        """The library's kernel for this case."""

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Arguments for `kernel`, as `compile` needs them."""
        return *self._sets[0], *self._other_arguments

    def add(self, name: str, contender: Schedule | Kernel | Compiled | Call) -> None:
        """Add a schedule for `kernel`, or anything that can be called with its arguments."""
        from warploom.bench.workloads import followed_by

        run = self.kernel.with_schedule(contender) if isinstance(contender, Schedule) else contender
        self._enter(name, lambda: {"": followed_by(run, self._other_arguments)})

    def add_library(self) -> None:
        """Add the library's function as `warploom`, and for host time its bare kernel too."""
        from warploom.bench.workloads import library_calls

        self._enter("warploom", partial(library_calls, self.case))
        if self.case.clock == "host":
            self.add("warploom kernel", self.kernel)

    def add_peers(self, names: Iterable[str] | None = None) -> None:
        """Add all the case's peers, or those of them that are named."""
        from warploom.bench.peers import label, variants

        names = self.case.peers if names is None else list(names)
        check_peers(names)
        for peer in self.case.peers:
            if peer in names and (name := label(peer)):
                self._enter(name, partial(variants, peer, self.case))
                self._peers.add(name)

    def measure(self, warmups: int = 5, repeats: int = 20) -> list[Row]:
        """A row for each contender, in the order in which they were added."""
        if self.case.operations and self.case.clock == "device":
            time.sleep(REST_SECONDS)
        timings = self._time(self._entries, warmups, repeats)
        best_peer = min((timings[name].median for name in self._peers & set(timings)), default=None)
        case, rows = self.case, []
        for name, entry in self._entries.items():
            place = self._gpu.name, case.kernel, case.shape, case.dtype, case.clock
            row = Row(*place, name, name in self._peers, entry.status)
            row = row._replace(error=entry.error, tolerance=TOLERANCES[case.dtype], note=entry.note)
            row = row._replace(operations=case.arithmetic, bytes=case.bytes)
            row = row._replace(software=self._gpu.software, date=today())
            if name in timings:
                row = self._timed(row, timings[name], best_peer)
            rows.append(row)
        return rows

    def _timed(self, row: Row, timing: Timing, best_peer: float | None) -> Row:
        rate, unit = self.case.rate(timing.median / self._calls)
        microseconds = 1e6 / self._calls
        return row._replace(
            median_us=timing.median * microseconds,
            low_us=timing.low * microseconds,
            high_us=timing.high * microseconds,
            rate=rate,
            unit=unit,
            speedup=best_peer and best_peer / timing.median,
        )

    def _time(self, entries: dict[str, _Entry], warmups: int, repeats: int) -> dict[str, Timing]:
        runs = {name: entry.run for name, entry in entries.items() if entry.run}
        clock = self._gpu.time_device if self.case.clock == "device" else self._gpu.time_host
        with self._gpu.active(f"timing {self.case}"):
            return clock(runs, warmups, repeats) if runs else {}

    def _enter(self, name: str, make_variants: Callable[[], dict[str, Call]]) -> None:
        if name in self._entries:
            raise ArgumentError(f"there is already a contender called {name!r}")
        try:
            variants = make_variants()
        except Exception as error:
            self._entries[name] = _failure(error, absent=(ImportError, ToolError))
            return
        entries = {note: self._prepared(name, call, note) for note, call in variants.items()}
        trial = self._time(entries, warmups=2, repeats=7) if len(entries) > 1 else {}
        chosen = min(trial, key=lambda note: trial[note].median, default=next(iter(entries)))
        self._entries[name] = entries[chosen]

    def _prepared(self, name: str, call: Call, note: str) -> _Entry:
        with self._gpu.active(f"running {name} on {self.case}"):
            try:
                return self._checked(call, note)
            except Exception as error:  # Peers raise errors of every class.
                return _failure(error)

    def _checked(self, call: Call, note: str) -> _Entry:
        # A peer that allocates gets a result for each set too, and so no warmer an L2.
        results: list[Any] = [None] * len(self._sets)

        def walk() -> None:
            for step in range(self._calls):
                tensors = self._sets[step % len(results)]
                result = call(*tensors)
                results[step % len(results)] = tensors[-1] if result is None else result

        def repeat() -> None:
            tensors = self._sets[0]
            for _ in range(self._calls):
                call(*tensors)

        call(*self._sets[0])  # It compiles here, outside the graph.
        replay = self._gpu.capture(walk)
        results[0].fill_(math.nan)
        replay()
        error = self._answer.error(results[0])
        if error > (tolerance := TOLERANCES[self.case.dtype]):
            return _Entry("wrong", f"error {error:.1e} is over {tolerance:.1e}", error)
        run = replay if self.case.clock == "device" else repeat
        return _Entry("ok", note, error, run, keeps=(call, results))


def _least_seconds(case: Case) -> float:
    """Roughly what a call takes on a fast card. It only sets the length of the graphs."""
    return max(case.bytes / 4e12, case.operations / 8e14, 3e-6)


def _failure(error: Exception, absent: tuple[type[Exception], ...] = (ImportError,)) -> _Entry:
    first_line = next(iter(str(error).strip().splitlines()), "")
    status: Status = "missing" if isinstance(error, absent) else "failed"
    return _Entry(status, f"{type(error).__name__}: {first_line}"[:300])
