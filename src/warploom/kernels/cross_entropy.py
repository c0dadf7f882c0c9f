"""The cross-entropy of each row of logits with its label."""

from __future__ import annotations

import math
import reprlib

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.jit.shortcuts import Decision, shortcut
from warploom.kernels import arguments
from warploom.kernels.arguments import Array
from warploom.kernels.samples import Host, normal, widened

IGNORED = -100
_NAME = "cross_entropy"


@wl.kernel
def cross_entropy_kernel(
    logits: wl.Tensor, labels: wl.Tensor, loss: wl.Tensor, ignored: int
) -> None:
    n = wl.whole(logits.shape[1])
    for m in wl.parallel(logits.shape[0]):
        row, label = logits[m, n].astype(wl.float32), labels[m].astype(wl.int64)
        top, own = wl.max(row, n), wl.load(logits, (m, label), fill=math.nan)
        loss[m] = wl.where(label == ignored, 0.0, top - own + wl.log(wl.sum(wl.exp(row - top), n)))


def cross_entropy(
    logits: Array, labels: Array, *, ignore_index: int = IGNORED, out: Array | None = None
) -> Array:
    """`-log(softmax(logits[i])[labels[i]])` for each row i, as float32.

    A label of `ignore_index` gives 0, and any other that is no class gives NaN.
    """
    if not arguments.is_integer(ignore_index):
        message = f"{_NAME}: ignore_index must be an integer, not {reprlib.repr(ignore_index)}"
        raise wl.ArgumentError(message)
    return _cross_entropy((logits, labels), out, int(ignore_index))


@shortcut
def _cross_entropy(logits: Array, labels: Array, out: Array | None, ignored: int) -> Decision:
    shape, _ = arguments.floats(_NAME, "logits", logits)
    arguments.expect_rank(_NAME, "logits", shape, "rows", "classes")
    arguments.integers(_NAME, "labels", labels, (shape[0],))
    out = arguments.output(_NAME, out, logits, (shape[0],), wl.float32)
    return out, cross_entropy_kernel, (logits, labels, out, ignored)


@cross_entropy_kernel.inputs
def inputs(dtype: DTypeLike, m: int = 16, n: int = 1000) -> tuple[Host | int, ...]:
    labels = np.random.default_rng(0).integers(n, size=m)
    labels[1::7] = IGNORED
    return *normal(dtype, (m, n)), labels, np.zeros(m, np.float32), IGNORED


@cross_entropy_kernel.reference
def reference(logits: Host, labels: Host, loss: Host, ignored: int) -> Host:
    (logits,), result = widened(logits), np.full(len(labels), np.nan)
    (rows,) = np.nonzero((labels >= 0) & (labels < logits.shape[1]))
    result[rows] = np.logaddexp.reduce(logits[rows], axis=1) - logits[rows, labels[rows]]
    return np.where(labels == ignored, 0, result)
