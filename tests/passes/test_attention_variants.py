"""Masks leave the main loop, and scales fold into exponents, without a change in the results."""

import itertools

import numpy as np
import pytest

import warploom as wl
from warploom import emulator, passes
from warploom.ir import ops
from warploom.targets import get_target

from .attention_variants import SCORES, backward, expected, forward
from .harness import Case, integers, normal, stages, wide

SMALL = wl.Schedule().tile(m=64, n=32)
MOST, LEAST = 2**63 - 1, -(2**63)


def attention(score, queries=100, keys=230, w=110):
    q, (k, v) = normal(1, queries, 16, dtype=np.float16), normal(2, 1, keys, 16, dtype=np.float16)
    inputs = q, k, v, normal(queries, keys), normal(max(queries, keys)) / 8
    right = expected(*inputs, 0.25, w, score)
    return Case(forward, (*inputs, np.zeros_like(q), 0.25, w, score), {5: right}, tolerance=2e-3)


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.sampled
def test_a_variant_is_right(name):
    case = attention(SCORES[name], queries=230, w=130)
    program = stages(forward, *case.arguments, schedule=SMALL)["unroll"]
    case.check(lambda arguments: emulator.run(program, arguments[:-1]))


@pytest.mark.parametrize(
    ("name", "target"),
    [("sinks", "sm_90a"), ("bias vector", "sm_90a"), ("window by abs", "sm_80")],
)
def test_a_variant_is_right_after_every_pass(name, target):
    attention(SCORES[name]).check_every_stage(SMALL, target)


def test_the_backward_pass_is_right_after_every_pass():
    q, k, v, do = normal(4, 1, 200, 16, dtype=np.float16)
    s = np.where(np.tri(200, dtype=bool), wide(q) @ wide(k).mT * 0.25, -np.inf)
    lse = np.log(np.exp(s).sum(-1))
    p, dp = np.exp(s - lse[..., None]), wide(do) @ wide(v).mT
    delta = (p * dp).sum(-1)
    right = {6: (p * (dp - delta[..., None])).mT @ wide(q) * 0.25, 7: p.mT @ wide(do)}
    rows = lse.astype(np.float32), delta.astype(np.float32)
    arguments = q, k, v, do, *rows, np.zeros_like(k), np.zeros_like(v), 0.25
    case = Case(backward, arguments, right, tolerance=2e-3)
    case.check_every_stage(wl.Schedule().tile(m=32, n=64), "sm_90a")


@wl.kernel
def masked_sums(a: wl.Tensor, b: wl.Tensor, y: wl.Tensor, u: int, w: int, mask: wl.Const):
    d = wl.whole(a.shape[1])
    for m in wl.parallel(a.shape[0]):
        total = 0.0
        for n in wl.serial((3, b.shape[0])):
            visible = mask(wl.index(m), wl.index(n), u, w, wl.minimum)
            total += wl.sum(wl.where(visible, wl.dot(a[m, d], b[n, d], d), 0.0), n)
        y[m] = total


MASKS = {
    "band": lambda i, j, u, w, _: (i - j < u) & (j - i <= w),
    "shifted band": lambda i, j, u, w, _: abs(i + u - j) <= w,
    "outside a band": lambda i, j, u, w, _: abs(i - j) > w,
    "two pieces": lambda i, j, u, w, _: (j < u) | ~(j <= i + w),
    "nested": lambda i, j, u, w, _: ((j >= u) & (j < i)) | ((j >= i - 9) & (j < w)),
    "strides": lambda i, j, u, w, _: (3 * j > i + u) & (2 * j <= 5 * i + w),
    "minimum": lambda i, j, u, w, minimum: (minimum(i + u, w) < j) | (j < minimum(i, u)),
    "irregular part": lambda i, j, u, w, _: ((j > u) & (j % 3 > 0)) | (j > i + w),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.sampled
def test_a_split_loop_hides_just_what_its_mask_does(name):
    a, b = (integers(3, length, 16).astype(np.float16) + 1 for length in (128, 250))
    y, (i, j) = np.zeros(128, np.float32), np.ogrid[:128, :250]
    found = stages(masked_sums, a, b, y, 0, 0, MASKS[name], schedule=SMALL)
    numbers = [LEAST, -70, 0, 35, 99, 131, 2**61, MOST - 100]
    for u, w in itertools.product(numbers, numbers):
        visible = MASKS[name](i, j, u, w, np.minimum) & (j >= 3)
        for stage in ["pipeline", "unroll"][: 1 + (u == w)]:
            emulator.run(found[stage], [a, b, y, u, w])
            np.testing.assert_array_equal(y, (wide(a) @ wide(b).T * visible).sum(1), f"{u}, {w}")


def remarks(score, topic="mask"):
    case, found = attention(score, queries=230), []
    program = stages(forward, *case.arguments, schedule=SMALL)["tile"]
    passes.run(program, passes.Context(get_target("sm_90a"), on_remark=found.append), passes.LOWER)
    return {remark.text for remark in found if remark.topic == topic}


def test_a_mask_that_stays_is_explained():
    assert not remarks(SCORES["sinks"])
    (text,) = remarks(lambda s, x: x.where(x.j // 8 <= x.i // 8, s, -np.inf))
    assert "stays in the main loop, as it is not an inequality between sums of positions" in text
    (text,) = remarks(lambda s, x: x.where(abs(x.i - x.j) < 9, s, -1e9))
    assert "leave no tile whole" in text


def test_a_fold_that_is_declined_is_explained():
    assert not remarks(SCORES["divided"], "fold")
    (text,) = remarks(SCORES["bias vector"], "fold")
    assert "too few of a thread's elements share each shift" in text
    (text,) = remarks(lambda s, x: s / x.query(), "fold")
    assert "divides by a vector" in text


@wl.kernel
def of_a_product(a: wl.Tensor, b: wl.Tensor, r: wl.Tensor, y: wl.Tensor, c: float, form: wl.Const):
    d, n = wl.whole(a.shape[1]), wl.whole(b.shape[0])
    for m in wl.parallel(a.shape[0]):
        y[m, n] = form(wl.dot(a[m, d], b[n, d], d), r[m], c, lambda x: wl.max(x, n), wl.exp)


def compare(form, scales, rows, **tolerances):
    """Check the last stage against NumPy's float32, and give that stage."""
    a, b = np.eye(64, dtype=np.float16), normal(64, 64, dtype=np.float16)
    b[7, :32], y = 0, np.zeros((64, 64), np.float32)
    rows = np.resize(np.float32(rows), 64)
    program = stages(of_a_product, a, b, rows, y, 1.0, form, schedule=wl.Schedule().tile(m=64))[
        "unroll"
    ]
    for c in scales:
        emulator.run(program, [a, b, rows, y, c])
        with np.errstate(all="ignore"):
            s = b.T.astype(np.float32)
            right = form(s, rows[:, None], np.float32(c), lambda x: x.max(1, keepdims=True), np.exp)
        np.testing.assert_allclose(y, np.broadcast_to(right, y.shape), **tolerances, err_msg=str(c))
    return program


ANY_SCALE = [0.3, -2.5, 60.0, 1e9, 1e36, 3e38, 1e-30, 1e-42, 0.0, np.inf, -np.inf, np.nan]
WEIGHTS = {
    "divided": lambda s, r, c, top, exp: exp(s / c - top(s / c)),
    "divided last": lambda s, r, c, top, exp: exp((s - top(s)) / c),
    "both sides": lambda s, r, c, top, exp: exp((s * c - top(s * c)) * c),
    "last": lambda s, r, c, top, exp: exp((s - top(s)) * c),
    "rows": lambda s, r, c, top, exp: exp(r * (s * c) - top(r * (s * c))),
    "negated": lambda s, r, c, top, exp: exp(-(top(s * c) - s * c)),
    "added": lambda s, r, c, top, exp: exp(-top(s * c) + s * c),
    "two shifts": lambda s, r, c, top, exp: exp(s * c - top(s * c) - 1.5),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_folded_exponent_is_right_for_any_scale(name):
    rows = [1.5] * 40 + ANY_SCALE
    program = compare(WEIGHTS[name], ANY_SCALE, rows, rtol=2.0**-14, atol=1e-30)
    weights = [op for op in program.body.find(ops.Apply) if op.function == "exp2"]
    assert {op.arguments[0].op.function for op in weights} == {"fma"}


def test_the_maximum_of_a_chain_of_products_is_exact():
    compare(lambda s, r, c, top, _: top(s * c * c * r), ANY_SCALE, [1.5] * 40 + ANY_SCALE, rtol=0)


def test_a_division_by_any_scalar_is_within_two_places():
    compare(lambda s, r, c, *_: s * r / c, ANY_SCALE, [1, 1e-40, 1e37], rtol=2.0**-22, atol=3e-45)


@wl.kernel
def distances(y: wl.Tensor, start: int):
    for m, n in wl.parallel(*y.shape):
        y[m, n] = abs(wl.index(m) * 3 - wl.index(n) - start % 2**40).astype(wl.float32)


def test_positions_become_floats_as_a_conversion_rounds_them():
    y, (i, j) = np.zeros((32, 64), np.float32), np.ogrid[:32, :64]
    schedule = wl.Schedule().tile(m=32, n=64).warps(1)
    program = stages(distances, y, 0, schedule=schedule)["unroll"]
    casts = [x for x in program.body.find(ops.Apply) if x.function == "cast" and x.result.axes]
    assert all(x.arguments[0].dtype.bits == 32 for x in casts if x.result.dtype.is_float)
    for start in 0, 40, 2**22 + 1, 2**24 + 3, 2**26 + 2**21 + 1, 2**39 + 2**15:
        emulator.run(program, [y, start])
        np.testing.assert_array_equal(y, abs(i * 3 - j - start).astype(np.float32))


@wl.kernel
def running(x: wl.Tensor, y: wl.Tensor, update: wl.Const):
    for m in wl.parallel(x.shape[0]):
        total = 3.0
        for n in wl.serial(x.shape[1]):
            total = update(total, wl.sum(x[m, n], n), wl.exp(wl.max(x[m, n] * 0, n)))
        y[m] = total


@pytest.mark.parametrize(
    ("update", "is_linear"),
    [
        (lambda total, part, one: one * total + part * (2 * one), True),
        (lambda total, part, one: (total - part) / one, True),
        (lambda total, part, one: total * one + part + 1, False),
        (lambda total, part, one: total * one + part * part, False),
    ],
)
def test_lanes_meet_after_the_loop_if_the_update_is_linear(update, is_linear):
    x, y, right = normal(4, 96), np.zeros(4, np.float32), 3.0
    for part in x.reshape(4, 3, 32).sum(-1).T:
        right = update(right, part, 1)
    found = stages(running, x, y, update, schedule=wl.Schedule().tile(m=4, n=32).warps(1))
    emulator.run(found["unroll"], [x, y])
    np.testing.assert_allclose(y, right, rtol=1e-5)
    before, after = (
        sum(len(loop.body.find(ops.Shuffle)) for loop in found[stage].body.find(ops.For))
        for stage in ("lower-to-threads", "defer-shuffles")
    )
    assert (after < before) == is_linear
