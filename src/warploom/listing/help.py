"""A line of help for common opcodes."""

from __future__ import annotations

import tomllib
from functools import cache
from importlib.resources import files

_UNIFORM = " The U form runs once for the whole warp, on uniform registers."


def explain(dialect: str, opcode: str) -> str:
    """What an opcode does, with or without its modifiers; or nothing if it is not known."""
    entries = _entries().get(dialect, {})
    separator = "_" if dialect == "amdgcn" else "."
    parts = opcode.split(separator)
    for length in range(len(parts), 0, -1):
        if text := entries.get(separator.join(parts[:length])):
            return text
    if dialect == "sass" and opcode.startswith("U") and (text := explain(dialect, opcode[1:])):
        return text + _UNIFORM
    return ""


@cache
def _entries() -> dict[str, dict[str, str]]:
    tables = tomllib.loads(files(__package__).joinpath("opcodes.toml").read_text("utf-8"))
    del tables["version"]
    return {
        dialect: {opcode: text for opcodes, text in table.items() for opcode in opcodes.split()}
        for dialect, table in tables.items()
    }
