"""Warp specialisation: gives each op of a launch to the warps that load, compute or store.

    for %k { acquire(…); copy_in(…)        role(load)    { for %k { acquire(…); copy_in(…) } }
             wait(…); dot(…) }        →    role(compute) { for %k { wait(…); dot(…) } }

The side of a pipeline that TMA serves belongs to a role of one thread. That role gets its own copy
of the loops and branches around its ops, and of the indices that they need. A load role that
gathers has a whole warpgroup, and works out each index in the outermost loop that it can.

The dependent role also gets the waits for other blocks that stand around its copies.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import TypeGuard

from warploom.ir import Block, Builder, Op, Value, ops
from warploom.ir.rewrite import blocks_in, clone_block, dependencies, written_tensors
from warploom.passes.analysis.buffers import allocation_of, pipeline_of, slot_number
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.analysis.register_budget import GROUP_WARPS
from warploom.passes.pipeline.phases import Phases
from warploom.passes.simplify.cse import drop_unused
from warploom.passes.simplify.hoist import invariant

_SCALAR_WORK = ops.Constant | ops.Measure | ops.Apply | ops.Load | ops.Slot
_INDEX_WORK = _SCALAR_WORK | ops.Iota | ops.Broadcast | ops.Repeat


def compute_body(launch: ops.Launch) -> Block:
    """What the computing warps run, whether or not there are others."""
    return next((roles.by_kind["compute"] for roles in launch.body.find(ops.Roles)), launch.body)


def _role_of(op: Op) -> ops.RoleKind:
    if isinstance(op, ops.CopyOutSlot):
        return "store"
    engine = op.pipeline.op.engine if hasattr(op, "pipeline") else None
    if isinstance(op, ops.Acquire | ops.CopyIn | ops.CopyPixels | ops.CopyRows | ops.Commit):
        step = op if isinstance(op, ops.Acquire | ops.Commit) else _acquire_of(op.buffer)
        if step and step.dependent:
            return "dependent"
        return "load" if engine == "tma" else "compute"
    return "store" if engine == "store" else "compute"


def _acquire_of(slot: Value) -> ops.Acquire | None:
    number = slot_number(slot)
    return number.op if number and isinstance(number.op, ops.Acquire) else None


def assign_roles(launch: ops.Launch) -> None:
    body = launch.body
    others = sorted({_role_of(op) for op in body.walk()} - {"compute"})
    if not others:
        return
    pipelines = [op for op in body.find(ops.Pipeline) if op.engine != "copy"]
    slots = [op.result for op in body.find(ops.Slot) if pipeline_of(op.result) in pipelines]
    # All roles read these scalars before they part, so none can see what a later loop writes.
    scalars = Phases(launch).at_entry()
    for block in blocks_in(body):
        block.ops = [op for op in block.ops if op not in scalars]
    body.ops[:0] = scalars
    common = {*scalars, *pipelines, *map(allocation_of, slots)}
    compute = Block((), [op for op in body.ops if op not in common])
    bodies = {kind: _for_role(compute, kind) for kind in others}
    for block in blocks_in(compute):
        block.ops = [op for op in block.ops if _role_of(op) == "compute"]
    for branch in (op for op in compute.find(ops.If) if op.warps):
        branch.otherwise = _keeping_step(branch.then)
    # Other blocks of the cluster signal these pipelines, so this one must outlast their releases.
    for pipeline in (pipeline for pipeline in pipelines if pipeline.multicast):
        Builder(bodies["load"], pipeline.location).emit(ops.Drain(pipeline.result))
    roles = Builder(Block(), launch.location)
    for kind, block in bodies.items():
        role = ops.Role(kind, _unswitched(block), GROUP_WARPS if block.find(ops.CopyRows) else 0)
        if role.warps:
            _hoist_indices(role.body, written_tensors(body))
        roles.emit(role)
    roles.emit(ops.Role("compute", compute))
    body.ops = [op for op in body.ops if op in common]
    Builder(body, launch.location).emit(ops.Roles(roles.block))


def _unswitched(body: Block) -> Block:
    """A load role that chooses between im2col mode and copying rows once, and not in each step."""

    def is_choice(op: Op) -> TypeGuard[ops.If]:
        """The two sides of an author's branch would each fill pipelines of their own."""
        filled = [{x.pipeline for x in block.find(ops.Acquire)} for block in op.blocks]
        return isinstance(op, ops.If) and bool(filled[0] & filled[1])

    if not (conditions := [op.condition for op in body.walk() if is_choice(op)]):
        return body
    forms = clone_block(body, {}), clone_block(body, {})
    for side, form in enumerate(forms):
        for block in list(blocks_in(form)):
            block.ops = [
                x for op in block.ops for x in (op.blocks[side].ops if is_choice(op) else [op])
            ]
    b = Builder(Block((), dependencies(conditions, body.ops)), body.ops[-1].location)
    b.emit(ops.If(reduce(partial(b.apply, "and"), conditions), *forms))
    drop_unused(b.block)
    return b.block


def _hoist_indices(block: Block, written: set[Value]) -> None:
    moved: list[Op] = []
    for op in block.ops:
        for inner in op.blocks:
            _hoist_indices(inner, written)
        if isinstance(op, ops.For) and not op.unordered:
            moved += (steady := invariant(op.body, lambda x: is_repeatable(x, written)))
            op.body.ops = [x for x in op.body.ops if x not in steady]
        moved.append(op)
    block.ops = moved


def _keeping_step(work: Block) -> Block:
    """For the warps that sit a loop out: they pass its slots on, since mbarriers count them too."""

    def takes_turns(op: Op) -> bool:
        return hasattr(op, "pipeline") and op.pipeline.op.engine != "copy"

    idle = _stripped(clone_block(work, {}), takes_turns, waits=False)
    if idle.find(ops.Load):  # The bounds of its loops may come from other blocks.
        return _stripped(clone_block(work, {}), takes_turns, waits=True)
    return idle


def _for_role(compute: Block, kind: ops.RoleKind) -> Block:
    body = _stripped(clone_block(compute, {}), lambda op: _role_of(op) == kind, kind == "dependent")
    for block in blocks_in(body):
        for wait in [op for op in block.ops if isinstance(op, ops.WaitFor)]:
            block.ops.insert(block.ops.index(wait) + 1, fence := ops.Fence("global"))
            fence.location = wait.location
    for branch in body.find(ops.If):
        branch.warps = 0
    return body


def _stripped(body: Block, is_own: Callable[[Op], bool], waits: bool) -> Block:
    """Keep some ops, the loops and branches around them, and the indices that they need."""
    kept = _INDEX_WORK | ops.WaitFor if waits else _INDEX_WORK
    for block in blocks_in(body):
        block.ops = [op for op in block.ops if isinstance(op, kept) or any(map(is_own, op.walk()))]
        for op in block.ops:
            if isinstance(op, ops.If) or (isinstance(op, ops.For) and not op.unordered):
                op.results = ()
                for inner in op.blocks:
                    inner.arguments, inner.yields = inner.arguments[:1], ()
                if isinstance(op, ops.For):
                    op.initial = ()
    drop_unused(body)
    return body
