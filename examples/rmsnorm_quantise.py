"""RMSNorm whose result is quantised to fp8, with a scale for each token or for each block of one.

The shape of `scales` says which: one column, or one for each block. A row is seen as two axes, the
blocks and the places within one. Storing to an fp8 tensor rounds to nearest, and saturates.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened

LARGEST = 448.0
"""The greatest number of `float8_e4m3fn`."""


@wl.kernel
def rmsnorm_quantise(
    x: wl.Tensor, weight: wl.Tensor, y: wl.Tensor, scales: wl.Tensor, eps: float
) -> None:
    block = x.shape[1] // scales.shape[1]
    g, j = wl.whole(scales.shape[1]), wl.whole(block)
    for m in wl.parallel(x.shape[0]):
        n = g * block + j
        row = x[m, n].astype(wl.float32)
        row = row * wl.rsqrt(wl.sum(row * row, (g, j)) / x.shape[1] + eps) * weight[n]
        scale = wl.maximum(wl.max(abs(row), j), 1e-4) / LARGEST
        y[m, n], scales[m, g] = row / scale, scale


@rmsnorm_quantise.inputs
def inputs(
    dtype: DTypeLike, m: int = 16, n: int = 1024, block: int = 128
) -> tuple[Host | float, ...]:
    """`block` must divide `n`."""
    y, scales = np.zeros((m, n), wl.float8_e4m3fn.numpy), np.zeros((m, n // block), np.float32)
    return *normal(dtype, (m, n), (n,)), y, scales, 1e-5


@rmsnorm_quantise.reference
def reference(x: Host, weight: Host, y: Host, scales: Host, eps: float) -> tuple[Host, Host]:
    x, weight = widened(x, weight)
    rows = x / np.sqrt((x * x).mean(1, keepdims=True) + eps) * weight
    blocks = rows.reshape(*scales.shape, -1)
    scales = np.maximum(np.abs(blocks).max(2), 1e-4) / LARGEST
    return (blocks / scales[..., None]).reshape(x.shape), scales
