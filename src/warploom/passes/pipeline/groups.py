"""Which loads share a pipeline."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from warploom.ir import Block, Builder, Handle, Op, Value, ops
from warploom.ir.ops.staging import Ring
from warploom.ir.rewrite import inputs
from warploom.passes.analysis.dots import is_wgmma
from warploom.passes.pipeline.engines import Engine, Engines
from warploom.passes.pipeline.im2col import Window
from warploom.passes.pipeline.phases import Path, placed_blocks
from warploom.passes.pipeline.relayout import Originals
from warploom.passes.pipeline.runs import Runs

_Producer = Literal["tma", "copy"]
"""The engine of a pipeline: the load role fills it, or the computing warps do."""
MOST_SLOTS = {"tma": 12, "copy": 4}
MBARRIER_ROOM = 512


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
    dependent: set[ops.Load] = field(default_factory=set)
    """Those that must wait for an earlier loop of the launch."""
    in_flight: int = 0
    ring: Ring | None = None
    """Where its slots come from, if it has no memory of its own."""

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

    @property
    def readers(self) -> range:
        """The places in the block from the first op that reads a buffer to the last."""
        buffers = {write.buffer for write in self.writes}
        buffers |= {view.result for view in self.block.find(ops.View) if view.buffer in buffers}
        places = [
            place
            for place, op in enumerate(self.block.ops)
            if op not in self.writes and not buffers.isdisjoint(inputs(op))
        ]
        return range(places[0], places[-1] + 1)

    def merged(self, other: LoadGroup) -> LoadGroup:
        return replace(
            self,
            writes=self.writes + other.writes,
            dependent=self.dependent | other.dependent,
            runs=self.runs | other.runs,
            windows=self.windows | other.windows,
        )

    def note(self, load: ops.Load, engine: Engine, engines: Engines) -> None:
        """Keep what the load role needs to copy a tile that is no box, or that must wait."""
        if engine == "tma" and engines.is_dependent(load):
            self.dependent.add(load)
        if window := engines.window_of(load) if engine == "pixels" else None:
            self.windows[load] = window
        if engine == "rows" or (window and window.condition):
            self.gathered[load] = engines.originals
        if runs := engines.runs_of(load) if engine == "runs" else None:
            self.runs[load] = runs

    def declare(self, builder: Builder, multicast: bool = False) -> tuple[Value, list[Value]]:
        """The pipeline, and for each load a buffer with a slot for each of the pipeline's."""
        op = ops.Pipeline(self.engine, self.slots, multicast, gathers=bool(self.gathered))
        if self.ring:
            op.ring, op.pages = self.ring, self.ring.pages_for(self.bytes)
            op.joint, op.in_flight = bool(self.dependent), self.in_flight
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
        readers = self.readers
        return readers.start, readers.stop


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
    def has_ring(self) -> bool:
        return any(group.ring for group in self.groups)

    @property
    def uses_tma(self) -> bool:
        return any(group.engine == "tma" for group in self.groups)


def load_groups(engines: Engines, joining: Collection[ops.Load]) -> Iterator[LoadGroup]:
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
