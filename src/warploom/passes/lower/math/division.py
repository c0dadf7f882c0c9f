"""Python's `%` and `//` for floats, and `//` for integers without dividing."""

from __future__ import annotations

import math

import numpy as np

from warploom.ir.dtypes import int64, uint32, uint64
from warploom.passes.lower.math.terms import Term, choose, iterate

STEPS = 3
"""Each step of the long division takes as many bits off the quotient as the float has."""


def _step(left: Term, divisor: Term) -> Term:
    return (-(left / divisor).apply("round")).fma(divisor, left)


def _remainder(a: Term, b: Term) -> Term:
    """The exact remainder of |a| / |b|, or NaN if the quotient has too many bits."""
    left, divisor = abs(a), abs(b)
    small = left < divisor
    for _ in range(STEPS):
        left = _step(left, divisor)
    found = (left < 0).select(left + divisor, abs(left))
    return small.select(abs(a), (abs(left) < divisor).select(found, math.nan))


def _shortened(a: Term, b: Term) -> Term:
    """A number with the remainder and the sign of `a`, and a quotient that `_remainder` can take.

    Each step divides by |b| times a power of two, which keeps its quotient from overflowing.
    """
    places, limits = a.fraction_bits, np.finfo(a.dtype.numpy)
    divisor = abs(b) * 2.0**places  # It is not subnormal, so it has an exponent.

    def step(_: Term, left: Term) -> Term:
        gap = (left.bits() >> places) - (divisor.bits() >> places)
        power = (gap - (places - 1)).apply("max", 0)
        multiple = (divisor.bits() + (power << places)).bitcast(a.dtype)
        rest = _step(left, multiple)
        return (divisor < left).select((rest < 0).select(rest + multiple, abs(rest)), left)

    steps = (limits.maxexp - limits.minexp) // (places - 2)
    return iterate(steps, step, abs(a)).signed_like(a)


def _signs_differ(a: Term, b: Term) -> Term:
    return a.bits().apply("xor", b.bits()) < 0


def mod(a: Term, b: Term) -> Term:
    too_long = abs(b) * 2.0 ** (STEPS * (a.fraction_bits - 1)) < abs(a)
    whole = a.shaped_like(too_long)
    (a,) = choose(too_long.any(), lambda: [_shortened(whole, b)], [whole])
    left = _remainder(a, b)
    return (_signs_differ(a, b) & (left > 0)).select(abs(b) - left, left).signed_like(b)


def floordiv(a: Term, b: Term) -> Term:
    left, negative = _remainder(a, b), _signs_differ(a, b)
    inexact = left > 0  # A remainder that is out of reach is also too small to count.
    quotient = (abs(a) - inexact.select(left, 0)) / abs(b)
    quotient = negative.select(-quotient - inexact.select(a.like(1), 0), quotient)
    # The division may have missed the integer by a rounding, on either side.
    below = quotient.apply("floor")
    quotient = (quotient - below > 0.5).select(below + 1, below)
    return (abs(a).equals(math.inf) & ~b.equals(0)).select(math.nan, quotient)


def by_reciprocal(a: Term, b: Term) -> Term:
    """`a // b` of uint32s, in two multiply-adds once the host has worked out the rest.

    With r = (2⁶⁴ - 1) // b, (a + 1) r / 2⁶⁴ falls short of (a + 1) / b by at most 1 / b.
    """
    a, b = a.cast(uint64), b.cast(uint64)
    reciprocal = b.like(2**64 - 1).apply("floordiv", b)
    low, high = _halves(reciprocal)
    return ((a * high + high + ((a * low + low) >> 32)) >> 32).cast(uint32)


def _halves(number: Term) -> tuple[Term, Term]:
    low, high = (half.cast(uint32).cast(uint64) for half in (number, number >> 32))
    return low, high


def _high_product(a: Term, b: Term) -> Term:
    """The upper 64 bits of the product of two uint64s."""
    (a_low, a_high), (b_low, b_high) = _halves(a), _halves(b)
    middle, carried = _halves(a_high * b_low + (a_low * b_low >> 32))
    return a_high * b_high + carried + ((a_low * b_high + middle) >> 32)


def wide_by_reciprocal(a: Term, b: Term) -> tuple[Term, Term]:
    """`divmod(a, b)` of int64s, with no branch or call once the host has worked out the rest.

    With r = (2⁶⁴ - 1) // |b|, the quotient x r / 2⁶⁴ falls short of x / |b| by less than 1.
    A negative quotient is ~((|a| - 1) // |b|). Both results are 0 where b is.
    """
    negative = ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))
    x, divisor = abs(a).cast(uint64) - negative.cast(uint64), abs(b).cast(uint64)
    estimate = _high_product(x, divisor.like(2**64 - 1).apply("floordiv", divisor))
    size = estimate + (divisor - 1 < x - estimate * divisor).cast(uint64)
    quotient = negative.select(~size, size).cast(int64)
    return quotient, b.equals(0).select(b, a - quotient * b)
