"""A kernel has one meaning under every tiling, or is refused. Below, `»` marks the refused line."""

import textwrap

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.ir import ops
from warploom.ir.verifier import verify

ROWS, COLUMNS = 6, 11
HEADER = (
    "def kernel(x: wl.Tensor, v: wl.Tensor, label: wl.Tensor, y: wl.Tensor, z: wl.Tensor,"
    " s: int):\n    M, N = x.shape\n"
)
"""`x` and `y` are matrices of one shape; `v`, `label` and `z` are as long as their rows."""
ALONG = "for i in wl.parallel(N):\n    "
ROW = "for m in wl.parallel(M):\n    t = 0.0\n    for n in wl.serial(N):\n        "
KEPT = "\n    y[m, 0] = t"
SAMPLED = "depends on the tile size of .: on sample data.* with tiles of 2 and .* with tiles of"


def arguments():
    random = np.random.default_rng(0)
    x, y = random.integers(1, 9, (2, ROWS, COLUMNS)).astype(np.float32)
    v, z = random.integers(1, 9, (2, COLUMNS)).astype(np.float32)
    return {"x": x, "v": v, "label": random.integers(0, 3, COLUMNS), "y": y, "z": z, "s": 4}


@pytest.fixture
def checked(define):
    """The program of a kernel's body, once it has passed the checks of a call."""

    def checked(body, given=None):
        function = define(HEADER + textwrap.indent(body.replace("»", ""), "    "))["kernel"]
        variant, _ = wl.kernel(function).trace(**(given or arguments()))
        verify(variant.traced.program)
        return variant.traced.program

    return checked


CHUNKED = (
    "t = 0.0\nfor n in wl.serial(N):\n    o = v[n] * t\n"
    "    for k in wl.serial((n.start, n.stop)):\n"
    "        o += wl.sum(wl.where(k <= n, v[n] * v[k] * v[k], 0), k)\n"
    "    »z[n] = o\n    t += wl.dot(v[n], v[n], n)"
)
"""Causal linear attention, a chunk at a time."""

THEN = "then = lambda f, g: (f[0] * g[0], g[0] * f[1] + g[1])\n"
CARRIED = THEN + (
    "before = 1, 0\nfor n in wl.serial(N):\n    steps = 1 / v[n], x[0, n]\n"
    "    »z[n] = then(before, wl.scan(then, steps, n, (1, 0)))[1]\n"
    "    before = then(before, wl.reduce(then, steps, n, (1, 0)))"
)
RECURRENCE = "h = 0\nfor i in {}: z[i] = h = h / v[i] + x[0, i]"
WHOLE = "d = wl.whole(N)\n»z[d] = "

REFUSED = [
    # A combiner breaks its laws, or its tiles are not joined by it.
    (WHOLE + "wl.scan(lambda a, b: a - b, v[d], d, 0)", "not associative: .* give .* if the first"),
    (WHOLE + "wl.scan(lambda a, b: a * b, v[d], d, 0)", "does not ignore the identity 0"),
    (WHOLE + "wl.scan(lambda a, b: b, v[d], d, 0)", "does not ignore the identity"),
    (WHOLE + "wl.scan(lambda a, b: a + b * v[d], v[d], d, 0)", "uses a tile along d"),
    (WHOLE + "wl.scan(lambda a, b: a + label[b], label[d], d, 0)", "a load cannot use a or b"),
    (WHOLE + "wl.scan(lambda a, b: print(a) or a, v[d], d, 0)", "cannot write, print"),
    (WHOLE + "wl.scan(lambda a, b: a + b, v[d], d, s)", "known at compile time"),
    (WHOLE + "wl.scan(lambda a, b: a, (v[d], 1), d, 0)", "the identity is 0.*a tuple of 2"),
    (WHOLE + "wl.reduce(lambda a, b: (a, b), v[d], d, 0)", "result is a tuple of 2.*one value"),
    (WHOLE + "wl.reduce(max, v[0], d, 0)", "has no axis d"),
    (WHOLE + "wl.reduce('add', v[d], d, 0)", "must be a function"),
    ("»for i in reversed(wl.parallel(N)):\n    z[i] = 0", "in no order.*wl.serial"),
    (ALONG + "»z[i] = wl.scan(max, v[i], i, 0)", r"a scan over one tile.*combine\(before, wl.scan"),
    (ALONG + "»z[0] = wl.reduce(lambda a, b: a * b, v[i], i, 1)", "a reduction over one tile"),
    (CARRIED.replace("wl.serial(N)", "reversed(wl.serial(N))"), SAMPLED),
    (CARRIED.replace("then(before, wl.reduce", "then(before[::-1], wl.reduce"), SAMPLED),
    # One tile's value is stored.
    (ALONG + "»z[0] = wl.sum(v[i], i)", r"a sum over one tile of i.*t\[...\] \+="),
    (ALONG + "»z[0] = wl.max(v[i], i)", "a maximum.*wl.atomic_max"),
    (ALONG + "»z[0] = wl.argmax(v[i], i)", "one tile of i"),
    (ALONG + "»z[0] = wl.dot(v[i], v[i], i)", "a dot"),
    (ALONG + "»z[0] = wl.sum(v[i], i) > 3", "a sum"),
    (ALONG + "»z[i] = wl.cumsum(v[i], i)", "a running sum.*wl.serial"),
    (ALONG + "top = wl.max(v[i], i)\n    »z[i] = wl.exp(v[i] - top)", "from line 4.*wl.whole"),
    (ALONG + "»z[i] += wl.sum(v[i], i)", "a sum"),
    (ALONG + "»z[i] = v[wl.argmax(v[i], i)]", "one tile"),
    (ALONG + "»z[i] = i - i.start", "the bounds of one tile"),
    (ALONG + "»z[i] = v[i.start]", "the bounds of one tile"),
    (ALONG + "»z[wl.cumsum(v[i] > 2, i) - 1] = v[i]", "where this writes"),
    (ALONG + "»wl.store(z, i, 1, where=v[i] == wl.max(v[i], i))", "which elements"),
    (ALONG + "»wl.atomic_store(z, 0, wl.sum(v[i], i))", "a sum"),
    (ALONG + "if i.start == 0:\n        »z[0] = wl.sum(v[i], i)", "a sum"),
    (
        ALONG + "t = 0.0\n    for r in range(s):\n        t += wl.sum(v[i], i)\n    »z[0] = t",
        "a sum",
    ),
    (ALONG + "t = 0.0\n    if s:\n        t = wl.sum(v[i], i)\n    »z[0] = t", "a sum"),
    (
        ALONG + "t = 0.0\n    for k in wl.serial(i.stop):\n        t += wl.sum(v[k], k)\n"
        "    »z[i] = t",
        "the bounds of one tile",
    ),
    ("for m, n in wl.parallel(M, N):\n    »y[m, 0] = wl.sum(x[m, n], n)", "one tile of n"),
    ("for m in wl.grid(M):\n  for n in wl.parallel(N):\n    »y[m, 0] = wl.min(x[m, n], n)", "min"),
    (ROW + "»y[m, 0] = wl.sum(x[m, n], n)", r"total \+= wl.sum"),
    (ROW + "»y[m, n] = t + wl.cumsum(x[m, n], n)", "a running sum"),
    (ROW + "t += wl.sum(x[m, n], n)\n        »y[m, n] = x[m, n] / t", "the tiles so far"),
    # The tiles are combined in a way that does not suit them.
    (ROW + "»t = wl.sum(x[m, n], n)" + KEPT, "each tile overwrites"),
    (ROW + "»t = wl.max(x[m, n], n)" + KEPT, "each tile overwrites"),
    (ROW + "y[m, n] = t + wl.cumsum(x[m, n], n)\n        »t = wl.sum(x[m, n], n)", "overwrites"),
    (ROW + "»t += wl.max(x[m, n], n)" + KEPT, "the sum of this value.*a maximum"),
    (ROW + "»t = wl.maximum(t, wl.sum(x[m, n], n))" + KEPT, "the maximum of this value"),
    (ROW + "»t = wl.maximum(t, wl.min(x[m, n], n))" + KEPT, "a minimum"),
    (ROW + "»t += wl.sqrt(wl.sum(x[m, n], n))" + KEPT, "after the loop"),
    (ROW + "»t += wl.sum(x[m, n], n) / (n.stop - n.start)" + KEPT, "the sum of this value"),
    (ROW + "»t += wl.sum(x[m, n], n) + v[0]" + KEPT, "the sum of this value"),
    (ROW + "»t += wl.sum(x[m, n] - wl.max(x[m, n], n), n)" + KEPT, "the sum of this value"),
    (ROW + "»t = t + wl.sum(x[m, n], n) + 1" + KEPT, "once for each tile"),
    (ROW + "»t = t * 0.5 + wl.sum(x[m, n], n)" + KEPT, "a factor once for each tile"),
    (ROW + "»t += 1" + KEPT, "once for each tile"),
    (ROW + "»y[m, 0] += wl.max(x[m, n], n)", "a maximum"),
    (ROW + "»y[m, 0] *= 2", "once for each tile"),
    (ALONG + "»z[0] += 1", "once for each tile"),
    (ALONG + "»z[0] += wl.sum(v[i], i) ** 2", "the sum of this value"),
    (ALONG + "»wl.atomic_add(z, 0, wl.max(v[i], i))", "a maximum"),
    (ALONG + "»wl.atomic_max(z, 0, wl.sum(v[i], i))", "a sum"),
    (
        ALONG + "»z[wl.argmax(v[i], i)] = 1",
        "a position over one tile.*and its position",
    ),
    # No rule covers the combination, and two tile sizes give different results.
    *(
        (ROW + step + "\n    »y[m, 0] = t", SAMPLED)
        for step in (
            "t += wl.sum(x[m, n], n)\n        t /= N",
            "t = wl.maximum(t + wl.sum(x[m, n], n), 0)",
            "t = wl.maximum(t, wl.argmax(x[m, n], n))",
            "t = wl.sqrt(t + wl.sum(x[m, n] ** 2, n))",
            "t = wl.sqrt(t + 5)",
        )
    ),
    (ROW + "t += wl.sum(x[m, n], n)\n        »y[m, n] = t + wl.cumsum(x[m, n], n)", SAMPLED),
    (
        "for m in wl.parallel(M):\n    top, t = -wl.inf, 0.0\n    for n in wl.serial(N):\n"
        "        top = wl.maximum(top, wl.max(x[m, n], n))\n"
        "        t += wl.sum(wl.exp(x[m, n] - top), n)\n    »y[m, 0] = wl.log(t) + top",
        SAMPLED,
    ),
    (ALONG + "»z[0] += wl.maximum(wl.dot(v[i], x[0, i], i), 0)", SAMPLED),
    ("for i in wl.parallel(300):\n    »z[0] += wl.maximum(wl.sum(v[i + 0], i), 0)", "on sample"),
    (CHUNKED.replace("k <= n", "k >= n"), SAMPLED),
    (
        ALONG + "t = 0.0\n    for k in wl.serial(i.start):\n"
        "        t += wl.sum(wl.where(k <= i, v[k], 0), k)\n    »z[i] = t",
        SAMPLED,
    ),
    (ALONG + "»z[0] += wl.sum(label[i], i) // 7", SAMPLED),
    (ALONG + "»wl.atomic_max(z, 0, 9 - wl.max(v[i], i))", SAMPLED),
    (ALONG + "if wl.max(v[i], i) > 2:\n        »z[i] = v[i]", SAMPLED),
    # One position loads what another stores.
    (ROW + "»y[m, n] = y[m, n - 1] + x[m, n]", r"y\[0, 0\] is loaded here where n is 1.*range"),
    (ROW + "»y[m, n] += y[m, n - s]", "where n is 4"),
    (ROW + "»y[m, n] = y[m, n] / y[m, 0]", "no fixed order"),
    (ROW + "y[m, n] = x[m, n]\n        »t += wl.sum(y[m, n + 1], n)" + KEPT, "on line 6"),
    (ALONG + "»z[i] = z[i - 1] + z[i + 1]", "store to another tensor"),
    (ALONG + "»z[i] = z[N - 1 - i]", "no fixed order"),
    (ALONG + "»z[i] = z[i // 2]", "no fixed order"),
    (ALONG + "»z[0] = z[0] + wl.sum(v[i], i)", r"use \+="),
    (ALONG + "»wl.store(z, i, z[i - 1], where=i % 2 == 1)", "give the load a mask too"),
    (ALONG + "»z[i // 2] *= v[i]", "no fixed order"),
    (ALONG + "z[0] += wl.sum(v[i], i)\n    »y[0, i] = v[i] / z[0]", "a later parallel loop"),
    ("for m, n in wl.parallel(M, M):\n    »y[m, n + 0] = y[n, m + 0]", "no fixed order"),
    ("for r in wl.grid(N):\n    »z[r] = z[r - 1] + 1", "where r is 1"),
    ("for r in range(s):\n  for i in wl.parallel(N):\n    »z[i] = z[i] + z[r]", "no fixed order"),
    (
        "for r in wl.grid(M):\n  for n in wl.serial((label[r], label[r + 1])):\n"
        "    »y[label[r], n] = y[label[r], n - 1] + 1",
        "at one position of n",
    ),
    # Several positions store different values to one element.
    (ALONG + "»z[i // 2] = v[i]", "its own element"),
    (ALONG + "»z[i] = 1\n    z[i + 1] = 2", "on line 5"),
    ("for r in wl.grid(N):\n    »z[0] = v[r]", "its own element"),
    ("d = wl.whole(4)\n»z[d % 2] = v[d]", "its own element"),
    (
        "for m, n in wl.parallel(M, N):\n    »z[n] = 0\n"
        "    wl.atomic_add(z, n, wl.sum(x[m, n], m))",
        "before this",
    ),
    (ALONG + "»label[i // 2] += v[i]", r"astype\(wl.int64\)"),
    # An index is never inside its tensor.
    ("»z[0] = v[-1]", r"always negative.*v.shape\[0\] - 1.*fill"),
    ("»z[-1] = 1", "do not wrap"),
    (ALONG + "»z[i] = v[-1 - i]", "always negative"),
    ("»z[0] = x[0, N]", "past the end"),
]


@pytest.mark.parametrize(("body", "pattern"), REFUSED)
def test_a_result_that_depends_on_the_tiling_is_refused_at_its_line(checked, body, pattern):
    with pytest.raises(wl.KernelError, match=f"(?s){pattern}") as caught:
        checked(body)
    assert caught.value.location.line == 3 + body[: body.index("»")].count("\n")


ONLINE = (
    "for m in wl.parallel(M):\n    top, t = -wl.inf, 0.0\n    for n in wl.serial(N):\n"
    "        new = wl.maximum(top, wl.max(x[m, n], n))\n"
    "        t, top = t * wl.exp(top - new) + wl.sum(wl.exp(x[m, n] - new), n), new\n"
    "    y[m, 0] = wl.log(t) + top"
)
WELFORD = (
    "for m in wl.parallel(M):\n    count, mean, t = 0, 0.0, 0.0\n    for n in wl.serial(N):\n"
    "        more = n.stop - n.start\n        centre = wl.sum(x[m, n], n) / more\n"
    "        gap, count = centre - mean, count + more\n"
    "        t += wl.sum((x[m, n] - centre) ** 2, n) + gap * gap * more * (count - more) / count\n"
    "        mean += gap * more / count\n    y[m, 0] = t / count"
)
ARGMAX = (
    "for m in wl.parallel(M):\n    top, t = -wl.inf, 0\n    for n in wl.serial(N):\n"
    "        t = wl.where(wl.max(x[m, n], n) > top, wl.argmax(x[m, n], n), t)\n"
    "        top = wl.maximum(top, wl.max(x[m, n], n))" + KEPT
)
CAUSAL = (
    ALONG + "t = 0.0\n    for k in wl.serial(i.stop):\n"
    "        t += wl.sum(wl.where(k <= i, v[k], 0), k)\n    z[i] = t"
)

ACCEPTED = [
    # Every contribution is added.
    (ALONG + "z[label[i]] += 1", "np.add.at(z, label, 1)"),
    (ALONG + "z[label[i]] -= v[i]", "np.subtract.at(z, label, v)"),
    (ALONG + "z[i // s] += v[i]", "np.add.at(z, np.arange(N) // s, v)"),
    (ALONG + "z[i * (s - 4)] += v[i]", "z[0] += v.sum()"),
    (ALONG + "z[i] += 1\n    z[i + 1] += v[i]", "z += 1; z[1:] += v[:-1]"),
    (ALONG + "z[0] += wl.sum(v[i], i) / 2", "z[0] += v.sum() / 2"),
    (ALONG + "z[0] += i.stop - i.start", "z[0] += N"),
    (ALONG + "label[i // 2] |= 8 << i % 2", "np.bitwise_or.at(label, k // 2, 8 << k % 2)"),
    (ALONG + "label[i // 2] += 0", ""),
    ("for m, n in wl.parallel(M, N):\n    z[n] += wl.sum(x[m, n], m)", "z += x.sum(0)"),
    ("for r in wl.grid(N):\n    z[0] += v[r]", "z[0] += v.sum()"),
    ("d = wl.whole(N)\nz[label[d]] += v[d]", "np.add.at(z, label, v)"),
    ("for i in wl.serial(N):\n    z[i % 2] += v[i]", "np.add.at(z, k % 2, v)"),
    (
        "for m, n in wl.parallel(M, N):\n    z[m + n] += x[m, n]",
        "for m in range(M): z[m:] += x[m, : N - m]",
    ),
    # The tiles are combined.
    (ALONG + "wl.atomic_max(z, 0, 2 * wl.max(v[i], i))", "z[0] = max(z[0], 2 * v.max())"),
    (ROW + "t += wl.sum(x[m, n], n) + (n.stop - n.start) * 2" + KEPT, "y[:, 0] = (x + 2).sum(1)"),
    (ROW + "t = wl.maximum(t, -wl.min(-x[m, n], n))" + KEPT, "y[:, 0] = x.max(1)"),
    (ROW + "t = wl.maximum(t, wl.sum(x[m, n] > 7, n) > 0)" + KEPT, "y[:, 0] = (x > 7).any(1)"),
    (ROW + "t = wl.sum(wl.where(n == N - 1, x[m, n], 0), n)" + KEPT, "y[:, 0] = x[:, -1]"),
    (ROW + "t += wl.sum(x[m, n], n) + (5 if n.start == 0 else 0)" + KEPT, "y[:, 0] = x.sum(1) + 5"),
    (ROW + "t += wl.sum(x[m, n], n)\n        y[m, 0] = t", "y[:, 0] = x.sum(1)"),
    (ROW + "y[m, 0] = y[m, 0] + wl.sum(x[m, n], n)", "y[:, 0] += x.sum(1)"),
    (
        ROW + "y[m, n] = t + wl.cumsum(x[m, n], n)\n        t += wl.sum(x[m, n], n)",
        "y[:] = x.cumsum(1)",
    ),
    (ROW + "y[m, n] = y[m, n.start - 1] + wl.cumsum(x[m, n], n)", "y[:] = x.cumsum(1)"),
    (
        ROW + "y[m, n] = wl.cumsum(x[m, n], n)\n        y[m, n] += t\n"
        "        t += wl.sum(x[m, n], n)",
        "y[:] = x.cumsum(1)",
    ),
    (
        ROW
        + "t = t * 0.5 ** (n.stop - n.start) + wl.sum(x[m, n] * 0.5 ** (n.stop - 1 - n), n)"
        + KEPT,
        "y[:, 0] = x @ 0.5 ** k[::-1]",
    ),
    # These are right for positive data, or are chaotic under any tiling.
    (
        ROW + "if wl.min(wl.zeros(m) + t, m) < 9:\n            t += wl.sum(x[m, n], n)\n"
        "    y[m, 0] = wl.minimum(t, 9)",
        "y[:, 0] = 9",
    ),
    (
        ROW + "t += wl.sum(wl.exp(x[m, n] / 8), n) * 0.3\n    y[m, 0] = wl.sin(t * 1e9) * (s != 4)",
        "y[:, 0] = 0",
    ),
    (ONLINE, "y[:, 0] = np.log(np.exp(x).sum(1))"),
    (WELFORD, "y[:, 0] = x.var(1)"),
    (ARGMAX, "y[:, 0] = x.argmax(1)"),
    (CARRIED, RECURRENCE.format("k")),
    (
        CARRIED.replace("wl.serial(N)", "reversed(wl.serial(N))")
        .replace("(1, 0)))[1]", "(1, 0), reverse=True))[1]")
        .replace("reduce(then", "reduce(lambda f, g: then(g, f)"),
        RECURRENCE.format("k[::-1]"),
    ),
    (
        ROW.replace("0.0", "1.0") + "t *= wl.reduce(lambda a, b: a * b, x[m, n], n, 1)" + KEPT,
        "y[:, 0] = x.prod(1)",
    ),
    (
        "def last(a, b):\n    if b > s:\n        a = b\n    return a\n"
        + WHOLE
        + "wl.scan(last, wl.where(v[d] > s, v[d], 0), d, 0)",
        "h = 0\nfor i in k: z[i] = h = v[i] if v[i] > s else h",
    ),
    (CHUNKED, "z[:] = v * (v * v).cumsum()"),
    (
        ALONG + "t = 0.0\n    for k in wl.serial(i.start):\n        t += wl.sum(v[k], k)\n"
        "    z[i] = t + wl.cumsum(v[i], i)",
        "z[:] = v.cumsum()",
    ),
    (CAUSAL, "z[:] = v.cumsum()"),
    (
        ALONG + "for r in range(i.start, i.stop):\n        z[0] += v[r]",
        "z[0] += v.sum()",
    ),
    (
        "part = wl.temporary((N,), wl.float32, fill=0)\n"
        + ALONG
        + "part[i.start] = wl.sum(v[i], i)\n"
        + ALONG
        + "z[0] += wl.sum(part[i], i)",
        "z[0] += v.sum()",
    ),
    (
        "count = wl.temporary((1,), wl.int64, fill=0)\n" + ALONG + "keep = v[i] > 4\n"
        "    first = wl.atomic_add(count, 0, wl.sum(keep, i))\n"
        "    wl.store(z, first + wl.cumsum(keep, i) - 1, 0, where=keep)",
        "z[: (v > 4).sum()] = 0",
    ),
    (ALONG + "if wl.max(v[i], i) > 7:\n        z[i] += v[i] > 7", "z += v > 7"),
    ("for _ in wl.parallel(1):\n    z[0] += 1", "z[0] += 1"),
    # No position loads what another stores, or the order is fixed.
    ("for i in wl.parallel(s):\n    z[i + s] = z[i]", "z[s : 2 * s] = z[:s]"),
    (
        "for i in wl.parallel(N // 2):\n    z[i], z[N - 1 - i] = z[N - 1 - i], z[i]",
        "z[:] = z[::-1]",
    ),
    ("for i in wl.parallel(N):\n    z[2 * i] = z[2 * i + 1]", "z[:-1:2] = z[1::2]; z[-1] = 0"),
    ("for i in wl.parallel((1, N)):\n    z[i] /= z[0]", "z[1:] /= z[0]"),
    ("for r in range(1, N):\n    z[r] += z[r - 1]", "z[:] = z.cumsum()"),
    (ROW + "y[m, n] = y[m, n + 1]", "y[:, :-1] = y[:, 1:]; y[:, -1] = 0"),
    (
        "d = wl.whole(N)\nfor m in wl.parallel(M):\n    y[m, d] += y[m, d - 1]",
        "y[:, 1:] += y[:, :-1].copy()",
    ),
    (
        ALONG + "odd = i % 2 == 1\n    wl.store(z, i, wl.load(z, i - 1, where=odd), where=odd)",
        "z[1::2] = z[:-1:2]",
    ),
    (ALONG + "z[i // 2] = v[i // 2]", "z[:6] = v[:6]"),
    (ALONG + "z[0] = v[3]\n    y[0, i] = z[0]", "z[0] = y[0] = v[3]"),
    ("for r in wl.grid(N):\n    if r == s:\n        z[0] = v[r]", "z[0] = v[s]"),
    ("for r in wl.grid(N):\n    if v[r] > 100:\n        z[0] = r", ""),
    (
        "for m, n in wl.parallel(M, M):\n    y[m, n + 0] = y[n, m + 0] = v[m + 0] * v[n + 0]",
        "y[:, :M] = np.outer(v[:M], v[:M])",
    ),
    # A grid's statements come before the inner loop's stores.
    (
        "for r in wl.grid(M):\n    pivot = y[r, 0]\n    for n in wl.parallel(N):\n"
        "        y[r, n] /= pivot",
        "y /= y[:, :1].copy()",
    ),
    # Padding is asked for, or depends on the sizes.
    ("z[0] = wl.load(v, -1, fill=7)", "z[0] = 7"),
    ("d = wl.whole(N)\nz[d] = v[d - N] + v[N - 12]", "z[:] = 0"),
]


@pytest.mark.parametrize(("body", "meaning"), ACCEPTED)
def test_an_accepted_kernel_has_one_result_under_every_tiling(checked, body, meaning):
    program, expected = checked(body), arguments()
    exec(meaning, {"np": np, "M": ROWS, "N": COLUMNS, "k": np.arange(COLUMNS)} | expected)
    for tile in 1, 4, 16:
        given = arguments()
        emulator.run(program, list(given.values()), tile=tile)
        for name in "label", "y", "z":
            np.testing.assert_allclose(given[name], expected[name], rtol=1e-5)


BY_TILE = ONLINE.replace(
    "t * wl.exp(top - new) + wl.sum(wl.exp(x[m, n] - new), n)",
    "t * wl.exp2(1.4426950408889634 * (top - new)) + wl.exp(wl.max(x[m, n], n) - new)"
    " * wl.sum(wl.exp(x[m, n] - wl.max(x[m, n], n)), n)",
)


@pytest.mark.parametrize("body", [ONLINE, BY_TILE])
@pytest.mark.parametrize("tile", [1, 4, 16])
def test_an_online_softmax_is_right_where_whole_tiles_are_masked(checked, body, tile):
    given = arguments()
    given["x"][:3, :5] = given["x"][2:4, 8:] = -np.inf
    emulator.run(checked(body), list(given.values()), tile=tile)
    np.testing.assert_allclose(given["y"][:, 0], np.log(np.exp(given["x"]).sum(1)), rtol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        ALONG + "z[i] += v[i]",
        ALONG + "z[N - 1 - 2 * i] -= v[i]",
        ROW + "y[m, n] += 1",
        ROW + "y[m, 0] += wl.sum(x[m, n], n)",
        "for m, n in wl.parallel(M, N):\n    z[m * N + n] += x[m, n]",
        "for a, b, c in wl.parallel(s, s, M):\n    z[(a * s + b) * M + c] += 1",
        "d = wl.whole(s)\nfor r in wl.grid(M):\n    z[r * s + d] += 1",
        "d = wl.whole(N)\nfor m in wl.parallel(M):\n  for r in range(s):\n    y[m, r * s + d] += 1",
        "for p in wl.parallel(M * N):\n    y[p // N, p % N] += 1",
        "for p in wl.parallel(s):\n    y[p // (M * 4), p // 4 % M * 4 + p % 4] += 1",
        "for r in range(s):\n  for i in wl.parallel(N):\n    z[i + r] += 1",
        ALONG + "y[label[i], i] += 1",
    ],
)
def test_an_update_with_one_writer_for_each_element_needs_no_atomic(checked, body):
    assert not checked(body).body.find(ops.Atomic)


def test_a_dependence_is_found_however_far_it_reaches_and_only_where_the_sizes_have_it(checked):
    body, long = "for i in wl.parallel(z.shape[0] // 2):\n    z[i + s] = z[i]", 10**7
    checked(body, arguments() | {"z": np.empty(long, np.float32), "s": long // 2})
    with pytest.raises(wl.KernelError, match=r"z\[1234567\] is loaded here where i is 1234567"):
        checked(body, arguments() | {"z": np.empty(long, np.float32), "s": 1234567})
