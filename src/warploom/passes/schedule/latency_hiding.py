"""Rules that hide latency: loads that run ahead, and blocks that share a multiprocessor."""

from __future__ import annotations

from itertools import accumulate
from math import prod

from warploom.ir import ops
from warploom.passes.schedule.loop_traits import HELD, LoopTraits
from warploom.targets.occupancy import occupancy

_REALIGNING_REGISTERS = 56
"""What a thread needs beside its share of such a row."""
_SPARE_REGISTERS = 16
_DRAWING_REGISTERS = 80
"""With fewer, ptxas starts a thread's later loads only after its first random numbers."""
_BYTES_IN_FLIGHT = 32768
"""What each multiprocessor must have asked for at all times to get its share of the bandwidth."""
_MOST_STAGES = 16
_SHORTEST_WALK = 32


def stages_for(loop: LoopTraits, tiles: dict[str, int]) -> int:
    """How far long loops must load ahead, where the blocks are too few to keep memory busy."""
    info, sizes = loop.info, loop.sizes
    long = [x for x in info.streaming if x.extent >= _SHORTEST_WALK * sizes.get(x.axis or "", 1)]
    if not long or not loop.target.async_copy or info.loop.cooperative:
        return 0
    loads = [load.tile for walk in info.streaming for load in walk.loads]
    counts = [prod(sizes.get(axis, 1) for axis in load.sizes) for load in loads]
    if max(counts) < info.largest(sizes):
        return 0  # It computes on all pairs of what it loads, and memory has time to spare.
    step = sum(load.dtype.bytes * count for load, count in zip(loads, counts, strict=True))
    wanted = _BYTES_IN_FLIGHT * loop.target.multiprocessors // (info.tiles(tiles) * step)
    stages = min(wanted + 1, _MOST_STAGES, loop.target.shared_per_block // 2 // step)
    return stages if stages >= 3 else 0


def resident_blocks(loop: LoopTraits, threads: int, blocks: int) -> int:
    """The blocks that fit if each keeps little but what is live while it waits for others.

    Left alone, ptxas spends registers on loading ahead, and fewer blocks hide the waiting.
    """
    if loop.draws and not (loop.fixed or loop.info.wholes):
        return occupancy(loop.target, threads, _DRAWING_REGISTERS, 0).blocks
    body = list(loop.info.loop.body.walk())
    waits = [i for i, op in enumerate(body) if isinstance(op, ops.While | ops.Reduce)]
    realigns = loop.realigns and blocks == 1 and not loop.info.serial
    if (
        not realigns
        and (blocks == 1 or loop.has_columns)
        and not any(isinstance(op, ops.While) for op in body)
    ):
        return 0
    last_use = {value: place for place, op in enumerate(body) for value in op.operands}
    changes = [0] * len(body)
    for place, op in enumerate(body):
        for x in (x for x in op.results if x.axes and x in last_use):
            size = x.dtype.bytes * prod(loop.sizes.get(a, 1) for a, _ in x.axes)
            changes[place + 1] += size
            changes[last_use[x]] -= size
    kept = list(accumulate(changes))
    live = max((kept[place] for place in waits), default=0) // (4 * threads * blocks)
    spare = max(_REALIGNING_REGISTERS, live + 1) if realigns else _SPARE_REGISTERS
    registers = max(live + spare, 2 * HELD)
    return occupancy(loop.target, threads, min(registers, 2**16), 0).blocks if waits else 0
