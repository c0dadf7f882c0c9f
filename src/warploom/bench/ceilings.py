"""Kernels that do nothing but use one part of the chip, and so measure its ceiling."""

from __future__ import annotations

import warploom as wl
from warploom.jit import Kernel
from warploom.schedule import Schedule

TRIAD_FACTOR = 3.0
FMA_FACTOR, FMA_TERM = 1 - 2.0**-10, 2.0**-10
"""They move a value towards 1 so slowly that a missing step shows in the result."""
FMA_UNROLL = 16


@wl.kernel
def triad(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor, factor: float) -> None:
    for i in wl.parallel(a.shape[0]):
        c[i] = a[i] + factor * b[i]


@wl.kernel
def fma(x: wl.Tensor, y: wl.Tensor, factor: float, term: float, steps: int) -> None:
    for i in wl.parallel(x.shape[0]):
        value = x[i]
        for _ in range(steps // FMA_UNROLL):
            for _ in [None] * FMA_UNROLL:
                value = value * factor + term
        y[i] = value


@wl.kernel
def tensor_core(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor, steps: int) -> None:
    """The same product again and again, from operands that stay on chip."""
    k = wl.whole(a.shape[1])
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        left, right = a[m, k], b[k, n]
        acc = wl.zeros((m, n), wl.float32)
        for _ in range(steps):
            acc += wl.dot(left, right, k)
        c[m, n] = acc


KERNELS: dict[str, Kernel] = {"triad": triad, "fma": fma, "tensor_core": tensor_core}

SCHEDULES = {
    "triad": [Schedule(), *(Schedule().tile(i=size).warps(8) for size in (1024, 2048, 4096))],
    "fma": [Schedule().tile(i=size).warps(4) for size in (1024, 2048)],
    "tensor_core": [Schedule().tile(m=128, n=size).warps(8) for size in (256, 128)],
}
"""The fastest of each kernel's schedules gives the ceiling."""
