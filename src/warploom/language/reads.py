"""What a trace read from the Python world around it, so that a change can be noticed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, MutableSequence, Set
from functools import partial
from types import BuiltinMethodType, CellType, MethodType, ModuleType
from typing import Any

import numpy as np

from warploom.ir import DType

MISSING: Any = object()

_IMMUTABLE = int | float | str | bytes | None | np.generic | DType


def same(a: Any, b: Any) -> bool:
    """Whether two compile-time values are interchangeable. 1 and 1.0 are not, nor 0.0 and -0.0."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, float | np.floating):
        return float(a).hex() == float(b).hex()
    if isinstance(a, tuple | list):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, np.ndarray):
        return _contents(a) == _contents(b)
    comparable = _IMMUTABLE | MethodType | BuiltinMethodType | np.dtype | range
    return isinstance(a, comparable) and bool(a == b)


class Reads:
    """Reads values from outside the kernel, and keeps a way to read each again."""

    def __init__(self) -> None:
        self._checks: dict[object, tuple[Callable[[], object], object]] = {}
        self._outside: dict[int, object] = {}
        self._seen_whole: set[int] = set()

    def is_current(self) -> bool:
        try:
            for read, value in self._checks.values():
                if (now := read()) is not value and not same(now, value):
                    return False
        except Exception:  # What could be read then cannot be read now.
            return False
        return True

    def adopt(self, value: Any) -> Any:
        """Note that a value belongs to the outside, where it can change after the trace."""
        if not isinstance(value, _IMMUTABLE):
            self._outside[id(value)] = value
        return value

    def is_outside(self, value: object) -> bool:
        return id(value) in self._outside

    def name(self, namespace: dict[str, Any], name: str) -> Any:
        """A global, or `MISSING`."""
        return self._read((id(namespace), "name", name), partial(namespace.get, name, MISSING))

    def cell(self, cell: CellType) -> Any:
        return self._read(id(cell), partial(getattr, cell, "cell_contents"))

    def attribute(self, owner: object, name: str) -> Any:
        """An attribute, or `MISSING`."""
        read = partial(getattr, owner, name, MISSING)
        is_ours = isinstance(owner, ModuleType) and owner.__name__ == "warploom"
        if is_ours or not self.is_outside(owner):
            return read()
        return self._read((id(owner), "attribute", name), read)

    def item(self, container: Any, key: object) -> Any:
        if not self.is_outside(container):
            return container[key]
        identity = (id(container), "item", key if isinstance(key, int | str) else id(key))
        return self._read(identity, partial(operator.getitem, container, key))

    def whole(self, value: object) -> None:
        """Note that everything in a container may matter, at any depth."""
        if not self.is_outside(value) or id(value) in self._seen_whole:
            return
        self._seen_whole.add(id(value))
        if isinstance(value, tuple | MutableSequence | Mapping | Set | np.ndarray):
            contents = _contents(value)
            if not isinstance(value, tuple):
                self._checks[id(value), "whole"] = partial(_contents, value), contents
            for part in () if isinstance(value, np.ndarray) else contents:
                self.whole(self.adopt(part))

    def _read(self, key: object, read: Callable[[], object]) -> Any:
        value = read()
        self._checks.setdefault(key, (read, value))
        return self.adopt(value)


def _contents(container: Any) -> tuple[object, ...]:
    if isinstance(container, np.ndarray):
        return container.dtype, container.shape, container.tobytes()
    if isinstance(container, Mapping):
        return (*container, *container.values())
    return tuple(container)
