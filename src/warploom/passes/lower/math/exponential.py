"""exp, exp2, and the functions made from them."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from warploom.ir.dtypes import float32
from warploom.passes.lower.math import coefficients
from warploom.passes.lower.math.terms import Term, nearest, pieces, polynomial

LN2 = sum((Fraction(2, k * 3**k) for k in range(1, 81, 2)), Fraction(0))
"""2 atanh(1/3), to more than 120 bits."""
LOG2E = float(1 / LN2)

REACH = {32: 110.0, 64: 750.0}
"""Beyond this, on either side, exp is infinite or 0."""

_TERMS = {32: 8, 64: 14}


def exp(x: Term) -> Term:
    return exp2(x * LOG2E) if x.dtype == float32 else precise_exp(x)


def exp2(x: Term) -> Term:
    if x.dtype == float32:
        return x.apply("exp2")
    x = x.clamp(-REACH[64] * LOG2E, REACH[64] * LOG2E)
    whole, exponent = nearest(x, 1)
    return _scaled_series((x - whole) * float(LN2), exponent)


def precise_exp(x: Term, correction: Term | None = None) -> Term:
    """exp(x + correction), for a correction that lies in the last places of x."""
    x, exponent = _reduced(x.clamp(-REACH[x.dtype.bits], REACH[x.dtype.bits]))
    return _scaled_series(x + correction if correction else x, exponent)


def _reduced(x: Term) -> tuple[Term, Term]:
    """What is left of x beyond the nearest multiple of ln(2), and which multiple that is."""
    whole, exponent = nearest(x, LOG2E)
    for piece in pieces(LN2, x.dtype, 2, x.fraction_bits):
        x = whole.fma(-piece, x)
    return x, exponent


def _power_of_two(exponent: Term, like: Term) -> Term:
    return ((exponent << like.fraction_bits) + like.like(1).bits()).bitcast(like.dtype)


def _scaled_series(x: Term, exponent: Term) -> Term:
    """exp(x) * 2 ** exponent, for |x| up to ln(2) / 2."""
    result = polynomial(x, [1 / math.factorial(n) for n in range(_TERMS[x.dtype.bits])])
    # The power itself may be out of range, so it comes in two halves.
    half = exponent >> 1
    for part in (half, exponent - half):
        result *= _power_of_two(part, x)
    return result


def expm1(x: Term) -> Term:
    """With x = n ln(2) + r, it is 2**n * expm1(r) + (2**n - 1)."""
    largest = math.ceil(math.log(np.finfo(x.dtype.numpy).max))
    rest, exponent = _reduced(x.clamp(-x.fraction_bits, largest))
    series = [1 / math.factorial(n) for n in range(2, _TERMS[x.dtype.bits] + 1)]
    small = (rest * rest).fma(polynomial(rest, series), rest)
    half = _power_of_two(exponent - 1, x)  # The whole power may be out of range.
    return exponent.equals(0).select(small, half.fma(small, half - 0.5) * 2).signed_like(x)


def sigmoid(x: Term) -> Term:
    return (exp(-x) + 1).apply("fastrcp")


def tanh(x: Term) -> Term:
    size, bits = abs(x), x.dtype.bits
    near = x * polynomial(x * x, coefficients.TANH_NEAR[bits])
    far = (exp2(size * (2 * LOG2E)) + 1).apply("fastrcp").fma(-2, 1)
    return (size < coefficients.TANH_SPLIT[bits]).select(near, far.signed_like(x))


def erf(x: Term) -> Term:
    size, bits = abs(x), x.dtype.bits
    near = x * polynomial(x * x, coefficients.ERF_NEAR[bits])
    limited = size.apply("min", coefficients.ERF_END[bits])
    far = 1 - exp2(polynomial(limited, coefficients.ERF_FAR[bits]))
    return (size < coefficients.ERF_SPLIT[bits]).select(near, far).signed_like(x)


def one_plus_erf(x: Term, scale: float, bits: int) -> Term:
    """1 + erf(scale * x), for a positive scale and a result that ends as a float of so many bits.

    Beside 1, only erf's absolute error counts, and one polynomial is enough for that.
    """
    scaled = [each * scale**power for power, each in enumerate(coefficients.ERFC[bits])]
    tail = exp2(polynomial(abs(x), scaled))
    return (x < 0).select(tail, 2 - tail)
