"""Keeping `torch.compile` out of Warploom's own Python, at no cost to a call.

`torch.compiler.disable` needs PyTorch to be imported first, and its wrapper would slow each warm
call. The marks set here do its work on the function itself.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_COMPILER = "torch._dynamo"
_ADVICE = "of Warploom, a graph can hold only calls of kernels and of the library on tensors"
_entries: list[CodeType] = []


def untraced(function: FunctionT) -> FunctionT:
    """Marks a function at which `torch.compile` breaks its graph, to run it as plain Python."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_ADVICE)
    return uncompiled(function)


def traced_as(substitute: Callable[..., Any]) -> Callable[[FunctionT], FunctionT]:
    """Marks a function in whose place `torch.compile` traces another.

    `functools.wraps` would copy the mark, so it is not for a function that users can wrap.
    """

    def mark(function: FunctionT) -> FunctionT:
        vars(function).update(_torchdynamo_inline=substitute)
        return uncompiled(function)

    return mark


def uncompiled(function: FunctionT) -> FunctionT:
    """Marks a function that runs as plain Python, with all that it calls, if it runs at all."""
    _entries.append(function.__code__)
    if _COMPILER in sys.modules:
        _skip(function.__code__)
    return function


def _skip(code: CodeType) -> None:
    """After the break, the function's frame and all below it would each be compiled in turn."""
    try:
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    except (KeyError, AttributeError):
        pass  # These names are not public, and their loss must not stop an import.


class _CompilerWatch:
    """A finder that finds nothing. It hears of the compiler's import if that comes after ours."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == _COMPILER:
            for code in _entries:
                _skip(code)


sys.meta_path.insert(0, _CompilerWatch())
