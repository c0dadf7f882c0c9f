"""Seeded sample arrays for the kernels' `inputs` functions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warploom.ir.dtypes import bfloat16

Host = NDArray[Any]


def normal(dtype: DTypeLike, *shapes: tuple[int, ...]) -> tuple[Host, ...]:
    """One array of standard normal values for each shape, the same on every call."""
    generator = np.random.default_rng(0)
    return tuple(generator.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)


def widened(*arrays: Host) -> tuple[Host, ...]:
    """The arrays in float64, in which references compute."""
    return tuple(array.astype(np.float64) for array in arrays)


def result_dtype(dtype: DTypeLike) -> DTypeLike:
    """That of a product of such operands. fp8 gives bfloat16."""
    return bfloat16.numpy if np.dtype(dtype).itemsize == 1 else dtype
