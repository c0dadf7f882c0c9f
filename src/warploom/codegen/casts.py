"""Conversions between dtypes."""

from __future__ import annotations

from collections.abc import Sequence

from warploom.codegen.function import Function, Operand, llvm_type
from warploom.codegen.registers import Part, Register, read
from warploom.ir import DType
from warploom.ir.dtypes import bfloat16, float16, float32, float64

HALVES = {float16: "half", bfloat16: "bfloat"}
"""The 16-bit floats, with the LLVM types that they have during a conversion."""


def cast(code: Function, register: Register, source: DType, dtype: DType) -> Register:
    """A register in a dtype other than the 16-bit floats, which `narrow` makes."""
    if source in HALVES:
        register, source = _widen(code, register, source), float32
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
