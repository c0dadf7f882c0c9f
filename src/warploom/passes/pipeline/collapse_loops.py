"""Makes one loop of a nest in which the computing warps only wait for operands and multiply.

    for %r in 0..3 { for %c in 0..%n by 64 {             for %c in 0..3 * 64 * ⌈%n / 64⌉ by 64 {
      %slot = wait(%pipeline); %acc = dot(…) } }    →      %slot = wait(%pipeline); %acc = dot(…) }

The load role keeps its own nest, and with it the counters. The dots then stay in flight from one
inner loop to the next, as they do from step to step.
"""

from __future__ import annotations

from collections.abc import Sequence

from warploom.ir import Block, Builder, Op, Value, ops
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import captures, rewrite, users
from warploom.passes.analysis.trip_counts import length
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.simplify.hoist import hoist_scalars


def collapse_loops(body: Block, ranges: ValueRanges, context: Context) -> None:
    def rule(b: Builder, outer: Op) -> Sequence[Value] | None:
        if not _is_serial(outer) or not isinstance(outer, ops.For):
            return None
        loops = [op for op in outer.body.ops if isinstance(op, ops.For) and _is_serial(op)]
        if len(loops) != 1 or not loops[0].body.find(ops.Wait):
            return None
        (inner,) = loops
        if obstacle := _obstacle(outer, inner):
            text = f"the dots finish at the end of each inner loop, as {obstacle}"
            context.remark(outer.location, "overlap", text)
            return None
        hoist_scalars(around := Block((), [outer]))
        b.block.ops += around.ops[:-1]
        stop = b.mul(b.mul(_trips(b, ranges, outer), _trips(b, ranges, inner)), inner.step)
        loop = ops.For(b.constant(0), stop, inner.step, outer.initial, inner.body, inner.axis)
        return Builder(b.block, inner.location).emit(loop, *(x.type for x in outer.results))

    rewrite(body, rule)


def _is_serial(op: Op) -> bool:
    return isinstance(op, ops.For) and not op.unordered and op.counter.dtype == int64


def _trips(b: Builder, ranges: ValueRanges, loop: ops.For) -> Value:
    """A step may be as long as int64 allows, so nothing is added to it."""
    positions = length(b, ranges, loop.start, loop.stop)
    return b.add(b.floordiv(b.sub(positions, 1), loop.step), 1)


def _obstacle(outer: ops.For, inner: ops.For) -> str | None:
    others = [op for op in outer.body.ops if op is not inner]
    if not all(isinstance(op, ops.Constant | ops.Apply) and not op.result.axes for op in others):
        return "the outer loop has work of its own"
    passes_on = inner.initial == outer.carried and outer.body.yields == inner.results
    if not passes_on or not set(outer.carried).isdisjoint(captures(inner.body)):
        return "the loops carry different values"
    uses = users(outer.body)
    if uses[outer.counter] or uses[inner.counter]:
        return "the computing warps need the loops' counters"
    return None
