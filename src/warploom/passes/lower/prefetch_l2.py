"""Fetches a kernel's first loads into L2 while it waits for the kernel before it to end.

    grid_dependency(wait)                  if %block < first wave { prefetch_global(%x, %offset) }
    %a = load_global(%x, %offset)     →    grid_dependency(wait)
                                           %a = load_global(%x, %offset)

All writes pass through L2, so what is fetched too early is never stale. An address that depends on
what memory holds cannot be known yet. What all blocks share is not worth their asking, nor is a
tensor that is loaded many times over, as by a stencil. A kernel with a loader role is left alone:
TMA's prefetches hold up its first real loads. So is one with register tiles, whose loads are many.
"""

from __future__ import annotations

from collections import Counter

from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.rewrite import Mapping, clone, values_in
from warploom.passes.context import Context
from warploom.passes.simplify.cse import drop_unused, tidy
from warploom.targets import Target


def prefetch_l2(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch):
        body = launch.body.ops
        waits = [place for place, op in enumerate(body) if _is_wait(op)]
        for place in [] if launch.register_tile else waits[:1]:
            body[place:place] = _prefetches(launch, body[place:], context.target)
    tidy(program)


def _is_wait(op: Op) -> bool:
    return isinstance(op, ops.GridDependency) and op.action == "wait"


def _prefetches(launch: ops.Launch, work: list[Op], target: Target) -> list[Op]:
    b, threads = Builder(Block(), launch.location), launch.warps * target.lanes
    each = min(target.threads_per_multiprocessor // threads, target.blocks_per_multiprocessor)
    with b.when(b.less(launch.body.arguments[0], each * target.multiprocessors)):
        _Rehearsal(b, launch, work).run(work)
    drop_unused(b.block)
    return b.block.ops


def _streamed(launch: ops.Launch) -> list[ops.LoadGlobal]:
    """The loads that differ from block to block, and are the only ones of their tensors."""
    own, loads = {launch.body.arguments[0]}, launch.body.find(ops.LoadGlobal)
    for op in launch.body.walk():
        if not own.isdisjoint(op.operands):
            own.update(op.results, *(block.arguments for block in op.blocks))
    counts = Counter(load.tensor for load in loads)
    return [load for load in loads if load.offset in own and counts[load.tensor] == 1]


class _Rehearsal:
    """Goes through some work, with only what can be computed before any of it has run."""

    def __init__(self, builder: Builder, launch: ops.Launch, work: list[Op]) -> None:
        self.builder, self.copies = builder, Mapping()
        self.later = set(values_in(Block((), work)))
        self.wanted = set(_streamed(launch))

    def knows(self, *values: Value | None) -> bool:
        return all(x in self.copies or x not in self.later for x in values)

    def run(self, work: list[Op]) -> None:
        for op in work:
            self.builder.location = op.location
            match op:
                case ops.LoadGlobal() if op in self.wanted and self.knows(op.offset, op.mask):
                    self.emit(ops.PrefetchGlobal(op.tensor, op.offset, op.mask))
                case ops.If() if self.knows(op.condition):
                    self.branches(op)
                case ops.For() if self.knows(op.start, op.stop):
                    self.first_trip(op)
                case _ if not op.effects and not op.blocks and self.knows(*op.operands):
                    self.builder.block.ops.append(clone(op, self.copies))

    def emit(self, op: Op) -> None:
        self.builder.emit(clone(op, self.copies))

    def branches(self, op: ops.If) -> None:
        blocks = Block(), Block()
        for block, original in zip(blocks, op.blocks, strict=True):
            with self.builder.inside(block):
                self.run(original.ops)
        self.builder.emit(ops.If(self.copies.get(op.condition, op.condition), *blocks))

    def first_trip(self, loop: ops.For) -> None:
        start, stop = (self.copies.get(x, x) for x in (loop.start, loop.stop))
        self.copies[loop.counter] = start
        with self.builder.when(self.builder.less(start, stop)):
            self.run(loop.body.ops)
