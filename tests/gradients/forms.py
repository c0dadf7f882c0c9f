"""A small kernel for each form that has an adjoint, with the arguments to try it on."""

from functools import partial

import numpy as np

import warploom as wl

T, f64 = wl.Tensor, wl.float64
FORMS = {}
_random = np.random.default_rng(3)


def normal(*shape):
    return _random.normal(size=shape)


def form(names, *args):
    def register(function):
        kernel = wl.kernel(function)
        FORMS[function.__name__] = kernel, names.split(), args
        return kernel

    return register


@form("x w", normal(9, 5), normal(5), normal(9, 5))
def functions(x: T, w: T, y: T):
    for m, n in wl.parallel(*x.shape):
        a, b = x[m, n], w[n]
        c = abs(a) + 0.5
        smooth = wl.exp(a) + wl.exp2(b) * wl.expm1(a) + wl.log(c) * wl.log2(c) + wl.log1p(c)
        smooth += wl.sqrt(c) - wl.rsqrt(c) / b + wl.tanh(a) * wl.sigmoid(b) + wl.erf(a * b)
        smooth += wl.sin(a) * wl.cos(b) + wl.atan2(a, b) + c**b + a / (1 + wl.exp(-a))
        kinked = wl.maximum(a, b) * wl.clamp(a, -0.5, 0.5) + a % b + wl.floor(a) * b + a // b
        y[m, n] = wl.where(a > b, smooth, -kinked) + kinked * smooth


@form("x w b", normal(9, 6), normal(6), normal(6), normal(9, 6))
def layer_norm(x: T, w: T, b: T, y: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        centred = x[m, n] - wl.sum(x[m, n], n) / x.shape[1]
        y[m, n] = centred * wl.rsqrt(wl.sum(centred * centred, n) + 0.1) * w[n] + b[n]


@form("x", normal(5, 11), normal(5, 11))
def online_softmax(x: T, y: T):
    for m in wl.parallel(x.shape[0]):
        top, total = wl.full(m, -wl.inf, f64), wl.zeros(m, f64)
        for n in wl.serial(x.shape[1]):
            new = wl.maximum(top, wl.max(x[m, n], n))
            total, top = total * wl.exp(top - new) + wl.sum(wl.exp(x[m, n] - new), n), new
        for n in wl.serial(x.shape[1]):
            y[m, n] = wl.exp(x[m, n] - top) / total


@form("x", normal(5, 11), normal(5), normal(5), normal(5))
def extremes(x: T, high: T, low: T, total: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        high[m], low[m] = wl.max(x[m, n], n), wl.min(wl.sin(x[m, n]), n)
        total[m] = wl.sum(wl.exp(x[m, n] - wl.max(x[m, n], n)), n)


@form("x", normal(6, 9), np.array([0, 8, 3, -100, 3, 5]), np.zeros(1))
def mean_cross_entropy(x: T, labels: T, loss: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        top = wl.max(x[m, n], n)
        own = top - x[m, labels[m]] + wl.log(wl.sum(wl.exp(x[m, n] - top), n))
        loss[0] += wl.sum(wl.where(labels[m] >= 0, own, 0), m) / x.shape[0]


@form("x w", normal(6, 5), normal(300, 5), np.array([0, 8, 299, 7, 3, 5]), normal(6))
def fused_cross_entropy(x: T, w: T, labels: T, loss: T):
    n, k = wl.whole(w.shape[0]), wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        s = wl.dot(x[m, k], w[n, k], k)
        top = wl.max(s, n)
        loss[m] = top + wl.log(wl.sum(wl.exp(s - top), n)) - wl.take(s, n, labels[m])


@form("a b bias", normal(2, 9, 7), normal(7, 6), normal(6), normal(2, 9, 6))
def linear(a: T, b: T, bias: T, c: T):
    for i, m, n in wl.parallel(*c.shape):
        acc = wl.zeros((i, m, n), f64)
        for k in wl.serial(b.shape[0]):
            acc += wl.dot(a[i, m, k], b[k, n], k)
        c[i, m, n] = wl.sin(acc + bias[n])


@form("q k v", normal(4, 9, 3), normal(2, 11, 3), normal(2, 11, 5), normal(4, 9, 5), 0.7)
def online_attention(q: T, k: T, v: T, out: T, scale: float):
    d, e = wl.whole(q.shape[2]), wl.whole(v.shape[2])
    for h, m in wl.parallel(q.shape[0], q.shape[1]):
        top, total, acc = wl.full((h, m), -wl.inf, f64), 0.0, wl.zeros((h, m, e), f64)
        for n in wl.serial(min(m.stop, k.shape[1])):
            s = wl.where(n <= m, wl.dot(q[h, m, d], k[h // 2, n, d], d) * scale, -wl.inf)
            new = wl.maximum(top, wl.max(s, n))
            p, shrink, top = wl.exp(s - new), wl.exp(top - new), new
            total = total * shrink + wl.sum(p, n)
            acc = acc * shrink + wl.dot(p, v[h // 2, n, e], n)
        out[h, m, e] = acc / total


@form("q k v bias", *(normal(37, 3) for _ in range(3)), normal(37, 37), normal(37, 3))
def textbook_attention(q: T, k: T, v: T, bias: T, out: T):
    n, d, e = wl.whole(k.shape[0]), wl.whole(k.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        s = wl.where(abs(m - n) < 5, wl.dot(q[m, d], k[n, d], d) + bias[m, n], -wl.inf)
        p = wl.exp(s - wl.max(s, n))
        p = wl.where(wl.random(5, m * 64 + n) > 0.2, p / wl.sum(p, n) * 1.25, 0)
        out[m, e] = wl.dot(p, v[n, e], n)


OFFSETS = np.array([0, 5, 5, 12])


@form("q k v", *(normal(13, 3) for _ in range(3)), OFFSETS, normal(13, 3))
def ragged_attention(q: T, k: T, v: T, offsets: T, out: T):
    d, e = wl.whole(q.shape[1]), wl.whole(v.shape[1])
    for i in wl.grid(offsets.shape[0] - 1):
        for m in wl.parallel((offsets[i], offsets[i + 1])):
            top, total, acc = wl.full(m, -wl.inf, f64), 0.0, wl.zeros((m, e), f64)
            for n in wl.serial((offsets[i], m.stop)):
                s = wl.where(n <= m, wl.dot(q[m, d], k[n, d], d), -wl.inf)
                new = wl.maximum(top, wl.max(s, n))
                p, shrink, top = wl.exp(s - new), wl.exp(top - new), new
                total, acc = total * shrink + wl.sum(p, n), acc * shrink + wl.dot(p, v[n, e], n)
            out[m, e] = acc / total


@form("x w", normal(6, 5), normal(3, 5, 7), np.arange(12) % 5, OFFSETS, normal(12, 7))
def experts(x: T, w: T, rows: T, offsets: T, out: T):
    for g in wl.grid(w.shape[0]):
        for m, n in wl.parallel((offsets[g], offsets[g + 1]), w.shape[2]):
            acc = wl.zeros((m, n), f64)
            for k in wl.serial(x.shape[1]):
                acc += wl.dot(x[rows[m], k], w[g, k, n], k)
            out[m, n] = wl.sin(acc)


@form("values x", OFFSETS, np.arange(12) * 3 % 7, normal(12), normal(7), normal(3))
def sparse(starts: T, columns: T, values: T, x: T, y: T):
    for row in wl.grid(y.shape[0]):
        total = x[0]
        for j in wl.serial((starts[row], starts[row + 1])):
            total += wl.sum(values[j] * x[columns[j]], j)
        y[row] = total * total


@form("x c", normal(5, 2, 8), normal(5, 3), normal(5, 2, 8), normal(5, 2, 8))
def rotations(x: T, c: T, halves: T, pairs: T):
    i = wl.whole(c.shape[1])
    for t, h in wl.parallel(x.shape[0], x.shape[1]):
        for y, first, second in (halves, i + 0, i + c.shape[1]), (pairs, 2 * i, 2 * i + 1):
            a, b = x[t, h, first], x[t, h, second]
            y[t, h, first], y[t, h, second] = a * c[t, i] - b, b * c[t, i] + a


@form("x", normal(5, 11), normal(5, 4))
def packed_gate(x: T, y: T):
    for m, n in wl.parallel(*y.shape):
        y[m, n] = wl.sigmoid(x[m, n + 1]) * x[m, n + 1 + y.shape[1]]


@form("x w", normal(9, 7), normal(3), normal(8, 7))
def stencil(x: T, w: T, y: T):
    for i, j in wl.parallel(*y.shape):
        total = x[i - 1, j] * x[i + 2, j]
        for tap in range(3):
            total += w[tap] * x[i + 0, j + tap - 1]
        y[i, j] = total


@form("x w", normal(6, 7, 3), normal(3, 3, 3, 2), normal(6, 7, 2))
def convolution(x: T, w: T, y: T):
    c = wl.whole(x.shape[2])
    for i, j, f in wl.parallel(*y.shape):
        acc = wl.zeros((i, j, f), f64)
        for r in range(3):
            for s in range(3):
                acc += wl.dot(x[i + r - 1, j + s - 1, c], w[r, s, c, f], c)
        y[i, j, f] = acc


@form("x edge", normal(9), normal(1), np.array([3, 1, 3, 9, -1, 0, 3, 2, 1]), normal(4), normal(9))
def scatters(x: T, edge: T, places: T, sums: T, y: T):
    for i in wl.parallel(x.shape[0]):
        sums[places[i]] += x[i] * x[i - 1]
        wl.store(y, i, wl.load(x, places[i], fill=edge[0], where=i != 2), where=i % 3 != 1)


@form("x y", normal(9), normal(12))
def into_an_input(x: T, y: T):
    for i in wl.parallel(x.shape[0] + 0):
        y[i + 1] = 3 * y[i + 1] + wl.sin(x[i])


@form("x", normal(9, 5), normal(9, 5), normal(5))
def two_loops(x: T, y: T, z: T):
    sums = wl.temporary(x.shape[1], f64, fill=0)
    for m, n in wl.parallel(*x.shape):
        sums[n] += wl.sum(x[m, n] * x[m, n], m)
        y[m, n] = wl.sin(x[m, n])
    for m, n in wl.parallel(*x.shape):
        y[m, n] = y[m, n] * y[m, n] / sums[n]
    for n in wl.parallel(x.shape[1]):
        z[n] = y[0, n] * sums[n]


@form("x", normal(9), normal(9), 3)
def time_steps(x: T, y: T, steps: int):
    other = wl.temporary(x.shape, f64)
    for i in wl.parallel(x.shape[0]):
        y[i] = x[i]
    for _ in range(steps):
        for i in wl.parallel(x.shape[0]):
            other[i] = wl.sin(y[i - 1]) * y[i + 1] + x[i]
        for i in wl.parallel(x.shape[0]):
            y[i] = other[i]


@form("x a", normal(5, 6), normal(6), normal(5, 6))
def recurrence_in_memory(x: T, a: T, y: T):
    for c in wl.parallel(x.shape[1]):
        rate, gain = wl.tanh(a[c]), a[c]
        for t in range(x.shape[0]):
            gain = gain * rate + 1
            y[t, c] = rate * wl.sin(y[t - 1, c]) + x[t, c] * gain


@form("x g first", normal(7, 5), normal(7), normal(5), normal(7, 5), normal(5))
def recurrence(x: T, g: T, first: T, y: T, last: T):
    for c in wl.parallel(x.shape[1]):
        h, rate = first[c], g[0]
        for t in range(x.shape[0] - 1, -1, -1):
            rate = wl.tanh(rate + g[t])
            for _ in range(2):
                h = wl.sin(h) * rate + x[t, c]
            y[t, c] = h
        last[c] = h * rate


@form("x w", normal(3, 5, 4), normal(4, 4), normal(3, 4))
def recurrent_network(x: T, w: T, y: T):
    i, j = wl.whole(4), wl.whole(4)
    for b in wl.parallel(x.shape[0]):
        h = wl.zeros((b, i), f64)
        for t in range(x.shape[1]):
            h = wl.take(wl.tanh(wl.dot(h, w[i, j], i) + x[b, t, j]), j, i)
        y[b, i] = h


@form("x", normal(13), OFFSETS, normal(13), normal(3), normal(3))
def ragged_recurrences(x: T, offsets: T, y: T, last: T, products: T):
    for i in wl.grid(last.shape[0]):
        h, total, product = x[12], x[12], x[12]
        for t in range(offsets[i + 1] - offsets[i]):
            h = wl.sin(h) + x[offsets[i] + t]
        for t in wl.serial((offsets[i], offsets[i + 1])):
            y[t] = wl.sin(total + wl.cumsum(x[t], t))
            total += wl.sum(x[t], t)
        for t in wl.serial(offsets[i]):
            product *= wl.reduce(lambda a, b: a * b, x[t], t, 1.0)
        last[i], products[i] = h, product


def then(first, second):
    (a, x), (b, y) = first, second
    return a * b, b * x + y


def compound(rate, a, b):
    return a + b + rate * a * b


@form("a x rate", normal(7, 3), normal(7, 3), normal(3), *(normal(7, 3) for _ in range(3)))
def scans(a: T, x: T, rate: T, h: T, back: T, sums: T):
    t = wl.whole(x.shape[0])
    for c in wl.parallel(x.shape[1]):
        combine = partial(compound, rate[c])
        _, h[t, c] = wl.scan(then, (a[t, c], x[t, c]), t, (1.0, 0.0))
        back[t, c] = wl.scan(combine, x[t, c], t, 0.0, reverse=True)
        sums[t, c] = wl.cumsum(x[t, c], t) * wl.scan(wl.maximum, a[t, c], t, -wl.inf)


@form("a x first", normal(11, 3), normal(11, 3), normal(3), normal(11, 3), normal(3))
def carried_scan(a: T, x: T, first: T, h: T, last: T):
    for c in wl.parallel(x.shape[1]):
        before = 1.0, first[c]
        for t in wl.serial(x.shape[0]):
            steps = a[t, c], x[t, c]
            _, h[t, c] = then(before, wl.scan(then, steps, t, (1.0, 0.0)))
            before = then(before, wl.reduce(then, steps, t, (1.0, 0.0)))
        _, last[c] = before


def merge(a, b):
    count, gap = a[0] + b[0], b[1] - a[1]
    return count, a[1] + gap * b[0] / count, a[2] + b[2] + gap * gap * a[0] * b[0] / count


@form("x", normal(3, 7), normal(3))
def welford(x: T, variance: T):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        ones = wl.full((m, n), 1.0, f64)
        count, mean, squares = wl.reduce(merge, (ones, x[m, n], 0 * ones), n, (0.0, 0.0, 0.0))
        variance[m] = squares / count + mean


@form("x", normal(5, 12), np.arange(60).reshape(5, 12) * 7 % 9 - 1, normal(5, 12), normal(5, 3))
def reorderings(x: T, places: T, y: T, top: T):
    n, k = wl.whole(x.shape[1]), wl.whole(3)
    for m in wl.parallel(x.shape[0]):
        row = wl.sin(x[m, n])
        moved = wl.take(row, n, n ^ 1) * wl.take(row, n, n - 2) + wl.take(row, n, (n + 5) % 12)
        y[m, n] = moved * wl.sort(row, n)[0] + wl.take(row, n, places[m, n])
        top[m, k] = wl.topk(row, n, k)[0] * wl.take(row, n, 4)


@form("x", normal(3, 4, 4), normal(3, 4))
def diagonals(x: T, y: T):
    i, j = wl.whole(4), wl.whole(4)
    for m in wl.parallel(x.shape[0]):
        square, total = wl.sin(x[m, i, j]), x[m, i, 0]
        for step in range(3):
            total = wl.sin(total) + wl.take(square * total, j, step)
        y[m, i] = total * wl.take(square, j, i)


@form("x", normal(2, 1100), normal(2, 3), normal(2, 1100))
def long_rows(x: T, top: T, y: T):
    n, k = wl.whole(x.shape[1]), wl.whole(3)
    for m in wl.parallel(x.shape[0]):
        top[m, k] = wl.sin(wl.topk(x[m, n], n, k)[0])
        y[m, n] = wl.sin(wl.cumsum(x[m, n], n))


@form("x", normal(9), normal(9))
def neighbours_in_one_block(x: T, y: T):
    for _ in wl.grid(1):
        for i in wl.serial(x.shape[0]):
            y[i] += x[i] * x[i]
            y[i - 1] += wl.sin(x[i])


@form("x", normal(9), normal(9), normal(9), 6, 3)
def overlapping_pieces(x: T, y: T, z: T, a: int, b: int):
    for out, bounds in (y, (0, a)), (y, (a, b)), (z, (b, x.shape[0])):
        for i in wl.parallel(bounds):
            out[i] = wl.sin(x[i])


@form("x", normal(9), normal(9))
def replaced_and_added_to(x: T, y: T):
    for i in wl.parallel(x.shape[0]):
        y[i] = x[i]
    for i in wl.parallel(x.shape[0]):
        y[i] = wl.sin(x[i])
        y[i] += x[i]


@form("x w", normal(6, 5), normal(5), normal(6, 5), 0.0)
def branches(x: T, w: T, y: T, scale: float):
    n = wl.whole(x.shape[1])
    for m in wl.grid(x.shape[0]):
        row, first = x[m, n], x[m, 0]
        if first > 0:
            row = row * wl.sqrt(first) * w[n]
        elif scale != 0:
            row = row / scale
        y[m, n] = row


@form("x", normal(9), np.array([0, 2, 2, 7, 9]), normal(9), normal(9))
def search(x: T, bounds: T, table: T, y: T):
    for i in wl.grid(x.shape[0]):
        found = 0
        while bounds[found + 1] <= i:
            found += 1
        y[i] = x[i] * x[found] * table[found]
