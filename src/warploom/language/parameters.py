"""A kernel's parameters, as its annotations declare them."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from types import FunctionType, NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Any,
    ForwardRef,
    Literal,
    NamedTuple,
    TypeAlias,
    Union,
    get_args,
    get_origin,
)

from warploom.errors import KernelError, Location
from warploom.language import tensors
from warploom.language.source import remember
from warploom.language.tiles import describe

if TYPE_CHECKING:
    # A kernel's body is checked against our class, and its caller may pass any array.
    Tensor: TypeAlias = Union[tensors.Tensor, Any]  # noqa: UP007 (Jedi sees nothing through `|`.)
    Const: TypeAlias = Any
else:
    Tensor = tensors.Tensor

    class Const:
        """Marks a parameter that is known at compile time. Each value gets code of its own."""


Kind = Literal["tensor", "int", "float", "const"]

_KINDS: dict[Any, Kind] = {
    Tensor: "tensor",
    int: "int",
    float: "float",
    Const: "const",
    bool: "const",
}


class Parameter(NamedTuple):
    name: str
    kind: Kind
    default: Any = inspect.Parameter.empty


class Flag(Parameter):
    """A constant that must be a bool."""


class OptionalTensor(Parameter):
    """A tensor that may be None."""


def as_given(parameter: Parameter, argument: object) -> Parameter:
    """A parameter as one call has it: an optional tensor that is None is a constant."""
    is_absent = argument is None and isinstance(parameter, OptionalTensor)
    return Parameter(parameter.name, "const", parameter.default) if is_absent else parameter


def signature(function: Callable[..., object]) -> tuple[Parameter, ...]:
    """The parameters of a function that is meant to be a kernel."""
    function = as_function(function)
    remember(function)
    place = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
    parameters = []
    for name, declared in inspect.signature(function, follow_wrapped=False).parameters.items():
        subject = f"the parameter {name} of {function.__name__}"
        if declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
            raise KernelError(f"{subject} cannot be starred", place, "name each parameter")
        match _alternatives(declared.annotation, function.__globals__):
            case [meant] if any(meant is known for known in _KINDS):
                kind = Flag if meant is bool else Parameter
                parameters.append(kind(name, _KINDS[meant], declared.default))
            case [one, None] | [None, one] if one is Tensor:
                parameters.append(OptionalTensor(name, "tensor", declared.default))
            case _:
                is_missing = declared.annotation is declared.empty
                problem = "no annotation" if is_missing else f"the annotation {declared.annotation}"
                hint = "annotate it as wl.Tensor, wl.Tensor | None, int, float or wl.Const"
                raise KernelError(f"{subject} has {problem}", place, hint)
    return tuple(parameters)


def as_function(function: object) -> FunctionType:
    if not isinstance(function, FunctionType):
        raise KernelError(
            f"a kernel must be a Python function, not {describe(function)}",
            hint="put @wl.kernel directly above a def",
        )
    return function


def _alternatives(annotation: object, namespace: dict[str, Any]) -> list[Any]:
    """The members of a union, or else the one thing that an annotation names."""
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        with suppress(SyntaxError):
            annotation = ast.parse(annotation, mode="eval").body
    parts: Sequence[object]
    match annotation:
        case ast.BinOp(left, ast.BitOr(), right):
            parts = left, right
        case ast.Subscript(generic, inner) if ast.unparse(generic).endswith("Optional"):
            parts = inner, None
        case ast.Subscript(generic, ast.Tuple(items)) if ast.unparse(generic).endswith("Union"):
            parts = items
        case ast.Constant(value):
            parts = [value]
        case ast.Name() | ast.Attribute():
            named = _named(ast.unparse(annotation).split("."), namespace)
            if isinstance(named, str):
                return [named]
            parts = [named]
        case _ if get_origin(annotation) in (Union, UnionType):
            parts = get_args(annotation)
        case _:
            return [None if annotation is NoneType else annotation]
    return [found for part in parts for found in _alternatives(part, namespace)]


def _named(path: list[str], namespace: dict[str, Any]) -> object:
    """What a dotted name stands for, or else its last part."""
    if path[0] not in namespace:  # A builtin, or an import inside an enclosing function.
        return next((known for known in _KINDS if known.__name__ == path[-1]), path[-1])
    return reduce(lambda owner, name: getattr(owner, name, name), path[1:], namespace[path[0]])
