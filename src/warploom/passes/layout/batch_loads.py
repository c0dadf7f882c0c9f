"""Starts a ragged loop's loads together, before the gathers that wait for them.

    %i = load(%indices, …)           %i = load(%indices, …)
    %x = load(%table, [%i])     →    %w = load(%weights, …)
    %w = load(%weights, …)           barrier(warp)
                                     %x = load(%table, [%i])

Left alone, ptxas saves predicates by putting each masked gather right after the load of its index,
and a thread then waits for memory once for each element. It moves no load across a warp's barrier.
"""

from __future__ import annotations

from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.rewrite import dependencies, written_tensors
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.context import Context


def batch_loads(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch):
        loops = launch.body.find(ops.For)
        if context.target.runs_ptx and any(loop.mean_length for loop in loops):
            for loop in (loop for loop in loops if not loop.unordered):
                _batch(loop.body, written_tensors(launch.body))


def _batch(body: Block, written: set[Value]) -> None:
    levels = _levels(body, written)
    rest, body.ops = body.ops, []
    for loads in levels[:-1]:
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
