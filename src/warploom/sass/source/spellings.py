"""Other spellings of an instruction, turned into the one that the target's encoder reads.

Fermi's encoder reads asfermi's, and the others NVIDIA's.
"""

from __future__ import annotations

import re


def from_asfermi(text: str, fermi: bool) -> str:
    if fermi:
        return text
    text = re.sub(r"(?<=[\s,|-])F(?=-?[0-9])", "", text)
    text = re.sub(r"(?<=[\s,])!(?!U?P[0-9T]\b|pt\b)([^\s,{]+)", r"`(\1)", text)
    text = re.sub(r"\bSR_(Tid|CTAid)_([XYZ])\b", lambda m: f"SR_{m[1].upper()}.{m[2]}", text)
    return re.sub(r"\b(pt|SR_LaneId|SR_ClockLo|SR_ClockHi)\b", lambda m: m[0].upper(), text)


def from_nvidia(text: str, fermi: bool) -> str:
    if not fermi:
        return text
    text = re.sub(r"`\(([^()]+)\)", r"!\1", text)
    text = re.sub(r"\b(SR_\w+)\.([XYZ])\b", r"\1_\2", text)
    floats = r"[0-9]+" if re.match(r"(@\S+\s+)?(F[^2]|D)", text) else r"[0-9]+(?=[.e])"
    return re.sub(rf"(?<=[\s,])(-?{floats}[-+.e0-9]*)(?=\s*(,|$))", r"F\1", text)


def capitalized(text: str) -> str:
    """An instruction in upper case, but for labels, hex, and words that NVIDIA writes otherwise."""
    kept = r"`\([^()]*\)|\{.*|!(?!u?p[0-9tz]\b)[^\s,]+|\b0x\w+|\b(?:[ca]|[gm]?desc)(?=\[)"
    kept += r"|\.reuse\b|\bgsb0\b|\.tnsp[AB]\b|\b\d+x\d+x\d+\b|\bSR_\w+"
    return re.sub(rf"({kept})|\w+", lambda found: found[1] or found[0].upper(), text)
