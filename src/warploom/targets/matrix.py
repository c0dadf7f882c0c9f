"""Matrix instructions, and which lane and register holds each element of their operands.

The axes are called `m`, `n` and `k`. NVIDIA's fragments follow the PTX manual's figures, and
AMD's follow its matrix instruction calculator.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from warploom.ir import Digit, DType
from warploom.ir.dtypes import FP8_LARGEST, bfloat16, float16, float32, float64, int8, uint8


class Fragment(NamedTuple):
    """The digits of a lane's number and of a register's number, each fastest first."""

    lanes: tuple[Digit, ...]
    registers: tuple[Digit, ...]


@dataclass(frozen=True)
class MatrixInstruction:
    """One warp's share of `c += a @ b`. Operands of float32 are read as tf32.

    `dtype` is `a`'s. If that is fp8, `b` may be of either kind.
    """

    family: Literal["mma", "wgmma", "wmma", "mfma"]
    dtype: DType
    m: int
    n: int
    k: int
    a: Fragment
    b: Fragment
    c: Fragment
    warps: int = 1
    """The warps that issue it together, one above the other along `m`."""
    widest: int = 0
    """It comes in every multiple of `n` up to this one."""
    sums_short: bool = False
    """Its accumulator keeps about 14 bits, whatever its dtype."""

    @property
    def transposes(self) -> bool:
        """Whether an operand in shared memory may be contiguous along another axis than `k`."""
        return self.family != "wgmma" or self.dtype.bytes == 2

    @property
    def name(self) -> str:
        return f"{self.family}_{self.dtype.short}"


def _nvidia(dtype: DType, k: int, m: int = 16) -> MatrixInstruction:
    packed, down = max(4 // dtype.bytes, 1), Digit("m", m // 8, 8)
    word, quad = Digit("k", packed, 1), Digit("k", 4, packed)
    words = Digit("k", k // (4 * packed), 4 * packed)
    a = Fragment((quad, Digit("m", 8, 1)), (word, down, words))
    b = Fragment((quad, Digit("n", 8, 1)), (word, words))
    c = Fragment((Digit("n", 4, 2), Digit("m", 8, 1)), (Digit("n", 2, 1), down))
    return MatrixInstruction("mma", dtype, m, 8, k, a, b, c)


def _rdna3(dtype: DType) -> MatrixInstruction:
    a, b = (Fragment((Digit(x, 16, 1), Digit(None, 2)), (Digit("k", 16, 1),)) for x in "mn")
    c = Fragment((Digit("n", 16, 1), Digit("m", 2, 1)), (Digit("m", 8, 2),))
    return MatrixInstruction("wmma", dtype, 16, 16, 16, a, b, c)


def _cdna(dtype: DType) -> MatrixInstruction:
    a, b = (Fragment((Digit(x, 16, 1), Digit("k", 4, 4)), (Digit("k", 4, 1),)) for x in "mn")
    c = Fragment((Digit("n", 16, 1), Digit("m", 4, 4)), (Digit("m", 4, 1),))
    return MatrixInstruction("mfma", dtype, 16, 16, 16, a, b, c)


_HALVES = (float16, bfloat16)
TURING = (_nvidia(float16, 8),)
AMPERE = tuple(_nvidia(d, 32 // d.bytes) for d in (*_HALVES, float32, int8, uint8))
WITH_FP8 = (*AMPERE, *(_nvidia(dtype, 32) for dtype in FP8_LARGEST))
ADA = tuple(replace(x, sums_short=x.dtype.is_narrow) for x in WITH_FP8)
HOPPER = (*(replace(x, family="wgmma", warps=4, widest=256) for x in ADA), *WITH_FP8)
AMPERE_FLOAT64 = _nvidia(float64, 4, m=8)
HOPPER_FLOAT64 = _nvidia(float64, 8)
"""Only chips with many float64 units list these. The others gain nothing over multiply-adds."""
RDNA3 = tuple(map(_rdna3, _HALVES))
CDNA = tuple(map(_cdna, _HALVES))
