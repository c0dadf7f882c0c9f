"""The accesses of a `range` loop that one access could make for a strip of its iterations."""

from __future__ import annotations

from typing import NamedTuple

from warploom.ir import Value, constant_of, ops
from warploom.ir.aliasing import may_overlap, read_only, same_view
from warploom.ir.dtypes import int64
from warploom.passes.analysis.effects import accesses_by_memory
from warploom.passes.analysis.value_ranges import ValueRanges

_LONGEST_MOVE = 2**24
"""A strip of such moves stays far from wrapping around."""
_PLAIN = ops.Constant | ops.Measure | ops.Iota | ops.Apply | ops.Broadcast | ops.Reduce
_MOVABLE = ops.Load | ops.Store


class Stride(NamedTuple):
    """Each iteration moves an access by `move` along one dimension of its tensor."""

    dimension: int
    move: int


def strided_accesses(loop: ops.For, ranges: ValueRanges) -> dict[ops.Access, Stride]:
    """The loads that may run at the start of a strip, and the stores that may wait for its end."""
    step = constant_of(loop.step)
    if loop.axis or loop.reverse or loop.unordered or not step or step > _LONGEST_MOVE:
        return {}
    if loop.counter.dtype != int64 or not all(
        isinstance(op, _PLAIN | _MOVABLE | ops.TileSize) for op in loop.body.ops
    ):
        return {}
    written = {store.tensor for store in loop.body.find(ops.Store)}
    varying = set(loop.body.arguments)
    for op in loop.body.ops:
        rereads = isinstance(op, ops.Load) and any(may_overlap(op.tensor, x) for x in written)
        if rereads or not varying.isdisjoint(op.operands):
            varying.update(op.results)
    found: dict[ops.Access, Stride] = {}
    for group in accesses_by_memory(loop.body):
        strides = {x: s for x in group if (s := _stride(x, loop, varying, ranges))}
        only_reads = all(isinstance(access, ops.Load) for access in group)
        if only_reads or (len(strides) == len(group) and _owns_elements(group, strides[group[-1]])):
            found |= strides
    return found


def reads_an_input(access: ops.Access, ranges: ValueRanges) -> bool:
    """Whether its tensor is an argument that nothing writes, so that it may read more of it."""
    return not access.tensor.op and read_only(access.tensor, ranges.written)


def _stride(
    access: ops.Access, loop: ops.For, varying: set[Value], ranges: ValueRanges
) -> Stride | None:
    if isinstance(access, ops.Load):
        # A strip also reads what a mask hides.
        is_plain = not access.fill and (not access.mask or reads_an_input(access, ranges))
    else:
        is_plain = isinstance(access, ops.Store) and not access.mask and bool(access.tile.axes)
    if not is_plain or any(index.origin.axes for index in access.indices):
        return None
    moving = [n for n, index in enumerate(access.indices) if index.origin in varying]
    if len(moving) != 1:
        return None
    terms = ranges.affine(access.indices[moving[0]].origin).terms
    move = terms.get(loop.counter, 0) * int(constant_of(loop.step) or 0)
    is_steady = varying.isdisjoint(terms.keys() - {loop.counter})
    return Stride(moving[0], move) if is_steady and 0 < abs(move) <= _LONGEST_MOVE else None


def _owns_elements(group: list[ops.Access], stride: Stride) -> bool:
    """Whether each iteration stores once, to elements that only it loads, and only beforehand."""
    *loads, store = group
    is_apart = store.tensor.tensor.strides[stride.dimension].value != 0
    return (
        is_apart
        and not store.indices[stride.dimension].steps
        and all(
            isinstance(x, ops.Load)
            and same_view(x.tensor, store.tensor)
            and x.indices == store.indices
            for x in loads
        )
    )
