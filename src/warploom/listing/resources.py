"""What each kernel of a cubin takes of the chip."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from warploom import elf
from warploom.targets import TARGETS, Target
from warploom.targets.occupancy import Occupancy, occupancy

_CUDA_MACHINE = 190
_FUNCTION, _ENTRY = 2, 0x10
_MAX_THREADS, _REQUIRED_THREADS, _FRAME, _STACK = 0x05, 0x10, 0x11, 0x12
_PARAMETER, _REGISTERS, _BARRIERS = 0x17, 0x2F, 0x4C
_SPILLS = re.compile(
    r"properties for (\S+)\s+\d+ bytes stack frame, (\d+) bytes spill stores, (\d+)"
)


@dataclass(frozen=True)
class Resources:
    """Sizes are in bytes. Registers, spills and the stack are each thread's."""

    symbol: str
    is_kernel: bool = True
    registers: int = 0
    spill_stores: int | None = None
    """Only the assembler's log knows the spills."""
    spill_loads: int | None = None
    stack: int = 0
    shared: int = 0
    constant: int = 0
    global_memory: int = 0
    barriers: int = 0
    threads: int = 0
    """The size of block that the code demands or was bounded to, if any."""
    parameter_sizes: tuple[int, ...] = ()
    scalar_registers: int | None = None
    """AMD's SGPRs, for each wave."""

    def occupancy(self, target: Target, threads: int, dynamic_shared: int = 0) -> Occupancy:
        shared = self.shared + dynamic_shared
        return occupancy(target, threads, self.registers, shared, self.barriers)


def target_of(cubin: bytes) -> str:
    """The name of the chip that a cubin is for."""
    return _target(_read(cubin))


def read_resources(cubin: bytes, log: str = "") -> list[Resources]:
    """Of each function that has a section of its own. `log` is what `ptxas -v` printed."""
    file = _read(cubin)
    table = file.find(".symtab")
    symbols = elf.read_symbols(file, table) if table else []
    sections = {section.name: section for section in file.sections}
    spills = {name: (int(stores), int(loads)) for name, stores, loads in _SPILLS.findall(log)}
    by_symbol = {
        (kind, words[0]): words[1]
        for kind, words in _attributes(sections.get(".nv.info"))
        if len(words) == 2
    }
    # Where the system's part of shared memory has a section, each kernel's section counts it too.
    chip = TARGETS.get(_target(file))
    reserved = chip.shared_reserved if chip and ".nv.shared.reserved.0" in sections else 0

    def size(*names: str) -> int:
        return sum(sections[name].size for name in names if name in sections)

    found = []
    for index, symbol in enumerate(symbols):
        name = symbol.name
        if symbol.info & 15 != _FUNCTION or f".text.{name}" not in sections:
            continue
        own = list(_attributes(sections.get(f".nv.info.{name}")))
        values = dict(own)
        parameters = sorted(
            words[1:] for kind, words in own if kind == _PARAMETER and len(words) == 3
        )
        stack = max(by_symbol.get((kind, index), 0) % 0xFFFFFFFF for kind in (_FRAME, _STACK))
        stores, loads = spills.get(name, (None, None))
        found.append(
            Resources(
                name,
                bool(symbol.other & _ENTRY),
                by_symbol.get((_REGISTERS, index), sections[f".text.{name}"].info >> 24),
                spill_stores=stores,
                spill_loads=loads,
                stack=stack,
                shared=max(size(f".nv.shared.{name}") - reserved, 0),
                constant=size(".nv.constant3", f".nv.constant2.{name}"),
                global_memory=size(".nv.global", ".nv.global.init"),
                barriers=sum(values.get(_BARRIERS, ())),
                threads=prod(values.get(_REQUIRED_THREADS) or values.get(_MAX_THREADS) or (0,)),
                parameter_sizes=tuple(flags >> 18 for _, flags in parameters),
            )
        )
    return found


def _read(cubin: bytes) -> elf.Elf:
    file = elf.read(cubin)
    if file.machine != _CUDA_MACHINE:
        raise elf.ElfError(
            "this ELF file is not a cubin", hint="make one with `nvcc -cubin` or `cuobjdump -xelf`"
        )
    return file


def _target(file: elf.Elf) -> str:
    return f"sm_{(file.flags >> 8 if file.abi_version >= 8 else file.flags) & 255}"


def _attributes(section: elf.Section | None) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each has a format, a kind, and a value that in format 4 is the size of what follows."""
    data, position = section.data if section else b"", 0
    while position + 4 <= len(data):
        form, kind, value = struct.unpack_from("<BBH", data, position)
        body = data[position + 4 : position + 4 + value] if form == 4 else b""
        position += 4 + len(body)
        yield kind, struct.unpack_from(f"<{len(body) // 4}I", body) if form == 4 else (value,)
