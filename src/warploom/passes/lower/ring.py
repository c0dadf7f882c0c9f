"""The pipelines of a ring, as one set of cursors and mbarriers.

An entry's number is that of its first page, whose `full` and `empty` mbarriers it uses. Pages are
not all first equally often, so each side keeps a word with a parity for each.

The load role hands the entries of a joint pipeline on to the dependent role, through a queue of
their numbers that is as long as the ring. That role's copies complete an mbarrier of the queue's,
so `full` never depends on other blocks, and the load role can wait for it too.
"""

from __future__ import annotations

from warploom.ir import Handle, Tile, Value, ops
from warploom.ir.dtypes import int32
from warploom.ir.ops.staging import MOST_PAGES
from warploom.passes.layout.allocate_shared import CURSOR_BYTES, MBARRIER_BYTES
from warploom.passes.lower.pipelines import Cursor, finish_reading, read_by_threads
from warploom.passes.lower.threads import Threads

_SETTING_UP = (0, 2, 3, 4)
"""A warp for each kind of mbarrier, since lanes would take turns. Warp 1 fetches tensor maps."""


class _Variable:
    def __init__(self, b: Threads, hint: str, initial: int = 0) -> None:
        self.builder = b
        self.handle = b.named(hint, b.value(ops.Variable(b.number(initial)), Handle("variable")))

    def get(self) -> Value:
        return self.builder.value(ops.Get(self.handle), Tile(int32))

    def set(self, value: Value) -> None:
        self.builder.emit(ops.Set(self.handle, value))


class Pages:
    """What all pipelines of a ring share. A cursor is the page after the last entry."""

    def __init__(self, b: Threads, op: ops.Pipeline) -> None:
        assert op.ring
        self.builder, self.count = b, op.ring.pages
        self.full = b.named("full", b.address_of(op))
        self.empty = b.named("empty", b.add(self.full, MOST_PAGES * MBARRIER_BYTES))
        self.head, self.tail, self.freed = (_Variable(b, x) for x in ("head", "tail", "freed"))
        # Waiting for parity 1 of a fresh mbarrier passes at once: all pages start empty.
        self.head_parities = _Variable(b, "head_parities", -1)
        self.tail_parities = _Variable(b, "tail_parities")
        self.read_by_threads = any(pipeline.ring for pipeline in read_by_threads(b.launch))
        self.handed = b.named("handed", b.add(self.empty, MOST_PAGES * MBARRIER_BYTES))
        self.joined = b.named("joined", b.add(self.handed, MOST_PAGES * MBARRIER_BYTES))
        self.numbers = b.add(self.joined, MOST_PAGES * MBARRIER_BYTES)
        self.queue = Cursor(b, self.count, "queue")
        """Each role has its own."""
        kinds = [(self.full, 1), (self.empty, b.launch.warps)]
        if any(pipeline.joint for pipeline in b.launch.body.find(ops.Pipeline)):
            kinds += (self.handed, 1), (self.joined, 1)
        for warp, (mbarriers, arrivals) in zip(_SETTING_UP, kinds, strict=False):
            with b.when(b.equal(b.thread, warp * b.target.lanes)):
                for page in map(b.number, range(self.count)):
                    b.emit(ops.MbarrierInit(self.at(mbarriers, page), arrivals))

    def at(self, mbarriers: Value, page: Value) -> Value:
        return self.builder.add(mbarriers, self.builder.mul(page, MBARRIER_BYTES))

    def word(self, slot: Value) -> Value:
        return self.builder.add(self.numbers, self.builder.mul(slot, CURSOR_BYTES))

    def wait(self, mbarriers: Value, page: Value, parities: Value) -> None:
        b = self.builder
        parity = b.apply("and", b.apply("shr", parities, page), 1)
        b.emit(ops.MbarrierWait(self.at(mbarriers, page), parity))

    def flip(self, parities: _Variable, page: Value) -> None:
        b = self.builder
        parities.set(b.apply("xor", parities.get(), b.apply("shl", b.number(1), page)))


class RingPipeline:
    def __init__(self, ring: Pages, op: ops.Pipeline) -> None:
        self.builder, self.ring, self.pages = ring.builder, ring, op.pages
        self.joint, self.in_flight, self.filling = op.joint, op.in_flight, ring.full
        """The mbarrier that the copies into the entry last acquired complete."""

    def place(self, cursor: Value) -> Value:
        """The first page of this pipeline's entry after a cursor."""
        b = self.builder
        return b.select(b.less(self.ring.count - self.pages, cursor), 0, cursor)

    def advance(self, cursor: _Variable) -> Value:
        page = self.place(cursor.get())
        cursor.set(self.builder.add(page, self.pages))
        return page

    def acquire(self, size: int) -> Value:
        """An older entry on these pages starts at one of them, or an earlier acquire has met it.

        It most often starts at the first, so that wait comes last.
        """
        b, ring = self.builder, self.ring
        page, parities = self.advance(ring.head), ring.head_parities.get()
        for later in reversed(range(self.pages)):
            ring.wait(ring.empty, b.add(page, later), parities)
        for back in (
            range(self.in_flight, self.in_flight - self.pages, -1) if self.in_flight else ()
        ):
            earlier = b.add(page, b.select(b.less(page, back), b.number(ring.count - back), -back))
            ring.wait(ring.full, earlier, parities)
        ring.flip(ring.head_parities, page)
        self.filling = ring.at(ring.full, page)
        if ring.read_by_threads:
            b.emit(ops.Fence("proxy"))
        b.emit(ops.MbarrierArrive(self.filling, size))
        if self.joint:
            slot, _ = ring.queue.advance()
            b.emit(ops.StoreShared(ring.word(slot), page))
            b.emit(ops.MbarrierArrive(ring.at(ring.handed, slot)))
        return page

    def follow(self, size: int) -> Value:
        """The dependent role's `acquire`."""
        b, ring = self.builder, self.ring
        slot, parity = ring.queue.advance()
        b.emit(ops.MbarrierWait(ring.at(ring.handed, slot), parity))
        page = b.value(ops.LoadShared(ring.word(slot)), Tile(int32))
        self.filling = ring.at(ring.joined, slot)
        b.emit(ops.MbarrierArrive(self.filling, size))
        return page

    def commit(self) -> None:
        """TMA completes the mbarrier."""

    def wait(self) -> Value:
        ring = self.ring
        page = self.advance(ring.tail)
        ring.wait(ring.full, page, ring.tail_parities.get())
        ring.flip(ring.tail_parities, page)
        if self.joint:
            slot, parity = ring.queue.advance()
            self.builder.emit(ops.MbarrierWait(ring.at(ring.joined, slot), parity))
        return page

    def oldest(self) -> Value:
        return self.place(self.ring.freed.get())

    def release(self, when: Value | None) -> None:
        b, ring = self.builder, self.ring
        finish_reading(b)
        page, mask = self.oldest(), b.all_of([b.equal(b.lane, 0), when])
        b.emit(ops.MbarrierArrive(ring.at(ring.empty, page), 0, mask))
        after = b.add(page, self.pages)
        ring.freed.set(b.select(when, after, ring.freed.get()) if when else after)

    def drain(self) -> None:
        raise AssertionError("no other block signals a ring")
