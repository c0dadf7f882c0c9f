"""Lets the warps that share a stream's row each keep their own total until its loop ends.

    %y = for %r (%acc) {                          %parts = for %r (%acc : f32[_run, a]) {
      %t = reduce(add, %x, d) : f32        →        %t = reduce(add, %x, d, runs=…) : f32[_run]
      yield add(%acc, select(%own, %t, 0)) }        yield add(%acc, select(%own, %t, 0)) }
                                                  %y = reduce(add, %parts, _run)

The loop then has no barrier, so one warp's shuffles run under another's reads.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from warploom.ir import Axis, Builder, Op, Program, Tile, Value, constant_of, ops
from warploom.ir.rewrite import Uses, rewrite, users
from warploom.passes.analysis.streams import streams_in
from warploom.passes.context import Context
from warploom.passes.simplify.cse import tidy

_RUN = "_run"


def defer_exchanges(program: Program, context: Context) -> None:
    if any(load.streamed for load in program.body.find(ops.Load)):
        rewrite(program.body, partial(_rule, users(program.body)))
        tidy(program)


def _rule(uses: Uses, b: Builder, loop: Op) -> list[Value] | None:
    if not isinstance(loop, ops.For) or not loop.axis or not streams_in(loop):
        return None
    deferred: dict[int, tuple[ops.Combiner, Value]] = {}
    for op in (op for op in loop.body.ops if isinstance(op, ops.Reduce)):
        if op.kind and (runs := _runs_of(op)) and (path := _path_to_yield(op, loop, uses)):
            place = loop.body.yields.index(path[-1])
            deferred[place], op.runs = (op.kind, loop.initial[place]), runs
            (op.result.type,) = op.total_types
            for value in (*path, loop.carried[place]):
                assert value.tile.layout and op.result.tile.layout
                layout = replace(value.tile.layout, warps=op.result.tile.layout.warps)
                value.type = Tile.of(value.dtype, (*value.axes, runs), layout)
            (first,) = b.identity(op.monoid, path[-1].tile)
            loop.initial = *loop.initial[:place], first, *loop.initial[place + 1 :]
    results = list(b.emit(loop, *(value.type for value in loop.carried)))
    for place, (kind, first) in deferred.items():
        results[place] = b.apply(kind, first, b.reduce(kind, results[place], _RUN))
    return results


def _runs_of(op: ops.Reduce) -> Axis | None:
    """The runs of its axis, if each of several warps has one."""
    tile = op.tile.tile
    match [digit for digit in tile.layout.warps if digit.axis == op.axis] if tile.layout else []:
        case [digit] if digit.size * digit.stride == tile.sizes[op.axis]:
            return Axis(_RUN, digit.size)
    return None


def _path_to_yield(op: ops.Reduce, loop: ops.For, uses: Uses) -> list[Value] | None:
    """The values by which a total passes through masks, and into one that the loop carries."""
    value, path, layout = op.result, [], op.tile.tile.layout
    warps = layout and layout.project(value.tile.sizes).warps
    while len(uses[value]) == 1 and isinstance(step := uses[value][0], ops.Apply):
        if not step.result.tile.layout or step.result.tile.layout.warps != warps:
            return None
        path.append(step.result)
        if step.function == op.kind and uses[step.result] == [loop.body]:
            carried = loop.carried[loop.body.yields.index(step.result)]
            return path if uses[carried] == [step] else None
        masks = step.function == "select" and step.arguments[1] is value
        if not masks or (constant_of(step.arguments[2]),) != op.monoid.identity:
            return None
        value = step.result
    return None
