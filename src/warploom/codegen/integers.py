"""Integer and bool functions of single registers.

Positions that do not exist hold garbage and are computed like any other, so nothing here may be
undefined or poison for any input.
"""

from __future__ import annotations

from warploom.codegen.function import Function, Operand, bits_of, integer, wrapped
from warploom.codegen.registers import Register, Sum, as_sum, known, read


def apply(code: Function, function: str, signed: bool, *registers: Register) -> Register:
    """One of `ir.arithmetic.FUNCTIONS`, other than `select` and the casts."""
    match function:
        case "add" | "sub":
            return _add(code, function, *registers)
        case "mul":
            return _multiply(code, *registers)
        case "shl" | "shr":
            opcode = "shl" if function == "shl" else "ashr" if signed else "lshr"
            return _shift(code, opcode, *registers)
        case "floordiv":
            return _divide(code, signed, *registers)
        case "mod":
            return _modulo(code, signed, *registers)
    sign = "s" if signed else "u"
    a, *others = (read(code, register) for register in registers)
    match function:
        case "neg":
            return code.binary("sub", integer(0, a.type), a)
        case "abs":
            return code.intrinsic(a.type, "abs", a, integer(False, "i1")) if signed else a
        case "not":
            return code.binary("xor", a, -1)
        case "max" | "min":
            return code.intrinsic(a.type, sign + function, a, *others)
        case "lt" | "le":
            return code.binary(f"icmp {sign}{function}", a, *others)
        case "eq" | "ne":
            return code.binary(f"icmp {function}", a, *others)
    assert function in ("and", "or", "xor"), function
    return code.binary(function, a, *others)


def _add(code: Function, opcode: str, a: Register, b: Register) -> Register:
    """Constants move outward, so that a tile's addresses share a base."""
    left, right = as_sum(code, a), as_sum(code, b)
    offset = left.offset + right.offset if opcode == "add" else left.offset - right.offset
    if right.base is None:
        base = left.base
    elif left.base is None and opcode == "add":
        base = right.base
    else:
        base = code.binary(opcode, left.base or integer(0, a.type), right.base)
    return Sum(a.type, base, wrapped(offset, a.type))


def _multiply(code: Function, a: Register, b: Register) -> Register:
    if known(a) is not None:
        a, b = b, a
    if (factor := known(b)) is None:
        return code.binary("mul", read(code, a), read(code, b))
    if factor in (0, 1):
        return a if factor else b
    term = as_sum(code, a)
    base = code.binary("mul", term.base, factor) if term.base else None
    return Sum(a.type, base, wrapped(term.offset * factor, a.type))


def _shift(code: Function, opcode: str, a: Register, count: Register) -> Register:
    type_, bits = a.type, bits_of(a.type)
    if (places := known(count)) is not None and 0 <= places < bits:
        if opcode == "shl":
            return _multiply(code, a, Sum(type_, None, wrapped(1 << places, type_)))
        return code.binary(opcode, read(code, a), places)
    x, count = read(code, a), read(code, count)
    if opcode == "ashr":
        return code.binary(
            opcode, x, code.intrinsic(type_, "umin", count, integer(bits - 1, type_))
        )
    within = code.binary("icmp ult", count, bits)
    return code.select(within, code.binary(opcode, x, count), integer(0, type_))


def _exponent(divisor: Register) -> int | None:
    """The logarithm of a constant power of two."""
    number = known(divisor) or 0
    return number.bit_length() - 1 if number > 0 and number.bit_count() == 1 else None


def _divide(code: Function, signed: bool, a: Register, b: Register) -> Operand:
    x, divisor = read(code, a), read(code, b)
    if (exponent := _exponent(b)) is not None:
        return code.binary("ashr" if signed else "lshr", x, exponent)
    if signed and (known(b) or 0) > 0:
        # For a negative x, the floor of x / d is ~(~x / d).
        sign = code.binary("ashr", x, bits_of(x.type) - 1)
        return code.binary("xor", code.binary("udiv", code.binary("xor", x, sign), divisor), sign)

    # LLVM may not see a divisor of 0, nor a signed one of -1. For both, the answer is x * d.
    if signed:
        special = code.binary("icmp ule", code.binary("add", divisor, 1), 1)
    else:
        special = code.binary("icmp eq", divisor, 0)
    safe = code.select(special, integer(1, x.type), divisor)
    quotient = code.binary("sdiv" if signed else "udiv", x, safe)
    if signed:
        inexact = code.binary("icmp ne", code.binary("mul", quotient, safe), x)
        negative = code.binary("icmp slt", code.binary("xor", x, safe), 0)
        rounded_up = code.convert("zext", code.binary("and", inexact, negative), x.type)
        quotient = code.binary("sub", quotient, rounded_up)
    return code.select(special, code.binary("mul", x, divisor), quotient)


def _modulo(code: Function, signed: bool, a: Register, b: Register) -> Operand:
    x, divisor = read(code, a), read(code, b)
    if (exponent := _exponent(b)) is not None:
        return code.binary("and", x, (1 << exponent) - 1)
    remainder = code.binary("sub", x, code.binary("mul", _divide(code, signed, a, b), divisor))
    if known(b):
        return remainder
    return code.select(code.binary("icmp eq", divisor, 0), divisor, remainder)
