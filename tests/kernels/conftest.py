"""Fixtures that send every kernel call of a test to one target, emulated or real."""

import pytest

from warploom import runtime
from warploom.jit import Kernel

EMULATED = pytest.param(("emulator", "sm_90a"), id="emulator-sm_90a")
EMULATED_MMA = pytest.param(("emulator", "sm_80"), id="emulator-sm_80")
REAL = pytest.param(("gpu", None), id="gpu", marks=pytest.mark.gpu)
REAL_MMA = pytest.param(("gpu", "sm_90"), id="gpu-sm_90", marks=pytest.mark.gpu)


def _route(monkeypatch, machine, target):
    def call(kernel, *arguments):
        built = kernel.compile(*arguments, target=target)
        (built.emulate if machine == "emulator" else built)(*arguments)

    if machine == "gpu" and target and runtime.get_device().target.name != "sm_90a":
        pytest.skip("on any other chip than Hopper, the default target already uses mma.sync")
    if target:
        monkeypatch.setattr(Kernel, "__call__", call)


@pytest.fixture(params=[EMULATED, REAL])
def anywhere(request, monkeypatch):
    _route(monkeypatch, *request.param)


@pytest.fixture(params=[EMULATED, EMULATED_MMA, REAL, REAL_MMA])
def on_each_matrix_path(request, monkeypatch):
    """With wgmma and TMA, and with mma.sync and cp.async."""
    _route(monkeypatch, *request.param)


@pytest.fixture(params=[REAL, REAL_MMA])
def on_each_gpu_path(request, monkeypatch):
    _route(monkeypatch, *request.param)
