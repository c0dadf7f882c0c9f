"""The two passes of a call, and the tensors that each makes for its kernel."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import torch

from warploom.errors import ArgumentError
from warploom.jit.pytorch import operator
from warploom.jit.pytorch.derivatives import Derivative
from warploom.jit.pytorch.forms import hint
from warploom.jit.rows import stackable

Tensors = Sequence[Any]
"""Some of them may be None."""


class _Layout(NamedTuple):
    """How to make a dense tensor."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    order: Sequence[int] | None = None
    """The dimensions from the outermost in memory, unless they are in the usual order."""

    @staticmethod
    def like(tensor: torch.Tensor) -> _Layout:
        """A gradient that lies as its tensor does needs no copy to be accumulated."""
        strides = [*map(hint, tensor.stride())]
        long = [stride for stride, n in zip(strides, tensor.shape, strict=True) if hint(n) > 1]
        is_usual = 0 in long or long == sorted(long, reverse=True)
        order = None if is_usual else sorted(range(tensor.ndim), key=lambda x: -strides[x])
        return _Layout(tuple(tensor.shape), tensor.dtype, tensor.device, order)

    def lengthened(self, count: int) -> _Layout:
        return _Layout((count * self.shape[0], *self.shape[1:]), self.dtype, self.device)

    def stand_in(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.empty_strided(shape, [0] * len(shape), dtype=self.dtype, device=self.device)

    def empty(self) -> torch.Tensor:
        shape, dtype, device, order = self
        if order is None:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.empty_permuted(shape, order, dtype=dtype, device=device)


def _call(piece: operator.Piece, args: Sequence[Any], written: Collection[int]) -> None:
    piece.current()(*args)


class Step:
    """The calls of one form, on tensors of certain shapes. It keeps none of those alive."""

    def __init__(
        self,
        derivative: Derivative,
        args: Sequence[Any],
        tensors: Tensors,
        fresh: Sequence[int],
        in_place: Sequence[int] = (),
        traced: bool = False,
    ) -> None:
        """`tensors` are what the function takes. The kernel takes them in the shapes in `args`.

        It returns new tensors for the outputs in `fresh`, then those `in_place`, then statistics.
        """
        self.derivative, self.form = derivative, derivative.form
        self.fresh, self.in_place, self.results = fresh, in_place, (*fresh, *in_place)
        self.is_transformed = torch._C._are_functorch_transforms_active()
        self._run = operator.launch if traced else _call
        self._layouts = [*map(_Layout.like, tensors)]
        views, _ = self.form.split(args)
        self._shapes = [tuple(view.shape) for view in views]
        self._reshaped = {
            number: shape
            for number, shape in enumerate(self._shapes)
            if views[number] is not tensors[number] and shape != self._layouts[number].shape
        }
        device = tensors[0].device
        self._statistics = [
            _Layout(tuple(shape), dtype, device) for shape, dtype in derivative.statistics(args)
        ]

    def arguments(self, tensors: Tensors, floats: Sequence[float]) -> list[Any]:
        if self._reshaped:
            tensors = list(tensors)
            for number, shape in self._reshaped.items():
                tensors[number] = tensors[number].view(shape)
        return self.form.joined(tensors, floats)

    def forward(self, floats: Sequence[float], given: Tensors) -> tuple[torch.Tensor, ...]:
        tensors = list(given)
        for number in self.fresh:
            old = given[number]
            tensors[number] = self._layouts[number].empty() if old is None else old.clone()
        statistics = [layout.empty() for layout in self._statistics]
        self.derivative.forward(self._run, self.arguments(tensors, floats), statistics)
        return *[tensors[number] for number in self.results], *statistics

    def backward(self, floats: Sequence[float], given: Tensors) -> tuple[torch.Tensor, ...]:
        """The wanted gradients, from the results' gradients and then all that was saved."""
        derivative, reshaped = self.derivative, self._reshaped
        count = len(self.results)
        tensors = self._stand_ins.copy()
        for number, tensor in zip(derivative.reads, given[count:], strict=False):
            tensors[number] = tensor.reshape(reshaped[number]) if number in reshaped else tensor
        gradients = {n: x for n, x in zip(self.results, given, strict=False) if x is not None}
        made = []
        for number in derivative.wanted:
            made.append(room := self._layouts[number].empty())
            if number in gradients:
                room.copy_(gradients[number])
            elif number in derivative.zeroed or number in self.results:
                room.zero_()
            gradients[number] = room
        for number, shape in reshaped.items():
            if number in gradients:
                gradients[number] = gradients[number].reshape(shape)
        statistics = given[count + len(derivative.reads) :]
        derivative.backward(self._run, self.form.joined(tensors, floats), statistics, gradients)
        return tuple(made)

    @cached_property
    def _stand_ins(self) -> list[Any]:
        """For each tensor that the backward pass only measures, one element that has its shape."""
        return [
            None if number in self.derivative.reads else layout.stand_in(shape)
            for number, (layout, shape) in enumerate(zip(self._layouts, self._shapes, strict=True))
        ]

    @cached_property
    def stackable(self) -> frozenset[int]:
        """The tensors by whose first dimensions several calls can be joined."""
        names = stackable(self.form.variant.traced)
        return frozenset(number for number, name in enumerate(self.form.names) if name in names)

    @property
    def rows(self) -> Any:
        return self._shapes[min(self.stackable)][0]

    def lengthened(self, count: int) -> Step | None:
        """The step for so many calls that are joined, if they can be."""
        if not self.stackable or any(self._shapes[n][0] != self.rows for n in self.stackable):
            return None
        longer = copy(self)
        vars(longer).pop("_stand_ins", None)
        longer._layouts = [
            x.lengthened(count) if number in self.stackable else x
            for number, x in enumerate(self._layouts)
        ]
        longer._shapes = [tuple(layout.shape) for layout in longer._layouts]
        args = self.form.joined(longer._layouts, ())
        shapes = [tuple(shape) for shape, _ in self.derivative.statistics(args)]
        if any(x.shape[:1] != (self.rows,) for x in self._statistics):
            return None
        longer._statistics = [layout.lengthened(count) for layout in self._statistics]
        return longer if shapes == [layout.shape for layout in longer._statistics] else None

    def refusal(self, what: str, hint: str) -> ArgumentError:
        return ArgumentError(f"{self.form.writes.kernel} has no {what} derivative", hint=hint)
