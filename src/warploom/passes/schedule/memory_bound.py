"""Rules for loops that memory bounds: enough bytes in flight, along the contiguous axes."""

from __future__ import annotations

from itertools import accumulate, cycle
from math import gcd, prod

from warploom.ir import ops
from warploom.ir.aliasing import read_only
from warploom.passes.analysis.accesses import VECTOR_BYTES, contiguous_axis, nearest_axis
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.misalignment import needs_realigning
from warploom.passes.analysis.reordering import sorted_axes
from warploom.passes.analysis.scans import carried_scan
from warploom.passes.context import Context
from warploom.passes.schedule import atomic_contention
from warploom.passes.schedule.choice import Choice, given, padded, power_of_two_from
from warploom.passes.schedule.register_tiles import with_register_tiles
from warploom.passes.schedule.scan_tiles import ScanTiles
from warploom.passes.schedule.strip_tiles import StripTiles
from warploom.targets import Target
from warploom.targets.occupancy import occupancy

_HELD = 32
"""The elements of a row that a thread likes to hold. Twice as many is the most."""
_FEWEST_HELD = 4
_REALIGNED_ROW, _REALIGNED_BYTES = 64, 64
"""The elements that a thread holds of a whole row that is misaligned, and the bytes of another."""
_REALIGNED_PART = 8192
"""Of a misaligned row that is spread over a cluster. Small blocks hide one another's waits."""
_REALIGNING_REGISTERS = 56
"""What a thread needs beside its share of such a row."""
_MANY_ELEMENTS, _MANY_ROWS = 2**20, 4
_FEW_EXCHANGES = 4
_MOST_WARPS = 16
_ROW_PER_BLOCK = 16384
"""A longer row is spread over a cluster, where it can be."""
_SECTOR_BYTES = 32
"""A block that holds whole columns has one sector of each row, or two if it has room."""
_MOST_ACROSS = 8 * _ROW_PER_BLOCK
_RUN_ACROSS = 4
"""The columns of one thread. With more, it would have more totals to exchange."""
_SHORT_ROW = 4096
"""Up to here, a thread holds two vectors of a row."""
_LONG_AXIS = 2**22
_MANY_KEYS = 8192
"""A multiprocessor that has so many to sort is kept busy."""
_SPARE_REGISTERS = 16
_DRAWING_REGISTERS = 80
"""With fewer, ptxas starts a thread's later loads only after its first random numbers."""
_BYTES_IN_FLIGHT = 32768
"""What each multiprocessor must have asked for at all times to get its share of the bandwidth."""
_MOST_STAGES = 16
_SHORTEST_WALK = 32
_SHORTEST_PART = 8
"""The fewest steps of a serial loop that are worth a block of their own."""


def can_spread(info: LoopInfo) -> bool:
    kinds = ops.Dot | ops.Scan | ops.Sort | ops.Take | ops.Atomic | ops.Report
    return not info.loop.must_persist and not any(isinstance(x, kinds) for x in info.loop.walk())


def longest_on_chip(info: LoopInfo, context: Context, axis: str) -> int:
    """The elements of the largest tile that a block, or a cluster along `axis`, can hold."""
    target, warps = context.target, min(context.schedule.warp_count or _MOST_WARPS, _MOST_WARPS)
    blocks = target.blocks_per_cluster if can_spread(info) else 1
    said = given(context.schedule.clusters, [axis])
    if not said and _only_sums_rows(info, axis, target):
        return _ROW_PER_BLOCK
    return 2 * _HELD * target.lanes * warps * said.get(axis, blocks)


def _only_sums_rows(info: LoopInfo, axis: str, target: Target) -> bool:
    """Whether many such rows are read and reduced, so that a walk beats a cluster's exchanges."""
    body = info.loop.body
    along = [x for x in body.find(ops.Access) if axis in x.tile.sizes]
    reads = all(isinstance(x, ops.Load) and read_only(x.tensor, info.ranges.written) for x in along)
    is_plain = can_spread(info) and len(info.wholes) == 1 and not any(op.blocks for op in body.ops)
    are_many = info.tiles({}) >= _MANY_ROWS * target.multiprocessors
    return reads and is_plain and are_many and any(contiguous_axis(x) == axis for x in along)


class MemoryBound:
    def __init__(self, info: LoopInfo, context: Context) -> None:
        self.info, self.schedule, self.target = info, context.schedule, context.target
        self.context = context
        self.fixed = given(context.schedule.tiles, info.parallel + info.serial)
        self.sizes = {axis: padded(size) for axis, size in (info.wholes | self.fixed).items()}
        self.sorted = sorted_axes(info.loop.body) & {*self.sizes}
        self.sizes |= {axis: power_of_two_from(self.sizes[axis]) for axis in self.sorted}
        self.free = [x for x in (info.parallel + info.serial)[::-1] if x not in self.fixed]
        accesses = [access for access in info.loop.body.find(ops.Access) if access.tile.axes]
        self.rank = max((len(access.tile.axes) for access in accesses), default=0)
        self.main = [access for access in accesses if len(access.tile.axes) == self.rank]
        self.narrowest = min((access.tensor.dtype.bytes for access in self.main), default=4)
        reduced = {op.axis for op in info.loop.body.find(ops.Reduce)}
        self.is_ordered = not all(op.monoid.commutes for op in info.loop.body.find(ops.Reduce))
        """Then each exchange between threads is dear, so each thread should hold much."""
        plain = not any(
            x.blocks or isinstance(x, ops.Collective | ops.Sort) for x in info.loop.body.ops
        )
        self.draws = plain and any(x.function == "philox" for x in info.loop.body.find(ops.Apply))
        """It is element-wise work on random numbers, which takes as long as its loads."""
        keeps = not info.wholes and not reduced.issuperset(info.parallel)
        self.summed_over = [axis for axis in info.parallel if axis in reduced and keeps]
        """The parallel axes that it reduces, as in column sums that end in atomics."""
        is_large = info.tiles(self.sizes) * info.largest(self.sizes) >= _MANY_ELEMENTS
        rows = [x for x in self.main if info.extents.get(contiguous_axis(x) or "", 0) > _HELD]
        self.realigns = (is_large or bool(info.serial)) and needs_realigning(rows)
        """Each thread then holds several vectors, as every row costs a warp a head and a tail."""
        near = set(map(contiguous_axis, self.main))
        self.has_columns = (
            len(near) == 1
            and is_large
            and near <= {*info.parallel}
            and bool(reduced & {*info.wholes})
            and not (info.serial or self.sorted or self.is_ordered or info.loop.body.find(ops.Scan))
        )
        """It reduces whole axes, and memory runs along a parallel one."""

    def choose(self) -> Choice:
        if (scan := carried_scan(self.info.loop)) and not self.info.loop.body.find(ops.Dot):
            return ScanTiles(self.info, scan, self.context).choose()
        if patched := with_register_tiles(self.info, self.context):
            return patched
        if in_strips := self.in_strips():
            return in_strips
        across = self.across_columns()
        info, lanes, cluster = self.info, self.target.lanes, self.cluster()
        per_block = info.largest(self.sizes) // prod(cluster.values())
        needed = power_of_two_from(-(-per_block // (self.held(per_block) * lanes)))
        needed = _MOST_WARPS if self.is_long_and_flat() else needed
        bins = atomic_contention.bins(info, self.context)
        # The fewer the blocks, the fewer the totals that they pass on.
        usual = self.target.threads_per_block // lanes if bins else min(max(needed, 4), _MOST_WARPS)
        warps = self.schedule.warp_count or usual

        near = set(map(nearest_axis, self.main))
        nearest = [axis for axis in self.free if axis in near]
        room = self.elements_per_thread(len(nearest)) * warps * lanes
        room = self.spread_thin(room, warps * lanes)
        # A walk down columns leaves room for many rows, and makes more blocks. Rows that need
        # their neighbours find them in L1 if the same block has them.
        walked = [*info.serial, *self.summed_over]
        walks_down = (
            any(axis not in near or axis in self.fixed for axis in walked) and not info.wholes
        )
        widest = 4 * lanes if walks_down else 8 * lanes if self.reads_neighbours() else room
        if self.realigns and len(self.free) > 1 and not info.serial:
            widest = min(widest, room // warps)  # A warp to a row, so few are idle at its end.
        if info.largest(self.sizes) <= room:
            self.grow(nearest, widest, room)
            for axis in sorted(self.free, key=near.__contains__):
                self.grow([axis], room, room)
        if not self.schedule.warp_count and info.largest(self.sizes) <= lanes:
            warps = 1
        tiles = {axis: self.sizes.get(axis, 1) for axis in self.free} | self.fixed
        gathered = atomic_contention.gathered(info, self.context, self.sizes, warps)
        choice = Choice(tiles, warps, bool(bins or gathered), cluster, bins=bins, gathered=gathered)
        choice.register_tile = across
        choice.stages = 0 if cluster else self.stages(tiles)
        choice.resident = self.resident(warps * lanes, prod(cluster.values()))
        if self.draws and not (self.fixed or info.wholes):
            choice.resident = occupancy(self.target, warps * lanes, _DRAWING_REGISTERS, 0).blocks
        if cluster and self.reloads() and info.tiles(tiles) > self.target.multiprocessors:
            # A block that stays keeps its part of what all rows share, and loads its rows ahead.
            choice.persistent, choice.resident = True, min(choice.resident, 2)
        return choice

    def in_strips(self) -> Choice | None:
        """One element for each thread, where few blocks walk a long `range` loop."""
        strips, before = StripTiles(self.info, self.context), dict(self.sizes)
        if not strips.loops or self.cluster() or self.info.loop.body.find(ops.Atomic):
            return None
        warps = self.schedule.warp_count or strips.warps()
        threads, near = warps * self.target.lanes, set(map(nearest_axis, self.main))
        for axis in sorted(self.free, key=lambda axis: axis not in near):
            self.grow([axis], threads, threads)
        sizes, self.sizes = self.sizes, before
        tiles = {axis: sizes.get(axis, 1) for axis in self.free} | self.fixed
        return strips.choose(tiles, sizes, warps)

    def spread_thin(self, room: int, threads: int) -> int:
        """Smaller tiles for element-wise work that would leave multiprocessors without a block."""
        info = self.info
        if info.serial or self.summed_over or info.wholes or self.rank < 2:
            return room
        share = info.tiles(self.sizes) * info.largest(self.sizes) // self.target.multiprocessors
        return min(room, max(power_of_two_from(share), _FEWEST_HELD * threads))

    def across_columns(self) -> dict[str, int]:
        """Give whole axes that lie across memory whole sectors, and return the register tile."""
        info, near = self.info, set(map(contiguous_axis, self.main))
        axis = next(iter(near), None)
        if not self.has_columns or not axis:
            return {}
        column, longest = info.largest(self.sizes), max(info.wholes, key=info.wholes.__getitem__)
        if axis in self.free:
            most = min(longest_on_chip(info, self.context, longest), _MOST_ACROSS) // column
            sector = _SECTOR_BYTES // self.narrowest
            wanted = max(
                _ROW_PER_BLOCK // 2 // column, min(2 * sector, _ROW_PER_BLOCK // column), sector
            )
            self.sizes[axis] = (
                power_of_two_from(min(wanted, max(most, 1), info.extents[axis]) + 1) // 2
            )
        run = gcd(self.sizes[axis], _RUN_ACROSS, VECTOR_BYTES // self.narrowest)
        return {axis: run} if run > 1 else {}

    def held(self, elements: int) -> int:
        """How many of a block's elements each thread should hold."""
        if self.sorted:
            return self.keys_per_thread()
        if self.realigns and self.info.wholes:
            return _REALIGNED_ROW
        if elements >= _ROW_PER_BLOCK or self.has_columns:
            return 2 * _HELD  # Few warps let several long rows share a multiprocessor.
        is_long = elements > _SHORT_ROW or self.info.loop.body.find(ops.For)
        if self.fixed or is_long or self.is_ordered:
            return _HELD
        return 2 * VECTOR_BYTES // max(self.narrowest, 2)

    def keys_per_thread(self) -> int:
        """With more, a sort needs fewer shuffles. With few rows, more threads end it sooner."""
        is_full = (
            self.info.tiles({}) * self.info.largest(self.sizes)
            >= _MANY_KEYS * self.target.multiprocessors
        )
        return _HELD // 2 if is_full else _HELD // 4

    def is_long_and_flat(self) -> bool:
        """Whether it is element-wise work on one axis, with enough of it for large blocks."""
        info, kinds = self.info, ops.For | ops.While | ops.Reduce | ops.Scan | ops.Atomic
        if len(self.free) != 1 or self.rank != 1 or info.wholes or self.fixed or self.draws:
            return False
        long = info.extents[self.free[0]] >= _LONG_AXIS
        return long and not any(isinstance(op, kinds) for op in info.loop.body.walk())

    def stages(self, tiles: dict[str, int]) -> int:
        """How far long loops must load ahead, where the blocks are too few to keep memory busy."""
        info, sizes = self.info, self.sizes
        long = [
            x for x in info.streaming if x.extent >= _SHORTEST_WALK * sizes.get(x.axis or "", 1)
        ]
        if not long or not self.target.async_copy or info.loop.cooperative:
            return 0
        loads = [load.tile for walk in info.streaming for load in walk.loads]
        counts = [prod(sizes.get(axis, 1) for axis in load.sizes) for load in loads]
        if max(counts) < info.largest(sizes):
            return 0  # It computes on all pairs of what it loads, and memory has time to spare.
        step = sum(load.dtype.bytes * count for load, count in zip(loads, counts, strict=True))
        wanted = _BYTES_IN_FLIGHT * self.target.multiprocessors // (info.tiles(tiles) * step)
        stages = min(wanted + 1, _MOST_STAGES, self.target.shared_per_block // 2 // step)
        return stages if stages >= 3 else 0

    def reloads(self) -> bool:
        """Whether every iteration loads some of the same memory."""
        counters = self.info.loop.body.arguments
        return any(
            all(index.origin not in counters and not index.origin.axes for index in load.indices)
            for load in self.info.loop.body.find(ops.Load)
            if load.tile.axes
        )

    def parts(self, axis: str) -> int:
        """Enough for several blocks on each multiprocessor, if the parallel axes make too few."""
        tiles = self.choose().tiles
        wanted = 8 * self.target.multiprocessors // self.info.tiles(tiles)
        parts = min(wanted, self.info.extents[axis] // tiles[axis] // _SHORTEST_PART)
        return power_of_two_from(parts + 1) // 2 if parts >= 4 else 1

    def cluster(self) -> dict[str, int]:
        info = self.info
        said = given(self.schedule.clusters, list(info.wholes))
        if said or not info.wholes or not can_spread(info):
            return said
        longest = max(info.wholes, key=info.wholes.__getitem__)
        part = _REALIGNED_PART if self.realigns and not self.reloads() else _ROW_PER_BLOCK
        wanted = power_of_two_from(-(-info.largest(self.sizes) // part))
        blocks = min(wanted, self.target.blocks_per_cluster)
        length = info.largest(self.sizes) if self.has_columns else self.sizes[longest]
        return {longest: blocks} if length > _ROW_PER_BLOCK else {}

    def elements_per_thread(self, contiguous_axes: int) -> int:
        """One vector, unless threads exchange values or wait for a load before the next."""
        body = self.info.loop.body
        exchanges = sum(isinstance(op, ops.Reduce | ops.Scan) for op in body.walk())
        narrowest = self.narrowest
        if self.sorted:
            return _HELD if self.info.serial else self.keys_per_thread()
        if contiguous_axes > 1:
            return max(VECTOR_BYTES // max(narrowest, 2), 2) ** 2  # A square turns in registers.
        if self.realigns and self.info.wholes:  # A warp takes one row if it can.
            is_short = self.info.largest(self.sizes) <= _HELD * self.target.lanes
            return _HELD if is_short else _REALIGNED_ROW
        if self.realigns:
            return _REALIGNED_BYTES // narrowest
        if self.info.serial or self.summed_over or self.is_ordered:
            return _HELD
        if self.reads_neighbours():
            return _HELD // 2
        if (
            exchanges > _FEW_EXCHANGES
            and self.info.largest(self.sizes) <= _HELD // 2 * self.target.lanes
        ):
            return _HELD // 2  # A short row then has few lanes, and each shuffle serves many rows.
        if exchanges:
            return 2 * VECTOR_BYTES // max(narrowest, 2)
        loads = sum(isinstance(access, ops.Load) for access in self.main)
        vectors = (1 if loads > 1 else 2) * (2 if self.draws and loads <= 2 else 1)
        return vectors * VECTOR_BYTES // max(narrowest, 2)

    def reads_neighbours(self) -> bool:
        """Whether it is a stencil that has no register tiles, such as one with clamped indices."""
        loads = [x for x in self.main if isinstance(x, ops.Load)]
        tensors = [(x.tensor, *(i.steps or i.origin.axes or i for i in x.indices)) for x in loads]
        return self.rank > 1 and not self.info.wholes and len(tensors) > len(set(tensors)) + 1

    def grow(self, axes: list[str], most: int, room: int) -> None:
        """Double the axes in turn, up to `most`, while no tile has more than `room` elements."""
        info, sizes, stuck = self.info, self.sizes, set[str]()
        for axis in cycle(axes):
            if len(stuck) == len(axes):
                return
            size = sizes.get(axis, 1)
            held = [prod(sizes.get(x, 1) for x in shape) for shape in info.shapes_with[axis]]
            # A lone axis keeps its size whatever its extent, so that all extents share one kernel.
            lone = len(self.free) == self.rank == 1
            enough = size >= min(most, room if lone else info.extents[axis])
            if held and not enough and 2 * max(held) <= room:
                sizes[axis] = 2 * size
            else:
                stuck.add(axis)

    def resident(self, threads: int, blocks: int) -> int:
        """The blocks that fit if each keeps little but what is live while it waits for others.

        Left alone, ptxas spends registers on loading ahead, and fewer blocks hide the waiting.
        """
        body = list(self.info.loop.body.walk())
        waits = [i for i, op in enumerate(body) if isinstance(op, ops.While | ops.Reduce)]
        realigns = self.realigns and blocks == 1 and not self.info.serial
        if (
            not realigns
            and (blocks == 1 or self.has_columns)
            and not any(isinstance(op, ops.While) for op in body)
        ):
            return 0
        last_use = {value: place for place, op in enumerate(body) for value in op.operands}
        changes = [0] * len(body)
        for place, op in enumerate(body):
            for x in (x for x in op.results if x.axes and x in last_use):
                size = x.dtype.bytes * prod(self.sizes.get(a, 1) for a, _ in x.axes)
                changes[place + 1] += size
                changes[last_use[x]] -= size
        kept = list(accumulate(changes))
        live = max((kept[place] for place in waits), default=0) // (4 * threads * blocks)
        spare = max(_REALIGNING_REGISTERS, live + 1) if realigns else _SPARE_REGISTERS
        registers = max(live + spare, 2 * _HELD)
        return occupancy(self.target, threads, min(registers, 2**16), 0).blocks if waits else 0
