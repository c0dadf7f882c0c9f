"""`take`, `sort` and `topk`, which move a tile's elements along a whole axis."""

from __future__ import annotations

from warploom import ir
from warploom.ir import ops
from warploom.ir.dtypes import bool_, int32, int64, uint8, uint64
from warploom.language.operations import index as positions_of
from warploom.language.operations import minimum
from warploom.language.promotion import promote
from warploom.language.tiles import (
    Axis,
    Operand,
    Tile,
    as_axis,
    axes_of,
    convert,
    describe,
    element_of,
)
from warploom.language.tracer import active, refuse


def take(tile: Tile, axis: Axis, index: Operand) -> Tile:
    """The tile's elements at `index` along a whole axis, and 0 outside it.

    The result has the axes of `index` in place of `axis`.
    """
    builder, extent = active().builder, _extent_along("take", tile, axis)
    if not element_of(index).dtype.is_integer:
        refuse(f"an index must be an integer, not {describe(index)}", "convert it with .astype()")
    if element_of(index).dtype == uint64:
        index = minimum(index, extent)
    value, name, places = tile._read(), as_axis(axis).name, convert(index, int64)
    result = ir.Tile.of(value.dtype, value.tile.without(name).axes + places.axes)
    if not extent:
        return Tile(builder.broadcast(builder.constant(0, value.dtype), result))
    return Tile(builder.value(ops.Take(value, name, places, extent), result))


def sort(tile: Tile, axis: Axis, descending: bool = False) -> tuple[Tile, Tile]:
    """The elements along a whole axis in order, and the int64 positions that they came from.

    Equal elements keep their order, and NaN is the greatest.
    """
    if not isinstance(descending, bool):
        problem = f"descending must be True or False, not {describe(descending)}"
        refuse(problem, "use a bool parameter")
    return _sorted(tile, axis, axis, _extent_along("sort", tile, axis), descending)


def topk(tile: Tile, axis: Axis, places: Axis) -> tuple[Tile, Tile]:
    """The greatest elements along a whole axis, and their int64 positions, laid along `places`.

    The greatest comes first, NaN is the greatest, and ties go to the lower position.
    """
    extent = _extent_along("topk", tile, axis)
    if not isinstance(places, Axis):
        refuse(f"places must be an axis, not {describe(places)}", "make one with wl.whole(k)")
    if (count := _extent("topk", places)) > extent:
        refuse(
            f"topk cannot fill {count:,} places from an axis of {extent:,}",
            "use wl.whole(min(k, extent))",
        )
    if places is not axis and as_axis(places) in axes_of(tile):
        refuse(f"{describe(tile)} already has {places}", "make a new axis with wl.whole(k)")
    return _sorted(tile, axis, places, extent, descending=True)


def _sorted(
    tile: Tile, axis: Axis, places: Axis, extent: int, descending: bool
) -> tuple[Tile, Tile]:
    builder, name, along = active().builder, as_axis(axis).name, as_axis(places)
    dtype = promote(element_of(tile)).dtype
    value = convert(tile, uint8 if tile.dtype == bool_ else dtype)
    labels = builder.cast(positions_of(axis)._read(), int32)
    op = ops.Sort(value, name, along.name, descending, labels, max(extent, 1))
    axes = *value.tile.without(name).axes, along
    values, found = builder.emit(op, ir.Tile.of(value.dtype, axes), ir.Tile.of(int32, axes))
    return Tile(values).astype(dtype), Tile(found).astype(int64)


def _extent_along(function: str, tile: Tile, axis: Axis) -> int:
    if as_axis(axis) not in axes_of(tile):
        refuse(f"{describe(tile)} has no axis {as_axis(axis).name}", "name one of its own axes")
    return _extent(function, axis)


def _extent(function: str, axis: Axis) -> int:
    if not isinstance(whole := axis._declaration, ops.Whole):
        refuse(f"{function} needs a whole axis, and {axis} is tiled", "make it with wl.whole")
    if whole.extent > int32.bounds[1]:
        refuse(f"{axis} has {whole.extent:,} positions, and {function} takes under 2**31")
    return whole.extent
