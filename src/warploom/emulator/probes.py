"""When and where an emulated thread runs. The answers keep order, and predict no GPU's."""

from __future__ import annotations

from warploom.emulator.interpreter import handles
from warploom.emulator.machine import Warpgroup
from warploom.emulator.values import scalar
from warploom.ir.ops.probes import Cycles, GlobalTime, MbarrierTest, MultiprocessorId


@handles(GlobalTime)
def _global_time(frame: Warpgroup, op: GlobalTime) -> None:
    """The clock ticks with each write that changes global memory."""
    frame.values[op.result] = scalar(frame.run.changes + 1, op.result)


@handles(Cycles)
def _cycles(frame: Warpgroup, op: Cycles) -> None:
    frame.values[op.result] = scalar(frame.run.changes % 2**32, op.result)


@handles(MbarrierTest)
def _mbarrier_test(frame: Warpgroup, op: MbarrierTest) -> None:
    """It passes for all the threads that run it together, or for none."""
    asked = [
        (warp, frame.block.mbarrier(address, thread), parity)
        for warp, thread, _, (address, parity) in frame.requests(op.address, op.parity)
    ]
    passes = all(mbarrier.passes(parity) for _, mbarrier, parity in asked)
    for warp, mbarrier, _ in asked if passes else ():
        mbarrier.observe(warp)
    frame.values[op.result] = scalar(passes, op.result)


@handles(MultiprocessorId)
def _multiprocessor_id(frame: Warpgroup, op: MultiprocessorId) -> None:
    """Each block of a cluster has a multiprocessor of its own."""
    frame.values[op.result] = scalar(frame.block.rank, op.result)
