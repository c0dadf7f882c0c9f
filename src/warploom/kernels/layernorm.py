"""Layer normalisation along the last axis."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.jit.shortcuts import Decision, shortcut
from warploom.kernels import arguments
from warploom.kernels.arguments import Array
from warploom.kernels.samples import Host, normal, widened

EPSILON = 1e-5


@wl.kernel
def layernorm_kernel(
    x: wl.Tensor, weight: wl.Tensor, bias: wl.Tensor, y: wl.Tensor, eps: float
) -> None:
    n = wl.whole(x.shape[-1])
    for (*m,) in wl.parallel(*x.shape[:-1]):
        row = x[*m, n].astype(wl.float32)
        # Centring first keeps the variance accurate where the mean is large.
        centred = row - wl.sum(row, n) / x.shape[-1]
        variance = wl.sum(centred * centred, n) / x.shape[-1]
        y[*m, n] = centred * wl.rsqrt(variance + eps) * weight[n] + bias[n]


def layernorm(
    x: Array, weight: Array, bias: Array, eps: float = EPSILON, *, out: Array | None = None
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis, in float32."""
    return _layernorm((x, weight, bias), out, eps)


@shortcut
def _layernorm(x: Array, weight: Array, bias: Array, out: Array | None, eps: float) -> Decision:
    shape, dtype = arguments.rows("layernorm", x)
    arguments.expect("layernorm", "weight", weight, (shape[-1],), None)
    arguments.expect("layernorm", "bias", bias, (shape[-1],), None)
    out = arguments.output("layernorm", out, x, shape, dtype)
    x, y = arguments.merged((x, out), shape, kept=1)
    return out, layernorm_kernel, (x, weight, bias, y, eps)


@layernorm_kernel.inputs
def inputs(dtype: DTypeLike, m: int = 64, n: int = 1024) -> tuple[Host | float, ...]:
    return *normal(dtype, (m, n), (n,), (n,)), np.zeros((m, n), dtype), EPSILON


@layernorm_kernel.reference
def reference(x: Host, weight: Host, bias: Host, y: Host, eps: float) -> Host:
    x, weight, bias = widened(x, weight, bias)
    if not x.size:
        return x
    centred = x - x.mean(axis=-1, keepdims=True)
    return np.asarray(centred / np.sqrt(x.var(axis=-1, keepdims=True) + eps) * weight + bias)
