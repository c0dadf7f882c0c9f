"""Gives each computation the one spelling that later passes look for.

    %i = add(%m, mul(iota(d), 2))
    %x = load(%t, [%i])                 %x = load(%t, [%m + 2*d])
    %p = dot(%x, %y, d)          →      %s = dot(%x, %y, d, accumulator=%acc)
    %s = add(%acc, %p)

It also folds constants, moves broadcasts outwards, and names equal sizes alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from warploom.ir import Builder, Index, Op, Program, Value, constant_of, ops
from warploom.ir.builder import narrowest
from warploom.ir.ranges import MODERATE
from warploom.ir.rewrite import blocks_in, inline, rewrite, users
from warploom.passes.analysis.affine import MOST_TERMS
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.simplify.cse import drop_unused


def canonicalize(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)

    def rule(builder: Builder, op: Op) -> Value | Sequence[Value] | None:
        match op:
            case ops.Size():
                return ranges.size(builder, op.tensor, op.dimension)
            case ops.Access():
                op.indices = tuple(_with_steps(builder, index, ranges) for index in op.indices)
            case ops.Apply("div", (_, divisor)) if divisor.axes != op.result.axes:
                # One reciprocal serves all the elements that share a divisor.
                op.function = "fastdiv"
            case ops.Apply("add", (counter, Value(op=ops.TileSize() as step))):
                return _tile_end(builder, counter, step.result, ranges)
            case ops.Apply("add" | "sub") if op.result.axes:
                sum_ = ranges.affine(op.result)
                if sum_.steps and sum_.is_regular and len(sum_.terms) > MOST_TERMS // 2:
                    # Summed apart, the scalars become one term, and the steps stay known.
                    return builder.broadcast(sum_.build(builder), op.result.tile)
            case ops.For():
                op.start = _near_start(builder, op.start, op.stop, ranges)
        return fold(builder, op)

    rewrite(program.body, rule)
    drop_unused(program.body)
    _accumulate(program)
    drop_unused(program.body)


def find_steps(program: Program) -> None:
    """Give every index its steps, after a pass has made tiles of scalars."""
    ranges = ValueRanges(program)

    def rule(builder: Builder, op: Op) -> Value | Sequence[Value] | None:
        if isinstance(op, ops.Access):
            op.indices = tuple(_with_steps(builder, index, ranges) for index in op.indices)
        return fold(builder, op)

    rewrite(program.body, rule)


def as_sum_of_products(builder: Builder, dot: ops.Dot) -> Value:
    """A dot as element-wise products and a reduction, for one that is no matrix product."""
    total = builder.mul(*(builder.cast(x, dot.result.dtype) for x in (dot.a, dot.b)))
    if dot.axis in total.tile.sizes:
        total = builder.reduce("add", total, dot.axis)
    return builder.add(dot.accumulator, total) if dot.accumulator else total


def fold(builder: Builder, op: Op) -> Value | Sequence[Value] | None:
    """The rule that simplifies an op whose operands have become known."""
    match op:
        case ops.Apply():
            arguments, result = [narrowest(value) for value in op.arguments], op.result.tile
            if simpler := builder.simplified(op.function, arguments, result.dtype):
                return builder.broadcast(simpler, result)
            if tuple(arguments) != op.arguments and not result.layout:
                narrow = builder.apply(op.function, *arguments, dtype=result.dtype)
                return builder.broadcast(narrow, result)
        case ops.Broadcast():
            return builder.broadcast(narrowest(op.tile), op.result.tile)
        case ops.If(warps=0) if (known := constant_of(op.condition)) is not None:
            return inline(builder, op.then if known else op.otherwise, ())
        case ops.Load() | ops.Store() | ops.Atomic() if op.mask and constant_of(op.mask):
            op.mask = None
    return None


def _tile_end(builder: Builder, counter: Value, step: Value, ranges: ValueRanges) -> Value | None:
    """The end of a full tile stays at the largest int64, and does not wrap around."""
    if ranges.interval(counter).plus(ranges.interval(step)).fits():
        return None
    return builder.add(builder.apply("min", counter, builder.sub(2**63 - 1, step)), step)


def _near_start(builder: Builder, start: Value, stop: Value, ranges: ValueRanges) -> Value:
    """A start that is never far past the stop, so that what passes add to it cannot wrap."""
    beyond = 2 ** max(ranges.interval(stop).high, 2**30).bit_length()
    far = beyond <= MODERATE < ranges.interval(start).high
    return builder.apply("min", start, beyond) if far else start


def _with_steps(builder: Builder, index: Index, ranges: ValueRanges) -> Index:
    """An index with the affine part of its origin moved into its steps."""
    if not index.origin.axes:
        return index
    sum_ = ranges.affine(index.origin)
    origin, steps = sum_.origin.build(builder), dict(index.steps)
    for axis in index.origin.axes:
        if axis in sum_.steps or axis not in origin.axes:
            steps[axis.name] = steps.get(axis.name, 0) + sum_.steps.get(axis, 0)
    return Index(origin, tuple(sorted(steps.items())))


def _accumulate(program: Program) -> None:
    uses = users(program.body)
    homes = {op: block for block in blocks_in(program.body) for op in block.ops}

    def rule(builder: Builder, op: Op) -> Value | None:
        if not isinstance(op, ops.Apply) or op.function != "add":
            return None
        for other, product in (op.arguments, op.arguments[::-1]):
            dot = product.op
            if (
                isinstance(dot, ops.Dot)
                and homes.get(dot) is builder.block
                and not dot.accumulator
                and uses[product] == [op]
                and other.type == product.type
            ):
                builder.location = dot.location
                return builder.value(replace(dot, accumulator=other), product.type)
        return None

    rewrite(program.body, rule)
