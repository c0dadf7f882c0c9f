"""Drawn kernels give NumPy's result after every pass, and on the GPU.

`WARPLOOM_SEEDS=1000` runs seeds 0 to 999, and `WARPLOOM_SEEDS=412:413` only seed 412.
"""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial

import pytest

from warploom import emulator, passes, runtime
from warploom.errors import EmulationError
from warploom.ir import ops
from warploom.targets import get_target

from .cases import FAMILIES, Case, draw_case
from .checks import (
    check_call,
    check_every_stage,
    check_on_gpu,
    compiled,
    stages,
    under_some_schedule,
)

USUAL_SEEDS = range(2 * len(FAMILIES))
SEEDS = range(*map(int, os.environ.get("WARPLOOM_SEEDS", str(len(USUAL_SEEDS))).split(":")))
FURTHER_SEEDS = range(len(USUAL_SEEDS), 7 * len(FAMILIES))
"""Only their finished code is run, which takes a tenth of the time."""


@pytest.mark.parametrize("seed", SEEDS)
def test_every_pass_keeps_the_result(seed):
    def check(case: Case) -> None:
        check_every_stage(case)
        if case.drawing.overlaps:  # Only a call can run those.
            check_call(case)
        assert compiled(case).binary.startswith(b"\x7fELF")

    under_some_schedule(draw_case(seed), check)


@pytest.mark.parametrize("seed", FURTHER_SEEDS)
def test_a_call_gives_the_result(seed):
    under_some_schedule(draw_case(seed), check_call)


@pytest.mark.skipif(len(SEEDS) < len(USUAL_SEEDS), reason="too few seeds to judge by")
def test_few_drawn_schedules_are_refused():
    def outcome(seed: int) -> str:
        return under_some_schedule(draw_case(seed), lambda case: list(stages(case)))

    seeds = SEEDS[: len(USUAL_SEEDS)]
    refused = [seed for seed in seeds if outcome(seed) == "schedule refused"]
    assert len(refused) <= len(seeds) // 5, refused


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_the_gpu_gives_the_result(seed):
    case, device = draw_case(seed), runtime.get_device()
    # Plain sm_90 stands in for the chips that multiply with mma.sync.
    plain = not case.target.tma and device.runs(get_target("sm_90"))
    under_some_schedule(
        replace(case, target=get_target("sm_90") if plain else device.target), check_on_gpu
    )


def test_a_seed_always_draws_the_same_case():
    assert all(str(draw_case(seed)) == str(draw_case(seed)) for seed in range(len(FAMILIES)))


@pytest.mark.parametrize("seed", range(len(FAMILIES)))
def test_a_pass_that_loses_the_writes_is_named(seed, monkeypatch):
    def lose_writes(step, program, context):
        for block in [program.body, *(b for op in program.body.walk() for b in op.blocks)]:
            block.ops = [op for op in block.ops if not isinstance(op, ops.Store | ops.Atomic)]

    monkeypatch.setattr(passes.Pass, "run", lose_writes)
    cases = map(draw_case, (seed, seed + 1, seed + 2, seed + 3))
    case = next(case for case in cases if not case.drawing.overlaps)
    with pytest.raises((AssertionError, EmulationError), match=f"is {passes.PASSES[0].name}, for"):
        check_every_stage(case)


def test_a_write_outside_the_outputs_is_caught():
    def scribble(program, *arguments):
        emulator.run(program, arguments)
        arguments[0].base[arguments[0].base.size // 2] ^= 1

    case = draw_case(0)
    _, program = next(stages(case))
    with pytest.raises(AssertionError, match="stray write"):
        case.check(partial(scribble, program))
