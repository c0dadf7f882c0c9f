"""The element-wise sum."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.jit.shortcuts import Decision, shortcut
from warploom.kernels import arguments
from warploom.kernels.arguments import Array
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def vecadd_kernel(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor) -> None:
    for i in wl.parallel(*a.shape):
        c[i] = a[i] + b[i]


def vecadd(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a + b`, for two arrays of one shape and dtype. Integers and float64 work too."""
    return _vecadd((a, b), out)


@shortcut
def _vecadd(a: Array, b: Array, out: Array | None) -> Decision:
    shape, dtype = arguments.describe("vecadd", "a", a)
    arguments.expect("vecadd", "b", b, shape, dtype)
    out = arguments.output("vecadd", out, a, shape, dtype)
    return out, vecadd_kernel, arguments.merged((a, b, out), shape, kept=0)


@vecadd_kernel.inputs
def inputs(dtype: DTypeLike, n: int = 65536) -> tuple[Host, ...]:
    return *normal(dtype, (n,), (n,)), np.zeros(n, dtype)


@vecadd_kernel.reference
def reference(a: Host, b: Host, c: Host) -> Host:
    a, b = widened(a, b)
    return np.asarray(a + b)
