"""Tile-level ops by which the blocks of a launch work together. Each has a word of uint32."""

from __future__ import annotations

from warploom.ir.core import Effect, Op, ScalarValue, SharedValue, TensorValue
from warploom.ir.dtypes import uint32

_EFFECTS = Effect.READ | Effect.WRITE | Effect.STATE


class GridBarrier(Op, name="grid_barrier", effects=_EFFECTS, level="tiles"):
    """Waits for all `count` blocks of a cooperative launch, and orders their global accesses."""

    arrivals: TensorValue
    count: ScalarValue

    def check(self) -> str | None:
        return None if self.arrivals.dtype == uint32 else "it counts in a tensor of u32"


class Draw(Op, name="draw", returns="scalar", effects=_EFFECTS, level="tiles"):
    """The next of `count` tickets. Whoever draws the last one sets the word back to 0.

    A block hears its ticket through `scratch`. A loader, which is one thread, needs none.
    """

    tickets: TensorValue
    count: ScalarValue
    scratch: SharedValue | None = None

    def check(self) -> str | None:
        fits = self.tickets.dtype == self.count.dtype == self.result.dtype == uint32
        return None if fits else "its tickets, its count and its result must be u32"
