"""The one measure of whether a result is right, for NumPy's arrays and PyTorch's tensors.

An element's error is `|result - reference| / (|reference| + typical)`. `typical` is the root mean
square of the reference, over the element's row or over the whole array, whichever is greater: a sum
that cancels to almost nothing still carries the rounding of terms of that size. The worst element
decides, so one wrong value among millions fails.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from warploom.errors import ArgumentError
from warploom.ir.dtypes import DTYPES, FP8_LARGEST

TOLERANCES = {
    # Two roundings: a value beside a tie may go either way. The MX types are never rounded to.
    "float8_e4m3fn": 2.0**-3,
    "float8_e5m2": 2.0**-2,
    "float4_e2m1fn": 0.0,
    "float8_e8m0fnu": 0.0,
    # Four roundings to the dtype. Attention needs more than one, as it narrows its weights too.
    "bfloat16": 2.0**-6,
    "float16": 2.0**-9,
    # Room for sums of many thousands of terms, and a sixteenth of one rounding to tf32.
    "float32": 2.0**-15,
    "float64": 2.0**-44,
}
"""By the result's dtype. Integers and bools must be exact."""

SHORT_SUMS = 2.0**-9
"""The least tolerance for sums of fp8 products, which lose bits even 128 at a time."""

POISON = 0xFF
"""The byte that fills an output before a check. It makes a float NaN, and an integer -1."""

NUMPY_PIECE, TORCH_PIECE = 1 << 18, 1 << 24
"""The elements compared at once: they stay in a CPU's cache, and take little of a GPU's memory."""


class Comparison(NamedTuple):
    error: float
    """That of the worst element. For a wrong integer it is the difference, and at least 1."""
    tolerance: float
    passed: bool


class Reference:
    """The right result. It is compared where it lies, so a GPU's tensors stay on the GPU."""

    def __init__(self, values: Any) -> None:
        self._shape = tuple(values.shape)
        *leading, width = self._shape or (1,)
        height = math.prod(leading)
        self._rows = values.reshape(height, width)
        self._library = np if isinstance(values, np.ndarray) else sys.modules["torch"]
        piece = NUMPY_PIECE if self._library is np else TORCH_PIECE
        self._bands = _slices(height, max(piece // max(width, 1), 1))
        self._spans = _slices(width, piece)

    def compare(self, result: Any, tolerance: float | None = None) -> Comparison:
        """The tolerance is that of the result's dtype, unless one is given."""
        if tolerance is None:
            tolerance = TOLERANCES.get(_dtype_name(result), 0.0)
        error = max((float(errors.max()) for errors in self._errors(result)), default=0.0)
        return Comparison(error, tolerance, error <= tolerance)

    def count_wrong(self, result: Any, tolerance: float) -> int:
        """The elements whose error is over the tolerance. With 0, those that are not equal."""
        if not tolerance:
            return int((self._as_rows(result) != self._rows).sum())
        return sum(int((errors > tolerance).sum()) for errors in self._errors(result))

    def _as_rows(self, result: Any) -> Any:
        if (shape := tuple(result.shape)) != self._shape:
            message = f"the result has shape {shape}, but the reference has {self._shape}"
            raise ArgumentError(message)
        return result.reshape(self._rows.shape)

    def _errors(self, result: Any) -> Iterator[Any]:
        """The error of each element, a piece at a time."""
        rows, is_float = self._as_rows(result), _dtype_name(result) in TOLERANCES
        for band in self._bands:
            for span in self._spans:
                got, wanted = rows[band, span], self._rows[band, span]
                with np.errstate(all="ignore"):
                    if is_float:
                        errors = self._float_errors(got, wanted, self._typical[band])
                    else:
                        errors = self._integer_errors(got, wanted)
                yield errors

    def _float_errors(self, got: Any, wanted: Any, typical: Any) -> Any:
        library, result, exact = self._library, self._widened(got), self._widened(wanted)
        # Below the least normal number, a dtype's spacing stops shrinking.
        dtype = DTYPES[_dtype_name(got)]
        least = float(dtype.info.smallest_normal)
        if dtype in FP8_LARGEST:
            exact = exact.clip(-FP8_LARGEST[dtype], FP8_LARGEST[dtype])
        errors = abs(result - exact) / (abs(exact) + typical.clip(min=least))
        if not library.isfinite(errors).all():
            errors[library.isnan(errors)] = math.inf
            rounded = self._widened(_converted(self._widened(wanted), got.dtype))
            same_infinity = library.isinf(result) & (result == rounded)
            errors[same_infinity | (library.isnan(result) & library.isnan(exact))] = 0
        return errors

    def _integer_errors(self, got: Any, wanted: Any) -> Any:
        errors = abs(self._widened(got) - self._widened(wanted)).clip(min=1)
        errors[self._library.isnan(errors)] = math.inf
        # Beyond 2**53, integers that differ can be the same in float64.
        errors[(got == wanted) & (got == _converted(wanted, got.dtype))] = 0
        return errors

    @cached_property
    def _typical(self) -> Any:
        """A column, with a value for each row."""
        library = self._library

        def sum_of_squares(piece: Any) -> Any:
            values = self._widened(piece)
            return (library.where(library.isfinite(values), values, 0.0) ** 2).sum(1)

        sums = [sum(sum_of_squares(self._rows[b, s]) for s in self._spans) for b in self._bands]
        squares = library.concatenate(sums)[:, None] / self._rows.shape[1]
        return library.sqrt(library.maximum(squares, squares.mean()))

    def _widened(self, values: Any) -> Any:
        return _converted(values, self._library.float64)


def _slices(length: int, step: int) -> list[slice]:
    return [slice(first, first + step) for first in range(0, length, step)]


def _converted(values: Any, dtype: Any) -> Any:
    return values.astype(dtype, copy=False) if isinstance(values, np.ndarray) else values.to(dtype)


def _dtype_name(values: Any) -> str:
    dtype = values.dtype
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
