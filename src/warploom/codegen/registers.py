"""A thread's tile, as a NumPy array of registers.

Two kinds of register put off their instruction until somebody needs it, and mostly nobody does.
A `Sum` ends in the immediate offset of an address, and a `Part` is stored or multiplied in the
word that it came in.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warploom.codegen.function import Function, Operand, bits_of, integer, llvm_type, wrapped
from warploom.ir import DType
from warploom.ir.arithmetic import Number


@dataclass(frozen=True, slots=True)
class Sum:
    """The integer `base + offset`, which wraps. Without a base it is a constant."""

    type: str
    base: Operand | None
    offset: int


@dataclass(frozen=True, slots=True)
class Part:
    """One of the narrow elements that are packed in `word`, counted from the low end."""

    type: str
    word: Operand
    index: int


Register = Operand | Sum | Part
Registers = NDArray[Any]
"""An array of `Register` objects."""


def tile_of(registers: Iterable[Register], shape: tuple[int, ...]) -> Registers:
    return np.fromiter(registers, object).reshape(shape)


def each(compute: Callable[..., Register], *tiles: Registers) -> Registers:
    """A function of the registers at each position. The tiles broadcast."""
    positions = np.broadcast(*tiles)
    return tile_of((compute(*registers) for registers in positions), positions.shape)


def constant(number: Number, dtype: DType) -> Register:
    type_ = llvm_type(dtype)
    if dtype.is_float and dtype.bytes > 2:
        return Operand(type_, f"0x{struct.pack('>d', number).hex().upper()}")
    if dtype.is_float:
        number = int(np.asarray(number, dtype.numpy).view(f"i{dtype.bytes}"))
    return Sum(type_, None, wrapped(int(number), type_))


def known(register: Register) -> int | None:
    """The signed value of a register's bits, if it is an integer constant."""
    return register.offset if isinstance(register, Sum) and register.base is None else None


def as_sum(code: Function, register: Register) -> Sum:
    return register if isinstance(register, Sum) else Sum(register.type, read(code, register), 0)


def read(code: Function, register: Register) -> Operand:
    """A register as an LLVM value of its own."""
    if isinstance(register, Operand):
        return register
    if isinstance(register, Part):
        word, shift = register.word, register.index * bits_of(register.type)
        low = code.binary("lshr", word, shift) if shift else word
        return code.convert("trunc", low, register.type)
    if register.base is None:
        return integer(register.offset, register.type)
    return code.binary("add", register.base, register.offset) if register.offset else register.base


def pack(code: Function, registers: Sequence[Register]) -> Operand:
    """Narrow registers side by side in one integer, the first lowest."""
    first = registers[0]
    if len(registers) == 1:
        return read(code, first)
    bits = bits_of(first.type)
    type_ = f"i{bits * len(registers)}"
    if isinstance(first, Part) and list(registers) == unpack(first.word, first.type):
        return first.word
    numbers = [number for number in map(known, registers) if number is not None]
    if len(numbers) == len(registers):
        return integer(sum(n % (1 << bits) << (i * bits) for i, n in enumerate(numbers)), type_)
    pieces = [read(code, each) for each in _in_halves(registers)]
    return code.convert("bitcast", code.vector(pieces), type_)


def _in_halves(registers: Sequence[Register]) -> Sequence[Register]:
    """Bytes as half as many 16-bit registers, if they lie in words in such pairs."""
    halves: list[Register] = []
    for low, high in zip(registers[::2], registers[1::2], strict=False):
        if not isinstance(low, Part) or low.type != "i8" or low.index % 2:
            return registers
        if high != Part("i8", low.word, low.index + 1):
            return registers
        halves.append(unpack(low.word, "i16")[low.index // 2])
    return halves


def unpack(word: Operand, type_: str) -> list[Register]:
    if word.type == type_:
        return [word]
    return [Part(type_, word, index) for index in range(bits_of(word.type) // bits_of(type_))]


def to_words(code: Function, registers: Sequence[Register]) -> list[Operand]:
    """Registers as they would lie in memory: narrow ones are packed, up to 32 bits together."""
    step = max(1, 32 // bits_of(registers[0].type))
    return [pack(code, registers[i : i + step]) for i in range(0, len(registers), step)]


def from_words(words: Iterable[Operand], type_: str) -> list[Register]:
    return [register for word in words for register in unpack(word, type_)]
