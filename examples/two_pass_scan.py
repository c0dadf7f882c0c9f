"""A running sum in two passes: a temporary carries results from one loop to the next.

The first loop sums each chunk, the second turns those totals into the sum before each chunk, and
the third scans each chunk from there. No block waits for another, and the rounding is the same in
every run. The price is that `x` is read twice; `warploom.kernels.scan` reads it once.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal

CHUNK = 4096


@wl.kernel
def two_pass_scan(x: wl.Tensor, y: wl.Tensor) -> None:
    chunks = (x.shape[0] + CHUNK - 1) // CHUNK
    totals, before = wl.temporary((chunks,), wl.float32), wl.temporary((chunks,), wl.float32)
    i = wl.whole(CHUNK)
    for c in wl.parallel(chunks):
        totals[c] = wl.sum(x[c * CHUNK + i], i)
    for _ in wl.grid(1):
        carry: wl.Tile | float = 0.0
        for c in wl.serial(chunks):
            previous = totals[c - 1]
            before[c] = carry + wl.cumsum(previous, c)
            carry += wl.sum(previous, c)
    for c in wl.parallel(chunks):
        y[c * CHUNK + i] = before[c] + wl.cumsum(x[c * CHUNK + i], i)


@two_pass_scan.inputs
def inputs(dtype: DTypeLike, n: int = 50_000) -> tuple[Host, ...]:
    return *normal(dtype, (n,)), np.zeros(n, dtype)


@two_pass_scan.reference
def reference(x: Host, y: Host) -> Host:
    return np.cumsum(x.astype(np.float64))
