"""The tile scheduler: which of a parallel loop's tiles each block of a launch works on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from warploom.ir import Block, Builder, Tile, Value, ops
from warploom.ir.dtypes import uint32
from warploom.ir.rewrite import inline, inputs
from warploom.passes.analysis.reductions import Reduction, has_own_bounds
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.grid import stream_k
from warploom.passes.grid.tile_order import TileOrder, divide, tile_loop
from warploom.targets import Target

_WAITING_BLOCKS = 4
"""The most on a multiprocessor that drain a queue. Idle ones poll, and slow the busy ones."""


class TileScheduler:
    """Schedules one loop. `top` is where it adds workspace to the program, before all launches."""

    def __init__(
        self, top: Builder, loop: ops.Parallel, ranges: ValueRanges, target: Target
    ) -> None:
        self.top, self.loop, self.ranges, self.target = top, loop, ranges, target
        self.nested = bool(loop.body.find(ops.Parallel))
        self.mirrored = False
        """It counts the blocks from the last."""
        sums = [x for x in loop.body.find(ops.For) if loop.streamed and x.axis == loop.streamed]
        if not sums or Reduction(sums[0]).stranger:
            loop.streamed = None  # Its sum has turned out to be unused, or tiling has hidden it.

    @property
    def most_blocks(self) -> int:
        """How many blocks could be of use, whatever the loop's extents."""
        if self.loop.streamed:
            return stream_k.most_blocks(self.loop, self.target)
        each = _WAITING_BLOCKS if self.loop.every_block else self.target.blocks_per_multiprocessor
        return each * self.target.multiprocessors

    @property
    def is_level(self) -> bool:
        """Whether this is a persistent gemm with a static schedule, which may start fewer blocks.

        Blocks with the same number of tiles stay in step, so L2 serves one read to several.
        """
        loop = self.loop
        static = loop.persistent and not loop.must_persist and not self.nested
        return static and len(loop.body.find(ops.Dot)) == 1

    @property
    def bounds(self) -> list[Value]:
        """All that the number of blocks depends on."""
        sums = [stream_k.sum_in(self.loop.body, self.loop)] if self.loop.streamed else []
        even = [total for total in sums if not has_own_bounds(total, self.loop)]
        return self.loop.operands + [x for total in even for x in (total.start, total.stop)]

    @property
    def is_sparse(self) -> bool:
        """Whether the blocks from number `units` on have nothing to do."""
        return not (self.nested or self.loop.every_block or self.loop.streamed)

    def units(self, builder: Builder) -> Value:
        return TileOrder(builder, self.loop, self.ranges).units

    def number_of(self, builder: Builder, block: Value, blocks: Value) -> Value:
        return builder.sub(builder.sub(blocks, 1), block) if self.mirrored else block

    def grid(self, host: Builder) -> Value:
        """How many blocks are of use, for a host that knows the `bounds`."""
        if self.nested or self.loop.every_block:
            return host.constant(self.most_blocks)
        if self.loop.streamed:
            return stream_k.useful_blocks(host, self.loop, self.ranges, self.target)
        tiles = TileOrder(host, self.loop, self.ranges)
        return host.mul(tiles.units, tiles.cluster)

    def work(self, builder: Builder, block: Value, blocks: Value) -> None:
        """Add one block's share of the loop."""
        block, blocks = builder.cast(block, uint32), builder.cast(blocks, uint32)
        block = self.number_of(builder, block, blocks)
        if self.loop.every_block:
            inline(builder, self.loop.body, ())
        elif self.nested:
            self._nest(builder, self.loop, block, blocks)
        elif self.loop.streamed:
            stream_k.work(self.top, builder, self.loop, self.ranges, self.target, block, blocks)
        else:
            self._tiles(builder, block, blocks)

    def _tiles(self, builder: Builder, block: Value, blocks: Value) -> None:
        loop, tiles = self.loop, TileOrder(builder, self.loop, self.ranges)
        size = builder.constant(tiles.cluster, uint32)
        (number, rank), step = divide(builder, block, size), builder.floordiv(blocks, size)
        if tiles.cluster > 1:
            counters = zip(loop.body.arguments, tiles.widths, strict=True)
            _mark_common_loads(loop.body, {counter for counter, width in counters if width > 1})
        with ExitStack() as loops:
            if tiles.paired:
                number = loops.enter_context(_pairs(builder, tiles, number, step))
            elif loop.persistent:
                bounds = number, builder.cast(tiles.units, uint32), step
                number = loops.enter_context(tile_loop(builder, *bounds, self._counter()))
            inline(builder, loop.body, tiles.starts(builder, number, rank))

    def _counter(self) -> Value | None:
        return (
            self.top.workspace("tile_counter", uint32, 1, zeroed=True)
            if self.loop.dynamic
            else None
        )

    def _nest(self, builder: Builder, loop: ops.Parallel, first: Value, blocks: Value) -> Value:
        """All blocks walk the outer loops, and share the innermost one's tiles from `first` on.

        It gives the next `first`, so that the block after the one with the last tile goes on.
        """
        tiles, zero = TileOrder(builder, loop, self.ranges), builder.constant(0, uint32)
        count = builder.cast(tiles.count, uint32)
        if not loop.body.find(ops.Parallel):
            with tile_loop(builder, first, count, blocks) as number:
                inline(builder, loop.body, tiles.starts(builder, number, zero))
            ahead = builder.sub(builder.add(first, blocks), builder.mod(count, blocks))
            return builder.mod(ahead, blocks)
        group, carried = Value(Tile(uint32), "group"), Value(Tile(uint32), "first")
        with builder.inside(Block((group, carried))) as body:
            inline(builder, loop.body, tiles.starts(builder, group, zero))
            (inner,) = (op for op in body.ops if isinstance(op, ops.Parallel))
            body.ops.remove(inner)
            body.yields = (self._nest(builder, inner, carried, blocks),)
        bounds = zero, count, builder.constant(1, uint32)
        return builder.value(ops.For(*bounds, (first,), body, unordered=True), first.type)


@contextmanager
def _pairs(builder: Builder, tiles: TileOrder, first: Value, step: Value) -> Iterator[Value]:
    """A block's loop over the tiles of its pairs. Two nested loops would take more registers."""
    count, twice = builder.cast(tiles.count, uint32), builder.mul(step, 2)
    rounds, rest = divide(builder, count, twice)
    last = builder.sub(rest, builder.apply("min", builder.mul(first, 2), rest))
    stop = builder.add(builder.mul(rounds, 2), builder.apply("min", last, 2))
    zero, one, two = (builder.constant(number, uint32) for number in range(3))
    with tile_loop(builder, zero, stop, one) as place:
        done, second = divide(builder, place, two)
        yield builder.add(builder.mul(builder.add(builder.mul(done, step), first), 2), second)


def _mark_common_loads(block: Block, own: set[Value]) -> None:
    """`own` gathers the values that may differ among the blocks of a cluster."""
    for op in block.ops:
        if isinstance(op, ops.Load):
            op.common = own.isdisjoint(index.origin for index in op.indices)
        if not own.isdisjoint(inputs(op)):
            own.update(op.results, op.carried if isinstance(op, ops.For) else ())
        steering = (op.start, op.stop, op.step) if isinstance(op, ops.For) else op.operands
        if own.isdisjoint(steering) and not isinstance(op, ops.While):
            for inner in op.blocks:
                _mark_common_loads(inner, own)
