"""The thread level's loads, stores, atomics and `cp.async`."""

from __future__ import annotations

import numpy as np

from warploom.emulator import races
from warploom.emulator.clocks import Agent
from warploom.emulator.interpreter import Fault, handles
from warploom.emulator.machine import Warpgroup
from warploom.emulator.tensors import Memory
from warploom.emulator.values import scalar
from warploom.ir import Tile, Value, ops
from warploom.ir.arithmetic import Array


class _Instructions:
    """The instructions that move a tile: one for each thread and each vector of its registers."""

    def __init__(
        self, frame: Warpgroup, tile: Tile, vector: ops.Vector | None, mask: Value | None
    ) -> None:
        self.frame, self.axes = frame, tile.axes
        self.registers = (len(frame.threads), *tile.shape)
        shape, self.dimension, self.width = list(self.registers), 0, 1
        if vector:
            self.dimension, self.width = 1 + list(tile.sizes).index(vector[0]), vector[1]
            shape[self.dimension] //= self.width
        self.bytes = self.width * tile.dtype.bytes
        self.live = np.ones(shape, bool)
        if frame.active is not None:
            self.live[~frame.active] = False
        if mask:
            self.live &= frame.aligned(mask, tile.axes)

    def operand(self, value: Value) -> Array:
        """An operand of each live instruction."""
        return self._chosen(self.frame.aligned(value, self.axes))

    def threads(self) -> Array:
        """The thread of each live instruction."""
        return self._chosen(self.frame.threads.reshape(-1, *[1] * len(self.axes)))

    def _chosen(self, array: Array) -> Array:
        whole = np.empty(self.live.shape, array.dtype)
        whole[...] = array
        return whole[self.live]

    def _vectors(self, registers: Array) -> Array:
        """A view of a tile's registers with each instruction's along the last dimension."""
        shape, after = self.live.shape, self.dimension + 1
        vectors = registers.reshape(*shape[:after], self.width, *shape[after:])
        return vectors.transpose(*range(after), *range(after + 1, vectors.ndim), after)

    def sent(self, value: Value) -> Array:
        """The vector that each live instruction stores."""
        registers = np.broadcast_to(self.frame.aligned(value, self.axes), self.registers)
        return self._vectors(registers)[self.live]

    def receive(self, vectors: Array, fill: Value | None = None) -> None:
        """Make the op's result from the vector that each live instruction loads."""
        registers = np.zeros(self.registers, vectors.dtype)
        if fill:
            registers[...] = self.frame.aligned(fill, self.axes)
        self._vectors(registers)[self.live] = vectors.reshape(-1, self.width)
        self.frame.give(registers)


def _elements(memory: Memory, starts: Array, width: int, verb: str) -> Array:
    """The offsets of the elements of vectors, which must be inside the tensor and aligned."""
    offsets: Array = starts[:, None] + np.arange(width)
    memory.check_inside(offsets, verb)
    memory.check_aligned(starts, width * memory.dtype.bytes)
    return offsets


@handles(ops.BaseAddress)
def _base_address(frame: Warpgroup, op: ops.BaseAddress) -> None:
    frame.give(scalar(frame.values[op.tensor].address, op.result))


@handles(ops.Repack)
def _repack(frame: Warpgroup, op: ops.Repack) -> None:
    registers, kind = np.ascontiguousarray(frame[op.tile]), op.result.tile
    rows = registers.reshape(len(registers), -1).view(kind.dtype.numpy)
    frame.give(rows.reshape(len(rows), *kind.shape))


@handles(ops.PrefetchGlobal)
def _prefetch_global(frame: Warpgroup, op: ops.PrefetchGlobal) -> None:
    """It changes nothing, but one outside its tensor shows a wrong address or a lost mask."""
    axes = sorted({axis for value in op.operands for axis in value.axes})
    instructions = _Instructions(frame, Tile.of(op.offset.dtype, axes), None, op.mask)
    frame.values[op.tensor].check_inside(instructions.operand(op.offset), "prefetches")


@handles(ops.LoadGlobal)
def _load_global(frame: Warpgroup, op: ops.LoadGlobal) -> None:
    memory, moves = (
        frame.values[op.tensor],
        _Instructions(frame, op.result.tile, op.vector, op.mask),
    )
    offsets = _elements(memory, moves.operand(op.offset), moves.width, "reads")
    moves.receive(memory.read(offsets), op.fill)
    if detector := races.watching(frame, memory):
        detector.load(op, memory, offsets, moves.threads())


@handles(ops.StoreGlobal)
def _store_global(frame: Warpgroup, op: ops.StoreGlobal) -> None:
    memory, moves = frame.values[op.tensor], _Instructions(frame, op.value.tile, op.vector, op.mask)
    offsets = _elements(memory, moves.operand(op.offset), moves.width, "writes")
    races.store(frame, memory, offsets, moves.sent(op.value), moves.threads())


@handles(ops.AtomicGlobal)
def _atomic_global(frame: Warpgroup, op: ops.AtomicGlobal) -> None:
    memory = frame.values[op.tensor]
    moves = _Instructions(frame, op.result.tile, op.vector, op.mask)
    offsets = _elements(memory, moves.operand(op.offset), moves.width, "updates")
    operands = [moves.sent(value).ravel() for value in (op.value, op.expected) if value]
    old, changed = memory.update(op.function, offsets.ravel(), *operands)
    moves.receive(old)
    if detector := races.watching(frame, memory):
        detector.atomic(op, op.function, op.order, memory, offsets, moves.threads(), changed)


@handles(ops.LoadShared)
def _load_shared(frame: Warpgroup, op: ops.LoadShared) -> None:
    moves = _Instructions(frame, op.result.tile, op.vector, None)
    access = frame.access(moves.operand(op.address), moves.bytes, moves.threads())
    moves.receive(frame.block.shared.read(access).view(op.result.dtype.numpy))


@handles(ops.StoreShared)
def _store_shared(frame: Warpgroup, op: ops.StoreShared) -> None:
    moves = _Instructions(frame, op.value.tile, op.vector, op.mask)
    addresses, threads, vectors = moves.operand(op.address), moves.threads(), moves.sent(op.value)
    if not op.block:
        frame.block.shared.write(frame.access(addresses, moves.bytes, threads), vectors)
        return
    ranks, warps = moves.operand(op.block), threads // frame.run.lanes
    for rank, warp in sorted(set(zip(ranks.tolist(), warps.tolist(), strict=True))):
        block, chosen = frame.peer(rank, warp), (ranks == rank) & (warps == warp)
        access = frame.access(addresses[chosen], moves.bytes, threads[chosen])
        if op.mbarrier:
            signal = int(moves.operand(op.mbarrier)[chosen][0])
            mbarrier = block.mbarrier(signal, int(access.threads[0]))
            block.shared.write(access._replace(actors=mbarrier.actor), vectors[chosen])
            frame.visit(block, mbarrier.actor, access.stamp)
            mbarrier.deliver(frame.clocks.publish(warp), len(access.addresses) * moves.bytes)
        else:
            block.shared.write(access, vectors[chosen])
            frame.visit(block, warp, access.stamp)


@handles(ops.AtomicShared)
def _atomic_shared(frame: Warpgroup, op: ops.AtomicShared) -> None:
    moves = _Instructions(frame, op.value.tile, None, None)
    access = frame.access(moves.operand(op.address), moves.bytes, moves.threads())
    frame.block.shared.update(access, op.combiner, moves.operand(op.value))


@handles(ops.CopyAsync)
def _copy_async(frame: Warpgroup, op: ops.CopyAsync) -> None:
    if op.bytes not in (4, 8, 16):
        raise Fault(f"cp.async copies 4, 8 or 16 bytes, not {op.bytes}")
    memory, moves = frame.values[op.tensor], _Instructions(frame, op.address.tile, None, None)
    starts, width = moves.operand(op.offset), op.bytes // op.tensor.dtype.bytes
    wanted = moves.operand(op.mask) if op.mask else slice(None)
    vectors = np.zeros((len(starts), width), op.tensor.dtype.numpy)
    offsets, threads = _elements(memory, starts[wanted], width, "reads"), moves.threads()
    vectors[wanted] = memory.read(offsets)
    if detector := races.watching(frame, memory):
        detector.load(op, memory, offsets, threads[wanted], frame.clocks.copies(0))
    access = frame.access(moves.operand(op.address), op.bytes, threads, Agent.COPY)
    frame.block.shared.write(access, vectors)
