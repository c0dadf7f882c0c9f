"""A reduction is split, and its loads start early, although a store to its tensor comes first."""

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.errors import ScheduleError
from warploom.ir import ops
from warploom.passes.analysis.loop_info import outer_loops

from .harness import BF16, Case, chosen, normal, stages, wide

S = wl.Schedule()


@wl.kernel
def append_and_attend(
    q: wl.Tensor,
    new: wl.Tensor,
    cache: wl.Tensor,
    where: wl.Tensor,
    out: wl.Tensor,
    in_halves: wl.Const,
):
    """`where` has the new row and the length. The cache serves as keys and as values."""
    g, e, half = wl.whole(q.shape[2]), wl.whole(q.shape[3]), wl.whole(16)
    for layer in range(cache.shape[0]):
        for h in wl.grid(cache.shape[1]):
            if in_halves:
                cache[layer, h, where[0], half] = new[layer, h, half]
                cache[layer, h, where[0], 16 + half] = new[layer, h, 16 + half]
            else:
                cache[layer, h, where[0], e] = new[layer, h, e]
            top, total, acc = wl.full(g, -wl.inf), wl.zeros(g), wl.zeros((g, e))
            for n in wl.serial(where[1]):
                s = wl.dot(q[layer, h, g, e], cache[layer, h, n, e], e)
                old, top = top, wl.maximum(top, wl.max(s, n))
                p, shrink = wl.exp(s - top), wl.exp(old - top)
                total = total * shrink + wl.sum(p, n)
                acc = acc * shrink + wl.dot(p.astype(cache.dtype), cache[layer, h, n, e], n)
            out[layer, h, g, e] = acc / total


def attention_case(row, length, in_halves=False, group=3, dtype=BF16):
    q = normal(2, 2, group, 32, dtype=dtype) / np.array(4, dtype)
    new, cache = (4 * q[:, :, 0]).astype(dtype), normal(2, 2, 80, 32, dtype=dtype)
    after = wide(cache)
    after[:, :, row : row + 1] = wide(new)[:, :, None]
    seen = np.pad(after, [(0, 0), (0, 0), (0, 16), (0, 0)])[:, :, :length]
    p = np.exp(wide(q) @ seen.swapaxes(2, 3))
    where, out = np.array([row, length], np.int32), np.zeros(q.shape, np.float32)
    expected = {2: after, 4: p @ seen / p.sum(3, keepdims=True)}
    return Case(append_and_attend, (q, new, cache, where, out, in_halves), expected, tolerance=1e-2)


def check(case, program):
    case.check(lambda arguments: emulator.run(program, arguments[:5]))


@pytest.mark.parametrize(
    ("schedule", "target", "group"),
    [
        (S.tile(n=32).split(n=2), "sm_90a", 3),
        (S.tile(n=32).split(n=1), "sm_90a", 3),
        (S.tile(n=16).split(n=3).persistent(), "sm_90a", 5),
        (S.tile(n=32).split(n=1), "sm_80", 3),
        (S.tile(n=32).split(n=2), "sm_90a", 1),
    ],
)
def test_the_new_row_is_seen_wherever_it_lies(schedule, target, group):
    arguments = attention_case(0, 1, group=group).arguments
    found = stages(append_and_attend, *arguments, schedule=schedule, target=target)
    assert len(outer_loops(found["tile"])) == 1 + (schedule.splits[0][1] > 1)
    for row, length in (69, 70), (33, 80), (45, 40), (82, 90):  # Last, inside, beyond and outside.
        check(attention_case(row, length, group=group), found["tile"])
    for row, length in (69, 70), (45, 40):
        check(attention_case(row, length, group=group), found["unroll"])


@pytest.mark.parametrize("parts", [1, 2])
def test_tma_fetches_the_tensor_that_gets_the_row(parts):
    program = stages(append_and_attend, *attention_case(0, 1).arguments, schedule=S.split(n=parts))
    copies = program["pipeline"].body.find(ops.CopyIn)
    assert {x.pipeline.op.engine for x in copies if x.tensor.hint == "cache"} == {"tma"}


@pytest.mark.parametrize("persistent", [False, True])
def test_other_stores_get_a_loop_of_their_own(persistent):
    case = attention_case(37, 70, in_halves=True)
    schedule = S.tile(n=16).split(n=3).persistent(persistent)
    program = chosen(append_and_attend, *case.arguments, schedule=schedule)
    assert len(outer_loops(program)) == 3
    check(case, program)


@wl.kernel
def swap_and_sum(x: wl.Tensor, out: wl.Tensor, uses_old: wl.Const):
    for m in wl.parallel(x.shape[0]):
        old = x[m, 3]
        x[m, 3] = 2 * old
        total = wl.zeros(m)
        for n in wl.serial(x.shape[1]):
            total += wl.sum(x[m, n], n)
        out[m] = total - old if uses_old else total


def test_a_store_stays_if_what_it_overwrites_is_still_needed():
    x, schedule = normal(5, 200), S.tile(n=32).split(n=4)
    case = Case(swap_and_sum, (x, np.zeros(5, np.float32), False), {1: wide(x).sum(1) + x[:, 3]})
    program = chosen(swap_and_sum, *case.arguments, schedule=schedule)
    case.check(lambda arguments: emulator.run(program, arguments[:2]))
    with pytest.raises(ScheduleError, match="overwrites what an earlier load reads"):
        chosen(swap_and_sum, *case.arguments[:2], True, schedule=schedule)
