"""Asynchronous copies: `cp.async` and TMA, and the groups that they finish in."""

from __future__ import annotations

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import integer
from warploom.codegen.memory import global_address, shared_address
from warploom.codegen.nvidia.inline import Inline
from warploom.codegen.nvidia.threads import local_address
from warploom.codegen.registers import read
from warploom.ir import ops

RULES = Rules()

_COMMITS = {
    "copy": "cp.async.commit_group;",
    "bulk": "cp.async.bulk.commit_group;",
    "matrix": "wgmma.commit_group.sync.aligned;",
}
_WAITS = {"copy": "cp.async.wait_group", "bulk": "cp.async.bulk.wait_group.read"}


@RULES.of(ops.CommitGroup)
def _commit_group(emitter: Emitter, op: ops.CommitGroup) -> None:
    Inline(emitter.code).emit(_COMMITS[op.queue])


@RULES.of(ops.WaitGroup)
def _wait_group(emitter: Emitter, op: ops.WaitGroup) -> None:
    opcode = _WAITS[op.queue].removesuffix(".read" * op.written)
    Inline(emitter.code).emit(f"{opcode} {op.pending};")


@RULES.of(ops.CopyAsync)
def _copy_async(emitter: Emitter, op: ops.CopyAsync) -> None:
    code = emitter.code
    axes = sorted({axis for value in op.operands for axis in value.axes})
    addresses, offsets = emitter.spread(op.address, axes), emitter.spread(op.offset, axes)
    masks = emitter.spread(op.mask, axes).flat if op.mask else [None] * addresses.size
    cache = "cg" if op.bytes == 16 else "ca"  # Only 16 bytes may bypass L1.
    for address, offset, mask in zip(addresses.flat, offsets.flat, masks, strict=True):
        ptx = Inline(code)
        operands = [
            ptx.at(shared_address(code, address)),
            ptx.at(global_address(emitter, op.tensor, offset)),
            str(op.bytes),
        ]
        if mask:
            operands.append(ptx.use(code.select(read(code, mask), integer(op.bytes), integer(0))))
        ptx.emit(f"cp.async.{cache}.shared.global {', '.join(operands)};")


@RULES.of(ops.CopyAsyncArrive)
def _copy_async_arrive(emitter: Emitter, op: ops.CopyAsyncArrive) -> None:
    ptx = Inline(emitter.code)
    barrier = ptx.at(local_address(emitter, op.address))
    ptx.emit(f"cp.async.mbarrier.arrive.noinc.shared::cta.b64 {barrier};")


@RULES.of(ops.PrefetchMap)
def _prefetch_map(emitter: Emitter, op: ops.PrefetchMap) -> None:
    ptx = Inline(emitter.code)
    ptx.emit(f"prefetch.tensormap [{ptx.use(emitter.pointers[op.map])}];")


def _box(emitter: Emitter, ptx: Inline, op: ops.TmaLoad | ops.TmaStore) -> str:
    corner = ptx.vector(map(emitter.scalar, op.coordinates))
    return f"[{ptx.use(emitter.pointers[op.map])}, {corner}]"


@RULES.of(ops.PrefetchGlobal)
def _prefetch_global(emitter: Emitter, op: ops.PrefetchGlobal) -> None:
    axes = sorted({axis for value in op.operands for axis in value.axes})
    offsets = emitter.spread(op.offset, axes)
    masks = emitter.spread(op.mask, axes).flat if op.mask else [None] * offsets.size
    for offset, mask in zip(offsets.flat, masks, strict=True):
        ptx, address = Inline(emitter.code), global_address(emitter, op.tensor, offset)
        ptx.emit(f"{ptx.guard(mask)}prefetch.global.L2 {ptx.at(address)};")


@RULES.of(ops.TmaLoad)
def _tma_load(emitter: Emitter, op: ops.TmaLoad) -> None:
    ptx = Inline(emitter.code)
    opcode = f"cp.async.bulk.tensor.{len(op.coordinates)}d.shared::cluster.global"
    opcode += ".im2col" * bool(op.offsets) + ".mbarrier::complete_tx::bytes"
    buffer, barrier = (ptx.at(local_address(emitter, x)) for x in (op.address, op.mbarrier))
    operands = [buffer, _box(emitter, ptx, op), barrier]
    if op.offsets:
        operands.append(ptx.vector(map(emitter.scalar, op.offsets)))
    if op.multicast:
        opcode += ".multicast::cluster"
        operands.append(ptx.use(integer(op.multicast, "i16")))
    ptx.emit(f"{opcode} {', '.join(operands)};")


@RULES.of(ops.TmaStore)
def _tma_store(emitter: Emitter, op: ops.TmaStore) -> None:
    ptx = Inline(emitter.code)
    opcode = f"cp{'.reduce' * op.add}.async.bulk.tensor.{len(op.coordinates)}d.global.shared::cta"
    opcode += f"{'.add' * op.add}.bulk_group"
    ptx.emit(f"{opcode} {_box(emitter, ptx, op)}, {ptx.at(local_address(emitter, op.address))};")
