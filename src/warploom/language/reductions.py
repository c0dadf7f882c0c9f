"""Reductions and scans along the axes of a tile."""

from __future__ import annotations

from warploom import ir
from warploom.ir import DType, Value, ops
from warploom.ir.dtypes import bool_, float32, float64, int32, int64
from warploom.language.operations import Axes, as_axes, index, where
from warploom.language.promotion import is_half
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
    positions, axes = index(axis), _present(tile, axis)
    elements = Tile(convert(tile, _comparison_dtype(tile)))
    wins = elements == Tile(_reduce("max", elements._read(), axes))
    if elements.dtype.is_float:
        wins |= elements != elements
    is_short = isinstance(whole := axis._declaration, ops.Whole) and 0 < whole.extent < 2**31
    dtype = int32 if is_short else int64
    return min(where(wins, positions.astype(dtype), dtype.bounds[1]), axis).astype(int64)


def cumsum(tile: Tile, axis: Axis) -> Tile:
    """The inclusive running sum along the current tile of an axis, in the dtype of `wl.sum`."""
    name, value = as_axis(axis).name, convert(tile, _sum_dtype(tile))
    _present(tile, axis)
    return Tile(active().builder.value(ops.Scan(value, name), value.type))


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
    dtype = element_of(tile).dtype
    return int32 if dtype == bool_ else float32 if is_half(dtype) else dtype


def _extreme(combiner: ops.Combiner, tile: Tile, axes: Axes) -> Tile:
    value = _reduce(combiner, convert(tile, _comparison_dtype(tile)), _present(tile, axes))
    return Tile(active().builder.cast(value, element_of(tile).dtype))


def _reduce(combiner: ops.Combiner, value: Value, axes: list[ir.Axis]) -> Value:
    for axis in axes:
        op = ops.Reduce(combiner, value, axis.name)
        value = active().builder.value(op, value.tile.without(axis.name))
    return value
