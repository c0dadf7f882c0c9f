"""Which registers of a 16-bit float tile share a 32-bit word.

Vector accesses and matrix instructions take such registers in pairs. If a cast makes the same
pairs, and loops and fences carry them whole, no instruction is spent on repacking. So each use
says how far apart its partners are in the tile's row-major order, and that distance spreads to
wherever the tile comes from.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np
from numpy.typing import NDArray

from warploom.ir import Block, Op, Tile, Value, ops


class Pairs:
    """The pairs of every tile in a kernel."""

    def __init__(self, body: Block) -> None:
        self._distances: dict[Value, int] = {}
        self._quads = {op.a for op in body.find(ops.Wgmma) if op.a.dtype.bytes == 1}
        """Fragments of bytes, which must be packed before the fence that they come from."""
        relevant = [op for op in body.walk() if any(map(_pairable, (*op.results, *op.operands)))]
        # What a use needs counts for more than what a load happens to bring.
        for wishes in (_needed, _brought):
            for op in relevant:
                for value, distance in wishes(op):
                    self._settle(value, distance)
            while sum(self._spread(op) for op in reversed(relevant)):
                pass

    def groups(self, value: Value) -> NDArray[np.int64]:
        """The numbers of a tile's registers, in one row for each word."""
        numbers = np.arange(value.tile.elements)
        if not _pairable(value):
            return numbers.reshape(-1, 4 if value in self._quads else 1)
        distance = self._distances.get(value, 1)
        return numbers.reshape(-1, 2, distance).transpose(0, 2, 1).reshape(-1, 2)

    def _settle(self, value: Value, distance: int) -> bool:
        if value in self._distances or not _pairable(value):
            return False
        if distance <= 0 or value.tile.elements % (2 * distance):
            return False
        self._distances[value] = distance
        return True

    def _spread(self, op: Op) -> int:
        """Pass distances through an op, and count those that are new."""
        if isinstance(op, ops.Pick) and op.result in self._distances:
            numbers = op.numbers
            distance = int(numbers[self._distances[op.result]] - numbers[0])
            return sum(self._settle(source, distance) for source in op.sources)
        changes = 0
        for family in _families(op):
            if decided := [value for value in family if value in self._distances]:
                changes += sum(self._settle(value, self._distances[decided[0]]) for value in family)
        return changes


def _pairable(value: Value) -> bool:
    tile = value.type
    halves = isinstance(tile, Tile) and tile.dtype.is_float and tile.dtype.bytes == 2
    return halves and value.tile.elements % 2 == 0


def _along(value: Value, vector: ops.Vector | None) -> Iterator[tuple[Value, int]]:
    if vector and vector[1] > 1:
        yield value, prod(axis.size for axis in value.axes if axis.name > vector[0])


def _needed(op: Op) -> Iterator[tuple[Value, int]]:
    if isinstance(op, ops.Mma | ops.Wgmma | ops.StoreMatrix | ops.Wmma | ops.Mfma):
        yield from ((fragment, 1) for fragment in op.operands)
    elif isinstance(op, ops.StoreGlobal | ops.StoreShared | ops.AtomicGlobal) and op.value:
        yield from _along(op.value, op.vector)


def _brought(op: Op) -> Iterator[tuple[Value, int]]:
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
        case ops.Apply(function="select" | "cast" | "add" | "sub" | "mul"):
            rows = [(value,) for value in op.arguments if value.type == op.result.type]
        case _:
            return []
    return list(zip(*rows, op.results, strict=True))
