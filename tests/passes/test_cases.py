"""Each case gives NumPy's result after every pass, and on the GPU."""

import pytest

from warploom import runtime
from warploom.targets import get_target

from .cases import CASES

each_case = pytest.mark.parametrize("name", CASES)


def schedules_for(case, target):
    clusters = get_target(target).blocks_per_cluster > 1
    return [schedule for schedule in case.schedules if clusters or not schedule.clusters]


def emulated(case, schedule, target):
    built = case.kernel.with_schedule(schedule).compile(*case.arguments, target=target)
    case.check(lambda arguments: built.emulate(*arguments), str(schedule))
    return built


@each_case
def test_on_hopper(name):
    case = CASES[name]()
    texts = case.check_every_stage(case.schedules[0], "sm_90a")
    for stage, text in case.has.items():
        assert text in texts[stage]
    first = case.kernel.with_schedule(case.schedules[0])
    assert not first.compile(*case.arguments, target="sm_90a").notices
    for schedule in case.schedules[1:]:
        assert not emulated(case, schedule, "sm_90a").notices


@each_case
@pytest.mark.sampled
def test_on_older_chips(name):
    case, target = CASES[name](), ["sm_80", "sm_80", "sm_75"][list(CASES).index(name) % 3]
    for schedule in schedules_for(case, target)[:1]:
        assert emulated(case, schedule, target).binary


@pytest.mark.gpu
@each_case
def test_on_the_gpu(name):
    case, target = CASES[name](), runtime.get_device().target.name
    for schedule in schedules_for(case, target):
        kernel = case.kernel.with_schedule(schedule)
        case.check(lambda arguments, kernel=kernel: kernel(*arguments), str(schedule))
