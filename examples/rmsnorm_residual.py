"""Add a residual, then RMSNorm: a `whole` axis keeps a row on the chip.

The sum is stored, reduced and scaled, yet each input is read once. A reduction over a `whole` axis
sees all of it, so there is no loop and no running total.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def rmsnorm_residual(
    x: wl.Tensor,
    residual: wl.Tensor,
    weight: wl.Tensor,
    summed: wl.Tensor,
    normed: wl.Tensor,
    eps: float,
) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        row = x[m, n].astype(wl.float32) + residual[m, n]
        summed[m, n] = row
        mean_square = wl.sum(row * row, n) / x.shape[1]
        normed[m, n] = row * wl.rsqrt(mean_square + eps) * weight[n]


@rmsnorm_residual.inputs
def inputs(dtype: DTypeLike, m: int = 64, n: int = 1024) -> tuple[Host | float, ...]:
    x, residual, weight = normal(dtype, (m, n), (m, n), (n,))
    return x, residual, weight, np.zeros_like(x), np.zeros_like(x), 1e-5


@rmsnorm_residual.reference
def reference(
    x: Host, residual: Host, weight: Host, summed: Host, normed: Host, eps: float
) -> tuple[Host, Host]:
    x, residual, weight = widened(x, residual, weight)
    rows = x + residual
    return rows, rows / np.sqrt(np.mean(rows**2, axis=1, keepdims=True) + eps) * weight
