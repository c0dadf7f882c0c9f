"""LLVM's object file as a code object (HSACO) that the HIP runtime loads.

That is a shared object with three loaded segments: the notes, symbols and kernel descriptors; the
code; and the dynamic table. The only thing to resolve is how far each descriptor is from its code.
"""

from __future__ import annotations

import struct
from dataclasses import replace

from warploom import elf
from warploom.elf import Flag, Kind, Part, Section, Segment, SegmentKind
from warploom.errors import ToolError

_PAGE = 0x1000
_SHARED_OBJECT = 3
_GLOBAL_BINDING = 1
_RELATIVE_64 = 5
"""`R_AMDGPU_REL64`."""
_READ, _WRITE, _EXECUTE = 4, 2, 1
_SYMBOL_BYTES = 24
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11

_NOTE, _SYMBOLS, _HASH, _STRINGS, _DESCRIPTORS, _CODE, _DYNAMIC = range(1, 8)
"""The numbers of the sections that are loaded."""


def link(relocatable: bytes) -> bytes:
    source = elf.read(relocatable)
    symbols = elf.read_symbols(source, source.section(".symtab"))
    exported = [symbol for symbol in symbols if symbol.info >> 4 == _GLOBAL_BINDING]
    file = _lay_out(source, exported)

    def placed(symbol: elf.Symbol) -> elf.Symbol:
        home = source.sections[symbol.section].name
        if home not in (".text", ".rodata"):
            raise ToolError(f"cannot link the code: it refers to {symbol.name or home}")
        number = file.index(home)
        return symbol._replace(value=file.sections[number].address + symbol.value, section=number)

    table = [elf.Symbol(), *map(placed, exported)]
    file.sections[_SYMBOLS].data = elf.pack_symbols(table, elf.Strings())
    file.sections[_DYNAMIC].data = _dynamic_table(file)
    for section in source.sections:
        if section.kind == Kind.RELA and source.sections[section.info].flags & Flag.ALLOC:
            patched = file.section(source.sections[section.info].name)
            for relocation in elf.read_relocations(source, section):
                _relocate(patched, relocation, placed(symbols[relocation.symbol]))
    return elf.write(file)


def _lay_out(source: elf.Elf, exported: list[elf.Symbol]) -> elf.Elf:
    """The linked file, with every section at its final size and address."""

    def table(name: str, kind: Kind, data: bytes, link: int, entry: int) -> Section:
        return Section(name, kind, data, Flag.ALLOC, link, 0, min(entry, 8) or 1, entry)

    def kept(name: str) -> Section:
        return replace(source.find(name) or Section(name, Kind.PROGBITS, flags=Flag.ALLOC))

    strings, symbols = elf.Strings(), [elf.Symbol(), *exported]
    symbol_data = elf.pack_symbols(symbols, strings)
    file = replace(source, kind=_SHARED_OBJECT, sections=[Section()], order=elf.Elf.order)
    file.add(kept(".note"))
    file.add(replace(table(".dynsym", Kind.DYNSYM, symbol_data, _STRINGS, _SYMBOL_BYTES), info=1))
    file.add(table(".hash", Kind.HASH, _hash_table(symbols), _SYMBOLS, 4))
    file.add(table(".dynstr", Kind.STRTAB, strings.data, 0, 0))
    file.add(kept(".rodata"))
    file.add(kept(".text"))
    file.add(table(".dynamic", Kind.DYNAMIC, _dynamic_table(file), _STRINGS, 16))
    file.sections[_DYNAMIC].flags |= Flag.WRITE
    file.add(Section(".shstrtab", Kind.STRTAB, alignment=1))

    front = (Part.FILE_HEADER, Part.SEGMENT_TABLE, *range(_NOTE, _CODE))
    file.segments = [
        Segment(SegmentKind.PHDR, _READ, (Part.SEGMENT_TABLE,)),
        Segment(SegmentKind.LOAD, _READ, front, _PAGE),
        Segment(SegmentKind.LOAD, _READ | _EXECUTE, (_CODE,), _PAGE),
        Segment(SegmentKind.LOAD, _READ | _WRITE, (_DYNAMIC,), _PAGE),
        Segment(SegmentKind.DYNAMIC, _READ | _WRITE, (_DYNAMIC,)),
        Segment(SegmentKind.NOTE, _READ, (_NOTE,), 4),
    ]
    # Each loaded segment lies one page further from its place in the file, so none shares a page.
    addresses = elf.offsets(file)
    addresses[_CODE] += _PAGE
    addresses[_DYNAMIC] += 2 * _PAGE
    for number in range(_NOTE, _DYNAMIC + 1):
        file.sections[number].address = addresses[number]
    for segment in file.segments:
        segment.address = addresses[segment.covers[0]]
    return file


def _relocate(section: Section, relocation: elf.Relocation, symbol: elf.Symbol) -> None:
    if relocation.kind != _RELATIVE_64:
        raise ToolError(f"cannot link the code: it needs a relocation of type {relocation.kind}")
    distance = symbol.value + relocation.addend - (section.address + relocation.offset)
    data = bytearray(section.data)
    struct.pack_into("<q", data, relocation.offset, distance)
    section.data = bytes(data)


def _dynamic_table(file: elf.Elf) -> bytes:
    entries = {
        _DT_SYMTAB: file.sections[_SYMBOLS].address,
        _DT_SYMENT: _SYMBOL_BYTES,
        _DT_STRTAB: file.sections[_STRINGS].address,
        _DT_STRSZ: file.sections[_STRINGS].size,
        _DT_HASH: file.sections[_HASH].address,
        _DT_NULL: 0,
    }
    return b"".join(struct.pack("<QQ", *entry) for entry in entries.items())


def _hash_table(symbols: list[elf.Symbol]) -> bytes:
    """System V's table, with as many buckets as symbols."""
    count = len(symbols)
    buckets, chains = [0] * count, [0] * count
    for number, symbol in enumerate(symbols[1:], start=1):
        bucket = _hash(symbol.name) % count
        buckets[bucket], chains[number] = number, buckets[bucket]
    return struct.pack(f"<{2 + 2 * count}I", count, count, *buckets, *chains)


def _hash(name: str) -> int:
    total = 0
    for byte in name.encode():
        total = (total << 4) + byte
        total = (total ^ total >> 24 & 0xF0) & 0x0FFFFFFF
    return total
