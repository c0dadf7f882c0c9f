"""The schedule that a loop gets where the user's says nothing.

It is the first of the loop's candidates, which come from the IR, the sizes and the target.
`docs/schedules.md` gives the reasons.
"""

from __future__ import annotations

from warploom.ir import ops
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.products import LONGEST_MATRIX_SIDE, matrix_dots
from warploom.passes.analysis.reductions import Reduction
from warploom.passes.analysis.reordering import reordered_axes
from warploom.passes.context import Context
from warploom.passes.schedule.candidates import candidates
from warploom.passes.schedule.choice import Choice, given, padded, power_of_two_from
from warploom.passes.schedule.cost_model import CostModel
from warploom.passes.schedule.parts import best_parts
from warploom.passes.schedule.register_tiles import axis_to_walk
from warploom.passes.schedule.whole_axes import can_spread, longest_on_chip


def choose(info: LoopInfo, context: Context) -> Choice:
    return candidates(CostModel(info, context.target), context)[0]


def parts(info: LoopInfo, context: Context, reduction: Reduction) -> int:
    """Among how many blocks to split a serial loop."""
    axis = reduction.loop.axis or ""
    said = given(context.schedule.splits, [axis])
    return said.get(axis) or best_parts(CostModel(info, context.target), context, reduction)


def oversized_axis(info: LoopInfo, context: Context) -> str | None:
    """A whole axis to walk, if tiles are too large for the chip even when every tile size is 1.

    It is one that is sorted or taken from only if no other is left. All pairs are walked too.
    """
    axis, kept = _longest_oversized(info, context), reordered_axes(info.loop.body)
    others = (other for other in info.wholes if other not in kept)
    if axis in kept:
        return max(others, key=info.wholes.__getitem__, default=axis)
    return axis or axis_to_walk(info, context)


def _longest_oversized(info: LoopInfo, context: Context) -> str | None:
    if not info.wholes:
        return None
    longest = max(info.wholes, key=info.wholes.__getitem__)
    if any(longest in dot.a.tile.sizes | dot.b.tile.sizes for dot in matrix_dots(info)):
        return _oversized_side(info, context)
    sizes = {axis: padded(extent) for axis, extent in info.wholes.items()}
    return longest if info.largest(sizes) > longest_on_chip(info, context, longest) else None


def _oversized_side(info: LoopInfo, context: Context) -> str | None:
    """A long side of a dot is best walked in steps, but a loop's sums must stay whole."""
    long = [axis for axis, extent in info.wholes.items() if extent > LONGEST_MATRIX_SIDE]
    loops = info.loop.body.find(ops.For)
    carried = {axis for loop in loops for value in loop.results for axis in value.tile.sizes}
    if carried.intersection(long):
        model = CostModel(info, context.target)
        if model.fits(candidates(model, context)[0]):
            return None
    return max(long, key=lambda axis: (axis not in carried, info.wholes[axis]), default=None)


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
