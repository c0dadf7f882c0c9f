"""Rules for iterations that go through loops in lockstep: a few lanes for each.

A step waits for its loads, so threads should be many and hold little. A ragged loop wastes what its
last step does not fill, so its tile is a fraction of the mean length.
"""

from __future__ import annotations

from math import gcd, prod

from warploom.ir import Block, ops
from warploom.passes.analysis.accesses import VECTOR_BYTES, contiguous_axis, nearest_axis
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.work import computed_on
from warploom.passes.context import Context
from warploom.passes.schedule.choice import Choice, given, padded, power_of_two_from
from warploom.targets.occupancy import occupancy

_WARPS = 4
_LOADS_IN_FLIGHT = 4
"""For each thread and access."""
_STEPS, _STORING_STEPS = 4, 2
"""Those of a ragged loop of the mean length. Stores need more lanes, as L1 does not merge them."""
_LEAST_STEP = 8
"""With less, a row has one lane, and a warp waits for the longest of 32 rows."""
_ALONE = 8
"""The elements that a thread loads at once where the whole block walks one loop."""
_LIGHT_WORK = 8
"""Operations on floats in one step."""
_SPARE_REGISTERS, _FEWEST_REGISTERS, _MOST_REGISTERS = 32, 48, 128
_WAVES = 4
"""Threads hold less where there would be fewer blocks for each multiprocessor."""


def is_irregular(body: Block) -> bool:
    """Whether a grid's loops are ragged or scattered. If not, it is like any parallel loop."""
    if body.find(ops.While) or any(loop.mean_length for loop in body.find(ops.For)):
        return True
    accesses = (x for loop in body.find(ops.For) for x in loop.body.find(ops.Access))
    return not all(contiguous_axis(access) for access in accesses if access.tile.axes)


def for_lockstep(info: LoopInfo, context: Context) -> Choice:
    lanes, body = context.target.lanes, info.loop.body
    fixed = given(context.schedule.tiles, info.parallel + info.serial)
    tiles = dict.fromkeys(info.parallel + info.serial, 1) | fixed
    warps, accesses = context.schedule.warp_count or _WARPS, body.find(ops.Access)
    vector = max((_vector(info, access) for access in accesses), default=1)
    one_each = warps * lanes * vector
    room = one_each * _LOADS_IN_FLIGHT

    def largest(axes: list[str]) -> int:
        """The elements of the largest tile that has one of some axes."""
        sizes = {axis: padded(size) for axis, size in (info.wholes | tiles).items()}
        shapes = (shape for axis in axes for shape in info.shapes_with[axis])
        return max((prod(sizes[axis] for axis in shape) for shape in shapes), default=0)

    def grow(axis: str, most: int, room: int, fewest_blocks: int = 0) -> None:
        while axis not in fixed and tiles[axis] < most and 0 < 2 * largest([axis]) <= room:
            if info.tiles(tiles) < 2 * fewest_blocks:
                return
            tiles[axis] *= 2

    # Each iteration has its own tiles along an inner axis. The others serve the whole block.
    beside_parallel = set[str]().union(*(y for x in info.parallel for y in info.shapes_with[x]))
    inner = [axis for axis in info.serial[::-1] if axis in beside_parallel]
    ragged = {loop.axis for loop in body.find(ops.For) if loop.mean_length}
    stores = any(ragged.intersection(x.tile.sizes) for x in body.find(ops.Store))
    for axis in inner:
        most = info.extents[axis]
        if axis in ragged:
            most = min(most, max(most // (_STORING_STEPS if stores else _STEPS), _LEAST_STEP))
        if any(contiguous_axis(x) not in (axis, None) for x in accesses if axis in x.tile.sizes):
            most = 1  # The lanes had better go along the axis that is contiguous.
        grow(axis, max(most, _LOADS_IN_FLIGHT), room // warps)
    near, chips = set(map(nearest_axis, accesses)), context.target.multiprocessors
    for axis in sorted(info.parallel, key=near.__contains__)[::-1]:
        grow(axis, info.extents[axis], one_each, chips)
        if inner:  # Otherwise a thread's iterations would only take turns.
            grow(axis, info.extents[axis], room, _WAVES * chips)
    for axis in inner:
        grow(axis, info.extents[axis], room)
    for axis in (axis for axis in info.serial[::-1] if axis not in inner):
        grow(axis, 2 * room, max(room, _ALONE * warps * lanes))
    needed = power_of_two_from(-(-largest(info.parallel) // lanes))
    warps = context.schedule.warp_count or min(warps, needed)
    registers = _registers(info, -(-largest(info.parallel) // (warps * lanes * vector)))
    resident = registers and occupancy(context.target, warps * lanes, registers, 0).blocks
    return Choice(tiles, warps, resident=resident)


def _registers(info: LoopInfo, depth: int) -> int:
    """A thread's allowance where its loops do little but load `depth` times each, or else 0.

    Without one, ptxas saves registers by waiting for some loads before it starts the others.
    """
    loops = [loop for loop in info.loop.body.find(ops.For) if loop.axis]
    work = [sum(computed_on(op) is not None for op in loop.walk()) for loop in loops]
    if (
        not loops
        or max(work) > _LIGHT_WORK
        or max(len(x.carried) for x in loops) > _LIGHT_WORK // 4
    ):
        return 0
    words = max(
        sum(_vector(info, x) * -(-x.tile.dtype.bytes // 4) for x in loop.body.find(ops.Load))
        for loop in loops
    )
    registers = max(_SPARE_REGISTERS + 3 * depth * words // 2, _FEWEST_REGISTERS)
    return registers - registers % 8 if registers <= _MOST_REGISTERS else 0


def _vector(info: LoopInfo, access: ops.Access) -> int:
    """The elements that one instruction is likely to move."""
    axis = contiguous_axis(access) or ""
    width = VECTOR_BYTES // max(access.tensor.dtype.bytes, 2)
    return gcd(width, info.wholes[axis]) if axis in info.wholes else 1
