"""Waits for a loop's next operands while the last piece of a scaled dot is in flight.

    for %k {                                 if any { wait(%pipeline) }
      %slot = wait(%pipeline)                for %k { %slot = oldest(%pipeline)
      %acc = scaled_dot(…)          →          %acc = scaled_dot(…, asynchronous=true)
      release(%pipeline) }                     if more { wait(%pipeline) }
                                               await([%acc]); release(%pipeline) }

A warpgroup must add up a piece and start its next in the time that another's piece takes. Even a
wait that passes at once would take a third of that.
"""

from __future__ import annotations

from warploom.ir import Block, Builder, Op, Tile, ops
from warploom.ir.dtypes import int32
from warploom.ir.rewrite import inputs, rewrite, substitute
from warploom.passes.analysis.trip_counts import precedes
from warploom.passes.analysis.value_ranges import ValueRanges


def wait_early(body: Block, ranges: ValueRanges) -> None:
    def rule(b: Builder, loop: Op) -> None:
        if not isinstance(loop, ops.For) or loop.unordered:
            return
        match loop.body.find(ops.Dot), loop.body.find(ops.Wait):
            case [ops.ScaledDot() as dot], [wait] if dot in loop.body.ops and wait in loop.body.ops:
                pipeline = wait.pipeline.op
                if (
                    isinstance(pipeline, ops.Pipeline)
                    and pipeline.engine == "tma"
                    and pipeline.slots > 2
                ):
                    _rotate(b, loop, dot, wait, ranges)

    rewrite(body, rule)


def _rotate(
    b: Builder, loop: ops.For, dot: ops.ScaledDot, wait: ops.Wait, ranges: ValueRanges
) -> None:
    with b.when(b.less(loop.start, loop.stop)):
        b.value(ops.Wait(wait.pipeline), Tile(int32))
    inside, old = Builder(Block(), wait.location), loop.body.ops
    needing = (x for x in old if isinstance(x, ops.Release) or dot.result in inputs(x))
    place = min(place for place in map(old.index, needing) if place > old.index(dot))
    slot = inside.value(ops.Oldest(wait.pipeline), Tile(int32))
    old[old.index(wait)] = inside.block.ops.pop()
    with inside.when(precedes(inside, ranges, loop.counter, loop.step, loop.stop)):
        inside.value(ops.Wait(wait.pipeline), Tile(int32))
    total, dot.asynchronous = inside.value(ops.Await((dot.result,)), dot.result.type), True
    substitute(loop.body, {wait.result: slot, dot.result: total})
    loop.body.ops[place:place] = inside.block.ops
