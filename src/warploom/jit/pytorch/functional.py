"""Calls that PyTorch traces or transforms.

One that needs no gradient is the operator, which writes in place. Any other makes new tensors for
its outputs, which are then copied to the caller's. A compiler drops those copies.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from warploom.errors import ArgumentError
from warploom.jit.dispatch import Dispatcher
from warploom.jit.pytorch import functions, operator
from warploom.jit.pytorch.derivatives import Derivative, Derive, derive
from warploom.jit.pytorch.forms import Form, needs_gradient
from warploom.jit.pytorch.recording import SAME_OUTPUTS
from warploom.jit.pytorch.steps import Step
from warploom.jit.shortcuts import Decision
from warploom.runtime import autograd, frameworks
from warploom.runtime.dynamo import untraced
from warploom.runtime.writes import Writes

Changes = list[tuple[torch.Tensor, torch.Tensor]]
"""Tensors, each with the contents that it has yet to be given."""


def results(form: Form, args: Sequence[Any], derive: Derive = derive) -> Changes:
    """The kernel's outputs, with their history. No argument is written."""
    (tensors, floats), written = form.split(args), form.writes.written
    outputs = [tensors[number] for number in written]
    if len({*map(id, outputs)}) < len(outputs):
        message = f"{form.writes.kernel} cannot be transformed, as {SAME_OUTPUTS}"
        raise ArgumentError(message, hint="give each of them memory of its own")
    traced = bool(frameworks.tracer()) or any(map(frameworks.is_fake, tensors))
    step = Step(derive(form, form.wanted(tensors)), args, tensors, written, traced=traced)
    return list(zip(outputs, functions.apply(step, tensors, floats), strict=False))


def wants_gradient(args: Sequence[Any]) -> bool:
    return any(isinstance(x, torch.Tensor) and needs_gradient(x) for x in args)


def changes(
    kernel: Dispatcher, args: Sequence[Any], writes: Writes | None = None, derive: Derive = derive
) -> Changes:
    """Make a call, but for the copies."""
    form = Form(kernel, args, writes)
    tensors, floats = form.split(args)
    places = (None if x.is_cpu else x.device.index for x in tensors)
    frameworks.common_device(dict(zip(form.names, places, strict=True)))
    # An exported graph keeps the operator, which is differentiated when that graph is run.
    recorded = wants_gradient(tensors) and not torch.compiler.is_exporting()
    if recorded or torch._C._are_functorch_transforms_active():
        return results(form, args, derive)
    written = [form.places[number] for number in form.writes.written]
    operator.launch(operator.Piece(kernel), form.joined(tensors, floats), written)
    return []


def copy(changes: Changes) -> None:
    for tensor, contents in changes:
        tensor.copy_(contents)


def decided(decision: Decision, writes: Writes) -> torch.Tensor:
    """The result of a library function: that of the decision, or else a new one in its place."""
    result, kernel, arguments = decision
    found = changes(kernel, arguments, writes)
    return found[0][1].reshape(result.shape) if found else result


def results_inside_an_operator(
    name: str, kernel: Dispatcher, args: Sequence[Any], derive: Derive = derive
) -> Changes:
    """`results`, where `torch.compile` would cache the backward graph under the operator's name."""

    def noted(form: Form, wanted: tuple[int, ...]) -> Derivative:
        derivative = derive(form, wanted)
        if frameworks.tracer() and (config := sys.modules.get("torch._inductor.config")):
            # This setting is a part of the cache's keys.
            marks = config.unsafe_marked_cacheable_functions
            marks[f"{name} {form.specs} {wanted}"] = derivative.assumptions()
        return derivative

    return results(Form(kernel, args), args, noted)


@untraced
def _differentiate(overload: Any, keys: Any, call: str, *lists: list[Any]) -> None:
    """Autograd's part in the operator, for a graph that was traced without its backward pass."""
    tensors = lists[0] + lists[1]
    if torch.autograd.forward_ad._current_level >= 0:
        name = operator.unpacked(call, *lists)[0].kernel._source.name
        writes = Writes(name, ("an argument",) * len(tensors), ())
        autograd.refuse_tangents(writes, dict(enumerate(tensors)))
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
        piece, args = operator.unpacked(call, *lists)
        copy(results_inside_an_operator(call, piece.current(), args))
        return
    with torch._C._AutoDispatchBelowAutograd():
        overload.redispatch(keys & torch._C._after_autograd_keyset, *operator.rebased(call, *lists))


for _overload in operator.OVERLOADS:
    operator.LIBRARY.impl(
        _overload, partial(_differentiate, _overload), "Autograd", with_keyset=True
    )
