"""An instruction's text, taken apart into a shape and the values that fill it.

    @!P0 FFMA.FTZ R1, -R2.reuse, c[0x0][0x10], R3

has the key `FFMA.FTZ R#, R#, c[#][#], R#`, the flags `1-` and `1r`, a guard, and the values
0, 1, 2, 0x0, 0x10 and 3. A program has few shapes, so all work on them is cached.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from warploom.sass.errors import Refusal

_NUMBER = r"""-?0[xX][0-9a-fA-F]+ | -?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?(?![0-9,]*\})
    | [-+]?(?:INF|[QS]NAN(?:\(0x[0-9a-fA-F]+\))?) | `\([^()\s]+\)"""
_VALUE = re.compile(
    rf"""(?=[-+`0-9UBRPSIQ]) (?<![\w.])
    (U?[RP]|S?B|) ((?<=[RPB])(?:[0-9]+|[ZT]) | (?<![RPB])(?:{_NUMBER})) (?!\w)""",
    re.VERBOSE,
)
_HEAD = re.compile(r"(?:@(!?)(U?P)#\s+)?([^\s#]+)\s*(.*)", re.DOTALL)
_COMMA = re.compile(r",(?![^{]*\})")
_FILE = re.compile(r"(U?[RP]|S?B|)#")
_BARE_ADDRESS = re.compile(r"\[(?:U?R#[.\w]*\+?)+(?=\][.\w]*$)")
_ALIAS = re.compile(r"(?<=^IMAD)\.(MOV|SHL|IADD)\b")
_BARRED = re.compile(r"(?:[^.\[]|\[[^\]]*\])*")

FLAG_NAMES = {"-": "negated", "~": "inverted", "!": "negated", "|": "made absolute", "r": "reused"}


class Shape(NamedTuple):
    key: str
    flags: frozenset[str]
    """Each is an operand's position, then one of `FLAG_NAMES`."""
    guard: str
    """The guard's register file, or nothing. A guard's number is the first value."""
    guard_negated: bool
    implied: tuple[int, ...]
    """Where in the values an address lacks its offset of 0."""
    alias: str
    """`MOV`, `SHL` or `IADD`, where IMAD is written so."""


def split(text: str) -> tuple[Shape, list[str]]:
    parts = _VALUE.split(text)
    values = parts[2::3]
    del parts[2::3]
    shape = _shape(tuple(parts))
    for place in shape.implied:
        values.insert(place, "0x0")
    return shape, values


@lru_cache(maxsize=2**16)
def _shape(parts: tuple[str, ...]) -> Shape:
    text = "".join(part + "#" * (index % 2) for index, part in enumerate(parts))
    head = _HEAD.fullmatch(text.strip())
    if not head or any("#" in part for part in parts):
        raise Refusal("cannot read this as an instruction", "write [@P0] NAME operand, operand")
    negated, guard, name, rest = head.groups("")
    operands, flags, implied, count = [], set(), [], int(bool(guard))
    for position, written in enumerate(_COMMA.split(rest) if rest else ()):
        operand, marks = _undecorated(written)
        flags |= {f"{position}{mark}" for mark in marks}
        if bare := _BARE_ADDRESS.search(operand):
            operand = f"{operand[: bare.end()]}+#{operand[bare.end() :]}"
            implied.append(count + operand.count("#") - 1)
        operands.append(operand)
        count += operand.count("#")
    alias = _ALIAS.search(name)
    key = f"{_ALIAS.sub('', name)} {', '.join(operands)}".rstrip()
    return Shape(
        key, frozenset(flags), guard, bool(negated), tuple(implied), alias[1] if alias else ""
    )


def _undecorated(operand: str) -> tuple[str, str]:
    operand = re.sub(r" ?([\[\]+]) ?", r"\1", " ".join(operand.split()))
    marks = ""
    if operand.startswith(("-", "~", "!")):
        marks, operand = operand[0], operand[1:]
    if operand.startswith("|") and operand.count("|") == 2:
        marks, operand = marks + "|", operand.replace("|", "")
    if ".reuse" in operand:
        marks, operand = marks + "r", operand.replace(".reuse", "", 1)
    return operand, marks


def operands_of(key: str) -> list[str]:
    rest = key.partition(" ")[2]
    return rest.split(", ") if rest else []


def mnemonic_of(key: str) -> str:
    return key.partition(" ")[0].partition(".")[0]


def files_of(key: str) -> list[str]:
    """The register file of each value, or nothing for a number."""
    return _FILE.findall(key)


def template(key: str, flags: Collection[str]) -> str:
    """The key with its flags put back, for the `%` operator to fill."""
    operands = []
    for position, operand in enumerate(operands_of(key)):
        marks = {flag[-1] for flag in flags if flag[:-1] == str(position)}
        core = _BARRED.findall(operand)[0]
        suffix = ".reuse" * ("r" in marks) + operand[len(core) :]
        if "|" in marks:
            core = f"|{core}|"
        operands.append("".join(sorted(marks & set("-~!"))) + core + suffix)
    return f"{key.partition(' ')[0]} {', '.join(operands)}".rstrip().replace("#", "%s")


def imad_alias(key: str, values: list[str]) -> str:
    """What NVIDIA calls an IMAD whose operands make it a move, a shift or an addition."""
    name, operands = key.partition(" ")[0], operands_of(key)
    if name not in ("IMAD", "IMAD.U32") or len(operands) != 4 or "UR#" in operands:
        return ""
    first, second, adds_zero = values[1], values[2], operands[3] == "R#" and values[-1] == "Z"
    if first == "Z" or (operands[2] == "R#" and second == "Z"):
        return "MOV"
    if operands[2] != "#" or second.startswith("`"):
        return ""
    factor = int(second, 16 if "x" in second.lower() else 10) % 2**32
    if factor == 0 or (factor == 1 and adds_zero):
        return "MOV"
    if factor == 1:
        return "IADD"
    return "SHL" if adds_zero and factor.bit_count() == 1 and factor not in (2**16, 2**31) else ""
