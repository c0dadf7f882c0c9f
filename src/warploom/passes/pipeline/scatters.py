"""Stores a dot's result to rows that may lie anywhere, in whole sectors of memory.

    store(%y, [%rows, %n + n], %tile)     →     %wide = convert(convert(%tile)) lanes(n:4*8, m:8*1)
                                                store(%y, [%rows, %n + n], %wide)

TMA cannot scatter. A lane holds only two neighbours of a dot's result, so a store of 16-bit floats
would write half of each 32-byte sector. The four lanes of a row first trade registers by shuffles.
"""

from __future__ import annotations

from dataclasses import replace

from warploom.ir import Builder, Op, Tile, ops
from warploom.ir.rewrite import rewrite
from warploom.passes.analysis.accesses import aligned_width, contiguous_axis, uniform_width
from warploom.passes.analysis.comparisons import conjuncts
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.layout.anchors import doubled_run
from warploom.passes.pipeline.relayout import recomputer, scalars_behind

_WIDEST_BYTES = 16
_QUAD = 4
"""The lanes that share a row of a dot's result."""


def widen_scatters(launch: ops.Launch, ranges: ValueRanges) -> None:
    def rule(b: Builder, op: Op) -> None:
        if not isinstance(op, ops.Store) or not (inner := _columns_of_scatter(op)):
            return
        masks = conjuncts(op.mask)
        columns = [mask for mask in masks if inner in mask.tile.sizes]
        if (
            any(len(x.axes) > 1 for x in columns)
            or scalars_behind(columns, {}, ranges.written) is None
        ):
            return
        while op.tile.dtype.bytes < 4 and (wider := _doubled(op, inner, ranges)):
            op.value = b.value(ops.Convert(op.value), wider)
        assert op.tile.layout
        recomputed, layout = recomputer(b, {}), op.tile.layout.project([inner])
        # With the tests of its row joined first, each element needs only one more.
        sides = [b.all_of(x for x in masks if x not in columns)]
        sides += [b.all_of(recomputed((x, layout)) for x in columns)]
        op.mask = b.all_of(x and b.broadcast(x, op.tile) for x in sides)

    if any(dot.instruction for dot in launch.body.find(ops.Dot)):
        rewrite(launch.body, rule)


def _columns_of_scatter(store: ops.Store) -> str | None:
    """The contiguous axis of a matrix that has scattered rows, and lies as a dot's result does."""
    tile, inner = store.tile, contiguous_axis(store)
    if len(tile.axes) != 2 or not tile.layout or not any(x.origin.axes for x in store.indices):
        return None
    return inner if tile.layout.lanes[0][:2] == (inner, _QUAD) else None


def _doubled(store: ops.Store, inner: str, ranges: ValueRanges) -> Tile | None:
    """The stored tile with twice the neighbours in each lane, if they would form a vector."""
    tile = store.tile
    assert tile.layout
    first, *others = tile.layout.lanes
    width = 2 * first.stride
    layout = replace(tile.layout, lanes=(first._replace(stride=width), *others))
    widest = min(aligned_width(store, ranges), uniform_width(store.mask, inner, ranges))
    if width > widest or width * tile.dtype.bytes > _WIDEST_BYTES:
        return None
    wider = replace(tile, layout=layout)
    return wider if layout.covers(inner, tile.sizes[inner]) and doubled_run(tile, wider) else None
