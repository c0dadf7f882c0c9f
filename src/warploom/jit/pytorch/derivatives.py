"""The kernels that give a call's gradients, and what they need of the forward pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from traceback import format_exception
from typing import Any
from weakref import WeakKeyDictionary

import torch

import warploom
from warploom.errors import WarploomError
from warploom.gradients.statistics import GRADIENT, MOST_SAVED, Saving
from warploom.jit.compiler import Source, Variant
from warploom.jit.gradients import training_pair
from warploom.jit.kernels import Kernel
from warploom.jit.pytorch.forms import Form
from warploom.jit.pytorch.operator import Piece
from warploom.runtime import autograd

Run = Callable[[Piece, Sequence[Any], Collection[int]], None]
"""Calls a kernel with some arguments, of which it writes those at some places."""
Gradients = Mapping[int, torch.Tensor]
"""By the numbers of the call's tensors: those of its outputs, and room for those wanted."""


class Derivative(ABC):
    """How to get the gradients of some of a call's tensors."""

    reads: tuple[int, ...] = ()
    """The tensors whose data `backward` needs, as the forward pass left them."""
    zeroed: Collection[int] = ()
    """Those of `wanted` whose gradients must start as zeros."""
    constant: Collection[int] = ()
    """The outputs through which no gradient goes."""

    def __init__(self, form: Form, wanted: tuple[int, ...]) -> None:
        self.form, self.wanted = form, wanted
        self._written = [form.places[number] for number in form.writes.written]
        self._whole = Piece(form.kernel)

    def statistics(self, args: Sequence[Any]) -> list[tuple[Sequence[int], torch.dtype]]:
        """The shapes and dtypes of what the forward pass saves beside its outputs."""
        return []

    def forward(self, run: Run, args: list[Any], statistics: Sequence[torch.Tensor]) -> None:
        run(self._whole, args, self._written)

    def assumptions(self) -> str:
        """A digest of all that a graph of the two passes takes for granted."""
        form = self.form
        roles = form.writes, self.wanted, self.reads, self.zeroed, self.constant
        facts = warploom.__version__, type(self).__name__, self._labels(), roles
        return sha256(repr((facts, self.statistics(form.specs))).encode()).hexdigest()

    def _labels(self) -> object:
        """Whatever else such a graph names."""
        return self.form.kernel._label, [x[:2] for x in self.form.parameters]

    @abstractmethod
    def backward(
        self, run: Run, args: list[Any], statistics: Sequence[torch.Tensor], gradients: Gradients
    ) -> None: ...


Derive = Callable[[Form, tuple[int, ...]], Derivative]


class Missing(Derivative):
    """There is none, so a gradient that arrives raises. Without a `why`, none is wanted."""

    def __init__(self, form: Form, wanted: tuple[int, ...], why: str) -> None:
        super().__init__(form, wanted)
        self.why, self.zeroed = why, wanted

    def backward(
        self, run: Run, args: list[Any], statistics: Sequence[torch.Tensor], gradients: Gradients
    ) -> None:
        writes = self.form.writes
        arrived = (gradients[number] for number in writes.written if number in gradients)
        zero = sum(_expect_zero(gradient, writes.kernel, self.why) for gradient in arrived)
        for number in self.wanted:
            gradients[number].copy_(zero)


def _zero_or_raise(gradient: torch.Tensor, kernel: str, why: str) -> torch.Tensor:
    """A compiled graph gives zeros to each of its results that the loss does not depend on."""
    if gradient.any():
        raise autograd.refusal(kernel, why)
    return gradient.new_zeros(())


_expect_zero = torch.library.custom_op(
    "warploom::expect_zero", _zero_or_raise, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
_expect_zero.register_fake(lambda gradient, kernel, why: gradient.new_empty(()))


class _Derived(Derivative):
    """The kernel's training pair."""

    def __init__(self, form: Form, wanted: tuple[int, ...], saving: Saving) -> None:
        super().__init__(form, wanted)
        names = tuple(form.names[number] for number in wanted)
        self.reads = tuple(n for n, name in enumerate(form.names) if name in saving.reads)
        self._statistics = saving.statistics
        self._forward = Piece(form.kernel, "forward", names)
        self._backward = Piece(form.kernel, "backward", names)
        self._absent = [None] * (MOST_SAVED - len(self._statistics))
        own = len(form.parameters)
        self._forward_writes = [*self._written, *range(own, own + MOST_SAVED)]

    def statistics(self, args: Sequence[Any]) -> list[tuple[Sequence[int], torch.dtype]]:
        values = {x.name: value for x, value in zip(self.form.parameters, args, strict=True)}
        return [(x.shape(values), getattr(torch, x.dtype.name)) for x in self._statistics]

    def forward(self, run: Run, args: list[Any], statistics: Sequence[torch.Tensor]) -> None:
        if statistics:
            run(self._forward, [*args, *statistics, *self._absent], self._forward_writes)
        else:
            run(self._whole, args, self._written)

    def backward(
        self, run: Run, args: list[Any], statistics: Sequence[torch.Tensor], gradients: Gradients
    ) -> None:
        numbers, written = self._gradient_parameters
        given = map(gradients.get, numbers)
        run(self._backward, [*args, *statistics, *self._absent, *given], written)

    @cached_property
    def _gradient_parameters(self) -> tuple[list[int], list[int]]:
        """Whose gradient each of the last parameters is, and the places of those that it writes."""
        first = len(self.form.parameters) + MOST_SAVED
        known = {GRADIENT + name: number for number, name in enumerate(self.form.names)}
        parameters = self._backward.current()._source.parameters[first:]
        numbers = [known.get(parameter.name, -1) for parameter in parameters]
        return numbers, [place for place, n in enumerate(numbers, first) if n in self.wanted]


_savings: WeakKeyDictionary[Variant, dict[tuple[int, ...], Saving | str]] = WeakKeyDictionary()


def derive(form: Form, wanted: tuple[int, ...]) -> Derivative:
    """The derivative that the compiler finds."""
    dtypes = [form.specs[form.places[number]].dtype for number in form.writes.written]
    if not wanted or not any(dtype.is_float for dtype in dtypes):
        return Missing(form, (), "")
    if not isinstance(form.kernel, Kernel):
        return Missing(form, wanted, "what Kernel.compile gives is the forward code alone")
    if type(form.kernel._source) is not Source:
        return Missing(form, wanted, "it is itself a derived kernel")
    known = _savings.setdefault(form.variant, {})
    if wanted not in known:
        names = tuple(form.names[number] for number in wanted)
        try:
            known[wanted] = training_pair(form.kernel, names).saving(*form.specs)
        except WarploomError as error:
            known[wanted] = str(error)
        except Exception as error:  # A fault of the compiler's must not stop a forward pass either.
            known[wanted] = "".join(format_exception(error))
    saving = known[wanted]
    if isinstance(saving, str):
        return Missing(form, wanted, saving)
    return _Derived(form, wanted, saving)
