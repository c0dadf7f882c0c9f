"""Derived backward kernels, each beside the backward pass of its peers.

A forward call is set-up, and is not timed. The right gradients are autograd's in float32.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as autograd_config
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import warploom as wl
from benchmarks import variants
from benchmarks.harness import BY_HAND, Call, Case
from benchmarks.workloads import inference, training
from benchmarks.workloads.cases import KernelCall, Work
from benchmarks.workloads.inference import lazy
from benchmarks.workloads.training import in_place, randn
from warploom.jit.gradients import MOST_SAVED, training_pair
from warploom.kernels.attention import attention_kernel, base2_scale, grouped_attention_kernel
from warploom.kernels.cross_entropy import IGNORED, cross_entropy_kernel
from warploom.kernels.layernorm import EPSILON, layernorm_kernel
from warploom.kernels.rmsnorm import rmsnorm_kernel
from warploom.kernels.softmax import softmax_kernel

sys.path.append(str(Path(__file__).parents[1] / "examples"))

Formula = Callable[..., Any]
CASES: dict[str, Case] = {}
SMALL_CASES: dict[str, Case] = {}
"""The same cases, at sizes for the emulator."""


def add(name: str, make: Callable[..., Work], small: Mapping[str, Any], **sizes: Any) -> None:
    CASES[name] = Case(name, "bfloat16", sizes, make)
    SMALL_CASES[name] = Case(name, "bfloat16", {**sizes, **small}, make)


# Ways to get gradients


def passes(
    kernel: wl.Kernel, arguments: Sequence[Any], names: Sequence[str], **incoming: Tensor
) -> tuple[KernelCall, KernelCall]:
    """The two calls that autograd would make. `incoming` has the outputs' gradients, in order."""
    pair = training_pair(kernel, tuple(names))
    own = dict(zip(inspect.signature(kernel.function).parameters, arguments, strict=True))
    saved = [
        own[names[0]].new_empty(each.shape(own), dtype=getattr(torch, each.dtype.name))
        for each in pair.saving(*arguments).statistics
    ]
    shared = *arguments, *saved, *[None] * (MOST_SAVED - len(saved))
    results = [torch.empty_like(own[name]) for name in names]
    return (
        KernelCall(pair.forward, shared, [own[name] for name in incoming]),
        KernelCall(pair.backward, (*shared, *incoming.values(), *results), results),
    )


def derived(
    kernel: wl.Kernel, arguments: Sequence[Any], names: Sequence[str], **incoming: Tensor
) -> KernelCall:
    forward, backward = passes(kernel, arguments, names, **incoming)
    forward()
    return backward


def backward_of(formula: Formula, inputs: Sequence[Tensor], *incoming: Tensor) -> Call:
    """Autograd's backward pass, on copies, since Liger writes over what it is given."""

    def prepare() -> Call:
        leaves = [x.detach().clone().requires_grad_() for x in inputs]
        given = [x.clone() for x in incoming]
        # A compiled backward pass could otherwise run only once.
        with autograd_config.patch(donated_buffer=False):
            outputs = formula(*leaves)

        def run() -> Any:
            one_thread = torch.autograd.set_multithreading_enabled(False)
            with one_thread, autograd_config.patch(donated_buffer=False):
                return torch.autograd.grad(outputs, leaves, given, retain_graph=True)

        return run

    return lazy(prepare)


def exact(formula: Formula, inputs: Sequence[Tensor], *incoming: Tensor) -> Call:
    def run() -> Any:
        leaves = [x.float().requires_grad_() for x in inputs]
        return torch.autograd.grad(formula(*leaves), leaves, [x.float() for x in incoming])

    return run


def compiled(formula: Formula) -> Formula:
    return lambda *inputs: torch.compile(formula, dynamic=False, fullgraph=True)(*inputs)


def liger(module: str, function: str, *inputs: Any) -> Any:
    return getattr(import_module(f"liger_kernel.ops.{module}"), function).apply(*inputs)


def beside_liger(
    ours: KernelCall, formula: Formula, theirs: Formula, inputs: Sequence[Tensor], *incoming: Tensor
) -> Work:
    """The rate counts the incoming gradients and the inputs' own, and one read of the inputs."""
    peers = {
        "torch.compile": backward_of(compiled(formula), inputs, *incoming),
        "liger": in_place(backward_of(theirs, inputs, *incoming)),
    }
    moved = sum(x.nbytes for x in (*inputs, *inputs, *incoming))
    return Work(ours, exact(formula, inputs, *incoming), peers, bytes=moved)


# Attention


def exact_attention(q: Tensor, k: Tensor, v: Tensor, do: Tensor, **options: Any) -> list[Tensor]:
    """A head at a time, since the scores are stored."""
    (batch, heads, _, size), group = q.shape, q.shape[1] // k.shape[1]
    sums = [torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v)]
    formula = partial(inference.attend, scale=size**-0.5, **options)
    for b in range(batch):
        for h in range(heads):
            places = (b, h), (b, h // group), (b, h // group)
            head = [x[at] for x, at in zip((q, k, v), places, strict=True)]
            for total, at, part in zip(sums, places, exact(formula, head, do[b, h])(), strict=True):
                total[at] += part
    return sums


def attention(device: str, b: int, h: int, n: int, d: int, causal: bool) -> Work:
    q, k, v, do = inputs = randn(device, 4, b, h, n, d)
    kernel = training.attention_backward_kernel if causal else variants.unmasked_backward_kernel
    written = training.attention_gradients(kernel, inputs, causal)
    arguments = q, k, v, torch.empty_like(q), base2_scale(d), causal
    return Work(
        derived(attention_kernel, arguments, "qkv", out=do),
        written.reference,
        {BY_HAND: written.ours, "cuDNN": written.peers["cuDNN"]},
        written.bytes,
        written.flops,
    )


def grouped_attention(
    device: str, b: int, h: int, shared: int, n: int, d: int, causal: bool
) -> Work:
    (q, do), (k, v) = randn(device, 2, b, h, n, d), randn(device, 2, b, shared, n, d)

    def cudnn(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(
                *inputs, is_causal=causal, enable_gqa=True
            )

    arguments = q, k, v, torch.empty_like(q), base2_scale(d), 1.0, causal, False, 0
    return Work(
        derived(grouped_attention_kernel, arguments, "qkv", out=do),
        lambda: exact_attention(q, k, v, do, visible=inference.lower(n, device) | (not causal)),
        {"cuDNN": backward_of(cudnn, (q, k, v), do)},
        bytes=4 * (q.nbytes + k.nbytes),
        flops=(5 if causal else 10) * b * h * n * n * d,
    )


for size in (64, 128):
    for label, causal in (("causal", True), ("unmasked", False)):
        tiny, sizes = {"b": 1, "h": 2, "n": 40}, {"n": 4096, "d": size, "causal": causal}
        add(f"attention/{label}{size}", attention, tiny, b=2, h=16, **sizes)
        tiny = {"h": 4, "shared": 2, "n": 24}
        add(f"grouped/{label}{size}", grouped_attention, tiny, b=1, h=32, shared=8, **sizes)


@wl.kernel
def capped_kernel(
    q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, out: wl.Tensor, scale: float, cap: float, window: int
) -> None:
    group = q.shape[1] // k.shape[1]
    n, d, e = wl.whole(k.shape[2]), wl.whole(q.shape[3]), wl.whole(v.shape[3])
    for b, h, m in wl.parallel(q.shape[0], q.shape[1], q.shape[2]):
        s = cap * wl.tanh(wl.dot(q[b, h, m, d], k[b, h // group, n, d], d) * (scale / cap))
        s = wl.where((n <= m) & (m - n < window), s, -wl.inf)
        p = wl.exp(s - wl.max(s, n))
        out[b, h, m, e] = wl.dot((p / wl.sum(p, n)).astype(v.dtype), v[b, h // group, n, e], n)


def window_softcap(
    device: str, h: int, shared: int, n: int, d: int, window: int, cap: float
) -> Work:
    (q, do), (k, v) = randn(device, 2, 1, h, n, d), randn(device, 2, 1, shared, n, d)

    def flex(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return inference.flex(
            q,
            k,
            v,
            lambda b, h, i, j: (j <= i) & (i - j < window),
            lambda s, b, h, i, j: torch.tanh(s * (1 / cap)) * cap,
        )()

    def reference() -> list[Tensor]:
        visible = inference.lower(n, device).triu(1 - window)
        return exact_attention(q, k, v, do, visible=visible, cap=cap)

    return Work(
        derived(capped_kernel, (q, k, v, torch.empty_like(q), d**-0.5, cap, window), "qkv", out=do),
        reference,
        {"flex": backward_of(flex, (q, k, v), do)},
        bytes=4 * (q.nbytes + k.nbytes),
        flops=10 * h * d * sum(min(i + 1, window) for i in range(n)),
    )


small = {"h": 2, "shared": 1, "n": 40, "d": 32, "window": 9, "cap": 2.0}
add("window_softcap", window_softcap, small, h=32, shared=16, n=8192, d=128, window=4096, cap=50.0)


# Rows


def layernorm(device: str, m: int, n: int) -> Work:
    (x, dy), weight, bias = randn(device, 2, m, n), randn(device, n), randn(device, n)
    arguments = x, weight, bias, torch.empty_like(x), EPSILON
    return beside_liger(
        derived(layernorm_kernel, arguments, ("x", "weight", "bias"), y=dy),
        lambda x, weight, bias: functional.layer_norm(x, (n,), weight, bias, EPSILON),
        lambda *inputs: liger("layer_norm", "LigerLayerNormFunction", *inputs, EPSILON),
        (x, weight, bias),
        dy,
    )


def rmsnorm(device: str, m: int, n: int) -> Work:
    (x, dy), weight = randn(device, 2, m, n), randn(device, n)
    return beside_liger(
        derived(rmsnorm_kernel, (x, weight, torch.empty_like(x), EPSILON), ("x", "weight"), y=dy),
        lambda x, weight: functional.rms_norm(x, (n,), weight, EPSILON),
        lambda *inputs: liger("rms_norm", "LigerRMSNormFunction", *inputs, EPSILON),
        (x, weight),
        dy,
    )


def softmax(device: str, m: int, n: int) -> Work:
    x, dy = randn(device, 2, m, n)
    return beside_liger(
        derived(softmax_kernel, (x, torch.empty_like(x)), "x", y=dy),
        lambda x: x.softmax(1),
        partial(liger, "softmax", "LigerSoftmaxFunction"),
        (x,),
        dy,
    )


def swiglu(device: str, m: int, n: int) -> Work:
    gate, up, dy = randn(device, 3, m, n)
    kernel = import_module("llama_kernels").swiglu
    return beside_liger(
        derived(kernel, (gate, up, torch.empty_like(up)), ("gate", "up"), y=dy),
        lambda gate, up: functional.silu(gate) * up,
        partial(liger, "swiglu", "LigerSiLUMulFunction"),
        (gate, up),
        dy,
    )


def rope(device: str, b: int, n: int, h: int, shared: int, d: int) -> Work:
    (q, dq), (k, dk) = randn(device, 2, b, n, h, d), randn(device, 2, b, n, shared, d)
    angles = randn(device, 1, n, d // 2).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()

    def rotated(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cos[:, :, None] + torch.cat((-high, low), -1) * sin[:, :, None]

    def theirs(q: Tensor, k: Tensor) -> list[Tensor]:
        heads_first = (x.clone().transpose(1, 2) for x in (q, k))
        return [
            x.transpose(1, 2) for x in liger("rope", "LigerRopeFunction", *heads_first, cos, sin)
        ]

    kernel, tables = import_module("llama_kernels").rope, (x.expand(b, n, d) for x in (cos, sin))
    arguments = q, k, *tables, torch.empty_like(q), torch.empty_like(k)
    ours = derived(kernel, arguments, "qk", q_out=dq, k_out=dk)
    work = beside_liger(ours, lambda q, k: (rotated(q), rotated(k)), theirs, (q, k), dq, dk)
    work.bytes = 2 * (q.nbytes + k.nbytes)  # The inputs are not needed.
    return work


def losses_of(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels, reduction="none")


def cross_entropy(device: str, m: int, n: int) -> Work:
    """Liger's forward pass has left the gradient, and its backward pass scales each row."""
    logits, labels = randn(device, m, n) * 4, torch.randint(n, (m,), device=device)
    labels[::17] = IGNORED
    incoming = torch.rand(m, device=device)

    def theirs() -> Call:  # Not through autograd, which lets it work in place only once.
        module, scratch = import_module("liger_kernel.ops.cross_entropy"), logits.clone()
        options = None, IGNORED, 0.0, 0.0, "none", None, False
        module.cross_entropy_forward(scratch.detach().requires_grad_(), labels, *options)
        return lambda: [module.cross_entropy_backward(scratch, incoming, in_place=True)]

    arguments = logits, labels, torch.empty_like(incoming), IGNORED
    ours = derived(cross_entropy_kernel, arguments, ["logits"], loss=incoming)

    def formula(logits: Tensor) -> Tensor:
        return losses_of(logits, labels)

    peers = {
        "torch.compile": backward_of(compiled(formula), [logits], incoming),
        "liger": in_place(lazy(theirs)),
    }
    return Work(ours, exact(formula, [logits], incoming), peers, bytes=2 * logits.nbytes)


def cross_entropy_both_ways(device: str, m: int, n: int) -> Work:
    """The losses and the gradient of their sum, for which Liger runs only its forward kernel."""
    fused = training.cross_entropy_with_gradient(device, m, n)
    assert fused.call
    logits, labels, loss, _ = fused.call.arguments
    ones, leaf = torch.ones_like(loss), logits.detach().requires_grad_()
    arguments = logits, labels, loss, IGNORED
    forward, backward = passes(cross_entropy_kernel, arguments, ["logits"], loss=ones)
    formula = lazy(lambda: partial(torch.compile(losses_of, dynamic=False), leaf, labels))

    def autograd() -> tuple[Tensor, ...]:
        losses = formula()
        with torch.autograd.set_multithreading_enabled(False):
            return losses.detach(), *torch.autograd.grad(losses, leaf, ones)

    peers = {"torch.compile": autograd, "liger": fused.peers["liger"]}
    return Work(lambda: [*forward(), *backward()], fused.reference, peers, fused.bytes)


for make in (layernorm, rmsnorm, softmax):
    add(make.__name__, make, {"m": 9, "n": 96}, m=16384, n=4096)
add("swiglu", swiglu, {"m": 9, "n": 96}, m=8192, n=14336)
add("rope", rope, {"n": 5, "h": 4, "shared": 2, "d": 16}, b=2, n=4096, h=32, shared=8, d=128)
add("cross_entropy/backward", cross_entropy, {"m": 5, "n": 100}, m=4096, n=128256)
add("cross_entropy/both", cross_entropy_both_ways, {"m": 5, "n": 100}, m=4096, n=128256)


# Products


def gemm_bias_gelu(device: str, m: int, n: int, k: int) -> Work:
    inputs = randn(device, m, k), randn(device, k, n) * k**-0.5, randn(device, n)
    incoming, kernel = randn(device, m, n), import_module("gemm_bias_gelu").gemm_bias_gelu

    def formula(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
        return functional.gelu(torch.addmm(bias, a, b))

    return Work(
        derived(kernel, (*inputs, torch.empty_like(incoming)), ("a", "b", "bias"), out=incoming),
        exact(formula, inputs, incoming),
        {"torch.compile": backward_of(compiled(formula), inputs, incoming)},
        bytes=4 * (m * k + k * n + m * n),
        flops=4 * m * n * k,
    )


for k in (1024, 4096):
    add(f"gemm_bias_gelu/{k}", gemm_bias_gelu, {"m": 24, "n": 40, "k": 56}, m=8192, n=4096, k=k)
