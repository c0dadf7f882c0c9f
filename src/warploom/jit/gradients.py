"""Kernels that are derived from another: its backward kernel, and a pair for training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from warploom import language
from warploom.errors import ArgumentError
from warploom.gradients.statistics import GRADIENT, MOST_SAVED, SAVED, Saving
from warploom.ir import Program, Tensor
from warploom.ir.rewrite import clone_program, written_tensors
from warploom.jit import facts
from warploom.jit.arguments import Call, bind, exact_key, spec
from warploom.jit.checking import tensors_read
from warploom.jit.choices import Sizes
from warploom.jit.compiler import MOST_VARIANTS, Source, Variant
from warploom.jit.kernels import Companions, Kernel
from warploom.jit.recent import remember
from warploom.jit.size_ranges import SizeRanges
from warploom.language import Parameter, TensorArgument
from warploom.language.parameters import OptionalTensor
from warploom.runtime.dynamo import untraced
from warploom.runtime.frameworks import is_tensor
from warploom.schedule import Schedule

if TYPE_CHECKING:
    from warploom.gradients.derivation import Derivation

__all__ = ["MOST_SAVED", "Origin", "Pair", "backward_kernel", "training_pair"]

_SAVED = tuple(OptionalTensor(name, "tensor", None) for name in SAVED)


class _Derived(Source):
    """Its parameters start with those of the forward kernel."""

    def __init__(self, forward: Source, names: Sequence[str], more: Sequence[Parameter]) -> None:
        super().__init__(forward.function)
        self.forward, self.names, self.name = forward, names, forward.name
        self.parameters = (*forward.parameters, *more)

    def _derivation(self, traced: language.Traced) -> Derivation:
        from warploom.gradients.derivation import Derivation  # Most programs never need it.

        return Derivation(traced, self.names)

    def _own(self, arguments: Mapping[str, object]) -> dict[str, object]:
        for name in self.names:
            given = arguments[name]
            if not isinstance(given, TensorArgument) or not given.type.dtype.is_float:
                what = given.type.dtype if isinstance(given, TensorArgument) else given
                raise ArgumentError(f"{name} is {what}, and only floats have gradients")
        return {parameter.name: arguments[parameter.name] for parameter in self.forward.parameters}


def _apart(kind: Tensor) -> Tensor:
    return replace(kind, overlap=0, shifted=False)


def _types(arguments: Mapping[str, object]) -> dict[str, Tensor]:
    return {name: x.type for name, x in arguments.items() if isinstance(x, TensorArgument)}


class _SavingForward(_Derived):
    def trace(self, arguments: Mapping[str, object], pinned: bool = False) -> Source.Trace:
        traced, _, is_open = self.forward.trace(self._own(arguments), pinned)
        return Source.Trace(
            self._derivation(traced).saving_forward(_types(arguments)), None, is_open
        )

    def plain_call(self, call: Call) -> tuple[Variant, Sizes]:
        own = call.first(len(self.forward.parameters))
        return self.forward.variant(own), own.sizes

    def saving(self, call: Call) -> Saving:
        arguments = call.values | {
            name: TensorArgument(facts.tensor_type(view), view.shape)
            for name, view in call.views.items()
        }
        return self._derivation(self.forward.trace(self._own(arguments)).traced).saving()


class _Backward(_Derived):
    """It takes an optional gradient for every tensor, since only a trace tells the outputs."""

    def __init__(
        self, forward: Source, names: Sequence[str], saves: bool, deterministic: bool
    ) -> None:
        own = {parameter.name: parameter.kind for parameter in forward.parameters}
        tensors = [name for name, kind in own.items() if kind == "tensor"]
        _check_names(forward.name, names, tensors)
        if clash := next(
            (x for x in (*(GRADIENT + x for x in names), *SAVED * saves) if x in own), None
        ):
            hint = (
                "it is a backward kernel already" if isinstance(forward, _Derived) else "rename it"
            )
            raise ArgumentError(f"{forward.name} has a parameter {clash} of its own", hint=hint)
        others = [x for x in tensors if x not in names and GRADIENT + x not in own]
        given = [OptionalTensor(GRADIENT + name, "tensor", None) for name in others]
        wanted = [Parameter(GRADIENT + name, "tensor") for name in names]
        super().__init__(forward, names, [*_SAVED * saves, *given, *wanted])
        self.name = f"{forward.name}_grad"
        self._saves, self._deterministic = saves, deterministic
        self._first_gradient = len(own) + MOST_SAVED * saves
        self._outputs: tuple[str, ...] = ()
        self._positions: dict[tuple[object, ...], list[str]] = {}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Gradients by position are those of the float outputs, and then those that are wanted."""
        own, gradients = args[: self._first_gradient], args[self._first_gradient :]
        if gradients and len(args) != len(self.parameters):
            names = self._by_position(args[: len(self.forward.parameters)])
            if len(gradients) > len(names) or kwargs.keys() & set(names[: len(gradients)]):
                raise ArgumentError(
                    f"{self.name} takes the gradients {', '.join(names)}, once each"
                )
            args, kwargs = own, {**kwargs, **dict(zip(names, gradients, strict=False))}
        return bind(self.name, self.parameters, args, kwargs)

    def _by_position(self, own: Sequence[Any]) -> list[str]:
        """The gradients' names. A warm call must not wait for the trace that tells them."""
        key = tuple(
            (type(x), getattr(x, "shape", None), getattr(x, "dtype", None))
            if parameter.kind in ("tensor", "float")
            else exact_key(x)
            for parameter, x in zip(self.forward.parameters, own, strict=True)
        )
        with suppress(KeyError, TypeError):
            return self._positions[key]
        floats = [x for x in self._float_outputs(own) if x not in self.names]
        names = [GRADIENT + name for name in (*floats, *self.names)]
        with self._lock, suppress(TypeError):  # A symbolic size has no hash.
            remember(self._positions, key, names, MOST_VARIANTS)
        return names

    def _float_outputs(self, own: Sequence[Any]) -> list[str]:
        """The arguments may have ranges, as in `precompile`, or be traced by PyTorch."""
        if any(map(is_tensor, own)):
            from warploom.jit.pytorch.forms import hint

            own = [spec(map(hint, x.shape), x.dtype) if is_tensor(x) else hint(x) for x in own]
        parameters = self.forward.parameters
        values = {x.name: y for x, y in zip(parameters, own, strict=True)}
        first = SizeRanges(values, [x.name for x in parameters if x.kind == "const"]).first()
        call = Call(parameters, [*first.values()], specs=True)
        return [x for x in self.forward.variant(call).outputs if call.views[x].dtype.is_float]

    def trace(self, arguments: Mapping[str, object], pinned: bool = False) -> Source.Trace:
        own = {
            name: x._replace(type=_apart(x.type)) if isinstance(x, TensorArgument) else x
            for name, x in self._own(arguments).items()
        }
        traced, _, is_open = self.forward.trace(own, pinned)
        types = _types(arguments)
        self._check_gradients(traced.program, types)
        self._check_shapes(
            {x: y.shape for x, y in arguments.items() if isinstance(y, TensorArgument)}
        )
        derived = self._derivation(traced).backward(types, self._saves, self._deterministic)
        return Source.Trace(replace(derived, as_written=self._identity(traced)), None, is_open)

    def _identity(self, forward: language.Traced) -> Program:
        """What the user wrote and asked for, so that tuning records outlast a change of method."""
        written = clone_program(forward.as_written)
        options = ["saves"] * self._saves + ["deterministic"] * self._deterministic
        written.name = " ".join([f"{self.name}({','.join(self.names)})", *options])
        return written

    def _check_gradients(self, forward: Program, types: Mapping[str, Tensor]) -> None:
        written = written_tensors(forward.body)
        outputs = [x.hint for x in forward.body.arguments if x in written and x.dtype.is_float]
        self._outputs = tuple(dict.fromkeys([*self._outputs, *outputs]))
        names = (parameter.name for parameter in self.parameters[self._first_gradient :])
        given = {name.removeprefix(GRADIENT): types[name] for name in names if name in types}
        for name, kind in given.items():
            if name not in (*outputs, *self.names):
                hint = f"name it in grad({name!r}) to have its gradient"
                raise ArgumentError(f"{name} is no float output of {forward.name}", hint=hint)
            if not kind.dtype.is_float:
                raise ArgumentError(f"{GRADIENT}{name} must hold floats, not {kind.dtype}")
        if outputs and given.keys().isdisjoint(outputs):
            wanted = " or ".join(GRADIENT + name for name in outputs)
            raise ArgumentError(f"{self.name} got no value for {wanted}")

    def _check_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        for gradient in (x.name for x in self.parameters[self._first_gradient :]):
            name = gradient.removeprefix(GRADIENT)
            if gradient in shapes and shapes[gradient] != shapes[name]:
                raise ArgumentError(
                    f"{gradient} has shape {shapes[gradient]}, but {name} has {shapes[name]}",
                    hint="a gradient has the shape of its tensor",
                )

    def check(self, variant: Variant, call: Call) -> None:
        self._check_shapes({name: view.shape for name, view in call.views.items()})
        read = tensors_read(variant.traced.program).difference(self._outputs)
        own = {x.name: call.views[x.name] for x in self.forward.parameters if x.name in call.views}
        for name, kind in (
            facts.Overlaps(own, self._outputs)
            .marked({name: _apart(variant.types[name]) for name in own})
            .items()
        ):
            if kind.overlap and name in read:
                raise ArgumentError(
                    f"the gradient needs {name}, which shares memory with an output",
                    hint=f"pass a copy of {name} that was made before the forward call",
                )


def _check_names(kernel: str, names: Sequence[str], tensors: Sequence[str]) -> None:
    hint = f"name one or more of {', '.join(tensors)}"
    if not names:
        raise ArgumentError("grad needs the tensors whose gradients it is to give", hint=hint)
    for name in names:
        if name not in tensors:
            raise ArgumentError(f"{kernel} has no tensor {name!r}", hint=hint)
        if names.count(name) > 1:
            raise ArgumentError(f"{name} is named twice")


class Origin(NamedTuple):
    """What a backward kernel is derived from."""

    forward: Kernel
    names: tuple[str, ...]
    """The tensors whose gradients it gives."""


def backward_kernel(kernel: Kernel, names: Sequence[str], deterministic: bool) -> Kernel:
    return _derived(kernel, "backward", tuple(names), bool(deterministic))


class Pair(NamedTuple):
    """A forward kernel that also saves statistics, and the backward kernel that takes them."""

    forward: Kernel
    backward: Kernel

    @untraced
    def saving(self, /, *args: Any) -> Saving:
        """What to allocate and to keep, for a call with the kernel's own arguments."""
        source = self.forward._source
        assert isinstance(source, _SavingForward)
        own = source.forward
        return source.saving(Call(own.parameters, own.bind(args, {}), specs=True))


@untraced
def training_pair(kernel: Kernel, names: Sequence[str], deterministic: bool = False) -> Pair:
    names = tuple(names)
    backward = _derived(kernel, "trained", names, bool(deterministic))
    return Pair(_derived(kernel, "saving", names, False, kernel.schedule), backward)


def _derived(
    forward: Kernel,
    kind: str,
    names: tuple[str, ...],
    deterministic: bool,
    schedule: Schedule | None = None,
) -> Kernel:
    """The one kernel of its kind, so that all callers share its traces and plans."""
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError("grad takes the names of parameters", hint='as in grad("x", "weight")')
    source = forward._source
    if (key := (kind, names, deterministic, schedule)) not in source.derived:
        made: Source
        if kind == "saving":
            made = _SavingForward(source, names, _SAVED)
        else:
            made = _Backward(source, names, kind == "trained", deterministic)
        origin = Origin(forward, names) if kind == "backward" else None
        source.derived.setdefault(key, Kernel(made, schedule or Schedule(), Companions(), origin))
    kernel: Kernel = source.derived[key]
    return kernel
