"""The types of IR values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

from warploom.ir.dtypes import DType
from warploom.ir.layout import Layout

LONGEST_DIMENSION = 2**48
"""Only an empty or a broadcast array could have a longer one."""
LONGEST_REGULAR_DIMENSION = 2**31 - 16
"""An aligned int32 coordinate can then lie past its end."""


class Axis(NamedTuple):
    """A named axis. Its size is 0 until the `tile` pass chooses one.

    Names are unique in a program: the second axis that the source calls `m` is `m'`, and the
    axis that `fuse` makes of `i` and `j` is `i/j`.
    """

    name: str
    size: int = 0

    def __str__(self) -> str:
        return f"{self.name}:{self.size}" if self.size else self.name


def labels(axis: str) -> list[str]:
    """The names by which a schedule may call an axis."""
    return [part.rstrip("'") for part in axis.split("/")]


@dataclass(frozen=True)
class Tile:
    """A dtype and a set of axes, kept sorted by name: `f32[m:128, n:256]`. A scalar has none.

    At the thread level a tile is what one thread holds in registers, and has no layout. Its
    registers are numbered in row-major order over the sorted axes.
    """

    dtype: DType
    axes: tuple[Axis, ...] = ()
    layout: Layout | None = None

    @staticmethod
    def of(dtype: DType, axes: Iterable[Axis], layout: Layout | None = None) -> Tile:
        """The tile over `axes`, in any order, with as much of `layout` as concerns them."""
        ordered = tuple(sorted(set(axes)))
        kept = layout.project({axis.name for axis in ordered}) if layout and ordered else None
        return Tile(dtype, ordered, kept)

    def __str__(self) -> str:
        if not self.axes:
            return self.dtype.short
        layout = f" {self.layout}" if self.layout else ""
        return f"{self.dtype.short}[{', '.join(map(str, self.axes))}]{layout}"

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def registers(self) -> int:
        """The 32-bit registers that each thread's share takes."""
        held = prod(self.layout.held(*axis) for axis in self.axes) if self.layout else self.elements
        return -(-held * self.dtype.bytes // 4)

    def astype(self, dtype: DType) -> Tile:
        return self if dtype is self.dtype else Tile(dtype, self.axes, self.layout)

    def without(self, axis: str) -> Tile:
        return Tile.of(self.dtype, (a for a in self.axes if a.name != axis), self.layout)


class Fact(NamedTuple):
    """What is known of an integer: its `value`, or else that it is a multiple of `divisor`."""

    value: int | None = None
    divisor: int = 1

    def __str__(self) -> str:
        if self.value is not None:
            return str(self.value)
        return "?" if self.divisor == 1 else f"{self.divisor}?"


@dataclass(frozen=True)
class Tensor:
    """An array in global memory, with the facts that code for it may rely on.

    `tensor(bf16, [16?, 64], [16?, 1], align=16)` has a multiple of 16 rows, which lie a multiple
    of 16 elements apart, 64 contiguous columns, and a first element at a multiple of 16 bytes.
    """

    dtype: DType
    shape: tuple[Fact, ...]
    strides: tuple[Fact, ...]
    """In elements."""
    align: int = 1
    regular: bool = False
    """Every size is from 1 to 2**31 - 16, and every stride from 1 element to under 2**40 bytes."""
    overlap: int = 0
    """Tensors that may share memory have the same number here. 0 shares with no other."""
    shifted: bool = False
    """The tensors that overlap this one are not all the very same view."""

    def __str__(self) -> str:
        parts = [self.dtype.short]
        parts += [f"[{', '.join(map(str, facts))}]" for facts in (self.shape, self.strides)]
        parts += [f"align={self.align}"] + ["regular"] * self.regular
        parts += [f"overlap={self.overlap}"] * bool(self.overlap) + ["shifted"] * self.shifted
        return f"tensor({', '.join(parts)})"

    @property
    def rank(self) -> int:
        return len(self.shape)

    def unaligned(self) -> Tensor:
        """The same, but its first element and its rows may start anywhere."""
        strides = tuple(Fact(fact.value) for fact in self.strides)
        return replace(self, strides=strides, align=self.dtype.bytes)


@dataclass(frozen=True)
class Shared:
    """`slots` buffers in shared memory, each for one tile, with the last axis contiguous.

    With a `swizzle` of 32, 64 or 128, the last axis is cut into panels of that many bytes, each
    panel holds all rows, and the 16-byte chunks of a row are permuted as TMA and wgmma expect.
    The last panel may be only partly used.
    """

    dtype: DType
    axes: tuple[Axis, ...]
    swizzle: int = 0
    slots: int = 1
    blocks: int = 1
    """The last axis is spread over so many blocks of a cluster, and each has room for its part."""
    align: int = 16
    """Where there is no swizzle, each slot starts at a multiple of so many bytes."""

    def __str__(self) -> str:
        parts = [f"{self.dtype.short}[{', '.join(map(str, self.axes))}]"]
        parts += [f"swizzle={self.swizzle}"] * bool(self.swizzle)
        parts += [f"slots={self.slots}"] * (self.slots != 1)
        parts += [f"blocks={self.blocks}"] * (self.blocks != 1)
        parts += [f"align={self.align}"] * (self.align != 16)
        return f"shared({', '.join(parts)})"

    @property
    def tile(self) -> Tile:
        return Tile.of(self.dtype, self.axes)

    @property
    def alignment(self) -> int:
        """The swizzle acts on address bits, so a buffer starts where its pattern does."""
        return 8 * self.swizzle or self.align

    @property
    def filled_bytes(self) -> int:
        """Those of one tile, in whole panels."""
        *outer, row = [1, *(axis.size for axis in self.axes)]
        row = row // self.blocks * self.dtype.bytes
        return prod(outer) * (row + -row % (self.swizzle or 1))

    @property
    def slot_bytes(self) -> int:
        return -(-self.filled_bytes // self.alignment) * self.alignment

    @property
    def bytes(self) -> int:
        return self.slots * self.slot_bytes


@dataclass(frozen=True)
class Handle:
    """An object that only its own ops look into."""

    kind: Literal["pipeline", "tensor_map", "variable"]

    def __str__(self) -> str:
        return self.kind


Type = Tile | Tensor | Shared | Handle
