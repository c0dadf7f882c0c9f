"""Dropout: a random number is a function of a seed and an index.

So no mask is stored. The backward pass is this same kernel on the gradient, with the same seed.
The seed lies in a tensor, where a CUDA graph can change it from one replay to the next.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def dropout(x: wl.Tensor, seed: wl.Tensor, y: wl.Tensor, rate: float) -> None:
    for m, n in wl.parallel(*x.shape):
        kept = wl.random(seed[0], m * x.shape[1] + n) >= rate
        y[m, n] = wl.where(kept, x[m, n] * (1 / (1 - rate)), 0)


def uniform(seed: int, count: int) -> Host:
    """What `wl.random` gives for the indices from 0 on, in NumPy."""
    a: Host = np.arange(-(-count // 4), dtype=np.uint64)
    b, c, d = np.zeros((3, len(a)), np.uint64)
    for number in range(10):
        first = (seed + number * 0x9E3779B9) % 2**32
        second = ((seed >> 32) + number * 0xBB67AE85) % 2**32
        x, y = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (y >> 32) ^ b ^ first, y % 2**32, (x >> 32) ^ d ^ second, x % 2**32
    return np.asarray((np.stack([a, b, c, d], 1).ravel()[:count] >> 8) / 2**24)


@dropout.inputs
def inputs(dtype: DTypeLike, m: int = 64, n: int = 1024) -> tuple[Host | float, ...]:
    return *normal(dtype, (m, n)), np.array([2**40 + 1]), np.zeros((m, n), dtype), 0.125


@dropout.reference
def reference(x: Host, seed: Host, y: Host, rate: float) -> Host:
    kept = uniform(int(seed[0]), x.size).reshape(x.shape) >= np.float32(rate)
    return np.asarray(kept * widened(x)[0] / (1 - rate))
