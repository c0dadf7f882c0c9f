"""`copy_rows`, as the `cp.async` of a warpgroup.

A lane has worked out where one row starts and whether it exists. It passes the start on by a
shuffle to the lanes that copy that row, and the answer by a ballot. Only the part of an address
that differs from row to row is shuffled, so a window that slides over fixed rows needs no
shuffle in its loops.
"""

from __future__ import annotations

from copy import copy

from warploom.ir import Block, Digit, Layout, Op, Tile, Value, constant_of, ops
from warploom.ir.dtypes import uint32
from warploom.ir.rewrite import dependencies
from warploom.passes.analysis.accesses import VECTOR_BYTES
from warploom.passes.analysis.affine import Affine
from warploom.passes.lower import global_memory, registers, shared_memory
from warploom.passes.lower.threads import Threads
from warploom.passes.simplify.hoist import invariant

_MOST_KEPT_ROWS = 8
"""The starts of rows that a thread of the load role has registers for, beside its other work."""


def copy_rows(b: Threads, op: ops.CopyRows) -> None:
    (outer, height), (inner, _) = op.buffer.shared.axes
    owners, copiers = op.rows.tile.layout, op.columns.tile.layout
    assert owners and copiers
    across, holders = copiers.lanes[0].size, height // b.role_warps
    together = b.target.lanes // across
    lanes = [Digit(inner, across, VECTOR_BYTES // op.tile.dtype.bytes), Digit(outer, together, 1)]
    tile = Tile(op.tile.dtype, op.tile.axes, Layout.of(lanes, owners.warps))
    vector, per_register = (inner, lanes[0].stride), holders // owners.held(outer, height)

    starts, regular = _row_starts(b, op)
    offsets = global_memory.offsets(b, regular, tile, vector)
    addresses = shared_memory.addresses(b, shared_memory.buffer(b, op.buffer), tile, vector)
    columns, first = global_memory.mask_of(b, op.columns, vector), b.quotient(b.lane, across)
    for row in range(holders // together):
        register, lane = divmod(row * together, per_register)
        if not lane:
            bits = _live_rows(b, op, register, first, columns)
        offset = registers.along(b, offsets, outer, row)
        if starts:
            start = registers.along(b, starts, outer, register)
            offset = b.add(b.shuffle("index", start, b.add(first, lane)), offset)
        mask = b.apply("ne", b.apply("and", bits, 1 << lane), 0) if bits else columns
        address = registers.along(b, addresses, outer, row)
        b.emit(ops.CopyAsync(address, op.tensor, offset, VECTOR_BYTES, mask))


def _row_starts(b: Threads, op: ops.CopyRows) -> tuple[Value | None, ops.Access]:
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
    b: Threads, op: ops.CopyRows, register: int, first: Value, columns: Value | None
) -> Value | None:
    """A bit for each row from the thread's first on, which is set where it is to be read."""
    if constant_of(op.rows):
        return None
    own = registers.along(b, b.get(op.rows), op.rows.axes[0].name, register)
    bits = b.apply("shr", b.value(ops.Ballot(own), Tile(uint32)), b.cast(first, uint32))
    return b.select(columns, bits, 0) if columns else bits


def hoist_exchanges(block: Block) -> None:
    """Move shuffles and ballots out of the loops in which they do not change. LLVM moves none."""
    moved: list[Op] = []
    for op in block.ops:
        for inner in op.blocks:
            hoist_exchanges(inner)
        if isinstance(op, ops.For):
            steady = invariant(op.body, _is_arithmetic)
            shuffles = [x.result for x in steady if isinstance(x, ops.Shuffle)]
            ballots = [x.result for x in steady if isinstance(x, ops.Ballot)]
            kept = ballots + shuffles * (len(shuffles) <= _MOST_KEPT_ROWS)
            moved += (taken := dependencies(kept, steady))
            op.body.ops = [x for x in op.body.ops if x not in taken]
        moved.append(op)
    block.ops = moved


def _is_arithmetic(op: Op) -> bool:
    return isinstance(op, ops.Shuffle | ops.Ballot) or not (op.effects or op.blocks)
