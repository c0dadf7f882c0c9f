"""Loads, stores and atomics, as offsets for each thread's vectors."""

from __future__ import annotations

from contextlib import nullcontext

from warploom.ir import Tile, Value, constant_of, ops
from warploom.ir.aliasing import read_only
from warploom.ir.dtypes import int64
from warploom.passes.lower import shared_memory
from warploom.passes.lower.registers import heads
from warploom.passes.lower.threads import Threads, held


def stride_of(b: Threads, tensor: Value, dimension: int) -> Value:
    if (known := tensor.tensor.strides[dimension].value) is not None:
        return b.constant(known)
    return b.value(ops.Stride(tensor, dimension), Tile(int64))


def offsets(b: Threads, access: ops.Access, tile: Tile, vector: ops.Vector | None) -> Value:
    """One base for the thread, plus terms that vary by register, with the constant ones last.

    In that order, the constants fold into the instructions.
    """
    base, gathered = b.constant(0), []
    moves: dict[str, Value] = {}
    for dimension, (origin, steps) in enumerate(access.indices):
        stride = stride_of(b, access.tensor, dimension)
        term = b.mul(heads(b, b.get(origin), vector), stride)
        if term.axes:
            gathered.append(term)
        else:
            base = b.add(base, term)
        for axis, step in steps:
            moves[axis] = b.add(moves.get(axis) or b.constant(0), b.mul(stride, step))
    for axis, move in moves.items():
        base = b.add(base, b.mul(b.cast(b.origin(tile.layout, axis), int64), move))
    for term in gathered:
        base = b.add(base, term)
    for axis in sorted(moves, key=lambda axis: constant_of(moves[axis]) is not None):
        base = b.add(base, b.mul(b.offsets(tile, axis, int64, vector), moves[axis]))
    return base


def mask_of(b: Threads, mask: Value | None, vector: ops.Vector | None) -> Value | None:
    return heads(b, b.get(mask), vector) if mask and not constant_of(mask) else None


def load(b: Threads, op: ops.Load) -> Value:
    # A kernel that starts early lives while the one before it writes, and ptxas may move a load of
    # constant memory ahead of the wait for that one.
    constant = not b.target.early_launch and read_only(op.tensor, b.written)
    offset, mask = offsets(b, op, op.tile, op.vector), mask_of(b, op.mask, op.vector)
    fill = b.get(op.fill) if op.fill and mask else None
    return b.value(
        ops.LoadGlobal(op.tensor, offset, mask, fill, op.vector, constant),
        held(op.tile),
    )


def store(b: Threads, op: ops.Store) -> None:
    mask = b.all_of([mask_of(b, op.mask, op.vector), b.owner(op.tile.layout, in_cluster=True)])
    offset = offsets(b, op, op.tile, op.vector)
    b.emit(ops.StoreGlobal(op.tensor, offset, b.get(op.value), mask, op.vector))


def atomic(b: Threads, op: ops.Atomic) -> Value:
    mask = b.all_of([mask_of(b, op.mask, op.vector), b.owner(op.tile.layout, in_cluster=True)])
    value, expected = (operand and b.get(operand) for operand in (op.value, op.expected))
    place = op.tensor, offsets(b, op, op.tile, op.vector)
    update = ops.AtomicGlobal(*place, op.function, value, expected, mask, op.order, op.vector)
    return tell_all(b, op.scratch, op.tile, b.value(update, held(op.tile)))


def tell_all(b: Threads, scratch: Value | None, tile: Tile, value: Value) -> Value:
    """Pass each element from the thread that owns it to those that hold copies, if any do."""
    if not scratch:
        return value
    buffer = shared_memory.buffer(b, scratch)
    shared_memory.write(b, buffer, tile, value)
    b.block_barrier()
    return shared_memory.read(b, buffer, tile)


def copy_async(b: Threads, op: ops.CopyIn) -> None:
    assert op.mask
    tile, target = op.mask.tile.astype(op.tile.dtype), shared_memory.buffer(b, op.buffer)
    size = tile.dtype.bytes * (op.vector[1] if op.vector else 1)
    address, offset = (
        shared_memory.addresses(b, target, tile, op.vector),
        offsets(b, op, tile, op.vector),
    )
    # A masked copy still writes, so threads that hold only copies must skip it.
    with b.when(owner) if (owner := b.owner(tile.layout)) else nullcontext():
        b.emit(ops.CopyAsync(address, op.tensor, offset, size, mask_of(b, op.mask, op.vector)))
