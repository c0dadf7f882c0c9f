"""Rules for a product that realigns a large operand, as when few rows meet misaligned weights.

Its warps load a step, wait, realign it and multiply, so memory is kept busy only by other blocks.
Blocks are therefore small, several share a multiprocessor, and the sum is split to fill them all.
"""

from __future__ import annotations

from warploom.passes.analysis.accesses import contiguous_axis
from warploom.passes.analysis.products import WARPGROUP_ROWS, Products, loaded_bytes
from warploom.passes.analysis.register_budget import GROUP_WARPS
from warploom.passes.schedule.choice import Choice, power_of_two_from
from warploom.passes.schedule.cost_model import CostModel

_STEP_BYTES = 16 << 10
_ROW_BYTES = 256
"""Each row of a step costs an address, a shift and a further vector, so rows are long."""
_FEWEST_COLUMNS = 16
_SUMS = 8192
"""A tile with over half of these loads half as much in a step."""
_RESIDENT = 4
_CROWDING_SUMS = 2048
"""A tile with more has the registers of one block fewer."""
_MOST_PARTS = 32
_SUMMING_STEPS = 2
"""The launch that adds up the parts takes as long as so many steps."""


def for_realigned(products: Products) -> Choice:
    info, loads, dots = products.info, products.realigned, products.dots
    rows, columns = products.rows, products.columns
    sizes = dict.fromkeys(info.parallel + info.serial, 1) | {rows: WARPGROUP_ROWS}
    sizes[columns] = min(
        max(power_of_two_from(info.extents[columns]), _FEWEST_COLUMNS), sizes[rows]
    )
    for load in loads:
        if (side := contiguous_axis(load)) in (rows, columns):
            assert side
            most = _SUMS // (products.accumulators * sizes[rows if side == columns else columns])
            wanted = min(_ROW_BYTES // load.tile.dtype.bytes, power_of_two_from(info.extents[side]))
            sizes[side] = max(min(wanted, power_of_two_from(most)), sizes[side])
    depths = {dot.axis: 1 for dot in dots}
    each = sum(loaded_bytes(load, sizes | info.wholes | depths) for load in loads)
    assert products.instruction
    sums = products.accumulators * sizes[rows] * sizes[columns]
    step = _STEP_BYTES // (1 + (2 * sums > _SUMS))
    depth = max(power_of_two_from(step // each + 1) // 2, products.instruction.k)
    sizes |= dict.fromkeys(depths, depth)
    tiles = {axis: sizes[axis] for axis in info.parallel + info.serial}
    return Choice(tiles, GROUP_WARPS, stages=2, resident=_RESIDENT - (sums > _CROWDING_SUMS))


def realigned_parts(model: CostModel, choice: Choice) -> int:
    """The number that takes the fewest steps in a row, as a step's time is mostly its wait."""
    tiles, steps = model.info.tiles(choice.tiles), int(model.steps(choice))
    places = choice.resident * model.target.multiprocessors
    counts = {*range(1, _MOST_PARTS + 1), max(places // tiles, 1)}

    def in_a_row(parts: int) -> int:
        waves = -(-parts * tiles // places)
        return waves * (-(-steps // parts) + 1) + _SUMMING_STEPS * (parts > 1)

    return min(sorted(counts), key=in_a_row) if tiles < 2 * places else 1
