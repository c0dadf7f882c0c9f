"""Keeps an online softmax from giving NaN where the tiles so far hold nothing but -inf.

`exp(x - top)` is then `exp(-inf - -inf)`. Whether that happens depends on the tile size, so such a
`top` counts as 0 in the exponent, and the weight is the 0 that it is under any other tiling.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from warploom.ir import Builder, Op, Program, Value, constant_of, ops
from warploom.ir.builder import narrowest
from warploom.ir.rewrite import rewrite
from warploom.language.meaning.flow import unconverted


def guard_maxima(program: Program) -> bool:
    """Whether it changed the program."""
    body = program.body
    exponents = (op.arguments[0] for op in body.find(ops.Apply) if op.function in ("exp", "exp2"))
    wholes = {op.axis for op in body.find(ops.Whole)}
    loops = body.find(ops.For)
    starts = {x: y for op in loops for x, y in zip(op.carried, op.initial, strict=True)}

    def is_at_risk(top: Value) -> bool:
        terms = list(_terms(top))
        numbers = (constant_of(unconverted(starts.get(term, term))[0]) for term in terms)
        return not any(number is not None and number > -inf for number in numbers) and any(
            isinstance(x.op, ops.Reduce) and x.op.kind == "max" and x.op.axis not in wholes
            for x in terms
        )

    differences = (_unscaled(exponent).op for exponent in exponents)
    subtractions = [x for x in differences if isinstance(x, ops.Apply) and x.function == "sub"]
    risky = {op for op in subtractions if is_at_risk(op.arguments[1])}

    def rule(b: Builder, op: Op) -> None:
        if op in risky and isinstance(op, ops.Apply):
            x, top = op.arguments[0], narrowest(op.arguments[1])
            is_empty = b.apply("eq", top, -inf)
            if narrowest(x).axes == top.axes:
                is_empty = b.apply("and", is_empty, b.apply("eq", narrowest(x), -inf))
            op.arguments = x, b.broadcast(b.select(is_empty, 0.0, top), op.result.tile)

    if risky:
        rewrite(body, rule)
    return bool(risky)


def _unscaled(value: Value) -> Value:
    """What a value was before it was converted, and multiplied or divided by scalars."""
    while True:
        match (value := unconverted(value)[0]).op:
            case ops.Apply("mul" | "div", (tile, factor)) if not narrowest(factor).axes:
                value = tile
            case ops.Apply("mul", (factor, tile)) if not narrowest(factor).axes:
                value = tile
            case _:
                return value


def _terms(top: Value) -> Iterator[Value]:
    """The values that a value is the maximum of, but for scaling."""
    pending, seen = [top], set()
    while pending:
        if (value := _unscaled(pending.pop())) not in seen:
            seen.add(value)
            if isinstance(value.op, ops.Apply) and value.op.function == "max":
                pending += value.op.arguments
            else:
                yield value
