"""The contents of string tables, symbol tables, relocation sections and notes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from struct import Struct
from typing import Any, NamedTuple

from warploom.elf.model import Elf, ElfError, Kind, Section

MAX_NAME_BYTES = 2**16
MAX_ENTRIES = 2**20
"""In one section."""
MAX_SHARING = 8
"""Names and sections may overlap, but not come to more than this many times what holds them."""

_STRING = re.compile(rb"(?<=\0)[^\0]++(?=\0)")
_SYMBOL = {32: Struct("<IIIBBH"), 64: Struct("<IBBHQQ")}
_RELOCATION = {
    (32, False): Struct("<II"),
    (32, True): Struct("<IIi"),
    (64, False): Struct("<QQ"),
    (64, True): Struct("<QQq"),
}
_SYMBOL_SHIFT = {32: 8, 64: 32}
_NOTE = Struct("<III")


class Strings:
    """A string table that only grows, so that offsets into it stay right."""

    def __init__(self, data: bytes = b"") -> None:
        self._data = bytearray(data or b"\0")

    @property
    def data(self) -> bytes:
        return bytes(self._data)

    @cached_property
    def _offsets(self) -> dict[bytes, int]:
        offsets = {b"": 0}
        for found in _STRING.finditer(self.data):
            offsets.setdefault(found[0], found.start())
        return offsets

    def add(self, text: str) -> int:
        """The offset of a string, which is appended unless it is there."""
        try:
            wanted = text.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            raise ElfError(f"the name {text!a} is not valid Unicode") from None
        if wanted not in self._offsets:
            self._data += b"\0" * bool(self._data[-1])
            self._offsets[wanted] = len(self._data)
            self._data += wanted + b"\0"
        return self._offsets[wanted]

    def at(self, offset: int) -> str:
        end = self._data.find(b"\0", offset, offset + MAX_NAME_BYTES)
        if end < 0:
            raise ElfError(
                f"the name at offset {offset} does not end within its string table, "
                f"or within the limit of {MAX_NAME_BYTES:,} bytes"
            )
        return self._data[offset:end].decode(errors="surrogateescape")


class Symbol(NamedTuple):
    name: str = ""
    value: int = 0
    size: int = 0
    info: int = 0
    """Binding times 16 plus type: 0x03 names a section, 0x11 a global object, 0x12 a function."""
    other: int = 0
    section: int = 0


class Relocation(NamedTuple):
    offset: int
    symbol: int
    kind: int
    addend: int = 0


class Note(NamedTuple):
    owner: str
    kind: int
    data: bytes


def read_symbols(file: Elf, table: Section) -> list[Symbol]:
    """The entries of a symbol table, the null symbol included."""
    if table.link >= len(file.sections):
        raise ElfError(f"{table.name} takes its names from section {table.link}, which is missing")
    strings, symbols = Strings(file.sections[table.link].data), []
    room = MAX_SHARING * (len(table.data) + len(strings.data))
    for fields in _records(table, _SYMBOL[file.bits]):
        if file.bits == 32:
            name, value, size, info, other, section = fields
        else:
            name, info, other, section, value, size = fields
        symbols.append(Symbol(strings.at(name), value, size, info, other, section))
        if (room := room - len(symbols[-1].name)) < 0:
            raise ElfError(f"the names of {table.name} overlap more than {MAX_SHARING} times over")
    return symbols


def pack_symbols(symbols: Iterable[Symbol], strings: Strings, bits: int = 64) -> bytes:
    """A symbol table's data. The names are added to `strings`."""
    pack = _SYMBOL[bits].pack
    return b"".join(
        pack(strings.add(name), value, size, info, other, section)
        if bits == 32
        else pack(strings.add(name), info, other, section, value, size)
        for name, value, size, info, other, section in symbols
    )


def read_relocations(file: Elf, section: Section) -> list[Relocation]:
    """The entries of a `REL` or `RELA` section."""
    shape, shift = _RELOCATION[file.bits, section.kind != Kind.REL], _SYMBOL_SHIFT[file.bits]
    return [
        Relocation(offset, info >> shift, info % (1 << shift), *addend)
        for offset, info, *addend in _records(section, shape)
    ]


def pack_relocations(entries: Iterable[Relocation], bits: int = 64, addends: bool = True) -> bytes:
    """The data of a `RELA` section, or without `addends` of a `REL` section."""
    shape, shift = _RELOCATION[bits, addends], _SYMBOL_SHIFT[bits]
    return b"".join(
        shape.pack(offset, symbol << shift | kind, *([addend] if addends else []))
        for offset, symbol, kind, addend in entries
    )


def read_notes(section: Section) -> list[Note]:
    data, place, notes = section.data, 0, []
    while place < len(data):
        start = place + _NOTE.size
        owner_size, size, kind = _NOTE.unpack(data[place:start].ljust(_NOTE.size, b"\xff"))
        body = start + owner_size + -owner_size % 4
        if body + size > len(data):
            raise ElfError(f"the note at byte {place} of {section.name} runs past its end")
        owner = data[start : start + owner_size].rstrip(b"\0").decode(errors="replace")
        notes.append(Note(owner, kind, data[body : body + size]))
        place = body + size + -size % 4
    return notes


def pack_notes(notes: Iterable[Note]) -> bytes:
    parts = []
    for owner, kind, data in notes:
        name = owner.encode() + b"\0"
        parts += [_NOTE.pack(len(name), len(data), kind), name, data]
    return b"".join(part + bytes(-len(part) % 4) for part in parts)


def _records(section: Section, shape: Struct) -> Iterator[tuple[Any, ...]]:
    if len(section.data) % shape.size:
        raise ElfError(f"{section.name} is no whole number of entries of {shape.size} bytes")
    if len(section.data) > MAX_ENTRIES * shape.size:
        raise ElfError(f"{section.name} exceeds the limit of {MAX_ENTRIES:,} entries")
    return shape.iter_unpack(section.data)
