"""The rows that a run gives, as a table for people and as CSV for programs."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import groupby
from typing import Literal, NamedTuple

from warploom.files import write_whole

FORMAT_VERSION = 1
Status = Literal["ok", "wrong", "failed", "missing"]


class Row(NamedTuple):
    """One contender in one case. Only a contender whose output was right has times."""

    device: str
    kernel: str
    shape: str
    dtype: str
    clock: str
    contender: str
    peer: bool
    status: Status
    median_us: float | None = None
    low_us: float | None = None
    high_us: float | None = None
    rate: float | None = None
    unit: str = ""
    speedup: float | None = None
    """The fastest peer's median over this one's."""
    error: float | None = None
    tolerance: float | None = None
    note: str = ""
    operations: float | None = None
    bytes: float | None = None
    software: str = ""
    date: str = ""

    @property
    def spread(self) -> float:
        """Half the range of the rounds, as a part of their median."""
        low, median, high = self.low_us, self.median_us, self.high_us
        return (high - low) / 2 / median if low and median and high else 0.0


def today() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d")


def table(rows: Iterable[Row]) -> str:
    """A heading for each case, and under it a line for each contender."""
    lines = []
    for case, group in groupby(rows, lambda row: (row.kernel, row.shape, row.dtype, row.clock)):
        contenders = list(group)
        width = max(17, *(len(row.contender) for row in contenders))
        lines.append(" ".join(case[:3]) + " (host time)" * (case[3] == "host"))
        lines += [f"  {row.contender:{width}} {_findings(row)}".rstrip() for row in contenders]
    return "\n".join(lines)


def _findings(row: Row) -> str:
    if row.median_us is None:
        return f"{row.status}: {row.note}"
    speedup = "" if row.speedup is None else f"{row.speedup:.3f}x"
    error = "" if row.error is None else f"  error {row.error:.1e}"
    return (
        f"{row.median_us:9.2f} us ±{row.spread:<6.1%}{row.rate:9.1f} {row.unit:7} {speedup:>7}"
        f"{error}  {row.note}"
    )


def _cell(value: object) -> str:
    if isinstance(value, str):
        # A spreadsheet would take anything else for a formula, a number or a date.
        return value if not value or value[0].isalpha() else f"'{value}"
    if isinstance(value, bool):
        return str(int(value))
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.6g}"


def to_csv(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """With a first column for the format's version."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["version", *columns])
    writer.writerows([FORMAT_VERSION, *map(_cell, row)] for row in rows)
    return text.getvalue()


def write_csv(rows: Iterable[Row], path: str | os.PathLike[str]) -> None:
    """Write the file whole. The columns are `version` and then the fields of `Row`."""
    write_whole(path, to_csv(Row._fields, rows))
