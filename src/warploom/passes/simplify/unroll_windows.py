"""Writes out the short `range` loops that slide a window, so that their loads can be shared.

%acc = for %k in 0..3 (%a = %first) {             %x = load(%t, [%i + i])
  %x = load(%t, [add(%i, %k) + i])         →      %y = load(%t, [add(%i, 1) + i])
  yield add(%a, %x) }                             %z = load(%t, [add(%i, 2) + i])
                                                  %acc = add(add(add(%first, %x), %y), %z)
"""

from __future__ import annotations

from collections.abc import Sequence

from warploom.ir import Builder, Effect, Op, Program, Value, constant_of, ops
from warploom.ir.memo import Memo
from warploom.ir.rewrite import inline, rewrite
from warploom.passes.analysis.affine import as_sum
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.neighbourhoods import WIDEST_SPAN
from warploom.passes.context import Context
from warploom.passes.simplify.canonicalize import fold
from warploom.passes.simplify.cse import tidy

_MOST_LOADS = 128
"""Enough for a window of 7 by 7 and its weights."""


def unroll_windows(program: Program, context: Context) -> None:
    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ops.For) or not (trips := _short_trips(op)) or not _slides(op):
            return None
        if len(trips) * len(op.body.find(ops.Load)) > _MOST_LOADS:
            why = f"written out, this loop would have over {_MOST_LOADS} loads"
            context.remark(op.location, "load", f"its iterations share no loads: {why}")
            return None
        values = op.initial
        for trip in trips:
            values = inline(builder, op.body, (builder.constant(trip, op.counter.dtype), *values))
        return values

    for loop in outer_loops(program):
        if (before := len(loop.body.find(ops.For))) and not loop.body.find(ops.Dot):
            rewrite(loop.body, rule)
            if len(loop.body.find(ops.For)) < before:
                rewrite(loop.body, fold)
                tidy(program)


def _short_trips(loop: ops.For) -> range:
    """The counter's values, if they are known and few, and the body only loads and computes."""
    start, stop, step = map(constant_of, (loop.start, loop.stop, loop.step))
    if loop.axis or start is None or stop is None or not step:
        return range(0)
    if any(op.blocks or op.effects not in (Effect.NONE, Effect.READ) for op in loop.body.ops):
        return range(0)
    trips = range(int(start), int(stop), int(step))[:: -1 if loop.reverse else 1]
    return range(0) if trips[_MOST_LOADS:] else trips


def _slides(loop: ops.For) -> bool:
    """Whether its counter moves a tile by a few positions along one of the tile's axes."""
    affine, step = Memo(as_sum), int(constant_of(loop.step) or 0)
    indices = (index for load in loop.body.find(ops.Load) for index in load.indices if index.steps)
    moves = (affine(index.origin).terms.get(loop.counter, 0) * step for index in indices)
    return any(0 < abs(move) <= WIDEST_SPAN // 2 for move in moves)
