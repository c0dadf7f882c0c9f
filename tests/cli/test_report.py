"""`warploom report`, on rows whose figures are easy to follow."""

import csv
import shutil
from pathlib import Path

import pytest

from warploom import bench
from warploom.bench import Case, Row

HOSTILE = r"a|b <i> *c* [d](e) \input{x} 50% $y_ & ~ é 字"


def timed(case, contender, microseconds, device="A card"):
    rate, unit = case.rate(microseconds / 1e6)
    place = device, case.kernel, case.shape, case.dtype, case.clock
    times = microseconds, 0.9 * microseconds, 1.1 * microseconds, rate, unit
    row = Row(*place, contender, contender != "warploom", "ok", *times)
    return row._replace(operations=case.arithmetic, bytes=case.bytes)


def test_every_figure_comes_from_the_results(warploom):
    triad, add = (Case.of(name, "float32", n=10**6) for name in ("triad", "vecadd"))
    gemm = Case.of("gemm", "bfloat16", m=1024, n=1024, k=1024)
    rows = [timed(triad, "warploom", 3.0), timed(add, "warploom", 4.0), timed(add, "pytorch", 8.0)]
    rows += [
        timed(gemm, name, time) for name, time in [("warploom", 8), ("triton", 9), ("cublas", 1)]
    ]
    bench.write_csv(rows, "results.csv")
    outcome = warploom("report", "results.csv", "--out", "out", "--no-pdf", "--json")
    assert [case["speedup"] for case in outcome.json["cases"]] == [2, 0.125]
    for chart in ("roofline", "gemm", "bandwidth"):
        assert Path("out", f"{chart}.png").read_bytes().startswith(b"\x89PNG")

    text = Path("out/report.md").read_text("utf-8")
    assert "as fast in 1 and slower in 1. The geometric mean of its speed is 0.500." in text
    assert "| 1000000 float32 | 4.000 | ±10.0% | 3,000 | 75% | pytorch | 8.000 | 2.000 |" in text
    stats = list(csv.DictReader(Path("out/charts_stats.csv").read_text("utf-8").splitlines()))
    rates = {(row["chart"], row["series"]): float(row["rate"]) for row in stats}
    assert (rates["bandwidth", "triad"], rates["bandwidth", "pytorch"]) == (4000, 1500)
    assert rates["roofline", "vecadd"] == 0.25


def test_text_stays_text(warploom):
    row = timed(Case.of("scan", "float32", n=1000), "warploom", 1.0, HOSTILE)
    failed = row._replace(contender=HOSTILE, peer=True, status="failed", note=HOSTILE)
    bench.write_csv([row._replace(kernel=HOSTILE), failed], "results.csv")
    outcome = warploom("report", "results.csv", "--out", "my report")
    markdown = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable("table")
    title = markdown.parse(Path("my report/report.md").read_text("utf-8"))[1]
    assert [(x.type, x.content) for x in title.children] == [("text", f"Warploom on the {HOSTILE}")]
    assert r"\textbackslash{}input\{x\} 50\%" in Path("my report/report.tex").read_text("utf-8")
    assert Path("my report/report.pdf").exists() == bool(shutil.which("pdflatex")), outcome.err


def test_without_tex_there_is_a_note(warploom, monkeypatch):
    monkeypatch.setenv("WARPLOOM_PDFLATEX", "absent")
    bench.write_csv([timed(Case.of("triad", "float32", n=1000), "warploom", 1.0)], "results.csv")
    outcome = warploom("report", "results.csv", "--out", "out")
    assert (outcome.status, Path("out/report.tex").exists()) == (0, True)
    assert "there is no PDF" in outcome.err


def test_a_bad_file_writes_nothing(warploom):
    Path("results.csv").write_text("name,age\n")
    outcome = warploom("report", "results.csv", "--out", "out")
    assert (outcome.status, Path("out").exists()) == (1, False)
    assert "no header of benchmark results" in outcome.err
