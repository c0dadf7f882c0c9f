"""A reduction is split, and its loads start early, although a store to its tensor comes first."""

import numpy as np
import pytest

import warploom as wl
from warploom import emulator, passes
from warploom.errors import ScheduleError
from warploom.ir import ops
from warploom.ir.rewrite import clone_program
from warploom.passes.analysis.loop_info import outer_loops
from warploom.targets import get_target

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
            queries = q[layer, h, g, e].astype(cache.dtype)
            top, total, acc = wl.full(g, -wl.inf), wl.zeros(g), wl.zeros((g, e))
            for n in wl.serial(where[1]):
                s = wl.dot(queries, cache[layer, h, n, e], e)
                old, top = top, wl.maximum(top, wl.max(s, n))
                p, shrink = wl.exp(s - top), wl.exp(old - top)
                total = total * shrink + wl.sum(p, n)
                acc = acc * shrink + wl.dot(p.astype(cache.dtype), cache[layer, h, n, e], n)
            out[layer, h, g, e] = acc / total


def attention_case(row, length, in_halves=False, group=3):
    q = normal(2, 1, group, 32, dtype=BF16).astype(np.float32) / 4
    new, cache = (4 * q[:, :, 0]).astype(BF16), normal(2, 1, 80, 32, dtype=BF16)
    after = wide(cache)
    after[:, :, row : row + 1] = wide(new)[:, :, None]
    seen = np.pad(after, [(0, 0), (0, 0), (0, 16), (0, 0)])[:, :, :length]
    p = np.exp(wide(q) @ seen.swapaxes(2, 3))
    where, out = np.array([row, length], np.int32), np.zeros(q.shape, np.float32)
    expected = {2: after, 4: p @ seen / p.sum(3, keepdims=True)}
    return Case(append_and_attend, (q, new, cache, where, out, in_halves), expected, tolerance=1e-2)


def lowered(schedule, target="sm_90a", group=3):
    """The program with its schedule applied, and at the level of threads."""
    arguments = attention_case(0, 1, group=group).arguments
    program = chosen(append_and_attend, *arguments, schedule=schedule, target=target)
    threads = clone_program(program)
    passes.run(threads, passes.Context(get_target(target)), passes.LOWER)
    return program, threads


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
    tiles, threads = lowered(schedule, target, group)
    assert len(outer_loops(tiles)) == 1 + (schedule.splits[0][1] > 1)
    for row, length in (69, 70), (33, 80), (45, 40), (82, 90):  # Last, inside, beyond and outside.
        check(attention_case(row, length, group=group), tiles)
    for row, length in (69, 70), (45, 40):
        check(attention_case(row, length, group=group), threads)
    assert bool(threads.body.find(ops.TmaLoad)) == (target == "sm_90a" and group > 1)


def test_a_lone_block_converts_its_queries_once_and_adds_up_its_weights_at_the_end():
    arguments, schedule = attention_case(0, 1).arguments, S.tile(n=64).split(n=1).persistent()
    body = stages(append_and_attend, *arguments, schedule=schedule)["promote-shared"].body
    assert {write.tile.dtype for write in body.find(ops.Write)} == {wl.bfloat16}
    (walk,) = (loop for loop in body.find(ops.For) if loop.axis)
    assert [op.kind for op in walk.body.find(ops.Reduce)] == ["max"]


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
