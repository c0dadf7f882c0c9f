"""LLVM's types, literals and operations, as MLIR's dialects spell them."""

from __future__ import annotations

import re
import struct

from warploom.codegen.function import GLOBAL, Operand, element_type
from warploom.codegen.metadata import LAST_COLUMN, file_name
from warploom.errors import Location

_FLOATS = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}

ARITH = {
    **{name: f"{name}i" for name in ("add", "sub", "mul", "and", "or", "xor", "shl", "trunc")},
    **{f"f{name}": f"{name}f" for name in ("add", "sub", "mul", "div")},
    **{name: name for name in ("bitcast", "sitofp", "uitofp")},
    "sdiv": "divsi",
    "udiv": "divui",
    "ashr": "shrsi",
    "lshr": "shrui",
    "icmp": "cmpi",
    "fcmp": "cmpf",
    "sext": "extsi",
    "zext": "extui",
    "fpext": "extf",
    "fptrunc": "truncf",
}
"""The `arith` op for each of LLVM's instructions."""

INTRINSICS = {
    "smax": "arith.maxsi",
    "smin": "arith.minsi",
    "umax": "arith.maxui",
    "umin": "arith.minui",
    "maximum": "arith.maximumf",
    "minimum": "arith.minimumf",
}
"""The intrinsics that are an `arith` op. A `math` op would end as a library call."""

INDICES = {
    "nvvm.read.ptx.sreg.ctaid.x": "gpu.block_id x",
    "nvvm.read.ptx.sreg.nctaid.x": "gpu.grid_dim x",
    "amdgcn.workgroup.id.x": "gpu.block_id x",
}

ATOMICS = {"and": "_and", "or": "_or"}


def type_of(type_: str) -> str:
    """A global pointer is a memref of bytes. The other pointers stay LLVM's."""
    if type_ == GLOBAL:
        return "!bytes"
    if type_.startswith("<"):
        return f"vector<{type_[1:].split()[0]}x{type_of(element_type(type_))}>"
    return pointer_type(type_) if type_.startswith("ptr") else _FLOATS.get(type_, type_)


def pointer_type(type_: str) -> str:
    return re.sub(r"ptr(?: addrspace\((\d)\))?", lambda x: f"!llvm.ptr<{x[1] or 0}>", type_)


def literal(operand: Operand) -> str:
    """What follows `arith.constant`."""
    text = "0" if operand.name == "zeroinitializer" else operand.name
    if operand.type == "i1":
        return "false" if text == "0" else text
    if operand.type in _FLOATS:
        # LLVM gives every float as the bits of a double. MLIR wants the type's own.
        is_bits = text.startswith("0x")
        (number,) = struct.unpack(">d", bytes.fromhex(text[2:])) if is_bits else (float(text),)
        text = "0x" + struct.pack(">d" if operand.type == "double" else ">f", number).hex().upper()
    return f"{text} : {type_of(operand.type)}"


class Aliases:
    """A module's short names for what it would otherwise repeat."""

    def __init__(self) -> None:
        self._names = {
            # A memref is passed as a bare address only if its size is static, so this has the most.
            f"memref<{2**63 - 1}xi8, 1>": "!bytes",
            "#llvm.loop_annotation<unroll = <disable = true>>": "#rolled",
        }

    def place(self, location: Location) -> str:
        text = f"{file_name(location.file)}:{location.line}:{min(location.column, LAST_COLUMN)}"
        if location.caller and location.caller.line:
            text = f"callsite({text} at {self.place(location.caller)})"
        return self._names.setdefault(f"loc({text})", f"#loc{len(self._names)}")

    def structure(self, fields: list[str]) -> str:
        text = f"!llvm.struct<({', '.join(fields)})>"
        return self._names.setdefault(text, f"!results{len(self._names)}")

    def lines(self) -> list[str]:
        return [f"{name} = {text}" for text, name in self._names.items()]
