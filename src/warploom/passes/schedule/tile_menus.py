"""The short lists of tiles that suit each kind of multiplier, whatever a product's sizes."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from warploom.ir.dtypes import float32, float64
from warploom.passes.analysis.accesses import contiguous_axis
from warploom.passes.analysis.products import Products, Unit, loaded_bytes


class Shape(NamedTuple):
    rows: int
    columns: int
    warps: int
    teams: int = 1
    depth_bytes: int = 0
    """Of the contracted axis in one step, if not the usual."""


class Menu(NamedTuple):
    """The tiles that suit a kind of multiplier. Of two that tie, the earlier is better."""

    depth_bytes: int
    """Of the contracted axis, in one step."""
    most_registers: float
    """For tiles. The operands' fragments need the rest."""
    shapes: tuple[tuple[int, int, int], ...]


_SMALL = ((64, 64, 4), (64, 32, 4), (64, 16, 4))
_TINY = ((32, 32, 4), (16, 32, 4), (16, 16, 4))
_WIDE = tuple((128, columns, 8) for columns in (256, 192, 128))
_MENUS: dict[Unit, Menu] = {
    "wgmma": Menu(128, inf, (*_WIDE, (64, 128, 4), (128, 64, 8), *_SMALL)),
    "mma": Menu(64, 128, ((128, 128, 4), (128, 64, 4), (128, 64, 8), *_SMALL, *_TINY)),
    "scalar": Menu(128, 64, ((128, 128, 8), (128, 64, 8), *_SMALL[:2], *_TINY)),
}
_OUTER_PRODUCTS = Menu(
    64,
    128,
    (
        (256, 128, 8),
        (128, 256, 8),
        (192, 192, 12),
        (192, 128, 8),
        (128, 192, 8),
        *_MENUS["scalar"].shapes,
    ),
)
"""Operands that lie across the sum take few registers, which leaves more for sums."""
_FLOAT64 = Menu(128, 160, ((128, 128, 8), (128, 64, 8), (64, 64, 8), (64, 32, 8), *_TINY))
"""Two warps share each tensor core, so that one multiplies while the other reads its fragments."""
_FLOAT64_CHAIN = Menu(128, 160, ((128, 64, 8), (128, 32, 8), (64, 32, 8), *_SMALL[1:], *_TINY))
"""With 128 rows, each warp has whole ones, so a result stays in its registers."""
_DEEP_SUM = 256
"""From here, float64 takes steps twice as deep, since each begins with a wait for its fragments."""
_CHAINED = (
    (256, 64, 16),
    *((192, columns, 12) for columns in (128, 96)),
    *((128, columns, 8) for columns in (128, 96, 64, 48)),
    (64, 128, 4),
    *_SMALL,
)
"""The work between chained dots is hidden by other warpgroups, so more of them are better."""
_FEW_ROWS_ALONE = ((64, 256, 8), (64, 128, 8), (64, 128, 4))
"""No other block hides a step's waits, and the operands are there early, so steps should be few."""
_LONGEST_STEP = 32 << 10
"""In bytes. A longer one would be more than a ring lets be in flight."""
_UNPACKING = Menu(256, inf, ((64, 8, 4), (64, 16, 4)))
_UNPACKING_CHAIN = Menu(256, inf, ((16, 64, 2), (16, 32, 2)))
"""Small blocks, many to a multiprocessor, spend little time on meeting."""
_BY_COLUMNS = ((64, 128, 8), (64, 64, 8), (64, 32, 8))
"""Two warpgroups have the same rows, and half of the columns each."""
_IN_BANDS = (256, 128, 8)
"""Where sums are scaled, each thread then has one scale for its columns, and a few for its rows."""
_IN_TEAMS = ((128, 192, 4), (128, 128, 4))
"""A team with a smaller tile would outrun L2."""


def menu_for(products: Products) -> Menu:
    if products.unpacked:
        return _UNPACKING_CHAIN if products.chained else _UNPACKING
    if products.unit == "scalar" and _lie_across(products):
        return _OUTER_PRODUCTS
    if not products.instruction or products.instruction.dtype != float64:
        return _MENUS[products.unit]
    if products.chained:
        return _FLOAT64_CHAIN
    is_long = products.info.extents[products.dots[0].axis] >= _DEEP_SUM
    is_deep = is_long and is_fed_float64(products)
    return _FLOAT64._replace(depth_bytes=_FLOAT64.depth_bytes * (1 + is_deep))


def _lie_across(products: Products) -> bool:
    """Whether TMA brings float32 operands that are contiguous along the result's sides."""
    loads = {x.result: x for x in products.moving if products.engines.get(x) == "tma"}
    sides = products.rows, products.columns
    return not products.chained and all(
        x in loads and x.dtype == float32 and contiguous_axis(loads[x]) in sides
        for x in products.operands
    )


def is_fed_float64(products: Products) -> bool:
    """Whether TMA brings all the operands of float64 products that are not chained."""
    is_float64 = products.instruction is not None and products.instruction.dtype == float64
    is_fed = all(products.engines.get(load) == "tma" for load in products.loads)
    return is_float64 and is_fed and not products.chained


def listed_shapes(products: Products, teams: int, has_few_rows: bool) -> Iterator[Shape]:
    """For as many teams as the schedule asks for."""
    wgmma = products.unit == "wgmma"
    if wgmma and products.splits_columns:
        yield from (Shape(*x) for x in _BY_COLUMNS)
    elif wgmma and teams > 1:
        yield from (Shape(*x, teams) for x in (*_IN_TEAMS, (64, 128, 4), *_SMALL))
    elif wgmma and products.chained:
        if has_few_rows and products.info.loop.cooperative and products.has_loader:
            yield from (Shape(*x) for x in _FEW_ROWS_ALONE if _is_short_step(products, x[1]))
        yield from (Shape(*x) for x in (_SMALL if has_few_rows else _CHAINED))
    else:
        if products.scaled and not products.nested:
            yield Shape(*_IN_BANDS)
        yield from (Shape(*x) for x in menu_for(products).shapes)


def _is_short_step(products: Products, columns: int) -> bool:
    sizes = products.info.extents | {products.columns: columns}
    return sum(loaded_bytes(load, sizes) for load in products.moving) <= _LONGEST_STEP


def teamed_shapes() -> list[Shape]:
    return [Shape(*x, 2) for x in _IN_TEAMS]
