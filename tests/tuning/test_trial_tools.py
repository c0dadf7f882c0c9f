"""Recording trials with the stand-in runner, and scoring and fitting the cost model on them."""

from dataclasses import replace
from pathlib import Path

import pytest

import warploom as wl
from tools import record_trials, score_cost_model
from tools.trials import COLUMNS, Case, Row, read_rows, write_rows
from warploom import passes
from warploom.errors import ArgumentError
from warploom.jit.tuning.space import Space
from warploom.targets import get_target
from warploom.targets.rates import UNMEASURED

from .stand_ins import WARPS_SECONDS, EmulatedRunner

HOPPER = get_target("sm_90a")
SMALL = Case("vecadd", "n=300", "float32")


def rivals(case, target=HOPPER):
    variant, call, _ = case.trace()
    program, context = variant.traced.program, passes.Context(target, sizes=call.sizes)
    return dict(record_trials.schedules(program, context)), Space(program, context)


@pytest.mark.usefixtures("in_process")
def test_trials_are_recorded_once_and_scored(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(record_trials, "SEEDS", 6)
    path = tmp_path / "trials.csv"
    record_trials.record(path, [Case("gemm", "q=1"), SMALL], 600, EmulatedRunner)
    assert "gemm has no size q" in capsys.readouterr().err
    default, *others = rows = read_rows(path)
    assert (default.card, default.case, default.schedule) == ("A pretence", SMALL, wl.Schedule())
    assert [x.seconds for x in others] == [WARPS_SECONDS[x.schedule.warp_count] for x in others]
    assert len({x.seconds for x in others}) > 1

    record_trials.record(path, [SMALL], 600, EmulatedRunner)
    record_trials.record(path, [SMALL._replace(shape="n=400")], 0, EmulatedRunner)
    assert read_rows(path) == rows

    score_cost_model.score(path, fitting=True)
    printed = capsys.readouterr().out
    assert f"{default.seconds / min(x.seconds for x in others) - 1:+.1%}" in printed
    assert "l2_bytes=" in printed


def test_the_defaults_choices_are_among_the_trials_and_splits_are_too():
    texts, _ = rivals(Case("gemm", "m=256,n=256,k=8192"))
    del texts[wl.Schedule()]
    assert {dict(x.splits)["k"] for x in texts} == {1, 2, 4, 8}
    assert all(x.tiles and x.warp_count and x.is_persistent is not None for x in texts)
    texts, space = rivals(Case("gemm", "m=4096,n=3072,k=128"))
    default = texts.pop(wl.Schedule())
    assert space.forecast(wl.Schedule()).choice.teams == 2
    assert default in texts.values()


def test_the_list_of_calls_is_seeded_and_its_examples_exist():
    assert record_trials.cases(1) == record_trials.cases(1) != record_trials.cases(2)
    root = Path(__file__).parents[2]
    assert all((root / case.kernel.partition(":")[0]).is_file() for case in record_trials.EXAMPLES)


def test_a_fit_finds_the_rates_that_made_the_times(tmp_path):
    """The times are the model's own, for a chip of 8 multiprocessors with a slower L2."""
    chip = replace(HOPPER, multiprocessors=8)
    true = replace(chip.rates, l2_bytes=36)
    rows = []
    for shape in ("m=1024,n=1024,k=128", "m=768,n=512,k=1024"):
        texts, _ = rivals(case := Case("gemm", shape), chip)
        rows += [Row("Pretence", chip, case, schedule, 1) for schedule in texts]
    write_rows(tmp_path / "trials.csv", rows)
    calls = score_cost_model.by_call(read_rows(tmp_path / "trials.csv"))
    for timed in calls:
        timed.trials[:] = [x._replace(seconds=x.cycles(true) / 2e9) for x in timed.trials]
    fitted = score_cost_model.fit(calls, UNMEASURED)
    assert fitted.l2_bytes == pytest.approx(36, rel=0.15)  # `fresh_reads` explains some of it.
    assert {"search_cycles", "l2_bytes"} & fitted.assumed == {"search_cycles"}
    assert max(timed.slowdown(fitted) for timed in calls) < 1.01


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a,sm_90a,132,gemm", "8 fields, not 4"),
        ('a,sm_90a,132,gemm,m=1,float16,"{""version"":1}",nan', "above 0"),
        ("a,sm_90a,132,gemm,m=1,float16,fast,1", "not JSON"),
        ('a,sm_9,132,gemm,m=1,float16,"{""version"":1}",1', "unknown target"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    path = tmp_path / "trials.csv"
    path.write_text(f"{','.join(COLUMNS)}\r\n\r\n{line}\r\n", "utf-8-sig")
    with pytest.raises(ArgumentError, match=rf"(?s)trials.csv:3.*{message}"):
        read_rows(path)
