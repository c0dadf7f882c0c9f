"""Builds the serial loop that does some ops' work along a `whole` axis a tile at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain

from warploom.ir import Axis, Block, Builder, Index, Op, Tile, Value, ops
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import clone
from warploom.passes.simplify.axes import rename_axes


def walk(
    b: Builder, originals: Sequence[Op], axis: str, name: str, extent: int
) -> dict[Op, Sequence[Value]]:
    """Emit the loop, with `name` for its axis. Give the totals of the ops that combine along it.

    No op may use such a total, and all scans along the axis must go one way.
    """
    firsts: dict[Op, Sequence[Value]] = {}
    for op in originals:
        if isinstance(op, ops.Reduce | ops.Scan) and op.axis == axis:
            firsts[op] = b.identity(op.monoid, op.total_types[0])
        elif isinstance(op, ops.Dot) and op.axis == axis:
            firsts[op] = [
                op.accumulator or b.broadcast(b.constant(0, op.result.dtype), op.result.tile)
            ]
    reverse = any(isinstance(op, ops.Scan) and op.reverse for op in firsts)
    olds = {op: [Value(value.type) for value in values] for op, values in firsts.items()}
    counter, mapping = Value(Tile(int64), axis), dict[Value, Value]()
    with b.inside(Block((counter, *chain(*olds.values())))) as body:
        for original in originals:
            twin = _copy(b, original, mapping, axis, counter)
            if original in olds:
                news, scanned = _carry(b, twin, olds[original], reverse)
                body.yields += news
                mapping.update(zip(original.results, scanned, strict=False))
    rename_axes(body, {axis: name})
    bounds = b.constant(0), b.constant(extent), b.value(ops.TileSize(name), Tile(int64))
    loop = ops.For(*bounds, tuple(chain(*firsts.values())), body, name, reverse=reverse)
    results = iter(b.emit(loop, *(value.type for value in loop.initial)))
    return {op: [next(results) for _ in values] for op, values in firsts.items()}


def tells_apart(index: Index, axis: str, wholes: Mapping[str, int]) -> bool:
    """Whether an index differs for all positions of an axis, whatever the other whole axes' are."""
    steps = {name: abs(step) for name, step in index.steps if step and name in wholes}
    if axis not in steps or any(name in wholes for name, _ in index.origin.axes):
        return False
    reach = 0
    for name in sorted(steps, key=steps.__getitem__):
        if wholes[name] > 1 and steps[name] <= reach:
            return False
        reach += steps[name] * (wholes[name] - 1)
    return True


def _copy(b: Builder, original: Op, mapping: dict[Value, Value], axis: str, counter: Value) -> Op:
    """Copy an op for the tile at `counter`."""
    op = clone(original, mapping)
    b.location = op.location
    if isinstance(op, ops.Access):
        op.indices = tuple(
            Index(b.add(origin, b.mul(counter, dict(steps).get(axis, 0))), steps)
            for origin, steps in op.indices
        )
    b.block.ops.append(op)
    if isinstance(op, ops.Iota) and op.result.axes == (Axis(axis),):
        mapping[original.result] = b.add(op.result, b.cast(counter, op.result.dtype))
    return op


def _carry(
    b: Builder, op: Op, olds: Sequence[Value], reverse: bool
) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """Join one tile's op to the tiles before. Give what to carry on, and a scan's true results."""
    if isinstance(op, ops.Scan):
        scanned = b.combine(op.monoid, olds, op.results, op.captures)
        totals = b.emit(op.reduction(), *op.total_types)
        return b.combine(op.monoid, olds, totals, op.captures), scanned
    if isinstance(op, ops.Reduce):
        monoid = op.monoid.flipped if reverse else op.monoid
        return b.combine(monoid, olds, op.results, op.captures), ()
    assert isinstance(op, ops.Dot)
    (op.accumulator,) = olds
    return op.results, ()
