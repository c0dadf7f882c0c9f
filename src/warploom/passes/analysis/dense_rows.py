"""Accesses whose rows are a few elements long and lie back to back, as pixels do.

    memory    r g b r g b r g b r g b        x[3*n + c], or x[n, c] with a stride of 3
    vectors   └─────┘ └─────┘ └─────┘        four rows along n make three vectors of 4

A thread holds whole rows, and several neighbouring ones, so its vectors run on from row to row.
"""

from __future__ import annotations

from collections import defaultdict
from math import gcd
from typing import NamedTuple

from warploom.ir import Axis, Block, Value, ops
from warploom.passes.analysis.accesses import (
    VECTOR_BYTES,
    aligned_start,
    contiguous_axis,
    uniform_width,
)
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.comparisons import conjuncts, inequality
from warploom.passes.analysis.value_ranges import ValueRanges

LONGEST_ROW = 8


class DenseRows(NamedTuple):
    inner: str
    """The contiguous axis. The tile may pad it."""
    outer: str
    """The axis that leads from a row to the next."""
    length: int
    width: int
    """The most elements that are sure to form an aligned vector."""

    @property
    def run(self) -> int:
        """The fewest rows that make whole vectors."""
        return self.width // gcd(self.width, self.length)


def stacked_axes(block: Block) -> set[Axis]:
    """The axes along which `merge-accesses` has put neighbours, and `strip-mine` steps."""
    tiles = [(op.tile.tile, op.axis) for op in block.find(ops.Extract)]
    tiles += [(op.result.tile, op.axis) for op in block.find(ops.Stack)]
    return {Axis(axis, tile.sizes[axis]) for tile, axis in tiles}


def pitches(access: ops.Access) -> dict[str, int]:
    """How many elements apart in memory neighbours lie, along the axes where that is known."""
    found = defaultdict[str, int](int)
    unknown = {axis.name for index in access.indices for axis in index.origin.axes}
    for index, stride in zip(access.indices, access.tensor.tensor.strides, strict=True):
        for axis, step in index.steps:
            found[axis] += step * (stride.value or 0)
            unknown.update([axis] * (stride.value is None))
    return {axis: pitch for axis, pitch in found.items() if axis not in unknown}


def dense_rows(access: ops.Access, ranges: ValueRanges) -> DenseRows | None:
    """An access's rows, if vectors that span several are wider than one row allows."""
    inner, sizes = contiguous_axis(access), access.tile.sizes
    if not inner or sizes[inner] > LONGEST_ROW or not isinstance(access, ops.Load | ops.Store):
        return None
    limits = [_limit(part, ranges) for part in conjuncts(access.mask) if inner in part.tile.sizes]
    length = min([sizes[inner], *filter(None, limits)])
    for outer in (x for x, pitch in pitches(access).items() if pitch == length and x != inner):
        width = gcd(aligned_start(access, ranges, {inner, outer}), length * sizes[outer])
        if length % width:
            return DenseRows(inner, outer, length, width)
    return None


def _limit(mask: Value, ranges: ValueRanges) -> int | None:
    """How many positions a mask of one axis keeps, if those are the first and it is constant."""
    if len(mask.axes) != 1 or not (form := inequality(mask, ranges)) or form.wide:
        return None
    limit = -form.shortfall.constant
    return limit if limit > 0 and form.shortfall == Affine(-limit, {mask.axes[0]: 1}) else None


def uniform_rows(mask: Value | None, rows: DenseRows, ranges: ValueRanges) -> int:
    """A number of rows such that a mask never changes within an aligned group of them.

    It is 0 if the mask may change within one row. The padding of the rows does not count.
    """
    count = VECTOR_BYTES
    for part in conjuncts(mask):
        if rows.inner not in part.tile.sizes or _limit(part, ranges):
            count = gcd(count, uniform_width(part, rows.outer, ranges))
            continue
        form = inequality(part, ranges)
        if not form or form.wide or not form.is_regular:
            return 0
        steps = {axis.name: step for axis, step in form.shortfall.steps.items()}
        within, across = steps.pop(rows.inner, 0), steps.pop(rows.outer, 0)
        divisor = gcd(ranges.divisor(form.shortfall), *steps.values())
        if within != 1 or across not in (0, rows.length) or divisor % rows.length:
            return 0
        count = gcd(count, divisor // rows.length) if across else count
    return count


def joined_rows(access: ops.Load | ops.Store, ranges: ValueRanges) -> DenseRows | None:
    """Its rows, with the widest vector that the addresses, the mask and the layout all allow."""
    rows, tile = dense_rows(access, ranges), access.tile
    if not rows or not tile.layout or any(x.axis == rows.inner for x in tile.layout.digits):
        return None
    if not (uniform := uniform_rows(access.mask, rows, ranges)):
        return None
    run = gcd(uniform, tile.layout.run(rows.outer, tile.sizes[rows.outer]))
    rows = rows._replace(width=gcd(rows.width, run * rows.length))
    return rows if rows.run > 1 else None
