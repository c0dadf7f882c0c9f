"""The matrix product."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.ir.dtypes import FP8_LARGEST
from warploom.jit.shortcuts import Decision, in_graphs, shortcut
from warploom.kernels import arguments
from warploom.kernels.arguments import Array, Shape
from warploom.kernels.samples import Host, normal, result_dtype, widened
from warploom.runtime.arrays import as_dtype

BLOCK = 128
"""The side of a block that shares a scale."""


class Spread(NamedTuple):
    """How a matrix's scales lie."""

    lines: int
    """So many rows of `a`, or columns of `b`, share one. 0 stands for all."""
    in_blocks: bool
    """They change along `k`."""
    k_dimension: int


@wl.kernel
def gemm_kernel(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor) -> None:
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = acc


@wl.kernel
def scaled_gemm_kernel(
    a: wl.Tensor,
    b: wl.Tensor,
    a_scale: wl.Tensor | None,
    b_scale: wl.Tensor | None,
    c: wl.Tensor,
    factor: float,
    a_spread: wl.Const,
    b_spread: wl.Const,
) -> None:
    """Scales that change along `k` are applied to each block's sums, and the others at the end."""
    i = wl.whole(BLOCK)
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n), wl.float32)
        sides = (a_scale, a_spread, m), (b_scale, b_spread, n)
        if a_spread.in_blocks or b_spread.in_blocks:
            for g in range((a.shape[1] + BLOCK - 1) // BLOCK):
                acc += wl.dot(a[m, BLOCK * g + i], b[BLOCK * g + i, n], i) * _product(sides, g)
        else:
            for k in wl.serial(a.shape[1]):
                acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = acc * (_product(sides, None) * factor)


def _product(sides: Iterable[tuple[Any, Spread, wl.Axis]], block: int | None) -> wl.Tile | float:
    """The scales of one block along `k` or, for None, those that are the same for all."""
    product: wl.Tile | float = 1.0
    for scale, spread, axis in sides:
        if scale is not None and spread.in_blocks == (block is not None):
            line = axis // spread.lines if spread.lines else 0
            indices = [line] * scale.ndim
            if scale.ndim == 2:
                indices[spread.k_dimension] = 0 if block is None else block
            product = product * scale[tuple(indices)].astype(wl.float32)
    return product


def gemm(
    a: Array,
    b: Array,
    *,
    a_scale: Array | float | None = None,
    b_scale: Array | float | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """`(a * a_scale) @ (b * b_scale)`, for matrices of one dtype, or of fp8. The sums are float32.

    A scale is one number, or has one for each row of `a` or column of `b`, or one for each block of
    128 along `k` and of 1 or 128 along the other axis. fp8 gives bfloat16, unless `out_dtype` or
    `out` has another.
    """
    if out_dtype is not None:
        out = _result_of_dtype(a, b, out, out_dtype)
    if a_scale is None and b_scale is None:
        return _gemm((a, b), out)
    of_a, of_b = (1.0 if x is None else arguments.real(x) for x in (a_scale, b_scale))
    has_a, has_b = of_a is None, of_b is None
    factor = (1.0 if of_a is None else of_a) * (1.0 if of_b is None else of_b)
    if has_a and has_b:
        return _with_scales((a, b, a_scale, b_scale), out, 1.0)
    if has_a or has_b:
        return _with_a_scale((a, b, a_scale if has_a else b_scale), out, factor, has_a)
    return _with_factor((a, b), out, factor)


def _result_shape(a: Array, b: Array) -> Shape:
    a_shape, dtype = arguments.floats("gemm", "a", a, fp8=True)
    b_shape, b_dtype = arguments.describe("gemm", "b", b)
    arguments.expect_rank("gemm", "a", a_shape, "m", "k")
    arguments.expect_rank("gemm", "b", b_shape, "k", "n")
    are_fp8 = dtype in FP8_LARGEST and b_dtype in FP8_LARGEST
    arguments.expect("gemm", "b", b, (a_shape[1], b_shape[1]), b_dtype if are_fp8 else dtype)
    return a_shape[0], b_shape[1]


@partial(in_graphs, out=2)
def _result_of_dtype(a: Array, b: Array, out: Array | None, dtype: Any) -> Array:
    return arguments.output("gemm", out, a, _result_shape(a, b), as_dtype(dtype, "gemm: out_dtype"))


@shortcut
def _gemm(a: Array, b: Array, out: Array | None) -> Decision:
    out = arguments.float_output("gemm", out, a, _result_shape(a, b))
    return out, gemm_kernel, (a, b, out)


def _scaled_gemm(
    a: Array,
    b: Array,
    a_scale: Array | None,
    b_scale: Array | None,
    out: Array | None,
    factor: float,
) -> Decision:
    out = arguments.float_output("gemm", out, a, _result_shape(a, b))
    spreads = _spread("a", a, a_scale, 1), _spread("b", b, b_scale, 0)
    return out, scaled_gemm_kernel, (a, b, a_scale, b_scale, out, factor, *spreads)


_with_scales = shortcut(_scaled_gemm)


@shortcut
def _with_a_scale(
    a: Array, b: Array, scale: Array, out: Array | None, factor: float, of_a: bool
) -> Decision:
    return _scaled_gemm(a, b, scale if of_a else None, None if of_a else scale, out, factor)


@shortcut
def _with_factor(a: Array, b: Array, out: Array | None, factor: float) -> Decision:
    return _scaled_gemm(a, b, None, None, out, factor)


def _spread(name: str, matrix: Array, scale: Array | None, k_dimension: int) -> Spread:
    if scale is None:
        return Spread(0, False, k_dimension)
    sizes, (shape, dtype) = (
        arguments.describe("gemm", name, matrix)[0],
        arguments.describe("gemm", f"{name}_scale", scale),
    )
    lines, blocks = sizes[1 - k_dimension], -(-sizes[k_dimension] // BLOCK)
    across, deep = (
        (shape[1 - k_dimension], shape[k_dimension]) if len(shape) == 2 else (math.prod(shape), 1)
    )
    choices = (1, 0), (lines, 1), (-(-lines // BLOCK), BLOCK)
    sharing = next((shared for count, shared in choices if across == count), None)
    if not dtype.is_float:
        raise wl.ArgumentError(f"gemm: {name}_scale is {dtype}", hint="convert it to float32")
    if len(shape) > 2 or sharing is None or deep not in (1, blocks):
        blocked = (lines, blocks) if k_dimension else (blocks, lines)
        raise wl.ArgumentError(
            f"gemm: {name}_scale has shape {tuple(shape)}, but {name} has {tuple(sizes)}",
            hint=f"give one number, {(lines,)}, or {blocked} for blocks of {BLOCK}",
        )
    return Spread(sharing, bool(deep != 1), k_dimension)


@gemm_kernel.inputs
def inputs(
    dtype: DTypeLike,
    m: int = 256,
    n: int = 256,
    k: int = 256,
    transposed_b: int = 0,
    transposed_a: int = 0,
) -> tuple[Host, ...]:
    a, b = normal(dtype, (k, m) if transposed_a else (m, k), (n, k) if transposed_b else (k, n))
    a, b = a.T if transposed_a else a, b.T if transposed_b else b
    return a, b, np.zeros((m, n), result_dtype(dtype))


@gemm_kernel.reference
def reference(a: Host, b: Host, c: Host) -> Host:
    a, b = widened(a, b)
    return np.asarray(a @ b)
