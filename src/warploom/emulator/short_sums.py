"""How Hopper's tensor cores add up fp8 products, to the last bit.

One instruction adds 32 exact products and the old sum at once. Each is first cut off 13 bits below
the greatest exponent among them, where a product's is the sum of its factors'. The total is cut to
13 bits of mantissa too. Every cut is towards zero.
"""

from __future__ import annotations

import numpy as np

from warploom.ir.arithmetic import Array
from warploom.ir.dtypes import DTYPES

_FRACTION_BITS = 13
_DROPPED_BITS = (1 << np.finfo(np.float32).nmant - _FRACTION_BITS) - 1
_NO_EXPONENT = -60
"""That of 0. It is below every product's."""


def short_sums(a: Array, b: Array, c: Array) -> Array:
    """`a @ b.T + c`, for matrices of fp8 and one of float32."""
    x, y = (np.ascontiguousarray(each.T, np.float32) for each in (a, b))
    top = (_exponents(a).T[:, :, None] + _exponents(b).T[:, None]).max(0)
    top = np.maximum(top, _exponents(c))
    with np.errstate(all="ignore"):
        units = np.ldexp(np.float32(1), _FRACTION_BITS - top)
        terms = x[:, :, None] * y[:, None]
        terms *= units
        total = (np.trunc(terms, out=terms).sum(0) + np.trunc(c * units)) / units
    return np.asarray(total.view(np.int32) & ~_DROPPED_BITS).view(np.float32)


def _exponents(x: Array) -> Array:
    """A subnormal number has that of the least normal one."""
    wide = x.astype(np.float32)
    own = np.maximum(np.frexp(wide)[1] - 1, DTYPES[x.dtype.name].info.minexp)
    return np.where(wide == 0, _NO_EXPONENT, own).astype(np.int16)
