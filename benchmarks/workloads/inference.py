"""The kernels of an LLM serving stack, written the natural way and with no schedule."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, no_type_check

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from benchmarks.harness import Call
from benchmarks.workloads.cases import KernelCall, Work, case
from warploom.kernels import paged_attention

BF16 = torch.bfloat16
LOG2E = math.log2(math.e)
triton: Any
tl: Any
"""`triton_kernels` imports these two."""


# Helpers


def randn(device: str, *shape: int, scale: float = 1.0, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, device=device, dtype=dtype).mul_(scale)


def ints(device: str, values: Sequence[Any], dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def call(kernel: wl.Kernel, *args: Any, result: Any) -> Call:
    return KernelCall(kernel, args, result)


def lazy(make: Callable[[], Call]) -> Call:
    """A peer that is prepared on its first call, so that a failure there loses that peer only."""
    make = functools.cache(make)
    return lambda: make()()


def compiled(function: Callable[..., Any], *args: Any) -> Call:
    return lazy(lambda: functools.partial(torch.compile(function, dynamic=False), *args))


def sdpa(backend: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Call:
    def run() -> Tensor:
        from torch.nn.attention import SDPBackend, sdpa_kernel

        with sdpa_kernel(getattr(SDPBackend, backend + "_ATTENTION")):
            return F.scaled_dot_product_attention(q, k, v, **options)

    return run


def block_mask(mask: Callable[..., Any], length: int, device: torch.device) -> Any:
    """What `create_block_mask` gives, without its gigabytes. 128 divides the length."""
    from torch.nn.attention.flex_attention import BlockMask

    n = torch.arange(length, device=device)
    counts = torch.stack(
        [mask(0, 0, m[:, None], n).view(128, -1, 128).sum((0, 2)) for m in n.split(128)]
    )[None, None]

    def listed(chosen: Tensor) -> tuple[Tensor, ...]:
        return chosen.sum(-1).int(), chosen.int().argsort(
            dim=-1, descending=True, stable=True
        ).int().contiguous()

    full = counts == 128 * 128
    return BlockMask.from_kv_blocks(
        *listed((counts > 0) & ~full), *listed(full), BLOCK_SIZE=128, mask_mod=mask
    )


def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Callable[..., Any] | None = None,
    score_mod: Callable[..., Any] | None = None,
    after: Callable[[Tensor], Tensor] = lambda out: out,
) -> Call:
    def make() -> Call:
        from torch.nn.attention.flex_attention import flex_attention

        blocks = block_mask(mask, q.shape[2], q.device) if mask else None
        fast = torch.compile(flex_attention, dynamic=False)
        return lambda: after(
            fast(
                q, k, v, score_mod=score_mod, block_mask=blocks, enable_gqa=q.shape[1] != k.shape[1]
            )
        )

    return lazy(make)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    visible: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """The reference for one head: (queries, d), (keys, d), (keys, e)."""
    s = q.float() @ k.float().T * scale
    if cap:
        s = cap * torch.tanh(s / cap)
    if visible is not None:
        s = s.masked_fill(~visible, -math.inf)
    return s.softmax(-1) @ v.float()


def lower(n: int, device: str) -> Tensor:
    return torch.ones(n, n, dtype=torch.bool, device=device).tril()


def softmax_step(
    s: wl.Tile, values: wl.Tile, n: wl.Axis, top: wl.Tile, total: wl.Tile, acc: wl.Tile
) -> tuple[wl.Tile, wl.Tile, wl.Tile]:
    """One tile of keys in an online softmax; `s` is in base 2."""
    new_top = wl.maximum(top, wl.max(s, n))
    p, shrink = wl.exp2(s - new_top), wl.exp2(top - new_top)
    return (
        new_top,
        total * shrink + wl.sum(p, n),
        acc * shrink + wl.dot(p.astype(values.dtype), values, n),
    )


@functools.cache
@no_type_check  # Triton gives annotations a meaning of its own.
def triton_kernels() -> SimpleNamespace:
    global triton, tl
    import triton
    import triton.language as tl

    @triton.jit
    def paged_parts(
        Q,
        K,
        V,
        Table,
        Lens,
        Parts,
        Lse,
        scale,
        table_width,
        KVH: tl.constexpr,
        G: tl.constexpr,
        D: tl.constexpr,
        PAGE: tl.constexpr,
        SPLITS: tl.constexpr,
        CHUNK: tl.constexpr,
        BN: tl.constexpr,
    ):
        h = tl.program_id(0)
        part = tl.program_id(1)
        b = tl.program_id(2)
        start = part * CHUNK
        stop = tl.minimum(start + CHUNK, tl.load(Lens + b))
        g = tl.arange(0, 16)
        d = tl.arange(0, D)
        row = (b * KVH + h) * G + g
        if start < stop:
            q = tl.load(Q + row[:, None] * D + d[None, :], mask=(g < G)[:, None], other=0.0)
            top = tl.full([16], float("-inf"), tl.float32)
            total = tl.zeros([16], tl.float32)
            acc = tl.zeros([16, D], tl.float32)
            for at in range(start, stop, BN):
                n = at + tl.arange(0, BN)
                live = n < stop
                page = tl.load(Table + b * table_width + n // PAGE, mask=live, other=0)
                place = ((page * PAGE + n % PAGE) * KVH + h) * D
                k = tl.load(K + place[:, None] + d[None, :], mask=live[:, None], other=0.0)
                v = tl.load(V + place[:, None] + d[None, :], mask=live[:, None], other=0.0)
                s = tl.where(live[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
                new_top = tl.maximum(top, tl.max(s, 1))
                p = tl.exp2(s - new_top[:, None])
                shrink = tl.exp2(top - new_top)
                total = total * shrink + tl.sum(p, 1)
                acc = tl.dot(p.to(tl.bfloat16), v, acc * shrink[:, None])
                top = new_top
            tl.store(
                Parts + (row[:, None] * SPLITS + part) * D + d[None, :],
                acc / total[:, None],
                mask=(g < G)[:, None],
            )
            tl.store(Lse + row * SPLITS + part, top + tl.log2(total), mask=g < G)

    @triton.jit
    def paged_merge(
        Parts,
        Lse,
        Lens,
        Out,
        H: tl.constexpr,
        D: tl.constexpr,
        SPLITS: tl.constexpr,
        CHUNK: tl.constexpr,
    ):
        row = tl.program_id(0)
        part = tl.arange(0, SPLITS)
        d = tl.arange(0, D)
        live = part * CHUNK < tl.load(Lens + row // H)
        lse = tl.load(Lse + row * SPLITS + part, mask=live, other=float("-inf"))
        weight = tl.exp2(lse - tl.max(lse, 0))
        parts = tl.load(
            Parts + (row * SPLITS + part[:, None]) * D + d[None, :], mask=live[:, None], other=0.0
        )
        tl.store(
            Out + row * D + d,
            (tl.sum(parts * weight[:, None], 0) / tl.sum(weight, 0)).to(tl.bfloat16),
        )

    @triton.jit
    def w8a8(
        A,
        W,
        SA,
        SW,
        Out,
        N: tl.constexpr,
        K: tl.constexpr,
        BM: tl.constexpr,
        BN: tl.constexpr,
        BK: tl.constexpr,
    ):
        m = tl.program_id(0) * BM + tl.arange(0, BM)  # the tiles divide the sizes
        n = tl.program_id(1) * BN + tl.arange(0, BN)
        k = tl.arange(0, BK)
        a = A + m[:, None] * K + k[None, :]
        w = W + n[None, :] * K + k[:, None]
        acc = tl.zeros([BM, BN], tl.int32)
        for step in range(K // BK):
            acc = tl.dot(tl.load(a), tl.load(w), acc, out_dtype=tl.int32)
            a += BK
            w += BK
        y = acc.to(tl.float32) * tl.load(SA + m)[:, None] * tl.load(SW + n)[None, :]
        tl.store(Out + m[:, None] * N + n[None, :], y.to(tl.bfloat16))

    @triton.jit
    def route(Logits, Weights, Ids, E: tl.constexpr, TOP: tl.constexpr, BT: tl.constexpr):
        t = tl.program_id(0) * BT + tl.arange(0, BT)  # BT divides the tokens
        e = tl.arange(0, E)
        j = tl.arange(0, TOP)
        x = tl.load(Logits + t[:, None] * E + e[None, :])
        best = tl.zeros([BT, TOP], tl.float32)
        ids = tl.zeros([BT, TOP], tl.int32)
        for i in tl.static_range(TOP):
            top = tl.max(x, 1)
            at = tl.min(tl.where(x == top[:, None], e[None, :], E), 1)
            best = tl.where(j[None, :] == i, top[:, None], best)
            ids = tl.where(j[None, :] == i, at[:, None], ids)
            x = tl.where(e[None, :] == at[:, None], float("-inf"), x)
        p = tl.exp(best - tl.max(best, 1)[:, None])
        tl.store(Weights + t[:, None] * TOP + j[None, :], p / tl.sum(p, 1)[:, None])
        tl.store(Ids + t[:, None] * TOP + j[None, :], ids)

    @triton.jit
    def moe(
        X,
        W,
        Rows,
        Tiles,
        Out,
        N: tl.constexpr,
        K: tl.constexpr,
        BM: tl.constexpr,
        BN: tl.constexpr,
        BK: tl.constexpr,
    ):
        tile = Tiles + tl.program_id(1) * 3  # expert, first row, end of the expert's rows
        expert = tl.load(tile).to(tl.int64)
        m = tl.load(tile + 1) + tl.arange(0, BM)
        live = m < tl.load(tile + 2)
        n = tl.program_id(0) * BN + tl.arange(0, BN)
        k = tl.arange(0, BK)
        x = X + tl.load(Rows + m, mask=live, other=0)[:, None] * K + k[None, :]
        w = W + expert * (N * K) + n[None, :] * K + k[:, None]
        acc = tl.zeros([BM, BN], tl.float32)
        for step in range(K // BK):
            acc = tl.dot(tl.load(x), tl.load(w), acc)
            x += BK
            w += BK
        tl.store(Out + m[:, None] * N + n[None, :], acc.to(tl.bfloat16), mask=live[:, None])

    return SimpleNamespace(
        paged_parts=paged_parts, paged_merge=paged_merge, w8a8=w8a8, route=route, moe=moe
    )


# Attention


@wl.kernel
def decode_kernel(q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, out: wl.Tensor, scale: float) -> None:
    """`q` is (batch, kv heads, group, d): the heads of a group are the rows of the product."""
    g, d, e = wl.whole(q.shape[2]), wl.whole(q.shape[3]), wl.whole(v.shape[3])
    for b, h in wl.parallel(q.shape[0], q.shape[1]):
        top, total, acc = (
            wl.full((b, h, g), -wl.inf, wl.float32),
            wl.zeros((b, h, g)),
            wl.zeros((b, h, g, e)),
        )
        for n in wl.serial(k.shape[2]):
            s = wl.dot(q[b, h, g, d], k[b, h, n, d], d) * scale
            top, total, acc = softmax_step(s, v[b, h, n, e], n, top, total, acc)
        out[b, h, g, e] = acc / total


@case(
    small=dict(batch=2, heads=8, kv_heads=2, length=150, size=64),
    **{
        f"b{batch}_{k}k": dict(batch=batch, heads=32, kv_heads=8, length=1024 * k, size=128)
        for batch in (1, 2, 4, 8, 12, 16, 32, 64)
        for k in (1, 4, 32, 128)
        if batch * k <= 2048  # 8 GB of keys and values
    },
)
def decode_gqa(device: str, batch: int, heads: int, kv_heads: int, length: int, size: int) -> Work:
    q = randn(device, batch, kv_heads, heads // kv_heads, size)
    k, v = (randn(device, batch, kv_heads, length, size) for _ in "kv")
    out, one = torch.empty_like(q), q.view(batch, heads, 1, size)
    return Work(
        call(decode_kernel, q, k, v, out, LOG2E * size**-0.5, result=out),
        lambda: torch.stack(
            [
                attend(q[b, h], k[b, h], v[b, h], size**-0.5)
                for b in range(batch)
                for h in range(kv_heads)
            ]
        ),
        {
            "flash": sdpa("FLASH", one, k, v, enable_gqa=True),
            "cudnn": sdpa("CUDNN", one, k, v, enable_gqa=True),
            "cudnn_folded": sdpa("CUDNN", q, k, v),
            "flex": flex(one, k, v),
        },
        bytes=4 * k.numel(),
    )


@wl.kernel
def paged_kernel(
    q: wl.Tensor,
    k: wl.Tensor,
    v: wl.Tensor,
    table: wl.Tensor,
    lens: wl.Tensor,
    out: wl.Tensor,
    scale: float,
    page: wl.Const,
) -> None:
    """`k` and `v` are (pages, page, kv heads, d)."""
    g, d, e = wl.whole(q.shape[2]), wl.whole(q.shape[3]), wl.whole(v.shape[3])
    for b, h in wl.grid(q.shape[0], q.shape[1]):
        top, total, acc = wl.full(g, -wl.inf, wl.float32), wl.zeros(g), wl.zeros((g, e))
        for n in wl.serial(lens[b]):
            at = table[b, n // page]
            s = wl.dot(q[b, h, g, d], k[at, n % page, h, d], d) * scale
            top, total, acc = softmax_step(s, v[at, n % page, h, e], n, top, total, acc)
        out[b, h, g, e] = acc / total


@case(
    small=dict(batch=3, heads=8, kv_heads=2, longest=160, size=64, page=16, library=0),
    b4=dict(batch=4, heads=32, kv_heads=8, longest=32768, size=128, page=16, library=0),
    b64=dict(batch=64, heads=32, kv_heads=8, longest=4096, size=128, page=16, library=0),
    library_b64=dict(batch=64, heads=32, kv_heads=8, longest=4096, size=128, page=16, library=1),
)
def paged_decode(
    device: str,
    batch: int,
    heads: int,
    kv_heads: int,
    longest: int,
    size: int,
    page: int,
    library: int,
) -> Work:
    rng, width, group = random.Random(0), longest // page, heads // kv_heads
    lengths = [rng.randint(longest // 16, longest) for _ in range(batch)]
    table = ints(device, rng.sample(range(batch * width), batch * width)).view(batch, width)
    lens, q = ints(device, lengths), randn(device, batch, kv_heads, group, size)
    k, v = (randn(device, batch * width, page, kv_heads, size) for _ in "kv")
    out, scale = torch.empty_like(q), size**-0.5

    def reference() -> Tensor:
        rows = []
        for b, n in enumerate(lengths):
            keys, values = (x[table[b].long()].flatten(0, 1)[:n] for x in (k, v))
            rows += [attend(q[b, h], keys[:, h], values[:, h], scale) for h in range(kv_heads)]
        return torch.stack(rows)

    def by_triton(chunk: int, block: int, stages: int) -> Call:
        splits = longest // chunk  # a power of two

        def run() -> Tensor:
            kernels, y = triton_kernels(), torch.empty_like(q)
            parts = torch.empty(batch * heads, splits, size, device=device)
            lse = torch.empty(batch * heads, splits, device=device)
            kernels.paged_parts[(kv_heads, splits, batch)](
                q,
                k,
                v,
                table,
                lens,
                parts,
                lse,
                LOG2E * scale,
                width,
                KVH=kv_heads,
                G=group,
                D=size,
                PAGE=page,
                SPLITS=splits,
                CHUNK=chunk,
                BN=block,
                num_warps=4,
                num_stages=stages,
            )
            kernels.paged_merge[(batch * heads,)](
                parts, lse, lens, y, H=heads, D=size, SPLITS=splits, CHUNK=chunk
            )
            return y

        return run

    def by_library() -> Tensor:
        paged_attention(q.flatten(1, 2), k, v, table, lens, out=out.flatten(1, 2))
        return out

    own = call(paged_kernel, q, k, v, table, lens, out, LOG2E * scale, page, result=out)
    return Work(
        by_library if library else own,
        reference,
        {"triton_512x64": by_triton(512, 64, 3), "triton_1024x128": by_triton(1024, 128, 2)},
        bytes=4 * sum(lengths) * kv_heads * size,
    )


@wl.kernel
def varlen_kernel(
    q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, cu: wl.Tensor, out: wl.Tensor, scale: float
) -> None:
    """`q` is (tokens, heads, d); sequence `i` has the tokens from `cu[i]` to `cu[i + 1]`."""
    group = q.shape[1] // k.shape[1]
    d, e = wl.whole(q.shape[2]), wl.whole(v.shape[2])
    for i in wl.grid(cu.shape[0] - 1):
        for h, m in wl.parallel(q.shape[1], (cu[i], cu[i + 1])):
            top, total, acc = (
                wl.full((h, m), -wl.inf, wl.float32),
                wl.zeros((h, m)),
                wl.zeros((h, m, e)),
            )
            for n in wl.serial((cu[i], m.stop)):
                s = wl.dot(q[m, h, d], k[n, h // group, d], d) * scale
                s = wl.where(wl.index(n) <= wl.index(m), s, -wl.inf)
                top, total, acc = softmax_step(s, v[n, h // group, e], n, top, total, acc)
            out[m, h, e] = acc / total


@case(
    small=dict(lengths=(37, 150, 1), heads=2, kv_heads=1, size=64),
    t16k=dict(
        lengths=(3571, 212, 1893, 777, 4096, 95, 1310, 2460, 531, 1439),
        heads=32,
        kv_heads=8,
        size=128,
    ),
)
def varlen_prefill(
    device: str, lengths: Sequence[int], heads: int, kv_heads: int, size: int
) -> Work:
    edges = [sum(lengths[:i]) for i in range(len(lengths) + 1)]
    spans, group, scale = list(zip(edges, edges[1:])), heads // kv_heads, size**-0.5
    cu, q = ints(device, edges), randn(device, edges[-1], heads, size)
    k, v = (randn(device, edges[-1], kv_heads, size) for _ in "kv")
    first = ints(device, [a for a, z in spans for _ in range(a, z)] + [0] * 128)
    out = torch.empty_like(q)

    def reference() -> Tensor:
        y = torch.empty(q.shape, device=device)
        for a, z in spans:
            visible = lower(z - a, device)
            for h in range(heads):
                y[a:z, h] = attend(
                    q[a:z, h], k[a:z, h // group], v[a:z, h // group], scale, visible
                )
        return y

    def by_head(x: Tensor) -> Tensor:
        return x.transpose(0, 1)[None]

    each = [
        sdpa("CUDNN", *(by_head(x[a:z]) for x in (q, k, v)), is_causal=True, enable_gqa=True)
        for a, z in spans
    ]
    return Work(
        call(varlen_kernel, q, k, v, cu, out, LOG2E * scale, result=out),
        reference,
        {
            "flash_varlen": lambda: torch.ops.aten._flash_attention_forward(
                q, k, v, cu, cu, max(lengths), max(lengths), 0.0, True, False
            )[0],
            "cudnn_each": lambda: torch.cat([run()[0].transpose(0, 1) for run in each]),
            "flex": flex(
                by_head(q),
                by_head(k),
                by_head(v),
                lambda b, h, m, n: (n <= m) & (n >= first[m]),
                after=lambda y: y[0].transpose(0, 1),
            ),
        },
        bytes=4 * (q.numel() + k.numel()),
        flops=2 * heads * size * sum(n * n for n in lengths),
    )


@wl.kernel
def window_kernel(
    q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, out: wl.Tensor, scale: float, cap: float, window: int
) -> None:
    group = q.shape[1] // k.shape[1]
    d, e = wl.whole(q.shape[3]), wl.whole(v.shape[3])
    for b, h, m in wl.parallel(q.shape[0], q.shape[1], q.shape[2]):
        # Not -inf: a row may see no key of its first tile.
        top, total, acc = (
            wl.full((b, h, m), -1e30, wl.float32),
            wl.zeros((b, h, m)),
            wl.zeros((b, h, m, e)),
        )
        for n in wl.serial((max(m.start - window + 1, 0), m.stop)):
            s = wl.tanh(wl.dot(q[b, h, m, d], k[b, h // group, n, d], d) * (scale / cap)) * (
                cap * LOG2E
            )
            s = wl.where(
                (wl.index(n) <= wl.index(m)) & (wl.index(n) > wl.index(m) - window), s, -wl.inf
            )
            top, total, acc = softmax_step(s, v[b, h // group, n, e], n, top, total, acc)
        out[b, h, m, e] = acc / total


@case(
    small=dict(heads=2, kv_heads=1, length=200, size=64, window=50, cap=2.0),
    s8k_w4k=dict(heads=32, kv_heads=16, length=8192, size=128, window=4096, cap=50.0),
)
def window_softcap(
    device: str, heads: int, kv_heads: int, length: int, size: int, window: int, cap: float
) -> Work:
    q = randn(device, 1, heads, length, size)
    k, v = (randn(device, 1, kv_heads, length, size) for _ in "kv")
    out, group, scale = torch.empty_like(q), heads // kv_heads, size**-0.5

    def reference() -> Tensor:
        visible = lower(length, device).triu(1 - window)
        return torch.stack(
            [
                attend(q[0, h], k[0, h // group], v[0, h // group], scale, visible, cap)
                for h in range(heads)
            ]
        )

    return Work(
        call(window_kernel, q, k, v, out, scale, cap, window, result=out),
        reference,
        {
            "flex": flex(
                q,
                k,
                v,
                lambda b, h, m, n: (n <= m) & (n > m - window),
                lambda s, b, h, m, n: torch.tanh(s * (1 / cap)) * cap,
            )
        },
        bytes=4 * (q.numel() + k.numel()),
        flops=4 * heads * size * sum(min(m + 1, window) for m in range(length)),
    )


@wl.kernel
def causal_kernel(q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, out: wl.Tensor, scale: float) -> None:
    d, e = wl.whole(q.shape[3]), wl.whole(v.shape[3])
    for b, h, m in wl.parallel(q.shape[0], q.shape[1], q.shape[2]):
        top, total, acc = (
            wl.full((b, h, m), -wl.inf, wl.float32),
            wl.zeros((b, h, m)),
            wl.zeros((b, h, m, e)),
        )
        for n in wl.serial(m.stop):
            s = wl.dot(q[b, h, m, d], k[b, h, n, d], d) * scale
            s = wl.where(wl.index(n) <= wl.index(m), s, -wl.inf)
            top, total, acc = softmax_step(s, v[b, h, n, e], n, top, total, acc)
        out[b, h, m, e] = acc / total


@case(
    small=dict(batch=1, heads=1, length=150, size=80),
    d256=dict(batch=2, heads=16, length=4096, size=256),
    d80=dict(batch=2, heads=32, length=4096, size=80),
)
def prefill_head_size(device: str, batch: int, heads: int, length: int, size: int) -> Work:
    q, k, v = (randn(device, batch, heads, length, size) for _ in "qkv")
    out, scale = torch.empty_like(q), size**-0.5

    def reference() -> Tensor:
        visible = lower(length, device)
        return torch.stack(
            [
                attend(q[b, h], k[b, h], v[b, h], scale, visible)
                for b in range(batch)
                for h in range(heads)
            ]
        )

    return Work(
        call(causal_kernel, q, k, v, out, LOG2E * scale, result=out),
        reference,
        {
            "flash": sdpa("FLASH", q, k, v, is_causal=True),
            "cudnn": sdpa("CUDNN", q, k, v, is_causal=True),
        },
        bytes=8 * q.numel(),
        flops=2 * batch * heads * length * length * size,
    )


@wl.kernel
def mla_kernel(q: wl.Tensor, cache: wl.Tensor, out: wl.Tensor, scale: float) -> None:
    """A row of `cache` is a latent, which is both key and value, and then a rotary key.

    A workaround: `e = wl.whole(512)` is refused, so `e` is parallel and each of its tiles computes
    the scores again.
    """
    d = wl.whole(q.shape[2])
    for b, h, e in wl.parallel(q.shape[0], q.shape[1], out.shape[2]):
        top, total, acc = (
            wl.full((b, h), -wl.inf, wl.float32),
            wl.zeros((b, h)),
            wl.zeros((b, h, e)),
        )
        for n in wl.serial(cache.shape[1]):
            s = wl.dot(q[b, h, d], cache[b, n, d], d) * scale
            top, total, acc = softmax_step(s, cache[b, n, e + 0], n, top, total, acc)
        out[b, h, e] = acc / total


@case(
    small=dict(batch=1, heads=16, length=70, latent=128, rope=32),
    b64_4k=dict(batch=64, heads=128, length=4096, latent=512, rope=64),
)
def mla_decode(device: str, batch: int, heads: int, length: int, latent: int, rope: int) -> Work:
    return latent_attention(mla_kernel, device, batch, heads, length, latent, rope)


def latent_attention(
    kernel: wl.Kernel, device: str, batch: int, heads: int, length: int, latent: int, rope: int
) -> Work:
    q, cache = (
        randn(device, batch, heads, latent + rope),
        randn(device, batch, length, latent + rope),
    )
    out, scale = q.new_empty(batch, heads, latent), (latent + rope) ** -0.5

    def plain(q: Tensor, cache: Tensor) -> Tensor:
        return torch.bmm(
            torch.bmm(q * scale, cache.transpose(1, 2)).softmax(-1), cache[..., :latent]
        )

    return Work(
        call(kernel, q, cache, out, LOG2E * scale, result=out),
        lambda: torch.stack(
            [attend(q[b], cache[b], cache[b, :, :latent], scale) for b in range(batch)]
        ),
        {
            "bmm": lambda: plain(q, cache),
            "compile": compiled(plain, q, cache),
            "efficient": sdpa("EFFICIENT", q[:, None], cache[:, None], cache[:, None, :, :latent]),
        },
        bytes=2 * cache.numel(),
        flops=2 * batch * heads * length * (2 * latent + rope),
    )


# Products


@wl.kernel
def linear_kernel(x: wl.Tensor, w: wl.Tensor, out: wl.Tensor) -> None:
    for m, n in wl.parallel(x.shape[0], w.shape[0]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(x.shape[1]):
            acc += wl.dot(x[m, k], w[n, k], k)
        out[m, n] = acc


@case(small=dict(m=1, n=96, k=256), gemv=dict(m=1, n=14336, k=4096), m8=dict(m=8, n=4096, k=14336))
def skinny_linear(device: str, m: int, n: int, k: int) -> Work:
    x, w = randn(device, m, k), randn(device, n, k, scale=k**-0.5)
    out, peers = x.new_empty(m, n), {"cublas": lambda: F.linear(x, w)}
    if m == 1:
        peers["compile"] = compiled(lambda x, w: (x.float() * w.float()).sum(-1).to(BF16), x, w)
    return Work(
        call(linear_kernel, x, w, out, result=out),
        lambda: x.float() @ w.float().T,
        peers,
        bytes=2 * n * k,
    )


@wl.kernel
def int4_kernel(
    x: wl.Tensor, packed: wl.Tensor, scales: wl.Tensor, out: wl.Tensor, group: wl.Const
) -> None:
    for m, n in wl.parallel(x.shape[0], packed.shape[0]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(x.shape[1]):
            byte = packed[n, k // 2]
            q = wl.where(k % 2 == 0, byte >> 4, byte & 15)
            acc += wl.dot(x[m, k], (q.astype(x.dtype) - 8) * scales[k // group, n], k)
        out[m, n] = acc


@case(
    small=dict(m=2, n=96, k=256, group=128),
    gemv=dict(m=1, n=14336, k=4096, group=128),
    **{f"m{m}": dict(m=m, n=14336, k=4096, group=128) for m in (2, 4, 8, 16)},
    down=dict(m=1, n=4096, k=14336, group=128),
    square=dict(m=1, n=4096, k=4096, group=128),
)
def int4_gemv(device: str, m: int, n: int, k: int, group: int) -> Work:
    x, packed = (
        randn(device, m, k),
        torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device),
    )
    scales = (torch.rand(k // group, n, device=device) * 0.01 + 0.005).to(BF16)
    out = x.new_empty(m, n)

    def plain(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        bytes_, pairs = (
            packed.view(n, k // group, group // 2),
            x.float().view(m, 1, k // group, group // 2, 2),
        )
        terms = ((bytes_ >> 4).float() - 8) * pairs[..., 0] + ((bytes_ & 15).float() - 8) * pairs[
            ..., 1
        ]
        return (terms * scales.float().T[..., None]).sum((2, 3))

    def tinygemm() -> Call:
        w, both = (
            torch._convert_weight_to_int4pack(packed, 8),
            torch.stack([scales, torch.zeros_like(scales)], -1).contiguous(),
        )
        return lambda: torch._weight_int4pack_mm(x, w, group, both)

    return Work(
        call(int4_kernel, x, packed, scales, out, group, result=out),
        lambda: plain(x, packed, scales),
        {
            "int4pack_mm": lazy(tinygemm),
            "compile": compiled(lambda *args: plain(*args).to(BF16), x, packed, scales),
        },
        bytes=packed.numel() + 2 * scales.numel(),
    )


@wl.kernel
def w8a8_kernel(
    a: wl.Tensor, w: wl.Tensor, row_scale: wl.Tensor, column_scale: wl.Tensor, out: wl.Tensor
) -> None:
    for m, n in wl.parallel(a.shape[0], w.shape[0]):
        acc = wl.zeros((m, n), wl.int32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], w[n, k], k)
        out[m, n] = acc.astype(wl.float32) * row_scale[m] * column_scale[n]


@case(small=dict(m=70, n=96, k=256), prefill=dict(m=4096, n=6144, k=4096))
def w8a8_gemm(device: str, m: int, n: int, k: int) -> Work:
    a, w = (torch.randint(-127, 128, (rows, k), dtype=torch.int8, device=device) for rows in (m, n))
    sa, sw = (torch.rand(rows, device=device) * 0.01 + 0.001 for rows in (m, n))
    out = torch.empty(m, n, dtype=BF16, device=device)

    def plain(a: Tensor, w: Tensor, sa: Tensor, sw: Tensor) -> Tensor:
        return (torch._int_mm(a, w.t()) * sa[:, None] * sw).to(BF16)

    def by_triton(bm: int, bn: int, warps: int) -> Call:
        def run() -> Tensor:
            y = torch.empty_like(out)
            triton_kernels().w8a8[(m // bm, n // bn)](
                a, w, sa, sw, y, N=n, K=k, BM=bm, BN=bn, BK=128, num_warps=warps, num_stages=3
            )
            return y

        return run

    return Work(
        call(w8a8_kernel, a, w, sa, sw, out, result=out),
        lambda: a.float() @ w.float().T * sa[:, None] * sw,
        {
            "int_mm": lambda: plain(a, w, sa, sw),
            "compile": compiled(plain, a, w, sa, sw),
            "triton_128x256": by_triton(128, 256, 8),
            "triton_128x128": by_triton(128, 128, 4),
        },
        bytes=a.nbytes + w.nbytes + out.nbytes,
        flops=2 * m * n * k,
    )


# Mixtures of experts


@wl.kernel
def route_kernel(logits: wl.Tensor, weights: wl.Tensor, ids: wl.Tensor, top: wl.Const) -> None:
    """The `top` greatest logits of each token, and their softmax."""
    e, j = wl.whole(logits.shape[1]), wl.whole(top)
    for t in wl.parallel(logits.shape[0]):
        x, best, chosen = logits[t, e], wl.zeros((t, j)), wl.zeros((t, j), wl.int32)
        for i in tuple(range(top)):
            at = wl.argmax(x, e)
            best, chosen = wl.where(j == i, wl.max(x, e), best), wl.where(j == i, at, chosen)
            x = wl.where(e == at, -wl.inf, x)
        p = wl.exp(best - wl.max(best, j))
        weights[t, j], ids[t, j] = p / wl.sum(p, j), chosen


@case(small=dict(tokens=12, experts=64, top=4), t8k=dict(tokens=8192, experts=128, top=8))
def moe_route(device: str, tokens: int, experts: int, top: int) -> Work:
    logits = torch.rand(tokens, experts, device=device).argsort(-1).float() * (
        8 / experts
    )  # no ties
    weights, ids = (
        logits.new_empty(tokens, top),
        torch.empty(tokens, top, dtype=torch.int32, device=device),
    )

    def plain(logits: Tensor) -> tuple[Tensor, ...]:
        best, chosen = logits.topk(top)
        return best.softmax(-1), chosen.int()

    def by_triton(rows: int, warps: int) -> Call:
        def run() -> tuple[Tensor, ...]:
            w, i = torch.empty_like(weights), torch.empty_like(ids)
            triton_kernels().route[(tokens // rows,)](
                logits, w, i, E=experts, TOP=top, BT=rows, num_warps=warps
            )
            return w, i

        return run

    return Work(
        call(route_kernel, logits, weights, ids, top, result=(weights, ids)),
        lambda: plain(logits),
        {
            "eager": lambda: plain(logits),
            "compile": compiled(plain, logits),
            "triton_4": by_triton(4, 4),
            "triton_16": by_triton(16, 4),
        },
        tolerance=1e-4,
        bytes=4 * logits.numel() + 8 * ids.numel(),
    )


@wl.kernel
def moe_kernel(
    x: wl.Tensor, w: wl.Tensor, rows: wl.Tensor, offsets: wl.Tensor, out: wl.Tensor
) -> None:
    """`rows` lists the tokens of each expert in turn."""
    for g in wl.grid(w.shape[0]):
        for m, n in wl.parallel((offsets[g], offsets[g + 1]), w.shape[1]):
            acc = wl.zeros((m, n), wl.float32)
            for k in wl.serial(x.shape[1]):
                acc += wl.dot(x[rows[m], k], w[g, n, k], k)
            out[m, n] = acc


@case(
    small=dict(tokens=40, experts=4, top=2, n=64, k=128),
    prefill=dict(tokens=4096, experts=64, top=8, n=1536, k=2048),
)
def moe_gemm(device: str, tokens: int, experts: int, top: int, n: int, k: int) -> Work:
    lists: list[list[int]]
    rng, lists = random.Random(0), [[] for _ in range(experts)]
    for t in range(tokens):
        for e in rng.sample(range(experts), top):
            lists[e].append(t)
    edges = [sum(map(len, lists[:e])) for e in range(experts + 1)]
    spans = list(enumerate(zip(edges, edges[1:])))
    rows, offsets, ends = ints(device, sum(lists, [])), ints(device, edges), ints(device, edges[1:])
    x, w = randn(device, tokens, k), randn(device, experts, n, k, scale=k**-0.5)
    out = x.new_empty(tokens * top, n)
    tiles = ints(
        device, [(e, at, z) for e, (a, z) in spans for at in range(a, z, 128)]
    )  # Triton's table of tiles; not timed

    def by_triton(bn: int, warps: int) -> Call:
        def run() -> Tensor:
            y = torch.empty_like(out)
            triton_kernels().moe[(n // bn, tiles.shape[0])](
                x, w, rows, tiles, y, N=n, K=k, BM=128, BN=bn, BK=64, num_warps=warps, num_stages=3
            )
            return y

        return run

    return Work(
        call(moe_kernel, x, w, rows, offsets, out, result=out),
        lambda: torch.cat([x[rows[a:z].long()].float() @ w[e].float().T for e, (a, z) in spans]),
        {
            "grouped_mm": lambda: torch._grouped_mm(
                x.index_select(0, rows), w.transpose(1, 2), offs=ends
            ),
            "triton_128x256": by_triton(256, 8),
            "triton_128x128": by_triton(128, 4),
        },
        bytes=x.nbytes + w.nbytes + out.nbytes,
        flops=2 * tokens * top * n * k,
    )


# Rows


@wl.kernel
def rope_kernel(
    q: wl.Tensor,
    k: wl.Tensor,
    v: wl.Tensor,
    cos: wl.Tensor,
    sin: wl.Tensor,
    positions: wl.Tensor,
    slots: wl.Tensor,
    q_out: wl.Tensor,
    k_cache: wl.Tensor,
    v_cache: wl.Tensor,
    interleaved: bool,
) -> None:
    half = cos.shape[1]
    h, g, i, d = wl.whole(q.shape[1]), wl.whole(k.shape[1]), wl.whole(half), wl.whole(v.shape[2])
    for t in wl.parallel(q.shape[0]):
        first, second = (2 * i, 2 * i + 1) if interleaved else (i + 0, i + half)
        c, s, slot = cos[positions[t], i], sin[positions[t], i], slots[t]
        a, b = q[t, h, first], q[t, h, second]
        q_out[t, h, first], q_out[t, h, second] = a * c - b * s, b * c + a * s
        a, b = k[t, g, first], k[t, g, second]
        k_cache[slot, g, first], k_cache[slot, g, second] = a * c - b * s, b * c + a * s
        v_cache[slot, g, d] = v[t, g, d]


@case(
    small=dict(tokens=5, heads=4, kv_heads=2, size=64, interleaved=True),
    half_split=dict(tokens=8192, heads=32, kv_heads=8, size=128, interleaved=False),
    interleaved=dict(tokens=8192, heads=32, kv_heads=8, size=128, interleaved=True),
)
def rope_cache_write(
    device: str, tokens: int, heads: int, kv_heads: int, size: int, interleaved: bool
) -> Work:
    rng, half, parts = random.Random(0), size // 2, [heads, kv_heads, kv_heads]
    qkv = randn(device, tokens, sum(parts), size)
    angles = torch.arange(4096.0, device=device)[:, None] * 1e4 ** (
        -torch.arange(half, device=device) / half
    )
    cos, sin = angles.cos(), angles.sin()
    positions = ints(device, [(t + 7) % 4096 for t in range(tokens)], torch.int64)
    slots = ints(device, rng.sample(range(2 * tokens), tokens), torch.int64)

    def caches(dtype: torch.dtype = BF16) -> list[Tensor]:
        return [torch.zeros(2 * tokens, kv_heads, size, dtype=dtype, device=device) for _ in "kv"]

    def plain(
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor,
        slots: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
    ) -> Tensor:
        q, k, v = qkv.split(parts, 1)
        c, s = cos[positions][:, None], sin[positions][:, None]

        def turn(x: Tensor) -> Tensor:
            a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
            pair = [(a * c - b * s).to(x.dtype), (b * c + a * s).to(x.dtype)]
            return torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)

        k_cache[slots] = turn(k)
        v_cache[slots] = v
        return turn(q)

    rest, ours, eager, fused = (
        (cos, sin, positions, slots),
        (qkv.new_empty(tokens, heads, size), *caches()),
        caches(),
        caches(),
    )
    fast = compiled(plain, qkv, *rest, *fused)

    def reference() -> tuple[Tensor, ...]:
        exact = caches(torch.float32)
        return plain(qkv.float(), *rest, *exact), *exact

    return Work(
        call(rope_kernel, *qkv.split(parts, 1), *rest, *ours, interleaved, result=ours),
        reference,
        {"eager": lambda: (plain(qkv, *rest, *eager), *eager), "compile": lambda: (fast(), *fused)},
        bytes=4 * qkv.numel(),
    )


@wl.kernel
def sample_kernel(
    logits: wl.Tensor, temperature: wl.Tensor, gumbel: wl.Tensor, tokens: wl.Tensor
) -> None:
    """Gumbel-max sampling, greedy at temperature 0.

    The noise comes from memory, so that the peers can use the same.
    """
    v = wl.whole(logits.shape[1])
    for b in wl.parallel(logits.shape[0]):
        tokens[b] = wl.argmax(logits[b, v] + temperature[b] * gumbel[b, v], v)


@case(small=dict(batch=3, vocabulary=3000), b32=dict(batch=32, vocabulary=128256))
def sample_argmax(device: str, batch: int, vocabulary: int) -> Work:
    logits = randn(device, batch, vocabulary, scale=3.0, dtype=torch.float32)
    gumbel = -(-torch.rand(batch, vocabulary, device=device).clamp(1e-9, 1 - 1e-7).log()).log()
    temperature = ints(device, [(0.0, 0.5, 1.0)[b % 3] for b in range(batch)], torch.float32)
    tokens = torch.empty(batch, dtype=torch.int64, device=device)

    def plain(logits: Tensor, temperature: Tensor, gumbel: Tensor) -> Tensor:
        return torch.addcmul(logits, temperature[:, None], gumbel).argmax(-1)

    args = logits, temperature, gumbel
    return Work(
        call(sample_kernel, *args, tokens, result=tokens),
        lambda: plain(*args),
        {"eager": lambda: plain(*args), "compile": compiled(plain, *args)},
        tolerance=0,
        bytes=8 * logits.numel(),
    )
