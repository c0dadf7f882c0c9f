"""Neighbouring strided accesses and short rows become vectors, and give the same results."""

import linecache
import random

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.ir import ops

from .harness import DEFAULT, Case, integers, normal, stages, wide

SMALL = DEFAULT.tile(n=128).warps(1)


@wl.kernel
def butterflies(x: wl.Tensor):
    for m, n in wl.parallel(x.shape[0], x.shape[1] // 2):
        a, b = x[m, 2 * n], x[m, 2 * n + 1]
        x[m, 2 * n + 1], x[m, 2 * n] = a - b, a + b


@wl.kernel
def conjugates(x: wl.Tensor, y: wl.Tensor):
    for n in wl.parallel(x.shape[0]):
        y[n, 0], y[n, 1] = x[n, 0], -x[n, 1]


@wl.kernel
def to_planes(pixels: wl.Tensor, planes: wl.Tensor):
    for n, c in wl.parallel(*pixels.shape):
        planes[c, n] = pixels[n, c]


@wl.kernel
def odd_elements(x: wl.Tensor, y: wl.Tensor):
    for n in wl.parallel(y.shape[0]):
        y[n] = x[2 * n + 1]


@wl.kernel
def dependent(x: wl.Tensor):
    for n in wl.parallel(x.shape[0] // 2):
        x[2 * n] = 1
        x[2 * n + 1] = x[2 * n] + x[2 * n + 1]


@wl.kernel
def add_rows(table: wl.Tensor, ids: wl.Tensor, g: wl.Tensor):
    for i, d in wl.parallel(*g.shape):
        table[ids[i], d] += g[i, d]


def in_place():
    x = integers(99, 2, 304, dtype=np.float16)
    a, b = wide(x[:, ::2]), wide(x[:, 1::2])
    return Case(butterflies, (x,), {0: np.stack([a + b, a - b], -1).reshape(2, -1)})


def pairs():
    x = normal(301, 2)
    return Case(conjugates, (x, np.zeros_like(x)), {1: x * [1, -1]})


def pixels():
    x = normal(304, 3)
    return Case(to_planes, (x, np.zeros((3, 304), np.float32)), {1: x.T})


def lone():
    x = normal(601)
    return Case(odd_elements, (x, np.ones(304, np.float32)), {1: np.append(x[1::2], [0] * 4)})


CASES = {"in place": in_place, "pairs": pairs, "pixels": pixels, "lone": lone}


def accesses(program, kind):
    """The bytes that each instruction of some accesses moves."""
    return {x.tensor.dtype.bytes * (x.vector or ("", 1))[1] for x in program.body.find(kind)}


@pytest.mark.parametrize("name", CASES)
def test_inner_tiles_move_whole_vectors(name):
    case = CASES[name]()
    found = stages(
        case.kernel, *case.arguments, schedule=SMALL.tile(c=4) if name == "pixels" else SMALL
    )
    for stage in ("merge-accesses", "unroll"):
        case.check(lambda arguments, stage=stage: emulator.run(found[stage], arguments))
    assert 16 in accesses(found["vectorize"], ops.Load)
    assert name == "lone" or 16 in accesses(found["vectorize"], ops.Store)
    assert not found["vectorize"].body.find(ops.Barrier)


def test_a_load_does_not_span_the_unwritten_gaps_of_a_temporary():
    @wl.kernel
    def spread(x: wl.Tensor, y: wl.Tensor):
        gapped = wl.temporary(2 * x.shape[0], x.dtype)
        for n in wl.parallel(x.shape[0]):
            gapped[2 * n] = x[n]
        for n in wl.parallel(x.shape[0]):
            y[n] = gapped[2 * n]

    x, y = normal(64), np.zeros(64, np.float32)
    spread.compile(x, y, target="sm_90a").emulate(x, y)
    np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize(("tile", "merged"), [(2048, True), (4096, False)])
def test_accesses_are_merged_only_if_they_fit_the_registers(tile, merged):
    x = normal(301, 2)
    case = Case(conjugates, (x, np.zeros_like(x)), {1: x * [1, -1]})
    found = stages(conjugates, *case.arguments, schedule=SMALL.tile(n=tile))
    assert bool(found["merge-accesses"].body.find(ops.Stack)) == merged
    case.check(lambda arguments: emulator.run(found["vectorize"], arguments))


def test_stores_are_not_merged_across_a_load_of_them():
    x = normal(256)
    case = Case(dependent, (x,), {0: np.stack([np.ones(128), x[1::2] + 1], -1).ravel()})
    built = dependent.with_schedule(SMALL).compile(x, target="sm_90a")
    case.check(lambda arguments: built.emulate(*arguments))
    assert any("not merged with the elements between" in remark.text for remark in built.remarks)


@pytest.mark.parametrize(("dtypes", "run"), [(("float32", "float16"), 4), (("int32", "int32"), 1)])
def test_the_lanes_of_an_atomic_leave_no_gaps(dtypes, run):
    table, g = (wl.spec((64, 1024), getattr(wl, dtype)) for dtype in dtypes)
    program = stages(add_rows, table, wl.spec((64,), wl.int32), g)["vectorize"]
    (atomic,) = program.body.find(ops.Atomic)
    assert atomic.tile.layout.lanes[0] == ("d", 32, run)
    assert atomic.vector == (("d", run) if run > 1 else None)


def drawn(seed):
    """A kernel that loads and stores some elements of short rows, which may pass the ends."""
    draw = random.Random(seed)
    count, is_flat = draw.choice([128, 200, 203]), draw.random() < 0.6
    dtype = draw.choice([np.uint8, np.float16, np.float32, np.float64])
    lengths = [draw.choice([2, 2, 3, 4]) for _ in "xy"]
    shift, cut = (draw.choice([0, 0, 1, 2, -4]), draw.choice([0, 0, 1, 4])) if is_flat else (0, 0)
    x, y = (integers(30, count, length, dtype=dtype) for length in lengths)
    x, y = (each.ravel()[: each.size - cut].copy() if is_flat else each for each in (x, y))
    read = draw.sample(range(lengths[0]), draw.randint(1, lengths[0]))
    written = draw.sample(range(lengths[1]), lengths[1] - (draw.random() < 0.2))

    def index(length, place):
        return f"{length} * n + {place + shift}" if is_flat else f"n, {place}"

    lines = ["@wl.kernel", "def drawn(x: wl.Tensor, y: wl.Tensor):"]
    lines += [f"    for n in wl.parallel({count}):"]
    lines += [f"        v{place} = x[{index(lengths[0], place)}]" for place in read]
    expected, rows = wide(y).ravel(), np.arange(count)
    for place in written:
        sources = draw.choices(read, k=2)
        lines += [f"        y[{index(lengths[1], place)}] = v{sources[0]} + 2 * v{sources[1]}"]
        padded = np.concatenate([wide(x).ravel(), np.zeros(16)])  # Negative places read its end.
        a, b = (padded[lengths[0] * rows + source + shift] for source in sources)
        places = lengths[1] * rows + place + shift
        inside = (places >= 0) & (places < y.size)
        expected[places[inside]] = (a + 2 * b)[inside]
    file, source, names = f"<strided-{seed}>", "\n".join(lines), {"wl": wl, "__name__": "drawn"}
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names)
    schedule = draw.choice([DEFAULT, SMALL, SMALL, DEFAULT.tile(n=96).warps(1)])
    return Case(names["drawn"].with_schedule(schedule), (x, y), {1: expected.reshape(y.shape)})


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled
def test_drawn_kernels(seed):
    case = drawn(seed)
    built = case.kernel.compile(*case.arguments, target="sm_90a")
    case.check(lambda arguments: built.emulate(*arguments))


@pytest.mark.gpu
def test_on_the_gpu():
    cases = [make() for make in CASES.values()]
    for case in cases + [drawn(seed) for seed in range(24)]:
        case.check(lambda arguments, case=case: case.kernel(*arguments))
