"""Starts each row of a temporary at a multiple of 16 bytes, where a loop with dots accesses it.

    %t = temporary([%m, %n]) : tensor(f32, [?, ?], [?, 1])    →    … tensor(f32, [?, ?], [4?, 1])

TMA and vectors can then reach it whatever its sizes are. Its shape stays as it is.
"""

from __future__ import annotations

from dataclasses import replace

from warploom.ir import Fact, Program, Tensor, ops
from warploom.passes.analysis.accesses import VECTOR_BYTES
from warploom.passes.analysis.value_ranges import divisor_of
from warploom.passes.context import Context

_SHORT_ROW_BYTES = 128
"""Rows that are known to be shorter stay dense, as padding would be much of their traffic."""


def pad_rows(program: Program, context: Context) -> None:
    loops = [loop for loop in program.body.find(ops.Parallel) if loop.body.find(ops.Dot)]
    for tensor in {access.tensor for loop in loops for access in loop.body.find(ops.Access)}:
        if isinstance(tensor.op, ops.Temporary) and tensor.tensor.rank > 1:
            tensor.type = _padded(tensor.tensor)


def _padded(kind: Tensor) -> Tensor:
    unit, row = VECTOR_BYTES // kind.dtype.bytes, kind.strides[-2]
    short = row.value is not None and row.value * kind.dtype.bytes < _SHORT_ROW_BYTES
    if short or divisor_of(row) % unit == 0:
        return kind
    return replace(kind, strides=(*[Fact(None, unit)] * (kind.rank - 1), Fact(1)))
