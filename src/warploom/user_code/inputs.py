"""The arguments that a kernel's `inputs` function makes, from a shape and a dtype in text."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from warploom.errors import ArgumentError, KernelError
from warploom.ir.dtypes import DTYPES, DType
from warploom.user_code.scripts import place_of


class HasInputs(Protocol):
    """What is needed of a `Kernel`."""

    __name__: str

    @property
    def function(self) -> Callable[..., Any]: ...
    @property
    def make_inputs(self) -> Callable[..., Any] | None: ...


def read_shape(text: str) -> dict[str, int]:
    """Such as `m=512,n=512`. Spaces may stand beside the signs, or for the commas."""
    sizes: dict[str, int] = {}
    for item in "=".join(map(str.strip, text.split("="))).replace(",", " ").split():
        name, _, number = item.partition("=")
        if not name.isidentifier() or not re.fullmatch(r"[0-9]{1,18}", number):
            hint = "give each size a name and a whole number of 0 or more, as in m=512,n=512"
            raise ArgumentError(f"cannot read {item[:60]!r} as a size", hint=hint)
        if name in sizes:
            raise ArgumentError(f"the shape gives {name} twice")
        sizes[name] = int(number)
    return sizes


def read_names(text: str) -> tuple[str, ...]:
    """Such as `x,weight`. Spaces may stand beside the commas, or for them."""
    return tuple(text.replace(",", " ").split())


def read_dtype(name: str) -> DType:
    if name not in DTYPES:
        raise ArgumentError(f"unknown dtype {name[:60]!r}", hint=f"use one of {', '.join(DTYPES)}")
    return DTYPES[name]


class Inputs:
    """A kernel's `inputs` function, with a value for each of its sizes."""

    def __init__(self, name: str, kernel: HasInputs, given: Mapping[str, int]) -> None:
        if kernel.make_inputs is None:
            if kernel.__name__ != kernel.function.__name__:
                name = kernel.function.__name__  # A backward kernel's follow from its forward's.
            raise KernelError(
                f"{name} has no function that makes its arguments",
                place_of(kernel.function),
                f"put @{name}.inputs on a function (dtype, n=1024) that returns them as a tuple",
            )
        self._make = kernel.make_inputs
        self._parameters = inspect.signature(self._make).parameters
        self.sizes = self._complete(name, given)
        """Those that were given, and the defaults of the rest."""

    def make(self, dtype: DType) -> tuple[Any, ...]:
        """It runs the user's code, which may raise anything."""
        keywords = {"dtype": dtype.numpy} if "dtype" in self._parameters else {}
        arguments = self._make(**keywords, **self.sizes)
        if not isinstance(arguments, tuple | list):
            problem = f"the inputs function must return a tuple, not {type(arguments).__name__}"
            raise KernelError(problem, place_of(self._make), "return all arguments, outputs too")
        return tuple(arguments)

    def _complete(self, kernel: str, given: Mapping[str, int]) -> dict[str, Any]:
        parameters = self._parameters.values()
        defaults = {
            each.name: each.default
            for each in parameters
            if each.name != "dtype" and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        hint = f"its sizes are {', '.join(defaults)}" if defaults else "it has no sizes"
        for name in given:
            if name == "dtype" or (name not in defaults and not takes_any):
                raise ArgumentError(f"{kernel} has no size {name}", hint=hint)
        sizes = {**defaults, **given}
        if missing := [name for name, size in sizes.items() if size is inspect.Parameter.empty]:
            example = ",".join(f"{name}=256" for name in missing)
            hint = f"add --shape {example}, or give that shape in the pad's options"
            raise ArgumentError(f"{kernel} has no default for {', '.join(missing)}", hint=hint)
        return sizes
