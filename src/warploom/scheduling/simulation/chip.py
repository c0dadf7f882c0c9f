"""The block scheduler: which kernel places blocks next, and when they end."""

from __future__ import annotations

import heapq
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from numpy.typing import NDArray

from warploom.scheduling.simulation.events import Signal, Timeline
from warploom.scheduling.simulation.placement import Footprint, Multiprocessors
from warploom.targets import Target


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


@dataclass(order=True)
class _Batch:
    """Blocks of one kernel that started together."""

    end: float
    number: int
    grid: Grid = field(compare=False)
    blocks: slice = field(compare=False)


class Chip:
    """The chip as one process sees it. It does nothing until it is resumed."""

    def __init__(self, timeline: Timeline, target: Target) -> None:
        self._timeline, self._sms = timeline, Multiprocessors(target)
        self._waiting: list[Grid] = []
        self._running: list[_Batch] = []
        self._numbers = count()
        self._on_idle: Callable[[], None] | None = None
        self._suspended_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def enqueue(self, grid: Grid) -> None:
        insort(self._waiting, grid, key=lambda each: each.priority)
        if self._on_idle:
            self._place()

    def suspend(self) -> None:
        self._on_idle, self._suspended_at = None, self._timeline.now

    def resume(self, on_idle: Callable[[], None]) -> None:
        self._on_idle, now = on_idle, self._timeline.now
        for batch in self._running:
            if not batch.grid.timed:
                batch.end += now - self._suspended_at
                self._timeline.after(batch.end - now, self._advance)
        heapq.heapify(self._running)
        self._timeline.after(0, self._advance)

    def _advance(self) -> None:
        if not self._on_idle:
            return
        while self._running and self._running[0].end <= self._timeline.now + 1e-12:
            self._retire(heapq.heappop(self._running))
        self._place()
        if not self.busy:
            self._on_idle()

    def _retire(self, batch: _Batch) -> None:
        grid = batch.grid
        grid.ends[batch.blocks] = self._timeline.now
        self._sms.release(grid.footprint, grid.sms[batch.blocks])
        grid.ended += batch.blocks.stop - batch.blocks.start
        if grid.ended == grid.blocks:
            grid.done.fire()

    def _place(self) -> None:
        """Kernels go in order. One that waits keeps later ones off every SM that it may use."""
        open_sms = np.ones(self._sms.count, bool)
        for grid in list(self._waiting):
            usable = open_sms & grid.footprint.allowed
            self._start(grid, self._sms.place(grid.footprint, grid.blocks - grid.placed, usable))
            if grid.placed == grid.blocks:
                self._waiting.remove(grid)
                continue
            open_sms &= ~grid.footprint.allowed
            if not open_sms.any():
                return

    def _start(self, grid: Grid, sms: NDArray[np.int64]) -> None:
        if not len(sms):
            return
        now, blocks = self._timeline.now, slice(grid.placed, grid.placed + len(sms))
        grid.starts[blocks], grid.sms[blocks], grid.placed = now, sms, blocks.stop
        heapq.heappush(
            self._running, _Batch(now + grid.duration, next(self._numbers), grid, blocks)
        )
        self._timeline.after(grid.duration, self._advance)
