"""Tiles and warps for loops that memory bounds: enough bytes a thread, along contiguous axes."""

from __future__ import annotations

from itertools import cycle
from math import prod

from warploom.ir import ops
from warploom.passes.analysis.accesses import VECTOR_BYTES, nearest_axis
from warploom.passes.analysis.scans import carried_scan
from warploom.passes.schedule import atomic_contention
from warploom.passes.schedule.choice import Choice, power_of_two_from
from warploom.passes.schedule.latency_hiding import resident_blocks, stages_for
from warploom.passes.schedule.loop_traits import HELD, LoopTraits
from warploom.passes.schedule.register_tiles import with_register_tiles
from warploom.passes.schedule.scan_tiles import ScanTiles
from warploom.passes.schedule.strip_tiles import StripTiles
from warploom.passes.schedule.whole_axes import (
    MOST_WARPS,
    ROW_PER_BLOCK,
    across_columns,
    cluster_for,
)

_FEWEST_HELD = 4
_REALIGNED_ROW, _REALIGNED_BYTES = 64, 64
"""The elements that a thread holds of a whole row that is misaligned, and the bytes of another."""
_FEW_EXCHANGES, _FEW_CARRIED = 4, 3
_SHORT_ROW = 4096
"""Up to here, a thread holds two vectors of a row."""
_MANY_KEYS = 8192
"""A multiprocessor that has so many to sort is kept busy."""
_SHORTEST_PART = 8
"""The fewest steps of a serial loop that are worth a block of their own."""


class MemoryBound(LoopTraits):
    def choose(self) -> Choice:
        if (scan := carried_scan(self.info.loop)) and not self.info.loop.body.find(ops.Dot):
            return ScanTiles(self.info, scan, self.context).choose()
        if patched := with_register_tiles(self.info, self.context):
            return patched
        if in_strips := self.in_strips():
            return in_strips
        across = across_columns(self)
        info, lanes, cluster = self.info, self.target.lanes, cluster_for(self)
        per_block = info.largest(self.sizes) // prod(cluster.values())
        needed = power_of_two_from(-(-per_block // (self.held(per_block) * lanes)))
        needed = MOST_WARPS if self.is_long_and_flat() else needed
        bins = atomic_contention.bins(info, self.context)
        # The fewer the blocks, the fewer the totals that they pass on.
        usual = self.target.threads_per_block // lanes if bins else min(max(needed, 4), MOST_WARPS)
        warps = self.schedule.warp_count or usual

        near = set(map(nearest_axis, self.main))
        nearest = [axis for axis in self.free if axis in near]
        if self.realigns:  # A store's head and tail cost most, so its rows grow first.
            stored = {nearest_axis(x) for x in self.main if isinstance(x, ops.Store)}
            nearest.sort(key=lambda axis: axis not in stored)
        room = self.elements_per_thread(len(nearest)) * warps * lanes
        room = self.spread_thin(room, warps * lanes)
        # A walk down columns leaves room for many rows, and makes more blocks. Rows that need
        # their neighbours find them in L1 if the same block has them.
        walked = [*info.serial, *self.summed_over]
        walks_down = (
            any(axis not in near or axis in self.fixed for axis in walked) and not info.wholes
        )
        strip = (8 if self.realigns else 4) * lanes
        widest = strip if walks_down else 8 * lanes if self.reads_neighbours() else room
        if self.realigns and len(self.free) > 1 and not info.serial:
            widest = min(widest, room // warps)  # A warp to a row, so few are idle at its end.
        if info.largest(self.sizes) <= room:
            self.grow(nearest, widest, room)
            for axis in sorted(self.free, key=near.__contains__):
                self.grow([axis], room, room)
        if not self.schedule.warp_count and info.largest(self.sizes) <= lanes:
            warps = 1
        tiles = {axis: self.sizes.get(axis, 1) for axis in self.free} | self.fixed
        gathered = atomic_contention.gathered(info, self.context, self.sizes, warps)
        choice = Choice(tiles, warps, bool(bins or gathered), cluster, bins=bins, gathered=gathered)
        choice.register_tile = across
        choice.stages = 0 if cluster else stages_for(self, tiles)
        choice.resident = resident_blocks(self, warps * lanes, prod(cluster.values()))
        if cluster and self.reloads() and info.tiles(tiles) > self.target.multiprocessors:
            # A block that stays keeps its part of what all rows share, and loads its rows ahead.
            choice.persistent, choice.resident = True, min(choice.resident, 2)
        return choice

    def in_strips(self) -> Choice | None:
        """One element for each thread, where few blocks walk a long `range` loop."""
        strips, before = StripTiles(self.info, self.context), dict(self.sizes)
        if not strips.loops or cluster_for(self) or self.info.loop.body.find(ops.Atomic):
            return None
        warps = self.schedule.warp_count or strips.warps()
        threads, near = warps * self.target.lanes, set(map(nearest_axis, self.main))
        for axis in sorted(self.free, key=lambda axis: axis not in near):
            self.grow([axis], threads, threads)
        sizes, self.sizes = self.sizes, before
        tiles = {axis: sizes.get(axis, 1) for axis in self.free} | self.fixed
        return strips.choose(tiles, sizes, warps)

    def spread_thin(self, room: int, threads: int) -> int:
        """Smaller tiles for element-wise work that would leave multiprocessors without a block."""
        info = self.info
        if info.serial or self.summed_over or info.wholes or self.rank < 2:
            return room
        share = info.tiles(self.sizes) * info.largest(self.sizes) // self.target.multiprocessors
        return min(room, max(power_of_two_from(share), _FEWEST_HELD * threads))

    def held(self, elements: int) -> int:
        """How many of a block's elements each thread should hold."""
        if self.sorted:
            return self.keys_per_thread()
        if self.realigns and self.info.wholes:
            return _REALIGNED_ROW
        if elements >= ROW_PER_BLOCK or self.has_columns:
            return 2 * HELD  # Few warps let several long rows share a multiprocessor.
        is_long = elements > _SHORT_ROW or self.info.loop.body.find(ops.For)
        if self.fixed or is_long or self.is_ordered:
            return HELD
        return 2 * VECTOR_BYTES // max(self.narrowest, 2)

    def keys_per_thread(self) -> int:
        """With more, a sort needs fewer shuffles. With few rows, more threads end it sooner."""
        is_full = (
            self.info.tiles({}) * self.info.largest(self.sizes)
            >= _MANY_KEYS * self.target.multiprocessors
        )
        return HELD // 2 if is_full else HELD // 4

    def parts(self, axis: str) -> int:
        """Enough for several blocks on each multiprocessor, if the parallel axes make too few."""
        tiles = self.choose().tiles
        wanted = 8 * self.target.multiprocessors // self.info.tiles(tiles)
        steps = self.info.extents[axis] // tiles[axis]
        parts = min(wanted, steps // _SHORTEST_PART)
        if self.info.loop.cooperative and parts:  # Its blocks have started, and would only wait.
            idle = self.target.multiprocessors // self.info.tiles(tiles)
            parts = max(parts, min(idle, power_of_two_from(steps)))
        return power_of_two_from(parts + 1) // 2 if parts >= 4 else 1

    def elements_per_thread(self, contiguous_axes: int) -> int:
        """One vector, unless threads exchange values or wait for a load before the next."""
        body = self.info.loop.body
        exchanges = sum(isinstance(op, ops.Reduce | ops.Scan) for op in body.walk())
        narrowest = self.narrowest
        if self.sorted:
            return HELD if self.info.serial else self.keys_per_thread()
        if contiguous_axes > 1:
            return max(VECTOR_BYTES // max(narrowest, 2), 2) ** 2  # A square turns in registers.
        if self.realigns and self.info.wholes:  # A warp takes one row if it can.
            is_short = self.info.largest(self.sizes) <= HELD * self.target.lanes
            return HELD if is_short else _REALIGNED_ROW
        if self.realigns:
            return _REALIGNED_BYTES // max(narrowest, self.widest // 2)
        if any(loop.axis and len(loop.carried) > _FEW_CARRIED for loop in body.find(ops.For)):
            return HELD // 4  # Each sum is kept for every element until the loop ends.
        if self.info.serial or self.summed_over or self.is_ordered:
            return HELD
        if self.reads_neighbours():
            return HELD // 2
        if (
            exchanges > _FEW_EXCHANGES
            and self.info.largest(self.sizes) <= HELD // 2 * self.target.lanes
        ):
            return HELD // 2  # A short row then has few lanes, and each shuffle serves many rows.
        if exchanges:
            return 2 * VECTOR_BYTES // max(narrowest, 2)
        loads = sum(isinstance(access, ops.Load) for access in self.main)
        vectors = (1 if loads > 1 else 2) * (2 if self.draws and loads <= 2 else 1)
        return vectors * VECTOR_BYTES // max(narrowest, 2)

    def grow(self, axes: list[str], most: int, room: int) -> None:
        """Double the axes in turn, up to `most`, while no tile has more than `room` elements."""
        info, sizes, stuck = self.info, self.sizes, set[str]()
        for axis in cycle(axes):
            if len(stuck) == len(axes):
                return
            size = sizes.get(axis, 1)
            held = [prod(sizes.get(x, 1) for x in shape) for shape in info.shapes_with[axis]]
            # A lone axis keeps its size whatever its extent, so that all extents share one kernel.
            lone = len(self.free) == self.rank == 1
            enough = size >= min(most, room if lone else info.extents[axis])
            if held and not enough and 2 * max(held) <= room:
                sizes[axis] = 2 * size
            else:
                stuck.add(axis)
