"""The registered syntaxes, and the directives that choose among them.

A master parser divides lines into statements. An instruction parser settles how operands are spelt.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from warploom.sass.errors import AssemblyError, Refusal
from warploom.sass.source import spellings
from warploom.sass.source.listings import ListingParser
from warploom.sass.source.statements import (
    Comments,
    MasterParser,
    Statement,
    asfermi_statements,
    lines,
)

T = TypeVar("T")
InstructionParser = Callable[[str, bool], str]
"""Takes an instruction, and whether the target is Fermi."""

MASTER_PARSERS: dict[str, Callable[[], MasterParser]] = {
    "asfermi": lambda: asfermi_statements,
    "nvidia": ListingParser,
}
INSTRUCTION_PARSERS: dict[str, InstructionParser] = {
    "asfermi": spellings.from_asfermi,
    "nvidia": spellings.from_nvidia,
}


def choose(registry: Mapping[str, T], name: str) -> T:
    if name.lower() not in registry:
        raise Refusal(f"there is no parser {name!r}", f"use {' or '.join(registry)}", name)
    return registry[name.lower()]


def read_statements(source: str, file: str, syntax: str) -> Iterator[Statement]:
    """`syntax` names the master parser to start with."""
    comments, parser = Comments(), choose(MASTER_PARSERS, syntax)()
    for line, location in lines(source, file):
        for statement in parser(line, location, comments):
            if statement.text[0] != "!" or statement.text[:16].lower() != "!setmasterparser":
                yield statement
                continue
            if isinstance(parser, ListingParser):
                yield from parser.finish(location)
            try:
                parser = choose(MASTER_PARSERS, statement.text[16:].strip())()
            except Refusal as refusal:
                raise statement.error(refusal) from None
    if source and isinstance(parser, ListingParser):
        yield from parser.finish(location)
    if comments.opened:
        raise AssemblyError("this comment never ends", comments.opened, "close it with */")
