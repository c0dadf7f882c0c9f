"""Tiles that fit a plain product's sizes, and whose count fills the chip's last wave.

A wgmma's rows come in steps of 64, but its columns in steps of 8. So 777 tokens make seven tiles
of 112 columns, where tiles of 128 rows would leave 119 empty. That gives about a hundred shapes, of
which a rough estimate picks the few that the cost model then weighs.
"""

from __future__ import annotations

from collections.abc import Iterator

from warploom.passes.analysis.accesses import PANEL_BYTES, contiguous_axis
from warploom.passes.analysis.products import Products
from warploom.passes.schedule.choice import UNROLLED_PARTS
from warploom.passes.schedule.tile_menus import Shape

_COLUMN_STEP, _FINE_STEP = 16, 8
_FINE_COLUMNS = range(24, 160)
_GATHERED_STEP = 64
"""The loading warps' lanes share out other numbers of rows unevenly, and run out of registers."""
_WEIGHED = 4
_FEWEST_STEPS = 3
"""Of one part of a split sum."""
_SHORT_STEP = 128
"""Where a tile's sides come to no more, its steps are so short that their waits set the pace."""


_WIDEST = (
    Shape(128, 256, 8),
    Shape(256, 208, 8),
    Shape(192, 192, 12),
    Shape(64, 256, 4),
    Shape(128, 208, 4, teams=2),
    Shape(64, 256, 4, teams=2),
)
"""The most columns that the registers hold of all sums, for each way to share out the rows."""


def fitted_shapes(products: Products, with_teams: bool) -> list[Shape]:
    """The likeliest for the whole sum, and then for a sum that is split to fill the chip."""
    shapes, chips = [*_shapes(products)], products.target.multiprocessors
    whole = [x for x in shapes if x.teams == 1 or (with_teams and _tiles(products, x) > chips)]
    found = sorted(whole, key=lambda shape: _rough_cycles(products, shape, 1))[:_WEIGHED]
    most = _steps(products) // _FEWEST_STEPS
    parts = {x: min(chips // _tiles(products, x), most) for x in shapes if x.teams == 1}
    times = {x: _rough_cycles(products, x, count) for x, count in parts.items() if count > 1}
    found += sorted(times, key=times.__getitem__)[:_WEIGHED]
    short = [x for x in found if x.rows + x.columns <= _SHORT_STEP and most > 1]
    return list(dict.fromkeys(found + [x._replace(depth_bytes=2 * PANEL_BYTES) for x in short]))


def _shapes(products: Products) -> Iterator[Shape]:
    """Of those that make the same number of tiles, the narrowest and those in whole panels."""
    height, width = (products.info.extents[axis] for axis in (products.rows, products.columns))
    across = [x for x in products.moving if contiguous_axis(x) == products.columns]
    panel = PANEL_BYTES // across[0].tile.dtype.bytes if across else 0
    gathered = any(products.engines.get(dot.b.op) == "rows" for dot in products.dots) and not across
    step = _GATHERED_STEP if gathered else max(panel // 2, _COLUMN_STEP)
    for widest in (x for x in _WIDEST if x.rows < height + 64):
        for columns in range(step, widest.columns // products.accumulators + 1, step):
            is_narrowest = columns == step or -(-width // columns) < -(-width // (columns - step))
            if is_narrowest or (panel and columns % panel == 0 and columns < width + panel):
                yield widest._replace(columns=columns)
            fine = widest._replace(columns=columns - _FINE_STEP)
            if is_narrowest and _can_be_fine(products, fine, columns):
                yield fine


def _can_be_fine(products: Products, shape: Shape, columns: int) -> bool:
    """Whether half a step less makes no more tiles. Only one wave is worth its narrow stores."""
    if not products.has_fine_columns or shape.teams > 1 or shape.columns not in _FINE_COLUMNS:
        return False
    tiles = _tiles(products, shape._replace(columns=columns))
    return _tiles(products, shape) == tiles <= products.target.multiprocessors


def _tiles(products: Products, shape: Shape) -> int:
    return products.info.tiles({products.rows: shape.rows, products.columns: shape.columns})


def _steps(products: Products) -> int:
    """The mean for its dots."""
    lengths = [products.info.extents[dot.axis] * dot.a.dtype.bytes for dot in products.dots]
    return products.trips * -(-sum(lengths) // (len(lengths) * PANEL_BYTES))


def _rough_cycles(products: Products, shape: Shape, parts: int) -> float:
    rates, (rows, columns) = products.target.rates, shape[:2]
    lines = 0.0
    for operand in products.operands:
        is_second = products.columns in operand.tile.sizes
        side, size = (products.columns, columns) if is_second else (products.rows, rows)
        empty = 0 if operand.op in products.trimmable else -products.info.extents[side] % size
        lines += size + rates.fill_bytes * empty / 2
    multiply_adds = len(products.dots) * rows * columns * PANEL_BYTES / 2
    multiplying = multiply_adds / rates.wgmma_multiply_adds
    loading = lines * PANEL_BYTES / rates.intake_bytes
    step = max(multiplying, loading + rates.step_cycles) + loading / 16
    epilogue = products.accumulators * rows * columns / rates.stored_elements / shape.teams
    rounds = -(-parts * _tiles(products, shape) // products.target.multiprocessors)
    summing = min(parts, UNROLLED_PARTS) * rates.part_cycles
    return rounds * (-(-_steps(products) // parts) * step + epilogue) + summing
