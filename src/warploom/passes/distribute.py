"""Turns each parallel loop into a launch whose blocks find their tiles from their numbers.

    parallel([m, n], …) body(%m, %n) { … }    →    launch(%tiles) body(%block, %blocks) {
                                                     %m = …; %n = …; … }

A persistent block loops over every `%blocks`-th tile. Where only the device can count the tiles,
as for a `parallel` inside a `grid`, all blocks walk the outer loop and deal out the inner tiles.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce
from math import prod

from warploom.ir import Block, Builder, Op, Program, Tile, Value, ops
from warploom.ir.dtypes import int32, int64, uint32
from warploom.ir.rewrite import dependencies, inline, rewrite
from warploom.passes.analysis.survey import outer_loops
from warploom.passes.context import Context
from warploom.passes.cse import tidy


def distribute(program: Program, context: Context) -> None:
    outer = set(outer_loops(program))

    def rule(builder: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, ops.Parallel) or op not in outer:
            return None
        body = Block((Value(Tile(int32), "block"), Value(Tile(int32), "blocks")))
        nested = bool(op.body.find(ops.Parallel))
        if nested:
            most = context.target.multiprocessors * context.target.blocks_per_multiprocessor
            grid = builder.constant(most)
            with builder.inside(body):
                _deal_nest(builder, op, *body.arguments)
        else:
            tiles = _Tiles(builder, op)
            grid = builder.mul(tiles.turns, tiles.cluster)
            with builder.inside(body):
                _deal(builder, op, tiles, *body.arguments)
        persistent = op.persistent or nested
        cluster = prod(op.cluster)
        launch = ops.Launch(grid, body, op.warps, op.stages, cluster, op.spread, persistent)
        builder.emit(replace(launch, resident=op.resident))
        return []

    rewrite(program.body, rule)
    tidy(program)


class _Tiles:
    """A loop's tiles in the order that they start. A cluster's tiles count as one."""

    def __init__(self, builder: Builder, loop: ops.Parallel) -> None:
        self.loop, self.cluster = loop, prod(loop.cluster)
        self.widths = loop.cluster or (1,) * len(loop.axes)
        self.counts = [
            _trips(builder, start, stop, builder.mul(step, width))
            for start, stop, step, width in zip(
                loop.starts, loop.stops, loop.steps, self.widths, strict=True
            )
        ]
        self.count = reduce(builder.mul, self.counts, builder.constant(1))
        self.paired = loop.persistent and bool(loop.axes) and _grows_heavier(loop, -1)
        """A block takes two tiles at a time, a long one and a short one, to even out the work."""
        self.turns = builder.ceildiv(self.count, 1 + self.paired)

    def starts(self, builder: Builder, number: Value, rank: Value) -> list[Value]:
        """Where each axis starts, for the block of this uint32 rank in this uint32 tile."""
        loop, counts = self.loop, [builder.cast(count, uint32) for count in self.counts]
        places: list[Value] = []
        depth = loop.band // self.widths[-2] if len(counts) > 1 else 0
        if depth > 1:
            *counts, rows, columns = counts
            plane = builder.mul(rows, columns)
            number, within = _divide(builder, number, plane, last=not counts)
            # Kept within the plane, a band's count of tiles cannot overflow.
            deepest = builder.apply("min", rows, depth)
            band, within = _divide(builder, within, builder.mul(columns, deepest))
            top = builder.mul(band, depth)
            height = builder.apply("min", builder.sub(rows, top), depth)
            column, row = _divide(builder, within, height)
            places = [builder.add(top, row), column]
        while counts:
            number, place = _divide(builder, number, counts.pop(), last=not counts)
            places.insert(0, place)

        starts = []
        for axis, place in enumerate(places):
            if _grows_heavier(loop, axis):
                last = builder.cast(builder.sub(self.counts[axis], 1), uint32)
                if self.paired:
                    half, odd = _divide(builder, place, builder.constant(2, uint32))
                    place = builder.select(builder.equal(odd, 0), builder.sub(last, half), half)
                else:
                    place = builder.sub(last, place)
            if (width := self.widths[axis]) > 1:
                rank, own = _divide(builder, rank, builder.constant(width, uint32))
                place = builder.add(builder.mul(place, width), own)
            offset = builder.mul(builder.cast(place, int64), loop.steps[axis])
            starts.append(builder.add(loop.starts[axis], offset))
            starts[-1].hint = loop.body.arguments[axis].hint
        return starts


def _trips(builder: Builder, start: Value, stop: Value, step: Value) -> Value:
    return builder.ceildiv(builder.apply("max", builder.sub(stop, start), 0), step)


def _divide(builder: Builder, a: Value, b: Value, last: bool = False) -> tuple[Value, Value]:
    """Quotient and remainder. The `last` digit of a number is all that is left of it."""
    if last:
        return builder.constant(0, uint32), a
    quotient = builder.floordiv(a, b)
    return quotient, builder.sub(a, builder.mul(quotient, b))


def _grows_heavier(loop: ops.Parallel, axis: int) -> bool:
    """Whether a serial loop stops where this axis does. Its long tiles had better start first."""
    if loop.body.find(ops.While):
        return False
    stops = [inner.stop for inner in loop.body.find(ops.For)]
    steering = dependencies(stops, loop.body.ops)
    if any(isinstance(op, ops.Access) for op in steering):
        return False
    return loop.body.arguments[axis] in stops + [x for op in steering for x in op.operands]


@contextmanager
def _every(builder: Builder, start: Value, stop: Value, step: Value) -> Iterator[Value]:
    with builder.inside(Block((Value(start.type, "tile"),))) as body:
        yield body.arguments[0]
    builder.emit(ops.For(start, stop, step, (), body, unordered=True))


def _deal(builder: Builder, loop: ops.Parallel, tiles: _Tiles, block: Value, blocks: Value) -> None:
    size = builder.constant(tiles.cluster, uint32)
    first, rank = _divide(builder, builder.cast(block, uint32), size)
    if not loop.persistent:
        inline(builder, loop.body, tiles.starts(builder, first, rank))
        return
    step = builder.floordiv(builder.cast(blocks, uint32), size)
    with ExitStack() as loops:
        number = loops.enter_context(
            _every(builder, first, builder.cast(tiles.turns, uint32), step)
        )
        if tiles.paired:
            start = builder.mul(number, 2)
            stop = builder.apply("min", builder.add(start, 2), builder.cast(tiles.count, uint32))
            number = loops.enter_context(_every(builder, start, stop, builder.constant(1, uint32)))
        inline(builder, loop.body, tiles.starts(builder, number, rank))


def _deal_nest(builder: Builder, outer: ops.Parallel, block: Value, blocks: Value) -> None:
    """The deal goes on from one outer iteration to the next, so small ones fill other blocks."""
    groups, zero = _Tiles(builder, outer), builder.constant(0, uint32)
    block, blocks = builder.cast(block, uint32), builder.cast(blocks, uint32)
    group, first = Value(Tile(uint32), "group"), Value(Tile(uint32), "first")
    with builder.inside(Block((group, first))) as body:
        inline(builder, outer.body, groups.starts(builder, group, zero))
        (inner,) = body.find(ops.Parallel)
        body.ops.remove(inner)
        tiles = _Tiles(builder, inner)
        count = builder.cast(tiles.count, uint32)
        with _every(builder, first, count, blocks) as number:
            inline(builder, inner.body, tiles.starts(builder, number, zero))
        ahead = builder.sub(builder.add(first, blocks), builder.mod(count, blocks))
        body.yields = (builder.mod(ahead, blocks),)
    bounds = zero, builder.cast(groups.count, uint32), builder.constant(1, uint32)
    builder.emit(ops.For(*bounds, (block,), body, unordered=True), first.type)
