"""How threads carry out `sort` and `take`: the form of the keys, and the shared memory needed."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from warploom.ir import Axis, Block, DType, Shared, Value, arithmetic, ops
from warploom.ir.arithmetic import Array
from warploom.ir.dtypes import float64, uint8, uint32, uint64
from warploom.ir.memo import Memo, Recursion, each
from warploom.targets import Target

FRACTION_BITS = 52
"""A float64 from 2**52 up to 2**53 is an integer, and has this many bits to fill."""


class Keys(NamedTuple):
    """Numbers that order a sort's elements, and from which its results can be read.

    From the top they hold the element's rank, its label, and whether it was -0.0.
    """

    words: tuple[DType, ...]
    """With two, the first is the rank alone."""
    low_bits: int
    """Those below the rank."""

    @staticmethod
    def of(op: ops.Sort, target: Target) -> Keys:
        dtype = op.tile.dtype
        low = max(op.limit - 1, 1).bit_length() + dtype.is_float if op.labels else 0
        if dtype.bits + low <= uint32.bits:
            return Keys((uint32,), low)
        if dtype.bits + low <= FRACTION_BITS and target.fast_float64:
            # It compares in one instruction, and in a unit that is otherwise idle.
            return Keys((float64,), low)
        return Keys((uint64,) if dtype.bits + low <= uint64.bits else (uint64, uint32), low)

    @property
    def bytes(self) -> int:
        return sum(word.bytes for word in self.words)


def sorted_axes(block: Block) -> set[str]:
    """The axes whose size must be a power of two."""
    return {axis for op in block.find(ops.Sort) for axis in (op.axis, op.places)}


def reordered_axes(block: Block) -> set[str]:
    """The axes along which elements change places, so that they cannot be walked in tiles."""
    return sorted_axes(block) | {op.axis for op in block.find(ops.Take)}


def scratch_for(op: ops.Sort | ops.Take, target: Target) -> Shared | None:
    tile = op.tile.tile
    assert tile.layout
    if isinstance(op, ops.Take):
        inner = next((digit.axis for digit in tile.layout.lanes if digit.axis), op.axis)
        axes = sorted(tile.axes, key=lambda axis: axis.name == inner)
        return None if flipped_bits(op) is not None else Shared(tile.dtype, tuple(axes))
    size = sum(sort_bytes(op, word) for word in Keys.of(op, target).words)
    return Shared(uint8, (Axis("_byte", size),))


def sort_bytes(op: ops.Sort, word: DType) -> int:
    """The room for one word of the keys: of those that warps exchange, and then of the results."""
    tile, layout = op.tile.tile, op.tile.tile.layout
    assert layout
    count = op.results[0].tile.elements
    if any(digit.axis == op.axis for digit in layout.warps):
        held = (
            layout.held(*x) if x.name != op.axis else -(-layout.held(*x) // 2) for x in tile.axes
        )
        count = max(count, prod(held) * prod(digit.size for digit in layout.digits))
    return -(-count * word.bytes // 16) * 16


def flipped_bits(op: ops.Take) -> int | None:
    """c, if it takes each position's partner `position ^ c`, and a warp holds both of them."""
    tile, layout = op.tile.tile, op.tile.tile.layout
    size = tile.sizes[op.axis]
    if not layout or op.result.type != tile or op.index.axes != (Axis(op.axis, size),):
        return None
    if (index := Memo(_known)(op.index)) is None:
        return None
    flips, own = int(index[0]), np.arange(op.extent)
    if not np.array_equal(index[: op.extent], own ^ flips) or not np.isin(own ^ flips, own).all():
        return None
    digits = [digit for digit in layout.digits if digit.axis == op.axis]
    if any((digit.size * digit.stride).bit_count() > 1 for digit in digits):
        return None
    far = sum((x.size - 1) * x.stride for x in layout.warps + layout.blocks if x.axis == op.axis)
    return None if flips & far or flips >= size & -size else flips


def _known(value: Value) -> Recursion[Value, Array | None]:
    """The elements of a tile with one axis, if they follow from its positions and constants."""
    match value.op:
        case ops.Constant(number):
            return np.asarray(number, value.dtype.numpy)
        case ops.Iota():
            return np.arange(value.tile.elements).astype(value.dtype.numpy)
        case ops.Apply(function, arguments):
            known = [x for x in (yield from each(arguments)) if x is not None]
            if len(known) == len(arguments):
                return arithmetic.apply(function, known, value.dtype)
    return None
