"""Source text to statements, in the layout that asfermi defined."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from warploom.errors import Location
from warploom.sass.errors import AssemblyError, Refusal

MAX_SOURCE_CHARACTERS = 2**28
MAX_LINE_CHARACTERS = 2**16
MAX_STATEMENT_CHARACTERS = 4096

_COMMENT = re.compile(r"//|/\*")
_LABEL = re.compile(r"([^\s:;!@\[{][^\s:\[{]*):\s*")
_HEX_WORD = re.compile(r"0[xX][0-9a-fA-F]{1,8}")
_BLANKS = str.maketrans(dict.fromkeys([*range(32), 0xA0, 0xFEFF], " "))


class Statement(NamedTuple):
    """A directive, an instruction, a line of constants or the use of a macro."""

    text: str
    location: Location
    verbatim: bool = True
    """Whether the text is as in the file, so that places within it can be pointed at."""

    def error(self, refusal: Refusal) -> AssemblyError:
        offset = max(self.text.find(refusal.culprit), 0) if self.verbatim else 0
        location = self.location._replace(column=self.location.column + offset)
        return AssemblyError(refusal.message, location, refusal.hint)


MasterParser = Callable[[str, Location, "Comments"], Iterable[Statement]]


class Comments:
    """Takes the comments out of successive lines."""

    def __init__(self) -> None:
        self.opened: Location | None = None
        """The start of a block comment that has not ended."""

    def pieces(self, text: str, line: Location) -> list[tuple[str, int]]:
        """The stretches between comments, each with its offset in the line."""
        place, pieces = 0, list[tuple[str, int]]()
        while True:
            if self.opened:
                if (end := text.find("*/", place)) < 0:
                    return pieces
                self.opened, place = None, end + 2
            found = _COMMENT.search(text, place)
            pieces.append((text[place : found.start() if found else None], place))
            if not found or found[0] == "//":
                return pieces
            self.opened, place = line._replace(column=found.start() + 1), found.end()


def lines(source: str, file: str) -> Iterator[tuple[str, Location]]:
    """Each line, with the place of its first character that is not blank."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise AssemblyError(f"{file} exceeds the limit of {MAX_SOURCE_CHARACTERS:,} characters")
    start = number = 0
    while start < len(source):
        end, number = source.find("\n", start), number + 1
        end = len(source) if end < 0 else end
        text, start = source[start:end], end + 1
        if not text.isprintable():
            text = text.translate(_BLANKS)
        if len(text) > MAX_LINE_CHARACTERS:
            problem = f"this line exceeds the limit of {MAX_LINE_CHARACTERS:,} characters"
            raise AssemblyError(problem, Location(file, number))
        yield text, Location(file, number, len(text) - len(text.lstrip()) + 1)


def asfermi_statements(line: str, location: Location, comments: Comments) -> Iterable[Statement]:
    """A line has one directive, or labels and instructions with `;` between them."""
    if comments.opened or "/" in line or ";" in line or ":" in line:
        return _divided(line, location, comments)
    text = line.strip()
    return (checked(Statement(text, location)),) if text else ()


def _divided(line: str, location: Location, comments: Comments) -> Iterator[Statement]:
    file, number = location[:2]
    for piece, offset in comments.pieces(line, location):
        for part in piece.split(";"):
            text = part.strip()
            column, offset = offset + len(part) - len(part.lstrip()) + 1, offset + len(part) + 1
            while ":" in text and (label := _LABEL.match(text)):
                yield Statement(f"!Label {label[1]}", Location(file, number, column), False)
                text, column = text[label.end() :], column + label.end()
            if text:
                yield checked(Statement(text, Location(file, number, column)))


def checked(statement: Statement) -> Statement:
    """A kernel's name may fill a line, as those of C++ templates do."""
    text = statement.text
    if len(text) > MAX_STATEMENT_CHARACTERS:
        most = MAX_LINE_CHARACTERS if text[:8].lower() == "!kernel " else MAX_STATEMENT_CHARACTERS
        if len(text) > most:
            problem = f"this statement exceeds the limit of {most:,} characters"
            raise AssemblyError(problem, statement.location)
    return statement


def whole_number(text: str, what: str, most: int, least: int = 0) -> int:
    """A directive's argument, in decimal or hex."""
    if not re.fullmatch(r"-?(0[xX][0-9a-fA-F]{1,32}|[0-9]{1,32})", text):
        raise Refusal(f"{what} is a whole number, not {text!r}", culprit=text)
    value = int(text, 16 if "x" in text.lower() else 10)
    if not least <= value <= most:
        raise Refusal(f"{what} runs from {least:,} to {most:,}, and cannot be {text}", culprit=text)
    return value


def new_label(arguments: list[str], defined: Container[object]) -> str:
    """The name that a `!Label` gives."""
    if len(arguments) != 1:
        raise Refusal("a label has one name", "write !Label NAME")
    if arguments[0] in defined:
        raise Refusal(f"this kernel already has a label {arguments[0]}", culprit=arguments[0])
    return arguments[0]


def raw_bytes(arguments: list[str], counts: tuple[int, ...]) -> bytes:
    """What a `!RawInstruction` gives. `counts` says how many words it may have."""
    if len(arguments) not in counts or not all(map(_HEX_WORD.fullmatch, arguments)):
        count = " or ".join(map(str, counts))
        raise Refusal(f"a raw instruction is {count} hex words of 32 bits, the lowest first")
    return b"".join(int(part, 16).to_bytes(4, "little") for part in arguments)
