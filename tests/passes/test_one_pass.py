"""Reductions along a `whole` axis that need one another still take one pass, if they separate."""

import numpy as np
import pytest

import warploom as wl
from warploom import emulator, passes
from warploom.emulator.interpreter import HANDLERS
from warploom.ir import constant_of, ops, to_text
from warploom.ir.parser import parse
from warploom.jit.arguments import Call
from warploom.language import signature

from .attention_variants import ARRAYS, INF, TILES
from .harness import BF16, Case, chosen, integers, normal, stages, traced, wide

S = wl.Schedule()
SMALL = S.tile(m=64, n=32).split(n=1)


def divide_last(s, v, n, c):
    e = wl.exp(s * c - wl.max(s * c, n))
    return wl.dot(e.astype(v.dtype), v, n) / wl.sum(e, n)


def divide_first(s, v, n, c):
    e = wl.exp((s - wl.max(s, n)) * c)
    return wl.dot((e / wl.sum(e, n)).astype(v.dtype), v, n)


def by_the_logarithm(s, v, n, c):
    top = wl.max(s, n) * c
    lse = top + wl.log(wl.sum(wl.exp(s * c - top), n))
    return wl.dot(v, wl.exp(s * c - lse).astype(v.dtype), n)


def with_a_floor(s, v, n, c):
    e = wl.exp(s * c - wl.maximum(wl.max(s * c, n), 2 * c))
    return wl.dot(e.astype(v.dtype), v, n) / wl.sum(e, n)


@wl.kernel
def attend(
    q: wl.Tensor,
    k: wl.Tensor,
    v: wl.Tensor,
    out: wl.Tensor,
    c: float,
    w: int,
    form: wl.Const,
    mask: wl.Const,
):
    d, e, n = wl.whole(q.shape[2]), wl.whole(v.shape[2]), wl.whole(k.shape[1])
    for h, m in wl.parallel(q.shape[0], q.shape[1]):
        s = mask(TILES, wl.dot(q[h, m, d], k[h, n, d], d), wl.index(m), wl.index(n), w)
        out[h, m, e] = form(s, v[h, n, e], n, c)


MASKS = {
    "none": lambda x, s, i, j, w: s,
    "causal": lambda x, s, i, j, w: x.where(j <= i, s, -INF),
    "window": lambda x, s, i, j, w: x.where((j > i) | (i - j >= w), -INF, s),
    "added band": lambda x, s, i, j, w: s + x.where(abs(i - j) < w, 0.0, -INF),
    "sinks": lambda x, s, i, j, w: x.where((j <= i) & ((j < 4) | (i - j < w)), s, -INF),
    "finite": lambda x, s, i, j, w: x.where(j > i + 100, s, -1e30),
}


def attention(form, mask, keys=230, c=0.25, w=20):
    q, (k, v) = normal(1, 200, 16, dtype=np.float16), normal(2, 1, keys, 16, dtype=np.float16)
    s = c * MASKS[mask](ARRAYS, wide(q) @ wide(k).mT, *np.ogrid[:200, :keys], w)
    p = np.exp(s - s.max(-1, keepdims=True))
    right = {3: p / p.sum(-1, keepdims=True) @ wide(v)}
    return Case(attend, (q, k, v, np.zeros_like(q), c, w, form, MASKS[mask]), right, tolerance=2e-3)


def run(case, program):
    case.check(lambda arguments: emulator.run(program, arguments[: len(program.body.arguments)]))


def remarks(case, topic):
    (program, context), found = traced(case.kernel, *case.arguments), []
    context = passes.Context(context.target, sizes=context.sizes, on_remark=found.append)
    passes.run(program, context, passes.PREPARE + passes.CHOOSE)
    return [remark.text for remark in found if remark.topic == topic]


@pytest.mark.parametrize("form", [divide_last, divide_first, by_the_logarithm, with_a_floor])
def test_textbook_attention_is_one_loop_that_can_be_split(form):
    case = attention(form, "causal")
    program = chosen(attend, *case.arguments, schedule=SMALL)
    (loop,) = program.body.find(ops.For)
    assert (len(loop.results), len(loop.body.find(ops.Dot))) == (3, 2)
    run(case, program)
    run(case, chosen(attend, *case.arguments, schedule=SMALL.split(n=3)))


def test_a_negative_scale_outside_the_maximum_does_not_overflow():
    case = attention(divide_first, "none", c=-0.05)
    run(case, chosen(attend, *case.arguments, schedule=SMALL.split(n=11)))


def test_textbook_attention_is_right_as_traced_and_as_lowered():
    case = attention(divide_first, "window", keys=200)
    found = stages(attend, *case.arguments, schedule=SMALL)
    for name in "trace", "one-pass", "unroll":
        run(case, parse(to_text(found[name])))


@pytest.mark.parametrize(
    ("mask", "w", "steps"),
    [
        ("none", 20, 32),
        ("causal", 20, 19),
        ("window", 20, 10),
        ("window", 2**63 - 1, 19),
        ("added band", 20, 13),
        ("sinks", 20, 19),
        ("finite", 20, 32),
    ],
)
def test_the_tiles_that_a_mask_hides_are_skipped(mask, w, steps, monkeypatch):
    case, dots, handler = attention(divide_last, mask, w=w), [], HANDLERS["tiles"]
    monkeypatch.setitem(handler, ops.Dot, lambda *x, f=handler[ops.Dot]: dots.append(f(*x)))
    run(case, chosen(attend, *case.arguments, schedule=SMALL))
    assert len(dots) == 2 * steps


def test_a_new_length_needs_no_new_compile():
    kernel = wl.kernel(attend.function).with_schedule(SMALL)
    first, *others = (attention(divide_first, "none", keys) for keys in (300, 77))
    built = kernel.compile(*first.arguments, target="sm_90a")
    for case in others:
        assert kernel.compile(*case.arguments, target="sm_90a")._code is built._code
        case.check(lambda arguments: built.emulate(*arguments))
        # Tuning records are still kept under the kernel as it is for one length.
        call = Call(signature(attend.function), case.arguments)
        (*_, keys) = built._variant.as_written(call.sizes).body.find(ops.Whole)
        assert keys.extent == 77


def test_no_keys_give_a_sum_of_nothing():
    q, none = normal(1, 8, 16, dtype=np.float16), np.zeros((1, 0, 16), np.float16)
    case = Case(attend, (q, none, none, q.copy(), 1.0, 0, divide_first, MASKS["none"]), {3: 0 * q})
    run(case, chosen(attend, *case.arguments))


def squashed(s, v, n, c):
    return wl.dot(wl.tanh(s - wl.max(s, n)).astype(v.dtype), v, n)


def test_a_sum_that_does_not_separate_takes_another_pass_and_says_so():
    q, k, v, out, *rest = attention(squashed, "none", keys=300).arguments
    s = wide(q) @ wide(k).mT
    right = {3: np.tanh(s - s.max(-1, keepdims=True)) @ wide(v)}
    case = Case(attend, (q, k, v, out, *rest), right, tolerance=2e-3)
    run(case, chosen(attend, *case.arguments))
    assert (
        "n: this takes a pass of its own, as it does not separate" in remarks(case, "schedule")[0]
    )


@wl.kernel
def statistics(x: wl.Tensor, y: wl.Tensor, out: wl.Tensor):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        dx, dy = (t[m, n] - wl.sum(t[m, n], n) / x.shape[1] for t in (x, y))
        out[m, 0], out[m, 1] = wl.sum(dx * dx, n) / x.shape[1], wl.sum(dx * -dy, n) / x.shape[1]


def statistics_case(length):
    """The first row starts with padding, and the second with an outlier."""
    x, y = normal(2, 3, length) + np.float32(1e4)
    x[0, :100], x[1, 0], y = x[0, :100] - 20, 1.03e4, y + x
    dx, dy = (wide(t) - wide(t).mean(1, keepdims=True) for t in (x, y))
    right = np.transpose([(dx * dx).mean(1), -(dx * dy).mean(1)])
    return Case(statistics, (x, y, np.zeros((3, 2), np.float32)), {2: right}, tolerance=2e-5)


@pytest.mark.parametrize("parts", [1, 5])
def test_a_variance_takes_one_pass_and_keeps_its_digits(parts):
    case, schedule = statistics_case(20_000), S.warps(1).tile(n=2048).split(n=parts)
    program = chosen(statistics, *case.arguments, schedule=schedule)
    assert [op.axis for op in program.body.find(ops.For) if op.axis[0] != "_"] == ["n'"]
    run(case, program)


@wl.kernel
def of_rows(x: wl.Tensor, out: wl.Tensor, formula: wl.Const):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        out[m] = formula(x[m, n], wl.max(x[m, n], n), n)


def masked_variance(s, top, n):
    s = wl.clamp(s, -9, 9) + 1e3
    d = wl.where(n < 100, s - wl.sum(wl.where(n < 100, s, 0.0), n) / 100, 0.0)
    return wl.sum(d * d, n)


def shifted_by(shift):
    return lambda s, top, n: wl.sum(wl.exp(s - shift(top)), n)


@pytest.mark.parametrize(
    ("formula", "walks"),
    [
        (shifted_by(lambda top: top), 1),
        (shifted_by(lambda top: wl.where(top == -INF, 0.0, top)), 1),
        (shifted_by(lambda top: wl.where(top > -INF, top, 0.0)), 1),
        (shifted_by(lambda top: wl.where(abs(top) == INF, 0.0, top)), 2),
        (shifted_by(lambda top: wl.where(top <= -1e30, 0.0, top)), 2),
        (lambda s, top, n: wl.sum(wl.exp(s - top) * s, n), 2),
        (lambda s, top, n: wl.sum(wl.where(n < 100, wl.exp(s - top), 0.0), n), 1),
        (lambda s, top, n: wl.sum(wl.where(n < 0, wl.exp(s - top), 0.0), n), 1),
        (lambda s, top, n: wl.sum(wl.exp((s - top) * -1e-38), n), 1),
        (masked_variance, 2),
    ],
)
def test_a_walk_agrees_with_the_formula_on_masked_and_infinite_rows(formula, walks):
    x, right, got = normal(5, 20_000), np.zeros(5, np.float32), np.zeros(5, np.float32)
    x[1], x[2], x[3, 7000], x[4, 200:] = -INF, -1e30, INF, np.finfo(np.float32).min
    x[4] = np.roll(x[4], -200)
    emulator.run(traced(of_rows, x, right, formula)[0], [x, right])
    program = chosen(of_rows, x, got, formula, schedule=S.warps(1).tile(n=2048).split(n=1))
    emulator.run(program, [x, got])
    np.testing.assert_allclose(got, right, 1e-4)
    assert len(program.body.find(ops.For)) == walks


@wl.kernel
def linear_cross_entropy(x: wl.Tensor, w: wl.Tensor, labels: wl.Tensor, loss: wl.Tensor):
    n = wl.whole(w.shape[0])
    for m in wl.parallel(x.shape[0]):
        logits = wl.zeros((m, n))
        for k in wl.serial(x.shape[1]):
            logits += wl.dot(x[m, k], w[n, k], k)
        shifted = logits - wl.max(logits, n)
        logp = shifted - wl.log(wl.sum(wl.exp(shifted), n))
        loss[m] = -wl.take(logp, n, labels[m])


def cross_entropy_case(rows, classes, size):
    x, w = normal(rows, size, dtype=BF16), normal(classes, size, dtype=BF16)
    logits, labels = wide(x) @ wide(w).T, integers(classes, rows)
    right = np.logaddexp.reduce(logits, 1) - logits[np.arange(rows), labels]
    return Case(linear_cross_entropy, (x, w, labels, np.zeros(rows, np.float32)), {3: right})


def test_a_linear_layer_and_its_cross_entropy_compute_each_logit_once():
    case = cross_entropy_case(70, 1100, 80)
    program = chosen(case.kernel, *case.arguments, schedule=S.split(n=2))
    assert len(program.body.find(ops.Dot)) == 1
    assert all(constant_of(x.shape[0]) == 2 for x in program.body.find(ops.Temporary))
    run(case, program)


def test_a_linear_layer_and_its_cross_entropy_spill_nothing():
    x, w = wl.spec((8192, 4096), wl.bfloat16), wl.spec((128256, 4096), wl.bfloat16)
    rows = wl.spec((8192,), wl.int64), wl.spec((8192,), wl.float32)
    assert linear_cross_entropy.compile(x, w, *rows, target="sm_90a").resources.spill_bytes == 0


@pytest.mark.gpu
def test_on_the_gpu():
    cases = [attention(divide_first, mask, keys=1000) for mask in MASKS]
    cases += [statistics_case(1_000_003), cross_entropy_case(300, 50_257, 768)]
    for case in cases:
        case.check(lambda arguments, case=case: case.kernel(*arguments))
