"""Orders the loops of a cooperative launch by counters, so that a tile waits only for its needs.

    for %t {                   for %t {
      parallel a { … }           if %block < %busy {
      parallel b { … }    →        wait_for(b's counter ≥ %t * %blocks)
    }                              parallel a { …; signal(the counter of a's row) } }
                                 if %block < %busy {
                                   parallel b { wait_for(the counters of some rows of a); … }
                                   signal(b's counter) } }

`phases` finds the order in which loops can run, `tile_needs` the tiles that a tile needs, and
`waits` what is left to wait for. A block with no tile in a phase neither waits nor signals. The
first always takes part, and signals for the absent too, so each run adds `%blocks` to the counter.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise, product
from typing import NamedTuple

from warploom.ir import Block, Builder, Fact, Op, Tensor, Value, constant_of, ops
from warploom.ir.dtypes import int64, uint32
from warploom.ir.rewrite import clone, dependencies
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.footprints import is_scalar_arithmetic
from warploom.passes.analysis.trip_counts import trips
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.grid.grid_sync import contested, separate
from warploom.passes.grid.phases import Phase, find_phases, irregularity, is_scope
from warploom.passes.grid.tile_needs import Box, Side, TileNeeds, is_static
from warploom.passes.grid.tile_scheduler import TileScheduler
from warploom.passes.grid.waits import Pair, Waits

_COUNTER_WORDS = 16
"""A counter has a cache line to itself, so that its pollers delay no other's signals."""


class _Run(NamedTuple):
    """Consecutive counters, and what each must reach."""

    first: Value
    stop: Value
    goal: Value


class _Grid(NamedTuple):
    """The counters of one loop's tiles."""

    first: Value
    counts: dict[int, Value]
    """By the axes that have counters."""
    sharers: Value
    """The tiles that signal each."""


def tile_dependencies(
    host: Builder,
    body: Block,
    schedulers: Mapping[Op, TileScheduler],
    ranges: ValueRanges,
    context: Context,
) -> None:
    """`body` is to be the launch that `host` adds next."""
    phases, needs = find_phases(body), TileNeeds(body, ranges)
    waits = Waits(phases, needs)
    _remark(waits, context)
    arrivals = host.workspace("arrivals", uint32, 1, zeroed=True)
    for step in filter(is_scope, waits.phase_of):
        separate(Block(body.arguments, [step]), arrivals)
    counters = _Counters(host, body, waits, needs)
    for step in waits.phase_of:
        if isinstance(step, ops.Parallel):
            counters.order_tiles(step)
    for step in (x for phase in _mirrored(waits) for x in phase.steps):
        schedulers[step].mirrored = True
    for phase in phases:
        counters.order_phase(phase, schedulers)


def _mirrored(waits: Waits) -> list[Phase]:
    """The phases whose first tiles go to the last blocks, which had least of the phase before."""
    found: list[Phase] = []
    pairs = {(waits.phase_of[earlier], waits.phase_of[later]) for earlier, later in waits.boxes}
    for pair in pairwise(waits.whole):
        if pair in pairs and pair[0] not in found and all(map(is_static, pair[1].steps)):
            found.append(pair[1])
    return found


def _remark(waits: Waits, context: Context) -> None:
    for earlier, later in waits.boxes:
        text = f"each tile waits only for those that it needs of line {earlier.location.line}"
        context.remark(later.location, "grid", text)
    for (earlier, later), reason in waits.reasons.items():
        if waits.phase_of[earlier] in waits.whole[waits.phase_of[later]]:
            text = f"it waits for all of line {earlier.location.line}, as {reason}"
            context.remark(later.location, "grid", text)
    for step in waits.phase_of:
        if is_scope(step) and (culprit := irregularity(step)):
            text = (
                "grid barriers order its loops, since a block cannot count how often they have run"
            )
            context.remark(culprit.location, "grid", text)


class _Counters:
    """The first is left for the launch's end. Then come those of phases, and those of tiles."""

    def __init__(self, host: Builder, body: Block, waits: Waits, needs: TileNeeds) -> None:
        self.body, self.waits, self.needs, self.ranges = body, waits, needs, needs.ranges
        self.arithmetic = list(filter(is_scalar_arithmetic, body.walk()))
        self.contested = {pair: contested(*pair) for pair in product(waits.phase_of, repeat=2)}
        awaited = (x for x in waits.whole if any(x in own for own in waits.whole.values()))
        self.places = {phase: place for place, phase in enumerate(awaited, 1)}
        self.grids: dict[Op, _Grid] = {}
        total = host.constant(1 + len(self.places))
        for loop, axes in waits.axes.items():
            assert isinstance(loop, ops.Parallel)
            bounds = zip(loop.starts, loop.stops, loop.steps, strict=True)
            counts = [trips(host, self.ranges, *(self.anew(host, x) for x in y)) for y in bounds]
            others = (count for axis, count in enumerate(counts) if axis not in axes)
            sharers = reduce(host.mul, others, host.constant(1))
            self.grids[loop] = grid = _Grid(total, {axis: counts[axis] for axis in axes}, sharers)
            total = host.add(total, reduce(host.mul, grid.counts.values()))
        rows, words = constant_of(total), Fact(_COUNTER_WORDS)
        kind = Tensor(int64, (Fact(int(rows) if rows else None), words), (words, Fact(1)), align=16)
        memory = ops.Temporary((total, host.constant(_COUNTER_WORDS)), zeroed=True, restored=True)
        self.tensor = host.value(memory, kind)
        self.tensor.hint = "counters"

    def anew(self, b: Builder, value: Value) -> Value:
        """A scalar of the launch, computed again where `b` stands."""
        copies: dict[Value, Value] = {}
        b.block.ops += [clone(op, copies) for op in dependencies([value], self.arithmetic)]
        return copies.get(value, value)

    def wait(self, b: Builder, runs: list[_Run], pairs: list[Pair]) -> None:
        tensors = tuple(dict.fromkeys(x for pair in pairs for x in self.contested[pair]))
        lines = tuple(sorted({earlier.location.line for earlier, _ in pairs}))
        firsts, stops, goals = zip(*runs, strict=True)
        b.emit(ops.WaitFor(self.tensor, firsts, stops, goals, tensors, lines))

    # Whole phases

    def order_phase(self, phase: Phase, schedulers: Mapping[Op, TileScheduler]) -> None:
        awaited = self.waits.whole[phase]
        if not awaited and phase not in self.places:
            return
        b, neighbours = Builder(Block(), phase.steps[0].location), phase.block.ops
        span = slice(neighbours.index(phase.steps[0]), neighbours.index(phase.steps[-1]) + 1)
        work = neighbours[span]
        block, blocks = (b.cast(x, int64) for x in self.body.arguments)
        busy = blocks
        if all(x in schedulers and schedulers[x].is_sparse for x in phase.steps):
            block = schedulers[phase.steps[0]].number_of(b, block, blocks)
            b.block.ops += [op for op in work if op not in phase.steps]
            work, units = phase.steps, (schedulers[x].units(b) for x in phase.steps)
            busy = b.clamp(reduce(partial(b.apply, "max"), units), 1, blocks)
        with b.inside(b.block) if busy is blocks else b.when(b.less(block, busy)):
            if awaited:
                runs = [self.whole_run(b, x, phase, blocks) for x in awaited]
                self.wait(b, runs, [y for x in awaited for y in product(x.steps, phase.steps)])
            b.block.ops += work
            if phase in self.places:
                amount = b.select(b.equal(block, 0), b.add(b.sub(blocks, busy), 1), 1)
                b.emit(ops.Signal(self.tensor, b.constant(self.places[phase]), amount))
        neighbours[span] = b.block.ops

    def whole_run(self, b: Builder, earlier: Phase, later: Phase, blocks: Value) -> _Run:
        """What has run only once needs no second wait from the same blocks."""
        goal = b.mul(later.runs_of(earlier, b, self.ranges), blocks)
        same_blocks = all(self.needs.is_steady(step.operands) for step in later.steps)
        if later.repeats and not earlier.repeats and same_blocks:
            goal = b.select(b.equal(later.runs_of(later, b, self.ranges), 0), goal, 0)
        return _Run(b.constant(self.places[earlier]), b.constant(self.places[earlier] + 1), goal)

    # Tiles

    def order_tiles(self, loop: ops.Parallel) -> None:
        b, phase = Builder(Block(), loop.location), self.waits.phase_of[loop]
        pairs = [pair for pair in self.waits.boxes if pair[1] is loop]
        runs = [
            run
            for earlier, _ in pairs
            for box in self.waits.boxes[earlier, loop]
            for run in self.runs_in(b, box, self.grids[earlier], self.goal(b, earlier, phase))
        ]
        grid = self.grids.get(loop)
        may_overtake = phase.repeats and phase not in self.waits.over[phase]
        if grid and may_overtake and constant_of(grid.sharers) != 1:
            # A fast tile's signal from a later run must not stand in for a slow one's.
            own = self.counter_of(b, loop)
            runs.append(_Run(own, b.add(own, 1), self.goal(b, loop, phase)))
            pairs.append((loop, loop))
        if runs:
            self.wait(b, runs, pairs)
        b.block.ops += loop.body.ops
        if grid:
            b.emit(ops.Signal(self.tensor, self.counter_of(b, loop), b.constant(1)))
        loop.body.ops = b.block.ops

    def goal(self, b: Builder, earlier: Op, later: Phase) -> Value:
        runs = later.runs_of(self.waits.phase_of[earlier], b, self.ranges)
        return b.mul(runs, self.grids[earlier].sharers)

    def counter_of(self, b: Builder, loop: ops.Parallel) -> Value:
        number, grid = b.constant(0), self.grids[loop]
        for axis, count in grid.counts.items():
            place = b.floordiv(
                b.sub(loop.body.arguments[axis], loop.starts[axis]), loop.steps[axis]
            )
            number = b.add(b.mul(number, count), place)
        return b.add(grid.first, number)

    def runs_in(self, b: Builder, box: Box, grid: _Grid, goal: Value) -> Iterator[_Run]:
        """A run for each row that a box can have. One that it lacks has nothing to reach."""
        *outer, last = grid.counts
        rows = [(b.constant(0), goal)]
        for axis in outer:
            first, stop = self.places_in(b, box[axis], grid.counts[axis])
            places = [b.add(first, n) for n in range(box[axis].most or 0)]
            rows = [
                (b.add(b.mul(row, grid.counts[axis]), place), b.select(b.less(place, stop), own, 0))
                for row, own in rows
                for place in places
            ]
        first, stop = self.places_in(b, box[last], grid.counts[last])
        for row, own in rows:
            start = b.add(grid.first, b.mul(row, grid.counts[last]))
            yield _Run(b.add(start, first), b.add(start, stop), own)

    def places_in(self, b: Builder, side: Side, count: Value) -> tuple[Value, Value]:
        def build(end: Affine) -> Value:
            terms = {self.anew(b, term): factor for term, factor in end.terms.items()}
            return replace(end, terms=terms).build(b)

        low, high = map(build, side.extent)
        first, stop = b.ceildiv(low, side.stride), b.add(b.floordiv(high, side.stride), 1)
        return b.clamp(first, 0, count), b.clamp(stop, 0, count)
