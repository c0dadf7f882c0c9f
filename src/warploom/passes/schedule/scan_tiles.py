"""The schedule of a loop that carries a scan: long runs for each thread, and bytes in flight.

Where the parallel axes fill the chip, each block walks its scan and loads ahead. Where they do
not, each tile of the scan gets a block: see `grid/spread_scans.py`.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from warploom.ir import ops
from warploom.ir.aliasing import read_only
from warploom.ir.rewrite import written_tensors
from warploom.passes.analysis.accesses import nearest_axis
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.scans import CarriedScan, spreading_obstacle
from warploom.passes.context import Context
from warploom.passes.schedule.choice import Choice, given, padded, power_of_two_from
from warploom.targets.occupancy import occupancy


class _Shape(NamedTuple):
    """What a block likes its tile to be."""

    warps: int
    row_bytes: int
    held: int
    """The elements of each thread, if it loads at most 4 bytes for each."""


_WALKING = _Shape(warps=8, row_bytes=128, held=32)
_SPREAD = _Shape(warps=8, row_bytes=64, held=32)
_LED_WARPS = 16
"""A scan that is summed ahead gains from fewer tiles, whose totals pass on sooner."""
_SHORTEST_RUN = 16
"""Along the scanned axis, before any other axis grows."""
_BUSY_CHIP = 1.25
"""With so many blocks for each multiprocessor, they need not share a scan."""
_FEWEST_TILES = 5
"""One block walks a shorter scan in the time that several would take to meet."""
_BYTES_IN_FLIGHT = 96 << 10
_MOST_STAGES = 6
_MANY_WARPS = 24
"""On a multiprocessor. So many keep memory busy while some of them wait."""
_LEAD_BYTES = 4 << 20
"""So much is summed ahead of its scan. It takes a few microseconds to load, and stays in L2."""
_MANY_ROWS = 96
"""With so many scans side by side, a tile starts long enough after the one before it."""
_SPARE_REGISTERS, _LOOP_REGISTERS = 32, 96
"""Beside its scans. A block that walks also keeps the addresses of what it loads ahead."""


class ScanTiles:
    def __init__(self, info: LoopInfo, scan: CarriedScan, context: Context) -> None:
        self.info, self.scan, self.context = info, scan, context
        self.schedule, self.target = context.schedule, context.target
        self.fixed = given(self.schedule.tiles, info.parallel + info.serial)
        body = scan.loop.body
        self.accesses = [x for x in body.find(ops.Access) if scan.axis in x.tile.sizes]
        self.loads = [x for x in self.accesses if isinstance(x, ops.Load)]

    def choose(self) -> Choice:
        chip, warps = self.target.multiprocessors, self.schedule.warp_count or _WALKING.warps
        sizes = self.sizes(_WALKING, warps)
        if self.info.tiles(sizes) < _BUSY_CHIP * chip:
            sizes = self.sizes(_SPREAD, warps := self.schedule.warp_count or _SPREAD.warps)
            if self.can_spread(sizes):
                choice = self.spread(sizes, warps)
                if choice.spread_scan and choice.spread_scan[1] and not self.schedule.warp_count:
                    return self.spread(self.sizes(_SPREAD, _LED_WARPS), _LED_WARPS)
                return choice
        together = -(-self.info.tiles(sizes) // chip)
        resident = min(together, self.resident(sizes, warps, _LOOP_REGISTERS))
        stages = self.stages(sizes, together)
        return Choice(self.tiles(sizes), warps, stages=stages, resident=resident)

    def spread(self, sizes: dict[str, int], warps: int) -> Choice:
        """Many blocks on a multiprocessor hide one another's waits. Few must load ahead."""
        chip, rows = self.target.multiprocessors, self.info.tiles(sizes)
        resident = self.resident(sizes, warps, _SPARE_REGISTERS)
        written = written_tensors(self.info.loop.body)
        loads = self.scan.loop.body.find(ops.Load)
        rounds = -(-rows * self.steps(sizes) // chip)
        is_long, resident = rounds > resident, min(resident, rounds)
        goes_ahead = is_long and all(read_only(load.tensor, written) for load in loads)
        persistent = self.schedule.is_persistent
        if persistent is None:
            is_sparse = resident * warps < _MANY_WARPS
            persistent = goes_ahead and is_sparse and self.stages(sizes, resident) > 0
        lead = min(_LEAD_BYTES // max(self.loaded_bytes(sizes), 1), 2 * chip)
        choice = Choice(
            self.tiles(sizes), warps, persistent, stages=2 * persistent, resident=resident
        )
        leads = goes_ahead and not persistent and rows < _MANY_ROWS
        choice.spread_scan = self.scan.axis, lead if leads else 0
        return choice

    def tiles(self, sizes: dict[str, int]) -> dict[str, int]:
        return {x: sizes.get(x, 1) for x in self.info.parallel + self.info.serial} | self.fixed

    def steps(self, sizes: dict[str, int]) -> int:
        return -(-self.info.extents[self.scan.axis] // self.tiles(sizes)[self.scan.axis])

    def loaded_bytes(self, sizes: dict[str, int]) -> int:
        counts = (prod(sizes.get(axis, 1) for axis in x.tile.sizes) for x in self.loads)
        return sum(x.tile.dtype.bytes * n for x, n in zip(self.loads, counts, strict=True))

    def sizes(self, shape: _Shape, warps: int) -> dict[str, int]:
        info, axis = self.info, self.scan.axis
        sizes = {name: padded(size) for name, size in (info.wholes | self.fixed).items()}
        widest = max(map(len, info.shapes))
        each = sum(x.tile.dtype.bytes for x in self.loads if len(x.tile.axes) == widest)
        held = min(max(4 * shape.held // power_of_two_from(each), shape.held // 4), shape.held)
        room = held * warps * self.target.lanes

        def grow(name: str, most: int) -> None:
            most = 0 if name in self.fixed else min(most, info.extents[name])
            while (size := sizes.get(name, 1)) < most:
                if info.largest(sizes | {name: 2 * size}) > room:
                    return
                sizes[name] = 2 * size

        grow(axis, _SHORTEST_RUN)
        for access in self.accesses:
            if (near := nearest_axis(access)) in (*info.parallel, axis):
                assert near
                grow(near, shape.row_bytes // access.tile.dtype.bytes // (1 if each else 2))
        # Where a tile is a product of smaller loads, its rows share those that lack their axis.
        for name in [] if each else info.parallel[::-1][:1]:
            grow(name, self.target.lanes)
        for name in axis, *info.serial, *info.parallel[::-1]:
            grow(name, room)
        return sizes

    def can_spread(self, sizes: dict[str, int]) -> bool:
        info, scan, schedule = self.info, self.scan, self.schedule
        if self.steps(sizes) < _FEWEST_TILES or given(schedule.splits, [scan.axis]):
            return False
        obstacle = spreading_obstacle(info.loop, scan, info.ranges)
        if schedule.clusters or sizes.get(scan.axis, 1) == 1:
            obstacle = obstacle or "its schedule has clusters, or tiles of one position"
        if obstacle:
            text = f"this scan is not spread over blocks, because {obstacle}"
            self.context.remark(scan.loop.location, "grid", text)
        return not obstacle

    def resident(self, sizes: dict[str, int], warps: int, spare: int) -> int:
        """The blocks that fit if each thread keeps its scans and `spare` registers besides."""
        threads, scans = warps * self.target.lanes, self.scan.loop.body.find(ops.Scan)
        tiles = [value.tile for op in scans for value in op.tiles]
        words = sum(-(-x.dtype.bytes // 4) * prod(sizes.get(a, 1) for a in x.sizes) for x in tiles)
        registers = min(words // threads + spare, 2**16)
        return max(occupancy(self.target, threads, registers, 0).blocks, 1)

    def stages(self, sizes: dict[str, int], together: int) -> int:
        """Load ahead if so many blocks fit a multiprocessor with the slots that this takes."""
        step = together * max(self.loaded_bytes(sizes), 1)
        fitting = self.target.shared_per_block * 7 // 8 // step
        stages = min(fitting, self.steps(sizes), _MOST_STAGES, -(-_BYTES_IN_FLIGHT // step) + 1)
        return stages if stages > 1 and self.target.async_copy else 0
