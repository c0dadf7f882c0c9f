"""Moving part of a parallel loop's work into a loop before it, with a temporary between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from warploom.errors import Location
from warploom.ir import (
    Axis,
    Block,
    Builder,
    Effect,
    Fact,
    Index,
    Op,
    Program,
    Tensor,
    Tile,
    Value,
    ops,
)
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import (
    blocks_in,
    captures,
    clone,
    dependencies,
    substitute,
    values_in,
    written_tensors,
)
from warploom.passes.analysis import trip_counts
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.simplify.axes import axis_names, fresh_axis, rename_axes, start_at


class Rows(NamedTuple):
    """A temporary with a row for each iteration of a loop, and each position of some other axes."""

    memory: Value
    loop: ops.Parallel
    axes: tuple[Axis, ...]

    def indices(self, b: Builder, origin: Value, axis: Axis) -> tuple[Index, ...]:
        loop, names = self.loop, [name for name, _ in self.axes]
        rows = [
            Index(b.sub(counter, start), ((name, 1),) if name in names else ())
            for name, counter, start in zip(
                loop.axes, loop.body.arguments, loop.starts, strict=True
            )
        ]
        rows += [Index(b.constant(0), ((name, 1),)) for name in names if name not in loop.axes]
        return *rows, Index(origin, ((axis.name, 1),))

    def store(self, b: Builder, tile: Value, axis: Axis, origin: Value | None = None) -> None:
        b.emit(ops.Store(self.memory, self.indices(b, origin or b.constant(0), axis), tile))

    def load(self, b: Builder, axis: Axis) -> Value:
        load = ops.Load(self.memory, self.indices(b, b.constant(0), axis))
        return b.value(load, Tile.of(self.memory.dtype, (*self.axes, axis)))


class Fission:
    def __init__(self, program: Program, loop: ops.Parallel, location: Location) -> None:
        self.program, self.loop, self.location = program, loop, location
        self.ranges, self.taken = ValueRanges(program), axis_names(program)

    def before(self, op: Op, made: Block) -> None:
        """Put some ops before one of the program's."""
        home = next(block for block in blocks_in(self.program.body) if op in block.ops)
        home.ops[home.ops.index(op) : home.ops.index(op)] = made.ops

    def whole(self, label: str, extent: int) -> Axis:
        name = fresh_axis(label, self.taken)
        declaration = ops.Whole(name, extent)
        declaration.location = self.location
        self.program.body.ops.insert(0, declaration)
        return Axis(name)

    def why_no_rows(self, tile: Tile) -> str | None:
        loop = self.loop
        if loop.cooperative or loop.every_block or loop.body.find(ops.Parallel):
            return "only the GPU knows how many rows there are"
        if any(axis not in self.ranges.wholes and axis not in loop.axes for axis in tile.sizes):
            return "its tile has a serial axis"
        return None

    def rows(self, hint: str, like: Tile, length: int) -> Rows:
        """Memory for a row of this length at each position of a tile."""
        host, loop, wholes = Builder(Block(), self.location), self.loop, self.ranges.wholes
        bounds = zip(loop.starts, loop.stops, strict=True)
        sizes = [trip_counts.length(host, self.ranges, *pair) for pair in bounds]
        sizes += map(host.constant, [*(wholes[x] for x in like.sizes if x in wholes), length])
        outer, stride = len(sizes) - 1, Fact(None, self.ranges.divisor(sizes[-1]))
        kind = Tensor(
            like.dtype, (*[Fact()] * outer, Fact(length)), (*[stride] * outer, Fact(1)), 16
        )
        memory = host.value(ops.Temporary(tuple(sizes)), kind)
        memory.hint = hint
        self.before(loop, host.block)
        return Rows(memory, loop, like.axes)

    def recipe(self, tile: Value) -> list[Op] | None:
        """The loop's ops that give a tile, if they could just as well run before the loop."""
        body, written = self.loop.body, written_tensors(self.loop.body)
        recipe = Block(body.arguments, dependencies([tile], body.ops), (tile,))
        is_pure = all(
            op.effects == Effect.NONE or is_repeatable(op, written) for op in recipe.walk()
        )
        return recipe.ops if is_pure and set(values_in(body)).isdisjoint(captures(recipe)) else None

    def emit(self, body: Block, extent: int, axis: str | None = None) -> None:
        """Run a copy of a body before the loop. Its last argument counts one more dimension."""
        host, loop = Builder(Block(), self.location), self.loop
        axes = *loop.axes, axis
        steps = (
            *loop.steps,
            host.value(ops.TileSize(axis), Tile(int64)) if axis else host.constant(1),
        )
        starts, stops = (*loop.starts, host.constant(0)), (*loop.stops, host.constant(extent))
        host.emit(ops.Parallel(axes, starts, stops, steps, body))
        sizes = [x.op for x in captures(host.block) if isinstance(x.op, ops.TileSize)]
        mapping: dict[Value, Value] = {}
        copied = Block((), [clone(op, mapping) for op in (*sizes, *host.block.ops)])
        tiled = (*axes, *(op.axis for op in body.find(ops.For)))
        rename_axes(copied, {name: fresh_axis(name, self.taken) for name in tiled if name})
        self.before(loop, copied)

    def compute_before(self, tile: Value, axis: str, recipe: Sequence[Op]) -> None:
        """Compute a tile in a loop where its whole axis is parallel, and load it in its place."""
        extent, counter = self.ranges.wholes[axis], Value(Tile(int64), axis.rstrip("'"))
        rows = self.rows(tile.hint or "elements", tile.tile.without(axis), extent)
        mapping: dict[Value, Value] = {}
        body = Block((*self.loop.body.arguments, counter), [clone(op, mapping) for op in recipe])
        rows.store(Builder(body, self.location), mapping[tile], Axis(axis))
        start_at(body, axis, counter)
        self.emit(body, extent, axis)
        b = Builder(Block(), self.location)
        substitute(self.loop.body, {tile: rows.load(b, Axis(axis))})
        self.before(recipe[-1], b.block)
