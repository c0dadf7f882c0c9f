"""Loops without dots load their matrices ahead, by TMA, in a cooperative launch."""

import numpy as np
import pytest

import warploom as wl
from warploom import emulator, passes
from warploom.ir import ops
from warploom.schedule import Schedule

from .harness import BF16, Case, chosen, integers, normal, traced, wide

ONE_LAUNCH = Schedule().persistent()


@wl.kernel
def gated(x: wl.Tensor, gain: wl.Tensor, up: wl.Tensor, down: wl.Tensor, bias: wl.Tensor):
    d, f = wl.whole(x.shape[0]), wl.whole(down.shape[2])
    inner = wl.temporary((down.shape[2],), wl.float32)
    for layer in range(gain.shape[0]):
        for c in wl.parallel(down.shape[2]):
            row = x[d] * wl.rsqrt(wl.sum(x[d] * x[d], d)) * gain[layer, d]
            gate = wl.sigmoid(wl.sum(up[layer, 0, c, d] * row, d))
            inner[c] = gate * wl.sum(up[layer, 1, c, d] * row, d) + bias[c]
        for j in wl.parallel(x.shape[0]):
            x[j] += wl.sum(down[layer, j, f] * inner[f], f)


def gated_case(width, hidden):
    x, gain, bias = normal(width), normal(2, width, dtype=BF16), normal(hidden)
    up, down = normal(2, 2, hidden, width, dtype=BF16), normal(2, width, hidden, dtype=BF16)
    y = wide(x)
    for layer in range(2):
        gate, other = wide(up[layer]) @ (y / np.linalg.norm(y) * wide(gain[layer]))
        y = y + wide(down[layer]) @ (other / (1 + np.exp(-gate)) + bias)
    return Case(gated, (x, gain, up, down, bias), {0: y})


@wl.kernel
def statistics(w: wl.Tensor, x: wl.Tensor, spread: wl.Tensor, best: wl.Tensor, top: wl.Tensor):
    """Reductions that follow one another, that are no sums, and that cover part of a row."""
    d, half = wl.whole(w.shape[1]), wl.whole(w.shape[1] // 2)
    for a in wl.parallel(w.shape[0]):
        row = w[a, d] + a
        spread[a] = wl.sum((row - wl.sum(row, d) / w.shape[1]) ** 2, d)
        best[a] = wl.argmax(w[a, d] * x[d], d)
    for b in wl.parallel(w.shape[0]):
        top[b] = wl.max(w[b, w.shape[1] // 2 + half] - 9, half) + wl.sum(w[b + 1, half], half)


def statistics_case(rows, width):
    w, x = normal(rows, width), normal(width)
    below = np.append(wide(w)[1:, : width // 2].sum(1), 0)
    top = w[:, width // 2 :].max(1) - 9 + below
    outputs = np.zeros(rows, np.float32), np.zeros(rows, np.int64), np.zeros(rows, np.float32)
    expected = {2: wide(w).var(1) * width, 3: (w * x).argmax(1), 4: top}
    return Case(statistics, (w, x, *outputs), expected, tolerance=1e-4)


@wl.kernel
def experts(w: wl.Tensor, chosen: wl.Tensor, x: wl.Tensor, y: wl.Tensor, total: wl.Tensor):
    """A matrix for each of a few experts, and a dot that is no matrix product."""
    d, e = wl.whole(w.shape[2]), wl.whole(y.shape[0])
    for k in wl.grid(y.shape[0]):
        for a in wl.parallel(w.shape[1]):
            y[k, a] = wl.dot(w[chosen[k], a, d], x[d], d)
    for b in wl.parallel(w.shape[1]):
        total[b] = wl.sum(y[e, b], e)


def experts_case(rows, width):
    w, which, x = normal(5, rows, width, dtype=BF16), integers(5, 3), normal(width, dtype=BF16)
    outputs = np.zeros((3, rows), np.float32), np.zeros(rows, np.float32)
    return Case(experts, (w, which, x, *outputs), {4: (wide(w)[which] @ wide(x)).sum(0)})


@wl.kernel
def by_columns(w: wl.Tensor, x: wl.Tensor, y: wl.Tensor, length: int):
    """Serial loops, of which one ends before the rows do."""
    for a in wl.parallel(w.shape[1]):
        total, squares = 0.0, 0.0
        for k in wl.serial(w.shape[2]):
            total += wl.sum(w[0, a, k] * x[k], k)
            squares += wl.sum(x[k] * x[k], k)
        y[a] = total / squares
    for b in wl.parallel(w.shape[1]):
        total = 0.0
        for n in wl.serial(length):
            total += wl.sum(w[1, b, n], n) + wl.dot(w[0, b, n], y[n], n)
        x[b] = total


def by_columns_case(size, length):
    w, x = normal(2, size, size), normal(size)
    y = wide(w[0]) @ x / (wide(x) @ x)
    last = wide(w[1, :, :length]).sum(1) + w[0, :, :length] @ y[:length]
    return Case(by_columns, (w, x, np.zeros(size, np.float32), length), {1: last, 2: y})


def streams(case, schedule=ONE_LAUNCH, **options):
    program = chosen(case.kernel, *case.arguments, schedule=schedule, **options)
    return {load.tensor.hint for load in program.body.find(ops.Load) if load.streamed}


@pytest.mark.parametrize(
    ("case", "schedule", "streamed"),
    [
        (gated_case(320, 64), ONE_LAUNCH.tile(c=24, j=100), {"gain", "up", "down"}),
        (gated_case(64, 576), ONE_LAUNCH.tile(c=128, j=7).warps(4), {"up", "down"}),
        (statistics_case(21, 576), ONE_LAUNCH.tile(a=12, b=5), {"w", "x"}),
        (experts_case(5, 288), ONE_LAUNCH, {"w", "x"}),
        (by_columns_case(304, 270), ONE_LAUNCH.tile(a=64, b=64, k=128), {"w", "x", "y"}),
        (by_columns_case(304, 270), ONE_LAUNCH.tile(a=32, b=32, k=512, n=512), {"w", "x", "y"}),
    ],
)
def test_streams_give_the_same_results(case, schedule, streamed):
    assert streams(case, schedule) == streamed
    program, context = traced(case.kernel, *case.arguments, schedule=schedule)
    passes.run(program, context)
    assert program.body.find(ops.TmaLoad)
    case.check(lambda arguments: emulator.run(program, list(arguments)))


def test_nothing_streams_without_one_launch_or_tma_or_stages():
    case = gated_case(320, 64)
    assert not streams(case, Schedule().persistent(False))
    assert not streams(case, ONE_LAUNCH.stages(1))
    assert not streams(case, target="sm_80")


@pytest.mark.parametrize(("width", "hidden"), [(2048, 8192), (4096, 14336), (1536, 8960)])
def test_each_multiprocessor_gets_one_tile_of_a_layer(width, hidden):
    shapes = (2, width), (2, 2, hidden, width), (2, width, hidden), (hidden,)
    arguments = wl.spec((width,), "float32"), *(wl.spec(shape, "bfloat16") for shape in shapes)
    loops = chosen(gated, *arguments, schedule=ONE_LAUNCH).body.find(ops.Parallel)
    for loop, rows in zip(loops, (hidden, width), strict=True):
        assert 0.85 * 132 < -(-rows // loop.steps[0].op.value) <= 132


def test_warps_that_share_a_row_meet_only_after_its_loop():
    case = gated_case(2048, 64)
    schedule = ONE_LAUNCH.tile(c=4, j=128)
    program, context = traced(case.kernel, *case.arguments, schedule=schedule)
    passes.run(program, context, passes.PASSES[: passes.PASSES.index(("layout", "vectorize"))])
    walks = [loop for loop in program.body.find(ops.For) if loop.axis]
    reductions = [op for loop in walks for op in loop.body.find(ops.Reduce)]
    assert any(op.runs for op in reductions)
    assert not any(op.scratch for op in reductions)
    assert not any(loop.body.find(ops.Barrier) for loop in walks)
    assert any(pipeline.in_flight for pipeline in program.body.find(ops.Pipeline))
    case.check(lambda arguments: emulator.run(program, list(arguments)))


def test_a_loop_that_stores_its_rows_says_why_they_do_not_stream():
    @wl.kernel
    def scale(w: wl.Tensor, y: wl.Tensor, z: wl.Tensor):
        d = wl.whole(w.shape[1])
        for a in wl.parallel(w.shape[0]):
            y[a, d] = w[a, d] / wl.sum(w[a, d], d)
        for b in wl.parallel(w.shape[0]):
            z[b] = y[w.shape[0] - 1 - b, 0]

    arguments = *[wl.spec((64, 256), "float32")] * 2, wl.spec((64,), "float32")
    built = scale.with_schedule(ONE_LAUNCH).compile(*arguments, target="sm_90a")
    assert any("it does more with them than reduce each" in x.text for x in built.remarks)
