"""Marks the loops of a cooperative launch whose tiles may each wait and signal for themselves.

    parallel([m, n], …, cooperative=true)    →    parallel([m, n], …, fine_axes=[0, 1])

A signal and a wait are each a round trip to L2, which a whole loop costs a block only once. So
counters for tiles suit a loop with one tile for each block, or with tiles that are far longer.
An axis with a single tile tells none of them apart. Blocks that share a multiprocessor for long
arithmetic keep to whole loops: with counters for tiles they took 1.4 times as long.
"""

from __future__ import annotations

from itertools import compress, count

from warploom.ir import Program, constant_of, ops
from warploom.passes.analysis.loop_info import LoopInfo, loop_info, outer_loops
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.analysis.work import work_of
from warploom.passes.context import Context
from warploom.targets import Target

_ROUND_TRIPS = 3
"""What a tile's own signal and wait take: a fence, an add and a poll."""
_IDLE_SHARE = 1 / 4
"""Of a tile's time: what a block can expect to gain by not waiting for a loop's last tiles."""


def choose_grain(program: Program, context: Context) -> None:
    if loops := [loop for loop in outer_loops(program) if loop.cooperative]:
        ranges = ValueRanges(program)
        for loop in loops:
            _choose(loop_info(loop, ranges, context), context.target)


def _choose(info: LoopInfo, target: Target) -> None:
    loop, rates, sizes = info.loop, target.rates, dict(info.wholes)
    for axis in info.parallel + info.serial:
        sizes[axis] = int(constant_of(info.ranges.axes[axis].step) or 1)
    work = work_of(info, sizes)
    gain = _IDLE_SHARE * max(
        work.multiply_adds / rates.wgmma_multiply_adds,
        work.arithmetic / rates.scalar_multiply_adds,
        work.bytes / rates.l2_bytes,
    )
    # Registers usually leave room for half of a multiprocessor's threads.
    together = target.threads_per_multiprocessor // (2 * loop.warps * target.lanes)
    together = 1 if loop.body.find(ops.Dot) else loop.resident or max(together, 1)
    further_rounds = (info.tiles(sizes) - 1) // (together * target.multiprocessors)
    cost = _ROUND_TRIPS * rates.memory_cycles
    is_crowded = together > 1 and info.tiles(sizes) > target.multiprocessors
    arithmetic = work.arithmetic * max(info.trips.values(), default=1)
    if is_crowded and arithmetic / rates.scalar_multiply_adds > cost:
        return
    if further_rounds * cost <= gain:
        several = (
            info.extents[axis] > sizes[axis] if axis else info.dimensions[counter] > 1
            for axis, counter in zip(loop.axes, loop.body.arguments, strict=True)
        )
        loop.fine_axes = tuple(compress(count(), several))
        loop.long_tiles = cost <= gain
