"""How long one step of a loop with dots takes, for the cost model.

step = the longer of its arithmetic and its loads, and a little of the loads
"""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple

from warploom.ir import ops
from warploom.ir.dtypes import float64
from warploom.passes.analysis.accesses import contiguous_axis, widened_row
from warploom.passes.analysis.dots import free_axes
from warploom.passes.analysis.products import (
    WARPGROUP_ROWS,
    Products,
    Sizes,
    elements,
    loaded_bytes,
)
from warploom.passes.analysis.register_budget import GROUP_WARPS
from warploom.passes.schedule.choice import Choice, padded_sizes
from warploom.targets.rates import Rates

_EXPOSED = 1 / 16
"""The share of a step's traffic that adds to its time even where arithmetic is the limit."""
_HIDING_WARPGROUPS = 3
"""More than these hide no more of one another's work between chained dots."""
_LONE_FILL = 0.55
"""Zeros come sooner to a multiprocessor whose neighbour is idle."""
_GATHERED_BYTES = 24
"""What four loading warps copy in a cycle, row by row, beside wgmma."""
_LINE_BYTES = 128
_FRAGMENT_CYCLES = 90
"""The wait for a float64 step's first fragments, which come from shared memory."""
_READS_PER_SIDE = 8
"""Multiply-adds read their operands from shared memory, which a small tile does more often."""


class _Transfer(NamedTuple):
    """One load of a step."""

    axes: Sizes
    bytes: int
    extra_requests: float
    """For each 128 bytes."""
    can_multicast: bool
    load: ops.Load
    readers: int
    """The tiles of a plain product that load the same bytes."""


class StepModel:
    """The steps of one size of tile. `sizes` is what a block holds of each axis."""

    def __init__(self, products: Products, sizes: Sizes, rates: Rates) -> None:
        self.products, self.sizes, self.rates = products, sizes, rates
        self.padded = padded_sizes(sizes, products)
        self._dots = sum(map(self._multiplying, products.dots))
        self._gathered = sum(loaded_bytes(load, sizes) for load in products.row_by_row)
        sides = (products.rows, products.columns) if products.plain else ()
        counts = {side: -(-products.info.extents[side] // sizes[side]) for side in sides}
        self._transfers = [
            _Transfer(
                load.tile.sizes,
                loaded_bytes(load, sizes),
                self._extra_requests(load),
                products.engines.get(load) != "rows",
                load,
                prod(counts[side] for side in counts if side not in load.tile.sizes),
            )
            for load in products.moving
        ]

    def cycles(self, choice: Choice, together: int, busy: float, filled: Sizes) -> float:
        """For so many blocks on a multiprocessor, where the share `busy` of those has work.

        `filled` says how much of the tile exists, along the axes where it passes a tensor's edge.
        """
        rates, products, sizes = self.rates, self.products, self.sizes
        computing = together * self._dots
        if products.unpacked:
            unpacked = together * sum(elements(x, sizes) for x in products.unpacked)
            computing = unpacked / rates.unpacked_elements + rates.unpack_cycles
        elif products.scaled or (products.promoted and not products.chained):
            computing += rates.promote_cycles
        if products.chained:
            groups = min(together * choice.warps / GROUP_WARPS, _HIDING_WARPGROUPS)
            exposed = 1 / (rates.chained_elements * max(groups, 1) ** 2) + 1 / rates.hidden_elements
            computing += together * elements(products.dots[0].result, sizes) * exposed
            computing += rates.chain_cycles
        loading = together * self.loading(choice, busy, filled)
        step = overlapped(computing, loading + products.plain * rates.step_cycles)
        if products.unit == "wgmma" and not (products.chained or products.plain):
            step += rates.barrier_cycles * choice.warps / GROUP_WARPS
        return step if products.chained else max(step, self._gathered / _GATHERED_BYTES)

    def _multiplying(self, dot: ops.Dot) -> float:
        rates, products, sizes = self.rates, self.products, self.padded
        work = prod(sizes[axis] for axis in dot.a.tile.sizes | dot.b.tile.sizes)
        rows, columns = (sizes[products.info.main(axes)] for axes in free_axes(dot))
        if not (instruction := products.instruction):
            reads = _READS_PER_SIDE * (1 / rows + 1 / columns)
            return work / rates.scalar_multiply_adds * (1 + reads)
        if instruction.dtype == float64:
            return work / rates.float64_multiply_adds + _FRAGMENT_CYCLES
        wide = products.unit == "wgmma" and rows % WARPGROUP_ROWS == 0
        rate = rates.wgmma_multiply_adds if wide else rates.mma_multiply_adds
        return work * instruction.dtype.bytes / (2 * rate)

    def loading(self, choice: Choice, busy: float, filled: Sizes) -> float:
        """The cycles for L2 to send the loads, or for the block to take them in.

        L2 sends a cluster only one copy of each load that lacks the cluster's axis.
        """
        rates, sent, taken = self.rates, 0.0, 0.0
        fill = rates.fill_bytes * (1 if busy > 1 / 2 else _LONE_FILL)
        for axes, whole, extra, can_multicast, load, readers in self._transfers:
            size = whole * prod(n / self.sizes[axis] for axis, n in filled.items() if axis in axes)
            asked = size * (1 + rates.extra_requests * extra)
            sharers = prod(n for axis, n in choice.cluster.items() if axis not in axes)
            sharers = sharers if can_multicast else 1
            fresh = rates.fresh_reads * sharers / readers if readers > sharers else 0
            sent += asked / sharers * (1 + fresh)
            if axis := choice.trimmed.get(load):  # Real panels stand in for those of zeros.
                taken += asked + (whole - size) * (axis == contiguous_axis(load))
            else:
                taken += asked + fill * (whole - size)
        return max(busy * sent / rates.l2_bytes, taken / rates.intake_bytes)

    def _extra_requests(self, load: ops.Load) -> float:
        """A narrow panel takes several requests for 128 bytes, and rows may straddle lines."""
        if not (axis := contiguous_axis(load)) or self.products.unit != "wgmma":
            return 0
        width, info, sizes = load.tile.dtype.bytes, self.products.info, self.padded
        if widened := widened_row(load, sizes, info.ranges):
            return widened / (sizes[axis] * width) - 1
        row = _LINE_BYTES if axis in info.wholes else info.extents[axis] * width
        straddles = 1 - gcd(row, _LINE_BYTES) / _LINE_BYTES
        return _LINE_BYTES / gcd(sizes[axis] * width, _LINE_BYTES) - 1 + straddles


def overlapped(computing: float, moving: float) -> float:
    return max(computing, moving) + _EXPOSED * moving
