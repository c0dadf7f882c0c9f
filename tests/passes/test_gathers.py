"""Operands that a load role of four warps gathers, and results that are scattered."""

from itertools import product

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.errors import EmulationError
from warploom.ir import ops, to_text
from warploom.ir.parser import parse

from .harness import BF16, Case, integers, normal, stages, wide
from .test_planted_faults import remove

T = wl.Tensor
SMALL = wl.Schedule().tile(m=64, n=64, k=64).stages(2)


@wl.kernel
def convolution(x: T, w: T, y: T, stride: int):
    batch, height, width, filters = y.shape
    for m, n in wl.parallel(batch * height * width, filters):
        b, row, column = m // (height * width), m // width % height, m % width
        acc = wl.zeros((m, n))
        for r in range(2):
            for s in range(w.shape[2]):
                for k in wl.serial(x.shape[3]):
                    pixels = x[b, row * stride + r - 1, column * stride + s - 1, k]
                    acc += wl.dot(pixels, w[n, r, s, k], k)
        y[b, row, column, n] = acc


@wl.kernel
def both_gathered(a: T, b: T, rows: T, columns: T, c: T):
    for m, n in wl.parallel(rows.shape[0], columns.shape[0]):
        acc = wl.zeros((m, n))
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[rows[m], k], b[columns[n], k], k)
        c[rows[m], n] = acc


@wl.kernel
def paged_depth(a: T, pages: T, table: T, c: T):
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n))
        for k in wl.serial(a.shape[1] // 2):
            acc += wl.dot(a[m, k], pages[table[k // 8], k % 8, n], k)
        c[m, n] = acc


@wl.kernel
def every_other_row(a: T, b: T, c: T):
    k = wl.whole(a.shape[1])
    for m, n in wl.parallel(*c.shape):
        c[m, n] = wl.dot(a[2 * m - 1, k], b[n, k], k)


@wl.kernel
def volume(x: T, w: T, y: T):
    batch, depth, height, width, channels = x.shape
    for m, n in wl.parallel(batch * depth * height * width, w.shape[0]):
        b, rest = m // (depth * height * width), m % (depth * height * width)
        frame, row, column = rest // (height * width), rest // width % height, m % width
        acc = wl.zeros((m, n))
        for tap in range(4):
            for k in wl.serial(channels):
                pixels = x[b, frame + tap // 2, row - 1, column - 2 * (tap % 2), k]
                acc += wl.dot(pixels, w[n, tap, k], k)
        y[m, n] = acc


@wl.kernel
def filter_gradient(x: T, dy: T, dw: T):
    batch, length, _ = dy.shape
    for m, n in wl.parallel(*dw.shape):
        acc = wl.zeros((m, n))
        for k in wl.serial(batch * length - 5):
            b, t = k // length, k % length
            acc += wl.dot(dy[b, t, m], x[b, 3 * t - 2, n], k)
        dw[m, n] = acc


def in_a_volume():
    x, w = normal(2, 3, 4, 5, 16, dtype=BF16), normal(16, 4, 16, dtype=BF16)
    padded = np.pad(wide(x), [(0, 0), (0, 1), (1, 0), (2, 0), (0, 0)])
    windows = [padded[:, t : t + 3, :4, s : s + 5] for t in (0, 1) for s in (2, 0)]
    right = np.einsum("tbdhwk,ntk->bdhwn", windows, wide(w)).reshape(-1, 16)
    arguments = x, w, np.zeros(right.shape, np.float32)
    return Case(volume, arguments, {2: right}, (SMALL.tile(n=16, k=16),))


def summed_over_pixels():
    """The last pixels are left out of the sum, and are NaN."""
    x, dy = normal(3, 80, 128, dtype=BF16), normal(3, 27, 64, dtype=BF16)
    taken = np.pad(wide(x), [(0, 0), (2, 0), (0, 0)])[:, :81:3].reshape(-1, 128)
    right = wide(dy).reshape(-1, 64)[:-5].T @ taken[:-5]
    x[-1, -15:], dy[-1, -5:] = np.nan, np.nan
    arguments = x, dy, np.zeros(right.shape, np.float32)
    return Case(filter_gradient, arguments, {2: right}, (SMALL.tile(n=128, k=32),))


def convolved(schedule, stride=1, taps=2, channels=80, height=7, width=10):
    x, w = normal(2, height, width, channels, dtype=BF16), normal(48, 2, taps, channels, dtype=BF16)
    padded = np.pad(wide(x), [(0, 0), (1, 1), (1, 1), (0, 0)])
    rows, columns = -(-height // stride), -(-width // stride)
    right = np.zeros((2, rows, columns, 48))
    for r, s in product(range(2), range(taps)):
        right += padded[:, r::stride, s::stride][:, :rows, :columns] @ wide(w[:, r, s]).T
    arguments = x, w, np.zeros(right.shape, BF16), stride
    return Case(convolution, arguments, {2: right}, (schedule,), 2**-8)


def gathered_twice(schedule=SMALL):
    """Indices outside a tensor read 0, and store nothing."""
    a, b = normal(70, 192, dtype=BF16), normal(30, 192, dtype=BF16)
    rows, columns = np.arange(75, -5, -1, dtype=np.int32), integers(34, 48, dtype=np.int64) - 2
    right = wide(a) @ np.pad(wide(b), [(0, 4), (0, 0)])[columns].T
    arguments = a, b, rows, columns, np.zeros(right.shape, np.float32)
    return Case(both_gathered, arguments, {4: right}, (schedule,))


def paged(schedule=SMALL):
    """The pages hold NaN past the depth, which must not reach the sums."""
    a, pages = normal(64, 296, dtype=BF16), normal(19, 8, 64, dtype=BF16)
    table = np.arange(19, dtype=np.int32)[::-1].copy()
    pages[0, 4:] = np.nan
    right = wide(a[:, :148]) @ wide(pages[table]).reshape(-1, 64)[:148]
    return Case(
        paged_depth, (a, pages, table, np.zeros((64, 64), np.float32)), {3: right}, (schedule,)
    )


def strided():
    a, b = normal(300, 32, dtype=BF16), normal(64, 32, dtype=BF16)
    right = np.pad(wide(a), [(1, 0), (0, 0)])[:-1:2] @ wide(b).T
    schedule = wl.Schedule().tile(m=64, n=64).persistent()
    return Case(every_other_row, (a, b, np.zeros((150, 64), np.float32)), {2: right}, (schedule,))


CASES = {
    "im2col, in teams and clusters": lambda: convolved(SMALL.stages(3).teams(2).cluster(m=2)),
    "im2col with a stride": lambda: convolved(SMALL.tile(n=48, k=32), 2, 3, 32),
    "im2col in three dimensions": in_a_volume,
    "im2col along a sum": summed_over_pixels,
    "rows, for too long a stride": lambda: convolved(SMALL.tile(m=192, k=32), 9, 2, 32, 30, 40),
    "rows of two operands": gathered_twice,
    "rows along the sum": paged,
    "rows, with no serial loop": strided,
    "runs for wgmma": lambda: paged(SMALL.tile(k=16)),
    "runs of pages for mma.sync": lambda: paged(SMALL.tile(m=32, n=32, k=48)),
}
each_case = pytest.mark.parametrize("name", CASES)


def compiled(case):
    return case.kernel.with_schedule(case.schedules[0]).compile(*case.arguments, target="sm_90a")


@each_case
@pytest.mark.sampled
def test_on_the_emulator(name):
    case = CASES[name]()
    programs = stages(case.kernel, *case.arguments, schedule=case.schedules[0])
    body = programs["pipeline"].body
    runs = [copy for copy in body.find(ops.CopyIn) if copy.rows]
    copies = {"im2col": body.find(ops.CopyPixels), "rows": body.find(ops.CopyRows), "runs": runs}
    assert copies[name.split()[0].rstrip(",")]
    for stage in ("pipeline", "unroll"):
        program = parse(to_text(programs[stage]))
        case.check(lambda arguments, program=program: emulator.run(program, arguments), stage)


@pytest.mark.gpu
@each_case
def test_on_the_gpu(name):
    case = CASES[name]()
    case.check(lambda arguments: case.kernel.with_schedule(case.schedules[0])(*arguments))


def test_a_convolution_multiplies_as_a_plain_product_does():
    images, filters = wl.spec((128, 28, 28, 128), "bfloat16"), wl.spec((128, 2, 3, 128), "bfloat16")
    built = convolution.compile(images, filters, images, 2, target="sm_90a")
    roles = built.stages.program("vectorize").body.find(ops.Roles)[0].by_kind
    (loop,) = (x for x in roles["compute"].find(ops.For) if not x.unordered)
    assert [op.pending for op in loop.body.find(ops.Await)] == [1]
    assert roles["compute"].find(ops.StoreRows)
    assert not built.notices
    serial = [x for x in built.stages.program("unroll").body.find(ops.For) if not x.unordered]
    copying = [x for x in serial if x.body.find(ops.CopyAsync)]
    assert len(copying) == 3
    assert not copying[0].body.find(ops.Shuffle)
    assert not copying[-1].body.find(ops.Ballot)


@pytest.mark.parametrize(
    ("doomed", "fault"),
    [(ops.Fence, "missing proxy fence"), (ops.CopyAsyncArrive, "deadlock")],
)
def test_the_emulator_misses_no_step_of_the_hand_over(doomed, fault):
    case = gathered_twice()
    program = stages(case.kernel, *case.arguments, schedule=SMALL)["unroll"]
    remove(program, program.body.find(doomed))
    with pytest.raises(EmulationError, match=fault):
        emulator.run(program, case.arguments)


def test_a_remark_says_why_the_computing_warps_gather():
    remarks = compiled(gathered_twice(SMALL.persistent(dynamic=True))).remarks
    assert any("not copied by loading warps, as only a single thread" in x.text for x in remarks)


@wl.kernel
def divided(x: T, quotients: T, remainders: T, divisor: int):
    for i in wl.parallel(x.shape[0]):
        quotients[i], remainders[i] = x[i] // divisor, x[i] % divisor


def divides_exactly(run):
    rng, edges = np.random.default_rng(0), [0, 1, 3, 784, 2**32 - 1, 2**32, 2**63 - 1]
    x = rng.integers(-(2**63), 2**63, 256) >> rng.integers(0, 63, 256)
    numbers = [*edges, *(-n for n in edges), -(2**63), *x[:8].tolist()]
    x[: len(numbers)] = numbers
    for divisor in numbers:
        found = np.ones_like(x), np.ones_like(x)
        run(x, *found, divisor)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(found, np.divmod(x, divisor))


def test_positions_are_divided_by_the_host_s_reciprocal():
    program = stages(divided, *[np.zeros(256, np.int64)] * 3, 7)["unroll"]
    (launch,) = program.body.find(ops.Launch)
    assert not [x for x in launch.body.find(ops.Apply) if x.function in ("floordiv", "mod")]
    divides_exactly(lambda *arguments: emulator.run(program, arguments))


@pytest.mark.gpu
def test_positions_are_divided_on_the_gpu():
    divides_exactly(divided)
