"""Telling an array's framework that a kernel writes it, which the framework cannot see."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from operator import itemgetter
from typing import Any, NamedTuple

from warploom.runtime import frameworks
from warploom.runtime.plan import Plan
from warploom.runtime.workspaces import allocator_of

Launch = Callable[[Sequence[Any], list[int], Sequence[float]], bool]
"""Runs a plan for some arrays, given their addresses and the call's floats, or else gives False."""


class Writes(NamedTuple):
    """What a kernel does to its arrays, which are counted from 0."""

    kernel: str
    names: tuple[str, ...]
    written: tuple[int, ...]
    replaced: tuple[int, ...] = ()
    """Those of `written` in which nothing of the old contents is left, or is read."""


def unrecorded() -> AbstractContextManager[object]:
    """Within this, autograd follows nothing."""
    torch = sys.modules.get("torch")
    return torch.no_grad() if torch else nullcontext()


@contextmanager
def writing(writes: Writes, arrays: Sequence[Any]) -> Iterator[None]:
    """Surrounds a launch. It refuses a write that the arrays' framework could not account for."""
    tensors = {number: x for number, x in enumerate(arrays) if frameworks.is_tensor(x)}
    for number, tensor in tensors.items():
        frameworks.check(tensor, writes.names[number])
    record = _announce(writes, tensors) if tensors else None
    with unrecorded() if tensors else nullcontext():
        yield
    if record:
        record()
    for number in writes.written:
        frameworks.freeze(arrays[number])


def _announce(writes: Writes, tensors: Mapping[int, Any]) -> Callable[[], None] | None:
    """Do what PyTorch needs before a launch, and give what it needs afterwards."""
    torch, record = sys.modules["torch"], None
    recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values())
    if recorded or torch.autograd.forward_ad._current_level >= 0:
        record = import_module("warploom.runtime.autograd").prepare(writes, tensors)
    # By a new version, autograd knows that a value which it has saved is gone.
    torch._C._increment_version([tensors[x] for x in writes.written if x in tensors])
    return record


def warm_launch(plan: Plan, writes: Writes, like: Sequence[Any]) -> Launch:
    """A plan's launch as within `writing`, for arrays whose key it has already seen.

    It declines a call that PyTorch must see. For any other, a new version is all that it needs.
    """
    start, device = plan.launch, plan.device.index
    stream, allocator = frameworks.stream_source(like[0], device), allocator_of(like[0], device)

    def unannounced(arrays: Sequence[Any], addresses: list[int], floats: Sequence[float]) -> bool:
        start(addresses, floats, stream(), allocator)
        return True

    if not frameworks.is_tensor(like[0]):
        return unannounced

    torch, weights = sys.modules["torch"], any(x.requires_grad for x in like)
    core, forward_ad = torch._C, torch.autograd.forward_ad
    dispatch_modes, function_modes = core._len_torch_dispatch_stack, core._len_torch_function_stack
    is_tracing, grad_enabled = core._is_tracing, core.is_grad_enabled
    increment_versions = core._increment_version
    first = writes.written[0] if writes.written else 0
    alone = slice(first, first + len(writes.written))
    written = itemgetter(*writes.written) if len(writes.written) > 1 else itemgetter(alone)

    def launch(tensors: Sequence[Any], addresses: list[int], floats: Sequence[float]) -> bool:
        if (weights and grad_enabled()) or (
            (dispatch_modes() or function_modes() or is_tracing()) and frameworks.tracer()
        ):
            return False
        if forward_ad._current_level >= 0:
            _announce(writes, dict(enumerate(tensors)))
        increment_versions(written(tensors))
        start(addresses, floats, stream(), allocator)
        return True

    return launch
