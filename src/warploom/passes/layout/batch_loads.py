"""Starts a ragged loop's loads together, and those that its gathers wait for a step ahead.

    for %k {                            %i = load(%indices, [0 …])
      %i = load(%indices, [%k …])       for %k (%i) {
      %x = load(%table, [%i])      →      %next = load(%indices, [%k + step …])
      … }                                 %x = load(%table, [%i])
                                          barrier(warp) … }

Left alone, ptxas saves predicates by putting each masked gather right after the load of its index,
and a thread then waits for memory once for each element. It moves no load across a warp's barrier.

Nor does it across a reduction's, so a scalar that is loaded after one is asked for before it.
Nor across a store, so a thread that has few loads after its first store starts them before it.
"""

from __future__ import annotations

from functools import partial
from math import prod

from warploom.ir import Block, Builder, Op, Program, Tile, Value, ops
from warploom.ir.rewrite import dependencies, rewrite, written_tensors
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.analysis.prefetchable import streaming_loads
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.pipeline.expand import Prefetch, Stages, expand

_MOST_EARLY_BYTES = 64
"""What a thread may hold of loads that have overtaken a store."""


def batch_loads(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch):
        if context.target.runs_ptx and any(x.mean_length for x in launch.body.find(ops.For)):
            written = written_tensors(launch.body)
            rewrite(launch.body, partial(_rule, ValueRanges(program), written))
        _start_scalar_loads(launch.body)
        _load_before_storing(launch.body)


def _start_scalar_loads(body: Block) -> None:
    """Move them ahead of the first reduction among warps, whose barrier no load crosses."""
    waits = [n for n, op in enumerate(body.ops) if isinstance(op, ops.Reduce) and op.scratch]
    first = min(waits, default=len(body.ops))
    rest, written = body.ops[first:], written_tensors(body)
    early = set[Op]()
    for load in (op for op in rest if isinstance(op, ops.Load)):
        recipe = dependencies(load.results, rest)
        if all(is_repeatable(op, written) and not op.result.axes for op in recipe):
            early.update(recipe)
    body.ops[first:] = sorted(rest, key=lambda op: op not in early)


def _load_before_storing(body: Block) -> None:
    """Only in straight code. Loops have their pipelines, and dots need the registers."""
    if any(op.blocks or isinstance(op, ops.Dot) for op in body.ops):
        return
    stores = (n for n, op in enumerate(body.ops) if isinstance(op, ops.Store))
    first = next(stores, len(body.ops))
    rest, written = body.ops[first:], written_tensors(body)
    early = set[Op]()
    for load in (op for op in rest if isinstance(op, ops.Load)):
        recipe = {*early, *dependencies(load.results, rest)}
        held = sum(_bytes_held(op.tile) for op in recipe if isinstance(op, ops.Load))
        if held <= _MOST_EARLY_BYTES and all(is_repeatable(op, written) for op in recipe):
            early = recipe
    body.ops[first:] = sorted(rest, key=lambda op: op not in early)


def _bytes_held(tile: Tile) -> int:
    counts = (tile.layout.held(*axis) if tile.layout else axis.size for axis in tile.axes)
    return prod(counts) * tile.dtype.bytes


def _rule(ranges: ValueRanges, written: set[Value], b: Builder, loop: Op) -> None:
    if not isinstance(loop, ops.For) or loop.unordered:
        return
    streams = [x for x in streaming_loads(loop, written) if loop.axis in x.tile.sizes]
    levels = _levels(loop.body, written)[:-1]
    if streams and levels and loop.mean_length > 1:  # A loop that seldom runs spares the registers.
        masked = all(load.inside for load in streams)
        early = Prefetch([*streams], 1, repeats=not masked, masked=masked)
        expand(b, loop, Stages([early], written, 0), ranges)
        levels = _levels(loop.body, written)[: len(levels)]
    _batch(loop.body, levels)


def _batch(body: Block, levels: list[list[Op]]) -> None:
    rest, body.ops = body.ops, []
    for loads in levels:
        early = dependencies((load.result for load in loads), rest)
        body.ops += early
        Builder(body, loads[-1].location).emit(ops.Barrier("warp"))
        rest = [op for op in rest if op not in early]
    body.ops += rest


def _levels(body: Block, written: set[Value]) -> list[list[Op]]:
    """The loads that may start at once, those that wait only for these, and so on."""
    waits, pinned, found = dict[Value, int](), set[Value](), list[list[Op]]()
    for op in body.ops:
        if not is_repeatable(op, written) or not pinned.isdisjoint(op.operands):
            pinned.update(op.results)
            continue
        waits[op.result] = level = max((waits.get(x, 0) for x in op.operands), default=0)
        if isinstance(op, ops.Load):
            found += [[]] * (level == len(found))
            found[level].append(op)
            waits[op.result] += 1
    return found
