"""`take` and `sort`, at the level of tiles."""

from __future__ import annotations

import numpy as np

from warploom.emulator.interpreter import Frame, handles
from warploom.ir import ops
from warploom.ir.arithmetic import Array


@handles(ops.Take)
def _take(frame: Frame, op: ops.Take) -> None:
    axes, tile = op.result.axes, frame[op.tile]
    index = frame.aligned(op.index, axes)[0]
    inside = (index >= 0) & (index < op.extent)
    grid = dict(zip(axes, np.indices(frame.shape(axes), sparse=True), strict=True))
    places = (np.where(inside, index, 0) if x.name == op.axis else grid[x] for x in op.tile.axes)
    frame.give(np.where(inside, tile[0][tuple(places)], tile.dtype.type(0))[None])


@handles(ops.Sort)
def _sort(frame: Frame, op: ops.Sort) -> None:
    axes, shape = op.tile.axes, frame[op.tile].shape
    along = 1 + list(op.tile.tile.sizes).index(op.axis)
    tile, labels, mask = (
        np.moveaxis(np.broadcast_to(frame.aligned(x, axes) if x else 1, shape), along, -1)
        for x in (op.tile, op.labels, op.mask)
    )
    ranks, signs = _ranks(tile), np.signbit(tile) if op.tile.dtype.is_float else labels
    ties = labels if op.labels else signs if op.descending else ~signs
    order = np.lexsort((ties, -ranks if op.descending else ranks, mask == 0))
    names = list(op.results[0].tile.sizes)
    count = dict(zip(names, frame.shape(op.results[0].axes), strict=True)).get(op.places, 1)
    order = order.take(np.arange(count), -1, mode="wrap")
    for result, source in zip(op.results, (tile, labels), strict=False):
        found = np.take_along_axis(source, order, -1)
        is_kept = op.places in names
        frame.values[result] = (
            np.moveaxis(found, -1, 1 + names.index(op.places)) if is_kept else found[..., 0]
        )


def _ranks(tile: Array) -> Array:
    """Integers in the elements' order. NumPy puts all NaN together, at the top."""
    with np.errstate(invalid="ignore"):
        numbers = tile if tile.dtype.kind in "iu" else tile.astype(np.float64)
    return np.unique(numbers, return_inverse=True)[1].reshape(tile.shape)
