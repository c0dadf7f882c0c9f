"""The derivative of each element-wise function. At a kink it is PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Sequence

from warploom.gradients.graph import axes_of
from warploom.gradients.linear import Linear
from warploom.ir import Value
from warploom.ir.builder import narrowest

_LN2 = math.log(2)
CLAMPING = {"max": "raise", "min": "lower"}
"""The halves of a clamp. A tie goes to the tile, and is not shared with the bound."""


def pull(
    lin: Linear, function: str, place: int, adjoint: Value, operands: Sequence[Value], result: Value
) -> Value | None:
    """What a result's adjoint gives one float operand, summed over the axes that it lacks."""
    axes, kept = axes_of(*operands, result), axes_of(operands[place])
    if function == "div" and place:
        # The sum comes first, since the divisor is the same in all its terms.
        total = lin.total(lin.times(adjoint, narrowest(result)), axes, kept)
        return lin.times(lin.over(total, operands[1], kept), -1.0)
    part = _local(lin, function, place, adjoint, [*map(narrowest, operands)], narrowest(result))
    return part and lin.total(lin.cast(part, operands[place].dtype), axes, kept)


def _local(
    lin: Linear, function: str, place: int, adjoint: Value, operands: Sequence[Value], result: Value
) -> Value | None:
    g = lin.graph
    if function == "select":
        return lin.where(operands[0], adjoint, holds=place == 1)
    if function in ("add", "cast") or (function in ("sub", "mod") and not place):
        return adjoint
    x, y = (g.cast(value, adjoint.dtype) for value in (operands[place], result))
    other = g.cast(operands[min(1 - place, len(operands) - 1)], adjoint.dtype)

    def over(divisor: Value) -> Value:
        return lin.over(adjoint, divisor, axes_of(*operands, adjoint))

    slope: Value | float
    match function:
        case "neg" | "sub":
            slope = -1.0
        case "mul":
            slope = other
        case "fma":
            slope = other if place < 2 else 1.0
        case "div":
            return over(other)
        case "mod":
            slope = g.apply("neg", g.floordiv(other, x))
        case "abs":
            slope = g.sub(*(g.cast(g.less(*pair), x.dtype) for pair in ((0.0, x), (x, 0.0))))
        case "max" | "min":
            loses = g.less(x, other) if function == "max" else g.less(other, x)
            share = g.select(g.equal(x, other), g.constant(0.5, x.dtype), 1.0)
            return lin.where(loses, lin.times(adjoint, share), holds=False)
        case "raise" | "lower":
            tile, bound = (other, x) if place else (x, other)
            is_past = g.less(tile, bound) if function == "raise" else g.less(bound, tile)
            return lin.where(is_past, adjoint, holds=bool(place))
        case "sqrt":
            return lin.times(over(y), 0.5)
        case "rsqrt":
            return lin.times(lin.times(adjoint, g.mul(g.mul(y, y), y)), -0.5)
        case "exp":
            slope = y
        case "exp2":
            return lin.times(lin.times(adjoint, y), _LN2)
        case "expm1":
            slope = g.add(y, 1.0)
        case "log":
            return over(x)
        case "log2":
            return lin.times(over(x), 1 / _LN2)
        case "log1p":
            return over(g.add(x, 1.0))
        case "pow" if not place:
            slope = g.mul(other, g.apply("pow", x, g.sub(other, 1.0)))
            slope = g.select(g.equal(other, 0.0), 0.0, slope)
        case "pow":
            is_flat = g.apply("and", g.equal(other, 0.0), g.apply("le", 0.0, x))
            slope = g.select(is_flat, 0.0, g.mul(y, g.apply("log", other)))
        case "tanh" | "fasttanh":
            slope = g.sub(1.0, g.mul(y, y))
        case "sigmoid":
            slope = g.mul(y, g.sub(1.0, y))
        case "erf":
            bell = g.apply("exp", g.apply("neg", g.mul(x, x)))
            return lin.times(lin.times(adjoint, bell), 2 / math.sqrt(math.pi))
        case "sin":
            slope = g.apply("cos", x)
        case "cos":
            return lin.times(lin.times(adjoint, g.apply("sin", x)), -1.0)
        case "atan2":
            square = g.add(g.mul(x, x), g.mul(other, other))
            slope = g.apply("div", g.apply("neg", other) if place else other, square)
            slope = g.select(g.equal(square, 0.0), 0.0, slope)
        case _:
            assert function in ("floor", "round", "floordiv", "bitcast"), function
            return None
    return lin.times(adjoint, slope)
