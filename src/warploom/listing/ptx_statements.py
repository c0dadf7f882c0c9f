"""PTX text cut into statements, and what each instruction does with its registers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

NAME = r"[A-Za-z_$%][\w$]*"
STRING = r'"(?:[^"\\\n]|\\.)*+"?'
"""One that is left open ends with its line, or each quote in it would start another search."""
WORD = re.compile(rf"({STRING}|[A-Za-z_$%](?<![\w$.%:].)[\w$]*)")
"""A name that is no part of a directive, a modifier or a number; or a string, to be left alone."""

_COMMENT = re.compile(rf"{STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_STATEMENT = re.compile(
    rf"""[{{}}]
    | {NAME}[ \t]*:(?!:)
    | (?:\.(?:version|target|address_size|file|loc|section)\b|\#)[^\n{{]*
    | \.[bu](?:8|16|32|64)[ \t][^\n{{}};]*
    | (?:\.\w+\s+){{0,3}}\.(?:entry|func)\b(?:[^{{;"]|{STRING};?)*;?
    | [^\s;](?:[^;"]+|{STRING})*+;?""",
    re.X,
)
_INSTRUCTION = re.compile(r"(?:@(!?[\w$%]+)\s+)?([a-z][\w.:]*)\s*(.*)", re.S)
_FIRST_OPERAND = re.compile(r"\{[^}]*\}(?:\|[^,]*)?|\([^)]*\)|[^,]*")
_NO_RESULT = ("bra", "brx", "bar", "nanosleep", "pmevent", "stackrestore", "tcgen05.dealloc")


class Statement(NamedTuple):
    text: str
    """With its white space collapsed."""
    line: int
    last_line: int


class Instruction(NamedTuple):
    guard: str
    opcode: str
    operands: str

    @property
    def names(self) -> tuple[list[str], list[str]]:
        """The names that it reads, and those that it writes."""
        first = _FIRST_OPERAND.match(self.operands)
        results = first[0] if first else ""
        has_none = self.opcode.startswith(_NO_RESULT) and ".red" not in self.opcode
        if has_none or results.startswith("[") or (self.is_call and not results.startswith("(")):
            results = ""
        accumulates = self.opcode.startswith("wgmma.mma_async")
        inputs = self.operands if accumulates else self.operands[len(results) :]
        return WORD.findall(f"{inputs} {self.guard}"), WORD.findall(results)

    @property
    def is_call(self) -> bool:
        return self.opcode.partition(".")[0] == "call"


def statements(text: str) -> Iterator[Statement]:
    """Each brace, label, directive and instruction, however it is spread over lines."""
    bare = _COMMENT.sub(_blank, text) if "/" in text else text
    line, position = 1, 0
    for found in _STATEMENT.finditer(bare):
        line += bare.count("\n", position, found.start())
        position, words = found.start(), found[0].rstrip()
        collapsed = words if '"' in words and "\n" not in words else " ".join(words.split())
        yield Statement(collapsed, line, line + words.count("\n"))


def instruction(statement: str) -> Instruction | None:
    found = _INSTRUCTION.fullmatch(statement.removesuffix(";").rstrip())
    if not found or statement.endswith(":"):
        return None
    return Instruction(found[1] or "", found[2], found[3])


def _blank(found: re.Match[str]) -> str:
    return found[0] if found[0].startswith('"') else " " + "\n" * found[0].count("\n")
