"""Compiling the library's functions ahead of their calls."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from warploom.errors import ArgumentError
from warploom.jit import Kernel, Spec
from warploom.jit.shortcuts import decision_of
from warploom.runtime.dynamo import untraced
from warploom.targets import Target


@untraced
def precompile(
    function: Callable[..., Any], /, *args: Any, target: Target | str | None = None, **kwargs: Any
) -> int:
    """`Kernel.precompile` for one of the library's functions, with that function's arguments."""
    from warploom.jit import precompile as ahead
    from warploom.jit.size_ranges import SizeRanges

    if not inspect.isfunction(function) or not function.__module__.startswith(f"{__package__}."):
        hint = "pass one such as kernels.gemm; a kernel has its own .precompile"
        raise ArgumentError(f"precompile: {function!r} is no function of the library", hint=hint)
    try:
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise ArgumentError(f"precompile: {function.__name__}: {error}") from None
    if not any(isinstance(value, Spec) for value in arguments.values()):
        hint = "describe an input with wl.spec(shape, dtype)"
        raise ArgumentError(f"precompile: no argument of {function.__name__} is a spec", hint=hint)

    def decide(given: dict[str, Any]) -> tuple[Kernel, Sequence[Any]]:
        _, kernel, values = decision_of(partial(function, **given))
        assert isinstance(kernel, Kernel)
        return kernel, values

    return ahead.precompile(decide, SizeRanges(dict(arguments)), target)
