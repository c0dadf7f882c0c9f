"""What each kernel of a binary takes of the chip, as the binary itself says."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from warploom import elf
from warploom.jit import Compiled

MACHINE_CUDA = 190
_ENTRY = 0x10
"""In a symbol's `other`, it marks a kernel."""
_MOST_THREADS, _REQUIRED_THREADS, _REGISTERS, _BARRIERS = 0x05, 0x10, 0x2F, 0x4C
_SIZED = 4
"""The format of an attribute whose second half is the length of what follows."""
_FIRST_WITH_RESERVE = 90
"""From this architecture on, a kernel's shared section starts with the system's part."""
_RESERVE_BYTES = 1024


class Footprint(NamedTuple):
    name: str
    threads: int | None
    """Those that it requires or is bounded to, if it says."""
    registers: int
    static_shared_bytes: int
    barriers: int
    constant_bytes: int | None
    """Its parameters and the driver's, and the constants that it can see. None on AMD."""


def launch_footprints(built: Compiled) -> list[Footprint]:
    """Those of a compiled kernel's launches, in order."""
    if built.target.vendor != "nvidia":
        return [Footprint(x.name, x.threads, x.registers, 0, 1, None) for x in built.launches]
    by_name = {footprint.name: footprint for footprint in read_footprints(built.binary)[1]}
    return [by_name[launch.name]._replace(threads=launch.threads) for launch in built.launches]


def read_footprints(binary: bytes) -> tuple[str, list[Footprint]]:
    """The target of a cubin, and its kernels."""
    file = elf.read(binary)
    if file.machine != MACHINE_CUDA:
        raise elf.ElfError(f"it is ELF for machine {file.machine}, and not a cubin")
    architecture = (file.flags >> 8 if file.abi_version >= 8 else file.flags) & 0xFF
    sections = {section.name: section for section in file.sections}
    tables = [section for section in file.sections if section.kind == elf.Kind.SYMTAB]
    symbols = elf.read_symbols(file, tables[0]) if tables else []
    common = _attributes(sections.get(".nv.info"))
    registers = dict(words for kind, words in common if kind == _REGISTERS and len(words) == 2)

    def size(name: str) -> int:
        return sections[name].size if name in sections else 0

    found = []
    for number, symbol in enumerate(symbols):
        name = symbol.name
        if not (symbol.other & _ENTRY and (code := sections.get(f".text.{name}"))):
            continue
        own = dict(_attributes(sections.get(f".nv.info.{name}")))
        threads = own.get(_REQUIRED_THREADS) or own.get(_MOST_THREADS)
        shared = size(f".nv.shared.{name}") - _RESERVE_BYTES * (architecture >= _FIRST_WITH_RESERVE)
        found.append(
            Footprint(
                name,
                prod(threads) if threads else None,
                registers[number] if number in registers else code.info >> 24,
                max(shared, 0),
                sum(own.get(_BARRIERS, ())) or code.flags >> 20 & 0x1F,
                size(f".nv.constant0.{name}")
                + size(f".nv.constant2.{name}")
                + size(".nv.constant3"),
            )
        )
    return f"sm_{architecture}", found


def _attributes(section: elf.Section | None) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The records of a `.nv.info` section: each one's kind, and its numbers."""
    data, place = section.data if section else b"", 0
    while place + 4 <= len(data):
        form, kind, value = struct.unpack_from("<BBH", data, place)
        place += 4
        if form != _SIZED:
            yield kind, (value,)
            continue
        if place + value > len(data):
            raise elf.ElfError(f"the attribute at byte {place - 4} of .nv.info runs past its end")
        yield kind, struct.unpack_from(f"<{value // 4}I", data, place)
        place += value
