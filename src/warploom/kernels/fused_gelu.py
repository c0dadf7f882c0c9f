"""GELU of a sum. It is written as two loops, and the compiler makes them one."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.jit.shortcuts import Decision, shortcut
from warploom.kernels import arguments
from warploom.kernels.arguments import Array
from warploom.kernels.samples import Host, normal, widened

SQRT_HALF = math.sqrt(0.5)


@wl.kernel
def fused_gelu_kernel(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor) -> None:
    total = wl.temporary(a.shape, wl.float32)
    for i in wl.parallel(*a.shape):
        total[i] = a[i].astype(wl.float32) + b[i].astype(wl.float32)
    for i in wl.parallel(*a.shape):
        x = total[i]
        c[i] = 0.5 * x * (1 + wl.erf(x * SQRT_HALF))


def fused_gelu(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """The exact GELU of `a + b`, for two arrays of one shape and dtype."""
    return _fused_gelu((a, b), out)


@shortcut
def _fused_gelu(a: Array, b: Array, out: Array | None) -> Decision:
    shape, dtype = arguments.floats("fused_gelu", "a", a)
    arguments.expect("fused_gelu", "b", b, shape, dtype)
    out = arguments.output("fused_gelu", out, a, shape, dtype)
    return out, fused_gelu_kernel, arguments.merged((a, b, out), shape, kept=0)


@fused_gelu_kernel.inputs
def inputs(dtype: DTypeLike, n: int = 65536) -> tuple[Host, ...]:
    return *normal(dtype, (n,), (n,)), np.zeros(n, dtype)


@fused_gelu_kernel.reference
def reference(a: Host, b: Host, c: Host) -> Host:
    a, b = widened(a, b)
    erfc = np.vectorize(math.erfc, otypes=[np.float64])
    return np.asarray(0.5 * (a + b) * erfc(-(a + b) * SQRT_HALF))
