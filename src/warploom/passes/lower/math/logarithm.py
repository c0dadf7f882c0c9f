"""The logarithms, and pow.

With x = m * 2**e and s = (m - 1) / (m + 1),

    log(x) = e * ln(2) + 2 * (s + s**3 / 3 + s**5 / 5 + ...)
"""

from __future__ import annotations

import math
from fractions import Fraction
from functools import reduce
from operator import mul
from typing import NamedTuple

import numpy as np

from warploom.ir import constant_of
from warploom.ir.dtypes import int32
from warploom.passes.lower.math.exponential import LN2, LOG2E, REACH, precise_exp
from warploom.passes.lower.math.terms import Term, pieces, polynomial

_TERMS = {32: 4, 64: 10}
_PRECISE_TERMS = {32: 5, 64: 11}


def log(x: Term) -> Term:
    mantissa, exponent = _split(x)
    return _at_the_ends(x, _with_exponent(_near_one(mantissa), exponent))


def log2(x: Term) -> Term:
    mantissa, exponent = _split(x)
    return _at_the_ends(x, _near_one(mantissa).fma(LOG2E, exponent))


def log1p(x: Term) -> Term:
    """The logarithm of the rounded 1 + x, plus its slope times what the rounding lost."""
    total = x + 1
    mantissa, exponent = _split(total)
    near = (x - (total - 1)).fma(total.apply("fastrcp"), _near_one(mantissa))
    return _at_the_ends(total, _with_exponent(near, exponent)).signed_like(x)


def _near_one(mantissa: Term) -> Term:
    excess = mantissa - 1
    s = excess.apply("fastdiv", mantissa + 1)
    square = s * s
    series = polynomial(square, [2 / (2 * n + 3) for n in range(_TERMS[s.dtype.bits])])
    # Since 2 * s is excess - s * excess, the error of the division reaches only a small term.
    return s.fma(square.fma(series, -excess), excess)


def _with_exponent(logarithm: Term, exponent: Term) -> Term:
    for piece in reversed(pieces(LN2, logarithm.dtype, 2, logarithm.fraction_bits)):
        logarithm = exponent.fma(piece, logarithm)
    return logarithm


def _split(x: Term) -> tuple[Term, Term]:
    """A mantissa between sqrt(1/2) and sqrt(2), and an exponent, both as floats."""
    places = x.fraction_bits
    subnormal = x < float(np.finfo(x.dtype.numpy).smallest_normal)
    bits = subnormal.select(x * 2.0**places, x).bits()
    exponent = (bits - x.like(math.sqrt(0.5)).bits()) >> places
    mantissa = (bits - (exponent << places)).bitcast(x.dtype)
    return mantissa, exponent.cast(int32).cast(x.dtype) - subnormal.select(x.like(places), 0)


def _at_the_ends(x: Term, ordinary: Term) -> Term:
    """The logarithm, given what it is for a finite, positive x."""
    positive = (x < math.inf).select(ordinary, x)
    return (x > 0).select(positive, x.equals(0).select(x.like(-math.inf), math.nan))


class _Doubled(NamedTuple):
    """The sum of two floats, which has twice the precision of one."""

    high: Term
    low: Term

    @staticmethod
    def of(number: Fraction, like: Term) -> _Doubled:
        return _Doubled(*map(like.like, pieces(number, like.dtype, 2, like.fraction_bits)))

    def plus(self, smaller: _Doubled) -> _Doubled:
        """The sum with a number that is no greater in size, unless this one is 0."""
        high = self.high + smaller.high
        return _Doubled(high, (self.high - high) + smaller.high + (self.low + smaller.low))

    def times(self, other: _Doubled) -> _Doubled:
        high = self.high.fma(other.high, 0)
        rounding = self.high.fma(other.high, -high)
        return _Doubled(high, self.high.fma(other.low, self.low.fma(other.high, rounding)))


def _precise_log(x: Term) -> _Doubled:
    def single(term: Term) -> _Doubled:
        return _Doubled(term, x.like(0))

    mantissa, exponent = _split(x)
    excess, divisor = mantissa - 1, mantissa + 1
    quotient = excess / divisor
    left = (-quotient).fma(mantissa - (divisor - 1), (-quotient).fma(divisor, excess))
    s = _Doubled(quotient, left.apply("fastdiv", divisor))
    square = s.times(s)
    tail = polynomial(square.high, [2 / (2 * n + 5) for n in range(_PRECISE_TERMS[x.dtype.bits])])
    series = _Doubled.of(Fraction(2, 3), x).plus(single(square.high.fma(tail, 0)))
    series = single(x.like(2)).plus(square.times(series))
    total = single(exponent).times(_Doubled.of(LN2, x)).plus(s.times(series))
    return _Doubled(_at_the_ends(x, total.high), total.low)


def power(x: Term, y: Term) -> Term:
    """x ** y, with the special cases of C's pow."""
    if (count := constant_of(y.value)) in (1, 2, 3, 4):
        return reduce(mul, [x] * int(count))
    size = abs(x)
    logarithm = _precise_log(size)
    high = logarithm.high.fma(y, 0)
    low = logarithm.low.fma(y, logarithm.high.fma(y, -high))
    result = precise_exp(high, (abs(high) < REACH[x.dtype.bits]).select(low, 0))

    whole, half = y.apply("floor").equals(y), y * 0.5
    odd = whole & (half.apply("floor") < half)
    result = odd.select(result.signed_like(x), result)
    result = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, result)
    one = y.equals(0) | x.equals(1) | (size.equals(1) & abs(y).equals(math.inf))
    return one.select(1, result)
