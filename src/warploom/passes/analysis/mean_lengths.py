"""Estimates how long a loop is on average, where each iteration of a `grid` has its own bounds.

The rows of a sparse matrix share out its entries. So a loop that starts at a place from memory has
the length of the dimension that it indexes, over the number of iterations. One that starts at a
fixed place, or in a row of its own, covers at most that dimension.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod

from warploom.ir import Value, ops
from warploom.ir.rewrite import dependencies, inputs, values_in
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.loop_info import UNKNOWN_EXTENT, LoopInfo
from warploom.passes.context import Context

_GUESS = 32
"""For a loop that indexes nothing. To take it for short costs less than to take it for long."""


def mean_lengths(info: LoopInfo, context: Context) -> dict[ops.For, int]:
    """For each loop whose bounds the iterations work out, a power of two."""
    inside, found = set(values_in(info.loop.body)), {}
    for loop in info.loop.body.find(ops.For):
        if inside.isdisjoint((loop.start, loop.stop)):
            continue
        length = info.ranges.affine(loop.stop) - info.ranges.affine(loop.start)
        mean = info.extents[loop.axis] if loop.axis else info.trips.get(loop, UNKNOWN_EXTENT)
        if length.is_constant:
            mean = length.constant
        elif mean == UNKNOWN_EXTENT:
            mean = min(_shares(info, loop, context), default=_GUESS)
        found[loop] = 1 << max(mean - 1, 0).bit_length()
    return found


def _shares(info: LoopInfo, loop: ops.For, context: Context) -> Iterator[int]:
    """An iteration's share of each dimension that the loop walks along."""
    from_start = info.ranges.affine(loop.start) - Affine(terms={loop.counter: 1})
    for access in loop.body.find(ops.Access):
        shape = context.sizes.get(access.tensor.hint)
        for dimension, index in enumerate(access.indices):
            place = info.ranges.affine(index.origin)
            if isinstance(shape, tuple) and (factor := place.terms.get(loop.counter)):
                others = (x.origin for x in access.indices if x is not index)
                sharers = _dimensions_behind(info, (place + from_start * factor).terms)
                sharers -= _dimensions_behind(info, others)
                yield shape[dimension] // abs(factor) // prod(info.dimensions[x] for x in sharers)


def _dimensions_behind(info: LoopInfo, values: Iterable[Value]) -> set[Value]:
    """The grid's counters that some values depend on."""
    used = set(values)
    for op in dependencies(used, list(info.loop.body.walk())):
        used.update(inputs(op))
    return used.intersection(info.dimensions)
