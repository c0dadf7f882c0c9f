"""What each kernel of a cubin takes of the chip."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from warploom import elf
from warploom.targets import Target
from warploom.targets.occupancy import Occupancy, occupancy

_CUDA_MACHINE = 190
_FUNCTION, _ENTRY = 2, 0x10
_MAX_THREADS, _REQUIRED_THREADS, _FRAME, _STACK = 0x05, 0x10, 0x11, 0x12
_PARAMETER, _LARGE_PARAMETER, _REGISTERS, _BARRIERS = 0x17, 0x45, 0x2F, 0x4C
_SIZED = 4
"""The format of an attribute whose value is the length of what follows."""
_LINKED, _FIRST_WITH_RESERVE, _RESERVE_BYTES = 2, 90, 1024
"""From sm_90 on, a linked kernel's shared section starts with the system's part."""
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
    parameter_bank: int | None = None
    """On NVIDIA's chips, the constants that hold its parameters and the driver's."""

    def occupancy(self, target: Target, threads: int, dynamic_shared: int = 0) -> Occupancy:
        shared = self.shared + dynamic_shared
        scalars = self.scalar_registers or 0
        return occupancy(target, threads, self.registers, shared, self.barriers, scalars)


def target_of(cubin: bytes) -> str:
    """The name of the chip that a cubin is for."""
    return f"sm_{_architecture(_read(cubin))}"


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
    has_reserve = file.kind == _LINKED and _architecture(file) >= _FIRST_WITH_RESERVE
    reserved = _RESERVE_BYTES * has_reserve

    def size(*names: str) -> int:
        return sum(sections[name].size for name in names if name in sections)

    found = []
    for index, symbol in enumerate(symbols):
        name = symbol.name
        if symbol.info & 15 != _FUNCTION or f".text.{name}" not in sections:
            continue
        own = list(_attributes(sections.get(f".nv.info.{name}")))
        values, code = dict(own), sections[f".text.{name}"]
        parameters = sorted(
            (words[1], words[2] >> 18 if kind == _PARAMETER else words[2] & 0xFFFF)
            for kind, words in own
            if kind in (_PARAMETER, _LARGE_PARAMETER) and len(words) == 3
        )
        stack = max(by_symbol.get((kind, index), 0) % 0xFFFFFFFF for kind in (_FRAME, _STACK))
        block = values.get(_REQUIRED_THREADS) or values.get(_MAX_THREADS) or (0,)
        stores, loads = spills.get(name, (None, None))
        found.append(
            Resources(
                name,
                bool(symbol.other & _ENTRY),
                by_symbol.get((_REGISTERS, index), code.info >> 24),
                spill_stores=stores,
                spill_loads=loads,
                stack=stack,
                shared=max(size(f".nv.shared.{name}") - reserved, 0),
                constant=size(".nv.constant3", f".nv.constant2.{name}"),
                global_memory=size(".nv.global", ".nv.global.init"),
                barriers=sum(values.get(_BARRIERS, ())) or code.flags >> 20 & 0x1F,
                threads=prod(block[:3]),
                parameter_sizes=tuple(size for _, size in parameters),
                parameter_bank=size(f".nv.constant0.{name}"),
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


def _architecture(file: elf.Elf) -> int:
    return (file.flags >> 8 if file.abi_version >= 8 else file.flags) & 255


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
