"""Every version of every experiment against NumPy: tiny on the emulator, and large on a GPU."""

import ctypes

import numpy as np
import pytest
from scipy import sparse

from warploom.bench.persistent import barriers, catalog, forests, search, stream_k
from warploom.bench.persistent.census import Census
from warploom.bench.persistent.study import Study
from warploom.ir import ops
from warploom.measure.checker import POISON

from ...passes.stopping import after
from .stand_ins import EmulatedRunner, host_code

TINY = {
    "handoff": {"words": 2, "fmas": 16, "blocks": 2},
    "complete": {"fmas": 16, "depth": 2, "inputs": 2},
    "tilted": {"fmas": 16, "depth": 3, "inputs": 2},
    "sum": {"n": 9 * 4096 + 16},
    "stages": {"items": 4, "fmas": 16, "percent": 50},
    "phases": {"per_sm": 1, "fmas": 32, "phases": 3},
    "barrier": {"per_sm": 1, "phases": 4},
    "search": {"side": 3},
    "stream-k": {"k": 128},
    "census": {"items": 300},
}


def versions():
    """A replay of another version's launches is the same thing on the emulator."""
    for name, experiment in catalog.EXPERIMENTS.items():
        for version in experiment.versions:
            if "in_graph" not in repr(version.prepare):
                yield pytest.param(experiment, version, id=f"{name}-{version.name}")


@pytest.mark.parametrize(("experiment", "version"), list(versions()))
def test_a_version_gives_the_answer(experiment, version):
    runner = EmulatedRunner()
    job = experiment(runner, **TINY[experiment.name])
    run = version.prepare(job)
    for _ in range(1 if experiment.name == "stream-k" else 2):
        runner.fill(job.output, POISON)
        assert job.fault(job.output)
        run()
        assert job.fault(job.output) == ""


def test_in_the_barrier_experiment_each_phase_waits_for_all_blocks():
    arguments = np.zeros(1024, np.int32), 1024, 3
    program = after("distribute", barriers.STAMP, *arguments, schedule=barriers.STAMP.schedule)
    (tiles,) = (loop for loop in program.body.find(ops.For) if loop.unordered)
    assert len(program.body.find(ops.WaitFor | ops.Signal)) == 2
    assert not tiles.body.find(ops.WaitFor | ops.Signal)


def test_cooperative_groups_has_one_barrier_between_phases():
    experiment, syncs = catalog.EXPERIMENTS["barrier"], ctypes.c_int.in_dll(host_code(), "syncs")
    syncs.value = 0
    experiment.version("grid.sync").prepare(experiment(EmulatedRunner(), per_sm=1, phases=6))()
    assert syncs.value == 5


@pytest.mark.parametrize(
    ("forest", "children"),
    [
        (forests.Complete, [2, 4, 6, 8, 10, 12, *[-1] * 8]),
        (forests.Tilted, [-1, 2, -1, 4, -1, -1]),
    ],
)
def test_the_forests_have_their_shapes(forest, children):
    assert forest(EmulatedRunner(), fmas=16, depth=3, inputs=2).forest[0].tolist() == children


def test_the_grid_graph_joins_each_vertex_to_its_four_neighbours():
    offsets, targets = search.grid_graph(5)
    path = sparse.diags([1.0, 1.0], [-1, 1], (5, 5))
    graph = sparse.csr_array((np.ones(len(targets)), targets, offsets))
    assert np.array_equal(graph.toarray(), sparse.kronsum(path, path).toarray())


@pytest.mark.parametrize(("wave", "tiles"), [(132, (19, 7)), (114, (13, 9)), (108, (11, 10))])
def test_the_product_just_overflows_a_wave(wave, tiles):
    assert stream_k.overflowing(wave) == tiles


@pytest.mark.parametrize("experiment", catalog.USE_CASES)
def test_a_use_case_has_every_style_and_traces_a_point_of_its_sweep(experiment):
    assert {x.role for x in experiment.versions} == {"conventional", "persistent", "rival"}
    point, names = experiment.timeline
    assert point in experiment.points()
    assert set(names) <= {x.name for x in experiment.versions}


@pytest.fixture
def study():
    running = Study()
    yield running
    running.close()


@pytest.mark.gpu(alone=True)
def test_ten_million_items_are_each_taken_once(study):
    ((row,),) = study.run(Census)
    assert (row.parameters, row.status) == ({"items": 10_000_000}, "ok"), row.note


@pytest.mark.gpu(alone=True)
@pytest.mark.parametrize("experiment", [search.Search, stream_k.StreamK, *catalog.USE_CASES])
def test_every_version_is_right_on_a_gpu(study, experiment, monkeypatch):
    point, names = experiment.timeline or (experiment.points()[0], ())
    monkeypatch.setattr(experiment, "sweep", {name: (value,) for name, value in point.items()})
    (rows,) = study.run(experiment)
    assert [(row.contender, row.note) for row in rows if row.status != "ok"] == []
    assert [trace.title for trace in study.timeline(experiment, rows)] == list(names)
