"""Gives vectors to the loads and stores of rows that do not start or end at multiples of 16 bytes.

    %x = load(%a, [%m, %n + n])              %x = load(%a, …, vector=[n, 8], realigned=true)
    %u = cast(%x)                     →      %y = load(%b, …, vector=[n, 8], realigned=true)
    %y = load(%b, [%m, %n + n])              %u = cast(%x)

`lower/realigned.py` says how their bytes move. That work waits for memory, so the loads that
follow are moved ahead of it.
"""

from __future__ import annotations

from itertools import takewhile

from warploom.ir import Block, Program, constant_of, ops
from warploom.ir.rewrite import blocks_in, dependencies
from warploom.passes.analysis.accesses import contiguous_axis, uniform_width
from warploom.passes.analysis.misalignment import ends_within, is_misaligned, obstacle, segments_of
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context, Topic

_FEW_LOADS = 16
_PURE = ops.Constant | ops.Measure | ops.Iota | ops.Apply | ops.Broadcast


def realign(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)
    for launch in program.body.find(ops.Launch):
        accesses = [op for op in launch.body.walk() if isinstance(op, ops.Load | ops.Store)]
        has_shifts, has_dots = any(map(is_misaligned, accesses)), bool(launch.body.find(ops.Dot))
        patch = dict(launch.register_tile)
        for op in accesses:
            # Elsewhere, `split_edges.py` leaves only the last tile of each row without vectors.
            matters = has_shifts or _is_whole(op) or (has_dots and len(op.tile.axes) > 1)
            matters &= not (launch.cooperative and _is_brief(op))
            # A register tile has its run of neighbours whatever the addresses, as inside a border.
            is_scattered = isinstance(op, ops.Store) and contiguous_axis(op) in patch
            if is_misaligned(op) or is_scattered or (matters and _ends_within_a_run(op, ranges)):
                _realign(op, ranges, context)
        for block in blocks_in(launch.body):
            _start_loads_together(block)


def _is_brief(op: ops.Access) -> bool:
    """A lone block waits for each instruction, and a few single loads take fewer than shifts do."""
    return isinstance(op, ops.Load) and len(op.tile.axes) > 1 and op.tile.registers <= _FEW_LOADS


def _is_whole(op: ops.Access) -> bool:
    """Whether every tile of an access starts at the same place in its rows."""
    step = contiguous_axis(op), 1
    return all(constant_of(origin) is not None for origin, steps in op.indices if step in steps)


def _ends_within_a_run(op: ops.Load | ops.Store, ranges: ValueRanges) -> bool:
    """Whether a row's end may part the neighbours that a thread holds."""
    axis, layout = contiguous_axis(op), op.tile.layout
    if not axis or not layout:
        return False
    run = layout.run(axis, op.tile.sizes[axis])
    return uniform_width(op.mask, axis, ranges) < run and ends_within(op, run, ranges)


def _realign(op: ops.Load | ops.Store, ranges: ValueRanges, context: Context) -> None:
    axis, width = contiguous_axis(op), op.vector[1] if op.vector else 1
    if not axis or not (segments := segments_of(op.tile, axis)) or segments.width <= width:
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
