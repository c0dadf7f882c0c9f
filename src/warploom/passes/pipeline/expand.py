"""Expands a loop whose ops have stages into a prologue, a steady state and an epilogue.

With `load` an iteration early, and `last` an iteration late:

    for %i {                            %x = if any { load(0) }
      %x = load(%i)                     %y = first(%x); %x = if more { load(1) }
      %y = first(%x)             →      for %i from the second {
      %z = last(%y, %z)                   %z = last(%y, %z)
    }                                     %y = first(%x); %x = if more { load(%i + 1) } }
                                        %z = last(%y, %z)

An early stage only loads, so past the loop's end it is skipped. The late stage has dots, which must
not stand under a condition, so an iteration is peeled off for it. What a stage needs that follows
from the counter alone, it computes again. The rest is carried from stage to stage.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warploom.ir import Block, Builder, Op, Tile, Value, ops
from warploom.ir.dtypes import uint16
from warploom.ir.ranges import Span
from warploom.ir.rewrite import Mapping, clone, dependencies, effects, inputs, substitute
from warploom.passes.analysis.trip_counts import precedes
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.pipeline.dependence_graph import DependenceGraph
from warploom.passes.pipeline.issue_order import issue_order, unread_dots
from warploom.passes.simplify.cse import drop_unused


class Prefetch(NamedTuple):
    """An early stage: loads into registers, or the producer's side of a `copy` pipeline."""

    steps: list[Op]
    distance: int
    """In iterations. It is 1 for loads into registers."""
    after: Op | None = None
    """It starts after this op of the body, or else at the top."""
    repeats: bool = False
    """The last iteration loads its own data again. After a branch, ptxas would wait for it."""
    masked: bool = False
    """Past the loop's end its masks hide everything, so it needs no condition."""

    @property
    def loads(self) -> list[ops.Load]:
        return [op for op in self.steps if isinstance(op, ops.Load)]


@dataclass(frozen=True)
class Stages:
    prefetches: list[Prefetch]
    written: set[Value]
    """The tensors that the launch changes."""
    registers: int
    """Those that a thread has for tiles."""
    deferred: set[Op] = field(default_factory=set)
    """The ops that run an iteration late."""
    reordered: bool = False
    """The dots start in `issue_order`, as they always do if some are deferred."""


def expand(
    builder: Builder, loop: ops.For, stages: Stages, ranges: ValueRanges
) -> Sequence[Value] | None:
    """A rule for `rewrite`: it gives what replaces the loop's results, or keeps the loop."""
    count = len(loop.results)
    if stages.prefetches:
        _EarlyStages(loop, stages.prefetches, ranges).expand(builder)
    if stages.deferred:
        return _LateStage(loop, stages).expand(builder, ranges)[:count]
    if stages.reordered:
        graph = DependenceGraph(loop.body, stages.written)
        loop.body.ops = issue_order(graph, unread_dots(graph), stages.registers)
    return None


def steady_state(loop: ops.For, stages: Stages) -> Block:
    """The body that a loop would have with some ops deferred."""
    return _LateStage(loop, stages).steady_state(Builder(Block(), loop.location))


def _carried_type(load: ops.Load) -> Tile:
    """Lone 16-bit floats would be packed in pairs as they arrive, which means waiting for them."""
    lone = load.tile.dtype.bytes == 2 and len(load.tile.axes) <= 1
    return load.tile.astype(uint16) if lone else load.tile


class _EarlyStages:
    def __init__(self, loop: ops.For, prefetches: list[Prefetch], ranges: ValueRanges) -> None:
        self.loop, self.prefetches, self.ranges = loop, prefetches, ranges
        self.original = list(loop.body.ops)

    def expand(self, builder: Builder) -> None:
        loop, body, arrived = self.loop, self.loop.body, Mapping()
        for prefetch in self.prefetches:
            builder.location = prefetch.steps[0].location
            reach = builder.mul(loop.step, prefetch.distance)
            loop.initial += self.prologue(builder, prefetch, reach)
            carried = tuple(Value(_carried_type(load), "ahead") for load in prefetch.loads)
            inside = Builder(Block(), builder.location)
            body.arguments += carried
            body.yields += self.fetch(inside, prefetch, loop.counter, reach, carried)
            loop.results += tuple(Value(value.type, op=loop) for value in carried)
            for load, tile in zip(prefetch.loads, carried, strict=True):
                arrived[load.result] = inside.apply("bitcast", tile, dtype=load.tile.dtype)
            place = body.ops.index(prefetch.after) + 1 if prefetch.after else 0
            body.ops[place:place] = inside.block.ops
        moved = {op for prefetch in self.prefetches for op in prefetch.steps}
        body.ops = [op for op in body.ops if op not in moved]
        substitute(body, arrived)
        drop_unused(body)

    def prologue(self, builder: Builder, prefetch: Prefetch, reach: Value) -> tuple[Value, ...]:
        """Start the first iterations' loads. It gives the tiles that come in registers."""
        loop, zero = self.loop, builder.constant(0, self.loop.counter.dtype)
        if kinds := [_carried_type(load) for load in prefetch.loads]:
            zeros = tuple(builder.broadcast(builder.constant(0, x.dtype), x) for x in kinds)
            return self.fetch(builder, prefetch, loop.start, zero, zeros)
        with builder.inside(Block((Value(loop.counter.type, loop.counter.hint),))) as body:
            (distance,) = body.arguments
            self.ranges.spans[distance] = Span(distance, zero, reach, loop.step)
            self.fetch(builder, prefetch, loop.start, distance, ())
        return builder.emit(ops.For(zero, reach, loop.step, (), body))

    def fetch(
        self,
        builder: Builder,
        prefetch: Prefetch,
        counter: Value,
        distance: Value,
        otherwise: tuple[Value, ...],
    ) -> tuple[Value, ...]:
        """Run a stage for the iteration at `counter + distance`, if the loop has one there.

        A pipeline's slot is acquired and committed in any case, since `wait` counts the commits.
        """
        exists = precedes(builder, self.ranges, counter, distance, self.loop.stop)
        ahead = builder.add(counter, distance)
        repeats = prefetch.repeats and counter is self.loop.counter
        mapping = {self.loop.counter: builder.select(exists, ahead, counter) if repeats else ahead}
        needed = [value for op in prefetch.steps for value in inputs(op)]
        stage = {*prefetch.steps, *dependencies(needed, self.original)}
        copies = [clone(op, mapping) for op in self.original if op in stage]
        guarded = Block((), [op for op in copies if not isinstance(op, ops.Acquire | ops.Commit)])
        with builder.inside(guarded):
            for load, like in zip(prefetch.loads, otherwise, strict=True):
                guarded.yields += (
                    builder.apply("bitcast", mapping[load.result], dtype=like.dtype),
                )
        builder.block.ops += [op for op in copies if isinstance(op, ops.Acquire)]
        if repeats or prefetch.masked:
            builder.block.ops += guarded.ops
            return guarded.yields
        choice = ops.If(exists, guarded, Block(yields=otherwise))
        tiles = builder.emit(choice, *(value.type for value in otherwise))
        builder.block.ops += [op for op in copies if isinstance(op, ops.Commit)]
        return tiles


class _LateStage:
    """The steady state carries what the loop's own stage yields, and then what it hands over."""

    def __init__(self, loop: ops.For, stages: Stages) -> None:
        self.loop, self.stages, body = loop, stages, loop.body
        self.own = [op for op in body.ops if op not in stages.deferred]
        deferred = [op for op in body.ops if op in stages.deferred]
        wanted = [value for op in deferred for value in inputs(op)]
        recomputed = set(dependencies(wanted, self._from_counter_alone()))
        self.late = [op for op in body.ops if op in stages.deferred or op in recomputed]
        self.made_late = {value for op in deferred for value in op.results}
        self.yielded = [value for value in body.yields if value not in self.made_late]
        local = {*loop.carried, *(x for op in self.own if op not in recomputed for x in op.results)}
        self.handed = [value for value in dict.fromkeys(wanted) if value in local]

    def _from_counter_alone(self) -> list[Op]:
        varying, found = set(self.loop.carried), []
        for op in self.loop.body.ops:
            if effects(op) or isinstance(op, ops.Dot) or not varying.isdisjoint(inputs(op)):
                varying.update(op.results)
            else:
                found.append(op)
        return found

    def expand(self, builder: Builder, ranges: ValueRanges) -> tuple[Value, ...]:
        loop, builder.location = self.loop, self.loop.location
        with builder.inside(Block()) as peeled:
            state = self.run_own(builder, loop.start, loop.initial)
            body = self.steady_state(builder)
            second, stop = builder.add(loop.start, loop.step), loop.stop
            if not ranges.interval(loop.start).plus(ranges.interval(loop.step)).fits():
                stop = builder.select(builder.less(loop.start, second), stop, second)
            steady = ops.For(second, stop, loop.step, state, body, loop.axis)
            state = builder.emit(steady, *(value.type for value in state))
            length = builder.sub(builder.sub(loop.stop, loop.start), 1)
            last = builder.add(
                loop.start, builder.mul(builder.floordiv(length, loop.step), loop.step)
            )
            peeled.yields = self.run_late(builder, last, state)
        choice = ops.If(builder.less(loop.start, loop.stop), peeled, Block(yields=loop.initial))
        return builder.emit(choice, *(value.type for value in loop.results))

    def steady_state(self, builder: Builder) -> Block:
        kinds = self.loop.counter, *self.yielded, *self.handed
        counter, *state = arguments = tuple(Value(value.type, value.hint) for value in kinds)
        with builder.inside(Block(arguments)) as body:
            carried = self.run_late(builder, builder.sub(counter, self.loop.step), state)
            deferred = body.find(ops.Dot)
            body.yields = self.run_own(builder, counter, carried)
        graph = DependenceGraph(body, self.stages.written)
        body.ops = issue_order(graph, deferred, self.stages.registers)
        return body

    def run_own(
        self, builder: Builder, counter: Value, carried: Sequence[Value]
    ) -> tuple[Value, ...]:
        """Copy the loop's own stage, and give the state."""
        mapping = dict(zip(self.loop.body.arguments, (counter, *carried), strict=True))
        builder.block.ops += [clone(op, mapping) for op in self.own]
        return tuple(mapping.get(value, value) for value in self.yielded + self.handed)

    def run_late(
        self, builder: Builder, counter: Value, state: Sequence[Value]
    ) -> tuple[Value, ...]:
        """Copy the late stage, which finishes an iteration, and give what that iteration yields."""
        mapping = dict(zip(self.handed, state[len(self.yielded) :], strict=True))
        mapping[self.loop.counter] = counter
        builder.block.ops += [clone(op, mapping) for op in self.late]
        own = iter(state)
        yields = self.loop.body.yields
        return tuple(mapping[value] if value in self.made_late else next(own) for value in yields)
