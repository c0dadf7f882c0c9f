"""Keeps a position from writing once it has failed an `assert`.

    report(error, "assertion failed…", %bad)        report(error, "assertion failed…", %bad)
    store(%x, [%i + i], %y)                    →    store(%x, [%i + i], %y, mask=not(%bad))

A write that lacks an axis of the assert needs all positions along it to have passed. A failure also
sets a flag in memory, which stops the writes of later parallel loops. A `while` loop ends after a
failure, since the write that it waits for may never come.

Stores to temporaries go on, so that nothing reads what was never written.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from warploom.ir import Axis, Block, Builder, Effect, Index, Op, Program, Tile, Value, ops
from warploom.ir.dtypes import bool_, int32
from warploom.ir.rewrite import blocks_in, dependencies, effects, users
from warploom.passes.analysis.loop_info import holds_parallel, outer_loops
from warploom.passes.context import Context
from warploom.passes.simplify.cse import tidy

Guards = tuple[Value, ...]
"""Masks that are false where an assert has failed. Each keeps its own axes."""


def guard_writes(program: Program, context: Context) -> None:
    if not (asserts := _device_asserts(program)):
        return
    guard = _Guard(program, asserts)
    guard.block(program.body, (), None)
    program.body.ops[:0] = guard.top.block.ops
    tidy(program)
    if set(users(program.body)[guard.flag]) <= guard.raisings:
        for block in blocks_in(program.body):
            block.ops = [op for op in block.ops if op not in guard.raisings]
        tidy(program)


def _device_asserts(program: Program) -> set[Op]:
    """The asserts that the host does not check before it launches anything."""
    loops, top = outer_loops(program), program.body.ops
    places: list[Op] = list(loops)
    if any(loop.cooperative for loop in loops):
        places = [
            op
            for op in top
            if holds_parallel(op)
            or any(Effect.READ in effects(x) for x in [op, *dependencies(op.operands, top)])
        ]
    return {op for op in Block((), places).find(ops.Report) if op.is_assert}


def _passed(b: Builder, guards: Iterable[Value], axes: Collection[Axis] = ()) -> Value:
    """Where along some axes every position of every guard holds."""
    found = b.constant(True, bool_)
    for guard in guards:
        for axis in guard.axes:
            if axis not in axes:
                guard = b.reduce("min", b.cast(guard, int32), axis.name)
        found = b.apply("and", found, b.cast(guard, bool_))
    return found


class _Guard:
    def __init__(self, program: Program, asserts: set[Op]) -> None:
        self.asserts, self.uses = asserts, users(program.body)
        self.fallible = {op for op in program.body.find(ops.Parallel) if self.asserts_in(op)}
        self.top = Builder(Block(), program.location)
        self.flag = self.top.workspace("failed", int32, 1, zeroed=True)
        self.raisings: set[Op] = set()
        """The ops that set the flag. They go again if nothing reads it."""
        self.may_have_failed = False
        """Whether a parallel loop with an assert may have run by now."""
        self.tiled: list[str | None] = []
        """The axes of the loops that are open."""

    def asserts_in(self, op: Op) -> list[ops.Report]:
        return [x for x in op.walk() if isinstance(x, ops.Report) and x in self.asserts]

    def uses_old_values(self, op: Op) -> bool:
        return any(isinstance(x, ops.Atomic) and self.uses[x.result] for x in op.walk())

    def block(self, block: Block, guards: Guards, loop: ops.Parallel | None) -> Guards:
        """Guard a block, which stands in `loop` or on top, and give the guards at its end."""
        b, old = Builder(block), block.ops
        block.ops = []
        for op in old:
            b.location = op.location
            if isinstance(op, ops.Parallel):
                self.parallel(b, op, guards, loop)
            elif op.blocks:
                guards = self.control(b, op, guards, loop)
            elif isinstance(op, ops.Report) and op in self.asserts:
                guards = self.assertion(b, op, guards, loop)
            else:
                guards = self.write(b, op, guards) if guards else guards
                block.ops.append(op)
        return guards

    def assertion(
        self, b: Builder, op: ops.Report, guards: Guards, loop: ops.Parallel | None
    ) -> Guards:
        holds = b.apply("not", op.mask)
        # What follows from an earlier failure is no news, and must not be told in its place.
        earlier = [guard for guard in guards if set(guard.axes) <= set(holds.axes)]
        op.mask = b.apply("and", op.mask, _passed(b, earlier, holds.axes))
        b.block.ops.append(op)
        if loop:
            failed, one = b.apply("not", _passed(b, [holds])), b.constant(1, int32)
            raising = ops.Atomic(self.flag, (Index(b.constant(0)),), "store", one, mask=failed)
            b.emit(raising, one.type)
            self.raisings.add(raising)
        return *guards, holds

    def write(self, b: Builder, op: Op, guards: Guards) -> Guards:
        match op:
            case ops.Store(tensor=Value(op=ops.Temporary())) | ops.Atomic(function="load"):
                pass
            case ops.Store() | ops.Atomic():
                passed = _passed(b, guards, op.tile.axes)
                op.mask = b.all_of([op.mask, passed])
                if any(self.uses[result] for result in op.results):
                    return (passed,)  # Whoever shares the old value has not had the true one.
        return guards

    def parallel(
        self, b: Builder, op: ops.Parallel, guards: Guards, outer: ops.Parallel | None
    ) -> None:
        can_fail = op in self.fallible
        opening = Builder(Block(), op.location)
        if self.may_have_failed and not outer:
            guards = *guards, self.none_failed(opening, is_changing=can_fail)
        self.tiled += op.axes
        self.block(op.body, guards, outer or op)
        del self.tiled[len(self.tiled) - len(op.axes) :]
        op.body.ops[:0] = opening.block.ops
        self.may_have_failed |= can_fail
        b.block.ops.append(op)

    def none_failed(self, b: Builder, is_changing: bool) -> Value:
        first = (Index(b.constant(0)),)
        load = ops.Atomic(self.flag, first, "load") if is_changing else ops.Load(self.flag, first)
        return b.equal(b.value(load, Tile(int32)), 0)

    def control(self, b: Builder, op: Op, guards: Guards, loop: ops.Parallel | None) -> Guards:
        """A loop or a branch hands on the failures in it as one more result."""
        inner = self.asserts_in(op)
        if guards and self.uses_old_values(op):
            guards = (_passed(b, guards),)
        if not loop:
            phases = [
                x for each in Block((), [op]).find(ops.Parallel) for x in self.asserts_in(each)
            ]
            self.may_have_failed |= bool(phases) and not isinstance(op, ops.If)
            inner = [report for report in inner if report not in phases]
        axes = {axis for x in inner for axis in x.mask.axes if axis.name in self.tiled}
        kind, inside = Tile.of(bool_, axes), {}
        for block in op.blocks:
            carried = (Value(kind, "passed"),) if inner and not isinstance(op, ops.If) else ()
            block.arguments += carried
            self.tiled.append(getattr(op, "axis", None))
            inside[block] = self.block(block, guards + carried, loop)
            self.tiled.pop()
        for block, last in inside.items():
            end = Builder(block, op.location)
            if isinstance(op, ops.While) and block is op.test:
                going = _passed(end, [*block.yields, *last, *self.watched(end, op, loop)])
                block.yields = (going,)
            elif inner:
                own = [guard for guard in last if guard not in guards]
                block.yields += (end.broadcast(_passed(end, own, axes), kind),)
        if inner:
            if isinstance(op, ops.For | ops.While):
                op.initial += (b.broadcast(b.constant(True, bool_), kind),)
            op.results += (Value(kind, "passed", op),)
            guards = *guards, op.results[-1]
        b.block.ops.append(op)
        if isinstance(op, ops.While) and (found := [*guards, *self.watched(b, op, loop)]):
            return (_passed(b, found),)  # It may have ended early for all of the tile.
        return guards

    def watched(self, b: Builder, op: ops.While, loop: ops.Parallel | None) -> Guards:
        """Whether nobody has failed, for a loop that may wait for what others write."""
        if not loop:
            is_steered = any(x.cooperative for x in op.body.find(ops.Parallel))
            return (
                (self.none_failed(b, is_changing=False),)
                if is_steered and self.may_have_failed
                else ()
            )
        waits = self.uses_old_values(op) or op.test.find(ops.Report)
        return (self.none_failed(b, is_changing=True),) if waits and loop in self.fallible else ()
