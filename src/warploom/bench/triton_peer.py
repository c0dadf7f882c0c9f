"""Plain Triton kernels for the same work, each with a few configurations to try."""
# mypy: allow-untyped-decorators

from __future__ import annotations

from functools import partial
from typing import Any

import triton
import triton.language as tl

from warploom import runtime
from warploom.bench.cases import Case
from warploom.bench.workloads import Call
from warploom.kernels.attention import base2_scale
from warploom.kernels.layernorm import EPSILON

LONGEST_BLOCK = 16384
"""A longer row is walked in blocks, as it would not stay in registers."""


@triton.jit
def add(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, n: tl.tensor, gelu: tl.constexpr, block: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    x = tl.load(a + i, i < n).to(tl.float32) + tl.load(b + i, i < n).to(tl.float32)
    if gelu:
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    tl.store(c + i, x, i < n)


@triton.jit
def softmax(x: tl.tensor, y: tl.tensor, n: tl.tensor, block: tl.constexpr) -> None:
    start, i = tl.program_id(0).to(tl.int64) * n, tl.arange(0, block)
    row = tl.load(x + start + i, i < n, -float("inf")).to(tl.float32)
    e = tl.exp(row - tl.max(row))
    tl.store(y + start + i, e / tl.sum(e), i < n)


@triton.jit
def long_softmax(x: tl.tensor, y: tl.tensor, n: tl.tensor, block: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * n
    top, total = -float("inf"), 0.0
    for first in range(0, n, block):
        i = first + tl.arange(0, block)
        part = tl.load(x + start + i, i < n, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(part))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(part - new_top))
        top = new_top
    for first in range(0, n, block):
        i = first + tl.arange(0, block)
        part = tl.load(x + start + i, i < n).to(tl.float32)
        tl.store(y + start + i, tl.exp(part - top) / total, i < n)


@triton.jit
def layernorm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    n: tl.tensor,
    eps: tl.constexpr,
    block: tl.constexpr,
) -> None:
    start, i = tl.program_id(0).to(tl.int64) * n, tl.arange(0, block)
    row = tl.load(x + start + i, i < n, 0.0).to(tl.float32)
    centred = tl.where(i < n, row - tl.sum(row) / n, 0.0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred) / n + eps)
    tl.store(y + start + i, normal * tl.load(weight + i, i < n) + tl.load(bias + i, i < n), i < n)


@triton.jit
def long_layernorm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    n: tl.tensor,
    eps: tl.constexpr,
    block: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * n
    sums, squares = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.float32)
    for first in range(0, n, block):
        i = first + tl.arange(0, block)
        part = tl.load(x + start + i, i < n, 0.0).to(tl.float32)
        sums += part
        squares += part * part
    mean = tl.sum(sums) / n
    scale = tl.rsqrt(tl.sum(squares) / n - mean * mean + eps)
    for first in range(0, n, block):
        i = first + tl.arange(0, block)
        normal = (tl.load(x + start + i, i < n).to(tl.float32) - mean) * scale
        result = normal * tl.load(weight + i, i < n) + tl.load(bias + i, i < n)
        tl.store(y + start + i, result, i < n)


@triton.jit
def gemm(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    b_row_stride: tl.tensor,
    b_column_stride: tl.tensor,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
    ragged_k: tl.constexpr,
) -> None:
    # Tiles run in bands eight deep, so that neighbours share operands in L2.
    band_tiles = 8 * tl.cdiv(n, tile_n)
    first, within = tl.program_id(0) // band_tiles * 8, tl.program_id(0) % band_tiles
    depth = tl.minimum(tl.cdiv(m, tile_m) - first, 8)
    rows = (first + within % depth) * tile_m + tl.arange(0, tile_m)[:, None]
    columns = within // depth * tile_n + tl.arange(0, tile_n)[None, :]
    steps = tl.arange(0, tile_k)
    a += rows % m * k + steps[None, :]
    b += steps[:, None] * b_row_stride + columns % n * b_column_stride
    acc = tl.zeros((tile_m, tile_n), tl.float32)
    for done in range(0, k, tile_k):
        if ragged_k:
            left = tl.load(a, steps[None, :] < k - done, 0.0)
            right = tl.load(b, steps[:, None] < k - done, 0.0)
        else:
            left, right = tl.load(a), tl.load(b)
        acc = tl.dot(left, right, acc, input_precision="ieee")
        a += tile_k
        b += tile_k * b_row_stride
    tl.store(c + rows * n + columns, acc, (rows < m) & (columns < n))


@triton.jit
def chunk_totals(x: tl.tensor, totals: tl.tensor, n: tl.tensor, block: tl.constexpr) -> None:
    i = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(totals + tl.program_id(0), tl.sum(tl.load(x + i, i < n, 0.0).to(tl.float32)))


@triton.jit
def scan_chunks(
    x: tl.tensor, running: tl.tensor, y: tl.tensor, n: tl.tensor, block: tl.constexpr
) -> None:
    chunk = tl.program_id(0)
    i = chunk.to(tl.int64) * block + tl.arange(0, block)
    before = tl.load(running + chunk - 1, chunk > 0, 0.0)
    tl.store(y + i, before + tl.cumsum(tl.load(x + i, i < n, 0.0).to(tl.float32), 0), i < n)


@triton.jit
def attend(
    queries: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    acc: tl.tensor,
    last_seen: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.constexpr,
    size: tl.constexpr,
    tile_n: tl.constexpr,
    masked: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    for first in range(start, stop, tile_n):
        keys = first + tl.arange(0, tile_n)
        places = keys[:, None] * size + tl.arange(0, size)[None, :]
        if masked:
            scores = tl.dot(queries, tl.load(k + places, keys[:, None] < stop, 0.0).T)
            scores = tl.where(keys[None, :] <= last_seen[:, None], scores, -float("inf"))
            values = tl.load(v + places, keys[:, None] < stop, 0.0)
        else:
            scores = tl.dot(queries, tl.load(k + places).T)
            values = tl.load(v + places)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        acc = tl.dot(weights.to(values.dtype), values, acc * shrink[:, None])
        top = new_top
    return top, total, acc


@triton.jit
def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    scale: tl.constexpr,
    size: tl.constexpr,
    causal: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
) -> None:
    tiles = tl.cdiv(length, tile_m)
    head = (tl.program_id(0) // tiles).to(tl.int64) * length * size
    first = (tiles - 1 - tl.program_id(0) % tiles) * tile_m
    rows = first + tl.arange(0, tile_m)
    places = head + rows[:, None] * size + tl.arange(0, size)[None, :]
    queries = tl.load(q + places, rows[:, None] < length, 0.0)
    top, total = tl.full((tile_m,), -float("inf"), tl.float32), tl.zeros((tile_m,), tl.float32)
    acc = tl.zeros((tile_m, size), tl.float32)
    if causal:
        plain, stop, last = first // tile_n * tile_n, tl.minimum(first + tile_m, length), rows
    else:
        plain, stop, last = length // tile_n * tile_n, length, rows * 0 + length - 1
    k, v = k + head, v + head
    top, total, acc = attend(
        queries, k, v, top, total, acc, last, 0, plain, scale, size, tile_n, False
    )
    top, total, acc = attend(
        queries, k, v, top, total, acc, last, plain, stop, scale, size, tile_n, True
    )
    tl.store(out + places, acc / total[:, None], rows[:, None] < length)


def _bound(kernel: Any, blocks: int, *arguments: object, warps: int, stages: int = 3) -> Call:
    def call(*tensors: Any) -> None:
        kernel[(blocks,)](*tensors, *arguments, num_warps=warps, num_stages=stages)

    return call


def _flat(case: Case) -> dict[str, Call]:
    (n,), gelu = case.extents, case.kernel == "fused_gelu"
    return {
        f"block {block}, {warps} warps": _bound(add, -(-n // block), n, gelu, block, warps=warps)
        for block, warps in ((1024, 4), (2048, 4), (4096, 8))
    }


def _rows(case: Case) -> dict[str, Call]:
    m, n = case.extents
    is_softmax = case.kernel == "softmax"
    short, long = (softmax, long_softmax) if is_softmax else (layernorm, long_layernorm)
    arguments = (n,) if is_softmax else (n, EPSILON)
    if n <= LONGEST_BLOCK:
        kernel, block = short, 1 << (n - 1).bit_length()
        choices = [(block, warps) for warps in ((1, 2, 4) if block <= 1024 else (4, 8, 16))]
    else:
        kernel, choices = long, [(4096, 8), (8192, 16), (16384, 32)]
    return {
        f"block {block}, {warps} warps": _bound(kernel, m, *arguments, block, warps=warps)
        for block, warps in choices
    }


def _gemm(case: Case) -> dict[str, Call]:
    m, n, k = case.extents
    strides = (1, k) if case.has("transposed_b") else (n, 1)
    if case.dtype == "float32":
        choices = [((64, 64, 16), 4, 3), ((128, 128, 16), 8, 3)]
    elif m * n >= 2048 * 2048:
        choices = [((128, 256, 64), 8, 3), ((128, 256, 64), 8, 4), ((128, 128, 64), 4, 3)]
    else:
        choices = [((64, 64, 64), 4, 4), ((64, 64, 128), 4, 4), ((64, 128, 64), 4, 4)]
    found = {}
    for tile, warps, stages in choices:
        blocks = -(-m // tile[0]) * -(-n // tile[1])
        arguments = (m, n, k, *strides, *tile, k % tile[2] != 0)
        name = f"tile {'x'.join(map(str, tile))}, {warps} warps, {stages} stages"
        found[name] = _bound(gemm, blocks, *arguments, warps=warps, stages=stages)
    return found


def _scan(case: Case) -> dict[str, Call]:
    (n,) = case.extents

    def scan(block: int, warps: int, x: Any, y: Any) -> None:
        totals = runtime.empty_like(x, (-(-n // block),), "float32")
        chunk_totals[totals.shape](x, totals, n, block, num_warps=warps)
        scan_chunks[totals.shape](x, totals.cumsum(0), y, n, block, num_warps=warps)

    choices = ((2048, 4), (4096, 8), (8192, 8))
    return {
        f"block {block}, {warps} warps": partial(scan, block, warps) for block, warps in choices
    }


def _attention(case: Case) -> dict[str, Call]:
    batch, heads, length, size = case.extents
    found = {}
    for tile, warps, stages in (((128, 128), 8, 3), ((128, 64), 8, 3), ((64, 64), 4, 3)):
        blocks = batch * heads * -(-length // tile[0])
        arguments = (length, base2_scale(size), size, case.has("causal"), *tile)
        name = f"tile {tile[0]}x{tile[1]}, {warps} warps, {stages} stages"
        found[name] = _bound(attention, blocks, *arguments, warps=warps, stages=stages)
    return found


def variants(case: Case) -> dict[str, Call]:
    """A call for each configuration, by its description."""
    rows = dict.fromkeys(("softmax", "layernorm"), _rows)
    makers = {"gemm": _gemm, "attention": _attention, "scan": _scan, **rows}
    return makers.get(case.kernel, _flat)(case)
