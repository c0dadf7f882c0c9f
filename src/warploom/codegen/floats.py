"""The float32 and float64 functions that are left after `expand-math`, on single registers."""

from __future__ import annotations

from collections.abc import Mapping

from warploom.codegen.function import Function, Operand

_INSTRUCTIONS = {
    "add": "fadd contract",
    "sub": "fsub contract",
    "mul": "fmul contract",
    "div": "fdiv",
    "fastdiv": "fdiv",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}
_INTRINSICS = {
    "abs": "fabs",
    "fma": "fma",
    "max": "maximum",
    "min": "minimum",
    "floor": "floor",
    "round": "roundeven",
    "sqrt": "sqrt",
}


def apply(
    code: Function, function: str, approximations: Mapping[str, str], *operands: Operand
) -> Operand | None:
    """A function's result, or None if it is not one of the primitives."""
    x = operands[0]
    if x.type not in ("float", "double"):
        return None
    if x.type == "float" and function in approximations:
        if "$" in (approximation := approximations[function]):
            return code.assembly(approximation, "=f,f", operands, [x.type])[0]
        return code.intrinsic(x.type, approximation, *operands)
    if function in _INSTRUCTIONS:
        return code.binary(_INSTRUCTIONS[function], *operands)
    if function in _INTRINSICS:
        return code.intrinsic(x.type, _INTRINSICS[function], *operands)
    if function == "neg":
        return code.negate(x)
    if function in ("fastrcp", "rsqrt", "fastrsqrt"):
        divisor = x if function == "fastrcp" else code.intrinsic(x.type, "sqrt", x)
        return code.binary("fdiv", Operand(x.type, "1.0"), divisor)
    return None
