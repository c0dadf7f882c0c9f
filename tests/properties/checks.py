"""The ways to run a drawn case. Each raises if the result is not NumPy's, or on any fault."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal

from warploom import emulator, passes
from warploom.errors import ArgumentError, LimitError, ScheduleError
from warploom.ir import Program, to_text
from warploom.ir.parser import parse
from warploom.ir.rewrite import clone_program
from warploom.ir.verifier import verify
from warploom.jit.arguments import Call
from warploom.jit.compiler import Source
from warploom.schedule import Schedule

from ..passes.harness import check_last
from .cases import Case

REFUSALS = (LimitError, ScheduleError)
Outcome = Literal["right", "schedule refused", "overlap refused"]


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


def check_every_stage(case: Case) -> None:
    """Code for threads is slow to emulate, so its earlier stages only help to blame a pass."""

    def emulate(stage: tuple[str, Program]) -> None:
        name, program = stage
        # Arguments that overlap are the call's to separate, and a program alone may race on them.
        if not case.drawing.overlaps:
            options = {"lanes": case.target.lanes, "block_order": case.block_order}
            with reporting(case, name):
                case.check(lambda *arguments: emulator.run(program, arguments, **options))

    before, lowered = "", []
    for name, program in stages(case):
        with reporting(case, name):
            if (text := to_text(program)) == before:
                continue
            verify(program)
            before, parsed = text, parse(text)
            assert to_text(parsed) == text, "the text does not parse back to itself"
        if program.level == "tiles":
            emulate((name, program))
        else:
            lowered.append((name, parsed))
    check_last(emulate, lowered)


def compiled(case: Case):
    with reporting(case, "compile"):
        return case.kernel().compile(*case.arguments(), target=case.target)


def check_call(case: Case) -> None:
    """Emulate only the finished code, as a user's call does."""
    built = compiled(case)
    with reporting(case, "the call"):
        case.check(partial(built.emulate, block_order=case.block_order))


def under_some_schedule(case: Case, check) -> Outcome:
    """Run a check. If the drawn schedule is refused, the default schedule must not be."""
    try:
        try:
            check(case)
        except REFUSALS:
            check(replace(case, schedule=Schedule()))
            return "schedule refused"
    except ArgumentError as error:
        names = case.drawing.overlaps
        if not any(name in error.message for name in names):
            raise
        return "overlap refused"
    return "right"


def check_on_gpu(case: Case) -> None:
    built = compiled(case)
    with reporting(case, "the run on the GPU"):
        case.check(built)
