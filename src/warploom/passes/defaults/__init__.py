"""The schedule that a loop gets where the user's says nothing.

Every rule reads the IR, the sizes and the target. `docs/schedules.md` gives the reasons.
"""

from __future__ import annotations

from dataclasses import replace

from warploom.passes.analysis.survey import Survey
from warploom.passes.context import Context
from warploom.passes.defaults.choice import Choice, given, padded, power_of_two_from
from warploom.passes.defaults.products import Products, matrix_dots
from warploom.passes.defaults.queues import for_queue
from warploom.passes.defaults.streams import Streams, can_spread, longest_on_chip

_LONGEST_MATRIX_SIDE = 256
_COOPERATIVE_THREADS = 512
"""A grid barrier takes an atomic from each block, so the blocks had better be few."""


def _rules(found: Survey, context: Context) -> Products | Streams:
    return (Products if matrix_dots(found) else Streams)(found, context)


def choose(found: Survey, context: Context) -> Choice:
    if found.loop.every_block:
        products = Products(found, context).choose() if matrix_dots(found) else None
        return for_queue(found, context, products)
    return _rules(found, context).choose()


def with_common_warps(surveys: list[Survey], context: Context) -> Context:
    """The loops of one launch have one size of block: that of the products, or a large one."""
    if context.schedule.warp_count or not any(found.loop.cooperative for found in surveys):
        return context
    products = [found for found in surveys if matrix_dots(found)]
    warps = max(choose(found, context).warps for found in products or surveys)
    if warps > 1 and not products and not any(found.loop.every_block for found in surveys):
        warps = max(warps, _COOPERATIVE_THREADS // context.target.lanes)
    return replace(context, schedule=context.schedule.warps(warps))


def parts(found: Survey, context: Context, axis: str) -> int:
    """Among how many blocks to split a serial loop that only sums."""
    said = given(context.schedule.splits, [axis])
    return said.get(axis) or _rules(found, context).parts(axis)


def oversized_axis(found: Survey, context: Context) -> str | None:
    """A whole axis that is too long for the chip even when every tile size is 1."""
    if not found.wholes:
        return None
    longest = max(found.wholes, key=found.wholes.__getitem__)
    if any(longest in dot.a.tile.sizes | dot.b.tile.sizes for dot in matrix_dots(found)):
        return longest if found.wholes[longest] > _LONGEST_MATRIX_SIDE else None
    sizes = {axis: padded(extent) for axis, extent in found.wholes.items()}
    return longest if found.largest(sizes) > longest_on_chip(found, context, longest) else None


__all__ = [
    "Choice",
    "can_spread",
    "choose",
    "given",
    "matrix_dots",
    "oversized_axis",
    "padded",
    "parts",
    "power_of_two_from",
    "with_common_warps",
]
