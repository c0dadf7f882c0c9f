"""Estimates how long a loop is on average, where each iteration of a `grid` has its own bounds.

The rows of a sparse matrix share out its entries. So a loop that starts at a place from memory has
the length of the dimension that it indexes, over the number of iterations. One that starts at a
fixed place covers at most that dimension.
"""

from __future__ import annotations

from math import prod

from warploom.ir import Value, ops
from warploom.ir.rewrite import dependencies, inputs, values_in
from warploom.passes.analysis.loop_info import UNKNOWN_EXTENT, LoopInfo
from warploom.passes.context import Context


def mean_lengths(info: LoopInfo, context: Context) -> dict[ops.For, int]:
    """For each loop whose bounds differ among the iterations, a power of two."""
    inside, found = set(values_in(info.loop.body)), {}
    for loop in info.loop.body.find(ops.For):
        length = info.ranges.affine(loop.stop) - info.ranges.affine(loop.start)
        known = info.extents[loop.axis] if loop.axis else info.trips.get(loop, UNKNOWN_EXTENT)
        if length.is_constant:
            known = length.constant
        elif known == UNKNOWN_EXTENT and not inside.isdisjoint(length.terms):
            known = min(_shares(info, loop, context), default=known)
        if not inside.isdisjoint((loop.start, loop.stop)):
            found[loop] = 1 << max(known - 1, 0).bit_length()
    return found


def _shares(info: LoopInfo, loop: ops.For, context: Context) -> list[int]:
    """An iteration's share of each dimension that the loop walks along."""
    found = []
    for access in loop.body.find(ops.Access):
        shape = context.sizes.get(access.tensor.hint)
        for index, size in zip(
            access.indices, shape if isinstance(shape, tuple) else (), strict=False
        ):
            terms = info.ranges.affine(index.origin).terms
            if factor := terms.get(loop.counter):
                offsets = [loop.start, *(x for x in terms if x is not loop.counter)]
                found.append(size // abs(factor) // _iterations_behind(info, offsets))
    return found


def _iterations_behind(info: LoopInfo, values: list[Value]) -> int:
    """How many iterations there are along the dimensions that some values depend on."""
    recipe = dependencies(values, list(info.loop.body.walk()))
    used = {*values, *(value for op in recipe for value in inputs(op))}
    return prod(extent for counter, extent in info.dimensions.items() if counter in used)
