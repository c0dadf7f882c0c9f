"""Conversions of single registers and of pairs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from warploom.codegen.function import Function, Operand, integer, llvm_type
from warploom.codegen.registers import Part, Register, constant, read
from warploom.ir import DType
from warploom.ir.dtypes import (
    FP8_LARGEST,
    FP8_NAN,
    bfloat16,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
)

HALVES = {float16: "half", bfloat16: "bfloat"}
"""The 16-bit floats, with the LLVM types that they have during a conversion."""
PAIRED = ("add", "sub", "mul", "max", "min")
"""The functions that `paired` has."""
_FLOAT32_MANTISSA = 23


def cast(code: Function, register: Register, source: DType, dtype: DType) -> Register:
    """A register in a dtype other than the 16-bit floats, which `narrow` makes."""
    if source in HALVES:
        register, source = _widen(code, register, source), float32
    elif source == float8_e8m0fnu:
        register, source = from_e8m0(code, register), float32
    if source == dtype or (source.is_integer and dtype.is_integer and source.bits == dtype.bits):
        return register
    x, type_ = read(code, register), llvm_type(dtype)
    if dtype.kind == "bool":
        zero = Operand(x.type, "0.0" if source.is_float else "0")
        return code.binary("fcmp une" if source.is_float else "icmp ne", x, zero)
    if source.is_float and dtype.is_float:
        return code.convert("fpext" if dtype.bits > source.bits else "fptrunc", x, type_)
    if source.is_float:
        return code.intrinsic(type_, "fptosi.sat" if dtype.kind == "int" else "fptoui.sat", x)
    if dtype.is_float:
        return code.convert("sitofp" if source.kind == "int" else "uitofp", x, type_)
    if dtype.bits < source.bits:
        return code.convert("trunc", x, type_)
    return code.convert("sext" if source.kind == "int" else "zext", x, type_)


def narrow(code: Function, registers: Sequence[Register], source: DType, dtype: DType) -> Operand:
    """One or two registers as a word of 16-bit floats. A pair takes one instruction."""
    # As in `ir.arithmetic`, only float64 to float16 does not go by way of float32.
    via = float64 if (source, dtype) == (float64, float16) else float32
    wide = code.vector([read(code, cast(code, register, source, via)) for register in registers])
    type_ = HALVES[dtype] if len(registers) == 1 else f"<2 x {HALVES[dtype]}>"
    return code.convert("bitcast", code.convert("fptrunc", wide, type_), f"i{16 * len(registers)}")


def paired(code: Function, function: str, dtype: DType, a: Operand, b: Operand | int) -> Operand:
    """Arithmetic on the 16-bit floats of one word. It never fuses, so each step rounds."""
    type_ = HALVES[dtype] if a.type == "i16" else f"<2 x {HALVES[dtype]}>"
    words = a, integer(b, a.type) if isinstance(b, int) else b
    x, y = (code.convert("bitcast", word, type_) for word in words)
    if function in ("max", "min"):
        return code.convert("bitcast", code.intrinsic(type_, f"{function}imum", x, y), a.type)
    return code.convert("bitcast", code.binary(f"f{function}", x, y), a.type)


def to_fp8(code: Function, x: Operand, dtype: DType) -> Operand:
    """A float32 rounded to fp8, for a chip with no instruction that does so."""
    info, magnitude = dtype.info, code.intrinsic("float", "fabs", x)
    dropped, bits = _FLOAT32_MANTISSA - info.nmant, code.convert("bitcast", magnitude, "i32")
    # A sum with this has the spacing of fp8's subnormals, so the addition rounds.
    coarse = float(info.smallest_subnormal) * 2**_FLOAT32_MANTISSA
    total = code.binary("fadd", magnitude, read(code, constant(coarse, float32)))
    small = code.binary("sub", code.convert("bitcast", total, "i32"), bits_of(coarse))
    least, largest = bits_of(float(info.smallest_normal)), bits_of(FP8_LARGEST[dtype])
    held = code.intrinsic("i32", "umin", bits, integer(largest))
    odd = code.binary("and", code.binary("lshr", held, dropped), 1)
    rebased = code.binary("add", held, (1 << _FLOAT32_MANTISSA) - least + (1 << dropped - 1) - 1)
    normal = code.binary("lshr", code.binary("add", rebased, odd), dropped)
    size = code.select(code.binary("icmp ult", bits, least), small, normal)
    sign = code.binary("and", code.binary("lshr", code.convert("bitcast", x, "i32"), 24), 0x80)
    is_nan = code.binary("fcmp une", x, x)
    return code.convert(
        "trunc", code.select(is_nan, integer(FP8_NAN), code.binary("or", size, sign)), "i8"
    )


def from_e8m0(code: Function, register: Register) -> Operand:
    """A power of two as float32. The least is subnormal there, and all ones is NaN."""
    exponent = code.convert("zext", read(code, register), "i32")
    is_special = code.binary("icmp ult", code.binary("add", read(code, register), 1), 2)
    half = code.select(is_special, integer(1 << _FLOAT32_MANTISSA - 1), integer(0))
    bits = code.binary("or", code.binary("shl", exponent, _FLOAT32_MANTISSA), half)
    return code.convert("bitcast", bits, "float")


def bits_of(number: float, dtype: DType = float32) -> int:
    return int(np.float32(number).astype(dtype.numpy).view(f"u{dtype.bytes}"))


def _widen(code: Function, register: Register, source: DType) -> Operand:
    """A 16-bit float as float32, straight from its word if it is in one."""
    if source == float16:
        if isinstance(register, Part):
            half = code.element(
                code.convert("bitcast", register.word, "<2 x half>"), register.index
            )
        else:
            half = code.convert("bitcast", read(code, register), "half")
        return code.convert("fpext", half, "float")
    if not isinstance(register, Part):
        bits = code.binary("shl", code.convert("zext", read(code, register), "i32"), 16)
    elif register.index:
        bits = code.binary("and", register.word, 0xFFFF0000)
    else:
        bits = code.binary("shl", register.word, 16)
    return code.convert("bitcast", bits, "float")
