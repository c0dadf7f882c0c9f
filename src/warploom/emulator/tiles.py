"""The tile level's launches and its accesses to global memory."""

from __future__ import annotations

import numpy as np

from warploom.emulator import tensors
from warploom.emulator.interpreter import Fault, Frame, execute, handles
from warploom.emulator.launch import enter_block, run_blocks
from warploom.emulator.tensors import Memory
from warploom.emulator.values import scalar
from warploom.emulator.waiting import Coroutine
from warploom.ir import Axis, Index, Value, ops
from warploom.ir.arithmetic import Array

_FIRST = np.zeros(1, np.int64)


@handles(ops.Launch, level="tiles")
def _launch(host: Frame, op: ops.Launch) -> None:
    def start(number: int, count: int) -> list[Coroutine]:
        frame = host.fork(f"block {number}")
        enter_block(frame, op, number, count)
        return [execute(frame, op.body)]

    run_blocks(host, op, 1, start)


def _positions(frame: Frame, index: Index, axes: tuple[Axis, ...], shape: tuple[int, ...]) -> Array:
    positions = frame.aligned(index.origin, axes)
    for name, step in index.steps:
        along = [size if axis.name == name else 1 for axis, size in zip(axes, shape, strict=True)]
        positions = positions + step * np.arange(np.prod(along)).reshape(along)
    return positions


def locate(
    frame: Frame, op: ops.Access, mask: Value | None, clips: bool = False
) -> tuple[Array, Array]:
    """The offset of each position of an access, and whether it touches memory.

    In a masked program, only an access that `clips` may leave positions outside unmasked.
    """
    memory: Memory = frame.values[op.tensor]
    axes = op.tile.axes
    shape = frame.shape(axes)
    indices = [_positions(frame, index, axes, shape) for index in op.indices]
    offsets, live = np.zeros((1, *shape), np.int64), np.ones((1, *shape), bool)
    if mask:
        live &= frame.aligned(mask, axes)
    for positions, size, stride in zip(indices, memory.shape, memory.strides, strict=True):
        offsets += positions * stride
        inside = (positions >= 0) & (positions < size)
        if inside.all():
            continue
        if frame.run.masked and not clips and (stray := live & ~inside).any():
            index = [int(np.broadcast_to(each, live.shape)[stray][0]) for each in indices]
            raise Fault(
                f"out of bounds: {op.name} reaches {memory.name} at {index} with no mask, "
                f"and its shape is {memory.shape}"
            )
        live &= inside
    return offsets, live


@handles(ops.Load)
def _load(frame: Frame, op: ops.Load) -> None:
    frame.give(tensors.load(frame, frame.values[op.tensor], *locate(frame, op, op.mask), op.fill))


@handles(ops.Store)
def _store(frame: Frame, op: ops.Store) -> None:
    offsets, live = locate(frame, op, op.mask)
    frame.values[op.tensor].write(offsets[live], frame[op.value][live])


@handles(ops.CopyOut)
def _copy_out(frame: Frame, op: ops.CopyOut) -> None:
    offsets, live = locate(frame, op, None, clips=True)
    frame.values[op.tensor].write(offsets[live], frame[op.value][live])


@handles(ops.Atomic)
def _atomic(frame: Frame, op: ops.Atomic) -> None:
    offsets, live = locate(frame, op, op.mask)
    operands = [
        np.broadcast_to(frame.aligned(value, op.result.axes), live.shape)[live]
        for value in (op.value, op.expected)
        if value
    ]
    old = np.zeros(live.shape, op.result.dtype.numpy)
    old[live] = frame.values[op.tensor].update(op.function, offsets[live], *operands)
    frame.give(old)


@handles(ops.GridBarrier)
def _grid_barrier(frame: Frame, op: ops.GridBarrier) -> Coroutine:
    arrivals, blocks = frame.values[op.arrivals], frame.uniform(op.count, "the number of blocks")
    goal = (_count(arrivals) // blocks + 1) * blocks

    def missing() -> int:
        return goal - int(arrivals.read(_FIRST)[0])

    yield from frame.until(lambda: missing() <= 0, lambda: f"for {missing()} more blocks")


@handles(ops.Draw)
def _draw(frame: Frame, op: ops.Draw) -> None:
    tickets = frame.values[op.tickets]
    frame.give(scalar(ticket := _count(tickets), op.result))
    if ticket + 1 == frame.uniform(op.count, "the number of tickets"):
        tickets.write(_FIRST, np.zeros(1, np.uint32))


def _count(word: Memory) -> int:
    """Add one to a word, and give what it was."""
    return int(word.update("add", _FIRST, np.ones(1, np.uint32))[0])
