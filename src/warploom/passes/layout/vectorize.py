"""Chooses how many elements each instruction of a load, a store or an atomic sum moves.

    %x = load(%t, [%i + i])       →       %x = load(%t, [%i + i], vector=[i, 4])

A vector must be contiguous, aligned, in one thread's registers, and masked as a whole. Where
short rows lie back to back, it may run on from one into the next.
"""

from __future__ import annotations

from warploom.ir import Program, ops
from warploom.ir.ops.memory import adds_narrow_floats
from warploom.passes.analysis.accesses import vector_of
from warploom.passes.analysis.dense_rows import joined_rows
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.targets import Target


def vectorize(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)
    for op in program.body.walk():
        if isinstance(op, ops.Load | ops.Store):
            op.vector = vector_of(op, ranges)
            if rows := joined_rows(op, ranges):
                op.vector, op.rows = (rows.inner, rows.width), (rows.outer, rows.length)
        elif isinstance(op, ops.Atomic) and has_vectors(op, context.target):
            op.vector = vector_of(op, ranges)


def has_vectors(atomic: ops.Atomic, target: Target) -> bool:
    return target.vector_atomics and adds_narrow_floats(atomic.function, atomic.tile.dtype)
