"""Any loop that is an associative reduction can be shared among blocks, and no other."""

import functools
import math

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.errors import ScheduleError
from warploom.ir import ops
from warploom.passes.analysis.loop_info import outer_loops

from .harness import BF16, Case, chosen, integers, normal, stages, wide

S = wl.Schedule()
INF, LOG2E, LOWEST = math.inf, math.log2(math.e), float(np.finfo(np.float32).min)


def inside(s, top, c, n):
    new = wl.maximum(top, wl.max(s * c, n))
    return new, wl.exp(top - new), wl.exp(s * c - new)


def outside(s, top, c, n):
    new = wl.maximum(wl.max(s, n), top)
    return new, wl.exp2((top - new) * (c * LOG2E)), wl.exp2((s - new) * c * LOG2E)


def each_side(s, top, c, n):
    new = wl.maximum(top, wl.max(s, n))
    return new, wl.exp(top * c - new * c), wl.exp(s * c - c * new)


def two_bases(s, top, c, n):
    new = wl.maximum(top, wl.max(s, n) * c)
    return new, wl.exp(top - new), wl.exp2((s * c - new) * LOG2E)


def divided(s, top, c, n):
    new = wl.maximum(top, wl.max(s, n))
    return new, wl.exp((top - new) / (1 / c)), wl.exp((s - new) / (1 / c))


def negated(s, top, c, n):
    new = wl.maximum(top, wl.max(s * c, n))
    return new, 1 / wl.exp(-top + new), wl.exp(-(new - s * c))


def guarded(s, top, c, n):
    new = wl.maximum(top, wl.max(s * c, n))
    shrink = wl.where(top == -INF, 0.0, wl.exp(top - new))
    return new, shrink, wl.exp(s * c - wl.where(new > -INF, new, 0.0))


def from_the_tiles_own_maximum(s, top, c, n):
    own = wl.max(s * c, n)
    new = wl.maximum(top, own)
    return new, wl.exp(top - new), wl.exp(s * c - own) * wl.exp(own - new)


def by_choice(s, top, c, n):
    own = wl.max(s * c, n)
    new = wl.where(own > top, own, top)
    return new, wl.exp(top - new), wl.exp(s * c - new)


@wl.kernel
def moments(x: wl.Tensor, v: wl.Tensor, out: wl.Tensor, c: float, step: wl.Const, start: wl.Const):
    """The variance of `v` under a causal softmax. Late shares see nothing but -inf."""
    for m in wl.parallel(x.shape[0]):
        top, total, first, second = wl.full(m, start), 0.0, 0.0, 0.0
        for n in wl.serial(x.shape[1]):
            top, shrink, p = step(wl.where(n <= 9 * m, x[m, n], -INF), top, c, n)
            total = total * shrink + wl.sum(p, n)
            first = wl.sum(v[n] * p, n) + shrink * first
            second = second * shrink - wl.dot(p, -v[n] * v[n], n)
        out[m] = second / total - first * first / (total * total)


def moments_case(step, start):
    x, v = 4 * normal(12, 100), normal(100)
    p = np.exp(1.5 * wide(x)) * (np.arange(100) <= 9 * np.arange(12)[:, None])
    p /= p.sum(1, keepdims=True)
    arguments = x, v, np.zeros(12, np.float32), 1.5, step, start
    return Case(moments, arguments, {2: p @ wide(v) ** 2 - (p @ v) ** 2})


STEPS = inside, outside, each_side, two_bases, divided, negated, guarded, by_choice


@pytest.mark.parametrize("start", [-INF, LOWEST])
@pytest.mark.parametrize("step", [*STEPS, from_the_tiles_own_maximum])
def test_an_online_softmax_splits_however_it_is_written(step, start):
    case = moments_case(step, start)
    program = chosen(moments, *case.arguments, schedule=S.tile(n=16).split(n=9))
    assert len(outer_loops(program)) == 2
    case.check(lambda arguments: emulator.run(program, arguments[:4]))


@wl.kernel
def two_products(a: wl.Tensor, b: wl.Tensor, u: wl.Tensor, c: wl.Tensor, depth: wl.Const):
    for m, n in wl.parallel(*c.shape):
        first, second = wl.zeros((m, n)), wl.zeros((m, n))
        for k in wl.serial(depth):
            first += wl.dot(a[m, k], b[k, n], k)
        for r in wl.serial(u.shape[0]):
            second += wl.dot(u[r, m], u[r, n], r)
        c[m, n] = first * second


@pytest.mark.parametrize(("depth", "schedule"), [(32768, S), (256, S.split(k=2))])
def test_a_sum_that_another_loop_follows_is_split(depth, schedule):
    shapes = (128, depth), (depth, 128), (16, 128), (128, 128)
    specs = [wl.spec(shape, wl.bfloat16) for shape in shapes]
    program = stages(two_products, *specs, depth, schedule=schedule)["unroll"]
    assert len(program.body.find(ops.Launch)) == 2


def stale(s, top, c, n):
    new = wl.maximum(top, wl.max(s, n))
    return new, wl.exp(top - new), wl.exp(s - top)


def another_rate(s, top, c, n):
    new = wl.maximum(top, wl.max(s, n))
    return new, wl.exp(top - new), wl.exp2(s - new)


def moving_rate(s, top, c, n):
    new, rate = wl.maximum(top, wl.max(s, n)), wl.min(wl.abs(s), n)
    return new, wl.exp((top - new) * rate), wl.exp((s - new) * rate)


def decaying(s, top, c, n):
    new = wl.maximum(top, wl.max(s, n))
    return new, wl.exp(top - new - c), wl.exp(s - new)


def inseparable(s, top, c, n):
    new = wl.maximum(top, wl.max(s, n))
    return new, wl.exp(top - new), wl.exp(s - new) + wl.tanh(s - new)


def sparing_the_first(s, top, c, n):
    return wl.maximum(top, wl.max(s, n)), 1.0, wl.where(top == -INF, 0.0, s)


@pytest.mark.parametrize(
    "step", [stale, another_rate, moving_rate, decaying, inseparable, sparing_the_first]
)
def test_a_loop_that_only_looks_like_one_is_not_split(step):
    with pytest.raises(ScheduleError, match=r"cannot be shared(.|\n)*total is no sum"):
        chosen(moments, *moments_case(step, 0.0).arguments, schedule=S.split(n=2))


@wl.kernel
def extremes(x: wl.Tensor, values: wl.Tensor, places: wl.Tensor, wins: wl.Const):
    for m in wl.parallel(x.shape[0]):
        best, at = wl.full(m, -INF), wl.full(m, -1, wl.int64)
        low, count = wl.full(m, 1.0), wl.full(m, 7, wl.int64)
        for n in wl.serial(x.shape[1]):
            top, place = wl.max(x[m, n], n), wl.argmax(x[m, n], n)
            at, best = wl.where(wins(top, best, place, at), place, at), wl.maximum(best, top)
            low, count = wl.minimum(low, wl.min(x[m, n], n)), count + wl.sum(x[m, n] > 2, n)
        values[m, 0], values[m, 1], places[m, 0], places[m, 1] = best, low, at, count


def extremes_case(wins):
    x = integers(9, 5, 300).astype(np.float32)
    arguments = x, np.zeros((5, 2), np.float32), np.zeros((5, 2), np.int64), wins
    values, places = [x.max(1), x.min(1)], [x.argmax(1), 7 + (x > 2).sum(1)]
    return Case(
        extremes, arguments, {1: np.transpose(values), 2: np.transpose(places)}, tolerance=0
    )


def greater(top, best, place, at):
    return top > best


def greater_or_earlier(top, best, place, at):
    return (top > best) | ((top == best) & (place < at))


@pytest.mark.parametrize(
    ("wins", "schedule"),
    [(greater, S.split(n=3)), (greater_or_earlier, S.split(n=17)), (greater, S.stream_k())],
)
def test_the_first_greatest_element_stays_the_first(wins, schedule):
    case = extremes_case(wins)
    program = stages(extremes, *case.arguments, schedule=schedule.tile(m=2, n=8))["unroll"]
    case.check(lambda arguments: emulator.run(program, arguments[:3]))


@wl.kernel
def other_folds(x: wl.Tensor, out: wl.Tensor):
    for m in wl.parallel(x.shape[0]):
        seen, bits, sign = wl.full(m, False), wl.full(m, 5, wl.int64), wl.full(m, -1, wl.int64)
        for n in wl.serial(x.shape[1]):
            odd = wl.sum(x[m, n], n) & 1
            seen, bits, sign = seen | wl.max(x[m, n] == 0, n), bits ^ odd, sign * (1 - 2 * odd)
        out[m] = sign * (bits + 8 * seen)


def test_products_and_bitwise_folds_split():
    x = integers(60, 6, 40)
    right = (2 * (x.sum(1) % 2) - 1) * ((5 ^ x.sum(1) % 2) + 8 * (x == 0).any(1))
    case = Case(other_folds, (x, np.zeros(6, np.int64)), {1: right}, tolerance=0)
    program = stages(other_folds, *case.arguments, schedule=S.tile(n=8).split(n=3))["unroll"]
    case.check(lambda arguments: emulator.run(program, arguments))


def test_a_choice_that_an_empty_share_would_win_is_not_split():
    case = extremes_case(lambda top, best, place, at: top >= best)
    with pytest.raises(ScheduleError, match="at is no sum"):
        chosen(extremes, *case.arguments, schedule=S.split(n=2))


def compose(first, second):
    """Maps `x -> a * x + b` of integers, which do not commute."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@wl.kernel
def composed(a: wl.Tensor, b: wl.Tensor, out: wl.Tensor, backwards: bool):
    for m in wl.parallel(a.shape[0]):
        scale, value = wl.full(m, 1, wl.int32), wl.full(m, 5, wl.int32)
        for n in reversed(wl.serial(a.shape[1])) if backwards else wl.serial(a.shape[1]):
            own = wl.reduce(compose, (a[m, n], b[m, n]), n, (1, 0))
            pair = (own, (scale, value)) if backwards else ((scale, value), own)
            scale, value = compose(*pair)
        out[m] = value


def composed_case(backwards):
    a, b = 2 * integers(9, 3, 150) + 1, integers(99, 3, 150)
    steps, first = [*zip(a.T, b.T, strict=True)], [(np.ones(3, np.int32), np.full(3, 5, np.int32))]
    _, right = functools.reduce(compose, steps + first if backwards else first + steps)
    return Case(composed, (a, b, np.zeros(3, np.int32), backwards), {2: right}, tolerance=0)


def test_stream_k_refuses_to_turn_a_loop_whose_order_counts():
    with pytest.raises(ScheduleError, match="reversed loop depends on its order"):
        chosen(composed, *composed_case(True).arguments, schedule=S.stream_k())


@pytest.mark.parametrize(
    ("schedule", "backwards"), [(S.split(n=6), False), (S.split(n=6), True), (S.stream_k(), False)]
)
def test_the_authors_combiner_merges_the_shares_in_order(schedule, backwards):
    case = composed_case(backwards)
    program = stages(composed, *case.arguments, schedule=schedule.tile(m=2, n=8))["unroll"]
    assert program.body.find(ops.Temporary)
    case.check(lambda arguments: emulator.run(program, arguments[:3]))


@wl.kernel
def decode(q: wl.Tensor, k: wl.Tensor, v: wl.Tensor, lengths: wl.Tensor, out: wl.Tensor):
    """Each sequence has its own length, and starts with a sink whose score is 1."""
    g, d, e = wl.whole(q.shape[1]), wl.whole(q.shape[2]), wl.whole(v.shape[2])
    for b in wl.grid(q.shape[0]):
        top, total, acc = 1.0, 1.0, 0.0
        for n in wl.serial(lengths[b]):
            top, shrink, p = inside(wl.dot(q[b, g, d], k[b, n, d], d), top, 0.25, n)
            total = total * shrink + wl.sum(p, n)
            acc = acc * shrink + wl.dot(p.astype(v.dtype), v[b, n, e], n)
        out[b, g, e] = acc / total


def decode_case(*lengths):
    batch, keys = len(lengths), max(lengths) + 30
    q, (k, v) = normal(batch, 4, 32, dtype=BF16), normal(2, batch, keys, 32, dtype=BF16)
    beyond = np.arange(keys) >= np.c_[list(lengths)]
    p = np.exp(wide(q) @ wide(k).mT / 4) * ~beyond[:, None]
    right = p @ wide(v) / (p.sum(-1, keepdims=True) + math.e)
    k[beyond], v[beyond] = np.nan, np.nan
    arguments = q, k, v, np.int32(lengths), np.zeros(q.shape, np.float32)
    return Case(decode, arguments, {4: right}, tolerance=4e-3)


@pytest.mark.parametrize("schedule", [S.split(n=3), S.stream_k()], ids=["split", "stream-K"])
def test_uneven_lengths_are_shared_and_keep_tma(schedule):
    case = decode_case(200, 0, 5)
    found = stages(decode, *case.arguments, schedule=schedule.tile(n=32))
    assert [op.engine for op in found["pipeline"].body.find(ops.Pipeline)].count("tma") == 3
    case.check(lambda arguments: emulator.run(found["unroll"], arguments))


@pytest.mark.parametrize(("batch", "is_split"), [(8, True), (8192, False)])
def test_by_default_a_loop_is_split_where_the_blocks_are_few(batch, is_split):
    q, keys = wl.spec((batch, 4, 128), BF16), wl.spec((batch, 32768, 128), BF16)
    program = chosen(decode, q, keys, keys, wl.spec((batch,), np.int32), q)
    assert len(outer_loops(program)) == 1 + is_split


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", [S, S.split(n=7), S.stream_k()])
def test_shares_merge_alike_in_every_run(schedule):
    cases = decode_case(9000, 0, 5, 700), moments_case(inside, -INF)
    for case in *cases, extremes_case(greater), composed_case(False):
        kernel, runs = case.kernel.with_schedule(schedule), []

        def run(arguments, kernel=kernel, runs=runs):
            kernel(*arguments)
            runs.append([x.tobytes() for x in arguments if isinstance(x, np.ndarray)])

        for _ in range(3):
            case.check(run)
        assert runs[0] == runs[1] == runs[2]


@wl.kernel
def normalised_columns(w: wl.Tensor, y: wl.Tensor) -> None:
    d = wl.whole(w.shape[1])
    for _ in wl.grid(1):
        total = wl.zeros(d)
        for v in wl.serial(w.shape[0]):
            total += wl.sum(w[v, d], v)
        y[d] = total - wl.max(total, d)


def test_parts_too_many_for_one_block_are_merged_in_a_loop_of_their_own():
    w, y = np.arange(70 * 1024, dtype=np.float32).reshape(70, 1024) % 11, np.zeros(1024, np.float32)
    built = normalised_columns.with_schedule(S.split(v=64)).compile(w, y, target="sm_90a")
    built.emulate(w, y)
    assert len(built.launches) == 3
    assert (y == w.sum(0) - w.sum(0).max()).all()
