"""Which blocks of a launch run, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from warploom.emulator.interpreter import Frame
from warploom.emulator.values import scalar
from warploom.emulator.waiting import Coroutine, finish, interleave
from warploom.ir import ops

Starter = Callable[[int, int], Iterable[Coroutine]]
"""Gives the coroutines of a group of blocks, from its first block and the number of all blocks."""


def run_blocks(frame: Frame, op: ops.Launch, group: int, start: Starter) -> None:
    """Run each `group` blocks to their end, in order. Persistent ones are all resident at once."""
    count = frame.uniform(op.grid, "the grid")
    if op.persistent:
        count = min(count, frame.run.resident * op.cluster)
    groups = (interleave(start(first, count)) for first in range(0, count, group))
    for coroutine in [interleave(groups)] if op.persistent else groups:
        finish(coroutine)


def enter_block(frame: Frame, op: ops.Launch, number: int, count: int) -> None:
    """Give a frame the arguments of a launch's body."""
    for argument, value in zip(op.body.arguments, (number, count), strict=True):
        frame.values[argument] = scalar(value, argument)
