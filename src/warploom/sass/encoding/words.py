"""What every word of 128 bits has in common, and code as a list of them."""

from __future__ import annotations

from collections.abc import Iterable

INSTRUCTION_BYTES = 16
OPCODE_MASK = 0xFFF
GUARD_MASK = 0xF000
GUARD_RUNS = ((3, 12, 0),)
ALWAYS = 0x7000
NEGATED_GUARD = 0x8000
NOP_OPCODE, EXIT_OPCODE = 0x918, 0x94D


def to_words(code: bytes) -> list[int]:
    starts = range(0, len(code), INSTRUCTION_BYTES)
    return [int.from_bytes(code[start : start + INSTRUCTION_BYTES], "little") for start in starts]


def to_bytes(words: Iterable[int]) -> bytes:
    return b"".join([word.to_bytes(INSTRUCTION_BYTES, "little") for word in words])
