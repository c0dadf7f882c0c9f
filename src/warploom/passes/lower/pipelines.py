"""Pipelines, as cursors in registers plus mbarriers or groups of `cp.async`."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from warploom.ir import Handle, Tile, Value, ops
from warploom.ir.dtypes import int32
from warploom.passes.analysis.buffers import pipeline_of
from warploom.passes.analysis.dots import is_wgmma
from warploom.passes.layout.allocate_shared import CURSOR_BYTES, MBARRIER_BYTES
from warploom.passes.lower.threads import Threads


def read_by_threads(launch: ops.Launch) -> set[ops.Pipeline]:
    """No mbarrier orders such reads before TMA's next write, unless a proxy fence follows."""
    readers = (x for x in launch.body.walk() if isinstance(x, ops.Read | ops.Dot))
    found = (pipeline_of(x) for op in readers if not is_wgmma(op) for x in op.operands)
    return {pipeline for pipeline in found if pipeline}


def finish_reading(b: Threads) -> None:
    """Let one lane release a slot that all lanes have read."""
    body = b.launch.body
    if body.find(ops.Read) or not all(map(is_wgmma, body.find(ops.Dot))):
        b.emit(ops.Barrier("warp"))


class Cursor:
    """A slot's number, and a parity that flips each time round."""

    def __init__(self, b: Threads, slots: int, hint: str, parity: int = 0) -> None:
        self.builder, self.slots = b, slots
        self.slot = b.named(hint, b.value(ops.Variable(b.number(0)), Handle("variable")))
        self.parity = b.value(ops.Variable(b.number(parity)), Handle("variable"))
        self.parity.hint = f"{hint}_parity"

    def peek(self) -> Value:
        b = self.builder
        return b.value(ops.Get(self.slot), Tile(int32)) if self.slots > 1 else b.number(0)

    def advance(self) -> tuple[Value, Value]:
        """Move on by one, and give the slot and parity from before."""
        b, slot = self.builder, self.peek()
        parity = b.value(ops.Get(self.parity), Tile(int32))
        wraps = b.equal(slot, self.slots - 1)
        b.emit(ops.Set(self.slot, b.select(wraps, 0, b.add(slot, 1))))
        b.emit(ops.Set(self.parity, b.apply("xor", parity, b.cast(wraps, int32))))
        return slot, parity


class CopyPipeline:
    """A slot is free once all threads have passed the barrier after it, so `release` is nothing."""

    def __init__(self, b: Threads, op: ops.Pipeline) -> None:
        self.builder, self.slots = b, op.slots
        self.head, self.tail = Cursor(b, op.slots, "head"), Cursor(b, op.slots, "tail")

    def acquire(self, size: int) -> Value:
        return self.head.advance()[0]

    def commit(self) -> None:
        self.builder.emit(ops.CommitGroup("copy"))

    def wait(self) -> Value:
        b = self.builder
        b.emit(ops.WaitGroup("copy", self.slots - 2))
        if any(map(is_wgmma, b.launch.body.walk())):
            b.emit(ops.Fence("proxy"))
        b.block_barrier()
        return self.tail.advance()[0]

    def release(self, when: Value | None) -> None:
        pass

    def drain(self) -> None:
        self.builder.emit(ops.WaitGroup("copy", 0))


class MbarrierPipeline:
    """Each slot has a `full` mbarrier for its consumer, and an `empty` one for its producer."""

    def __init__(self, b: Threads, op: ops.Pipeline, producers: int, consumers: int) -> None:
        self.builder, self.slots = b, op.slots
        self.full = b.named("full", b.address_of(op))
        self.empty = b.named("empty", b.add(self.full, op.slots * MBARRIER_BYTES))
        # Waiting for parity 1 of a fresh mbarrier passes at once: all slots start empty.
        self.head = Cursor(b, op.slots, "head", parity=1)
        self.tail, self.freed = Cursor(b, op.slots, "tail"), Cursor(b, op.slots, "freed")
        self.filling = self.full
        """The `full` mbarrier of the slot last acquired."""
        with b.when(b.equal(b.thread, 0)):
            for slot in map(b.number, range(op.slots)):
                b.emit(ops.MbarrierInit(self.at(self.full, slot), producers))
                b.emit(ops.MbarrierInit(self.at(self.empty, slot), consumers))

    def at(self, mbarriers: Value, slot: Value) -> Value:
        return self.builder.add(mbarriers, self.builder.mul(slot, MBARRIER_BYTES))

    def producing(self) -> AbstractContextManager[None]:
        """The threads of the producer's role that wait for empty slots."""
        return nullcontext()

    def wait_for_empty(self) -> Value:
        slot, parity = self.head.advance()
        with self.producing():
            self.builder.emit(ops.MbarrierWait(self.at(self.empty, slot), parity))
        return slot

    def acquire(self, size: int) -> Value:
        slot = self.wait_for_empty()
        self.filling = self.at(self.full, slot)
        return slot

    def wait(self) -> Value:
        slot, parity = self.tail.advance()
        self.builder.emit(ops.MbarrierWait(self.at(self.full, slot), parity))
        return slot

    def drain(self) -> None:
        for _ in range(self.slots):
            self.wait_for_empty()


class StorePipeline(MbarrierPipeline):
    """Each computing warp arrives when it has written its part, and the store role when TMA has
    read them all. The proxy fence between the two is the store role's, which has time for it."""

    def __init__(self, b: Threads, op: ops.Pipeline) -> None:
        super().__init__(b, op, producers=b.launch.warps, consumers=1)

    def commit(self) -> None:
        b = self.builder
        b.emit(ops.Barrier("warp"))
        b.emit(ops.MbarrierArrive(self.filling, 0, b.equal(b.lane, 0)))

    def wait(self) -> Value:
        slot = super().wait()
        self.builder.emit(ops.Fence("proxy"))
        return slot

    def release(self, when: Value | None) -> None:
        assert not when, "a store role releases each slot at once"
        self.builder.emit(ops.MbarrierArrive(self.at(self.empty, self.freed.advance()[0])))


class TmaPipeline(MbarrierPipeline):
    """TMA completes a slot's `full` mbarrier, and the computing warps its `empty` one."""

    def __init__(self, b: Threads, op: ops.Pipeline, producers: int = 1) -> None:
        self.sharers = b.launch.cluster if op.multicast else 1
        super().__init__(b, op, producers, consumers=b.launch.warps * self.sharers)
        self.by_hand = False
        """The loader writes the slot last acquired itself, and no TMA will complete it."""
        self.read_by_threads = op in read_by_threads(b.launch)

    def producing(self) -> AbstractContextManager[None]:
        """A thread that takes no part in filling a slot could fall a whole phase behind."""
        return self.builder.tma_thread()

    def acquire(self, size: int) -> Value:
        b = self.builder
        slot, self.by_hand = super().acquire(size), not size
        if size:
            with b.tma_thread():
                if self.read_by_threads:
                    b.emit(ops.Fence("proxy"))
                b.emit(ops.MbarrierArrive(self.filling, size))
        return slot

    def commit(self) -> None:
        if self.by_hand:
            self.builder.emit(ops.MbarrierArrive(self.filling, 0))

    def release(self, when: Value | None) -> None:
        """One lane of each warp tells each block that fills the pipeline."""
        b = self.builder
        finish_reading(b)
        slot, _ = self.freed.advance()
        mask, block = b.all_of([b.less(b.lane, self.sharers), when]), b.lane
        b.emit(
            ops.MbarrierArrive(
                self.at(self.empty, slot), 0, mask, block if self.sharers > 1 else None
            )
        )
        if when:
            b.emit(ops.Set(self.freed.slot, b.select(when, self.freed.peek(), slot)))

    def oldest(self) -> Value:
        return self.freed.peek()

    def hand_over(self, team: Value) -> None:
        """Store the next slot and its parity in shared memory, for that team's `take_over`."""
        b, parity = self.builder, self.builder.value(ops.Get(self.tail.parity), Tile(int32))
        word = b.add(b.mul(self.tail.peek(), 2), parity)
        b.emit(ops.StoreShared(self._word_for(team), word, b.equal(b.thread, 0)))

    def take_over(self, team: Value) -> None:
        b = self.builder
        word = b.value(ops.LoadShared(self._word_for(team)), Tile(int32))
        word = b.shuffle("index", word, b.number(0))  # So that ptxas knows it to be uniform.
        b.emit(ops.Set(self.tail.parity, b.remainder(word, 2)))
        for cursor in (self.tail, self.freed):
            b.emit(ops.Set(cursor.slot, b.quotient(word, 2)))

    def _word_for(self, team: Value) -> Value:
        b = self.builder
        return b.add(b.add(self.empty, self.slots * MBARRIER_BYTES), b.mul(team, CURSOR_BYTES))


class GatherPipeline(TmaPipeline):
    """Each thread of the load role also arrives at `full`, once its `cp.async` have landed."""

    def __init__(self, b: Threads, op: ops.Pipeline) -> None:
        self.with_tma = any(x.bytes for x in b.launch.body.find(ops.Acquire) if x.pipeline.op is op)
        super().__init__(b, op, b.role_warps * b.target.lanes + self.with_tma)

    def acquire(self, size: int) -> Value:
        """Where only another form of the role uses TMA, this one makes up for its arrival."""
        slot = super().acquire(size)
        if self.with_tma and not size:
            with self.builder.tma_thread():
                self.builder.emit(ops.MbarrierArrive(self.filling, 0))
        return slot

    def producing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def commit(self) -> None:
        self.builder.emit(ops.CopyAsyncArrive(self.filling))

    def wait(self) -> Value:
        """`cp.async` writes as ordinary stores do, so wgmma may read only after a proxy fence."""
        slot = super().wait()
        self.builder.emit(ops.Fence("proxy"))
        return slot
