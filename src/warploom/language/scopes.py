"""Variables, and where a name is found."""

from __future__ import annotations

import builtins
import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from warploom.errors import Location
from warploom.language import operations, reductions
from warploom.language.objects import MISSING
from warploom.language.reads import Reads
from warploom.language.source import Definition, Source
from warploom.language.tiles import Unavailable
from warploom.language.tracer import refuse


@dataclass(eq=False)
class Scope:
    """The variables of one call or comprehension."""

    function: FunctionType
    """The Python function that holds this code, for its cells and globals."""
    source: Source
    parent: Scope | None = None
    caller: Location | None = None
    own_names: frozenset[str] = frozenset()
    variables: dict[str, Any] = field(default_factory=dict)
    is_comprehension: bool = False

    def chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def lookup(self, name: str, reads: Reads) -> Any:
        for scope in self.chain():
            if name in scope.variables:
                if isinstance(value := scope.variables[name], Unavailable):
                    value.refuse(name)
                return value
            if name in scope.own_names:
                refuse(f"{name} is read before it is assigned", "give it a value first")
        function, free_names = self.function, self.function.__code__.co_freevars
        if function.__closure__ and name in free_names:
            return reads.cell(function.__closure__[free_names.index(name)])
        value = reads.name(function.__globals__, name)
        if value is MISSING:
            value = getattr(builtins, name, MISSING)
            if getattr(value, "__module__", None) != "builtins":  # The user has put it there.
                value = reads.name(vars(builtins), name)
        if value is MISSING:
            known = [known for scope in self.chain() for known in scope.variables]
            known += [*free_names, *function.__globals__, *dir(builtins)]
            is_operation = any(
                inspect.isfunction(vars(x).get(name)) for x in (operations, reductions)
            )
            hint = f"did you mean wl.{name}?" if is_operation else nearest(name, known)
            refuse(f"the name {name} is not defined", hint)
        return value


@dataclass(eq=False, repr=False)
class Helper:
    """A function that is inlined where it is called, even by a builtin such as `map`."""

    name: str
    definition: Definition
    signature: inspect.Signature
    scope: Scope
    """The scope that it was defined in."""
    inline: Callable[[Helper, tuple[Any, ...], dict[str, Any]], Any]

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.inline(self, arguments, keywords)

    def __repr__(self) -> str:
        return f"the function {self.name}"


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint with the likeliest spelling, if any is close."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f"did you mean {matches[0]}?" if matches else ""
