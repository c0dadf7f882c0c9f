"""Which blocks of a launch run, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from warploom.emulator.interpreter import Fault, Frame
from warploom.emulator.shadows import History
from warploom.emulator.tensors import Memory
from warploom.emulator.values import scalar
from warploom.emulator.waiting import Coroutine, finish, interleave, shuffle
from warploom.ir import ops
from warploom.ir.rewrite import written_tensors

Starter = Callable[[int, int, History], Iterable[Coroutine]]
"""Gives the coroutines of a group of blocks, from its first block, the number of all blocks, and
the launch's history of accesses."""


def run_blocks(frame: Frame, op: ops.Launch, group: int, start: Starter) -> None:
    """Run each `group` blocks to their end, in order. Persistent ones are all resident at once.

    In a shuffled run, several groups are always resident, and overtake one another.
    """
    run, count = frame.run, frame.uniform(op.grid, "the grid")
    if op.persistent:
        count = min(count, run.resident * op.cluster)
    together = op.persistent or op.cooperative
    history = _history(frame, op)
    groups = (interleave(start(first, count, history)) for first in range(0, count, group))
    if run.chance:
        finish(shuffle(groups, count if together else run.resident, run.chance))
    else:
        for coroutine in [interleave(groups)] if together else groups:
            finish(coroutine)
    if op.cooperative and run.level == "threads":
        _check_restored(frame)


def _check_restored(host: Frame) -> None:
    for value, memory in host.values.items():
        if isinstance(value.op, ops.Temporary) and value.op.restored and memory.bits.any():
            raise Fault(f"it leaves {value.hint} other than zeros, which its next call relies on")


def _history(host: Frame, op: ops.Launch) -> History:
    """A launch starts with an empty one, since all that came before it is over."""
    if op not in host.run.written:
        host.run.written[op] = written_tensors(op.body)
    tensors = [held for held in host.values.values() if isinstance(held, Memory)]
    return History(tensors, host.held(host.run.written[op]))


def enter_block(frame: Frame, op: ops.Launch, number: int, count: int) -> None:
    """Give a frame the arguments of a launch's body."""
    for argument, value in zip(op.body.arguments, (number, count), strict=True):
        frame.values[argument] = scalar(value, argument)
