"""Vectors that span several short rows, such as the pixels of a picture with three channels.

    %x = load(%t, [%i + i, %c0 + c]) : f32[c:3, i:512] lanes(i:32*4) warps(i:4*128)
        →
    %x = if(the rows are 3 apart, aligned, and not masked) { three vectors of 4 }
         else { twelve masked loads }

Each thread tests for itself, which also finds the threads at a ragged edge. An access with `rows`
needs no test, as `vectorize` has proved all that.
"""

from __future__ import annotations

from math import gcd, lcm

import numpy as np

from warploom.ir import Axis, Block, Tile, Value, constant_of, ops
from warploom.ir.aliasing import read_only
from warploom.ir.dtypes import int32, int64
from warploom.passes.analysis.accesses import VECTOR_BYTES, contiguous_axis
from warploom.passes.analysis.comparisons import conjuncts
from warploom.passes.analysis.dense_rows import DenseRows
from warploom.passes.analysis.effects import sole_accesses
from warploom.passes.lower import global_memory
from warploom.passes.lower.coalesce import coalesced
from warploom.passes.lower.registers import along, interleaved, numbered, pick, stacked
from warploom.passes.lower.threads import Threads, held

_TRADED = 3, 5, 7
"""The vectors of a run. The selects that sort them grow as the square of their number."""


def packed_rows(b: Threads, op: ops.Load | ops.Store) -> PackedRows | None:
    """An access of which each thread has runs of whole rows, if those make wider vectors."""
    if op.rows and op.vector:
        return PackedRows(b, op, DenseRows(op.vector[0], *op.rows, op.vector[1]))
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
    may_be_dense = stride.value in (None, length) and length % stride.divisor == 0 and moved == 1
    narrow = op.vector[1] if op.vector else 1
    if not may_be_dense or width <= narrow or 2 * narrow * tile.dtype.bytes >= VECTOR_BYTES:
        return None
    packed = PackedRows(b, op, DenseRows(inner, outer, length, width))
    packed.test(dimension, run)
    return packed


class PackedRows:
    """An access whose rows are laid end to end along their outer axis, as they are in memory."""

    def __init__(self, b: Threads, op: ops.Load | ops.Store, rows: DenseRows) -> None:
        self.b, self.op, self.rows, self.own = b, op, rows, held(op.tile)
        self.vector, group = (rows.outer, rows.width), (rows.outer, rows.run)
        starts = range(0, lcm(rows.width, rows.length), rows.width)
        self.first = along(b, global_memory.offsets(b, op, op.tile, group), rows.inner, 0)
        """The offset of each group of rows that makes whole vectors."""
        self.offset = interleaved(b, [b.add(self.first, start) for start in starts], rows.outer)
        self.is_dense: Value | None = None
        self.mask = global_memory.mask_of(b, op.mask, group) if op.rows else None
        if self.mask:
            self.mask = along(b, self.mask, rows.inner, 0)
            if rows.outer in self.mask.tile.sizes:
                self.mask = interleaved(b, [self.mask] * len(starts), rows.outer)

    def test(self, dimension: int, run: int) -> None:
        """Use the vectors only if a dimension's stride, each run's address and the mask allow."""
        b, op, rows = self.b, self.op, self.rows
        starts = along(b, self.first, rows.outer, slice(None, None, run // rows.run))
        tests = [b.equal(b.apply("and", starts, rows.width - 1), 0)]
        if op.tensor.tensor.strides[dimension].value is None:
            stride = b.value(ops.Stride(op.tensor, dimension), Tile(int64))
            tests.append(b.equal(stride, rows.length))
        tests += [b.get(part) for part in conjuncts(op.mask) if not constant_of(part)]
        self.is_dense = b.all_of(
            pick(b, [test], np.array([number]), Tile(test.dtype))
            for test in tests
            for number in range(test.tile.elements)
        )

    def access(self) -> Value | None:
        if isinstance(self.op, ops.Load):
            return self.load(self.op)
        self.store(self.op)
        return None

    def load(self, op: ops.Load) -> Value:
        b, (inner, outer, length, _) = self.b, self.rows
        constant = not b.target.early_launch and read_only(op.tensor, b.written)
        fill = b.broadcast(b.get(op.fill) if op.fill else b.constant(0, op.tile.dtype), self.own)
        packed = self.packed(fill)
        place = op.tensor, self.offset, self.mask, packed if op.fill and self.mask else None
        vectors = ops.LoadGlobal(*place, self.vector, constant)
        if self.is_dense:
            with b.inside(Block()) as wide:
                wide.yields = (b.value(vectors, packed.type),)
            with b.inside(Block()) as narrow:
                narrow.yields = (self.packed(global_memory.load(b, op)),)
            loaded = b.value(ops.If(self.is_dense, wide, narrow), packed.type)
        else:
            loaded = b.value(vectors, packed.type)
        columns = [along(b, loaded, outer, slice(x, None, length)) for x in range(length)]
        padding = [along(b, fill, inner, x) for x in range(length, self.own.sizes[inner])]
        return stacked(b, columns + padding, inner)

    def store(self, op: ops.Store) -> None:
        b = self.b
        mask = b.all_of([self.mask, b.owner(op.tile.layout, in_cluster=True)])
        value = self.packed(b.get(op.value))
        if lanes := self.neighbouring_lanes():
            self.store_coalesced(value, mask, lanes)
            return
        vectors = ops.StoreGlobal(op.tensor, self.offset, value, mask, self.vector)
        if not self.is_dense:
            b.emit(vectors)
            return
        with b.inside(Block()) as wide:
            b.emit(vectors)
        with b.inside(Block()) as narrow:
            global_memory.store(b, op)
        b.emit(ops.If(self.is_dense, wide, narrow))

    def neighbouring_lanes(self) -> int:
        """The lanes whose runs of several vectors lie back to back, if any may store another's."""
        op, (_, outer, length, width) = self.op, self.rows
        assert op.tile.layout
        first, run = op.tile.layout.lanes[0], op.tile.layout.run(outer, op.tile.sizes[outer])
        if not op.rows or (first.axis, first.stride) != (outer, run) or first.size.bit_count() > 1:
            return 0
        is_alone = op in sole_accesses(self.b.launch.body)
        return first.size if is_alone and run * length // width in _TRADED else 0

    def store_coalesced(self, value: Value, mask: Value | None, lanes: int) -> None:
        b, op, (_, outer, length, width) = self.b, self.op, self.rows
        assert op.tile.layout
        count = op.tile.layout.run(outer, op.tile.sizes[outer]) * length // width

        def traded(value: Value, size: int) -> list[Value]:
            """Of a value with so many registers for each vector."""
            runs = value.tile.sizes[outer] // (count * size)
            numbers = numbered(value.tile)
            dimension = list(value.tile.sizes).index(outer)
            kind = Tile.of(value.dtype, (*value.tile.without(outer).axes, Axis(outer, runs * size)))
            places = np.arange(runs * count * size).reshape(runs, count, size)
            parts = (numbers.take(places[:, i].ravel(), dimension) for i in range(count))
            return coalesced(b, [pick(b, [value], part, kind) for part in parts], lanes)

        masks: list[Value | None] = [mask] * count
        if mask and outer in mask.tile.sizes:
            masks = [b.less(0, x) for x in traded(b.cast(mask, int32), 1)]
        back = b.mul(b.remainder(b.lane, lanes), (1 - count) * width)
        first = b.add(along(b, self.offset, outer, slice(None, None, count)), b.cast(back, int64))
        for place, (vector, live) in enumerate(zip(traded(value, width), masks, strict=True)):
            offset = b.add(first, place * lanes * width)
            b.emit(ops.StoreGlobal(op.tensor, offset, vector, live, self.vector))

    def packed(self, value: Value) -> Value:
        """A thread's share of the tile in memory's order, without the rows' padding."""
        columns = [along(self.b, value, self.rows.inner, x) for x in range(self.rows.length)]
        return interleaved(self.b, columns, self.rows.outer)
