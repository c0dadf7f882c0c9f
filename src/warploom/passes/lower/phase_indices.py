"""Has each phase of a cooperative launch work out a thread's indices afresh, before it waits.

    for %layer {                           for %layer {
      wait_for(…)                            %own = shuffle(index, %thread, %lane)
      for %tile {                    →       for %once {
        %address = …%thread…                   wait_for(…)
        … } }                                  for %tile { %address = …%own… … } } }

Left alone, LLVM hoists the indices of all phases out of the loop around them, where they take a
hundred registers. What then spills comes back from L2, since each wait empties L1. A shuffle stops
that, and the loop of one trip, which LLVM cannot count, draws them to where time is free.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from warploom.ir import Block, Tile, Value, ops
from warploom.ir.dtypes import int32
from warploom.passes.lower.threads import Threads


def is_phase(op: ops.If, launch: ops.Launch) -> bool:
    """Whether a branch waits for other blocks, and then works on tiles beside a load role.

    Elsewhere that loop of one trip costs more than it saves, as ptxas takes it to diverge.
    """
    if not launch.body.find(ops.Roles):
        return False
    if op.results or op.otherwise.ops or not any(isinstance(x, ops.WaitFor) for x in op.then.ops):
        return False
    return any(loop.unordered for loop in op.then.find(ops.For))


@contextmanager
def own_indices(b: Threads) -> Iterator[None]:
    outside, zero, one = (b.thread, b.lane, b.warp), b.number(0), b.number(1)
    b.thread, b.warp = b.shuffle("index", b.thread, b.lane), b.shuffle("index", b.warp, zero)
    b.lane = b.remainder(b.thread, b.target.lanes)
    trips = b.add(b.quotient(b.warp, b.target.threads_per_block), one)
    with b.inside(Block((Value(Tile(int32), "once"),))) as body:
        yield
    b.emit(ops.For(zero, trips, one, (), body))
    b.thread, b.lane, b.warp = outside
