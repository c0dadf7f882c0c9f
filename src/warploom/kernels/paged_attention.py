"""Attention of one new query for each sequence, over keys and values that lie in pages."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.jit.shortcuts import Decision, shortcut
from warploom.kernels import arguments
from warploom.kernels.arguments import Array
from warploom.kernels.attention import (
    LOWEST,
    base2_scale,
    cache_dtype,
    check_groups,
    checked_scales,
    queries_for,
    weights_for,
)
from warploom.kernels.attention import reference as contiguous_reference
from warploom.kernels.samples import Host, normal

_NAME = "paged_attention"


@wl.kernel
def paged_attention_kernel(
    q: wl.Tensor,
    k: wl.Tensor,
    v: wl.Tensor,
    table: wl.Tensor,
    lengths: wl.Tensor,
    out: wl.Tensor,
    scale: float,
    page: wl.Const,
    v_scale: float = 1.0,
) -> None:
    """The heads that share their keys are the rows of a tile. `scale` is for base 2."""
    group = q.shape[1] // k.shape[2]
    g, d, e = wl.whole(group), wl.whole(q.shape[2]), wl.whole(v.shape[3])
    for b, h in wl.grid(q.shape[0], k.shape[2]):
        top, total, acc = wl.full(g, LOWEST), wl.zeros(g), wl.zeros((g, e))
        queries, unit = queries_for(k, q[b, h * group + g, d], d)
        for n in wl.serial(wl.minimum(lengths[b].astype(wl.int64), table.shape[1] * page)):
            where = table[b, n // page], n % page, h
            s = wl.dot(queries, k[*where, d], d) * unit
            old, top = top, wl.maximum(top, wl.max(s, n))
            p, shrink = wl.exp2((s - top) * scale), wl.exp2((old - top) * scale)
            total = total * shrink + wl.sum(p, n)
            acc = acc * shrink + wl.dot(p.astype(weights_for(v)), v[*where, e], n)
        out[b, h * group + g, e] = acc * (v_scale / wl.where(total == 0, 1.0, total))


def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    table: Array,
    lengths: Array,
    *,
    scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    out: Array | None = None,
) -> Array:
    """Attention of `q`, which is (batch, heads, size), over each sequence's own keys.

    `k` and `v` are (pages, page size, shared heads, size). Sequence b has `lengths[b]` keys, which
    fill the pages `table[b, 0]`, `table[b, 1]` and so on. They may be fp8, and then stand for
    `k * k_scale` and `v * v_scale`.
    """
    scales = checked_scales(_NAME, scale, k_scale, v_scale)
    return _paged_attention((q, k, v, table, lengths), out, *scales)


@shortcut
def _paged_attention(
    q: Array,
    k: Array,
    v: Array,
    table: Array,
    lengths: Array,
    out: Array | None,
    scale: float | None,
    k_scale: float | None,
    v_scale: float | None,
) -> Decision:
    q_shape, dtype = arguments.floats(_NAME, "q", q)
    v_shape, _ = arguments.describe(_NAME, "v", v)
    table_shape = arguments.integers(_NAME, "table", table)
    arguments.expect_rank(_NAME, "q", q_shape, "batch", "heads", "size")
    arguments.expect_rank(_NAME, "v", v_shape, "pages", "page size", "heads", "size")
    arguments.expect_rank(_NAME, "table", table_shape, "batch", "pages")
    (batch, heads, size), (pages, page, shared, value_size) = q_shape, v_shape
    check_groups(_NAME, heads, shared)
    arguments.expect(_NAME, "v", v, v_shape, cache_dtype(_NAME, "v", v, dtype))
    arguments.expect(_NAME, "k", k, (pages, page, shared, size), cache_dtype(_NAME, "k", k, dtype))
    arguments.integers(_NAME, "table", table, (batch, table_shape[1]))
    arguments.integers(_NAME, "lengths", lengths, (batch,))
    out = arguments.output(_NAME, out, q, (batch, heads, value_size), dtype)
    options = base2_scale(size, scale) * (k_scale or 1), page, v_scale or 1.0
    return out, paged_attention_kernel, (q, k, v, table, lengths, out, *options)


@paged_attention_kernel.inputs
def inputs(
    dtype: DTypeLike,
    batch: int = 2,
    heads: int = 8,
    kv_heads: int = 2,
    length: int = 96,
    size: int = 64,
    page: int = 16,
) -> tuple[Host | float, ...]:
    """The sequences have up to `length` keys, in shuffled pages."""
    random, width = np.random.default_rng(0), -(-length // page)
    cache = (batch * width, page, kv_heads, size)
    q, k, v = normal(dtype, (batch, heads, size), cache, cache)
    table = random.permutation(batch * width).astype(np.int32).reshape(batch, width)
    lengths = random.integers(length // 16, length + 1, batch, np.int32)
    return q, k, v, table, lengths, np.zeros_like(q), base2_scale(size), page


@paged_attention_kernel.reference
def reference(
    q: Host,
    k: Host,
    v: Host,
    table: Host,
    lengths: Host,
    out: Host,
    scale: float,
    page: int,
    v_scale: float = 1.0,
) -> Host:
    result = np.zeros(out.shape)
    for b, length in enumerate(lengths):
        n = np.arange(min(length, table.shape[1] * page))
        keys, values = (x[table[b, n // page], n % page].swapaxes(0, 1)[None] for x in (k, v))
        row = result[b, None, :, None]
        row[...] = contiguous_reference(q[b, None, :, None], keys, values, row, scale, False)
    return result * v_scale
