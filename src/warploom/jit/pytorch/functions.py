"""A step as autograd and `torch.func` know it: the functions of its two passes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch

from warploom.errors import ArgumentError
from warploom.jit.pytorch.forms import share_memory
from warploom.jit.pytorch.steps import Step, Tensors
from warploom.runtime.dynamo import untraced

_transforms_active = torch._C._are_functorch_transforms_active


def apply(step: Step, tensors: Tensors, floats: Sequence[float]) -> tuple[torch.Tensor, ...]:
    """The results, with their history. An input that they will overwrite is saved as a copy."""
    passed, replaced = list(tensors), step.form.writes.replaced
    for number in step.derivative.reads:
        if number in step.results:
            continue
        tensor = tensors[number]
        if tensor.is_inference() or any(share_memory(tensor, tensors[n]) for n in step.fresh):
            passed[number] = tensor.clone()
    for number in step.fresh:
        if number in replaced:
            passed[number] = None
    run = _Forward.apply if step.is_transformed else _apply_untransformed
    results: tuple[torch.Tensor, ...] = run(step, floats, *passed)
    return results


def _mapped(
    function: Any,
    step: Step,
    floats: Sequence[float],
    count: int,
    members: Sequence[tuple[Any, int | None, bool]],
    joinable: bool,
) -> tuple[Tensors, Sequence[int]]:
    """The rule of `vmap`: one call on tensors that are joined end to end, or else a loop.

    Each of `members` has a tensor, its mapped dimension, and whether the kernel could take it so.
    """
    joinable = joinable and all(stackable or place is None for _, place, stackable in members)
    if joinable and (longer := step.lengthened(count)):
        joined = [
            _batch_first(x, place, count).flatten(0, 1) if stackable and x is not None else x
            for x, place, stackable in members
        ]
        made = function.apply(longer, floats, *joined)
        results = tuple(x.unflatten(0, (count, step.rows)) for x in made)
    elif count:
        parts = [[x] * count if place is None else x.unbind(place) for x, place, _ in members]
        each = map(partial(function.apply, step, floats), *parts)
        results = tuple(map(torch.stack, zip(*each, strict=True)))
    else:
        message = f"vmap must loop over {step.form.writes.kernel}, but the batch is empty"
        raise ArgumentError(message, hint="leave the call out")
    return results, (0,) * len(results)


def _batch_first(tensor: torch.Tensor, place: int | None, count: int) -> torch.Tensor:
    return tensor.expand(count, *tensor.shape) if place is None else tensor.movedim(place, 0)


class _Forward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(step: Step, floats: Sequence[float], *tensors: Any) -> Any:
        return step.forward(floats, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        step, ctx.floats, *tensors = inputs
        ctx.step, derivative = step, step.derivative
        for number, result in zip(step.results, output, strict=False):
            tensors[number] = result
        if step.in_place:
            ctx.mark_dirty(*[tensors[number] for number in step.in_place])
        if derivative.constant:
            ctx.mark_non_differentiable(*[tensors[number] for number in derivative.constant])
        read = [tensors[number] for number in derivative.reads]
        ctx.save_for_backward(*read, *output[len(step.results) :])
        ctx.set_materialize_grads(False)

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: Any) -> Any:
        step, found = ctx.step, [None] * len(ctx.needs_input_grad)
        arrived = gradients[: len(step.results)]
        if not step.derivative.wanted or all(x is None for x in arrived):
            return tuple(found)
        if step.is_transformed or _transforms_active():
            made = _Backward.apply(step, ctx.floats, *arrived, *ctx.saved_tensors)
        elif torch.is_grad_enabled():
            raise step.refusal("second", "leave out create_graph=True")
        else:
            made = step.backward(ctx.floats, arrived + ctx.saved_tensors)
        for number, gradient in zip(step.derivative.wanted, made, strict=True):
            found[2 + number] = gradient
        return tuple(found)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ctx.step.refusal("forward-mode", "use reverse mode, as grad and jacrev do")

    @staticmethod
    def vmap(info: Any, dimensions: Any, step: Step, floats: Sequence[float], *tensors: Any) -> Any:
        stackable = (number in step.stackable for number in range(len(tensors)))
        members = list(zip(tensors, dimensions[2:], stackable, strict=True))
        return _mapped(_Forward, step, floats, info.batch_size, members, True)


_apply_untransformed = super(torch.autograd.Function, _Forward).apply
"""`_Forward.apply` without its Python, which takes longer than a launch."""


class _Backward(torch.autograd.Function):  # type: ignore[misc]
    """The backward pass, where a transform must see it."""

    @staticmethod
    def forward(step: Step, floats: Sequence[float], *tensors: Any) -> Any:
        return step.backward(floats, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        ctx.step = inputs[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise ctx.step.refusal("second", "differentiate it only once")

    jvp = backward

    @staticmethod
    def vmap(info: Any, dimensions: Any, step: Step, floats: Sequence[float], *tensors: Any) -> Any:
        numbers, derivative = step.stackable, step.derivative
        stackable = [number in numbers for number in (*step.results, *derivative.reads)]
        members = list(zip_longest(tensors, dimensions[2:], stackable, fillvalue=True))
        # The gradient of a tensor that all rows share would be summed over the batch.
        joinable = numbers.issuperset(derivative.wanted)
        return _mapped(_Backward, step, floats, info.batch_size, members, joinable)
