"""The modifier `.BITS(88,90)`: which of the bits that nvdisasm does not print are set."""

from __future__ import annotations

import re

from warploom.sass.errors import Refusal

MODIFIER = ".BITS("

_WRITTEN = re.compile(r"((?:@\S+\s+)?[\w.]+)\.BITS\(((?:[0-9]{1,3}(?:,[0-9]{1,3})*)?)\)(?!\S)")
_NAME = re.compile(r"(?:@\S+\s+)?\S+")


def detach(text: str) -> tuple[str, int | None]:
    """An instruction without the modifier, and its bits if it has one."""
    if MODIFIER not in text:
        return text, None
    if not (found := _WRITTEN.match(text)):
        hint = "write it as the last modifier, without spaces: .BITS(88,90), or .BITS() for none"
        raise Refusal("cannot read these bits", hint, MODIFIER)
    bits = sum({1 << int(number) for number in found[2].split(",") if number})
    return found[1] + text[found.end() :], bits


def attach(text: str, bits: int) -> str:
    return _NAME.sub(lambda name: f"{name[0]}{MODIFIER}{numbers(bits)})", text, count=1)


def numbers(bits: int) -> str:
    return ",".join(str(bit) for bit in range(bits.bit_length()) if bits >> bit & 1)
