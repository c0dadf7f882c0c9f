"""Results that a spreadsheet has saved again load, or the message names the cause."""

import csv
import io
import re

import pytest

from warploom import bench
from warploom.bench import Row
from warploom.errors import ArgumentError

PLACE = "A card é", "gemm", "m=1000,n=1000,k=1000", "bfloat16", "device"
ROWS = [
    Row(*PLACE, "=ours", False, "ok", 1250.5, 1249.0, 1260.25, 1.59936, "TFLOP/s", operations=2e9),
    Row(*PLACE, "triton", True, "missing", note='No "triton", here; sorry', date="2026-01-02"),
]


@pytest.fixture
def saved(tmp_path):
    """Saves ROWS again, with each cell and then the whole table changed."""

    def save(cell=str, table=list, delimiter=",", encoding="utf-8"):
        path, text = tmp_path / "my results.csv", io.StringIO()
        bench.write_csv(ROWS, path)
        cells = csv.reader(path.read_text("utf-8").splitlines())
        csv.writer(text, delimiter=delimiter).writerows(table([[*map(cell, x)] for x in cells]))
        path.write_bytes(text.getvalue().encode(encoding))
        return path

    return save


def swap(old, new):
    return lambda cell: new if cell == old else cell


def german(cell):
    if not re.fullmatch(r"\d+\.\d+", cell):
        return cell
    return f"{float(cell):,}".translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"encoding": "utf-8-sig"},
        {"encoding": "cp1252"},
        {"encoding": "utf-16", "delimiter": "\t"},
        {"cell": german, "delimiter": ";"},
        {"cell": swap("1250.5", "1,250.50")},
        {"cell": swap("1260.25", "1,26025E+03")},
        {"cell": swap("0", "FALSE")},
        {"cell": swap("median_us", " Median us")},
        {"cell": lambda cell: cell.removeprefix("'")},
        {"table": lambda rows: [["My run"], [], *rows, [""] * 30]},
        {"table": lambda rows: [["extra", *row[::-1]] for row in rows]},
    ],
)
def test_it_loads(saved, changes):
    assert bench.read_csv(saved(**changes)) == ROWS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cell": swap("1250.5", "01-May")}, r":2: median_us is '01-May', which is no number"),
        ({"cell": swap("1250.5", "12505")}, "not between low_us and high_us"),
        ({"cell": swap("1.59936", "159936")}, "but median_us makes it 1.59936"),
        ({"cell": lambda cell: "1,250" if re.match(r"\d+\.", cell) else cell}, "two readings"),
        ({"cell": swap("1250.5", "")}, "needs a positive number"),
        ({"cell": swap("1", "2")}, "reads version 1"),
        ({"cell": swap("rate", "speed")}, "has no column rate"),
        ({"cell": swap("ok", "x" * 2000)}, "a cell has over"),
        ({"table": lambda rows: rows[:1]}, "no results"),
        ({"table": lambda rows: rows[1:]}, "no header"),
        ({"table": lambda rows: rows + rows[1:2] * 2000}, "limit of 2,000 rows"),
        ({"table": lambda rows: [*rows, [*rows[1], "more"]]}, ":4: the row has more cells"),
        ({"table": lambda rows: [*rows, ["1", "Other", *rows[1][2:]]]}, "device is 'Other'"),
        ({"table": lambda rows: [*rows, [*rows[1][:-1], "later"]]}, "this case already has"),
    ],
)
def test_or_the_cause_is_named(saved, changes, message):
    with pytest.raises(ArgumentError, match=message):
        bench.read_csv(saved(**changes))
