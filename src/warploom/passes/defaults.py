"""The schedule that a loop gets where the user's says nothing.

Every rule reads the IR, the sizes and the target. `docs/schedules.md` gives the reasons.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import cycle
from math import prod
from typing import NamedTuple

from warploom.ir import Value, ops
from warploom.ir.types import labels
from warploom.passes.analysis.accesses import VECTOR_BYTES, nearest_axis
from warploom.passes.analysis.dots import free_axes, instructions_for, is_chained, loads_behind
from warploom.passes.analysis.survey import Survey
from warploom.passes.context import Context
from warploom.targets import Target

HELD = 32
"""The elements of a row that a thread likes to hold. Twice as many is the most."""
ROW_WARPS = 16
ROW_PER_BLOCK = 16384
"""A longer row is spread over a cluster, where it can be."""


@dataclass
class Choice:
    tiles: dict[str, int]
    warps: int
    persistent: bool = False
    cluster: dict[str, int] = field(default_factory=dict)
    band: int = 1


def given(pairs: tuple[tuple[str, int], ...], axes: list[str]) -> dict[str, int]:
    """What a schedule says by label, by axis."""
    said = dict(pairs)
    return {axis: said[label] for axis in axes for label in labels(axis)[::-1] if label in said}


def power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def padded(size: int) -> int:
    """The next size that is at most 8 times a power of two, so that threads can share it out."""
    unit = max(power_of_two_from(size) // 8, 1)
    return power_of_two_from(size) if size <= 32 else -(-size // unit) * unit


def matrix_dots(found: Survey) -> list[ops.Dot]:
    return [dot for dot in found.loop.body.find(ops.Dot) if all(free_axes(dot))]


def can_spread(found: Survey) -> bool:
    return not any(isinstance(x, ops.Dot | ops.Scan | ops.Atomic) for x in found.loop.body.walk())


def oversized_axis(found: Survey, context: Context) -> str | None:
    """A whole axis that is too long for the chip even when every tile size is 1."""
    if not found.wholes:
        return None
    target = context.target
    longest = max(found.wholes, key=found.wholes.__getitem__)
    if any(longest in dot.a.tile.sizes | dot.b.tile.sizes for dot in matrix_dots(found)):
        return longest if found.wholes[longest] > 256 else None
    warps = context.schedule.warp_count or ROW_WARPS
    blocks = target.blocks_per_cluster if can_spread(found) else 1
    blocks = given(context.schedule.clusters, [longest]).get(longest, blocks)
    room = 2 * HELD * target.lanes * min(warps, ROW_WARPS) * blocks
    sizes = {axis: padded(extent) for axis, extent in found.wholes.items()}
    return longest if found.largest(sizes) > room else None


def choose(found: Survey, context: Context) -> Choice:
    fixed = given(context.schedule.tiles, found.parallel + found.serial)
    if matrix_dots(found):
        return _Products(found, context, fixed).choose()
    return _streaming(found, context, fixed)


def _streaming(found: Survey, context: Context, fixed: dict[str, int]) -> Choice:
    """For a loop that memory bounds: enough bytes in flight, along the contiguous axes."""
    target, body = context.target, found.loop.body
    sizes = {axis: padded(size) for axis, size in (found.wholes | fixed).items()}
    cluster = given(context.schedule.clusters, list(found.wholes))
    if found.wholes and not cluster and can_spread(found):
        longest = max(found.wholes, key=found.wholes.__getitem__)
        wanted = power_of_two_from(-(-found.largest(sizes) // ROW_PER_BLOCK))
        if min(wanted, target.blocks_per_cluster) > 1 and sizes[longest] > ROW_PER_BLOCK:
            cluster = {longest: min(wanted, target.blocks_per_cluster)}
    per_block = found.largest(sizes) // prod(cluster.values())
    needed = power_of_two_from(-(-per_block // (HELD * target.lanes)))
    warps = context.schedule.warp_count or min(max(needed, 4), ROW_WARPS)

    accesses = [access for access in body.find(ops.Access) if access.tile.axes]
    rank = max((len(access.tile.axes) for access in accesses), default=0)
    main = [access for access in accesses if len(access.tile.axes) == rank]
    free = [axis for axis in (found.parallel + found.serial)[::-1] if axis not in fixed]
    nearest = [axis for axis in free if any(nearest_axis(access) == axis for access in main)]
    narrowest = min((access.tensor.dtype.bytes for access in main), default=4)
    gathers = len(nearest) > 1 or any(isinstance(x, ops.Reduce | ops.Scan) for x in body.walk())
    held = HELD if gathers else 2 * VECTOR_BYTES // max(narrowest, 2)
    room = held * warps * target.lanes

    def grow(axes: list[str], most: int) -> None:
        """Double the axes in turn, for as long as the tiles fit."""
        stuck: set[str] = set()
        for axis in cycle(axes):
            if len(stuck) == len(axes):
                return
            size = sizes.get(axis, 1)
            used = any(axis in shape for shape in found.shapes)
            # A lone axis keeps its size whatever its extent, so that all extents share one kernel.
            enough = size >= min(most, room if len(free) == rank == 1 else found.extents[axis])
            if used and not enough and found.largest(sizes | {axis: 2 * size}) <= room:
                sizes[axis] = 2 * size
            else:
                stuck.add(axis)

    # A walk down columns leaves room for many rows, and makes more blocks.
    walks_down = any(axis not in nearest for axis in found.serial) and not found.wholes
    grow(nearest, target.lanes if walks_down else room)
    for axis in free:
        grow([axis], room)
    if not context.schedule.warp_count and found.largest(sizes) <= target.lanes:
        warps = 1
    return Choice({axis: sizes.get(axis, 1) for axis in free} | fixed, warps, cluster=cluster)


class _Unit(NamedTuple):
    """A kind of multiplier, and the tiles that suit it as (rows, columns, warps), best first."""

    rate: int
    """Multiply-adds in a cycle on one multiprocessor."""
    depth_bytes: int
    tiles: tuple[tuple[int, int, int], ...]


_SMALL = ((64, 64, 4), (64, 32, 4), (32, 32, 4), (16, 32, 4), (16, 16, 4))
_WARPGROUPS = _Unit(
    2048,
    128,
    ((128, 256, 8), (128, 192, 8), (128, 128, 8), (128, 64, 8), (64, 128, 4), *_SMALL[:2]),
)
_WARPS = _Unit(1024, 64, ((128, 128, 4), (128, 64, 4), (128, 64, 8), *_SMALL))
_SCALAR = _Unit(128, 64, ((128, 128, 8), (128, 64, 8), *_SMALL))

_BYTES_PER_CYCLE = 48
_CYCLES_PER_TILE = 1000
_ACCUMULATOR_REGISTERS = 176


class _Products:
    """For a loop around matrix products: the tile that a simple model finds fastest."""

    def __init__(self, found: Survey, context: Context, fixed: dict[str, int]) -> None:
        self.found, self.context, self.fixed = found, context, fixed
        self.target: Target = context.target
        self.dots = matrix_dots(found)
        best = instructions_for(self.dots[0], self.target)[:1]
        self.unit = _SCALAR if not best else _WARPGROUPS if best[0].warps > 1 else _WARPS

    def choose(self) -> Choice:
        found = self.found
        options = [(self.sizes(rows, columns), warps) for rows, columns, warps in self.unit.tiles]
        if warps := self.context.schedule.warp_count:
            options = [(sizes, warps) for sizes, _ in options]
        elif self.fixed:
            options = [(sizes, self.warps_for(sizes, warps)) for sizes, warps in options]
        fitting = [option for option in options if self.fits(*option)] or options[-1:]
        sizes, warps = min(fitting, key=lambda option: self.cycles(option[0]))
        choice = Choice({axis: sizes[axis] for axis in found.parallel + found.serial}, warps)

        rows, columns = (self.main(axes) for axes in free_axes(self.dots[0]))
        many = found.tiles(sizes) > self.target.multiprocessors
        if {rows, columns} == set(found.parallel[-2:]):
            choice.band = max(2048 // sizes[found.parallel[-2]], 1)
        if self.unit is _WARPGROUPS and found.even:
            choice.persistent = many
            pairs = rows in found.parallel and -(-found.extents[rows] // sizes[rows]) % 2 == 0
            simple = found.spans(rows) and not found.loop.body.find(ops.Parallel)
            if many and pairs and simple and sizes[rows] > 1:
                choice.cluster = {rows: 2}
        return choice

    def main(self, axes: list[str]) -> str:
        """Of an operand's free axes, the one that is given a size."""
        order = [*self.found.parallel, *self.found.serial, *self.found.wholes]
        return max(axes, key=lambda axis: (self.found.extents[axis] >= 16, order.index(axis)))

    def sizes(self, rows: int, columns: int) -> dict[str, int]:
        sizes = dict.fromkeys(self.found.parallel + self.found.serial, 1)
        sizes |= {dot.axis: max(self.unit.depth_bytes // dot.a.dtype.bytes, 8) for dot in self.dots}
        sizes |= {self.main(free_axes(dot)[1]): columns for dot in self.dots}
        sizes |= {self.main(free_axes(dot)[0]): rows for dot in self.dots}
        return sizes | self.found.wholes | self.fixed

    def warps_for(self, sizes: Mapping[str, int], usual: int) -> int:
        """The warps for tiles that the user chose."""
        rows = sizes[self.main(free_axes(self.dots[0])[0])]
        if self.unit is _WARPGROUPS:
            usual = 12 if rows % 192 == 0 else 8 if rows % 128 == 0 else 4
        crowded = self.registers(sizes, usual) > _ACCUMULATOR_REGISTERS
        return 8 if crowded and usual == 4 else usual

    def registers(self, sizes: Mapping[str, int], warps: int) -> int:
        held = [dot.result for dot in self.dots]
        held += [dot.a for dot in self.dots if not isinstance(dot.a.op, ops.Load)]
        return sum(_bytes(value, sizes) for value in held) // (4 * warps * self.target.lanes)

    def streamed(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """The bytes of operands that each step of a serial loop loads, and that stay put."""
        moving = resting = 0
        for operand in {operand for dot in self.dots for operand in (dot.a, dot.b)}:
            size = sum(_bytes(load.result, sizes) for load in loads_behind(operand))
            if any(axis in operand.tile.sizes for axis in self.found.serial):
                moving += size
            else:
                resting += size
        return moving, resting

    def fits(self, sizes: Mapping[str, int], warps: int) -> bool:
        moving, resting = self.streamed(sizes)
        most = _ACCUMULATOR_REGISTERS if self.unit is _WARPGROUPS else 128
        if self.unit is _SCALAR and is_chained(self.found.loop.body):
            most, resting = 64, resting + _bytes(self.dots[0].result, sizes)
        buffers = 2 if self.target.async_copy else 1
        return (
            self.registers(sizes, warps) <= most
            and buffers * moving + resting < self.target.shared_per_block
        )

    def cycles(self, sizes: Mapping[str, int]) -> float:
        found = self.found
        work = sum(
            prod(sizes[axis] for axis in dot.a.tile.sizes | dot.b.tile.sizes) for dot in self.dots
        )
        math, memory = work / self.unit.rate, self.streamed(sizes)[0] / _BYTES_PER_CYCLE
        walked = {a for dot in self.dots for a in dot.a.tile.sizes if a in found.serial}
        steps = prod(-(-found.extents[axis] // sizes[axis]) for axis in walked)
        waves = -(-found.tiles(sizes) // self.target.multiprocessors)
        return waves * (steps * (max(math, memory) + memory / 8) + _CYCLES_PER_TILE)


def _bytes(value: Value, sizes: Mapping[str, int]) -> int:
    return value.dtype.bytes * prod(sizes[axis.name] for axis in value.axes)
