"""Axes that are flattened to fill a dot's tiles, and sums that are unflattened into rows."""

from dataclasses import replace

import numpy as np
import pytest

import warploom as wl
from warploom import emulator, passes
from warploom.ir import ops
from warploom.passes.analysis.accesses import contiguous_axis

from .harness import BF16, DEFAULT, Case, chosen, normal, traced, wide

T = wl.Tensor


@wl.kernel
def by_pixels(x: T, w: T, y: T, stride: wl.Const):
    for b in wl.grid(y.shape[0]):
        for i, j, f in wl.parallel((1, y.shape[1]), y.shape[2], y.shape[3]):
            acc = wl.zeros((i, j, f))
            for r in range(2):
                for c in wl.serial(x.shape[3]):
                    acc += wl.dot(x[b, i - r, stride * j + r, c], w[f, r, c], c)
            y[b, i, j, f] = acc + (100 * b + 10 * i + j).astype(wl.float32)


@wl.kernel
def summed_rows(x: T, w: T, sums: T, y: T):
    for b, m, n in wl.parallel(*y.shape):
        acc = wl.zeros((b, m, n))
        for k in wl.serial(x.shape[2]):
            acc += wl.dot(x[b, m, k], w[n, k], k)
        sums[b, n] += wl.sum(acc, m)


@wl.kernel
def by_flat_taps(x: T, w: T, y: T):
    channels = x.shape[2]
    for m, n in wl.parallel(*y.shape):
        acc = wl.zeros((m, n))
        for k in wl.serial(w.shape[1]):
            r, rest = k // (2 * channels), k % (2 * channels)
            acc += wl.dot(x[m + r, rest // channels, rest % channels], w[n, k], k)
        y[m, n] = acc


@wl.kernel
def by_whole_taps(x: T, w: T, y: T):
    channels = x.shape[2]
    for m, n in wl.parallel(*y.shape):
        acc = wl.zeros((m, n))
        for k in wl.serial(4 * channels):
            tap = k // channels
            acc += wl.dot(x[m + tap // 2, tap % 2, k % channels], w[n, k], k)
        y[m, n] = acc


def pixels():
    x, w = normal(3, 5, 14, 16, dtype=BF16), normal(16, 2, 16, dtype=BF16)
    right = np.zeros((3, 5, 7, 16))
    right[:, 1:] = wide(x[:, 1:, ::2]) @ wide(w[:, 0]).T + wide(x[:, :-1, 1::2]) @ wide(w[:, 1]).T
    right[:, 1:] += np.tensordot([100, 10, 1], np.indices((3, 5, 7, 1))[:3], 1)[:, 1:]
    return Case(by_pixels, (x, w, np.zeros(right.shape, np.float32), 2), {2: right})


def taps(kernel, depth, channels=48):
    x, w = normal(21, 2, channels, dtype=BF16), normal(16, depth, dtype=BF16)
    windows = np.concatenate([wide(x[:-1]), wide(x[1:])], 1).reshape(20, -1)
    right = windows[:, :depth] @ wide(w).T
    return Case(kernel, (x, w, np.zeros(right.shape, np.float32)), {2: right})


def checked(case, schedule=DEFAULT):
    program = chosen(case.kernel, *case.arguments, schedule=schedule)
    case.check(lambda arguments: emulator.run(program, arguments[:3]))
    return program


def remarks_on(kernel, *arguments):
    program, context = traced(kernel, *arguments)
    found = []
    passes.run(program, replace(context, on_remark=found.append), passes.PREPARE + passes.CHOOSE)
    return " ".join(remark.text for remark in found)


@pytest.mark.parametrize(
    ("tiles", "axes"), [({"b_i_j": 64}, ("b_i_j", "f")), ({"j": 16}, (None, "i", "j", "f"))]
)
def test_the_schedule_names_the_flat_axis_or_its_parts(tiles, axes):
    program = checked(pixels(), wl.Schedule().tile(**tiles))
    assert [loop.axes for loop in program.body.find(ops.Parallel)] == [axes]


@pytest.mark.parametrize(("width", "axes"), [(28, 2), (1024, 4)])
def test_only_short_axes_are_flattened_by_default(width, axes):
    shapes = (64, 29, width, 256), (256, 2, 256), (64, 29, width, 256)
    program = chosen(by_pixels, *(wl.spec(shape, "bfloat16") for shape in shapes), 1)
    assert [len(loop.axes) for loop in program.body.find(ops.Parallel)] == [axes]


def test_an_axis_that_is_reduced_is_not_flattened():
    shapes = (64, 7, 64), (64, 64), (64, 64), (64, 7, 64)
    said = remarks_on(summed_rows, *(wl.spec(shape, "float32") for shape in shapes))
    assert "b, m are not flattened into one axis, as the loop reduces along one" in said


@pytest.mark.parametrize(("kernel", "depth"), [(by_flat_taps, 176), (by_whole_taps, 192)])
def test_a_flat_sum_takes_one_row_at_a_time(kernel, depth):
    program = checked(taps(kernel, depth))
    assert [contiguous_axis(load) for load in program.body.find(ops.Load)] == ["k", "k"]


def test_a_sum_over_short_rows_stays_flat():
    said = remarks_on(by_whole_taps, *taps(by_whole_taps, 12, channels=3).arguments)
    assert "does not take one contiguous row at a time, as the rows are not known" in said


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "tiles"),
    [(pixels(), {"b_i_j": 64}), (taps(by_flat_taps, 176), {}), (taps(by_whole_taps, 192), {})],
)
def test_on_the_gpu(case, tiles):
    kernel = case.kernel.with_schedule(wl.Schedule().tile(**tiles) if tiles else DEFAULT)
    case.check(lambda arguments: kernel(*arguments))
