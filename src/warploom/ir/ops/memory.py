"""Tile-level accesses to global memory."""

from __future__ import annotations

from typing import Literal

from warploom.ir.core import (
    Effect,
    Index,
    MaskValue,
    Op,
    ScalarValue,
    SharedValue,
    TensorValue,
    TileValue,
    Value,
)
from warploom.ir.dtypes import DType, int64, uint32, uint64
from warploom.ir.ops.values import misfit
from warploom.ir.types import Axis, Tile

AtomicFunction = Literal["add", "min", "max", "and", "or", "exchange", "cas", "load", "store"]
Order = Literal["relaxed", "acquire", "release", "acq_rel"]
ACQUIRING, RELEASING = ("acquire", "acq_rel"), ("release", "acq_rel")
Vector = tuple[str, int]
"""An axis, and how many neighbouring elements along it move in one instruction."""
Rows = tuple[str, int]
"""An axis along which an access's rows lie back to back, and their length without padding.

Vectors then run on from one row into the next."""


def adds_narrow_floats(function: AtomicFunction, dtype: DType) -> bool:
    """Whether an atomic is of the one kind that some chips run on vectors."""
    return function == "add" and dtype.is_float and dtype.bits <= 32


class Access(Op):
    """An access to the elements of `tensor` at `indices`, one for each dimension."""

    tensor: TensorValue
    indices: tuple[Index, ...]

    @property
    def tile(self) -> Tile:
        """The type of what moves. Its axes are exactly those of the indices."""
        return self.result.tile

    def check(self) -> str | None:
        if len(self.indices) != self.tensor.tensor.rank:
            return f"{self.tensor.type} takes {self.tensor.tensor.rank} indices"
        if any(index.origin.dtype != int64 for index in self.indices):
            return "indices must be i64"
        names = {name for index in self.indices for name, _ in (*index.steps, *index.origin.axes)}
        if names != set(self.tile.sizes) or self.tile.dtype != self.tensor.dtype:
            return f"{self.tile} does not have the indices' axes and the tensor's dtype"
        tiles: list[Value] = [value for value in self.operands if value.axes]
        if not self.tile.layout:
            tiles = [value for value in tiles if not value.tile.layout]
        return next(filter(None, (misfit(value, self.tile) for value in tiles)), None)


class Load(Access, name="load", returns="tile", effects=Effect.READ, level="tiles"):
    """A tile from a tensor. Positions that are masked or outside read `fill`, or else 0."""

    mask: MaskValue | None = None
    fill: TileValue | None = None
    clipped: bool = False
    """The mask says no more than the tensor's own bounds do."""
    vector: Vector | None = None
    conditional: bool = False
    """The mask also hides positions that exist, as the author's `where=` does."""
    common: bool = False
    """All blocks of a cluster load the same tile here, the same number of times."""
    inside: tuple[int, ...] = ()
    """The dimensions along which the mask is known to keep it inside the tensor."""
    realigned: bool = False
    """Its vectors need be neither aligned nor masked as a whole: lanes pass one another bytes."""
    trimmed: str | None = None
    """An axis along which nothing needs the positions beyond the tensor to be 0."""
    rows: Rows | None = None
    patch: TileValue | None = None
    """What one row reads in place of memory, wherever it is not masked or outside."""
    patch_row: ScalarValue | None = None
    """Which row of the tile that is, along the axis that `patch` lacks. It may be none of them."""
    streamed: bool = False
    """A load role is to fetch it ahead, though no dot reads it."""

    @property
    def patched_axis(self) -> Axis | None:
        """None if there is no patch, or the tile is a single row."""
        return next((x for x in self.tile.axes if self.patch and x not in self.patch.axes), None)

    def check(self) -> str | None:
        if (self.patch and Tile(int64)) != (self.patch_row and self.patch_row.type):
            return "it takes a patch and an i64 scalar for its row, or neither"
        if self.patch and len(self.tile.axes) - len(self.patch.axes) > 1:
            return f"{self.patch.type} is no row of {self.tile}"
        return super().check()


class Store(Access, name="store", effects=Effect.WRITE, level="tiles"):
    """A tile to a tensor."""

    value: TileValue
    mask: MaskValue | None = None
    clipped: bool = False
    """The mask says no more than the tensor's own bounds do, and no index is far outside."""
    vector: Vector | None = None
    inside: tuple[int, ...] = ()
    realigned: bool = False
    rows: Rows | None = None

    @property
    def tile(self) -> Tile:
        return self.value.tile


class Atomic(
    Access, name="atomic", returns="tile", effects=Effect.READ | Effect.WRITE, level="tiles"
):
    """An atomic update for each position. It gives the old values, and 0 where it is masked.

    `load` has no value, `cas` alone has `expected`, and the result of `store` means nothing. The
    threads that hold copies of a position get its old value through `scratch`.
    """

    function: AtomicFunction
    value: TileValue | None = None
    expected: TileValue | None = None
    mask: MaskValue | None = None
    order: Order = "relaxed"
    scratch: SharedValue | None = None
    bins: int = 0
    """Each block is to gather its updates of the first so many elements in shared memory."""
    gathered: bool = False
    """All tiles update the same elements, so each block is to gather its own in registers."""
    vector: Vector | None = None


class Poll(Atomic, name="poll", returns="tile", effects=Effect.READ | Effect.WRITE, level="tiles"):
    """An atomic `load` of u64 words, by every thread that holds a position.

    With `value`, which an earlier poll gave, each thread loads its words again until all have the
    u32 `expected` in their upper half. So several polls can be under way before any is checked.
    """

    @property
    def waits_for(self) -> str:
        return "other blocks' totals" if self.value else ""

    def check(self) -> str | None:
        if (self.function, self.order, self.result.dtype) != ("load", "relaxed", uint64):
            return "it must be a relaxed load of u64"
        stamp = self.expected and self.expected.type
        if stamp != (self.value and Tile(uint32)):
            return "it takes a value and a u32 scalar to expect, or neither"
        return super().check()
