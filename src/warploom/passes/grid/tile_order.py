"""The order in which a parallel loop's tiles start, and where each one lies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from math import prod
from typing import Literal

from warploom.ir import Block, Builder, Value, constant_of, ops
from warploom.ir.dtypes import int64, uint32
from warploom.ir.rewrite import dependencies
from warploom.passes.analysis.streams import walks_tile
from warploom.passes.analysis.trip_counts import capped_product, trips
from warploom.passes.analysis.value_ranges import ValueRanges


class TileOrder:
    """A loop's tiles in the order that they start. A cluster's tiles count as one."""

    def __init__(self, builder: Builder, loop: ops.Parallel, ranges: ValueRanges) -> None:
        self.loop, self.cluster = loop, prod(loop.cluster)
        self.widths = loop.cluster or (1,) * len(loop.axes)
        self.counts = [
            trips(builder, ranges, start, stop, builder.mul(step, width))
            for start, stop, step, width in zip(
                loop.starts, loop.stops, loop.steps, self.widths, strict=True
            )
        ]
        self.count = reduce(
            partial(capped_product, builder, ranges), self.counts, builder.constant(1)
        )
        static = loop.persistent and not loop.dynamic and bool(loop.axes)
        self.paired = static and (_bounds(loop, -1, "stop") or _bounds(loop, -1, "start"))
        """A block takes two tiles at a time, a long one and a short one, to even out the work."""
        self.units = builder.ceildiv(self.count, 1 + self.paired)
        """How many tiles, or pairs of them, there are to hand out."""

    def starts(self, builder: Builder, number: Value, rank: Value) -> list[Value]:
        """Where each axis starts, for the block of this uint32 rank in this uint32 tile."""
        loop, counts = self.loop, [builder.cast(count, uint32) for count in self.counts]
        places: list[Value] = []
        depth = loop.band // self.widths[-2] if len(counts) > 1 else 0
        if depth > 1:
            *counts, rows, columns = counts
            plane = builder.mul(rows, columns)
            number, within = divide(builder, number, plane, last=not counts)
            # Kept within the plane, a band's count of tiles cannot overflow.
            deepest = builder.apply("min", rows, depth)
            band, within = divide(builder, within, builder.mul(columns, deepest))
            top = builder.mul(band, depth)
            # Only the last band can be shallower. So each divisor is one that the host knows.
            full = builder.less(band, builder.floordiv(rows, depth))
            heights = builder.constant(depth, uint32), builder.mod(rows, depth)
            splits = (divide(builder, within, height) for height in heights)
            column, row = (builder.select(full, *pair) for pair in zip(*splits, strict=True))
            places = [builder.add(top, row), column]
        while counts:
            number, place = divide(builder, number, counts.pop(), last=not counts)
            places.insert(0, place)

        starts = []
        for axis, place in enumerate(places):
            pairs = self.paired and axis == len(places) - 1
            if pairs or _bounds(loop, axis, "stop"):  # The long tiles had better start first.
                last = builder.cast(builder.sub(self.counts[axis], 1), uint32)
                if pairs:
                    half, odd = divide(builder, place, builder.constant(2, uint32))
                    place = builder.select(builder.equal(odd, 0), builder.sub(last, half), half)
                else:
                    place = builder.sub(last, place)
            if constant_of(self.counts[axis]) == 1:
                place = builder.constant(0, uint32)
            if (width := self.widths[axis]) > 1:
                rank, own = divide(builder, rank, builder.constant(width, uint32))
                place = builder.add(builder.mul(place, width), own)
            offset = builder.mul(builder.cast(place, int64), loop.steps[axis])
            starts.append(builder.add(loop.starts[axis], offset))
            starts[-1].hint = loop.body.arguments[axis].hint
        return starts


def divide(builder: Builder, a: Value, b: Value, last: bool = False) -> tuple[Value, Value]:
    """Quotient and remainder. The `last` digit of a number is all that is left of it."""
    if last:
        return builder.constant(0, uint32), a
    quotient = builder.floordiv(a, b)
    return quotient, builder.sub(a, builder.mul(quotient, b))


def _bounds(loop: ops.Parallel, axis: int, end: Literal["start", "stop"]) -> bool:
    """Whether a serial loop starts, or stops, where this axis does."""
    if loop.body.find(ops.While):
        return False
    ends = [getattr(x, end) for x in loop.body.find(ops.For) if not walks_tile(x, loop)]
    steering = dependencies(ends, loop.body.ops)
    if any(isinstance(op, ops.Access) for op in steering):
        return False
    return loop.body.arguments[axis] in ends + [x for op in steering for x in op.operands]


@contextmanager
def tile_loop(
    builder: Builder, start: Value, stop: Value, step: Value, counter: Value | None = None
) -> Iterator[Value]:
    """A block's loop over its tiles."""
    with builder.inside(Block((Value(start.type, "tile"),))) as body:
        yield body.arguments[0]
    builder.emit(ops.For(start, stop, step, (), body, unordered=True, tile_counter=counter))
