"""Register tiles: the neighbouring positions that one thread works on, in a loop without dots.

A thread starts with one vector along each contiguous axis, and with all of each short axis. Then
its tile doubles along the axis that most cuts the bytes it loads for each position, for as long as
that pays and the registers last. Loads get cheaper in two ways: the windows of neighbours overlap,
as in a stencil, and what lacks an axis serves all positions along it, as in work on all pairs.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import gcd, prod

from warploom.ir import ops
from warploom.ir.aliasing import read_only
from warploom.ir.rewrite import written_tensors
from warploom.passes.analysis.accesses import (
    VECTOR_BYTES,
    contiguous_axis,
    nearest_axis,
    row_alignment,
)
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.neighbourhoods import neighbourhoods
from warploom.passes.context import Context
from warploom.passes.schedule.choice import Choice, given, padded, power_of_two_from

_MOST_POSITIONS = 64
_MOST_REGISTERS = 80
"""For a result at each position, and for what a thread loads beyond its first vector's needs."""
_CROWDED = 128
"""A window that needs up to twice as many registers takes half a vector, and so fewer weights."""
_LONGEST_RUN = 8
_GAIN = 0.88
"""A tile doubles only if that leaves at most this share of the bytes for each position."""
_SHORT = 4
"""So many positions of a contiguous axis stay in one thread, as the channels of a pixel do."""
_SHORT_ACROSS = 32
"""The same for a whole axis that lies across memory."""
_WARPS = 4
_BLOCKS = 3
"""For each multiprocessor. With fewer, tiles stay small."""
_MANY_ROWS = 2048
_LINE_BYTES = 128
_MOST_IDLE = 1 / 6
"""The share of a contiguous axis's last tile that may lie past its end."""


def with_register_tiles(info: LoopInfo, context: Context) -> Choice | None:
    """The choice for a loop in which a thread gains by holding a patch of positions, if it does."""
    return _RegisterTiles(info, context).choose() if _is_plain(info, context) else None


def axis_to_walk(info: LoopInfo, context: Context) -> str | None:
    """A whole axis along which all pairs are reduced, as in the search for the nearest centre.

    If it is walked, each thread reduces its own rows, and what it loads serves several of them.
    """
    body = info.loop.body
    if not info.wholes or not _is_plain(info, context) or any(op.blocks for op in body.ops):
        return None
    if info.tiles({}) < _MANY_ROWS:
        return None
    tiles, written = _RegisterTiles(info, context), written_tensors(body)
    axis = max(info.wholes, key=info.wholes.__getitem__)
    along = [access for access in tiles.accesses if axis in access.tile.sizes]
    is_shared = all(
        read_only(x.tensor, written) and not {*x.tile.sizes} & {*info.parallel} for x in along
    )
    is_walkable = is_shared and [op.axis for op in body.find(ops.Reduce)].count(axis) == 1
    others = {other: size for other, size in info.wholes.items() if other != axis}
    is_long = axis not in tiles.short or info.largest(info.wholes) > _MOST_POSITIONS
    is_paired = any(axis in shape and shape & {*info.parallel} for shape in tiles.pairs)
    return axis if is_walkable and is_long and is_paired and {*others} <= {*tiles.short} else None


def _is_plain(info: LoopInfo, context: Context) -> bool:
    """Whether it only loads, computes, reduces in any order and stores, with no random numbers."""
    special = ops.Dot | ops.Scan | ops.Sort | ops.Take | ops.Atomic | ops.While | ops.Report
    for op in info.loop.body.walk():
        if isinstance(op, special) or (isinstance(op, ops.Reduce) and not op.monoid.commutes):
            return False
        if isinstance(op, ops.Apply) and op.function == "philox":
            return False
    return bool(info.shapes) and not context.schedule.clusters


class _RegisterTiles:
    def __init__(self, info: LoopInfo, context: Context) -> None:
        self.info, self.target = info, context.target
        self.warps = context.schedule.warp_count or _WARPS
        self.threads = self.warps * self.target.lanes
        self.fixed = given(context.schedule.tiles, info.parallel + info.serial)
        self.groups = [x for x in neighbourhoods(info.loop.body, info.ranges) if x.first.tile.axes]
        self.accesses = [x for x in info.loop.body.find(ops.Access) if x.tile.axes]
        self.stores = [x for x in self.accesses if isinstance(x, ops.Store)]
        spans = [{*access.tile.sizes} for access in self.accesses]
        self.pairs = [shape for shape in info.shapes if not any(shape <= x for x in spans)]
        """The shapes that no access has: it computes on all pairs of what it loads."""
        self.short = self.short_axes()
        self.long = [x for x in (info.parallel + info.serial)[::-1] if x not in self.short]
        self.long = [axis for axis in self.long if info.shapes_with[axis]]
        spanned = [{*access.tile.sizes} - {*self.short} for access in self.accesses]
        rank = max(map(len, spanned), default=0)
        self.main = [x for x, own in zip(self.accesses, spanned, strict=True) if len(own) == rank]
        self.walks_pairs = any(shape & {*info.serial} for shape in self.pairs)
        self.sliding = {
            axis
            for group in self.groups
            for dimension in group.sliding()
            for axis, step in group.first.indices[dimension].steps
            if step and axis in self.long and group.overlaps(dimension, step, self.short)
        }
        """The axes along which the windows of neighbours overlap."""
        self.first = self.vectors() | self.short

    def short_axes(self) -> dict[str, int]:
        """The axes that each thread holds in full, with their extents."""
        info, found = self.info, {}
        for axis, extent in info.extents.items():
            users = [x for x in self.accesses if axis in x.tile.sizes]
            widest = max(users, key=lambda x: len(x.tile.axes), default=None)
            rank = len(widest.tile.axes) if widest else 0
            along = [x for x in users if len(x.tile.axes) == rank and contiguous_axis(x) == axis]
            if axis in info.wholes:
                most = _SHORT if along and not self.pairs else _SHORT_ACROSS
            else:
                most = (
                    _SHORT if along and rank > 1 and self.fixed.get(axis, extent) == extent else 0
                )
            if 1 < extent <= most:
                found[axis] = extent
        return found

    def choose(self) -> Choice | None:
        info = self.info
        if not self.long or info.largest(self.short) > _MOST_POSITIONS:
            return None
        if any(extent > 1 and axis not in self.short for axis, extent in info.wholes.items()):
            return None
        if info.serial and not self.walks_pairs:
            return None  # Bytes in flight decide how fast a walk through memory is.
        runs = self.doubled(first := self.first)
        if self.sliding and _CROWDED < self.registers(runs) <= 2 * _CROWDED:
            channels = (x for x in self.long if x not in self.sliding)
            halves = {x: first[x] // 2 for x in channels if first.get(x, 1) >= _LONGEST_RUN}
            self.first = first = first | halves
            runs = self.doubled(first)
        sizes = self.shared_out(runs)
        has_vectors = all(first.get(nearest_axis(x) or "", 1) > 1 for x in self.main)
        gains = runs != first and (has_vectors or self.walks_pairs)
        is_busy = self.fixed or self.walks_pairs or info.tiles(sizes) >= self.target.multiprocessors
        if not (self.sliding or gains or (self.short and is_busy)):
            return None
        tiles = {axis: sizes.get(axis, 1) for axis in info.parallel + info.serial} | self.fixed
        held = {axis: run for axis, run in runs.items() if run > 1}
        return Choice(tiles, self.warps, register_tile=held) if held else None

    def nearest(self, access: ops.Access) -> str | None:
        """The long axis along which an access runs through memory, over any short one."""
        axis = contiguous_axis(access)
        if axis not in self.short:
            return axis if axis in self.long else None
        dimension = next(i for i, x in enumerate(access.indices) if (axis, 1) in x.steps)
        before = access.indices[max(dimension - 1, 0)].steps
        return next((name for name, step in before if step == 1 and name in self.long), None)

    def vectors(self) -> dict[str, int]:
        """The neighbours that make one vector along each contiguous axis."""
        runs: dict[str, int] = {}
        for access in self.main:
            axis, tensor = self.nearest(access), access.tensor.tensor
            is_packed = contiguous_axis(access) in self.short
            if not axis:
                continue
            width = max(min(tensor.align, VECTOR_BYTES) // tensor.dtype.bytes, 1)
            if is_packed:
                row = gcd(width, self.short[contiguous_axis(access) or ""])
                width = 1 if self.walks_pairs or 2 * row >= width else width // row
            elif not self.sliding:  # A halo finds its own alignment.
                width = gcd(width, row_alignment(access, self.info.ranges) // tensor.dtype.bytes)
            size = padded(self.fixed.get(axis) or power_of_two_from(self.info.extents[axis]))
            runs[axis] = gcd(runs.get(axis, width), width, size)
        while prod(runs.values()) > 1 and self.info.largest(runs | self.short) > _MOST_POSITIONS:
            runs[max(runs, key=runs.__getitem__)] //= 2
        return runs

    def doubled(self, runs: dict[str, int]) -> dict[str, int]:
        """A register tile, made larger for as long as that pays."""
        axes = [axis for axis in self.long if axis not in runs or self.walks_pairs]
        while True:
            larger = [
                runs | {axis: 2 * runs.get(axis, 1)}
                for axis in axes
                if runs.get(axis, 1) < _LONGEST_RUN
            ]
            best = min(filter(self.fits, larger), key=self.cost, default=runs)
            if self.cost(best) >= _GAIN * self.cost(runs):
                return runs
            runs = best

    def cost(self, runs: Mapping[str, int]) -> float:
        """The bytes that a thread moves for each position. A serial loop's are all that count."""
        moved = [(x.first.tile, x.elements(runs)) for x in self.groups]
        moved += [(x.tile, prod(runs.get(a, 1) for a in x.tile.sizes)) for x in self.stores]
        serial = {*self.info.serial}
        counted = (x.dtype.bytes * n for x, n in moved if not serial or serial & {*x.sizes})
        return sum(counted) / prod(runs.values())

    def registers(self, runs: Mapping[str, int]) -> int:
        """For all that a thread loads, and a result at each position."""
        loaded = sum(x.first.tile.dtype.bytes * x.elements(runs) for x in self.groups)
        return loaded // 4 + self.info.largest(runs)

    def fits(self, runs: Mapping[str, int]) -> bool:
        """Whether a thread can hold so much, and enough threads are left."""
        info, positions = self.info, self.info.largest(runs)
        least = self.registers(self.first) - info.largest(self.first)
        if positions > _MOST_POSITIONS or self.registers(runs) - least > _MOST_REGISTERS:
            return False
        sizes = {
            x: padded(self.fixed.get(x) or power_of_two_from(info.extents[x])) for x in self.long
        }
        if any(sizes[x] % runs.get(x, 1) for x in self.long):
            return False
        blocks = 1 if self.fixed else max(_BLOCKS * self.target.multiprocessors // info.grid, 1)
        return info.largest(sizes | self.short) >= positions * self.threads * blocks

    def shared_out(self, runs: dict[str, int]) -> dict[str, int]:
        """A block's tile: a register tile for each thread."""
        info, lanes = self.info, self.target.lanes
        sizes = runs | {axis: padded(size) for axis, size in self.fixed.items()}
        free = [axis for axis in self.long if axis not in self.fixed]
        room = info.largest(runs) * self.threads

        def grow(limits: Mapping[str, int], room: int, blocks: int = 0) -> None:
            """Double the shortest of some axes, until each has reached its limit or its extent."""
            while axes := [
                axis
                for axis, limit in limits.items()
                if sizes.get(axis, 1) < min(limit, info.extents[axis])
                and info.largest(larger := sizes | {axis: 2 * sizes.get(axis, 1)}) <= room
                and info.tiles(larger) >= blocks
            ]:
                shortest = min(axes, key=lambda axis: sizes.get(axis, 1))
                sizes[shortest] = 2 * sizes.get(shortest, 1)

        def unlimited(axes: list[str]) -> dict[str, int]:
            return dict.fromkeys(axes, 2 * room)

        if self.walks_pairs:
            parallel = unlimited([axis for axis in free if axis in info.parallel])
            grow(parallel, room, _BLOCKS * self.target.multiprocessors)
            steps = [axis for axis in free if axis in info.serial]
            is_thin = all(runs.get(axis, 1) == 1 for axis in steps)
            grow(unlimited(steps), max(room, is_thin * _MOST_POSITIONS * self.threads))
        near = [axis for axis in free if axis in map(self.nearest, self.main)]
        grow({axis: self.row(axis, runs.get(axis, 1), lanes) for axis in near}, room)
        # Warps whose windows overlap find each other's halos in L1.
        grow(unlimited([x for x in free if x in self.sliding and x not in near]), room)
        wanted = 2 * VECTOR_BYTES // max(self.loaded_bytes(runs), VECTOR_BYTES // 2)
        room *= power_of_two_from(wanted) if 2 * info.largest(runs) <= _MOST_POSITIONS else 1
        for axis in sorted(free, key=lambda axis: axis not in near):
            grow({axis: self.row(axis, runs.get(axis, 1), room) if axis in near else room}, room)
        return sizes

    def loaded_bytes(self, runs: Mapping[str, int]) -> int:
        """What a thread asks of memory, without the halos that its neighbours ask for too."""
        tiles = (x.first.tile for x in self.groups if x.first in self.main)
        return sum(x.dtype.bytes * prod(runs.get(axis, 1) for axis in x.sizes) for x in tiles)

    def row(self, axis: str, run: int, threads: int) -> int:
        """A size for a contiguous axis that leaves few of up to so many threads idle."""
        extent, size = self.info.extents[axis], run * power_of_two_from(threads)
        shortest = max(_LINE_BYTES // max(x.tile.dtype.bytes for x in self.main), run)
        while size > shortest and -extent % size > _MOST_IDLE * extent:
            size //= 2
        return size
