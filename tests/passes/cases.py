"""Kernels that each lead the passes somewhere that the library's do not."""

from __future__ import annotations

import numpy as np

import warploom as wl

from .harness import BF16, DEFAULT, Case, integers, normal, wide

T, S = wl.Tensor, DEFAULT
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def softmaxed(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@wl.kernel
def gemm(a: T, b: T, c: T):
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = acc


@wl.kernel
def with_relu(a: T, b: T, c: T, positive: T):
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = acc
        positive[m, n] = wl.maximum(acc, 0)


@wl.kernel
def added_to(a: T, b: T, c: T):
    for m, n in wl.parallel(a.shape[0], b.shape[1]):
        acc = wl.zeros((m, n), wl.float32)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] += acc


def product(m, n, k, *schedules, dtype=BF16, has=None, flip_a=False, flip_b=False):
    a = normal(k, m, dtype=dtype).T if flip_a else normal(m, k, dtype=dtype)
    b = normal(n, k, dtype=dtype).T if flip_b else normal(k, n, dtype=dtype)
    c = np.zeros((m, n), np.float32)
    return Case(gemm, (a, b, c), {2: wide(a) @ wide(b)}, schedules, has=has or {})


@case
def multicast():
    big = S.tile(m=128, n=256, k=64).warps(8).stages(3).persistent()
    has = {"pipeline": "multicast=true", "vectorize": "copy_out"}
    return product(328, 264, 136, big.cluster(m=2), big.cluster(n=2), has=has)


@case
def clusters_of_other_shapes():
    small = S.tile(m=64, n=64, k=32)
    return product(136, 200, 72, small.cluster(m=4), small.cluster(m=2, n=2), small.cluster(n=3))


@case
def bands_of_tiles():
    small = S.tile(m=16, n=16)
    return product(72, 64, 16, small.band(2), small.band(2**30))


@case
def transposed_operands():
    schedules = S.tile(m=128, n=48, k=16), S.tile(m=64, n=128, k=128).warps(8).stages(1)
    return product(72, 136, 200, *schedules, flip_a=True, flip_b=True)


@case
def tiles_that_are_no_powers_of_two():
    return product(200, 184, 104, S.tile(m=192, n=176, k=48), S.tile(m=100, n=24, k=40))


@case
def split_k():
    has = {"split-reduction": "temporary("}
    return product(40, 72, 1000, S.split(k=3), S.split(k=20).tile(k=16), has=has)


@case
def few_rows():
    return product(3, 136, 200, S, has={"vectorize": "lanes(m:4*2, n:8*1)"})


@case
def eight_bit_integers():
    @wl.kernel
    def kernel(a: T, b: T, c: T):
        for m, n in wl.parallel(a.shape[0], b.shape[1]):
            acc = wl.zeros((m, n), wl.int32)
            for k in wl.serial(a.shape[1]):
                acc += wl.dot(a[m, k], b[k, n], k)
            c[m, n] = acc

    a, b = integers(256, 40, 160, dtype=np.int8), integers(256, 160, 48, dtype=np.int8)
    arguments = a, b, np.zeros((40, 48), np.int32)
    return Case(kernel, arguments, {2: wide(a) @ wide(b)}, (S,), 0, {"vectorize": "mma_i8"})


@case
def tf32():
    @wl.kernel
    def kernel(a: T, b: T, c: T):
        k = wl.whole(a.shape[1])
        for m, n in wl.parallel(a.shape[0], b.shape[1]):
            c[m, n] = wl.dot(a[m, k], b[k, n], k, precision="tf32")

    a, b = normal(40, 24), normal(24, 56)
    arguments = a, b, np.zeros((40, 56), np.float32)
    return Case(kernel, arguments, {2: wide(a) @ wide(b)}, (S,), 2e-3, {"vectorize": "mma_f32"})


@case
def two_products_of_one_operand():
    @wl.kernel
    def kernel(x: T, u: T, v: T, y: T):
        for m, n in wl.parallel(x.shape[0], u.shape[1]):
            gate, up = wl.zeros((m, n), wl.float32), wl.zeros((m, n), wl.float32)
            for k in wl.serial(x.shape[1]):
                gate += wl.dot(x[m, k], u[k, n], k)
                up += wl.dot(x[m, k], v[k, n], k)
            y[m, n] = wl.maximum(gate, 0) * up

    x, u, v = normal(72, 200, dtype=BF16), *normal(2, 200, 80, dtype=BF16)
    right = np.maximum(wide(x) @ wide(u), 0) * (wide(x) @ wide(v))
    arguments = x, u, v, np.zeros((72, 80), np.float32)
    has = {"pipeline": "await([], pending=2)"}
    return Case(kernel, arguments, {3: right}, (S, S.tile(m=128, n=64).split(k=2)), has=has)


@case
def a_range_of_the_contracted_axis():
    @wl.kernel
    def kernel(a: T, b: T, c: T, start: int, stop: int):
        for m, n in wl.parallel(a.shape[0], b.shape[1]):
            acc = wl.zeros((m, n), wl.float32)
            for k in wl.serial((16 * start, stop)):
                acc += wl.dot(a[m, k], b[k, n], k)
            c[m, n] = acc

    a, b = normal(72, 256, dtype=BF16), normal(256, 80, dtype=BF16)
    right = wide(a[:, 16:150]) @ wide(b[16:150])
    a[:, 150:] = b[150:] = np.nan
    arguments = a, b, np.zeros((72, 80), np.float32), 1, 150
    schedules = S, S.tile(m=128, n=64).persistent()
    return Case(kernel, arguments, {2: right}, schedules, has={"pipeline": "pipeline(tma"})


@case
def gathered_rows():
    @wl.kernel
    def kernel(x: T, rows: T, w: T, y: T):
        for m, n in wl.parallel(rows.shape[0], w.shape[1]):
            acc = wl.zeros((m, n), wl.float32)
            for k in wl.serial(x.shape[1]):
                acc += wl.dot(x[rows[m], k], w[k, n], k)
            y[m, n] = acc

    x, rows, w = normal(50, 208, dtype=BF16), integers(50, 90), normal(208, 72, dtype=BF16)
    arguments = x, rows, w, np.zeros((90, 72), np.float32)
    right = wide(x)[rows] @ wide(w)
    return Case(kernel, arguments, {3: right}, (S, S.persistent()), has={"pipeline": "copy_rows"})


@case
def convolution():
    @wl.kernel
    def kernel(x: T, w: T, y: T):
        for b, h, p, f in wl.parallel(*y.shape):
            acc = wl.zeros((b, h, p, f), wl.float32)
            for r in range(3):
                for s in range(3):
                    for c in wl.serial(x.shape[3]):
                        acc += wl.dot(x[b, h + r - 1, p + s - 1, c], w[r, s, c, f], c)
            y[b, h, p, f] = acc

    x, w = normal(1, 2, 40, 24, dtype=BF16), normal(3, 3, 24, 24, dtype=BF16)
    padded = np.pad(wide(x), ((0, 0), (1, 1), (1, 1), (0, 0)))
    right = sum(padded[:, r : r + 2, s : s + 40] @ wide(w[r, s]) for r, s in np.ndindex(3, 3))
    arguments = x, w, np.zeros(right.shape, np.float32)
    return Case(kernel, arguments, {2: right}, (S, S.tile(h=2, p=32, f=32)))


@case
def operands_loaded_under_conditions():
    """TMA could address each of them, but would drop the condition."""

    @wl.kernel
    def kernel(a: T, b: T, keep: T, c: T, rows: int):
        for m, n in wl.parallel(*c.shape):
            acc = wl.zeros((m, n))
            for k in wl.serial(a.shape[1]):
                upper = wl.load(b, (k, n), where=wl.index(k) <= wl.index(n))
                acc += wl.dot(wl.load(a, (m, k), where=keep[m] > 0), upper, k)
                shortened = wl.load(b, (k, n), where=wl.index(k) + 5 < b.shape[0])
                acc += wl.dot(wl.load(a, (m, k), where=wl.index(m) < rows), shortened, k)
                acc += wl.dot(wl.load(a, (m, k), where=rows > 10**6), b[k, n], k)
            c[m, n] = acc

    (a, b), keep = normal(2, 128, 128, dtype=BF16), integers(2, 128)
    right = wide(a) * keep[:, None] @ np.triu(wide(b))
    right[:70] += wide(a)[:70, :-5] @ wide(b)[:-5]
    arguments = a, b, keep, np.zeros((128, 128), np.float32), 70
    return Case(kernel, arguments, {3: right}, (S.tile(m=64, n=64, k=32), S))


@case
def a_chain_of_products():
    @wl.kernel
    def kernel(x: T, u: T, v: T, y: T):
        d, e = wl.whole(x.shape[1]), wl.whole(v.shape[1])
        for m in wl.parallel(x.shape[0]):
            acc = wl.zeros((m, e), wl.float32)
            for h in wl.serial(u.shape[1]):
                hidden = wl.dot(u[d, h], x[m, d] * 2, d)
                acc += wl.dot(v[h, e], (hidden > 0).astype(v.dtype), h)
            y[m, e] = acc

    x, u = integers(7, 150, 80).astype(BF16) - 3, integers(7, 80, 200).astype(BF16) - 3
    v = normal(200, 48, dtype=BF16)
    arguments = x.astype(BF16), u.astype(BF16), v, np.zeros((150, 48), np.float32)
    right = (wide(x) @ wide(u) > 0) @ wide(v)
    schedules = S.tile(m=128, h=64), S.tile(m=64, h=32).warps(8), S.tile(m=32, h=48).warps(2)
    return Case(kernel, arguments, {3: right}, schedules, has={"pipeline": "ping_pong(take)"})


@case
def a_window_of_attention():
    @wl.kernel
    def kernel(q: T, k: T, v: T, out: T, scale: float, window: int):
        d, e = wl.whole(q.shape[2]), wl.whole(v.shape[2])
        for h, m in wl.parallel(q.shape[0], q.shape[1]):
            top = wl.full((h, m), -1e30, wl.float32)
            total, acc = wl.zeros((h, m), wl.float32), wl.zeros((h, m, e), wl.float32)
            for n in wl.serial((max(m.start - window, 0), m.stop)):
                s = wl.dot(q[h, m, d], k[h, n, d], d) * scale
                s = wl.where((n > m) | (n < m - window), -wl.inf, s)
                new_top = wl.maximum(top, wl.max(s, n))
                p, shrink = wl.exp(s - new_top), wl.exp(top - new_top)
                total = total * shrink + wl.sum(p, n)
                acc = acc * shrink + wl.dot(p.astype(v.dtype), v[h, n, e], n)
                top = new_top
            out[h, m, e] = acc / total

    q, k, v = normal(3, 1, 300, 32, dtype=np.float16)
    behind = np.arange(300)[:, None] - np.arange(300)
    scores = np.where((behind < 0) | (behind > 90), -np.inf, wide(q) @ wide(k).mT * 0.2)
    arguments = q, k, v, np.zeros(q.shape, np.float32), 0.2, 90
    schedules = S, S.tile(m=128, n=32).persistent()
    return Case(kernel, arguments, {3: softmaxed(scores) @ wide(v)}, schedules, 2e-3)


@case
def a_negative_scale():
    @wl.kernel
    def kernel(a: T, b: T, y: T, scale: float):
        k, n = wl.whole(a.shape[1]), wl.whole(b.shape[1])
        for m in wl.parallel(a.shape[0]):
            s = wl.dot(a[m, k], b[k, n], k) * scale
            e = wl.exp(s - wl.max(s, n))
            y[m, n] = e / wl.sum(e, n)

    a, b = normal(70, 32, dtype=BF16), normal(32, 64, dtype=BF16)
    arguments = a, b, np.zeros((70, 64), np.float32), -9.0
    right = softmaxed(wide(a) @ wide(b) * -9)
    return Case(kernel, arguments, {2: right}, (S.tile(m=64),), 1e-4, {"fold-exponents": "exp2("})


@case
def a_contraction_too_long_for_the_chip():
    @wl.kernel
    def kernel(a: T, b: T, c: T):
        k = wl.whole(a.shape[1])
        for m, n in wl.parallel(a.shape[0], b.shape[1]):
            c[m, n] = wl.dot(a[m, k], b[k, n], k)

    a, b = normal(40, 1000, dtype=BF16), normal(1000, 48, dtype=BF16)
    arguments = a, b, np.zeros((40, 48), np.float32)
    return Case(kernel, arguments, {2: wide(a) @ wide(b)}, has={"reread": "axis=k'"})


@case
def matrix_times_vector():
    @wl.kernel
    def kernel(a: T, x: T, y: T):
        for m in wl.parallel(a.shape[0]):
            acc = 0.0
            for k in wl.serial(a.shape[1]):
                acc += wl.dot(a[m, k], x[k], k)
            y[m] = acc

    a, x = normal(9, 5000), normal(5000)
    arguments = a, x, np.zeros(9, np.float32)
    return Case(kernel, arguments, {2: wide(a) @ wide(x)}, (S, S.tile(m=4, k=100).split(k=7)))


@case
def column_sums():
    @wl.kernel
    def kernel(x: T, y: T):
        for n in wl.parallel(x.shape[1]):
            total = 0.0
            for m in wl.serial(x.shape[0]):
                total += wl.sum(x[m, n], m)
            y[n] = total

    x = normal(2100, 132)
    arguments = x, np.zeros(132, np.float32)
    return Case(kernel, arguments, {1: wide(x).sum(0)}, has={"split-reduction": "temporary("})


@case
def a_row_read_again_in_place():
    @wl.kernel
    def kernel(x: T, best: T):
        n = wl.whole(x.shape[1])
        for m in wl.parallel(x.shape[0]):
            running = wl.cumsum(x[m, n], n)
            best[m] = wl.argmax(running, n)
            x[m, n] = running - wl.max(running, n)

    x = integers(9, 2, 5000).astype(np.float32) - 4
    running = wide(x).cumsum(1)
    right = {0: running - running.max(1, keepdims=True), 1: running.argmax(1)}
    arguments = x, np.zeros(2, np.int64)
    return Case(kernel, arguments, right, (S.warps(1),), 0, {"reread": "axis=n'"})


@case
def rows_spread_over_a_cluster():
    @wl.kernel
    def kernel(x: T, w: T, y: T, least: T):
        n = wl.whole(x.shape[1])
        for m in wl.parallel(x.shape[0]):
            row = x[m, n]
            least[m] = wl.min(row.astype(wl.int8), n)
            y[m, n] = row * w[n] / wl.sum(row * row, n)

    x, w = 9 * normal(11, 1000), normal(1000)
    right = {2: wide(x) * w / (wide(x) ** 2).sum(1, keepdims=True), 3: x.astype(np.int8).min(1)}
    arguments = x, w, np.zeros_like(x), np.zeros(11, np.int8)
    schedules = S.cluster(n=4).tile(m=1).persistent(), S.cluster(n=8).warps(8), S.cluster(n=3)
    return Case(kernel, arguments, right, schedules, has={"pipeline": "pipeline(copy"})


@case
def work_outside_parallel_loops():
    @wl.kernel
    def kernel(x: T, count: T, total: T):
        n = wl.whole(x.shape[1])
        first = x[0, n]
        total[()] = wl.sum(first, n)
        for m in wl.parallel(count[0]):
            x[m, n] = x[m, n] - first

    x = normal(40, 24)
    right = np.concatenate([wide(x[:30]) - x[0], x[30:]])
    arguments = x, np.array([30]), np.zeros((), np.float32)
    return Case(kernel, arguments, {0: right, 2: wide(x[0]).sum()}, has={"outline": "temporary("})


@case
def loops_on_the_host():
    @wl.kernel
    def kernel(u: T, steps: int):
        v = wl.temporary(u.shape, u.dtype)
        for _ in range(steps):
            for i in wl.parallel(u.shape[0]):
                v[i] = u[i - 1] + u[i + 1]
            for j in wl.parallel(u.shape[0]):
                u[j] = v[j] / 2

    u = normal(1500)
    right = wide(u)
    for _ in range(3):
        right = np.convolve(right, [0.5, 0, 0.5], "same")
    return Case(kernel, (u, 3), {0: right})


@case
def program_order_within_an_iteration():
    @wl.kernel
    def kernel(x: T):
        n = wl.whole(x.shape[1])
        for m in wl.parallel(x.shape[0]):
            x[m, n] = x[m, n] + x[m, 0]
            x[m, n] = x[m, x.shape[1] - 1 - n]

    x = normal(3, 2048)
    return Case(
        kernel, (x,), {0: (wide(x) + x[:, :1])[:, ::-1]}, (S.warps(8), S.warps(16).tile(m=2))
    )


@case
def crowded_atomics():
    @wl.kernel
    def kernel(keys: T, x: T, sums: T, tops: T):
        for i in wl.parallel(keys.shape[0]):
            wl.atomic_add(sums, keys[i] - 1, x[i], where=x[i] > -1)
            wl.atomic_max(tops, keys[i], wl.index(i))

    keys, x = integers(12, 20000), normal(20000)
    sums, tops = np.bincount(keys, wide(x) * (x > -1))[1:11], np.zeros(12)
    tops[keys] = np.arange(20000)
    arguments = keys, x, np.zeros(10, np.float32), np.zeros(12, np.int32)
    return Case(kernel, arguments, {2: sums, 3: tops}, has={"privatize": "update("})


@case
def indices_that_divide():
    @wl.kernel
    def kernel(x: T, y: T):
        for m, n in wl.parallel(*y.shape):
            y[m, n] = x[m // 4, n // 2] * (n % 8)

    x = normal(10, 50)
    right = wide(x).repeat(4, 0).repeat(2, 1)[:38, :99] * (np.arange(99) % 8)
    schedules = S.tile(m=8, n=64), S.tile(m=2, n=128), S.tile(m=6, n=10), S.tile(m=32, n=4)
    arguments = x, np.zeros((38, 99), np.float32)
    return Case(kernel, arguments, {1: right}, schedules, has={"coarsen": "repeat("})


@case
def a_transpose_in_registers():
    @wl.kernel
    def kernel(x: T, y: T):
        for b, m, n in wl.parallel(*x.shape):
            y[b, n, m] = x[b, m, n]

    x = normal(2, 72, 136, dtype=BF16)
    arguments = x, np.zeros((2, 136, 72), BF16)
    schedules = S.tile(m=128, n=64), S, S.tile(m=32, n=32), S.tile(b=2, m=24, n=7).warps(3)
    return Case(kernel, arguments, {1: wide(x).mT}, schedules, 0, {"vectorize": "vector=[m, 8]"})


@case
def scans_along_both_axes():
    @wl.kernel
    def kernel(x: T, y: T):
        m, n = wl.whole(x.shape[1]), wl.whole(x.shape[2])
        for b in wl.parallel(x.shape[0]):
            y[b, m, n] = wl.cumsum(wl.cumsum(x[b, m, n], m), n)

    x = integers(100, 3, 37, 52)
    schedules = S, S.warps(6).tile(b=2), S.warps(32)
    return Case(kernel, (x, np.zeros_like(x)), {1: x.cumsum(1).cumsum(2)}, schedules, 0)


@case
def a_scan_of_a_product():
    @wl.kernel
    def kernel(a: T, b: T, y: T):
        m, k = wl.whole(a.shape[0]), wl.whole(a.shape[1])
        for n in wl.parallel(b.shape[1]):
            y[m, n] = wl.cumsum(wl.dot(a[m, k], b[k, n], k), m)

    a, b = normal(256, 32, dtype=BF16), normal(32, 40, dtype=BF16)
    arguments = a, b, np.zeros((256, 40), np.float32)
    return Case(kernel, arguments, {2: (wide(a) @ wide(b)).cumsum(0)}, (S, S.tile(n=16).warps(4)))


@case
def a_product_under_a_condition():
    @wl.kernel
    def kernel(a: T, b: T, keep: T, c: T):
        k = wl.whole(32)
        for m, n in wl.parallel(a.shape[0], b.shape[1]):
            acc = wl.zeros((m, n), wl.float32)
            for j in range(keep.shape[0]):
                if keep[j]:
                    acc += wl.dot(a[m, 32 * j + k], b[32 * j + k, n], k)
            c[m, n] = acc

    a, b, keep = normal(72, 192, dtype=BF16), normal(192, 72, dtype=BF16), integers(2, 6) > 0
    right = (wide(a) * keep.repeat(32)) @ wide(b)
    arguments = a, b, keep, np.zeros((72, 72), np.float32)
    return Case(kernel, arguments, {3: right}, has={"pipeline": "pipeline(tma"})


@case
def powers_of_a_matrix():
    @wl.kernel
    def kernel(a: T, x: T, steps: int):
        i, j = wl.whole(a.shape[0]), wl.whole(a.shape[0])
        for m in wl.parallel(x.shape[0]):
            left = steps
            while left > 0:
                x[m, j] = wl.dot(x[m, i], a[i, j], i)
                left -= 1

    a, x = np.eye(32, dtype=BF16)[integers(32, 32)], integers(3, 70, 32).astype(BF16)
    right = wide(x) @ np.linalg.matrix_power(wide(a), 3)
    return Case(kernel, (a, x, 3), {1: right}, (S, S.warps(8).tile(m=128)), 0)


@case
def float64_products():
    a, b = normal(20, 50, dtype=np.float64), normal(50, 36, dtype=np.float64)

    @wl.kernel
    def kernel(a: T, b: T, c: T):
        for m, n in wl.parallel(a.shape[0], b.shape[1]):
            for k in wl.serial(a.shape[1]):
                c[m, n] += wl.dot(a[m, k], b[k, n], k)

    return Case(kernel, (a, b, np.ones((20, 36))), {2: a @ b + 1}, (S, S.tile(k=7)), 1e-14)


@wl.kernel
def extremes_and_sums(x: T, out: T, rounds: int):
    for m in wl.parallel(x.shape[0]):
        top, low, total, running = wl.full(m, -1.0), wl.full(m, 9.0), wl.full(m, 5.0), wl.zeros(m)
        for _ in range(rounds):
            for j in wl.serial(x.shape[1]):
                for k in wl.serial(x.shape[2]):
                    top = wl.maximum(wl.max(x[m, j, k], (j, k)), top)
                    low = wl.minimum(low, wl.min(-wl.max(-x[m, j, k], k), j))
                    total += wl.sum(x[m, j, k], (j, k))
                    running += wl.sum(x[m, j, k] * running, (j, k))
        out[m, 0], out[m, 1] = top + running, total
        out[m, 2] = low <= top


@case
def deferred_reductions():
    x = normal(5, 7, 70) - 3
    right = np.stack([np.maximum(x.max((1, 2)), -1), 5 + 2 * wide(x).sum((1, 2)), np.ones(5)], 1)
    arguments, has = (x, np.zeros((5, 3), np.float32), 2), {"defer-reductions": "%parts"}
    return Case(extremes_and_sums, arguments, {1: right}, (S.tile(m=2, j=4, k=32), S), has=has)


@wl.kernel
def weight_gradient(x: T, weights: T, lowest: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        row = x[m, n] / wl.sqrt(wl.sum(x[m, n] * x[m, n], n))
        part = wl.sum(wl.maximum(row, 0), m)
        wl.atomic_add(weights, n + 4, wl.where(part > 0, part, 1000), where=part > 0)
        wl.atomic_min(lowest, 0, wl.min(wl.argmax(row, n), m).astype(lowest.dtype))


@case
def atomics_gathered_in_registers():
    x = normal(21, 96)
    rows = np.maximum(wide(x) / np.linalg.norm(wide(x), axis=1, keepdims=True), 0)
    right = {1: 1 + np.r_[np.zeros(4), rows.sum(0)[:92]], 2: x.argmax(1).min(keepdims=True)}
    arguments = x, np.ones(96, np.float32), np.full(1, 99, np.int32)
    schedules = S.tile(m=2).persistent(), S.tile(m=2).warps(1)
    return Case(weight_gradient, arguments, right, schedules, has={"privatize": "%gathered"})


@wl.kernel
def scatter_rows(x: T, where: T, table: T, counts: T, before: T):
    for m, n in wl.parallel(*x.shape):
        wl.atomic_add(table, (where[m], n), x[m, n])
        before[m, n] = wl.atomic_add(counts, (m, n), x[m, n], order="acq_rel")


def scattering(dtype, columns, width):
    x, where = integers(9, 20, columns).astype(dtype), integers(4, 20)
    right = np.stack([wide(x)[where == row].sum(0) for row in range(3)])
    arguments = x, where, np.zeros((3, columns), dtype), 2 * x, np.zeros_like(x)
    has = {"vectorize": f"order=acq_rel, vector=[n, {width}]"}
    expected = {2: right, 3: 3 * wide(x), 4: 2 * wide(x)}
    return Case(scatter_rows, arguments, expected, (S.tile(m=8, n=256),), 0, has)


@case
def vector_atomics_of_float32():
    return scattering(np.float32, 264, 4)


@case
def vector_atomics_of_bfloat16():
    return scattering(BF16, 264, 8)


@case
def vector_atomics_of_one_word():
    return scattering(np.float16, 262, 2)


@wl.kernel
def attention_gradients(q: T, k: T, v: T, given: T, dq: T, dk: T, dv: T):
    d = wl.whole(q.shape[1])
    for n in wl.parallel(k.shape[0]):
        keys, values = wl.zeros((n, d)), wl.zeros((n, d))
        for m in wl.serial(q.shape[0]):
            weights = wl.exp(wl.dot(q[m, d], k[n, d], d) / 16)
            values += wl.dot(weights.astype(q.dtype), given[m, d], m)
            scores = (weights * wl.dot(given[m, d], v[n, d], d)).astype(q.dtype)
            keys += wl.dot(scores, q[m, d], m)
            wl.atomic_add(dq, (m, d), wl.dot(scores, k[n, d], n))
        dk[n, d], dv[n, d] = keys, values


@case
def five_products_in_a_loop():
    """Their first results have the keys as rows, so only the last operand needs converting."""
    q, k, v, given = inputs = normal(4, 136, 64, dtype=BF16)
    weights = np.exp(wide(q) @ wide(k).T / 16)
    scores = weights * (wide(given) @ wide(v).T)
    right = {4: scores @ wide(k), 5: scores.T @ wide(q), 6: weights.T @ wide(given)}
    arguments = *inputs, *np.zeros((3, 136, 64), np.float32)
    has = {"infer-layouts": "bf16[m:64, n:128] lanes(m:4*2, n:8*1) warps(n:8*16)"}
    return Case(attention_gradients, arguments, right, (S.tile(n=128, m=64), S), 1e-2, has)


@wl.kernel
def recurrence(decay: T, x: T, y: T):
    for c in wl.parallel(x.shape[1]):
        state = wl.zeros(c)
        for t in range(x.shape[0] - 1, -1, -1):
            state = decay[t, c] * state + x[t + 1, c]
            y[t, c] = state


@wl.kernel
def running_rows(decay: T, x: T, y: T):
    for c in wl.parallel(x.shape[1]):
        state = wl.zeros(c)
        for t in range(x.shape[0]):
            state = decay[t, c] * state + x[t - 1, c]
            y[t, c] = state


def recurring(kernel, times, shift):
    decay, x = normal(2, 40, 36) / 2
    padded, right, state = np.pad(wide(x), ((1, 1), (0, 0))), np.zeros(x.shape), 0
    for t in times:
        right[t] = state = decay[t] * state + padded[t + 1 + shift]
    schedules = S, S.tile(c=16).warps(1).stages(2).persistent()
    arguments, has = (decay, x, np.zeros_like(x)), {"pipeline": "pipeline(copy, 16"}
    return Case(kernel, arguments, {2: right}, schedules, has=has)


@case
def few_blocks_load_a_long_loop_ahead():
    return recurring(running_rows, range(40), -1)


@case
def few_blocks_load_a_falling_loop_ahead():
    return recurring(recurrence, range(39, -1, -1), 1)
