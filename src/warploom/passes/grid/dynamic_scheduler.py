"""The dynamic tile scheduler: a block claims each tile after its first from an atomic counter.

    for %tile in %block..%tiles by %blocks,        while %tile = %block: %tile < %tiles {
        tile_counter=%counter { … }          →       …
                                                     yield %blocks + claim_tile(%counter, %tiles) }

A block claims once for each tile that it finishes. So there are as many claims as tiles, and the
last can reset the counter for another run. A load role runs ahead of the computing warps, so it
makes the claims, and passes the numbers on through a pipeline.
"""

from __future__ import annotations

from collections.abc import Callable

from warploom.ir import Block, Builder, Handle, Op, Program, Shared, Tile, Value, ops
from warploom.ir.dtypes import int32, uint32
from warploom.ir.rewrite import rewrite
from warploom.passes.analysis.buffers import take_slot
from warploom.passes.context import Context

_SLOTS = 2
Source = Callable[[Builder, ops.ClaimTile], Value]
"""Gives a block's next tile's number."""


def dynamic_scheduler(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch):
        for roles in launch.body.find(ops.Roles):
            prelude = Builder(Block(), roles.location)
            loops = roles.by_kind.get("load", Block()).find(ops.For)
            for counter in [loop.tile_counter for loop in loops if loop.tile_counter]:
                relay = _Relay(prelude)
                _take_from(relay.send, roles.by_kind["load"], counter)
                _take_from(relay.receive, roles.by_kind["compute"], counter)
            launch.body.ops[:0] = prelude.block.ops
        for counter in [
            loop.tile_counter for loop in launch.body.find(ops.For) if loop.tile_counter
        ]:
            _take_from(_claim_together, launch.body, counter)


def _take_from(source: Source, block: Block, counter: Value) -> None:
    def rule(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, ops.For) or op.tile_counter is not counter:
            return None
        with b.inside(op.body):
            op.body.yields = (b.add(op.step, source(b, ops.ClaimTile(counter, op.stop))),)
        with b.inside(Block((Value(op.counter.type, op.counter.hint),))) as test:
            test.yields = (b.less(test.arguments[0], op.stop),)
        b.emit(ops.While((op.start,), test, op.body), op.counter.type)
        return []

    rewrite(block, rule)


def _claim_together(b: Builder, claim: ops.ClaimTile) -> Value:
    claim.scratch = b.value(ops.Allocate(), Shared(uint32, ()))
    return b.value(claim, Tile(uint32))


class _Relay:
    def __init__(self, b: Builder) -> None:
        self.pipeline = b.value(ops.Pipeline("tma", _SLOTS), Handle("pipeline"))
        self.buffer = b.value(ops.Allocate(), Shared(uint32, (), slots=_SLOTS))
        self.pipeline.hint, self.buffer.hint = "relay", "next_tile"

    def send(self, b: Builder, claim: ops.ClaimTile) -> Value:
        number = b.value(claim, Tile(uint32))
        slot = take_slot(b, self.buffer, b.value(ops.Acquire(self.pipeline), Tile(int32)))
        b.emit(ops.Write(slot, number))
        b.emit(ops.Commit(self.pipeline))
        return number

    def receive(self, b: Builder, claim: ops.ClaimTile) -> Value:
        slot = take_slot(b, self.buffer, b.value(ops.Wait(self.pipeline), Tile(int32)))
        number = b.value(ops.Read(slot), Tile(uint32))
        b.emit(ops.Release(self.pipeline))
        return number
