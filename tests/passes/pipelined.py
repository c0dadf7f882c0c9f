"""Loops of several dots, loads and stores, as their authors would write them for the pipeliner."""

import numpy as np

import warploom as wl

from .cases import softmaxed
from .harness import BF16, DEFAULT, Case, integers, normal, wide

T, S = wl.Tensor, DEFAULT
TWO_GROUPS = S.tile(m=128, n=64).warps(8)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def weights(s, n, top, total):
    new_top = wl.maximum(top, wl.max(s, n))
    p, shrink = wl.exp(s - new_top), wl.exp(top - new_top)
    return p, shrink, new_top, total * shrink + wl.sum(p, n)


def heads(*shapes):
    """Inputs that differ, and whose scores stay small."""
    drawn = (normal(n + 1, *shape)[n] / 2 for n, shape in enumerate(shapes))
    return [x.astype(BF16) for x in drawn]


@wl.kernel
def rotary_attention(q: T, k: T, q_turned: T, k_turned: T, v: T, out: T):
    d, r, e = wl.whole(q.shape[1]), wl.whole(q_turned.shape[1]), wl.whole(v.shape[1])
    for m in wl.parallel(q.shape[0]):
        top, total, acc = wl.full(m, -wl.inf, wl.float32), wl.zeros(m), wl.zeros((m, e))
        for n in wl.serial(k.shape[0]):
            s = wl.dot(q[m, d], k[n, d], d) + wl.dot(q_turned[m, r], k_turned[n, r], r)
            p, shrink, top, total = weights(s, n, top, total)
            acc = acc * shrink + wl.dot(p.astype(v.dtype), v[n, e], n)
        out[m, e] = acc / total


@case
def two_dots_for_the_scores():
    q, k, q2, k2, v = inputs = heads((150, 64), (200, 64), (150, 32), (200, 32), (200, 64))
    right = softmaxed(wide(q) @ wide(k).T + wide(q2) @ wide(k2).T) @ wide(v)
    arguments = *inputs, np.zeros(right.shape, np.float32)
    schedules = TWO_GROUPS, TWO_GROUPS.stages(1), S
    return Case(rotary_attention, arguments, {5: right}, schedules, 1e-2, {"pipeline": "(take)"})


@wl.kernel
def differential_attention(q1: T, k1: T, v1: T, q2: T, k2: T, v2: T, out: T):
    d = wl.whole(q1.shape[1])
    for m in wl.parallel(q1.shape[0]):
        top1, total1, acc1 = wl.full(m, -wl.inf, wl.float32), wl.zeros(m), wl.zeros((m, d))
        top2, total2, acc2 = top1, total1, acc1
        for n in wl.serial(k1.shape[0]):
            p, shrink, top1, total1 = weights(wl.dot(q1[m, d], k1[n, d], d), n, top1, total1)
            acc1 = acc1 * shrink + wl.dot(p.astype(v1.dtype), v1[n, d], n)
            p, shrink, top2, total2 = weights(wl.dot(q2[m, d], k2[n, d], d), n, top2, total2)
            acc2 = acc2 * shrink + wl.dot(p.astype(v2.dtype), v2[n, d], n)
        out[m, d] = acc1 / total1 - acc2 / total2


@case
def two_chains_of_dots():
    """With one slot, holding the first values would stop the loader before the second keys."""
    inputs = heads(*[(130, 64), (200, 64), (200, 64)] * 2)
    q1, k1, v1, q2, k2, v2 = map(wide, inputs)
    right = softmaxed(q1 @ k1.T) @ v1 - softmaxed(q2 @ k2.T) @ v2
    arguments = *inputs, np.zeros(right.shape, np.float32)
    schedules, has = (TWO_GROUPS, TWO_GROUPS.stages(1)), {"pipeline": "(take)"}
    return Case(differential_attention, arguments, {6: right}, schedules, 1e-2, has)


@wl.kernel
def keys_as_values(q: T, k: T, out: T):
    """It also divides in every iteration, so there is work on the last dot's result."""
    d = wl.whole(q.shape[1])
    for m in wl.parallel(q.shape[0]):
        top, total, acc = wl.full(m, -wl.inf, wl.float32), wl.zeros(m), wl.zeros((m, d))
        for n in wl.serial(k.shape[0]):
            before = total
            p, shrink, top, total = weights(wl.dot(q[m, d], k[n, d], d), n, top, total)
            acc = (acc * (before * shrink) + wl.dot(p.astype(k.dtype), k[n, d], n)) / total
        out[m, d] = acc


@case
def one_slot_in_two_stages():
    q, k = inputs = heads((260, 64), (300, 64))
    right = softmaxed(wide(q) @ wide(k).T) @ wide(k)
    arguments = *inputs, np.zeros(right.shape, np.float32)
    schedules = TWO_GROUPS.stages(3).persistent(), TWO_GROUPS.stages(2), S.tile(m=64).teams(2)
    return Case(keys_as_values, arguments, {2: right}, schedules, 1e-2, {"pipeline": "oldest("})


@case
def rows_that_end_within_a_panel():
    q, k = inputs = heads((140, 104), (150, 104))
    right = softmaxed(wide(q) @ wide(k).T) @ wide(k)
    arguments, has = (*inputs, np.zeros(right.shape, np.float32)), {"pipeline": "112], swizzle=128"}
    return Case(keys_as_values, arguments, {2: right}, (S.tile(m=64).cluster(m=2),), 1e-2, has)


@wl.kernel
def biased_attention(q: T, k: T, v: T, pairs: T, keys: T, out: T, length: int):
    d = wl.whole(q.shape[1])
    for m in wl.parallel(q.shape[0]):
        top, total, acc = wl.full(m, -wl.inf, wl.float32), wl.zeros(m), wl.zeros((m, d))
        for n in wl.serial(length):
            s = wl.dot(q[m, d], k[n, d], d) + pairs[m, n] + keys[n]
            p, shrink, top, total = weights(s, n, top, total)
            acc = acc * shrink + wl.dot(p.astype(v.dtype), v[n, d], n)
        out[m, d] = acc / total


@case
def biases_through_shared_memory():
    """What lies beyond the loop's end is NaN, and TMA fetches it."""
    q, k, v, pairs = inputs = heads((150, 64), (208, 64), (208, 64), (150, 208))
    keys, length = normal(208), 170
    s = wide(q) @ wide(k).T + wide(pairs) + keys
    right = softmaxed(s[:, :length]) @ wide(v)[:length]
    k[length:] = v[length:] = pairs[:, length:] = keys[length:] = np.nan
    arguments = *inputs, keys, np.zeros(right.shape, np.float32), length
    schedules, has = (TWO_GROUPS, TWO_GROUPS.cluster(m=2)), {"pipeline": "copy_in(%keys"}
    return Case(biased_attention, arguments, {5: right}, schedules, 1e-2, has)


@wl.kernel
def attention_backward(q: T, k: T, v: T, given: T, lse: T, delta: T, dq: T, dk: T, dv: T):
    d, length = wl.whole(q.shape[1]), q.shape[0]
    dq_sum = wl.temporary(q.shape, wl.float32, fill=0)
    for n in wl.parallel(length):
        dk_sum, dv_sum = wl.zeros((n, d)), wl.zeros((n, d))
        for m in wl.serial((n.start, length)):
            s = wl.dot(k[n, d], q[m, d], d)
            p = wl.where(wl.index(n) <= wl.index(m), wl.exp(s - lse[m]), 0.0)
            dv_sum += wl.dot(p.astype(q.dtype), given[m, d], m)
            ds = (p * (wl.dot(v[n, d], given[m, d], d) - delta[m])).astype(q.dtype)
            dk_sum += wl.dot(ds, q[m, d], m)
            wl.atomic_add(dq_sum, (m, d), wl.dot(ds, k[n, d], n))
        dk[n, d], dv[n, d] = dk_sum, dv_sum
    for i in wl.parallel(length):
        dq[i, d] = dq_sum[i, d]


@case
def additions_by_a_store_role():
    inputs = heads(*[(300, 64)] * 4)
    q, k, v, given = map(wide, inputs)
    lse, delta = normal(2, 300) + 3
    p = np.tril(np.exp(q @ k.T - lse[:, None]))
    ds = p * (given @ v.T - delta[:, None])
    arguments = *inputs, lse, delta, *np.zeros((3, 300, 64), np.float32)
    eight, four = S.tile(n=128, m=64).warps(8), S.tile(n=64, m=64).warps(4)
    schedules = eight.tile(m=128), eight.tile(m=128).persistent(), four, eight.stages(1), S
    right, has = {6: ds @ k, 7: ds.T @ q, 8: p.T @ given}, {"pipeline": "role(store)"}
    return Case(attention_backward, arguments, right, schedules, 1e-2, has)


@wl.kernel
def summed_by_atomics(a: T, b: T, c: T, rows: int):
    for m, n, part in wl.parallel(rows, c.shape[1], a.shape[0]):
        acc = wl.zeros((part, m, n))
        for k in wl.serial(a.shape[2]):
            acc += wl.dot(a[part, m, k], b[part, k, n], k)
        wl.atomic_add(c, (m, n), wl.sum(acc, part))


@case
def additions_after_a_loop():
    """The last rows lie inside the tensor, and must not be added to."""
    (a, b), c = heads((3, 200, 128), (3, 128, 144)), normal(200, 144)
    right = wide(c)
    right[:150] += (wide(a) @ wide(b)).sum(0)[:150]
    small = S.tile(part=1, m=64, n=64, k=64)
    schedules = small, small.teams(2), small.tile(m=128).persistent(dynamic=True)
    return Case(
        summed_by_atomics, (a, b, c, 150), {2: right}, schedules, has={"pipeline": "add=true"}
    )


@wl.kernel
def outer_products(a: T, b: T, c: T, total: T):
    d = wl.whole(a.shape[1])
    for m in wl.parallel(a.shape[0]):
        for n in wl.serial(b.shape[0]):
            product = wl.dot(a[m, d], b[n, d], d)
            c[m, n] = product
            wl.atomic_add(total, (m, n), product)


@case
def two_outputs_within_a_loop():
    a, b = heads((330, 64), (208, 64))
    right, first = wide(a) @ wide(b).T, normal(330, 208)
    arguments = a, b, np.zeros(right.shape, BF16), first
    small = S.tile(m=64, n=64)
    schedules = TWO_GROUPS.persistent(), small, small.teams(2), small.persistent(dynamic=True)
    has = {"pipeline": "copy_out_slot(%c"}
    return Case(outer_products, arguments, {2: right, 3: first + right}, schedules, 1e-2, has)


@wl.kernel
def block_scaled(a: T, b: T, row_scales: T, column_scales: T, c: T):
    k = wl.whole(128)
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n))
        for block in range(row_scales.shape[1]):
            product = wl.dot(a[m, 128 * block + k], b[n, 128 * block + k], k)
            acc += product.astype(wl.float32) * row_scales[m, block] * column_scales[block, n]
        c[m, n] = acc


@case
def scales_beside_the_operands():
    a, b = (integers(100, rows, 384, dtype=np.int8) - 50 for rows in (130, 144))
    rows, columns = normal(130, 3), normal(3, 144)
    right = (wide(a) * rows.repeat(128, 1)) @ (wide(b).T * columns.repeat(128, 0))
    arguments = a, b, rows, columns, np.zeros(right.shape, np.float32)
    has = {"pipeline": "copy_in(%column_scales"}
    return Case(block_scaled, arguments, {4: right}, (S.tile(m=128, n=128), S), has=has)


@wl.kernel
def latent_attention(q: T, cache: T, out: T, length: int, first: wl.Const):
    """The values are some of the columns of the keys."""
    d, e = wl.whole(q.shape[2]), wl.whole(out.shape[2])
    for b, h in wl.parallel(q.shape[0], q.shape[1]):
        top, total, acc = (
            wl.full((b, h), -wl.inf, wl.float32),
            wl.zeros((b, h)),
            wl.zeros((b, h, e)),
        )
        for n in wl.serial(length):
            s = wl.dot(q[b, h, d], cache[b, n, d], d) / 4
            p, shrink, top, total = weights(s, n, top, total)
            acc = acc * shrink + wl.dot(p.astype(cache.dtype), cache[b, n, e + first], n)
        out[b, h, e] = acc / total


def _latent(keys, first, values, schedules, has):
    (q, cache), length = heads((1, 70, keys), (1, 160, keys)), 150
    rows = wide(cache)[0, :length]
    right = softmaxed(wide(q) @ rows.T / 4) @ rows[:, first : first + values]
    cache[:, length:] = np.nan
    arguments = q, cache, np.zeros(right.shape, np.float32), length, first
    return Case(latent_attention, arguments, {2: right}, schedules, 1e-2, has)


@case
def sums_split_by_columns():
    return _latent(576, 0, 512, (S,), {"infer-layouts": "warps(h:4*16, e:2*256)"})


@case
def a_view_in_the_late_stage():
    return _latent(192, 64, 128, (S.tile(h=128, n=32),), {"pipeline": "start=64"})


@wl.kernel
def tiled_values(q: T, cache: T, out: T):
    d = wl.whole(q.shape[1])
    for h, e in wl.parallel(*out.shape):
        acc = wl.zeros((h, e))
        for n in wl.serial(cache.shape[0]):
            s = wl.dot(q[h, d], cache[n, d], d)
            acc += wl.dot(s.astype(cache.dtype), cache[n, e + 0], n)
        out[h, e] = acc


@wl.kernel
def through_a_temporary(a: T, b: T, c: T):
    doubled = wl.temporary(a.shape, a.dtype)
    for i, j in wl.parallel(*a.shape):
        doubled[i, j] = 2 * a[i, j]
    for m, n in wl.parallel(*c.shape):
        acc = wl.zeros((m, n))
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(doubled[m, k], b[k, n], k)
        c[m, n] = acc


@case
def a_temporary_with_rows_of_odd_length():
    a, b = heads((70, 77), (77, 64))
    arguments, right = (a, b, np.zeros((70, 64), np.float32)), 2 * wide(a) @ wide(b)
    return Case(through_a_temporary, arguments, {2: right}, has={"pipeline": "copy_in(%doubled"})


@wl.kernel
def shifted_gram(a: T, c: T):
    d = wl.whole(a.shape[1])
    for m, n in wl.parallel(*c.shape):
        c[m, n] = wl.dot(a[m, d - 8], a[n, d - 8], d)


@case
def a_whole_axis_that_ends_inside_its_tensor():
    """The axis is as long as the rows, and padded, so TMA fetches their last elements too."""
    (a,) = heads((64, 40))
    right = wide(a)[:, :32] @ wide(a)[:, :32].T
    return Case(shifted_gram, (a, np.zeros((64, 64), np.float32)), {1: right})


@wl.kernel
def overlapping_windows(a: T, b: T, c: T):
    d, n = wl.whole(64), wl.whole(64)
    for m in wl.parallel(a.shape[0]):
        for first in range(0, c.shape[1], 32):
            c[m, first + n] = wl.dot(a[m, d], b[2 * first + n, d], d)


@case
def stores_that_later_iterations_overwrite():
    a, b = heads((64, 64), (256, 64))
    right = (wide(a) @ wide(b).T)[:, np.arange(256) % 64 < 32]
    arguments, rows = (a, b, np.zeros(right.shape, np.float32)), S.tile(m=64)
    return Case(overlapping_windows, arguments, {2: right}, (rows, rows.teams(2)))


@wl.kernel
def low_rank_update(x: T, y: T, a: T, b: T, c: T):
    r = wl.whole(x.shape[1])
    for m, n in wl.parallel(*c.shape):
        acc = wl.dot(x[m, r], y[n, r], r)
        for k in wl.serial(a.shape[1]):
            acc += wl.dot(a[m, k], b[n, k], k)
        c[m, n] = acc


@case
def a_dot_in_flight_before_the_first_copies():
    """Rows of 8-byte alignment come by cp.async, into the memory of the first dot's operands."""
    inputs = heads((128, 60), (64, 60), (128, 196), (64, 196))
    x, y, a, b = map(wide, inputs)
    arguments = *inputs, np.zeros((128, 64), np.float32)
    return Case(low_rank_update, arguments, {4: x @ y.T + a @ b.T}, (S, TWO_GROUPS))


@wl.kernel
def gated_scores(q: T, k: T, gates: T, out: T):
    d = wl.whole(q.shape[1])
    for m in wl.parallel(q.shape[0]):
        acc = wl.zeros((m, d))
        for n in wl.serial(k.shape[0]):
            s = wl.dot(q[m, d], k[n, d], d) * gates[n + 64]
            acc += wl.dot(s.astype(k.dtype), k[n, d], n)
        out[m, d] = acc


@case
def an_address_that_is_computed_after_the_first_dot():
    inputs = *heads((64, 64), (128, 64)), normal(192)
    q, k, gates = map(wide, inputs)
    arguments, right = (*inputs, np.zeros(q.shape, np.float32)), (q @ k.T * gates[64:]) @ k
    has = {"pipeline": "copy_in(%gates"}
    return Case(gated_scores, arguments, {3: right}, (S.tile(m=64, n=64),), 1e-2, has)


@wl.kernel
def stored_far_away(a: T, b: T, c: T, far: T):
    m, k, n = wl.whole(64), wl.whole(a.shape[1]), wl.whole(b.shape[1])
    for g in wl.grid(far.shape[0]):
        c[far[g].astype(wl.uint32).astype(wl.int64) + m, n] = wl.dot(a[m, k], b[k, n], k)


@case
def a_tile_past_the_reach_of_int32():
    (a, b), far = heads((64, 64), (64, 64)), np.array([2**31 - 20, 0], np.int32)
    arguments = a, b, np.zeros((64, 64), np.float32), far
    return Case(
        stored_far_away, arguments, {2: wide(a) @ wide(b)}, (S,), has={"pipeline": "copy_out"}
    )


@wl.kernel
def taking_turns(a: T, b: T, c: T, turn: T, places: T):
    m, n = wl.whole(c.shape[1]), wl.whole(c.shape[2])
    for g in wl.grid(a.shape[0]):
        acc = wl.zeros((m, n))
        for k in wl.serial(a.shape[2]):
            acc += wl.dot(a[g, m, k], b[k, n], k)
        while wl.atomic_load(turn, 0, order="acquire") != g:
            pass
        place = places[g]
        c[place, m, n] = c[place, m, n] / 2 + acc
        wl.atomic_store(turn, 0, g + 1, order="release")


@case
def an_update_under_a_lock():
    a, b = heads((2, 64, 64), (64, 64))
    c, right = np.zeros((1, 64, 64), np.float32), (wide(a[:1]) / 2 + wide(a[1:])) @ wide(b)
    arguments = a, b, c, np.zeros(1, np.int32), np.zeros(2, np.int32)
    return Case(taking_turns, arguments, {2: right})
