"""Tiles that TMA cannot address, which a load role of four warps copies row by row.

    %rows = load(%table, [%m + m])            %rows = load(%table, [%m + m]) lanes(m:32*1) …
    %a = load(%x, [%rows, %k + k])      →     copy_rows(%x, [%rows, %k + k], %slot, %pipeline, …)
    write(%buffer, %a)

Several lanes copy each row, and each lane takes part in several rows. If it worked out all their
indices and bounds, it would need more registers than a load role has. So that arithmetic is done
again in a layout with one row to a lane, and the lanes pass the results on when they copy.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import gcd

from warploom.ir import Builder, Digit, Layout, Shared, Tile, Value, ops
from warploom.ir.dtypes import bool_
from warploom.passes.analysis.accesses import (
    PANEL_BYTES,
    VECTOR_BYTES,
    aligned_width,
    contiguous_axis,
    uniform_width,
)
from warploom.passes.analysis.comparisons import conjuncts
from warploom.passes.analysis.register_budget import GROUP_WARPS
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.pipeline.relayout import Originals, recomputer


def _lanes_in_row(buffer: Shared) -> int:
    return gcd(buffer.axes[-1].size * buffer.dtype.bytes, PANEL_BYTES) // VECTOR_BYTES


def row_obstacle(load: ops.Load, buffer: Shared, ranges: ValueRanges, lanes: int) -> str | None:
    """Why a warpgroup cannot copy a tile in rows of whole vectors, if it cannot."""
    inner, width = contiguous_axis(load), VECTOR_BYTES // load.tile.dtype.bytes
    if len(buffer.axes) != 2 or inner != buffer.axes[-1].name:
        return "it is no matrix with contiguous rows"
    if gcd(aligned_width(load, ranges), uniform_width(load.mask, inner, ranges)) < width:
        return f"its rows are not known to start and end at multiples of {VECTOR_BYTES} bytes"
    if any(len(mask.axes) > 1 for mask in conjuncts(load.mask)):
        return "its mask depends on both axes at once"
    if buffer.axes[0].size % (unit := GROUP_WARPS * lanes // _lanes_in_row(buffer)):
        return f"its rows are no multiple of {unit}"
    return None


def copy_rows(
    b: Builder, load: ops.Load, slot: Value, pipeline: Value, sources: Originals, lanes: int
) -> None:
    """Start the copy of a tile, with its indices and masks in the layouts of the load role."""
    outer, inner = slot.shared.axes
    across, width = _lanes_in_row(slot.shared), VECTOR_BYTES // load.tile.dtype.bytes
    share = outer.size // GROUP_WARPS
    owners = gcd(share, lanes)
    layouts = {
        outer: Layout.of(
            [Digit(outer.name, owners, 1), Digit(None, lanes // owners)],
            [Digit(outer.name, GROUP_WARPS, share)],
        ),
        inner: Layout.of(
            [Digit(inner.name, across, width), Digit(None, lanes // across)],
            [Digit(None, GROUP_WARPS)],
        ),
    }

    recomputed = recomputer(b, sources)

    def all_of(masks: Iterable[Value], axis: int) -> Value:
        along = slot.shared.axes[axis]
        mask = b.all_of(recomputed((mask, layouts[along])) for mask in masks)
        return b.broadcast(mask or b.constant(True, bool_), Tile(bool_, (along,), layouts[along]))

    masks = conjuncts(load.mask)
    rows = all_of((mask for mask in masks if outer in mask.axes), 0)
    columns = all_of((mask for mask in masks if outer not in mask.axes), 1)
    indices = tuple(
        index._replace(origin=recomputed((index.origin, layouts[outer]))) for index in load.indices
    )
    b.emit(ops.CopyRows(load.tensor, indices, slot, pipeline, rows, columns))
