"""Thread-level ops on registers, and the registers that wgmma has a claim on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from warploom.emulator.interpreter import Fault, handles
from warploom.emulator.machine import Warpgroup
from warploom.emulator.shared import BASE
from warploom.emulator.values import scalar
from warploom.emulator.waiting import at
from warploom.ir import Op, Value, ops
from warploom.ir.arithmetic import Array
from warploom.ir.layout import expand

PLAIN, FENCED = 0, 1
"""A register's state. Any greater one is the stamp of the wgmma that has it in flight."""
_REGISTER_COUNTS = range(24, 257, 8)

_expand = cache(expand)


@dataclass
class Claimed:
    """Stands in for a tile that is fenced or in flight, with the state of each register."""

    array: Array
    states: Array
    ops: list[Op]
    """The op of each stamp."""

    def read(self) -> Array:
        if (stamp := self.states.max()) > FENCED:
            raise Fault(
                f"it reads the result of the wgmma{at(self.ops[stamp].location)}, "
                "which is still in flight",
                "take the tile from an await that covers the wgmma's group",
            )
        return self.array

    def tobytes(self) -> bytes:
        return self.array.tobytes()


def claimed(frame: Warpgroup, value: Value) -> Claimed:
    """Any tile with its registers' states, without reading it."""
    held = frame.values[value]
    if isinstance(held, Claimed):
        return held
    return Claimed(held, np.full(value.tile.elements, PLAIN), frame.clocks.ops)


@handles(ops.Pick)
def _pick(frame: Warpgroup, op: ops.Pick) -> None:
    numbers, held = op.start + _expand(op.pattern), frame.held(op.sources)
    arrays = [source.array if isinstance(source, Claimed) else source for source in held]
    threads = max(map(len, arrays))
    rows = [array.reshape(len(array), -1) for array in arrays]
    rows = [row if len(row) == threads else row.repeat(threads, axis=0) for row in rows]
    registers = rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)
    picked = registers.take(numbers, axis=1).reshape(threads, *op.result.tile.shape)
    if any(isinstance(source, Claimed) for source in held):
        states = np.concatenate([claimed(frame, source).states for source in op.sources])
        frame.give(Claimed(picked, states[numbers], frame.clocks.ops))
    else:
        frame.give(picked)


@handles(ops.ThreadId)
def _thread_id(frame: Warpgroup, op: ops.ThreadId) -> None:
    frame.give((frame.threads - frame.block.warps.start * frame.run.lanes).astype(np.int32))


@handles(ops.SharedBase)
def _shared_base(frame: Warpgroup, op: ops.SharedBase) -> None:
    frame.give(scalar(BASE, op.result))


@handles(ops.Elect)
def _elect(frame: Warpgroup, op: ops.Elect) -> None:
    frame.whole_warps()
    frame.give(frame.threads % frame.run.lanes == 0)


@handles(ops.Ballot)
def _ballot(frame: Warpgroup, op: ops.Ballot) -> None:
    frame.whole_warps()
    lanes = frame.run.lanes
    votes = frame.each(op.mask).reshape(-1, lanes) << np.arange(lanes)
    frame.give(votes.sum(axis=1).astype(np.uint32).repeat(lanes))


@handles(ops.Shuffle)
def _shuffle(frame: Warpgroup, op: ops.Shuffle) -> None:
    frame.whole_warps()
    lanes, threads = frame.run.lanes, np.arange(len(frame.threads))
    own, operand = threads % lanes, frame[op.lane] % lanes
    if op.mode == "up":
        other = np.where(own >= operand, own - operand, own)
    else:
        other = own ^ operand if op.mode == "xor" else operand
    frame.give(frame.each(op.tile)[threads - own + other])


@handles(ops.Variable)
def _variable(frame: Warpgroup, op: ops.Variable) -> None:
    frame.variables[op.result] = frame[op.initial]


@handles(ops.Get)
def _get(frame: Warpgroup, op: ops.Get) -> None:
    frame.give(frame.variables[op.variable])


@handles(ops.Set)
def _set(frame: Warpgroup, op: ops.Set) -> None:
    value = frame[op.value]
    if frame.active is not None:
        value = np.where(frame.active, value, frame.variables[op.variable])
    frame.variables[op.variable] = value


@handles(ops.SetRegisters)
def _set_registers(frame: Warpgroup, op: ops.SetRegisters) -> None:
    frame.check_whole()
    if op.count not in _REGISTER_COUNTS:
        raise Fault(f"a thread's registers are a multiple of 8 from 24 to 256, not {op.count}")
