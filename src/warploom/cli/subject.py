"""The kernel that a command names, with the arguments that its `inputs` function makes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warploom.cli import user_code
from warploom.cli.options import read_dtype, read_schedule, read_shape
from warploom.errors import ArgumentError, KernelError
from warploom.ir import DType
from warploom.jit import Kernel
from warploom.kernels.catalog import KERNELS


@dataclass(frozen=True)
class Subject:
    name: str
    kernel: Kernel
    dtype: DType
    sizes: dict[str, Any]
    """Those that were given, and the defaults of the rest."""
    arguments: tuple[Any, ...]

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        return f"{self.name}({sizes}) in {self.dtype}"

    def summary(self) -> dict[str, object]:
        shape = {name: x if isinstance(x, int) else str(x) for name, x in self.sizes.items()}
        return {"kernel": self.name, "dtype": self.dtype.name, "shape": shape}


def load_subject(kernel: str, shape: str, dtype: str, schedule: str | None) -> Subject:
    """From the text of the `KERNEL` argument and of the options that go with it."""
    given, element, chosen = read_shape(shape), read_dtype(dtype), read_schedule(schedule)
    name, found = _find_kernel(kernel)
    if chosen is not None:
        found = found.with_schedule(chosen)
    make = found.make_inputs
    if make is None:
        raise KernelError(
            f"{name} has no function that makes its arguments",
            user_code.place_of(found.function),
            f"put @{name}.inputs on a function (dtype, n=1024) that returns them as a tuple",
        )
    sizes = _sizes(name, make, given)
    keywords = {"dtype": element.numpy} if "dtype" in inspect.signature(make).parameters else {}
    with user_code.running(f"the inputs function of {name}"):
        arguments = make(**keywords, **sizes)
    if not isinstance(arguments, tuple | list):
        problem = f"the inputs function must return a tuple, not {type(arguments).__name__}"
        raise KernelError(problem, user_code.place_of(make), "return all arguments, outputs too")
    return Subject(name, found, element, sizes, tuple(arguments))


def _find_kernel(text: str) -> tuple[str, Kernel]:
    if text in KERNELS:
        return text, KERNELS[text]
    file, _, name = text.rpartition(":")
    if not file or Path(text).is_file():
        if not text.endswith(".py"):
            hint = f"use file.py:name, or one of {', '.join(KERNELS)}"
            raise ArgumentError(f"the library has no kernel {text!r}", hint=hint)
        file, name = text, ""
    found = vars(user_code.load_module(file))
    kernels = {key: item for key, item in found.items() if isinstance(item, Kernel)}
    if name in kernels:
        return name, kernels[name]
    if not name and len(kernels) == 1:
        return kernels.popitem()
    problem = f"{file} has no kernel {name!r}" if name else f"{file} has {len(kernels)} kernels"
    if name in found or not kernels:
        raise ArgumentError(problem, hint="mark the function with @wl.kernel")
    raise ArgumentError(problem, hint=f"use {' or '.join(f'{file}:{key}' for key in kernels)}")


def _sizes(kernel: str, make: Callable[..., Any], given: dict[str, int]) -> dict[str, Any]:
    """A value for each parameter of an `inputs` function but `dtype`."""
    parameters = inspect.signature(make).parameters.values()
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
    sizes = defaults | given
    if missing := [name for name, size in sizes.items() if size is inspect.Parameter.empty]:
        hint = f"add --shape {','.join(f'{name}=256' for name in missing)}"
        raise ArgumentError(f"{kernel} has no default for {', '.join(missing)}", hint=hint)
    return sizes
