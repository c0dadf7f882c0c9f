"""The software pipeliner: overlaps a launch's loads, multiplies, other arithmetic and stores.

    for %k {                        role(load)    { for %k { %slot = acquire(%pipeline)
      %a = load(…)                                           copy_in(…); commit(%pipeline) } }
      write(%buffer, %a)       →    role(compute) { for %k { %slot = wait(%pipeline)
      %acc = dot(%buffer, …)                                 %acc = dot(…, asynchronous=true)
    }                                                        await(…); release(%pipeline) } }

Each step has a file of its own:

| Step | Decides |
|---|---|
| `groups`, `buffers` | Which loads share a pipeline, and how many slots fit in shared memory |
| `phases`, `ring` | Which loads wait for a cooperative launch's loops, and how those share memory |
| `loads`, `stores` | The producer's and the consumer's ops of each pipeline |
| `im2col`, `runs`, `gathers` | How the load role copies gathered rows: by TMA, or one by one |
| `scatters` | How a dot's result goes to rows that TMA cannot address |
| `assign_roles` | Which warps run each op: those that load, compute or store |
| `collapse_loops` | Which nests the computing warps run as one loop |
| `assign_stages` | Which iteration each op of a loop works on, from its `dependence_graph` |
| `expand` | The prologue, steady state and epilogue that those stages need |
| `issue_order` | When each dot starts, so that other work runs under it |
| `split_edges` | Which iterations need no masks, and so get a loop of their own |
| `awaits` | Where a thread waits for its dots |
| `ping_pong` | Where warpgroups, or teams of them, take the tensor cores in turn |
| `early_waits` | Which loops wait for their next operands under a scaled dot |
"""

from __future__ import annotations

from collections.abc import Sequence

from warploom.ir import Builder, Op, Program, Value, ops
from warploom.ir.rewrite import rewrite
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.pipeline import loads, stores
from warploom.passes.pipeline.assign_roles import assign_roles, compute_body
from warploom.passes.pipeline.assign_stages import StageAssigner
from warploom.passes.pipeline.awaits import place_awaits
from warploom.passes.pipeline.buffers import hoist_small_buffers, plan_buffers, widen_panels
from warploom.passes.pipeline.collapse_loops import collapse_loops
from warploom.passes.pipeline.early_waits import wait_early
from warploom.passes.pipeline.engines import Engines
from warploom.passes.pipeline.expand import expand
from warploom.passes.pipeline.load_remarks import remark_on_loads
from warploom.passes.pipeline.ping_pong import insert_ping_pong
from warploom.passes.pipeline.scatters import stage_scatters, widen_scatters
from warploom.passes.pipeline.split_edges import split_edges
from warploom.passes.simplify.cse import drop_unused, tidy
from warploom.passes.simplify.hoist import hoist_scalars


def pipeline(program: Program, context: Context) -> None:
    ranges, launches = ValueRanges(program), program.body.find(ops.Launch)
    for launch in launches:
        _connect_pipelines(launch, ranges, context)
        assign_roles(launch)
        drop_unused(launch.body)
        if launch.body.find(ops.Roles):
            collapse_loops(compute_body(launch), ranges, context)
        _expand_loops(launch, ranges, context)
    tidy(program)
    split_edges(program, context)
    for launch in launches:
        if launch.body.find(ops.Dot):
            hoist_scalars(launch.body)
        place_awaits(launch.body)
        insert_ping_pong(launch, context)
        if launch.teams == 1 and launch.body.find(ops.ScaledDot):
            wait_early(launch.body, ValueRanges(program))


def _connect_pipelines(launch: ops.Launch, ranges: ValueRanges, context: Context) -> None:
    plan = plan_buffers(launch, ranges, context.target)
    if widen_panels(launch, plan, ranges):
        plan = plan_buffers(launch, ranges, context.target)
    staged, unstaged = loads.stage_register_loads(launch, plan, ranges, context)
    if staged:
        plan = plan_buffers(launch, ranges, context.target, staged)
    remark_on_loads(launch, plan, unstaged, ranges, context)
    if plan.uses_tma:
        spare_bytes = stage_scatters(Engines(launch, ranges, context.target), plan.spare_bytes)
        engines = Engines(launch, ranges, context.target)
        stores.use_tma(engines, None if plan.has_ring else spare_bytes, context)
    for group in plan.groups:
        loads.connect(launch, group, ranges, context.target.lanes)
    widen_scatters(launch, ranges)
    if plan.groups:
        hoist_small_buffers(launch)


def _expand_loops(launch: ops.Launch, ranges: ValueRanges, context: Context) -> None:
    assigner, body = StageAssigner(launch, ranges, context), compute_body(launch)
    loads.hoist_epilogue_loads(launch, body)

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ops.For):
            return None
        return expand(builder, op, assigner.stages_of(op), ranges)

    def prefetch_indices(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ops.For):
            return None
        return expand(builder, op, assigner.stages_of_gather(op), ranges)

    rewrite(body, rule)
    for role in launch.body.find(ops.Role):
        if role.warps or any(copy.rows for copy in role.body.find(ops.CopyIn)):
            rewrite(role.body, prefetch_indices)
