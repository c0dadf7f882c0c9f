"""The library's functions skip their checks for a call like an earlier one, and only then."""

import ctypes

import numpy as np
import pytest

import warploom as wl
from warploom import kernels, runtime
from warploom.jit import plans
from warploom.jit.tuning.store import Entry, Record, Trial
from warploom.kernels import arguments
from warploom.kernels.catalog import KERNELS

from ..jit.test_dispatch import read_parameters
from ..runtime import stand_in
from ..runtime.stand_in import STREAM, TorchTensor, aligned


@pytest.fixture(autouse=True)
def streams(driver, monkeypatch):
    """The library's kernels outlive a test, and its plans must not outlive the driver."""
    plans.forget_all()
    yield stand_in.install_frameworks(monkeypatch)
    plans.forget_all()


@pytest.fixture
def checks(monkeypatch):
    """The function's name for each call that was checked."""
    calls, original = [], arguments.output
    monkeypatch.setattr(arguments, "output", lambda *x: calls.append(x[0]) or original(*x))
    return calls


def tensor(*shape, dtype=np.float32):
    return TorchTensor(aligned(shape, dtype))


@pytest.mark.parametrize("shape", [(512,), (4, 128)])
def test_new_arrays_and_streams_reach_the_launch_unchecked(driver, streams, checks, shape):
    hints = [x.hint for x in read_parameters(driver, KERNELS["vecadd"], *map(tensor, [512] * 3))]
    for stream, given in ((0, True), (STREAM, True), (16, False)):
        streams.torch, (a, b, c) = stream, (tensor(*shape) for _ in "abc")
        result = kernels.vecadd(a, b, out=c if given else None)
        assert (result is c, result.shape, result.dtype) == (given, shape, c.dtype)
        passed = dict(zip(hints, driver.launches[-1].parameters, strict=True))
        assert [passed[name] for name in "abc"] == [x.data_ptr() for x in (a, b, result)]
        assert driver.launches[-1].stream == stream
    assert (len(checks), len(driver.launches)) == (1, 3)


def test_no_error_is_lost(driver):
    a, half = tensor(512), tensor(512, dtype=np.float16)
    kernels.vecadd(a, a, out=tensor(512))
    KERNELS["vecadd"](a, a, half)  # The bare kernel takes what the function does not.
    broadcast = TorchTensor(np.broadcast_to(aligned(1), 512))
    for b, out, message in [
        (a, half, "out is float16"),
        (a, tensor(256), "out has shape"),
        (half, None, "b is float16"),
        (None, None, "b must be an array"),
        (a.array, None, "is on the host"),
        (TorchTensor(a.array, device=1), None, "is on GPU 1"),
        (a, broadcast, "own elements overlap"),
    ]:
        with pytest.raises(wl.ArgumentError, match=message):
            kernels.vecadd(a, b, out=out)
    assert len(driver.launches) == 2


def test_arrays_that_come_to_overlap_get_a_plan_of_their_own(checks):
    a, b, c = (tensor(512) for _ in "abc")
    for out in (c, a, c, a):
        kernels.vecadd(a, b, out=out)
    assert len(checks) == 2


def test_an_option_counts(driver, checks):
    x, row, y = tensor(4, 128), tensor(128), tensor(4, 128)
    read_parameters(driver, KERNELS["layernorm"], x, row, row, y, 0.5)
    for eps in (0.5, 0.25, 0.5, 0.25):
        kernels.layernorm(x, row, row, eps, out=y)
    place = driver.expect.index(ctypes.c_float)
    assert [launch.parameters[place] for launch in driver.launches] == [0.5, 0.25] * 2
    assert len(checks) == 2
    with pytest.raises(wl.ArgumentError, match="eps must be a float"):
        kernels.layernorm(x, row, row, "0.5", out=y)


def test_the_function_takes_up_its_kernels_winner(driver, monkeypatch, tmp_path):
    def search(variant, call, schedule, *_):
        entry = Entry(variant, call.sizes, schedule, runtime.get_device().name)
        entry.save(Record("", winner=Trial(wl.Schedule().warps(16), "ok", 1e-6, 2.0)))

    monkeypatch.setenv("WARPLOOM_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr("warploom.jit.tuning.search.search", search)
    a, b, c = (tensor(512) for _ in "abc")
    kernels.vecadd(a, b, out=c)
    KERNELS["vecadd"].tune(a, b, c)
    kernels.vecadd(a, b, out=c)
    assert [launch.threads == 512 for launch in driver.launches] == [False, True]
