"""The thread level's barriers, fences, mbarriers and groups of copies."""

from __future__ import annotations

from functools import partial

import numpy as np

from warploom.emulator.barriers import Barrier, Mbarrier, Meeting
from warploom.emulator.clocks import BOTH_MEMORIES, GLOBAL, ORDERED, Agent
from warploom.emulator.interpreter import Fault, handles
from warploom.emulator.machine import MBARRIER_BYTES, Warpgroup
from warploom.emulator.waiting import Coroutine
from warploom.ir import ops

_NAMED_BARRIERS = 16


@handles(ops.Barrier, level="threads")
def _barrier(frame: Warpgroup, op: ops.Barrier) -> Coroutine | None:
    warps = frame.whole_warps()
    if op.scope == "cluster":
        return _cluster_barrier(frame, op, warps)
    if op.scope == "block":
        return _named_barrier(frame, op, warps)
    for warp in warps:
        frame.clocks.learn(warp, frame.clocks.publish(warp))
    return None


def _named_barrier(frame: Warpgroup, op: ops.Barrier, warps: list[int]) -> Coroutine:
    expected, excess = divmod(op.threads, frame.run.lanes)
    if excess or op.part == "wait":
        raise Fault("a named barrier counts whole warps, and has no separate wait")
    numbers = [(warp, 0) for warp in warps]
    if op.number:
        numbers = [(request.warp, request.operands[0]) for request in frame.requests(op.number)]
    if len(numbers) != len(warps) or not all(0 <= n < _NAMED_BARRIERS for _, n in numbers):
        raise Fault(f"a warp's lanes must agree on a barrier's number, below {_NAMED_BARRIERS}")
    waits = []
    for warp, number in numbers:
        barrier = frame.block.barriers[number]
        meeting = barrier.arrive(warp, frame.clocks.publish(warp), expected)
        waits.append(_meet(frame, warp, barrier, meeting, f"barrier {number}"))
    if op.part == "both":
        for wait in waits:
            yield from wait


def _cluster_barrier(frame: Warpgroup, op: ops.Barrier, warps: list[int]) -> Coroutine:
    barrier, arrived = frame.cluster.barrier, frame.cluster.arrived
    if any((warp in arrived) != (op.part == "wait") for warp in warps):
        raise Fault("a warp must arrive at the cluster's barrier and wait for it in turn")
    if op.part != "wait":
        for warp in warps:
            clock = frame.clocks.publish(warp)
            if op.relaxed:
                clock[GLOBAL] = 0
            arrived[warp] = barrier.arrive(warp, clock)
    if op.part != "arrive":
        for warp in warps:
            yield from _meet(frame, warp, barrier, arrived.pop(warp), "the cluster's barrier")


def _meet(frame: Warpgroup, warp: int, barrier: Barrier, meeting: Meeting, name: str) -> Coroutine:
    yield from frame.until(
        lambda: meeting.complete,
        lambda: f"for {barrier.missing(meeting) * frame.run.lanes} more threads to reach {name}",
    )
    frame.clocks.learn(warp, meeting.clock)


@handles(ops.Fence, level="threads")
def _fence(frame: Warpgroup, op: ops.Fence) -> None:
    """The cluster's barrier is modelled as a release, which does an `mbarrier` fence's job."""
    if op.kind == "proxy":
        for warp in frame.running_warps():
            frame.clocks.fence(warp)
    elif op.kind == "global" and frame.detector:
        for warp in frame.running_warps():
            frame.detector.causality.fence(warp)


@handles(ops.MbarrierInit)
def _mbarrier_init(frame: Warpgroup, op: ops.MbarrierInit) -> None:
    for _, thread, _, (address,) in frame.requests(op.address):
        access = frame.access(np.array([address]), MBARRIER_BYTES, np.array([thread]))
        frame.block.shared.write(access, np.zeros(MBARRIER_BYTES, np.uint8))
        frame.block.mbarriers[address] = Mbarrier(frame.clocks, address, op.count, access.stamp)


@handles(ops.MbarrierArrive)
def _mbarrier_arrive(frame: Warpgroup, op: ops.MbarrierArrive) -> None:
    stamp = frame.clocks.stamp(op)
    requests = frame.requests(op.address, op.block or frame.block.rank, mask=op.mask)
    for warp, thread, arrivals, (address, rank) in requests:
        block = frame.peer(rank, warp)
        frame.visit(block, warp, stamp)
        mbarrier = block.mbarrier(address, thread)
        mbarrier.arrive(frame.clocks.publish(warp), arrivals, arrivals * op.bytes)


@handles(ops.MbarrierComplete)
def _mbarrier_complete(frame: Warpgroup, op: ops.MbarrierComplete) -> None:
    """It is relaxed, and so tells of nothing that the threads did."""
    for _, thread, threads, (address, count) in frame.requests(op.address, op.bytes):
        frame.block.mbarrier(address, thread).excuse(threads * count)


@handles(ops.CopyAsyncArrive)
def _copy_async_arrive(frame: Warpgroup, op: ops.CopyAsyncArrive) -> None:
    """It tells of the copies, and of nothing else that the threads did."""
    clocks = frame.clocks
    for warp, thread, arrivals, (address,) in frame.requests(op.address):
        clock = np.zeros_like(clocks.known[warp])
        clock[BOTH_MEMORIES, clocks.copies(warp)] = clocks.now
        frame.block.mbarrier(address, thread).arrive(clock, arrivals, 0)


@handles(ops.MbarrierWait)
def _mbarrier_wait(frame: Warpgroup, op: ops.MbarrierWait) -> Coroutine:
    for warp, thread, _, (address, parity) in frame.requests(op.address, op.parity):
        if parity not in (0, 1):
            raise Fault(f"an mbarrier's parity is 0 or 1, not {parity}")
        mbarrier = frame.block.mbarrier(address, thread)
        reason = partial("for parity {} of {}".format, parity, mbarrier)
        yield from frame.until(partial(mbarrier.passes, parity), reason)
        mbarrier.observe(warp)


@handles(ops.CommitGroup)
def _commit_group(frame: Warpgroup, op: ops.CommitGroup) -> None:
    if op.queue == "matrix":
        frame.check_whole()
    for warp in frame.running_warps():
        frame.clocks.commit(frame.clocks.actor(Agent[op.queue.upper()], warp))


@handles(ops.WaitGroup)
def _wait_group(frame: Warpgroup, op: ops.WaitGroup) -> None:
    """A thread sees its own `cp.async` land. The rest of its warp needs a barrier to see it."""
    clocks = frame.clocks
    for warp in frame.running_warps():
        queue = clocks.actor(Agent[op.queue.upper()], warp)
        finished = clocks.retire(queue, op.pending)
        if op.queue == "bulk":
            clocks.known[warp, BOTH_MEMORIES if op.written else ORDERED, queue] = finished
