"""Reductions and scans: within a thread, then by shuffles, then through shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from math import gcd

from warploom.ir import Axis, Digit, Layout, Tile, Value, ops
from warploom.passes.lower import registers, shared_memory
from warploom.passes.lower.threads import Threads, held
from warploom.passes.promote_shared import PARTS


def _lane_digits(layout: Layout, axis: str) -> Iterator[tuple[Digit, int]]:
    """An axis's lane digits, each with the distance between the lanes that differ by one in it."""
    distance = 1
    for digit in layout.lanes:
        if digit.axis == axis:
            yield digit, distance
        distance *= digit.size


def _doublings(count: int) -> list[int]:
    return [1 << bit for bit in range(count.bit_length() - 1)]


def reduce(b: Threads, op: ops.Reduce) -> Value:
    total = _reduce_in_warp(b, op.combiner, b.get(op.tile), op.tile.tile, op.axis)
    if not op.scratch:
        return total
    parts = _exchange(b, total, op.tile.tile, op.axis, op.scratch, over_lanes=True)
    return _reduce_in_warp(b, op.combiner, *parts, PARTS)


def _reduce_in_warp(
    b: Threads, combiner: ops.Combiner, value: Value, tile: Tile, axis: str
) -> Value:
    assert tile.layout
    total = b.value(ops.Reduce(combiner, value, axis), value.tile.without(axis))
    for digit, distance in _lane_digits(tile.layout, axis):
        for step in _doublings(digit.size):
            total = b.apply(combiner, total, b.shuffle("xor", total, b.number(step * distance)))
    return total


def _exchange(
    b: Threads, partial: Value, tile: Tile, axis: str, scratch: Value, over_lanes: bool
) -> tuple[Value, Tile]:
    """Give every warp the partial results of all warps along an axis, as a tile over `PARTS`."""
    layout, target = tile.layout, shared_memory.buffer(b, scratch)
    assert layout
    axes, count = scratch.tile.axes, 1

    def numbered(digits: tuple[Digit, ...], limit: int) -> list[Digit]:
        """The digits of the axis, counting parts instead for as long as there are any."""
        nonlocal count
        result = []
        for digit in digits:
            size = gcd(digit.size, limit // count)
            ours = [Digit(PARTS, size, count), Digit(None, digit.size // size)]
            result += ours if digit.axis == axis else [digit]
            count *= size if digit.axis == axis else 1
        return result

    parts, rest = scratch.tile.sizes[PARTS], layout.project(set(tile.sizes) - {axis})
    writers = Layout.of(rest.lanes, numbered(layout.warps, parts), numbered(layout.blocks, parts))
    count = 1
    readers = Layout.of(numbered(layout.lanes, parts if over_lanes else 1), rest.warps, rest.blocks)

    written = Tile(tile.dtype, axes, writers)
    value = b.broadcast(partial, held(written))
    if blocks := [digit.size for digit in layout.blocks if digit.axis == axis]:
        loops = [x for x in b.launch.body.walk() if isinstance(x, ops.For | ops.While)]
        if any(scratch.op in loop.body.find(ops.Allocate) for loop in loops):
            b.emit(ops.Barrier("cluster"))  # The others must be done with the last round's parts.
        for rank in range(blocks[0]):
            shared_memory.write(b, target, written, value, block=b.number(rank))
        b.emit(ops.Barrier("cluster"))
    else:
        shared_memory.write(b, target, written, value)
        b.block_barrier()
    gathered = Tile(tile.dtype, axes, readers)
    return shared_memory.read(b, target, gathered), gathered


def scan(b: Threads, op: ops.Scan) -> Value:
    """Work up the axis's digits. Each adds what comes before it, and hands on its total."""
    tile, axis = op.tile.tile, op.axis
    layout = tile.layout
    assert layout
    # Each register digit becomes an axis of its own, with the slowest first in sorted order.
    pattern = layout.registers(axis, tile.sizes[axis])
    names = {stride: f"{axis}/{len(pattern) - i}" for i, (_, stride) in enumerate(pattern)}
    value = b.get(op.tile)
    split = [Axis(names[stride], count) for count, stride in reversed(pattern)]
    order = [x for own in value.axes for x in (split if own.name == axis else [own])]
    kind = Tile.of(tile.dtype, order)
    numbers = registers.numbered(value.tile).reshape([size for _, size in order])
    numbers = numbers.transpose([order.index(own) for own in kind.axes])
    result = total = registers.pick(b, [value], numbers, kind)

    lanes = {digit.stride: distance for digit, distance in _lane_digits(layout, axis)}
    owned = {digit.stride: (digit, own) for digit, own in b.digits(layout) if digit.axis == axis}
    before: Value | None = None
    for stride in sorted(names | owned):
        if stride == 1 and stride in names:
            result = b.value(ops.Scan(result, names[stride]), result.type)
            total = registers.along(b, result, names[stride], -1)
            continue
        if stride in names:
            earlier, total = _scan_registers(b, total, names[stride])
        elif stride in lanes:
            earlier, total = _scan_lanes(b, total, *owned[stride], lanes[stride])
        else:
            earlier, total = _scan_warps(b, total, op, owned[stride][1])
        before = b.add(before, earlier) if before else earlier
    result = b.add(result, before) if before else result
    return registers.pick(b, [result], numbers.ravel().argsort(), value.tile)


def _scan_registers(b: Threads, value: Value, axis: str) -> tuple[Value, Value]:
    parts = [registers.along(b, value, axis, i) for i in range(value.tile.sizes[axis])]
    *earlier, total = accumulate(parts, b.add)
    zero = b.broadcast(b.constant(0, value.dtype), total.tile)
    return registers.stacked(b, [zero, *earlier], axis), total


def _scan_lanes(
    b: Threads, value: Value, digit: Digit, own: Value, distance: int
) -> tuple[Value, Value]:
    for step in _doublings(digit.size):
        lower = b.shuffle("up", value, b.number(step * distance))
        value = b.select(b.less(own, step), value, b.add(lower, value))
    earlier = b.select(b.equal(own, 0), 0, b.shuffle("up", value, b.number(distance)))
    return earlier, b.shuffle("index", value, b.apply("or", b.lane, (digit.size - 1) * distance))


def _scan_warps(b: Threads, value: Value, op: ops.Scan, own: Value) -> tuple[Value, Value]:
    assert op.scratch
    if extra := [axis.name for axis in value.axes if axis.name not in op.tile.tile.sizes]:
        return _scan_warps_each(b, value, op, own, extra[0])
    parts, _ = _exchange(b, value, op.tile.tile, op.axis, op.scratch, over_lanes=False)
    places = b.iota(Axis(PARTS, parts.tile.sizes[PARTS]), own.dtype)
    earlier = b.select(b.less(places, own), parts, 0)
    return (
        b.value(ops.Reduce("add", earlier, PARTS), value.type),
        b.value(ops.Reduce("add", parts, PARTS), value.type),
    )


def _scan_warps_each(
    b: Threads, value: Value, op: ops.Scan, own: Value, axis: str
) -> tuple[Value, Value]:
    """Where registers own digits above the warps', each of their values takes a turn."""
    results = []
    for place in range(value.tile.sizes[axis]):
        if place:
            b.block_barrier()
        results.append(_scan_warps(b, registers.along(b, value, axis, place), op, own))
    earlier, totals = zip(*results, strict=True)
    return registers.stacked(b, earlier, axis), registers.stacked(b, totals, axis)
