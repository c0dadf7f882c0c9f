"""Shared memory: bounds, races, barriers, `cp.async`, mbarriers and clusters."""

import numpy as np
import pytest

from warploom.ir import Block, ops
from warploom.ir.dtypes import int16, int32, int64

from .sketch import Threads, aligned, here


def own(s):
    return s.mul(s.thread, 4)


def other(s, flipped):
    return s.mul(s.apply("xor", s.thread, flipped), 4)


@pytest.mark.parametrize(
    ("offset", "message"),
    [(-4, "out of bounds"), (100, "out of bounds"), (2, "misaligned"), (96, "uninitialised")],
)
def test_bad_shared_accesses(offset, message):
    s = Threads()
    with s.kernel(shared_bytes=102):
        s.put(96, s.constant(1, int16))
        s.get(offset)
    assert s.fault(message).location == here(-1)


@pytest.mark.parametrize(
    ("flipped", "scope", "ordered"),
    [
        (0, None, True),
        (1, None, False),
        (1, "warp", True),
        (32, "warp", False),
        (32, "block", True),
    ],
)
def test_a_read_needs_a_barrier_that_takes_in_the_writer(flipped, scope, ordered):
    s = Threads()
    with s.kernel(warps=2):
        s.put(own(s), s.thread)
        write = here(-1)
        if scope:
            s.emit(ops.Barrier(scope))
        kept = s.keep(s.get(other(s, flipped)), 64)
        read = here(-1)
    if ordered:
        s.run()
        assert (kept == np.arange(64) ^ flipped).all()
    else:
        error = s.fault("race: .* with no barrier in between")
        assert error.location == read
        assert str(write) in error.message


@pytest.mark.parametrize(("reader", "writer"), [(0, 4), (4, 0), (0, 1)])
def test_a_race_shows_whichever_side_runs_first(reader, writer):
    s = Threads()
    with s.kernel(warps=5):
        with s.only(0):
            s.put(0, s.thread)
        s.emit(ops.Barrier())
        with s.warp(reader):
            s.get(0)
        with s.only(32 * writer):
            s.put(0, s.thread)
    s.fault("race: ")


def test_two_writes_race():
    s = Threads()
    with s.kernel(warps=2):
        s.put(own(s), s.thread)
        s.put(other(s, 32), s.thread)
    s.fault("race: warp 0 of block 0 overwrites shared address 1152")


def test_one_store_cannot_give_a_byte_two_values():
    s = Threads()
    with s.kernel():
        s.put(0, s.thread)
    s.fault("race: it writes two values to shared address 1024")


@pytest.mark.parametrize("backwards", [False, True])
def test_arriving_orders_one_way(backwards):
    s = Threads()
    with s.kernel(warps=8):
        s.put(own(s), s.thread)
        with s.warp(0):
            s.emit(ops.Barrier(number=s.i32(3), threads=64))
            kept = s.keep(s.get(other(s, 128)))
        with s.warp(4):
            s.emit(ops.Barrier(number=s.i32(3), threads=64, part="arrive"))
            if backwards:
                s.get(other(s, 128))
    if backwards:
        s.fault("race: warp 4 of block 0 reads")
    else:
        s.run()
        assert (kept == np.arange(128, 160)).all()


def test_pairs_of_warps_meet_at_their_own_barriers():
    def program(flipped):
        s = Threads()
        with s.kernel(warps=4):
            s.put(own(s), s.thread)
            s.emit(ops.Barrier(number=s.floordiv(s.thread, 64), threads=64))
            s.get(other(s, flipped))
        return s

    program(32).run()
    program(64).fault("race")


def test_both_sides_of_a_branch_can_wait_for_each_other():
    s = Threads()
    with s.kernel(warps=2):
        s.put(own(s), s.thread)
        branches = Block(), Block()
        for branch in branches:
            with s.inside(branch):
                s.emit(ops.Barrier(threads=64))
        s.emit(ops.If(s.less(s.thread, 32), *branches))
        kept = s.keep(s.get(other(s, 32)), 64)
    s.run()
    assert (kept == np.arange(64) ^ 32).all()


def test_a_barrier_does_not_wait_for_warps_that_have_exited():
    s = Threads()
    with s.kernel(warps=5), s.when(s.less(s.thread, 128)):
        s.emit(ops.Barrier())
        kept = s.keep(s.thread, 128)
    s.run()
    assert kept[-1] == 127


def test_a_deadlock_names_everyone_who_is_stuck():
    s = Threads()
    with s.kernel(warps=5):
        (mbarrier,) = s.mbarriers([1], 0)
        with s.warp(4):
            s.emit(ops.MbarrierWait(mbarrier, s.i32(0)))
        s.emit(ops.Barrier())
    wait, barrier = here(-2), here(-1)
    assert s.fault("deadlock").message.split("\n")[1:] == [
        f"  warpgroup 0 of block 0 waits for 32 more threads to reach barrier 0 at {barrier}",
        "  warpgroup 1 of block 0 waits for parity 0 of the mbarrier at shared address 1024 "
        f"(phase 0 lacks 1 of 1 arrivals and 0 bytes) at {wait}",
    ]


@pytest.mark.parametrize(
    ("pending", "flipped", "barrier", "message"),
    [
        (1, 0, False, ""),
        (1, 1, True, ""),
        (1, 1, False, "no barrier in between"),
        (2, 0, True, "may not have landed"),
    ],
)
def test_cp_async_lands_with_its_group(pending, flipped, barrier, message):
    s, x = Threads(), aligned(30, np.int32)
    with s.kernel():
        offset, mask = s.cast(s.thread, int64), s.less(s.thread, 30)
        for start in (0, 128):
            s.emit(ops.CopyAsync(s.shared(s.add(own(s), start)), s.tensor(x), offset, 4, mask))
            s.emit(ops.CommitGroup("copy"))
        s.emit(ops.WaitGroup("copy", pending))
        if barrier:
            s.emit(ops.Barrier())
        kept = s.keep(s.get(other(s, flipped)))
    if message:
        s.fault(message)
    else:
        s.run()
        assert (kept == np.append(x, [0, 0])[np.arange(32) ^ flipped]).all()


@pytest.mark.parametrize("parity", [0, 1])
def test_the_other_parity_passes_at_once_and_orders_nothing(parity):
    s = Threads()
    with s.kernel(warps=5):
        (mbarrier,) = s.mbarriers([32], 1024)
        s.put(own(s), s.thread)
        with s.warp(0):
            s.emit(ops.MbarrierWait(mbarrier, s.i32(parity)))
            kept = s.keep(s.get(other(s, 128)))
        if not parity:
            with s.warp(4):
                s.emit(ops.MbarrierArrive(mbarrier))
    if parity:
        s.fault("race|uninitialised")
    else:
        s.run()
        assert (kept == np.arange(128, 160)).all()


@pytest.mark.parametrize(
    ("count", "message"), [(31, "32 more at the mbarrier"), (32, "nobody has waited")]
)
def test_too_many_arrivals(count, message):
    s = Threads()
    with s.kernel():
        (mbarrier,) = s.mbarriers([count], 0)
        with s.loop(2):
            s.emit(ops.MbarrierArrive(mbarrier))
    s.fault(message)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("absent", "no mbarrier"), ("early", "race: .*mbarrier_init"), ("clobbered", "overwritten")],
)
def test_an_mbarrier_must_be_initialised_and_left_alone(mistake, message):
    s = Threads()
    with s.kernel(warps=2):
        with s.only(0):
            s.emit(ops.MbarrierInit(s.shared(8 * (mistake == "absent")), 64))
            if mistake == "clobbered":
                s.put(4, s.thread)
        if mistake != "early":
            s.emit(ops.Barrier())
        s.emit(ops.MbarrierArrive(s.base))
    s.fault(message)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [(True, True, ""), (False, True, "may not have started"), (True, False, "has exited")],
)
def test_blocks_of_a_cluster_exchange_values(before, after, message):
    s = Threads()
    with s.kernel(grid=4, cluster=2):
        if before:
            s.emit(ops.Barrier("cluster"))
        s.put(own(s), s.number, block=s.sub(1, s.mod(s.number, 2)))
        if after:
            s.emit(ops.Barrier("cluster", part="arrive"))
            s.emit(ops.Barrier("cluster", part="wait"))
            kept = s.keep(s.get(own(s), int32), 128)
    if message:
        s.fault(message)
    else:
        s.run()
        assert (kept == np.repeat([1, 0, 3, 2], 32)).all()


@pytest.mark.parametrize("sender", [0, 1])
@pytest.mark.parametrize("waits", [True, False])
def test_a_block_must_outlive_arrivals_from_its_peer(sender, waits):
    s = Threads()
    with s.kernel(grid=2, cluster=2):
        (mbarrier,) = s.mbarriers([32], 0, "cluster")
        with s.when(s.equal(s.number, sender)):
            s.emit(ops.MbarrierArrive(mbarrier, block=s.i32(1 - sender)))
        with s.when(s.equal(s.number, 1 - sender if waits else -1)):
            s.emit(ops.MbarrierWait(mbarrier, s.i32(0)))
        kept = s.keep(s.number, 64)
    if waits:
        s.run()
        assert kept[-1] == 1
    else:
        s.fault("has exited|exits without waiting for the mbarrier_arrive")


def test_a_cluster_barrier_is_arrived_at_before_it_is_waited_for():
    s = Threads()
    with s.kernel(grid=2, cluster=2):
        s.emit(ops.Barrier("cluster", part="wait"))
    s.fault("in turn")
