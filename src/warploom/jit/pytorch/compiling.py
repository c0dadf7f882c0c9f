"""What `torch.compile` traces in place of a call: one node, which is traced again without Dynamo.

Dynamo reads the public functions here, and puts the private ones in its graph unread. It learns
that a tensor has gained a history only from a write that it sees, so those copies are made here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from types import FunctionType
from typing import Any

import torch
from torch.fx.node import has_side_effect

from warploom.ir.dtypes import DTYPES, DType
from warploom.jit.arguments import exact_key
from warploom.jit.dispatch import Dispatcher
from warploom.jit.pytorch import functional
from warploom.jit.pytorch.forms import settled, share_memory
from warploom.runtime import labels
from warploom.runtime.dynamo import uncompiled, untraced

_PLAIN = torch.Tensor, bool, int, float, str, torch.dtype
_DTYPE, _CONSTANT, _NAMED = "warploom dtype", "warploom constant", "warploom named tuple"


def call(kernel: Dispatcher, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    given = [*args, *kwargs.values()]
    found = _kernel(kernel._label, tuple(kwargs), *[_packed(x) for x in given])
    for tensor, contents in zip(given, found):  # noqa: B905 (Dynamo would check it at length.)
        if contents is not None:
            tensor.copy_(contents)


def call_library(label: str, args: Sequence[Any], out: int) -> Any:
    result = call_function(label, args, {}, [out], torch.empty_like)
    return result if args[out] is None else args[out]


def call_function(
    label: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    written: Sequence[int | str],
    scratch: Callable[[torch.Tensor], torch.Tensor],
) -> Any:
    """Call a function that may write the arguments with some places or names.

    Where a gradient is wanted it writes tensors from `scratch`, which are then copied.
    """
    given = [*args, *kwargs.values()]
    keys, passed, copied = [*range(len(args)), *kwargs], [_packed(x) for x in given], []
    wanted = torch.is_grad_enabled() and _requires_grad(tuple(given))
    for place, key in enumerate(keys if wanted else []):
        if key in written and isinstance(given[place], torch.Tensor):
            passed[place] = scratch(given[place])
            copied.append(place)
    result = _function(label, tuple(kwargs), [given[place] for place in copied], *passed)
    for place in copied:
        given[place].copy_(passed[place])
    return result


def _requires_grad(value: Any) -> bool:
    if type(value) is tuple:
        return any(_requires_grad(x) for x in value)
    return isinstance(value, torch.Tensor) and value.requires_grad


def _packed(value: Any) -> Any:
    """An argument as a graph can hold it."""
    if value is None or isinstance(value, _PLAIN):
        return value
    if type(value) is tuple:
        return tuple([_packed(x) for x in value])
    if isinstance(value, DType):
        return _DTYPE, value.name
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return _NAMED, (_label_of(type(value)), _packed(tuple(value)))
    if isinstance(value, (FunctionType, Enum)):
        return _CONSTANT, _label_of(value)
    return _outside_the_graph(value)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _label_of(constant: object) -> str:
    return labels.label_of_constant(constant, exact_key(constant))


@untraced
def _outside_the_graph(value: Any) -> Any:
    """The graph breaks here, so that the whole call runs as plain Python."""
    return value


def _unpacked(value: Any) -> Any:
    if type(value) is not tuple:
        return value
    mark = value[0] if len(value) == 2 and type(value[0]) is str else ""
    if mark == _NAMED:
        return labels.kept(value[1][0])._make(map(settled, _unpacked(value[1][1])))
    if mark in (_DTYPE, _CONSTANT):
        return DTYPES[value[1]] if mark == _DTYPE else labels.kept(value[1])
    return tuple(map(_unpacked, value))


def _arguments(keywords: Sequence[str], packed: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    given, count = [*map(_unpacked, packed)], len(packed) - len(keywords)
    return given[:count], dict(zip(keywords, given[count:], strict=True))


def _node(function: Callable[..., Any]) -> Any:
    return has_side_effect(torch.compiler.allow_in_graph(uncompiled(function)))


@_node
def _kernel(label: str, keywords: Sequence[str], *packed: Any) -> list[torch.Tensor | None]:
    """For each argument, the contents that it has yet to be given, if any."""
    kernel = labels.kept(label)
    changes = functional.changes(kernel, kernel._bind(*_arguments(keywords, packed)))
    found = {id(tensor): contents for tensor, contents in changes}
    return [found.pop(id(x), None) for x in packed]


@_node
def _function(label: str, keywords: Sequence[str], doomed: Sequence[Any], *packed: Any) -> Any:
    """The tensors in `doomed` are written afterwards, so autograd must save nothing of them."""

    def safe(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(safe, value))
        is_doomed = isinstance(value, torch.Tensor) and any(share_memory(value, x) for x in doomed)
        return value.clone() if is_doomed else value

    args, kwargs = _arguments(keywords, safe(packed))
    return labels.kept(label)(*args, **kwargs)
