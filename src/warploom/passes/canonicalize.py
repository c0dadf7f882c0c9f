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
from warploom.ir.rewrite import inline, rewrite, users
from warploom.passes.analysis.affine import affine
from warploom.passes.analysis.facts import Facts
from warploom.passes.context import Context
from warploom.passes.cse import drop_unused


def canonicalize(program: Program, context: Context) -> None:
    facts = Facts(program)

    def rule(builder: Builder, op: Op) -> Value | Sequence[Value] | None:
        match op:
            case ops.Size():
                return facts.size(builder, op.tensor, op.dimension)
            case ops.Access():
                op.indices = tuple(with_steps(builder, index) for index in op.indices)
            case ops.Apply("div", (_, divisor)) if divisor.axes != op.result.axes:
                # One reciprocal serves all the elements that share a divisor.
                op.function = "fastdiv"
        return fold(builder, op)

    rewrite(program.body, rule)
    drop_unused(program.body)
    _accumulate(program)
    drop_unused(program.body)


def fold(builder: Builder, op: Op) -> Value | Sequence[Value] | None:
    """The rule that simplifies an op whose operands have become known."""
    match op:
        case ops.Apply():
            arguments, result = [_narrowest(value) for value in op.arguments], op.result.tile
            if simpler := builder.simplified(op.function, arguments, result.dtype):
                return builder.broadcast(simpler, result)
            if tuple(arguments) != op.arguments and not result.layout:
                narrow = builder.apply(op.function, *arguments, dtype=result.dtype)
                return builder.broadcast(narrow, result)
        case ops.Broadcast():
            return builder.broadcast(_narrowest(op.tile), op.result.tile)
        case ops.If() if (known := constant_of(op.condition)) is not None:
            return inline(builder, op.then if known else op.otherwise, ())
        case ops.Load() | ops.Store() | ops.Atomic() if op.mask and constant_of(op.mask):
            op.mask = None
    return None


def _narrowest(value: Value) -> Value:
    return value.op.tile if isinstance(value.op, ops.Broadcast) else value


def with_steps(builder: Builder, index: Index) -> Index:
    """An index with the affine part of its origin moved into its steps."""
    if not index.origin.axes:
        return index
    sum_ = affine(index.origin)
    origin, steps = sum_.origin.build(builder), dict(index.steps)
    for axis in index.origin.axes:
        if axis in sum_.steps or axis not in origin.axes:
            steps[axis.name] = steps.get(axis.name, 0) + sum_.steps.get(axis, 0)
    return Index(origin, tuple(sorted(steps.items())))


def _accumulate(program: Program) -> None:
    uses = users(program.body)

    def rule(builder: Builder, op: Op) -> Value | None:
        if not isinstance(op, ops.Apply) or op.function != "add":
            return None
        for other, product in (op.arguments, op.arguments[::-1]):
            dot = product.op
            if (
                isinstance(dot, ops.Dot)
                and dot in builder.block.ops
                and not dot.accumulator
                and uses[product] == [op]
                and other.type == product.type
            ):
                builder.location = dot.location
                return builder.value(replace(dot, accumulator=other), product.type)
        return None

    rewrite(program.body, rule)
