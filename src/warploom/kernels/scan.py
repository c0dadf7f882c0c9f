"""The inclusive running sum along the last axis."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.jit.shortcuts import Decision, shortcut
from warploom.kernels import arguments
from warploom.kernels.arguments import Array
from warploom.kernels.samples import Host, normal, widened

LONGEST_WHOLE_ROW = 8192


@wl.kernel
def scan_kernel(x: wl.Tensor, y: wl.Tensor) -> None:
    for (*m,) in wl.parallel(*x.shape[:-1]):
        before = wl.zeros((), wl.float64)
        for i in wl.serial(x.shape[-1]):
            values = x[*m, i].astype(wl.float32)
            y[*m, i] = before.astype(wl.float32) + wl.cumsum(values, i)
            before += wl.sum(values, i)


@wl.kernel
def scan_rows_kernel(x: wl.Tensor, y: wl.Tensor) -> None:
    n = wl.whole(x.shape[-1])
    for (*m,) in wl.parallel(*x.shape[:-1]):
        y[*m, n] = wl.cumsum(x[*m, n].astype(wl.float32), n)


def scan(x: Array, *, out: Array | None = None) -> Array:
    """The inclusive running sum along the last axis, computed in float32."""
    return _scan((x,), out)


@shortcut
def _scan(x: Array, out: Array | None) -> Decision:
    shape, dtype = arguments.rows("scan", x)
    out = arguments.output("scan", out, x, shape, dtype)
    if shape[-1] <= LONGEST_WHOLE_ROW:
        return out, scan_rows_kernel, arguments.merged((x, out), shape, kept=1)
    rows = (x, out) if len(shape) == 1 else arguments.merged((x, out), shape, kept=1)
    return out, scan_kernel, rows


@scan_kernel.inputs
def inputs(dtype: DTypeLike, n: int = 100_000) -> tuple[Host, ...]:
    return *normal(dtype, (n,)), np.zeros(n, dtype)


@scan_rows_kernel.inputs
def rows_inputs(dtype: DTypeLike, m: int = 64, n: int = 1024) -> tuple[Host, ...]:
    return *normal(dtype, (m, n)), np.zeros((m, n), dtype)


def reference(x: Host, y: Host) -> Host:
    (x,) = widened(x)
    return np.cumsum(x, axis=-1)


scan_kernel.reference(reference)
scan_rows_kernel.reference(reference)
