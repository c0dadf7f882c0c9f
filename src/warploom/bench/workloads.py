"""A case's data on the device, its right answer there, and how Warploom is called on it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from warploom import kernels
from warploom.bench import ceilings
from warploom.bench.cases import CEILINGS, Case
from warploom.jit import Kernel
from warploom.kernels.attention import base2_scale
from warploom.kernels.catalog import KERNELS
from warploom.kernels.layernorm import EPSILON
from warploom.kernels.softmax import LONGEST_WHOLE_ROW

Tensors = tuple[Any, ...]
"""A case's inputs, and then its output."""
Call = Callable[..., Any]
"""Takes a case's tensors. It returns its result, or None where that is in the output."""


def make_sets(case: Case, count: int, device: str) -> list[Tensors]:
    """Sets of standard normal inputs, each with an output of its own."""
    generator = torch.Generator(device).manual_seed(0)
    options: dict[str, Any] = {"dtype": getattr(torch, case.dtype), "device": device}
    *input_shapes, output_shape = case.shapes
    sets = []
    for _ in range(count):
        inputs = [torch.randn(shape, generator=generator, **options) for shape in input_shapes]
        if case.has("transposed_b"):
            inputs[1] = inputs[1].view(input_shapes[1][::-1]).T
        sets.append((*inputs, torch.empty(output_shape, **options)))
    return sets


def _attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    """One head at a time, as the scores of all heads would fill the device."""
    length, size = q.shape[2:]
    hidden = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)
    heads = []
    for queries, keys, values in zip(*(x.flatten(0, 1) for x in (q, k, v)), strict=True):
        scores = queries / math.sqrt(size) @ keys.T
        if causal:
            scores.masked_fill_(hidden, -math.inf)
        heads.append(scores.softmax(-1) @ values)
    return torch.stack(heads).view(q.shape)


def _layernorm(x: Any, weight: Any, bias: Any) -> Any:
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, EPSILON)


def _fma(x: Any, steps: int) -> Any:
    left = ceilings.FMA_FACTOR**steps
    return x * left + ceilings.FMA_TERM * (1 - left) / (1 - ceilings.FMA_FACTOR)


def in_pytorch(case: Case) -> Callable[..., Any]:
    """The case's result as a function of its inputs, the way one writes it in PyTorch."""
    functions: dict[str, Callable[..., Any]] = {
        "vecadd": lambda a, b: a + b,
        "fused_gelu": lambda a, b: torch.nn.functional.gelu(a + b),
        "softmax": lambda x: torch.softmax(x, -1),
        "layernorm": _layernorm,
        "scan": lambda x: torch.cumsum(x, -1),
        "gemm": lambda a, b: a @ b,
        "attention": lambda q, k, v: _attention(q, k, v, case.has("causal")),
        "triad": lambda a, b: a + ceilings.TRIAD_FACTOR * b,
        "fma": lambda x: _fma(x, case.extents[-1]),
        "tensor_core": lambda a, b: a @ b * case.extents[-1],
    }
    return functions[case.kernel]


def answer(case: Case, tensors: Tensors) -> Any:
    """The right result, in float64."""
    return in_pytorch(case)(*(tensor.double() for tensor in tensors[:-1]))


def library_calls(case: Case) -> dict[str, Call]:
    """Warploom's ways to do a case, by description. Only a ceiling has more than one."""
    if case.kernel not in CEILINGS:
        return {"": _library_call(case)}
    kernel, others = library_kernel(case)
    schedules = ceilings.SCHEDULES[case.kernel]
    return {str(each): followed_by(kernel.with_schedule(each), others) for each in schedules}


def followed_by(run: Callable[..., Any], others: tuple[object, ...]) -> Call:
    """A call that passes other arguments after the tensors."""

    def call(*tensors: Any) -> None:
        run(*tensors, *others)

    return call


def _library_call(case: Case) -> Call:
    function, causal = getattr(kernels, case.kernel), case.has("causal")
    if case.kernel == "attention":
        return lambda q, k, v, out: function(q, k, v, causal, out=out)
    return lambda *tensors: function(*tensors[:-1], out=tensors[-1])


def library_kernel(case: Case) -> tuple[Kernel, tuple[object, ...]]:
    """The library's kernel for a case, and the arguments that follow the tensors."""
    last = case.extents[-1]
    if case.kernel == "softmax" and last > LONGEST_WHOLE_ROW:
        return KERNELS["softmax_online"], ()
    others: dict[str, tuple[object, ...]] = {
        "layernorm": (EPSILON,),
        "attention": (base2_scale(last), case.has("causal")),
        "triad": (ceilings.TRIAD_FACTOR,),
        "fma": (ceilings.FMA_FACTOR, ceilings.FMA_TERM, last),
        "tensor_core": (last,),
    }
    return (KERNELS | ceilings.KERNELS)[case.kernel], others.get(case.kernel, ())
