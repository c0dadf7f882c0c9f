"""Shares a long reduction among blocks, where the parallel axes alone would leave most idle.

    parallel m, n {                          parallel part, m, n {
      %acc = for %k in 0..%depth { … }         %acc = for %k in this part { … }
      store(%c, [m, n], f(%acc))       →       store(%parts, [%part, m, n], %acc) }
    }                                        parallel m, n {
                                               store(%c, [m, n], f(merge of %parts)) }

For a matrix product this is split-K, and for attention split-KV. Each iteration cuts its own range
into equal parts, some of which may be empty. They are merged in a fixed order, so results repeat.
Stores that come before the reduction get a loop of their own, before both.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from warploom.errors import ScheduleError
from warploom.ir import (
    Axis,
    Block,
    Builder,
    Effect,
    Fact,
    Index,
    Op,
    Program,
    Tensor,
    Tile,
    Value,
    constant_of,
    ops,
)
from warploom.ir.aliasing import read_only
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import (
    blocks_in,
    clone,
    dependencies,
    effects,
    substitute,
    values_in,
    written_tensors,
)
from warploom.passes.analysis import trip_counts
from warploom.passes.analysis.accesses import contiguous_axis, never_repeats
from warploom.passes.analysis.loop_info import holds_parallel, loop_info, outer_loops, skipped_loops
from warploom.passes.analysis.reductions import (
    Reduction,
    explain_refusal,
    has_own_bounds,
    shared_reduction,
    stores_before,
)
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule import defaults
from warploom.passes.schedule.choice import UNROLLED_PARTS
from warploom.passes.simplify.axes import axis_names, fresh_axis, rename_axes, start_at
from warploom.passes.simplify.cse import drop_unused, tidy

_MOST_MERGED = 2**15
"""Elements of the parts that one block loads."""


def split_reduction(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)
    wanted = {
        a for a, n in defaults.given(context.schedule.splits, [*ranges.axes]).items() if n > 1
    }
    hints = {axis: explain_refusal(outer_loops(program), axis) for axis in wanted}
    skipped = skipped_loops(program, ranges, context)
    for loop in outer_loops(program):
        reduction = None if loop.streamed else shared_reduction(loop, wanted, with_fission=True)
        if not reduction or not (axis := reduction.loop.axis):
            continue
        if _is_sized_on_device(loop, program):
            if axis not in wanted:
                continue
            raise ScheduleError(
                "split: only the GPU knows this loop's extents, so its parts cannot be allocated",
                loop.location,
                "use .stream_k(), or pass the extents as parameters",
            )
        if (loop in skipped and axis not in wanted) or not _allocation_site(loop, program):
            continue
        wanted.discard(axis)
        if (parts := defaults.parts(loop_info(loop, ranges, context), context, reduction)) > 1:
            _store_first(program, loop, reduction.loop)
            _Splitter(program, loop, reduction, ranges).split(parts)
            tidy(program)
    for axis in wanted:
        raise ScheduleError(
            f"split: the loop over {axis!r} cannot be shared among blocks",
            hint=hints[axis],
        )


def _allocation_site(loop: ops.Parallel, program: Program) -> Op | None:
    """The op before which the host can allocate a loop's parts, once for all its runs."""
    site = next(op for op in program.body.ops if loop in op.walk())
    while isinstance(site, ops.If) and not loop.cooperative:
        site = next(op for branch in site.blocks for op in branch.ops if loop in op.walk())
    inner = {value for block in site.blocks for value in values_in(block)}
    return site if inner.isdisjoint((*loop.starts, *loop.stops)) else None


def _insert(program: Program, made: Block, before: Op) -> None:
    home = next(block for block in blocks_in(program.body) if before in block.ops)
    home.ops[home.ops.index(before) : home.ops.index(before)] = made.ops


def _store_first(program: Program, loop: ops.Parallel, total: ops.For) -> None:
    """Give the stores that come before a reduction a loop of their own."""
    if not (stores := stores_before(total, loop.body)):
        return
    first = clone(loop, {})
    del first.body.ops[loop.body.ops.index(stores[-1]) + 1 :]
    drop_unused(first.body)
    loop.body.ops = [op for op in loop.body.ops if op not in stores]
    drop_unused(loop.body)
    host = Builder(Block(), loop.location)
    _rename_tiled(host, first, first.body.find(ops.For), axis_names(program))
    host.block.ops.append(first)
    _insert(program, host.block, loop)


def _rename_tiled(
    host: Builder, loop: ops.Parallel, serial: Iterable[ops.For], taken: set[str]
) -> None:
    """Give a loop's axes, and those of some loops in it, names that no schedule has."""
    tiled = [*zip(loop.axes, loop.steps, strict=True), *((op.axis, op.step) for op in serial)]
    names = {axis: fresh_axis(f"_{axis}", taken) for axis, _ in tiled if axis}
    steps = {step: host.value(ops.TileSize(names[axis]), step.type) for axis, step in tiled if axis}
    wrapper = Block((), [loop])
    substitute(wrapper, steps)
    rename_axes(wrapper, names)


def _is_sized_on_device(loop: ops.Parallel, program: Program) -> bool:
    sources = dependencies(loop.operands, program.body.ops)
    return loop.cooperative and any(holds_parallel(x) or Effect.READ in effects(x) for x in sources)


class _Splitter:
    def __init__(
        self, program: Program, loop: ops.Parallel, reduction: Reduction, ranges: ValueRanges
    ) -> None:
        self.program, self.loop, self.ranges = program, loop, ranges
        self.reduction, self.total = reduction, reduction.loop
        self.host, self.once = (Builder(Block(), self.total.location) for _ in range(2))
        """What runs just before the loop, and what runs before all of its runs."""
        self.taken = axis_names(program)
        self.contiguous = set(map(contiguous_axis, loop.body.find(ops.Store)))

    def split(self, parts: int) -> None:
        """Where one block would merge too much, the totals first get a loop of their own."""
        first = 1 if parts * self.merged_together() > _MOST_MERGED else parts
        stores = [self.temporary(result, first) for result in self.total.results]
        self.reduction.guard_shifts()
        self.host.block.ops.append(sharing := self.sharing(stores, first))
        site = _allocation_site(self.loop, self.program)
        assert site
        self.finish(stores, first)
        _insert(self.program, self.once.block, site)
        _insert(self.program, self.host.block, self.loop)
        if first < parts and (reduction := shared_reduction(sharing, set())):
            ranges = ValueRanges(self.program)
            _Splitter(self.program, sharing, reduction, ranges).split(parts)

    def merged_together(self) -> int:
        """The positions of the totals' whole axes along which something after them works."""
        body = self.loop.body.ops
        later = (op for each in body[body.index(self.total) + 1 :] for op in each.walk())
        joined = {getattr(op, "axis", None) for op in later}
        axes = {axis for result in self.total.results for axis in self.wholes(result)}
        return prod(self.ranges.wholes[axis] for axis in axes & joined) if axes & joined else 0

    def wholes(self, value: Value) -> list[str]:
        """Its whole axes. One that is contiguous in the output comes last."""
        axes = [axis for axis in value.tile.sizes if axis not in self.loop.axes]
        return sorted(axes, key=self.contiguous.__contains__)

    def temporary(self, result: Value, parts: int) -> Value:
        b, loop = self.once, self.loop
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

    def sharing(self, stores: list[Value], parts: int) -> ops.Parallel:
        """A copy of the loop that stops after its part of the reduction, and stores that."""
        host, loop, total = self.host, self.loop, clone(self.total, {})
        part = Value(Tile(int64), "part")
        body = Block((part, *loop.body.arguments), loop.body.ops[: loop.body.ops.index(self.total)])
        b = Builder(body, total.location)
        sizer = b if has_own_bounds(self.total, loop) else host
        whole = trip_counts.length(sizer, self.ranges, total.start, total.stop)
        length = sizer.mul(sizer.ceildiv(whole, sizer.mul(total.step, parts)), total.step)
        before, near = b.mul(part, length), self.ranges.interval(total.stop).is_moderate
        near &= self.ranges.interval(total.start).is_moderate
        total.start = b.add(total.start, before)
        if not near:  # A part that ends past the range might wrap around.
            length = b.clamp(b.sub(whole, before), 0, length)
        total.stop = b.apply("min", b.add(total.start, length), total.stop)
        total.initial = self.reduction.identity(b)
        body.ops.append(total)
        for memory, result in zip(stores, total.results, strict=True):
            indices = self.indices(b, Index(part), loop.body.arguments, result)
            b.emit(ops.Store(memory, indices, result))
        once = self.once
        starts, stops = (once.constant(0), *loop.starts), (once.constant(parts), *loop.stops)
        twin = ops.Parallel(
            (None, *loop.axes), starts, stops, (host.constant(1), *loop.steps), body
        )
        twin.cooperative, twin.dynamic = loop.cooperative, loop.dynamic
        twin.location = loop.location
        return clone(twin, {})

    def finish(self, stores: list[Value], parts: int) -> None:
        """Make the loop itself merge the parts, under axes that no schedule names."""
        loop, total = self.loop, self.total
        b, across = Builder(Block(), total.location), None

        def loaded(part: Index) -> list[Value]:
            more = [Axis(name) for name, _ in part.steps]
            return [
                b.value(
                    ops.Load(memory, self.indices(b, part, loop.body.arguments, result)),
                    Tile.of(result.dtype, (*result.axes, *more)),
                )
                for memory, result in zip(stores, total.results, strict=True)
            ]

        is_heavy = parts > UNROLLED_PARTS or len(self.reduction.folds) < len(total.results)
        if is_heavy and self.reduction.merges_along_an_axis(loop):
            across = fresh_axis("_part", self.taken)
            self.once.emit(ops.Whole(across, parts))
            states = [loaded(Index(b.constant(0), ((across, 1),)))]
        else:
            states = [loaded(Index(b.constant(part))) for part in range(parts)]
        states = states[::-1] if total.reverse else states
        merged = self.reduction.merge(b, [total.initial, *states], across)
        place = loop.body.ops.index(total)
        earlier = loop.body.ops[:place]
        loop.body.ops[place : place + 1] = b.block.ops
        substitute(loop.body, dict(zip(total.results, merged, strict=True)))
        drop_unused(loop.body)

        wholes = dict.fromkeys(axis for result in total.results for axis in self.wholes(result))
        for axis in filter(self.can_be_tiled, wholes):
            self.make_parallel(axis)
        repeated = [op for op in loop.body.find(ops.For) if op in earlier]
        _rename_tiled(self.once, loop, repeated, self.taken)

    def can_be_tiled(self, axis: str) -> bool:
        """Whether each position of a whole axis can be finished apart from the others."""
        body = self.loop.body
        written = written_tensors(body)
        for op in body.walk():
            match op:
                case ops.Load() if read_only(op.tensor, written):
                    pass
                case ops.Store() if self.is_own_element(op, axis):
                    pass
                case ops.Reduce() | ops.Dot() if op.axis != axis:
                    pass
                case _ if not isinstance(op, ops.Constant | ops.Iota | ops.Apply | ops.Broadcast):
                    return False
        return len(body.find(ops.Store)) == len(written)

    def is_own_element(self, store: ops.Store, axis: str) -> bool:
        indices = (x for x in store.indices if axis in dict(x.steps))
        is_own = any(never_repeats(index, self.ranges.wholes) for index in indices)
        return is_own and not store.tensor.tensor.overlap

    def make_parallel(self, axis: str) -> None:
        """More blocks then share the merge, whose loads each wait for L2."""
        loop, host, counter = self.loop, self.once, Value(Tile(int64), axis)
        start_at(loop.body, axis, counter)
        loop.body.arguments += (counter,)
        loop.axes += (axis,)
        loop.starts += (host.constant(0),)
        loop.stops += (host.constant(self.ranges.wholes[axis]),)
        loop.steps += (host.constant(1),)
