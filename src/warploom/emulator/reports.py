"""What a kernel prints, and the errors that it reports."""

from __future__ import annotations

from functools import partial

import numpy as np

from warploom.emulator.interpreter import Fault, Frame, handles
from warploom.emulator.tensors import Memory
from warploom.ir import Block, logs, ops


@handles(ops.Report)
def _report(frame: Frame, op: ops.Report) -> None:
    mask = frame[op.mask]
    columns = [np.broadcast_to(frame[value], mask.shape)[mask] for value in op.values]
    for place in range(int(mask.sum())):
        frame.run.lines.append(logs.Line(op, [column[place] for column in columns]))


@handles(ops.Message)
def _message(frame: Frame, op: ops.Message) -> None:
    """Its log is read when the call ends."""


@handles(ops.Trap)
def _trap(frame: Frame, op: ops.Trap) -> None:
    raise Fault("it traps")


def heard(host: Frame, program: Block) -> list[logs.Line]:
    """All that a call has reported so far, directly or through logs."""
    lines, messages = host.run.lines, program.find(ops.Message)
    for log in dict.fromkeys(message.log for message in messages if message.log in host.values):
        own = [message for message in messages if message.log is log]
        lines += logs.read(own, partial(_first_rows, host.values[log]))
    return lines


def _first_rows(log: Memory, count: int) -> logs.Rows:
    return log.bits.view(np.int64).reshape(log.shape)[:count]
