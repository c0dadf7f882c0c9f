"""Vectors that span several short rows, such as the pixels of a picture with three channels.

    %x = load(%t, [%i + i, %c0 + c]) : f32[c:3, i:512] lanes(i:32*4) warps(i:4*128)
        →
    %x = if(the rows are 3 apart, aligned, and not masked) { three vectors of 4 }
         else { twelve masked loads }

Code is not specialised on strides, so each thread tests for itself. The same test finds the
threads at a ragged edge.
"""

from __future__ import annotations

from math import gcd

import numpy as np

from warploom.ir import Axis, Block, Tile, Value, constant_of, ops
from warploom.ir.aliasing import read_only
from warploom.ir.dtypes import int64
from warploom.passes.analysis.accesses import VECTOR_BYTES, contiguous_axis
from warploom.passes.analysis.comparisons import conjuncts
from warploom.passes.lower import global_memory
from warploom.passes.lower.registers import along, numbered, pick
from warploom.passes.lower.threads import Threads, held

_FLAT = "_flat"
"""The axis of the elements of one run of rows, as they lie in memory."""


def packed_rows(b: Threads, op: ops.Load | ops.Store) -> PackedRows | None:
    """An access of which each thread has runs of whole rows, if those make wider vectors."""
    tile, inner, tensor = op.tile, contiguous_axis(op), op.tensor.tensor
    if not b.launch.register_tile or not inner or not tile.layout:
        return None
    dimension = next(i for i, x in enumerate(op.indices) if (inner, 1) in x.steps) - 1
    steps = op.indices[dimension].steps if dimension >= 0 else ()
    outer, length = next((axis for axis, step in steps if step == 1), None), tile.sizes[inner]
    if not outer or len(op.indices[dimension + 1].steps) > 1 or held(tile).sizes[inner] < length:
        return None
    if any(outer in index.origin.tile.sizes for index in op.indices):
        return None
    moved = sum(outer in dict(index.steps) for index in op.indices)
    stride, run = tensor.strides[dimension], tile.layout.run(outer, tile.sizes[outer])
    width = gcd(max(min(tensor.align, VECTOR_BYTES) // tile.dtype.bytes, 1), run * length)
    may_be_dense = stride.value is None and length % stride.divisor == 0 and moved == 1
    narrow = op.vector[1] if op.vector else 1
    if not may_be_dense or width <= narrow or 2 * narrow * tile.dtype.bytes >= VECTOR_BYTES:
        return None
    return PackedRows(b, op, dimension, Axis(outer, run), Axis(inner, length), width)


class PackedRows:
    def __init__(
        self,
        b: Threads,
        op: ops.Load | ops.Store,
        dimension: int,
        rows: Axis,
        row: Axis,
        width: int,
    ) -> None:
        self.b, self.op, self.own, self.vector = b, op, held(op.tile), (_FLAT, width)
        runs = Axis(rows.name, self.own.sizes[rows.name] // rows.size)
        others = self.own.without(row.name).without(rows.name).axes
        flat = Axis(_FLAT, rows.size * row.size)
        self.flat = Tile.of(self.own.dtype, (*others, runs, flat))

        places = dict(zip(self.flat.sizes, np.indices(self.flat.shape), strict=True))
        places[rows.name] = places[rows.name] * rows.size + places[_FLAT] // row.size
        places[row.name] = places[_FLAT] % row.size
        self.numbers = numbered(self.own)[tuple(places[axis] for axis in self.own.sizes)]
        """For each element in memory's order, its register."""

        every = b.broadcast(global_memory.offsets(b, op, op.tile, None), self.own)
        starts = along(b, along(b, every, row.name, 0), rows.name, slice(None, None, rows.size))
        count = Axis(_FLAT, flat.size // width)
        self.offset = b.add(starts, b.mul(b.iota(count), width))
        stride = b.value(ops.Stride(op.tensor, dimension), Tile(int64))
        tests = [b.equal(stride, row.size), b.equal(b.apply("and", starts, width - 1), 0)]
        tests += [b.get(part) for part in conjuncts(op.mask) if not constant_of(part)]
        self.tests = [
            pick(b, [test], np.array([number]), Tile(test.dtype))
            for test in tests
            for number in range(test.tile.elements)
        ]

    def access(self) -> Value | None:
        if isinstance(self.op, ops.Load):
            return self.load(self.op)
        self.store(self.op)
        return None

    def load(self, op: ops.Load) -> Value:
        b = self.b
        constant = not b.target.early_launch and read_only(op.tensor, b.written)
        with b.inside(Block()) as wide:
            vectors = ops.LoadGlobal(op.tensor, self.offset, None, None, self.vector, constant)
            wide.yields = (b.value(vectors, self.flat),)
        with b.inside(Block()) as narrow:
            narrow.yields = (pick(b, [global_memory.load(b, op)], self.numbers, self.flat),)
        loaded = b.value(self.branch(wide, narrow), self.flat)
        return pick(b, [loaded], np.argsort(self.numbers.ravel()), self.own)

    def store(self, op: ops.Store) -> None:
        b = self.b
        with b.inside(Block()) as wide:
            value = pick(b, [b.get(op.value)], self.numbers, self.flat)
            owner = b.owner(op.tile.layout, in_cluster=True)
            b.emit(ops.StoreGlobal(op.tensor, self.offset, value, owner, self.vector))
        with b.inside(Block()) as narrow:
            global_memory.store(b, op)
        b.emit(self.branch(wide, narrow))

    def branch(self, wide: Block, narrow: Block) -> ops.If:
        is_dense = self.b.all_of(self.tests)
        assert is_dense
        return ops.If(is_dense, wide, narrow)
