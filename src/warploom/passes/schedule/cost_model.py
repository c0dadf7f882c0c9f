"""How long a parallel loop takes with one choice of tiles, and whether that fits the chip.

    loop = rounds of tiles on each multiprocessor * (steps * step + what a tile costs besides)
    step = the longer of its arithmetic and its loads, and a little of the loads

The default schedule and the tuner both rank their candidates by it. Whatever depends on the chip is
in `targets/rates.py`. The figures are good for comparing one loop's candidates, and for no more.
"""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from math import gcd, inf, prod

from warploom.ir import ops
from warploom.ir.dtypes import float64
from warploom.passes.analysis.accesses import contiguous_axis, widened_row
from warploom.passes.analysis.dots import free_axes
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.products import (
    WARPGROUP_ROWS,
    Products,
    Sizes,
    elements,
    loaded_bytes,
)
from warploom.passes.analysis.register_budget import GROUP_WARPS, loader_warps, registers_per_thread
from warploom.passes.analysis.register_pressure import RegisterPressure, Registers
from warploom.passes.analysis.work import computed_on, work_of
from warploom.passes.schedule.choice import Choice, padded_sizes
from warploom.targets import Target
from warploom.targets.occupancy import occupancy

_EXPOSED = 1 / 16
"""The share of a step's traffic that adds to its time even where arithmetic is the limit."""
_EXPOSED_TO_MEMORY = 1 / 4
"""The same for all work on the chip, where memory is the limit."""
_HIDING_WARPGROUPS = 3
"""More than these hide no more of one another's work between chained dots."""
_FILLING_STEPS = 3
"""Steps that unpack are so short that the wait for a tile's first loads is worth several."""
_LINE_BYTES = 128
_READS_PER_SIDE = 8
"""Multiply-adds read their operands from shared memory, which a small tile does more often."""
_SLACK_REGISTERS = 16
"""What ptxas takes beyond a thread's needs where nothing stops it."""
_SPARE_REGISTERS = 24
"""What a thread needs beside its tiles, in a loop without dots."""


class CostModel:
    """The model of one parallel loop on one chip."""

    def __init__(self, info: LoopInfo, target: Target) -> None:
        self.info, self.target, self.rates = info, target, target.rates
        self.products = Products.of(info, target)
        self._registers: dict[object, Registers] = {}

    def cycles(self, choice: Choice, parts: int = 1) -> float:
        """The time of the whole loop, if its sum is split among `parts` blocks.

        It is infinite where a block does not fit the chip.
        """
        if not self.fits(choice):
            return inf
        info, rates, chips = self.info, self.rates, self.target.multiprocessors
        blocks = parts * info.tiles(choice.tiles) * self._spread(choice)
        together, rounds = self._rounds(choice, blocks)
        if self.products:
            tile, hidden = self._product_tile(self.products, choice, together, parts)
            start = rates.block_cycles + rates.cluster_cycles * (prod(choice.cluster.values()) > 1)
            starts = 1 if choice.persistent else max(rounds / together, 1)
            total = starts * start + rounds * tile - (rounds - 1) * hidden
        else:
            total = rounds * self._plain_tile(choice, together)
        if info.loop.streamed:  # Each block stores one partial sum, and some collect several.
            total += (1 + -(-chips // blocks)) * self._sum_bytes(choice) / rates.l2_bytes
        from_memory = self._distinct_bytes / (rates.memory_bytes * chips)
        total = max(total, from_memory + _EXPOSED_TO_MEMORY * total)
        if parts > 1:  # The parts are stored, and a second launch loads them.
            moved = 2 * blocks * self._sum_bytes(choice)
            total += rates.launch_cycles + moved / (rates.memory_bytes * chips)
        return total

    def fits(self, choice: Choice) -> bool:
        """Whether a block has room for the tiles themselves. It may still spill other values."""
        registers = self.registers(choice)
        roomy = self.shared_bytes(choice) < self.target.shared_per_block
        return roomy and registers.tiles <= registers.budget

    def registers(self, choice: Choice) -> Registers:
        sizes = self._padded(choice)
        key = *sizes.items(), choice.warps, choice.teams, choice.persistent
        if key not in self._registers:
            if self.products:
                found = self._pressure.registers(
                    sizes, choice.warps, choice.teams, choice.persistent
                )
            else:  # A thread holds an operand beside each result.
                held = 2 * -(-self.info.largest(sizes) // (choice.warps * self.target.lanes))
                budget = registers_per_thread(self.target, choice.warps)
                found = Registers(held, held + _SPARE_REGISTERS, budget)
            self._registers[key] = found
        return self._registers[key]

    def shared_bytes(self, choice: Choice) -> int:
        """The least that the operands of dots need. The pipeliner adds stages while they fit."""
        if not (products := self.products):
            return 0
        sizes, stages = self._padded(choice), (choice.stages or 2) if self.target.async_copy else 1
        total = stages * sum(products.buffer_bytes(load, sizes) for load in products.moving)
        total += sum(products.buffer_bytes(load, sizes) for load in products.resting)
        if products.unit == "scalar" and products.chained:
            first = products.dots[0].result
            total += first.dtype.bytes * elements(first, sizes)
        return total

    def resident(self, choice: Choice) -> int:
        """The blocks on a multiprocessor. A pipeline of no given depth takes all shared memory."""
        if self.products and (not choice.stages or choice.resident == 1):
            return 1
        warps, registers = choice.teams * choice.warps, self.registers(choice)
        if self.products and self.products.has_loader:
            warps += loader_warps(warps, self.products.gathers)
        each = min(registers.needed + _SLACK_REGISTERS, registers.budget)
        threads, shared = warps * self.target.lanes, self.shared_bytes(choice)
        return max(occupancy(self.target, threads, each, shared).blocks, 1)

    def steps(self, choice: Choice) -> float:
        """The mean number of times that a tile runs its dots."""
        info, sizes, products = self.info, self._sizes(choice), self.products
        assert products
        steps: float = products.trips
        for axis in products.walked:
            if diagonal := info.diagonals.get(axis):
                height = min(sizes[diagonal.along], info.extents[diagonal.along])
                # About half of the steps on a diagonal lie beyond it, and are wasted.
                wasted = diagonal.crossings(height, sizes[axis]) / 2
                steps *= max(diagonal.length / sizes[axis] + wasted, 1)
            else:
                steps *= -(-info.extents[axis] // sizes[axis])
        return steps

    def _rounds(self, choice: Choice, blocks: int) -> tuple[int, float]:
        """How many tiles share a multiprocessor, and how many such sets it runs in a row."""
        info, chips = self.info, self.target.multiprocessors
        each = 2 if choice.persistent and info.diagonals else 1  # A long and a short one.
        units = -(-blocks // each)
        together = min(self.resident(choice), -(-units // chips))
        places, rounds = together * chips, each * -(-units // chips) / together
        if info.loop.streamed:
            return together, blocks / places
        if choice.persistent:  # A block that has finished helps its neighbours only in part.
            return together, (rounds + each * -(-units // places)) / 2
        for diagonal in (x for x in info.diagonals.values() if x.starts != x.stops):
            # The longest tile takes two rounds, and starts late unless one triangle fills the chip.
            count = -(-info.extents[diagonal.along] // choice.tiles[diagonal.along])
            rounds = max(blocks / places, 1) + (1 - 1 / count) * max(1 - (count / places) ** 2, 0)
        return together, rounds

    def _plain_tile(self, choice: Choice, together: int) -> float:
        """The cycles of so many tiles without dots that share a multiprocessor."""
        work = work_of(self.info, self._sizes(choice))
        computing = work.arithmetic / self.rates.scalar_multiply_adds
        waiting = self.rates.memory_cycles * work.steps
        return together * _overlapped(computing, work.bytes / self.rates.l2_bytes) + waiting

    def _product_tile(
        self, products: Products, choice: Choice, together: int, parts: int
    ) -> tuple[float, float]:
        """The same with dots, and how many of them pass while another team multiplies."""
        rates, sizes = self.rates, self._sizes(choice)
        computing = together * self._multiplying(products, choice)
        steps = self.steps(choice) if parts == 1 else -(-self.steps(choice) // parts)
        if products.unpacked:
            unpacked = together * sum(elements(x, sizes) for x in products.unpacked)
            computing = unpacked / rates.unpacked_elements + rates.unpack_cycles
            steps += 0 if products.chained else _FILLING_STEPS
        elif products.scaled or (products.promoted and not products.chained):
            computing += rates.promote_cycles
        if products.chained:
            groups = min(together * choice.warps / GROUP_WARPS, _HIDING_WARPGROUPS)
            exposed = 1 / (rates.chained_elements * max(groups, 1) ** 2) + 1 / rates.hidden_elements
            computing += together * elements(products.dots[0].result, sizes) * exposed
            computing += rates.chain_cycles
            steps += 1  # Nothing overlaps the first step's start or the last one's end.
        step = _overlapped(computing, together * self._loading(products, choice, parts))
        if products.unit == "wgmma" and not products.chained:
            step += rates.barrier_cycles * choice.warps / GROUP_WARPS

        overhead = together * (rates.tile_cycles + products.nested * rates.search_cycles)
        operations = sum(n * prod(sizes[a] for a in axes) for axes, n in self._epilogue.items())
        sums = sum(elements(x, sizes) for x in products.sums)
        epilogue = together * (operations / rates.operations + sums / rates.stored_elements)
        tile = steps * step + self._edges(products, sizes, together) + overhead + epilogue
        if not products.stages_epilogue(sizes, choice.teams * choice.warps):
            awaited = sum(loaded_bytes(load, sizes) for load in products.epilogue_loads)
            tile += together * awaited / rates.memory_bytes
        return tile, overhead + rates.hidden_epilogue * epilogue if choice.teams > 1 else 0

    def _multiplying(self, products: Products, choice: Choice) -> float:
        """The cycles of one step's dots."""
        rates, instruction, sizes = self.rates, products.instruction, self._padded(choice)
        cycles = 0.0
        for dot in products.dots:
            work = prod(sizes[axis] for axis in dot.a.tile.sizes | dot.b.tile.sizes)
            rows, columns = (sizes[self.info.main(axes)] for axes in free_axes(dot))
            if not instruction:
                reads = _READS_PER_SIDE * (1 / rows + 1 / columns)
                cycles += work / rates.scalar_multiply_adds * (1 + reads)
                continue
            if instruction.dtype == float64:
                cycles += work / rates.float64_multiply_adds
                continue
            wide = products.unit == "wgmma" and rows % WARPGROUP_ROWS == 0
            rate = rates.wgmma_multiply_adds if wide else rates.mma_multiply_adds
            cycles += work * instruction.dtype.bytes / (2 * rate)
        return cycles

    def _loading(self, products: Products, choice: Choice, parts: int) -> float:
        """The cycles of one step's loads: for L2 to send them, or for the block to take them in.

        L2 sends a cluster only one copy of each load that lacks the cluster's axis.
        """
        rates, sizes, cluster = self.rates, self._sizes(choice), choice.cluster.items()
        sent, taken, padded = 0.0, 0.0, self._padded(choice)
        for load in products.moving:
            extra = rates.extra_requests * self._extra_requests(load, padded)
            size = loaded_bytes(load, sizes) * (1 + extra)
            sent += size / prod(n for axis, n in cluster if axis not in load.tile.sizes)
            taken += size
        busy = min(parts * self.info.tiles(choice.tiles) / self.target.multiprocessors, 1)
        return max(busy * sent / rates.l2_bytes, taken / rates.intake_bytes)

    def _extra_requests(self, load: ops.Load, sizes: Sizes) -> float:
        """For each 128 bytes: a narrow panel takes several, and rows may straddle cache lines."""
        assert self.products
        if not (axis := contiguous_axis(load)) or self.products.unit != "wgmma":
            return 0
        width, info = load.tile.dtype.bytes, self.info
        if widened := widened_row(load, sizes, info.ranges):
            return widened / (sizes[axis] * width) - 1
        straddles = axis not in info.wholes and info.extents[axis] * width % _LINE_BYTES != 0
        return _LINE_BYTES / gcd(sizes[axis] * width, _LINE_BYTES) - 1 + straddles

    def _edges(self, products: Products, sizes: Sizes, together: int) -> float:
        """What the steps on a diagonal add: masks, and a stall if one ends within its tile."""
        cycles, first = 0.0, products.dots[0].result
        for axis in filter(self.info.diagonals.__contains__, products.walked):
            diagonal = self.info.diagonals[axis]
            height, width = sizes[diagonal.along], sizes[axis]
            masked = together * diagonal.crossings(height, width) * elements(first, sizes)
            cut_short = 1 - gcd(height, width) / width
            cycles += masked / self.rates.masked_elements
            cycles += cut_short * self.rates.clear_cycles
        return cycles

    def _spread(self, choice: Choice) -> int:
        return prod(blocks for axis, blocks in choice.cluster.items() if axis in self.info.wholes)

    def _sizes(self, choice: Choice) -> dict[str, int]:
        """What one block holds of each axis."""
        held = {a: -(-n // choice.cluster.get(a, 1)) or 1 for a, n in self.info.wholes.items()}
        return held | choice.tiles

    def _padded(self, choice: Choice) -> dict[str, int]:
        return padded_sizes(self._sizes(choice), self.products)

    def _sum_bytes(self, choice: Choice) -> int:
        """Those of one tile's sums."""
        sizes = self._sizes(choice)
        results = [dot.result for dot in self.products.dots] if self.products else []
        return sum(result.dtype.bytes * elements(result, sizes) for result in results)

    @cached_property
    def _pressure(self) -> RegisterPressure:
        assert self.products
        return RegisterPressure(self.products)

    @cached_property
    def _epilogue(self) -> Counter[tuple[str, ...]]:
        """How many operations there are on tiles of each shape, outside the loops around dots."""
        assert self.products
        rest = (op for op in self.info.loop.body.walk() if op not in self.products.main_loop)
        return Counter(tuple(tile.tile.sizes) for op in rest if (tile := computed_on(op)))

    @cached_property
    def _distinct_bytes(self) -> int:
        """What has to come from memory or go to it, however much L2 holds."""
        info = self.info
        if self.products:
            return sum(loaded_bytes(load, info.extents) for load in self.products.moving)
        tiles = {access.tensor: access.tile for access in info.loop.body.find(ops.Access)}
        return info.grid * sum(
            tile.dtype.bytes * prod(info.extents[axis] for axis in tile.sizes)
            for tile in tiles.values()
        )


def _overlapped(computing: float, moving: float) -> float:
    return max(computing, moving) + _EXPOSED * moving
