"""Kernels at the edges of what has a gradient, with the arguments to try each on."""

import ml_dtypes
import numpy as np

import warploom as wl

T, f64, f32, bf16 = wl.Tensor, wl.float64, np.float32, ml_dtypes.bfloat16
CORNERS = {}
_random = np.random.default_rng(5)


def normal(*shape, dtype=np.float64, scale=1):
    return np.asarray(scale * _random.normal(size=shape)).astype(dtype)


def corner(*calls, names=""):
    """Each call is a tuple of arguments."""

    def register(function):
        kernel = wl.kernel(function)
        for number, arguments in enumerate(calls):
            CORNERS[f"{function.__name__}-{number}"] = kernel, arguments, names.split()
        return kernel

    return register


def normals(*shapes, **options):
    return tuple(normal(*shape, **options) for shape in shapes)


# Kinks

STEPS = np.array([-1.0, 0, 0, 1, 2, 2, 3])


@corner((STEPS, normal(7)))
def clamped_at_a_bound(x: T, y: T):
    for i in wl.parallel(x.shape[0]):
        y[i] = wl.clamp(x[i], 0, 2)


@corner((STEPS, STEPS[::-1], normal(7), normal()))
def ties(x: T, z: T, y: T, top: T):
    n = wl.whole(x.shape[0])
    for _ in wl.grid(1):
        y[n] = wl.maximum(x[n], z[n]) + 3 * wl.minimum(x[n], 2) + abs(x[n]) + x[n] ** 2
        top[()] = wl.max(wl.minimum(x[n], 2), n) + wl.min(x[n] * x[n], n)


@corner((np.array([[0.0, 2, 3], [0, 0, 1], [1, 2, 3]]), normal(3), normal(3, 3)))
def products_with_zeros(x: T, total: T, running: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        total[m] = wl.reduce(lambda a, b: a * b, x[m, n], n, 1.0)
        running[m, n] = wl.scan(lambda a, b: a * b, x[m, n], n, 1.0, reverse=True)


# Softmax and its masks


def hidden_rows(value, dtype=np.float64):
    mask = np.where(normal(6, 9) > 0.5, value, 0.0)
    mask[2] = value
    return mask.astype(dtype)


def qkv(dtype=np.float64, scale=1, keys=9):
    return normals((6, 4), (keys, 4), (keys, 3), dtype=dtype, scale=scale)


@corner((*qkv(), hidden_rows(-np.inf), normal(6, 3)), (*qkv(), hidden_rows(-1e4), normal(6, 3)))
def added_mask(q: T, k: T, v: T, mask: T, out: T):
    n, d, e = wl.whole(k.shape[0]), wl.whole(k.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        s = wl.dot(q[m, d], k[n, d], d) + mask[m, n]
        top = wl.max(s, n)
        p = wl.exp(s - wl.where(top == -wl.inf, 0.0, top))
        total = wl.sum(p, n)
        out[m, e] = wl.dot(p, v[n, e], n) / wl.where(total == 0, 1.0, total)


@corner(*((*qkv(f32), hidden_rows(1, bool), normal(6, 3, dtype=f32), x) for x in (-1e9, -1e30)))
def finite_mask(q: T, k: T, v: T, hidden: T, out: T, low: wl.Const):
    n, d, e = wl.whole(k.shape[0]), wl.whole(k.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        s = wl.where(hidden[m, n], low, wl.dot(q[m, d], k[n, d], d))
        p = wl.exp(s - wl.max(s, n))
        out[m, e] = wl.dot(p / wl.sum(p, n), v[n, e], n)


@corner(*((*qkv(), normal(6, 3), scale) for scale in (0.0, -0.7, 1e-12, 9.0)))
def scale_after_the_maximum(q: T, k: T, v: T, out: T, scale: float):
    n, d, e = wl.whole(k.shape[0]), wl.whole(k.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        s = wl.dot(q[m, d], k[n, d], d)
        p = wl.exp((s - wl.max(s, n)) * scale)
        out[m, e] = wl.dot(p, v[n, e], n) / wl.sum(p, n)


@corner(
    (*qkv(), normal(6), normal(6, 3), normal(6)),
    (*qkv(f32), np.array([120, 0, 1, 120, -120, 2], f32), *normals((6, 3), (6,), dtype=f32)),
)
def attention_with_sinks(q: T, k: T, v: T, sink: T, out: T, lse: T):
    n, d, e = wl.whole(k.shape[0]), wl.whole(k.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        s = wl.where(n < m, wl.dot(q[m, d], k[n, d], d), -wl.inf)
        top = wl.maximum(wl.max(s, n), sink[m])
        p = wl.exp(s - top)
        total = wl.sum(p, n) + wl.exp(sink[m] - top)
        out[m, e], lse[m] = wl.dot(p, v[n, e], n) / total, top + wl.log(total)


@corner((*qkv(), normal(6, 3), normal(6), normal(6)))
def partial_attention(q: T, k: T, v: T, acc: T, top: T, total: T):
    n, d, e = wl.whole(k.shape[0]), wl.whole(k.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        s = wl.dot(q[m, d], k[n, d], d)
        best = wl.max(s, n)
        p = wl.exp(s - best)
        acc[m, e], top[m], total[m] = wl.dot(p, v[n, e], n), best, wl.sum(p, n)


@corner((*qkv(np.float16, 1.7), normal(6, 3, dtype=np.float16)))
def softmax_without_a_maximum(q: T, k: T, v: T, out: T):
    n, d, e = wl.whole(k.shape[0]), wl.whole(k.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        p = wl.exp(wl.dot(q[m, d], k[n, d], d) + 8)
        out[m, e] = wl.dot((p / wl.sum(p, n)).astype(v.dtype), v[n, e], n)


@corner((*qkv(), normal(6, 3), normal(6, 9), normal(6)))
def attention_that_shows_its_weights(q: T, k: T, v: T, out: T, weights: T, entropy: T):
    n, d, e = wl.whole(k.shape[0]), wl.whole(k.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        s = wl.dot(q[m, d], k[n, d], d)
        p = wl.exp(s - wl.max(s, n))
        p = p / wl.sum(p, n)
        out[m, e], weights[m, n] = wl.dot(p, v[n, e], n), p
        entropy[m] = -wl.sum(p * wl.log(p), n)


@corner((*qkv(), normal(6), normal(6, 3)))
def learned_temperature(q: T, k: T, v: T, heat: T, out: T):
    n, d, e = wl.whole(k.shape[0]), wl.whole(k.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        s = wl.dot(q[m, d], k[n, d], d)
        p = wl.exp((s - wl.max(s, n)) * heat[m])
        out[m, e] = wl.dot(p, v[n, e], n) / wl.sum(p, n) * heat[m]


@corner((*qkv(), normal(6, 3)))
def thresholded_weights(q: T, k: T, v: T, out: T):
    n, d, e = wl.whole(k.shape[0]), wl.whole(k.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        s = wl.dot(q[m, d], k[n, d], d)
        p = wl.exp(s - wl.max(s, n))
        p = wl.where(p > 0.1, p, 0)
        out[m, e] = wl.dot(p, v[n, e], n) / wl.sum(p, n)


@corner((normal(5, 9), normal(5)), (normal(5, 9, dtype=f32) - 1e4, normal(5, dtype=f32)))
def soft_minimum(x: T, y: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        low = wl.min(x[m, n], n)
        y[m] = low - wl.log2(wl.sum(wl.exp2(2 * (low - x[m, n])), n)) / 2


# Outputs that stand in for the values that they hold


@corner((*normals((5, 4), (4, 6)), np.array([1.0, 0, 2, 0, -1]), normal(5, 6)))
def scaled_rows(a: T, b: T, scale: T, y: T):
    k = wl.whole(a.shape[1])
    for m, n in wl.parallel(*y.shape):
        y[m, n] = wl.dot(a[m, k], b[k, n], k) * scale[m]


@corner((*normals((5, 4), (4, 6)), np.array([1.0, np.inf, 2, 3, -1]), normal(5, 6)))
def divided_rows(a: T, b: T, scale: T, y: T):
    k = wl.whole(a.shape[1])
    for m, n in wl.parallel(*y.shape):
        y[m, n] = wl.tanh(wl.dot(a[m, k], b[k, n], k)) / scale[m]


@corner((*normals((5, 4), (4, 6), (5, 6), (6,)),))
def output_that_drops_a_row(a: T, b: T, y: T, sums: T):
    k = wl.whole(a.shape[1])
    for m, n in wl.parallel(*y.shape):
        z = wl.sigmoid(wl.dot(a[m, k], b[k, n], k))
        y[m + 1, n] = z
        sums[n] += wl.sum(wl.sigmoid(wl.dot(a[m, k], b[k, n], k)) ** 2, m)


@corner((*normals((5, 4), (4, 6), (5, 6)), 0), (*normals((5, 4), (4, 6), (5, 6)), 3))
def output_of_the_last_step(a: T, b: T, y: T, steps: int):
    k = wl.whole(a.shape[1])
    for m, n in wl.parallel(*y.shape):
        for t in range(steps):
            y[m, n] = wl.tanh(wl.dot(a[m, k], b[k, n], k) * (t + 1))


# Memory


@corner(normals((9,), (9,), (9,)), names="x y")
def overwritten_in_part(x: T, y: T, z: T):
    for i in wl.parallel(x.shape[0]):
        y[i] += x[i] * x[i]
    for i in wl.parallel(4):
        y[2 * i] = wl.sin(x[i])
    for i in wl.parallel(x.shape[0]):
        z[i] = y[i] * y[i - 1]


@corner(normals((9,), (9,)))
def stored_twice_and_added_to(x: T, y: T):
    for i in wl.parallel(x.shape[0]):
        y[i] = x[i]
    for i in wl.parallel(x.shape[0]):
        y[i] = wl.sin(x[i])
        y[i] += x[i]


@corner(normals((9,), (9,)), names="x y")
def swapped(x: T, y: T):
    for i in wl.parallel(x.shape[0]):
        x[i], y[i] = 2 * y[i], x[i] - y[i]


@corner(normals((5, 7), (5, 7)), names="x y")
def mirrored_in_place(x: T, y: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, n] = y[m, 6 - n] + x[m, n]
        y[m, n + 1] = y[m, n] * 3


@corner(normals((6, 6), (6,), (6, 6)))
def diagonal_and_transpose(x: T, trace: T, y: T):
    for i in wl.parallel(x.shape[0]):
        trace[i] = x[i, i] * x[i, 0] * x[5 - i, i]
    for i, j in wl.parallel(*x.shape):
        y[i, j] = x[i, j] * x[j, i] + x[i, i]


@corner(normals((7,), (7, 5), (7, 5), (1,)))
def repeated_along_an_axis(x: T, y: T, z: T, total: T):
    for m, n in wl.parallel(*y.shape):
        y[m, n] = x[m]
        z[m, n] -= x[m] * x[0]
        total[0] += wl.sum(wl.full((m, n), 1.0, f64) * x[m], (m, n))


@corner((normal(9), np.array([1, 1, 0, 5, -1, 2, 2, 2, 0], np.int8), normal(3), normal(9)))
def group_means(x: T, group: T, means: T, y: T):
    sums, counts = wl.temporary(3, f64, fill=0), wl.temporary(3, wl.int32, fill=0)
    for i in wl.parallel(x.shape[0]):
        wl.atomic_add(sums, group[i], x[i], where=i != 1)
        counts[group[i]] += 1
    for j in wl.parallel(3):
        means[j] = sums[j] / counts[j]
    for i in wl.parallel(x.shape[0]):
        y[i] = (x[i] - means[group[i]]) ** 2


@corner((normal(6), normal(6)))
def reused_temporary(x: T, y: T):
    work = wl.temporary(6, f64, fill=2)
    for _ in tuple(range(3)):
        for i in wl.parallel(6):
            work[i] = wl.sin(work[i] * x[i])
    for i in wl.parallel(6):
        y[i] = work[5 - i]


@corner((normal(5, 9), np.zeros(5, np.int64), normal(5)))
def position_through_an_output(x: T, best: T, y: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        best[m] = wl.argmax(x[m, n], n)
    for m in wl.parallel(x.shape[0]):
        y[m] = x[m, best[m] - 1] * x[m, best[m]]
        best[m] = 0


@corner((normal(4, 4) + 4 * np.eye(4), normal(4, 3), normal(4, 3)))
def substitution(lower: T, b: T, x: T):
    for c in wl.parallel(b.shape[1]):
        for i in range(b.shape[0]):
            rest = b[i, c]
            for j in range(i):
                rest -= lower[i, j] * x[j, c]
            x[i, c] = rest / lower[i, i]


@corner((normal(4, 5), normal(4, 5)))
def soft_alignment(cost: T, table: T):
    for _ in wl.grid(1):
        for i in range(cost.shape[0]):
            for j in range(cost.shape[1]):
                table[i, j] = cost[i, j] + wl.log(wl.exp(table[i - 1, j]) + wl.exp(table[i, j - 1]))


@corner(*((*normals((9,), (9,)), flag) for flag in (0, 1)))
def loop_in_a_branch(x: T, y: T, flag: int):
    for i in wl.parallel(x.shape[0]):
        y[i] = x[i] * x[i]
    if flag:
        for i in wl.parallel(x.shape[0]):
            y[i] = wl.sin(y[i]) / flag
    else:
        for i in wl.parallel(4):
            y[i] += x[i + 1]


@corner(*((*normals((9,), (3, 9)), a, b) for a, b in ((3, 6), (6, 3), (-2, 4), (4, 12))))
def three_pieces(x: T, y: T, a: int, b: int):
    for row, ends in enumerate([(0, a), (a, b), (b, x.shape[0])]):
        for i in wl.parallel(ends):
            y[row, i + 0] = wl.sin(x[i + 0]) * (row + 1)


@corner(*((*normals((20,), (4, 5)), hop) for hop in (5, 2, 0, -1)))
def frames(x: T, y: T, hop: int):
    for m, n in wl.parallel(*y.shape):
        y[m, n] = wl.sin(x[m * hop + n])


@corner(*((*normals((12,), (12,)), half) for half in (6, 4, 8, 0, -2)))
def halves(x: T, y: T, half: int):
    for i in wl.parallel(half):
        y[i + 0] = x[i + 0] * x[i + half]


@corner(normals((6, 3), (6, 3), (6, 3)))
def neighbouring_rows_in_two_loops(x: T, y: T, z: T):
    k = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, k] = x[m, k] * x[m - 1, k]
    for m in wl.parallel(x.shape[0]):
        z[m, k] = wl.sin(y[m, k]) * x[m, k]


@corner(
    (normal(7), np.array([1e30, 1e-30, 1, 1e-300, 0, -1e30, 2]), np.arange(7) // 2, normal(7)),
    names="x",
)
def gathered_extremes(x: T, w: T, ids: T, y: T):
    for i in wl.parallel(y.shape[0]):
        y[i] = x[ids[i]] * w[i]


@corner(
    (normal(9, 3), np.array([0, 4, 2, 9]), normal(3, 3)),
    (normal(9, 3), np.array([-2, 3, 3, 12]), normal(3, 3)),
)
def overlapping_segments(x: T, ends: T, y: T):
    d = wl.whole(x.shape[1])
    for g in wl.grid(y.shape[0]):
        top, total = wl.full(d, -9.0, f64), wl.zeros(d, f64)
        for j in wl.serial((ends[g], ends[g + 1])):
            top = wl.maximum(top, wl.max(x[j, d], j))
        for j in wl.serial((ends[g], ends[g + 1])):
            total += wl.sum(wl.sin(x[j, d] * top), j)
        y[g, d] = total


@corner((*normals((9, 3), (9, 3)), np.array([0, 3, 3, 9]), normal(9, 3), normal(3, 3)))
def recurrences_over_segments(x: T, w: T, ends: T, y: T, last: T):
    d = wl.whole(x.shape[1])
    for g in wl.grid(last.shape[0]):
        h = w[g, d]
        for t in range(ends[g], ends[g + 1]):
            h = wl.sin(h) + x[t, d]
            y[t, d] = h
        last[g, d] = h


@corner((*normals((5, 4), (4, 6)), np.array([0, 9, 2, -1, 3]), normal(5, 6), normal(5)))
def output_with_dropped_rows(a: T, b: T, rows: T, y: T, z: T):
    k, n = wl.whole(a.shape[1]), wl.whole(b.shape[1])
    for m in wl.parallel(a.shape[0]):
        s = wl.dot(a[m, k], b[k, n], k)
        top = wl.max(s, n)
        p = wl.exp(s - top)
        y[rows[m], n], z[m] = p / wl.sum(p, n), top + wl.log(wl.sum(p, n))


@corner((normal(4, 6), normal(4, 4)), (normal(4, 6), normal(3, 6)))
def softmax_into_a_smaller_output(x: T, y: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        p = wl.exp(x[m, n] - wl.max(x[m, n], n))
        y[m + 0, n + 0] = p / wl.sum(p, n)


@corner((*qkv(), normal(6, 2)))
def attention_into_a_smaller_output(q: T, k: T, v: T, out: T):
    n, d, e = wl.whole(k.shape[0]), wl.whole(k.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        s = wl.dot(q[m, d], k[n, d], d)
        p = wl.exp(s - wl.max(s, n))
        out[m + 1, e + 0] = wl.dot(p / wl.sum(p, n), v[n, e], n)


# Scalars, options and empty extents


@corner(normals((), (), ()), normals((3, 2), (), (3, 2)), normals((0, 2), (), (0, 2)))
def any_rank(x: T, gain: T, y: T):
    factor = wl.exp(gain[()])
    for (*m,) in wl.parallel(*x.shape):
        y[*m] = x[*m] * factor * gain[()]


@corner((normal(4, 3), None, normal(4, 3)), normals((4, 3), (3,), (4, 3)))
def optional_bias(x: T, bias: T | None, y: T):
    for m, n in wl.parallel(*x.shape):
        y[m, n] = wl.tanh(x[m, n] if bias is None else x[m, n] + bias[n])


@corner(*(normals((m, k), (k, n), (n,), (m, n)) for m, n, k in ((0, 3, 4), (3, 0, 4), (3, 4, 0))))
def empty_product(a: T, b: T, bias: T, c: T):
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n), f64) + bias[n]
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[k, n], k)
        c[m, n] = wl.sin(acc)


@corner(*((*normals((5, 9), (5,), (5,)), *ends) for ends in ((2, 7), (4, 4), (6, 3), (-2, 12))))
def part_of_a_row(x: T, floor: T, y: T, start: int, stop: int):
    for m in wl.parallel(x.shape[0]):
        top, total = floor[m], floor[m] * 2
        for n in wl.serial((start, stop)):
            top = wl.maximum(top, wl.max(x[m, n], n))
            total += wl.sum(x[m, n] * floor[m], n)
        y[m] = top * total


RANGES = (0, 9, 2), (8, -1, -3), (3, 3, 1), (7, 2, 2), (1, 2, 5)


@corner(*((*normals((9, 3), (9, 3), (3,)), *bounds) for bounds in RANGES))
def steps_of_a_range(x: T, y: T, last: T, start: int, stop: int, step: int):
    for c in wl.parallel(x.shape[1]):
        a, b, count = x[0, c], x[1, c], 0
        for t in range(start, stop, step):
            a, b, count = b, wl.sin(a) * b + x[t, c] * count, count + 1
            y[t, c] = a
        last[c] = a * b


@corner(normals((6, 3), (3,), (3,), (3,)))
def carried_without_change(x: T, w: T, y: T, z: T):
    for c in wl.parallel(x.shape[1]):
        previous, total, same = w[c], 0 * w[c], w[c]
        for t in range(x.shape[0]):
            total, previous, same = total + previous * x[t, c] * same, x[t, c], same
        y[c], z[c] = total, previous


@corner(normals((6, 3), (6, 3), (3,)))
def branch_in_a_recurrence(x: T, y: T, last: T):
    for c in wl.grid(x.shape[1]):
        h = x[0, c]
        for t in range(x.shape[0]):
            if x[t, c] > 0:
                h = h * wl.log(x[t, c])
                y[t, c] = h
            elif t % 2 == 0:
                for _ in range(t):
                    h = wl.sin(h)
        last[c] = h


@corner(normals((3, 7, 4), (3, 7, 4), (3, 7, 5), (3, 7), (3, 7, 5)))
def delta_rule(q: T, k: T, v: T, beta: T, out: T):
    d, e = wl.whole(q.shape[2]), wl.whole(v.shape[2])
    for b in wl.grid(q.shape[0]):
        state = wl.zeros((d, e), f64)
        for t in range(q.shape[1]):
            error = v[b, t, e] - wl.sum(state * k[b, t, d], d)
            state += k[b, t, d] * error * wl.sigmoid(beta[b, t]) / 4
            out[b, t, e] = wl.sum(state * q[b, t, d], d)


@corner(normals((3, 9), (3,)))
def newton_steps_over_a_row(x: T, y: T):
    for m in wl.parallel(x.shape[0]):
        level = x[m, 0]
        for _ in range(3):
            total = wl.zeros(m, f64)
            for n in wl.serial(x.shape[1]):
                total += wl.sum(wl.sigmoid(x[m, n] - level), n)
            level += (total - 1) / 4
        y[m] = level


@corner(normals((3, 5, 4), (4, 4), (3,)))
def forward_algorithm(seen: T, moves: T, y: T):
    i, j = wl.whole(4), wl.whole(4)
    for b in wl.parallel(seen.shape[0]):
        alpha = seen[b, 0, i]
        for t in range(1, seen.shape[1]):
            s = alpha + moves[i, j]
            top = wl.max(s, i)
            alpha = wl.take(top + wl.log(wl.sum(wl.exp(s - top), i)) + seen[b, t, j], j, i)
        y[b] = wl.max(alpha, i)


# Combiners, sorts and takes


def log_add(a, b):
    top = wl.maximum(a, b)
    return wl.where(top == -wl.inf, top, top + wl.log1p(wl.exp(-abs(a - b))))


@corner(normals((3, 7), (3, 7), (3,)), normals((3, 1), (3, 1), (3,)))
def running_log_sum_exp(x: T, y: T, total: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, n] = wl.scan(log_add, x[m, n], n, -wl.inf)
        total[m] = wl.reduce(log_add, x[m, n], n, -wl.inf)


def merged_softmax(a, b):
    top = wl.maximum(a[0], b[0])
    left, right = wl.exp(a[0] - top), wl.exp(b[0] - top)
    return top, a[1] * left + b[1] * right, a[2] * left + b[2] * right


@corner(normals((3, 7), (3, 7), (3, 7), (3,)))
def running_softmax(x: T, v: T, y: T, last: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        parts = x[m, n], 1.0 + 0 * x[m, n], v[m, n]
        _, total, acc = wl.scan(merged_softmax, parts, n, (-wl.inf, 0.0, 0.0))
        y[m, n] = acc / total
        _, total, acc = wl.reduce(merged_softmax, parts, n, (-wl.inf, 0.0, 0.0))
        last[m] = acc / total


def segmented(a, b):
    return a[0] | b[0], wl.where(b[0], b[1], a[1] + b[1])


@corner((normal(3, 19), normal(3, 19) > 0.6, normal(3, 19)))
def segmented_sums(x: T, starts: T, y: T):
    for m in wl.parallel(x.shape[0]):
        before = False, wl.zeros(m, f64)
        for n in reversed(wl.serial(x.shape[1])):
            parts = starts[m, n], x[m, n]
            running = wl.scan(segmented, parts, n, (False, 0.0), reverse=True)
            y[m, n] = wl.sin(segmented(before, running)[1])
            whole = wl.reduce(lambda a, b: segmented(b, a), parts, n, (False, 0.0))
            before = segmented(before, whole)


def matrix_product(a, b):
    return tuple(a[i] * b[j] + a[i + 1] * b[j + 2] for i in (0, 2) for j in (0, 1))


@corner(normals((2, 6, 4), (2,)))
def chain_of_matrices(x: T, y: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        parts = tuple(x[m, n, i] for i in (0, 1, 2, 3))
        y[m] = wl.reduce(matrix_product, parts, n, (1.0, 0.0, 0.0, 1.0))[1]


@corner(normals((3, 4, 5), (3, 4, 5), (3,)))
def along_two_axes(x: T, y: T, top: T):
    i, j = wl.whole(x.shape[1]), wl.whole(x.shape[2])
    for m in wl.parallel(x.shape[0]):
        table = wl.cumsum(wl.cumsum(x[m, i, j], i), j, reverse=True)
        y[m, i, j] = wl.sort(table, i, descending=True)[0] * wl.sort(x[m, i, j], j)[0]
        top[m] = wl.max(table, (i, j))


@corner(normals((4, 20), (4, 20), (4, 12)), normals((4, 9), (4, 9), (4, 1)))
def payload_of_a_sort(keys: T, payload: T, y: T):
    n, k = wl.whole(keys.shape[1]), wl.whole(y.shape[1])
    for m in wl.parallel(keys.shape[0]):
        top, places = wl.topk(keys[m, n], n, k)
        y[m, k] = top * wl.take(payload[m, n], n, places) * payload[m, places]


@corner(normals((4, 12), (4, 12), (4, 5)))
def repeated_takes(x: T, y: T, z: T):
    n, k = wl.whole(x.shape[1]), wl.whole(5)
    for m in wl.parallel(x.shape[0]):
        row = wl.sin(x[m, n])
        y[m, n] = wl.take(row, n, n // 2) * wl.take(row, n, 11 - n) + wl.take(row, n, n + m)
        z[m, k] = wl.take(row, n, 3 * k) * wl.take(row, n, k + 9) * wl.take(x[0, n], n, m)


@corner(normals((5, 3), (3, 1100), (5, 2)))
def best_products(x: T, w: T, y: T):
    d, n, k = wl.whole(x.shape[1]), wl.whole(w.shape[1]), wl.whole(2)
    for m in wl.parallel(x.shape[0]):
        y[m, k] = wl.topk(wl.dot(x[m, d], w[d, n], d), n, k)[0]


@corner(normals((2, 1100), (2, 1100), (2, 1100)))
def long_sort_and_take(x: T, y: T, z: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        y[m, n] = wl.sort(x[m, n], n)[0] ** 2
        z[m, n] = wl.take(wl.sin(x[m, n]), n, n - 1) * wl.take(x[m, n], n, n // 3)


@corner((*normals((5, 8), (5, 8), (5, 8), dtype=f32), 11))
def noisy(mean: T, spread: T, y: T, seed: int):
    for m, n in wl.parallel(*y.shape):
        z = mean[m, n] + wl.exp(spread[m, n]) * wl.random_normal(seed, m * 8 + n)
        y[m, n] = wl.where(wl.random_bits(seed + 1, m * 8 + n) % 3 == 0, 0, z * z)


# Sums over a batch, in float32

ROWS = 1500
ONES = np.ones((ROWS, 4), bf16)


@corner((ONES, normal(4, dtype=bf16), np.zeros(ROWS, np.int32), normal(ROWS, 4, dtype=bf16)))
def many_rows(x: T, w: T, ids: T, y: T):
    for m, n in wl.parallel(*x.shape):
        y[m, n] = x[m, n] * w[n] + w[ids[m] + n] + w[0]


@corner((normal(300, 4, dtype=bf16), normal(4, dtype=bf16), normal(300, 4, dtype=bf16)))
def many_steps(x: T, w: T, y: T):
    for n in wl.parallel(x.shape[1]):
        h = wl.zeros(n)
        for t in range(x.shape[0]):
            h = h / 2 + x[t, n] * w[n]
            y[t, n] = h
