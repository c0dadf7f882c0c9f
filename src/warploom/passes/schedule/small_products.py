"""Rules for many products that are each too small for a warpgroup.

Memory bounds them, and so does the rate at which blocks start. A product that fills a matrix
instruction gets a warp or two, which go on from one to the next. Smaller ones share a block.
"""

from __future__ import annotations

from warploom.passes.analysis.dots import free_axes
from warploom.passes.analysis.products import Products
from warploom.passes.schedule.choice import Choice, power_of_two_from

_LONGEST_SIDE = 32
_LEAST_PRODUCTS = 8
"""For each multiprocessor. Fewer had better have their sums split."""
_DEPTH_BYTES = 128
_SUMS_OF_A_WARP = 512
_WARPS = 4


def for_small_products(products: Products) -> Choice | None:
    info, dots, instruction = products.info, products.dots, products.instruction
    if products.unpacked or products.nested or info.loop.must_persist:
        return None
    shapes = [(*map(info.main, free_axes(dot)), dot.axis) for dot in dots]
    sizes = {axis: power_of_two_from(info.extents[axis]) for shape in shapes for axis in shape}
    longest = max(sizes[axis] for shape in shapes for axis in shape[:2])
    for dot in dots:
        sizes[dot.axis] = min(sizes[dot.axis], _DEPTH_BYTES // dot.a.dtype.bytes)
    few = info.tiles(sizes) < _LEAST_PRODUCTS * products.target.multiprocessors
    if few or longest > _LONGEST_SIDE or any(dot.a.dtype.is_narrow for dot in dots):
        return None

    is_one_step = all(sizes[dot.axis] >= info.extents[dot.axis] for dot in dots)
    stages = 1 if is_one_step and products.trips == 1 else 3
    batches = [x for x in info.parallel if _is_batch(x, products)]
    sums = max(sizes[rows] * sizes[columns] for rows, columns, _ in shapes)
    if batches and sums < _SUMS_OF_A_WARP // (2 if instruction else 1):
        operand = max(sizes[side] * sizes[depth] for *sides, depth in shapes for side in sides)
        together = _WARPS * _SUMS_OF_A_WARP // (max(sums, operand) * power_of_two_from(len(dots)))
        sizes[batches[-1]] = min(max(together, 1), power_of_two_from(info.extents[batches[-1]]))
        warps, persistent = _WARPS, False
    else:
        if instruction:
            sizes = {axis: max(size, 16) for axis, size in sizes.items()}
        warps, persistent = max(sums // _SUMS_OF_A_WARP, 1), sums < 2 * _SUMS_OF_A_WARP
    tiles = {axis: sizes.get(axis, 1) for axis in info.parallel + info.serial}
    return Choice(tiles, warps, persistent, stages=stages)


def _is_batch(axis: str, products: Products) -> bool:
    return all(axis in operand.tile.sizes for operand in products.operands)
