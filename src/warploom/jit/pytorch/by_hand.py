"""A derivative from the user's own backward kernel, whose parameters are matched by name."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from warploom.errors import ArgumentError
from warploom.gradients.statistics import GRADIENT
from warploom.jit.arguments import Call
from warploom.jit.kernels import Kernel
from warploom.jit.pytorch.derivatives import Derivative, Gradients, Missing, Run
from warploom.jit.pytorch.forms import Form
from warploom.jit.pytorch.operator import Piece
from warploom.jit.writes import writes_of
from warploom.language import Parameter
from warploom.language.parameters import OptionalTensor


class BackwardKernel:
    """A kernel that has been checked against the forward kernel of an operator."""

    def __init__(
        self,
        operator: str,
        kernel: Kernel,
        forward: Mapping[str, Parameter],
        outputs: Collection[str],
    ) -> None:
        self._operator, self.kernel = operator, kernel
        tensors = [x.name for x in forward.values() if x.kind == "tensor"]
        known = {GRADIENT + name: "tensor" for name in tensors}
        known |= {name: parameter.kind for name, parameter in forward.items()}
        self.parameters = parameters = {x.name: x for x in kernel._source.parameters}
        for name, kind, default in parameters.values():
            if name not in known and default is inspect.Parameter.empty:
                problem = f"nothing matches the parameter {name} of {kernel.__name__}"
                raise self.refusal(problem, f"name it as one of {', '.join(known)}")
            if (known.get(name, kind) == "tensor") != (kind == "tensor"):
                problem = f"{kernel.__name__} has {name} as {kind}, but it is {known[name]}"
                raise self.refusal(problem, "annotate it as the forward kernel does")

        taken = [x for x in tensors if GRADIENT + x in parameters.keys() - forward.keys()]
        self.given = [name for name in taken if name in outputs]
        self.made = [name for name in taken if name not in outputs]
        if not (self.given and self.made):
            raise self.refusal(
                f"{kernel.__name__} must take the gradients of an output and of an input",
                f"name them as {', '.join(GRADIENT + name for name in tensors)}",
            )
        for name in (x.name for x in forward.values() if isinstance(x, OptionalTensor)):
            for own in parameters.keys() & {name, GRADIENT + name} if name not in outputs else ():
                if not isinstance(parameters[own], OptionalTensor):
                    problem = f"{name} may be None, but {own} of {kernel.__name__} may not"
                    raise self.refusal(problem, "annotate it as wl.Tensor | None")

    def refusal(self, problem: str, hint: str) -> ArgumentError:
        return ArgumentError(f"{self._operator}: {problem}", hint=hint)

    def derive(self, form: Form, wanted: tuple[int, ...]) -> Derivative:
        for name in (form.names[number] for number in wanted):
            if name not in self.made:
                why = f"{name} needs a gradient, and {self.kernel.__name__} gives none"
                return Missing(form, wanted, why)
        return _ByHand(form, self) if wanted else Missing(form, (), "")


class _ByHand(Derivative):
    def __init__(self, form: Form, backward: BackwardKernel) -> None:
        numbers = {name: number for number, name in enumerate(form.names)}
        made = [name for name in backward.made if name in numbers]
        super().__init__(form, tuple(numbers[name] for name in made))
        self._own, self._piece = backward, Piece(backward.kernel)
        self._given = {name: numbers[name] for name in backward.given}
        self._gradients = {GRADIENT + x: numbers.get(x) for x in backward.given + backward.made}
        self.reads = tuple(numbers[name] for name in form.names if name in backward.parameters)
        floats = [n for n in form.writes.written if form.specs[form.places[n]].dtype.is_float]
        self.constant = [number for number in floats if number not in self._given.values()]

        specs = {number: form.specs[place] for number, place in enumerate(form.places)}
        source, names = backward.kernel._source, [GRADIENT + name for name in made]
        call = Call(source.parameters, self._arguments(form.specs, specs), specs=True)
        writes = writes_of(source.variant(call))
        for name in (writes.names[number] for number in writes.written):
            if name not in names:
                problem = f"{writes.kernel} writes to {name}, which is only to be read"
                raise backward.refusal(problem, "a backward kernel writes only gradients")
        replaced = {writes.names[number] for number in writes.replaced}
        self.zeroed = [numbers[name] for name in made if GRADIENT + name not in replaced]
        self._writes = [place for place, name in enumerate(backward.parameters) if name in names]

    def _labels(self) -> object:
        return super()._labels(), self._own.kernel._label, [*self._own.parameters.values()]

    def _arguments(self, args: Sequence[Any], gradients: Mapping[Any, Any]) -> list[Any]:
        values = {name: gradients.get(number) for name, number in self._gradients.items()}
        values.update(zip([x.name for x in self.form.parameters], args, strict=True))
        return [values.get(name, x.default) for name, x in self._own.parameters.items()]

    def backward(
        self, run: Run, args: list[Any], statistics: Sequence[torch.Tensor], gradients: Gradients
    ) -> None:
        unused = {n: args[self.form.places[n]] for n in self._given.values() if n not in gradients}
        zeros = {number: output.new_zeros(output.shape) for number, output in unused.items()}
        run(self._piece, self._arguments(args, {**gradients, **zeros}), self._writes)
