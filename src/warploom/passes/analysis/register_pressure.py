"""An estimate of the registers that a loop with dots needs, before its axes have sizes.

It is the most that the live tiles take at any one point, and a few more for scalars. Element-wise
work goes piece by piece, so its intermediate results take nothing. In attention with heads of 64,
tiles of 256 by 64 and 16 warps, a thread holds at the softmax:

    the sums 32 + the scores 32 + the last step's weights 16 + the rows' statistics 8 = 88

With 22 for scalars, that fits the 112 that it gets. With heads of 80 it does not, and ptxas spills.
The numbers for wgmma are checked against ptxas in `tests/passes/test_default_schedules.py`.
"""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from warploom.ir import Block, Op, Value, ops
from warploom.ir.rewrite import inputs, users
from warploom.passes.analysis.accesses import contiguous_axis
from warploom.passes.analysis.dots import distinct_dots, loads_behind
from warploom.passes.analysis.loop_info import behind
from warploom.passes.analysis.partial_sums import piece_width
from warploom.passes.analysis.products import (
    WARPGROUP_ROWS,
    Products,
    Sizes,
    elements,
    loaded_bytes,
)
from warploom.passes.analysis.register_budget import (
    GROUP_WARPS,
    ROOMY_RESULTS,
    register_split,
    registers_per_thread,
)

_WORD = 4
_ADDRESS = 2
_SCALARS = 6
"""Counters and cursors. Most others live in uniform registers."""
_PER_INSTRUCTION = 3
"""Addresses of operands in shared memory, for each matrix instruction along the first dot's sum."""
_MOST_KEPT_ADDRESSES = 16
"""Along a longer sum, ptxas computes them again."""
_PAIRED_TILES = 2
"""A persistent block's place in the order of tiles of uneven length."""
_CLEARING = 8
"""For zeroing the rest of an operand, where a loop's last step often ends within its tile."""
_PIECE = 16
"""What a thread holds at once of a vector that it reads from shared memory."""
_UNPACKING = 32
"""What it holds at once of the bytes that it unpacks, and of their fragments."""
_QUAD = 4
"""The lanes that share a row of a wgmma's result. Each holds a quarter of the columns."""


class Registers(NamedTuple):
    """Those of one computing thread."""

    tiles: int
    needed: int
    """For the tiles and all else."""
    budget: int

    @property
    def spills(self) -> bool:
        return self.needed > self.budget


class RegisterPressure:
    def __init__(self, products: Products) -> None:
        self.products, self.target = products, products.target
        self._held = self._find_held()
        self._peaks: set[frozenset[Value]] = set()
        """The tiles that are live at each point where the most may be."""
        self._multiplying: set[frozenset[Value]] = set()
        self._walk(products.info.loop.body, set())

    def registers(
        self, sizes: Sizes, warps: int, teams: int = 1, persistent: bool = False
    ) -> Registers:
        """For tiles of these padded sizes, each shared among `warps`."""
        products, first = self.products, self.products.dots[0]
        each = {x: self._of_tile(x, sizes, warps) for x in set[Value]().union(*self._peaks)}
        partial = products.scaled + products.promoted
        piece = max((self._of_partial_sum(dot, sizes, warps) for dot in partial), default=0)
        each |= {dot.result: piece for dot in products.scaled}
        beside = piece * bool(products.promoted) + _UNPACKING * bool(products.unpacked)
        extra = dict.fromkeys(self._multiplying, beside)
        tiles = int(max(sum(each[x] for x in peak) + extra.get(peak, 0) for peak in self._peaks))
        needed = tiles + _SCALARS
        if products.instruction:
            steps = sizes[first.axis] // products.instruction.k
            needed += _PER_INSTRUCTION * min(steps, _MOST_KEPT_ADDRESSES)
        if persistent and products.info.diagonals:
            needed += _PAIRED_TILES
        if any(sizes[x.along] % sizes[a] for a, x in products.info.diagonals.items() if x.stops):
            needed += _CLEARING
        return Registers(tiles, needed, self._budget(sizes, warps, teams, piece))

    def _of_partial_sum(self, dot: ops.Dot, sizes: Sizes, warps: int) -> int:
        products = self.products
        whole = int(self._of_tile(dot.result, sizes, warps))
        if products.unit != "wgmma" or products.chained:
            return whole
        bands = max(sizes[products.rows] * GROUP_WARPS // (WARPGROUP_ROWS * warps), 1)
        return piece_width(bands, 2 * whole // bands) // 2

    def _budget(self, sizes: Sizes, warps: int, teams: int, piece: int) -> int:
        if not self.products.has_loader or warps % GROUP_WARPS:
            return registers_per_thread(self.target, warps)
        results = sum(elements(dot.result, sizes) for dot in distinct_dots(self.products.dots))
        crowded = results > (ROOMY_RESULTS - piece) * warps * self.target.lanes
        return register_split(self.target, teams * warps, crowded, self.products.gathers).compute

    def _find_held(self) -> set[Value]:
        """The tiles that take registers. Indices and masks are computed afresh where needed."""
        body, held = self.products.info.loop.body, set[Value]()
        uses, unpacked = users(body), loads_behind(self.products.unpacked)
        for op in body.walk():
            if isinstance(op, ops.Load):
                takes = op not in unpacked and not all(
                    isinstance(user, ops.Dot) for user in uses[op.result]
                )
            else:
                takes = not _goes_by_pieces(op) or not held.isdisjoint(op.operands)
            if takes:
                arguments = (x for block in op.blocks for x in block.arguments)
                held.update(x for x in (*op.results, *arguments) if x.axes)
        return held

    def _walk(self, block: Block, later: set[Value]) -> None:
        """Go backwards through a block, all through which the tiles in `later` are live."""
        live, loaded = later | self._held.intersection(block.yields), set[Value]()
        for op in reversed(block.ops):
            needs = self._held.intersection(inputs(op))
            beyond = live.difference(op.results) | later
            if isinstance(op, ops.Load):
                loaded |= self._held.intersection(op.results)  # ptxas starts them all at once.
            elif not _goes_by_pieces(op):
                self._peaks.add(frozenset(live | loaded))
                loaded = set()
                if isinstance(op, ops.Dot):
                    operands = needs - {op.accumulator} | self._in_flight(block, op)
                    self._multiplying.add(peak := frozenset(beyond | operands | {op.result}))
                    self._peaks.add(peak)
                captured = needs.difference(op.operands) if not isinstance(op, ops.If) else set()
                for inner in op.blocks:
                    self._walk(inner, beyond | captured | self._carried_along(op))
            live = beyond | needs
        self._peaks.add(frozenset(live | loaded))

    def _in_flight(self, block: Block, dot: ops.Dot) -> set[Value]:
        """The operand that the wgmma before a dot may still be reading from registers.

        One that only accumulates can be started later instead.
        """
        earlier = [op for op in block.ops[: block.ops.index(dot)] if isinstance(op, ops.Dot)]
        needed = [x for x in earlier[-1:] if x.result not in block.yields]
        return {x.a for x in needed if self.products.unit == "wgmma"} & self._held

    def _carried_along(self, loop: Op) -> set[Value]:
        """The tiles that later passes keep in registers from one iteration to the next."""
        products = self.products
        if not isinstance(loop, ops.For):
            return set()
        dots = [op for op in loop.body.ops if op in products.dots and isinstance(op, ops.Dot)]
        # The second of two chained dots runs an iteration late, beside the next one's first.
        kept = {dots[1].a} & self._held if len(dots) == 2 and products.chained else set()
        for load in loads_behind(x for dot in dots for x in (dot.a, dot.b)):
            if load in products.moving and (self.target.register_prefetch or self._is_ragged(load)):
                kept.add(load.result)
        return kept

    def _is_ragged(self, load: ops.Load) -> bool:
        """Whether a wgmma's operand is too poorly aligned for any engine to copy it."""
        return self.products.unit == "wgmma" and self.products.engines.get(load) == "registers"

    def _of_tile(self, tile: Value, sizes: Sizes, warps: int) -> float:
        threads, count = warps * self.target.lanes, elements(tile, sizes)
        axes = [axis.name for axis in tile.axes if sizes[axis.name] > 1]
        load = tile.op if isinstance(tile.op, ops.Load) else None
        if load and self._is_ragged(load):
            # Each element has a register, and each of a warp's rows an address.
            rows = count // sizes.get(contiguous_axis(load) or "", 1)
            return count / threads + min(_ADDRESS * rows / warps, count / threads)
        if len(axes) > 1:
            return (
                (loaded_bytes(load, sizes) if load else count * tile.dtype.bytes) / threads / _WORD
            )
        if not axes or self.products.unit != "wgmma":
            return 0  # Other units' layouts are not known yet, and their tiles leave more room.
        if load and count.bit_count() == 1:  # `coarsen` loads once what a divided index repeats.
            count = loaded_bytes(load, sizes) // tile.dtype.bytes
        own = max(count * _QUAD / threads, 1) if axes == [self.products.rows] else count / _QUAD
        if load and [contiguous_axis(load)] != axes:
            return own * (1 + self._per_address(load))
        staged = load in self.products.main_loop
        return min(own * tile.dtype.bytes / _WORD, _PIECE if staged else inf)

    def _per_address(self, load: ops.Load) -> int:
        """The registers that a loop keeps for the address of each element of a strided load.

        One that moves with a counter is a pointer. Any other is computed from an offset.
        """
        if load not in self.products.main_loop:
            return 0
        ranges, counters = self.products.info.ranges, {x.counter for x in self.products.loops}
        origins = [index.origin for index in load.indices if not index.origin.axes]
        if any(counters.intersection(ranges.affine(origin).terms) for origin in origins):
            return _ADDRESS
        return int(any(counters & behind(origin) for origin in origins))


def _goes_by_pieces(op: Op) -> bool:
    """Whether an op can start on a few of a thread's elements before the others exist."""
    return not op.blocks and not isinstance(op, ops.Dot | ops.Reduce | ops.Scan)
