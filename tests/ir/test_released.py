"""IR text as Warploom 0.1.0 wrote it, which every later release must open and run."""

from pathlib import Path

import pytest

from warploom import codegen, emulator, passes
from warploom.ir import to_text
from warploom.ir.parser import parse
from warploom.ir.verifier import verify
from warploom.schedule import Schedule
from warploom.targets import get_target

from ..passes.cases import product

HOPPER = get_target("sm_90a")


@pytest.mark.parametrize(("stage", "remaining"), [("tile", passes.LOWER), ("unroll", ())])
def test_it_reads_back_whole_and_still_compiles(stage, remaining):
    text = Path(__file__).with_name("released").joinpath(f"gemm.{stage}.ir").read_text()
    program = parse(text)
    verify(program, HOPPER)
    assert to_text(program) == text
    passes.run(program, passes.Context(HOPPER, Schedule(), {}), remaining)
    case = product(128, 128, 128)
    a, b, c = case.arguments
    case.arguments, case.tolerance = (a, b, c.astype(a.dtype)), 1e-2
    case.check(lambda arguments: emulator.run(program, arguments))
    assert codegen.build(program, HOPPER).image
