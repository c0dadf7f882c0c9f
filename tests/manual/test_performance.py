"""The performance page shows the results that are kept beside it."""

import shutil
import subprocess
import sys

import pytest

from warploom import bench

from .pages import ROOT


def publish(*arguments):
    command = [sys.executable, ROOT / "tools/publish_results.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def page(tmp_path):
    shutil.copytree(ROOT / "docs/performance", tmp_path / "performance")
    return shutil.copyfile(ROOT / "docs/performance.md", tmp_path / "performance.md")


def add_example(page, **changes):
    rows = bench.read_csv(page.with_suffix("") / "results.csv")
    case = "vecadd", "n=4194304", "device"
    rows = [x._replace(kernel="saxpy") for x in rows if (x.kernel, x.shape, x.clock) == case]
    rows = [x if x.peer else x._replace(**changes) for x in rows]
    bench.write_csv(rows, page.with_suffix("") / "examples.csv")


def test_the_tables_are_those_of_the_kept_results():
    checked = publish("--check")
    assert checked.returncode == 0, checked.stderr


def test_new_results_replace_their_table_and_nothing_else(page):
    before = page.read_text("utf-8")
    add_example(page)
    assert "differs from its results" in publish(page, "--check").stderr
    assert page.read_text("utf-8") == before

    assert publish(page).returncode == 0
    head, _, rest = page.read_text("utf-8").partition("## Examples")
    examples, _, tail = rest.partition("\n## ")
    assert before.startswith(head)
    assert before.endswith(tail)
    assert [x.split(" | ")[0] for x in examples.splitlines() if x.startswith("| ")] == [
        "| Shape",
        "| 2²²",
    ]


def test_a_wrong_result_is_not_left_out_in_silence(page):
    untimed = dict.fromkeys(["median_us", "low_us", "high_us", "rate", "speedup"])
    add_example(page, status="wrong", **untimed)
    assert "saxpy at n=4194304 has no time to publish: wrong" in publish(page).stderr
