"""How the gradients of real kernels are run."""

from functools import partial

import pytest

from .differences import compiled, on_tiles


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request, monkeypatch):
    """The emulator runs the traced programs, or with `--all` what all the passes make of them."""
    if request.param == "gpu":
        return compiled
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")
    return compiled if request.config.getoption("--all") else partial(on_tiles, tile=32)
