"""`take`: through shared memory, or by renaming registers and one shuffle where it swaps pairs."""

from __future__ import annotations

import numpy as np

from warploom.ir import Value, ops
from warploom.ir.dtypes import int32, uint64
from warploom.passes.analysis.reordering import flipped_bits
from warploom.passes.lower import registers, shared_memory
from warploom.passes.lower.threads import Threads, held


def take(b: Threads, op: ops.Take) -> Value:
    if not op.scratch:
        return _swapped(b, op)
    scratch, result = shared_memory.buffer(b, op.scratch), op.result.tile
    shared_memory.write(b, scratch, op.tile.tile, b.get(op.tile))
    b.block_barrier()
    index = b.get(op.index)
    inside = b.less(b.cast(index, uint64), op.extent)
    positions = {
        axis: b.add(b.origin(result.layout, axis), b.offsets(result, axis)) for axis in result.sizes
    }
    positions[op.axis] = b.select(inside, b.cast(index, int32), 0)
    address = b.add(scratch.address, shared_memory.linear(b, scratch.kind, positions))
    return b.select(inside, b.value(ops.LoadShared(address), held(result)), 0)


def _swapped(b: Threads, op: ops.Take) -> Value:
    tile, value, flips = op.tile.tile, b.get(op.tile), flipped_bits(op)
    assert tile.layout and flips is not None
    lanes, distance = 0, 1
    for digit in tile.layout.lanes:
        if digit.axis == op.axis:
            own = flips // digit.stride % digit.size
            lanes, flips = lanes + own * distance, flips - own * digit.stride
        distance *= digit.size
    offsets = registers.offsets_of(tile, op.axis)
    partners = np.searchsorted(offsets, offsets ^ flips)
    parts = [registers.along(b, value, op.axis, int(partner)) for partner in partners]
    value = registers.stacked(b, parts, op.axis)
    return b.shuffle("xor", value, b.number(lanes)) if lanes else value
