"""Orders each dot's operands, since matrix instructions treat the two differently.

    %c = dot(%x, %weights, k)       →       %c = dot(%weights, %x, k)

Only the first can come from registers, and its free axis, the rows, comes in large steps. So it
should be the one whose rows no other dot contracts, then the one that is computed rather than
loaded, and then not the one with a handful of rows.
"""

from __future__ import annotations

from warploom.ir import Program, ops
from warploom.passes.analysis.dots import free_axes, instructions_for
from warploom.passes.analysis.facts import Facts
from warploom.passes.analysis.survey import outer_loops, survey
from warploom.passes.context import Context
from warploom.passes.defaults import given, matrix_dots


def orient(program: Program, context: Context) -> None:
    facts = Facts(program)
    for loop in outer_loops(program):
        if not loop.body.find(ops.Dot):
            continue
        found = survey(loop, facts, context)
        lengths = found.extents | given(context.schedule.tiles, list(found.extents))
        contracted = {dot.axis for dot in loop.body.find(ops.Dot)}
        for dot in matrix_dots(found):
            step = max((x.m * x.warps for x in instructions_for(dot, context.target)), default=1)
            claim_a, claim_b = (
                (
                    contracted.isdisjoint(axes),
                    not isinstance(operand.op, ops.Load),
                    2 * lengths[found.main(axes)] > step,
                )
                for operand, axes in zip((dot.a, dot.b), free_axes(dot), strict=True)
            )
            if claim_b > claim_a:
                dot.a, dot.b = dot.b, dot.a
