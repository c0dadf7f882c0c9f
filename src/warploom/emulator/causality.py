"""Which accesses to global memory a warp knows to be over, in its own cluster and in others.

Barriers order the warps of one cluster, and `Clocks` follows those. Between clusters there are only
atomics. A release leaves a vector clock at its element, with a column for each actor of the launch
that it has heard of, and an acquire picks that clock up. The rest of the cluster learns of it
through the barriers that follow. This is the causality order of the PTX ISA's memory model.
"""

from __future__ import annotations

from collections import defaultdict, deque

import numpy as np

from warploom.emulator.clocks import GLOBAL, Clocks
from warploom.ir.arithmetic import Array

Columns = dict[tuple[int, int], int]
"""The column of each actor, by its cluster's first block and its number there."""
NOTHING = np.zeros(0, np.int32)


def joined(clock: Array, other: Array) -> Array:
    """All that two clocks know. Neither is changed, so elements and warps may share them."""
    if len(clock) < len(other):
        clock, other = other, clock
    if clock is other or not len(other):
        return clock
    clock = clock.copy()
    np.maximum(clock[: len(other)], other, out=clock[: len(other)])
    return clock


class Causality:
    """What the warps of one cluster know."""

    def __init__(self, clocks: Clocks, columns: Columns) -> None:
        self.clocks, self.cluster, self.columns = clocks, clocks.blocks[0], columns
        self.actors: set[int] = set()
        """Those that have made an access, and so need a column."""
        self._heard = [NOTHING] * clocks.warps
        self._fenced = [NOTHING] * clocks.warps
        self._unheard: defaultdict[int, defaultdict[int, deque[tuple[int, Array]]]]
        self._unheard = defaultdict(lambda: defaultdict(deque))
        """For each warp, the stamps and clocks of the other warps' acquires."""

    def is_over(self, warp: int, cluster: int, actor: int, stamp: int) -> bool:
        """Whether an access comes before what a warp does next. Its lanes count as one."""
        clocks = self.clocks
        if cluster == self.cluster and (
            stamp <= clocks.known[warp, GLOBAL, actor]
            or actor == warp
            or (actor == clocks.copies(warp) and stamp <= clocks.private[actor])
        ):
            return True
        column = self.columns.get((cluster, actor))
        if column is None:
            return False
        heard = self._catch_up(warp)
        return column < len(heard) and bool(stamp <= heard[column])

    def fence(self, warp: int) -> None:
        """A proxy fence for global memory covers all that the warp knows to be over."""
        self._fenced[warp] = self.release(warp) if self.actors else NOTHING

    def is_fenced(self, warp: int, cluster: int, actor: int, stamp: int) -> bool:
        column, fenced = self.columns.get((cluster, actor)), self._fenced[warp]
        return column is not None and column < len(fenced) and bool(stamp <= fenced[column])

    def release(self, warp: int) -> Array:
        """The clock that a warp's release leaves."""
        actors = sorted(self.actors)
        columns = [self.columns.setdefault((self.cluster, a), len(self.columns)) for a in actors]
        clock = np.zeros(max(columns) + 1, np.int32)
        clock[columns] = self.clocks.publish(warp)[GLOBAL, actors]
        return joined(clock, self._catch_up(warp))

    def acquire(self, warp: int, clock: Array) -> None:
        heard = self._heard[warp]
        if len(clock) <= len(heard) and (clock <= heard[: len(clock)]).all():
            return
        self._heard[warp] = joined(heard, clock)
        for other in range(self.clocks.warps):
            if other != warp:
                self._unheard[other][warp].append((self.clocks.now, clock))

    def _catch_up(self, warp: int) -> Array:
        """What a warp has acquired, with what others had acquired before it met them."""
        for other, acquires in self._unheard[warp].items():
            while acquires and acquires[0][0] <= self.clocks.known[warp, GLOBAL, other]:
                self._heard[warp] = joined(self._heard[warp], acquires.popleft()[1])
        return self._heard[warp]
