"""Merging the values that a variable has on different paths through run-time control flow.

A *form* is a value with a `Varying` wherever the paths disagree. `(0.0, "sum")` and
`(tile, "sum")` merge to the form `(Varying(float32, {m}), "sum")`: only the first item has to
pass through the IR, and the rest stays known at compile time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom import ir
from warploom.ir import Value
from warploom.language.objects import same
from warploom.language.promotion import Element, promote
from warploom.language.tiles import (
    Axis,
    Tile,
    Unavailable,
    axes_of,
    convert,
    describe,
    element_of,
    is_operand,
)
from warploom.language.tracer import active


@dataclass(frozen=True, repr=False)
class Varying:
    element: Element
    axes: frozenset[ir.Axis]

    @staticmethod
    def of(thing: object) -> Varying:
        if isinstance(thing, Varying):
            return thing
        return Varying(element_of(thing), frozenset(axes_of(thing)))

    @property
    def type(self) -> ir.Tile:
        return ir.Tile.of(self.element.dtype, self.axes)

    def __repr__(self) -> str:
        return "a tile" if self.axes else "a number"


class _Conflict(Exception):
    """Two values have no form in common. The arguments are those of `Unavailable`."""


def merge(form: Any, value: Any, place: str) -> Any:
    """The narrowest form that covers both, which is `form` itself if that does.

    `place` names the loop or branch, which must have been left already.
    """
    for side in form, value:
        if isinstance(side, Unavailable):
            return side
    try:
        merged = _merge(form, value, place)
    except _Conflict as conflict:
        return Unavailable(*conflict.args)
    _note_aliases(merged, form)
    _note_aliases(merged, value)
    return merged


def _note_aliases(merged: Any, source: Any) -> None:
    if merged is source or isinstance(merged, Unavailable):
        return
    if isinstance(merged, list | dict | np.ndarray):
        active().aliases.note(merged, source)
    for key in _keys(merged) or ():
        _note_aliases(merged[key], source[key])


def _merge(form: Any, value: Any, place: str) -> Any:
    if same(form, value):
        return form
    if isinstance(form, Unavailable) or isinstance(value, Unavailable):
        return merge(form, value, place)
    are_axes = isinstance(form, Axis) and isinstance(value, Axis)
    if (isinstance(form, Varying) or is_operand(form)) and is_operand(value) and not are_axes:
        return _widened(form, Varying.of(value), place)
    keys = _keys(form)
    if keys is not None and type(form) is type(value) and keys == _keys(value):
        parts = [_merge(form[key], value[key], place) for key in keys]
        unchanged = all(part is form[key] for part, key in zip(parts, keys, strict=True))
        return form if unchanged else _rebuilt(form, parts)
    raise _Conflict(
        f"may be {describe(form)} or {describe(value)}, depending on {place}",
        "only numbers and tiles can change at run time; decide the rest with a wl.Const",
    )


def _widened(form: object, new: Varying, place: str) -> Varying:
    tracer, old = active(), Varying.of(form)
    for axis in sorted(old.axes | new.axes):
        block = tracer.declarations.axes.get(axis.name)
        if block is None or not tracer.is_open(block):
            raise _Conflict(
                f"gets the axis {axis.name} in {place}, and cannot keep it beyond one pass",
                f"reduce over {axis.name} first, as with wl.sum(x, {axis.name})",
            )
    element = old.element if old.element == new.element else promote(old.element, new.element)
    merged = Varying(element, old.axes | new.axes)
    return old if merged == old else merged


def flatten(form: Any, value: Any) -> Iterator[Value]:
    """The parts of a value that vary, converted to the form's types."""
    if isinstance(form, Varying):
        yield active().builder.broadcast(convert(value, form.element.dtype), form.type)
    for key in _keys(form) or ():
        yield from flatten(form[key], value[key])


def types_of(form: Any) -> Iterator[ir.Tile]:
    if isinstance(form, Varying):
        yield form.type
    for key in _keys(form) or ():
        yield from types_of(form[key])


def instantiate(form: Any, values: Iterator[Value], hint: str = "") -> Any:
    """The inverse of `flatten`."""
    if isinstance(form, Varying):
        value = next(values)
        value.hint = value.hint or hint
        return Tile(value, form.element.weak)
    if not any(types_of(form)):
        return form
    made = _rebuilt(form, [instantiate(form[key], values, hint) for key in _keys(form) or ()])
    if not isinstance(made, tuple):
        active().aliases.note(made, form)
    return made


def _keys(thing: object) -> list[Any] | None:
    if isinstance(thing, tuple | list):
        return list(range(len(thing)))
    return list(thing) if isinstance(thing, dict) else None


def _rebuilt(like: Any, parts: Iterable[object]) -> object:
    if isinstance(like, dict):
        return dict(zip(like, parts, strict=True))
    return getattr(like, "_make", type(like))(parts)
