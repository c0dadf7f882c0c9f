"""Reductions and scans with a combiner keep their order under every layout and schedule.

Most tests compose maps `h → a*h + x` of wrapping integers, which is exact and does not commute.
"""

from itertools import pairwise

import numpy as np
import pytest

import warploom as wl
from warploom import emulator, passes, runtime
from warploom.ir import ops
from warploom.ir.parser import parse
from warploom.ir.verifier import verify
from warploom.targets import get_target

from .harness import BF16, DEFAULT, Case, integers, normal, stages, wide


def then(f, g):
    return f[0] * g[0], g[0] * f[1] + g[1]


def maps(*shape):
    return 2 * integers(50, *shape) + 1, integers(99, *shape)


def recurrence(a, x, axis=-1, reverse=False):
    a, h = np.moveaxis(a, axis, 0), np.moveaxis(x, axis, 0).copy()
    order = range(len(h))[:: -1 if reverse else 1]
    for before, t in pairwise(order):
        h[t : t + 1] += a[t : t + 1] * h[before : before + 1]
    return np.moveaxis(h, 0, axis)


@wl.kernel
def rows(a: wl.Tensor, x: wl.Tensor, y: wl.Tensor, last: wl.Tensor, reverse: bool):
    t = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, t] = wl.scan(then, (a[m, t], x[m, t]), t, (1, 0), reverse)[1]
        last[m] = wl.reduce(then, (a[m, t], x[m, t]), t, (1, 0))[1]


@wl.kernel
def carried(a: wl.Tensor, x: wl.Tensor, y: wl.Tensor, last: wl.Tensor, reverse: bool):
    for m in wl.parallel(x.shape[0]):
        before, steps = (1, 0), wl.serial(x.shape[1])
        for t in reversed(steps) if reverse else steps:
            step = a[m, t], x[m, t]
            y[m, t] = then(before, wl.scan(then, step, t, (1, 0), reverse))[1]
            in_order = (lambda f, g: then(g, f)) if reverse else then
            before = then(before, wl.reduce(in_order, step, t, (1, 0)))
        last[m] = before[1]


@wl.kernel
def folded(a: wl.Tensor, x: wl.Tensor, last: wl.Tensor):
    t = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        last[m] = wl.reduce(then, (a[m, t], x[m, t]), t, (1, 0))[1]


def scanned(kernel, m, t, *schedules, reverse=False, down=False):
    a, x = (np.asfortranarray(each) if down else each for each in maps(m, t))
    y = recurrence(a, x, reverse=reverse)
    last = y[:, 0] if reverse and kernel is carried else recurrence(a, x)[:, -1]
    arguments = a, x, np.zeros_like(x), np.zeros(m, np.int32), reverse
    return Case(kernel, arguments, {2: y, 3: last}, schedules or (DEFAULT,), tolerance=0)


def reduced(m, t, *schedules):
    a, x = maps(m, t)
    expected = {2: recurrence(a, x)[:, -1]}
    return Case(folded, (a, x, np.zeros(m, np.int32)), expected, schedules, tolerance=0)


def latest_positive(a, b):
    return b if b > 0 else a


@wl.kernel
def after_a_dot(a: wl.Tensor, b: wl.Tensor, across: wl.Tensor, down: wl.Tensor, last: wl.Tensor):
    m, n, k = wl.whole(a.shape[0]), wl.whole(b.shape[1]), wl.whole(a.shape[1])
    for _ in wl.grid(1):
        product = wl.dot(a[m, k], b[k, n], k)
        across[m, n] = wl.scan(latest_positive, wl.maximum(product, 0), n, 0.0)
        down[m, n] = wl.scan(latest_positive, wl.maximum(product, 0), m, 0.0, reverse=True)
        last[n] = wl.reduce(latest_positive, wl.maximum(product, 0), m, 0.0)


def dotted():
    a, b = ((integers(5, *shape) - 2).astype(BF16) for shape in [(128, 16), (16, 32)])
    product = np.maximum(wide(a) @ wide(b), 0)
    stays = 1.0 * (product == 0)
    expected = {2: recurrence(stays, product), 3: recurrence(stays, product, 0, reverse=True)}
    expected[4] = recurrence(stays, product, 0)[-1]
    outputs = (np.zeros(x.shape, np.float32) for x in expected.values())
    return Case(after_a_dot, (a, b, *outputs), expected, (DEFAULT.warps(4),), tolerance=0)


@wl.kernel
def captures(x: wl.Tensor, modulus: wl.Tensor, y: wl.Tensor, odd: wl.Tensor):
    t = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, t] = wl.scan(lambda a, b, m=m: (a + b) % modulus[m], x[m, t] % modulus[m], t, 0)
        odd[m, t] = wl.scan(lambda a, b: a ^ b, x[m, t] % 2 == 1, t, False)


def captured():
    x, modulus = integers(99, 5, 70), integers(9, 5) + 2
    expected = {2: x.cumsum(1) % modulus[:, None], 3: x.cumsum(1) % 2}
    return Case(captures, (x, modulus, 0 * x, x < 0), expected, tolerance=0)


def merged(a, b):
    count, gap = a[0] + b[0], b[1] - a[1]
    return count, a[1] + gap * b[0] / count


@wl.kernel
def means(x: wl.Tensor, y: wl.Tensor):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m] = wl.reduce(merged, (1.0, x[m, n]), n, (0.0, 0.0))[1]


def two_identities_meet():
    x = normal(3, 37, dtype=BF16)
    return Case(means, (x, np.zeros(3, np.float32)), {1: wide(x).mean(1)})


@wl.kernel
def extremes(x: wl.Tensor, high: wl.Tensor, low: wl.Tensor, sums: wl.Tensor):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        high[m], low[m] = wl.argmax(x[m, n], n), wl.argmin(x[m, n], n)
        sums[m, n] = wl.cumsum(x[m, n] > 0, n, reverse=True)


def positions(n):
    x = normal(4, n).round()
    x[1, [n // 2, n - 1]], x[2], x[3] = np.nan, -np.inf, np.inf
    expected = {1: x.argmax(1), 2: x.argmin(1), 3: (x > 0)[:, ::-1].cumsum(1)[:, ::-1]}
    outputs = (np.zeros_like(each) for each in expected.values())
    return Case(extremes, (x, *outputs), expected, (DEFAULT.warps(1),), tolerance=0)


SMALL = DEFAULT.tile(m=4, t=64).warps(2)
CASES = {
    "rows": lambda: scanned(rows, 3, 1000, DEFAULT.warps(2)),
    "rows backwards": lambda: scanned(rows, 3, 600, DEFAULT.warps(2), reverse=True),
    "short rows": lambda: scanned(rows, 9, 5, reverse=True),
    "columns": lambda: scanned(rows, 16, 90, DEFAULT.warps(4), down=True),
    "carried": lambda: scanned(carried, 5, 70, SMALL.tile(t=1), SMALL.tile(t=48)),
    "carried backwards": lambda: scanned(carried, 8, 152, SMALL.stages(3), reverse=True, down=True),
    "a cluster": lambda: reduced(2, 2000, DEFAULT.cluster(t=4).warps(2)),
    "too long for the chip": lambda: scanned(rows, 1, 2500, DEFAULT.warps(1), reverse=True),
    "after a dot": dotted,
    "captures": captured,
    "two identities": two_identities_meet,
    "positions": lambda: positions(100),
}
each_case = pytest.mark.parametrize("name", CASES)


@each_case
def test_results(name):
    case = CASES[name]()
    if name == "carried backwards":
        case.check_every_stage(case.schedules[0], "sm_90a")
    for schedule in case.schedules:
        built = case.kernel.with_schedule(schedule).compile(*case.arguments, target="sm_90a")
        case.check(lambda arguments, built=built: built.emulate(*arguments), str(schedule))


@pytest.mark.gpu
@each_case
def test_on_the_gpu(name):
    case = CASES[name]()
    for schedule in case.schedules:
        if not schedule.clusters or runtime.get_device().target.blocks_per_cluster > 1:
            kernel = case.kernel.with_schedule(schedule)
            case.check(lambda arguments, kernel=kernel: kernel(*arguments), str(schedule))


ANY_LAYOUT = """warploom-ir 2
monoid then [1, 0]
body(%a: i32, %x: i32, %b: i32, %y: i32) {
  %ab = mul(%a, %b) : i32
  %xb = mul(%x, %b) : i32
  %z = add(%xb, %y) : i32
  yield %ab, %z
}
kernel k tiles masked
body(%maps: tensor(i32, [5, 768], [768, 1])) {
  ROWS
  launch(%c1, warps=4)
  body(%block: i32, %blocks: i32) {
    %a = load(%maps, [%c0, %c0 + t]) : TILE
    %x = load(%maps, [%c1, %c0 + t]) : TILE
    %p, %forward = scan([%a, %x], t, combiner=then) : TILE, TILE
    %q, %backward = scan([%a, %x], t, combiner=then, reverse=true) : TILE, TILE
    %r, %last = reduce(then, [%a, %x], t) : i32, i32
    store(%maps, [%c2, %c0 + t], %forward)
    store(%maps, [%c3, %c0 + t], %backward)
    store(%maps, [%c4, %c0], %last)
  }
}"""


@pytest.mark.parametrize(
    ("target", "layout"),
    [
        ("sm_80", "lanes(t:4*96, t:8*2) warps(t:2*48, _:2)"),
        ("sm_80", "lanes(_:2, t:16*12) warps(t:2*384, t:2*1)"),
        ("gfx942", "lanes(t:8*16, t:8*1) warps(_:2, t:2*384)"),
    ],
)
def test_any_layout(target, layout):
    numbers = "\n".join(f"%c{row} = constant({row}) : i64" for row in range(5))
    program = parse(ANY_LAYOUT.replace("ROWS", numbers).replace("TILE", f"i32[t:768] {layout}"))
    first = [step.name for step in passes.LOWER].index("promote-shared")
    passes.run(program, passes.Context(get_target(target)), passes.LOWER[first:])
    verify(program, get_target(target))
    a, x = maps(768)
    memory = np.stack([a, x, 0 * x, 0 * x, 0 * x])
    emulator.run(program, [memory], lanes=get_target(target).lanes)
    np.testing.assert_array_equal(memory[2], recurrence(a, x))
    np.testing.assert_array_equal(memory[3], recurrence(a, x, reverse=True))
    assert memory[4, 0] == memory[2, -1]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_carried_scan_takes_its_total_from_the_scan(reverse):
    program = stages(carried, *scanned(carried, 2, 99, reverse=reverse).arguments)["share-totals"]
    assert not program.body.find(ops.Reduce)
    assert [len(op.totals) for op in program.body.find(ops.Scan)] == [2]


@wl.kernel
def greatest(x: wl.Tensor, place: wl.Tensor):
    n = wl.whole(x.shape[0])
    for _ in wl.grid(1):
        place[()] = wl.argmax(x[n], n)


def most_often(a, b):
    """The maximum, and how often it occurs."""
    top = wl.maximum(a[0], b[0])
    return top, wl.where(a[0] == top, a[1], 0) + wl.where(b[0] == top, b[1], 0)


@wl.kernel
def both(x: wl.Tensor, out: wl.Tensor):
    n = wl.whole(x.shape[0])
    for _ in wl.grid(1):
        out[0], out[1], out[2] = wl.max(x[n], n), wl.argmax(x[n], n), wl.min(x[n], n)
        out[3] = wl.reduce(most_often, (x[n] // 1, 1), n, (-wl.inf, 0))[1]


def test_a_combiner_that_weighs_by_a_maximum_becomes_plain_reductions():
    x, out = normal(50), np.zeros(4, np.float32)
    program = stages(both, x, out)["extremes-first"]
    assert [op.kind for op in program.body.find(ops.Reduce)] == ["max", "min", "min", "max", "add"]
    emulator.run(program, [x, out])
    assert out.tolist() == [x.max(), x.argmax(), x.min(), (x // 1 == x.max() // 1).sum()]


def test_a_long_argmax_joins_threads_only_after_its_loop():
    x, place, schedule = normal(2100).round(), np.zeros((), np.int64), DEFAULT.warps(1).cluster(n=1)
    program = stages(greatest, x, place, schedule=schedule)["defer-reductions"]
    (loop,) = program.body.find(ops.For)
    assert program.body.find(ops.Reduce) and not loop.body.find(ops.Reduce)
    emulator.run(program, [x, place])
    assert place == x.argmax()
