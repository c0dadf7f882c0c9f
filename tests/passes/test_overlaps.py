"""What need not wait: a launch for the one before it, a load for a store, a store for a barrier."""

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.ir import ops

from .harness import normal, stages

T = wl.Tensor


@wl.kernel
def two_copies(a: T, b: T, c: T, d: T, source: wl.Const = 2, target: wl.Const = 3):
    for i in wl.parallel(a.shape[0]):
        b[i] = a[i] + 1
    x, y = (a, b, c, d)[source], (a, b, c, d)[target]
    for j in wl.parallel(x.shape[0]):
        y[j] = x[x.shape[0] - 1 - j] * 2


def waits_always(program):
    launches = program.body.find(ops.Launch)
    return [any(getattr(op, "action", "") == "wait" for op in x.body.ops) for x in launches]


@pytest.mark.parametrize(
    ("source", "target", "waits"),
    [(2, 3, False), (0, 3, False), (1, 3, True), (2, 0, True), (2, 1, True)],
)
def test_a_launch_waits_only_for_one_that_shares_written_memory(source, target, waits):
    program = stages(two_copies, *[normal(300) for _ in range(4)], source, target)["unroll"]
    assert waits_always(program) == [True, waits]


@wl.kernel
def count_in_columns(x: T):
    """Blocks share cache lines, so a multiprocessor's L1 ends up with stale ones."""
    for column, row in wl.parallel(x.shape[1], x.shape[0]):
        x[row, column] += 1


@pytest.mark.gpu
@pytest.mark.parametrize("first", [0, 1, 1 << 24])
def test_overlapped_launches_see_earlier_work_and_later_work_sees_both(first):
    torch = pytest.importorskip("torch")
    count = count_in_columns.with_schedule(wl.Schedule().tile(column=1, row=128))
    x, (a, b, c) = torch.zeros(4096, 64, device="cuda"), torch.zeros(3, first, device="cuda")
    seen = torch.zeros(100, x.numel(), device="cuda")

    def work():
        for row in seen:
            count(x)
            two_copies(a, b, x.view(-1), row)
            two_copies(b, a, a[:0], c[:0])

    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    for done in (0, 100):
        right = 2 * torch.arange(done + 1, done + 101, device="cuda")
        assert (seen == right[:, None]).all()
        assert (a == 2 * (done + 100)).all()
        graph.replay()


@wl.kernel
def store_then_load(a: T, b: T, c: T, d: T):
    for i in wl.parallel(a.shape[0]):
        b[i] = a[i] + 1
        d[i] = c[i] * 2


@pytest.mark.parametrize(
    ("names", "tile", "order"),
    [("abcd", 512, "LLSS"), ("abcc", 512, "LSLS"), ("abcd", 8192, "LSLS")],
)
def test_a_few_loads_of_unwritten_memory_overtake_a_store(names, tile, order):
    arrays, schedule = {name: normal(8192) for name in names}, wl.Schedule().tile(i=tile).warps(4)
    program = stages(store_then_load, *map(arrays.get, names), schedule=schedule)["batch-loads"]
    assert "".join(type(op).__name__[0] for op in program.body.find(ops.Access)) == order


@wl.kernel
def two_parts(x: T, y: T, shift: wl.Const):
    n = wl.whole(64)
    for m in wl.parallel(x.shape[0]):
        y[m, shift + n] = x[m, n] + 1
        y[m, n] = x[m, n]


@pytest.mark.parametrize(("shift", "barriers"), [(64, 0), (63, 1)])
def test_only_stores_that_may_meet_have_a_barrier_between_them(shift, barriers):
    x, y = normal(9, 64), np.zeros((9, 128), np.float32)
    program = stages(two_parts, x, y, shift)["unroll"]
    assert len(program.body.find(ops.Barrier)) == barriers
    emulator.run(program, [x, y])
    np.testing.assert_array_equal(y[:, :64], x)
    np.testing.assert_array_equal(y[:, 64 : 64 + shift], x[:, 64 - shift :] + 1)


@wl.kernel
def projected(x: T, y: T, out: T, function: wl.Const):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        row = function(x[m, n])
        out[m, n] = y[m, n] - row * wl.sum(row * y[m, n], n)


@pytest.mark.parametrize(("function", "fetches"), [(lambda x: 2 * x, False), (wl.exp, True)])
def test_a_block_that_hardly_pauses_fetches_nothing_for_later_ones(function, fetches):
    rows = wl.spec((16384, 4096), wl.float32)
    program = stages(projected, rows, rows, rows, function)["lower-to-threads"]
    assert bool(program.body.find(ops.PrefetchGlobal)) == fetches
