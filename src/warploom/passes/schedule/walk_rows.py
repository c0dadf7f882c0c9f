"""Lets a tile of a cooperative launch walk through its rows, so that it can have many.

    parallel a {                                 parallel a {
      %x = load(%vector, [d])                      %x = load(%vector, [d])
      %w = load(%matrix, [%a + a, d])       →      %y = for %r in the tile's rows {
      %y = reduce(add, mul(%w, %x), d)               %w = load(%matrix, [%r + r, d])
      store(%out, [%a + a], %y) }                    %t = reduce(add, mul(%w, %x), d)
                                                     yield … + sum(where(a == r, %t, 0), r) }
                                                   store(%out, [%a + a], %y) }

A block then has its whole share of the rows as one tile. What all rows need is worked out once and
stays in registers. What follows the reductions is done once too, with a thread for each row. In
between is a loop that only reads its streams, and waits for no other load.
"""

from __future__ import annotations

from itertools import chain

from warploom.ir import Axis, Block, Builder, Op, Program, Tile, Value, ops
from warploom.ir.dtypes import int32, int64
from warploom.ir.rewrite import (
    clone,
    dependencies,
    effects,
    inputs,
    rewrite,
    substitute,
    written_tensors,
)
from warploom.passes.analysis.accesses import contiguous_axis
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.analysis.loop_info import LoopInfo, loop_info, outer_loops
from warploom.passes.analysis.streams import can_stream, piece_of, runs_ahead
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule.choice import padded
from warploom.passes.simplify.axes import axis_names, fresh_axis, rename_axes
from warploom.passes.simplify.canonicalize import as_sum_of_products
from warploom.passes.simplify.cse import tidy

_SHORTEST_ROW = 128
"""In bytes. A block holds enough shorter rows at once."""


def walk_rows(program: Program, context: Context) -> None:
    loops = [loop for loop in outer_loops(program) if loop.cooperative]
    ranges, names = ValueRanges(program), axis_names(program)
    for info in (loop_info(loop, ranges, context) for loop in loops):
        if can_stream(info, context) and not info.serial and (axis := _row_axis(info)):
            rewrite(info.loop.body, _spell_out)
            rows = _Rows(info, axis)
            if reason := rows.obstacle():
                text = f"its rows are not loaded ahead of the earlier loops, as {reason}"
                context.remark(info.loop.location, "load", text)
            else:
                rows.walk(fresh_axis("_rows", names))
    if loops:
        tidy(program)


def _row_axis(info: LoopInfo) -> str | None:
    """The parallel axis that numbers the whole rows of a matrix which the launch only reads."""
    for load in (op for op in info.loop.body.ops if isinstance(op, ops.Load)):
        along = contiguous_axis(load) or ""
        rows = [axis for axis in load.tile.sizes if axis in info.parallel]
        width = padded(info.wholes.get(along, 0))
        is_long = width * load.tile.dtype.bytes >= _SHORTEST_ROW
        if rows and is_long and runs_ahead(load, info.ranges):
            return rows[0] if piece_of(load, width, info.ranges) else None
    return None


def _spell_out(builder: Builder, op: Op) -> Value | None:
    return as_sum_of_products(builder, op) if isinstance(op, ops.Dot) else None


class _Rows:
    """A loop's ops, parted into those that come before the walk, within it and after it."""

    def __init__(self, info: LoopInfo, axis: str) -> None:
        self.axis, self.span, self.body = axis, info.ranges.axes[axis], info.loop.body
        self.written, body = written_tensors(self.body), self.body.ops
        reductions = [op for op in body if isinstance(op, ops.Reduce) and self._has_rows(op.tile)]
        self.long = {op.axis for op in reductions if op.axis in info.wholes}
        self.totals = [op for op in reductions if op.axis in self.long]
        self.totals = [op for op in self.totals if not self._is_wide(op.results[0])]
        moving, own = {self.span.counter}, []
        for op in body:
            if not moving.isdisjoint(inputs(op)) or any(map(self._has_rows, op.results)):
                moving.update(op.results)
                own.append(op)
        self.within = dependencies(chain(*(op.results for op in self.totals)), own)
        self.wide = [op for op in self.within if any(map(self._is_wide, op.results))]
        self.before, self.after = self._others()

    def _has_rows(self, value: Value) -> bool:
        return any(axis.name == self.axis for axis in value.axes)

    def _is_wide(self, value: Value) -> bool:
        return self._has_rows(value) and not self.long.isdisjoint(value.tile.sizes)

    def _others(self) -> tuple[list[Op], list[Op]]:
        """All that can come before the walk does, so that its loads are under way meanwhile."""
        late = {value for op in self.totals for value in op.results}
        before, after, is_ordered = list[Op](), list[Op](), False
        for op in (op for op in self.body.ops if op not in self.wide and op not in self.totals):
            has_order = bool(effects(op)) and not is_repeatable(op, self.written)
            if not late.isdisjoint(inputs(op)) or (has_order and is_ordered):
                late.update(op.results)
                is_ordered |= has_order
                after.append(op)
            else:
                before.append(op)
        return before, after

    def obstacle(self) -> str | None:
        others = self.before + self.after
        if not self.totals or any(self._is_wide(x) for op in others for x in inputs(op)):
            return "it does more with them than reduce each"
        for op in self.within:
            is_plain = isinstance(op, ops.Reduce) and op.axis != self.axis and not op.captures
            if not is_plain and not is_repeatable(op, self.written):
                return f"they pass through the `{op.name}` of line {op.location.line}"
        late = {x for op in self.after if op not in self.within for x in op.results}
        if any(not late.isdisjoint(inputs(op)) for op in self.within):
            return "they need a value that comes after one of the loop's stores"
        return None

    def walk(self, name: str) -> None:
        b, span = Builder(self.body, self.totals[0].location), self.span
        self.body.ops = self.before
        firsts = [b.identity(op.monoid, op.total_types[0]) for op in self.totals]
        olds = [[Value(value.type) for value in values] for values in firsts]
        counter = Value(Tile(int64), "row")
        copies, step = {span.counter: counter}, Block((counter, *chain(*olds)))
        step.ops = [clone(op, copies) for op in self.within]
        rename_axes(Block((), step.ops), {self.axis: name})
        with b.inside(step):
            passed = b.cast(b.sub(counter, span.counter), int32)
            places = b.add(passed, b.iota(Axis(name), int32))
            is_own = b.equal(b.iota(Axis(self.axis), int32), places)
            for op, old in zip(self.totals, olds, strict=True):
                b.location, pairs = op.location, zip(op.results, b.identity(op.monoid), strict=True)
                placed = tuple(b.select(is_own, copies[x], nothing) for x, nothing in pairs)
                new = b.emit(ops.Reduce(op.combiner, placed, name), *op.total_types)
                step.yields += b.combine(op.monoid, old, new)
        stop = b.apply("min", b.add(span.counter, span.step), span.stop)
        bounds = span.counter, stop, b.value(ops.TileSize(name), Tile(int64))
        loop = ops.For(*bounds, tuple(chain(*firsts)), step, name)
        totals = b.emit(loop, *(value.type for value in loop.initial))
        self.body.ops += self.after
        results = chain(*(op.results for op in self.totals))
        substitute(self.body, dict(zip(results, totals, strict=True)))
