"""Gives several iterations of a `grid` to one block, where each has too little work for it.

    parallel([none], …) body(%row) {            parallel([row], …) body(%row) {
      %x = load(%t, [%row, d]) : f32[d]    →      %x = load(%t, [%row + row, d]) : f32[d, row]

Each dimension becomes a tiled axis with the name of its variable, and `lockstep.py` rewrites the
body. A tile waits for its longest iteration. So one whose serial loop is far longer than the mean
is left out of the tile, and the whole block runs it afterwards with the original body. The same
goes for one whose loop leaves a tensor, which spares the others their bounds checks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial, reduce

from warploom.errors import ScheduleError
from warploom.ir import Axis, Block, Builder, Index, Op, Program, Tile, Value, ops
from warploom.ir.dtypes import int32, int64
from warploom.ir.rewrite import dependencies, inline, inputs, rewrite, substitute, values_in
from warploom.ir.types import labels
from warploom.passes.analysis.loop_info import LoopInfo, loop_info, outer_loops
from warploom.passes.analysis.mean_lengths import mean_lengths
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule.choice import given, padded
from warploom.passes.schedule.lockstep import Lockstep, obstacle, only_reads
from warploom.passes.schedule.lockstep_tiles import is_irregular
from warploom.passes.schedule.range_sums import folds, give_axis
from warploom.passes.simplify.axes import axis_names, fresh_axis, rename_axes
from warploom.passes.simplify.canonicalize import as_sum_of_products, find_steps
from warploom.passes.simplify.cse import tidy

_ENOUGH_WORK = 1024
"""An iteration with tiles of so many elements keeps a block busy by itself."""
_LONG_LOOP, _LONG_WORK = 4096, 8192
"""So does a loop with so many positions, or with so many elements in all."""
_FEW_WAVES = 2
"""With no more iterations than this for each multiprocessor, each may as well have a block."""
_LONG_MEANS, _LONG_STEPS = 4, 16
"""A loop is long if it has over so many times the mean length, and over so many steps."""
_STEPS_ALONE = 2
"""An iteration that the whole block runs takes as long as so many steps of a tile, or longer."""
_SHORT_RANGE = 8
_LONGEST = 2**30
_NONE_LEFT = 2**31 - 1


def tile_grid(program: Program, context: Context) -> None:
    grids = [loop for loop in outer_loops(program) if loop.axes and not any(loop.axes)]
    names = dimension_labels(program) if grids else {}
    for loop in grids:
        _consider(program, loop, names, context)


def _consider(
    program: Program, loop: ops.Parallel, names: dict[Value, str], context: Context
) -> None:
    ranges, taken = ValueRanges(program), axis_names(program)
    said = given(context.schedule.tiles, [names[x] for x in loop.body.arguments])
    asked = [label for label, size in said.items() if size > 1]
    reason = _obstacle(loop, ranges, context)
    if reason and asked:
        message = f"tile: a block can run only one iteration of {asked[0]!r}, as {reason}"
        raise ScheduleError(message, loop.location)
    counters = [x for x in loop.body.arguments if said.get(names[x]) != 1]
    if not counters:
        return
    info = loop_info(loop, ranges, context)
    if not asked:
        if info.grid <= _FEW_WAVES * context.target.multiprocessors:
            return
        reason = reason or _why_it_has_enough(info, context)
    if not reason:
        rewrite(loop.body, _plainer)
        _share_ranges(program, info, taken)
        info = loop_info(loop, ValueRanges(program), context)
        means = mean_lengths(info, context)
        reason = None if asked else _why_it_might_lose(info, means)
    if reason:
        context.remark(loop.location, "grid", f"each iteration gets a block, as {reason}")
        return
    for inner, mean in means.items():
        inner.mean_length = mean
    axes = {x: fresh_axis(names[x], taken) for x in counters}
    program.body.ops[:0] = _Tiler(loop, axes, info.ranges, taken).tile(context)
    find_steps(program)
    tidy(program)
    loop.lockstep = is_irregular(loop.body)


def dimension_labels(program: Program) -> dict[Value, str]:
    """What a schedule calls each dimension of a `grid`. Axes keep their own names to themselves."""
    theirs = {label for axis in axis_names(program) for label in labels(axis)}
    return {
        counter: (counter.hint or "_grid") + "_" * (counter.hint in theirs)
        for loop in program.body.find(ops.Parallel)
        for axis, counter in zip(loop.axes, loop.body.arguments, strict=True)
        if not axis
    }


def _obstacle(loop: ops.Parallel, ranges: ValueRanges, context: Context) -> str | None:
    if loop.streamed:
        return "stream-K shares out its steps"
    clusters = given(context.schedule.clusters, list(ranges.wholes))
    if max(clusters.values(), default=1) > 1:
        return "a cluster shares each iteration"
    return obstacle(loop.body, ranges.written)


def _why_it_has_enough(info: LoopInfo, context: Context) -> str | None:
    sizes = info.wholes | given(context.schedule.tiles, info.serial)
    largest = info.largest({axis: padded(size) for axis, size in sizes.items()})
    return "it has enough work for one" if largest >= _ENOUGH_WORK else None


def _why_it_might_lose(info: LoopInfo, means: dict[ops.For, int]) -> str | None:
    for loop in (loop for loop in info.loop.body.find(ops.For) if loop.axis):
        axis = loop.axis or ""
        subject = f"its loop over {labels(axis)[0].lstrip('_')}"
        length = means.get(loop, info.extents[axis])
        elements = info.largest(info.wholes | {axis: length})
        if (length >= _LONG_LOOP or elements >= _LONG_WORK) and not _walks_down(info, loop):
            return f"{subject} may be long"
        if loop in means and _prologue(info.loop, loop, info.ranges) is None:
            return f"the length of {subject} is not known at its start"
    return None


def _walks_down(info: LoopInfo, loop: ops.For) -> bool:
    """Whether neighbouring iterations load neighbouring columns in a loop."""
    return any(
        stride.value == 1 and not index.steps and index.origin in info.dimensions
        for load in loop.body.find(ops.Load)
        if loop.axis in load.tile.sizes
        for index, stride in zip(load.indices, load.tensor.tensor.strides, strict=True)
    )


def _share_ranges(program: Program, info: LoopInfo, taken: set[str]) -> None:
    """Make serial loops of the `range` loops that are reductions, and are not known to be short."""
    host = Builder(Block(), info.loop.location)
    for loop in info.loop.body.find(ops.For):
        is_short = info.trips.get(loop, _SHORT_RANGE + 1) <= _SHORT_RANGE
        if (
            not is_short
            and folds(loop, info.ranges)
            and _prologue(info.loop, loop, info.ranges) is not None
        ):
            give_axis(host, loop, fresh_axis(f"_{loop.counter.hint}", taken), info.ranges)
    if host.block.ops:
        program.body.ops[:0] = host.block.ops
        find_steps(program)


def _plainer(b: Builder, op: Op) -> Value | Sequence[Value] | None:
    """The rule that leaves no dot, and one store for two in the branches of an `if`."""
    match op:
        case ops.Dot():
            return as_sum_of_products(b, op)
        case ops.If(_, Block(ops=[*_, ops.Store() as one]), Block(ops=[*_, ops.Store() as other])):
            if (one.tensor, one.indices, one.mask) == (other.tensor, other.indices, other.mask):
                for block, store in ((op.then, one), (op.otherwise, other)):
                    block.ops, block.yields = block.ops[:-1], (*block.yields, store.value)
                *results, one.value = b.emit(op, *(x.type for x in op.then.yields))
                b.block.ops.append(one)
                return results
    return None


def _prologue(grid: ops.Parallel, loop: ops.For, ranges: ValueRanges) -> list[Op] | None:
    """The ops that find a loop's bounds, if they can run before all else in the iteration."""
    body, written = grid.body, ranges.written
    movable = [x for x in body.walk() if (x in body.ops or not x.blocks) and only_reads(x, written)]
    nested = {inner for op in movable for block in op.blocks for inner in block.walk()}
    found = dependencies((loop.start, loop.stop), [x for x in movable if x not in nested])
    needed = {loop.start, loop.stop, *(value for op in found for value in inputs(op))}
    needed.difference_update(body.arguments, *(op.results for op in found))
    return found if needed.isdisjoint(values_in(body)) else None


class _Tiler:
    def __init__(
        self, loop: ops.Parallel, axes: dict[Value, str], ranges: ValueRanges, taken: set[str]
    ) -> None:
        self.loop, self.axes, self.ranges, self.taken = loop, axes, ranges, taken
        self.host = Builder(Block(), loop.location)
        self.steps = {x: self.host.value(ops.TileSize(axes[x]), Tile(int64)) for x in axes}
        self.starts = {x: copy(x) for x in loop.body.arguments}
        self.b = b = Builder(Block(tuple(self.starts.values())), loop.location)
        tiles = {x: b.add(self.starts[x], b.iota(Axis(axis))) for x, axis in axes.items()}
        self.lockstep = Lockstep(b, loop.body, self.starts | tiles, ranges)

    def tile(self, context: Context) -> list[Op]:
        """Change the loop, and give the ops that must come before it."""
        loop, b, lockstep = self.loop, self.b, self.lockstep
        unusual, count = self.unusual_iterations() or (None, None)
        with lockstep.under(*[b.apply("not", unusual)] if unusual else []):
            lockstep.run(loop.body.ops)
        text = "a block runs a tile of iterations"
        if unusual and count:
            b.location = loop.location
            with b.when(b.less(0, count)):
                self.one_by_one(unusual)
            text += ", and then any that are much longer than the mean, one by one"
        context.remark(loop.location, "grid", text)
        counters = loop.body.arguments
        loop.axes = tuple(map(self.axes.get, counters))
        loop.steps = tuple(map(self.steps.get, counters, loop.steps))
        loop.body = b.block
        return self.host.block.ops

    def unusual_iterations(self) -> tuple[Value, Value] | None:
        """Those whose serial loop is long or leaves a tensor, and a bound on how many."""
        b, lockstep, lengths, strays = self.b, self.lockstep, {}, list[Value]()
        for inner in self.loop.body.find(ops.For):
            is_ragged = inner.axis and not lockstep.varying.isdisjoint((inner.start, inner.stop))
            prologue = _prologue(self.loop, inner, self.ranges) if is_ragged else None
            lockstep.run(prologue or ())
            if prologue is not None and (length := lockstep.length(inner)).axes:
                lengths[inner] = b.cast(b.apply("min", length, _LONGEST + 1), int32)
                strays += self.strays(inner, length)
        if not lengths:
            return None
        lockstep.short.update(lengths)

        def beyond(steps: Value) -> Value:
            found = list(strays)
            for inner, length in lengths.items():
                least = min(_LONG_MEANS * inner.mean_length, _LONGEST)
                found.append(
                    b.less(
                        b.clamp(b.mul(b.cast(inner.step, int32), steps), least, _LONGEST), length
                    )
                )
            return reduce(partial(b.apply, "or"), found)

        # Where many are long, the tile gets through them sooner than the block would in turn.
        first = lockstep.widened(beyond(b.constant(_LONG_STEPS, int32)), lockstep.axes)
        count = lockstep.across("add", b.cast(first, int32), lockstep.axes)
        steps = b.apply("max", b.mul(count, _STEPS_ALONE), _LONG_STEPS)
        return beyond(steps), count

    def strays(self, inner: ops.For, length: Value) -> Iterator[Value]:
        """Where a loop leaves a dimension that its axis indexes. No other iteration checks that."""
        b, lockstep, sizes = self.b, self.lockstep, []
        bare = Index(inner.counter, ((inner.axis or "", 1),))
        for op in inner.body.walk():
            if isinstance(op, ops.Load | ops.Store):
                lockstep.inside[op] = lockstep.inside.get(op, ())
                for dimension in (d for d, index in enumerate(op.indices) if index == bare):
                    lockstep.inside[op] += (dimension,)
                    sizes.append(self.ranges.size(b, op.tensor, dimension))
        if sizes:
            beyond = b.less(reduce(partial(b.apply, "min"), sizes), lockstep.get(inner.stop))
            outside = b.apply("or", b.less(lockstep.get(inner.start), 0), beyond)
            yield b.apply("and", outside, b.less(0, length))

    def one_by_one(self, chosen: Value) -> None:
        """Run the original body for each chosen iteration, in the order of their places."""
        b, place = self.b, self.b.constant(0, int32)
        for counter, axis in self.axes.items():
            earlier = b.mul(place, b.cast(self.steps[counter], int32))
            place = b.add(earlier, b.iota(Axis(axis), int32))
        place = b.select(chosen, place, _NONE_LEFT)
        first = self.lockstep.across("min", place, self.lockstep.axes)
        with b.inside(Block((Value(first.type, "place"),))) as test:
            test.yields = (b.less(test.arguments[0], _NONE_LEFT),)
        with b.inside(Block((Value(first.type, "place"),))) as body:
            rest, counters = b.cast(body.arguments[0], int64), dict(self.starts)
            for counter, step in reversed(self.steps.items()):
                counters[counter] = b.add(counters[counter], b.mod(rest, step))
                rest = b.floordiv(rest, step)
            inline(b, self.loop.body, list(counters.values()))
            self.give_own_axes(body)
            later = b.select(b.less(body.arguments[0], place), place, _NONE_LEFT)
            body.yields = (self.lockstep.across("min", later, self.lockstep.axes),)
        b.emit(ops.While((first,), test, body), first.type)

    def give_own_axes(self, body: Block) -> None:
        """No schedule can name them. Their loops seldom run, so their mean length is the least."""
        names = {}
        for loop in body.find(ops.For):
            if loop.axis:
                label = labels(loop.axis)[0].lstrip("_")
                names[loop.axis] = name = fresh_axis(f"_{label}.long", self.taken)
                step = self.host.value(ops.TileSize(name), Tile(int64))
                # The bounds keep the old step, by which a split loop's parts are cut.
                substitute(loop.body, {loop.step: step})
                loop.step, loop.mean_length = step, 1
        rename_axes(body, names)
