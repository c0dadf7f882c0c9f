"""How blocks share a bounded queue, written in the language's own atomics.

Items lie in a circular array of 64-bit slots. A push takes tickets at the tail, and swaps each
item, marked with its ticket, into that ticket's slot. A block takes a tile of tickets at the head
without asking whether their items exist yet, and works on them as they arrive. So blocks never
contend for an item, and a push never waits: if its slot is still full, the queue has overflowed.

The tail shares a word with the count of unfinished items. The block that brings the count to 0, or
finds the mark of an overflow there, tells the idle ones to stop. No block waits for one that has
not started, so any number of them may be resident.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warploom import ir
from warploom.ir import Block, Value, ops
from warploom.ir.dtypes import bool_, int32, int64, uint32, uint64
from warploom.language import atomics, operations, reductions
from warploom.language.control import tile_size
from warploom.language.reports import Text, report, shown
from warploom.language.tensors import Tensor, allocate
from warploom.language.tiles import Axis, Tile
from warploom.language.tracer import active

_COUNTS, _HEAD, _STOP = 0, 16, 32
"""The words of the state, each in a cache line of its own."""
_TOP_BIT = 1 << 31
"""In a slot's mark it says that the slot is full, and in the count that the queue overflowed."""
_POLLS_A_LOOK = 8
"""All idle blocks look for the signal to stop in one place, so each does it seldom."""
_INDEX = ir.Tile(int64)

Batch = Callable[[ops.TileSize, Value], Block]
"""Traces the work on a tile of tickets, given its size and the first ticket that has no item."""


class WorkQueue:
    def __init__(self, capacity: Tile) -> None:
        builder, self.capacity = active().builder, capacity
        self.slots = Tensor(allocate("queue", (capacity._read(),), uint64, zeroed=True))
        self.state = Tensor(builder.workspace("queue", uint64, _STOP + 1, zeroed=True))
        self.slots._value.hint = "slots"

    def slot(self, ticket: Tile) -> Tile:
        return ticket.astype(uint32) % self.capacity.astype(uint32)

    def push(self, bits: Tile, wanted: Tile) -> None:
        rank, count = _ranks(wanted)
        with _when(count > 0):
            first = atomics.atomic_add(self.state, _COUNTS, count.astype(int64) * (2**32 + 1)) >> 32
            ticket = first.astype(uint32) + rank.astype(uint32)
            slot, word = self.slot(ticket), _mark(ticket).astype(uint64) << 32 | bits.astype(uint64)
            old = atomics.atomic_cas(self.slots, slot, 0, word, where=wanted, order="release")
            with _when(_ranks(old != 0)[1] > 0):
                atomics.atomic_or(self.state, _COUNTS, _TOP_BIT)
                text = Text.of(["the queue overflowed its capacity of ", shown(self.capacity)])
                report("error", text, active().builder.constant(True, bool_))

    def take(self, ticket: Axis) -> Tile:
        return atomics.atomic_exchange(self.slots, self.slot(ticket), 0, order="acquire")

    def serve(self, batch: Batch) -> None:
        """One block's loop. It holds the tickets from `cursor` to `end`."""
        tracer, size = active(), tile_size()
        zero, step = tracer.builder.constant(0), Tile(size.result)
        any_left = atomics.atomic_load(self.state, _COUNTS).astype(int32) > 0
        kinds = ir.Tile(bool_), _INDEX, _INDEX, _INDEX
        test, body = (Block(tuple(map(Value, kinds))) for _ in range(2))
        test.yields = test.arguments[:1]
        with tracer.region("while", body):
            _, held, limit, polls = map(Tile, body.arguments)
            spent = held == limit
            cursor = _either(spent, lambda: self.draw(step), lambda: held)
            end = operations.where(spent, cursor + step, limit)
            ready = self.arrived(cursor, end)

            def work() -> Tile:
                block, bounds = batch(size, ready._read()), (cursor._read(), ready._read())
                tracer.builder.emit(ops.For(*bounds, size.result, (), block, size.axis))
                return self.finish(ready - cursor)

            def wait() -> Tile:
                return atomics.atomic_load(self.state, _STOP, where=polls == 0) == 0

            following = _either(cursor < ready, work, wait), ready, end, (polls + 1) % _POLLS_A_LOOK
            body.yields = tuple(tile._read() for tile in following)
        tracer.builder.emit(ops.While((any_left._read(), zero, zero, zero), test, body), *kinds)

    def draw(self, count: Tile) -> Tile:
        return atomics.atomic_add(self.state, _HEAD, count).astype(int64)

    def arrived(self, cursor: Tile, end: Tile) -> Tile:
        """The first ticket whose item has not come, or `end`."""
        tracer, size, stop = active(), tile_size(), end._read()
        with tracer.region("serial", Block((Value(_INDEX), Value(_INDEX, "ready")))) as body:
            ticket = Axis(size, body.arguments[0], stop, None)
            ticket._label("_ticket")
            mark = (atomics.atomic_load(self.slots, self.slot(ticket)) >> 32).astype(uint32)
            missing = reductions.min(operations.where(mark == _mark(ticket), end, ticket), ticket)
            body.yields = (operations.minimum(Tile(body.arguments[1]), missing)._read(),)
        loop = ops.For(cursor._read(), stop, size.result, (stop,), body, size.axis)
        return Tile(tracer.builder.value(loop, _INDEX))

    def finish(self, count: Tile) -> Tile:
        """Count some items as done, and say whether any remain."""
        remain = atomics.atomic_add(self.state, _COUNTS, -count).astype(int32) > count
        atomics.atomic_store(self.state, _STOP, 1, where=~remain)
        return remain


def _mark(ticket: Tile) -> Tile:
    return ticket.astype(uint32) | _TOP_BIT


def _ranks(mask: Tile) -> tuple[Tile, Tile]:
    """How many true positions come before each, and how many there are."""
    builder = active().builder
    rank, count = builder.constant(0, int32), builder.cast(mask._read(), int32)
    for axis in reversed(count.tile.sizes):
        before = builder.sub(builder.value(ops.Scan((count,), axis), count.type), count)
        rank = builder.add(rank, before)
        count = builder.reduce("add", count, axis)
    return Tile(rank), Tile(count)


@contextmanager
def _when(condition: Tile) -> Iterator[None]:
    with active().region("if", Block()) as then:
        yield
    active().builder.emit(ops.If(condition._read(), then, Block()))


def _either(condition: Tile, then: Callable[[], Tile], otherwise: Callable[[], Tile]) -> Tile:
    tracer, blocks = active(), (Block(), Block())
    for block, arm in zip(blocks, (then, otherwise), strict=True):
        with tracer.region("if", block):
            block.yields = (arm()._read(),)
    return Tile(tracer.builder.value(ops.If(condition._read(), *blocks), blocks[0].yields[0].type))
