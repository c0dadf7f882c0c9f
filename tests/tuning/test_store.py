"""Which calls use a stored winner, seen in their launches on a stand-in driver."""

import json
from pathlib import Path

import numpy as np
import pytest

import warploom as wl
from warploom import runtime
from warploom.jit.tuning.store import Entry, Record, Trial
from warploom.kernels.catalog import KERNELS

from ..runtime import stand_in
from . import kernels

WINNER = wl.Schedule().warps(16)
ARRAYS = tuple(np.zeros((2, 512), np.float32))


def store_winner(schedule=WINNER, device=None):
    variant, call = wl.kernel(kernels.double).trace(*ARRAYS)
    entry = Entry(variant, call.sizes, wl.Schedule(), device or runtime.get_device().name)
    entry.save(Record("", winner=Trial(schedule, "ok", 1e-6, 2.0)))
    return entry.path


def warps_of(driver, kernel, arrays=ARRAYS):
    kernel(*arrays)
    return driver.launches[-1].threads // 32


def test_a_winner_serves_its_own_kernel_shape_dtype_and_schedule_alone(driver):
    store_winner()
    double = wl.kernel(kernels.double)
    assert warps_of(driver, double) == 16
    assert double.schedule_for(*ARRAYS) == WINNER
    assert double.compile(*ARRAYS).resources.threads == 512
    assert double.compile(*ARRAYS, target="sm_80").resources.threads != 512
    assert warps_of(driver, double, np.zeros((2, 1024), np.float32)) != 16
    assert warps_of(driver, double, np.zeros((2, 512), np.float16)) != 16
    assert warps_of(driver, double.with_schedule(wl.Schedule().warps(2))) == 2


def test_the_key_is_what_a_kernel_computes_and_not_where_it_stands(driver):
    def doubling(factor):
        def double(x: wl.Tensor, y: wl.Tensor) -> None:
            for i in wl.parallel(x.shape[0]):
                y[i] = factor * x[i]

        return wl.kernel(double)

    store_winner()
    assert doubling(2).schedule_for(*ARRAYS) == WINNER
    assert doubling(3).schedule_for(*ARRAYS) == wl.Schedule()


@pytest.mark.parametrize("other", [{"device": "Another"}, {"schedule": WINNER.tile(absent=4)}])
def test_another_cards_winner_and_one_that_no_longer_compiles_are_passed_over(driver, other):
    store_winner(**other)
    assert warps_of(driver, wl.kernel(kernels.double)) != 16


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: "[" * 100_000,
        lambda text: "[]",
        lambda text: json.dumps(json.loads(text) | {"version": 2}),
        lambda text: text.replace("1e-06", '"quick"'),
        lambda text: text.replace('"ok"', '"wrong"'),
    ],
)
def test_a_damaged_record_is_ignored_with_a_warning(driver, damage):
    path = store_winner()
    path.write_text(damage(path.read_text()))
    with pytest.warns(UserWarning, match="ignoring the tuning record"):
        assert wl.kernel(kernels.double).schedule_for(*ARRAYS) == wl.Schedule()


@pytest.mark.usefixtures("runner", "in_process")
def test_a_warm_kernel_takes_up_the_winner(driver, monkeypatch):
    stand_in.install_frameworks(monkeypatch)
    device = runtime.get_device()
    identity = staticmethod(lambda index: (device.name, device.target))
    monkeypatch.setattr("warploom.jit.tuning.search.ProblemRunner.identify", identity)
    double = wl.kernel(kernels.double).with_schedule(wl.Schedule().tile(i=256).persistent(False))
    arrays = [stand_in.TorchTensor(stand_in.aligned(512)) for _ in "xy"]
    assert warps_of(driver, double, arrays) == warps_of(driver, double, arrays) == 4
    double.tune(*arrays, seconds=600)
    assert warps_of(driver, double, arrays) == 1


def rewritten(x: wl.Tensor, label: wl.Tensor, y: wl.Tensor, step: int):
    """The language guards its maximum, makes its `+=` an atomic, and checks that `step` fits."""
    for m in wl.parallel(x.shape[0]):
        top, total = -wl.inf, 0.0
        for n in wl.serial(x.shape[1]):
            new = wl.maximum(top, wl.max(x[m, n], n))
            total, top = total * wl.exp(top - new) + wl.sum(wl.exp(x[m, n] - new), n), new
        y[label[m] * step] += total


def test_a_record_of_0_1_0_is_found_for_a_kernel_that_the_language_now_rewrites():
    x = np.zeros((8, 512), np.float32)
    variant, call = wl.kernel(rewritten).trace(x, np.zeros(8, np.int32), x[0].copy(), 2)
    entry = Entry(variant, call.sizes, wl.Schedule(), "NVIDIA H200")
    assert entry.path.stem == "4aa03c6e79f6625c89e5605167ed6332"


def scaled_points(x: wl.Tensor, y: wl.Tensor):
    for i, c in wl.parallel(x.shape[0], x.shape[1]):
        y[i, c] = x[i, c] * x.shape[1]


def test_a_record_of_0_1_0_is_found_for_rows_whose_length_is_now_built_in():
    x = np.zeros((64, 3), np.float32)
    variant, call = wl.kernel(scaled_points).trace(x, x.copy())
    entry = Entry(variant, call.sizes, wl.Schedule(), "NVIDIA H200")
    assert entry.path.stem == "94762665b8cfc79b316cd6d6bbf39daa"


@pytest.mark.parametrize("function", [kernels.searching, kernels.with_numbers])
def test_a_winner_of_0_1_0_is_found_for_what_is_now_computed_in_another_way(function, monkeypatch):
    """Commit 23be00c wrote these records."""
    monkeypatch.setenv("WARPLOOM_TUNING_DIR", str(Path(__file__).with_name("released")))
    arguments = np.zeros((8, 512), np.float16), np.zeros(8, np.int32), 2.0
    variant, call = wl.kernel(function).trace(*arguments)
    record = Entry(variant, call.sizes, wl.Schedule(), "NVIDIA H200").load()
    assert record.winner.schedule == wl.Schedule().warps(8)


SINCE_0_1_0 = "paged_attention", "rmsnorm", "cross_entropy"


@pytest.mark.parametrize("name", sorted(set(KERNELS) - {"attention", "scan", *SINCE_0_1_0}))
def test_a_winner_that_0_1_0_stored_is_found(name, monkeypatch):
    """Commit 23be00c wrote these records. Attention and scan had other source then."""
    monkeypatch.setenv("WARPLOOM_TUNING_DIR", str(Path(__file__).with_name("released")))
    variant, call = KERNELS[name].trace(*KERNELS[name].make_inputs(wl.bfloat16.numpy))
    record = Entry(variant, call.sizes, wl.Schedule(), "NVIDIA H200").load()
    assert record.winner.schedule == wl.Schedule().warps(8)
