"""Kernels for `record_trials` of kinds that the library and the examples lack."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal

T = wl.Tensor


@wl.kernel
def residual(a: T, b: T, r: T, c: T) -> None:
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n))
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = acc + r[m, n]


@residual.inputs
def _residual(dtype: DTypeLike, m: int = 256, n: int = 256, k: int = 256) -> tuple[Host, ...]:
    return *normal(dtype, (m, k), (k, n), (m, n)), np.zeros((m, n), dtype)


@wl.kernel
def backward(q: T, k: T, v: T, given: T, lse: T, delta: T, dq: T, dk: T, dv: T) -> None:
    """The main loop of attention's backward pass."""
    heads, length, size = q.shape
    d = wl.whole(size)
    for h, n in wl.parallel(heads, length):
        dk_sum, dv_sum = wl.zeros((h, n, d)), wl.zeros((h, n, d))
        for m in wl.serial(length):
            p = wl.exp(wl.dot(k[h, n, d], q[h, m, d], d) * size**-0.5 - lse[h, m])
            dv_sum += wl.dot(p.astype(q.dtype), given[h, m, d], m)
            ds = (p * (wl.dot(v[h, n, d], given[h, m, d], d) - delta[h, m])).astype(q.dtype)
            dk_sum += wl.dot(ds, q[h, m, d], m)
            wl.atomic_add(dq, (h, m, d), wl.dot(ds, k[h, n, d], n))
        dk[h, n, d], dv[h, n, d] = dk_sum, dv_sum


@backward.inputs
def _backward(
    dtype: DTypeLike, heads: int = 33, length: int = 2048, size: int = 64
) -> tuple[Host, ...]:
    shape = heads, length, size
    lse, delta = normal(np.float32, shape[:2], shape[:2])
    results = (np.zeros(shape, kind) for kind in (np.float32, dtype, dtype))
    return *normal(dtype, *[shape] * 4), lse + 8, delta, *results
