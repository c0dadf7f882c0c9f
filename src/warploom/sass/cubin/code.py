"""A code section as words of 128 bits."""

from __future__ import annotations

from collections.abc import Iterable

from warploom.sass.architectures import INSTRUCTION_BYTES

LABEL, MARK = ".L_", ".I_"
"""Each goes before an offset in the original cubin, in hex, to name what its metadata points at.

A label is a place that code can reach, and a mark is one instruction.
"""


def to_words(code: bytes) -> list[int]:
    starts = range(0, len(code), INSTRUCTION_BYTES)
    return [int.from_bytes(code[start : start + INSTRUCTION_BYTES], "little") for start in starts]


def to_bytes(words: Iterable[int]) -> bytes:
    return b"".join([word.to_bytes(INSTRUCTION_BYTES, "little") for word in words])
