"""When and where an emulated thread runs. The answers keep order, and predict no GPU's."""

from __future__ import annotations

from warploom.emulator.interpreter import handles
from warploom.emulator.machine import Warpgroup
from warploom.emulator.values import scalar
from warploom.ir.ops.probes import Cycles, GlobalTime, MultiprocessorId


@handles(GlobalTime)
def _global_time(frame: Warpgroup, op: GlobalTime) -> None:
    """The clock ticks with each write that changes global memory."""
    frame.values[op.result] = scalar(frame.run.changes + 1, op.result)


@handles(Cycles)
def _cycles(frame: Warpgroup, op: Cycles) -> None:
    frame.values[op.result] = scalar(frame.run.changes % 2**32, op.result)


@handles(MultiprocessorId)
def _multiprocessor_id(frame: Warpgroup, op: MultiprocessorId) -> None:
    """Each block of a cluster has a multiprocessor of its own."""
    frame.values[op.result] = scalar(frame.block.rank, op.result)
