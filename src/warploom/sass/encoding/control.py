"""The control code in bits 105 to 121, written `{stall=4 yield wait=0,2 write=1 read=3}`."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from warploom.sass.errors import Refusal

SHIFT = 105
MASK = 2**17 - 1 << SHIFT
REUSE_MASK = 0xF << 122
BARRIERS = 6
NO_BARRIER = 7
MAX_STALL = 15
MAX_STALL_WITHOUT_YIELD = 11

_HINT = "write it as {stall=4 yield wait=0,2 write=1 read=3}; only stall is required"
_ITEM = re.compile(r"yield|stall=(?:1[0-5]|[0-9])|(?:write|read)=[0-5]|wait=[0-5](?:,[0-5])*")


class Control(NamedTuple):
    stall: int
    """Cycles from this instruction's issue to the next one's."""
    yields: bool = False
    """Whether the scheduler should prefer another warp next. Bit 109 is its opposite."""
    write: int = NO_BARRIER
    """The barrier that is held until the results are written."""
    read: int = NO_BARRIER
    """The barrier that is held until the sources are read."""
    wait: int = 0
    """The barriers to wait for first, a bit for each."""

    @property
    def bits(self) -> int:
        code = self.stall | (not self.yields) << 4 | self.write << 5 | self.read << 8
        return (code | self.wait << 11) << SHIFT

    @property
    def is_legal(self) -> bool:
        stall_is_legal = self.yields or 1 <= self.stall <= MAX_STALL_WITHOUT_YIELD
        return stall_is_legal and BARRIERS not in (self.write, self.read)

    def __str__(self) -> str:
        items = [f"stall={self.stall}", "yield" * self.yields]
        if self.wait:
            items.append(f"wait={','.join(map(str, barriers_in(self.wait)))}")
        for name, barrier in (("write", self.write), ("read", self.read)):
            if barrier != NO_BARRIER:
                items.append(f"{name}={barrier}")
        return f"{{{' '.join(filter(None, items))}}}"


def barriers_in(mask: int) -> list[int]:
    return [barrier for barrier in range(BARRIERS) if mask >> barrier & 1]


def control_of(word: int) -> Control:
    return _unpack((word & MASK) >> SHIFT)


@lru_cache(maxsize=2**14)
def _unpack(code: int) -> Control:
    return Control(code & 15, not code >> 4 & 1, code >> 5 & 7, code >> 8 & 7, code >> 11)


def detach(text: str) -> tuple[str, Control | None]:
    """An instruction, and its control code if it has one. DEPBAR's `{2,1}` is not one."""
    instruction, brace, rest = text.rpartition("{")
    if not brace or rest[:1].isdigit():
        return text, None
    return instruction.rstrip(), _parse(rest)


@lru_cache(maxsize=2**14)
def _parse(text: str) -> Control:
    if not text.endswith("}"):
        raise Refusal("a control code ends the instruction, with a }", _HINT, "{")
    given = {}
    for item in text[:-1].lower().split():
        name, _, value = item.partition("=")
        if not _ITEM.fullmatch(item) or name in given:
            limits = "A stall is 0 to 15, a barrier is 0 to 5, and each item comes once"
            raise Refusal(f"cannot read {item!r} in a control code. {limits}", _HINT, item)
        given[name] = value
    if "stall" not in given:
        raise Refusal("this control code has no stall", _HINT, "{")
    control = Control(
        int(given["stall"]),
        "yield" in given,
        int(given.get("write", NO_BARRIER)),
        int(given.get("read", NO_BARRIER)),
        sum({1 << int(barrier) for barrier in given.get("wait", "").split(",") if barrier}),
    )
    if not control.is_legal:
        raise Refusal(f"a stall of {control.stall} is illegal without yield", "add yield", "{")
    return control
