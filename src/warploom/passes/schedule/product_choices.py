"""Makes whole choices of the tiles that a loop with dots may have.

Each shape gets its depth, warps, stages, persistence and cluster, and is dropped if it would spill.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from warploom.ir import ops
from warploom.passes.analysis.dots import free_axes
from warploom.passes.analysis.products import WARPGROUP_ROWS, Products, elements, loaded_bytes
from warploom.passes.analysis.register_budget import GROUP_WARPS
from warploom.passes.analysis.work import computed_on
from warploom.passes.context import Context
from warploom.passes.schedule.choice import Choice, given, power_of_two_from
from warploom.passes.schedule.cost_model import CostModel
from warploom.passes.schedule.fitted_tiles import fitted_shapes
from warploom.passes.schedule.realigned_products import for_realigned
from warploom.passes.schedule.small_products import for_small_products
from warploom.passes.schedule.tile_menus import (
    Shape,
    is_fed_float64,
    listed_shapes,
    menu_for,
    teamed_shapes,
)

_MOST_SUMS = 128
"""Registers. More would leave the epilogue too few, unless another team gives it time."""
_FEW_SPILLED = 12
"""Registers. Up to about here, ptxas spills only addresses and other scalars."""
_UNEVEN_ROUNDS = 6
"""Where tiles' lengths come from memory, a persistent block needs many to even them out."""
_MOST_RESIDENT = 3
_STREAMED_BYTES = 96 << 10
"""A block that only streams keeps so much in flight. Twice that is up to 20% slower."""
_MOST_STAGES = 12
_REALIGNED_BYTES = 128
"""What a thread loads in each step, of operands with misaligned rows."""
_LONGEST_STEP = 256
_SOME_STEPS, _MANY_STEPS = 16, 64
_FEW_READERS = 4
_WORTH_SHARING = 96
"""Columns. Fewer are too small a part of a step's loads."""
_LEAST_OVERHANG = 8
_BAND_ROWS = 2048


class ProductChoices:
    def __init__(self, model: CostModel, products: Products, context: Context) -> None:
        self.model, self.products, self.info = model, products, model.info
        self.schedule, self.chips = context.schedule, context.target.multiprocessors
        self.fixed = given(self.schedule.tiles, self.info.parallel + self.info.serial)
        self.menu, self.wgmma = menu_for(products), products.unit == "wgmma"
        rows = (self.info.wholes | self.fixed).get(products.rows, inf)
        self.has_few_rows = rows < WARPGROUP_ROWS
        """As in decoding. Too few for a wgmma, so the warps share out the columns."""
        said = self.schedule
        self.is_free = not (said.tiles or said.warp_count or said.clusters or said.team_count)
        self.can_fit = products.plain and self.is_free and products.share_a_tile
        """Whether it may have any tile that a wgmma allows."""

    def all(self) -> list[Choice]:
        """Each shape in its first form that does not spill, or else the one that spills least."""
        is_free = self.is_free and self.schedule.is_persistent is None
        if is_free and (small := for_small_products(self.products)):
            return [small]
        if is_free and self.products.realigned and self.products.share_a_tile:
            choice = for_realigned(self.products)
            choice.stages = self.schedule.stage_count or choice.stages
            if self.has_room_for_all(choice):
                return [choice]
        found, crowded = [], []
        for shape in self.shapes():
            for choice in self.forms(shape):
                if self.is_roomy(choice):
                    found += [x for x in self.both_ways(choice) if x not in found]
                    break
                crowded.append(choice)
        found += self.worth_a_spill(found, crowded)
        if self.can_fit:  # Where teams can have a tile, they are no slower.
            teamed = [choice.tiles for choice in found if choice.teams > 1]
            found = [x for x in found if x.teams > 1 or x.tiles not in teamed]
        return found or [min(crowded, key=lambda choice: self.model.registers(choice).tiles)]

    def worth_a_spill(self, roomy: list[Choice], crowded: list[Choice]) -> list[Choice]:
        """One warpgroup alone on a multiprocessor hides none of the work between chained dots."""

        def spills_little(choice: Choice) -> bool:
            registers = self.model.registers(choice)
            return registers.needed <= registers.budget + _FEW_SPILLED and self.model.fits(choice)

        is_chain = self.wgmma and self.products.chained and self.is_free and not self.has_few_rows
        if not (is_chain and roomy) or any(x.warps > GROUP_WARPS for x in roomy):
            return []
        return [x for x in crowded if x.warps > GROUP_WARPS and spills_little(x)]

    def has_room_for_all(self, choice: Choice) -> bool:
        """Whether the loop is plainly tiled, and a multiprocessor holds the resident blocks."""
        products, target = self.products, self.model.target
        is_tiled = {products.rows, products.columns} <= set(self.info.parallel)
        is_simple = is_tiled and not (products.nested or self.info.loop.must_persist)
        shared = choice.resident * self.model.shared_bytes(choice)
        return is_simple and shared < target.shared_per_block and self.is_roomy(choice)

    def shapes(self) -> Iterator[Shape]:
        yield from listed_shapes(self.products, self.schedule.team_count or 1, self.has_few_rows)
        teamed = teamed_shapes() if self.can_have_teams() else []
        yield from (x for x in teamed if self.info.tiles(self.tiles(x)) > self.chips)
        if self.can_fit:
            yield from fitted_shapes(self.products, self.can_have_teams())

    def can_have_teams(self) -> bool:
        """Whether the schedule leaves them open, and a load role feeds a loop that only adds up.

        A team keeps the tensor cores for its whole loop, so they would idle during other work.
        """
        info, products, said = self.info, self.products, self.schedule
        can_persist = said.is_persistent is not False and not info.loop.must_persist
        if not (products.evenly_fed and self.is_free and can_persist):
            return False
        sums = all(dot.accumulator and dot in products.main_loop for dot in products.dots)
        sums &= not products.promoted and not any(map(computed_on, products.main_loop))
        return sums and not info.loop.body.find(ops.While)

    def forms(self, shape: Shape) -> Iterator[Choice]:
        """A shape as it is best run, and then in ways that need fewer registers."""
        yield (usual := self.choice(shape))
        if not self.wgmma or not self.model.registers(usual).spills:
            return
        if usual.persistent and shape.teams == 1 and self.schedule.is_persistent is None:
            yield replace(usual, persistent=self.info.loop.must_persist)
        if "registers" in self.products.engines.values():
            yield self.choice(shape, shallow=True)
        if shape.columns == 128 and shape.teams == 1 and not self.products.chained:
            yield self.choice(shape._replace(columns=96))

    def both_ways(self, choice: Choice) -> Iterator[Choice]:
        """Along a diagonal, persistent blocks even out the tiles, but take them two at a time."""
        yield choice
        free = self.schedule.is_persistent is None and not self.info.loop.must_persist
        if self.wgmma and self.info.diagonals and free and choice.teams == 1:
            other = replace(choice, persistent=not choice.persistent)
            if self.is_roomy(other):
                yield other

    def is_roomy(self, choice: Choice) -> bool:
        registers, sizes = self.model.registers(choice), self.info.wholes | choice.tiles
        sums = sum(x.dtype.bytes * elements(x, sizes) for x in self.products.sums)
        threads = choice.warps * self.model.target.lanes
        return (
            not registers.spills
            and registers.tiles <= self.menu.most_registers
            and (choice.teams > 1 or self.can_fit or sums <= 4 * _MOST_SUMS * threads)
            and self.model.fits(choice)
        )

    def tiles(self, shape: Shape, shallow: bool = False) -> dict[str, int]:
        info, products = self.info, self.products
        # A step that computes its operand ends with a wait, so it had better be a long one.
        waits = self.wgmma and not isinstance(products.dots[0].a.op, ops.Load)
        depth = shape.depth_bytes or self.menu.depth_bytes * (1 + waits) // (1 + shallow)
        sizes = {dot.axis: max(depth // dot.a.dtype.bytes, 8) for dot in products.dots}
        if self.can_fit and products.instruction:  # A short sum gets no step that is mostly zeros.
            least = products.instruction.k
            enough = {axis: max(power_of_two_from(info.extents[axis]), least) for axis in sizes}
            sizes = {axis: min(size, enough[axis]) for axis, size in sizes.items()}
        sizes |= {info.main(free_axes(dot)[1]): shape.columns for dot in products.dots}
        sizes |= {info.main(free_axes(dot)[0]): shape.rows for dot in products.dots}
        sizes |= {products.columns: shape.columns, products.rows: shape.rows} | self.fixed
        return {axis: sizes.get(axis, 1) for axis in info.parallel + info.serial}

    def choice(self, shape: Shape, shallow: bool = False) -> Choice:
        info, products, said = self.info, self.products, self.schedule
        choice = Choice(
            self.tiles(shape, shallow), said.warp_count or shape.warps, teams=shape.teams
        )
        if not said.warp_count and (self.fixed or products.rows in info.wholes):
            self.suit_warps(choice)
        if {products.rows, products.columns} == set(info.parallel[-2:]):
            choice.band = max(_BAND_ROWS // choice.tiles[info.parallel[-2]], 1)
        if products.realigned:
            self.lengthen_steps(choice, shallow)
        elif self.wgmma or is_fed_float64(products):
            self.choose_persistence(choice)
        elif products.unpacked:
            self.share_multiprocessor(choice)
        choice.stages = said.stage_count or choice.stages
        if said.is_persistent is not None:
            choice.persistent = said.is_persistent
        choice.cluster = given(said.clusters, info.parallel) or self.usual_cluster(choice)
        sides = products.trimmable.values()
        if any(-info.extents[axis] % choice.tiles[axis] >= _LEAST_OVERHANG for axis in sides):
            choice.trimmed = products.trimmable  # All or none, so that fewer sizes differ in code.
        return choice

    def lengthen_steps(self, choice: Choice, shallow: bool) -> None:
        """Warps wait for what they realign, so each step loads much, and blocks take turns."""
        axis, threads = self.products.dots[0].axis, choice.warps * self.model.target.lanes
        choice.stages = 2
        while not shallow and axis in self.info.serial and axis not in self.fixed:
            sizes = self.info.wholes | choice.tiles
            step = sum(loaded_bytes(load, sizes) for load in self.products.realigned)
            if 2 * step > _REALIGNED_BYTES * threads or sizes[axis] >= _LONGEST_STEP:
                return
            choice.tiles[axis] *= 2

    def share_multiprocessor(self, choice: Choice) -> None:
        """Blocks that unpack hide one another's waits, so several are made to fit."""
        choice.stages, most = (2, 6) if self.products.chained else (6, 4)
        while choice.stages > 2 and self.model.resident(choice) < most:
            choice.stages -= 1
        choice.resident = min(self.model.resident(choice), most)

    def suit_warps(self, choice: Choice) -> None:
        """Find the warps for tiles that the user or a whole axis has fixed."""
        by_columns = self.products.splits_columns or (
            self.has_few_rows and self.model.has_one_block
        )
        if self.wgmma and choice.teams == 1 and not by_columns:
            rows = (self.info.wholes | choice.tiles)[self.products.rows]
            choice.warps = 12 if rows % 192 == 0 else 8 if rows % 128 == 0 else 4
        registers = self.model.registers(choice)
        if choice.warps == 4 and (registers.spills or registers.tiles > self.menu.most_registers):
            choice.warps = 8

    def choose_persistence(self, choice: Choice) -> None:
        """Decide whether blocks persist, and whether several share a multiprocessor."""
        tiles = self.info.tiles(choice.tiles)
        rounds = 1 if self.info.even or self.info.diagonals else _UNEVEN_ROUNDS
        if choice.teams > 1:
            choice.persistent = True
        elif self.products.chained and choice.warps == GROUP_WARPS and tiles > self.chips:
            # One warpgroup hides none of its own waits, so it leaves room for other blocks.
            choice.stages, choice.persistent = 2, bool(self.info.diagonals)
            if self.has_few_rows:  # It lives on its loads, so those blocks are made to fit.
                choice.stages = 3
                choice.resident = min(self.model.resident(choice), _MOST_RESIDENT)
        elif self.products.chained and self.has_few_rows and tiles <= self.chips:
            sizes = self.info.wholes | choice.tiles
            step = sum(loaded_bytes(load, sizes) for load in self.products.moving)
            choice.stages = min(max(_STREAMED_BYTES // max(step, 1), 2), _MOST_STAGES)
            choice.resident = 1
        else:
            choice.persistent = tiles > rounds * self.chips

    def usual_cluster(self, choice: Choice) -> dict[str, int]:
        """Two blocks share an operand, in a loop long enough to gain."""
        info, products = self.info, self.products
        if not self.wgmma or products.chained or products.nested or info.loop.must_persist:
            return {}
        if not info.even:
            return {}
        steps, is_one_wave = self.model.steps(choice), info.tiles(choice.tiles) <= self.chips
        if self.can_fit and is_one_wave:  # Only an operand that few tiles read is worth it.
            side, shared = sorted((products.rows, products.columns), key=info.extents.__getitem__)
            readers = _FEW_READERS * (2 if choice.tiles[shared] >= _WORTH_SHARING else 1)
            few = info.extents[side] <= readers * choice.tiles[side]
            return self.pairs(choice, side) if few and steps >= _SOME_STEPS else {}
        if self.can_fit and choice.tiles[products.columns] < _WORTH_SHARING:
            return {}
        return {} if is_one_wave and steps < _MANY_STEPS else self.pairs(choice, products.rows)

    def pairs(self, choice: Choice, axis: str) -> dict[str, int]:
        """A cluster of two along an axis, if its tiles pair up."""
        info, size = self.info, choice.tiles.get(axis, 1)
        is_even = size > 1 and -(-info.extents[axis] // size) % 2 == 0
        return {axis: 2} if is_even and axis not in info.serial and info.spans(axis) else {}
