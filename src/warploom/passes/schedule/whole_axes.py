"""Rules for whole axes that memory bounds: how much of them a block, or a cluster, holds."""

from __future__ import annotations

from math import gcd

from warploom.ir import ops
from warploom.ir.aliasing import read_only
from warploom.passes.analysis.accesses import VECTOR_BYTES, contiguous_axis
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.context import Context
from warploom.passes.schedule.choice import given, power_of_two_from
from warploom.passes.schedule.loop_traits import HELD, LoopTraits
from warploom.targets import Target

MOST_WARPS = 16
ROW_PER_BLOCK = 16384
"""A longer row is spread over a cluster, where it can be."""
_SECTOR_BYTES = 32
"""A block that holds whole columns has one sector of each row, or two if it has room."""
_MOST_ACROSS = 8 * ROW_PER_BLOCK
_RUN_ACROSS = 4
"""The columns of one thread. With more, it would have more totals to exchange."""
_REALIGNED_PART = 8192
"""Of a misaligned row that is spread over a cluster. Small blocks hide one another's waits."""
_MANY_ROWS = 4


def can_spread(info: LoopInfo) -> bool:
    kinds = ops.Dot | ops.Scan | ops.Sort | ops.Take | ops.Atomic | ops.Report
    return not info.loop.must_persist and not any(isinstance(x, kinds) for x in info.loop.walk())


def longest_on_chip(info: LoopInfo, context: Context, axis: str) -> int:
    """The elements of the largest tile that a block, or a cluster along `axis`, can hold."""
    target, warps = context.target, min(context.schedule.warp_count or MOST_WARPS, MOST_WARPS)
    blocks = target.blocks_per_cluster if can_spread(info) else 1
    said = given(context.schedule.clusters, [axis])
    if not said and _only_sums_rows(info, axis, target):
        return ROW_PER_BLOCK
    return 2 * HELD * target.lanes * warps * said.get(axis, blocks)


def _only_sums_rows(info: LoopInfo, axis: str, target: Target) -> bool:
    """Whether many such rows are read and reduced, so that a walk beats a cluster's exchanges."""
    body = info.loop.body
    along = [x for x in body.find(ops.Access) if axis in x.tile.sizes]
    reads = all(isinstance(x, ops.Load) and read_only(x.tensor, info.ranges.written) for x in along)
    is_plain = can_spread(info) and len(info.wholes) == 1 and not any(op.blocks for op in body.ops)
    are_many = info.tiles({}) >= _MANY_ROWS * target.multiprocessors
    return reads and is_plain and are_many and any(contiguous_axis(x) == axis for x in along)


def cluster_for(loop: LoopTraits) -> dict[str, int]:
    info = loop.info
    said = given(loop.schedule.clusters, list(info.wholes))
    if said or not info.wholes or not can_spread(info):
        return said
    longest = max(info.wholes, key=info.wholes.__getitem__)
    part = _REALIGNED_PART if loop.realigns and not loop.reloads() else ROW_PER_BLOCK
    wanted = power_of_two_from(-(-info.largest(loop.sizes) // part))
    blocks = min(wanted, loop.target.blocks_per_cluster)
    length = info.largest(loop.sizes) if loop.has_columns else loop.sizes[longest]
    return {longest: blocks} if length > ROW_PER_BLOCK else {}


def across_columns(loop: LoopTraits) -> dict[str, int]:
    """Give whole axes that lie across memory whole sectors, and return the register tile."""
    info, near = loop.info, set(map(contiguous_axis, loop.main))
    axis = next(iter(near), None)
    if not loop.has_columns or not axis:
        return {}
    column, longest = info.largest(loop.sizes), max(info.wholes, key=info.wholes.__getitem__)
    if axis in loop.free:
        most = min(longest_on_chip(info, loop.context, longest), _MOST_ACROSS) // column
        sector = _SECTOR_BYTES // loop.narrowest
        wanted = max(ROW_PER_BLOCK // 2 // column, min(2 * sector, ROW_PER_BLOCK // column), sector)
        loop.sizes[axis] = power_of_two_from(min(wanted, max(most, 1), info.extents[axis]) + 1) // 2
    run = gcd(loop.sizes[axis], _RUN_ACROSS, VECTOR_BYTES // loop.narrowest)
    return {axis: run} if run > 1 else {}
