"""Source without its comments and layout: what decides whether to compile again."""

from __future__ import annotations

import io
import re
import tokenize
from collections.abc import Iterator
from typing import NamedTuple

from warploom.errors import Location
from warploom.listing.model import Function, Line, Listing

END = "\n"
"""The token that ends a statement of Python or a directive of the preprocessor."""

_INDENT, _DEDENT = "\t+", "\t-"
_C_TOKEN = re.compile(
    r"""(?P<gap> //(?:\\\n|[^\n])* | /\*.*?\*/ | \\\n | [^\S\n]+ )
    | (?:u8|[uUL])?R"(?P<fence>[^\s(]{0,16})\(.*?(?:\)(?P=fence)"|\Z)
    | (?:u8|[uUL])?"(?:[^"\\\n]|\\.)*+"?\w* | (?:u8|[uUL])?'(?:[^'\\\n]|\\.)*+'?
    | \.?\d(?:[eEpP][+-]|'\w|[\w.])* | [\w$]+ | /\*.*
    | <<< | >>> | <=> | ->\*? | \.\.\. | \.\* | :: | \#\# | && | \|\| | \+\+ | --
    | (?:<<|>>|[-+*/%&|^<>=!])=? | .""",
    re.X | re.S,
)
_PTX_TOKEN = re.compile(r'(?P<gap>//[^\n]*|/\*.*?\*/|[^\S\n]+)|"[^"\n]*"|[\w$%.:]+|/\*.*|.', re.S)
_KNOW_THEIR_LINE = frozenset(["__LINE__", "assert", "__builtin_LINE"])


class Token(NamedTuple):
    text: str
    line: int
    spaced: bool = False
    """Whether white space or a comment comes before it."""


class Stripped:
    """The tokens of a source. Two sources with one `key` compile to the same code."""

    def __init__(self, source: str, language: str) -> None:
        self.language = language
        if language == "python":
            self.tokens = _python_tokens(source)
        else:
            self.tokens = list(_c_tokens(source, _PTX_TOKEN if language == "ptx" else _C_TOKEN))
        self.key: tuple[object, ...] = tuple(token.text for token in self.tokens)
        if language == "sass":
            self.key = (source,)  # Its lines matter, and it assembles in no time.
        elif language == "cuda" and not _KNOW_THEIR_LINE.isdisjoint(self.key):
            self.key += tuple(token.line for token in self.tokens)

    def moves_to(self, other: Stripped) -> dict[int, tuple[int, int]]:
        """For each line that has tokens, the first and last line that they are on in `other`."""
        moves: dict[int, tuple[int, int]] = {}
        for here, there in zip(self.tokens, other.tokens, strict=True):
            if here.text.strip() and here.text not in (_INDENT, _DEDENT):
                moves[here.line] = moves.get(here.line, (there.line,))[0], there.line
        return moves

    def listing(self, file: str) -> Listing:
        """One statement to a line."""
        lines: list[Line] = []
        words: list[Token] = []
        depth = brackets = 0
        braces = self.language != "python"
        for token in [*self.tokens, Token(END, 0)]:
            text = token.text
            depth -= text == _DEDENT or (braces and text == "}")
            brackets += (text == "(") - (text == ")")
            words += [] if text in (END, _INDENT, _DEDENT) else [token]
            if words and (text == END or (braces and text in (";", "{", "}") and brackets <= 0)):
                shown = "    " * min(depth, 16) + _joined(words)
                lines.append(Line(shown, frames=(Location(file, words[0].line),)))
                words = []
            depth += text == _INDENT or (braces and text == "{")
        return Listing("source", [Function(lines=lines)])


def _joined(tokens: list[Token]) -> str:
    """With one space wherever the source has any."""
    return "".join(" " * each.spaced + each.text for each in tokens).strip().replace("\n", "\\n")


def _c_tokens(source: str, pattern: re.Pattern[str]) -> Iterator[Token]:
    """Within a directive, white space counts: `#define F (x)` is not `#define F(x)`."""
    line, spaced, starts_line, in_directive = 1, False, True, False
    for found in pattern.finditer(source):
        text = found[0]
        if text == "\n":
            if in_directive:
                yield Token(END, line)
            spaced, starts_line, in_directive = True, True, False
        elif found["gap"]:
            spaced = True
        else:
            yield Token(
                " " + text if in_directive and spaced else text, line, spaced and not in_directive
            )
            in_directive |= starts_line and text == "#"
            spaced = starts_line = False
        line += text.count("\n")
    if in_directive:
        yield Token(END, line)


def _python_tokens(source: str) -> list[Token]:
    """Text that is not Python is one token, so that any change to it counts."""
    special = {tokenize.NEWLINE: END, tokenize.INDENT: _INDENT, tokenize.DEDENT: _DEDENT}
    tokens, end = [], (1, 0)
    try:
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type not in (tokenize.COMMENT, tokenize.NL, tokenize.ENDMARKER):
                text = special.get(token.type, token.string)
                tokens.append(Token(text, token.start[0], token.start != end))
                end = token.end
    except (tokenize.TokenError, SyntaxError, ValueError, SystemError):
        return [Token(source, 1)]
    return tokens
