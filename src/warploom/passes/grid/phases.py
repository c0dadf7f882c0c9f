"""The phases of a cooperative launch, the order in which they can run, and how often each has.

A *step* is a parallel loop, or a scalar load of memory that the launch writes. Steps that follow
one another and do not clash are one *phase*. The loops and branches around the phases are *scopes*.
A scope is *regular* if it goes round equally often each time that it is reached. Then a block can
tell from the loops' counters alone how often any phase has run. Other nests count as one step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import reduce

from warploom.ir import Block, Builder, Op, Value, ops
from warploom.ir.aliasing import read_only
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import values_in, written_tensors
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.analysis.loop_info import holds_parallel
from warploom.passes.analysis.trip_counts import trips
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.grid.grid_sync import clash
from warploom.passes.simplify.hoist import invariant


@dataclass(frozen=True)
class Scope:
    """The body of a loop, or one side of a branch."""

    op: ops.For | ops.If
    block: Block

    def trips(self, b: Builder, ranges: ValueRanges) -> Value:
        if isinstance(self.op, ops.If):
            taken = b.cast(self.op.condition, int64)
            return taken if self.block is self.op.then else b.sub(1, taken)
        bounds = (b.cast(x, int64) for x in (self.op.start, self.op.stop, self.op.step))
        return trips(b, ranges, *bounds)

    def finished(self, b: Builder) -> Value:
        """The trips before the present one."""
        if isinstance(self.op, ops.If):
            return b.constant(0)
        return b.cast(b.floordiv(b.sub(self.op.counter, self.op.start), self.op.step), int64)


@dataclass(eq=False)
class Phase:
    number: int
    """Its place in the program's text."""
    block: Block
    scopes: tuple[Scope, ...]
    steps: list[Op] = field(default_factory=list)
    follows: set[Phase] = field(default_factory=set)
    """The phases that can be the last to have run when it starts."""

    @property
    def repeats(self) -> bool:
        return any(isinstance(scope.op, ops.For) for scope in self.scopes)

    def can_follow(self, earlier: Phase, avoiding: Collection[Phase] = ()) -> bool:
        """Whether it can run after another phase, with none of some others in between."""
        reached, frontier = set(self.follows), list(self.follows)
        while frontier:
            if (phase := frontier.pop()) not in avoiding:
                frontier += phase.follows - reached
                reached |= phase.follows
        return earlier in reached

    def runs_of(self, other: Phase, b: Builder, ranges: ValueRanges) -> Value:
        """How often another phase, or this one, has run when this one starts."""
        runs = b.constant(0)
        for scope in (x for x in other.scopes if x in self.scopes):
            runs = b.add(b.mul(runs, scope.trips(b, ranges)), scope.finished(b))
        own = (x.trips(b, ranges) for x in other.scopes if x not in self.scopes)
        return reduce(b.mul, own, b.add(runs, int(other.number < self.number)))


def find_phases(body: Block) -> list[Phase]:
    """It first moves the scalars that do not change out of the scopes, as those may be bounds."""
    written, phases = written_tensors(body), list[Phase]()
    _hoist(body, written)

    def visit(block: Block, scopes: tuple[Scope, ...], last: set[Phase]) -> set[Phase]:
        phase = None
        for op in block.ops:
            if is_scope(op) and (scopes or irregularity(op) is None):
                assert isinstance(op, ops.For | ops.If)
                phase, first = None, len(phases)
                ends = [visit(x, (*scopes, Scope(op, x)), last) for x in op.blocks]
                if isinstance(op, ops.For):
                    _go_round(phases[first:], last, ends[0])
                    ends.append(last)
                last = set().union(*ends)
            elif _is_step(op, written):
                if not phase or any(clash(op, step) for step in phase.steps):
                    phases.append(phase := Phase(len(phases), block, scopes, follows=set(last)))
                    last = {phase}
                phase.steps.append(op)
        return last

    visit(body, (), {start := Phase(-1, body, ())})
    for phase in phases:
        phase.follows.discard(start)
    return phases


def _go_round(inside: Iterable[Phase], before: set[Phase], ends: set[Phase]) -> None:
    """What can be first in a loop's body also follows what can be last."""
    for phase in inside:
        if not phase.follows.isdisjoint(before):
            phase.follows |= ends


def irregularity(nest: Op) -> Op | None:
    """The first scope of a nest that may go round differently from one time to the next."""
    own = {value for block in nest.blocks for value in values_in(block)}
    scopes = [nest]
    for op in scopes:
        steering = (op.start, op.stop, op.step) if isinstance(op, ops.For) else op.operands
        if isinstance(op, ops.While) or not own.isdisjoint(steering):
            return op
        scopes += (inner for block in op.blocks for inner in block.ops if is_scope(inner))
    return None


def is_scope(op: Op) -> bool:
    return not isinstance(op, ops.Parallel) and holds_parallel(op)


def _is_step(op: Op, written: set[Value]) -> bool:
    accesses = (x for x in op.walk() if isinstance(x, ops.Access))
    return holds_parallel(op) or not all(read_only(x.tensor, written) for x in accesses)


def _hoist(block: Block, written: set[Value]) -> None:
    def is_steady(op: Op) -> bool:
        return is_repeatable(op, written) and not op.effects and not op.result.axes

    moved: list[Op] = []
    for op in block.ops:
        for inner in op.blocks if is_scope(op) else ():
            _hoist(inner, written)
            moved += (steady := invariant(inner, is_steady))
            inner.ops = [x for x in inner.ops if x not in steady]
        moved.append(op)
    block.ops = moved
