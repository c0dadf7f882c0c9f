"""What persistent schedules refuse, and that a lost barrier or flag does not go unseen."""

import numpy as np
import pytest

import warploom as wl
from warploom import emulator, passes
from warploom.errors import EmulationError
from warploom.explain.remarks import stage_remarks
from warploom.ir import ops
from warploom.ir.rewrite import rewrite
from warploom.targets import get_target

from ..passes.harness import stages
from ..passes.stopping import after
from .cases import CASES, DYNAMIC, PERSISTENT, STREAM_K


def programs(name, schedule=None):
    case = CASES[name]()
    return case, stages(case.kernel, *case.arguments, schedule=schedule or case.schedules[0])


@pytest.mark.parametrize(
    ("name", "schedule", "message"),
    [
        ("loops_in_a_range", STREAM_K, "no loop that can be shared"),
        ("dynamic_product", STREAM_K.split(k=2), "splits the sum itself"),
        ("dynamic_product", STREAM_K.persistent(False), "its blocks are persistent"),
        ("dynamic_product", STREAM_K.tile(m=64).cluster(m=2), "form no clusters"),
        ("dynamic_product", DYNAMIC.tile(m=64).cluster(m=2), "form no clusters"),
        ("products_in_one_launch", PERSISTENT.tile(m=64).cluster(m=2), "form no clusters"),
    ],
)
def test_refusals(name, schedule, message):
    with pytest.raises(wl.ScheduleError, match=message):
        programs(name, schedule)


def test_loops_that_share_nothing_get_no_barrier():
    @wl.kernel
    def apart(x: wl.Tensor, y: wl.Tensor):
        for i in wl.parallel(x.shape[0]):
            x[i] = 1
        for j in wl.parallel(y.shape[0]):
            y[j] = 2

    program = stages(apart, np.zeros(9), np.zeros(5), schedule=PERSISTENT)["distribute"]
    assert len(program.body.find(ops.Launch)) == 1
    assert not program.body.find(ops.GridBarrier | ops.WaitFor | ops.Signal)


@pytest.mark.parametrize("lost", [0, 1])
def test_some_order_of_blocks_shows_a_lost_wait_for_a_whole_loop(lost):
    case = CASES["loops_in_a_range"]()
    program = after("distribute", case.kernel, *case.arguments, schedule=case.schedules[1])
    wait = program.body.find(ops.WaitFor)[lost]
    rewrite(program.body, lambda builder, op: [] if op is wait else None)
    with pytest.raises((AssertionError, EmulationError)):
        for seed in range(8):
            case.check(lambda given, seed=seed: emulator.run(program, given, block_order=seed))


def test_a_part_that_is_never_announced_is_a_deadlock():
    case, found = programs("stream_k_within_one_tile")
    program = found["distribute"]
    flags = [op for op in program.body.find(ops.Atomic) if op.order == "release"]
    rewrite(program.body, lambda builder, op: [op.value] if op in flags else None)
    with pytest.raises(EmulationError, match="deadlock"):
        case.check(lambda given: emulator.run(program, given))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("loops_in_a_range", "in one cooperative launch"),
        ("dynamic_product", "tiles drawn from a counter"),
        ("stream_k_over_a_wave", "stream-K along k"),
    ],
)
def test_explore_says_how_the_tiles_are_handed_out(name, said):
    found = programs(name)[1]
    remarks = stage_remarks([found[step.name] for step in passes.PASSES], get_target("sm_90a"))
    assert any(said in remark.text for remark in remarks)
