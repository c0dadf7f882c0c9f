"""Puts a barrier between accesses by different threads to the same memory, if one is a write.

    write(%buffer, %x)                  write(%buffer, %x)
    %y = read(%buffer)           →      barrier()
                                        %y = read(%buffer)

Global memory counts too, which keeps program order within an iteration. A pipeline orders the
accesses to its own slots. An op with scratch space has its own barrier between writing and reading.
"""

from __future__ import annotations

from itertools import permutations, takewhile
from typing import Literal, NamedTuple

from warploom.ir import Axis, Block, Builder, Index, Op, Program, Value, ops
from warploom.ir.aliasing import may_overlap, same_view
from warploom.ir.memo import Memo
from warploom.ir.ops.memory import ACQUIRING, RELEASING
from warploom.ir.rewrite import users, values_in, writes
from warploom.passes.analysis.accesses import never_repeats
from warploom.passes.analysis.affine import Affine, as_sum
from warploom.passes.analysis.buffers import allocation_of, pipeline_of
from warploom.passes.analysis.dots import is_wgmma
from warploom.passes.context import Context
from warploom.passes.layout.promote_shared import is_replicated

_COMMUTING = {"add", "min", "max", "and", "or"}


class _Shared(NamedTuple):
    start: int
    stop: int
    how: Literal["read", "write", "update"]


class _Global(NamedTuple):
    access: ops.Access
    moved: bool = False
    """A loop has gone round since, so its indices may now stand for other positions."""


Touch = _Shared | _Global
Pending = frozenset[Touch]
"""The accesses since the last barrier."""


def insert_barriers(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch):
        _Inserter(launch).block(launch.body, frozenset())


def _region(buffer: Value, how: Literal["read", "write", "update"]) -> _Shared:
    allocation = allocation_of(buffer)
    assert allocation and allocation.offset is not None
    return _Shared(allocation.offset, allocation.offset + allocation.result.shared.bytes, how)


def _aged(touch: Touch, changing: set[Value]) -> Touch:
    """An access as the next iteration of a loop sees it."""
    if isinstance(touch, _Global) and any(x.origin in changing for x in touch.access.indices):
        return _Global(touch.access, moved=True)
    return touch


class _Inserter:
    def __init__(self, launch: ops.Launch) -> None:
        self.launch, self.uses = launch, users(launch.body)
        self.affine = Memo(as_sum)
        wgmmas = [op for op in launch.body.walk() if is_wgmma(op)]
        read = (
            x.op.buffer if isinstance(x.op, ops.View) else x for op in wgmmas for x in op.operands
        )
        self.multiplied = {x for x in read if allocation_of(x)}
        """The buffers that wgmma reads, from when it starts until it is awaited."""

    def touches(self, op: Op) -> list[Touch]:
        found: list[Touch] = []
        if isinstance(op, ops.Load | ops.Store | ops.StoreRows | ops.Atomic):
            found.append(_Global(op))
        buffers = [x for x in op.operands if allocation_of(x) and not pipeline_of(x)]
        match op:
            case ops.Reduce() if op.mbarriers:
                return []
            case ops.Update():
                return [_region(op.buffer, "update")]
            case ops.Read() | ops.Dot():
                return [_region(buffer, "read") for buffer in buffers]
            case ops.Write() | ops.Reduce() | ops.Scan() | ops.Atomic() | ops.ClaimTile():
                return found + [_region(buffer, "write") for buffer in buffers]
            case ops.Sort() | ops.Take():
                return [_region(buffer, "write") for buffer in buffers]
            case ops.CopyIn() if (pipeline := pipeline_of(op.buffer)) and pipeline.engine == "copy":
                return [_region(op.buffer, "write")]
        return found

    def clashes(self, a: Touch, b: Touch) -> bool:
        if isinstance(a, _Shared) and isinstance(b, _Shared):
            return (a.how != b.how or a.how == "write") and a.start < b.stop and b.start < a.stop
        if isinstance(a, _Shared) or isinstance(b, _Shared):
            return False
        return self.race(a.access, b.access, a.moved)

    def race(self, a: ops.Access, b: ops.Access, moved: bool) -> bool:
        if not (writes(a) or writes(b)) or not may_overlap(a.tensor, b.tensor):
            return False
        if isinstance(a, ops.Atomic) and isinstance(b, ops.Atomic):
            unseen = not self.uses[a.result] and not self.uses[b.result]
            if unseen and a.function == b.function and a.function in _COMMUTING:
                return False
        if same_view(a.tensor, b.tensor) and self.lie_apart(a, b, moved):
            return False
        # Each element is touched by one thread alone, and the same one both times.
        alike = (
            not moved and a is not b and same_view(a.tensor, b.tensor) and a.indices == b.indices
        )
        distinct = all(never_repeats(index, a.tile.sizes) for index in a.indices)
        return not (
            alike and distinct and a.tile.layout == b.tile.layout and not is_replicated(a.tile)
        )

    def lie_apart(self, a: ops.Access, b: ops.Access, moved: bool) -> bool:
        """Whether one ends before the other starts along some dimension, as two halves do."""

        def span(access: ops.Access, index: Index) -> Affine:
            steps = {Axis(axis, access.tile.sizes[axis]): step for axis, step in index.steps}
            return self.affine(index.origin) + Affine(steps=steps)

        for i, j in zip(a.indices, b.indices, strict=True):
            if i.origin.axes or j.origin.axes or (moved and self.affine(i.origin).terms):
                continue
            for first, second in permutations((span(a, i), span(b, j))):
                overlap = first.highest + (second * -1).highest
                if overlap.is_constant and overlap.constant < 0:
                    return True
        return False

    def block(self, block: Block, pending: Pending) -> Pending:
        builder, old = Builder(block), block.ops
        block.ops = []
        for place, op in enumerate(old):
            builder.location = op.location
            touches = self.touches(op)
            if isinstance(op, ops.PingPong) and op.action == "take":
                # A barrier within a turn would wait for the warpgroups that wait for the turn.
                dots = takewhile(lambda x: isinstance(x, ops.Dot), old[place + 1 :])
                touches = [touch for dot in dots for touch in self.touches(dot)]
            order = op.order if isinstance(op, ops.Atomic) else "relaxed"
            clashes = [a for a in pending for b in touches if self.clashes(a, b)]
            if order in RELEASING:
                clashes += [touch for touch in pending if not isinstance(touch, _Shared)]
            if clashes:
                remote = self.launch.spread and not all(isinstance(x, _Shared) for x in clashes)
                barrier = ops.Barrier("cluster" if remote else "block")
                builder.emit(barrier)
                pending = self.after(barrier, pending, [])
            block.ops.append(op)
            pending = self.after(op, pending, touches)
            following = old[place + 1] if place + 1 < len(old) else None
            if isinstance(op, ops.Write) and op.buffer in self.multiplied:
                if not isinstance(following, ops.Fence):
                    builder.emit(ops.Fence("proxy"))
            elif order in ACQUIRING and not isinstance(following, ops.Barrier):
                builder.emit(ops.Barrier())
        return pending

    def after(self, op: Op, pending: Pending, touches: list[Touch]) -> Pending:
        """What is pending once an op has run."""
        # A block's barrier does not order the global accesses of a cluster that works as one.
        kept = frozenset(x for x in pending if self.launch.spread and not isinstance(x, _Shared))
        match op:
            case ops.Barrier():
                return frozenset() if op.scope == "cluster" else kept
            case ops.Wait(pipeline=Value(op=ops.Pipeline(engine="copy"))):
                return kept
            case ops.GridBarrier() | ops.Signal() | ops.WaitFor():
                return kept
            case ops.Drain(pipeline=Value(op=ops.Pipeline(engine="copy"))):
                slots = [x.buffer for x in self.uses[op.pipeline] if isinstance(x, ops.CopyIn)]
                return pending | {_region(slot, "write") for slot in slots}
            case ops.CopyIn() | ops.Reduce(mbarriers=Value()):
                return pending
            case ops.Await():
                return pending | {_region(x, "read") for x in self.multiplied if not pipeline_of(x)}
            case ops.Reduce() | ops.Scan() if op.scratch:
                return kept | {_region(buffer, "read") for buffer in op.scratch}
            case ops.Atomic() | ops.ClaimTile() | ops.Sort() | ops.Take() if op.scratch:
                return kept | {_region(op.scratch, "read")}
            case ops.For() | ops.While():
                return self.loop(op, pending)
            case ops.If() | ops.Roles() | ops.Role() | ops.NextTeam():
                return frozenset().union(*(self.block(inner, pending) for inner in op.blocks))
        return pending | set(touches)

    def loop(self, loop: ops.For | ops.While, entry: Pending) -> Pending:
        """Go round until the accesses of one iteration have met those of the next."""
        start, own = entry, {value for inner in loop.blocks for value in values_in(inner)}
        while True:
            pending = leaving = start
            for inner in loop.blocks:
                pending = self.block(inner, pending)
                leaving |= pending
            carried = frozenset(_aged(x, own) for x in pending if not self.keeps_to_itself(x, loop))
            if carried <= start:
                return leaving
            start |= carried

    def keeps_to_itself(self, touch: Touch, loop: ops.For | ops.While) -> bool:
        """Whether no other iteration of a loop touches or publishes what a global access does."""
        if isinstance(touch, _Shared) or not isinstance(loop, ops.For):
            return False
        if not loop.unordered and any(op.order in RELEASING for op in loop.body.find(ops.Atomic)):
            return False
        access = touch.access
        rivals = [x for x in loop.body.find(ops.Access) if may_overlap(x.tensor, access.tensor)]
        own = (loop.counter, ((loop.axis, 1),)), (loop.counter, ())
        return loop.unordered or any(
            index in own
            and all(same_view(x.tensor, access.tensor) and x.indices[d] == index for x in rivals)
            for d, index in enumerate(access.indices)
        )
