"""The arguments of one call: bound to parameters, checked, and turned into views and numbers."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from warploom.errors import ArgumentError
from warploom.ir import DType, host
from warploom.ir.arithmetic import Number
from warploom.ir.dtypes import bfloat16, int64
from warploom.jit.facts import normalised
from warploom.language import Parameter
from warploom.language.parameters import as_given
from warploom.runtime import View, frameworks
from warploom.runtime.arrays import as_dtype, row_major
from warploom.runtime.dynamo import untraced

_NO_DEFAULT = inspect.Parameter.empty
_SPEC_SPACING = 1 << 128
"""Specs get addresses this far apart, so that they overlap nothing."""


@dataclass(frozen=True)
class Spec:
    """A stand-in for an aligned array that shares memory with no other."""

    shape: tuple[int | range, ...]
    dtype: DType
    strides: tuple[int | range, ...] | None
    """None for a contiguous array whose strides depend on its ranges."""

    def view(self, name: str, number: int = 1) -> View:
        """Views of different numbers lie far apart. `name` is for the error."""
        shape = tuple(x for x in self.shape if isinstance(x, int))
        strides = tuple(x for x in self.strides or () if isinstance(x, int))
        if (shape, strides) != (self.shape, self.strides):
            hint = "give it one size, or pass it to precompile"
            raise ArgumentError(f"{name} is a spec with a range of sizes", hint=hint)
        return View(number * _SPEC_SPACING, shape, strides, self.dtype, None)


@untraced
def spec(
    shape: Iterable[int | range] | int,
    dtype: object,
    strides: Iterable[int | range] | int | None = None,
) -> Spec:
    """A stand-in for an array in `Kernel.compile` and `Kernel.precompile`.

    The dtype may be Warploom's, NumPy's, PyTorch's or a name. The strides count elements, as
    PyTorch's do. Without them it is contiguous. For `precompile`, a size or a stride may be a
    `range`, and one `range` object stands for one number wherever it appears.
    """
    sizes = _integers("shape", shape)
    if not all(0 <= size <= int64.bounds[1] for size in _extremes(sizes)):
        raise ArgumentError(f"the shape {sizes} has a size below 0 or beyond int64")
    if strides is None:
        fixed = tuple(size for size in sizes if isinstance(size, int))
        contiguous = row_major(fixed) if fixed == sizes else None
        return Spec(sizes, as_dtype(dtype, "the spec"), contiguous)
    steps = _integers("list of strides", strides)
    if len(steps) != len(sizes):
        raise ArgumentError(f"the shape {sizes} needs {len(sizes)} strides, not {len(steps)}")
    if not all(abs(step) <= int64.bounds[1] for step in _extremes(steps)):
        raise ArgumentError(f"one of the strides {steps} is beyond int64")
    return Spec(sizes, as_dtype(dtype, "the spec"), steps)


def _integers(what: str, given: Iterable[int | range] | int) -> tuple[int | range, ...]:
    try:
        items = [given] if isinstance(given, range) or not isinstance(given, Iterable) else given
        return tuple(x if isinstance(x, range) else operator.index(x) for x in items)
    except TypeError:
        raise ArgumentError(f"the {what} {given!r} is not made of integers") from None


def _extremes(numbers: Iterable[int | range]) -> Iterator[int]:
    for each in numbers:
        yield from (*each[:1], *each[-1:]) if isinstance(each, range) else (each,)


def bind(
    kernel: str, parameters: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, ...]:
    """One value for each parameter, by Python's rules."""
    values, unused, missing = list(args), dict(kwargs), None
    for name, _, default in parameters[len(args) :]:
        values.append(value := unused.pop(name, default))
        if value is _NO_DEFAULT:
            missing = missing or name
    if len(values) == len(parameters) and not unused and not missing:
        return tuple(values)

    names = [parameter.name for parameter in parameters]
    if len(args) > len(names):
        problem = f"takes {len(names)} arguments, but got {len(args)}"
    elif extra := next(iter(unused), None):
        problem = f"got two values for {extra}" if extra in names else f"has no parameter {extra}"
    else:
        problem = f"got no value for {missing}"
    raise ArgumentError(f"{kernel}({', '.join(names)}) {problem}")


def exact_key(value: Any) -> Hashable:
    """A key that tells 1, 1.0 and True apart, and 0.0 and -0.0, inside containers too."""
    kind: Any = type(value)
    if kind is int or kind is bool or kind is str:
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)
    if isinstance(value, tuple):
        return kind, tuple(map(exact_key, value))
    if isinstance(value, frozenset):
        return kind, frozenset(map(exact_key, value))
    if dataclasses.is_dataclass(kind) and kind is not DType:
        fields = (getattr(value, each.name) for each in dataclasses.fields(value) if each.compare)
        return value, tuple(exact_key(item) for item in fields if isinstance(item, Hashable))
    return kind, value


def _integer(name: str, value: object) -> int:
    if not isinstance(value, Integral):
        raise ArgumentError(f"{name} must be an int, not {type(value).__name__}")
    if not int64.bounds[0] <= int(value) <= int64.bounds[1]:
        raise ArgumentError(f"{name} does not fit int64", hint="pass from -2**63 to 2**63 - 1")
    return int(value)


def _real(name: str, value: Any) -> float:
    if not isinstance(value, Real) and type(value) is not bfloat16.numpy.type:
        raise ArgumentError(f"{name} must be a float, not {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(f"{name} does not fit float64") from None


def _constant(name: str, value: object) -> object:
    try:
        hash(value)
    except TypeError:
        raise ArgumentError(
            f"{name} is a Const and must be hashable, but this {type(value).__name__} is not",
            hint="pass a number, a string, a tuple or a function",
        ) from None
    return value


_CHECKS = {"int": _integer, "float": _real, "const": _constant}


class Call:
    """Checked arguments. Specs may stand for arrays only where `specs` allows it."""

    def __init__(
        self, parameters: Sequence[Parameter], args: Sequence[Any], specs: bool = False
    ) -> None:
        self.parameters = list(map(as_given, parameters, args))
        given = {parameter.name: value for parameter, value in zip(parameters, args, strict=True)}
        arrays = {name: given[name] for name in self.named("tensor")}
        for name in (name for name, array in arrays.items() if array is None):
            hint = "to make it optional, annotate it as wl.Tensor | None"
            raise ArgumentError(f"{name} must be an array, not NoneType", hint=hint)
        self.arrays = list(arrays.values())
        real = {name: array for name, array in arrays.items() if not isinstance(array, Spec)}
        found, self.stream = frameworks.views(real)
        self.device = found[0].device if found else None
        views = dict(zip(real, found, strict=True))
        for number, (name, array) in enumerate(arrays.items(), 1):
            if name in real:
                continue
            if not specs:
                hint = "pass an array; a spec only serves to compile"
                raise ArgumentError(f"{name} is a spec, which has no elements", hint=hint)
            views[name] = array.view(name, number)

        self.views = {name: normalised(views[name]) for name in arrays}
        self.values: dict[str, Any] = {
            each.name: self.views[each.name]
            if each.kind == "tensor"
            else _CHECKS[each.kind](each.name, given[each.name])
            for each in self.parameters
        }

    def first(self, count: int) -> Call:
        """The call with only its first parameters."""
        part = copy.copy(self)
        part.parameters = self.parameters[:count]
        part.values = {x.name: self.values[x.name] for x in part.parameters}
        part.views = {name: self.views[name] for name in part.named("tensor")}
        part.arrays = self.arrays[: len(part.views)]
        return part

    def named(self, *kinds: str) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.kind in kinds]

    @property
    def addresses(self) -> list[int]:
        return [view.address for view in self.views.values()]

    @property
    def floats(self) -> list[float]:
        return [self.values[name] for name in self.named("float")]

    @property
    def constants(self) -> dict[str, Hashable]:
        return {name: exact_key(self.values[name]) for name in self.named("const")}

    @property
    def sizes(self) -> dict[str, tuple[int, ...] | int]:
        """Each tensor's shape and each int's value."""
        shapes = {name: view.shape for name, view in self.views.items()}
        return shapes | {name: self.values[name] for name in self.named("int")}

    @property
    def runtime_values(self) -> list[View | Number]:
        """One value for each argument of the program."""
        return [self.values[name] for name in self.named("tensor", "int", "float")]

    @property
    def host_values(self) -> list[host.Strided | Number]:
        return [
            host.Strided(value.shape, value.strides) if isinstance(value, View) else value
            for value in self.runtime_values
        ]

    @property
    def key(self) -> Hashable:
        """All that a plan depends on but the overlaps."""
        layouts = tuple(
            (view.shape, view.strides, view.dtype, view.read_only, view.address % 16)
            for view in self.views.values()
        )
        exact = tuple(exact_key(self.values[name]) for name in self.named("int", "const"))
        return self.device, tuple(self.views), layouts, exact

    def pinned(self, name: str, dimension: int | None) -> int:
        """An int, or one size of a tensor."""
        return int(self.values[name] if dimension is None else self.views[name].shape[dimension])

    def check_outputs(self, outputs: Iterable[str]) -> None:
        for name in outputs:
            view = self.views[name]
            if view.read_only and 0 not in view.shape:
                raise ArgumentError(
                    f"the kernel writes to {name}, which is read-only",
                    hint="pass an array that may change, or a new one from runtime.empty_like",
                )
            if view.overlaps_itself:
                raise ArgumentError(
                    f"the kernel writes to {name}, whose own elements overlap: it has shape "
                    f"{view.shape} and strides {view.strides}",
                    hint="pass an array with memory for each element, not a broadcast one",
                )
