"""sin, cos and atan2.

For sin and cos, quarter turns are taken away from the angle, and a Taylor series does the rest.
A few multiply-adds in float64 reduce an ordinary angle. A huge one takes a branch to Payne and
Hanek's method, which multiplies by only those bits of 2 / pi that the quadrant and the rest need.
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from warploom.ir.dtypes import float64, int32, uint32, uint64
from warploom.passes.lower.math import coefficients
from warploom.passes.lower.math.terms import Term, choose, each, nearest, pieces, polynomial

HUGE = 2.0**40
"""From this size on, the multiply-adds would leave too few bits of the angle right."""

_TERMS = {32: 6, 64: 9}
_PIECES = {32: 3, 64: 5}
_LIMBS = 6
"""The 32-bit limbs of a huge angle's turns. The float64s' mantissas, their closest approach to a
quarter turn and the result take 53 + 62 + 53 bits."""
_PLACES = 1400
"""The bits of pi that are worked out, which the greatest float64 and all the limbs stay within."""


def _arctangent(inverse: int) -> Fraction:
    one, odd = 1 << _PLACES, range(1, _PLACES // 2, 2)
    return Fraction(sum((-1) ** (n // 2) * (one // (n * inverse**n)) for n in odd), one)


QUARTER_TURN = 8 * _arctangent(5) - 2 * _arctangent(239)
"""Machin's formula."""


def sin(x: Term) -> Term:
    return _sine(x, 0)


def cos(x: Term) -> Term:
    return _sine(x, 1)


def atan2(y: Term, x: Term) -> Term:
    """A polynomial gives the angle in the first octant, and reflections give the others."""
    low, high = abs(x).apply("min", abs(y)), abs(x).apply("max", abs(y))
    # Two zeros have a slope of 0, and two infinities one of 1.
    slope = low.equals(high).select((high > 0).cast(x.dtype), low / high)
    square = slope * slope
    angle = (slope * square).fma(polynomial(square, coefficients.ATAN[x.dtype.bits][1:]), slope)
    angle = (abs(x) < abs(y)).select(math.pi / 2 - angle, angle)
    return (x.bits() < 0).select(math.pi - angle, angle).signed_like(y)


def _sine(x: Term, quarter_turns: int) -> Term:
    """The sine of an angle that many quarter turns beyond x."""

    def mended(element: Term) -> Term:
        angle, quadrant = _reduced_huge(element)
        found = (abs(element) < math.inf).select(_series(angle, quadrant + quarter_turns), math.nan)
        return _is_huge(element).select(found, element)

    angle, quadrant = _reduced(x)
    # No sine is huge, so the angles that are can wait in their results' registers.
    results = _is_huge(x).select(x, _series(angle, quadrant + quarter_turns))
    return choose(_is_huge(x).any(), lambda: [each(mended, results)], [results])[0]


def _is_huge(x: Term) -> Term:
    return abs(x) > HUGE


def _series(angle: Term, quadrant: Term) -> Term:
    square, powers = angle * angle, range(_TERMS[angle.dtype.bits])
    sine = angle * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in powers])
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in powers])
    result = (quadrant & 1).equals(0).select(sine, cosine)
    return (quadrant & 2).equals(0).select(result, -result)


def _reduced(x: Term) -> tuple[Term, Term]:
    """What is left of an angle beyond the nearest number of quarter turns, and that number."""
    angle = x.cast(float64)
    turns, count = nearest(angle, float(1 / QUARTER_TURN))
    for piece in pieces(QUARTER_TURN, float64, _PIECES[x.dtype.bits], 23):
        angle = turns.fma(-piece, angle)
    return angle.cast(x.dtype), count.cast(int32)


def _reduced_huge(x: Term) -> tuple[Term, Term]:
    """The same for a huge angle, of whose number of quarter turns only two bits are right."""
    bits = abs(x).cast(float64).bitcast(uint64)
    mantissa = (bits & 2**52 - 1) + 2**52
    exponent = (bits >> 52).cast(int32) - 1075
    first, *rest = _product(mantissa, _turns_in(exponent, np.finfo(x.dtype.numpy).maxexp - 53))
    quadrant = ((first + 2**29) >> 30).cast(int32)
    high = (first.cast(int32) - (quadrant << 30)).cast(float64) * 2.0**-30
    low = high.like(0)
    for number, limb in enumerate(rest, 1):
        part = limb.cast(float64) * 2.0 ** (-30 - 32 * number)
        total = high + part
        high, low = total, low + (part - (total - high))
    coarse, fine = pieces(QUARTER_TURN, float64, 2, 52)
    angle = high.fma(coarse, low.fma(coarse, high * fine)).cast(x.dtype)
    return (x < 0).select(-angle, angle), (x < 0).select(-quadrant, quadrant)


def _turns_in(exponent: Term, greatest: int) -> list[Term]:
    """The fraction of a turn in an angle of 2 ** exponent, as limbs from the highest."""
    least = -32
    last = (greatest - least) // 32
    turns = Fraction(2) ** least / (4 * QUARTER_TURN)
    table = (int(turns * 2 ** (32 * place)) % 2**32 for place in range(1, last + _LIMBS + 2))
    skipped = (exponent - least).cast(uint32)
    limbs = [skipped.like(limb) for limb in table]
    for stride in (1 << bit for bit in reversed(range(last.bit_length()))):
        stays = (skipped & 32 * stride).equals(0)
        moved = [stays.select(a, b) for a, b in zip(limbs, limbs[stride:], strict=False)]
        limbs = (moved + limbs[len(moved) :])[: _LIMBS + stride]
    places = skipped & 31
    return [(limbs[i] << places) | (limbs[i + 1] >> 32 - places) for i in range(_LIMBS)]


def _product(mantissa: Term, limbs: list[Term]) -> list[Term]:
    """The fraction of an integer times a fraction."""
    low, high, carry = mantissa & 2**32 - 1, mantissa >> 32, mantissa.like(0)
    found = []
    for limb in reversed(limbs):
        total = limb.cast(uint64) * low + (carry & 2**32 - 1)
        carry = limb.cast(uint64) * high + (carry >> 32) + (total >> 32)
        found.append(total.cast(uint32))
    return found[::-1]
