"""Normalisation of the last axis by its root mean square."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.jit.shortcuts import Decision, shortcut
from warploom.kernels import arguments
from warploom.kernels.arguments import Array
from warploom.kernels.layernorm import EPSILON
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def rmsnorm_kernel(x: wl.Tensor, weight: wl.Tensor, y: wl.Tensor, eps: float) -> None:
    n = wl.whole(x.shape[-1])
    for (*m,) in wl.parallel(*x.shape[:-1]):
        row = x[*m, n].astype(wl.float32)
        y[*m, n] = row * wl.rsqrt(wl.sum(row * row, n) / x.shape[-1] + eps) * weight[n]


def rmsnorm(x: Array, weight: Array, eps: float = EPSILON, *, out: Array | None = None) -> Array:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last axis, in float32."""
    return _rmsnorm((x, weight), out, eps)


@shortcut
def _rmsnorm(x: Array, weight: Array, out: Array | None, eps: float) -> Decision:
    shape, dtype = arguments.rows("rmsnorm", x)
    arguments.expect("rmsnorm", "weight", weight, (shape[-1],), None)
    out = arguments.output("rmsnorm", out, x, shape, dtype)
    x, y = arguments.merged((x, out), shape, kept=1)
    return out, rmsnorm_kernel, (x, weight, y, eps)


@rmsnorm_kernel.inputs
def inputs(dtype: DTypeLike, m: int = 64, n: int = 1024) -> tuple[Host | float, ...]:
    return *normal(dtype, (m, n), (n,)), np.zeros((m, n), dtype), EPSILON


@rmsnorm_kernel.reference
def reference(x: Host, weight: Host, y: Host, eps: float) -> Host:
    x, weight = widened(x, weight)
    squares = np.sum(x * x, axis=-1, keepdims=True)
    return np.asarray(x / np.sqrt(squares / max(x.shape[-1], 1) + eps) * weight)
