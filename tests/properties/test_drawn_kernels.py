"""Drawn kernels give NumPy's result after every pass, and on the GPU.

`WARPLOOM_SEEDS=1000` runs seeds 0 to 999, and `WARPLOOM_SEEDS=412:413` only seed 412.
"""

from __future__ import annotations

import os
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest

from warploom import emulator, passes, runtime
from warploom.errors import EmulationError, LimitError, ScheduleError
from warploom.ir import Program, ops, to_text
from warploom.ir.parser import parse
from warploom.ir.rewrite import clone_program
from warploom.ir.verifier import verify
from warploom.jit.arguments import Call
from warploom.jit.compiler import Source
from warploom.schedule import Schedule
from warploom.targets import get_target

from .cases import Case, draw_case
from .families import FAMILIES

USUAL_SEEDS = range(6 * len(FAMILIES))
SEEDS = range(*map(int, os.environ.get("WARPLOOM_SEEDS", str(len(USUAL_SEEDS))).split(":")))
REFUSALS = (LimitError, ScheduleError)


@contextmanager
def reporting(case: Case, stage: str):
    """Adds to any failure all that is needed to understand it and to run it again."""
    try:
        yield
    except Exception as error:
        again = f"WARPLOOM_SEEDS={case.seed}:{case.seed + 1} pytest tests/properties"
        error.add_note(f"\nthe first stage to fail is {stage}, for {case}\nagain: {again}")
        raise


def stages(case: Case):
    """The program as traced and after each pass, by the stage's name."""
    with reporting(case, "trace"):
        source = Source(case.kernel().function)
        call = Call(source.parameters, case.arguments())
        program = clone_program(source.variant(call).traced.program)
    yield "trace", program
    context = passes.Context(case.target, case.schedule, call.sizes)
    for step in passes.PASSES:
        with reporting(case, step.name):
            passes.run(program, context, [step])
        yield step.name, program


def check_stage(case: Case, program: Program, text: str) -> None:
    verify(program)
    assert to_text(parse(text)) == text, "the text does not parse back to itself"
    order = case.seed if case.schedule.is_dynamic or case.schedule.is_stream_k else None
    case.check(lambda *x: emulator.run(program, x, lanes=case.target.lanes, block_order=order))


def check_every_stage(case: Case) -> None:
    before = ""
    for name, program in stages(case):
        with reporting(case, name):
            text = to_text(program)
            if text != before:
                check_stage(case, program, text)
        before = text


def compiled(case: Case):
    with reporting(case, "compile"):
        built = case.kernel().compile(*case.arguments(), target=case.target)
        assert built.binary
        return built


def under_some_schedule(case: Case, check) -> bool:
    """Whether the drawn schedule served. If it is refused, the default schedule must not be."""
    try:
        check(case)
    except REFUSALS:
        check(replace(case, schedule=Schedule()))
        return False
    return True


@pytest.mark.parametrize("seed", SEEDS)
def test_every_pass_keeps_the_result(seed):
    def check(case: Case) -> None:
        check_every_stage(case)
        assert compiled(case).binary.startswith(b"\x7fELF")

    under_some_schedule(draw_case(seed), check)


@pytest.mark.skipif(len(SEEDS) < len(USUAL_SEEDS), reason="too few seeds to judge by")
def test_few_drawn_schedules_are_refused():
    def lowers(seed: int) -> bool:
        return under_some_schedule(draw_case(seed), lambda case: list(stages(case)))

    seeds = SEEDS[: len(USUAL_SEEDS)]
    refused = [seed for seed in seeds if not lowers(seed)]
    assert len(refused) <= len(seeds) // 5, refused


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_the_gpu_gives_the_result(seed):
    def check(case: Case) -> None:
        built = compiled(case)
        with reporting(case, "the run on the GPU"):
            case.check(built)

    case, device = draw_case(seed), runtime.get_device()
    # Plain sm_90 stands in for the chips that multiply with mma.sync.
    plain = not case.target.tma and device.runs(get_target("sm_90"))
    under_some_schedule(
        replace(case, target=get_target("sm_90") if plain else device.target), check
    )


def test_a_seed_always_draws_the_same_case():
    assert all(str(draw_case(seed)) == str(draw_case(seed)) for seed in range(len(FAMILIES)))


@pytest.mark.parametrize("seed", range(len(FAMILIES)))
def test_a_pass_that_loses_the_writes_is_named(seed, monkeypatch):
    def lose_writes(step, program, context):
        for block in [program.body, *(b for op in program.body.walk() for b in op.blocks)]:
            block.ops = [op for op in block.ops if not isinstance(op, ops.Store | ops.Atomic)]

    monkeypatch.setattr(passes.Pass, "run", lose_writes)
    with pytest.raises((AssertionError, EmulationError), match="to fail is canonicalize"):
        check_every_stage(draw_case(seed))


def test_a_write_outside_the_outputs_is_caught():
    def scribble(program, *arguments):
        emulator.run(program, arguments)
        arguments[0].base[arguments[0].base.size // 2] ^= 1

    case = draw_case(0)
    _, program = next(stages(case))
    with pytest.raises(AssertionError, match="stray write"):
        case.check(partial(scribble, program))
