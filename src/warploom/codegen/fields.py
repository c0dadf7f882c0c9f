"""Follows shifts and masks, to know which registers are a few bits of some word.

Packed weights are unpacked by ordinary arithmetic, such as `(byte >> 4) - 8`. That code is written
as it stands. A conversion then asks which bits it comes to, takes them straight from their word,
and leaves the arithmetic dead: see `unpacking.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from warploom.codegen.function import Function, Operand
from warploom.codegen.registers import Part, Register, known, read
from warploom.ir import DType

FOLLOWED = ("shl", "shr", "and", "add", "sub", "cast", "bitcast")
_WORD_BITS = 32


class Field(NamedTuple):
    """The integer `(those bits << padding) + offset - minus`."""

    word: Operand
    shift: int
    bits: int
    signed: bool
    padding: int = 0
    offset: int = 0
    minus: Field | None = None
    """A zero point."""

    @property
    def is_plain(self) -> bool:
        return not (self.padding or self.offset or self.minus)

    @property
    def bounds(self) -> tuple[int, int]:
        low = -(1 << self.bits - 1) if self.signed else 0
        high = low + (1 << self.bits) - 1
        least, most = self.minus.bounds if self.minus else (0, 0)
        return (low << self.padding) + self.offset - most, (
            high << self.padding
        ) + self.offset - least


class Fields:
    def __init__(self, code: Function) -> None:
        self._code = code
        self._found: dict[tuple[Register, DType], Field] = {}

    def get(self, register: Register, dtype: DType) -> Field | None:
        """What a register's value is known to be, or a narrow float's bits."""
        return self._found.get((register, dtype))

    def note(self, register: Register, dtype: DType, field: Field) -> None:
        self._found[register, dtype] = field

    def of(self, register: Register, dtype: DType) -> Field:
        """An integer or a narrow float is at least a field of itself."""
        if found := self.get(register, dtype):
            return found
        if isinstance(register, Part):
            return Field(
                register.word, register.index * dtype.bits, dtype.bits, dtype.kind == "int"
            )
        return Field(read(self._code, register), 0, dtype.bits, dtype.kind == "int")

    def follow(
        self,
        function: str,
        source: DType,
        operands: Sequence[Register],
        dtype: DType,
        result: Register,
    ) -> None:
        """Note what one of `FOLLOWED` makes of integers."""
        if function in ("and", "add") and known(operands[0]) is not None:
            operands = operands[::-1]
        is_derived = self.get(operands[0], source) or source.bytes == 1 or function == "and"
        if known(operands[0]) is not None or not is_derived:
            return
        field = self.of(operands[0], source)
        if len(operands) == 1:
            found: Field | None = field
        elif (number := known(operands[1])) is not None:
            found = _with_constant(function, field, number, source)
        else:
            other = self.of(operands[1], source)
            found = field._replace(minus=other) if function == "sub" and not field.minus else None
        low, high = (0, 255) if dtype.is_narrow else dtype.bounds
        if found and found.shift + found.bits > _WORD_BITS:
            return
        if found and low <= found.bounds[0] and found.bounds[1] <= high:
            self.note(result, dtype, found)


def _with_constant(function: str, field: Field, number: int, dtype: DType) -> Field | None:
    if function in ("add", "sub"):
        return field._replace(offset=field.offset + (number if function == "add" else -number))
    if field.offset or field.minus or number < 0:
        return None
    width, signed = field.bits + field.padding, dtype.kind == "int"
    if function == "shr" and field.padding <= number < width:
        lost = number - field.padding
        return Field(field.word, field.shift + lost, field.bits - lost, field.signed)
    if field.padding:
        return None
    if function == "shl" and 0 < dtype.bits - number <= width:
        return Field(field.word, field.shift, dtype.bits - number, signed, number)
    kept = number.bit_length()
    if function == "and" and number.bit_count() == kept > 0 and (kept <= width or not field.signed):
        return Field(field.word, field.shift, min(kept, width), False)
    return None
