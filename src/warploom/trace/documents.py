"""JSON documents, read within limits, whose mistakes are named by their path."""

from __future__ import annotations

import difflib
import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from warploom.errors import ArgumentError, Location

MOST_NESTING = 64
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[\[\]{}]', re.S)
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Node:
    """A value in a document, and where it stands, as in `benchmarks[2].label`."""

    value: Any
    file: str
    path: str = ""

    @property
    def place(self) -> str:
        return f"{self.file}: {self.path}" if self.path else self.file

    def refuse(self, problem: str, hint: str = "") -> NoReturn:
        raise ArgumentError(f"{self.place} {problem}", hint=hint)

    def expected(self, what: str) -> NoReturn:
        shown = json.dumps(self.value, ensure_ascii=False)
        self.refuse(f"must be {what}, not {shown if len(shown) <= 60 else shown[:57] + '...'}")

    def __contains__(self, key: str) -> bool:
        return key in self.members()

    def members(self) -> dict[str, Any]:
        return self.value if isinstance(self.value, dict) else self.expected("an object")

    def get(self, key: str, default: Any = _REQUIRED) -> Node:
        """An object's member, which is required unless it has a default."""
        if default is _REQUIRED and key not in self:
            self.refuse(f'lacks the key "{key}"')
        path = f"{self.path}.{key}" if self.path else key
        return Node(self.members().get(key, default), self.file, path)

    def allow(self, keys: Collection[str]) -> None:
        """Refuse any member but these and comments, and name the nearest known key."""
        for key in self.members():
            if key not in keys and not key.startswith("comment"):
                (nearest,) = difflib.get_close_matches(key[:60].lower(), keys, n=1, cutoff=0)
                self.get(key[:60], None).refuse("is an unknown key", f'did you mean "{nearest}"?')

    def items(self, least: int = 0, most: float = math.inf) -> Iterator[Node]:
        if not isinstance(self.value, list):
            self.expected("an array")
        if len(self.value) < least:
            self.refuse(f"has {len(self.value)} entries, but needs at least {least}")
        if len(self.value) > most:
            self.refuse(f"has {len(self.value):,} entries, but the limit is {most:,}")
        for index, item in enumerate(self.value):
            yield Node(item, self.file, f"{self.path}[{index}]")

    def text(self) -> str:
        return self.value if isinstance(self.value, str) else self.expected("a string")

    def choice(self, options: Collection[str]) -> str:
        return self.text() if self.text() in options else self.expected(" or ".join(options))

    def flag(self) -> bool:
        return self.value if isinstance(self.value, bool) else self.expected("true or false")

    def number(self, least: float = -1e18, most: float = 1e18) -> float:
        if type(self.value) not in (int, float) or self.value != self.value:
            self.expected("a number")
        if not least <= self.value <= most:
            self.expected(f"at least {least:,}" if self.value < least else f"at most {most:,}")
        return float(self.value)

    def integer(self, least: int = 0, most: int = 2**63 - 1) -> int:
        """Any number in range, cut toward zero."""
        self.number(least, most)
        return int(self.value)


def parse(text: str, file: str) -> Node:
    """A document's root. Of two members with one key the first counts, as in the examiner."""
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > MOST_NESTING:
            raise ArgumentError(f"{file} is nested deeper than the limit of {MOST_NESTING}")
    try:
        return Node(json.loads(text, object_pairs_hook=_first_wins), file)
    except json.JSONDecodeError as error:
        place = Location(file, error.lineno, error.colno)
        raise ArgumentError(f"this is not valid JSON: {error.msg}", place, source=text) from None
    except ValueError:
        raise ArgumentError(f"{file} holds a number with too many digits") from None


def _first_wins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        members.setdefault(key, value)
    return members
