"""Among how many blocks a reduction is split, where the schedule does not say."""

from __future__ import annotations

from dataclasses import replace
from math import inf
from operator import itemgetter

from warploom.ir import Effect
from warploom.ir.rewrite import dependencies, effects, inputs
from warploom.ir.types import labels
from warploom.passes.analysis.products import Products, loaded_bytes
from warploom.passes.analysis.reductions import Reduction, later_walks
from warploom.passes.analysis.register_budget import GROUP_WARPS
from warploom.passes.context import Context
from warploom.passes.schedule.candidates import candidates
from warploom.passes.schedule.choice import Choice
from warploom.passes.schedule.cost_model import CostModel
from warploom.passes.schedule.memory_bound import MemoryBound
from warploom.passes.schedule.realigned_products import realigned_parts

_POWERS = (1, 2, 4, 8, 16, 32, 64)
_BETWEEN = (3, 6, 12)
_SPLIT_WAVES = 2
"""With more tiles, a split sum gains little, and its workspace is larger than the result."""
_CHAINED_WAVES = (1, 2, 3, 6, 12)
"""Blocks for each multiprocessor. Up to three of a chain of products are resident at once."""
_LONE_SHARE = 1.35
"""A chain's block reads at most this many times a multiprocessor's share of the bandwidth."""
_MARGIN = 1.03
"""A chain is split only if that seems this much faster."""
_MOST_IN_TURN = 16
"""The most parts of a reduction that one thread must merge one after another."""


def best_parts(model: CostModel, context: Context, reduction: Reduction) -> int:
    loop, tiles = model.info.loop, dict(context.schedule.tiles)
    if any(tiles.get(counter.hint, 1) > 1 for counter in model.info.dimensions):
        return 1  # The schedule asks for fewer blocks than the grid has iterations.
    is_reread = labels(reduction.loop.axis or "")[0] in model.info.ranges.wholes
    if (is_reread or not reduction.only_adds) and later_walks(reduction.loop, loop):
        return 1  # That walk would remain with the few blocks, and get tiles that suit the merge.
    most = inf if reduction.merges_along_an_axis(loop) else _MOST_IN_TURN
    if not (products := model.products):
        return int(min(MemoryBound(model.info, context).parts(reduction.loop.axis or ""), most))
    found, teams = candidates(model, context), context.schedule.team_count or 1
    if products.realigned and found[0].resident:
        return int(min(realigned_parts(model, found[0]), most))
    bounds = dependencies((reduction.loop.start, reduction.loop.stop), loop.body.ops)
    is_ragged = any(Effect.READ in effects(op) for op in bounds) and any(
        counter in inputs(op) for op in bounds for counter in loop.body.arguments
    )

    def cycles(choice: Choice, parts: int) -> float:
        time = model.cycles(choice, parts)
        if products.chained:
            time = max(time, _streaming(model, products, choice, parts))
            time *= _MARGIN if parts > 1 else 1
        if is_ragged:  # Much of the chip is idle while the longest of the last blocks ends.
            blocks = parts * model.info.tiles(choice.tiles)
            time *= 1 + min(_smallness(choice) * model.target.multiprocessors / blocks, 1)
        return time

    options = [(x, 1) for x in found] + _splits(model, found, teams)
    return min((cycles(choice, n), n) for choice, n in options if n <= most)[1]


def fastest(model: CostModel, context: Context) -> tuple[float, Choice]:
    """The least cycles of a plain product, with its sum whole or split, and the choice for them."""
    found = candidates(model, context)
    options = [(x, 1) for x in found[:1]]
    if not context.schedule.splits and not model.info.loop.streamed:
        options += _splits(model, found, 1)
    return min(((model.cycles(x, n), x) for x, n in options), key=itemgetter(0))


def _splits(model: CostModel, choices: list[Choice], teams: int) -> list[tuple[Choice, int]]:
    """The choices with no more than so many teams, each with each number of parts."""
    assert model.products
    return [(x, n) for x in choices if x.teams <= teams for n in _counts(model, model.products, x)]


def _smallness(choice: Choice) -> int:
    """So many of its blocks do the work of one of a warpgroup."""
    return max(GROUP_WARPS // choice.warps, 1)


def _counts(model: CostModel, products: Products, choice: Choice) -> list[int]:
    """The numbers of parts that are worth weighing."""
    tiles, chips = model.info.tiles(choice.tiles), model.target.multiprocessors
    if products.plain:
        most = min(chips // tiles, int(model.steps(choice)))  # A second wave loses what it gains.
        return [n for n in sorted({*_POWERS, *_BETWEEN, most}) if 1 < n <= most]
    if not products.chained:
        return [*_POWERS] if tiles <= _SPLIT_WAVES * chips else []
    # A lone block's tiles do not overlap, so more than one are worth it only to even out the work.
    is_enough = model.has_one_block and 2 * tiles <= chips
    waves = [1] if is_enough else [n * _smallness(choice) for n in _CHAINED_WAVES]
    counts = {n * chips // tiles for n in waves}
    counts |= {n for n in _POWERS if n * tiles <= chips}
    return [n for n in sorted(counts) if 1 < n <= min(model.steps(choice), 2 * chips)]


def _streaming(model: CostModel, products: Products, choice: Choice, parts: int) -> float:
    """The cycles for reading the operands once. A last wave of few blocks cannot use all memory."""
    info, rates, chips = model.info, model.rates, model.target.multiprocessors
    blocks = parts * info.tiles(choice.tiles)
    each = info.grid * sum(loaded_bytes(load, info.extents) for load in products.moving) / blocks
    stages = choice.stages if choice.stages and choice.resident != 1 else 2
    places = chips * model.resident(replace(choice, stages=stages, resident=0))
    last = (blocks - 1) % places + 1
    waves = (blocks - last) / chips + max(last / chips, 1 / _LONE_SHARE)
    return waves * each / rates.memory_bytes + (parts > 1) * model.merge_cycles
