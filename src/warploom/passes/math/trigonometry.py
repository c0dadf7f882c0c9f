"""sin and cos. Quarter turns are taken away in float64, and a Taylor series does the rest."""

from __future__ import annotations

import math
from fractions import Fraction

from warploom.ir.dtypes import float64, int32
from warploom.passes.math.terms import Term, nearest, pieces, polynomial

RANGE = 2.0**40
"""From this size on, too few bits of the angle would be right, and the result is NaN."""

_TERMS = {32: 6, 64: 9}
_PIECES = {32: 3, 64: 5}


def _arctangent(inverse: int) -> Fraction:
    terms = (Fraction((-1) ** n, (2 * n + 1) * inverse ** (2 * n + 1)) for n in range(40))
    return sum(terms, Fraction(0))


QUARTER_TURN = 8 * _arctangent(5) - 2 * _arctangent(239)
"""Machin's formula, to more than 180 bits."""


def sin(x: Term) -> Term:
    return _sine(x, 0)


def cos(x: Term) -> Term:
    return _sine(x, 1)


def _sine(x: Term, quarter_turns: int) -> Term:
    """The sine of an angle that many quarter turns beyond x."""
    angle, bits = x.cast(float64), x.dtype.bits
    turns, count = nearest(angle, float(1 / QUARTER_TURN))
    for piece in pieces(QUARTER_TURN, float64, _PIECES[bits], 23):
        angle = turns.fma(-piece, angle)
    angle, quadrant = angle.cast(x.dtype), count.cast(int32) + quarter_turns

    square, powers = angle * angle, range(_TERMS[bits])
    sine = angle * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in powers])
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in powers])
    result = (quadrant & 1).equals(0).select(sine, cosine)
    result = (quadrant & 2).equals(0).select(result, -result)
    return (abs(x) < RANGE).select(result, math.nan)
