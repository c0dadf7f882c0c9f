import json
from pathlib import Path

import pytest

from tests.trace.samples import detailed
from warploom.trace import read_trace, write_trace

ORIGINAL = Path(__file__).parents[1] / "trace" / "original"
CONFIG = ORIGINAL / "scenario.json"


def test_a_prediction_is_written_scored_and_drawn(warploom):
    report = warploom("sched", "simulate", CONFIG, "--target", "sm_90", "--out", "p q", "--json")
    assert [log["blocks"] for log in report.json["logs"]] == [40, 200]
    assert read_trace("p q/priority_1_0.json").simulated
    score = warploom("sched", "compare", "p q", ORIGINAL, "--at-least", "99", "--json")
    assert (score.status, score.json["total"]["on_time"]) == (0, 240)
    drawn = warploom("sched", "plot", "p q", ORIGINAL, "--kind", "cdf,html", "--json")
    assert drawn.json["files"] == [
        f"plots/priority_1{side}.{kind}"
        for side in ("-simulated", "")
        for kind in ("cdf.png", "html")
    ]
    assert all(Path(name).stat().st_size for name in drawn.json["files"])


def test_a_crop_changes_every_kind_of_plot(warploom):
    whole, cropped = (
        warploom("sched", "plot", ORIGINAL, "--format", "svg", "--json", *options).json["files"]
        for options in (("--out", "whole"), ("--out", "cropped", "--end", "0.001"))
    )
    pairs = zip(map(Path, whole), map(Path, cropped), strict=True)
    assert [one.read_bytes() != other.read_bytes() for one, other in pairs] == [True] * 8


def test_a_poor_prediction_fails_the_comparison(warploom):
    warploom("sched", "simulate", CONFIG, "--target", "sm_75")
    outcome = warploom("sched", "compare", "results", ORIGINAL, "--at-least", "90")
    assert (outcome.status, outcome.out.splitlines()[2].split()[:3]) == (1, ["K1", "200", "0.0%"])


def test_a_kernel_is_simulated_with_its_own_grid_and_a_given_duration(warploom):
    benchmark = {"filename": "vecadd", "additional_info": {"shape": {"n": 10**6}}}
    root = {"name": "n", "max_iterations": 1, "max_time": 0, "benchmarks": [benchmark]}
    Path("c.json").write_text(json.dumps(root))
    assert "whose duration is unknown" in warploom("sched", "simulate", "c.json").err
    assert warploom("sched", "simulate", "c.json", "--block-duration", "2000").status == 0
    (kernel,) = read_trace("results/vecadd_0.json").kernels
    assert kernel.blocks > 100
    assert kernel.ends - kernel.starts == pytest.approx(2e-6, abs=2e-9)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("walk", CONFIG), 2, "there is no action 'walk'"),
        (("compare", CONFIG), 2, "warploom sched compare PREDICTED RECORDED"),
        (("run", CONFIG, "--target", "sm_80"), 2, "run takes no --target"),
        (("run", "missing.json"), 1, "cannot read missing.json"),
        (("simulate", CONFIG, "--target", "gfx942"), 1, "only NVIDIA's rules"),
        (("plot", CONFIG), 1, "is not a log"),
        (("plot", "."), 1, "holds no logs"),
        (("plot", ORIGINAL, "--kind", "pie"), 1, "there is no plot 'pie'"),
        (("plot", ORIGINAL, "--start", "9"), 1, "would show no time"),
        (("plot", ORIGINAL, "--kind", "html", "--end", "nan"), 1, "would show no time"),
        (("plot", ORIGINAL, "--kind", "perfetto", "--start", "9"), 1, "would show no time"),
    ],
)
def test_mistakes_are_named(warploom, arguments, status, message):
    outcome = warploom("sched", *arguments)
    assert (outcome.status, message in outcome.err) == (status, True), outcome.err


def test_tracing_a_kernel_needs_a_gpu(warploom, monkeypatch):
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")
    assert warploom("run", "vecadd", "--trace").status == 77
    assert warploom("run", "vecadd", "--out", "trace.json").status == 2
    assert "it needs --trace" in warploom("run", "vecadd", "--detail").err


def test_detail_is_drawn_where_there_is_some(warploom):
    write_trace(detailed(), "k.json")
    drawn = warploom(
        "sched", "plot", "k.json", "--kind", "detail,html", "--blocks", "1-3", "--json"
    )
    assert drawn.json["files"] == ["plots/k.detail.png", "plots/k.html", "plots/k.detail.html"]
    page = Path("plots/k.detail.html").read_text("utf-8")
    assert ("compute, block 0" in page, "compute, block 1" in page) == (False, True)
    assert "there are 0, 1" in warploom("sched", "plot", "k.json", "--blocks", "7").err
    assert "numbers and ranges" in warploom("sched", "plot", "k.json", "--blocks", "all").err
    assert "no detail" in warploom("sched", "plot", ORIGINAL, "--kind", "detail").err


@pytest.mark.gpu(alone=True)
def test_run_reports_a_trace_and_writes_it_as_a_log(warploom):
    outcome = warploom("run", "vecadd", "--trace", "--out", "trace.json", "--json")
    (summary,) = outcome.json["trace"]
    assert summary["blocks"] == read_trace("trace.json").kernels[0].blocks
    assert 0 <= summary["idle_share"] < 1
    outcome = warploom("run", "vecadd", "--trace", "--detail", "--json")
    assert outcome.json["detail"][0]["shares"][0]["what"] == "compute"


def test_the_manuals_configuration_is_simulated(warploom):
    manual = (Path(__file__).parents[2] / "docs" / "scheduling.md").read_text("utf-8")
    Path("two.json").write_text(manual.split("```json")[1].split("```")[0])
    logs = warploom("sched", "simulate", "two.json", "--json").json["logs"]
    assert [(log["label"], log["blocks"]) for log in logs] == [("bulk", 600), ("urgent", 100)]


def test_a_kernels_schedule_is_refused_at_its_place(warploom):
    entry = {"filename": "vecadd", "additional_info": {"schedule": {"warps": 8}}}
    root = {"name": "k", "max_iterations": 1, "max_time": 0, "benchmarks": [entry]}
    Path("k.json").write_text(json.dumps(root))
    outcome = warploom("sched", "simulate", "k.json", "--json")
    assert outcome.json["version"] == 1
    assert "k.json: benchmarks[0].additional_info.schedule is wrong" in outcome.err
