"""Which blocks of a launch run, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from warploom.emulator.interpreter import Frame
from warploom.emulator.values import scalar
from warploom.emulator.waiting import Coroutine, finish, interleave, shuffle
from warploom.ir import ops

Starter = Callable[[int, int], Iterable[Coroutine]]
"""Gives the coroutines of a group of blocks, from its first block and the number of all blocks."""


def run_blocks(frame: Frame, op: ops.Launch, group: int, start: Starter) -> None:
    """Run each `group` blocks to their end, in order. Persistent ones are all resident at once.

    In a shuffled run, several groups are always resident, and overtake one another.
    """
    run, count = frame.run, frame.uniform(op.grid, "the grid")
    if op.persistent:
        count = min(count, run.resident * op.cluster)
    together = op.persistent or op.cooperative
    groups = (interleave(start(first, count)) for first in range(0, count, group))
    if run.chance:
        finish(shuffle(groups, count if together else run.resident, run.chance))
        return
    for coroutine in [interleave(groups)] if together else groups:
        finish(coroutine)


def enter_block(frame: Frame, op: ops.Launch, number: int, count: int) -> None:
    """Give a frame the arguments of a launch's body."""
    for argument, value in zip(op.body.arguments, (number, count), strict=True):
        frame.values[argument] = scalar(value, argument)
