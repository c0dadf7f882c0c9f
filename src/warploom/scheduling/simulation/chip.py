"""The block scheduler. It works in rounds, each on the room that it has heard of by then."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from warploom.scheduling.simulation.events import Signal, Timeline
from warploom.scheduling.simulation.footprints import Footprint
from warploom.scheduling.simulation.placement import Multiprocessor, choose, multiprocessors
from warploom.targets import Target

_ROUND, _NEXT_KERNEL = 60e-9, 120e-9
"""Seconds that a round takes, and what the one that places a kernel's last block takes more."""
_HAND_OVER = 300e-9
"""From when a block ends to when one in its place could start."""
_NEGLIGIBLE = 1e-9


class Grid:
    """One launch. Its arrays fill as its blocks are placed and end."""

    def __init__(
        self, footprint: Footprint, blocks: int, duration: float, timed: bool, priority: int
    ) -> None:
        """A `timed` block watches the clock, so it ages even while another process has the chip."""
        self.footprint, self.duration, self.timed = footprint, duration, timed
        self.priority, self.blocks, self.placed, self.ended = priority, blocks, 0, 0
        self.starts, self.ends = np.zeros(blocks), np.zeros(blocks)
        self.sms: NDArray[np.int64] = np.zeros(blocks, np.int64)
        self.done = Signal()


class Chip:
    """The chip as one process sees it. It does nothing until it is resumed."""

    def __init__(self, timeline: Timeline, target: Target) -> None:
        self._timeline, self._sms = timeline, multiprocessors(target)
        self._waiting: list[Grid] = []
        self._running = 0
        self._in_round = False
        self._freed: set[Multiprocessor] | None = None
        """The only SMs worth a look, as the waiting kernels fitted no other. None means all."""
        self._on_idle: Callable[[], None] | None = None
        self._resumed = Signal()
        self._suspended_at = self._time_suspended = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def enqueue(self, grid: Grid) -> None:
        insort(self._waiting, grid, key=lambda each: each.priority)
        self._freed = None
        self._wake()

    def suspend(self) -> None:
        self._on_idle, self._resumed, self._suspended_at = None, Signal(), self._timeline.now

    def resume(self, on_idle: Callable[[], None]) -> None:
        self._on_idle = on_idle
        self._time_suspended += self._timeline.now - self._suspended_at
        self._resumed.fire()
        self._wake()

    def _wake(self) -> None:
        if self._waiting and not self._in_round:
            self._round()

    def _round(self) -> None:
        """Kernels go in order. One that waits keeps later ones off every SM that it may use."""
        self._in_round = False
        if not self._on_idle:
            return
        sms, self._freed, seconds = self._sms if self._freed is None else self._freed, set(), 0.0
        for grid in self._waiting:
            allowed = grid.footprint.allowed
            usable = [sm for sm in sms if sm.number in allowed]
            for sm in choose(usable, grid.footprint, grid.blocks - grid.placed):
                self._start(grid, sm)
                seconds = _ROUND
            if grid.placed == grid.blocks:
                self._waiting.remove(grid)
                self._freed, seconds = None, _ROUND + _NEXT_KERNEL
                break
            if not (sms := [sm for sm in sms if sm.number not in allowed]):
                break
        if seconds:
            self._in_round = True
            self._timeline.after(seconds, self._round)

    def _start(self, grid: Grid, sm: Multiprocessor) -> None:
        block, now = grid.placed, self._timeline.now
        grid.starts[block] = start = sm.take(grid.footprint, now)
        grid.sms[block] = sm.number
        grid.placed += 1
        self._running += 1
        seconds = start - now + grid.duration
        worked = now - self._time_suspended + seconds
        self._timeline.after(seconds, partial(self._end, grid, block, sm, worked))

    def _end(self, grid: Grid, block: int, sm: Multiprocessor, worked: float) -> None:
        """`worked` is when the block's work is done, on a clock that stops while suspended."""
        now, again = self._timeline.now, partial(self._end, grid, block, sm, worked)
        left = worked - (now - self._time_suspended)
        if not self._on_idle:
            self._resumed.then(again)
        elif left > _NEGLIGIBLE and not grid.timed:
            self._timeline.after(left, again)
        else:
            grid.ends[block] = now
            self._timeline.after(sm.report(now) - now + _HAND_OVER, partial(self._free, grid, sm))

    def _free(self, grid: Grid, sm: Multiprocessor) -> None:
        sm.release(grid.footprint)
        if self._freed is not None:
            self._freed.add(sm)
        self._running -= 1
        grid.ended += 1
        if grid.ended == grid.blocks:
            grid.done.fire()
        self._wake()
        if self._on_idle and not self.busy:
            self._on_idle()
