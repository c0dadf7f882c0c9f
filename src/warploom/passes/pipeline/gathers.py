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
from math import gcd, prod

from warploom.ir import Axis, Builder, Digit, Index, Layout, Shared, Tile, Value, ops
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


def row_obstacle(
    access: ops.Load | ops.Store, buffer: Shared, ranges: ValueRanges, threads: int
) -> str | None:
    """Why so many threads cannot move a tile in rows of whole vectors, if it cannot."""
    inner, width = contiguous_axis(access), VECTOR_BYTES // access.tile.dtype.bytes
    if len(buffer.axes) != 2 or inner != buffer.axes[-1].name:
        return "it is no matrix with contiguous rows"
    if gcd(aligned_width(access, ranges), uniform_width(access.mask, inner, ranges)) < width:
        return f"its rows are not known to start and end at multiples of {VECTOR_BYTES} bytes"
    if any(len(mask.axes) > 1 for mask in conjuncts(access.mask)):
        return "its mask depends on both axes at once"
    if buffer.axes[0].size % (unit := threads // _lanes_in_row(buffer)):
        return f"its rows are no multiple of {unit}"
    return None


def copy_rows(
    b: Builder, load: ops.Load, slot: Value, pipeline: Value, sources: Originals, lanes: int
) -> None:
    """Start the copy of a tile, with its indices and masks in the layouts of the load role."""
    outer, height = slot.shared.axes[0]
    share = height // GROUP_WARPS
    owners = gcd(share, lanes)
    digits = [Digit(outer, owners, 1), Digit(None, lanes // owners)]
    layout = Layout.of(digits, [Digit(outer, GROUP_WARPS, share)])
    indices, rows, columns = by_rows(b, load, slot.shared, layout, sources)
    b.emit(ops.CopyRows(load.tensor, indices, slot, pipeline, rows, columns))


def by_rows(
    b: Builder, access: ops.Load | ops.Store, buffer: Shared, owners: Layout, sources: Originals
) -> tuple[tuple[Index, ...], Value, Value]:
    """An access's indices and the mask of its rows, in the layout of the lanes that find each row.

    The mask of its columns comes last, in the layout of the lanes that move each vector.
    """
    outer, inner = (Axis(name, access.tile.sizes[name]) for name, _ in buffer.axes)
    across, lanes = _lanes_in_row(buffer), prod(digit.size for digit in owners.lanes)
    vectors = Digit(inner.name, across, VECTOR_BYTES // buffer.dtype.bytes)
    movers = Layout((vectors, Digit(None, lanes // across)), owners.warps).project([inner.name])
    recomputed, masks = recomputer(b, sources), conjuncts(access.mask)

    def all_of(parts: Iterable[Value], along: Axis, layout: Layout) -> Value:
        mask = b.all_of(recomputed((part, layout)) for part in parts)
        return b.broadcast(mask or b.constant(True, bool_), Tile(bool_, (along,), layout))

    rows = all_of((mask for mask in masks if outer in mask.axes), outer, owners)
    columns = all_of((mask for mask in masks if outer not in mask.axes), inner, movers)
    indices = (Index(recomputed((origin, owners)), steps) for origin, steps in access.indices)
    return tuple(indices), rows, columns
