"""Ops that compute on a thread's own registers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate
from math import prod

import numpy as np
from numpy.typing import NDArray

from warploom.codegen import casts, fields, floats, integers, unpacking
from warploom.codegen.conversions import convert
from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import Function, Operand, llvm_type
from warploom.codegen.registers import Register, Registers, constant, each, known, pack, read
from warploom.errors import IRError
from warploom.ir import DType, Op, arithmetic, constant_of, ops
from warploom.ir.dtypes import float32
from warploom.ir.layout import expand

RULES = Rules()

CHAINS = 4
"""The partial results that a reduction keeps, so that no step waits for the one before."""


def compute(emitter: Emitter, op: Op, function: str, dtype: DType, *tiles: Registers) -> Registers:
    """An arithmetic function of tiles of `dtype`, on behalf of `op`."""
    code = emitter.code

    def of_floats(*registers: Register) -> Register:
        operands = [read(code, register) for register in registers]
        if result := floats.apply(code, function, emitter.backend.approximations, *operands):
            return result
        message = f"there is no instruction for `{function}` of {dtype}"
        raise IRError(message, op.location, hint="run the expand-math pass first")

    of_integers = partial(integers.apply, code, function, dtype.kind == "int")
    return each(of_floats if dtype.is_float else of_integers, *tiles)


@RULES.of(ops.Constant)
def _constant(emitter: Emitter, op: ops.Constant) -> None:
    emitter.define(op.result, [constant(op.value, op.result.dtype)])


@RULES.of(ops.Iota)
def _iota(emitter: Emitter, op: ops.Iota) -> None:
    numbers = expand(op.pattern or ((op.result.tile.elements, 1),)).tolist()
    emitter.define(op.result, [constant(number, op.result.dtype) for number in numbers])


@RULES.of(ops.Broadcast)
def _broadcast(emitter: Emitter, op: ops.Broadcast) -> None:
    emitter.define(op.result, emitter.spread(op.tile, op.result.axes))


@RULES.of(ops.Pick)
def _pick(emitter: Emitter, op: ops.Pick) -> None:
    row = np.concatenate([emitter.tile(source).ravel() for source in op.sources])
    emitter.define(op.result, row[op.numbers].reshape(op.result.tile.shape))


@RULES.of(ops.Apply)
def _apply(emitter: Emitter, op: ops.Apply) -> None:
    code, result = emitter.code, op.result
    source, dtype = op.arguments[-1].dtype, result.dtype
    if not dtype.is_narrow and (numbers := _folded(emitter, op)) is not None:
        emitter.define(result, [constant(number, dtype) for number in numbers])
        return

    tiles = [emitter.spread(value, result.axes) for value in op.arguments]
    if op.function == "select" and all(known(x) is not None for x in tiles[0].flat):
        emitter.define(result, each(lambda condition, a, b: a if known(condition) else b, *tiles))
    elif op.function == "select":
        groups = [tile.ravel()[emitter.pairs.groups(result)].tolist() for tile in tiles]
        emitter.define_words([result], map(partial(_select, code), *groups))
    elif op.function in casts.PAIRED and dtype in emitter.target.paired_floats:
        groups = [tile.ravel()[emitter.pairs.groups(result)].tolist() for tile in tiles]
        emitter.define_words([result], map(partial(_paired, emitter, op), *groups))
    elif dtype == float32 and (moved := _moved(emitter, op, tiles[0].ravel().tolist())):
        emitter.define(result, [unpacking.to_float32(emitter, field) for field in moved])
    elif op.function == "cast":
        emitter.define(result, convert(emitter, op.arguments[0], result))
    elif op.function == "bitcast":
        emitter.define(result, each(partial(_bitcast, code, llvm_type(dtype)), *tiles))
    else:
        emitter.define(result, compute(emitter, op, op.function, source, *tiles))
    keeps_bits = dtype.is_integer or (dtype.is_narrow and op.function == "bitcast")
    if op.function in fields.FOLLOWED and source.is_integer and keeps_bits and emitter.unpacks:
        for *operands, made in np.broadcast(*tiles, emitter.tile(result)):
            emitter.fields.follow(op.function, source, operands, dtype, made)


def _folded(emitter: Emitter, op: ops.Apply) -> list[arithmetic.Number] | None:
    """The result, if the operands are integer constants, as an iota's registers are."""
    arrays = []
    for value in op.arguments:
        if value.dtype.is_float or any(known(x) is None for x in emitter.tile(value).flat):
            return None
        numbers = np.array([known(x) for x in emitter.spread(value, op.result.axes).flat], np.int64)
        arrays.append(numbers.astype(value.dtype.numpy))
    return list(arithmetic.apply(op.function, arrays, op.result.dtype).tolist())


def _select(
    code: Function, conditions: Sequence[Register], a: Sequence[Register], b: Sequence[Register]
) -> Operand:
    """A choice for each register of one word, made at once if their conditions are the same."""
    if len(set(conditions)) == 1:
        return code.select(read(code, conditions[0]), pack(code, a), pack(code, b))
    choices = zip(conditions, a, b, strict=True)
    return pack(code, [code.select(*(read(code, x) for x in choice)) for choice in choices])


def _paired(
    emitter: Emitter, op: ops.Apply, a: Sequence[Register], b: Sequence[Register]
) -> Operand:
    """Arithmetic on one word."""
    code, dtype = emitter.code, op.result.dtype
    if len(moved := _moved(emitter, op, a)) == 2 and unpacking.are_exact(moved, dtype):
        return unpacking.from_integers(emitter, moved, dtype)
    return casts.paired(code, op.function, dtype, pack(code, a), pack(code, b))


def _moved(emitter: Emitter, op: ops.Apply, registers: Sequence[Register]) -> list[fields.Field]:
    """The results, if the op adds a whole number to integers that were just unpacked."""
    number = constant_of(op.arguments[1]) if op.function in ("add", "sub") else None
    if not number or not float(number).is_integer():
        return []
    change = int(number if op.function == "add" else -number)
    found = (emitter.fields.get(x, op.result.dtype) for x in registers)
    moved = [field._replace(offset=field.offset + change) for field in found if field]
    return moved if len(moved) == len(registers) and all(map(unpacking.fits_float32, moved)) else []


def _bitcast(code: Function, type_: str, register: Register) -> Register:
    same = register.type == type_
    return register if same else code.convert("bitcast", read(code, register), type_)


def _slices(registers: Registers, dimension: int) -> list[Registers]:
    rows = np.moveaxis(registers, dimension, 0)
    return [rows[index, ...] for index in range(len(rows))]


@RULES.of(ops.Reduce)
def _reduce(emitter: Emitter, op: ops.Reduce) -> None:
    assert op.kind
    combine = partial(compute, emitter, op, op.kind, op.result.dtype)
    slices = _slices(emitter.tile(op.tile), list(op.tile.tile.sizes).index(op.axis))
    chains = slices[:CHAINS]
    for index in range(CHAINS, len(slices)):
        chains[index % CHAINS] = combine(chains[index % CHAINS], slices[index])
    while len(chains) > 1:
        chains = [reduce(combine, chains[i : i + 2]) for i in range(0, len(chains), 2)]
    emitter.define(op.result, chains[0])


@RULES.of(ops.Scan)
def _scan(emitter: Emitter, op: ops.Scan) -> None:
    dimension = list(op.tile.tile.sizes).index(op.axis)
    add = partial(compute, emitter, op, "add", op.result.dtype)
    sums = list(accumulate(_slices(emitter.tile(op.tile), dimension), add))
    emitter.define(op.result, np.stack(sums, dimension))


def _snake(shape: tuple[int, ...]) -> NDArray[np.intp]:
    """A tile's registers, to and fro along the even rows and then along the odd ones.

    Each multiply-add then shares a factor with the one before it, which the chip need not fetch
    again, and ptxas finds it easier to keep the other two operands in different banks.
    """
    rows = np.arange(prod(shape)).reshape(-1, *shape[-1:])
    rows = np.concatenate([rows[::2], rows[1::2]])
    rows[1::2] = np.flip(rows[1::2], -1)
    return rows.ravel()


@RULES.of(ops.Dot)
def _dot(emitter: Emitter, op: ops.Dot) -> None:
    axes, dtype = sorted({*op.a.axes, *op.b.axes}), op.result.dtype
    dimension = [axis.name for axis in axes].index(op.axis)
    columns, rows = (_slices(emitter.spread(value, axes), dimension) for value in (op.a, op.b))
    total = emitter.tile(op.accumulator) if op.accumulator else None
    for a, b in zip(columns, rows, strict=True):
        if total is None:
            total = compute(emitter, op, "mul", dtype, a, b)
        elif dtype.is_float:
            order = _snake(total.shape)
            tiles = (np.broadcast_to(x, total.shape).flat[order] for x in (a, b, total))
            sums = compute(emitter, op, "fma", dtype, *tiles)
            total = sums[np.argsort(order)].reshape(total.shape)
        else:
            product = compute(emitter, op, "mul", dtype, a, b)
            total = compute(emitter, op, "add", dtype, total, product)
    assert total is not None
    emitter.define(op.result, total)
