"""Softmax along the last axis."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.jit.shortcuts import Decision, shortcut
from warploom.kernels import arguments
from warploom.kernels.arguments import Array
from warploom.kernels.samples import Host, normal, widened

LONGEST_WHOLE_ROW = 262_144


@wl.kernel
def softmax_kernel(x: wl.Tensor, y: wl.Tensor) -> None:
    n = wl.whole(x.shape[-1])
    for (*m,) in wl.parallel(*x.shape[:-1]):
        row = x[*m, n].astype(wl.float32)
        e = wl.exp(row - wl.max(row, n))
        y[*m, n] = e / wl.sum(e, n)


@wl.kernel
def softmax_online_kernel(x: wl.Tensor, y: wl.Tensor) -> None:
    """One walk along the row keeps a running maximum and sum, and a second one writes."""
    for (*m,) in wl.parallel(*x.shape[:-1]):
        top = wl.full(m, -wl.inf, wl.float32)
        total = wl.zeros(m, wl.float32)
        for n in wl.serial(x.shape[-1]):
            part = x[*m, n].astype(wl.float32)
            new_top = wl.maximum(top, wl.max(part, n))
            # While all is -inf, subtracting the maximum would give NaN.
            shift = wl.where(new_top == -wl.inf, 0.0, new_top)
            total = total * wl.exp(top - shift) + wl.sum(wl.exp(part - shift), n)
            top = new_top
        for n in wl.serial(x.shape[-1]):
            y[*m, n] = wl.exp(x[*m, n].astype(wl.float32) - top) / total


def softmax(x: Array, *, out: Array | None = None) -> Array:
    """Softmax along the last axis, computed in float32."""
    return _softmax((x,), out)


@shortcut
def _softmax(x: Array, out: Array | None) -> Decision:
    shape, dtype = arguments.rows("softmax", x)
    out = arguments.output("softmax", out, x, shape, dtype)
    kernel = softmax_kernel if shape[-1] <= LONGEST_WHOLE_ROW else softmax_online_kernel
    return out, kernel, arguments.merged((x, out), shape, kept=1)


@softmax_kernel.inputs
def inputs(dtype: DTypeLike, m: int = 64, n: int = 1024) -> tuple[Host, ...]:
    return *normal(dtype, (m, n)), np.zeros((m, n), dtype)


@softmax_online_kernel.inputs
def online_inputs(dtype: DTypeLike, m: int = 4, n: int = 20_000) -> tuple[Host, ...]:
    return *normal(dtype, (m, n)), np.zeros((m, n), dtype)


def reference(x: Host, y: Host) -> Host:
    (x,) = widened(x)
    e = np.exp(x - x.max(axis=-1, keepdims=True, initial=-np.inf))
    return np.asarray(e / e.sum(axis=-1, keepdims=True))


softmax_kernel.reference(reference)
softmax_online_kernel.reference(reference)
