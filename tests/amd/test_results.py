"""Each AMD chip's thread-level code on the emulator, against float64."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import warploom as wl
from warploom.cli.subject import load_subject
from warploom.cli.verification import verify_run
from warploom.errors import EmulationError
from warploom.ir import Digit, ops
from warploom.kernels.catalog import KERNELS
from warploom.targets import get_target

from ..examples.test_examples import SHAPES
from ..kernels.checks import ON_EVERY_TARGET
from .tools import MAIN_CHIPS

EXAMPLES = Path(__file__).parents[2] / "examples"
each_chip = pytest.mark.parametrize("chip", MAIN_CHIPS)


def verify(kernel, shape, dtype, chip, schedule=None):
    subject = load_subject(kernel, shape, dtype, schedule and schedule.to_json())
    built = subject.kernel.compile(*subject.arguments, target=chip)
    verdicts = verify_run(subject, built, built.emulate).verdicts
    assert verdicts
    assert [verdict for verdict in verdicts if not verdict.passed or verdict.unwritten] == []
    return built


@each_chip
@pytest.mark.parametrize("name", ON_EVERY_TARGET)
@pytest.mark.sampled
def test_the_library(name, chip):
    shapes = {"gemm": "m=128,n=128,k=96", "attention": "heads=1,length=128"}
    verify(name, shapes.get(name, ""), "bfloat16", chip)


@pytest.mark.parametrize("chip", ["gfx1100", "gfx90a"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("gemm", "m=70,n=72,k=104"),
        ("gemm", "m=33,n=17,k=51,transposed_b=1"),
        ("attention", "heads=1,length=75,size=32,causal=1"),
    ],
)
def test_ragged_products_use_the_matrix_units(name, shape, chip):
    program = verify(name, shape, "float16", chip).stages.program("unroll")
    assert program.body.find(ops.Wmma if chip.startswith("gfx11") else ops.Mfma)


@each_chip
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.sampled
def test_the_examples_are_right_and_compile(name, chip):
    dtype = "float32" if name in ("stencil", "two_pass_scan") else "bfloat16"
    built = verify(f"{EXAMPLES / name}.py:{name}", SHAPES[name][-1], dtype, chip)
    assert built.binary.startswith(b"\x7fELF")


@pytest.mark.parametrize(("stages", "carried"), [(2, 3), (1, 1)])
@pytest.mark.parametrize("depth", [0, 8, 32, 104])
def test_operands_come_an_iteration_ahead_unless_there_is_one_stage(depth, stages, carried):
    schedule = wl.Schedule().tile(m=64, n=64, k=32).stages(stages)
    built = verify("gemm", f"m=64,n=64,k={depth}", "float16", "gfx942", schedule)
    if depth:
        loops = built.stages.program("pipeline").body.find(ops.For)
        assert {len(loop.carried) for loop in loops} == {carried}


def with_fragments(chip, **fragments):
    target = get_target(chip)
    return replace(target, matrix=tuple(replace(x, **fragments) for x in target.matrix))


def product_on(target):
    a, b, c = KERNELS["gemm"].make_inputs(dtype=np.dtype("float16"), m=32, n=32, k=32)
    KERNELS["gemm"].compile(a, b, c, target=target).emulate(a, b, c)
    return np.abs(c - a.astype(np.float64) @ b).max()


def test_the_emulator_would_see_a_wrong_fragment():
    sums = get_target("gfx942").matrix[0].c
    interleaved = sums._replace(
        lanes=(sums.lanes[0], Digit("m", 4, 1)), registers=(Digit("m", 4, 4),)
    )
    assert (
        product_on(get_target("gfx942")) < 0.1 < product_on(with_fragments("gfx942", c=interleaved))
    )


def test_the_halves_of_a_wave_must_agree_on_wmmas_operands():
    a = get_target("gfx1101").matrix[0].a
    with pytest.raises(EmulationError, match="two halves of a wave"):
        product_on(with_fragments("gfx1101", a=a._replace(lanes=a.lanes[::-1])))
