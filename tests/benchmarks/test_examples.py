"""The examples' benchmark, with PyTorch's CPU for a GPU and a script for its clock."""

import csv
from importlib import import_module
from itertools import product

import numpy as np
import pytest

import warploom as wl
from benchmarks import __main__ as command
from warploom import runtime
from warploom.errors import NoDeviceError

from ..measure.stand_ins import CpuRunner

SMALL = {
    **{f"gemm_bias_gelu/{k}": {"m": 24, "n": 40, "k": 56} for k in (768, 1024, 2048, 4096)},
    "rmsnorm_residual": {"m": 4, "n": 100},
    "cross_entropy": {"m": 4, "n": 100},
    "grouped_query_attention/full": {"heads": 4, "kv_heads": 2, "length": 20, "size": 16},
    "grouped_query_attention/causal": {"heads": 4, "kv_heads": 2, "length": 20, "size": 16},
    **{
        f"textbook_attention/{length}x{size}{causal}": {"batch": 1, "heads": 2, "length": 20}
        for length, size, causal in product((1024, 4096, 16384), (64, 128), ("", "_causal"))
    },
    "grouped_gemm": {"groups": 3, "m": 50, "n": 16, "k": 32},
    "int4_gemm/decode": {"n": 16, "k": 256},
    "int4_gemm/prefill": {"m": 40, "n": 16, "k": 256},
    **{f"mxfp4_gemm/{x}": {"m": 8, "n": 16, "k": 64} for x in ("decode", "prefill")},
    "fp8_grouped_gemm": {"groups": 2, "m": 20, "n": 128, "k": 128},
    **{f"rmsnorm_quantise/{x}": {"m": 4, "n": 128, "block": 128} for x in ("token", "block")},
    "stencil": {"m": 9, "n": 20},
    "transpose": {"m": 9, "n": 20},
    "histogram": {"n": 500},
    "two_pass_scan": {"n": 5000},
    "dropout": {"m": 4, "n": 100},
    **{f"sort_rows/{n}": {"m": 3, "n": 20} for n in (256, 1024, 4096)},
    **{f"top_k/{n}": {"m": 3, "n": 200} for n in (131072, 262208)},
    "sample_tokens": {"m": 8, "n": 200},
    "welford": {"m": 4, "n": 100},
    "gated_recurrence/wide": {"time": 20, "channels": 8},
    "gated_recurrence/long": {"time": 50, "channels": 8},
    "selective_scan": {"batch": 2, "channels": 4, "time": 20},
}
CUDA_ONLY = {
    "grouped_query_attention": {"cudnn"},
    "textbook_attention": {"cudnn"},
    "int4_gemm": {"pytorch"},
    "histogram": {"histc"},
    "dropout": {"philox by hand"},
}


def launch_reference(kernel, problem):
    """Stands for a launch, with the example's own NumPy reference."""
    import torch

    arguments = [runtime.view(x).numpy() if torch.is_tensor(x) else x for x in problem.arguments]
    answers, outputs = kernel.compute_reference(*arguments), problem.outputs
    pairs = zip(outputs, answers, strict=True) if type(outputs) is tuple else [(outputs, answers)]
    for output, answer in pairs:
        output.copy_(torch.from_numpy(np.ascontiguousarray(answer)))
    return outputs


@pytest.fixture
def suite(monkeypatch):
    pytest.importorskip("torch")
    module = import_module("benchmarks.examples")
    assert set(module.CASES) == set(SMALL)
    for name, case in module.CASES.items():
        monkeypatch.setitem(module.CASES, name, case._replace(sizes=case.sizes | SMALL[name]))
    monkeypatch.setattr(command, "open_runner", CpuRunner)
    monkeypatch.setattr("warploom.measure.contenders.REST_SECONDS", 0)
    return module


@pytest.fixture
def run(suite, tmp_path):
    """Gives the exit status, and the CSV's rows by contender."""

    def call(*arguments):
        status = command.main(
            ["examples", *arguments, "--no-compile", f"--out={tmp_path}/rows.csv"]
        )
        with (tmp_path / "rows.csv").open() as file:
            return status, {row["contender"]: row for row in csv.DictReader(file)}

    return call


@pytest.mark.filterwarnings("ignore:kernels run on the")
@pytest.mark.parametrize("name", [x for x in SMALL if "textbook" not in x or "1024x64" in x])
def test_the_peers_do_the_examples_work(name, suite, run, monkeypatch):
    monkeypatch.setattr(suite, "launch", launch_reference)
    status, rows = run(name)
    untimed = {contender for contender, row in rows.items() if row["status"] != "ok"}
    assert status == 0
    assert untimed <= CUDA_ONLY.get(name.partition("/")[0], set())
    assert all(rows[contender]["note"] and not rows[contender]["rate"] for contender in untimed)


@pytest.mark.filterwarnings("ignore:kernels run on the")
def test_a_schedule_gets_a_row_and_a_bad_one_fails_alone(run, monkeypatch):
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")
    good, bad = wl.Schedule().warps(2), wl.Schedule().tile(z=4)
    options = [f"--schedule=transpose={schedule.to_json()}" for schedule in (good, bad)]
    status, rows = run("transpose", *options)
    assert status == 1
    assert {contender: (row["status"], row["speedup"]) for contender, row in rows.items()} == {
        "warploom": ("ok", "3"),
        "warps(2)": ("ok", "1.5"),
        "tile(z=4)": ("failed", ""),
        "pytorch": ("ok", "1"),
    }


def test_a_short_walk_is_repeated_and_times_are_for_one_call(suite, run, monkeypatch):
    monkeypatch.setattr(suite, "launch", launch_reference)
    monkeypatch.setattr("warploom.measure.runner.SHORTEST_REPLAY", 2.5)
    _, rows = run("transpose")
    # Five walks over two sets take the first contender's one second.
    assert float(rows["warploom"]["median_us"]) == 1e5


@pytest.mark.parametrize("name", ["rmsnorm_residual", "histogram"])
def test_an_example_that_writes_nothing_is_wrong(name, suite, run, monkeypatch):
    monkeypatch.setattr(suite, "launch", lambda kernel, problem: problem.outputs)
    status, rows = run(name)
    assert (status, rows["warploom"]["status"], rows["warploom"]["median_us"]) == (1, "wrong", "")


@pytest.mark.parametrize(
    ("argument", "message"),
    [("gemm", "unknown case 'gemm'"), ("--schedule=stencil={", "not JSON")],
)
def test_a_mistake_is_reported(argument, message, suite, capsys):
    assert command.main(["examples", argument]) == 1
    assert message in capsys.readouterr().err


def test_without_a_gpu_the_status_is_77(monkeypatch):
    def open_runner():
        raise NoDeviceError("there is no GPU")

    monkeypatch.setattr(command, "open_runner", open_runner)
    assert command.main(["examples"]) == 77
