"""Thread-level ops for AMD's matrix units. Each adds a 16 x 16 x 16 product to float32 sums.

A fragment is a tile with one axis, whose registers are in the order of AMD's manuals.
"""

from __future__ import annotations

from warploom.ir.core import Effect, Op, TileValue
from warploom.ir.dtypes import bfloat16, float16, float32


def _misfit(op: Wmma | Mfma, operands: int, sums: int) -> str | None:
    a, b, total = op.a.tile, op.b.tile, op.accumulator.tile
    if a.dtype not in (float16, bfloat16) or b.dtype != a.dtype:
        return "its operands must both be float16 or both be bfloat16"
    if (a.shape, b.shape, total.shape, total.dtype) != ((operands,), (operands,), (sums,), float32):
        return f"it takes two fragments of {operands} elements and one of {sums} float32 sums"
    return None if op.result.type == total else "it must give the accumulator's type"


class Wmma(Op, name="wmma", returns="tile", effects=Effect.STATE, level="threads"):
    """RDNA 3's `v_wmma_f32_16x16x16`. Lanes 16 to 31 must hold what lanes 0 to 15 do of a and b."""

    a: TileValue
    b: TileValue
    accumulator: TileValue

    def check(self) -> str | None:
        return _misfit(self, operands=16, sums=8)


class Mfma(Op, name="mfma", returns="tile", effects=Effect.STATE, level="threads"):
    """CDNA's `v_mfma_f32_16x16x16`, for 64 lanes."""

    a: TileValue
    b: TileValue
    accumulator: TileValue

    def check(self) -> str | None:
        return _misfit(self, operands=4, sums=4)
