"""Applies the schedule: gives every axis a size, and every parallel loop its warps.

    %step = tile_size(m)                      %step = constant(128)
    parallel([h, m], …) {              →      parallel([h, m], …, warps=8) {
      %x = load(…) : bf16[d, h, m]              %x = load(…) : bf16[d:64, m:128]

An axis of size 1 leaves the types. A tile may have more positions than its loop's step, where
threads or matrix instructions could not share out the step itself; the rest never exist.
"""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches

from warploom.errors import LimitError, ScheduleError
from warploom.ir import Axis, Builder, Index, Op, Program, Tile, Value, ops
from warploom.ir.rewrite import rewrite, values_in
from warploom.ir.types import labels
from warploom.passes.analysis.dots import free_axes
from warploom.passes.analysis.loop_info import LoopInfo, loop_info, outer_loops
from warploom.passes.analysis.products import Products
from warploom.passes.analysis.reordering import sorted_axes
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule import defaults
from warploom.passes.schedule.block_size import choose_together
from warploom.passes.schedule.choice import padded_sizes, power_of_two_from
from warploom.passes.schedule.defaults import Choice, given
from warploom.passes.schedule.tile_grid import dimension_labels
from warploom.passes.simplify.canonicalize import as_sum_of_products, fold
from warploom.passes.simplify.cse import tidy


def tile(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)
    _check_labels(program, ranges, context)
    steps: dict[str, int] = {}
    loop_infos = [loop_info(loop, ranges, context) for loop in outer_loops(program)]
    for info, choice in zip(loop_infos, choose_together(loop_infos, context), strict=True):
        _record(info, choice, context)
        _resize(info, _sizes(info, choice, context))
        steps |= choice.tiles

    def rule(builder: Builder, op: Op) -> Value | Sequence[Value] | None:
        if isinstance(op, ops.TileSize):
            return builder.constant(steps.get(op.axis, 1))  # Its loop may have been dropped.
        return _without_lost_axes(builder, op) or fold(builder, op)

    rewrite(program.body, rule)
    tidy(program)


def _check_labels(program: Program, ranges: ValueRanges, context: Context) -> None:
    tiled = {label for axis in ranges.axes for label in labels(axis)}
    known = tiled | {label for axis in ranges.wholes for label in labels(axis)}
    dimensions = set(dimension_labels(program).values())
    shown = sorted(label for label in known | dimensions if not label.startswith("_"))
    schedule = context.schedule
    verbs = {"tile": schedule.tiles, "cluster": schedule.clusters, "split": schedule.splits}
    for verb, pairs in verbs.items():
        for label, _ in pairs:
            if label in dimensions - known:
                if verb == "tile":
                    continue
                raise ScheduleError(
                    f"{verb}: {label!r} is a grid's dimension, whose iterations each get a block",
                    hint="leave it out of the schedule",
                )
            if label not in known:
                near = get_close_matches(label, shown, 1)
                hint = f"did you mean {near[0]!r}?" if near else f"its axes are {', '.join(shown)}"
                raise ScheduleError(f"{verb}: {program.name} has no axis {label!r}", hint=hint)
            if verb != "cluster" and label not in tiled:
                raise ScheduleError(
                    f"{verb}: {label!r} is a whole axis, which has no tiles",
                    hint="walk it with wl.serial, or leave it out of the schedule",
                )


def _record(info: LoopInfo, choice: Choice, context: Context) -> None:
    """Write the choices on the loop, with the user's in place of the defaults."""
    schedule, target, loop = context.schedule, context.target, info.loop
    if choice.warps * target.lanes > target.threads_per_block:
        raise LimitError(
            f"{choice.warps} warps make {choice.warps * target.lanes} threads, and a block of "
            f"{target.name} has at most {target.threads_per_block}",
            loop.location,
        )
    cluster = given(schedule.clusters, [*info.extents]) or choice.cluster
    cluster = {axis: blocks for axis, blocks in cluster.items() if blocks > 1}
    _check_cluster(info, choice, cluster, context)
    loop.warps, loop.stages = choice.warps, schedule.stage_count or choice.stages
    if loop.cooperative:  # It has as many stages as fit in the memory that the loops take in turn.
        loop.stages = schedule.stage_count or 0
    loop.resident, loop.teams = choice.resident, choice.teams
    loop.spread_scan = choice.spread_scan
    loop.register_tile = tuple(sorted(choice.register_tile.items()))
    for atomic, bins in choice.bins.items():
        atomic.bins = bins
    for inner, steps in choice.strips.items():
        inner.strip = steps
    for load, axis in choice.trimmed.items():
        load.trimmed = axis
    for load in choice.streams:
        load.streamed = True
    for atomic in choice.gathered:
        atomic.gathered = True
    asked = choice.persistent if schedule.is_persistent is None else schedule.is_persistent
    loop.persistent = asked or loop.must_persist
    loop.spread = next(((a, n) for a, n in cluster.items() if a in info.wholes), None)
    if cluster and not loop.spread:
        loop.cluster = tuple(cluster.get(axis or "", 1) for axis in loop.axes)
    innermost = [loop, *loop.body.find(ops.Parallel)][-1]
    innermost.band = schedule.band_depth or choice.band


def _check_cluster(
    info: LoopInfo, choice: Choice, cluster: dict[str, int], context: Context
) -> None:
    target, blocks = context.target, 1
    for axis, count in cluster.items():
        blocks *= count
        reason = None
        if info.loop.must_persist:
            reason = "blocks that share a queue, a counter, a sum or a launch form no clusters"
        elif axis in info.wholes:
            if len(cluster) > 1 or not defaults.can_spread(info) or info.wholes[axis] < 2:
                reason = (
                    "a whole axis spreads only on its own, and with no dot, scan, sort, take, "
                    "atomic or report"
                )
        elif axis not in info.loop.axes:
            reason = "only the axes of an outermost parallel loop form clusters"
        elif choice.tiles[axis] == 1 or not info.spans(axis):
            reason = "it needs a tile of more than 1, and every store and atomic must have it"
        if reason:
            raise ScheduleError(f"cluster({axis}={count}): {reason}", info.loop.location)
    if blocks > target.blocks_per_cluster:
        raise LimitError(
            f"a cluster of {blocks} blocks is more than the {target.blocks_per_cluster} that "
            f"{target.name} allows",
            info.loop.location,
        )


def _sizes(info: LoopInfo, choice: Choice, context: Context) -> dict[str, int]:
    """How many positions each axis has in the types."""
    steps = choice.tiles | {axis: extent or 2 for axis, extent in info.wholes.items()}
    positions = padded_sizes(steps, Products.of(info, context.target))
    doubling = sorted_axes(info.loop.body) | set(info.parallel if choice.streams else ())
    positions |= {x: power_of_two_from(positions[x]) for x in doubling & {*positions}}
    positions |= {axis: run for axis, run in choice.register_tile.items() if run == steps[axis]}
    sizes = {axis: size for axis, size in positions.items() if size > 1}
    if info.loop.spread:
        axis, blocks = info.loop.spread
        sizes[axis] = blocks * defaults.padded(-(-steps[axis] // blocks))
    return sizes


def _resize(info: LoopInfo, sizes: dict[str, int]) -> None:
    for value in values_in(info.loop.body):
        if value.axes:
            kept = (Axis(name, sizes[name]) for name, _ in value.axes if name in sizes)
            value.type = Tile.of(value.dtype, kept)
    for access in info.loop.body.find(ops.Access):
        access.indices = tuple(
            Index(origin, tuple(step for step in steps if step[0] in sizes))
            for origin, steps in access.indices
        )


def _without_lost_axes(builder: Builder, op: Op) -> Value | Sequence[Value] | None:
    """What an op comes to now that axes of size 1 are gone."""
    match op:
        case ops.Iota() if not op.result.axes:
            return builder.constant(0, op.result.dtype)
        case ops.Reduce() | ops.Scan() if op.axis not in op.tile.tile.sizes:
            return op.tiles
        case ops.Sort() if op.axis not in op.tile.tile.sizes:
            return [
                builder.broadcast(x, y.tile) for x, y in zip(op.operands, op.results, strict=False)
            ]
        case ops.Take() if op.axis not in op.tile.tile.sizes:
            return builder.select(builder.equal(op.index, 0), op.tile, 0)
        case ops.Dot() if op.axis not in op.a.tile.sizes or not all(free_axes(op)):
            return as_sum_of_products(builder, op)
    return None
