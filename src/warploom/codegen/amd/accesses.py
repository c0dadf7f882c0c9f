"""Loads, stores and atomics. A mask becomes a branch, which the chip takes by idling lanes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from warploom.codegen.casts import HALVES
from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import Function, Operand, Words, zero
from warploom.codegen.memory import (
    ON_BOOLS,
    Address,
    Transfer,
    global_address,
    shared_address,
    stored_type,
)
from warploom.codegen.registers import Register, known, read
from warploom.errors import IRError
from warploom.ir import DType, ops

RULES = Rules()

_ORDERS = {"relaxed": "monotonic"}
_ONE_WAY_ORDERS = {
    "load": {"release": "relaxed", "acq_rel": "acquire"},
    "store": {"acquire": "relaxed", "acq_rel": "release"},
}
"""A load cannot release, and a store cannot acquire."""
_OPERATIONS = {"exchange": "xchg", "cas": "cmpxchg"}
_ON_FLOATS = {"add": "fadd", "max": "fmaximum", "min": "fminimum"}
_ON_UNSIGNED = {"max": "umax", "min": "umin"}


def _masked(
    code: Function,
    masks: Sequence[Register | None],
    access: Callable[[int], Words],
    fills: Sequence[Words],
) -> list[Words]:
    """The words from each access by its number, or its fill. Equal masks share one branch."""

    def joined(words_of: Callable[[int], Words], numbers: list[int]) -> Words:
        return [word for number in numbers for word in words_of(number)]

    groups = defaultdict(list)
    for number, mask in enumerate(masks):
        groups[mask].append(number)
    results = list(fills)
    for mask, numbers in groups.items():
        then, otherwise = (partial(joined, each, numbers) for each in (access, fills.__getitem__))
        if mask is None or known(mask):
            words = iter(then())
        else:
            words = iter(code.choose(read(code, mask), then, otherwise))
        for number in numbers:
            results[number] = [next(words) for _ in fills[number]]
    return results


@RULES.of(ops.LoadGlobal)
def _load_global(emitter: Emitter, op: ops.LoadGlobal) -> None:
    transfer = Transfer(emitter, op.result.tile, op.vector)
    addresses = [global_address(emitter, op.tensor, x) for x in transfer.controls(op.offset)]

    def load(number: int) -> Words:
        return transfer.load(addresses[number])

    loaded = _masked(emitter.code, transfer.masks(op.mask), load, transfer.fills(op))
    transfer.define(op.result, loaded)


@RULES.of(ops.StoreGlobal)
def _store_global(emitter: Emitter, op: ops.StoreGlobal) -> None:
    transfer = Transfer(emitter, op.value.tile, op.vector)
    addresses = [global_address(emitter, op.tensor, x) for x in transfer.controls(op.offset)]
    _store(transfer, op, addresses)


@RULES.of(ops.StoreShared)
def _store_shared(emitter: Emitter, op: ops.StoreShared) -> None:
    if op.block:
        message = f"a block of {emitter.target.name} cannot write to another's shared memory"
        raise IRError(message, op.location)
    transfer = Transfer(emitter, op.value.tile, op.vector)
    _store(transfer, op, [shared_address(emitter.code, x) for x in transfer.controls(op.address)])


def _store(
    transfer: Transfer, op: ops.StoreGlobal | ops.StoreShared, addresses: list[Address]
) -> None:
    data = transfer.data(op.value)

    def store(number: int) -> Words:
        transfer.store(addresses[number], data[number])
        return []

    _masked(transfer.emitter.code, transfer.masks(op.mask), store, [[]] * len(data))


@RULES.of(ops.AtomicGlobal)
def _atomic(emitter: Emitter, op: ops.AtomicGlobal) -> None:
    """LLVM itself loops on compare-and-swap where the chip has no instruction."""
    code, dtype = emitter.code, op.tensor.dtype
    transfer = Transfer(emitter, op.result.tile, None)
    addresses = [global_address(emitter, op.tensor, x) for x in transfer.controls(op.offset)]
    data = [transfer.data(value) for value in (op.expected, op.value) if value]
    (operation, type_), stored = _operation(op.function, dtype), stored_type(dtype)
    order = _ONE_WAY_ORDERS.get(op.function, {}).get(op.order, op.order)

    def update(number: int) -> list[Operand]:
        pointer = addresses[number].pointer(code)
        operands = [code.convert("bitcast", words[number][0], type_) for words in data]
        old = code.atomic(operation, type_, pointer, operands, "agent", _ORDERS.get(order, order))
        return [code.convert("bitcast", old, stored)]

    nothing = [[zero(stored)]] * len(addresses)
    transfer.define(op.result, _masked(code, transfer.masks(op.mask), update, nothing))


@RULES.of(ops.AtomicShared)
def _atomic_shared(emitter: Emitter, op: ops.AtomicShared) -> None:
    code, transfer = emitter.code, Transfer(emitter, op.value.tile, None)
    operation, type_ = _operation(op.combiner, op.value.dtype)
    for address, words in zip(transfer.controls(op.address), transfer.data(op.value), strict=True):
        pointer = shared_address(code, address).pointer(code)
        operands = [code.convert("bitcast", word, type_) for word in words]
        code.atomic(operation, type_, pointer, operands, "workgroup", "monotonic")


def _operation(function: str, dtype: DType) -> tuple[str, str]:
    """LLVM's name for an atomic function, and the type that it works on."""
    if dtype.is_float and function in _ON_FLOATS:
        return _ON_FLOATS[function], HALVES.get(dtype, stored_type(dtype))
    names = _OPERATIONS | {"bool": ON_BOOLS, "uint": _ON_UNSIGNED}.get(dtype.kind, {})
    return names.get(function, function), f"i{dtype.bits}"
