"""The schedules of one call, as its IR suggests them.

There are too many to list, so a search starts from `seeds` and walks to `neighbours`. A schedule
says only what the search has changed, and the compiler's rules fill in the rest.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import product, takewhile
from math import inf, log2
from typing import NamedTuple

from warploom import passes
from warploom.errors import LimitError, ScheduleError
from warploom.ir import Program, to_text
from warploom.ir.rewrite import clone_program
from warploom.ir.types import labels
from warploom.passes.analysis.dots import free_axes
from warploom.passes.analysis.loop_info import LoopInfo, loop_info, outer_loops, skipped_loops
from warploom.passes.analysis.products import LONGEST_MATRIX_SIDE
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.analysis.work import work_of
from warploom.passes.schedule.candidates import candidates
from warploom.passes.schedule.choice import Choice, given, power_of_two_from
from warploom.passes.schedule.cost_model import CostModel
from warploom.passes.schedule.persist import has_several_launches
from warploom.schedule import Schedule

SEEDS = 24
STEPS = (-4, -2, -1, 1, 2, 4)
HOPELESS = 3.0
"""A schedule that the model finds this many times slower than the kernel's own is not tried."""
STAGES = (2, 3, 4, 6)
BANDS = (1, 4, 8, 16, 32)
PARTS = (1, 2, 3, 4, 6, 8, 16)
FEW_WAVES = 4
"""With more blocks than this for each multiprocessor, splitting a sum cannot help."""
STREAMED_WAVES = 16
"""With more, an empty last wave costs too little for stream-K to pay."""
MATRIX_STEP = 16


_BEFORE_TILING = list(takewhile(lambda step: step.name != "tile", passes.CHOOSE))


def prepare(traced: Program, context: passes.Context) -> Program:
    """A copy of the program after the passes that no schedule affects."""
    program = clone_program(traced)
    passes.run(program, context, passes.PREPARE)
    return program


def loop_infos(prepared: Program, context: passes.Context) -> list[LoopInfo]:
    """Each launch's loop, as the pass that gives the axes their sizes will find it."""
    program = clone_program(prepared)
    passes.run(program, context, _BEFORE_TILING)
    ranges = ValueRanges(program)
    loops, skipped = outer_loops(program), skipped_loops(program, ranges, context)
    run = [loop for loop in loops if loop not in skipped]
    return [loop_info(loop, ranges, context) for loop in run or loops]


class Forecast(NamedTuple):
    """What the compiler makes of a schedule: each loop's model and choice, by rising work."""

    models: tuple[CostModel, ...]
    choices: tuple[Choice, ...]

    @property
    def choice(self) -> Choice:
        """That of the loop with the most work."""
        return self.choices[-1]

    @property
    def is_one_launch(self) -> bool:
        return self.models[-1].info.loop.cooperative

    @property
    def spills(self) -> bool:
        return any(model.registers(choice).spills for model, choice in zip(*self, strict=True))

    def cycles(self) -> float:
        """Those of all loops, and of the launches between them."""
        between = sum(x.rates.launch_cycles for x in self.models[1:] if not x.info.loop.cooperative)
        return between + sum(model.cycles(choice) for model, choice in zip(*self, strict=True))


class Space:
    """The variations of the loop with the most work. What `context.schedule` says stays."""

    def __init__(self, traced: Program, context: passes.Context) -> None:
        self._context, self.base = context, context.schedule
        self._prepared = prepare(traced, context)
        self._has_forms = has_several_launches(self._prepared)
        self._forecasts: dict[Schedule, Forecast] = {}
        own = self.forecast(self.base)
        self._own_cycles, self._model = own.cycles(), own.models[-1]
        self._info = info = self._model.info
        self._products = self._model.products

        dots = self._products.dots if self._products else []
        self._matrix_axes = {axis for dot in dots for side in free_axes(dot) for axis in side}
        batch = {axis for dot in dots for axis in dot.result.tile.sizes} - self._matrix_axes
        fixed = given(self.base.tiles, info.parallel + info.serial)
        self._axes = [
            axis
            for axis in info.parallel + info.serial
            if axis not in batch and axis not in fixed and _label(axis).isidentifier()
        ]

    def text(self, schedule: Schedule) -> str | None:
        """The IR with a schedule applied, or None if the compiler refuses the schedule."""
        program = clone_program(self._prepared)
        try:
            passes.run(program, replace(self._context, schedule=schedule), passes.CHOOSE)
        except (ScheduleError, LimitError):
            return None
        return to_text(program)

    def cost(self, schedule: Schedule) -> float:
        """The model's time, where the kernel's own schedule takes 1. It is infinite if hopeless."""
        try:
            cycles = self.forecast(schedule).cycles()
        except (ScheduleError, LimitError):
            return inf
        if self._own_cycles == inf:
            return inf if cycles == inf else 1.0
        return cycles / self._own_cycles if cycles < HOPELESS * self._own_cycles else inf

    def tiling(self, schedule: Schedule) -> Hashable:
        """The tiles and warps that a schedule comes to, on which its speed depends most."""
        try:
            choice = self.forecast(schedule).choice
        except (ScheduleError, LimitError):
            return None
        return frozenset(choice.tiles.items()), choice.warps, choice.teams

    def seeds(self) -> list[Schedule]:
        """The other form of launch, the candidates that lost, and the best other tile sizes."""
        rivals, start = candidates(self._model, self._context)[1:], self._in_its_form(self.base)
        found: dict[Hashable, Schedule] = {}
        for schedule in [*(self._sized_as(start, x) for x in rivals), *self._other_sizes(start)]:
            if self.cost(schedule) < inf:
                found.setdefault(self.tiling(schedule), schedule)
        found.pop(self.tiling(self.base), None)
        return [*self._other_form(), *sorted(list(found.values())[:SEEDS], key=self._rank)]

    def _other_form(self) -> list[Schedule]:
        """One launch in place of several, or the reverse, whatever the model expects of it."""
        if self.base.is_persistent is not None or not self._has_forms:
            return []
        return [self.base.persistent(not self.forecast(self.base).is_one_launch)]

    def _in_its_form(self, schedule: Schedule) -> Schedule:
        """Where the default is one launch, a schedule that says anything else must say so too."""
        is_tacit = schedule == Schedule() and self.forecast(schedule).is_one_launch
        return schedule.persistent() if is_tacit and self._has_forms else schedule

    def pinned(self, schedule: Schedule) -> Schedule:
        """The same, with what the compiler chose for the loop with the most work spelled out."""
        choice = self.forecast(schedule).choice
        schedule = self._sized_as(self._in_its_form(schedule), choice)
        if self._products and not schedule.clusters:
            cluster = {axis: 1 for axis in self._axes if axis == self._products.rows}
            schedule = schedule.cluster(
                **{_label(a): n for a, n in (cluster | choice.cluster).items()}
            )
        if self._products and schedule.is_persistent is None and not schedule.is_stream_k:
            schedule = schedule.persistent(choice.persistent)
        return schedule.stages(choice.stages) if choice.stages else schedule

    def _other_sizes(self, start: Schedule) -> list[Schedule]:
        """Over the two axes with the largest tiles, best first."""
        own, dots = self.forecast(self.base).choice, self._products is not None
        wide = [axis for axis in self._axes if axis in self._matrix_axes or not dots]
        axes = sorted(wide, key=own.tiles.__getitem__)[-2:]
        ladders = [self._sizes(axis, own.tiles[axis], (2, 4, 8)) for axis in axes]
        # Around products, the compiler's rule finds the warps that suit a tile.
        counts = [self.base.warp_count] if dots or self.base.warp_count else self._warps(own.warps)
        distances = {}
        for sizes, warps in product(product(*ladders), counts):
            tiles = dict(zip(axes, sizes, strict=True))
            schedule = replace(self._tiled(start, tiles), warp_count=warps)
            if self.cost(schedule) < inf:
                distances[schedule] = sum(abs(log2(n / own.tiles[a])) for a, n in tiles.items())
        return sorted(distances, key=lambda x: (self._rank(x), distances[x]))

    def _rank(self, schedule: Schedule) -> tuple[bool, float]:
        return self.forecast(schedule).spills, round(self.cost(schedule), 2)

    def neighbours(self, schedule: Schedule) -> Iterator[Schedule]:
        """Those that differ in one choice."""
        base, info, now = self.base, self._info, self.forecast(schedule).choice
        schedule = self._in_its_form(schedule)
        if now.teams > 1:
            schedule = schedule.teams(now.teams)  # Or the next choice would undo the rule's.
        for axis in (axis for axis in self._axes if axis in now.tiles):
            for size in self._sizes(axis, now.tiles[axis], (2,)):
                if size != now.tiles[axis]:
                    yield self._tiled(schedule, now.tiles | {axis: size})
        if base.warp_count is None:
            pinned = self._tiled(schedule, now.tiles)
            yield from (pinned.warps(n) for n in self._warps(now.warps) if n != now.warps)
        if base.team_count is None and self._products and self._context.target.tma:
            yield from (base.teams(count) for count in (1, 2) if count != now.teams)
        if not base.clusters:
            yield from (replace(schedule, clusters=(pair,)) for pair in self._clusters())
        waves = info.tiles(now.tiles) / self._context.target.multiprocessors
        if not base.splits and waves <= FEW_WAVES:
            sums = [_label(axis) for axis in info.serial if axis in self._axes]
            unstreamed = replace(schedule, is_stream_k=base.is_stream_k)
            yield from (unstreamed.split(**{label: n}) for label in sums for n in PARTS)
        yield from self._tile_schedulers(schedule, waves)
        if base.stage_count is None and (info.serial if self._products else info.streaming):
            yield from map(schedule.stages, STAGES)
        if base.band_depth is None and sum(info.extents[a] > 1 for a in info.parallel) > 1:
            yield from map(schedule.band, BANDS)

    def _tile_schedulers(self, schedule: Schedule, waves: float) -> Iterator[Schedule]:
        """Other ways to hand out the tiles. Each drops the searched choices that it bars."""
        base = self.base
        plain = replace(schedule, is_stream_k=base.is_stream_k)
        alone = replace(plain, clusters=base.clusters)
        if base.is_persistent is None:
            yield from (plain.persistent(on) for on in (True, False))
            yield alone.persistent(dynamic=True)
        if base.is_stream_k is None and self._products and waves <= STREAMED_WAVES:
            whole = replace(alone, splits=base.splits, is_dynamic=base.is_dynamic)
            yield replace(whole, is_persistent=base.is_persistent).stream_k()

    def _sizes(self, axis: str, size: int, factors: tuple[int, ...]) -> list[int]:
        """Sizes around one: its multiples and fractions, and steps along the side of a product."""
        near = {size, *(size * n for n in factors), *(size // n for n in factors)}
        least = 1
        if axis in self._matrix_axes and size >= MATRIX_STEP:
            least = MATRIX_STEP
            if self._products and axis == self._products.rows and (x := self._products.instruction):
                least = x.m * x.warps if size >= x.m * x.warps else least
            near |= {size + step * least for step in STEPS}
            near = {n for n in near if n % least == 0 and n <= LONGEST_MATRIX_SIDE} | {size}
        most = max(power_of_two_from(self._info.extents[axis]), size)
        return sorted(n for n in near if least <= n <= most)

    def _warps(self, now: int) -> list[int]:
        target = self._context.target
        near = {now, now // 2, now * 2} | ({4, 8, 12} if self._products else {now // 4, now * 4})
        return sorted(n for n in near if 1 <= n * target.lanes <= target.threads_per_block)

    def _clusters(self) -> Iterator[tuple[str, int]]:
        most = self._context.target.blocks_per_cluster
        if self._products:
            axes, counts = [a for a in self._info.parallel if a in self._matrix_axes], [1, 2]
        else:
            axes, counts = list(self._info.wholes), [1, 2, 4, 8]
        for axis, blocks in product(axes, counts):
            if blocks <= most and _label(axis).isidentifier():
                yield _label(axis), blocks

    def _tiled(self, schedule: Schedule, tiles: dict[str, int]) -> Schedule:
        return schedule.tile(**{_label(axis): tiles[axis] for axis in self._axes if axis in tiles})

    def _sized_as(self, schedule: Schedule, choice: Choice) -> Schedule:
        schedule = self._tiled(schedule, choice.tiles).warps(choice.warps)
        return schedule.teams(choice.teams) if choice.teams > 1 else schedule

    def forecast(self, schedule: Schedule) -> Forecast:
        """A schedule may split a loop or swap a dot's operands, so each is analysed afresh."""
        if schedule not in self._forecasts:
            context = replace(self._context, schedule=schedule)
            loops = sorted(loop_infos(self._prepared, context), key=_weight)
            models = tuple(CostModel(loop, context.target) for loop in loops)
            choices = tuple(candidates(model, context)[0] for model in models)
            self._forecasts[schedule] = Forecast(models, choices)
        return self._forecasts[schedule]


def _weight(info: LoopInfo) -> tuple[int, int]:
    work = work_of(info, info.extents)
    return work.multiply_adds * info.grid, work.bytes * info.grid


def _label(axis: str) -> str:
    return labels(axis)[0]
