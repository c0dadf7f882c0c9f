"""The simulator against what `tools/record_scenarios.py` gave on an H200."""

import tarfile
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from warploom import scheduling, trace
from warploom.scheduling.comparison import add_up
from warploom.scheduling.simulation.layout import sites
from warploom.targets import get_target

HOPPER = get_target("sm_90")
UNSEEN = range(1000, 1016)
"""Seeds that the simulator was not fitted to: two of each family."""
RACES = 2262, 2316, 2395
"""Seeds whose later kernels hang on a race, which mostly ends the same way on the GPU."""


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Each seed's scenario and logs."""
    root, found = tmp_path_factory.mktemp("recordings"), {}
    with tarfile.open(Path(__file__).with_name("recordings.tar.xz")) as archive:
        archive.extractall(root, filter="data")
    for directory in root.iterdir():
        scenario = scheduling.read_scenario(directory / "scenario.json")
        logs = list(map(trace.read_trace, scenario.log_paths(directory).values()))
        found[int(directory.name.rpartition("_")[2])] = scenario, logs
    return found


def score(scenario, logs):
    return scheduling.compare(list(scheduling.simulate(scenario, HOPPER).values()), logs).total


def test_recordings_that_it_was_not_fitted_to_are_predicted(recordings):
    scores = [score(*recordings[seed]) for seed in UNSEEN]
    total = add_up("all", scores)
    assert min(each.on_time / each.blocks for each in scores) >= 0.9
    assert total.on_time / total.blocks >= 0.99
    assert total.on_sm / total.blocks >= 0.88


@pytest.mark.parametrize("seed", RACES)
def test_races_end_as_they_do_on_the_gpu(recordings, seed):
    total = score(*recordings[seed])
    assert total.on_time / total.blocks >= 0.9


def test_the_layout_is_the_one_that_first_waves_show(recordings):
    """An idle chip numbers its blocks GPC by GPC, and the far GPCs start theirs later."""
    layout = sorted(sites(132))
    firsts = [logs[0].kernels[0] for _, logs in recordings.values()]
    lags = np.zeros(132)
    for kernel in (each for each in firsts if each.blocks >= 132):
        sms, starts = kernel.sms[:132], kernel.starts[:132]
        lags[sms] += starts - starts.min()
        if kernel.blocks == 132:
            turns = groupby(layout[sm].gpc for sm in sms if sm < 124)
            assert sorted(gpc for gpc, _ in turns) == list(range(8))
    by_gpc = [np.mean([lags[x.number] for x in layout if x.gpc == gpc]) for gpc in range(8)]
    assert set(np.argsort(by_gpc)[4:]) == {x.gpc for x in layout if x.far}
