"""Orders each dot's operands, since matrix instructions treat the two differently.

    %c = dot(%x, %weights, k)       →       %c = dot(%weights, %x, k)

Only the first can come from registers, and its free axis, the rows, comes in large steps. So it
should be, in this order of weight, the operand:

1. that lets the best instruction read the other;
2. whose rows are those of the dot that it adds to;
3. whose rows no other dot contracts;
4. that is computed rather than loaded;
5. that has more than a handful of rows;
6. whose rows stay put while a serial loop walks the other's.
"""

from __future__ import annotations

from dataclasses import replace

from warploom.ir import Program, ops
from warploom.passes.analysis.dots import free_axes, instructions_for
from warploom.passes.analysis.facts import Facts
from warploom.passes.analysis.survey import Survey, outer_loops, survey
from warploom.passes.context import Context
from warploom.passes.defaults import given, matrix_dots


def orient(program: Program, context: Context) -> None:
    facts = Facts(program)
    for loop in outer_loops(program):
        if loop.body.find(ops.Dot):
            _orient(survey(loop, facts, context), context)


def _orient(found: Survey, context: Context) -> None:
    lengths = found.extents | given(context.schedule.tiles, list(found.extents))
    contracted = {dot.axis for dot in found.loop.body.find(ops.Dot)}

    def merit(dot: ops.Dot) -> tuple[int, ...]:
        rows = free_axes(dot)[0]
        step = max((x.m * x.warps for x in instructions_for(dot, context.target)), default=1)
        computed, long = not isinstance(dot.a.op, ops.Load), 2 * lengths[found.main(rows)] > step
        stays = found.main(rows) not in found.serial
        first = dot.accumulator.op if dot.accumulator else None
        agrees = isinstance(first, ops.Dot) and free_axes(first)[0] == rows
        return step, agrees, contracted.isdisjoint(rows), computed, long, stays

    for dot in matrix_dots(found):
        if merit(replace(dot, a=dot.b, b=dot.a)) > merit(dot):
            dot.a, dot.b = dot.b, dot.a
