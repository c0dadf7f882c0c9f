"""Finding the syntax tree of a Python function."""

from __future__ import annotations

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType

from warploom.errors import KernelError, Location

MAX_SOURCE_CHARACTERS = 4_000_000

Definition = ast.FunctionDef | ast.Lambda
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

_IN_A_FILE = "put it in a file, or use IPython or a notebook"
_EXECUTED = "register text that is given to exec in linecache.cache"
_WITHOUT_SOURCE = {
    "<stdin>": f"Python does not keep what it reads from its prompt: {_IN_A_FILE}",
    "<string>": f"Python does not keep the text after -c: {_IN_A_FILE}; {_EXECUTED}",
    "<timed exec>": "IPython does not keep the text under %%time: define it in a cell of its own",
}


class Source:
    """One parsed file."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self.lines = file, text.split("\n")
        self.definitions: defaultdict[int, list[Definition]] = defaultdict(list)
        for node in ast.walk(ast.parse(text, file)):
            if isinstance(node, Definition):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
                self.definitions[first].append(node)

    def locate(self, node: ast.expr | ast.stmt, caller: Location | None = None) -> Location:
        """Python counts columns in bytes of UTF-8, and a `Location` in characters."""
        line, column = self.lines[node.lineno - 1], node.col_offset
        if not line.isascii():
            column = len(line.encode()[:column].decode())
        return Location(self.file, node.lineno, column + 1, caller)


def remember(function: FunctionType) -> None:
    """Read a function's file now, so that a later edit cannot change what the function means."""
    with suppress(KernelError):
        _text(function.__code__.co_filename, function.__code__)


def definition_of(function: FunctionType) -> tuple[Source, Definition]:
    code = function.__code__
    place = Location(code.co_filename, code.co_firstlineno)
    linecache.lazycache(code.co_filename, function.__globals__)
    try:
        source = _parse(code.co_filename, _text(code.co_filename, code))
    except (SyntaxError, ValueError, RecursionError) as error:
        message = f"the source of {code.co_name} does not parse: {error}"
        raise KernelError(message, place, "reload the module if its file changed") from None
    matches = [node for node in source.definitions[code.co_firstlineno] if _defines(node, code)]
    if not matches:
        raise KernelError(
            f"the source has no plain def or lambda for {code.co_name} here",
            place,
            "reload the module if its file changed; async functions cannot be kernels or helpers",
        )
    return source, max(matches, key=lambda node: node.col_offset)


@lru_cache(maxsize=4096)
def assigned_names(node: ast.AST) -> frozenset[str]:
    """The names that a function or a statement binds in its own scope."""
    return frozenset(_bindings(node))


def _bindings(node: ast.AST) -> Iterator[str]:
    pending = list(ast.iter_child_nodes(node))
    while pending:
        child = pending.pop()
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        elif isinstance(child, ast.FunctionDef):
            yield child.name
        elif not isinstance(child, ast.Lambda | _COMPREHENSIONS):
            pending += ast.iter_child_nodes(child)


@lru_cache(maxsize=4096)
def _text(file: str, code: CodeType) -> str:
    linecache.checkcache(file)
    text = "".join(
        line if line.endswith("\n") else f"{line}\n" for line in linecache.getlines(file)
    )
    if not text:
        raise KernelError(
            f"cannot find the source of {code.co_name}, which was defined in {file}",
            hint=_WITHOUT_SOURCE.get(file, f"{_IN_A_FILE}; {_EXECUTED}"),
        )
    if len(text) > MAX_SOURCE_CHARACTERS:
        raise KernelError(
            f"{file} has {len(text):,} characters, and the limit is {MAX_SOURCE_CHARACTERS:,}",
            hint=f"move {code.co_name} to a smaller file",
        )
    return text


_parse = lru_cache(maxsize=64)(Source)


def _defines(node: Definition, code: CodeType) -> bool:
    names = [argument.arg for argument in node.args.posonlyargs + node.args.args]
    if names != list(code.co_varnames[: code.co_argcount]):
        return False
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name
    # Several lambdas may start on one line. The positions of the instructions tell them apart.
    body = node.body
    first, last = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    starts = [
        (line, column)
        for line, _, column, end_column in code.co_positions()
        if line and column is not None and end_column
    ]
    inside = not starts or any(first <= start < last for start in starts)
    return code.co_name == "<lambda>" and inside
