"""One step of the heat equation: an index outside a tensor reads 0.

The four neighbours are the same tile, shifted. Negative indices do not wrap, so the plate has a
cold border with no padding and no test for it. For another border, `wl.load` takes a `fill`.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal


@wl.kernel
def stencil(u: wl.Tensor, out: wl.Tensor, rate: float) -> None:
    for i, j in wl.parallel(*u.shape):
        centre = u[i, j].astype(wl.float32)
        around = u[i - 1, j].astype(wl.float32) + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
        out[i, j] = centre + rate * (around - 4 * centre)


@stencil.inputs
def inputs(dtype: DTypeLike, m: int = 128, n: int = 256) -> tuple[Host | float, ...]:
    return *normal(dtype, (m, n)), np.zeros((m, n), dtype), 0.2


@stencil.reference
def reference(u: Host, out: Host, rate: float) -> Host:
    padded = np.pad(u.astype(np.float64), 1)
    centre = padded[1:-1, 1:-1]
    around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    return centre + rate * (around - 4 * centre)
