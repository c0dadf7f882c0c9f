"""The greatest few of each long row: the result lies along an axis of its own.

With 32 rows, a block for each would leave most of the chip idle. The compiler adds a launch in
which all blocks find the maxima of short groups, and then looks only into the best groups.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def top_k(x: wl.Tensor, values: wl.Tensor, positions: wl.Tensor) -> None:
    n, k = wl.whole(x.shape[1]), wl.whole(values.shape[1])
    for m in wl.parallel(x.shape[0]):
        values[m, k], positions[m, k] = wl.topk(x[m, n], n, k)


@top_k.inputs
def inputs(dtype: DTypeLike, m: int = 2, n: int = 131_072, k: int = 50) -> tuple[Host, ...]:
    return *normal(dtype, (m, n)), np.zeros((m, k), dtype), np.zeros((m, k), np.int64)


@top_k.reference
def reference(x: Host, values: Host, positions: Host) -> tuple[Host, Host]:
    (x,) = widened(x)
    order = np.argsort(-x, 1, kind="stable")[:, : values.shape[1]]
    return np.take_along_axis(x, order, 1), order
