"""Each row's mean and variance in one pass, by Welford's method in the form of Chan and others.

A run of values is summed up by its count, its mean and its squared distances from that mean. Two
runs merge without the cancellation that spoils `mean(x * x) - mean(x) ** 2` when the mean is large.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened

Summary = tuple[wl.Tile, wl.Tile, wl.Tile]


def merge(first: Summary, second: Summary) -> Summary:
    (count, mean, squares), (more, other_mean, other_squares) = first, second
    share, gap = more / (count + more), other_mean - mean
    return count + more, mean + gap * share, squares + other_squares + gap * gap * count * share


@wl.kernel
def welford(x: wl.Tensor, mean: wl.Tensor, variance: wl.Tensor) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        count, mean[m], squares = wl.reduce(merge, (1.0, x[m, n], 0.0), n, (0.0, 0.0, 0.0))
        variance[m] = squares / count


@welford.inputs
def inputs(dtype: DTypeLike, m: int = 6, n: int = 1000) -> tuple[Host, ...]:
    (x,) = normal(np.float32, (m, n))
    return (x + 100).astype(dtype), np.zeros(m, np.float32), np.zeros(m, np.float32)


@welford.reference
def reference(x: Host, mean: Host, variance: Host) -> tuple[Host, Host]:
    (x,) = widened(x)
    return x.mean(1), x.var(1)
