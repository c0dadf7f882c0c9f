"""Rules for many products that are each too small for a warpgroup.

Memory bounds them, and so does the rate at which blocks start. A product that fills a matrix
instruction gets a warp or two, which go on from one to the next. Smaller ones share a block.
"""

from __future__ import annotations

from warploom.passes.analysis.products import Products
from warploom.passes.schedule.choice import Choice, power_of_two_from

_LONGEST_SIDE = 32
_LEAST_PRODUCTS = 8
"""For each multiprocessor. Fewer had better have their sums split."""
_DEPTH_BYTES = 128
_SUMS_OF_A_WARP = 512
_WARPS = 4


def for_small_products(products: Products) -> Choice | None:
    info, instruction = products.info, products.instruction
    if len(products.dots) > 1 or products.unpacked or products.nested or info.loop.must_persist:
        return None
    (dot,), sides = products.dots, (products.rows, products.columns)
    sizes = {axis: power_of_two_from(info.extents[axis]) for axis in (*sides, dot.axis)}
    sizes[dot.axis] = min(sizes[dot.axis], _DEPTH_BYTES // dot.a.dtype.bytes)
    rows, columns = (sizes[axis] for axis in sides)
    few = info.tiles(sizes) < _LEAST_PRODUCTS * products.target.multiprocessors
    if few or max(rows, columns) > _LONGEST_SIDE or dot.a.dtype.is_narrow:
        return None

    stages = 1 if sizes[dot.axis] >= info.extents[dot.axis] and products.trips == 1 else 3
    batches = [x for x in info.parallel if x in dot.a.tile.sizes and x in dot.b.tile.sizes]
    sums = rows * columns
    if batches and sums < _SUMS_OF_A_WARP // (2 if instruction else 1):
        together = _WARPS * _SUMS_OF_A_WARP // max(sums, sizes[dot.axis] * max(rows, columns))
        sizes[batches[-1]] = min(max(together, 1), power_of_two_from(info.extents[batches[-1]]))
        warps, persistent = _WARPS, False
    else:
        if instruction:
            sizes = {axis: max(size, 16) for axis, size in sizes.items()}
        warps, persistent = max(sums // _SUMS_OF_A_WARP, 1), sums < 2 * _SUMS_OF_A_WARP
    tiles = {axis: sizes.get(axis, 1) for axis in info.parallel + info.serial}
    return Choice(tiles, warps, persistent, stages=stages)
