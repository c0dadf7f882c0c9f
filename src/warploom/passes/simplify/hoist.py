"""Moves what does not change in a loop out of it, and what all blocks agree on to the host.

    launch { for %n {                        %scale = cast(%s)
      %q = load(%queries, [%m + m, d])   →   launch { %q = load(%queries, [%m + m, d])
      %scale = cast(%s) … } }                  for %n { … } }

A tile leaves a loop only if it is loaded, or computed from such tiles alone. Masks and positions
stay where they are used, since they cost less to compute again than to keep in registers.
"""

from __future__ import annotations

from collections.abc import Callable

from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.memo import Memo, Recursion, each
from warploom.ir.rewrite import blocks_in, dependencies, rewrite, values_in, written_tensors
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.context import Context
from warploom.passes.simplify.cse import tidy


def hoist(program: Program, context: Context) -> None:
    hoist_scalars(program.body)
    for launch in program.body.find(ops.Launch):
        written = written_tensors(launch.body)
        _hoist_loads(launch.body, written, Memo(_is_loaded), launch.cooperative)
    tidy(program)


def _is_scalar_work(op: Op) -> bool:
    kinds = ops.Constant | ops.Measure | ops.Apply | ops.TileSize | ops.TensorMap | ops.Whole
    return isinstance(op, kinds) and not any(value.axes for value in op.results)


def hoist_scalars(block: Block) -> None:
    """Move each scalar computation as far out as its operands allow."""
    moved: list[Op] = []
    for op in block.ops:
        for inner in op.blocks:
            hoist_scalars(inner)
            if not isinstance(op, ops.NextTeam):  # Or every team would compute it.
                moved += _take(inner, invariant(inner, _is_scalar_work))
        moved.append(op)
    block.ops = moved


def hoist_to_host(program: Program) -> None:
    """Move only the scalars that no thread needs to compute. The rest would cost registers."""

    def rule(host: Builder, op: Op) -> None:
        if isinstance(op, ops.Launch):
            on_device, uniform = set(values_in(op.body)), []
            for inner in op.body.walk():
                if _is_scalar_work(inner) and on_device.isdisjoint(inner.operands):
                    on_device.difference_update(inner.results)
                    uniform.append(inner)
            host.block.ops += uniform
            gone = set(uniform)
            for block in blocks_in(op.body):
                block.ops = [inner for inner in block.ops if inner not in gone]

    rewrite(program.body, rule)


def invariant(block: Block, movable: Callable[[Op], bool]) -> list[Op]:
    """The movable ops of a block that depend on nothing else in it."""
    varying, found = set(block.arguments), []
    for op in block.ops:
        if movable(op) and varying.isdisjoint(op.operands):
            found.append(op)
        else:
            varying.update(op.results)
    return found


def _take(block: Block, taken: list[Op]) -> list[Op]:
    gone = set(taken)
    block.ops = [op for op in block.ops if op not in gone]
    return taken


def _hoist_loads(
    block: Block, written: set[Value], is_loaded: Memo[Value, bool], has_phases: bool
) -> None:
    """While a phase of a cooperative launch runs, only its own writes can change what it reads."""
    moved: list[Op] = []
    for op in block.ops:
        is_phase = has_phases and isinstance(op, ops.For) and op.unordered
        for inner in op.blocks:
            changing = written_tensors(inner) if is_phase else written
            _hoist_loads(inner, changing, is_loaded, has_phases and not is_phase)
        # A tile that left a persistent loop would hold its registers for the whole kernel.
        if isinstance(op, ops.For) and not op.unordered:
            steady = invariant(op.body, lambda x: is_repeatable(x, written))
            loaded = [x.result for x in steady if is_loaded(x.result)]
            moved += _take(op.body, dependencies(loaded, steady))
        moved.append(op)
    block.ops = moved


def _is_loaded(value: Value) -> Recursion[Value, bool]:
    """Whether a value is a load, or is computed from one that is as large."""
    if value.axes and isinstance(value.op, ops.Apply | ops.Broadcast | ops.Convert):
        return any((yield from each(x for x in value.op.operands if x.axes == value.axes)))
    return isinstance(value.op, ops.Load)
