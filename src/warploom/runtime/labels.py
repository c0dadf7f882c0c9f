"""Names for kernels and other objects, since a graph of PyTorch's can hold only plain values."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Hashable
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from warploom.errors import ArgumentError

_alive: WeakValueDictionary[str, Any] = WeakValueDictionary()
_numbers: defaultdict[str, count[int]] = defaultdict(count)
_kept: dict[str, Any] = {}
_constants: dict[Hashable, str] = {}


def _name_of(function: object) -> str:
    return f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"


def _at_top_level(name: str) -> object:
    module, _, attribute = name.partition(":")
    return getattr(sys.modules.get(module), attribute, None)


def is_lasting(name: str) -> bool:
    """Whether a label means the same in every process: the first of a name at a module's top."""
    return "#" not in name


def label(owner: object, function: object) -> str:
    """A new label for what stands for a function. It does not keep that alive."""
    name = _name_of(function)
    if (number := next(_numbers[name])) or not name.partition(":")[2].isidentifier():
        name = f"{name}#{number}"
    _alive[name] = owner
    return name


def label_of_constant(constant: object, key: Hashable) -> str:
    """A label that keeps a constant alive. Constants with one `key` share it."""
    if key not in _constants:
        name = _name_of(constant)
        name = f"={name}" if _at_top_level(name) is constant else f"={name}#{len(_constants)}"
        while _kept.setdefault(name, constant) is not constant:  # It has been defined again.
            name += "#"
        _constants[key] = name
    return _constants[key]


def absent(name: str) -> ArgumentError:
    return ArgumentError(
        f"a graph needs {name.partition('#')[0].lstrip('=')}, which this process does not have",
        hint="import its module first; a saved graph can name only a custom_op, or a kernel as it "
        "is defined at a module's top level, with plain constants",
    )


def kept(name: str) -> Any:
    """What has a label. It stays alive from now on, as a graph may run at any time."""
    if name not in _kept:
        found = _at_top_level(name[1:]) if name.startswith("=") else _alive.get(name)
        if found is None:
            raise absent(name)
        _kept[name] = found
    return _kept[name]
