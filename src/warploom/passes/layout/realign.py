"""Gives vectors to the loads and stores of rows that do not start or end at multiples of 16 bytes.

    %x = load(%a, [%m, %n + n])              %x = load(%a, …, vector=[n, 8], realigned=true)
    %u = cast(%x)                     →      %y = load(%b, …, vector=[n, 8], realigned=true)
    %y = load(%b, [%m, %n + n])              %u = cast(%x)

`lower/realigned.py` says how their bytes move. That work waits for memory, so the loads that
follow are moved ahead of it.
"""

from __future__ import annotations

from itertools import takewhile

from warploom.ir import Block, Program, ops
from warploom.ir.rewrite import blocks_in, dependencies
from warploom.passes.analysis.accesses import contiguous_axis, uniform_width
from warploom.passes.analysis.misalignment import ends_within, is_misaligned, obstacle, segments_of
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context, Topic

_PURE = ops.Constant | ops.Measure | ops.Iota | ops.Apply | ops.Broadcast


def realign(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)
    for launch in program.body.find(ops.Launch):
        for op in launch.body.walk():
            if isinstance(op, ops.Load | ops.Store):
                _realign(op, launch, ranges, context)
        for block in blocks_in(launch.body):
            _start_loads_together(block)


def _realign(
    op: ops.Load | ops.Store, launch: ops.Launch, ranges: ValueRanges, context: Context
) -> None:
    axis, width = contiguous_axis(op), op.vector[1] if op.vector else 1
    if not axis or not (segments := segments_of(op.tile, axis)) or segments.width <= width:
        return
    # The tiles of a vector are whole but for the last, which `split_edges.py` sets apart.
    has_rows = op.tensor.tensor.rank > 1 or axis not in ranges.axes
    is_cut = uniform_width(op.mask, axis, ranges) < segments.run
    is_ragged = has_rows and is_cut and ends_within(op, segments.run, ranges)
    # A register tile has its run of neighbours whatever the addresses, as inside a grid's border.
    is_scattered = isinstance(op, ops.Store) and axis in dict(launch.register_tile)
    if not (is_misaligned(op) or is_ragged or is_scattered):
        return
    if reason := obstacle(op, ranges):
        topic: Topic = "load" if isinstance(op, ops.Load) else "store"
        context.remark(op.location, topic, f"{op.tensor.hint}: not realigned, as {reason}")
    else:
        op.vector, op.realigned = (axis, segments.width), True


def _start_loads_together(block: Block) -> None:
    """Move loads up to a realigned one, unless they need one or an effect stands between."""
    place = 0
    while place < len(block.ops):
        first, place = block.ops[place], place + 1
        if not isinstance(first, ops.Load) or not first.realigned:
            continue
        rest = block.ops[place:]
        free = list(takewhile(lambda x: isinstance(x, ops.Load | _PURE), rest))
        early = set()
        for load in (x for x in free if isinstance(x, ops.Load)):
            needed = dependencies(load.operands, [first, *free])
            if not any(isinstance(x, ops.Load) and x.realigned for x in needed):
                early.update([*needed, load])
        block.ops[place:] = sorted(rest, key=lambda x: x not in early)
        place += len(early)
