"""A direct call that needs a gradient. It writes in place wherever autograd can follow that."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from warploom.jit.arguments import Spec
from warploom.jit.dispatch import WARM_PATH_MISSES, Dispatcher
from warploom.jit.plans import PlanCache
from warploom.jit.pytorch import functions
from warploom.jit.pytorch.derivatives import Derive, Missing, derive
from warploom.jit.pytorch.forms import Form
from warploom.jit.pytorch.steps import Step
from warploom.runtime import autograd, frameworks
from warploom.runtime.writes import Writes

SAME_OUTPUTS = "two of its outputs are the same tensor"

_core = torch._C
_dispatch_modes, _function_modes = _core._len_torch_dispatch_stack, _core._len_torch_function_stack
_is_tracing, _transforms_active = _core._is_tracing, _core._are_functorch_transforms_active
_is_alias = _core._is_alias_of


class Recorder:
    """Makes the calls that have one key of the warm path, on which it stands as a plan does."""

    def __init__(
        self,
        kernel: Dispatcher,
        args: Sequence[Any],
        tensors: Sequence[torch.Tensor],
        writes: Writes | None = None,
        derive: Derive = derive,
    ) -> None:
        """`tensors` are as `record` takes them."""
        self._form = form = Form(kernel, args, writes)
        self._derivative = found = derive(form, form.wanted(tensors))
        self._is_current = form.variant.traced.is_current
        self._specs: list[Spec] = [form.specs[place] for place in form.places]
        self._why_not = found.why if isinstance(found, Missing) else ""
        self._steps: dict[Hashable, Step] = {}

    def fits(self, addresses: list[int]) -> bool:
        return bool(_core.is_grad_enabled())

    def serves(self, addresses: list[int], floats: Sequence[float]) -> bool:
        return bool(_core.is_grad_enabled()) and self._is_current()

    def launch(self, tensors: Sequence[Any], addresses: list[int], floats: Sequence[float]) -> bool:
        watched = _dispatch_modes() or _function_modes() or _is_tracing()
        if _transforms_active() or (watched and frameworks.tracer()):
            return False
        self.record(tensors, floats)
        return True

    def record(self, tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> None:
        """Make a call. A tensor may have any shape of which the kernel's is a view."""
        writes = self._form.writes
        if self._why_not:
            self._record_missing(tensors, floats, self._why_not)
            return
        if forward_ad._current_level >= 0:
            autograd.refuse_tangents(writes, dict(enumerate(tensors)))
        passed = [x if x._base is None else autograd.usable(x) for x in tensors]
        fresh, in_place = [], []
        key: tuple[Hashable, ...] = ()
        for number in writes.written:
            output = tensors[number]
            others = [n for n, x in enumerate(tensors) if n != number and _is_alias(x, output)]
            if others and same_outputs(writes, tensors):
                self._record_missing(tensors, floats, SAME_OUTPUTS)
                return
            if not (others or output.is_floating_point()):
                continue
            autograd.refuse_unrecordable(writes, number, output)
            base = output._base
            if others or not (base is None or autograd.fills(output, base)):
                passed[number] = autograd.usable(output, written=True)
                fresh.append(number)
                key += number, "copied"
                continue
            if base is not None:
                autograd.usable(output, written=True)
                passed[number] = base
            in_place.append(number)
            key += number, None if base is None else base.shape
        if not (step := self._steps.get(key)):
            args = self._arguments(tensors, floats)
            step = self._steps[key] = Step(self._derivative, args, passed, fresh, in_place)
        for number in in_place:
            # Or a buffer that is used again would keep every earlier graph alive.
            if passed[number].requires_grad and number in writes.replaced:
                passed[number].detach_()
        results = functions.apply(step, passed, floats)
        for number, result in zip(fresh, results, strict=False):
            passed[number].copy_(result)

    def _arguments(self, tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> list[Any]:
        pairs = zip(tensors, self._specs, strict=True)
        views = [x if x.shape == own.shape else x.detach().view(own.shape) for x, own in pairs]
        return self._form.joined(views, floats)

    def _record_missing(
        self, tensors: Sequence[torch.Tensor], floats: Sequence[float], why: str
    ) -> None:
        mark = autograd.prepare(self._form.writes, dict(enumerate(tensors)), why)
        with torch.no_grad():
            self._form.kernel(*self._arguments(tensors, floats))
        if mark:
            mark()


def same_outputs(writes: Writes, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether two outputs are one view, and so cannot each be made apart."""
    outputs = [tensors[number] for number in writes.written]
    return any(
        x is y or (_is_alias(x, y) and x.storage_offset() == y.storage_offset() and x.numel())
        for count, x in enumerate(outputs)
        for y in outputs[:count]
    )


def call(
    kernel: Dispatcher, args: Sequence[Any], plans: PlanCache[Any], derive: Derive = derive
) -> None:
    """Record a call, by what an earlier one like it has left among `plans` if possible."""
    try:
        tensors, others, floats = kernel._sorted(args)
        candidates, addresses = plans.find(tensors, others)
    except WARM_PATH_MISSES:
        candidates = ()
    for each in candidates:
        if each.serves(addresses, floats) and each.launch(tensors, addresses, floats):
            return
    recorder = Recorder(kernel, args, kernel._arrays(args), derive=derive)
    tensors, others, floats = kernel._sorted(args)
    if has_warm_path(tensors):  # The key is gone once the outputs require grad.
        plans.add_for(tensors, others, recorder)
    recorder.record(tensors, floats)


def has_warm_path(tensors: Sequence[torch.Tensor]) -> bool:
    """Only a GPU's have. Looking at them also tells the warm path of their classes."""
    return all(frameworks.view(x).device is not None for x in tensors)
