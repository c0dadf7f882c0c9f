"""How long a parallel loop takes with one choice of tiles, and whether that fits the chip.

    loop = rounds of tiles on each multiprocessor * (steps * step + what a tile costs besides)

The default schedule and the tuner both rank their candidates by it. Whatever depends on the chip is
in `targets/rates.py`. The figures are good for comparing one loop's candidates, and for no more.
"""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from math import gcd, inf, prod
from statistics import fmean

from warploom.ir import Tile, Value, ops
from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.products import (
    Products,
    Sizes,
    elements,
    loaded_bytes,
)
from warploom.passes.analysis.register_budget import (
    loader_warps,
    most_for_a_tile,
    registers_per_thread,
)
from warploom.passes.analysis.register_pressure import RegisterPressure, Registers
from warploom.passes.analysis.work import computed_on, work_of
from warploom.passes.schedule.choice import UNROLLED_PARTS, Choice, padded_sizes
from warploom.passes.schedule.step_model import StepModel, overlapped
from warploom.targets import Target
from warploom.targets.occupancy import occupancy

_EXPOSED_TO_MEMORY = 1 / 4
"""The share of all work on the chip that adds to the time even where memory is the limit."""
_FILLING_STEPS = 3
"""Steps that unpack are so short that the wait for a tile's first loads is worth several."""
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
        self._steps: dict[object, StepModel] = {}

    def cycles(self, choice: Choice, parts: int = 1) -> float:
        """The time of the whole loop, if its sum is split among `parts` blocks.

        It is infinite where a block does not fit the chip.
        """
        if not self.fits(choice):
            return inf
        info, rates, chips = self.info, self.rates, self.target.multiprocessors
        blocks = parts * info.tiles(choice.tiles) * self._spread(choice)
        together, rounds = self._rounds(choice, blocks)
        plain = bool(self.products and self.products.plain)
        if self.products:
            tile, hidden = self._product_tile(self.products, choice, together, parts)
            start = rates.block_cycles + rates.cluster_cycles * (prod(choice.cluster.values()) > 1)
            starts = 1 if choice.persistent else max(rounds / together, 1)
            total = starts * start + rounds * tile - (rounds - 1) * hidden
            if plain:
                total += self._overhangs(self.products, choice, parts, rounds)
        else:
            total = rounds * self._plain_tile(choice, together)
        if info.loop.streamed:  # Each block stores one partial sum, and some collect several.
            total += (1 + -(-chips // blocks)) * self._sum_bytes(choice) / rates.l2_bytes
        from_memory = self._distinct_bytes / (rates.memory_bytes * chips)
        if plain and together == 1 and not info.loop.streamed:
            total = self._by_waves(choice, parts, total, from_memory)
        else:
            total = _beside_memory(total, from_memory)
        if parts > 1:  # The parts are stored, and a second loop loads them.
            moved = 2 * blocks * self._sum_bytes(choice)
            total += self.merge_cycles + moved / (rates.memory_bytes * chips)
            total += plain * min(parts, UNROLLED_PARTS) * rates.part_cycles
        return total

    @property
    def merge_cycles(self) -> float:
        """What it costs that a second loop must wait for this one's parts."""
        rates = self.rates
        return rates.dependence_cycles if self.info.loop.cooperative else rates.launch_cycles

    @property
    def has_one_block(self) -> bool:
        """Whether it is part of a launch whose load role takes all of each multiprocessor."""
        return self.info.loop.cooperative and bool(self.products and self.products.has_loader)

    def fits(self, choice: Choice) -> bool:
        """Whether a block has room for the tiles themselves. It may still spill other values."""
        registers = self.registers(choice)
        roomy = self.shared_bytes(choice) < self.target.shared_per_block
        return roomy and registers.tiles <= registers.budget and self._can_store(choice)

    def _can_store(self, choice: Choice) -> bool:
        """A result may leave in a wider dtype than that of the sums."""
        if not self._wide_stores:
            return True
        sizes, threads = self._padded(choice), choice.warps * self.target.lanes
        words = max(2 * elements(value, sizes) for value in self._wide_stores)
        return words <= threads * most_for_a_tile(self.target, choice.warps, choice.teams)

    @cached_property
    def _wide_stores(self) -> list[Value]:
        stores = self.info.loop.body.find(ops.Store) if self.products else []
        return [store.value for store in stores if store.value.dtype.bytes == 8]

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
        if self.has_one_block or (self.products and (not choice.stages or choice.resident == 1)):
            return 1
        warps, registers = choice.teams * choice.warps, self.registers(choice)
        if self.products and self.products.has_loader:
            warps += loader_warps(warps, self.products.gathers)
        each = min(registers.needed + _SLACK_REGISTERS, registers.budget)
        threads, shared = warps * self.target.lanes, self.shared_bytes(choice)
        return max(occupancy(self.target, threads, each, shared).blocks, 1)

    def steps(self, choice: Choice) -> float:
        """The mean number of times that a tile runs its dots."""
        products, sizes = self.products, self._sizes(choice)
        assert products
        return fmean(self._steps_along(axes, sizes) for axes in products.walks) * products.trips

    def _steps_along(self, axes: list[str], sizes: Sizes) -> float:
        info, steps = self.info, 1.0
        for axis in axes:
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
        return together * overlapped(computing, work.bytes / self.rates.l2_bytes) + waiting

    def _product_tile(
        self, products: Products, choice: Choice, together: int, parts: int
    ) -> tuple[float, float]:
        """The same with dots, and how many of them pass while another team multiplies."""
        rates, sizes = self.rates, self._sizes(choice)
        steps = self.steps(choice) if parts == 1 else -(-self.steps(choice) // parts)
        if products.chained:
            steps += 1  # Nothing overlaps the first step's start or the last one's end.
        elif products.unpacked:
            steps += _FILLING_STEPS
        step = self._step(choice, together, parts, {})
        overhead = together * (rates.tile_cycles + products.nested * rates.search_cycles)
        operations = sum(n * prod(sizes[a] for a in axes) for axes, n in self._epilogue.items())
        sums = sum(elements(x, sizes) for x in products.sums)
        if products.has_fine_columns and sizes[products.columns] % 16:
            sums *= 2  # They leave in pieces of half the size.
        epilogue = together * (operations / rates.operations + sums / rates.stored_elements)
        tile = steps * step + self._edges(products, sizes, together) + overhead + epilogue
        warps = choice.teams * choice.warps
        if products.epilogue_loads and not products.stages_epilogue(sizes, warps):
            awaited = sum(loaded_bytes(load, sizes) for load in products.epilogue_loads)
            tile += together * awaited / rates.memory_bytes
        return tile, overhead + rates.hidden_epilogue * epilogue if choice.teams > 1 else 0

    def _step(self, choice: Choice, together: int, parts: int, edge: Sizes) -> float:
        """The cycles of a step. `edge` says how much exists of the last tile along an axis."""
        filled = {**self._filled(choice), **edge}
        return self._step_model(choice).cycles(choice, together, self._busy(choice, parts), filled)

    def _busy(self, choice: Choice, parts: int) -> float:
        """The share of the multiprocessors that have work."""
        return min(parts * self.info.tiles(choice.tiles) / self.target.multiprocessors, 1)

    def _filled(self, choice: Choice) -> Sizes:
        """The sides of a plain product that are shorter than their tiles."""
        products, extents = self.products, self.info.extents
        sides = (products.rows, products.columns) if products and products.plain else ()
        return {axis: extents[axis] for axis in sides if extents[axis] < choice.tiles[axis]}

    def _step_model(self, choice: Choice) -> StepModel:
        assert self.products
        sizes = self._sizes(choice)
        key = *sizes.items(), id(self.rates)
        if key not in self._steps:
            self._steps[key] = StepModel(self.products, sizes, self.rates)
        return self._steps[key]

    def _overhangs(self, products: Products, choice: Choice, parts: int, rounds: float) -> float:
        """What the tiles at an edge add to the slowest block, as TMA is slow to fill in zeros."""
        delay = 0.0
        for axis in products.rows, products.columns:
            count, rest = divmod(self.info.extents[axis], choice.tiles[axis])
            if count and rest:
                edge, usual = (self._step(choice, 1, parts, x) for x in ({axis: rest}, {}))
                delay = max(delay, min(rounds, -(-2 * rounds // (count + 1))) * (edge - usual))
        return delay and delay * -(-self.steps(choice) // parts)

    def _by_waves(self, choice: Choice, parts: int, total: float, from_memory: float) -> float:
        """A wave can use only as much of memory's bandwidth as its blocks ask for.

        Multiprocessors get that bandwidth in pairs. Where only some pairs have two blocks, those
        fall behind, and end by themselves.
        """
        chips, blocks = self.target.multiprocessors, parts * self.info.tiles(choice.tiles)
        rounds, last = -(-blocks // chips), (blocks - 1) % chips + 1
        wave, each = total / rounds, from_memory / blocks
        alone = 0.0
        if (late := last - chips // 2) > 0:
            loading = self._distinct_bytes / (blocks * self.rates.intake_bytes)
            alone = max(self.rates.late_share * loading - late * each, 0)
        earlier = _beside_memory(total - wave, (blocks - last) * each)
        return earlier + _beside_memory(wave, last * each + alone)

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
        if self.products:
            return self._step_model(choice).padded
        return padded_sizes(self._sizes(choice), None)

    def _sum_bytes(self, choice: Choice) -> int:
        """Those of one tile's sums."""
        sizes = {a: min(n, self.info.extents[a]) for a, n in self._sizes(choice).items()}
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
            read = sum(loaded_bytes(load, info.extents) for load in self.products.moving)
            if not self.products.plain:
                return read
            stores = [store.tile for store in info.loop.body.find(ops.Store)]
            return info.grid * (read + sum(x.dtype.bytes * _count(x, info.extents) for x in stores))
        tiles = {access.tensor: access.tile for access in info.loop.body.find(ops.Access)}
        return info.grid * sum(
            tile.dtype.bytes * _count(tile, info.extents) for tile in tiles.values()
        )


def _beside_memory(on_chip: float, from_memory: float) -> float:
    return max(on_chip, from_memory + _EXPOSED_TO_MEMORY * on_chip)


def _count(tile: Tile, sizes: Sizes) -> int:
    return prod(sizes[axis] for axis in tile.sizes)
