"""Turns a `whole` axis with a scan into one serial loop, where a block cannot well hold all of it.

    %x = load(%t, [%c0 + n])              for %n (%before = 0) {
    %s = scan(%x, n)               →        %x = load(%t, [%n + n])
    store(%y, [%c0 + n], %s)                store(%y, [%n + n], add(%before, scan(%x, n)))
                                            yield add(%before, reduce(add, %x, n)) }

The schedule can then give that loop's tiles to different blocks. Work that needs a second walk
along the axis, such as a scan that is divided by its total, is left to `reread`.
"""

from __future__ import annotations

from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.aliasing import may_overlap, same_view
from warploom.ir.rewrite import inputs, substitute
from warploom.passes.analysis.accesses import nearest_axis
from warploom.passes.analysis.loop_info import LoopInfo, loop_info, outer_loops
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule.choice import given
from warploom.passes.schedule.walking import tells_apart, walk
from warploom.passes.simplify.axes import axis_names, fresh_axis
from warploom.passes.simplify.cse import tidy
from warploom.passes.simplify.hoist import hoist_scalars

_LARGEST_TILE = 8192
_LONGEST_COLUMN = 16
"""Across memory, a longer axis would leave a tile too little of each row."""
_BY_TILES = ops.Access | ops.Iota | ops.Apply | ops.Broadcast | ops.Reduce | ops.Scan
"""The ops that can work along an axis a tile at a time."""


def walk_scans(program: Program, context: Context) -> None:
    for loop in outer_loops(program):
        if scans := [op for op in loop.body.ops if isinstance(op, ops.Scan)]:
            info = loop_info(loop, ValueRanges(program), context)
            axis = max((op.axis for op in scans), key=info.extents.__getitem__)
            if _is_unwieldy(info, axis, context) and _walk(info, axis, axis_names(program)):
                hoist_scalars(program.body)
                tidy(program)


def _is_unwieldy(info: LoopInfo, axis: str, context: Context) -> bool:
    if axis not in info.wholes or info.loop.body.find(ops.Dot):
        return False
    along = [x for x in info.loop.body.find(ops.Access) if axis in x.tile.sizes]
    is_column = any(nearest_axis(access) in info.parallel for access in along)
    is_long = info.wholes[axis] > _LONGEST_COLUMN
    is_large = is_column or info.largest(info.wholes) > _LARGEST_TILE
    return (is_long and is_large) or bool(given(context.schedule.tiles, [axis]))


def _walk(info: LoopInfo, axis: str, taken: set[str]) -> bool:
    """Move the ops along an axis into one loop, and say whether that could be done."""
    body = info.loop.body

    def has_axis(op: Op) -> bool:
        values = (x for inner in op.walk() for x in (*inner.operands, *inner.results))
        return any(own.name == axis for value in values for own in value.axes)

    inside = [op for op in body.ops if has_axis(op)]
    reductions = [op for op in inside if isinstance(op, ops.Reduce) and op.axis == axis]
    finished = {result for op in reductions for result in op.results}
    before, after = list[Op](), list[Op]()
    for place, op in enumerate(body.ops):
        if not finished.isdisjoint(inputs(op)) or place > body.ops.index(inside[-1]):
            finished.update(op.results)
            after.append(op)
        elif op not in inside:
            before.append(op)
    directions = {op.reverse for op in inside if isinstance(op, ops.Scan) and op.axis == axis}
    if len(directions) > 1 or any(not isinstance(op, _BY_TILES) or op in after for op in inside):
        return False
    if not _keeps_memory_order(info, axis, [before, inside, after]):
        return False
    b = Builder(Block(), inside[0].location)
    totals = walk(b, inside, axis, fresh_axis(axis, taken), info.wholes[axis])
    body.ops = before + b.block.ops + after
    pairs = (zip(op.results, totals[op], strict=True) for op in reductions)
    substitute(body, dict[Value, Value](pair for each in pairs for pair in each))
    return True


def _keeps_memory_order(info: LoopInfo, axis: str, groups: list[list[Op]]) -> bool:
    """Whether the groups may run one after the other, and the middle one a tile at a time."""
    body = info.loop.body
    if any(isinstance(op, ops.Atomic | ops.Report) for op in body.walk()):
        return False
    rank = {x: place for place, group in enumerate(groups) for op in group for x in op.walk()}
    accesses = body.find(ops.Access)
    for place, first in enumerate(accesses):
        for second in accesses[place + 1 :]:
            writes = isinstance(first, ops.Store) or isinstance(second, ops.Store)
            if not writes or not may_overlap(first.tensor, second.tensor):
                continue
            in_place = same_view(first.tensor, second.tensor) and first.indices == second.indices
            in_place &= any(tells_apart(index, axis, info.wholes) for index in first.indices)
            if rank[first] > rank[second] or (rank[first] == rank[second] == 1 and not in_place):
                return False
    return True
