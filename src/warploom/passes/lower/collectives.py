"""Reductions and scans: within a thread, then by shuffles, then through shared memory.

A combiner need not commute, so both work up the digits of the axis from the lowest, whoever owns
them. Only a reduction that does commute may combine all of a thread's registers first.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce as fold
from itertools import accumulate
from math import gcd, prod
from typing import NamedTuple

from warploom.ir import Axis, Block, Digit, Layout, Tile, Value, ops
from warploom.ir.layout import expand
from warploom.passes.layout.promote_shared import PARTS
from warploom.passes.lower import registers, shared_memory
from warploom.passes.lower.pipelines import Cursor
from warploom.passes.lower.shared_memory import Buffer
from warploom.passes.lower.threads import Threads, held

Tuples = tuple[Value, ...]
"""A thread's share of a tile of tuples: one value for each place in the tuple."""

_MANY_WARPS = 4
"""The warp that holds a row's end takes both ways of a branch, so it should be one of several."""


class _Step(NamedTuple):
    """A digit of the axis, within one warp."""

    stride: int
    size: int
    distance: int = 0
    """Between the lanes that differ by one in it. It is 0 where registers own the digit."""


def _steps(tile: Tile, axis: str) -> list[_Step]:
    """The digits that registers and lanes own, from the lowest."""
    assert tile.layout
    found = [_Step(stride, size) for size, stride in tile.layout.registers(axis, tile.sizes[axis])]
    distance = 1
    for digit in tile.layout.lanes:
        if digit.axis == axis:
            found.append(_Step(digit.stride, digit.size, distance))
        distance *= digit.size
    return sorted(found)


def _doublings(count: int) -> list[int]:
    return [1 << bit for bit in range(count.bit_length() - 1)]


def open_cluster(b: Threads) -> dict[ops.Reduce, Cursor]:
    """Set up the reductions across a cluster. Each gets a cursor over its two slots."""
    cursors = {}
    for op in b.launch.body.find(ops.Reduce):
        if op.mbarriers and isinstance(op.mbarriers.op, ops.Allocate):
            cursors[op] = Cursor(b, op.mbarriers.shared.slots, "round")
            start, step = b.address_of(op.mbarriers.op), op.mbarriers.shared.slot_bytes
            with b.when(b.equal(b.thread, 0)):
                for slot in range(op.mbarriers.shared.slots):
                    b.emit(ops.MbarrierInit(b.add(start, slot * step), 1))
    b.emit(ops.Fence("mbarrier"))
    b.emit(ops.Barrier())
    b.emit(ops.Barrier("cluster", relaxed=True))
    return cursors


def reduce(b: Threads, op: ops.Reduce, cursor: Cursor | None) -> Tuples:
    work = _Collective(b, op)
    if op.steers == "thread":
        return work.without(work.reduce_registers(work.values, op.axis), op.axis)
    if op.monoid.commutes:
        values = _without_edge_mask(b, op) or work.values
        total = work.reduce_in_warp(values, op.tile.tile, op.axis)
    else:
        total = work.reduce_steps(work.values, work.steps, op.axis)
    if op.runs:
        return (b.broadcast(work.without(total, op.axis)[0], held(op.result.tile)),)
    if not op.scratch:
        return work.without(total, op.axis)
    lanes = prod(step.size for step in work.steps if step.distance)
    over_lanes = op.monoid.commutes or lanes >= op.scratch[0].tile.sizes[PARTS]
    written, gathered = work.part_tiles(over_lanes)
    parts = work.exchange(total, written, gathered, cursor)
    return work.reduce_in_warp(parts, gathered, PARTS)


def _without_edge_mask(b: Threads, op: ops.Reduce) -> Tuples | None:
    """A thread's own total of a long realigned row, which most threads find without any mask.

    Such a row is short of instructions, and its mask would cost two for each element.
    """
    layout, axis = op.tile.tile.layout, op.axis
    loads = (x for x in b.launch.body.find(ops.Load) if x.realigned and axis in x.tile.sizes)
    if not layout or not op.kind or axis in b.ranges.axes or not any(loads):
        return None
    if prod(x.size for x in layout.warps + layout.blocks if x.axis == axis) < _MANY_WARPS:
        return None
    match b.get(op.tile).op:
        case ops.Apply("select", (Value(op=ops.Apply("lt", (steps, room))), tile, fill)) if (
            isinstance(steps.op, ops.Iota) and not room.axes and tile.axes == b.get(op.tile).axes
        ):
            last = int(expand(steps.op.pattern).max()) if steps.op.pattern else steps.tile.elements
            with b.inside(Block()) as inner:
                inner.yields = (b.reduce(op.kind, tile, axis),)
            with b.inside(Block()) as edge:
                # `<=`, so that the mask is not shared with one outside the branch.
                live = b.apply("le", steps, b.sub(room, 1))
                edge.yields = (b.reduce(op.kind, b.select(live, tile, fill), axis),)
            total = b.value(ops.If(b.less(last, room), inner, edge), inner.yields[0].type)
            return (b.broadcast(total, Tile.of(total.dtype, (*total.axes, Axis(axis, 1)))),)
    return None


def scan(b: Threads, op: ops.Scan) -> Tuples:
    """Each thread scans its runs of neighbours, and adds what comes before each run."""
    work = _Scan(b, op)
    has_runs = work.steps and not work.steps[0].distance
    count, rest = (work.steps[0].size, work.steps[1:]) if has_runs else (1, work.steps)
    runs = work.scan_registers(work.values, count)
    before, total = work.before(runs[-1], rest)
    return *work.interleaved(work.after(before, run) for run in runs), *total


class _Collective:
    def __init__(self, b: Threads, op: ops.Reduce | ops.Scan) -> None:
        self.b, self.op, self.monoid, self.tile = b, op, op.monoid, op.tile.tile
        self.values, self.captures = (tuple(map(b.get, x)) for x in (op.tiles, op.captures))
        parts = op.scratch[0].tile.sizes[PARTS] if op.scratch else 1
        self.run = self.tile.sizes[op.axis] // parts
        """Where order matters, so many neighbours lie within one warp, and make one part."""
        self.steps = [step for step in _steps(self.tile, op.axis) if step.stride < self.run]

    def combine(self, a: Tuples, b: Tuples) -> Tuples:
        return self.b.combine(self.monoid, a, b, self.captures)

    def select(self, condition: Value, a: Tuples, b: Tuples) -> Tuples:
        return tuple(self.b.select(condition, x, y) for x, y in zip(a, b, strict=True))

    def shuffled(self, values: Tuples, mode: ops.ShuffleMode, lane: Value) -> Tuples:
        return tuple(self.b.shuffle(mode, value, lane) for value in values)

    def without(self, values: Tuples, axis: str) -> Tuples:
        """Drop an axis along which the thread has one register."""
        return tuple(registers.along(self.b, value, axis, 0) for value in values)

    def slices(self, values: Tuples, axis: str, count: int) -> list[Tuples]:
        """The first of every `count` registers along an axis, then the second, and so on."""
        spans = (slice(start, None, count) for start in range(count))
        return [tuple(registers.along(self.b, x, axis, span) for x in values) for span in spans]

    def reduce_in_warp(self, values: Tuples, tile: Tile, axis: str) -> Tuples:
        steps = _steps(tile, axis)
        if self.monoid.commutes:
            values = self.reduce_registers(values, axis)
            steps = sorted((x for x in steps if x.distance), key=lambda step: step.distance)
        return self.without(self.reduce_steps(values, steps, axis), axis)

    def reduce_registers(self, values: Tuples, axis: str) -> Tuples:
        if kind := self.monoid.kind:
            return (self.b.reduce(kind, values[0], axis),)
        every = _Step(1, values[0].tile.sizes[axis])
        return self.without(self.reduce_steps(values, [every], axis), axis)

    def reduce_steps(self, values: Tuples, steps: Iterable[_Step], axis: str) -> Tuples:
        b = self.b
        for _, size, distance in steps:
            for step in _doublings(size) if distance else ():
                low, high = values, self.shuffled(values, "xor", b.number(step * distance))
                if not self.monoid.commutes:
                    is_low = b.equal(b.apply("and", b.lane, step * distance), 0)
                    low, high = self.select(is_low, low, high), self.select(is_low, high, low)
                values = self.combine(low, high)
            while size > 1 and not distance:
                count = size if size % 2 else 2
                values, size = fold(self.combine, self.slices(values, axis, count)), size // count
        return values

    def part_tiles(self, over_lanes: bool) -> tuple[Tile, Tile]:
        """The partial results, as their warps write them and as all warps read them."""
        layout, axis, kind = self.tile.layout, self.op.axis, self.op.scratch[0].tile
        assert layout
        rest, parts = layout.project(set(self.tile.sizes) - {axis}), kind.sizes[PARTS]
        writers = layout.coarsened(axis, PARTS, self.run)
        if isinstance(self.op, ops.Reduce) and self.monoid.commutes:
            warps, below = _counting(layout.warps, axis, 1, parts)
            writers = Layout.of(rest.lanes, warps, _counting(layout.blocks, axis, below, parts)[0])
        lanes, _ = _counting(layout.lanes, axis, 1, parts if over_lanes else 1)
        readers = Layout.of(lanes, rest.warps, rest.blocks)
        return replace(kind, layout=writers), replace(kind, layout=readers)

    def exchange(
        self, values: Tuples, written: Tile, gathered: Tile, cursor: Cursor | None = None
    ) -> Tuples:
        """Publish the thread's partial results, and give those of all warps and blocks."""
        b, op, partials = self.b, self.op, []
        for value, scratch in zip(values, op.scratch, strict=True):
            if op.axis in value.tile.sizes:
                value = registers.renamed(b, value, op.axis, PARTS)
            partials.append(b.broadcast(b.cast(value, scratch.dtype), held(written)))
        buffers = [shared_memory.buffer(b, scratch) for scratch in op.scratch]
        if cursor and isinstance(op, ops.Reduce) and op.mbarriers:
            buffers = _send_parts(b, partials, written, buffers, op.mbarriers, cursor)
        else:
            for buffer, partial in zip(buffers, partials, strict=True):
                shared_memory.write(b, buffer, written.astype(partial.dtype), partial)
            b.block_barrier()
        parts = (shared_memory.read(b, x, gathered.astype(x.kind.dtype)) for x in buffers)
        return tuple(b.cast(part, x.dtype) for part, x in zip(parts, values, strict=True))


class _Scan(_Collective):
    """Lists here are in the order that the scan meets their items."""

    def __init__(self, b: Threads, op: ops.Scan) -> None:
        super().__init__(b, op)
        self.reverse, self.direction = op.reverse, -1 if op.reverse else 1

    def after(self, before: Tuples | None, values: Tuples) -> Tuples:
        return self.combine(before, values) if before else values

    def interleaved(self, items: Iterable[Tuples]) -> Tuples:
        places = zip(*list(items)[:: self.direction], strict=True)
        return tuple(registers.interleaved(self.b, place, self.op.axis) for place in places)

    def scan_registers(self, values: Tuples, count: int) -> list[Tuples]:
        slices = self.slices(values, self.op.axis, count)
        return list(accumulate(slices[:: self.direction], self.combine))

    def before(self, totals: Tuples, steps: Sequence[_Step]) -> tuple[Tuples | None, Tuples]:
        """Given the totals of runs, what comes before each run, if anything can, and all of it."""
        if not steps and self.op.scratch:
            return self.before_warp(totals)
        if not steps:
            return None, self.without(totals, self.op.axis)
        step, *higher = steps
        if step.distance:
            earlier, totals = self.before_lane(totals, step)
            outer, total = self.before(totals, higher)
            return self.after(outer, earlier), total
        *earliers, totals = self.scan_registers(totals, step.size)
        outer, total = self.before(totals, higher)
        first = outer or self.b.identity(self.monoid, totals[0].tile)
        return self.interleaved([first, *(self.after(outer, x) for x in earliers)]), total

    def before_lane(self, values: Tuples, step: _Step) -> tuple[Tuples, Tuples]:
        b, bits = self.b, (step.size - 1) * step.distance
        lane = b.apply("xor", b.lane, bits if self.reverse else 0)
        rank = b.apply("and", lane, bits)

        def behind(values: Tuples, lanes: int) -> Tuples:
            if not self.reverse:
                return self.shuffled(values, "up", b.number(lanes))
            return self.shuffled(values, "index", b.remainder(b.add(b.lane, lanes), b.target.lanes))

        for lanes in (count * step.distance for count in _doublings(step.size)):
            longer = self.combine(behind(values, lanes), values)
            values = self.select(b.less(rank, lanes), values, longer)
        nothing = b.identity(self.monoid)
        earlier = self.select(b.equal(rank, 0), nothing, behind(values, step.distance))
        last = (
            b.sub(b.lane, b.apply("and", b.lane, bits))
            if self.reverse
            else b.apply("or", b.lane, bits)
        )
        return earlier, self.shuffled(values, "index", last)

    def before_warp(self, totals: Tuples) -> tuple[Tuples, Tuples]:
        """Each thread reads all the parts, and keeps the running total as it gets to its own."""
        b, (written, gathered) = self.b, self.part_tiles(over_lanes=False)
        parts = self.exchange(totals, written, gathered)
        own = b.add(b.origin(written.layout, PARTS), b.offsets(written, PARTS))
        own = registers.renamed(b, own, PARTS, self.op.axis)
        first, *later = range(gathered.sizes[PARTS])[:: self.direction]
        before = b.identity(self.monoid, totals[0].tile)
        total = tuple(registers.along(b, x, PARTS, first) for x in parts)
        for place in later:
            before = self.select(b.equal(own, place), total, before)
            total = self.combine(total, tuple(registers.along(b, x, PARTS, place) for x in parts))
        return before, total


def _send_parts(
    b: Threads,
    partials: Sequence[Value],
    tile: Tile,
    scratch: Sequence[Buffer],
    mbarriers: Value,
    cursor: Cursor,
) -> list[Buffer]:
    """Trade parts with all blocks, and give the slots that have them. A barrier would cost a fence.

    Two slots are enough: whoever has all parts of a round knows that the last round's were read.
    """
    assert tile.layout
    if any(digit.axis is None for digit in tile.layout.warps):
        b.block_barrier()  # Some warps send nothing, so the senders must speak for them.
    slot, parity = cursor.advance()
    mbarrier = b.add(b.get(mbarriers), b.mul(slot, mbarriers.shared.slot_bytes))
    targets = [Buffer(x.kind, b.add(x.address, b.mul(slot, x.kind.slot_bytes))) for x in scratch]
    size = tile.elements * sum(partial.dtype.bytes for partial in partials)
    b.emit(ops.MbarrierArrive(mbarrier, size, b.equal(b.thread, 0)))
    for target, partial in zip(targets, partials, strict=True):
        shared_memory.send(b, target, tile.astype(partial.dtype), partial, mbarrier)
    b.emit(ops.MbarrierWait(mbarrier, parity))
    return targets


def _counting(
    digits: tuple[Digit, ...], axis: str, stride: int, parts: int
) -> tuple[list[Digit], int]:
    """Digits in which an axis's count parts instead, while there are any, and the next stride."""
    result = []
    for digit in digits:
        if digit.axis != axis:
            result.append(digit)
            continue
        size = gcd(digit.size, parts // stride)
        result += [Digit(PARTS, size, stride), Digit(None, digit.size // size)]
        stride *= size
    return result, stride
