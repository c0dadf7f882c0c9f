"""The block scheduler. It works in rounds, each on the room that it has heard of by then."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.scheduling.simulation.events import Signal, Timeline
from warploom.scheduling.simulation.footprints import Footprint
from warploom.scheduling.simulation.layout import sites
from warploom.scheduling.simulation.placement import Multiprocessor, choose
from warploom.scheduling.simulation.routes import Network, Route, Start
from warploom.targets import Target

_PASS, _NEXT_KERNEL = 6.3e-9, 213e-9
"""What each pass of a round takes, and what a kernel's last round takes more."""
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


class _Block(NamedTuple):
    grid: Grid
    number: int
    sm: Multiprocessor
    start: Start
    worked: float
    """When its work is done, on a clock that stops while the chip is suspended."""


class Chip:
    """The chip as one process sees it. It does nothing until it is resumed."""

    def __init__(self, timeline: Timeline, target: Target, chance: Random) -> None:
        self._timeline, network = timeline, Network(chance)
        self._sms = [
            Multiprocessor(target, site.number, rank, Route(network, site))
            for rank, site in enumerate(sites(target.multiprocessors))
        ]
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
            for chosen in choose(usable, grid.footprint, grid.blocks - grid.placed):
                seconds += _PASS
                for sm in chosen:
                    self._start(grid, sm)
            if grid.placed == grid.blocks:
                self._waiting.remove(grid)
                self._freed, seconds = None, seconds + _NEXT_KERNEL
                break
            if not (sms := [sm for sm in sms if sm.number not in allowed]):
                break
        if seconds:
            self._in_round = True
            self._timeline.after(seconds, self._round)

    def _start(self, grid: Grid, sm: Multiprocessor) -> None:
        number, now = grid.placed, self._timeline.now
        start = sm.route.launch(now, grid, grid.footprint.warps, idle=not sm.blocks)
        sm.take(grid.footprint)
        grid.starts[number], grid.sms[number] = start.time, sm.number
        grid.placed += 1
        self._running += 1
        seconds = start.time - now + grid.duration
        block = _Block(grid, number, sm, start, now - self._time_suspended + seconds)
        self._timeline.after(seconds, partial(self._end, block))

    def _end(self, block: _Block) -> None:
        grid, now = block.grid, self._timeline.now
        left = block.worked - (now - self._time_suspended)
        if not self._on_idle:
            self._resumed.then(partial(self._end, block))
        elif left > _NEGLIGIBLE and not grid.timed:
            self._timeline.after(left, partial(self._end, block))
        else:
            grid.ends[block.number], warps = now, grid.footprint.warps
            wait = block.sm.route.exit_delay(now, warps, grid.timed)
            if stalled := block.start.stalled_warps:
                self._timeline.after(wait, partial(self._leave, block, warps - stalled, False))
                wait += block.start.stall
            self._timeline.after(wait, partial(self._leave, block, stalled or warps, True))

    def _leave(self, block: _Block, warps: int, last: bool) -> None:
        now = self._timeline.now
        heard = block.sm.route.report(now, warps)
        self._timeline.after(heard - now, partial(self._free, block, warps, last))

    def _free(self, block: _Block, warps: int, last: bool) -> None:
        grid = block.grid
        block.sm.release(grid.footprint, warps, last)
        if self._freed is not None:
            self._freed.add(block.sm)
        self._running -= last
        grid.ended += last
        if grid.ended == grid.blocks:
            grid.done.fire()
        self._wake()
        if self._on_idle and not self.busy:
            self._on_idle()
