"""The nanoseconds that settle the simulator's races, and its choice among their outcomes."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from warploom import scheduling
from warploom.scheduling.simulation import hosts, typical
from warploom.scheduling.simulation.footprints import KIB, Footprint
from warploom.scheduling.simulation.layout import sites
from warploom.scheduling.simulation.placement import Multiprocessor, choose
from warploom.scheduling.simulation.routes import Network, Route
from warploom.targets import get_target

HOPPER = get_target("sm_90")
LARGE = Footprint(24, 0, KIB, 2, 8 * KIB, 8 * KIB, frozenset())
SMALL = Footprint(4, 0, KIB, 16, 16 * KIB, 32 * KIB, frozenset())
WAITS = {"actions": [{"type": "synchronize", "label": "wait"}] * 1000}


@pytest.fixture
def routes():
    network = Network(Random(0))
    return {site.number: Route(network, site) for site in sites(132)}


@pytest.fixture
def sms(routes):
    return [Multiprocessor(HOPPER, number, number, routes[number]) for number in range(2)]


@pytest.fixture
def predict(scenario):
    def call(**benchmark):
        return scheduling.simulate(scenario(benchmark), HOPPER)

    return call


@pytest.mark.parametrize("count", [1, 5, 40, 108, 132, 148])
def test_every_sm_has_one_site_and_a_cpc_has_at_most_six(count):
    layout = sites(count)
    assert sorted(site.number for site in layout) == list(range(count))
    assert np.unique([(x.gpc, x.cpc) for x in layout], axis=0, return_counts=True)[1].max() <= 6


def test_each_pass_serves_the_sms_with_the_most_room(sms):
    for _ in range(2):
        sms[0].take(SMALL)
    passes = [[sm.number for sm in each] for each in choose(sms, SMALL, 5)]
    assert passes == [[1], [1], [0, 1], [0]]


def test_sms_queue_for_their_own_cpc_and_far_gpcs_start_later(routes):
    starts = {sm: routes[sm].launch(0, "kernel", 8, idle=True).time for sm in (8, 24, 56, 2)}
    assert starts[8] == starts[56] < starts[24] < starts[2]


@pytest.mark.parametrize(
    ("kernel", "idle", "stalls"),
    [("same", False, False), ("same", True, True), ("new", False, True)],
)
def test_only_an_sm_that_loads_a_kernel_stalls_its_last_warps(routes, kernel, idle, stalls):
    routes[0].launch(0, "same", 1, idle=True)
    first = routes[0].launch(1, kernel, 32, idle)
    second = routes[0].launch(1, kernel, 32, idle=False)
    assert not first.stalled_warps
    assert (0 < second.stalled_warps < 32 and second.stall > 100e-9) == stalls


def test_warps_give_room_back_before_their_block_gives_up_the_carve_out(sms):
    sm = sms[0]
    for _ in range(2):
        sm.take(LARGE)
    sm.release(LARGE, 24, last=True)
    assert sm.room(LARGE) == 1
    sm.release(LARGE, 16, last=False)
    assert (sm.room(LARGE), sm.room(SMALL)) == (2, 0)
    sm.release(LARGE, 8, last=True)
    assert (sm.room(SMALL), sm.warps, sm.shared_bytes) == (16, 0, 0)


def test_ends_are_heard_one_at_a_time_in_each_gpc(routes):
    heard = {sm: routes[sm].report(0, 8) for sm in (8, 56, 10)}
    assert heard[8] == heard[10] < heard[56]


def test_the_most_typical_run_is_the_prediction(predict):
    def late(milliseconds):
        ((place, log),) = predict().items()
        (iteration,) = log.iterations
        kernels = tuple(replace(x, starts=x.starts + milliseconds / 1e3) for x in log.kernels)
        return {place: replace(log, iterations=(replace(iteration, kernels=kernels),))}

    runs = [late(each) for each in (1, 2, 3, 4, 5.15, 4.85, 5, 6, 6, 7, 8)]
    assert typical.most_typical(lambda seed: typical.Outcome(runs[seed], 1)) is runs[6]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({}, typical.MOST_RUNS),
        ({"block_count": 30_000}, 1),
        ({"plugin": "stream_action", "additional_info": WAITS, "max_iterations": 30}, 1),
    ],
)
def test_a_scenario_of_many_blocks_or_calls_is_run_once(predict, monkeypatch, settings, count):
    seeds = []
    monkeypatch.setattr(hosts, "Random", lambda seed: seeds.append(seed) or Random(seed))
    predict(**settings)
    assert seeds == list(range(count))


def test_a_prediction_repeats(predict):
    one, other = (predict(block_count=400, thread_count=1024) for _ in range(2))
    (ours,), (theirs,) = one["benchmarks[0]"].kernels, other["benchmarks[0]"].kernels
    assert (ours.starts.tolist(), ours.sms.tolist()) == (
        theirs.starts.tolist(),
        theirs.sms.tolist(),
    )
