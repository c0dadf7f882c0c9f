"""Each item that is pushed is taken once, and a queue that overflows says so."""

import numpy as np
import pytest

import warploom as wl

from ..passes.harness import Case

SMALL = wl.Schedule().tile(i=4).warps(1)


@wl.kernel
def tree(visits: wl.Tensor, capacity: int):
    """Visits a binary tree whose nodes are numbered as in a heap."""
    todo, side = wl.queue(capacity), wl.whole(2)
    todo.push(0)
    for i, node in wl.drain(todo):  # noqa: B007
        wl.atomic_add(visits, node, 1)
        child = 2 * node + 1 + side
        todo.push(child, where=child < visits.shape[0])


@wl.kernel
def chains(lengths: wl.Tensor, steps: wl.Tensor, capacity: int):
    """Counts down in plain memory, which each taker must see as the pusher left it."""
    todo = wl.queue(capacity)
    for j in wl.parallel(lengths.shape[0]):
        todo.push(j, where=lengths[j] > 0)
    for _, chain in wl.drain(todo):
        steps[chain] += 1
        todo.push(chain, where=steps[chain] < lengths[chain])


@wl.kernel
def sieve(x: wl.Tensor, total: wl.Tensor):
    halves, small = wl.queue(4 * x.shape[0], x.dtype), wl.queue(x.shape[0], x.dtype)
    for j in wl.parallel(x.shape[0]):
        halves.push(x[j])
    for _, value in wl.drain(halves):
        halves.push(value / 2, where=abs(value) > 1)
        small.push(value, where=abs(value) <= 1)
    for k, value in wl.drain(small):
        wl.atomic_add(total, 0, wl.sum(value, k))


def visited(nodes, capacity):
    return Case(tree, (np.zeros(nodes, np.int32), capacity), {0: np.ones(nodes)}, tolerance=0)


def walked(capacity):
    lengths = np.array([5, 0, 9, 1, 3, 12], np.int32)
    return Case(chains, (lengths, np.zeros(6, np.int32), capacity), {1: lengths}, tolerance=0)


def sieved():
    x = np.array([-3, 0.5, 6, 0, -1, 2], np.float16)
    return Case(sieve, (x, np.zeros(1, np.float32)), {1: np.array([0.5])}, tolerance=0)


CASES = {"tree": visited(40, 40), "chains": walked(30), "sieve": sieved()}


def emulate(case, schedule=SMALL, target="sm_90a", **how):
    built = case.kernel.with_schedule(schedule).compile(*case.arguments, target=target)
    case.check(lambda arguments: built.emulate(*arguments, **how), str(how))
    return built


@pytest.mark.parametrize("name", CASES)
def test_after_every_pass(name):
    CASES[name].check_every_stage(wl.Schedule(), "sm_90a")


@pytest.mark.parametrize("tile", [1, 3, 32])
def test_any_order_of_blocks_takes_each_item_once(tile):
    for seed, stage in enumerate(["mask-edges", "distribute", "distribute"]):
        emulate(CASES["tree"], SMALL.tile(i=tile), stage=stage, block_order=seed + tile)


@pytest.mark.parametrize(
    ("name", "target"), [("tree", "sm_90a"), ("chains", "gfx942"), ("sieve", "sm_80")]
)
def test_threads_in_one_cooperative_launch(name, target):
    built = emulate(CASES[name], wl.Schedule().persistent().warps(2), target, block_order=3)
    assert len(built.launches) == 1


def test_slots_are_used_again():
    lengths = np.array([20], np.int32)
    case = Case(chains, (lengths, np.zeros(1, np.int32), 1), {1: lengths}, tolerance=0)
    for seed in range(4):
        emulate(case, wl.Schedule().warps(1), stage="distribute", block_order=seed)


def test_an_empty_queue_ends_at_once():
    zeros = np.zeros(3, np.int32)
    emulate(Case(chains, (zeros, zeros.copy(), 5), {1: zeros}), wl.Schedule())


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_a_tight_queue_is_right_or_says_that_it_overflowed(seed):
    try:
        emulate(visited(40, 8 + seed), stage="distribute", block_order=seed)
    except wl.RunError as error:
        assert error.message == f"the queue overflowed its capacity of {8 + seed}"


@pytest.mark.parametrize("stage", ["tile-ir", "distribute", None])
def test_overflow_names_the_push(stage):
    with pytest.raises(wl.RunError, match=r"overflowed its capacity of 3\n +todo.push\(child"):
        emulate(visited(100, 3), stage=stage, block_order=0)
    with pytest.raises(wl.RunError, match=r"overflowed its capacity of 4\n +todo.push\(j"):
        emulate(walked(4), wl.Schedule(), stage=stage)


def test_overflow_stops_work_that_would_never_end():
    @wl.kernel
    def endless(x: wl.Tensor):
        todo, twice = wl.queue(16), wl.whole(2)
        todo.push(0)
        for _, item in wl.drain(todo):
            todo.push(item + twice)
            x[0] = 1

    x = np.zeros(1)
    with pytest.raises(wl.RunError, match="overflowed"):
        endless.with_schedule(wl.Schedule().warps(1)).compile(x).emulate(x, block_order=1)


@pytest.mark.parametrize("capacity", [0, -1, 2**30 + 1])
def test_a_capacity_out_of_range_is_refused_before_any_launch(capacity):
    visits = np.zeros(3, np.int32)
    with pytest.raises(wl.RunError, match=f"from 1 to 1,073,741,824, not {capacity}"):
        tree.compile(visits, 1).emulate(visits, capacity)
    assert not visits.any()


def wide_items(x: wl.Tensor):
    wl.queue(4, wl.int64)


def sized_by_memory(x: wl.Tensor):
    wl.queue(x[0])


def one_target(x: wl.Tensor):
    for item in wl.drain(wl.queue(4)):
        x[0] = item


def drained_in_a_loop(x: wl.Tensor):
    todo = wl.queue(4)
    for _ in range(3):
        for _, item in wl.drain(todo):
            x[item] = 1


def pushed_too_late(x: wl.Tensor):
    todo = wl.queue(4)
    for _, item in wl.drain(todo):
        x[item] = 1
    todo.push(1)


def parallel_inside(x: wl.Tensor):
    for _, _ in wl.drain(wl.queue(4)):
        for j in wl.parallel(4):
            x[j] = 1


def carried_out(x: wl.Tensor):
    total = 0
    for i, item in wl.drain(wl.queue(4)):
        total += wl.sum(item, i)
    x[0] = total


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (wide_items, "up to 32 bits, not int64"),
        (sized_by_memory, "size of a queue is needed before launch"),
        (one_target, "an axis and its items"),
        (drained_in_a_loop, "drained once, outside any loop"),
        (pushed_too_late, "has been drained"),
        (parallel_inside, "cannot stand inside wl.drain"),
        (carried_out, "cannot be carried"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(wl.KernelError, match=message):
        wl.kernel(function).compile(np.zeros(4, np.int32))


@pytest.mark.gpu
def test_on_the_gpu():
    for case in (*CASES.values(), visited(100_000, 100_000)):
        for schedule in (wl.Schedule(), wl.Schedule().persistent()):
            kernel = case.kernel.with_schedule(schedule)
            case.check(lambda arguments, kernel=kernel: kernel(*arguments))
    with pytest.raises(wl.RunError, match="overflowed"):
        chains(*walked(4).arguments)
