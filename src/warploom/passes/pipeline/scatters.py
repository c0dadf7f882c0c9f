"""Stores a dot's result to rows that may lie anywhere, in whole sectors of memory.

    store(%y, [%rows, %n + n], %tile)     →     store_rows(%y, [%rows, %n + n], %tile, %staging, …)

TMA cannot scatter. A lane holds only two neighbours of a dot's result, so a store of 16-bit floats
would write half of each 32-byte sector. Each warp therefore passes its rows through shared memory.
Where it cannot, the four lanes of a row trade registers by shuffles, which takes longer.
"""

from __future__ import annotations

from dataclasses import replace

from warploom.ir import Block, Builder, Digit, Layout, Op, Shared, Tile, Value, ops
from warploom.ir.rewrite import rewrite
from warploom.passes.analysis.accesses import (
    VECTOR_BYTES,
    aligned_width,
    contiguous_axis,
    uniform_width,
)
from warploom.passes.analysis.comparisons import conjuncts
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.layout.anchors import doubled_run
from warploom.passes.pipeline.engines import Engines
from warploom.passes.pipeline.gathers import by_rows, row_obstacle
from warploom.passes.pipeline.relayout import recomputer, scalars_behind
from warploom.passes.pipeline.stores import panel_of

_QUAD = 4
"""The lanes that share a row of a dot's result."""


def staged_scatters(engines: Engines) -> dict[ops.Store, Shared]:
    """The stores to scattered rows that can go through shared memory, each with its buffer."""
    launch, found = engines.launch, {}
    for store in launch.body.find(ops.Store):
        if not _columns_of_scatter(store) or not (panel := panel_of(store)):
            continue
        vectors = [*(index.origin for index in store.indices), *conjuncts(store.mask)]
        repeatable = scalars_behind(vectors, engines.originals, engines.written) is not None
        obstacle = row_obstacle(store, panel, engines.ranges, engines.target.lanes)
        if repeatable and not obstacle and (owners := _owners(store, panel)):
            found[store] = replace(panel, slots=owners.warp_count)
    return found


def _owners(store: ops.Store, panel: Shared) -> Layout | None:
    """One of a warp's rows to each lane, if the warps share out only rows, in bands of a panel."""
    (outer, height), layout = panel.axes[0], store.tile.layout
    assert layout
    if [(digit.axis, digit.stride) for digit in layout.warps] != [(outer, height)]:
        return None
    spacing = layout.warps[0].size * height
    pairs = Digit(None, 2) if store.tile.sizes[outer] // spacing % 2 else Digit(outer, 2, spacing)
    return Layout.of([Digit(outer, height, 1), pairs], layout.warps)


def stage_scatters(engines: Engines, spare_bytes: int) -> int:
    """It gives the bytes of shared memory that are still spare."""
    buffers, prelude = dict[Op, Shared](), Builder(Block())
    for store, kind in staged_scatters(engines).items():
        if (size := engines.launch.teams * kind.bytes) <= spare_bytes:
            buffers[store], spare_bytes = kind, spare_bytes - size

    def rule(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, ops.Store) or not (kind := buffers.get(op)):
            return None
        prelude.location, owners = op.location, _owners(op, kind)
        assert owners
        staging = prelude.value(ops.Allocate(), kind)
        staging.hint = "staging"
        indices, rows, columns = by_rows(b, op, kind, owners, engines.originals)
        b.emit(ops.StoreRows(op.tensor, indices, op.value, staging, rows, columns))
        return []

    if buffers:
        rewrite(engines.launch.body, rule)
        engines.launch.body.ops[:0] = prelude.block.ops
    return spare_bytes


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
    if width > widest or width * tile.dtype.bytes > VECTOR_BYTES:
        return None
    wider = replace(tile, layout=layout)
    return wider if layout.covers(inner, tile.sizes[inner]) and doubled_run(tile, wider) else None
