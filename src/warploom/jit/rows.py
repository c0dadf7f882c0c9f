"""Whether a kernel treats each index of its first parallel axis alone, as a member of a batch."""

from __future__ import annotations

from warploom.ir import Op, Value, constant_of, ops
from warploom.ir.rewrite import users, written_tensors
from warploom.language.tracing import Traced


def stackable(traced: Traced) -> frozenset[str]:
    """The tensors that may be joined along their first dimensions, to make several calls in one.

    They have every output among them, or else there are none. The other tensors must be the same
    in all the calls, and these must be equally long.
    """
    body = traced.program.body
    loops = [op for op in body.ops if isinstance(op, ops.Parallel) and op.stops]
    steps = {x.body.arguments[0]: ((x.axes[0], 1),) if x.axes[0] else () for x in loops}
    axes = {loop.axes[0] for loop in loops} - {None}
    accesses = body.find(ops.Access)
    by_row = {x for x in accesses if x.indices and x.indices[0] in steps.items()}
    tensors, uses = {access.tensor for access in by_row}, users(body)

    def is_length(value: Value) -> bool:
        return (
            isinstance(value.op, ops.Size) and value.op.tensor in tensors and not value.op.dimension
        )

    def spans(op: object, length: Value) -> bool:
        """Whether a use of the number of rows only makes a loop, or a tensor, that long."""
        if isinstance(op, ops.Temporary):
            return op.result in tensors and length not in op.shape[1:]
        return (
            op in loops
            and isinstance(op, ops.Parallel)
            and op.operands.count(length) == 1
            and (op.stops[0] is length)
        )

    def is_local(op: Op) -> bool:
        """Whether an op neither knows which row it is in, nor looks at another."""
        if isinstance(op, ops.Access):
            named = [axis for index in op.indices[op in by_row :] for axis, _ in index.steps]
            counted = sum(value in steps for value in op.operands)
            return (op.tensor in tensors) == (op in by_row) == counted and axes.isdisjoint(named)
        if isinstance(op, ops.Size) and is_length(op.result):
            return all(spans(user, op.result) for user in uses[op.result])
        if isinstance(op, ops.Temporary):
            return op.result not in tensors or is_length(op.shape[0])
        if isinstance(op, ops.TileSize):
            return op.axis not in axes or all(user in loops for user in uses[op.result])
        return isinstance(op, ops.SameSize) or getattr(op, "axis", None) not in axes

    names = frozenset(tensor.hint for tensor in tensors if tensor in body.arguments)
    holds = (
        written_tensors(body) <= tensors
        and all(constant_of(loop.starts[0]) == 0 and is_length(loop.stops[0]) for loop in loops)
        and all(user in by_row for counter in steps for user in uses[counter])
        and all(map(is_local, body.walk()))
        and not any((name, 0) in traced.pins for name in names)
    )
    return names if holds else frozenset()
