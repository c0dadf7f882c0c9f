"""The table in a cubin that says which line of PTX each instruction came from.

It is a DWARF 2 line program, with one sequence for each code section.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator

from warploom import elf

_SECTION = ".nv_debug_line_sass"
_HEADER = struct.Struct("<IHIBBbBB")
_EXTENDED, _COPY, _ADVANCE_ADDRESS, _ADVANCE_LINE, _CONSTANT_ADVANCE, _FIXED_ADVANCE = (
    0,
    1,
    2,
    3,
    8,
    9,
)
_END_SEQUENCE, _SET_ADDRESS = 1, 2


def ptx_lines(file: elf.Elf, symbols: list[elf.Symbol]) -> dict[tuple[int, int], int]:
    """By the index of a section and an offset in it, the line that starts there."""
    table, relocations = (
        file.find(_SECTION),
        file.find(f".rela{_SECTION}") or file.find(f".rel{_SECTION}"),
    )
    if not (table and relocations):
        return {}
    starts = {each.offset: symbols[each.symbol] for each in elf.read_relocations(file, relocations)}
    stream, lines = io.BytesIO(table.data), dict[tuple[int, int], int]()
    while stream.tell() < len(table.data):
        lines.update(_program(stream, starts))
    return lines


def _program(
    stream: io.BytesIO, starts: dict[int, elf.Symbol]
) -> Iterator[tuple[tuple[int, int], int]]:
    start = stream.tell()
    length, _, header_length, step, _, line_base, line_range, first_special = _HEADER.unpack(
        stream.read(_HEADER.size)
    )
    operand_counts = stream.read(first_special - 1)
    stream.seek(start + 10 + header_length)
    section, address, line = 0, 0, 1
    while stream.tell() < start + 4 + length:
        (opcode,) = stream.read(1)
        if opcode >= first_special:
            steps, lines = divmod(opcode - first_special, line_range)
            address, line = address + steps * step, line + line_base + lines
        elif opcode == _EXTENDED:
            size = _number(stream)
            symbol, body = starts.get(stream.tell() + 1), stream.read(size)
            if body[0] == _SET_ADDRESS and symbol:
                section, address = symbol.section, symbol.value + int.from_bytes(body[1:], "little")
            elif body[0] == _END_SEQUENCE:
                line = 1
        elif opcode == _ADVANCE_ADDRESS:
            address += _number(stream) * step
        elif opcode == _ADVANCE_LINE:
            line += _number(stream, signed=True)
        elif opcode == _CONSTANT_ADVANCE:
            address += (255 - first_special) // line_range * step
        elif opcode == _FIXED_ADVANCE:
            address += int.from_bytes(stream.read(2), "little")
        else:
            for _ in range(operand_counts[opcode - 1]):
                _number(stream)
        if opcode >= first_special or opcode == _COPY:
            yield (section, address), line


def _number(stream: io.BytesIO, signed: bool = False) -> int:
    """Seven bits to a byte, the lowest first."""
    value = shift = 0
    while True:
        (byte,) = stream.read(1)
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            return value - (1 << shift) if signed and byte & 64 else value
