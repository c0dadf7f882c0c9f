"""Fermi's instructions: each one's base word, suffixes and operands.

A suffix is the name of one of `suffixes.GROUPS`, with `*` if it is required; or `NAME@n`, which
sets bit n; `NAME!n`, which clears it; or `NAME@`, which is accepted and does nothing.

An operand is the name of one of `operands.KINDS`, then `:n` for its first bit where it needs one,
then the bits of the decorations it allows (`-n`, `|n`, `~n`, `!n`, and `cn` for `.CC`) after `/`.
`?` marks one that may be left out.
"""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from warploom.sass.fermi.suffixes import GROUPS, Group, Setting, setting

_SIGNED = "a/-9/|7 float/-8/|6"
_SETS_PREDICATES = "predicate:17 predicate:14"
_COMBINES = "predicate:49/!52?"
_ATOMIC = "atomic_type FTZ@ RN@"
_SHIFT = "U32!5 W@9 S@4", "d/c48 a integer"
_PLAIN_BRANCH = "U@15 LMT@16"

SPECIFICATIONS: dict[str, tuple[int, str, str]] = {
    "MOV": (0x2800000000001DE4, "S@4", "d any"),
    "MOV32I": (0x1800000000001DE2, "", "d word"),
    "LD": (0x8000000000001C85, "E@58 load_cache size", "data address"),
    "LDU": (0x8800000000001C85, "E@58 size", "data address"),
    "LDL": (0xC000000000001C85, "local_cache size", "data near_address"),
    "LDS": (0xC100000000001C85, "size", "data near_address"),
    "LDC": (0x1400000000001C86, "size", "data indexed_constant"),
    "LDLK": (0xA000000000001C85, "size", "lock data address"),
    "LDSLK": (0xC400000000001C85, "size", "predicate:50 data near_address"),
    "ST": (0x9000000000001C85, "E@58 store_cache size", "address data"),
    "STL": (0xC800000000001C85, "store_cache size", "near_address data"),
    "STS": (0xC900000000001C85, "size", "near_address data"),
    "STUL": (0xE800000000001C85, "size", "address data"),
    "STSUL": (0xCC00000000001C85, "size", "near_address data"),
    "ATOM": (0x507E000000001C05, f"E@58 atomic* {_ATOMIC}", "data:43 atomic_address data data:49?"),
    "RED": (0x1000000000001C05, f"E@58 reduction* {_ATOMIC}", "address data"),
    "CCTL": (0x9800000000001C05, "E@58 cache cache_control*", "d word_address"),
    "CCTLL": (0xD000000000001C05, "cache_control*", "d near_address"),
    "MEMBAR": (0xE000000000001C05, "scope*", ""),
    "FADD": (0x5000000000001C00, "FTZ@5 rounding SAT@49", f"d {_SIGNED}"),
    "FADD32I": (0x2800000000001C02, "FTZ@5", "d a/-9/|7 word"),
    "FMUL": (0x5800000000001C00, "FTZ@6 rounding SAT@5", "d a float/-57"),
    "FMUL32I": (0x3000000000001C02, "FTZ@6 SAT@5", "d a word"),
    "FFMA": (0x3000000000001C00, "FTZ@6 rounding SAT@5", "d a float/-9 addend/-8"),
    "FSETP": (
        0x200E00000001DC00,
        "comparison* combine",
        f"{_SETS_PREDICATES} {_SIGNED} {_COMBINES}",
    ),
    "FCMP": (0x3800000000001C00, "comparison* FTZ@5", "d a float c"),
    "MUFU": (0xC800000000001C00, "function* FTZ@5", "d a/-9/|7"),
    "DADD": (0x4800000000001C01, "rounding", f"d {_SIGNED}"),
    "DMUL": (0x5000000000001C01, "rounding", "d a float/-9"),
    "DFMA": (0x2000000000001C01, "rounding", "d a float/-9 c"),
    "DSETP": (
        0x180E00000001DC01,
        "comparison* combine",
        f"{_SETS_PREDICATES} {_SIGNED} {_COMBINES}",
    ),
    "IADD": (0x4800000000001C03, "SAT@5 X@6", "d/c48 a/-9 integer/-8"),
    "IADD32I": (0x0800000000001C02, "SAT@5 X@6", "d/c58 a word"),
    "IMUL": (0x5000000000001CA3, "both_signs second_sign HI@6", "d/c48 a integer"),
    "IMUL32I": (0x1000000000001CA2, "both_signs second_sign HI@6", "d/c58 a word"),
    "IMAD": (
        0x2000000000001CA3,
        "both_signs second_sign HI@6 SAT@56",
        "d/c48 a/-9 integer addend/-8",
    ),
    "ISCADD": (0x4000000000001C03, "", "d/c48 a/-56 integer/-55 shift"),
    "ISETP": (
        0x180E00000001DC23,
        "ordering* U32!5 combine",
        f"{_SETS_PREDICATES} a integer {_COMBINES}",
    ),
    "ICMP": (0x3000000000001C23, "ordering* U32!5", "d a integer c"),
    "VADD": (
        0xC380640600001C64,
        "UD!42 first_video_type second_video_type SAT@9 video_merge S@4",
        "d/c48 video_a/-8 video_b/-7 c",
    ),
    "LOP": (0x6800000000001C03, "logic*", "d a/~9 any/~8"),
    "LOP32I": (0x3800000000001C02, "logic*", "d a/~9 word"),
    "SHR": (0x5800000000001C23, *_SHIFT),
    "SHL": (0x6000000000001C03, *_SHIFT),
    "BFE": (0x7000000000001C23, "U32!5 BREV@8", "d/c48 a integer"),
    "BFI": (0x2800000000001C03, "", "d/c48 a integer c"),
    "SEL": (0x2000000000001C04, "", "d a integer predicate:49/!52"),
    "F2I": (0x1400000001201C84, "FTZ@55 to_integer from_float integer_rounding", "d float/-8/|6"),
    "F2F": (
        0x1000000001201C04,
        "FTZ@55 to_float_or_whole from_float conversion_rounding SAT@5",
        "d float/-8/|6",
    ),
    "I2F": (0x1800000001201E04, "to_float from_integer conversion_rounding", "d integer/-8/|6"),
    "I2I": (0x1C00000001201C04, "to_any_integer from_any_integer SAT@5", "d integer/-8/|6"),
    "PSETP": (
        0x0C00000000701C04,
        "first_combine combine",
        f"{_SETS_PREDICATES} predicate:49/!52 predicate:26/!29 predicate:20/!23?",
    ),
    "VOTE": (0x4800000000001C04, "vote*", "d predicate:54 predicate:20/!23"),
    "S2R": (0x2C00000000001C04, "", "d special"),
    "LEPC": (0x4400000000001C04, "", "d"),
    "NOP": (0x4000000000001DE4, "TRIG@50 unit S@4", "condition? half_word?"),
    "BAR.ARV": (0x50EE0000FC0FDC84, "", "barrier threads"),
    "BAR.SYNC": (0x50EE0000FC0FDC04, "", "barrier threads?"),
    "BAR.RED.POPC": (0x50EE0000FC001C04, "", f"d barrier threads? {_COMBINES}"),
    "BAR.RED.AND": (0x50EE0000FC001C24, "", f"d predicate:53 barrier threads? {_COMBINES}"),
    "BAR.RED.OR": (0x50EE0000FC001C44, "", f"d predicate:53 barrier threads? {_COMBINES}"),
    "B2R": (0x3800000000001C04, "barrier_unit S@4", "d barrier"),
    "BRA": (0x4000000000001DE7, _PLAIN_BRANCH, "relative"),
    "JMP": (0x0000000000001DE7, _PLAIN_BRANCH, "absolute"),
    "CAL": (0x5000000000010007, "NOINC!16", "relative"),
    "JCAL": (0x1000000000010007, "NOINC!16", "absolute"),
    "PRET": (0x7800000000010007, "NOINC!16", "relative"),
    "SSY": (0x6000000000000007, "", "relative"),
    "PBK": (0x6800000000001C07, "", "relative"),
    "PCNT": (0x7000000000001C07, "", "relative"),
    "PLONGJMP": (0x5800000000001C07, "", "relative"),
    "EXIT": (0x8000000000001DE7, "", ""),
    "RET": (0x9000000000001DE7, "", ""),
    "BRK": (0xA800000000001DE7, "", ""),
    "CONT": (0xB000000000001DE7, "", ""),
    "LONGJMP": (0x8800000000001DE7, "", ""),
}
UNGUARDED = ("SSY", "CAL", "JCAL", "PRET", "PBK", "PCNT", "PLONGJMP")


class Operand(NamedTuple):
    kind: str
    start: int | None
    decorations: dict[str, int]
    optional: bool


class Specification(NamedTuple):
    base: int
    suffixes: list[tuple[Group, bool]]
    """Each group, and whether it is required."""
    operands: list[Operand]


@cache
def specification(mnemonic: str) -> Specification:
    base, suffixes, operands = SPECIFICATIONS[mnemonic]
    return Specification(
        base, list(map(_group, suffixes.split())), list(map(_operand, operands.split()))
    )


def _group(text: str) -> tuple[Group, bool]:
    if single := re.fullmatch(r"(\w+)([@!])(\d*)", text):
        name, action, bit = single.groups()
        return {name: setting(int(bit), 1, action == "@") if bit else Setting(0, 0)}, False
    return GROUPS[text.rstrip("*")], text.endswith("*")


def _operand(text: str) -> Operand:
    head, *decorations = text.rstrip("?").split("/")
    kind, _, start = head.partition(":")
    bits = {decoration[0]: int(decoration[1:]) for decoration in decorations}
    return Operand(kind, int(start) if start else None, bits, text.endswith("?"))
