"""Tensors whose rows do not start at multiples of 16 bytes: odd sizes, and slices."""

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from benchmarks.workloads.cases import Work, case
from benchmarks.workloads.training import compiled, into, matmul, randn
from warploom import kernels


@case(
    small=dict(m=40, n=201, k=64, of="weights"),
    inputs=dict(m=2048, n=50257, k=768, of="inputs"),
    weights=dict(m=2048, n=50257, k=768, of="weights"),
)
def lm_head_gradient(device: str, m: int, n: int, k: int, of: str) -> Work:
    """The two products of the backward pass, which both read rows of the vocabulary's length."""
    grad = randn(device, m, n)
    a, b = (grad, randn(device, n, k)) if of == "inputs" else (grad.T, randn(device, m, k))
    return Work(
        into(matmul, (a, b), [a.new_empty(len(a), k)]),
        lambda: a.float() @ b.float(),
        {"cuBLAS": lambda: a @ b, "compile": compiled(torch.matmul, a, b)},
        bytes=2 * (m * k + n * k + m * n),
        flops=2 * m * n * k,
    )


@case(small=dict(m=3, n=40, k=131), decode=dict(m=16, n=28672, k=4095))
def odd_linear(device: str, m: int, n: int, k: int) -> Work:
    """A pruned layer with few tokens, which reads each weight once."""
    x, w = randn(device, m, k), randn(device, n, k)
    return Work(
        into(matmul, (x, w.T), [x.new_empty(m, n)]),
        lambda: x.float() @ w.float().T,
        {"cuBLAS": lambda: x @ w.T},
        bytes=2 * (m * k + n * k + m * n),
    )


@wl.kernel
def guidance_kernel(
    wanted: wl.Tensor, neutral: wl.Tensor, bias: wl.Tensor, out: wl.Tensor, scale: float
) -> None:
    for m, n in wl.parallel(out.shape[0], out.shape[1]):
        base = neutral[m, n].astype(wl.float32)
        out[m, n] = base + scale * (wanted[m, n] - base) + bias[n]


@case(small=dict(m=3, n=301), gpt2=dict(m=1024, n=50257), narrow=dict(m=65536, n=1001))
def guided_logits(device: str, m: int, n: int) -> Work:
    """Classifier-free guidance, with a bias for each token."""
    args = randn(device, m, n), randn(device, m, n), randn(device, n)

    def formula(wanted: Tensor, neutral: Tensor, bias: Tensor) -> Tensor:
        return torch.lerp(neutral, wanted, 1.5) + bias

    return Work(
        into(guidance_kernel, args, [torch.empty_like(args[0])], 1.5),
        lambda: formula(*(x.float() for x in args)),
        {"torch": lambda: formula(*args), "compile": compiled(formula, *args)},
        bytes=6 * m * n,
    )


@wl.kernel
def emphasis_kernel(now: wl.Tensor, before: wl.Tensor, out: wl.Tensor) -> None:
    for i in wl.parallel(out.shape[0]):
        out[i] = now[i].astype(wl.float32) - 0.97 * before[i].astype(wl.float32)


@case(
    small=dict(n=700, dtype="float16"),
    half=dict(n=2**26, dtype="float16"),
    single=dict(n=2**25, dtype="float32"),
)
def pre_emphasis(device: str, n: int, dtype: str) -> Work:
    """The first filter of a speech model, on two slices of one signal."""
    x = randn(device, n, dtype=getattr(torch, dtype))
    return Work(
        into(emphasis_kernel, (x[1:], x[:-1]), [x.new_empty(n - 1)]),
        lambda: x[1:].float() - 0.97 * x[:-1].float(),
        {"torch": lambda: torch.sub(x[1:], x[:-1], alpha=0.97)},
        bytes=2 * n * x.itemsize,
    )


@case(small=dict(m=5, n=301), wide=dict(m=16384, n=4099), narrow=dict(m=65536, n=1001))
def odd_layernorm(device: str, m: int, n: int) -> Work:
    x, w, b = randn(device, m, n), randn(device, n), randn(device, n)

    def formula(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return F.layer_norm(x, (n,), w, b)

    return Work(
        lambda: kernels.layernorm(x, w, b),
        lambda: formula(x.float(), w.float(), b.float()),
        {"torch": lambda: formula(x, w, b), "compile": compiled(formula, x, w, b)},
        bytes=4 * m * n,
    )
