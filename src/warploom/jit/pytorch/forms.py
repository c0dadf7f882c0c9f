"""What a call does to its tensors, worked out from their shapes and dtypes alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from warploom.jit.arguments import Call, spec
from warploom.jit.dispatch import Dispatcher
from warploom.jit.writes import writes_of
from warploom.runtime import frameworks
from warploom.runtime.writes import Writes

SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_UNKNOWN_SIZE = 64
"""It stands for a size that depends on data."""


def hint(number: Any) -> Any:
    """A symbol's value in the call that is being traced. Reading it adds no guard."""
    if not isinstance(number, SYMBOLS):
        return number
    return _UNKNOWN_SIZE if number.node.hint is None else number.node.hint


def settled(value: Any) -> Any:
    """A symbol's value, for which alone the graph then holds."""
    if isinstance(value, SYMBOLS):
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](value)
    return tuple(map(settled, value)) if type(value) is tuple else value


class Form:
    """A call without its tensors and floats. As in `Writes`, the tensors are counted from 0."""

    def __init__(
        self, kernel: Dispatcher, args: Sequence[Any], writes: Writes | None = None
    ) -> None:
        """`writes` is for a caller who knows more than the kernel's trace shows."""
        self.kernel, self.parameters = kernel, kernel._source.parameters
        kinds = [parameter.kind for parameter in self.parameters]
        self.places = [x for x in kernel._tensors if isinstance(args[x], torch.Tensor)]
        self.names = [self.parameters[place].name for place in self.places]
        self._floats = kernel._floats
        self._template = [
            settled(x) if kind == "const" else x for kind, x in zip(kinds, args, strict=True)
        ]
        self.specs = [*map(hint, self._template)]
        """Arguments for which the kernel traces as it does for the call's own."""
        for name, place in zip(self.names, self.places, strict=True):
            frameworks.check(args[place], name, traced=True)
            self.specs[place] = spec(map(hint, args[place].shape), args[place].dtype)
            self._template[place] = None
        self.variant = kernel._source.variant(Call(self.parameters, self.specs, specs=True))
        self.writes = writes or writes_of(self.variant)

    def split(self, args: Sequence[Any]) -> tuple[list[torch.Tensor], list[float]]:
        return [args[place] for place in self.places], [args[place] for place in self._floats]

    def joined(self, tensors: Sequence[Any], floats: Sequence[float]) -> list[Any]:
        args = self._template.copy()
        for place, tensor in zip(self.places, tensors, strict=True):
            args[place] = tensor
        if floats:
            for place, number in zip(self._floats, floats, strict=True):
                args[place] = number
        return args

    def wanted(self, tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
        """The tensors whose old contents need a gradient."""
        replaced = self.writes.replaced
        return tuple(n for n, x in enumerate(tensors) if n not in replaced and needs_gradient(x))


def needs_gradient(tensor: torch.Tensor) -> bool:
    """At any level of `torch.func`'s transforms, or outside them."""
    functorch = torch._C._functorch
    while not tensor.requires_grad and functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have one storage, beneath any wrappers of `torch.func`."""
    return bool(torch._C._is_alias_of(_unwrapped(first), _unwrapped(second)))


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor
