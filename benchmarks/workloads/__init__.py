"""The kernels of real programs, as a user would write them from the manual, with no schedule."""

from benchmarks.workloads import (
    dense,
    fp8,
    gathered,
    inference,
    model,
    odd_rows,
    shapes,
    sparse,
    strided,
    training,
)
from benchmarks.workloads.cases import CASES, SMALL_CASES

__all__ = [
    "CASES",
    "SMALL_CASES",
    "dense",
    "fp8",
    "gathered",
    "inference",
    "model",
    "odd_rows",
    "shapes",
    "sparse",
    "strided",
    "training",
]
