"""Tiles, strips and stages for long `range` loops whose blocks are too few to hide latency.

The steps of such a loop cannot overlap, so it gets as many threads as it has elements, and each
iteration takes a strip of steps, which share their waits and their addresses.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from warploom.ir import Tile, ops
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.strips import strided_accesses
from warploom.passes.context import Context
from warploom.passes.schedule.choice import Choice, power_of_two_from

_FEWEST_TRIPS = 64
_MOST_ELEMENTS = 1024
"""For each multiprocessor. With more, its warps hide one another's waits."""
_MOST_WARPS = 4
_STEPS = (32, 16, 8, 4)
_MOST_HELD = 96
"""The elements that a thread loads and stores in a strip."""
_MOST_INSTRUCTIONS = 1024
"""The ops of a strip, for each element that a thread has of their results."""
_BYTES_IN_FLIGHT = 49152
_FEWEST_STAGES, _MOST_STAGES = 2, 6


class StripTiles:
    def __init__(self, info: LoopInfo, context: Context) -> None:
        self.info, self.schedule, self.target = info, context.schedule, context.target
        self.elements = info.tiles({}) * info.largest(info.wholes)
        """Of one step, in all blocks."""
        is_narrow = self.elements <= _MOST_ELEMENTS * self.target.multiprocessors
        is_plain = not (info.serial or info.loop.must_persist or info.loop.body.find(ops.Dot))
        possible = is_narrow and is_plain and self.target.async_copy
        self.loops = [x for x in info.loop.body.find(ops.For) if possible and self._gains(x)]

    def _gains(self, loop: ops.For) -> bool:
        """Whether a loop is long and has loads to join. A recurrence is taken to be long."""
        recurs = bool(loop.carried and loop.body.find(ops.Store))
        if self.info.trips.get(loop, _FEWEST_TRIPS if recurs else 0) < _FEWEST_TRIPS:
            return False
        if loop.body.find(ops.Reduce) and not recurs:
            return False  # `defer-reductions` may take those out of the loop.
        return any(isinstance(x, ops.Load) for x in strided_accesses(loop, self.info.ranges))

    def warps(self) -> int:
        """Few enough to leave no multiprocessor without a block, but a thread for each of a row."""
        row, lanes = self.info.largest(self.info.wholes), self.target.lanes
        threads = max(self.elements // self.target.multiprocessors, row)
        return min(power_of_two_from(-(-threads // lanes)), _MOST_WARPS)

    def choose(self, tiles: dict[str, int], sizes: Mapping[str, int], warps: int) -> Choice | None:
        """The longest strips that fit with these tiles, if any do."""
        threads, target = warps * self.target.lanes, self.target
        blocks = min(
            -(-self.info.tiles(tiles) // target.multiprocessors), _MOST_ELEMENTS // threads
        )
        room = target.shared_per_block * 3 // 4 // max(blocks, 1)

        def elements(tile: Tile) -> int:
            return prod(sizes.get(axis, 1) for axis in tile.sizes)

        def share(tiles: list[Tile]) -> int:
            return sum(-(-elements(tile) // threads) for tile in tiles)

        bodies = [loop.body for loop in self.loops]
        held = max(share([x.tile for x in body.find(ops.Access)]) for body in bodies)
        work = max(share([x.tile for op in body.ops for x in op.results]) for body in bodies)
        loaded, stored = (
            sum(elements(x.tile) * x.tile.dtype.bytes for body in bodies for x in body.find(kind))
            for kind in (ops.Load, ops.Store)
        )
        for steps in _STEPS:
            ahead = -(-_BYTES_IN_FLIGHT // (max(blocks, 1) * steps * loaded))
            stages = self.schedule.stage_count or max(min(ahead + 1, _MOST_STAGES), _FEWEST_STAGES)
            fits = (steps + 1) * (stages * loaded + stored) <= room
            if fits and steps * held <= _MOST_HELD and steps * work <= _MOST_INSTRUCTIONS:
                return Choice(tiles, warps, stages=stages, strips=dict.fromkeys(self.loops, steps))
        return None
