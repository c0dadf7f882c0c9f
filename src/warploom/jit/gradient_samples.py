"""Sample arguments for a backward kernel, which follow from those of its forward kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from warploom.gradients.statistics import GRADIENT
from warploom.jit import emulation
from warploom.jit.arguments import Call, Spec
from warploom.jit.kernels import Function, Kernel

if TYPE_CHECKING:
    from warploom.jit.gradients import Origin


def backward_inputs(origin: Origin, backward: Kernel, make: Function) -> Function:
    """An `inputs` function with the sizes of `make`, the forward kernel's.

    The outputs are as `make` gives them, which serves to compile. To run, they need `run_forward`.
    """

    @functools.wraps(make)
    def inputs(*args: Any, **sizes: Any) -> object:
        made = make(*args, **sizes)
        if not isinstance(made, tuple | list):
            return made  # The caller refuses it, as it would for the forward kernel.
        own = origin.forward._bind(made, {})
        return backward._bind(own, dict(_gradients(origin, own)))

    return inputs


def _gradients(origin: Origin, own: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """They are standard normal for the outputs, and zeros for the other tensors."""
    source, random = origin.forward._source, np.random.default_rng(1)
    call = Call(source.parameters, own, specs=True)
    outputs = source.variant(call).outputs
    for (name, view), like in zip(call.views.items(), call.arrays, strict=True):
        dtype = np.float32 if view.dtype.is_narrow else view.dtype.numpy
        if name not in origin.names and not (name in outputs and view.dtype.is_float):
            continue
        if isinstance(like, Spec):
            yield GRADIENT + name, like
        elif name in outputs:
            yield GRADIENT + name, random.standard_normal(view.shape, np.float32).astype(dtype)
        else:
            yield GRADIENT + name, np.zeros(view.shape, dtype)


def run_forward(kernel: Kernel, arguments: Sequence[Any], emulate: bool = False) -> list[Any]:
    """Leave the forward call's outputs in what a kernel's `make_inputs` gave, if it needs them.

    The answer is copies of that call's arguments as they were before it, or else empty.
    """
    if not kernel._origin or kernel._companions.make_inputs:
        return []
    forward = kernel._origin.forward
    own = arguments[: len(forward.parameters)]
    before = [x.copy() if isinstance(x, np.ndarray) else x for x in own]
    if emulate or emulation.reason():
        variant, call = forward.trace(*own)
        emulation.emulate(variant.traced.program, call, emulation.TARGET)
    else:
        forward(*own)
    return before
