"""One Fermi instruction to its word."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping

from warploom.sass.errors import Refusal
from warploom.sass.fermi import instructions
from warploom.sass.fermi.instructions import SPECIFICATIONS, Operand, Specification
from warploom.sass.fermi.operands import KINDS, Word, predicate_number

_PARTS = re.compile(r"(?:@(!?)(\S*)\s+)?(\w+(?:\s*\.\w+)*)(?:\s+(.*))?", re.DOTALL)
_DECORATIONS = {
    "-": "negated",
    "|": "made absolute",
    "~": "inverted",
    "!": "negated",
    "c": "given .CC",
}


def encode(text: str, offset: int = 0, labels: Mapping[str, int] | None = None) -> Word:
    """`offset` is the instruction's own, which branches count from."""
    if not (parts := _PARTS.fullmatch(text)):
        raise Refusal("cannot read this as an instruction", "write [@P0] NAME operand, operand")
    negated, guard, name, operands = parts.groups()
    mnemonic, suffixes = _mnemonic("".join(name.split()))
    specification = instructions.specification(mnemonic)
    word = Word(mnemonic, specification.base, offset, labels or {}, suffixes)
    if guard is not None:
        if mnemonic in instructions.UNGUARDED:
            raise Refusal(f"{mnemonic} takes no guard")
        word.put(10, 4, predicate_number(guard) | bool(negated) << 3)
    _apply_suffixes(word, specification)
    texts = [operand.strip() for operand in operands.split(",")] if operands else []
    for operand, written in _pair(mnemonic, specification.operands, texts):
        try:
            _apply_operand(word, operand, written)
        except Refusal as refusal:
            raise Refusal(refusal.message, refusal.hint, written) from None
    if mnemonic == "IADD" and word.get(8, 2) == 3:
        raise Refusal("IADD cannot negate both of its sources")
    return word


def _mnemonic(name: str) -> tuple[str, list[str]]:
    first, *suffixes = name.split(".")
    if name in SPECIFICATIONS:
        return name, []
    if first not in SPECIFICATIONS:
        near = difflib.get_close_matches(name.upper(), SPECIFICATIONS, 4, 0.5)
        hint = f"the nearest are {', '.join(near)}" if near else ""
        raise Refusal(f"Fermi has no instruction {name}", hint, first)
    return first, suffixes


def _apply_suffixes(word: Word, specification: Specification) -> None:
    left = list(word.suffixes)
    for group, required in specification.suffixes:
        if left and left[0] in group:
            word.apply(group[left.pop(0)])
        elif required:
            raise Refusal(f"{word.mnemonic} needs one of .{' .'.join(group)} here")
    if left:
        order = " ".join(f"[{'|'.join(group)}]" for group, _ in specification.suffixes)
        hint = f"its suffixes are, in order, {order}" if order else ""
        raise Refusal(f"{word.mnemonic} cannot take .{left[0]} here", hint, f".{left[0]}")


def _pair(mnemonic: str, operands: list[Operand], texts: list[str]) -> list[tuple[Operand, str]]:
    """A barrier's count of threads may be left out before its predicate."""
    lacks_one = mnemonic.startswith("BAR.RED") and len(texts) == len(operands) - 1
    if lacks_one and texts[-1].startswith(("P", "p", "!")):
        operands = [operand for operand in operands if operand.kind != "threads"]
    least, most = sum(not operand.optional for operand in operands), len(operands)
    if not least <= len(texts) <= most or "" in texts:
        count = most if least == most else f"{least} to {most}"
        given = "but one is empty" if "" in texts else f"not {len(texts)}"
        raise Refusal(f"{mnemonic} takes {count} operands, {given}")
    return list(zip(operands, texts, strict=False))


def _apply_operand(word: Word, operand: Operand, text: str) -> None:
    """Where an operand can be negated, a minus sets that bit even before a number."""
    marks = []
    if text[0] in operand.decorations and text[0] in "-~!":
        marks.append(text[0])
        text = text[1:].lstrip()
    elif re.match(r"[-~][Rc|F]", text):
        marks.append(text[0])
    if len(text) > 2 and text[0] == text[-1] == "|":
        marks.append("|")
        text = text[1:-1].strip()
    if text.endswith(".CC"):
        marks.append("c")
        text = text.removesuffix(".CC")
    for mark in marks:
        if mark not in operand.decorations:
            raise Refusal(f"this operand of {word.mnemonic} cannot be {_DECORATIONS[mark]}")
        word.put(operand.decorations[mark], 1, 1)
    KINDS[operand.kind](word, text, *([] if operand.start is None else [operand.start]))
