"""Rewrites the body of one iteration as that of a tile of iterations, which run in lockstep.

    %n = load(%counts, [%row]) : i64           %n = load(%counts, [%row + row]) : i64[row]
    for %k in 0..%n (%sum) {                   for %k in 0..reduce(max, %n, row) (%sum) {
      %x = load(%t, [%row, %k])          →       %going = lt(%k, %n)
      yield add(%sum, %x) }                      %x = load(%t, [%row + row, %k], mask=%going)
                                                 yield select(%going, add(%sum, %x), %sum) }

A value gets the axes of the counters that it depends on. Where iterations part ways, a mask says
which are active: both sides of an `if` run, and a loop goes on until the last has left it. A loop
starts only if some iteration is active, so one that all agree on needs no change.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial

from warploom.ir import (
    Axis,
    Block,
    Builder,
    Effect,
    Index,
    Op,
    Tile,
    Value,
    arithmetic,
    constant_of,
    ops,
)
from warploom.ir.aliasing import read_only
from warploom.ir.carries import carriers
from warploom.ir.dtypes import int32, int64
from warploom.ir.rewrite import users
from warploom.passes.analysis import trip_counts
from warploom.passes.analysis.comparisons import conjuncts
from warploom.passes.analysis.dots import free_axes
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.simplify.hoist import invariant

Values = tuple[Value, ...]
UNROLLED = 4
_MOST_OPS = 48
_LONGEST_UNROLLED_STEP = 2**28


def obstacle(body: Block, written: set[Value]) -> str | None:
    """Why the iterations of a body cannot run in lockstep, if they cannot."""
    if body.find(ops.Parallel):
        return "it holds a parallel loop"
    if any(all(free_axes(dot)) for dot in body.find(ops.Dot)):
        return "it holds a matrix product"
    uses, may_wait = users(body), bool(body.find(ops.While))
    for op in body.find(ops.Access):
        is_seen = isinstance(op, ops.Atomic) and bool(uses[op.result])
        if isinstance(op, ops.Atomic) and (op.order != "relaxed" or (may_wait and is_seen)):
            return "its iterations may wait for one another"
        if not op.indices and not read_only(op.tensor, written) and (is_seen or not _combiner(op)):
            return f"all its iterations access the one element of {op.tensor.hint}"
    if not all(only_reads(op, written) for loop in body.find(ops.While) for op in loop.test.ops):
        return "the test of its while loop does more than read what the kernel leaves unchanged"
    return None


def only_reads(op: Op, written: set[Value]) -> bool:
    """Whether an op may run again or early. One with a serial loop may not: it has an axis."""
    return all(
        is_repeatable(x, written) if x.effects else not (isinstance(x, ops.For) and x.axis)
        for x in op.walk()
    )


def _combiner(op: ops.Access) -> ops.Combiner | None:
    """How an atomic's updates of one element can be combined beforehand, if they can."""
    if isinstance(op, ops.Atomic) and op.tensor.dtype.bytes >= 4:
        match op.function:
            case "add" | "min" | "max":
                return op.function
    return None


class Lockstep:
    """Adds the new body's ops to a builder, and leaves the old body, which has no dot, as it is."""

    def __init__(
        self, b: Builder, body: Block, tiles: Mapping[Value, Value], ranges: ValueRanges
    ) -> None:
        """`tiles` stand for the body's counters."""
        self.b, self.ranges, self.uses = b, ranges, users(body)
        self.axes = tuple(axis for tile in tiles.values() for axis in tile.axes)
        self.new = dict(tiles)
        self.varying = _varying(body, {x for x in tiles if tiles[x].axes}, ranges.written)
        self.masks: Values = ()
        """An iteration is active where all of these hold."""
        self.exists: dict[str, tuple[Value, Value]] = {}
        """For the axis of a ragged loop: the loop's own mask, and the positions that exist."""
        self.short: set[ops.For] = set()
        """Loops whose lengths fit int32 in every active iteration."""
        self.inside: dict[Op, tuple[int, ...]] = {}
        """The dimensions along which an access stays inside its tensor, in active iterations."""
        self.done: set[Op] = set()

    def get(self, value: Value) -> Value:
        return self.new.get(value, value)

    def run(self, steps: Iterable[Op]) -> None:
        """Rewrite those of some ops that have not been rewritten yet."""
        for op in steps:
            if op not in self.done:
                self.done.add(op)
                self.b.location = op.location
                for result, value in zip(op.results, self.op(op), strict=True):
                    self.new[result], value.hint = value, value.hint or result.hint

    def block(self, block: Block, arguments: Sequence[Value] = ()) -> Values:
        self.new.update(zip(block.arguments, arguments, strict=True))
        self.run(block.ops)
        return tuple(map(self.get, block.yields))

    @contextmanager
    def under(self, *masks: Value) -> Iterator[None]:
        outer, self.masks = self.masks, masks
        yield
        self.masks = outer

    def length(self, loop: ops.For) -> Value:
        """Each iteration's positions in a loop. It is formed of the scalars, which have ranges."""
        scalars, ranges = Builder(Block(), loop.location), self.ranges
        length = trip_counts.length(scalars, ranges, loop.start, loop.stop)
        if all(ranges.interval(x).is_moderate for x in (loop.start, loop.stop)):
            # What both bounds have cancels, and then the length may be the same for all.
            difference = ranges.affine(loop.stop) - ranges.affine(loop.start)
            length = scalars.apply("max", difference.wrapped().build(scalars), 0)
        self.run(scalars.block.ops)
        return self.get(length)

    def across(self, combiner: ops.Combiner, tile: Value, axes: Iterable[Axis]) -> Value:
        """A reduction along those of some axes that a tile has."""
        for axis in axes:
            tile = self.b.reduce(combiner, tile, axis.name) if axis in tile.axes else tile
        return tile

    def longest(self, tile: Value) -> Value:
        """The maximum over the iterations, for a scalar that steers them."""
        for name, _ in sorted(self.own_axes([tile])):
            op = ops.Reduce("max", (tile,), name, steers="block")
            tile = self.b.value(op, tile.tile.without(name))
        return tile

    def any_active(self, mask: Value) -> Value:
        return self.b.less(0, self.longest(self.b.cast(mask, int32)))

    def own_axes(self, values: Iterable[Value]) -> set[Axis]:
        """The axes of the iterations that some new values differ along."""
        return {axis for value in values for axis in value.axes if axis in self.axes}

    def widened(self, value: Value, axes: Iterable[Axis]) -> Value:
        return self.b.broadcast(value, Tile.of(value.dtype, (*value.axes, *axes)))

    def emit(self, twin: Op, like: Op, axes: Iterable[Axis]) -> Values:
        """Add an op whose results are those of another, with more axes."""
        return self.b.emit(twin, *(Tile.of(x.dtype, (*x.axes, *axes)) for x in like.results))

    def op(self, op: Op) -> Sequence[Value]:
        b = self.b
        match op:
            case ops.If():
                return self.branches(op)
            case ops.For():
                is_ragged = not self.varying.isdisjoint((op.start, op.stop, op.step))
                return self.ragged_for(op) if is_ragged else self.common_loop(op)
            case ops.While():
                is_ragged = op.test.yields[0] in self.varying
                return self.ragged_while(op) if is_ragged else self.common_loop(op)
        twin = copy(op)
        twin.map_operands(self.get)
        axes = self.own_axes(twin.operands)
        if isinstance(twin, ops.Load | ops.Store):
            twin.inside = self.inside.get(op, ())
        match twin:
            case ops.Load():
                return [self.load(twin)]
            case ops.Store() | ops.Atomic():
                return self.write(twin)
            case ops.Report():
                mask = b.all_of([twin.mask, *self.masks_for(twin.tile.axes)])
                twin.mask = self.widened(mask or twin.mask, self.axes)
                twin.values = tuple(self.widened(x, self.axes) for x in twin.values)
            case ops.Reduce() | ops.Scan():
                parts = zip(twin.tiles, twin.monoid.identity, strict=True)
                tiles = [self.neutralised(x, twin.axis, fill) for x, fill in parts]
                axes |= self.own_axes(tiles)
                twin.tiles = tuple(self.widened(x, axes) for x in tiles)
            case ops.Sort():
                twin.tile = self.widened(twin.tile, axes)
            case ops.InlinePtx():
                twin.meaning = self.widened(twin.meaning, axes)
        return self.emit(twin, op, axes)

    # Memory

    def masks_for(self, axes: Iterable[Axis]) -> list[Value]:
        """Where a tile with these axes exists, in the active iterations."""
        edges = dict(self.exists[name] for name, _ in axes if name in self.exists)
        return [*(mask for mask in self.masks if mask not in edges), *edges.values()]

    def neutralised(self, tile: Value, axis: str, fill: arithmetic.Number) -> Value:
        return self.b.select(self.exists[axis][1], tile, fill) if axis in self.exists else tile

    def load(self, op: ops.Load) -> Value:
        """What several iterations read from one place is loaded once, unless it may change."""
        b, masks = self.b, self.masks_for(op.tile.axes)
        if not op.indices:
            (loaded,) = b.emit(ops.Load(op.tensor, ()), op.tile)
            return b.select(op.mask, loaded, op.fill or 0) if op.mask else loaded
        is_steady = read_only(op.tensor, self.ranges.written)
        axes = self.own_axes(op.operands) if is_steady else set(self.axes)
        op.indices = _spanning(op.indices, axes)
        kept = [mask for mask in masks if self.own_axes([mask]) <= axes]
        if is_steady and self.follows_masked_load(op, masks):
            kept = []
        op.mask, op.inside = b.all_of([op.mask, *kept]), op.inside if kept == masks else ()
        return self.emit(op, op, axes)[0]

    def follows_masked_load(self, op: ops.Load, masks: list[Value]) -> bool:
        """Whether a gather's indices are 0 where it is masked. It then needs no mask of its own.

        That place stays in L1, and ptxas starts loads one by one if many predicates are live.
        """
        for index in op.indices:
            source = index.origin.op
            if isinstance(source, ops.Apply) and source.function == "cast":
                source = source.arguments[0].op
            if isinstance(source, ops.Load) and not source.fill:
                return set(conjuncts(source.mask)).issuperset(masks)
        return False

    def write(self, op: ops.Store | ops.Atomic) -> Values:
        """Updates that several iterations make to one element are combined, where nobody sees."""
        b, axes = self.b, set(self.axes)
        own = [axis for axis in op.tile.axes if axis not in axes]
        op.mask = b.all_of([op.mask, *self.masks_for(own)])
        if (combiner := _combiner(op)) and op.value and not self.uses[op.result]:
            axes = self.own_axes(index.origin for index in op.indices)
            shared = [axis for axis in self.axes if axis not in axes]
            if shared and op.mask:
                op.value = b.select(op.mask, op.value, arithmetic.identity(combiner, op.tile.dtype))
                op.mask = b.less(0, self.across("max", b.cast(op.mask, int32), shared))
            op.value = self.across(combiner, self.widened(op.value, shared), shared)
        op.indices, op.value = (
            _spanning(op.indices, axes),
            op.value and self.widened(op.value, axes),
        )
        return self.emit(op, op, axes)

    # Control flow

    def branches(self, op: ops.If) -> Sequence[Value]:
        b, condition = self.b, self.get(op.condition)
        if not condition.axes:
            return self.either(condition, op.then, op.otherwise)
        then = self.masked(condition, op.then)
        otherwise = self.masked(b.apply("not", condition), op.otherwise)
        return [b.select(condition, *pair) for pair in zip(then, otherwise, strict=True)]

    def either(self, condition: Value, first: Block, second: Block) -> Values:
        """A branch that all iterations agree on."""
        b, location = self.b, self.b.location
        with b.inside(Block()) as then:
            then.yields = self.block(first)
        with b.inside(Block()) as otherwise:
            otherwise.yields = self.block(second)
        axes = [{*x.axes, *y.axes} for x, y in zip(then.yields, otherwise.yields, strict=True)]
        for block in (then, otherwise):
            with b.inside(block):
                block.yields = tuple(map(self.widened, block.yields, axes))
        b.location = location
        return b.emit(ops.If(condition, then, otherwise), *(x.type for x in then.yields))

    def masked(self, condition: Value, block: Block) -> Values:
        """A block for the active iterations that meet a condition. Others' results mean nothing."""
        with self.under(*self.masks, condition):
            if not any(isinstance(op, ops.For | ops.While) for op in block.walk()):
                return self.block(block)
            skipped = Builder(Block(), self.b.location)
            zeros = (skipped.constant(0, x.dtype) for x in block.yields)
            tiles = (Tile.of(x.dtype, self.axes) for x in block.yields)
            skipped.block.yields = tuple(map(skipped.broadcast, zeros, tiles))
            wanted = self.any_active(self.b.all_of(self.masks) or condition)
            return self.either(wanted, block, skipped.block)

    def first_values(self, loop: ops.For | ops.While) -> Values:
        pairs = zip(loop.initial, loop.results, strict=True)
        return tuple(self.widened(self.get(x), self.axes * (y in self.varying)) for x, y in pairs)

    def common_loop(self, loop: ops.For | ops.While) -> Values:
        """A loop that all active iterations leave together."""
        b, twin = self.b, copy(loop)
        twin.map_operands(self.get)
        twin.initial = first = self.first_values(loop)
        counters = (loop.counter,) if isinstance(loop, ops.For) else ()
        for name, block in zip(loop.block_names, loop.blocks, strict=True):
            with b.inside(Block(_like((*counters, *first), block.arguments))) as inner:
                inner.yields = self.block(block, inner.arguments)
                if block is loop.body:
                    inner.yields = tuple(map(self.widened, inner.yields, (x.axes for x in first)))
            setattr(twin, name, inner)
        b.location = loop.location
        return b.emit(twin, *(value.type for value in first))

    def hoist(self, loop: ops.For | ops.While) -> None:
        """Scalars that do not change in a loop leave it now, since its mask would keep them in."""
        written = self.ranges.written
        for block in loop.blocks:
            self.run(invariant(block, lambda x: is_repeatable(x, written) and not x.result.axes))
        self.b.location = loop.location

    def ragged_for(self, loop: ops.For) -> Values:
        """The new counter is the distance from each iteration's own start, or else its trips."""
        self.hoist(loop)
        b, first, length = self.b, self.first_values(loop), self.length(loop)
        start, step, scale = self.get(loop.start), self.get(loop.step), b.constant(1)
        if loop.step in self.varying:
            length = b.add(b.floordiv(b.sub(length, 1), step), 1)
            step, scale = scale, step
        if active := b.all_of(self.masks):
            length = b.select(active, length, 0)
        length = b.cast(length, int32 if loop in self.short else int64)
        stop, copies = b.cast(self.longest(length), int64), _copies(loop)
        if loop.axis:  # In whole tiles, so that the loop needs no mask but that of the lengths.
            stop = b.mul(b.ceildiv(stop, step), step)
        with b.inside(Block(_like((loop.counter, *first), loop.body.arguments))) as body:
            values, done = body.arguments[1:], set(self.done)
            left = b.sub(length, b.cast(body.arguments[0], length.dtype))
            if left.dtype == int64:
                left = b.cast(b.clamp(left, 0, 2**31 - 1), int32)
            for number in range(copies):
                further, self.done = b.mul(step, number), set(done)
                counter = b.add(start, b.mul(b.add(body.arguments[0], further), scale))
                values = self.trip(loop, counter, b.cast(further, int32), left, values)
            body.yields = values
        twin = ops.For(b.constant(0), stop, b.mul(step, copies), first, body, loop.axis)
        twin.reverse, twin.mean_length = loop.reverse, loop.mean_length
        return b.emit(twin, *(value.type for value in first))

    def trip(self, loop: ops.For, counter: Value, used: Value, left: Value, old: Values) -> Values:
        """A loop's body, for the iterations that have more positions `left` than are `used`."""
        b, folded = self.b, _folded(loop)
        going = b.less(used, left)
        if loop.axis:
            self.exists[loop.axis] = going, b.less(b.iota(Axis(loop.axis), left.dtype), left)
        with self.under(going):
            new = self.block(loop.body, (counter, *old))
        b.location = loop.location
        return tuple(
            self.widened(x if place in folded else b.select(going, x, y), y.axes)
            for place, (x, y) in enumerate(zip(new, old, strict=True))
        )

    def ragged_while(self, loop: ops.While) -> Values:
        """An iteration that has left keeps its values, so it goes on failing the test."""
        self.hoist(loop)
        b, first, done = self.b, self.first_values(loop), set(self.done)

        def going(values: Values) -> Value:
            self.done = set(done)
            passed = b.all_of([*self.masks, *self.block(loop.test, values)])
            b.location = loop.location
            assert passed
            return passed

        with b.inside(Block(_like(first, loop.results))) as test:
            test.yields = (self.any_active(going(test.arguments)),)
        with b.inside(Block(_like(first, loop.results))) as body:
            with self.under(active := going(body.arguments)):
                new = self.block(loop.body, body.arguments)
            body.yields = tuple(map(partial(b.select, active), new, body.arguments))
        b.location = loop.location
        return b.emit(ops.While(first, test, body), *(value.type for value in first))


def _like(values: Iterable[Value], names: Iterable[Value]) -> Values:
    return tuple(Value(x.type, name.hint) for x, name in zip(values, names, strict=True))


def _spanning(indices: tuple[Index, ...], axes: set[Axis]) -> tuple[Index, ...]:
    """Indices that have some axes, and stay in place along those that they lacked."""
    missing = axes.difference(*(index.origin.axes for index in indices))
    if not missing:
        return indices
    (origin, steps), *others = indices
    return Index(origin, tuple(sorted((*steps, *((x.name, 0) for x in missing))))), *others


def _copies(loop: ops.For) -> int:
    """A short `range` loop that loads is unrolled, so that several loads are under way at once."""
    steps = list(loop.body.walk())
    if loop.axis or loop.reverse or not 0 < (constant_of(loop.step) or 0) <= _LONGEST_UNROLLED_STEP:
        return 1
    is_plain = not any(op.blocks or Effect.WRITE in op.effects for op in steps)
    return UNROLLED if is_plain and loop.body.find(ops.Load) and len(steps) <= _MOST_OPS else 1


def _folded(loop: ops.For) -> set[int]:
    """The carried values that only gather a reduction along the loop's axis.

    An iteration that has ended adds the identity to them, so they need no select.
    """
    found = set[int]()
    for op in (x for x in loop.body.ops if isinstance(x, ops.Reduce)):
        first = op
        while first.axis != loop.axis and isinstance(inner := first.tile.op, ops.Reduce):
            if not op.kind or inner.kind != op.kind:
                break
            first = inner
        if first.axis == loop.axis and op.kind:
            found.update(carriers(loop, op) or ())
    return found


def _varying(body: Block, counters: set[Value], written: set[Value]) -> set[Value]:
    """The values that may differ from one iteration to another."""
    found, count = set(counters), 0
    ragged = set[str | None]()

    def join(groups: Iterable[Values], forced: bool) -> None:
        """Each group has the values that take the others' contents, and lastly those others."""
        for *takers, first, second in groups:
            if forced or first in found or second in found:
                found.update(takers)

    while count < len(found):
        count = len(found)
        for op in body.walk():
            match op:
                case ops.For():
                    steered = not found.isdisjoint((op.start, op.stop, op.step))
                    ragged.update([op.axis] * steered)
                    found.update([op.counter] * steered)
                    groups = op.results, op.carried, op.initial, op.body.yields
                    join(zip(*groups, strict=True), steered)
                case ops.While():
                    takers = op.results, op.test.arguments, op.body.arguments
                    steered = op.test.yields[0] in found
                    join(zip(*takers, op.initial, op.body.yields, strict=True), steered)
                case ops.If():
                    steered = op.condition in found
                    join(zip(op.results, op.then.yields, op.otherwise.yields, strict=True), steered)
                case ops.Access() if not read_only(op.tensor, written):
                    found.update(op.results)
                case ops.Reduce() | ops.Scan() if op.axis in ragged:
                    found.update(op.results)
                case _ if not found.isdisjoint(op.operands):
                    found.update(op.results)
    return found
