"""Which loads share a pipeline, and how many slots each pipeline gets in shared memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from warploom.ir import Block, Builder, Handle, Op, Value, ops
from warploom.ir.rewrite import blocks_in, inputs, rewrite, users
from warploom.passes.analysis.accesses import PANEL_BYTES, widened_row
from warploom.passes.analysis.dots import is_wgmma
from warploom.passes.analysis.products import SLOTS_BESIDE_EPILOGUE
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.layout.allocate_shared import SMALL
from warploom.passes.pipeline.engines import Engine, Engines, Path, placed_blocks
from warploom.passes.pipeline.im2col import Window
from warploom.passes.pipeline.relayout import Originals
from warploom.passes.pipeline.runs import Runs
from warploom.passes.pipeline.scatters import staged_scatters
from warploom.passes.pipeline.stores import staging_bytes, tma_stores
from warploom.targets import Target

_Producer = Literal["tma", "copy"]
"""The engine of a pipeline: the load role fills it, or the computing warps do."""
_MOST_SLOTS = {"tma": 12, "copy": 4}
_MOST_GROUPS = 128
"""Each pipeline keeps its memory to the end, so more would not fit."""
_MBARRIER_ROOM = 512


@dataclass
class LoadGroup:
    """Loads that share a pipeline: all of the computing warps', or else those of the load role that
    have the same first reader."""

    engine: _Producer
    block: Block
    path: Path
    writes: list[ops.Write] = field(default_factory=list)
    slots: int = 1
    gathered: dict[ops.Load, Originals] = field(default_factory=dict)
    """The loads that the load role copies row by row, with what it needs to index them."""
    runs: dict[ops.Load, Runs] = field(default_factory=dict)
    """Those that TMA copies in runs of rows."""
    windows: dict[ops.Load, Window] = field(default_factory=dict)
    """Those that it copies in im2col mode. One that has a condition is also `gathered`."""

    @property
    def loads(self) -> list[ops.Load]:
        return [write.tile.op for write in self.writes if isinstance(write.tile.op, ops.Load)]

    @property
    def bytes(self) -> int:
        return sum(write.buffer.shared.bytes for write in self.writes)

    @property
    def repeats(self) -> bool:
        """Whether it gets several slots. A TMA tile that is loaded once an output tile has one."""
        loops = [op for _, op in self.path if isinstance(op, ops.For)]
        serial = any(not loop.unordered for loop in loops)
        return self.engine == "copy" or serial or bool(self.gathered)

    @property
    def opens_tile(self) -> bool:
        """Whether it is loaded once an output tile, and not for the epilogue."""
        earlier = self.block.ops[: self.block.ops.index(self.writes[0])]
        return not self.repeats and not any(isinstance(op, ops.For) for op in earlier)

    def note(self, load: ops.Load, engine: Engine, engines: Engines) -> None:
        """Keep what the load role needs to copy a tile that is no box."""
        if window := engines.window_of(load) if engine == "pixels" else None:
            self.windows[load] = window
        if engine == "rows" or (window and window.condition):
            self.gathered[load] = engines.originals
        if runs := engines.runs_of(load) if engine == "runs" else None:
            self.runs[load] = runs

    def declare(self, builder: Builder, multicast: bool = False) -> tuple[Value, list[Value]]:
        """The pipeline, and for each load a buffer with a slot for each of the pipeline's."""
        op = ops.Pipeline(self.engine, self.slots, multicast, gathers=bool(self.gathered))
        pipeline = builder.value(op, Handle("pipeline"))
        pipeline.hint, buffers = "pipeline", []
        for write in self.writes:
            kind = replace(write.buffer.shared, slots=self.slots)
            buffers.append(builder.value(ops.Allocate(), kind))
            buffers[-1].hint = write.buffer.hint
        return pipeline, buffers

    def remove_writes(self) -> tuple[int, int]:
        """Take the writes out of the block, and give the range of ops that read the buffers."""
        gone = {op for write in self.writes for op in (write, write.buffer.op)}
        self.block.ops = [op for op in self.block.ops if op not in gone]
        buffers = {write.buffer for write in self.writes}
        buffers |= {view.result for view in self.block.find(ops.View) if view.buffer in buffers}
        places = [i for i, op in enumerate(self.block.ops) if not buffers.isdisjoint(inputs(op))]
        return places[0], places[-1] + 1


@dataclass
class Plan:
    groups: list[LoadGroup]
    spare_bytes: int
    """What is left of shared memory."""
    room_in_each_slot: int
    """How much each slot could grow, if the pipelines kept the fewest slots that still overlap."""
    room_for_tiles: int
    """What is left for loads outside the loops, if the pipelines kept enough for full speed."""

    @property
    def uses_tma(self) -> bool:
        return any(group.engine == "tma" for group in self.groups)


def plan_buffers(
    launch: ops.Launch, ranges: ValueRanges, target: Target, joining: Collection[ops.Load] = ()
) -> Plan:
    """In a serial loop, a load shares the pipeline of the TMA load before it, if it is one of
    `joining`, is read into registers after a dot, or serves the loop's only dot."""
    engines = Engines(launch, ranges, target)
    groups = list(_groups(engines, joining))
    groups, stores, scatters = groups if len(groups) <= _MOST_GROUPS else [], [], {}
    if any(group.engine == "tma" for group in groups):
        stores, scatters = tma_stores(launch, ranges), staged_scatters(engines)
    pipelines = [group for group in groups if group.repeats]
    step = sum(group.bytes for group in pipelines)
    fed = sum(group.bytes for group in groups)
    own = sum(op.result.shared.bytes for op in launch.body.find(ops.Allocate)) - fed
    others = fed - step + launch.teams * own
    share = target.shared_per_multiprocessor // (launch.resident or 1) - target.shared_reserved
    room = min(share, target.shared_per_block) - _MBARRIER_ROOM - others
    staging = sum(staging_bytes(store, launch.all_warps) for store in stores)
    staging += launch.teams * sum(buffer.bytes for buffer in scatters.values())
    slots = launch.stages
    if pipelines and not slots:
        wanted = _wanted_bytes(launch, groups, room - staging, others, target)
        most = min(_MOST_SLOTS[group.engine] for group in pipelines)
        slots = max(min(wanted // step, most), min(room // step, 2), 1)
    for group in pipelines:
        group.slots = slots
    groups = [group for group in groups if group.engine == "tma" or group.slots > 1]
    growth = room // (launch.stages or 2) - step
    for_tiles = room - staging - (launch.stages or min(slots, SLOTS_BESIDE_EPILOGUE)) * step
    room -= slots * step
    # With a second slot, a persistent block's next tile need not wait for this one's end.
    for group in groups:
        if launch.persistent and group.opens_tile and group.bytes <= room - staging:
            group.slots, room = 2, room - group.bytes
    return Plan(groups, room, growth, for_tiles)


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


def _groups(engines: Engines, joining: Collection[ops.Load]) -> Iterator[LoadGroup]:
    for block, path in placed_blocks(engines.launch.body):
        found: dict[tuple[_Producer, Op | None], LoadGroup] = {}
        takers = [op for op in reversed(block.ops) if not isinstance(op, ops.Write)]
        first_reader = {value: op for op in takers for value in inputs(op)}
        is_lone = sum(isinstance(op, ops.Dot) for op in block.ops) == 1
        for load in (op for op in block.ops if isinstance(op, ops.Load)):
            if (write := engines.write_of(load)) and (chosen := engines.choose(load)):
                engine: _Producer = "copy" if chosen == "copy" else "tma"
                key = engine, first_reader[write.buffer] if engine == "tma" else None
                earlier = block.ops[: block.ops.index(load)]
                late = isinstance(key[1], ops.Read) and any(map(is_wgmma, earlier))
                if (
                    engine == "tma"
                    and (late or is_lone or load in joining)
                    and LoadGroup(engine, block, path).repeats
                ):
                    key = next((x for x in reversed(found) if x[0] == "tma"), key)
                group = found.setdefault(key, LoadGroup(engine, block, path))
                group.writes.append(write)
                group.note(load, chosen, engines)
        yield from found.values()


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
        if isinstance(op, ops.For) and not op.unordered:
            for block in blocks_in(op.body):
                builder.block.ops += filter(is_small, block.ops)
                block.ops = [inner for inner in block.ops if not is_small(inner)]

    rewrite(launch.body, rule)
