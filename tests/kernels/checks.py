"""Calls a library function and holds its result against float64."""

import ml_dtypes
import numpy as np
import pytest

from warploom import kernels
from warploom.kernels.accuracy import compare
from warploom.kernels.attention import base2_scale
from warploom.kernels.catalog import KERNELS
from warploom.measure.checker import TOLERANCES

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [np.dtype(np.float32), np.dtype(np.float16), BFLOAT16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
ON_EVERY_TARGET = [x for x in KERNELS if x not in ("paged_attention", "rmsnorm", "cross_entropy")]
"""The others are close kin of these, and building them all for each chip would take long."""


def input_shapes(name, *sizes):
    """For gemm the sizes are m, n and k; for attention batch, heads, queries, keys and size."""
    if name == "gemm":
        m, n, k = sizes
        return (m, k), (k, n)
    if name == "attention":
        batch, heads, queries, keys, size = sizes
        return [(batch, heads, length, size) for length in (queries, keys, keys)]
    if name == "layernorm":
        return sizes, sizes[-1:], sizes[-1:]
    return [sizes] * (1 if name in ("softmax", "scan") else 2)


def output_shape(name, *inputs):
    return (*inputs[0].shape[:-1], inputs[-1].shape[-1]) if inputs[0].ndim else ()


def reference(name, *inputs, causal=False, eps=1e-5):
    out = np.empty(output_shape(name, *inputs))
    if name == "attention":
        return KERNELS[name].compute_reference(
            *inputs, out, base2_scale(inputs[0].shape[3]), causal
        )
    return KERNELS[name].compute_reference(*inputs, out, *[eps] * (name == "layernorm"))


def assert_right(name, result, wanted):
    error, tolerance, _ = compare(result, wanted)
    if name != "attention" and result.itemsize == 2:
        # These kernels compute in float32 and round once.
        tolerance = tolerance / 4 + TOLERANCES["float32"]
    assert error <= tolerance


def check(name, *inputs, out=None, **options):
    """Run a function into an output full of NaN, or into `out`, and give the checked result."""
    wanted = reference(name, *inputs, **options)
    if out is None:
        out = np.full(wanted.shape, np.nan, inputs[0].dtype)
    assert getattr(kernels, name)(*inputs, **options, out=out) is out
    assert_right(name, out, wanted)
    return out
