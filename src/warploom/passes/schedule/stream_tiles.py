"""Tiles for a loop whose serial loop reads streams: a share of the rows for each multiprocessor."""

from __future__ import annotations

from math import prod

from warploom.ir import ops
from warploom.ir.rewrite import written_tensors
from warploom.passes.analysis.accesses import (
    PANEL_BYTES,
    SWIZZLE_ROWS,
    TMA_BOX_SIDE,
    contiguous_axis,
)
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.prefetchable import streaming_loads
from warploom.passes.analysis.streams import (
    can_stream,
    is_stream,
    piece_of,
    runs_ahead,
    walks_tile,
)
from warploom.passes.context import Context
from warploom.passes.schedule.choice import Choice, given, padded, power_of_two_from

_WARPS = 8
_MOST_ROWS = 128
"""Of a tile. Each step compares its rows with all of them."""
_STEP_BYTES = 20 * 1024
"""The most of one load, unless a single row has more. Three such steps keep memory busy."""
_MOST_HELD = 80
"""The elements that a thread keeps of what all rows share."""
_IDLE = 1.15
"""How much more than its share a block may get, so that its steps are full."""
_SMALLEST_STREAM = 512
"""In bytes."""
_MOST_TOTALS = 16384
"""The elements of a step along a serial axis, for each of which a thread keeps a total."""


def for_streams(info: LoopInfo, context: Context) -> Choice | None:
    """The choice for a loop that walks a matrix by rows or by columns, if TMA can fetch that."""
    walks = info.loop.body.find(ops.For)
    if not can_stream(info, context) or len(walks) != 1 or walks[0] not in info.loop.body.ops:
        return None
    walk, ranges = walks[0], info.ranges
    if not walks_tile(walk, info.loop):
        return _by_columns(info, context, walk)
    axis = info.loop.axes[info.loop.body.arguments.index(walk.start)]
    loads = [op for op in (*info.loop.body.ops, *walk.body.ops) if isinstance(op, ops.Load)]
    loads = [x for x in loads if contiguous_axis(x) in info.wholes and runs_ahead(x, ranges)]
    if not axis or not walk.axis or not any(walk.axis in load.tile.sizes for load in loads):
        return None
    return _Rows(info, context, axis, walk.axis, loads).choose()


def _by_columns(info: LoopInfo, context: Context, walk: ops.For) -> Choice | None:
    """A thread has a total for each element of a step, so few rows leave room for long steps."""
    along, ranges, written = walk.axis or "", info.ranges, written_tensors(info.loop.body)
    loads = [x for x in streaming_loads(walk, written) if contiguous_axis(x) == along]
    matrices = [x for x in loads if len(x.tile.axes) == 2 and runs_ahead(x, ranges)]
    axes = {axis for load in matrices for axis in load.tile.sizes} - {along}
    only_reduces = walk.carried and not written_tensors(walk.body) and not info.wholes
    if len(axes) != 1 or not axes <= {*info.parallel} or not only_reduces or not info.even:
        return None
    (axis,), fixed = axes, given(context.schedule.tiles, [*info.parallel, along])
    share = _share(info, context, axis, fixed, 2 * SWIZZLE_ROWS)
    tiles = dict.fromkeys(info.parallel, 1) | {axis: share + -share % SWIZZLE_ROWS} | fixed
    columns = power_of_two_from(_MOST_TOTALS // (len(matrices) * tiles[axis]) + 1) // 2
    tiles = {along: min(columns, power_of_two_from(info.extents[along]))} | tiles
    height, width = padded(tiles[axis]), padded(tiles[along])
    if height % SWIZZLE_ROWS or any(width * x.tile.dtype.bytes % PANEL_BYTES for x in matrices):
        return None
    vectors = [x for x in loads if len(x.tile.axes) == 1 and is_stream(x, ranges)]
    streams = matrices + vectors * (width <= TMA_BOX_SIDE or width % TMA_BOX_SIDE == 0)
    return Choice(tiles, context.schedule.warp_count or _WARPS, resident=1, streams=streams)


def _share(info: LoopInfo, context: Context, axis: str, fixed: dict[str, int], most: int) -> int:
    """The rows of a tile, so that the blocks have the same number of tiles, and few."""
    extent, blocks = info.extents[axis], context.target.multiprocessors
    planes = info.tiles(fixed | {axis: extent})
    rounds = -(-planes * -(-extent // most) // blocks)
    return fixed.get(axis) or -(-extent // (rounds * blocks // planes))


class _Rows:
    def __init__(
        self, info: LoopInfo, context: Context, axis: str, step: str, loads: list[ops.Load]
    ) -> None:
        self.info, self.context, self.axis, self.step = info, context, axis, step
        self.loads, self.warps = loads, context.schedule.warp_count or _WARPS
        self.fixed = given(context.schedule.tiles, info.parallel)
        self.sizes = {name: padded(size) for name, size in (info.wholes | self.fixed).items()}

    def choose(self) -> Choice:
        share = _share(self.info, self.context, self.axis, self.fixed, _MOST_ROWS)
        rows = min(power_of_two_from(share), TMA_BOX_SIDE)
        while rows > 1 and not (self.fits(rows) and share + -share % rows <= _IDLE * share):
            rows //= 2
        tiles = dict.fromkeys(self.info.parallel, 1) | {self.axis: share + -share % rows}
        tiles |= self.fixed | {self.step: rows}
        streams = [load for load in self.loads if self.gains(load, rows)]
        return Choice(tiles, self.warps, resident=1, streams=streams)

    def fits(self, rows: int) -> bool:
        """Warps that have different rows each hold all of what those share."""
        shared = [shape for shape in self.info.shapes if shape.isdisjoint({self.axis, self.step})]
        elements = max((prod(self.sizes.get(x, 1) for x in shape) for shape in shared), default=1)
        held = elements * min(rows, self.warps) // (self.warps * self.context.target.lanes)
        return held <= _MOST_HELD and all(self.bytes(x, rows) <= _STEP_BYTES for x in self.loads)

    def bytes(self, load: ops.Load, rows: int) -> int:
        sizes = self.sizes | {self.step: rows}
        return prod(sizes.get(axis, 1) for axis in load.tile.sizes) * load.tile.dtype.bytes

    def gains(self, load: ops.Load, rows: int) -> bool:
        """Whether a load is one box for TMA, and is worth a slot."""
        along = contiguous_axis(load) or ""
        others = [self.sizes.get(axis, 1) for axis in load.tile.sizes if axis != along]
        is_box = (
            piece_of(load, self.sizes[along], self.info.ranges) and prod(others) <= TMA_BOX_SIDE
        )
        is_large = self.step in load.tile.sizes or self.bytes(load, rows) >= _SMALLEST_STREAM
        return bool(is_box) and is_large and self.axis not in load.tile.sizes
