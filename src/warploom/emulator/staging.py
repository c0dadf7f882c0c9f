"""The tile level's shared buffers, pipelines and roles. Copies and multiplies finish at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom.emulator.interpreter import Fault, Frame, execute, handles
from warploom.emulator.tiles import load, locate
from warploom.emulator.values import scalar
from warploom.emulator.waiting import Coroutine, interleave
from warploom.ir import Op, ops
from warploom.ir.arithmetic import FUNCTIONS, Array


@dataclass
class _Slot:
    tile: Array | None = None
    written: Array | np.bool_ = np.False_


@dataclass
class _Buffer:
    """Shared memory for tiles. Used as one tile, it is its first slot."""

    slots: list[_Slot]

    def read(self) -> Array:
        slot = self.slots[0]
        if slot.tile is None or not slot.written.all():
            raise Fault("uninitialised: it reads a shared buffer that has not been written in full")
        return slot.tile

    def write(self, tile: Array, mask: Array | None = None) -> None:
        slot = self.slots[0]
        if mask is None:
            slot.tile, slot.written = tile, np.True_
        else:
            slot.tile = tile if slot.tile is None else np.where(mask, tile, slot.tile)
            slot.written = slot.written | mask


@dataclass
class _View:
    buffer: _Buffer
    op: ops.View

    def read(self) -> Array:
        """A tile's axes are in order of name, and a buffer's in the order of memory."""
        whole, part = (
            [name for name, _ in x.shared.axes] for x in (self.op.buffer, self.op.result)
        )
        stored = self.buffer.read().transpose(0, *(1 + sorted(whole).index(x) for x in whole))
        stored = stored[..., self.op.start : self.op.start + self.op.result.shared.axes[-1].size]
        return stored.transpose(0, *(1 + part.index(name) for name in sorted(part)))


@dataclass
class _Pipeline:
    """How many slots have been through each of the four steps.

    A joint pipeline has a `leader`, which counts the load role's acquires and commits.
    """

    op: ops.Pipeline
    acquired: int = 0
    committed: int = 0
    waited: int = 0
    released: int = 0
    leader: _Pipeline | None = None

    def __str__(self) -> str:
        return (
            f"a {self.op.engine} pipeline of {self.op.slots} ({self.acquired} acquired, "
            f"{self.committed} committed, {self.waited} waited for, {self.released} released)"
        )


def _side(frame: Frame, op: ops.Acquire | ops.Commit) -> _Pipeline:
    """The counts that a producer's step belongs to."""
    pipeline: _Pipeline = frame.values[op.pipeline]
    return pipeline.leader if pipeline.leader and not op.dependent else pipeline


@handles(ops.Allocate)
def _allocate(frame: Frame, op: ops.Allocate) -> None:
    frame.give(_Buffer([_Slot() for _ in range(op.result.shared.slots)]))


@handles(ops.Slot)
def _slot(frame: Frame, op: ops.Slot) -> None:
    slots, number = frame.values[op.buffer].slots, frame.uniform(op.number, "a slot's number")
    if not 0 <= number < len(slots):
        raise Fault(f"out of bounds: a buffer of {len(slots)} slots has no slot {number}")
    frame.give(_Buffer([slots[number]]))


@handles(ops.View)
def _view(frame: Frame, op: ops.View) -> None:
    frame.give(_View(frame.values[op.buffer], op))


@handles(ops.Write)
def _write(frame: Frame, op: ops.Write) -> None:
    mask = frame.aligned(op.mask, op.tile.axes) if op.mask else None
    frame.values[op.buffer].write(frame[op.tile], mask)


@handles(ops.Update)
def _update(frame: Frame, op: ops.Update) -> None:
    bins, tile = frame[op.buffer].copy(), frame[op.tile]
    positions = np.broadcast_to(frame.aligned(op.positions, op.tile.axes), tile.shape)
    if ((positions < 0) | (positions >= bins.size)).any():
        raise Fault(f"out of bounds: it updates a position outside a buffer of {bins.size}")
    combine: Any = FUNCTIONS[op.combiner].compute
    combine.at(bins[0], positions, tile)
    frame.values[op.buffer].write(bins, None)


@handles(ops.Read)
def _read(frame: Frame, op: ops.Read) -> None:
    frame.give(frame[op.buffer])


@handles(ops.Pipeline)
def _pipeline(frame: Frame, op: ops.Pipeline) -> None:
    frame.give(_Pipeline(op, leader=_Pipeline(op) if op.joint else None))


@handles(ops.Acquire)
def _acquire(frame: Frame, op: ops.Acquire) -> Coroutine:
    whole, pipeline = frame.values[op.pipeline], _side(frame, op)

    def limit() -> int:
        return int(pipeline.leader.committed if pipeline.leader else whole.released + slots)

    slots = pipeline.op.slots
    yield from frame.until(
        lambda: pipeline.acquired < limit(), lambda: f"for a free slot of {pipeline}"
    )
    frame.give(scalar(pipeline.acquired % pipeline.op.slots, op.result))
    pipeline.acquired += 1


@handles(ops.CopyIn, ops.CopyPixels, ops.CopyRows)
def _copy_in(frame: Frame, op: ops.CopyIn | ops.CopyPixels | ops.CopyRows) -> None:
    step = op.buffer.op.number.op if isinstance(op.buffer.op, ops.Slot) else None
    pipeline = _side(frame, step) if isinstance(step, ops.Acquire) else frame.values[op.pipeline]
    if pipeline.acquired == pipeline.committed:
        raise Fault(f"it copies with no slot acquired from {pipeline}")
    if isinstance(op, ops.CopyRows):
        offsets, live = locate(frame, op, op.rows, op.columns)
    elif isinstance(op, ops.CopyPixels):
        offsets, live = locate(frame, op, clips=True)
    else:
        offsets, live = locate(frame, op, op.mask, clips=pipeline.op.engine == "tma")
    part = None
    if isinstance(op, ops.CopyIn) and op.rows:
        (first, count), outer = op.rows, op.buffer.shared.axes[0]
        rows = np.indices(live.shape)[1 + op.tile.axes.index(outer)]
        part = (first <= rows) & (rows < first + count)
        live &= part
    frame.values[op.buffer].write(load(frame, op, offsets, live, None), part)


@handles(ops.Commit)
def _commit(frame: Frame, op: ops.Commit) -> None:
    pipeline = _side(frame, op)
    if pipeline.acquired == pipeline.committed:
        raise Fault(f"it commits with no slot acquired from {pipeline}")
    pipeline.committed += 1


@handles(ops.Wait)
def _wait(frame: Frame, op: ops.Wait) -> Coroutine:
    pipeline: _Pipeline = frame.values[op.pipeline]
    yield from frame.until(
        lambda: pipeline.waited < pipeline.committed, lambda: f"for a commit to {pipeline}"
    )
    frame.give(scalar(pipeline.waited % pipeline.op.slots, op.result))
    pipeline.waited += 1


@handles(ops.Oldest)
def _oldest(frame: Frame, op: ops.Oldest) -> None:
    pipeline: _Pipeline = frame.values[op.pipeline]
    if pipeline.released == pipeline.waited:
        raise Fault(f"it holds no slot of {pipeline}")
    frame.give(scalar(pipeline.released % pipeline.op.slots, op.result))


@handles(ops.Release)
def _release(frame: Frame, op: ops.Release) -> None:
    pipeline: _Pipeline = frame.values[op.pipeline]
    if op.when and not frame.uniform(op.when, "a release's condition"):
        return
    if pipeline.released == pipeline.waited:
        raise Fault(f"it releases a slot that it has not waited for, of {pipeline}")
    pipeline.released += 1


@handles(ops.Drain)
def _drain(frame: Frame, op: ops.Drain) -> Coroutine:
    pipeline: _Pipeline = frame.values[op.pipeline]
    if pipeline.op.engine == "copy":
        pipeline.waited = pipeline.released = pipeline.committed
    yield from frame.until(
        lambda: pipeline.released == pipeline.committed, lambda: f"to drain {pipeline}"
    )


@handles(ops.Roles)
def _roles(frame: Frame, op: ops.Roles) -> Coroutine:
    return interleave(
        execute(frame.fork(f"the {kind} role of {frame.name}"), block)
        for kind, block in op.by_kind.items()
    )


@handles(ops.Await, level="tiles")
def _await(frame: Frame, op: ops.Await) -> None:
    frame.bind(op.results, frame.held(op.tiles))


@handles(ops.NextTeam)
def _next_team(frame: Frame, op: ops.NextTeam) -> Coroutine:
    yield from execute(frame, op.body)


@handles(ops.Barrier, ops.Fence, ops.PingPong, level="tiles")
def _order(frame: Frame, op: Op) -> None:
    """A block has one thread of control for each role, so there is nothing to order."""
