"""The pipeliner keeps each loop's results, and overlaps what its dependences allow."""

import pytest

from .pipelined import CASES

each_case = pytest.mark.parametrize("name", CASES)


@each_case
@pytest.mark.sampled
def test_on_the_emulator(name):
    case = CASES[name]()
    texts = case.check_every_stage(case.schedules[0], "sm_90a")
    for stage, text in case.has.items():
        assert text in texts[stage]
    for schedule in case.schedules:
        built = case.kernel.with_schedule(schedule).compile(*case.arguments, target="sm_90a")
        case.check(lambda given, built=built: built.emulate(*given, block_order=1), str(schedule))
        assert not built.notices


@pytest.mark.gpu
@each_case
def test_on_the_gpu(name):
    case = CASES[name]()
    for schedule in case.schedules:
        kernel = case.kernel.with_schedule(schedule)
        case.check(lambda given, kernel=kernel: kernel(*given), str(schedule))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("a_view_in_the_late_stage", "sm_80"),
        ("scales_beside_the_operands", "sm_80"),
        ("two_outputs_within_a_loop", "gfx942"),
    ],
)
def test_on_chips_without_tma(name, target):
    case = CASES[name]()
    built = case.kernel.with_schedule(case.schedules[0]).compile(*case.arguments, target=target)
    case.check(lambda given: built.emulate(*given))
