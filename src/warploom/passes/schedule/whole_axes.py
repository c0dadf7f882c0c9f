"""Moving the ops on a whole axis into a loop over its tiles."""

from __future__ import annotations

from warploom.ir import Axis, Block, Builder, Index, Op, Value, ops
from warploom.ir.rewrite import rewrite


def has_axis(value: Value, axis: str) -> bool:
    return any(own.name == axis for own in value.axes)


def ended_axis(op: Op) -> str | None:
    """The axis along which an op combines positions."""
    return op.axis if isinstance(op, ops.Reduce | ops.Dot) else None


def start_at(block: Block, axis: str, counter: Value) -> None:
    """Make a block's positions along a whole axis count from `counter`, and not from 0."""

    def rule(b: Builder, op: Op) -> Value | None:
        if isinstance(op, ops.Access):
            op.indices = tuple(
                Index(b.add(origin, b.mul(counter, dict(steps).get(axis, 0))), steps)
                for origin, steps in op.indices
            )
        if isinstance(op, ops.Iota) and op.result.axes == (Axis(axis),):
            return b.add(b.iota(Axis(axis), op.result.dtype), b.cast(counter, op.result.dtype))
        return None

    rewrite(block, rule)
