"""A mixture of experts in fp8, with block scales as DeepSeek-V3 has them.

Rows `offsets[e]` to `offsets[e + 1]` of `x` meet matrix `e` of `w`. Each 128 elements of a row of
`x` share a scale, and so does each square of 128 by 128 in `w`. The scales need no special
operation: each block's sums are multiplied by them, and added up in float32.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened

BLOCK = 128


@wl.kernel
def fp8_grouped_gemm(
    x: wl.Tensor,
    x_scales: wl.Tensor,
    w: wl.Tensor,
    w_scales: wl.Tensor,
    offsets: wl.Tensor,
    out: wl.Tensor,
) -> None:
    k = wl.whole(BLOCK)
    for e in wl.grid(w.shape[0]):
        for m, n in wl.parallel((offsets[e], offsets[e + 1]), w.shape[1]):
            acc = wl.zeros((m, n), wl.float32)
            for g in range(x_scales.shape[1]):
                sums = wl.dot(x[m, BLOCK * g + k], w[e, n, BLOCK * g + k], k)
                acc += sums * (x_scales[m, g] * w_scales[e, n // BLOCK, g])
            out[m, n] = acc


@fp8_grouped_gemm.inputs
def inputs(
    dtype: DTypeLike, groups: int = 4, m: int = 256, n: int = 128, k: int = 256
) -> tuple[Host, ...]:
    """`dtype` is the result's."""
    cuts = np.sort(np.random.default_rng(0).integers(m + 1, size=groups - 1))
    across, deep = -(-n // BLOCK), -(-k // BLOCK)
    x, w = normal(wl.float8_e4m3fn.numpy, (m, k), (groups, n, k))
    x_scales, w_scales = normal(np.float32, (m, deep), (groups, across, deep))
    return x, x_scales, w, w_scales, np.array([0, *cuts, m], np.int32), np.zeros((m, n), dtype)


@fp8_grouped_gemm.reference
def reference(x: Host, x_scales: Host, w: Host, w_scales: Host, offsets: Host, out: Host) -> Host:
    (x, w, result), (_, n, k) = widened(x, w, out), w.shape
    x *= x_scales.repeat(BLOCK, 1)[:, :k]
    w *= w_scales.repeat(BLOCK, 1).repeat(BLOCK, 2)[:, :n, :k]
    for e, (start, stop) in enumerate(pairwise(offsets)):
        result[start:stop] = x[start:stop] @ w[e].T
    return result
