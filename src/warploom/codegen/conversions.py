"""The `cast` of a tile, a word at a time wherever its elements are narrow."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from warploom.codegen import casts, unpacking
from warploom.codegen.emitter import Emitter
from warploom.codegen.function import Operand, llvm_type
from warploom.codegen.registers import Register, Registers, each, pack, read, unpack
from warploom.ir import DType, Value, ops
from warploom.ir.dtypes import float4_e2m1fn, float8_e8m0fnu, float16, float32


def convert(emitter: Emitter, tile: Value, result: Value) -> Registers:
    """The result's registers."""
    source, dtype, registers = tile.dtype, result.dtype, emitter.tile(tile)
    is_packed = dtype.is_float and dtype.bytes <= 2
    if source.is_narrow and source != float8_e8m0fnu:
        half = (
            dtype if source == float4_e2m1fn and dtype in emitter.target.paired_floats else float16
        )
        groups = emitter.pairs.groups(result if is_packed else tile)
        row, widened = emitter.flat(tile), np.empty(registers.size, object)
        for pair in groups.reshape(-1, min(groups.shape[1], 2)):
            word = unpacking.from_narrow(emitter, [row[pair[0]], row[pair[-1]]], source, half)
            widened[pair] = unpack(word, "i16")[: len(pair)]
        registers, source = widened.reshape(registers.shape), half
    if source == dtype:
        return registers
    if dtype == float32:
        return each(lambda x: _to_float32(emitter, x, source), registers)
    is_short = dtype.is_integer and dtype.bits <= 16
    if is_short and source.is_float and source.bits <= 32 and emitter.target.runs_ptx:
        return each(lambda x: _saturated(emitter, x, source, dtype), registers)
    if not is_packed:
        return each(lambda x: casts.cast(emitter.code, x, source, dtype), registers)
    converted, make = np.empty(registers.size, object), _to_fp8 if dtype.is_narrow else _to_halves
    groups = emitter.pairs.groups(result)
    if source == float32 and dtype in casts.HALVES and groups.shape[1] == 2 and _is_awaited(tile):
        make = _to_whole_word
    for group in groups:
        word = make(emitter, registers.ravel()[group].tolist(), source, dtype)
        converted[group] = unpack(word, llvm_type(dtype))
    return converted.reshape(registers.shape)


def _is_awaited(tile: Value) -> bool:
    """Whether a tile is a wgmma's result, or a part of one."""
    op = tile.op
    return (
        any(map(_is_awaited, op.sources)) if isinstance(op, ops.Pick) else isinstance(op, ops.Await)
    )


def _to_whole_word(
    emitter: Emitter, pair: Sequence[Register], source: DType, dtype: DType
) -> Operand:
    """A word of 16-bit floats that LLVM cannot take apart.

    ptxas joins single conversions again, but ahead of the wait, and then serialises every wgmma.
    """
    code, kind = emitter.code, "f16x2" if dtype == float16 else "bf16x2"
    wide = [read(code, register) for register in reversed(pair)]
    return code.assembly(f"cvt.rn.{kind}.f{source.bits} $0, $1, $2;", "=r,f,f", wide, ["i32"])[0]


def _to_float32(emitter: Emitter, register: Register, source: DType) -> Register:
    """AMD's chips convert a byte of a word at the full rate."""
    is_short = source.bytes <= 2 or emitter.fields.get(register, source)
    if source.is_integer and is_short and emitter.target.runs_ptx:
        field = emitter.fields.of(register, source)
        if unpacking.fits_float32(field):
            return unpacking.to_float32(emitter, field)
    return casts.cast(emitter.code, register, source, float32)


def _saturated(emitter: Emitter, register: Register, source: DType, dtype: DType) -> Register:
    """A float as a short integer. `cvt` clamps it and makes NaN 0, which LLVM would spell out."""
    code, kind = emitter.code, "s" if dtype.kind == "int" else "u"
    wide = read(code, casts.cast(code, register, source, float32))
    (word,) = code.assembly(f"cvt.rzi.{kind}{dtype.bits}.f32 $0, $1;", "=r,f", [wide], ["i32"])
    return code.convert("trunc", word, llvm_type(dtype))


def _to_halves(emitter: Emitter, pair: Sequence[Register], source: DType, dtype: DType) -> Operand:
    is_short = source.bytes == 1 or all(emitter.fields.get(x, source) for x in pair)
    if len(pair) == 2 and source.is_integer and is_short and dtype in emitter.target.paired_floats:
        fields = [emitter.fields.of(register, source) for register in pair]
        if unpacking.are_exact(fields, dtype):
            return unpacking.from_integers(emitter, fields, dtype)
    if source.is_integer:
        pair, source = [_to_float32(emitter, x, source) for x in pair], float32
    return casts.narrow(emitter.code, pair, source, dtype)


def _to_fp8(emitter: Emitter, group: Sequence[Register], source: DType, dtype: DType) -> Operand:
    code = emitter.code
    wide = [read(code, casts.cast(code, register, source, float32)) for register in group]
    if not emitter.target.converts_fp8:
        return pack(code, [casts.to_fp8(code, x, dtype) for x in wide])
    pairs = zip(wide[::2], wide[1::2] or wide, strict=True)
    name = f"nvvm.ff.to.{dtype.short}x2.rn"
    word = pack(code, [code.intrinsic("i16", name, high, low) for low, high in pairs])
    return word if len(group) > 1 else code.convert("trunc", word, "i8")
