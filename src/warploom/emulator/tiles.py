"""The tile level's launches and its accesses to global memory."""

from __future__ import annotations

import numpy as np

from warploom.emulator import races, tensors
from warploom.emulator.clocks import Clocks
from warploom.emulator.interpreter import Fault, Frame, execute, handles
from warploom.emulator.launch import enter_block, run_blocks
from warploom.emulator.shadows import History
from warploom.emulator.tensors import Memory
from warploom.emulator.values import scalar
from warploom.emulator.waiting import Coroutine
from warploom.ir import Axis, Index, Value, ops
from warploom.ir.arithmetic import Array

_FIRST = np.zeros(1, np.int64)
_ONE_THREAD = np.zeros(1, np.int64)
"""To the race detector, a block of this level is one warp with one lane."""


@handles(ops.Launch, level="tiles")
def _launch(host: Frame, op: ops.Launch) -> None:
    def start(number: int, count: int, history: History) -> list[Coroutine]:
        frame = host.fork(f"block {number}")
        frame.detector = races.Detector(history, Clocks(range(number, number + 1), 1, 1))
        enter_block(frame, op, number, count)
        return [execute(frame, op.body)]

    run_blocks(host, op, 1, start)


def _positions(frame: Frame, index: Index, axes: tuple[Axis, ...], shape: tuple[int, ...]) -> Array:
    positions = frame.aligned(index.origin, axes)
    for name, step in index.steps:
        along = [size if axis.name == name else 1 for axis, size in zip(axes, shape, strict=True)]
        positions = positions + step * np.arange(np.prod(along)).reshape(along)
    return positions


def _add_digits(frame: Frame, op: ops.CopyPixels, indices: list[Array]) -> None:
    along_rows = Index(op.first, ((op.buffer.shared.axes[0].name, 1),))
    number = _positions(frame, along_rows, op.tile.axes, op.tile.shape)
    for dimension, count, stride in zip(op.dimensions, op.counts, op.strides, strict=False):
        number, digit = np.divmod(number, frame[count])
        indices[dimension] = indices[dimension] + digit * frame[stride]
    indices[op.dimensions[-1]] = indices[op.dimensions[-1]] + number


def locate(
    frame: Frame, op: ops.Access, *masks: Value | None, clips: bool = False
) -> tuple[Array, Array]:
    """The offset of each position of an access, and whether it touches memory.

    In a masked program, only an access that `clips` may leave positions outside unmasked.
    """
    memory: Memory = frame.values[op.tensor]
    axes = op.tile.axes
    shape = frame.shape(axes)
    indices = [_positions(frame, index, axes, shape) for index in op.indices]
    if isinstance(op, ops.CopyPixels):
        _add_digits(frame, op, indices)
    offsets, live = np.zeros((1, *shape), np.int64), np.ones((1, *shape), bool)
    for mask in filter(None, masks):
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


def load(frame: Frame, op: ops.Access, offsets: Array, live: Array, fill: Value | None) -> Array:
    """The tile that an access reads."""
    memory = frame.values[op.tensor]
    tile = tensors.load(frame, memory, offsets, live, fill)
    if detector := races.watching(frame, memory):
        detector.load(op, memory, offsets[live], _ONE_THREAD)
    return tile


@handles(ops.Load)
def _load(frame: Frame, op: ops.Load) -> None:
    frame.give(load(frame, op, *locate(frame, op, op.mask), op.fill))


@handles(ops.Store, ops.StoreRows)
def _store(frame: Frame, op: ops.Store | ops.StoreRows) -> None:
    masks = (op.mask,) if isinstance(op, ops.Store) else (op.rows, op.columns)
    offsets, live = locate(frame, op, *masks)
    races.store(frame, frame.values[op.tensor], offsets[live], frame[op.value][live], _ONE_THREAD)


@handles(ops.CopyOut, ops.CopyOutSlot)
def _copy_out(frame: Frame, op: ops.CopyOut | ops.CopyOutSlot) -> None:
    offsets, live = locate(frame, op, None, clips=True)
    values = frame[op.value if isinstance(op, ops.CopyOut) else op.buffer][live]
    if op.add:
        _update(frame, op.tensor, "add", "relaxed", offsets[live], values)
    else:
        races.store(frame, frame.values[op.tensor], offsets[live], values, _ONE_THREAD)


@handles(ops.Atomic)
def _atomic(frame: Frame, op: ops.Atomic) -> None:
    offsets, live = locate(frame, op, op.mask)
    operands = [
        np.broadcast_to(frame.aligned(value, op.result.axes), live.shape)[live]
        for value in (op.value, op.expected)
        if value
    ]
    old = np.zeros(live.shape, op.result.dtype.numpy)
    old[live] = _update(frame, op.tensor, op.function, op.order, offsets[live], *operands)
    frame.give(old)


@handles(ops.Poll)
def _poll(frame: Frame, op: ops.Poll) -> Coroutine:
    offsets, live = locate(frame, op, op.mask)
    if op.expected:
        memory, stamp = frame.values[op.tensor], frame[op.expected][0]

        def missing() -> int:
            return int(np.count_nonzero(memory.read(offsets[live]) >> 32 != stamp))

        yield from frame.until(lambda: not missing(), lambda: f"for {missing()} stamped words")
    words = np.zeros(live.shape, np.uint64)
    words[live] = _update(frame, op.tensor, "load", "relaxed", offsets[live])
    frame.give(words)


def _update(
    frame: Frame, tensor: Value, function: str, order: ops.Order, offsets: Array, *operands: Array
) -> Array:
    memory: Memory = frame.values[tensor]
    old, changed = memory.update(function, offsets, *operands)
    if detector := races.watching(frame, memory):
        detector.atomic(frame.op, function, order, memory, offsets, _ONE_THREAD, changed)
    return old


@handles(ops.GridBarrier)
def _grid_barrier(frame: Frame, op: ops.GridBarrier) -> Coroutine:
    arrivals, blocks = frame.values[op.arrivals], frame.uniform(op.count, "the number of blocks")
    goal = (_count(frame, op.arrivals, "release") // blocks + 1) * blocks

    def missing() -> int:
        return goal - int(arrivals.read(_FIRST)[0])

    yield from frame.until(lambda: missing() <= 0, lambda: f"for {missing()} more blocks")
    _update(frame, op.arrivals, "load", "acquire", _FIRST)


@handles(ops.Signal)
def _signal(frame: Frame, op: ops.Signal) -> None:
    place = frame.uniform(op.place, "a counter's number")
    counter = _counters(frame, op.counters, place, place + 1)
    _update(frame, op.counters, "add", "release", counter, frame[op.amount])


@handles(ops.WaitFor)
def _wait_for(frame: Frame, op: ops.WaitFor) -> Coroutine:
    for run in zip(op.firsts, op.stops, op.goals, strict=True):
        yield from _reach(frame, op, *(frame.uniform(x, "what it waits for") for x in run))


def _reach(frame: Frame, op: ops.WaitFor, first: int, stop: int, goal: int) -> Coroutine:
    if goal > 0 and first < stop:
        memory, counters = frame.values[op.counters], _counters(frame, op.counters, first, stop)
        yield from frame.until(
            lambda: memory.read(counters).min() >= goal, lambda: f"for {op.waits_for}"
        )
        _update(frame, op.counters, "load", "acquire", counters)


def _counters(frame: Frame, tensor: Value, first: int, stop: int) -> Array:
    memory: Memory = frame.values[tensor]
    if first < 0 or stop > memory.shape[0]:
        raise Fault(f"out of bounds: there are {memory.shape[0]} counters, not {first} to {stop}")
    return np.arange(first, stop) * memory.strides[0]


@handles(ops.ClaimTile)
def _claim_tile(frame: Frame, op: ops.ClaimTile) -> None:
    frame.give(scalar(number := _count(frame, op.tile_counter, "relaxed"), op.result))
    if number + 1 == frame.uniform(op.count, "the number of tiles"):
        _update(frame, op.tile_counter, "store", "relaxed", _FIRST, np.zeros(1, np.uint32))


def _count(frame: Frame, word: Value, order: ops.Order) -> int:
    """Add one to a word, and give what it was."""
    return int(_update(frame, word, "add", order, _FIRST, np.ones(1, np.uint32))[0])
