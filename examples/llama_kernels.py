"""The forward kernels of a Llama. `train_llama.py` trains with them, on derived gradients."""

import math

import warploom as wl

IGNORED = -100
"""The label of a token that has no loss."""


def normalised(row: wl.Tile, n: wl.Axis, width: int, eps: float) -> wl.Tile:
    return row * wl.rsqrt(wl.sum(row * row, n) / width + eps)


@wl.kernel
def rmsnorm(x: wl.Tensor, weight: wl.Tensor, y: wl.Tensor, eps: float) -> None:
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, n] = normalised(x[m, n].astype(wl.float32), n, x.shape[1], eps) * weight[n]


def rotate(x: wl.Tensor, cos: wl.Tensor, sin: wl.Tensor, y: wl.Tensor) -> None:
    half = x.shape[3] // 2
    i = wl.whole(half)
    for b, t, h in wl.parallel(x.shape[0], x.shape[1], x.shape[2]):
        low, high = x[b, t, h, i].astype(wl.float32), x[b, t, h, half + i].astype(wl.float32)
        y[b, t, h, i] = low * cos[b, t, i] - high * sin[b, t, i]
        y[b, t, h, half + i] = high * cos[b, t, i] + low * sin[b, t, i]


@wl.kernel
def rope(
    q: wl.Tensor, k: wl.Tensor, cos: wl.Tensor, sin: wl.Tensor, q_out: wl.Tensor, k_out: wl.Tensor
) -> None:
    """Queries and keys are (batch, length, heads, size)."""
    rotate(q, cos, sin, q_out)
    rotate(k, cos, sin, k_out)


@wl.kernel
def attention(
    q: wl.Tensor,
    k: wl.Tensor,
    v: wl.Tensor,
    visible: wl.Tensor | None,
    out: wl.Tensor,
    scale: float,
    causal: bool,
) -> None:
    """On (batch, heads, length, size), with any strides. `visible` is (batch, queries, keys).

    A query that sees no key gives zeros.
    """
    group = q.shape[1] // k.shape[1]
    n, d, e = wl.whole(k.shape[2]), wl.whole(q.shape[3]), wl.whole(v.shape[3])
    for b, h, m in wl.parallel(q.shape[0], q.shape[1], q.shape[2]):
        s = wl.dot(q[b, h, m, d], k[b, h // group, n, d], d) * scale
        if causal:
            s = wl.where(n <= m, s, -wl.inf)
        if visible is not None:
            s = wl.where(visible[b, m, n], s, -wl.inf)
        top = wl.max(s, n)
        p = wl.exp(s - wl.where(top == -wl.inf, 0.0, top))
        total = wl.sum(p, n)
        mixed = wl.dot(p.astype(v.dtype), v[b, h // group, n, e], n)
        out[b, h, m, e] = mixed / wl.where(total == 0, 1.0, total)


@wl.kernel
def swiglu(gate: wl.Tensor, up: wl.Tensor, y: wl.Tensor) -> None:
    for m, n in wl.parallel(*gate.shape):
        g = gate[m, n].astype(wl.float32)
        y[m, n] = g * wl.sigmoid(g) * up[m, n]


@wl.kernel
def linear_cross_entropy(
    x: wl.Tensor, weight: wl.Tensor, labels: wl.Tensor, loss: wl.Tensor
) -> None:
    """It stores no logits. A label that is no class, and is not ignored, gives NaN."""
    n, k = wl.whole(weight.shape[0]), wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        logits = wl.dot(x[m, k], weight[n, k], k)
        label, top = labels[m], wl.max(logits, n)
        own = wl.sum(wl.where(n == label, logits, 0.0), n)
        surprise = top + wl.log(wl.sum(wl.exp(logits - top), n)) - own
        known = (label >= 0) & (label < weight.shape[0])
        loss[m] = wl.where(known, surprise, wl.where(label == IGNORED, 0.0, math.nan))
