"""Drawn loops of dots give NumPy's result on the fast paths. `WARPLOOM_SEEDS` picks the seeds."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial

import pytest

from warploom import runtime

from .cases import Case
from .checks import check_on_gpu, compiled, reporting, under_some_schedule
from .dot_loops import draw_dot_loop

SEEDS = range(*map(int, os.environ.get("WARPLOOM_SEEDS", "28").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled
def test_the_emulator_gives_the_result(seed):
    def check(case: Case) -> None:
        built = compiled(case)
        with reporting(case, "the call"):
            case.check(partial(built.emulate, block_order=seed))

    under_some_schedule(draw_dot_loop(seed), check)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_the_gpu_gives_the_result(seed):
    under_some_schedule(
        replace(draw_dot_loop(seed), target=runtime.get_device().target), check_on_gpu
    )
