"""The layouts that suit memory accesses and dots. `infer-layouts` spreads them from there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

from warploom.ir import Axis, Digit, Layout, Tile, ops
from warploom.ir.dtypes import float64
from warploom.passes.analysis.accesses import (
    PANEL_BYTES,
    VECTOR_BYTES,
    contiguous_axis,
    nearest_axis,
)
from warploom.passes.analysis.dots import (
    follows_a_dot,
    free_axes,
    instructions_for,
    is_wgmma,
    loads_behind,
    unpacked_along,
)
from warploom.targets import Target
from warploom.targets.matrix import MatrixInstruction

_NARROWEST_WGMMA = 16
_QUAD = 4
"""The lanes that share a row of an operand."""
_LONGEST_RUN = 16
_ROW_BYTES = 64
"""The least of a row that the lanes of a warp access together: what L2 fetches at once."""
_SEGMENT_LANES = 8
"""So many lanes move a cache line with one vector each."""


@dataclass(frozen=True)
class BlockThreads:
    """The threads that hold a launch's tiles."""

    lanes: int
    warps: int
    spread: tuple[str, int] | None = None


class _DigitPool:
    """Gives out the digits of a tile's positions, from the bottom or from the top of each axis."""

    def __init__(self, tile: Tile, runs: Mapping[str, int]) -> None:
        self.low = {name: runs.get(name, 1) for name in tile.sizes}
        self.high = dict(tile.sizes)

    def take(self, owners: int, axes: Iterable[str], top: bool = False) -> list[Digit]:
        """Digits for `owners`, from each axis in turn. Owners that are left over replicate."""
        digits = []
        for axis in axes:
            count = gcd(owners, self.high[axis] // self.low[axis])
            owners //= count
            if top:
                self.high[axis] //= count
            digits.append(Digit(axis, count, self.high[axis] if top else self.low[axis]))
            if not top:
                self.low[axis] *= count
        return [*digits, Digit(None, owners)]


def blocked(
    tile: Tile,
    threads: BlockThreads,
    order: Sequence[str],
    run: int,
    reduced: set[str],
    in_runs: str | None = None,
) -> Layout:
    """Lanes side by side along `order[0]`, each with `run` neighbours, so accesses coalesce.

    Warps go along the axes that are not `reduced` first, which spares them shared memory. Along
    the axis `in_runs`, all of a thread's positions are neighbours, which spares a scan shuffles.
    """
    order = list(dict.fromkeys([*order, *reversed(tile.sizes)]))
    axis, count = threads.spread or ("", 1)
    own = tile.elements // (count if axis in tile.sizes else 1)
    while run > 1 and own // run % (threads.lanes * threads.warps):
        run //= 2
    pool = _DigitPool(tile, {})
    blocks = pool.take(count, [axis] if axis in tile.sizes else [], top=True)
    pool.low[order[0]] = gcd(run, pool.high[order[0]])
    lanes = pool.take(threads.lanes, order)
    outer_first = sorted(order, key=lambda name: (name in reduced, -order.index(name)))
    warps = pool.take(threads.warps, outer_first, top=True)
    if in_runs:
        top = pool.high[in_runs]
        lanes = [x._replace(stride=top // x.size) if x.axis == in_runs else x for x in lanes]
    return Layout.of(lanes, warps, blocks)


def in_vectors(tile: Tile, threads: BlockThreads, axis: str) -> Layout:
    """Whole vectors along an axis, even if the tile is so small that warps then hold copies."""
    run = gcd(VECTOR_BYTES // tile.dtype.bytes, tile.sizes[axis])
    warps = gcd(threads.warps, max(tile.elements // (run * threads.lanes), 1))
    few = blocked(tile, replace(threads, warps=warps), [axis], run, set())
    return Layout.of(few.lanes, [*few.warps, Digit(None, threads.warps // warps)])


def in_segments(
    tile: Tile, threads: BlockThreads, order: Sequence[str], run: int, reduced: set[str]
) -> Layout:
    """As `blocked`, but a thread has few rows, since each costs a head and a tail."""
    axis, usual = order[0], blocked(tile, threads, order, run, reduced)
    lanes = _count(digit for digit in usual.lanes if digit.axis == axis)
    rows = prod(usual.held(name, size) for name, size in tile.axes if name != axis)
    fold = gcd(rows, max(lanes // _SEGMENT_LANES, 1))
    if threads.spread:
        return usual
    if fold == 1:
        return _evenly_shifted(usual, tile, axis)
    shorter = Tile.of(tile.dtype, (*tile.without(axis).axes, Axis(axis, tile.sizes[axis] // fold)))
    layout = blocked(shorter, threads, order, run, reduced)
    warps = (x._replace(stride=x.stride * fold) if x.axis == axis else x for x in layout.warps)
    return _evenly_shifted(Layout.of(layout.lanes, warps, layout.blocks), tile, axis)


def _evenly_shifted(layout: Layout, tile: Tile, axis: str) -> Layout:
    """Part a warp's rows by the elements of a vector, since such rows are misaligned alike."""
    period = VECTOR_BYTES // tile.dtype.bytes
    if len(layout.lanes) != 2:
        return layout
    along, (rows, count, _) = layout.lanes
    if along.axis != axis or along.size < _SEGMENT_LANES or not rows or rows == axis:
        return layout
    if tile.sizes[rows] % (count * period) or any(x.axis != rows for x in layout.warps):
        return layout
    low = gcd(_count(layout.warps), period)
    warps = Digit(rows, low, 1), Digit(rows, _count(layout.warps) // low, count * period)
    return Layout.of((along, Digit(rows, count, period)), warps)


def register_tiled(
    tile: Tile,
    threads: BlockThreads,
    runs: Mapping[str, int],
    order: Sequence[str],
    reduced: set[str],
) -> Layout | None:
    """The layout in which each thread holds a register tile, if the tile has one for each."""
    runs = {axis: runs[axis] for axis in tile.sizes if axis in runs}
    if not runs or tile.elements // prod(runs.values()) < threads.lanes:
        return None
    return in_patches(tile, threads, runs, order, reduced)


def in_patches(
    tile: Tile,
    threads: BlockThreads,
    runs: Mapping[str, int],
    order: Sequence[str],
    reduced: set[str],
) -> Layout:
    """Each thread has `runs` of neighbours, and lanes lie side by side along `order[0]`."""
    order = list(dict.fromkeys([*order, *reversed(tile.sizes)]))
    pool, (axis, count) = _DigitPool(tile, runs), threads.spread or ("", 1)
    blocks = pool.take(count, [axis] if axis in tile.sizes else [], top=True)
    lanes = pool.take(threads.lanes, order)
    outer_first = sorted(order, key=lambda name: (name in reduced, -order.index(name)))
    return Layout.of(lanes, pool.take(threads.warps, outer_first, top=True), blocks)


def short_rows(tile: Tile, threads: BlockThreads, axis: str, run: int) -> Layout | None:
    """Few lanes to a row that is reduced, where a thread would have one vector of several rows.

    It then has several vectors of one row, and combines those before it shuffles.
    """
    vectors, rows = tile.sizes[axis] // run, tile.without(axis)
    spare = gcd(rows.elements // gcd(rows.elements, threads.warps), threads.lanes)
    across = max(threads.lanes // spare, _ROW_BYTES // (run * tile.dtype.bytes))
    if threads.spread or not across < vectors <= threads.lanes or vectors % across:
        return None
    pool, others = _DigitPool(tile, {axis: run}), [*reversed(rows.sizes)]
    lanes = pool.take(across, [axis])[:-1] + pool.take(threads.lanes // across, others)
    return Layout.of(lanes, pool.take(threads.warps, others[::-1], top=True))


def extended(layout: Layout, part: Tile, tile: Tile) -> Layout:
    """The layout of a part of a tile, with the threads that hold copies along its other axes."""
    pool = _DigitPool(tile, {})
    fresh = [axis for axis in reversed(tile.sizes) if axis not in part.sizes]

    def filled(digits: Iterable[Digit]) -> list[Digit]:
        return [x for own in digits for x in ([own] if own.axis else pool.take(own.size, fresh))]

    return Layout.of(filled(layout.lanes), filled(layout.warps), layout.blocks)


def squares(tile: Tile, threads: BlockThreads, runs: Mapping[str, int]) -> Layout | None:
    """A small square for each thread, so that accesses along either of two axes are vectors."""
    first, second = runs
    if threads.spread or tile.elements // prod(runs.values()) % (threads.lanes * threads.warps):
        return None
    pool = _DigitPool(tile, runs)
    lanes = pool.take(threads.lanes // 8, [first])[:-1]
    lanes += pool.take(threads.lanes // _count(lanes), [second, first, *tile.sizes])
    return Layout.of(lanes, pool.take(threads.warps, [first, second, *tile.sizes], top=True))


def coalesces(layout: Layout, tile: Tile, axis: str) -> bool:
    """Whether a warp's accesses come in pieces of at least one vector along an axis."""
    size = tile.sizes[axis]
    reach = layout.run(axis, size)
    for stride, count in sorted((d.stride, d.size) for d in layout.lanes if d.axis == axis):
        reach *= count if stride == reach else 1
    return reach == size or reach * tile.dtype.bytes >= VECTOR_BYTES


def product_layout(
    dot: ops.Dot, threads: BlockThreads, target: Target, chained: bool
) -> tuple[str, Layout]:
    """The instruction for a dot, or "" for multiply-adds, and the layout of its result."""
    rows, columns = free_axes(dot)
    if len(dot.result.axes) == len(rows) + len(columns) == 2:
        for instruction in instructions_for(dot, target):
            if layout := _matrix_layout(dot, instruction, threads, chained):
                return instruction.name, layout
    return "", _register_tiles(dot, threads, chained)


def named(digits: Iterable[Digit], dot: ops.Dot) -> list[Digit]:
    """A fragment's digits over a dot's own axes."""
    (rows,), (columns,) = free_axes(dot)
    names = {"m": rows, "n": columns, "k": dot.axis, None: None}
    return [digit._replace(axis=names[digit.axis]) for digit in digits]


def operand_layout(dot: ops.Dot, instruction: MatrixInstruction, first: bool) -> Layout:
    """The layout in which a matrix instruction takes `a`, if `first`, or `b` from registers."""
    fragment, operand = (instruction.a, dot.a) if first else (instruction.b, dot.b)
    result, runs = dot.result.tile.layout, {"k": dot.depth_run, "n": dot.column_run}
    assert result
    lanes = [x._replace(stride=runs.get(x.axis or "") or x.stride) for x in fragment.lanes]
    if dot.depth_gap:
        lanes[:1] = Digit("k", 2, 1), Digit("k", 2, _QUAD)
    return Layout.of(named(lanes, dot), result.warps).project(operand.tile.sizes)


def layout_for_b(dot: ops.Dot, target: Target) -> Layout | None:
    """That of a second operand that is best computed in its fragments, as unpacked data is.

    wgmma reads it only from shared memory. Warps that share its columns would each compute it.
    """
    result, is_unpacked = (
        dot.result.tile.layout,
        loads_behind([dot.b]) and isinstance(dot.b.op, ops.Apply),
    )
    if not dot.instruction or is_wgmma(dot) or not is_unpacked or not result:
        return None
    if any(digit.axis in dot.a.tile.sizes for digit in result.warps):
        return None
    return operand_layout(dot, target.instruction(dot.instruction), first=False)


def size_obstacle(dot: ops.Dot, instruction: MatrixInstruction, warps: int) -> str | None:
    """Why a matrix instruction does not divide a dot's tiles, or the warps, if it does not."""
    (rows,), (columns,) = free_axes(dot)
    sizes, family = dot.a.tile.sizes | dot.b.tile.sizes, instruction.family
    units = {rows: instruction.m * instruction.warps, columns: instruction.n}
    for axis, unit in (units | {dot.axis: instruction.k}).items():
        if sizes[axis] % unit:
            return f"the tile has {axis}={sizes[axis]}, and {family} needs a multiple of {unit}"
    if warps % instruction.warps:
        return f"it needs a multiple of {instruction.warps} warps, and there are {warps}"
    return None


def _matrix_layout(
    dot: ops.Dot, instruction: MatrixInstruction, threads: BlockThreads, chained: bool
) -> Layout | None:
    (rows,), (columns,) = free_axes(dot)
    height, width = dot.result.tile.sizes[rows], dot.result.tile.sizes[columns]
    if size_obstacle(dot, instruction, threads.warps):
        return None
    band, groups = instruction.m * instruction.warps, threads.warps // instruction.warps
    unit = _column_unit(dot, width) if instruction.widest else instruction.n

    def split(down: int) -> tuple[int, int]:
        return down, gcd(groups // down, width // unit) if width % unit == 0 else 1

    def merit(shape: tuple[int, int]) -> tuple[int, int]:
        """Keep all warps busy. Then keep rows whole, or else read the fewest operands."""
        down, across = shape
        rows_first = chained or instruction.widest
        return down * across, down if rows_first else -(height // down + width // across)

    downs = [d for d in range(groups, 0, -1) if groups % d == 0 and height // band % d == 0]
    down, across = max(map(split, downs), key=merit)
    step = (
        instruction.n if _lies_by_rows(dot) and instruction.dtype.bytes == 2 else _NARROWEST_WGMMA
    )
    if instruction.widest and (width // across > instruction.widest or width % step):
        return None
    warps = [
        Digit(rows, instruction.warps * down, instruction.m),
        Digit(columns, across, width // across),
        Digit(None, groups // (down * across)),
    ]
    if instruction.dtype == float64:
        _spread_float64(dot, instruction)
    elif instruction.family == "mma":
        _lengthen_runs(dot, instruction, width // across, alone=down == 1)
    spacing = dot.column_run or 1
    lanes = (
        x._replace(stride=x.stride * spacing) if x.axis == "n" else x for x in instruction.c.lanes
    )
    return Layout.of(named(lanes, dot), warps)


def _spread_float64(dot: ops.Dot, instruction: MatrixInstruction) -> None:
    """Give the lanes positions along the sum that the swizzle sends to different banks.

    A lane usually takes pairs. It holds a result in pairs too, so that can feed the next dot as it
    is. But neighbouring registers of a 16-row `a` hold different rows. If a pair came in one read,
    ptxas would copy it apart for every instruction, so there the lanes take single elements.
    """
    in_rows = isinstance(dot.a.op, ops.Load) and nearest_axis(dot.a.op) == dot.axis
    if dot.a.tile.sizes[dot.axis] % (2 * _QUAD) == 0:
        dot.depth_gap = in_rows and instruction.k == 2 * _QUAD
        dot.depth_run = 0 if dot.depth_gap else 2


def _lengthen_runs(dot: ops.Dot, instruction: MatrixInstruction, width: int, alone: bool) -> None:
    """Let each lane read whole words of the bytes that it unpacks. `width` is a warp's columns."""
    (columns,), depth = free_axes(dot)[1], dot.a.tile.sizes[dot.axis]
    along = [unpacked_along(dot.a), unpacked_along(dot.b) if alone else None]
    loads = [x.op for x in (dot.a, dot.b) if isinstance(x.op, ops.Load)]
    is_free = not follows_a_dot(dot.a, dot.b) and (alone or isinstance(dot.b.op, ops.Load))
    is_free &= all(contiguous_axis(load) == dot.axis for load in loads)
    if dot.axis in along and is_free and depth % (2 * instruction.k) == 0:
        dot.depth_run = gcd(depth // _QUAD, _LONGEST_RUN)
    if along[1] == columns and not follows_a_dot(dot.b):
        dot.column_run = gcd(width // instruction.n, _LONGEST_RUN)


def _column_unit(dot: ops.Dot, width: int) -> int:
    """Where a warpgroup's columns can start: at a band of `b`'s rows, or at one of its panels.

    They may start within a panel only if they do not leave it.
    """
    panel = PANEL_BYTES // dot.a.dtype.bytes
    return _NARROWEST_WGMMA if _lies_by_rows(dot) or panel % width == 0 else panel


def _lies_by_rows(dot: ops.Dot) -> bool:
    """Whether `b` is loaded, and contiguous along the sum."""
    return isinstance(dot.b.op, ops.Load) and contiguous_axis(dot.b.op) == dot.axis


def _register_tiles(dot: ops.Dot, threads: BlockThreads, chained: bool) -> Layout:
    """A patch of the result for each thread, so that each operand that it reads serves many."""
    tile, (rows, columns) = dot.result.tile, free_axes(dot)
    share = tile.elements // (threads.lanes * threads.warps)
    runs = {}
    for operand, axes in ((dot.a, rows), (dot.b, columns)):
        # Neighbours along a contiguous axis come as one vector. Along any other, lanes that
        # read neighbouring rows fall in different banks.
        for axis in {nearest_axis(load) for load in loads_behind([operand])} & set(axes):
            assert axis
            runs[axis] = gcd(4 if share >= 16 else 2 if share >= 4 else 1, tile.sizes[axis])
    pool = _DigitPool(tile, runs)
    rest = [*rows, *columns, *(name for name in tile.sizes if name not in rows + columns)]
    lanes = pool.take(8, columns)[:-1]
    lanes += pool.take(threads.lanes // _count(lanes), rest)
    warps = [] if chained else pool.take(gcd(threads.warps, 2), columns[:1], top=True)[:-1]
    others = [name for name in rest if name not in {digit.axis for digit in warps}]
    return Layout.of(lanes, warps + pool.take(threads.warps // _count(warps), others, top=True))


def _count(digits: Iterable[Digit]) -> int:
    return prod(digit.size for digit in digits)


def doubled_run(source: Tile, result: Tile) -> Digit | None:
    """The lanes' first digit, if a change of layout only gives each lane twice the neighbours.

    Shuffles can do that. It is what makes a dot's result into an operand of bytes.
    """
    old, new = source.layout, result.layout
    if not old or not new or not (first := old.lanes[0]).axis or first.size % 2:
        return None
    wider = replace(old, lanes=(first._replace(stride=2 * first.stride), *old.lanes[1:]))
    return first if new == wider and old.run(first.axis, 0) == first.stride else None
