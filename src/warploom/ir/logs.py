"""The logs through which a launch reports to the host: their layout, and how they are read.

A log is a table of int64. Its first row is a header. Each later one is a position of a `report`:
the number of its `message`, which run of any report it belongs to, and its values. A float is kept
as the bits of a float64.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from string import Formatter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.errors import RunError
from warploom.ir import ops
from warploom.ir.dtypes import DType

ROWS, RUNS, UNHEARD = range(3)
"""The header: the rows asked for, the runs so far, and whether nobody will read this log."""
MOST_ROWS = {"print": 65536, "error": 1024}

Rows = NDArray[np.int64]


class Line(NamedTuple):
    source: ops.Report | ops.Message
    values: Sequence[Any]

    def __str__(self) -> str:
        values, pieces = iter(self.values), []
        for text, field, style, _ in Formatter().parse(self.source.template):
            pieces.append(text)
            if field is not None:
                value = next(values)
                pieces.append(format(value.item(), style) if style else str(value))
        return "".join(pieces)


def read(messages: Sequence[ops.Message], fetch: Callable[[int], Rows]) -> list[Line]:
    """The lines of the log that some messages share. `fetch` gives its first so many rows."""
    kind, numbered = messages[0].kind, {message.number: message for message in messages}
    asked = int(fetch(1)[0, ROWS])
    rows = fetch(1 + min(asked, MOST_ROWS[kind]))[1:] if asked else np.zeros((0, 2), np.int64)
    lines = []
    # Within a run, the positions come first among the values, and so decide the order.
    for number, _, *words in sorted(rows.tolist(), key=lambda row: row[1:]):
        message = numbered[number]
        lines.append(Line(message, list(map(_value, message.dtypes, words))))
    if kind == "print" and asked > len(rows):
        more = ops.Message(messages[0].log, 0, kind, "... and {:,} more lines", ())
        lines.append(Line(more, [np.int64(asked - len(rows))]))
    return lines


def _value(dtype: DType, word: int) -> Any:
    bits = np.array(word, np.int64)
    return (bits.view(np.float64) if dtype.is_float else bits).astype(dtype.numpy)[()]


def deliver(lines: Iterable[Line]) -> None:
    """Print what was printed, and then raise the first error."""
    printed: list[str] = []
    errors: list[Line] = []
    for line in lines:
        if line.source.kind == "print":
            printed.append(f"{line}\n")
        else:
            errors.append(line)
    sys.stdout.write("".join(printed))
    if errors:
        raise RunError(str(errors[0]), errors[0].source.location)
