"""`print` and `assert` of run-time values, and the f-strings that hold them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from warploom import ir
from warploom.ir import Value, ops
from warploom.ir.dtypes import bool_
from warploom.ir.ops.reports import Kind
from warploom.ir.types import labels
from warploom.language.tiles import Tile
from warploom.language.tracer import active, refuse


class Field(NamedTuple):
    tile: Tile
    style: str = ""


class Text(str):
    """An f-string with run-time values in it. As a plain string, it describes them."""

    parts: tuple[str | Field, ...]

    @staticmethod
    def of(parts: Iterable[str | Field]) -> str:
        flat = [x for part in parts for x in (part.parts if isinstance(part, Text) else [part])]
        plain = "".join(str(x.tile) if isinstance(x, Field) else x for x in flat)
        if not any(isinstance(part, Field) for part in flat):
            return plain
        text = Text(plain)
        text.parts = tuple(flat)
        return text


def shown(thing: object, style: str = "") -> str:
    """What `format` gives, with a field for each tile."""
    if isinstance(thing, Tile):
        return Text.of([Field(thing, style)])
    if isinstance(thing, tuple | list) and any(isinstance(shown(x), Text) for x in thing):
        single = "," * (len(thing) == 1)
        brackets = ("[", "]") if isinstance(thing, list) else ("(", f"{single})")
        return Text.of([brackets[0], _joined(thing, ", "), brackets[1]])
    return thing if isinstance(thing, Text) and not style else format(thing, style)


def _joined(things: Iterable[object], separator: str) -> str:
    return Text.of([part for thing in things for part in (separator, shown(thing))][1:])


def print_(*things: object, sep: str = " ", **others: object) -> None:
    if others:
        refuse(f"print in a kernel takes no {next(iter(others))}", "it takes only sep")
    report("print", _joined(things, sep), active().builder.constant(True, bool_))


def report(kind: Kind, text: str, mask: Value) -> None:
    """Give a line for each position where `mask` holds, which starts by naming the position."""
    tracer, parts = active(), text.parts if isinstance(text, Text) else (text,)
    values = [part.tile._read() for part in parts if isinstance(part, Field)]
    tile = ir.Tile.of(bool_, (axis for value in (mask, *values) for axis in value.axes))
    names = [name for name in tracer.declarations.axes if name in tile.sizes]
    names.sort(key=lambda name: any(whole.axis == name for whole in tracer.declarations.wholes))
    place = ", ".join(f"{labels(name)[0]}={{}}" for name in names)
    template = (place and f"[{place}] ") + "".join(map(_spelt, parts))
    values[:0] = [tracer.positions[name]() for name in names]
    mask, *values = (tracer.builder.broadcast(value, tile) for value in (mask, *values))
    op = ops.Report(kind, template, tuple(values), mask)
    if problem := op.check():
        refuse(f"cannot show this: {problem}")
    tracer.builder.emit(op)


def _spelt(part: str | Field) -> str:
    if isinstance(part, Field):
        return f"{{:{part.style}}}" if part.style else "{}"
    return part.replace("{", "{{").replace("}", "}}")
