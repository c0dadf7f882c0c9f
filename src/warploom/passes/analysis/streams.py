"""Streams: loads that a load role fetches ahead for a loop without dots, in a cooperative launch.

Such a launch has one block on each multiprocessor, so no other block hides a load's latency, and
all blocks wait for the earlier loops at once. A stream runs on through those waits.
"""

from __future__ import annotations

from math import gcd

from warploom.ir import Value, constant_of, ops
from warploom.ir.aliasing import read_only
from warploom.passes.analysis.accesses import (
    TMA_BOX_SIDE,
    TMA_RANK,
    contiguous_axis,
    likely_engine,
)
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.products import matrix_dots
from warploom.passes.analysis.register_budget import LOADED_WARPS
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context

_SHORTEST_PIECE = 64
"""In bytes. TMA's time goes by requests."""


def can_stream(info: LoopInfo, context: Context) -> bool:
    loop, schedule = info.loop, context.schedule
    is_static = not (loop.dynamic or loop.streamed or loop.every_block or loop.lockstep)
    is_plain = not matrix_dots(info) and not loop.body.find(ops.Parallel)
    is_allowed = schedule.stage_count != 1 and schedule.warp_count in (None, *LOADED_WARPS)
    return context.target.tma and loop.cooperative and is_static and is_plain and is_allowed


def is_stream(load: ops.Load, ranges: ValueRanges) -> bool:
    """Whether TMA can fetch a load's rows, before or after its axes have sizes."""
    steps = sorted(index.steps for index in load.indices if index.steps)
    is_box = steps == [((axis.name, 1),) for axis in load.tile.axes] and len(steps) <= 2
    is_plain = not load.mask and not load.fill and load.tensor.tensor.rank < TMA_RANK
    return is_box and is_plain and likely_engine(load, ranges) == "tma"


def runs_ahead(load: ops.Load, ranges: ValueRanges) -> bool:
    """Whether it is a stream that need wait for no other loop."""
    return read_only(load.tensor, ranges.written) and is_stream(load, ranges)


def streams_in(loop: ops.For) -> list[ops.Load]:
    """Those that each step of a serial loop reads."""
    return [op for op in loop.body.ops if isinstance(op, ops.Load) and op.streamed]


def walks_tile(walk: ops.For, loop: ops.Parallel) -> bool:
    """Whether a serial loop goes through just the positions of a parallel loop's tile."""
    match walk.stop.op:
        case ops.Apply("min", (Value(op=ops.Apply("add", (start, step))), stop)):
            tiles = zip(loop.body.arguments, loop.steps, loop.stops, strict=True)
            return start is walk.start and (start, step, stop) in tiles
    return False


def piece_of(access: ops.Access, width: int, ranges: ValueRanges) -> int | None:
    """The elements of a box's innermost side, for rows of `width` that are not swizzled.

    No side has over 256. So a longer row is cut into equal pieces, which make one more dimension,
    and the tensor's own rows must then be whole pieces too.
    """
    if width <= TMA_BOX_SIDE:
        return width
    axis = contiguous_axis(access)
    dimension = next(d for d, index in enumerate(access.indices) if (axis, 1) in index.steps)
    size, origin = ranges.size_fact(access.tensor, dimension), access.indices[dimension].origin
    start = 0 if constant_of(origin) == 0 else ranges.divisor(origin)
    piece = gcd(TMA_BOX_SIDE, width, start, size.value or size.divisor)
    fits = piece * access.tensor.dtype.bytes >= _SHORTEST_PIECE and width <= piece * TMA_BOX_SIDE
    return piece if fits else None
