"""Drawn kernels of several loops in one launch, with the race check on and blocks in any order."""

import os
from unittest import mock

import numpy as np
import pytest

from warploom import emulator
from warploom.errors import EmulationError
from warploom.ir import ops
from warploom.ir.rewrite import clone_program, rewrite
from warploom.passes.schedule import choose_grain

from ..passes.stopping import after
from .dependent_loops import TENSORS, DependentLoops

SEEDS = range(*map(int, os.environ.get("WARPLOOM_SEEDS", "0:8").split(":")))
BLOCKS = 1, 3, 40


def check(drawn, run):
    run(arguments := drawn.arguments())
    for found, expected in zip(arguments[: len(TENSORS)], drawn.expected(), strict=True):
        np.testing.assert_array_equal(found, expected, f"{drawn.sizes}\n{drawn.source()}")


def distributed(drawn, stage="distribute"):
    """With three seeds in four, tiles get counters wherever they can, whatever that costs."""
    kernel, cost = drawn.kernel(), 0 if drawn.seed % 4 != 2 else choose_grain._ROUND_TRIPS
    with mock.patch.object(choose_grain, "_ROUND_TRIPS", cost):
        return after(stage, kernel, *drawn.arguments(), schedule=kernel.schedule)


def shuffled(program, blocks, order):
    return lambda given: emulator.run(program, given, resident=blocks, block_order=order)


@pytest.mark.parametrize("seed", SEEDS)
def test_on_the_emulator(seed):
    program = distributed(drawn := DependentLoops(seed))
    check(drawn, shuffled(program, BLOCKS[seed % len(BLOCKS)], seed))
    check(drawn, shuffled(program, 6, seed + 1))


@pytest.mark.parametrize("seed", SEEDS[::8])
def test_as_threads(seed):
    drawn = DependentLoops(seed)
    check(drawn, shuffled(distributed(drawn, "unroll"), 3, seed))


@pytest.mark.parametrize("seed", [5, 7])
def test_each_lost_wait_is_a_race(seed):
    program = distributed(drawn := DependentLoops(seed))
    assert len(program.body.find(ops.WaitFor)) >= 2
    for number in range(len(program.body.find(ops.WaitFor))):
        wait = (broken := clone_program(program)).body.find(ops.WaitFor)[number]
        rewrite(broken.body, lambda builder, op, wait=wait: [] if op is wait else None)
        with pytest.raises(EmulationError, match="race"):
            for order in range(4):
                check(drawn, shuffled(broken, 6, order))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_on_the_gpu(seed):
    drawn = DependentLoops(seed)
    kernel = drawn.kernel()
    for _ in range(5):
        check(drawn, lambda given: kernel(*given))
