"""The workloads at their small sizes, compiled for sm_90a and run on the emulator."""

import inspect

import pytest

from warploom import bench

from ..measure.stand_ins import CpuRunner

torch = pytest.importorskip("torch")

from benchmarks import __main__ as command  # noqa: E402
from benchmarks.workloads import CASES, SMALL_CASES  # noqa: E402
from benchmarks.workloads.cases import Work  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:kernels run on the")


@pytest.fixture(autouse=True)
def _emulate(monkeypatch):
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")


@pytest.mark.parametrize("name", SMALL_CASES)
@pytest.mark.sampled
def test_a_workload_is_right(name):
    torch.manual_seed(0)
    work = SMALL_CASES[name].make("cpu", **SMALL_CASES[name].sizes)
    assert work.bytes > 0
    assert work.checker()(work.ours()).passed


def test_each_full_size_names_its_workloads_parameters():
    assert {name.partition("/")[0] for name in CASES} == set(SMALL_CASES)
    for case in CASES.values():
        assert ["device", *case.sizes] == [*inspect.signature(case.make).parameters]


@pytest.mark.parametrize(("last", "error"), [(4.0, 0), (4.5, 0.1), (torch.nan, torch.inf)])
def test_the_error_is_the_worst_results_by_norm(last, error):
    right = torch.tensor([3.0, 4.0])
    check = Work(print, lambda: (right, right), {}, bytes=8).checker()
    assert check((right, torch.tensor([3.0, last]))) == (pytest.approx(error), 0.02, not error)


def test_the_command_reports_a_refusal_and_times_the_rest(monkeypatch, tmp_path):
    monkeypatch.setattr(command, "open_runner", CpuRunner)
    monkeypatch.setattr("warploom.measure.contenders.REST_SECONDS", 0)
    names = "fp8_gemm/square", "adamw_step/layer", "dropout_philox/activations"
    for name in names:
        monkeypatch.setitem(CASES, name, SMALL_CASES[name.partition("/")[0]])
    monkeypatch.setattr("benchmarks.workloads.fp8.f8", torch.float8_e4m3fnuz)
    assert command.main(["workloads", *names, "--no-compile", f"--out={tmp_path}/rows.csv"]) == 1
    refused, _, *others = bench.read_csv(tmp_path / "rows.csv")
    assert (refused.contender, refused.status, refused.median_us) == ("warploom", "failed", None)
    assert refused.note.startswith("Refused: a has the unsupported dtype")
    assert [(row.contender, row.speedup) for row in others] == [
        ("warploom", 2),
        ("fused", 1),
        ("warploom", 2),
        ("torch, unchecked", 1),
    ]
