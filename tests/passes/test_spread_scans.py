"""A scan that is spread over blocks gives one block's result, in any order of blocks."""

from dataclasses import replace

import numpy as np
import pytest

import warploom as wl
from warploom import emulator, passes, runtime
from warploom.ir import Value, ops
from warploom.ir.rewrite import substitute
from warploom.passes.grid import look_back
from warploom.runtime.stamped import StampedMemory
from warploom.targets import get_target

from .harness import DEFAULT, Case, integers, normal, stages
from .test_combiners import carried, maps, recurrence, rows, scanned, then

TINY = DEFAULT.tile(m=2, t=4).warps(1)


@pytest.fixture
def small_groups(monkeypatch):
    """With groups of 4, a scan of 30 tiles has every kind of entry."""
    monkeypatch.setattr(look_back, "_group_size", lambda width, threads: 4)


def compiled(case, schedule, lead=0, until="unroll"):
    program = stages(case.kernel, *case.arguments, schedule=schedule)["tile"]
    (loop,) = program.body.find(ops.Parallel)
    loop.spread_scan = loop.spread_scan[0], lead
    last = [step.name for step in passes.LOWER].index(until)
    passes.run(program, passes.Context(get_target("sm_90a")), passes.LOWER[: last + 1])
    return program


@pytest.mark.parametrize(
    ("kernel", "reverse", "schedule", "lead", "until"),
    [
        (carried, False, TINY, 0, "spread-scans"),
        (carried, True, TINY, 7, "spread-scans"),
        (rows, True, TINY.persistent(), 0, "vectorize"),
        (rows, False, TINY.tile(m=4, t=8).warps(2), 3, "unroll"),
        (carried, True, TINY.tile(m=4, t=8).persistent(), 0, "unroll"),
    ],
)
def test_any_order_of_blocks(small_groups, kernel, reverse, schedule, lead, until):
    case = scanned(kernel, 3, 118, reverse=reverse, down=reverse)
    program = compiled(case, schedule, lead, until)
    case.check(lambda arguments: emulator.run(program, arguments[:4], block_order=lead))


def test_what_one_launch_leaves_does_not_mislead_the_next(small_groups):
    program = compiled(scanned(carried, 3, 70), TINY, until="spread-scans")
    (temporary,) = program.body.find(ops.Temporary)
    parameter = Value(replace(temporary.result.type, align=8), "totals")
    program.body.arguments += (parameter,)
    substitute(program.body, {temporary.result: parameter})
    totals = np.zeros(1000, np.uint64)
    for launches, length in enumerate([70, 30, 70], 1):
        a, x = maps(3, length)
        y, x = 0 * x, x + launches
        emulator.run(program, [a, x, y, np.zeros(3, np.int32), totals], block_order=launches)
        np.testing.assert_array_equal(y, recurrence(a, x))
        assert totals[0] == launches << 32


@wl.kernel
def running_sum(x: wl.Tensor, first: wl.Tensor, y: wl.Tensor, last: wl.Tensor, length: int):
    for m in wl.parallel(x.shape[0]):
        before = first[m]
        for t in wl.serial((1, length)):
            y[m, t] = before + wl.cumsum(x[m, t] * t, t)
            before += wl.sum(x[m, t] * t, t)
        last[m] = before


def sums(x, length):
    first = np.array([5, -(2**40)]).astype(x.dtype)
    y = first[:, None] + (x * np.arange(x.shape[1]))[:, :length].cumsum(1)
    expected = {2: np.zeros_like(x), 3: y[:, -1]}
    expected[2][:, 1:length] = y[:, 1:]
    return Case(running_sum, (x, first, 0 * x, 0 * first, length), expected, tolerance=0)


def test_wide_totals_positions_a_first_value_and_an_empty_axis():
    x = integers(2**50, 2, 50, dtype=np.int64)
    program = compiled(sums(x, 50), TINY, until="vectorize")
    for length in 50, 1:
        sums(x, length).check(lambda arguments: emulator.run(program, arguments))


def test_floats_repeat_whatever_the_order_of_blocks(small_groups):
    case = sums(normal(2, 90), 90)
    program, results = compiled(case, TINY, until="spread-scans"), set()
    for order in range(3):
        x, first, y, last, length = case.arguments
        emulator.run(program, [x, 0 * first, y, last, length], block_order=order)
        results.add(y.tobytes())
    assert len(results) == 1


@wl.kernel
def state_in_place(x: wl.Tensor, state: wl.Tensor):
    for m in wl.parallel(x.shape[0]):
        before = state[m]
        for t in wl.serial(x.shape[1]):
            values = x[m, t]
            x[m, t] = before + wl.cumsum(values, t)
            before += wl.sum(values, t)
        state[m] = before


@wl.kernel
def picks_the_last(x: wl.Tensor, state: wl.Tensor):
    for m in wl.parallel(x.shape[0]):
        before = state[m]
        for t in wl.serial(x.shape[1]):
            x[m, t] = sums = before + wl.cumsum(x[m, t], t)
            before = wl.sum(wl.where(t == t.stop - 1, sums, 0.0), t)


@wl.kernel
def counts_by_bounds(x: wl.Tensor, state: wl.Tensor):
    for m in wl.parallel(x.shape[0]):
        total, count = state[m], 0
        for t in wl.serial(x.shape[1]):
            values = x[m, t]
            x[m, t] = total + count + wl.cumsum(values + 1, t)
            total, count = total + wl.sum(values, t), count + t.stop - t.start


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (state_in_place, "one block might write state while another uses it"),
        (picks_the_last, "what it reduces depends on the tiles before"),
        (counts_by_bounds, "not made from reductions along t alone"),
    ],
)
def test_a_scan_that_cannot_be_spread_says_why(kernel, reason):
    x, state = normal(2, 40), normal(2)
    built = kernel.with_schedule(TINY).compile(x, state, target="sm_90a")
    assert any(reason in remark.text for remark in built.remarks)
    wanted = state[:, None] + (x + (kernel is counts_by_bounds)).cumsum(1)
    built.emulate(x, state)
    np.testing.assert_allclose(x, wanted, 1e-5, 1e-5)


@wl.kernel
def gated(a: wl.Tensor, x: wl.Tensor, h: wl.Tensor):
    t = wl.whole(x.shape[1])
    for b, c in wl.parallel(x.shape[0], x.shape[2]):
        _, h[b, t, c] = wl.scan(then, (a[b, t, c], x[b, t, c]), t, (1, 0))


@pytest.mark.parametrize(
    ("shape", "schedule", "is_spread"),
    [
        ((8, 2048, 2048), DEFAULT, False),
        ((1, 65536, 256), DEFAULT, True),
        ((1, 65536, 256), DEFAULT.split(t=1), False),
    ],
)
def test_only_idle_blocks_share_a_scan_and_either_way_they_load_ahead(shape, schedule, is_spread):
    program = stages(gated, *[wl.spec(shape, "bfloat16")] * 3, schedule=schedule)["pipeline"]
    assert bool(program.body.find(ops.Poll)) == is_spread
    assert program.body.find(ops.CopyIn)
    (scan,) = program.body.find(ops.Scan)
    assert scan.tile.tile.layout.run(scan.axis, scan.tile.tile.sizes[scan.axis]) >= 8


@pytest.mark.gpu
@pytest.mark.parametrize("persistent", [False, True])
def test_on_two_streams_and_in_graphs(persistent):
    torch = pytest.importorskip("torch")
    assert runtime.get_device()
    kernel, (a, x) = gated.with_schedule(DEFAULT.persistent(persistent)), maps(1, 50_001, 100)
    wanted = torch.from_numpy(recurrence(a, x, 1)).cuda()
    a, x = (torch.from_numpy(each).cuda() for each in (a, x))
    streams, outputs = [torch.cuda.Stream() for _ in "ab"], [torch.zeros_like(x) for _ in range(4)]
    kernel(a, x, outputs[0])
    graphs = [torch.cuda.CUDAGraph() for _ in streams]
    for graph, output in zip(graphs, outputs[2:], strict=True):
        with torch.cuda.graph(graph):
            kernel(a, x, output)
    for factor in range(2, 12):
        x *= factor
        wanted *= factor
        torch.cuda.synchronize()
        for stream, graph, output in zip(streams, graphs, outputs, strict=False):
            with torch.cuda.stream(stream):
                kernel(a, x, output)
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(output, wanted) for output in outputs)


@pytest.mark.gpu
def test_graphs_that_come_and_go_share_a_few_workspaces(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(runtime.get_device(), "_of_graphs", memory := StampedMemory())
    a, x = maps(1, 50_001, 100)
    wanted = torch.from_numpy(recurrence(a, x, 1)).cuda()
    a, x = (torch.from_numpy(each).cuda() for each in (a, x))
    output = torch.zeros_like(x)
    gated(a, x, output)
    for factor in range(1, 21):
        graph, scaled = torch.cuda.CUDAGraph(), x * factor
        with torch.cuda.graph(graph):
            gated(a, scaled, output)
        graph.replay()
        assert torch.equal(output, wanted * factor)
    assert 0 < len(memory._loans) + len(memory._spare) < 5


@wl.kernel
def sums_of_the_least(x: wl.Tensor, y: wl.Tensor):
    t = wl.whole(x.shape[0])
    for c in wl.parallel(x.shape[1]):
        y[t, c] = wl.cumsum(wl.sort(x[t, c], t)[0], t)


def test_an_axis_that_is_also_sorted_stays_whole():
    x = integers(99, 40, 2)
    program = stages(sums_of_the_least, x, y := 0 * x)["tile"]
    emulator.run(program, [x, y], tile=4)
    assert not program.body.find(ops.For)
    np.testing.assert_array_equal(y, np.sort(x, 0).cumsum(0))


@wl.kernel
def both_ways(x: wl.Tensor, y: wl.Tensor, z: wl.Tensor):
    for m in wl.parallel(x.shape[0]):
        total = 0
        for t in wl.serial(x.shape[1]):
            y[m, t] = total + wl.cumsum(x[m, t], t)
            total += wl.sum(x[m, t], t)
        for u in reversed(wl.serial(x.shape[1])):
            z[m, u] = total + wl.cumsum(x[m, u], u, reverse=True)
            total += wl.sum(x[m, u], u)


def test_a_reversed_loop_may_follow_a_spread_scan():
    x = integers(9, 2, 37)
    backwards = x.sum(1, keepdims=True) + x[:, ::-1].cumsum(1)[:, ::-1]
    case = Case(both_ways, (x, 0 * x, 0 * x), {1: x.cumsum(1), 2: backwards}, tolerance=0)
    program = stages(both_ways, *case.arguments, schedule=TINY.tile(u=16))["spread-scans"]
    assert program.body.find(ops.Poll)
    case.check(lambda arguments: emulator.run(program, arguments))
