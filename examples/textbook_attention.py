"""Attention as a textbook has it: the compiler derives the online softmax.

All keys are one `whole` axis, and the scores of a row are never stored. The maximum, the sum and
the second product share one loop over tiles of keys, which stops where the mask hides the rest. A
new number of keys needs no new compile, and a few queries with many keys are split among blocks.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def textbook_attention(
    q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, out: wl.Tensor, causal: bool
) -> None:
    n, d, e = wl.whole(k.shape[2]), wl.whole(q.shape[3]), wl.whole(v.shape[3])
    for b, h, m in wl.parallel(q.shape[0], q.shape[1], q.shape[2]):
        s = wl.dot(q[b, h, m, d], k[b, h, n, d], d) / wl.sqrt(q.shape[3])
        if causal:
            s = wl.where(n <= m, s, -wl.inf)
        p = wl.exp(s - wl.max(s, n))
        p = p / wl.sum(p, n)
        out[b, h, m, e] = wl.dot(p.astype(v.dtype), v[b, h, n, e], n)


@textbook_attention.inputs
def inputs(
    dtype: DTypeLike,
    batch: int = 1,
    heads: int = 2,
    length: int = 256,
    size: int = 64,
    causal: int = 0,
) -> tuple[Host | bool, ...]:
    q, k, v = normal(dtype, *[(batch, heads, length, size)] * 3)
    return q, k, v, np.zeros_like(q), bool(causal)


@textbook_attention.reference
def reference(q: Host, k: Host, v: Host, out: Host, causal: bool) -> Host:
    q, k, v = widened(q, k, v)
    visible = np.tri(q.shape[2], k.shape[2], dtype=bool) | (not causal)
    s = np.where(visible, q @ k.mT / np.sqrt(q.shape[3]), -np.inf)
    p = np.exp(s - s.max(axis=-1, keepdims=True))
    return np.asarray(p / p.sum(axis=-1, keepdims=True) @ v)
