"""Philox, and the distributions that are made from its bits."""

from __future__ import annotations

from collections.abc import Sequence

from warploom.ir import philox
from warploom.ir.dtypes import float32, int32, uint32, uint64
from warploom.passes.lower.math import coefficients
from warploom.passes.lower.math.terms import Term, polynomial

_STEPS = 2**24
"""The values that `uniform` can have."""


def block(seed: Term, index: Term) -> list[Term]:
    """The four words, of which one is this index's."""
    counter = _halves(index >> 2)
    zero = counter[0].like(0)
    return philox.block(
        [*counter, zero, zero], _halves(seed), lambda x, factor: _halves(x.cast(uint64) * factor)
    )


def _halves(number: Term) -> list[Term]:
    return [number.cast(uint32), (number >> 32).cast(uint32)]


def from_index(words: Sequence[Term], index: Term, divisor: int = 1) -> list[Term]:
    """The words from number `index % 4` on, for an index that is a multiple of `divisor`.

    It gives as many as there would be for the greatest such number.
    """
    place, found = index.cast(int32), list(words)
    for step in (step for step in (2, 1) if step >= divisor):
        stays = (place & step).equals(0)
        found = [stays.select(a, b) for a, b in zip(found, found[step:], strict=False)]
    return found


def random_bits(seed: Term, index: Term) -> Term:
    return from_index(block(seed, index), index)[0]


def uniform(bits: Term) -> Term:
    return (bits >> 8).cast(float32) * (1 / _STEPS)


def compare_uniform(function: str, bits: Term, bound: Term, bound_first: bool) -> Term:
    """`lt` or `le` of `uniform(bits)` and a bound, in integers: only the bound is converted."""
    scaled = bound * _STEPS
    counts_equal = (function == "lt") == bound_first
    lower = scaled.apply("floor") + 1 if counts_equal else -(-scaled).apply("floor")
    lower = bound.equals(bound).select(lower.clamp(0, _STEPS), _STEPS if bound_first else 0)
    # `lower` counts the steps on the bound's lower side. With none, `last` wraps round to all.
    last = (lower.cast(int32).cast(uint32) << 8) - 1
    return (last < bits) ^ (lower.equals(0) if bound_first else lower > 0)


def normal(bits: Term) -> Term:
    """The quantile of p = (bits + 1/2) / 2**32, as x = 2p - 1 times a function of 1 - x**2.

    Both factors come straight from integers, so neither the middle nor the tails lose digits.
    """
    x = (bits ^ 2**31).bitcast(int32).cast(float32).fma(2.0**-31, 2.0**-32)
    tail = bits.apply("min", ~bits).cast(float32).fma(2.0**-31, 2.0**-32)
    shifted = coefficients.NORMAL_SHIFT - (tail * (2 - tail)).apply("fastlog2")
    return x * polynomial(
        shifted.apply("fastlog2") - coefficients.NORMAL_MIDDLE, coefficients.NORMAL[32]
    )
