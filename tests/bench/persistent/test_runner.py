"""The real runner, against a stand-in driver that is compiled with the real `cuda.h`."""

import ctypes

import numpy as np
import pytest

from warploom.bench.persistent import catalog, stream_k
from warploom.bench.persistent.barriers import Barrier, Phases
from warploom.bench.persistent.handoff import Handoff
from warploom.bench.persistent.levels import Levels
from warploom.bench.persistent.runner import SuiteRunner
from warploom.bench.persistent.tracing import TracingRunner
from warploom.errors import DeviceError
from warploom.measure.graphs import ConditionalNode

CONDITION, STREAM = 0xFEDCBA9876543210, 0x7E0000000010
LAUNCH = f"launch on {STREAM}"


@pytest.fixture
def runner(driver, request):
    made = getattr(request, "param", SuiteRunner)()
    yield made
    made.device.driver.get("cuCtxPopCurrent_v2")


@pytest.mark.parametrize("experiment", catalog.EXPERIMENTS.values(), ids=catalog.EXPERIMENTS)
@pytest.mark.sampled
def test_every_version_builds_without_spills_at_a_real_size(
    driver, runner, experiment, monkeypatch
):
    def blank(dtype, m, n, k):
        return [np.zeros(shape, dtype) for shape in ((m, k), (k, n), (m, n))]

    monkeypatch.setattr(stream_k, "inputs", blank)
    monkeypatch.setattr(stream_k, "reference", lambda *operands: None)
    monkeypatch.setattr(runner, "reader", lambda counter: lambda: 1)
    point = experiment.timeline[0] if experiment.timeline else experiment.points()[-1]
    job = experiment(runner, **point)
    for version in experiment.versions:
        driver.log.clear()
        version.prepare(job)()
        assert LAUNCH in driver.log
        if "capture body" in driver.log:
            body = driver.log[driver.log.index("capture body") :]
            assert not [call for call in body if call.startswith(("allocate", "free"))]
    for code in runner._codes.values():
        assert code.build().notices == ()
        # With no cap on registers, ptxas may still spill one word to fit another block.
        assert all(x.spill_bytes <= 4 and x.stack_bytes <= 8 for x in code.build().kernels)


def test_a_while_node_follows_the_first_launches_and_holds_the_body(driver, runner):
    levels = Levels(runner, capacity=8192, roots=1)
    driver.expect, driver.log[:] = [ctypes.c_uint64] * 4, []
    run = levels.by_while_node(lambda: driver.log.append("first"), lambda: driver.log.append("one"))
    run()
    recorded = ["load", "capture outer", "first", "while", "end", "capture body", "one", LAUNCH]
    assert driver.log == [*recorded, "end", "replay"]
    (launch,), (_, tail, bounds) = driver.launches, levels.tensors
    assert (launch.name, launch.grid, launch.threads) == ("next_level", 1, 1)
    assert launch.parameters == [tail.address, bounds.address, 8192, CONDITION]
    assert ctypes.sizeof(ConditionalNode) == driver["node_bytes"]


def test_a_graph_is_captured_once_and_replayed(driver, runner):
    driver.log.clear()
    replay = runner.capture(lambda: driver.log.append("work"))
    replay()
    replay()
    assert driver.log == ["capture outer", "work", "end", "replay", "replay"]


def test_work_that_fails_ends_the_capture(driver, runner):
    with pytest.raises(ZeroDivisionError):
        runner.capture(lambda: 1 / 0)
    assert not driver["capturing"]


def test_a_refused_while_node_ends_the_capture(driver, runner):
    driver["has_conditionals"] = 0
    with pytest.raises(DeviceError, match="cuGraphConditionalHandleCreate"):
        runner.capture_while(lambda: None, lambda condition: None)
    assert not driver["capturing"]


def test_the_consumer_is_as_large_as_the_count_that_was_read_back(driver, runner, monkeypatch):
    job, count = (
        Handoff(runner, words=1, fmas=16, blocks=8),
        runner.array(np.array([600], np.int32)),
    )
    monkeypatch.setattr(runner, "array", lambda zeros: count)
    run = job.read_back()
    run()
    driver.log.clear()
    run()
    assert driver.log == [LAUNCH, "read 4", f"synchronize {STREAM}", LAUNCH]
    assert [launch.grid for launch in driver.launches] == [8, 3] * 2


@pytest.mark.parametrize("per_sm", [1, 2])
def test_both_barriers_run_cooperatively_on_the_same_grid(driver, runner, per_sm):
    job = Barrier(runner, per_sm=per_sm, phases=7)
    job.with_barriers()()
    driver.expect = [ctypes.c_uint64] * 3
    job.with_groups()()
    ours, theirs = driver.launches
    assert (ours.grid, ours.threads) == (theirs.grid, theirs.threads) == (114 * per_sm, 256)
    assert theirs.parameters == [job.output.address, 114 * per_sm * 256, 7]
    assert driver.log.count("cooperative") == 2


@pytest.mark.parametrize("runner", [TracingRunner], indirect=True)
def test_a_timeline_has_the_last_run_with_its_launches_on_one_clock(driver, runner):
    job, table = Phases(runner, per_sm=1, fmas=16, phases=2), runner._table
    records = np.ctypeslib.as_array((ctypes.c_int64 * 3 * 6 * 114).from_address(table.address))

    def record():
        number = len(driver.launches) - 1
        records.reshape(6, 114, 3)[number] = 1000 * number + 50, 1000 * number + 450, number

    driver.kernel = record
    trace = runner.trace("phases", "launches", lambda: job.launches.prepare(job))
    found = [(x.blocks, x.starts[0], x.ends[-1], x.sms[0]) for x in trace.kernels]
    assert found == [(114, 0, 4e-7, 4), (114, 1e-6, 1.4e-6, 5)]
