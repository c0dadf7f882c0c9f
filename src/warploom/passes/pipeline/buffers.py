"""How many slots each pipeline gets in shared memory."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from warploom.ir import Builder, Op, ops
from warploom.ir.rewrite import blocks_in, rewrite, users
from warploom.passes.analysis.accesses import PANEL_BYTES, widened_row
from warploom.passes.analysis.dots import is_wgmma
from warploom.passes.analysis.products import SLOTS_BESIDE_EPILOGUE
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.layout.allocate_shared import SMALL
from warploom.passes.pipeline.engines import Engines
from warploom.passes.pipeline.groups import MBARRIER_ROOM, MOST_SLOTS, LoadGroup, Plan, load_groups
from warploom.passes.pipeline.ring import plan_ring
from warploom.passes.pipeline.scatters import staged_scatters
from warploom.passes.pipeline.stores import staging_bytes, tma_stores
from warploom.targets import Target

_MOST_GROUPS = 128
"""Each pipeline keeps its memory to the end, so more would not fit."""


def plan_buffers(
    launch: ops.Launch, ranges: ValueRanges, target: Target, joining: Collection[ops.Load] = ()
) -> Plan:
    """In a serial loop, a load shares the pipeline of the TMA load before it, if it is one of
    `joining`, is read into registers after a dot, or serves the loop's only dot."""
    engines = Engines(launch, ranges, target)
    groups = list(load_groups(engines, joining))
    if plan := plan_ring(engines, groups):
        return plan
    groups, stores, scatters = groups if len(groups) <= _MOST_GROUPS else [], [], {}
    if any(group.engine == "tma" for group in groups):
        stores, scatters = tma_stores(engines), staged_scatters(engines)
    pipelines = [group for group in groups if group.repeats]
    fed = sum(group.bytes for group in groups)
    own = sum(op.result.shared.bytes for op in launch.body.find(ops.Allocate)) - fed
    others = fed - sum(group.bytes for group in pipelines) + launch.teams * own
    share = target.shared_per_multiprocessor // (launch.resident or 1) - target.shared_reserved
    room = min(share, target.shared_per_block) - MBARRIER_ROOM - others
    staging = launch.teams * sum(map(staging_bytes, stores))
    staging += launch.teams * sum(buffer.bytes for buffer in scatters.values())
    slots, step = launch.stages, 0
    for together in _live_together(engines, groups):
        repeating = [group for group in together if group.repeats]
        size, count = sum(group.bytes for group in repeating), launch.stages
        if repeating and not count:
            wanted = _wanted_bytes(launch, together, room - staging, others, target)
            most = min(MOST_SLOTS[group.engine] for group in repeating)
            count = max(min(wanted // size, most), min(room // size, 2), 1)
        for group in repeating:
            group.slots = count
        if count * size >= slots * step:
            slots, step = count, size
    groups = [group for group in groups if group.engine == "tma" or group.slots > 1]
    growth = room // (launch.stages or 2) - step
    for_tiles = room - staging - (launch.stages or min(slots, SLOTS_BESIDE_EPILOGUE)) * step
    room -= slots * step
    # With a second slot, a persistent block's next tile need not wait for this one's end.
    for group in groups:
        if launch.persistent and group.opens_tile and group.bytes <= room - staging:
            group.slots, room = 2, room - group.bytes
    return Plan(groups, room, growth, for_tiles)


def _live_together(engines: Engines, groups: list[LoadGroup]) -> list[list[LoadGroup]]:
    """A loop's `cp.async` pipelines end with it, so the next loop has all of their memory."""
    if any(group.engine == "tma" for group in groups):
        return [groups]
    phases = [engines.phases.of(group.writes[0]) for group in groups]
    pairs = list(zip(groups, phases, strict=True))
    return [[group for group, own in pairs if own is phase] for phase in dict.fromkeys(phases)]


def widen_panels(launch: ops.Launch, plan: Plan, ranges: ValueRanges) -> bool:
    """Give wgmma's operands the widest panels where TMA gains by that, if they all still fit."""
    uses, wider, growth = users(launch.body), {}, 0.0
    for group in (group for group in plan.groups if group.engine == "tma"):
        for load, buffer in zip(group.loads, (x.buffer for x in group.writes), strict=True):
            readers = (op for op in uses[buffer] if not isinstance(op, ops.Write))
            multiplied = all(isinstance(op, ops.Dot) and is_wgmma(op) for op in readers)
            if (
                multiplied
                and load not in group.gathered | group.windows
                and widened_row(load, load.tile.sizes, ranges)
            ):
                wider[buffer] = replace(buffer.shared, swizzle=PANEL_BYTES)
                extra = wider[buffer].bytes - buffer.shared.bytes
                growth += extra if group.repeats else extra / (launch.stages or 2)
    if growth > plan.room_in_each_slot:
        return False
    for buffer, kind in wider.items():
        buffer.type = kind
    return bool(wider)


def _wanted_bytes(
    launch: ops.Launch, groups: list[LoadGroup], room: int, others: int, target: Target
) -> int:
    """How much of the room the pipelines that repeat should take."""
    step = sum(group.bytes for group in groups if group.repeats)
    if any(group.engine == "tma" for group in groups):
        rest = room - sum(group.bytes for group in groups if group.opens_tile)
        return rest if launch.persistent and rest >= 3 * step else room
    if launch.resident:
        return 2 * step  # What is left serves as L1, for the loads that repeat.
    # A second block on the multiprocessor hides this one's barriers.
    half = target.shared_per_multiprocessor // 2 - target.shared_reserved - others
    return half if half >= 2 * step else room


def hoist_small_buffers(launch: ops.Launch) -> None:
    """Allocate a serial loop's small buffers before it, so that all copies of its body share them.

    The slots have taken the rest of shared memory, and such buffers never reuse another's place.
    Nor does any buffer of a team, so all of those count as small.
    """
    scratch = {buffer for op in launch.body.find(ops.Reduce) for buffer in op.scratch}

    def is_small(op: Op) -> bool:
        return isinstance(op, ops.Allocate) and (
            op.result in scratch or op.result.shared.bytes <= SMALL or launch.teams > 1
        )

    def rule(builder: Builder, op: Op) -> None:
        if isinstance(op, ops.For) and not any(getattr(x, "unordered", False) for x in op.walk()):
            for block in blocks_in(op.body):
                builder.block.ops += filter(is_small, block.ops)
                block.ops = [inner for inner in block.ops if not is_small(inner)]

    rewrite(launch.body, rule)
