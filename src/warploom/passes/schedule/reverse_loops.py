"""Makes each loop that walks its tiles backwards count upwards, as later passes expect.

for %t in 0..%stop by 64, axis=t, reverse=true {    →    for %i in 0..%stop by 64 {
  … }                                                      %t = sub(%last, %i)
                                                           … }

A scan that is to be spread keeps its direction, since `spread_scans` does away with its loop.
"""

from __future__ import annotations

from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.rewrite import rewrite, substitute
from warploom.passes.context import Context


def reverse_loops(program: Program, context: Context) -> None:
    parallels = program.body.find(ops.Parallel)
    streamed = {loop.streamed for loop in parallels}
    spread = {loop.spread_scan[0] for loop in parallels if loop.spread_scan}

    def rule(b: Builder, loop: Op) -> None:
        if not isinstance(loop, ops.For) or not loop.reverse or loop.axis in spread:
            return
        loop.reverse = False
        if loop.axis in streamed - {None}:
            return  # Stream-K adds up the steps in an order of its own.
        steps = b.floordiv(b.sub(b.sub(loop.stop, loop.start), 1), loop.step)
        last, count = b.add(loop.start, b.mul(steps, loop.step)), Value(loop.counter.type)
        with b.inside(Block()) as head:
            substitute(loop.body, {loop.counter: b.sub(last, b.sub(count, loop.start))})
        loop.body.arguments, loop.axis = (count, *loop.carried), None
        loop.body.ops[:0] = head.ops

    rewrite(program.body, rule)
