"""A histogram of integers: an atomic counts every position, repeated indices too.

A value that has no bin is an index outside `counts`, so it is dropped. Parallel loops run one after
the other, so the bins are clear before the counting starts.
"""

import numpy as np

import warploom as wl
from warploom.kernels.samples import Host


@wl.kernel
def histogram(values: wl.Tensor, counts: wl.Tensor) -> None:
    for b in wl.parallel(counts.shape[0]):
        counts[b] = 0
    for i in wl.parallel(values.shape[0]):
        wl.atomic_add(counts, values[i], 1)


@histogram.inputs
def inputs(n: int = 20_000, bins: int = 256) -> tuple[Host, ...]:
    values = np.random.default_rng(0).normal(bins / 2, bins / 4, n)
    return np.floor(values).astype(np.int32), np.full(bins, -1, np.int32)


@histogram.reference
def reference(values: Host, counts: Host) -> Host:
    return np.bincount(values[(values >= 0) & (values < len(counts))], minlength=len(counts))
