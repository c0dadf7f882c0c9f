"""Serial loops that carry a scan from tile to tile, and whether each tile can have its own block.

A kernel's result does not depend on its tile sizes. So what such a loop carries into a tile is what
it would carry out of one long tile that held all the positions before. That is the loop's own
update, applied once to the first values and to each reduction over all those positions.
"""

from __future__ import annotations

from typing import NamedTuple

from warploom.ir import Effect, Op, Value, ops
from warploom.ir.aliasing import may_overlap, same_view
from warploom.ir.rewrite import dependencies, effects, inputs, values_in
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.value_ranges import ValueRanges


class CarriedScan(NamedTuple):
    loop: ops.For
    axis: str
    reductions: list[ops.Reduce]
    """Those along the axis, from which the next carried values are made."""
    update: list[Op]
    """The ops that make them from there."""


def carried_scan(parallel: ops.Parallel) -> CarriedScan | None:
    """The first serial loop, directly inside a parallel one, that scans along its own axis."""
    for loop in parallel.body.ops:
        if not isinstance(loop, ops.For) or not loop.axis:
            continue
        if any(isinstance(op, ops.Scan) and op.axis == loop.axis for op in loop.body.ops):
            needed = dependencies(loop.body.yields, loop.body.ops)
            reductions = [x for x in needed if isinstance(x, ops.Reduce) and x.axis == loop.axis]
            others = [op for op in loop.body.ops if op not in reductions]
            ends = [*loop.body.yields, *(x for op in reductions for x in op.captures)]
            return CarriedScan(loop, loop.axis, reductions, dependencies(ends, others))
    return None


def spreading_obstacle(
    parallel: ops.Parallel, scan: CarriedScan, ranges: ValueRanges
) -> str | None:
    """Why the tiles of a carried scan cannot each have a block, if they cannot."""
    loop, axis, body = scan.loop, scan.axis, parallel.body
    if parallel.must_persist:
        return "its blocks already work together in another way"
    if any(isinstance(op, ops.Atomic | ops.Report) for op in body.walk()):
        return "it has an atomic, a print or an assert"
    earlier = body.ops[: body.ops.index(loop)]
    if any(op.blocks or Effect.WRITE in effects(op) for op in earlier):
        return "every block would repeat a loop, a branch or a store that comes before it"
    if not set(values_in(body)).isdisjoint((loop.start, loop.stop)):
        return "its length is worked out inside the parallel loop"
    if any(axis not in store.tile.sizes for store in loop.body.find(ops.Store)):
        return f"it has a store without the axis {axis}"
    if name := _clash(parallel, loop):
        return f"one block might write {name} while another uses it"
    bounds = {loop.counter, loop.step}
    if not scan.reductions or any(_sees_the_tile(op, axis, bounds) for op in scan.update):
        return f"what it carries is not made from reductions along {axis} alone"
    sources = dependencies((x for op in scan.reductions for x in op.tiles), loop.body.ops)
    if not _is_by_position(scan, [*sources, *scan.reductions], ranges):
        return "what it reduces depends on the tiles before, or on where a tile starts"
    return None


def _clash(parallel: ops.Parallel, loop: ops.For) -> str | None:
    """A tensor that is written, and is used elsewhere too, other than in place within the loop."""
    inside, place = set(loop.walk()), parallel.body.ops.index(loop)
    later = {x for op in parallel.body.ops[place + 1 :] for x in op.walk()}
    for store in parallel.body.find(ops.Store):
        for other in parallel.body.find(ops.Access):
            in_place = same_view(store.tensor, other.tensor) and store.indices == other.indices
            safe = {store, other} <= later or (in_place and {store, other} <= inside)
            if may_overlap(store.tensor, other.tensor) and not safe:
                return store.tensor.hint or "a temporary"
    return None


def _sees_the_tile(op: Op, axis: str, bounds: set[Value]) -> bool:
    along = any(own.name == axis for value in op.results for own in value.axes)
    return along or bool(op.blocks) or not bounds.isdisjoint(op.operands)


def _is_by_position(scan: CarriedScan, sources: list[Op], ranges: ValueRanges) -> bool:
    """Whether what is reduced has at each position a value that no tiling changes."""
    loop, axis = scan.loop, scan.axis
    tainted = {loop.counter, loop.step, *loop.carried}

    def is_position(sum_: Affine, step: int = 0) -> bool:
        """Whether the tile's start and the place within the tile count alike."""
        step += sum(own for each, own in sum_.steps.items() if each.name == axis)
        others = set(sum_.terms) - {loop.counter}
        return sum_.terms.get(loop.counter, 0) == step and tainted.isdisjoint(others)

    for op in sources:
        if isinstance(op, ops.Load):
            places = ((ranges.affine(x.origin), dict(x.steps).get(axis, 0)) for x in op.indices)
            clean = all(is_position(*x) for x in places) and tainted.isdisjoint((op.mask, op.fill))
        elif isinstance(op, ops.Iota):
            clean = op.result.axes[0].name != axis
        else:
            clean = tainted.isdisjoint(inputs(op))
        if not clean and isinstance(op, ops.Apply):
            sum_ = ranges.affine(op.result)
            clean = op.result not in sum_.terms and is_position(sum_)
        if not clean and op in scan.reductions:
            return False
        if not clean or any(getattr(inner, "axis", None) == axis for inner in op.walk()):
            tainted.update(op.results)
    return True
