"""Addresses, vectors and plain accesses, which are the same for every vendor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import (
    GLOBAL,
    SHARED,
    Function,
    Operand,
    bits_of,
    integer,
    llvm_type,
    vector_type,
    wrapped,
    zero,
)
from warploom.codegen.registers import Register, as_sum, from_words, read, to_words
from warploom.ir import DType, Tile, Value, ops

RULES = Rules()

_IMMEDIATES = range(-(2**31), 2**31)


@dataclass(frozen=True)
class Address:
    """A global pointer or a shared int32, and a number of bytes that fits in an instruction."""

    base: Operand
    offset: int = 0

    def pointer(self, code: Function) -> Operand:
        base = (
            self.base if self.base.type == GLOBAL else code.convert("inttoptr", self.base, SHARED)
        )
        return code.advance(base, integer(self.offset)) if self.offset else base

    def moved(self, code: Function, elements: Register, dtype: DType) -> Address:
        """A global address so many elements further on."""
        parts = as_sum(code, elements)
        base, immediate = parts.base, wrapped(self.offset + parts.offset * dtype.bytes, "i64")
        if immediate not in _IMMEDIATES:
            base, immediate = read(code, elements), self.offset
        return Address(code.advance(self.base, base, dtype.bytes) if base else self.base, immediate)


def global_address(emitter: Emitter, tensor: Value, offset: Register) -> Address:
    return Address(emitter.pointers[tensor]).moved(emitter.code, offset, tensor.dtype)


def shared_address(code: Function, address: Register) -> Address:
    parts = as_sum(code, address)
    return Address(parts.base or integer(0), parts.offset)


class Transfer:
    """How a tile divides among instructions, and how one instruction's share lies in memory."""

    def __init__(self, emitter: Emitter, tile: Tile, vector: ops.Vector | None) -> None:
        self.emitter, self.tile = emitter, tile
        name, width = vector or ("", 1)
        self.axes = [a._replace(size=a.size // width) if a.name == name else a for a in tile.axes]
        numbers = np.arange(tile.elements).reshape(tile.shape)
        if width > 1:
            dimension = list(tile.sizes).index(name)
            split = (*tile.shape[:dimension], -1, width, *tile.shape[dimension + 1 :])
            numbers = np.moveaxis(numbers.reshape(split), dimension + 1, -1)
        self.numbers = numbers.reshape(-1, width)
        """The registers that each instruction moves."""

        self.bytes = width * tile.dtype.bytes
        narrow = tile.dtype.bytes < 4
        word = f"i{8 * min(self.bytes, 4)}" if narrow else llvm_type(tile.dtype)
        self.words = [word] * (8 * self.bytes // bits_of(word))
        """The types of the words that each instruction moves."""

    def controls(self, value: Value) -> list[Register]:
        """Each instruction's register of an address or a mask."""
        return list(self.emitter.spread(value, self.axes).flat)

    def addresses(self, tensor: Value, offset: Value) -> list[Address]:
        """Each instruction's. The rows of a register tile step from one another's pointers."""
        emitter = self.emitter
        match offset.op if emitter.launch.register_tile else None:
            case ops.Broadcast(tile):
                return self.addresses(tensor, tile)
            case ops.Apply("add", (first, step)) if step.axes:
                pairs = zip(self.addresses(tensor, first), self.controls(step), strict=True)
                return [x.moved(emitter.code, by, tensor.dtype) for x, by in pairs]
        return [global_address(emitter, tensor, x) for x in self.controls(offset)]

    def masks(self, mask: Value | None) -> Sequence[Register | None]:
        return self.controls(mask) if mask else [None] * len(self.numbers)

    def data(self, value: Value) -> list[list[Operand]]:
        """Each instruction's words of a tile."""
        code, dtype = self.emitter.code, self.tile.dtype
        shares = self.emitter.spread(value, self.tile.axes).ravel()[self.numbers].tolist()
        return [to_words(code, [to_stored(code, x, dtype) for x in share]) for share in shares]

    def fills(self, op: ops.LoadGlobal) -> list[list[Operand]]:
        """Each instruction's words where its mask is false."""
        if op.fill and op.mask:
            return self.data(op.fill)
        return [[zero(type_) for type_ in self.words]] * len(self.numbers)

    def define(self, value: Value, loaded: Iterable[Sequence[Operand]]) -> None:
        """Give a tile the words that each instruction has loaded."""
        code, dtype = self.emitter.code, self.tile.dtype
        registers = np.empty(self.tile.elements, object)
        for numbers, words in zip(self.numbers, loaded, strict=True):
            stored = from_words(words, stored_type(dtype))
            registers[numbers] = [from_stored(code, register, dtype) for register in stored]
        self.emitter.define(value, registers.reshape(self.tile.shape))

    def load(self, address: Address, constant: bool = False) -> list[Operand]:
        code, count = self.emitter.code, len(self.words)
        whole = code.load(
            vector_type(count, self.words[0]), address.pointer(code), self.bytes, constant
        )
        return [whole] if count == 1 else [code.element(whole, index) for index in range(count)]

    def store(self, address: Address, words: Sequence[Operand]) -> None:
        code = self.emitter.code
        code.store(code.vector(words), address.pointer(code), self.bytes)


@RULES.of(ops.LoadShared)
def _load_shared(emitter: Emitter, op: ops.LoadShared) -> None:
    transfer = Transfer(emitter, op.result.tile, op.vector)
    addresses = [shared_address(emitter.code, x) for x in transfer.controls(op.address)]
    transfer.define(op.result, [transfer.load(address) for address in addresses])


@RULES.of(ops.BaseAddress)
def _base_address(emitter: Emitter, op: ops.BaseAddress) -> None:
    emitter.define(
        op.result, [emitter.code.convert("ptrtoint", emitter.pointers[op.tensor], "i64")]
    )


@RULES.of(ops.Repack)
def _repack(emitter: Emitter, op: ops.Repack) -> None:
    code, type_ = emitter.code, llvm_type(op.result.dtype)
    word = type_ if op.result.dtype.bytes == 4 else "i32"
    words = (code.convert("bitcast", x, word) for x in to_words(code, emitter.flat(op.tile)))
    emitter.define(op.result, from_words(words, type_))


ON_BOOLS = {"add": "or", "max": "or", "min": "and"}
"""What an atomic function comes to on the byte of a bool."""


def stored_type(dtype: DType) -> str:
    """The type of an element in memory, where a bool is a byte."""
    return "i8" if dtype.kind == "bool" else llvm_type(dtype)


def to_stored(code: Function, register: Register, dtype: DType) -> Register:
    return code.convert("zext", read(code, register), "i8") if dtype.kind == "bool" else register


def from_stored(code: Function, register: Register, dtype: DType) -> Register:
    return code.binary("icmp ne", read(code, register), 0) if dtype.kind == "bool" else register
