"""Kernels whose blocks work together, each with NumPy's result."""

import numpy as np

import warploom as wl

from ..passes.harness import BF16, Case, integers, normal, wide

PERSISTENT = wl.Schedule().persistent()
DYNAMIC = wl.Schedule().persistent(dynamic=True)
STREAM_K = wl.Schedule().stream_k()
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@wl.kernel
def smooth(u: wl.Tensor, rounds: int):
    v = wl.temporary(u.shape, u.dtype)
    for _ in range(rounds):
        for i in wl.parallel(u.shape[0]):
            v[i] = (u[i - 1] + u[i + 1]) / 2
        for i in wl.parallel(u.shape[0]):
            u[i] = v[u.shape[0] - 1 - i]


@case
def loops_in_a_range():
    u = right = normal(300)
    for _ in range(3):
        right = np.convolve(right, [0.5, 0, 0.5], "same")[::-1]
    schedules = [x.tile(i=32).warps(1) for x in (PERSISTENT, DYNAMIC)]
    return Case(smooth, (u, 3), {0: right}, (*schedules, PERSISTENT))


@wl.kernel
def halve(x: wl.Tensor, rounds: wl.Tensor):
    top = wl.temporary((), x.dtype, fill=wl.inf)
    count = 0
    while top[()] > 1:
        top[()] = 0
        for i in wl.parallel(x.shape[0]):
            x[i] = x[i] / 2
            wl.atomic_max(top, (), wl.max(x[i], i))
        count += 1
    rounds[0] = count


@case
def loop_that_memory_steers():
    x = np.linspace(0, 7, 200, dtype=np.float32)
    small = wl.Schedule().tile(i=32).warps(2)
    schedules = small, small.persistent(dynamic=True), wl.Schedule()
    return Case(halve, (x, np.zeros(1, np.int32)), {0: x / 8, 1: np.array([3])}, schedules)


@wl.kernel
def compact(x: wl.Tensor, count: wl.Tensor, y: wl.Tensor):
    for i in wl.parallel(x.shape[0]):
        wl.atomic_add(count, 0, wl.sum(x[i] > 0, i))
    for j in wl.parallel(count[0]):
        y[j] = j


@case
def loop_that_another_sizes():
    x = normal(500)
    right = np.where(np.arange(500) < (x > 0).sum(), np.arange(500), 0)
    arguments = x, np.zeros(1, np.int32), np.zeros(500, np.int32)
    return Case(compact, arguments, {2: right}, (PERSISTENT.tile(i=64, j=32).warps(1), DYNAMIC))


@wl.kernel
def normalise(x: wl.Tensor, y: wl.Tensor):
    n = wl.whole(x.shape[1])
    first = x[0, n]
    scale = wl.sum(first * first, n)
    if scale > 1:
        for m in wl.parallel(x.shape[0]):
            y[m, n] = (x[m, n] - first) / scale


@case
def branch_on_a_sum():
    x = normal(9, 40)
    right = (x - x[0]) / (wide(x[0]) ** 2).sum()
    return Case(normalise, (x, np.zeros_like(x)), {1: right}, (wl.Schedule().tile(m=2).warps(4),))


def product(a, b, c, finish=lambda x, n: x, start=0.0):
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.full((m, n), start, wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = finish(acc, n)


@wl.kernel
def two_layers(x: wl.Tensor, u: wl.Tensor, v: wl.Tensor, y: wl.Tensor):
    hidden = wl.temporary((x.shape[0], u.shape[1]), x.dtype)
    product(x, u, hidden)
    product(hidden, v, y)


@case
def products_in_one_launch():
    x, u, v = normal(128, 64, dtype=BF16), normal(64, 128, dtype=BF16), normal(128, 64, dtype=BF16)
    right = wide((wide(x) @ wide(u)).astype(BF16)) @ wide(v)
    schedules = [y.tile(m=64, n=64, k=32) for y in (PERSISTENT, DYNAMIC, STREAM_K.persistent())]
    has = {"pipeline": "role(dependent)"}
    return Case(
        two_layers, (x, u, v, np.zeros((128, 64), np.float32)), {3: right}, schedules, 4e-3, has
    )


@wl.kernel
def biased(a: wl.Tensor, b: wl.Tensor, bias: wl.Tensor, c: wl.Tensor):
    product(a, b, c, lambda acc, n: wl.maximum(acc + bias[n], 0), start=0.5)


def _biased(m, n, k, dtype, *schedules, **has):
    a, b, bias = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype), normal(n)
    right = np.maximum(0.5 + wide(a) @ wide(b) + bias, 0)
    arguments = a, b, bias, np.zeros((m, n), np.float32)
    return Case(biased, arguments, {3: right}, schedules, has=has)


@case
def dynamic_product():
    schedules = DYNAMIC.tile(m=64, n=32), DYNAMIC.tile(m=128, n=32)
    return _biased(136, 96, 72, BF16, *schedules, **{"dynamic-scheduler": "%relay = pipeline(tma"})


@wl.kernel
def accumulated(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor, rounds: int):
    for _ in range(rounds):
        for m, n in wl.parallel(a.shape[0], b.shape[1]):
            acc = c[m, n]
            for k in wl.serial(a.shape[1]):
                acc += wl.dot(a[m, k], b[k, n], k)
            c[m, n] = acc


@case
def dynamic_product_again_and_again():
    a, b = normal(640, 32, dtype=BF16), normal(32, 32, dtype=BF16)
    arguments, right = (a, b, np.zeros((640, 32), np.float32), 3), 3 * wide(a) @ wide(b)
    return Case(accumulated, arguments, {2: right}, (DYNAMIC.tile(m=64, n=32, k=32).warps(4),))


@case
def stream_k_over_a_wave():
    return _biased(64, 200, 168, BF16, STREAM_K.tile(m=64, n=32, k=32), pipeline="pipeline(tma")


@case
def stream_k_within_one_tile():
    return _biased(100, 64, 616, BF16, STREAM_K.tile(m=128, n=64, k=32), STREAM_K)


@case
def stream_k_in_float32():
    return _biased(40, 33, 50, np.float32, STREAM_K.tile(m=16, n=16, k=8))


@case
def stream_k_of_nothing():
    return _biased(40, 48, 0, np.float32, STREAM_K.tile(m=16, n=16, k=8))


@wl.kernel
def column_sums(x: wl.Tensor, y: wl.Tensor, rounds: int):
    for _ in range(rounds):
        for n in wl.parallel(x.shape[1]):
            total = wl.zeros(n, wl.int64)
            for m in wl.serial(x.shape[0]):
                total += wl.sum(x[m, n], m)
            y[n] += total


@case
def stream_k_again_and_again():
    x, schedule = integers(9, 70, 90), STREAM_K.tile(m=8, n=32).warps(1)
    arguments = x, np.zeros(90, np.int64), 3
    return Case(column_sums, arguments, {1: 3 * x.sum(0)}, (schedule.persistent(), schedule), 0)


@wl.kernel
def triangle(x: wl.Tensor, y: wl.Tensor):
    for m in wl.parallel(x.shape[0]):
        total = wl.zeros(m, wl.float32)
        for n in wl.serial(m.stop):
            total += wl.sum(wl.where(n <= m, x[m, n], 0), n)
        y[m] += total


@case
def dynamic_uneven_tiles():
    x, y = normal(70, 70), np.zeros(70, np.float32)
    return Case(triangle, (x, y), {1: np.tril(wide(x)).sum(1)}, (DYNAMIC.tile(m=8, n=16),))
