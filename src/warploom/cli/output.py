"""What commands print. Results go to standard output, and errors and notes to standard error.

Everything is printed as it is: no text is read as markup.
"""

from __future__ import annotations

import io
import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from warploom.errors import WarploomError

FAILED = 1
NO_DEVICE = 77
JSON_VERSION = 1
"""Of what the commands print, unless it is a format with a version of its own."""


def say(text: str = "") -> None:
    print(text)


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def table(rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns, never wrapped or cut."""
    lines = list(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(map(str.ljust, line, widths)).rstrip())


def print_json(document: dict[str, Any]) -> None:
    """Strict JSON, which has no infinity or NaN: they become null."""
    say(json.dumps(_finite({"version": JSON_VERSION} | document), indent=2, allow_nan=False))


def report(error: WarploomError, as_json: bool) -> None:
    print(f"error: {error}", file=sys.stderr)
    if as_json:
        place = error.location
        location = {"file": place.file, "line": place.line, "column": place.column}
        details = {
            "kind": type(error).__name__,
            "message": error.message,
            "hint": error.hint,
            "location": location if place.line else None,
        }
        print_json({"error": details})


def tolerate_any_text() -> None:
    """Escape what the terminal's encoding lacks, so that no name or path can stop a command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _finite(item: object) -> object:
    match item:
        case float():
            return item if math.isfinite(item) else None
        case dict():
            return {key: _finite(value) for key, value in item.items()}
        case list() | tuple():
            return [_finite(part) for part in item]
    return item
