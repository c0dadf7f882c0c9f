"""`copy_rows` and `store_rows`: matrices whose rows may lie anywhere, 16 bytes to a lane.

A lane has worked out where one row starts and whether it exists. It passes the start on by a
shuffle to the lanes that copy that row, and the answer by a ballot. Only the part of an address
that differs from row to row is shuffled, so a window that slides over fixed rows needs no
shuffle in its loops.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from functools import cache
from itertools import islice

from warploom.ir import Digit, Layout, Tile, Value, constant_of, ops
from warploom.ir.dtypes import uint32
from warploom.passes.analysis.accesses import VECTOR_BYTES
from warploom.passes.analysis.affine import Affine
from warploom.passes.lower import global_memory, registers, shared_memory
from warploom.passes.lower.threads import Threads, held
from warploom.passes.lower.tma import span_of

RowAccess = ops.CopyRows | ops.StoreRows


def copy_rows(b: Threads, op: ops.CopyRows) -> None:
    tile, vector = _as_moved(op)
    addresses = shared_memory.addresses(b, shared_memory.buffer(b, op.buffer), tile, vector)
    for row, (offset, mask) in enumerate(_rows(b, op)):
        address = registers.along(b, addresses, op.rows.axes[0].name, row)
        b.emit(ops.CopyAsync(address, op.tensor, offset, VECTOR_BYTES, mask))


def store_rows(b: Threads, op: ops.StoreRows) -> None:
    kind, source, (tile, vector) = op.staging.shared, op.value.tile, _as_moved(op)
    (outer, height), (inner, width) = kind.axes
    assert source.layout and tile.layout
    panel = shared_memory.Buffer(kind, b.add(b.get(op.staging), b.mul(b.warp, kind.slot_bytes)))
    written, read = (
        Tile.of(kind.dtype, kind.axes, Layout(x.lanes)) for x in (source.layout, tile.layout)
    )
    rows = _rows(b, op)
    for top in registers.corners(source, outer, height):
        band = list(islice(rows, held(read).sizes[outer]))
        for number, left in enumerate(registers.corners(source, inner, width)):
            spans = {
                outer: span_of(source, outer, top, height),
                inner: span_of(source, inner, left, width),
            }
            value = b.broadcast(registers.window(b, b.get(op.value), spans), held(written))
            b.emit(ops.Barrier("warp"))
            shared_memory.write(b, panel, written, value)
            b.emit(ops.Barrier("warp"))
            vectors, own = shared_memory.read(b, panel, read), slice(number, number + 1)
            for row, (offsets, masks) in enumerate(band):
                offset, mask = (
                    registers.along(b, offsets, inner, own),
                    masks and registers.along(b, masks, inner, own),
                )
                value = registers.along(b, vectors, outer, row)
                b.emit(ops.StoreGlobal(op.tensor, offset, value, mask, vector))


def _as_moved(op: RowAccess) -> tuple[Tile, ops.Vector]:
    """The tile, in the layout of the threads that move each of its vectors."""
    owners, movers = op.rows.tile.layout, op.columns.tile.layout
    assert owners and movers
    across, copies = movers.lanes
    lanes = across, Digit(op.rows.axes[0].name, copies.size, 1)
    tile = Tile(op.tile.dtype, op.tile.axes, Layout.of(lanes, owners.warps))
    return tile, (op.columns.axes[0].name, across.stride)


def _rows(b: Threads, op: RowAccess) -> Iterator[tuple[Value, Value | None]]:
    """For each row that a thread takes part in, the offsets of its vectors and their mask."""
    (tile, vector), outer = _as_moved(op), op.rows.axes[0].name
    assert tile.layout
    starts, regular = _row_starts(b, op)
    offsets = global_memory.offsets(b, regular, tile, vector)
    columns = global_memory.mask_of(b, op.columns, vector)
    first = b.quotient(b.lane, tile.layout.lanes[0].size)
    live_rows = cache(lambda register: _live_rows(b, op, register, first, columns))
    for row, position in enumerate(registers.offsets_of(tile, outer).tolist()):
        register, lane = _holder(op.rows.tile, position)
        offset, bits = registers.along(b, offsets, outer, row), live_rows(register)
        if starts:
            start = registers.along(b, starts, outer, register)
            offset = b.add(b.shuffle("index", start, b.add(first, lane)), offset)
        yield offset, b.apply("ne", b.apply("and", bits, 1 << lane), 0) if bits else columns


def _holder(vector: Tile, position: int) -> tuple[int, int]:
    """The register and the lane that hold a position of a vector, counted from its warp's first."""
    assert vector.layout
    lane, weight = 0, 1
    for axis, size, stride in vector.layout.lanes:
        digit = position // stride % size if axis else 0
        position, lane, weight = position - digit * stride, lane + digit * weight, weight * size
    return registers.offsets_of(vector, vector.axes[0].name).tolist().index(position), lane


def _row_starts(b: Threads, op: RowAccess) -> tuple[Value | None, ops.Access]:
    """The gathered part of each row's offset, if it has one, and the access without that part."""
    starts, indices = b.constant(0), []
    for dimension, index in enumerate(op.indices):
        sum_ = b.ranges.affine(index.origin)
        terms = {b.get(term): factor for term, factor in sum_.terms.items()}
        gathered = {term: factor for term, factor in terms.items() if term.axes}
        stride = global_memory.stride_of(b, op.tensor, dimension)
        starts = b.add(starts, b.mul(Affine(terms=gathered).build(b), stride))
        rest = Affine(sum_.constant, {}, terms) - Affine(terms=gathered)
        steps = (*index.steps, *((axis.name, step) for axis, step in sum_.steps.items()))
        indices.append(index._replace(origin=rest.build(b), steps=steps))
    regular = copy(op)
    regular.indices = tuple(indices)
    return starts if starts.axes else None, regular


def _live_rows(
    b: Threads, op: RowAccess, register: int, first: Value, columns: Value | None
) -> Value | None:
    """A bit for each row from the thread's first on, which is set where it is to be read."""
    if constant_of(op.rows):
        return None
    own = registers.along(b, b.get(op.rows), op.rows.axes[0].name, register)
    bits = b.apply("shr", b.value(ops.Ballot(own), Tile(uint32)), b.cast(first, uint32))
    return b.select(columns, bits, 0) if columns else bits
