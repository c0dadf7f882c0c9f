"""The matrix product."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.jit.shortcuts import Decision, shortcut
from warploom.kernels import arguments
from warploom.kernels.arguments import Array
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def gemm_kernel(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor) -> None:
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = acc


def gemm(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a @ b`, for two matrices of one dtype. The sums are formed in float32."""
    return _gemm((a, b), out)


@shortcut
def _gemm(a: Array, b: Array, out: Array | None) -> Decision:
    a_shape, dtype = arguments.floats("gemm", "a", a)
    b_shape, _ = arguments.describe("gemm", "b", b)
    arguments.expect_rank("gemm", "a", a_shape, "m", "k")
    arguments.expect_rank("gemm", "b", b_shape, "k", "n")
    arguments.expect("gemm", "b", b, (a_shape[1], b_shape[1]), dtype)
    out = arguments.output("gemm", out, a, (a_shape[0], b_shape[1]), dtype)
    return out, gemm_kernel, (a, b, out)


@gemm_kernel.inputs
def inputs(
    dtype: DTypeLike, m: int = 256, n: int = 256, k: int = 256, transposed_b: int = 0
) -> tuple[Host, ...]:
    a, b = normal(dtype, (m, k), (n, k) if transposed_b else (k, n))
    return a, b.T if transposed_b else b, np.zeros((m, n), dtype)


@gemm_kernel.reference
def reference(a: Host, b: Host, c: Host) -> Host:
    a, b = widened(a, b)
    return np.asarray(a @ b)
