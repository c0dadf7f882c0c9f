"""Roles as branches on the warp's number. Those that compute come first."""

from __future__ import annotations

from collections.abc import Callable

from warploom.ir import Block, ops
from warploom.ir.rewrite import Mapping, clone, dependencies
from warploom.passes.analysis.dots import distinct_dots
from warploom.passes.analysis.register_budget import (
    GROUP_WARPS,
    ROOMY_RESULTS,
    RegisterSplit,
    register_split,
)
from warploom.passes.lower.hoist_indices import hoist_indices
from warploom.passes.lower.threads import Threads, held


def _register_split(b: Threads) -> RegisterSplit:
    dots = distinct_dots(b.launch.body.find(ops.Dot))
    sizes = {dot: held(dot.result.tile).elements for dot in dots}
    partial = max((n // 2 for dot, n in sizes.items() if isinstance(dot, ops.ScaledDot)), default=0)
    crowded = sum(sizes.values()) + partial > ROOMY_RESULTS
    return register_split(b.target, b.launch.all_warps, crowded, bool(b.role_warps))


def roles(b: Threads, op: ops.Roles, lower: Callable[[Block], object]) -> None:
    clustered = any(pipeline.multicast for pipeline in b.launch.body.find(ops.Pipeline))
    opening = Block()
    b.emit(ops.If(b.equal(b.thread, b.target.lanes), opening, Block()))
    b.emit(ops.Fence("mbarrier"))
    b.emit(ops.Barrier())
    if clustered:
        b.emit(ops.Barrier("cluster", relaxed=True))
    trades = b.launch.all_warps > GROUP_WARPS
    few, many = _register_split(b)
    with b.inside(Block()) as others:
        if trades:
            b.emit(ops.SetRegisters("dec", few))
        bodies = [body for kind, body in op.by_kind.items() if kind != "compute"]
        if b.role_warps:
            (body,) = bodies
            _gather(b, body, lower)
        else:
            _one_thread_each(b, bodies, b.launch.all_warps, lower)
        hoist_indices(others)
    with b.inside(Block()) as compute, b.within_team():
        if trades:
            b.emit(ops.SetRegisters("inc", many))
        b.follow_previous_kernel()
        lower(op.by_kind["compute"])
        if op.by_kind["compute"].find(ops.CopyOut):
            b.emit(ops.WaitGroup("bulk", 0))
    b.location = op.location
    _prefetch_maps(b, [compute, others], opening)
    b.emit(ops.If(b.less(b.warp, b.launch.all_warps), compute, others))


def some_warps(b: Threads, op: ops.If, lower: Callable[[Block], object]) -> None:
    """A branch that only the first of the computing warps take."""
    with b.inside(Block()) as then, b.on_warps(range(op.warps)):
        lower(op.then)
    with b.inside(Block()) as otherwise, b.on_warps(range(op.warps, b.launch.warps)):
        lower(op.otherwise)
    b.location = op.location
    b.emit(ops.If(b.apply("and", b.get(op.condition), b.less(b.warp, op.warps)), then, otherwise))


def _gather(b: Threads, body: Block, lower: Callable[[Block], object]) -> None:
    """The whole warpgroup runs the load role, and stays until its copies have landed."""
    with b.counting_from(b.launch.all_warps):
        b.follow_previous_kernel()
        lower(body)
    b.emit(ops.CommitGroup("copy"))
    b.emit(ops.WaitGroup("copy", 0))


def _one_thread_each(
    b: Threads, bodies: list[Block], warp: int, lower: Callable[[Block], object]
) -> None:
    """Give each of some roles one thread of a warp of its own, from `warp` on."""
    is_own = b.equal(b.warp, warp)
    with b.inside(Block()) as own, b.one_lane():
        b.follow_previous_kernel()
        lower(bodies[0])
    with b.inside(Block()) as others:
        if bodies[1:]:
            _one_thread_each(b, bodies[1:], warp + 1, lower)
    b.emit(ops.If(is_own, own, others))


def _prefetch_maps(b: Threads, bodies: list[Block], opening: Block) -> None:
    """Fetch the tensor maps while the mbarriers are set up. Equal maps merge on the host."""
    with b.inside(opening):
        for body in bodies:
            for op in body.find(ops.TensorMap):
                copies = Mapping()
                for step in [*dependencies(op.operands[1:], list(body.walk())), op]:
                    opening.ops.append(clone(step, copies))
                b.emit(ops.PrefetchMap(copies[op.result]))
