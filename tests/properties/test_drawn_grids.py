"""Drawn grids whose iterations share a block, against the same statements in plain Python."""

import os

import numpy as np
import pytest

from .grids import DrawnGrid

SEEDS = range(*map(int, os.environ.get("WARPLOOM_SEEDS", "0:3").split(":")))
WITH_A_DEAD_LOOP = 442


def check(seed, run):
    drawn = DrawnGrid(seed)
    arguments, kernel = drawn.arguments(), drawn.kernel()
    run(kernel, arguments)
    for found, expected in zip(arguments, drawn.expected(), strict=True):
        np.testing.assert_array_equal(found, expected, f"{kernel.schedule}\n{drawn.source()}")


@pytest.mark.parametrize("seed", [*SEEDS, WITH_A_DEAD_LOOP])
def test_on_the_emulator(seed):
    check(seed, lambda kernel, given: kernel.compile(*given, target="sm_90a").emulate(*given))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_on_the_gpu(seed):
    check(seed, lambda kernel, given: kernel(*given))
