"""Variations on attention and on a gemm, each of which should keep the fast path by default."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import warploom as wl
from benchmarks.harness import Call, Case
from benchmarks.workloads import inference, training
from benchmarks.workloads.cases import KernelCall, Work
from benchmarks.workloads.inference import LOG2E, randn, sdpa, softmax_step
from warploom.kernels.attention import attention_kernel

T = wl.Tensor
CASES: dict[str, Case] = {}


def add(name: str, make: Callable[..., Work], **sizes: Any) -> None:
    CASES[name] = Case(name, "bfloat16", sizes, make)


def beside(plain: Call, result: Any) -> dict[str, Call]:
    """The plain kernel as a peer. It computes something else, so only its time counts."""
    return {"plain, unchecked": lambda: (plain(), result)[1]}


# Head sizes


def unmasked(device: str, batch: int, heads: int, length: int, size: int) -> Work:
    q, k, v = (randn(device, batch, heads, length, size) for _ in "qkv")
    out, scale = torch.empty_like(q), size**-0.5
    each = [(b, h) for b in range(batch) for h in range(heads)]
    return Work(
        KernelCall(attention_kernel, (q, k, v, out, LOG2E * scale, False), out),
        lambda: torch.stack([inference.attend(q[at], k[at], v[at], scale) for at in each]),
        {"cudnn": sdpa("CUDNN", q, k, v)},
        bytes=8 * q.numel(),
        flops=4 * batch * heads * length * length * size,
    )


for size in range(32, 257, 8):
    add(f"causal/d{size}", inference.prefill_head_size, batch=2, heads=16, length=4096, size=size)
    add(f"unmasked/d{size}", unmasked, batch=2, heads=16, length=4096, size=size)


# The backward pass


@wl.kernel
def unmasked_backward_kernel(
    q: T, k: T, v: T, o: T, do: T, lse: T, dq: T, dk: T, dv: T, scale: float
) -> None:
    batch, heads, length, size = q.shape
    d, e = wl.whole(size), wl.whole(v.shape[3])
    delta = wl.temporary((batch, heads, length), wl.float32)
    dq_sum = wl.temporary(q.shape, wl.float32, fill=0)
    for b, h, i in wl.parallel(batch, heads, length):
        delta[b, h, i] = wl.sum(o[b, h, i, e].astype(wl.float32) * do[b, h, i, e], e)
    for b, h, n in wl.parallel(batch, heads, length):
        dk_sum, dv_sum = wl.zeros((b, h, n, d)), wl.zeros((b, h, n, e))
        for m in wl.serial(length):
            p = wl.exp(wl.dot(k[b, h, n, d], q[b, h, m, d], d) * scale - lse[b, h, m])
            dv_sum += wl.dot(p.astype(q.dtype), do[b, h, m, e], m)
            dp = wl.dot(v[b, h, n, e], do[b, h, m, e], e)
            ds = (p * (dp - delta[b, h, m])).astype(q.dtype)
            dk_sum += wl.dot(ds, q[b, h, m, d], m)
            wl.atomic_add(dq_sum, (b, h, m, d), wl.dot(ds, k[b, h, n, d], n))
        dk[b, h, n, d], dv[b, h, n, e] = dk_sum * scale, dv_sum
    for b, h, i in wl.parallel(batch, heads, length):
        dq[b, h, i, d] = dq_sum[b, h, i, d] * scale


def backward(device: str, b: int, h: int, n: int, d: int, causal: bool) -> Work:
    kernel = training.attention_backward_kernel if causal else unmasked_backward_kernel
    return training.attention_gradients(kernel, randn(device, 4, b, h, n, d), causal)


for size in (64, 128):
    for label, causal in (("causal", True), ("unmasked", False)):
        add(f"backward/{label}{size}", backward, b=2, h=2048 // size, n=4096, d=size, causal=causal)


# Latent attention, with its values as one whole axis


@wl.kernel
def latent_kernel(q: T, cache: T, out: T, scale: float) -> None:
    d, e = wl.whole(q.shape[2]), wl.whole(out.shape[2])
    for b, h in wl.parallel(q.shape[0], q.shape[1]):
        top, total = wl.full((b, h), -wl.inf, wl.float32), wl.zeros((b, h))
        acc = wl.zeros((b, h, e))
        for n in wl.serial(cache.shape[1]):
            s = wl.dot(q[b, h, d], cache[b, n, d], d) * scale
            top, total, acc = softmax_step(s, cache[b, n, e + 0], n, top, total, acc)
        out[b, h, e] = acc / total


latent = partial(inference.latent_attention, latent_kernel)
add("latent/whole", latent, batch=64, heads=128, length=4096, latent=512, rope=64)


# Other scores


@wl.kernel
def scored_kernel(q: T, k: T, v: T, pairs: T, keys: T, out: T, w: int, form: wl.Const) -> None:
    """With a window, the queries stand amid the keys, and each sees w to either side."""
    d, e, root = wl.whole(q.shape[2]), wl.whole(v.shape[2]), math.sqrt(q.shape[2])
    for h, m in wl.parallel(q.shape[0], q.shape[1]):
        top, total = wl.full((h, m), -wl.inf, wl.float32), wl.zeros((h, m))
        acc, first = wl.zeros((h, m, e)), (k.shape[1] - q.shape[1]) // 2
        near = max(first + m.start - w, 0), min(first + m.stop + w, k.shape[1])
        for n in wl.serial(near if form == "window" else k.shape[1]):
            s = wl.dot(q[h, m, d], k[h, n, d], d)
            s = s / keys[0] if form == "divided" else s * (1 / root)
            if form == "bias_matrix":
                s += pairs[m, n]
            if form == "bias_vector":
                s += keys[n]
            if form == "window":
                s = wl.where(abs(first + wl.index(m) - wl.index(n)) <= w, s, -wl.inf)
            new_top = wl.maximum(top, wl.max(s, n))
            p, shrink, top = wl.exp(s - new_top), wl.exp(top - new_top), new_top
            total = total * shrink + wl.sum(p, n)
            acc = acc * shrink + wl.dot(p.astype(v.dtype), v[h, n, e], n)
        out[h, m, e] = acc / total


def scored(device: str, heads: int, length: int, size: int, form: str) -> Work:
    """A query sees about as many keys in each form."""
    w = length // 2
    count = 2 * length if form == "window" else length
    q, k, v = (randn(device, heads, rows, size) for rows in (length, count, count))
    pairs, keys = randn(device, length, length), randn(device, length, dtype=torch.float32)
    keys[0] = size**0.5
    out, other = torch.empty_like(q), torch.empty_like(q)

    def reference() -> Tensor:
        i, j = torch.arange(length, device=device), torch.arange(count, device=device)
        window = torch.where((i[:, None] + w - j).abs() <= w, 0, -math.inf)
        bias = {"bias_matrix": pairs, "bias_vector": keys, "window": window}.get(form, 0)
        scores = (q[h].float() @ k[h].float().T / size**0.5 + bias for h in range(heads))
        return torch.stack([s.softmax(-1) @ x.float() for s, x in zip(scores, v, strict=True)])

    plain = q, k[:, :length], v[:, :length], pairs, keys, other, w, "plain"
    return Work(
        KernelCall(scored_kernel, (q, k, v, pairs, keys, out, w, form), out),
        reference,
        beside(KernelCall(scored_kernel, plain, other), out),
        bytes=8 * q.numel(),
        flops=4 * heads * length * length * size,
    )


for form in ("divided", "bias_vector", "bias_matrix", "window"):
    add(f"scores/{form}", scored, heads=32, length=4096, size=128, form=form)


# Products


@wl.kernel
def product_kernel(a: T, b: T, c: T, other: T, form: wl.Const) -> None:
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        if form == "accumulating":
            c[m, n] += acc
        elif form == "residual":
            c[m, n] = acc + other[m, n]
        else:
            c[m, n] = acc
        if form == "two_outputs":
            other[m, n] = wl.maximum(acc, 0)


def product(device: str, m: int, n: int, k: int, form: str) -> Work:
    a, b, c = randn(device, m, k), randn(device, k, n, scale=k**-0.5), randn(device, m, n)
    other, spare = c.clone(), torch.empty_like(c)
    schedule = wl.Schedule().stages(4) if form == "four_stages" else wl.Schedule()
    kernel, results = product_kernel.with_schedule(schedule), [c, other]
    ours = KernelCall(kernel, (a, b, c, other, form), results[: 1 + (form == "two_outputs")])
    if form == "accumulating":  # Each call adds again, so the first one's result is checked.
        ours = KernelCall(kernel, ours.arguments, training.in_place(ours)())

    def reference() -> list[Tensor]:
        exact = a.float() @ b.float() + (other if form in ("accumulating", "residual") else 0)
        return [exact, exact.relu()][: len(ours.result)]

    plain = KernelCall(product_kernel, (a, b, spare, other, "plain"), spare)
    return Work(
        ours, reference, beside(plain, ours.result), 2 * (m * k + k * n + m * n), 2 * m * n * k
    )


for form in ("two_outputs", "accumulating", "residual", "four_stages"):
    add(f"product/{form}_square", product, m=4096, n=4096, k=4096, form=form)
    add(f"product/{form}_shallow", product, m=8192, n=8192, k=1024, form=form)


@wl.kernel
def block_scaled_kernel(a: T, b: T, row_scales: T, column_scales: T, c: T) -> None:
    for m, n in wl.parallel(*c.shape):
        acc, k = wl.zeros((m, n)), wl.whole(128)
        for block in range(row_scales.shape[1]):
            sums = wl.dot(a[m, 128 * block + k], b[n, 128 * block + k], k)
            acc += sums.astype(wl.float32) * row_scales[m, block] * column_scales[block, n]
        c[m, n] = acc


def block_scaled(device: str, m: int, n: int, k: int) -> Work:
    """int8, with a scale for each 128 of k."""
    a, b = (torch.randint(-127, 128, (rows, k), dtype=torch.int8, device=device) for rows in (m, n))
    rows, columns = torch.rand(m, k // 128, device=device), torch.rand(k // 128, n, device=device)
    c = torch.empty(m, n, dtype=torch.bfloat16, device=device)
    return Work(
        KernelCall(block_scaled_kernel, (a, b, rows, columns, c), c),
        lambda: (a * rows.repeat_interleave(128, 1)) @ (b.T * columns.repeat_interleave(128, 0)),
        {"int_mm, unchecked": lambda: (torch._int_mm(a, b.T), c)[1]},
        bytes=m * k + n * k + 2 * m * n,
        flops=2 * m * n * k,
    )


add("product/block_scaled", block_scaled, m=4096, n=4096, k=4096)
