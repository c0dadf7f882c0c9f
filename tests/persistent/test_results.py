"""Each case gives NumPy's result after every pass, in any order of blocks, and on the GPU."""

from functools import partial

import pytest

from warploom import runtime

from .cases import CASES

each_case = pytest.mark.parametrize("name", CASES)


def built_for(case, schedule, target):
    return case.kernel.with_schedule(schedule).compile(*case.arguments, target=target)


def shuffled(built, stage, seed, arguments):
    built.emulate(*arguments, stage=stage, block_order=seed)


@each_case
@pytest.mark.sampled
def test_on_hopper(name):
    case = CASES[name]()
    texts = case.check_every_stage(case.schedules[0], "sm_90a")
    for stage, text in case.has.items():
        assert text in texts[stage]
    for seed, schedule in enumerate(case.schedules):
        built = built_for(case, schedule, "sm_90a")
        assert not built.notices
        for order in range(8):
            case.check(partial(shuffled, built, "dynamic-scheduler", order), f"{schedule}, {order}")
        case.check(partial(shuffled, built, None, seed), str(schedule))


@each_case
@pytest.mark.sampled
def test_on_other_chips(name):
    case = CASES[name]()
    target = ["sm_80", "gfx942", "sm_75", "gfx1101"][list(CASES).index(name) % 4]
    built = built_for(case, case.schedules[0], target)
    case.check(partial(shuffled, built, None, 1))
    assert built.binary


@pytest.mark.gpu
@each_case
def test_on_the_gpu(name):
    case, target = CASES[name](), runtime.get_device().target
    for schedule in case.schedules:
        built = built_for(case, schedule, target)
        for _ in range(20):
            case.check(lambda arguments, built=built: built(*arguments), str(schedule))
