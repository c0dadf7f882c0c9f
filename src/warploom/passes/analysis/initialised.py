"""Which tensors a pass may read more of than the kernel does."""

from __future__ import annotations

from warploom.ir import Program, Value, constant_of, ops
from warploom.passes.analysis.value_ranges import ValueRanges


def is_initialised(tensor: Value, program: Program, ranges: ValueRanges) -> bool:
    """Whether it is an argument, or a temporary whose first access is sure to write all of it."""
    if not isinstance(tensor.op, ops.Temporary):
        return True
    first = next(op for op in program.body.find(ops.Access) if op.tensor is tensor)
    loops = (op for op in program.body.walk() if isinstance(op, ops.Parallel))
    if (
        not isinstance(first, ops.Store)
        or first.mask
        or all(first not in x.body.ops for x in loops)
    ):
        return False
    spans = [ranges.span_of(index) for index in first.indices]
    return len(set(first.indices)) == len(spans) and all(
        span and constant_of(span.start) == 0 and ranges.is_size(span.stop, tensor, dimension)
        for dimension, span in enumerate(spans)
    )
