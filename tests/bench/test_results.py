"""The table and the CSV."""

import csv
from pathlib import Path

import pytest

from warploom import bench
from warploom.bench import Row

PLACE = "A card", "gemm", "m=1,n=2,k=3", "bfloat16", "device"
TIMED = Row(*PLACE, "warploom", False, "ok", 10.0, 9.0, 11.0, 1.5, "TFLOP/s", 0.8, 0.001, 0.01)
ABSENT = Row(*PLACE, "triton", True, "missing", note="No module named 'triton'")


def written(rows, path):
    bench.write_csv(rows, path)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_table_groups_contenders_under_their_case():
    assert [" ".join(line.split()) for line in bench.table([TIMED, ABSENT]).splitlines()] == [
        "gemm m=1,n=2,k=3 bfloat16",
        "warploom 10.00 us ±10.0% 1.5 TFLOP/s 0.800x error 1.0e-03",
        "triton missing: No module named 'triton'",
    ]


def test_each_row_of_the_csv_stands_on_its_own(tmp_path):
    timed, absent = written([TIMED, ABSENT], tmp_path / "results.csv")
    assert (timed["version"], timed["device"], timed["shape"]) == ("1", "A card", "m=1,n=2,k=3")
    assert (float(timed["median_us"]), timed["peer"]) == (10, "0")
    assert (absent["status"], absent["median_us"], absent["peer"]) == ("missing", "", "1")


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", "\tx", "007", "1-2"])
def test_text_stays_text_in_a_spreadsheet(name, tmp_path):
    (row,) = written([TIMED._replace(contender=name, note='a,"b"\né')], tmp_path / "results.csv")
    assert (row["contender"], row["note"]) == (f"'{name}", 'a,"b"\né')


def test_every_column_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "bench.md").read_text(encoding="utf-8")
    assert [name for name in ("version", *Row._fields) if f"`{name}`" not in manual] == []
