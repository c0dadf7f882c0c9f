"""Variables: where a name is found, and which ones a piece of code changed."""

from __future__ import annotations

import builtins
import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from warploom.errors import Location
from warploom.language import operations
from warploom.language.reads import MISSING, Reads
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
        if value is MISSING:
            known = [known for scope in self.chain() for known in scope.variables]
            known += [*free_names, *function.__globals__, *dir(builtins)]
            is_operation = inspect.isfunction(getattr(operations, name, None))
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


_REASSIGNED_AND_CHANGED = Unavailable(
    "names a list or dict that one run-time loop or branch both changes in place and reassigns",
    "either assign its items, or build a new one",
)


class Slot:
    """A variable, or an item of a list or dict."""

    def __init__(self, container: Any, key: object) -> None:
        self.container, self.key = container, key

    def __hash__(self) -> int:
        return hash((id(self.container), self.key))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Slot) and self.container is other.container and self.key == other.key
        )

    def get(self) -> Any:
        container = self.container
        return (
            container.get(self.key, MISSING) if isinstance(container, dict) else container[self.key]
        )

    def set(self, value: object) -> None:
        self.container[self.key] = value


class Snapshot:
    """The contents of every variable, list and dict that code in a scope can change."""

    def __init__(self, scope: Scope, reads: Reads) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}
        pending: list[object] = [outer.variables for outer in scope.chain()]
        while pending:
            item = pending.pop()
            if id(item) in self._saved or reads.is_outside(item):
                continue
            if isinstance(item, list | dict):
                self._saved[id(item)] = item, item.copy()
            if isinstance(item, Helper):
                pending += [outer.variables for outer in item.scope.chain()]
            pending += _items(item)

    def changes(self) -> dict[Slot, Any]:
        """The slots that hold something else now, with what they hold."""
        found, previous = {}, {}
        for container, saved in self._saved.values():
            if isinstance(container, list) and len(container) != len(saved):
                refuse(
                    "a list cannot change its length in a run-time loop or branch",
                    "make it at its full length first, or unroll with `for i in tuple(range(n))`",
                )
            for key in saved | container if isinstance(saved, dict) else range(len(saved)):
                slot, old = Slot(container, key), Slot(saved, key).get()
                if slot.get() is not old:
                    found[slot], previous[slot] = slot.get(), old
        # Merging compares containers by their contents, so it cannot follow one that changes too.
        changed = {id(slot.container) for slot in found}
        for slot, value in found.items():
            if any(id(part) in changed for part in _containers((value, previous[slot]))):
                found[slot] = _REASSIGNED_AND_CHANGED
        return found

    def restore(self) -> None:
        for container, saved in self._saved.values():
            if isinstance(container, list):
                container[:] = saved
            else:
                container.clear()
                container.update(saved)


def _items(thing: object) -> Iterable[object]:
    if isinstance(thing, dict):
        return thing.values()
    return thing if isinstance(thing, tuple | list) else ()


def _containers(thing: object) -> Iterator[object]:
    """The lists and dicts within something, at any depth."""
    if isinstance(thing, list | dict):
        yield thing
    for item in _items(thing):
        yield from _containers(item)
