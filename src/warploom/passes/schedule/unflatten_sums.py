"""Turns a dot's serial loop over a flattened index into a nest, whose inner loop is contiguous.

    for %k in 0..9 * %n, axis=k {                     for %t in 0..9 { for %k in 0..%n, axis=k {
      load(%x, [(%k + k) // %n, (%k + k) % %n])   →     load(%x, [%t, %k + k]) } }

No tile then straddles two rows, so the operands come in vectors and not element by element.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from warploom.ir import Axis, Block, Builder, Index, Op, Program, Tile, Value, constant_of, ops
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import rewrite, values_in
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.dots import loads_behind
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.pixels import factors, is_positive
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule.choice import given
from warploom.passes.simplify.canonicalize import canonicalize
from warploom.passes.simplify.cse import tidy

_SHORTEST_ROW = 16
"""Rows must be known to be a multiple of this. Shorter ones would leave a tile almost empty."""


def unflatten_sums(program: Program, context: Context) -> None:
    if not program.body.find(ops.Dot):
        return
    ranges, nested = ValueRanges(program), list[str]()
    shared = {loop.streamed for loop in outer_loops(program)}

    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ops.For) or not op.axis or not (row := _row_length(op, ranges)):
            return None
        if op.axis in shared or given(context.schedule.splits, [op.axis]):
            obstacle = "the schedule shares it among blocks"
        elif ranges.divisor(row) % _SHORTEST_ROW or not is_positive(row, ranges):
            obstacle = f"the rows are not known to be a positive multiple of {_SHORTEST_ROW} long"
        elif constant_of(op.start) != 0 or op.reverse:
            obstacle = "it does not count up from 0"
        else:
            nested.append(op.axis)
            context.remark(op.location, "schedule", "the loop takes one contiguous row at a time")
            return _nest(b, op, row, ranges)
        text = f"the loop does not take one contiguous row at a time, as {obstacle}"
        context.remark(op.location, "schedule", text)
        return None

    rewrite(program.body, rule)
    if nested:
        canonicalize(program, context)
        for access in program.body.find(ops.Access):
            _drop_idle_steps(access)
        tidy(program)


def _position(loop: ops.For) -> Affine:
    assert loop.axis
    return Affine(0, {Axis(loop.axis): 1}, {loop.counter: 1})


def _row_length(loop: ops.For, ranges: ValueRanges) -> Value | None:
    """The number modulo which a loop's positions index the contiguous dimension of an operand."""
    dots = [dot for dot in loop.body.find(ops.Dot) if dot.axis == loop.axis]
    for load in loads_behind(x for dot in dots for x in (dot.a, dot.b)):
        for index, stride in zip(load.indices, load.tensor.tensor.strides, strict=True):
            value, moduli = index.origin, []
            while isinstance(value.op, ops.Apply) and value.op.function == "mod":
                value, modulus = value.op.arguments
                moduli.append(modulus)
            is_row = moduli and stride.value == 1 and ranges.affine(value) == _position(loop)
            if is_row and not moduli[0].axes and moduli[0] not in set(values_in(loop.body)):
                return moduli[0]
    return None


def _rows_in(b: Builder, length: Value, row: Value, ranges: ValueRanges) -> Value | None:
    """A length in rows, if it is a whole and positive number of them."""
    if not is_positive(length, ranges):
        return None
    total, each = constant_of(length), constant_of(row)
    if total is not None and each is not None:
        return b.constant(total // each) if total % each == 0 else None
    others = list(factors(length))
    if row not in others:
        return None
    others.remove(row)
    return reduce(b.mul, others, b.constant(1))


def _nest(b: Builder, loop: ops.For, row: Value, ranges: ValueRanges) -> Sequence[Value]:
    assert loop.axis
    tiles = (value for value in values_in(loop.body) if value.axes)
    positions = {value for value in tiles if ranges.affine(value) == _position(loop)}
    number, counter = Value(Tile(int64), "row"), Value(Tile(int64), loop.counter.hint)
    top = Builder(Block(), loop.location)
    column = top.add(counter, top.iota(Axis(loop.axis)))
    start = top.add(top.mul(number, row), counter)
    quotients = dict.fromkeys(positions, number)
    """For each value that is `column` plus some rows, how many."""

    def rule(inner: Builder, op: Op) -> Value | None:
        match op:
            case ops.Apply("floordiv" | "mod", (value, divisor)) if value in quotients:
                if not (count := _rows_in(inner, divisor, row, ranges)):
                    return None
                is_one = constant_of(count) == 1
                if op.function == "floordiv":
                    whole = quotients[value] if is_one else inner.floordiv(quotients[value], count)
                    return inner.broadcast(whole, op.result.tile)
                left = inner.constant(0) if is_one else inner.mod(quotients[value], count)
                rest = inner.broadcast(inner.add(inner.mul(left, row), column), op.result.tile)
                quotients[rest] = left
                return rest
        return None

    rewrite(loop.body, rule, {loop.counter: start})
    carried = tuple(Value(value.type, value.hint) for value in loop.carried)
    body = Block((counter, *loop.carried), top.block.ops + loop.body.ops, loop.body.yields)
    whole_rows = _rows_in(b, loop.stop, row, ranges)
    with b.inside(Block((number, *carried))) as outer:
        stop = row if whole_rows else b.apply("min", row, b.sub(loop.stop, b.mul(number, row)))
        along_row = ops.For(loop.start, stop, loop.step, carried, body, loop.axis)
        outer.yields = b.emit(along_row, *(value.type for value in carried))
    count = whole_rows or b.add(b.floordiv(b.sub(b.apply("max", loop.stop, 0), 1), row), 1)
    over_rows = ops.For(loop.start, count, b.constant(1), loop.initial, outer)
    return b.emit(over_rows, *(value.type for value in carried))


def _drop_idle_steps(access: ops.Access) -> None:
    """A step of 0 only gives an access an axis, which it may have from another index."""
    moving = {axis for index in access.indices for axis, step in index.steps if step}
    access.indices = tuple(
        Index(origin, tuple(x for x in steps if x[1] or x[0] not in moving))
        for origin, steps in access.indices
    )
