"""A product with 4-bit weights: an operand of `dot` can be computed.

A byte of `packed` holds two weights of one output column, the first in its low bits, and a stored
`q` stands for `(q - 8) * scale`. Each run of `group` weights shares a scale. The weights are
unpacked tile by tile on their way to the multiplier, and never exist in memory at full width.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def int4_gemm(
    x: wl.Tensor, packed: wl.Tensor, scales: wl.Tensor, out: wl.Tensor, group: wl.Const
) -> None:
    for m, n in wl.parallel(x.shape[0], packed.shape[0]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(x.shape[1]):
            byte = packed[n, k // 2]
            q = wl.where(k % 2 == 0, byte & 15, byte >> 4)
            w = (q.astype(x.dtype) - 8) * scales[k // group, n]
            acc += wl.dot(x[m, k], w, k)
        out[m, n] = acc


@int4_gemm.inputs
def inputs(
    dtype: DTypeLike, m: int = 16, n: int = 256, k: int = 512, group: int = 128
) -> tuple[Host | int, ...]:
    x, scales = normal(dtype, (m, k), (-(-k // group), n))
    packed = np.random.default_rng(0).integers(256, size=(n, -(-k // 2)), dtype=np.uint8)
    return x, packed, scales, np.zeros((m, n), dtype), group


@int4_gemm.reference
def reference(x: Host, packed: Host, scales: Host, out: Host, group: int) -> Host:
    x, scales = widened(x, scales)
    k = x.shape[1]
    q = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    return np.asarray(x @ ((q.T[:k] - 8.0) * np.repeat(scales, group, axis=0)[:k]))
