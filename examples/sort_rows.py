"""Sorting each row: `wl.sort` gives the values, and the positions that they came from."""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def sort_rows(x: wl.Tensor, values: wl.Tensor, positions: wl.Tensor) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        values[m, n], positions[m, n] = wl.sort(x[m, n], n)


@sort_rows.inputs
def inputs(dtype: DTypeLike, m: int = 8, n: int = 1024) -> tuple[Host, ...]:
    return *normal(dtype, (m, n)), np.zeros((m, n), dtype), np.zeros((m, n), np.int64)


@sort_rows.reference
def reference(x: Host, values: Host, positions: Host) -> tuple[Host, Host]:
    (x,) = widened(x)
    return np.sort(x, 1), np.argsort(x, 1, kind="stable")
