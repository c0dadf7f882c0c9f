"""A product with MXFP4 weights: 4-bit floats, and a power of two for each 32 of them.

Both come as bytes, as checkpoints have them. `.bitcast` says what the bits mean, and `.astype`
widens them exactly. A byte of `packed` holds two weights, the first in its low bits.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened

GROUP = 32


@wl.kernel
def mxfp4_gemm(x: wl.Tensor, packed: wl.Tensor, exponents: wl.Tensor, out: wl.Tensor) -> None:
    for m, n in wl.parallel(x.shape[0], packed.shape[0]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(x.shape[1]):
            byte = packed[n, k // 2]
            w = wl.where(k % 2 == 0, byte, byte >> 4).bitcast(wl.float4_e2m1fn)
            scale = exponents[n, k // GROUP].bitcast(wl.float8_e8m0fnu)
            acc += wl.dot(x[m, k], w.astype(x.dtype) * scale.astype(x.dtype), k)
        out[m, n] = acc


@mxfp4_gemm.inputs
def inputs(dtype: DTypeLike, m: int = 16, n: int = 256, k: int = 512) -> tuple[Host, ...]:
    random = np.random.default_rng(0)
    packed = random.integers(256, size=(n, -(-k // 2)), dtype=np.uint8)
    exponents = random.integers(122, 128, size=(n, -(-k // GROUP)), dtype=np.uint8)
    return *normal(dtype, (m, k)), packed, exponents, np.zeros((m, n), dtype)


@mxfp4_gemm.reference
def reference(x: Host, packed: Host, exponents: Host, out: Host) -> Host:
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    (x, w), k = widened(x, nibbles.view(wl.float4_e2m1fn.numpy)), x.shape[1]
    return np.asarray(x @ (w[:, :k] * np.exp2(exponents - 127.0).repeat(GROUP, 1)[:, :k]).T)
