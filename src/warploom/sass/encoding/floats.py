"""Float immediates: their text and their bits."""

from __future__ import annotations

import math
import re
import struct

from warploom.sass.errors import Refusal

FORMATS = {"f16": ("<e", 2), "bf16": ("<f", 2), "f32": ("<f", 4), "f64": ("<d", 4)}
"""The `struct` code of each kind, and how many of its upper bytes an instruction holds."""

_NAN = re.compile(r"[-+]?[QS]NAN\((\w+)\)")
_QUIET_BIT = {"f16": 9, "bf16": 6, "f32": 22, "f64": 19}


def value_of(bits: int, kind: str) -> float:
    code, size = FORMATS[kind]
    padding = bytes(struct.calcsize(code) - size)
    return float(struct.unpack(code, padding + bits.to_bytes(size, "little"))[0])


def to_text(bits: int, kind: str) -> str:
    """As NVIDIA writes it, except that a NaN keeps its bits."""
    value = value_of(bits, kind)
    sign = "-" if bits >> 8 * FORMATS[kind][1] - 1 else "+"
    if math.isnan(value):
        return f"{sign}{'SQ'[bits >> _QUIET_BIT[kind] & 1]}NAN({bits:#x})"
    if math.isinf(value):
        return f"{sign}INF"
    if value == 0:
        return "-0.0" if sign == "-" else "0"
    return f"{value:.20e}" if abs(value) >= 1e9 else f"{value:.20g}"


def to_bits(text: str, kind: str) -> int:
    """The nearest value's bits. Hex gives the bits themselves."""
    code, size = FORMATS[kind]
    if nan := _NAN.fullmatch(text):
        return int(nan[1], 16)
    if text.lower().startswith("0x"):
        return int(text, 16)
    if "NAN" in text:
        raise Refusal(f"{text} does not say which NaN", "give its bits, as in +QNAN(0x7fffffff)")
    try:
        value = float(text)
        whole = int.from_bytes(struct.pack(code, value), "little")
    except (OverflowError, ValueError):
        raise Refusal(f"{text} is not a number that {kind} can hold") from None
    bits, rest = divmod(whole, 1 << 8 * (struct.calcsize(code) - size))
    if kind == "f64" and rest:
        raise Refusal(
            f"{text} needs more than the upper 32 bits of a double, which is all that fits",
            f"write {to_text(bits, kind)}, or take the number from registers or a constant",
        )
    if rest > 0x8000 or (rest == 0x8000 and bits % 2):
        bits += 1
    if math.isinf(value_of(bits, kind)) and "INF" not in text:
        raise Refusal(f"{text} is not a number that {kind} can hold")
    return bits
