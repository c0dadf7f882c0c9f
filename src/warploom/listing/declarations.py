"""The functions that a CUDA C++ source defines, as far as its tokens tell."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warploom.listing.stripping import Token
from warploom.toolchain.demangling import demangle, short_name

_LONGEST_HEAD = 2000
_ATTRIBUTES = frozenset(["__attribute__", "alignas", "decltype", "noexcept"])


class Definition(NamedTuple):
    name: str
    is_kernel: bool
    parameters: tuple[tuple[str, ...], ...]
    """The words of each."""
    template: tuple[tuple[str, ...], ...]
    """The words of each template parameter."""
    first_line: int
    last_line: int

    @property
    def names(self) -> tuple[str, ...]:
        """Of the parameters."""
        return tuple(map(_declared, self.parameters))

    def guess(self) -> str:
        """An instance of a template, with `float` for a type and 32 for a number."""
        arguments = [
            "float" if words[0] in ("typename", "class") else "true" if words[0] == "bool" else "32"
            for words in self.template
            if words and "=" not in words
        ]
        return f"{self.name}<{', '.join(arguments)}>"


def definitions(tokens: Sequence[Token]) -> Iterator[Definition]:
    """Those marked `__global__` or `__device__`."""
    words = [token.text for token in tokens]
    start = done = 0
    for place, word in enumerate(words):
        if word in (";", "{", "}", "\n"):
            start = place + 1
        if place < done or word not in ("__global__", "__device__"):
            continue
        name, done = _find_head(words, place)
        if name and words[done : done + 1] == ["{"]:
            body, done = done, _closing(words, done, "{", "}")
            listed = _split(words[name + 2 : _closing(words, name + 1, "(", ")")])
            template = _template(words[start:body])
            lines = tokens[name].line, tokens[done].line
            declared = tuple(each for each in listed if each not in ((), ("void",)))
            yield Definition(words[name], word == "__global__", declared, template, *lines)


def definition_of(symbol: str, defined: Sequence[Definition]) -> Definition | None:
    """The one that a symbol was compiled from, unless overloads leave a doubt."""
    name = short_name(symbol).partition("<")[0].rpartition("::")[2]
    found = [each for each in defined if each.name == name]
    if types := parameter_types(symbol):
        found = [each for each in found if len(each.parameters) == len(types)]
    return found[0] if len({each.names for each in found}) == 1 else None


def parameter_types(symbol: str) -> list[str]:
    """As far as a mangled symbol tells them."""
    text = demangle(symbol).replace("(anonymous namespace)", "")
    words = re.findall(r"\w+|\S", text)
    if words[-1:] != [")"]:
        return []
    opening = len(words) - 1 - _closing(words[::-1], 0, ")", "(")
    return [" ".join(each) for each in _split(words[opening + 1 : -1]) if each]


def _find_head(words: list[str], place: int) -> tuple[int, int]:
    """Where a function's name is, or 0, and where its declaration stops."""
    name, stop = 0, min(len(words), place + _LONGEST_HEAD)
    while place < stop and words[place] not in (";", "{", "="):
        if words[place] == "(":
            before = words[place - 1]
            is_attribute = before in _ATTRIBUTES or before[:2] == before[-2:] == "__"
            name = name or (0 if is_attribute or not before.isidentifier() else place - 1)
            place = _closing(words, place, "(", ")")
        place += 1
    return name, place


def _closing(words: Sequence[str], start: int, opener: str, closer: str) -> int:
    depth = 0
    for place in range(start, len(words)):
        depth += (words[place] == opener) - (words[place] == closer)
        if not depth:
            return place
    return len(words) - 1


def _template(head: list[str]) -> tuple[tuple[str, ...], ...]:
    if head[:2] != ["template", "<"]:
        return ()
    return tuple(_split(head[2 : _closing(head, 1, "<", ">")]))


def _split(words: list[str]) -> list[tuple[str, ...]]:
    """At the commas that no bracket holds."""
    items: list[list[str]] = [[]]
    depth = 0
    for word in words:
        depth += (word in ("(", "<", "[")) - (word in (")", ">", "]")) - 2 * (word == ">>")
        if word == "," and depth <= 0:
            items.append([])
        else:
            items[-1].append(word)
    return [tuple(item) for item in items]


def _declared(words: tuple[str, ...]) -> str:
    """A parameter's name, or nothing if it has none."""
    stop = next((place for place, word in enumerate(words) if word in ("=", "[")), len(words))
    return words[stop - 1] if stop > 1 and words[stop - 1].isidentifier() else ""
