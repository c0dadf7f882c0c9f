"""The one measure of whether a result is right.

An element's error is `|result - reference| / (|reference| + typical)`. `typical` is the root mean
square of the reference, over the element's row or over the whole array, whichever is greater: a sum
that cancels to almost nothing still carries the rounding of terms of that size. The worst element
decides, so one wrong value among millions fails.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from warploom.errors import ArgumentError
from warploom.jit.checking import TOLERANCES as TOLERANCES
from warploom.kernels.samples import Host


class Comparison(NamedTuple):
    error: float
    """That of the worst element. For a wrong integer it is the difference, and at least 1."""
    tolerance: float
    passed: bool


def compare(result: Host, reference: Host) -> Comparison:
    """Judge a result by a reference computed in float64, or exactly for integers."""
    result, reference = np.asarray(result), np.asarray(reference)
    if result.shape != reference.shape:
        raise ArgumentError(
            f"the result has shape {result.shape}, but the reference has {reference.shape}"
        )
    tolerance = TOLERANCES.get(result.dtype.name, 0.0)
    measure = _float_error if tolerance else _integer_error
    with np.errstate(all="ignore"):
        error = measure(np.atleast_1d(result), np.atleast_1d(reference)) if result.size else 0.0
    return Comparison(error, tolerance, error <= tolerance)


def _float_error(result: Host, reference: Host) -> float:
    got, wanted = result.astype(np.float64), reference.astype(np.float64)
    squares = np.where(np.isfinite(wanted), wanted, 0) ** 2
    typical = np.sqrt(np.maximum(squares.mean(axis=-1, keepdims=True), squares.mean()))
    # Below the least normal number, a dtype's spacing stops shrinking.
    limits = np.finfo(np.float32 if result.dtype.name == "bfloat16" else result.dtype)
    typical = np.maximum(typical, float(limits.smallest_normal))
    errors = np.abs(got - wanted) / (np.abs(wanted) + typical)
    same_infinity = np.isinf(got) & (got == wanted.astype(result.dtype).astype(np.float64))
    errors[same_infinity | (np.isnan(got) & np.isnan(wanted))] = 0
    return float(np.where(np.isnan(errors), np.inf, errors).max())


def _integer_error(result: Host, reference: Host) -> float:
    # Beyond 2**53, integers that differ can be the same in float64.
    wrong = (result != reference) | (result != reference.astype(result.dtype))
    differences = np.abs(result[wrong].astype(np.float64) - reference[wrong].astype(np.float64))
    return float(np.nan_to_num(np.maximum(differences, 1), nan=np.inf).max(initial=0))
