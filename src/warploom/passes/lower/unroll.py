"""Writes out the innermost loops whose trips are known and few enough.

for %j in 0..2 { … %j … }       →       … %c0 …
                                        … %c1 …

A cooperative launch keeps the loops that wait for TMA. It holds the code of all its loops, which
can outgrow the instruction cache once those are written out.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from warploom.ir import Block, Builder, Op, Program, Tile, Value, constant_of, ops
from warploom.ir.ops.probes import Mark
from warploom.ir.rewrite import inline, rewrite
from warploom.passes.context import Context
from warploom.passes.simplify.canonicalize import fold
from warploom.passes.simplify.cse import tidy
from warploom.passes.simplify.hoist import hoist_to_host

_MOST_INSTRUCTIONS = 3072
_MOST_TRIPS = 16


def unroll(program: Program, context: Context) -> None:
    def rule(launch: ops.Launch, builder: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ops.For) or any(
            isinstance(x, ops.For | ops.While) for x in op.body.walk()
        ):
            return None
        if op.body.find(ops.CopyAsyncArrive):
            return None  # LLVM would keep every trip's addresses, in a role with few registers.
        if _stays_rolled(launch, op):
            return None
        start, stop, step = map(constant_of, (op.start, op.stop, op.step))
        if start is None or stop is None or not step:
            return None
        trips = range(int(start), int(stop), int(step))
        if (
            len(trips) > _MOST_TRIPS
            or (len(trips) - 1) * _instructions(op.body) > _MOST_INSTRUCTIONS
        ):
            return None
        values = op.initial
        for trip in trips:
            values = inline(builder, op.body, (builder.constant(trip, op.counter.dtype), *values))
        return values

    for launch in program.body.find(ops.Launch):
        rewrite(launch.body, partial(rule, launch))
        rewrite(launch.body, fold)
    hoist_to_host(program)
    tidy(program)


def _stays_rolled(launch: ops.Launch, loop: ops.For) -> bool:
    return launch.cooperative and bool(loop.body.find(ops.MbarrierWait))


def _instructions(block: Block) -> int:
    """Roughly how many instructions a block takes."""
    total = 0
    for op in block.walk():
        tiles = [x.tile for x in (*op.results, *op.operands) if isinstance(x.type, Tile)]
        size = max((tile.elements for tile in tiles), default=1)
        if isinstance(op, ops.Dot):
            size = op.result.tile.elements * op.a.tile.sizes[op.axis]
        total += 0 if isinstance(op, ops.Pick | ops.Broadcast | ops.Constant | Mark) else size
    return total
