"""Scaled dot-product attention, with the softmax done online."""

from __future__ import annotations

import math
import reprlib
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.ir.dtypes import FP8_LARGEST
from warploom.ir.types import LONGEST_DIMENSION
from warploom.jit.shortcuts import Decision, shortcut
from warploom.kernels import arguments
from warploom.kernels.arguments import Array
from warploom.kernels.samples import Host, normal, widened

LOWEST = float(np.finfo(np.float32).min)
"""Where the running maximum starts. From -inf, each tile would have to test it."""
_FP8_WEIGHT = 256.0
"""What the greatest weight becomes in fp8, so that small ones keep their digits."""
_EXPONENT = 0x7F800000
_BOOLS = bool, np.bool_


@wl.kernel
def attention_kernel(
    q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, out: wl.Tensor, scale: float, causal: bool
) -> None:
    """`scale` is positive, and is for base 2."""
    d, e = wl.whole(q.shape[3]), wl.whole(v.shape[3])
    for b, h, m in wl.parallel(q.shape[0], q.shape[1], q.shape[2]):
        top = wl.full((b, h, m), LOWEST, wl.float32)
        total = wl.zeros((b, h, m), wl.float32)
        acc = wl.zeros((b, h, m, e), wl.float32)
        keys = min(m.stop, k.shape[2]) if causal else k.shape[2]
        for n in wl.serial(keys):
            s = wl.dot(q[b, h, m, d], k[b, h, n, d], d)
            if causal:
                s = wl.where(wl.index(n) <= wl.index(m), s, -wl.inf)
            new_top = wl.maximum(top, wl.max(s, n))
            p, shrink = wl.exp2((s - new_top) * scale), wl.exp2((top - new_top) * scale)
            total = total * shrink + wl.sum(p, n)
            acc = acc * shrink + wl.dot(p.astype(v.dtype), v[b, h, n, e], n)
            top = new_top
        # With no keys, or with -inf for every score, the result is zeros.
        out[b, h, m, e] = acc / wl.where(total == 0, 1.0, total)


def _weighted_mean(
    s: wl.Tile, values: wl.Tile, n: wl.Axis, scale: float, dtype: wl.DType
) -> wl.Tile:
    """The softmax of scores along a whole axis, times values. The compiler makes it online."""
    top = wl.max(s, n)
    p = wl.exp2((s - wl.where(top == -wl.inf, 0.0, top)) * scale)
    p = p * _FP8_WEIGHT if dtype.is_narrow else p
    total = wl.sum(p, n)
    return wl.dot(p.astype(dtype), values, n) / wl.where(total == 0, 1.0, total)


@wl.kernel
def grouped_attention_kernel(
    q: wl.Tensor,
    k: wl.Tensor,
    v: wl.Tensor,
    out: wl.Tensor,
    scale: float,
    v_scale: float,
    causal: bool,
    windowed: bool,
    window: int,
) -> None:
    """Several heads of `q` may share one of `k` and `v`, and a query may see only nearby keys."""
    group = q.shape[1] // k.shape[1]
    n, d, e = wl.whole(k.shape[2]), wl.whole(q.shape[3]), wl.whole(v.shape[3])
    for b, h, m in wl.parallel(q.shape[0], q.shape[1], q.shape[2]):
        s = wl.dot(q[b, h, m, d], k[b, h // group, n, d], d)
        if causal:
            s = wl.where(n <= m, s, -wl.inf)
        if windowed:
            s = wl.where(m - n < window if causal else abs(m - n) < window, s, -wl.inf)
        weights = wl.float8_e4m3fn if q.dtype.is_narrow else q.dtype
        out[b, h, m, e] = _weighted_mean(s, v[b, h // group, n, e], n, scale, weights) * v_scale


@wl.kernel
def grouped_decode_kernel(
    q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, out: wl.Tensor, scale: float, v_scale: float
) -> None:
    """For one query, the heads of a group are the rows of a tile, so that keys are read once."""
    group = q.shape[1] // k.shape[1]
    g, n, d, e = wl.whole(group), wl.whole(k.shape[2]), wl.whole(q.shape[3]), wl.whole(v.shape[3])
    for b, h in wl.grid(k.shape[0], k.shape[1]):
        queries, unit = queries_for(k, q[b, h * group + g, 0, d], d)
        s = wl.dot(queries, k[b, h, n, d], d) * unit
        mean = _weighted_mean(s, v[b, h, n, e], n, scale, weights_for(v))
        out[b, h * group + g, 0, e] = mean * v_scale


def queries_for(keys: wl.Tensor, q: wl.Tile, d: wl.Axis) -> tuple[wl.Tile, wl.Tile | float]:
    """A few queries in the dtype that meets the keys, and the factor that their scores then lack.

    fp8 widens to float16 in a quarter of the instructions that bfloat16 takes. A power of two for
    each row brings the queries into its range.
    """
    if not keys.dtype.is_narrow or q.dtype.bits != 16:
        return q, 1.0
    exponent = wl.max(abs(q), d).astype(wl.float32).bitcast(wl.int32) & _EXPONENT
    unit = wl.clamp(exponent.bitcast(wl.float32), 2.0**-100, 2.0**100)
    return (q.astype(wl.float32) * (1 / unit)).astype(wl.float16), unit


def weights_for(values: wl.Tensor) -> wl.DType:
    """The dtype in which a few queries' weights meet the values."""
    return wl.float16 if values.dtype.is_narrow else values.dtype


def base2_scale(size: int, scale: float | None = None) -> float:
    """The kernels' `scale` for heads of this size, or for the user's own."""
    return math.log2(math.e) / math.sqrt(size or 1) if scale is None else math.log2(math.e) * scale


def _checked_scale(function: str, name: str, scale: float | None) -> float | None:
    if scale is None:
        return None
    number = None if isinstance(scale, _BOOLS) else arguments.real(scale)
    if number is None or not 0 < number <= sys.float_info.max:
        message = f"{function}: {name} must be a positive number, not {reprlib.repr(scale)}"
        default = "1 / sqrt(size)" if name == "scale" else "1"
        raise wl.ArgumentError(message, hint=f"leave it out for {default}")
    return number


def checked_scales(function: str, *scales: float | None) -> Iterator[float | None]:
    return map(partial(_checked_scale, function), ("scale", "k_scale", "v_scale"), scales)


def cache_dtype(function: str, name: str, array: Array, queries: wl.DType) -> wl.DType:
    """What keys or values must be: fp8, or else what the queries are."""
    _, own = arguments.describe(function, name, array)
    return own if own in FP8_LARGEST else queries


def check_groups(function: str, heads: int, shared: int) -> None:
    if heads != shared and (not shared or heads % shared):
        raise wl.ArgumentError(
            f"{function}: q has {heads} heads, which is no multiple of the {shared} that v has",
            hint="each head of keys and values serves an equal group of query heads",
        )


def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: int | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    out: Array | None = None,
) -> Array:
    """`softmax(q @ k.T * scale) @ v` for arrays of (batch, heads, length, size).

    `scale` is `1 / sqrt(size)` by default. There may be more or fewer keys than queries, `v` may
    have another size, and equal groups of `q`'s heads may share one of `k` and `v`. With `causal`,
    query i sees keys 0 to i. With `window`, it sees only keys less than that far from i.

    `k` and `v` may be fp8, and stand for `k * k_scale` and `v * v_scale`. If `q` is fp8 too, so
    are the softmax's weights, and the result is bfloat16 unless `out` is given.
    """
    if not isinstance(causal, _BOOLS):
        raise wl.ArgumentError(
            f"attention: causal must be True or False, not {reprlib.repr(causal)}",
            hint="pass a scale as scale=",
        )
    if window is not None:
        if isinstance(window, _BOOLS) or not arguments.is_integer(window) or window < 1:
            raise wl.ArgumentError(
                f"attention: window must be a positive integer, not {reprlib.repr(window)}",
                hint="a window of 1 holds only the key at the query's own position",
            )
        window = min(int(window), LONGEST_DIMENSION)
    scales = checked_scales("attention", scale, k_scale, v_scale)
    return _attention((q, k, v), out, bool(causal), window, *scales)


@shortcut
def _attention(
    q: Array,
    k: Array,
    v: Array,
    out: Array | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    k_scale: float | None,
    v_scale: float | None,
) -> Decision:
    q_shape, dtype = arguments.floats("attention", "q", q, fp8=True)
    v_shape, _ = arguments.describe("attention", "v", v)
    arguments.expect_rank("attention", "q", q_shape, "batch", "heads", "queries", "size")
    arguments.expect_rank("attention", "v", v_shape, "batch", "heads", "keys", "size")
    batch, heads, queries, size = q_shape
    _, shared, keys, value_size = v_shape
    check_groups("attention", heads, shared)
    k_dtype, v_dtype = (cache_dtype("attention", *each, dtype) for each in (("k", k), ("v", v)))
    arguments.expect("attention", "v", v, (batch, shared, keys, value_size), v_dtype)
    arguments.expect("attention", "k", k, (batch, shared, keys, size), k_dtype)
    shape = batch, heads, queries, value_size
    if dtype.is_narrow:
        out = arguments.float_output("attention", out, q, shape)
    else:
        out = arguments.output("attention", out, q, shape, dtype)
    common = q, k, v, out, base2_scale(size, scale) * (k_scale or 1)
    if heads == shared and not (window or v_scale or k_dtype.is_narrow or v_dtype.is_narrow):
        return out, attention_kernel, (*common, causal)
    if queries == 1 and not causal and not window:
        return out, grouped_decode_kernel, (*common, v_scale or 1.0)
    options = v_scale or 1.0, causal, bool(window), window or 0
    return out, grouped_attention_kernel, (*common, *options)


@attention_kernel.inputs
def inputs(
    dtype: DTypeLike,
    batch: int = 1,
    heads: int = 2,
    length: int = 256,
    size: int = 64,
    causal: int = 0,
) -> tuple[Host | float | bool, ...]:
    shape = (batch, heads, length, size)
    q, k, v = normal(dtype, shape, shape, shape)
    return q, k, v, np.zeros(shape, dtype), base2_scale(size), bool(causal)


@attention_kernel.reference
def reference(
    q: Host, k: Host, v: Host, out: Host, scale: float, causal: bool, window: int | None = None
) -> Host:
    result, (i, j) = np.zeros(out.shape), np.ogrid[: q.shape[2], : k.shape[2]]
    hidden = ((j > i) & bool(causal)) | (abs(i - j) >= (window or math.inf))
    for b, h in np.ndindex(q.shape[:2]):
        shared = h * k.shape[1] // q.shape[1]
        queries, keys, values = widened(q[b, h], k[b, shared], v[b, shared])
        scores = np.where(hidden, -np.inf, queries @ keys.T * scale)
        weights = np.exp2(scores - scores.max(axis=-1, keepdims=True, initial=-sys.float_info.max))
        total = weights.sum(axis=-1, keepdims=True)
        result[b, h] = weights / np.where(total == 0, 1, total) @ values
    return result
