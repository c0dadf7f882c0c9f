"""Each rule of the simulator on a small case."""

from dataclasses import replace

import numpy as np
import pytest

from warploom import scheduling
from warploom.errors import ArgumentError, LimitError
from warploom.scheduling.simulation import hosts
from warploom.targets import get_target

HOPPER = get_target("sm_90")


def spin(blocks, threads, milliseconds, release=0, **settings):
    shape = {"block_count": blocks, "thread_count": threads, "release_time": release / 1e3}
    return shape | {"additional_info": milliseconds * 1e6} | settings


def chain(*links, release=0):
    kernels = [{"kernel_label": "K", "duration": 1e7} | link for link in links]
    return {"plugin": "multikernel", "additional_info": kernels, "release_time": release / 1e3}


def waves(log):
    """How many blocks start in each millisecond."""
    starts = np.concatenate([kernel.starts for kernel in log.kernels])
    times, counts = np.unique(np.round(starts * 1e3), return_counts=True)
    return dict(zip(times.tolist(), counts.tolist(), strict=True))


@pytest.fixture
def simulate(scenario):
    def call(*benchmarks, target=HOPPER, **settings):
        return list(scheduling.simulate(scenario(*benchmarks, **settings), target).values())

    return call


def test_a_kernel_that_would_fit_does_not_overtake(simulate):
    logs = simulate(spin(300, 768, 10), spin(1, 256, 1, release=2))
    assert list(map(waves, logs)) == [{0: 264, 10: 36}, {10: 1}]


def test_an_urgent_kernel_overtakes_but_evicts_nothing(simulate):
    logs = simulate(spin(528, 1024, 10), spin(264, 1024, 5, release=2, stream_priority=-1))
    assert list(map(waves, logs)) == [{0: 264, 15: 264}, {10: 264}]


def test_the_null_stream_takes_turns_only_with_blocking_streams(simulate):
    null = spin(1, 256, 10, release=1, plugin="timer_spin_default_stream")
    logs = simulate(
        spin(1, 256, 10), null, spin(1, 256, 1, 2), spin(1, 256, 1, 3, stream_priority=0)
    )
    assert list(map(waves, logs)) == [{0: 1}, {10: 1}, {20: 1}, {3: 1}]


@pytest.mark.parametrize(("threads", "start"), [(256, 1), (128, 10)])
def test_small_blocks_wait_for_an_sm_whose_carve_out_is_too_small(simulate, threads, start):
    _, second = simulate(spin(132, 1024, 10), spin(132, threads, 1, release=1))
    assert waves(second) == {start: 132}


def test_blocks_go_where_there_is_most_room(simulate):
    small = replace(HOPPER, multiprocessors=4)
    first, second = simulate(spin(3, 256, 10), spin(3, 160, 1, release=1), target=small)
    assert (first.kernels[0].sms.tolist(), second.kernels[0].sms.tolist()) == ([0, 2, 1], [3, 0, 2])


def test_a_masked_kernel_holds_up_only_its_own_sms(simulate):
    masked, other = simulate(spin(6, 1024, 10, sm_mask="~4"), spin(130, 1024, 1, release=1))
    assert (waves(masked), set(masked.kernels[0].sms.tolist())) == ({0: 4, 10: 2}, {4, 5})
    assert waves(other) == {1: 130}


def test_a_ninth_stream_waits_behind_eight_that_have_work_queued(simulate):
    logs = simulate(*(chain({}, {}, release=number / 100) for number in range(9)))
    assert [min(waves(log)) for log in logs] == [0] * 8 + [10]


def test_copies_and_delays_keep_their_place_in_the_stream(simulate):
    words = int(hosts.LINK_BYTES_PER_SECOND * 0.005 / 4)
    (log,) = simulate(chain({"copy_out_count": words}, {}, {"delay": 0.003}))
    assert waves(log) == {0: 4, 15: 4, 28: 4}


def test_freeing_memory_holds_up_other_threads(simulate):
    script = {"actions": [{"type": "free", "label": "free"}]}
    freeing = {"plugin": "stream_action", "additional_info": script, "release_time": 0.001}
    assert waves(simulate(spin(1, 256, 10), freeing, spin(1, 256, 1, release=2))[2]) == {10: 1}


def test_processes_take_turns_which_slows_work_but_not_timers(simulate):
    work = {"plugin": "counter_spin", "block_duration": 1e8}
    logs = simulate(work, work, use_processes=True)
    assert [round(log.kernels[0].ends.max(), 2) for log in logs] == [0.2, 0.2]
    logs = simulate(spin(1, 32, 100), spin(1, 32, 100), use_processes=True)
    assert [round(log.kernels[0].ends.max(), 2) for log in logs] == [0.1, 0.1]


def test_caps_barriers_and_terminators(simulate):
    slow, quick = spin(1, 32, 10, max_iterations=2), spin(1, 32, 3, max_time=0.024)
    logs = simulate(slow, quick, max_iterations=0, sync_every_iteration=True)
    assert list(map(waves, logs)) == [{0: 1, 10: 1}, {0: 1, 10: 1, 20: 1, 23: 1}]
    logs = simulate(slow | {"terminator": True}, spin(1, 32, 6), max_iterations=0)
    assert len(logs[1].iterations) == 4


def test_what_cannot_be_predicted_is_refused(simulate, monkeypatch):
    with pytest.raises(ArgumentError, match="would never end"):
        simulate({}, max_iterations=0)
    with pytest.raises(ArgumentError, match=r"asks for 2,000 threads a block"):
        simulate({"thread_count": 2000})
    with pytest.raises(ArgumentError, match="disables every SM"):
        simulate({"sm_mask": "~0"})
    monkeypatch.setattr(hosts, "MOST_CALLS", 50)
    with pytest.raises(LimitError, match="limit of 50 calls"):
        simulate({}, max_iterations=100)


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_90"])
@pytest.mark.parametrize("seed", range(3))
def test_no_sm_ever_holds_more_than_it_has(simulate, target, seed):
    draw, chip = np.random.default_rng(seed), get_target(target)
    links = [
        {"thread_count": int(threads), "block_count": 300, "shared_memory_size": int(words)}
        for threads, words in zip(draw.integers(1, 1025, 6), draw.integers(0, 9000, 6), strict=True)
    ]
    logs = simulate(*(chain(link, release=at) for at, link in enumerate(links)), target=chip)
    blocks = [
        (sm, start, end, kernel.threads, kernel.shared_bytes)
        for kernel in (log.kernels[0] for log in logs)
        for sm, start, end in zip(kernel.sms, kernel.starts, kernel.ends, strict=True)
    ]
    sm, start, end, *held = np.array(blocks).T
    beside = (sm[:, None] == sm) & (start <= start[:, None]) & (start[:, None] < end)
    assert end - start == pytest.approx(0.01)
    assert (beside @ held[0]).max() <= chip.threads_per_multiprocessor
    assert (beside @ held[1]).max() <= chip.shared_per_multiprocessor


def test_a_score_counts_late_blocks_wrong_sms_and_missing_launches(simulate):
    (predicted,) = simulate(spin(10, 32, 10), max_iterations=2)
    first = predicted.iterations[0]
    (kernel,) = first.kernels
    starts, sms = kernel.starts + np.repeat([0, 0.001], [8, 2]), np.r_[99, kernel.sms[1:]]
    other = replace(first, kernels=(replace(kernel, starts=starts, sms=sms),))
    score = scheduling.compare([predicted], [replace(predicted, iterations=(other,))]).total
    assert score == scheduling.Score("all", blocks=20, on_time=8, on_sm=7, same_sm=9)
