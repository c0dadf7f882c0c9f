"""What an op's class says about its fields, in the form that the parser and verifier use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, fields
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from warploom.ir.core import Block, Index, Kind, Op, Value
from warploom.ir.dtypes import DTYPES, DType, bool_
from warploom.ir.ops.collectives import Monoid
from warploom.ir.types import Handle, Shared, Tensor, Tile, Type

KINDS: dict[Kind, Callable[[Type], bool]] = {
    "any": lambda type_: True,
    "tile": lambda type_: type(type_) is Tile,
    "scalar": lambda type_: type(type_) is Tile and not type_.axes,
    "mask": lambda type_: type(type_) is Tile and type_.dtype == bool_,
    "tensor": lambda type_: type(type_) is Tensor,
    "shared": lambda type_: type(type_) is Shared,
    "matrix": lambda type_: type(type_) in (Tile, Shared),
    "pipeline": lambda type_: type_ == Handle("pipeline"),
    "tensor_map": lambda type_: type_ == Handle("tensor_map"),
    "variable": lambda type_: type_ == Handle("variable"),
}
"""Whether a type is of a kind."""

_NOUNS = {
    bool: "true or false",
    int: "an integer",
    float: "a float",
    str: "a name",
    NoneType: "none",
    Block: "a block",
    Monoid: "a monoid",
}


class Form(NamedTuple):
    """What a field may hold."""

    noun: str
    """Its description in an error message."""
    fits: Callable[[Any], bool]
    convert: Callable[[Any], Any] | None = None
    """Turns a literal into the field's own class, where text does not tell the two apart."""


class Field(NamedTuple):
    name: str
    form: Form


class Declaration(NamedTuple):
    """An op's fields, by how they are written."""

    positional: tuple[Field, ...]
    named: dict[str, Field]
    blocks: tuple[str, ...]
    fields: tuple[Field, ...]
    """All of them, blocks too."""


_DECLARATIONS: dict[type[Op], Declaration] = {}


def declaration(kind: type[Op]) -> Declaration:
    """An op class's declaration, which is read on first use."""
    if kind not in _DECLARATIONS:
        _DECLARATIONS[kind] = _declaration(kind)
    return _DECLARATIONS[kind]


def _declaration(kind: type[Op]) -> Declaration:
    annotations = get_type_hints(kind, include_extras=True)
    declared: Any = kind
    every = tuple(Field(name, _form(annotations[name])) for name in kind.field_names)
    blocks = tuple(name for name in kind.field_names if annotations[name] is Block)
    optional = {field.name for field in fields(declared) if field.default is not MISSING}
    positional = tuple(field for field in every if field.name not in {*optional, *blocks})
    named = {field.name: field for field in every if field.name in optional}
    return Declaration(positional, named, blocks, every)


def kind_noun(kind: Kind) -> str:
    special = {"any": "a value", "shared": "a shared buffer", "matrix": "a tile or a shared buffer"}
    return special.get(kind, "a bool tile" if kind == "mask" else f"a {kind}")


def _form(annotation: Any) -> Form:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _operand(parts[1])
    if origin is Literal:
        noun = f"one of {', '.join(map(str, parts))}"
        return Form(noun, lambda item: type(item) is type(parts[0]) and item in parts)
    if origin in (Union, UnionType):
        return _either([_form(part) for part in parts])
    if origin is tuple:
        if parts[-1] is ... and get_origin(parts[0]) is Annotated:
            return _operands(_form(parts[0]))
        return _list(_form(parts[0])) if parts[-1] is ... else _record(list(map(_form, parts)))
    if annotation is Value:
        return _operand("any")
    if annotation is Index:
        return _index()
    if annotation is DType:
        return Form("a dtype", lambda item: type(item) is DType, _dtype)
    if annotation in _NOUNS:
        return Form(_NOUNS[annotation], lambda item: type(item) is annotation)
    if hasattr(annotation, "_fields"):
        return _record(list(map(_form, get_type_hints(annotation).values())), annotation._make)
    raise TypeError(f"IR text has no spelling for a field of type {annotation}")


def _operand(kind: Kind) -> Form:
    accepts = KINDS[kind]
    return Form(kind_noun(kind), lambda item: type(item) is Value and accepts(item.type))


def _operands(form: Form) -> Form:
    """A list of one operand needs no brackets."""
    return _list(form)._replace(convert=lambda item: (item,) if type(item) is Value else item)


def _dtype(item: Any) -> Any:
    return DTYPES.get(item, item) if type(item) is str else item


def _index() -> Form:
    parts = _record([_operand("tile"), _form(tuple[tuple[str, int], ...])])
    return Form(
        "an index such as %origin + 2*axis",
        lambda item: type(item) is Index and parts.fits(item),
        lambda item: Index(item) if type(item) is Value else item,
    )


def _converted(form: Form, item: Any) -> Any:
    return form.convert(item) if form.convert else item


def _either(forms: list[Form]) -> Form:
    def fits(item: Any) -> bool:
        return any(form.fits(item) for form in forms)

    def convert(item: Any) -> Any:
        return next(filter(fits, (_converted(form, item) for form in forms)), item)

    noun = " or ".join(form.noun for form in forms)
    return Form(noun, fits, convert if any(form.convert for form in forms) else None)


def _list(form: Form) -> Form:
    def convert(item: Any) -> Any:
        return tuple([_converted(form, part) for part in item]) if type(item) is tuple else item

    return Form(
        f"a list in which each item is {form.noun}",
        lambda item: type(item) is tuple and all(map(form.fits, item)),
        convert if form.convert else None,
    )


def _record(forms: list[Form], make: Callable[[Any], Any] = tuple) -> Form:
    def whole(item: Any) -> bool:
        return isinstance(item, tuple) and len(item) == len(forms)

    def fits(item: Any) -> bool:
        return whole(item) and all(form.fits(part) for form, part in zip(forms, item, strict=True))

    def convert(item: Any) -> Any:
        return make(map(_converted, forms, item)) if whole(item) else item

    plain = make is tuple and not any(form.convert for form in forms)
    return Form(f"[{', '.join(form.noun for form in forms)}]", fits, None if plain else convert)
