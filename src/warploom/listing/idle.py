"""The source lines that could have produced code, and produced none."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from warploom.listing.declarations import definitions
from warploom.listing.ptx_statements import instruction, statements
from warploom.listing.stripping import END, Stripped

_STRUCTURE = frozenset(["{", "}", "else", "do", ":", ";", END])
_LAST_WORDS = _STRUCTURE | {")"}


def idle_lines(source: str, language: str, busy: set[int]) -> list[int]:
    """`busy` has the lines that a listing names. A statement counts as a whole."""
    if not busy:
        return []
    if language == "ptx":
        return [
            each.line
            for each in statements(source)
            if instruction(each.text) and each.line not in busy
        ]
    stripped = Stripped(source, language)
    if language == "python":
        bodies = [body for body in _python_bodies(source) if not busy.isdisjoint(body)]
    else:
        bodies = [
            range(each.first_line + 1, each.last_line + 1) for each in definitions(stripped.tokens)
        ]
    inside = {line for body in bodies for line in body}
    idle = (span for span in _statements(stripped) if span[0] in inside and busy.isdisjoint(span))
    return [line for span in idle for line in span]


def _python_bodies(source: str) -> Iterator[range]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            yield range(node.body[0].lineno, (node.end_lineno or 0) + 1)


def _statements(stripped: Stripped) -> Iterator[range]:
    """The lines of each statement, or of each head such as `if (...)` that ends a line."""
    tokens = [token for token in stripped.tokens if not token.text.startswith("\t")]
    start = depth = 0
    for place, token in enumerate(tokens):
        depth += (token.text == "(") - (token.text == ")")
        ends_line = place + 1 == len(tokens) or tokens[place + 1].line > token.line
        if ends_line and depth <= 0 and token.text in _LAST_WORDS:
            words = {each.text for each in tokens[start : place + 1]}
            if not (words <= _STRUCTURE or "#" in words):
                yield range(tokens[start].line, token.line + 1)
            start = place + 1
