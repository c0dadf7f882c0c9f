"""Grid barriers, polls and the tile counter, as one thread's atomics."""

from __future__ import annotations

from warploom.ir import Block, Tile, Value, ops
from warploom.ir.dtypes import bool_, int32, uint32
from warploom.passes.lower.global_memory import mask_of, offsets, tell_all
from warploom.passes.lower.threads import Threads, held

_TOP_BIT = 1 << 31
_WORD = Tile(uint32)


def barrier(b: Threads, op: ops.GridBarrier) -> None:
    """The blocks' additions come to 2³¹, so the last flips the top bit and clears the others."""
    b.block_barrier()
    with b.when(b.equal(b.thread, 0)):
        word = op.arrivals, b.constant(0)
        rest = b.sub(_TOP_BIT + 1, b.cast(op.count, uint32))
        share = b.select(b.equal(b.launch.body.arguments[0], 0), rest, 1)
        before = b.value(ops.AtomicGlobal(*word, "add", share, order="acq_rel"), _WORD)
        # Polls delay other blocks' additions, so the first waits for the answer, and all pause.
        with b.inside(Block((Value(_WORD),))) as test:
            test.yields = (b.less(b.apply("xor", before, test.arguments[0]), _TOP_BIT),)
        with b.inside(Block((Value(_WORD),))) as poll:
            b.emit(ops.Pause())
            poll.yields = (b.value(ops.AtomicGlobal(*word, "load", order="acquire"), _WORD),)
        b.emit(ops.While((b.add(before, share),), test, poll), _WORD)
    b.block_barrier()


def poll(b: Threads, op: ops.Poll) -> Value:
    mask, kind = mask_of(b, op.mask, None), held(op.tile)

    def load() -> Value:
        place = op.tensor, offsets(b, op, op.tile, None)
        return b.value(ops.AtomicGlobal(*place, "load", mask=mask), kind)

    if not op.value or not op.expected:
        return load()
    with b.inside(Block((Value(kind),))) as test:
        stamps = b.cast(b.apply("shr", test.arguments[0], 32), uint32)
        stale = b.all_of([mask, b.apply("ne", stamps, b.get(op.expected))])
        assert stale
        count = b.cast(stale, int32)
        for axis in kind.sizes:
            count = b.reduce("max", count, axis)
        test.yields = (b.cast(count, bool_),)
    with b.inside(Block((Value(kind),))) as again:
        again.yields = (load(),)
    return b.value(ops.While((b.get(op.value),), test, again), kind)


def claim_tile(b: Threads, op: ops.ClaimTile) -> Value:
    word, owner = (op.tile_counter, b.constant(0)), b.owner(None)
    number = b.value(ops.AtomicGlobal(*word, "add", b.constant(1, uint32), mask=owner), _WORD)
    last = b.all_of([owner, b.equal(b.add(number, 1), b.get(op.count))])
    b.value(ops.AtomicGlobal(*word, "store", b.constant(0, uint32), mask=last), _WORD)
    return tell_all(b, op.scratch, _WORD, number)
