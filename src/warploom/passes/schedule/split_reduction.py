"""Shares a long sum among several blocks, where the parallel axes alone would leave most idle.

    parallel m, n {                          parallel part, m, n {
      %acc = for %k in 0..%depth { … }         %acc = for %k in this part { … }
      store(%c, [m, n], f(%acc))       →       store(%parts, [%part, m, n], %acc) }
    }                                        parallel m, n {
                                               store(%c, [m, n], f(sum of %parts)) }

For a matrix product this is split-K. The parts are added in a fixed order, so results repeat.
"""

from __future__ import annotations

from warploom.errors import ScheduleError
from warploom.ir import (
    Axis,
    Block,
    Builder,
    Effect,
    Fact,
    Index,
    Program,
    Tensor,
    Tile,
    Value,
    constant_of,
    ops,
)
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import clone, clone_block, dependencies, effects, substitute
from warploom.passes.analysis import trip_counts
from warploom.passes.analysis.loop_info import holds_parallel, loop_info
from warploom.passes.analysis.reductions import WHAT_CAN_BE_SPLIT, splittable_sum
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule import defaults
from warploom.passes.simplify.axes import axis_names, fresh_axis, rename_axes
from warploom.passes.simplify.cse import tidy

_MOST_UNROLLED = 16


def split_reduction(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)
    wanted = {
        a for a, n in defaults.given(context.schedule.splits, [*ranges.axes]).items() if n > 1
    }
    for loop in [op for op in program.body.ops if isinstance(op, ops.Parallel)]:
        total = splittable_sum(loop)
        if not total or not total.axis or loop.streamed:
            continue
        if _is_sized_on_device(loop, program):
            if total.axis not in wanted:
                continue
            raise ScheduleError(
                "split: only the GPU knows this loop's extents, so its parts cannot be allocated",
                loop.location,
                "use .stream_k(), or pass the extents as parameters",
            )
        wanted.discard(total.axis)
        if (parts := defaults.parts(loop_info(loop, ranges, context), context, total.axis)) > 1:
            _Splitter(program, loop, total, ranges).split(parts)
            tidy(program)
    for axis in wanted:
        raise ScheduleError(
            f"split: the loop over {axis!r} cannot be shared among blocks",
            hint=WHAT_CAN_BE_SPLIT,
        )


def _is_sized_on_device(loop: ops.Parallel, program: Program) -> bool:
    sources = dependencies(loop.operands, program.body.ops)
    return loop.cooperative and any(holds_parallel(x) or Effect.READ in effects(x) for x in sources)


class _Splitter:
    def __init__(
        self, program: Program, loop: ops.Parallel, total: ops.For, ranges: ValueRanges
    ) -> None:
        self.program, self.loop, self.total, self.ranges = program, loop, total, ranges
        self.host = Builder(Block(), total.location)
        self.taken = axis_names(program)

    def split(self, parts: int) -> None:
        stores = [self.temporary(result, parts) for result in self.total.results]
        self.host.block.ops.append(self.summing(stores, parts))
        self.finish(stores, parts)
        place = self.program.body.ops.index(self.loop)
        self.program.body.ops[place:place] = self.host.block.ops

    def wholes(self, value: Value) -> list[str]:
        return [axis for axis in value.tile.sizes if axis not in self.loop.axes]

    def temporary(self, result: Value, parts: int) -> Value:
        b, loop = self.host, self.loop
        sizes = [b.constant(parts)]
        for start, stop in zip(loop.starts, loop.stops, strict=True):
            plain = constant_of(start) == 0 and self.ranges.never_negative(stop)
            sizes.append(stop if plain else trip_counts.length(b, self.ranges, start, stop))
        sizes += [b.constant(self.ranges.wholes[axis]) for axis in self.wholes(result)]
        shape = tuple(Fact(None, self.ranges.divisor(size)) for size in sizes)
        strides = (*[shape[-1]] * (len(shape) - 1), Fact(1))
        memory = b.value(ops.Temporary(tuple(sizes)), Tensor(result.dtype, shape, strides, 16))
        memory.hint = "parts"
        return memory

    def indices(
        self, b: Builder, part: Index, counters: tuple[Value, ...], value: Value
    ) -> tuple[Index, ...]:
        own = zip(self.loop.axes, counters, self.loop.starts, strict=True)
        return (
            part,
            *(Index(b.sub(x, start), ((axis, 1),) if axis else ()) for axis, x, start in own),
            *(Index(b.constant(0), ((axis, 1),)) for axis in self.wholes(value)),
        )

    def summing(self, stores: list[Value], parts: int) -> ops.Parallel:
        """A copy of the loop that stops after its part of the sum, and stores that."""
        host, loop, place = self.host, self.loop, self.loop.body.ops.index(self.total)
        mapping: dict[Value, Value] = {}
        body = clone_block(Block(loop.body.arguments, loop.body.ops[:place]), mapping)
        total, part, b = clone(self.total, mapping), Value(Tile(int64), "part"), Builder(body)
        whole = trip_counts.length(host, self.ranges, total.start, total.stop)
        steps = host.ceildiv(whole, host.mul(total.step, parts))
        length, b.location = host.mul(steps, total.step), total.location
        before, near = b.mul(part, length), self.ranges.interval(total.stop).is_moderate
        near &= self.ranges.interval(total.start).is_moderate
        total.start = b.add(total.start, before)
        if not near:  # A part that ends past the sum might wrap around.
            length = b.clamp(b.sub(whole, before), 0, length)
        total.stop = b.apply("min", b.add(total.start, length), total.stop)
        total.initial = tuple(b.broadcast(b.constant(0, x.dtype), x.tile) for x in total.results)
        body.ops.append(total)
        for memory, result in zip(stores, total.results, strict=True):
            b.emit(ops.Store(memory, self.indices(b, Index(part), body.arguments, result), result))
        body.arguments = (part, *body.arguments)
        starts, stops = (host.constant(0), *loop.starts), (host.constant(parts), *loop.stops)
        twin = ops.Parallel(
            (None, *loop.axes), starts, stops, (host.constant(1), *loop.steps), body
        )
        twin.cooperative, twin.dynamic = loop.cooperative, loop.dynamic
        twin.location = loop.location
        return twin

    def finish(self, stores: list[Value], parts: int) -> None:
        """Make the loop itself add up the parts, under axes that no schedule names."""
        loop, total = self.loop, self.total
        b, sums = Builder(Block(), total.location), {}
        across = fresh_axis("_part", self.taken)
        if parts > _MOST_UNROLLED:
            self.host.emit(ops.Whole(across, parts))
        for memory, result, value in zip(stores, total.results, total.initial, strict=True):
            if parts > _MOST_UNROLLED:
                index = Index(b.constant(0), ((across, 1),))
                load = ops.Load(memory, self.indices(b, index, loop.body.arguments, result))
                stack = b.value(load, Tile.of(result.dtype, (*result.axes, Axis(across))))
                value = b.add(value, b.reduce("add", stack, across))
            for part in range(parts if parts <= _MOST_UNROLLED else 0):
                indices = self.indices(b, Index(b.constant(part)), loop.body.arguments, result)
                value = b.add(value, b.value(ops.Load(memory, indices), result.type))
            sums[result] = value
        place = loop.body.ops.index(total)
        loop.body.ops[place : place + 1] = b.block.ops

        names = {axis: fresh_axis(f"_{axis}", self.taken) for axis in loop.axes if axis}
        steps = {
            step: self.host.value(ops.TileSize(names[axis]), step.type)
            for axis, step in zip(loop.axes, loop.steps, strict=True)
            if axis
        }
        wrapper = Block((), [loop])
        substitute(wrapper, sums | steps)
        rename_axes(wrapper, names)
