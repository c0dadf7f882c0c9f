"""Ops that move a tile's elements along one of its whole axes."""

from __future__ import annotations

from warploom.ir.core import MaskValue, Op, SharedValue, TileValue
from warploom.ir.dtypes import bool_, int32, int64
from warploom.ir.ops.values import misfit


class Take(Op, name="take", returns="tile", level="tiles"):
    """The elements at `index` along an axis, and 0 where that is not from 0 to `extent` - 1.

    The result has the index's axes in place of `axis`. Threads exchange the tile through `scratch`.
    """

    tile: TileValue
    axis: str
    index: TileValue
    extent: int
    scratch: SharedValue | None = None

    def check(self) -> str | None:
        tile, result = self.tile.tile, self.result.tile
        axes = {*tile.without(self.axis).axes, *self.index.axes}
        if self.axis not in tile.sizes or set(result.axes) != axes or result.dtype != tile.dtype:
            return f"{tile} along {self.axis} at {self.index.type} does not give {result}"
        if self.index.dtype != int64 or not 0 < self.extent < 2**31:
            return "the index must be i64, and the extent from 1 to 2**31 - 1"
        return misfit(self.index, result)


class Sort(Op, name="sort", returns="many", level="tiles"):
    """The first elements along `axis` in sorted order, laid along `places`, which may be `axis`.

    NaN is the greatest, and the lower label comes first among equals. The labels are int32 below
    `limit`, and the second result has them. Without labels, -0.0 is less than 0.0. Elements whose
    `mask` is false come last. Threads exchange keys through `scratch`.
    """

    tile: TileValue
    axis: str
    places: str
    descending: bool = False
    labels: TileValue | None = None
    limit: int = 0
    mask: MaskValue | None = None
    scratch: SharedValue | None = None

    def check(self) -> str | None:
        tile = self.tile.tile
        dtypes = [tile.dtype, int32] if self.labels else [tile.dtype]
        if self.axis not in tile.sizes or tile.dtype == bool_:
            return f"it needs numbers along {self.axis}, not {tile}"
        if [result.dtype for result in self.results] != dtypes:
            return f"it gives {' and '.join(map(str, dtypes))}"
        if any(
            x.tile.without(self.places).axes != tile.without(self.axis).axes for x in self.results
        ):
            return f"its results must have the other axes of {tile}, and {self.places}"
        if self.labels and (self.labels.dtype != int32 or not 0 < self.limit < 2**31):
            return "the labels must be i32, with a limit from 1 to 2**31 - 1"
        return next(filter(None, (misfit(x, tile) for x in (self.labels, self.mask) if x)), None)
