"""Gathers whose rows come in runs of neighbours, as in pages, so that TMA can copy each run.

    %page = load(%table, [(%n + n) // 16])       %page = load(%table, [%n // 16])
    load(%k, [%page, (%n + n) % 16, d])      →   copy_in(%k, [%page, 0 + n, d], …, rows=[0, 16])
                                                 %next = load(%table, [%n // 16 + 1])
                                                 copy_in(%k, [%next, -16 + n, d], …, rows=[16, 16])

A run whose first row does not exist is fetched all the same, from wherever its indices point.
"""

from __future__ import annotations

from copy import copy
from math import gcd
from typing import NamedTuple

from warploom.ir import Axis, Builder, Index, Shared, Tile, Value, constant_of, ops
from warploom.ir.memo import Memo, Recursion, each
from warploom.passes.analysis.accesses import (
    SWIZZLE_ROWS,
    TMA_BOX_SIDE,
    contiguous_axis,
    tma_obstacle,
)
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.pipeline.relayout import Originals, element_finder


class Runs(NamedTuple):
    """Within each `length` rows of a tile, only the index of one dimension changes, and by 1."""

    dimension: int
    length: int
    sources: Originals


def find_runs(
    load: ops.Load, buffer: Shared, sources: Originals, ranges: ValueRanges
) -> Runs | None:
    """The runs of a load that TMA could copy into a buffer, if there are any."""
    if len(buffer.axes) != 2 or not buffer.swizzle or load.conditional:
        return None
    if contiguous_axis(load) != buffer.axes[1].name:
        return None
    outer, steady = buffer.axes[0], _steadiness(sources, ranges)
    length, rising = gcd(outer.size, TMA_BOX_SIDE), []
    for dimension, index in enumerate(load.indices):
        sum_ = ranges.affine(index.origin)
        if sum_.steps or outer.name in dict(index.steps) or (index.steps and index.origin.axes):
            return None
        for term, factor in sum_.terms.items():
            if factor == 1 and (period := _period(term, "mod", ranges)) > 1:
                rising.append(dimension)
            else:
                period = steady(term)
            length = gcd(length, period)
    if len(rising) != 1 or length % SWIZZLE_ROWS:
        return None
    return (
        None if box_obstacle(load, buffer, rising[0], ranges) else Runs(rising[0], length, sources)
    )


def box_obstacle(load: ops.Load, buffer: Shared, rising: int, ranges: ValueRanges) -> str | None:
    """Why TMA could not address a gathered tile even if its rows lay along one dimension."""
    box = copy(load)
    box.indices = tuple(
        _box_index(index, _scalar_part(index), buffer.axes[0], dimension == rising)
        for dimension, index in enumerate(load.indices)
    )
    return tma_obstacle(box, ranges)


def _scalar_part(index: Index) -> Value:
    """Any scalar can stand for a gathered origin, which is never the contiguous dimension's."""
    return Value(Tile(index.origin.dtype)) if index.origin.axes else index.origin


def _box_index(index: Index, origin: Value, outer: Axis, rises: bool) -> Index:
    return Index(origin, (*index.steps, (outer.name, 1)) if rises else index.steps)


def _period(value: Value, function: str, ranges: ValueRanges) -> int:
    """For positions divided by a constant, a length of aligned runs that each have one quotient."""
    if not isinstance(op := value.op, ops.Apply) or len(op.arguments) != 2 or not value.axes:
        return 1
    positions, number = ranges.affine(op.arguments[0]), int(constant_of(op.arguments[1]) or 0)
    if (op.function, function) == ("and", "mod") and not number & number + 1:
        number += 1
    elif op.function != function:
        return 1
    counts_up = positions.is_regular and positions.steps == {value.axes[0]: 1}
    return gcd(number, ranges.divisor(positions)) if counts_up and number > 0 else 1


def _steadiness(sources: Originals, ranges: ValueRanges) -> Memo[Value, int]:
    """Gives a length of aligned runs in which the positions of a vector that exist are equal.

    It is 0 for a scalar, which any length divides.
    """

    def steady(value: Value) -> Recursion[Value, int]:
        if value in sources:
            return (yield sources[value])
        match value.op if value.axes else None:
            case None:
                return int(bool(value.axes))
            case ops.Repeat() as op:
                return op.factor * (yield op.tile)
            case ops.Load() as op if not op.conditional and not op.fill:
                if not any(index.steps for index in op.indices):
                    return gcd(*(yield from each(index.origin for index in op.indices)))
            case ops.Apply() | ops.Broadcast() as op:
                if (period := _period(value, "floordiv", ranges)) > 1:
                    return period
                return gcd(*(yield from each(op.operands)))
        return 1

    return Memo(steady)


def copy_runs(b: Builder, load: ops.Load, slot: Value, pipeline: Value, runs: Runs) -> None:
    outer, element = slot.shared.axes[0], element_finder(b, runs.sources)
    for first in range(0, outer.size, runs.length):
        indices = []
        for dimension, index in enumerate(load.indices):
            rises = dimension == runs.dimension
            origin = b.sub(element((index.origin, first)), first * rises)
            indices.append(_box_index(index, origin, outer, rises))
        b.emit(ops.CopyIn(load.tensor, tuple(indices), slot, pipeline, rows=(first, runs.length)))
