"""Renaming and moving an axis, for the passes that merge or copy loops."""

from __future__ import annotations

from collections.abc import Mapping

from warploom.ir import Axis, Block, Builder, Index, Op, Program, Tile, Value, ops
from warploom.ir.rewrite import rewrite, values_in
from warploom.passes.analysis.value_ranges import ValueRanges


def rename_axes(block: Block, names: Mapping[str, str]) -> None:
    """Rename axes in every type, index and attribute of a block."""
    for value in values_in(block):
        if value.axes:
            axes = (Axis(names.get(name, name), size) for name, size in value.axes)
            value.type = Tile.of(value.dtype, axes)
    for op in block.walk():
        if isinstance(op, ops.Access):
            op.indices = tuple(
                Index(origin, tuple(sorted((names.get(a, a), step) for a, step in steps)))
                for origin, steps in op.indices
            )
        elif isinstance(op, ops.Parallel):
            op.axes = tuple(axis and names.get(axis, axis) for axis in op.axes)
        elif isinstance(op, ops.Reduce | ops.Scan | ops.Dot | ops.TileSize | ops.For) and op.axis:
            op.axis = names.get(op.axis, op.axis)


def start_at(block: Block, axis: str, first: Value) -> None:
    """Make a block's positions along a whole axis count from `first`, and not from 0."""

    def rule(b: Builder, op: Op) -> Value | None:
        if isinstance(op, ops.Access):
            op.indices = tuple(
                Index(b.add(origin, b.mul(first, dict(steps)[axis])), steps)
                if axis in dict(steps)
                else Index(origin, steps)
                for origin, steps in op.indices
            )
        if isinstance(op, ops.Iota) and op.result.axes == (Axis(axis),):
            return b.add(b.cast(first, op.result.dtype), b.iota(Axis(axis), op.result.dtype))
        return None

    rewrite(block, rule)


def fresh_axis(name: str, taken: set[str]) -> str:
    """A new name under the same label, which is added to `taken`."""
    while name in taken:
        name += "'"
    taken.add(name)
    return name


def axis_names(program: Program) -> set[str]:
    ranges = ValueRanges(program)
    return {*ranges.axes, *ranges.wholes}
