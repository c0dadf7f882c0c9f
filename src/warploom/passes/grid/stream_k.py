"""Stream-K (Osama and others, 2023): blocks share a reduction's steps evenly, across tiles.

The tiles of the last full wave, and those that overflow it, are laid end to end and cut into one
share for each block. The other tiles go out whole. A block that leaves a tile unfinished stores
its part and raises a flag, and the block that takes the tile's last step merges the parts, always
in the same order. Where tiles differ in length, each counts as the same number of longer steps.

A block walks its share backwards. So it stores its own part first and needs the others' last, and
all blocks stay near the same step, where they find one another's operands in L2.
"""

from __future__ import annotations

from warploom.ir import Block, Builder, Index, Tile, Value, constant_of, ops
from warploom.ir.dtypes import int32, int64, uint32
from warploom.ir.rewrite import clone_block, substitute
from warploom.passes.analysis.dots import free_axes
from warploom.passes.analysis.reductions import Reduction, has_own_bounds
from warploom.passes.analysis.trip_counts import capped_product, trips
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.grid.tile_order import TileOrder, divide, tile_loop
from warploom.targets import Target

_FEWEST_STEPS = 4
"""A smaller share is not worth storing a part for."""
_UNEVEN_STEPS = 64
"""A tile whose length only its block knows is cut at multiples of one over this."""
_WARPS_PER_MULTIPROCESSOR = 8


def most_blocks(loop: ops.Parallel, target: Target) -> int:
    """The workspace holds a part for each."""
    return target.multiprocessors * max(_WARPS_PER_MULTIPROCESSOR // loop.warps, 1)


def useful_blocks(
    builder: Builder, loop: ops.Parallel, ranges: ValueRanges, target: Target
) -> Value:
    tiles = TileOrder(builder, loop, ranges).count
    steps = capped_product(builder, ranges, tiles, _steps(builder, loop, ranges))
    return builder.apply("min", builder.ceildiv(steps, _FEWEST_STEPS), most_blocks(loop, target))


def sum_in(body: Block, loop: ops.Parallel) -> ops.For:
    return next(op for op in body.ops if isinstance(op, ops.For) and op.axis == loop.streamed)


def _steps(builder: Builder, loop: ops.Parallel, ranges: ValueRanges) -> Value:
    """A sum of nothing counts as one step, so that some block finishes its tile."""
    total = sum_in(loop.body, loop)
    if has_own_bounds(total, loop):
        return builder.constant(_UNEVEN_STEPS)
    return builder.apply("max", trips(builder, ranges, total.start, total.stop, total.step), 1)


class _Shares:
    """The tiles that are cut, and the even shares of their steps. All of it is uint32."""

    def __init__(self, b: Builder, tiles: Value, steps: Value, working: Value, most: int) -> None:
        self.builder, self.steps, over = b, b.cast(steps, uint32), b.mod(tiles, working)
        countable = b.less(steps, 2**32 // (2 * most))
        uneven = b.apply("and", b.less(0, over), countable)
        self.tiles = b.select(uneven, b.apply("min", tiles, b.add(working, over)), 0)
        self.size, self.longer = divide(b, b.mul(self.tiles, self.steps), working)

    def start(self, block: Value) -> Value:
        b = self.builder
        return b.add(b.mul(block, self.size), b.apply("min", block, self.longer))

    def holder(self, step: Value) -> Value:
        """The block in whose share a step lies."""
        b = self.builder
        early = b.less(step, self.start(self.longer))
        place = b.select(early, step, b.sub(step, self.longer))
        return b.floordiv(place, b.add(self.size, b.cast(early, uint32)))


def work(
    top: Builder,
    b: Builder,
    loop: ops.Parallel,
    ranges: ValueRanges,
    target: Target,
    block: Value,
    blocks: Value,
) -> None:
    tiles, most = TileOrder(b, loop, ranges), most_blocks(loop, target)
    count, zero = b.cast(tiles.count, uint32), b.constant(0, uint32)
    working = b.apply("min", blocks, b.cast(useful_blocks(b, loop, ranges, target), uint32))
    shares = _Shares(b, count, _steps(b, loop, ranges), working, most)
    first, last, steps = shares.start(block), shares.start(b.add(block, 1)), shares.steps
    beyond, own = b.ceildiv(last, steps), b.add(shares.tiles, block)
    pieces = b.sub(beyond, b.floordiv(first, steps))
    wholes = b.ceildiv(b.sub(b.apply("max", count, own), own), working)
    turns = b.select(b.less(block, working), b.add(pieces, wholes), 0)

    with tile_loop(b, zero, turns, b.constant(1, uint32)) as turn:
        cut = b.less(turn, pieces)
        whole = b.add(own, b.mul(b.sub(turn, pieces), working))
        tile = b.select(cut, b.sub(b.sub(beyond, 1), turn), whole)
        origin = b.mul(tile, steps)
        resumed = b.apply("and", cut, b.less(origin, first))
        unfinished = b.apply("and", cut, b.less(last, b.add(origin, steps)))

        body = clone_block(loop.body, {})
        substitute(body, dict(zip(body.arguments, tiles.starts(b, tile, zero), strict=True)))
        total = sum_in(body, loop)
        place = body.ops.index(total)
        b.block.ops += body.ops[:place]
        places = [b.cast(b.sub(step, origin), int64) for step in (first, last)]
        if has_own_bounds(sum_in(loop.body, loop), loop):
            real = trips(b, ranges, total.start, total.stop, total.step)
            places = [b.floordiv(b.mul(x, real), _UNEVEN_STEPS) for x in places]
        begin, end = (b.add(total.start, b.mul(x, total.step)) for x in places)
        total.start = b.select(resumed, begin, total.start)
        total.stop = b.select(unfinished, end, total.stop)
        reduction = Reduction(total)
        reduction.guard_shifts()
        total.initial = tuple(
            value if _is_same(value, nothing) else b.select(resumed, nothing, value)
            for value, nothing in zip(total.initial, reduction.identity(b), strict=True)
        )
        b.block.ops.append(total)

        b.location = total.location
        parts = _Parts(top, reduction, most)
        with b.inside(Block()) as leave:
            parts.store(b, block)
        with b.inside(Block()) as finish:
            sums = parts.collect(b, b.select(resumed, shares.holder(origin), block), block)
        rest = Block((), body.ops[place + 1 :])
        substitute(rest, dict(zip(total.results, sums, strict=True)))
        finish.ops += rest.ops
        b.emit(ops.If(unfinished, leave, finish))


def _is_same(value: Value, identity: Value) -> bool:
    return value is identity or constant_of(value) == constant_of(identity)


class _Parts:
    """Each block's unfinished sums, and the flag that says they are stored."""

    def __init__(self, top: Builder, reduction: Reduction, blocks: int) -> None:
        total = reduction.loop
        self.reduction, self.sums = reduction, total.results
        columns = {axis for dot in total.body.find(ops.Dot) for axis in free_axes(dot)[1]}
        self.orders = [sorted(x.axes, key=lambda axis: axis.name in columns) for x in self.sums]
        self.flags = top.workspace("flags", int32, blocks, zeroed=True)
        self.memories = [
            top.workspace("parts", value.dtype, blocks, *(axis.size for axis in order))
            for value, order in zip(self.sums, self.orders, strict=True)
        ]

    def places(self, b: Builder, block: Value) -> list[tuple[Value, tuple[Index, ...]]]:
        row, zero = Index(b.cast(block, int64)), b.constant(0)
        return [
            (memory, (row, *(Index(zero, ((axis.name, 1),)) for axis in order)))
            for memory, order in zip(self.memories, self.orders, strict=True)
        ]

    def flag(self, b: Builder, block: Value, value: int | None, order: ops.Order) -> Value:
        """Store a value to a block's flag, or with none, load it."""
        where = self.flags, (Index(b.cast(block, int64)),)
        if value is None:
            return b.value(ops.Atomic(*where, "load", order=order), Tile(int32))
        store = ops.Atomic(*where, "store", b.constant(value, int32), order=order)
        return b.value(store, Tile(int32))

    def store(self, b: Builder, block: Value) -> None:
        for place, value in zip(self.places(b, block), self.sums, strict=True):
            b.emit(ops.Store(*place, value))
        self.flag(b, block, 1, "release")

    def collect(self, b: Builder, first: Value, block: Value) -> tuple[Value, ...]:
        """The sums with the parts of the blocks from `first` up to this one, whose flags fall."""
        turn, carried = Value(first.type, "turn"), [Value(value.type) for value in self.sums]
        with b.inside(Block((turn, *carried))) as body:
            peer = b.sub(b.sub(block, 1), b.sub(turn, first))  # A merge need not commute.
            with b.inside(Block()) as test:
                test.yields = (b.equal(self.flag(b, peer, None, "acquire"), 0),)
            b.emit(ops.While((), test, Block()))
            pairs = zip(self.places(b, peer), carried, strict=True)
            earlier = [b.value(ops.Load(*place), value.type) for place, value in pairs]
            body.yields = tuple(self.reduction.merge(b, [earlier, carried]))
            self.flag(b, peer, 0, "relaxed")
        loop = ops.For(first, block, b.constant(1, uint32), self.sums, body)
        return b.emit(loop, *(value.type for value in self.sums))
