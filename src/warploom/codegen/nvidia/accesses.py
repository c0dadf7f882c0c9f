"""Loads and stores. LLVM's own serve where there is no mask; the rest are predicated PTX."""

from __future__ import annotations

from collections.abc import Sequence

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import Operand, bits_of
from warploom.codegen.memory import Address, Transfer, shared_address
from warploom.codegen.nvidia.inline import Inline, listed
from warploom.codegen.nvidia.threads import remote_address
from warploom.codegen.registers import Register, known
from warploom.ir import ops

RULES = Rules()


def _suffix(words: Sequence[str]) -> str:
    vector = f"v{len(words)}." if len(words) > 1 else ""
    return f"{vector}b{bits_of(words[0])}"


@RULES.of(ops.LoadGlobal)
def _load_global(emitter: Emitter, op: ops.LoadGlobal) -> None:
    transfer = Transfer(emitter, op.result.tile, op.vector)
    addresses, masks = transfer.addresses(op.tensor, op.offset), transfer.masks(op.mask)
    fills = transfer.fills(op)
    opcode = f"ld.global{'.nc' if op.constant else ''}.{_suffix(transfer.words)}"
    loaded = []
    for address, mask, fill in zip(addresses, masks, fills, strict=True):
        if mask is None or known(mask):
            loaded.append(transfer.load(address, op.constant))
        else:
            ptx = Inline(emitter.code, tied=fill)
            text = f"{ptx.guard(mask)}{opcode} {listed(ptx.outputs)}, {ptx.at(address)};"
            loaded.append(ptx.emit(text))
    transfer.define(op.result, loaded)


@RULES.of(ops.StoreGlobal)
def _store_global(emitter: Emitter, op: ops.StoreGlobal) -> None:
    transfer = Transfer(emitter, op.value.tile, op.vector)
    addresses, masks = transfer.addresses(op.tensor, op.offset), transfer.masks(op.mask)
    for address, mask, words in zip(addresses, masks, transfer.data(op.value), strict=True):
        _store(transfer, "global", address, mask, words)


@RULES.of(ops.StoreShared)
def _store_shared(emitter: Emitter, op: ops.StoreShared) -> None:
    transfer = Transfer(emitter, op.value.tile, op.vector)
    shares = transfer.controls(op.address), transfer.masks(op.mask), transfer.data(op.value)
    for address, mask, words in zip(*shares, strict=True):
        if op.block and op.mbarrier:
            places = address, emitter.scalar(op.mbarrier)
            remote, signal = (remote_address(emitter, place, op.block) for place in places)
            ptx = Inline(emitter.code)
            data = ptx.words(words)
            opcode = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
            operands = f"{ptx.at(remote)}, {data}, {ptx.at(signal)}"
            ptx.emit(f"{ptx.guard(mask)}{opcode}.{_suffix(transfer.words)} {operands};")
        elif op.block:
            remote = remote_address(emitter, address, op.block)
            _store(transfer, "shared::cluster", remote, mask, words)
        else:
            _store(transfer, "shared", shared_address(emitter.code, address), mask, words)


def _store(
    transfer: Transfer, space: str, address: Address, mask: Register | None, words: list[Operand]
) -> None:
    if (mask is None or known(mask)) and space != "shared::cluster":
        transfer.store(address, words)
        return
    ptx = Inline(transfer.emitter.code)
    data = ptx.words(words)
    ptx.emit(f"{ptx.guard(mask)}st.{space}.{_suffix(transfer.words)} {ptx.at(address)}, {data};")
