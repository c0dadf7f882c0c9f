"""The products of a mixture of experts: an extent can come from device memory.

Rows `offsets[g]` to `offsets[g + 1]` of `x` meet matrix `g` of `w`. `wl.grid` gives each group its
scalars, and the `wl.parallel` inside it tiles that group's rows. The host never sees the offsets,
and a tile never reaches into the next group.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def grouped_gemm(x: wl.Tensor, w: wl.Tensor, offsets: wl.Tensor, out: wl.Tensor) -> None:
    for g in wl.grid(w.shape[0]):
        for m, n in wl.parallel((offsets[g], offsets[g + 1]), w.shape[2]):
            acc = wl.zeros((m, n), wl.float32)
            for k in wl.serial(x.shape[1]):
                acc += wl.dot(x[m, k], w[g, k, n], k)
            out[m, n] = acc


@grouped_gemm.inputs
def inputs(
    dtype: DTypeLike, groups: int = 4, m: int = 512, n: int = 128, k: int = 128
) -> tuple[Host, ...]:
    cuts = np.sort(np.random.default_rng(0).integers(m + 1, size=groups - 1))
    offsets = np.array([0, *cuts, m], np.int32)
    return *normal(dtype, (m, k), (groups, k, n)), offsets, np.zeros((m, n), dtype)


@grouped_gemm.reference
def reference(x: Host, w: Host, offsets: Host, out: Host) -> Host:
    x, w, result = widened(x, w, out)
    for g, (start, stop) in enumerate(pairwise(offsets)):
        result[start:stop] = x[start:stop] @ w[g]
    return result
