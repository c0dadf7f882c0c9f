"""The lines of IR text as tokens, and the errors that point at one."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import TypeVar

from warploom.errors import IRError, Location

ATOM = r"""[^\s"#@()\[\]{},:=+*?]+"""
"""A name, a number or a value: anything up to a space or a punctuation mark."""
END = ""
"""The last token of every line."""
MAX_DIGITS = 20

_TOKEN = re.compile(
    rf"""[(),:=\[\]] | -?[0-9][0-9.]*e\+[0-9]+ | {ATOM} | @[0-9:@ ]* | "(?:[^"\\]|\\.)*+"? """
    r"| \#.* | \S",
    re.VERBOSE,
)
_INTEGER = re.compile(r"-?[0-9]+")
_NAME = re.compile(rf"(?!%){ATOM}")
Item = TypeVar("Item")


class Tokens:
    """A cursor in one line of a text. Columns are worked out only for an error."""

    def __init__(self, text: str, file: str) -> None:
        self.text, self.file = text, file
        self.lines = text.split("\n")
        self.line = 0
        self.items = [END]
        self.position = 0

    def next_line(self) -> bool:
        """Go to the next line that holds more than a comment, if there is one."""
        self.position = 0
        while self.line < len(self.lines):
            self.items = items = _TOKEN.findall(self.lines[self.line])
            self.line += 1
            if items and items[-1][0] == "#":
                items.pop()
            items.append(END)
            if len(items) > 1:
                return True
        self.items = [END]
        return False

    def peek(self) -> str:
        return self.items[self.position]

    def accept(self, token: str) -> bool:
        if self.items[self.position] != token:
            return False
        self.position += 1
        return True

    def expect(self, token: str) -> None:
        if self.items[self.position] != token:
            raise self.expected(repr(token) if token else "the end of the line")
        self.position += 1

    def name(self, what: str) -> str:
        token = self.peek()
        if not _NAME.fullmatch(token):
            raise self.expected(what)
        self.position += 1
        return token

    def at_integer(self) -> bool:
        return _INTEGER.fullmatch(self.peek()) is not None

    def integer(self) -> int:
        if not self.at_integer():
            raise self.expected("an integer")
        token = self.peek()
        if len(token.lstrip("-")) > MAX_DIGITS:
            raise self.error(f"an integer may have at most {MAX_DIGITS} digits")
        self.position += 1
        return int(token)

    def string(self) -> str:
        """A string in JSON's quotes and escapes."""
        token = self.peek()
        if not token.startswith('"'):
            raise self.expected("a string in quotes")
        try:
            text: str = json.loads(token)
        except ValueError:
            raise self.error("this string is unfinished or has a bad escape") from None
        self.position += 1
        return text

    def sequence(self, read: Callable[[], Item], close: str) -> tuple[Item, ...]:
        """Items with commas between them, up to and including `close`."""
        found = []
        while self.items[self.position] != close:
            found.append(read())
            if self.items[self.position] == ",":
                self.position += 1
            elif self.items[self.position] != close:
                raise self.expected(f"',' or {repr(close) if close else 'the end of the line'}")
        self.position += 1
        return tuple(found)

    def start(self) -> Location:
        """The place of this line's first token."""
        text = self.lines[self.line - 1]
        return Location(self.file, self.line, len(text) - len(text.lstrip()) + 1)

    def expected(self, what: str) -> IRError:
        token = self.peek()
        ending = "the end of the line" if self.position else "the end of the text"
        return self.error(f"expected {what}, found {repr(token[:40]) if token else ending}")

    def error(self, message: str, hint: str = "", position: int | None = None) -> IRError:
        """An error at the token at `position`, or else at the next one."""
        text = self.lines[self.line - 1]
        columns = [match.start() for match in _TOKEN.finditer(text)] + [len(text.rstrip())]
        column = columns[self.position if position is None else position] + 1
        return IRError(message, Location(self.file, self.line, column), hint, self.text)
