"""Where an operand's value lies in a word, and which values it can take."""

from __future__ import annotations

from functools import cache, cached_property
from typing import NamedTuple

from warploom.sass.encoding import floats
from warploom.sass.errors import Refusal

FILE_STARTS = {"R": 0, "UR": 256, "P": 512, "UP": 520}
"""A set of registers is an integer, with each file's bits starting here."""
FILE_MASKS = {"R": 2**256 - 1, "UR": 2**256 - 1 << 256, "P": 0xFF << 512, "UP": 0xFF << 520}
REGISTER_KINDS = (*FILE_STARTS, "B", "SB")


class Field(NamedTuple):
    kind: str
    """A register file, a float format, `unsigned`, `signed`, or `target` for a branch's."""
    runs: tuple[tuple[int, int, int], ...]
    """Each is a length, its first bit in the word, and its first bit in the value."""
    fixed: int = 0
    """The value's other bits."""

    @property
    def mask(self) -> int:
        return self.scatter(-1)

    def scatter(self, value: int) -> int:
        bits = 0
        for length, in_word, in_value in self.runs:
            bits |= (value >> in_value & (1 << length) - 1) << in_word
        return bits

    def gather(self, bits: int) -> int:
        value = top = 0
        for length, in_word, in_value in self.runs:
            value |= (bits >> in_word & (1 << length) - 1) << in_value
            top = in_value + length
        if top and self.kind in ("signed", "target") and value >> top - 1:
            value -= 1 << top
        return value | self.fixed


class Slot:
    """A field with what the instruction does to it. It remembers the registers that it has met.

    `role` is `r`, `w` or `x` (read, written or both) and a count of registers, or nothing.
    """

    def __init__(self, field: Field, role: str, uniform_zero: int) -> None:
        self.field, self.mask, self.kind = field, field.mask, field.kind
        self.count = int(role[1:] or 1)
        self.reads, self.writes = role[:1] in ("r", "x"), role[:1] in ("w", "x")
        self.zero = {"R": 255, "UR": uniform_zero, "P": 7, "UP": 7}.get(self.kind)
        self.known_bits: dict[str, int] = {}
        self.known_texts: dict[int, str] = {}

    def encode(self, text: str) -> int:
        """The bits for a value as `shapes.split` gives it."""
        if self.kind in REGISTER_KINDS:
            self.known_bits[text] = self._register_bits(text)
            return self.known_bits[text]
        if self.kind in floats.FORMATS:
            return self.fit(floats.to_bits(text, self.kind), text)
        return self.fit(integer(text), text)

    def decode(self, bits: int) -> str:
        """The reverse of `encode`. It refuses what `encode` would."""
        value = self.field.gather(bits)
        if self.kind in floats.FORMATS:
            return floats.to_text(value, self.kind)
        if self.kind not in REGISTER_KINDS:
            return hex(value % 2**64 if self._whole_bits == 64 else value)
        text = str(value) if value != self.zero else "Z" if "R" in self.kind else "T"
        self._register_bits(text)
        self.known_texts[bits] = text
        return text

    def fit(self, value: int, text: str) -> int:
        bits = self.field.scatter(value)
        held = self.field.gather(bits)
        # A whole register's bits are the same whether they are written with a sign or without.
        if held == value or (
            self._whole_bits and -(1 << self._whole_bits - 1) <= value < 1 << self._whole_bits
        ):
            return bits
        raise Refusal(f"{text} does not fit: this operand {self._range()}", culprit=text)

    @cached_property
    def registers(self) -> dict[int, int]:
        """The set of registers that each content of the field stands for."""
        sets = {}
        for number in range((self.zero or 0) + 1):
            group = (1 << self.count) - 1 << number & (1 << (self.zero or 0)) - 1
            if self.field.gather(bits := self.field.scatter(number)) == number:
                sets[bits] = group << FILE_STARTS[self.kind]
        return sets

    @cached_property
    def _whole_bits(self) -> int:
        """32 or 64 for an integer that fills a register or a pair, and else 0."""
        width = self.mask.bit_count()
        is_whole = width in (32, 64) and self.field.gather(self.mask) in (-1, (1 << width) - 1)
        return width if is_whole and self.kind in ("signed", "unsigned") else 0

    def _register_bits(self, text: str) -> int:
        name = self.kind + text
        if text == ("Z" if "R" in self.kind else "T") and self.zero:
            return self.fit(self.zero, name)
        if not text.isdecimal() or int(text) + self.count > (self.zero or 256):
            what = name if self.count == 1 else f"group of {self.count} registers from {name}"
            raise Refusal(f"there is no {what}", culprit=name)
        alignment = 1 if self.count == 1 else 2 if self.count < 4 else 4
        if int(text) % alignment:
            raise Refusal(
                f"{name} starts a group of {self.count} registers, "
                f"so its number must be a multiple of {alignment}",
                culprit=name,
            )
        return self.fit(int(text), name)

    def _range(self) -> str:
        field = self.field
        if not field.runs:
            return f"is known only as {field.fixed:#x}"
        step, top = 1 << field.runs[0][2], field.runs[-1][0] + field.runs[-1][2] - 1
        ends = [field.gather(field.scatter(n)) for n in (0, -1, 1 << top, (1 << top) - 1)]
        steps = f" in steps of {step}" if step > 1 else ""
        return f"runs from {min(ends):#x} to {max(ends):#x}{steps}"


@cache
def slot(field: Field, role: str, uniform_zero: int) -> Slot:
    """Forms share their slots, and so what those remember."""
    return Slot(field, role, uniform_zero)


def integer(text: str) -> int:
    try:
        return int(text, 16 if "x" in text or "X" in text else 10)
    except ValueError:
        raise Refusal(f"this operand is a whole number, not {text}", culprit=text) from None


def register_names(registers: int) -> list[str]:
    return [
        f"{file}{number}"
        for file, start in FILE_STARTS.items()
        for number in range(256)
        if (registers & FILE_MASKS[file]) >> start + number & 1
    ]
