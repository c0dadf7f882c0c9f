"""`sm_mask`: which TPCs a kernel may use."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from warploom.errors import ArgumentError
from warploom.trace.documents import Node

SMS_PER_TPC = 2
_SYNTAX = re.compile(r"\s*(~?)\s*(?:0[xX])?([0-9a-fA-F]{1,1024})\s*")


class Mask(NamedTuple):
    """Bit i of `disabled` turns off TPC i. A mask with `~` is negative, so it has no last bit."""

    disabled: int
    place: str
    """Where the configuration gives it."""

    def allows(self, sm: int) -> bool:
        return not self.disabled >> sm // SMS_PER_TPC & 1

    def select(self, sms: Iterable[int]) -> set[int]:
        """Those of a chip's SMs that it allows, of which there must be some."""
        if allowed := set(filter(self.allows, sms)):
            return allowed
        hint = "a set bit disables a TPC; with a leading ~, a set bit enables one"
        raise ArgumentError(f"{self.place} disables every SM of the GPU", hint=hint)


def read_mask(parent: Node) -> Mask | None:
    """An object's `sm_mask`, unless it has none or that disables nothing."""
    node = parent.get("sm_mask", "0")
    found = _SYNTAX.fullmatch(node.value) if isinstance(node.value, str) else None
    if not found:
        node.expected('a string of up to 1,024 hexadecimal digits, such as "0xf0" or "~0x3"')
    bits = ~int(found[2], 16) if found[1] else int(found[2], 16)
    return Mask(bits, node.place) if bits else None
