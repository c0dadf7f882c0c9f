"""Reductions and scans along the axes of a tile."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from warploom import ir
from warploom.ir import DType, Value, ops
from warploom.ir.dtypes import bool_, float32, float64, int32, int64
from warploom.language.combiners import trace_combiner
from warploom.language.operations import Axes, as_axes, index, where
from warploom.language.promotion import is_half, promote
from warploom.language.tiles import Axis, Tile, as_axis, axes_of, convert, describe, element_of
from warploom.language.tracer import active, refuse


def sum(tile: Tile, axis: Axes) -> Tile:
    """The sum along the current tile of one or more axes.

    16-bit floats give float32, and integers and bools give int64.
    """
    return Tile(_reduce("add", convert(tile, _sum_dtype(tile)), _present(tile, axis)))


def max(tile: Tile, axis: Axes) -> Tile:
    """The greatest element along the current tile of one or more axes, or NaN if any is."""
    return _extreme("max", tile, axis)


def min(tile: Tile, axis: Axes) -> Tile:
    """The least element along the current tile of one or more axes, or NaN if any is."""
    return _extreme("min", tile, axis)


def argmax(tile: Tile, axis: Axis) -> Tile:
    """The first position of the greatest element, as `wl.index` counts. NaN is the greatest."""
    return _position("max", tile, axis)


def argmin(tile: Tile, axis: Axis) -> Tile:
    """The first position of the least element, as `wl.index` counts. NaN is the least."""
    return _position("min", tile, axis)


def cumsum(tile: Tile, axis: Axis, reverse: bool = False) -> Tile:
    """The inclusive running sum along the current tile of an axis, in the dtype of `wl.sum`."""
    name, value = as_axis(axis).name, convert(tile, _sum_dtype(tile))
    _present(tile, axis)
    op = ops.Scan((value,), name, "add", _direction(reverse))
    return Tile(active().builder.value(op, value.type))


def reduce(combine: Callable[[Any, Any], Any], tiles: Any, axis: Axis, identity: Any) -> Any:
    """The elements along the current tile of an axis, combined in order.

    `combine(a, b)` must be associative and ignore `identity`. `a` is from the lower positions.
    `tiles` and `identity` are each one value or a tuple, and so are `a`, `b` and the result.
    """
    traced = trace_combiner(combine, tiles, as_axis(axis), identity)
    op = ops.Reduce(traced.combiner, traced.tiles, as_axis(axis).name, traced.captures)
    return traced.shaped(active().builder.emit(op, *op.total_types))


def scan(
    combine: Callable[[Any, Any], Any], tiles: Any, axis: Axis, identity: Any, reverse: bool = False
) -> Any:
    """For each position of the current tile, the elements up to and with it, combined in order.

    `a` is the part that comes earlier in the direction of the scan. The rest is as for `reduce`.
    """
    traced = trace_combiner(combine, tiles, as_axis(axis), identity)
    name, backwards = as_axis(axis).name, _direction(reverse)
    op = ops.Scan(traced.tiles, name, traced.combiner, backwards, traced.captures)
    return traced.shaped(active().builder.emit(op, *(tile.type for tile in op.tiles)))


def _direction(reverse: object) -> bool:
    if not isinstance(reverse, bool):
        refuse(f"reverse must be True or False, not {describe(reverse)}", "use a bool parameter")
    return reverse


def _position(extreme: ops.Combiner, tile: Tile, axis: Axis) -> Tile:
    builder, axes = active().builder, _present(tile, axis)
    positions, elements = index(axis), Tile(convert(tile, _comparison_dtype(tile)))
    is_short = isinstance(whole := axis._declaration, ops.Whole) and 0 < whole.extent < 2**31
    dtype, value = int32 if is_short else int64, elements._read()

    def in_one_pass() -> Value:
        pairs = value, builder.broadcast(positions.astype(dtype)._read(), value.tile)
        op = ops.Reduce(first_extreme(extreme, value.dtype, dtype), pairs, as_axis(axis).name)
        return builder.emit(op, *op.total_types)[1]

    def as_defined() -> Value:
        wins = elements == Tile(_reduce(extreme, value, axes))
        if value.dtype.is_float:
            wins |= elements != elements
        return min(where(wins, positions.astype(dtype), dtype.bounds[1]), axis)._read()

    return Tile(active().spelled_twice(in_one_pass, as_defined)).astype(int64)


@cache
def first_extreme(extreme: ops.Combiner, element: DType, position: DType) -> ops.Monoid:
    """On pairs of an element and its position. It commutes, since ties go by position."""
    a, i, b, j = arguments = tuple(Value(ir.Tile(dtype)) for dtype in 2 * (element, position))
    builder, nowhere = ir.Builder(ir.Block(arguments)), int(position.bounds[1])
    best, places = builder.apply(extreme, a, b), []
    for value, place in (a, i), (b, j):
        wins = builder.equal(value, best)
        if element.is_float:
            wins = builder.apply("or", wins, builder.apply("ne", value, value))
        places.append(builder.select(wins, place, nowhere))
    builder.block.yields = best, builder.apply("min", *places)
    nothing = ops.Monoid.plain(extreme, element).identity
    return ops.Monoid(f"arg{extreme}", (*nothing, nowhere), builder.block)


def _present(tile: Tile, axes: object) -> list[ir.Axis]:
    found = as_axes(axes)
    for axis in found:
        if axis not in axes_of(tile):
            refuse(
                f"{describe(tile)} has no axis {axis.name}",
                "name one of its own axes, or repeat it along this one with wl.full",
            )
    return found


def _sum_dtype(tile: Tile) -> DType:
    dtype = element_of(tile).dtype
    return int64 if not dtype.is_float else float64 if dtype == float64 else float32


def _comparison_dtype(tile: Tile) -> DType:
    dtype = promote(element_of(tile)).dtype
    return int32 if dtype == bool_ else float32 if is_half(dtype) else dtype


def _extreme(combiner: ops.Combiner, tile: Tile, axes: Axes) -> Tile:
    value = _reduce(combiner, convert(tile, _comparison_dtype(tile)), _present(tile, axes))
    return Tile(active().builder.cast(value, promote(element_of(tile)).dtype))


def _reduce(combiner: ops.Combiner, value: Value, axes: list[ir.Axis]) -> Value:
    for axis in axes:
        value = active().builder.reduce(combiner, value, axis.name)
    return value
