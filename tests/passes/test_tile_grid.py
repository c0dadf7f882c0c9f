"""Several iterations of a `grid` in one block: results, choices and refusals."""

from itertools import pairwise

import numpy as np
import pytest

import warploom as wl
from warploom.ir import ops, to_text
from warploom.ir.parser import parse
from warploom.jit.tuning.space import Space

from .harness import DEFAULT, Case, chosen, integers, normal, stages, traced, wide

LENGTHS = [3, 0, 9, 1, 70, 4, 0, 0, 2, 5, 131, 8, 6]
ROWS = len(LENGTHS)
STARTS = np.cumsum([0, *LENGTHS]).astype(np.int32)
SPANS = [slice(*pair) for pair in pairwise(STARTS)]
ENTRIES = int(STARTS[-1])
TILED = DEFAULT.tile(row=8, j=4).warps(2)


def blank(*shape, dtype=np.float32):
    return np.full(shape, 77, dtype)


@wl.kernel
def spmv(starts: wl.Tensor, columns: wl.Tensor, values: wl.Tensor, x: wl.Tensor, y: wl.Tensor):
    for row in wl.grid(y.shape[0]):
        total = 0.0
        for j in wl.serial((starts[row], starts[row + 1])):
            total += wl.sum(values[j] * x[columns[j]], j)
        y[row] = total


def sparse_product():
    """The first row starts before the entries, and the last ends after them."""
    columns, values, x = integers(11, ENTRIES - 2), normal(ENTRIES - 2), normal(11)
    x[0], columns[columns == 0], starts = np.nan, 11, STARTS.copy()
    starts[0], terms = -2, values * np.append(wide(x), 0)[columns]
    right = np.array([terms[span].sum() for span in SPANS])
    right[[0, -1]] = np.nan  # Outside, the column reads as 0.
    return Case(spmv, (starts, columns, values, x, blank(ROWS)), {4: right}, (TILED,))


@wl.kernel
def spmm(starts: wl.Tensor, columns: wl.Tensor, values: wl.Tensor, x: wl.Tensor, y: wl.Tensor):
    d = wl.whole(x.shape[1])
    for row in wl.grid(y.shape[0]):
        acc = wl.zeros((d,))
        for j in wl.serial((starts[row], starts[row + 1])):
            acc += wl.dot(values[j], x[columns[j], d], j)
        y[row, d] = acc


def narrow_product():
    """Split, so that of one row, one part may be long and the other not."""
    columns, values, x = integers(11, ENTRIES), normal(ENTRIES), normal(11, 12)
    right = np.array([wide(values[span]) @ x[columns[span]] for span in SPANS])
    arguments = STARTS, columns, values, x, blank(ROWS, 12)
    return Case(spmm, arguments, {4: right}, (TILED.tile(j=1).split(j=2),))


@wl.kernel
def softmax(starts: wl.Tensor, x: wl.Tensor, y: wl.Tensor):
    for row in wl.grid(starts.shape[0] - 1):
        top, total = -wl.inf, 0.0
        for j in wl.serial((starts[row], starts[row + 1])):
            new = wl.maximum(top, wl.max(x[j], j))
            top, total = new, total * wl.exp(top - new) + wl.sum(wl.exp(x[j] - new), j)
        for j in wl.serial((starts[row], starts[row + 1])):
            y[j] = wl.exp(x[j] - top) / total


def segment_softmax():
    x = normal(ENTRIES)
    right = np.concatenate([np.exp(wide(x[s])) / np.exp(wide(x[s])).sum() for s in SPANS])
    return Case(softmax, (STARTS, x, blank(ENTRIES)), {2: right}, (TILED,))


@wl.kernel
def suffix_sums(starts: wl.Tensor, x: wl.Tensor, y: wl.Tensor):
    for row, head in wl.grid(starts.shape[0] - 1, x.shape[0]):
        after = 0.0
        for j in reversed(wl.serial((starts[row], starts[row + 1]))):
            y[head, j] = after + wl.cumsum(x[head, j], j, reverse=True)
            after += wl.sum(x[head, j], j)


def two_dimensions_backwards():
    x = normal(3, ENTRIES)
    right = np.hstack([wide(x[:, span])[:, ::-1].cumsum(1)[:, ::-1] for span in SPANS])
    schedule = TILED.tile(row=5, head=2)
    return Case(suffix_sums, (STARTS, x, blank(3, ENTRIES)), {2: right}, (schedule,))


@wl.kernel
def bags(starts: wl.Tensor, ids: wl.Tensor, table: wl.Tensor, y: wl.Tensor, total: wl.Tensor):
    d = wl.whole(table.shape[1])
    for row in wl.grid(y.shape[0]):
        if row % 4 != 2:
            acc = wl.full((d,), 1.0)
            for i in range(starts[row], starts[row + 1], 1 + row % 2):
                acc = acc / 2 + table[ids[i], d]
            for i in range(starts[row], starts[row + 1]):
                acc -= table[ids[i], d]
            y[row, d] = acc
        else:
            total[()] += 1


def branches_and_ranges():
    ids, table, right = integers(9, ENTRIES), normal(9, 8), np.ones((ROWS, 8))
    for row, span in enumerate(SPANS):
        for i in ids[span][:: 1 + row % 2]:
            right[row] = right[row] / 2 + table[i]
        right[row] -= wide(table[ids[span]]).sum(0)
    right[2::4] = 77
    arguments = STARTS, ids, table, blank(ROWS, 8), np.zeros((), np.float32)
    return Case(bags, arguments, {3: right, 4: np.array(3)}, (DEFAULT.tile(row=8).warps(2),))


@wl.kernel
def search(edges: wl.Tensor, x: wl.Tensor, places: wl.Tensor):
    for row in wl.grid(x.shape[0]):
        low, high = 0, edges.shape[0]
        while low < high:
            middle = (low + high) // 2
            if edges[middle] < x[row]:
                low = middle + 1
            else:
                high = middle
        places[row] = low


def binary_search():
    edges, x = np.sort(normal(21)), normal(70)
    arguments, right = (edges, x, blank(70, dtype=np.int32)), np.searchsorted(edges, x)
    return Case(search, arguments, {2: right}, (DEFAULT.tile(row=64).warps(2),))


@wl.kernel
def normalise(ids: wl.Tensor, table: wl.Tensor, y: wl.Tensor):
    d = wl.whole(table.shape[1])
    for row in wl.grid(ids.shape[0]):
        assert ids[row] < table.shape[0]
        y[row, d] = table[ids[row], d] * wl.rsqrt(wl.sum(table[ids[row], d] ** 2, d))


def short_rows():
    ids, table = integers(9, 300), normal(9, 8)
    right = (wide(table) / np.linalg.norm(wide(table), axis=1, keepdims=True))[ids]
    return Case(normalise, (ids, table, blank(300, 8)), {2: right})


@wl.kernel
def common_places(x: wl.Tensor, w: wl.Tensor, y: wl.Tensor, state: wl.Tensor):
    d, k = wl.whole(x.shape[1]), wl.whole(2)
    for row in wl.grid(x.shape[0]):
        y[row, d] = wl.sum(wl.load(w, d + k, where=row > 1), k)
        if row == 3:
            state[d] = 2 * state[d] + x[row, d]


def indices_that_lack_the_iteration():
    x, w, state = normal(ROWS, 8), normal(9), normal(8)
    right = np.outer(np.arange(ROWS) > 1, w[:-1] + w[1:])
    arguments = x, w, blank(ROWS, 8), state
    return Case(common_places, arguments, {2: right, 3: 2 * state + x[3]}, (DEFAULT.tile(row=8),))


CASES = [
    indices_that_lack_the_iteration,
    sparse_product,
    narrow_product,
    segment_softmax,
    two_dimensions_backwards,
    branches_and_ranges,
    binary_search,
    short_rows,
]


def check(case, target):
    built = case.kernel.with_schedule(*case.schedules).compile(*case.arguments, target=target)
    arguments = [x.copy() for x in case.arguments]
    (built.emulate if target else built)(*arguments)
    for place, right in case.expected.items():
        np.testing.assert_allclose(arguments[place], right, 1e-4, 1e-5)


@pytest.mark.parametrize("make", CASES)
@pytest.mark.sampled
def test_results(make):
    case = make()
    program = chosen(case.kernel, *case.arguments, schedule=case.schedules[0])
    assert "row" in program.body.find(ops.Parallel)[0].axes
    assert to_text(parse(to_text(program))) == to_text(program)
    check(case, "sm_90a")


@pytest.mark.gpu
@pytest.mark.parametrize("make", CASES)
def test_results_on_the_gpu(make):
    check(make(), None)


def matrix(rows, mean):
    shapes = rows + 1, rows * mean, rows * mean, rows, rows
    return [wl.spec((n,), "int32" if place < 2 else "float32") for place, n in enumerate(shapes)]


def tiles(*arguments, kernel=spmv, schedule=DEFAULT):
    """The size of each axis in the kernel's first loop."""
    loop = chosen(kernel, *arguments, schedule=schedule).body.find(ops.Parallel)[0]
    return {name: size for op in loop.body.find(ops.Load) for name, size in op.tile.axes}


def test_longer_rows_get_more_lanes_and_then_a_block():
    short, longer, long = (tiles(*matrix(100_000, mean)) for mean in (6, 200, 5000))
    assert short["row"] > longer["row"] > 1
    assert short["j"] < longer["j"] < long["j"]
    assert "row" not in long
    assert "row" not in tiles(*matrix(100, 6))


@wl.kernel
def to_dense(starts: wl.Tensor, x: wl.Tensor, y: wl.Tensor):
    for row in wl.grid(y.shape[0]):
        for j in wl.serial((starts[row], starts[row + 1])):
            y[row, j - starts[row]] = x[j]


def test_the_mean_length_is_the_least_share_of_a_dimension():
    starts, x = wl.spec((10_001,), "int32"), wl.spec((600_000,), "float32")
    for width, mean in ((16, 16), (500, 64)):
        program = chosen(to_dense, starts, x, wl.spec((10_000, width), "float32"))
        assert program.body.find(ops.For)[0].mean_length == mean


@wl.kernel
def scalar_style(starts: wl.Tensor, x: wl.Tensor, y: wl.Tensor):
    for row in wl.grid(y.shape[0]):
        total, top = 0.0, -wl.inf
        for p in range(starts[row], starts[row + 1]):
            total, top = total + x[p], max(top, x[p])
        if total > 0:
            y[row] = total
        else:
            y[row] = max(top, -1)


def test_lanes_share_a_range_that_reduces_and_two_branches_share_a_store():
    x, schedule = normal(ENTRIES), DEFAULT.tile(row=4, _p=2).warps(1)
    right = [wide(x[s]).sum() if x[s].sum() > 0 else x[s].max(initial=-1) for s in SPANS]
    case = Case(scalar_style, (STARTS, x, blank(ROWS)), {2: np.array(right)}, (schedule,))
    check(case, "sm_90a")
    body = chosen(scalar_style, *case.arguments, schedule=schedule).body.find(ops.Parallel)[0].body
    assert body.find(ops.For)[0].axis == "_p"
    assert sum(isinstance(op, ops.Store) for op in body.ops) == 1


def test_a_schedule_steers_it_or_turns_it_off():
    sizes = tiles(*matrix(100_000, 6), schedule=DEFAULT.tile(row=16, j=2))
    assert (sizes["row"], sizes["j"]) == (16, 2)
    assert "row" not in tiles(*matrix(100_000, 6), schedule=DEFAULT.tile(row=1))


@pytest.mark.parametrize(
    "stored",
    [
        '"tile": {"j": 32}, "warps": 1',
        '"tile": {"j": 4096}, "warps": 8, "stages": 2',
        '"split": {"j": 2}, "persistent": true',
    ],
)
def test_a_schedule_that_does_not_name_the_dimension_still_serves(stored):
    starts, ones = np.arange(0, 3 * 271, 3, dtype=np.int32), np.ones(810, np.float32)
    arguments = starts, np.zeros(810, np.int32), ones, ones, blank(270)
    schedule = wl.Schedule.from_json(f'{{"version": 1, {stored}}}')
    if "4096" in stored:
        assert tiles(*arguments, schedule=schedule) == {"j": 4096}
    else:
        check(Case(spmv, arguments, {4: np.full(270, 3)}, (schedule,)), "sm_90a")


def test_warps_leave_a_ragged_loop_alone_and_start_its_loads_together():
    loop = stages(spmv, *matrix(100_000, 24))["batch-loads"].body.find(ops.For)[0]
    assert not loop.body.find(ops.Reduce)
    order = [x.tensor.hint if x.name == "load" else x.scope for x in loop.body.ops if x.effects]
    assert order == ["values", "columns", "x", "warp"]
    assert len(loop.carried) == 3  # The sums, and the next step's values and columns.
    longest = loop.stop.op
    while not isinstance(longest, ops.Reduce):
        longest = longest.operands[0].op
    assert (longest.steers, longest.scratch) == ("warp", ())


@wl.kernel
def chase(links: wl.Tensor, x: wl.Tensor, y: wl.Tensor):
    d = wl.whole(x.shape[1])
    for row in wl.grid(y.shape[0]):
        at, total = row, wl.zeros((d,))
        while at > 0:
            at, total = links[at], total + x[at, d]
        y[row, d] = total


def test_a_thread_leaves_a_while_loop_alone_unless_lanes_may_load_together():
    vector, rows = wl.spec((9999,), "float32"), wl.spec((9999, 63), "bfloat16")
    places = wl.spec((9999,), "int32")
    calls = {"thread": (search, vector, vector, places), "warp": (chase, places, rows, rows)}
    for scope, call in calls.items():
        (test,) = (loop.test for loop in stages(*call)["free-warps"].body.find(ops.While))
        assert [op.steers for op in test.find(ops.Reduce)] == [scope]


def test_the_tuner_tries_other_tiles_of_iterations():
    space = Space(*traced(spmv, *matrix(100_000, 24)))
    tried = [dict(schedule.tiles) for schedule in space.neighbours(DEFAULT)]
    assert len({x["row"] for x in tried if x}) == len({x["j"] for x in tried if x}) == 3


@wl.kernel
def in_turn(turn: wl.Tensor, y: wl.Tensor):
    for row in wl.grid(y.shape[0]):
        while wl.atomic_load(turn, 0) != row:
            pass
        y[row] = wl.atomic_add(turn, 0, 1)


def test_iterations_that_wait_for_one_another_keep_their_blocks():
    arguments = wl.spec((1,), "int32"), wl.spec((5000,), "int32")
    remarks = in_turn.compile(*arguments, target="sm_90a").remarks
    assert any("each iteration gets a block, as its iterations may wait" in x.text for x in remarks)
    with pytest.raises(wl.ScheduleError, match=r"only one iteration of 'row', as .* may wait"):
        chosen(in_turn, *arguments, schedule=DEFAULT.tile(row=4))
