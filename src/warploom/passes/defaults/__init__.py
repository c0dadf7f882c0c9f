"""The schedule that a loop gets where the user's says nothing.

Every rule reads the IR, the sizes and the target. `docs/schedules.md` gives the reasons.
"""

from __future__ import annotations

from warploom.passes.analysis.survey import Survey
from warploom.passes.context import Context
from warploom.passes.defaults.choice import Choice, given, padded, power_of_two_from
from warploom.passes.defaults.products import Products, matrix_dots
from warploom.passes.defaults.streams import Streams, can_spread, longest_on_chip

_LONGEST_MATRIX_SIDE = 256


def _rules(found: Survey, context: Context) -> Products | Streams:
    return (Products if matrix_dots(found) else Streams)(found, context)


def choose(found: Survey, context: Context) -> Choice:
    return _rules(found, context).choose()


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
]
