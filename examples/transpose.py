"""A transpose: a tile's axes have names and no order.

The load is contiguous along `n` and the store along `m`. The compiler gives each its own
arrangement of threads, and passes the tile from one to the other through shared memory.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal


@wl.kernel
def transpose(x: wl.Tensor, y: wl.Tensor) -> None:
    for m, n in wl.parallel(*x.shape):
        y[n, m] = x[m, n]


@transpose.inputs
def inputs(dtype: DTypeLike, m: int = 128, n: int = 256) -> tuple[Host, ...]:
    return *normal(dtype, (m, n)), np.zeros((n, m), dtype)


@transpose.reference
def reference(x: Host, y: Host) -> Host:
    return x.T.astype(np.float64)
