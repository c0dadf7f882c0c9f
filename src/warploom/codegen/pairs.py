"""Which registers of a tile of narrow elements share a 32-bit word.

Vector accesses and matrix instructions take 16-bit floats in pairs, and bytes in pairs of pairs. If
a cast makes the same groups, and loops and fences carry them whole, no instruction is spent on
repacking. So each use says how far apart its partners are in the tile's row-major order, and those
distances spread to wherever the tile comes from.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from math import prod

import numpy as np
from numpy.typing import NDArray

from warploom.ir import Block, Op, Tile, Value, ops
from warploom.ir.dtypes import int8, uint8
from warploom.ir.layout import expand

Distances = tuple[int, ...]
"""From a register to its partner, and then from that pair to the next."""


class Pairs:
    """The pairs of every tile in a kernel."""

    def __init__(self, body: Block) -> None:
        self._distances: dict[Value, Distances] = {}
        relevant = [op for op in body.walk() if any(map(_pairable, (*op.results, *op.operands)))]
        # What a use needs counts for more than what a load happens to bring.
        for wishes in (_needed, _brought):
            for op in relevant:
                for value, distances in wishes(op):
                    self._settle(value, distances)
            while sum(self._spread(op) for op in reversed(relevant)):
                pass

    def groups(self, value: Value) -> NDArray[np.int64]:
        """The numbers of a tile's registers, in one row for each word."""
        distances = self._distances.get(value, (1,) * (_pairable(value) and value.dtype.is_float))
        firsts = np.arange(value.tile.elements)
        for distance in distances:
            firsts = firsts[firsts // distance % 2 == 0]
        return firsts[:, None] + expand(tuple((2, distance) for distance in distances))

    def _settle(self, value: Value, distances: Distances) -> bool:
        if value in self._distances or not _pairable(value):
            return False
        distances = distances[: 2 // value.dtype.bytes]
        steps = pairwise([*sorted(distances), value.tile.elements])
        if min(distances) <= 0 or any(longer % (2 * shorter) for shorter, longer in steps):
            return False
        self._distances[value] = distances
        return True

    def _spread(self, op: Op) -> int:
        """Pass distances through an op, and count those that are new."""
        if isinstance(op, ops.Pick) and op.result in self._distances:
            numbers = op.numbers
            distances = tuple(int(numbers[x] - numbers[0]) for x in self._distances[op.result])
            return sum(self._settle(source, distances) for source in op.sources)
        changes = 0
        for family in _families(op):
            if decided := [value for value in family if value in self._distances]:
                changes += sum(self._settle(value, self._distances[decided[0]]) for value in family)
        return changes


def _pairable(value: Value) -> bool:
    if not isinstance(tile := value.type, Tile) or tile.elements % 2:
        return False
    return tile.dtype.bytes <= 2 if tile.dtype.is_float else tile.dtype in (int8, uint8)


def _along(value: Value, vector: ops.Vector | None) -> Iterator[tuple[Value, Distances]]:
    if vector and vector[1] > 1 and value.dtype.is_float:
        distance = prod(axis.size for axis in value.axes if axis.name > vector[0])
        yield value, (distance, 2 * distance)[: vector[1] // 2]


def _needed(op: Op) -> Iterator[tuple[Value, Distances]]:
    if isinstance(op, ops.Mma | ops.Wgmma | ops.StoreMatrix | ops.Wmma | ops.Mfma):
        yield from ((fragment, (1, 2)) for fragment in op.operands)
    elif isinstance(op, ops.Repack) or (isinstance(op, ops.Shuffle) and op.tile.dtype.bytes == 1):
        yield op.tile, (1, 2)
    elif isinstance(op, ops.StoreGlobal | ops.StoreShared | ops.AtomicGlobal) and op.value:
        yield from _along(op.value, op.vector)


def _brought(op: Op) -> Iterator[tuple[Value, Distances]]:
    if isinstance(op, ops.LoadGlobal | ops.LoadShared):
        yield from _along(op.result, op.vector)


def _families(op: Op) -> list[tuple[Value, ...]]:
    """The sets of values that hold the same registers before, within and after an op."""
    rows: list[tuple[Value, ...]]
    match op:
        case ops.For():
            rows = [op.carried, op.initial, op.body.yields]
        case ops.While():
            rows = [op.body.arguments, op.test.arguments, op.initial, op.body.yields]
        case ops.If():
            rows = [op.then.yields, op.otherwise.yields]
        case ops.Await() | ops.WgmmaFence():
            rows = [op.tiles]
        case ops.Shuffle():
            rows = [(op.tile,)]
        case ops.Apply(function="select" | "cast" | "add" | "sub" | "mul" | "max" | "min"):
            rows = [(value,) for value in op.arguments if value.type == op.result.type]
        case _:
            return []
    return list(zip(*rows, op.results, strict=True))
