"""Tile-level ops by which the blocks of a launch work together. Each has a word of uint32."""

from __future__ import annotations

from warploom.ir.core import Effect, Op, ScalarValue, SharedValue, TensorValue
from warploom.ir.dtypes import uint32

_EFFECTS = Effect.READ | Effect.WRITE | Effect.STATE


class GridBarrier(Op, name="grid_barrier", effects=_EFFECTS, level="tiles"):
    """Waits for all `count` blocks of a cooperative launch, and orders their global accesses."""

    arrivals: TensorValue
    count: ScalarValue

    waits_for = "a grid barrier"

    def check(self) -> str | None:
        return None if self.arrivals.dtype == uint32 else "it counts in a tensor of u32"


class ClaimTile(Op, name="claim_tile", returns="scalar", effects=_EFFECTS, level="tiles"):
    """Adds 1 to a counter, and gives its old value. The `count`-th claim sets it back to 0.

    One thread claims, and tells the block through `scratch`. A load role is one thread, so it
    needs none.
    """

    tile_counter: TensorValue
    count: ScalarValue
    scratch: SharedValue | None = None

    waits_for = "its next tile's number"

    def check(self) -> str | None:
        fits = self.tile_counter.dtype == self.count.dtype == self.result.dtype == uint32
        return None if fits else "its counter, its count and its result must be u32"
