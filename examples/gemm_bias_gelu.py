"""A linear layer with its activation: an epilogue is whatever follows the loop.

The accumulator is a tile like any other, so the bias and the exact GELU apply to it in float32
before the one rounding, in the store. `bias[n]` lacks the axis `m`, so it repeats along it.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened


def gelu(x: wl.Tile) -> wl.Tile:
    return 0.5 * x * (1 + wl.erf(x * math.sqrt(0.5)))


@wl.kernel
def gemm_bias_gelu(a: wl.Tensor, b: wl.Tensor, bias: wl.Tensor, out: wl.Tensor) -> None:
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        out[m, n] = gelu(acc + bias[n])


@gemm_bias_gelu.inputs
def inputs(dtype: DTypeLike, m: int = 256, n: int = 256, k: int = 256) -> tuple[Host, ...]:
    a, b, bias = normal(dtype, (m, k), (k, n), (n,))
    # Sums of about 1 fall where GELU bends.
    return a, (b / math.sqrt(k)).astype(dtype), bias, np.zeros((m, n), dtype)


@gemm_bias_gelu.reference
def reference(a: Host, b: Host, bias: Host, out: Host) -> Host:
    a, b, bias = widened(a, b, bias)
    x = a @ b + bias
    return np.asarray(0.5 * x * np.vectorize(math.erfc, otypes=[np.float64])(-x * math.sqrt(0.5)))
