"""Spellings of forward values that mean the same, and whose derivatives are safer or cheaper."""

from __future__ import annotations

from dataclasses import replace

from warploom.gradients.graph import Graph, axes_of, tile_of, uncast
from warploom.ir import Value, constant_of, ops
from warploom.ir.builder import narrowest


def quotient(g: Graph, a: Value, b: Value) -> Value:
    """`a / (1 + exp(x))` is a sigmoid, whose derivative stays finite where `exp` overflows."""
    match narrowest(b).op:
        case ops.Apply("add", terms):
            for one, other in terms, terms[::-1]:
                match other.op:
                    case ops.Apply("exp", (x,)) if constant_of(one) == 1:
                        return g.spread(g.mul(a, g.apply("sigmoid", g.apply("neg", x))), axes_of(b))
    return g.apply("div", a, b)


def dot(g: Graph, a: Value, b: Value, like: ops.Dot) -> Value:
    """`dot(p / sum(p), v)` is `dot(p, v) / sum(p)`, whose adjoint needs no sum along the axis."""
    divisor = None
    if parts := _normalised(g, a, like.axis):
        a, divisor = parts
    elif parts := _normalised(g, b, like.axis):
        b, divisor = parts
    tile = tile_of(like.result.dtype, axes_of(a, b) - {like.axis})
    product = g.value(replace(like, a=a, b=b, accumulator=None), tile)
    return g.apply("div", product, g.cast(divisor, product.dtype)) if divisor else product


def _normalised(g: Graph, value: Value, axis: str, depth: int = 6) -> tuple[Value, Value] | None:
    """A value times the sum of exponentials that it was divided by, and that sum."""
    op = value.op
    if not isinstance(op, ops.Apply) or not depth:
        return None
    match op.function, op.arguments:
        case "div", (weights, total) if _is_total(total, axis):
            return g.spread(weights, axes_of(value)), total
        case "mul", (weights, Value(op=ops.Apply("div", (top, total)))) if _is_total(total, axis):
            return g.spread(g.mul(weights, top), axes_of(value)), total
        case "mul", _:
            places = [0, 1]
        case "cast" | "div", (source, *_) if source.dtype.is_float:
            places = [0]
        case "select", (_, *choices):
            places = [2 - i for i, choice in enumerate(choices) if constant_of(choice) == 0]
        case _:
            return None
    for place in places:
        if parts := _normalised(g, op.arguments[place], axis, depth - 1):
            arguments = (*op.arguments[:place], parts[0], *op.arguments[place + 1 :])
            return g.apply(op.function, *arguments, dtype=value.dtype), parts[1]
    return None


def _is_total(value: Value, axis: str) -> bool:
    op = uncast(value).op
    is_sum = isinstance(op, ops.Reduce) and op.kind == "add" and op.axis == axis
    return is_sum and is_exponential(op.tile)  # type: ignore[union-attr]


def is_exponential(value: Value) -> bool:
    """Whether it is an exponential, times any positive numbers."""
    match uncast(value).op:
        case ops.Apply("exp" | "exp2"):
            return True
        case ops.Apply("mul", (a, b)):
            return any((constant_of(x) or 0) > 0 and is_exponential(y) for x, y in ((a, b), (b, a)))
    return False
