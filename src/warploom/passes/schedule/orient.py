"""Orders each dot's operands, since matrix instructions treat the two differently.

    %c = dot(%x, %weights, k)       →       %c = dot(%weights, %x, k)

Only the first can come from registers, and its free axis, the rows, comes in large steps. So it
should be, in this order of weight, the operand:

1. that lets the best instruction read the other;
2. whose rows are those of the dot that it adds to;
3. whose rows no other dot contracts;
4. that is computed rather than loaded;
5. that has more than a handful of rows, and best of all comes from another dot;
6. whose rows stay put while a serial loop walks the other's;
7. whose tile, where the schedule gives one, is a whole number of the instruction's rows;
8. along whose rows no misaligned or scattered store runs, since only columns can be widened.

A plain product is also turned where its tiles then fit its sizes better.

Where bytes are unpacked to meet a handful of rows, the unpacking sets the pace. Such a dot gets a
single warp's instruction, which takes both operands from registers and needs no waits.
"""

from __future__ import annotations

from dataclasses import replace

from warploom.ir import Program, ops
from warploom.passes.analysis.accesses import contiguous_axis
from warploom.passes.analysis.dots import follows_a_dot, free_axes, instructions_for, unpacked_along
from warploom.passes.analysis.loop_info import LoopInfo, loop_info, outer_loops
from warploom.passes.analysis.misalignment import is_misaligned
from warploom.passes.analysis.products import WARPGROUP_ROWS
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule.candidates import TIE
from warploom.passes.schedule.cost_model import CostModel
from warploom.passes.schedule.defaults import given, matrix_dots
from warploom.passes.schedule.parts import fastest

_HANDFUL = 16
_TURNED_STEPS = 6
"""A turned result leaves in narrower pieces, which a shorter loop does not hide."""


def orient(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)
    for loop in outer_loops(program):
        if loop.body.find(ops.Dot):
            _orient(loop_info(loop, ranges, context), context)


def _orient(info: LoopInfo, context: Context) -> None:
    said = given(context.schedule.tiles, list(info.extents))
    lengths = info.extents | said
    contracted = {dot.axis for dot in info.loop.body.find(ops.Dot)}
    widened = _widened_axes(info)

    def merit(dot: ops.Dot) -> tuple[int, ...]:
        rows = free_axes(dot)[0]
        step = max((x.m * x.warps for x in instructions_for(dot, context.target)), default=1)
        computed, long = not isinstance(dot.a.op, ops.Load), 2 * lengths[info.main(rows)] > step
        is_result = (long or bool(dot.instruction)) and follows_a_dot(dot.a)
        stays = info.main(rows) not in info.serial
        first = dot.accumulator.op if dot.accumulator else None
        agrees = isinstance(first, ops.Dot) and free_axes(first)[0] == rows
        fills = said.get(info.main(rows), step) % step == 0
        weighty = step, agrees, contracted.isdisjoint(rows), computed, is_result, long, stays
        return *weighty, fills, widened.isdisjoint(rows)

    for dot in matrix_dots(info):
        sides = zip((dot.b, dot.a), free_axes(dot), strict=True)
        if any(unpacked_along(x) and lengths[info.main(other)] <= _HANDFUL for x, other in sides):
            alone = (x.name for x in instructions_for(dot, context.target) if x.warps == 1)
            dot.instruction = next(alone, "")
        if merit(replace(dot, a=dot.b, b=dot.a)) > merit(dot):
            _turn([dot])
    reduces = any(isinstance(op, ops.Collective) for op in info.loop.body.walk())
    if not reduces:
        _turn_to_fit(info, context, widened)


def _widened_axes(info: LoopInfo) -> set[str | None]:
    """The contiguous axes of the stores that TMA cannot make."""
    stores = info.loop.body.find(ops.Store)
    scatters = [x for x in stores if any(index.origin.axes for index in x.indices)]
    return set(map(contiguous_axis, [*filter(is_misaligned, stores), *scatters]))


def _turn_to_fit(info: LoopInfo, context: Context, widened: set[str | None]) -> None:
    """Only columns come in small steps. A tile that either side could have is no reason to turn."""
    model = CostModel(info, context.target)
    if not (products := model.products) or not products.plain or context.schedule.tiles:
        return
    is_narrow = info.extents[products.columns] < WARPGROUP_ROWS
    if is_narrow or products.columns in widened or not products.share_a_tile:
        return
    before, _ = fastest(model, context)
    _turn(products.dots)
    turned = CostModel(info, context.target)
    if turned.products and turned.products.plain:
        after, choice = fastest(turned, context)
        is_long = turned.steps(choice) >= _TURNED_STEPS
        if is_long and after * TIE < before and choice.tiles[products.rows] % WARPGROUP_ROWS:
            return
    _turn(products.dots)


def _turn(dots: list[ops.Dot]) -> None:
    for dot in dots:
        dot.a, dot.b = dot.b, dot.a
