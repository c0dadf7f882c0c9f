"""The suffixes of Fermi's mnemonics, in groups of which an instruction takes one each."""

from __future__ import annotations

from typing import NamedTuple


class Setting(NamedTuple):
    """Bits of a word, and what goes into them."""

    mask: int
    bits: int


Group = dict[str, Setting]


def setting(start: int, width: int, value: int) -> Setting:
    return Setting((1 << width) - 1 << start, value << start)


def _counting(start: int, width: int, names: str, first: int = 0) -> Group:
    """Names for successive values of a field. `_` skips one."""
    numbered = enumerate(names.split(), first)
    return {name: setting(start, width, value) for value, name in numbered if name != "_"}


def _integers(start: int, width: int, sign_bit: int, sizes: dict[int, int]) -> Group:
    """U8 to S64: a size in one field and the sign in another."""
    return {
        f"{letter}{size}": Setting(
            (1 << width) - 1 << start | 1 << sign_bit, value << start | sign << sign_bit
        )
        for size, value in sizes.items()
        for sign, letter in enumerate("US")
    }


_ORDERINGS = "LT EQ LE GT NE GE"
_COMPARISONS = f"{_ORDERINGS} NUM NAN LTU EQU LEU GTU NEU GEU"
_FLAG_TESTS = "OFF LO SFF LS HI SFT HS OFT CSM_TA CSM_TR CSM_MX FCSM_TA FCSM_TR FCSM_MX RLE RGT"
_REDUCTIONS = "ADD MIN MAX INC DEC AND OR XOR"
_WIDE_SIZES = {16: 1, 32: 2, 64: 3}
_VIDEO_SIZES = {8: 0, 16: 4, 32: 6}

GROUPS: dict[str, Group] = {
    "size": _counting(5, 3, "U8 S8 U16 S16 _ 64 128"),
    "load_cache": _counting(8, 2, "CG CS CV", 1),
    "local_cache": _counting(8, 2, "CG CS CV", 1) | {"LU": setting(8, 2, 2)},
    "store_cache": _counting(8, 2, "CG CS WT", 1),
    "rounding": _counting(55, 2, "RM RP RZ", 1),
    "ordering": _counting(55, 4, _ORDERINGS, 1),
    "comparison": _counting(55, 4, _COMPARISONS, 1),
    "combine": _counting(53, 2, "AND OR XOR"),
    "first_combine": _counting(30, 2, "AND OR XOR"),
    "logic": _counting(6, 2, "AND OR XOR PASS_B"),
    "both_signs": {"U32": Setting(0xA0, 0), "S32": Setting(0xA0, 0xA0)},
    "second_sign": _counting(5, 1, "U32 S32"),
    "function": _counting(26, 4, "COS SIN EX2 LG2 RCP RSQ RCP64H RSQ64H"),
    "to_integer": _integers(20, 2, 7, _WIDE_SIZES),
    "to_any_integer": _integers(20, 2, 7, {8: 0} | _WIDE_SIZES),
    "from_integer": _integers(23, 2, 9, _WIDE_SIZES),
    "from_any_integer": _integers(23, 2, 9, {8: 0} | _WIDE_SIZES),
    "to_float": _counting(20, 2, "F16 F32 F64", 1),
    "to_float_or_whole": _counting(20, 2, "F16 F32 F64", 1) | _counting(7, 1, "PASS ROUND"),
    "from_float": _counting(23, 2, "F16 F32 F64", 1),
    "conversion_rounding": _counting(49, 2, "RM RP RZ", 1),
    "integer_rounding": _counting(49, 2, "FLOOR CEIL TRUNC", 1),
    "reduction": _counting(5, 4, _REDUCTIONS),
    "atomic": _counting(5, 4, f"{_REDUCTIONS} EXCH CAS"),
    "atomic_type": {
        name: Setting(7 << 59 | 1 << 9, value << 59 | 1 << 9)
        for name, value in (("U64", 2), ("S32", 3), ("F32", 5))
    },
    "vote": _counting(5, 3, "ALL ANY EQ"),
    "scope": _counting(5, 2, "CTA GL SYS"),
    "cache": _counting(26, 2, "U C I", 1),
    "cache_control": _counting(5, 3, "QRY1 PF1 PF1_5 PR2 WB IV IVALL RS"),
    "unit": _counting(51, 4, "FMA64 FMA32 XLU ALU AGU SU FU FMUL", 1),
    "barrier_unit": _counting(8, 2, "XLU ALU", 1),
    "first_video_type": _integers(44, 3, 6, _VIDEO_SIZES),
    "second_video_type": _integers(32, 3, 5, _VIDEO_SIZES),
    "video_merge": _counting(55, 3, "MRG_16H MRG_16L MRG_8B0 MRG_8B2 ACC MIN MAX"),
}
CONDITIONS = _counting(5, 5, f"F {_COMPARISONS} T {_FLAG_TESTS}")


def _numbered(first: int, names: str) -> dict[str, int]:
    return {f"SR_{name}".upper(): number for number, name in enumerate(names.split(), first)}


SPECIAL_REGISTERS = {
    **_numbered(0, "LaneId"),
    **_numbered(2, "VirtCfg VirtId PM0 PM1 PM2 PM3 PM4 PM5 PM6 PM7"),
    **_numbered(16, "PRIM_TYPE INVOCATION_ID Y_DIRECTION"),
    **_numbered(24, "MACHINE_ID_0 MACHINE_ID_1 MACHINE_ID_2 MACHINE_ID_3 AFFINITY"),
    **_numbered(32, "Tid Tid_X Tid_Y Tid_Z CTAParam CTAid_X CTAid_Y CTAid_Z"),
    **_numbered(40, "NTid NTid_X NTid_Y NTid_Z GridParam NCTAid_X NCTAid_Y NCTAid_Z"),
    **_numbered(48, "SWinLo SWINSZ SMemSz SMemBanks LWinLo LWINSZ LMemLoSz LMemHiOff"),
    **_numbered(56, "EqMask LtMask LeMask GtMask GeMask"),
    **_numbered(80, "ClockLo ClockHi"),
}
