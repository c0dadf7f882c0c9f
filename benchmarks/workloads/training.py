"""Training and scientific kernels, written the natural way and with no schedule."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from benchmarks.harness import Call
from benchmarks.workloads.cases import KernelCall, Work, case

bf, f32, aten = torch.bfloat16, torch.float32, torch.ops.aten


def randn(device: str, *shape: int, dtype: torch.dtype = bf) -> Tensor:
    return torch.randn(*shape, device=device, dtype=dtype)


def into(
    kernel: wl.Kernel, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *numbers: Any
) -> Call:
    return KernelCall(kernel, (*inputs, *outputs, *numbers), outputs)


def compiled(formula: Callable[..., Any], *args: Any) -> Call:
    function = torch.compile(formula, dynamic=False)
    return lambda: function(*args)


def in_place(step: Call) -> Call:
    """For a peer that can only overwrite its private inputs.

    Every call does the work, and gives the first call's result.
    """
    first: list[Tensor] = []

    def run() -> Any:
        results = step()
        if not first:
            first.extend(t.clone() for t in results)
        return first

    return run


def narrow(kernel: Any, keep: Callable[[Any], bool]) -> None:
    """Shortens a Triton kernel's autotuning list, so that the peer is ready in time."""
    while kernel is not None and not hasattr(kernel, "configs"):
        kernel = getattr(kernel, "fn", None)
    if kernel is not None:
        kernel.configs = [c for c in kernel.configs if keep(c)] or kernel.configs[:1]


# Attention backward


@wl.kernel
def attention_backward_kernel(
    q: wl.Tensor,
    k: wl.Tensor,
    v: wl.Tensor,
    o: wl.Tensor,
    do: wl.Tensor,
    lse: wl.Tensor,
    dq: wl.Tensor,
    dk: wl.Tensor,
    dv: wl.Tensor,
    scale: float,
) -> None:
    batch, heads, length, size = q.shape
    d, e = wl.whole(size), wl.whole(v.shape[3])
    delta = wl.temporary((batch, heads, length), wl.float32)
    dq_sum = wl.temporary((batch, heads, length, size), wl.float32, fill=0)
    for b, h, i in wl.parallel(batch, heads, length):
        delta[b, h, i] = wl.sum(o[b, h, i, e].astype(wl.float32) * do[b, h, i, e], e)
    for b, h, n in wl.parallel(batch, heads, length):
        dk_sum, dv_sum = wl.zeros((b, h, n, d)), wl.zeros((b, h, n, e))
        for m in wl.serial((n.start, length)):
            s = wl.dot(k[b, h, n, d], q[b, h, m, d], d) * scale
            p = wl.where(wl.index(n) <= wl.index(m), wl.exp(s - lse[b, h, m]), 0.0)
            dv_sum += wl.dot(p.astype(q.dtype), do[b, h, m, e], m)
            dp = wl.dot(v[b, h, n, e], do[b, h, m, e], e)
            ds = (p * (dp - delta[b, h, m])).astype(q.dtype)
            dk_sum += wl.dot(ds, q[b, h, m, d], m)
            wl.atomic_add(dq_sum, (b, h, m, d), wl.dot(ds, k[b, h, n, d], n))
        dk[b, h, n, d] = dk_sum * scale
        dv[b, h, n, e] = dv_sum
    for b, h, i in wl.parallel(batch, heads, length):
        dq[b, h, i, d] = dq_sum[b, h, i, d] * scale


@wl.kernel
def attention_backward_two_pass(
    q: wl.Tensor,
    k: wl.Tensor,
    v: wl.Tensor,
    o: wl.Tensor,
    do: wl.Tensor,
    lse: wl.Tensor,
    dq: wl.Tensor,
    dk: wl.Tensor,
    dv: wl.Tensor,
    scale: float,
) -> None:
    """Seven products instead of five, and no atomics."""
    batch, heads, length, size = q.shape
    d, e = wl.whole(size), wl.whole(v.shape[3])
    delta = wl.temporary((batch, heads, length), wl.float32)
    for b, h, i in wl.parallel(batch, heads, length):
        delta[b, h, i] = wl.sum(o[b, h, i, e].astype(wl.float32) * do[b, h, i, e], e)
    for b, h, n in wl.parallel(batch, heads, length):
        dk_sum, dv_sum = wl.zeros((b, h, n, d)), wl.zeros((b, h, n, e))
        for m in wl.serial((n.start, length)):
            s = wl.dot(k[b, h, n, d], q[b, h, m, d], d) * scale
            p = wl.where(wl.index(n) <= wl.index(m), wl.exp(s - lse[b, h, m]), 0.0)
            dv_sum += wl.dot(p.astype(q.dtype), do[b, h, m, e], m)
            dp = wl.dot(v[b, h, n, e], do[b, h, m, e], e)
            dk_sum += wl.dot((p * (dp - delta[b, h, m])).astype(q.dtype), q[b, h, m, d], m)
        dk[b, h, n, d] = dk_sum * scale
        dv[b, h, n, e] = dv_sum
    for b, h, m in wl.parallel(batch, heads, length):
        dq_sum = wl.zeros((b, h, m, d))
        for n in wl.serial(m.stop):
            s = wl.dot(q[b, h, m, d], k[b, h, n, d], d) * scale
            p = wl.where(wl.index(n) <= wl.index(m), wl.exp(s - lse[b, h, m]), 0.0)
            dp = wl.dot(do[b, h, m, e], v[b, h, n, e], e)
            dq_sum += wl.dot((p * (dp - delta[b, h, m])).astype(q.dtype), k[b, h, n, d], n)
        dq[b, h, m, d] = dq_sum * scale


@case(
    small=dict(b=1, h=2, n=150, d=64, atomic=True),
    head128=dict(b=2, h=16, n=4096, d=128, atomic=True),
    two_pass=dict(b=2, h=16, n=4096, d=128, atomic=False),
)
def attention_backward(device: str, b: int, h: int, n: int, d: int, atomic: bool) -> Work:
    kernel = attention_backward_kernel if atomic else attention_backward_two_pass
    return attention_gradients(kernel, randn(device, 4, b, h, n, d), causal=True)


def attention_gradients(kernel: wl.Kernel, inputs: Tensor, causal: bool) -> Work:
    (q, k, v, do), (_, b, h, n, d), device = inputs, inputs.shape, inputs.device
    scale, future = d**-0.5, torch.full((n, n), causal, device=device).triu(1)
    heads = [(i, j) for i in range(b) for j in range(h)]
    scores: Callable[..., Tensor] = lambda at: (
        q[at].float() @ k[at].float().T * scale
    ).masked_fill(future, -math.inf)
    o, lse = torch.empty_like(q), torch.empty(b, h, n, device=device)
    for at in heads:
        s = scores(at)
        o[at], lse[at] = s.softmax(-1) @ v[at].float(), s.logsumexp(-1)

    def reference() -> tuple[Tensor, ...]:
        dq, dk, dv = (torch.empty_like(q, dtype=f32) for _ in range(3))
        for at in heads:
            p, dp = scores(at).softmax(-1), do[at].float() @ v[at].float().T
            ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * scale
            dq[at], dk[at], dv[at] = ds @ k[at].float(), ds.T @ q[at].float(), p.T @ do[at].float()
        return dq, dk, dv

    flash_forward = functools.cache(
        lambda: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)
    )
    cudnn_forward = functools.cache(
        lambda: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)
    )

    def flash() -> Any:
        out, sums, cum_q, cum_k, max_q, max_k, seed, offset, _ = flash_forward()
        return aten._scaled_dot_product_flash_attention_backward(
            do, q, k, v, out, sums, cum_q, cum_k, max_q, max_k, 0.0, causal, seed, offset
        )

    def cudnn() -> Any:
        out, sums, cum_q, cum_k, max_q, max_k, seed, offset, _ = cudnn_forward()
        return aten._scaled_dot_product_cudnn_attention_backward(
            do, q, k, v, out, sums, seed, offset, None, cum_q, cum_k, max_q, max_k, 0.0, causal
        )

    return Work(
        into(kernel, (q, k, v, o, do, lse), [torch.empty_like(q) for _ in range(3)], scale),
        reference,
        {"flash2": flash, "cuDNN": cudnn},
        bytes=16 * q.numel(),
        flops=(5 if causal else 10) * b * h * n * n * d,
    )


# Norms and losses


@wl.kernel
def layernorm_backward_kernel(
    dy: wl.Tensor,
    x: wl.Tensor,
    w: wl.Tensor,
    mean: wl.Tensor,
    rstd: wl.Tensor,
    dx: wl.Tensor,
    dw: wl.Tensor,
    db: wl.Tensor,
) -> None:
    width = x.shape[1]
    n = wl.whole(width)
    dw_sum, db_sum = (
        wl.temporary((width,), wl.float32, fill=0),
        wl.temporary((width,), wl.float32, fill=0),
    )
    for m in wl.parallel(x.shape[0]):
        g, normal = dy[m, n].astype(wl.float32), (x[m, n] - mean[m]) * rstd[m]
        wg = g * w[n]
        dx[m, n] = (wg - (normal * wl.sum(normal * wg, n) + wl.sum(wg, n)) / width) * rstd[m]
        wl.atomic_add(dw_sum, n, wl.sum(g * normal, m))
        wl.atomic_add(db_sum, n, wl.sum(g, m))
    for j in wl.parallel(width):
        dw[j], db[j] = dw_sum[j], db_sum[j]


@case(small=dict(m=37, n=96), llama=dict(m=16384, n=4096))
def layernorm_backward(device: str, m: int, n: int) -> Work:
    dy, x, w, bias = randn(device, m, n), randn(device, m, n), randn(device, n), randn(device, n)
    mean, rstd = x.float().mean(1), (x.float().var(1, correction=0) + 1e-5).rsqrt()

    def formula(
        dy: Tensor, x: Tensor, w: Tensor, mean: Tensor, rstd: Tensor, dtype: torch.dtype = bf
    ) -> tuple[Tensor, ...]:
        g, normal = dy.float(), (x.float() - mean[:, None]) * rstd[:, None]
        wg = g * w.float()
        dx = (wg - normal * (normal * wg).mean(1, keepdim=True) - wg.mean(1, keepdim=True)) * rstd[
            :, None
        ]
        return dx.to(dtype), (g * normal).sum(0).to(dtype), g.sum(0).to(dtype)

    def liger() -> Any:
        from liger_kernel.ops.layer_norm import layer_norm_backward

        return layer_norm_backward(dy, x, w, bias, mean, rstd)

    args = dy, x, w, mean, rstd
    return Work(
        into(layernorm_backward_kernel, args, [torch.empty_like(t) for t in (x, w, w)]),
        lambda: formula(*args, f32),
        {
            "torch": lambda: aten.native_layer_norm_backward(
                dy, x, [n], mean[:, None], rstd[:, None], w, bias, [True] * 3
            ),
            "compile": compiled(formula, *args),
            "liger": liger,
        },
        bytes=6 * m * n,
    )


@wl.kernel
def cross_entropy_kernel(
    logits: wl.Tensor, labels: wl.Tensor, loss: wl.Tensor, grad: wl.Tensor
) -> None:
    n = wl.whole(logits.shape[1])
    for m in wl.parallel(logits.shape[0]):
        row, label = logits[m, n].astype(wl.float32), labels[m]
        top = wl.max(row, n)
        e = wl.exp(row - top)
        total = wl.sum(e, n)
        loss[m] = wl.where(label >= 0, top + wl.log(total) - logits[m, label], 0.0)
        grad[m, n] = wl.where(label >= 0, e / total - wl.where(wl.index(n) == label, 1.0, 0.0), 0.0)


@case(small=dict(m=5, n=1001), gpt2=dict(m=1024, n=50257))
def cross_entropy_with_gradient(device: str, m: int, n: int) -> Work:
    logits, labels = randn(device, m, n) * 4, torch.randint(n, (m,), device=device)
    labels[::17] = -100
    ones, scratch, losses = (
        torch.ones(m, device=device, dtype=bf),
        logits.clone(),
        torch.zeros(m, device=device),
    )

    def formula(logits: Tensor, labels: Tensor, dtype: torch.dtype = bf) -> tuple[Tensor, ...]:
        x, live = logits.float(), labels >= 0
        lse = x.logsumexp(1, keepdim=True)
        hit = torch.arange(n, device=x.device) == labels[:, None]
        loss = (lse - x.gather(1, labels.clamp_min(0)[:, None]))[:, 0]
        return loss * live, (((x - lse).exp() - hit.float()) * live[:, None]).to(dtype)

    def eager() -> tuple[Tensor, ...]:
        logp = logits.log_softmax(1)
        loss, weight = aten.nll_loss_forward(logp, labels, None, 0, -100)
        return loss, aten._log_softmax_backward_data(
            aten.nll_loss_backward(ones, logp, labels, None, 0, -100, weight), logp, 1, bf
        )

    def liger() -> Any:  # The kernel itself, as its wrapper waits for the device.
        from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel

        liger_cross_entropy_kernel[(m,)](
            X_ptr=scratch,
            X_stride=n,
            Y_ptr=labels,
            Y_stride=1,
            weight_ptr=None,
            loss_ptr=losses,
            z_loss_ptr=None,
            loss_stride=1,
            token_accuracy_ptr=None,
            token_accuracy_stride=0,
            predicted_tokens_ptr=None,
            predicted_tokens_stride=0,
            n_cols=n,
            n_non_ignore=m,
            sum_non_ignore_weight=m,
            weight_sum=0.0,
            ignore_index=-100,
            lse_square_scale=0.0,
            label_smoothing=0.0,
            reduction="sum",
            softcap=None,
            RETURN_Z_LOSS=False,
            RETURN_TOKEN_ACCURACY=False,
            RETURN_PREDICTED_TOKENS=False,
            BLOCK_SIZE=32768,
            HAS_WEIGHT=False,
            HAS_SOFTCAPPING=False,
            HAS_GRADIENTS=True,
            num_warps=32,
        )
        return losses, scratch

    return Work(
        into(
            cross_entropy_kernel,
            (logits, labels),
            (torch.empty(m, device=device), torch.empty_like(logits)),
        ),
        lambda: formula(logits, labels, f32),
        {"torch": eager, "compile": compiled(formula, logits, labels), "liger": in_place(liger)},
        bytes=4 * m * n,
    )


# Matrix products


@wl.kernel
def matmul(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor, precision: wl.Const = "full") -> None:
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n), wl.float64 if a.dtype == wl.float64 else wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k, precision=precision)
        c[m, n] = acc


@case(small=dict(m=40, n=201, k=64), gpt2=dict(m=2048, n=50257, k=768))
def lm_head_gemm(device: str, m: int, n: int, k: int) -> Work:
    x, w = randn(device, m, k), randn(device, n, k)
    return Work(
        into(matmul, (x, w.T), [x.new_empty(m, n)]),
        lambda: x.float() @ w.float().T,
        {"cuBLAS": lambda: x @ w.T, "compile": compiled(lambda x, w: x @ w.T, x, w)},
        bytes=2 * (m * k + n * k + m * n),
        flops=2 * m * n * k,
    )


@case(
    small=dict(n=40, dtype="float64"),
    tf32=dict(n=4096, dtype="float32"),
    float64=dict(n=4096, dtype="float64"),
)
def wide_gemm(device: str, n: int, dtype: str) -> Work:
    a, b = (randn(device, n, n, dtype=getattr(torch, dtype)) for _ in range(2))

    def cublas() -> Tensor:
        before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
        try:
            return a @ b
        finally:
            torch.backends.cuda.matmul.allow_tf32 = before

    return Work(
        into(matmul, (a, b), [torch.empty_like(a)], "tf32"),
        lambda: a.double() @ b.double(),
        {"cuBLAS": cublas},
        tolerance=3e-3 if dtype == "float32" else 1e-6,
        bytes=3 * a.nbytes,
        flops=2 * n**3,
    )


@wl.kernel
def batched_matmul(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor) -> None:
    for i, m, n in wl.parallel(*c.shape):
        acc = wl.zeros((i, m, n))
        for k in wl.serial(a.shape[2]):
            acc += wl.dot(a[i, m, k], b[i, k, n], k)
        c[i, m, n] = acc


@case(
    small=dict(batch=5, n=32),
    n32=dict(batch=32768, n=32),
    n16=dict(batch=131072, n=16),
    n64=dict(batch=8192, n=64),
)
def batched_small_gemm(device: str, batch: int, n: int) -> Work:
    a, b = randn(device, batch, n, n), randn(device, batch, n, n)
    return Work(
        into(batched_matmul, (a, b), [torch.empty_like(a)]),
        lambda: a.float() @ b.float(),
        {"cuBLAS": lambda: torch.bmm(a, b)},
        bytes=6 * a.numel(),
        flops=2 * batch * n**3,
    )


@wl.kernel
def conv2d_kernel(x: wl.Tensor, w: wl.Tensor, y: wl.Tensor) -> None:
    batch, height, width, channels = x.shape
    for p, f in wl.parallel(batch * height * width, w.shape[0]):
        b, row, column = p // (height * width), p // width % height, p % width
        acc = wl.zeros((p, f))
        for r in range(3):
            for s in range(3):
                for c in wl.serial(channels):
                    acc += wl.dot(x[b, row + r - 1, column + s - 1, c], w[f, r, s, c], c)
        y[b, row, column, f] = acc


@case(small=dict(b=2, side=6, c=16), resnet=dict(b=128, side=28, c=128))
def conv2d_3x3(device: str, b: int, side: int, c: int) -> Work:
    x, w = randn(device, b, side, side, c), randn(device, c, 3, 3, c)
    convolve: Callable[..., Tensor] = lambda x, w: F.conv2d(
        x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1
    ).permute(0, 2, 3, 1)
    return Work(
        into(conv2d_kernel, (x, w), [torch.empty_like(x)]),
        lambda: convolve(x.float(), w.float()),
        {"cuDNN": lambda: convolve(x, w)},
        bytes=2 * x.nbytes + w.nbytes,
        flops=18 * x.numel() * c,
    )


# The optimiser, embeddings and dropout


@wl.kernel
def adamw_kernel(
    p: wl.Tensor,
    g: wl.Tensor,
    m: wl.Tensor,
    v: wl.Tensor,
    step: wl.Tensor,
    new_p: wl.Tensor,
    new_m: wl.Tensor,
    new_v: wl.Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    decay: float,
    eps: float,
) -> None:
    for i in wl.parallel(p.shape[0]):
        first = beta1 * m[i] + (1 - beta1) * g[i]
        second = beta2 * v[i] + (1 - beta2) * g[i] * g[i]
        update = first / (1 - beta1 ** step[()]) / (wl.sqrt(second / (1 - beta2 ** step[()])) + eps)
        new_p[i], new_m[i], new_v[i] = p[i] * (1 - lr * decay) - lr * update, first, second


@case(small=dict(n=1003), layer=dict(n=1 << 24))
def adamw_step(device: str, n: int) -> Work:
    p, g, m, v = (randn(device, n, dtype=f32) for _ in range(4))
    v, step = v * v + 0.1, torch.full((), 10.0, device=device)
    lr, beta1, beta2, decay, eps = 0.1, 0.9, 0.95, 0.1, 1e-8
    own = [t.clone() for t in (p, m, v)]

    def formula(p: Tensor, g: Tensor, m: Tensor, v: Tensor, step: Tensor) -> tuple[Tensor, ...]:
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        return (
            p * (1 - lr * decay)
            - lr * m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps),
            m,
            v,
        )

    def fused() -> list[Tensor]:
        torch._fused_adamw_(
            own[:1],
            [g],
            own[1:2],
            own[2:],
            [],
            [step],
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
        )
        return own

    args = p, g, m, v, step
    return Work(
        into(
            adamw_kernel,
            args,
            [torch.empty_like(p) for _ in range(3)],
            lr,
            beta1,
            beta2,
            decay,
            eps,
        ),
        lambda: formula(*args),
        {"fused": in_place(fused), "compile": compiled(formula, *args)},
        tolerance=1e-4,
        bytes=28 * n,
    )


@wl.kernel
def sum_kernel(x: wl.Tensor, total: wl.Tensor) -> None:
    for _ in wl.grid(1):
        acc = 0.0
        for i in wl.serial(x.shape[0]):
            acc += wl.sum(x[i], i)  # type: ignore[assignment]
        total[()] = acc


@case(small=dict(n=5003), gradients=dict(n=1 << 26))
def full_sum(device: str, n: int) -> Work:
    x = torch.rand(n, device=device)
    return Work(
        into(sum_kernel, (x,), [x.new_empty(())]),
        lambda: x.double().sum(),
        {"torch": lambda: x.sum(), "compile": compiled(lambda x: x.sum(), x)},
        tolerance=1e-4,
        bytes=4 * n,
    )


def philox(counter: wl.Tile, seed: int) -> tuple[wl.Tile, ...]:
    """Four random words for each counter, by hand. `examples/dropout.py` uses `wl.random`."""
    a = counter.astype(wl.uint32)
    b = c = d = a * 0
    for turn in tuple(range(10)):
        x, y = a.astype(wl.uint64) * 0xD2511F53, c.astype(wl.uint64) * 0xCD9E8D57
        key0, key1 = (seed + turn * 0x9E3779B9) & 0xFFFFFFFF, turn * 0xBB67AE85 & 0xFFFFFFFF
        a, b, c, d = (
            (y >> 32).astype(wl.uint32) ^ b ^ key0,
            y.astype(wl.uint32),
            (x >> 32).astype(wl.uint32) ^ d ^ key1,
            x.astype(wl.uint32),
        )
    return a, b, c, d


@wl.kernel
def dropout_kernel(x: wl.Tensor, y: wl.Tensor, seed: int, rate: wl.Const) -> None:
    j = wl.whole(4)
    for i in wl.parallel(x.shape[0]):
        a, b, c, d = philox(wl.index(i), seed)
        word = wl.where(j < 2, wl.where(j < 1, a, b), wl.where(j < 3, c, d))
        y[i, j] = wl.where(word >= int(rate * 2**32), x[i, j] * (1 / (1 - rate)), 0.0)


@case(small=dict(n=1000), activations=dict(n=1 << 25))
def dropout_philox(device: str, n: int) -> Work:
    x, seed, rate, low = randn(device, n), 1234, 0.1, 0xFFFFFFFF

    @functools.cache
    def reference() -> Tensor:
        a = torch.arange(n // 4, device=device)
        b = c = d = torch.zeros_like(a)
        for turn in range(10):
            u, v = a * 0xD2511F53, c * 0xCD9E8D57
            a, b, c, d = (
                ((v >> 32) ^ b ^ (seed + turn * 0x9E3779B9)) & low,
                v & low,
                ((u >> 32) ^ d ^ (turn * 0xBB67AE85)) & low,
                u & low,
            )
        return x.float() * (torch.stack((a, b, c, d), 1).view(-1) >= int(rate * 2**32)) / (1 - rate)

    def unchecked(
        run: Call,
    ) -> Call:  # PyTorch draws another mask, so it is timed and not compared.
        return lambda: (run(), reference())[1]

    return Work(
        into(dropout_kernel, (x.view(-1, 4),), [torch.empty_like(x).view(-1, 4)], seed, rate),
        reference,
        {
            "torch, unchecked": unchecked(lambda: F.dropout(x, rate)),
            "compile, unchecked": unchecked(compiled(lambda x: F.dropout(x, rate), x)),
        },
        bytes=4 * n,
    )


# Sequence mixers


@wl.kernel
def gated_recurrence_kernel(x: wl.Tensor, g: wl.Tensor, y: wl.Tensor) -> None:
    for b, d in wl.parallel(x.shape[0], x.shape[2]):
        h = wl.zeros((b, d))
        for t in range(x.shape[1]):
            h = wl.exp(g[b, t, d].astype(wl.float32)) * h + x[b, t, d]
            y[b, t, d] = h


@case(small=dict(b=2, t=21, d=40), hgrn=dict(b=8, t=2048, d=2048))
def gated_recurrence(device: str, b: int, t: int, d: int) -> Work:
    x, g = randn(device, b, t, d), F.logsigmoid(randn(device, b, t, d) + 2)

    def reference() -> Tensor:
        y, h = torch.empty_like(x, dtype=f32), 0.0
        for i in range(t):
            y[:, i] = h = g[:, i].float().exp() * h + x[:, i]
        return y

    def fla() -> Tensor:
        from fla.ops.hgrn.fused_recurrent import fused_recurrent_hgrn_fwd

        return fused_recurrent_hgrn_fwd(x, g)[0]

    return Work(
        into(gated_recurrence_kernel, (x, g), [torch.empty_like(x)]),
        reference,
        {"fla": fla},
        bytes=6 * x.numel(),
    )


@wl.kernel
def linear_attention_kernel(
    q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, o: wl.Tensor, scale: float
) -> None:
    batch, length, heads, size = q.shape
    d, i, j = wl.whole(size), wl.whole(64), wl.whole(64)
    for b, h, e in wl.parallel(batch, heads, v.shape[3]):
        state = wl.zeros((b, h, d, e))
        for chunk in range((length + 63) // 64):
            query, key, value = (
                q[b, 64 * chunk + i, h, d],
                k[b, 64 * chunk + j, h, d],
                v[b, 64 * chunk + j, h, e],
            )
            s = wl.where(wl.index(j) <= wl.index(i), wl.dot(query, key, d), 0.0)
            o[b, 64 * chunk + i, h, e] = (
                wl.dot(query, state.astype(q.dtype), d) + wl.dot(s.astype(q.dtype), value, j)
            ) * scale
            state += wl.dot(key, value, j)


@case(small=dict(b=1, t=128, h=2, d=32), retnet=dict(b=4, t=4096, h=16, d=128))
def chunked_linear_attention(device: str, b: int, t: int, h: int, d: int) -> Work:
    q, k, v = (randn(device, b, t, h, d) for _ in range(3))
    scale = d**-0.5

    def formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.view(b, t // 64, 64, h, d).permute(0, 3, 1, 2, 4) for x in (q, k, v))
        sums = (k.mT @ v).float()
        before = (sums.cumsum(2) - sums).to(q.dtype)
        return (
            ((q @ before + (q @ k.mT).tril() @ v) * scale)
            .permute(0, 2, 3, 1, 4)
            .reshape(b, t, h, d)
        )

    @functools.cache
    def fla_forward() -> Any:
        from fla.ops.common import chunk_h
        from fla.ops.simple_gla.chunk import chunk_simple_gla_fwd

        narrow(
            chunk_h.chunk_fwd_kernel_h,
            lambda c: (
                c.kwargs["BK"] == c.kwargs["BV"] == 64 and c.num_warps >= 4 and c.num_stages >= 3
            ),
        )
        return chunk_simple_gla_fwd

    reference = lambda: (
        torch.cat(
            [
                torch.einsum(
                    "ij,je->ie",
                    (q[n, :, m].float() @ k[n, :, m].float().T).tril() * scale,
                    v[n, :, m].float(),
                )
                for n in range(b)
                for m in range(h)
            ]
        )
        .view(b, h, t, d)
        .transpose(1, 2)
    )
    return Work(
        into(linear_attention_kernel, (q, k, v), [torch.empty_like(v)], scale),
        reference,
        {"torch": lambda: formula(q, k, v), "fla": lambda: fla_forward()(q, k, v, scale=scale)[0]},
        bytes=8 * q.numel(),
        flops=4 * q.numel() * (d + 64),
    )


@wl.kernel
def causal_conv1d_kernel(x: wl.Tensor, w: wl.Tensor, bias: wl.Tensor, y: wl.Tensor) -> None:
    for b, t, d in wl.parallel(*x.shape):
        acc = bias[d].astype(wl.float32)
        for tap in tuple(range(4)):
            acc = acc + x[b, t + tap - 3, d].astype(wl.float32) * w[d, tap]
        y[b, t, d] = acc / (1 + wl.exp(-acc))


@case(small=dict(b=2, t=19, d=24), mamba=dict(b=4, t=2048, d=4096))
def causal_conv1d(device: str, b: int, t: int, d: int) -> Work:
    x, w, bias = randn(device, b, t, d), randn(device, d, 4), randn(device, d)

    def formula(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 3, 0))
        return F.silu(
            sum(padded[:, tap : tap + t].float() * w[:, tap].float() for tap in range(4))
            + bias.float()
        ).to(x.dtype)

    @functools.cache
    def fla_forward() -> Any:
        from fla.modules.causal_conv1d import ops

        narrow(
            getattr(ops, "causal_conv1d_fwd_kernel", None),
            lambda c: c.kwargs["BD"] >= 32 and c.num_warps <= 8,
        )
        return ops.causal_conv1d_fwd

    return Work(
        into(causal_conv1d_kernel, (x, w, bias), [torch.empty_like(x)]),
        lambda: formula(x.float(), w, bias),
        {
            "torch": lambda: (
                F.silu(F.conv1d(x.mT, w[:, None], bias, padding=3, groups=d)[..., :t]).mT
            ),
            "compile": compiled(formula, x, w, bias),
            "fla": lambda: fla_forward()(
                x=x, weight=w, bias=bias, residual=None, activation="silu"
            )[0],
        },
        bytes=4 * x.numel(),
    )


# Data movement and scientific kernels


@wl.kernel
def spmv_kernel(
    starts: wl.Tensor, columns: wl.Tensor, values: wl.Tensor, x: wl.Tensor, y: wl.Tensor
) -> None:
    for row in wl.grid(y.shape[0]):
        total = 0.0
        for j in wl.serial((starts[row], starts[row + 1])):
            total += wl.sum(values[j] * x[columns[j]], j)  # type: ignore[assignment]
        y[row] = total


@case(small=dict(n=70), mesh=dict(n=1 << 20))
def csr_spmv(device: str, n: int) -> Work:
    """Rows of 8 to 40 entries, in a band about the diagonal."""
    lengths = torch.randint(8, 41, (n,), device=device)
    starts = F.pad(lengths.cumsum(0), (1, 0))
    rows = torch.repeat_interleave(lengths)
    place, gap = torch.arange(len(rows), device=device) - starts[rows], min(50, n // 40)
    columns = (
        (rows - 20 * gap).clamp(0, n - 40 * gap) + place * gap + torch.randint_like(rows, gap)
    ).int()
    return spmv_work(starts.int(), columns, randn(device, len(rows), dtype=f32), rows)


def spmv_work(starts: Tensor, columns: Tensor, values: Tensor, rows: Tensor) -> Work:
    """For a square CSR matrix. `rows` has the row of each entry."""
    n = len(starts) - 1
    x = randn(values.device.type, n, dtype=f32)
    matrix = functools.cache(lambda: torch.sparse_csr_tensor(starts, columns, values, (n, n)))
    return Work(
        into(spmv_kernel, (starts, columns, values, x), [torch.empty_like(x)]),
        lambda: torch.zeros_like(x).index_add_(0, rows, values * x[columns.long()]),
        {"cuSPARSE": lambda: torch.mv(matrix(), x)},
        tolerance=1e-4,
        bytes=8 * len(rows) + 12 * n,
    )


@wl.kernel
def nbody_kernel(position: wl.Tensor, mass: wl.Tensor, force: wl.Tensor) -> None:
    c = wl.whole(3)
    for i in wl.parallel(position.shape[0]):
        acc = wl.zeros((i, c))
        for j in wl.serial(position.shape[0]):
            gap = position[j, c] - position[i, c]
            inverse = wl.rsqrt(wl.sum(gap * gap, c) + 0.01)
            acc += wl.sum(gap * (mass[j] * inverse * inverse * inverse), j)
        force[i, c] = acc


@case(small=dict(n=70), galaxy=dict(n=16384))
def nbody_forces(device: str, n: int) -> Work:
    position, mass = randn(device, n, 3, dtype=f32), torch.rand(n, device=device)

    def formula(here: Tensor, position: Tensor, mass: Tensor) -> Tensor:
        gaps = [position[None, :, c] - here[:, None, c] for c in range(3)]
        inverse = (gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2] + 0.01).rsqrt()
        pull = mass * inverse * inverse * inverse
        return torch.stack([(gap * pull).sum(1) for gap in gaps], 1)

    return Work(
        into(nbody_kernel, (position, mass), [torch.empty_like(position)]),
        lambda: torch.cat([formula(part, position, mass) for part in position.split(1024)]),
        {"compile": compiled(formula, position, position, mass)},
        tolerance=1e-3,
        bytes=28 * n,
        flops=20 * n * n,
    )


@wl.kernel
def sort_kernel(x: wl.Tensor, y: wl.Tensor, bits: wl.Const) -> None:
    """A bitonic network. A tile cannot be indexed, so each exchange goes through global memory."""
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        i = wl.index(n)
        y[m, n] = x[m, n]
        for stage in tuple(range(1, bits + 1)):
            for bit in tuple(reversed(range(stage))):
                mine, other = y[m, n], y[m, i ^ (1 << bit)]
                y[m, n] = wl.where(
                    (i >> stage) & 1 == (i >> bit) & 1,
                    wl.minimum(mine, other),
                    wl.maximum(mine, other),
                )


@case(small=dict(m=5, n=64), rows=dict(m=16384, n=256))
def sort_rows(device: str, m: int, n: int) -> Work:
    x = randn(device, m, n, dtype=f32)
    return Work(
        into(sort_kernel, (x,), [torch.empty_like(x)], n.bit_length() - 1),
        lambda: x.sort(1).values,
        {"torch": lambda: x.sort(1).values},
        tolerance=0,
        bytes=8 * m * n,
    )
