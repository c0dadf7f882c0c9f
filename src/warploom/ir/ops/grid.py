"""Tile-level ops by which the blocks of a launch work together."""

from __future__ import annotations

from warploom.ir.core import Effect, Op, ScalarValue, SharedValue, TensorValue
from warploom.ir.dtypes import int64, uint32

_EFFECTS = Effect.READ | Effect.WRITE | Effect.STATE


class GridBarrier(Op, name="grid_barrier", effects=_EFFECTS, level="tiles"):
    """Waits for all `count` blocks of a cooperative launch, and orders their global accesses."""

    arrivals: TensorValue
    count: ScalarValue

    waits_for = "a grid barrier"

    def check(self) -> str | None:
        return None if self.arrivals.dtype == uint32 else "it counts in a tensor of u32"


class Signal(Op, name="signal", effects=_EFFECTS, level="tiles"):
    """Adds to a counter once the block's accesses so far are over, and waits for no other block.

    A counter is the first int64 of a row of `counters`. All start as 0, and only grow.
    """

    counters: TensorValue
    place: ScalarValue
    amount: ScalarValue

    waits_for = "its stores, to signal them"

    def check(self) -> str | None:
        return _counter_problem(self.counters, self.place, self.amount)


class WaitFor(Op, name="wait_for", effects=Effect.READ | Effect.STATE, level="tiles"):
    """Waits until the counters from each of `firsts` to below its stop have reached its goal.

    The accesses that were signalled are then over. Any role may run it, at any time.
    """

    counters: TensorValue
    firsts: tuple[ScalarValue, ...]
    stops: tuple[ScalarValue, ...]
    goals: tuple[ScalarValue, ...]
    tensors: tuple[TensorValue, ...] = ()
    """What it waits for. They count as written here, so that no load of them moves past it."""
    lines: tuple[int, ...] = ()
    """The source lines of the loops that it waits for."""

    @property
    def waits_for(self) -> str:
        names = ", ".join(dict.fromkeys(x.hint or "a temporary" for x in self.tensors))
        lines = ", ".join(map(str, self.lines))
        return f"{names or 'other blocks'}, from line{'s' * (len(self.lines) > 1)} {lines}"

    def check(self) -> str | None:
        if not len(self.firsts) == len(self.stops) == len(self.goals):
            return "it needs a stop and a goal for each first counter"
        return _counter_problem(self.counters, *self.firsts, *self.stops, *self.goals)


def _counter_problem(counters: TensorValue, *numbers: ScalarValue) -> str | None:
    fits = counters.tensor.rank == 2 and all(x.dtype == int64 for x in (counters, *numbers))
    return None if fits else "it counts in the rows of a matrix, and all its operands are i64"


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
