"""Which loads get a ring, by which engine, and how many slots fit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from warploom.ir import Block, Builder, Handle, Op, Value, ops
from warploom.ir.rewrite import dependencies, inputs, users, values_in, written_tensors
from warploom.passes.analysis.accesses import tma_obstacle, vector_of
from warploom.passes.analysis.facts import Facts, is_repeatable
from warploom.passes.pipeline.stores import staging_bytes, suits_tma
from warploom.targets import Target

Engine = Literal["tma", "copy"]
_MOST_SLOTS = {"tma": 12, "copy": 4}
_MBARRIER_ROOM = 512


@dataclass
class Feed:
    """The loads that share a ring, since one op is the first to need them."""

    engine: Engine
    block: Block
    path: tuple[tuple[Block, Op], ...]
    """The ops that hold the block, outermost first, each with the block that it stands in."""
    writes: list[ops.Write] = field(default_factory=list)
    slots: int = 1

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
        return self.engine == "copy" or any(not loop.unordered for loop in loops)

    def declare(self, builder: Builder, multicast: bool = False) -> tuple[Value, list[Value]]:
        """The ring, and for each load a buffer with a slot for each of the ring's."""
        ring = builder.value(ops.Ring(self.engine, self.slots, multicast), Handle("ring"))
        ring.hint, buffers = "ring", []
        for write in self.writes:
            kind = replace(write.buffer.shared, slots=self.slots)
            buffers.append(builder.value(ops.Allocate(), kind))
            buffers[-1].hint = write.buffer.hint
        return ring, buffers

    def consumers(self) -> tuple[int, int]:
        """Take the writes out of the block, and give the range of ops that read the buffers."""
        gone = {op for write in self.writes for op in (write, write.buffer.op)}
        self.block.ops = [op for op in self.block.ops if op not in gone]
        buffers = {write.buffer for write in self.writes}
        places = [i for i, op in enumerate(self.block.ops) if not buffers.isdisjoint(inputs(op))]
        return places[0], places[-1] + 1


@dataclass
class Plan:
    feeds: list[Feed]
    stores: list[ops.Store]
    """Those that TMA can do."""
    spare_bytes: int


def plan_rings(launch: ops.Launch, facts: Facts, target: Target) -> Plan:
    feeds = list(_Finder(launch, facts, target).feeds(launch.body, ()))
    stores = []
    if any(feed.engine == "tma" for feed in feeds):
        stores = [op for op in launch.body.find(ops.Store) if suits_tma(op, launch, facts)]
    rings = [feed for feed in feeds if feed.repeats]
    step = sum(feed.bytes for feed in rings)
    others = sum(op.result.shared.bytes for op in launch.body.find(ops.Allocate)) - step
    share = target.shared_per_multiprocessor // (launch.resident or 1) - target.shared_reserved
    room = min(share, target.shared_per_block) - _MBARRIER_ROOM - others
    slots = launch.stages
    if rings and not slots:
        wanted = room - sum(staging_bytes(store, launch.warps) for store in stores)
        if launch.persistent:
            again = wanted - sum(feed.bytes for feed in feeds if not feed.repeats)
            wanted = again if again >= 3 * step else wanted
        if all(feed.engine == "copy" for feed in feeds):
            # A second block on the multiprocessor hides this one's barriers.
            half = target.shared_per_multiprocessor // 2 - target.shared_reserved - others
            wanted = half if half >= 2 * step else wanted
            if launch.resident:
                wanted = 2 * step  # What is left serves as L1, for the loads that repeat.
        most = min(_MOST_SLOTS[feed.engine] for feed in rings)
        slots = max(min(wanted // step, most), min(room // step, 2), 1)
    for feed in rings:
        feed.slots = slots
    feeds = [feed for feed in feeds if feed.engine == "tma" or feed.slots > 1]
    room -= slots * step
    # With a second slot, a persistent block's next tile need not wait for this one's end.
    for feed in feeds:
        kept = sum(staging_bytes(store, launch.warps) for store in stores)
        if launch.persistent and not feed.repeats and feed.bytes <= room - kept:
            feed.slots, room = 2, room - feed.bytes
    return Plan(feeds, stores, room)


class _Finder:
    def __init__(self, launch: ops.Launch, facts: Facts, target: Target) -> None:
        self.launch, self.facts, self.target = launch, facts, target
        self.uses, self.written = users(launch.body), written_tensors(launch.body)
        self.beyond_loader = self.unrepeatable(launch.body)
        threads = (launch.warps + 4) * target.lanes
        multiplies = bool(launch.body.find(ops.Dot))
        self.has_loader = target.tma and multiplies and launch.warps % 4 == 0 and threads <= 640

    def unrepeatable(self, block: Block) -> set[Value]:
        """The values that a second set of threads could not compute for itself."""
        loops = block.find(ops.For)
        steady = {*block.arguments, *(loop.counter for loop in loops)}
        steady |= {value for loop in loops if loop.unordered for value in loop.carried}
        found = set(values_in(block)) - steady
        for op in block.walk():
            scalar = len(op.results) == 1 and not op.result.axes
            if scalar and is_repeatable(op, self.written) and found.isdisjoint(op.operands):
                found.remove(op.result)
        return found

    def feeds(self, block: Block, path: tuple[tuple[Block, Op], ...]) -> Iterator[Feed]:
        found: dict[tuple[Engine, Op | None], Feed] = {}
        for op in block.ops:
            for inner in op.blocks:
                yield from self.feeds(inner, (*path, (block, op)))
            if isinstance(op, ops.Write) and (engine := self.engine_for(op, block, path)):
                readers = (x for x in block.ops if x is not op and op.buffer in inputs(x))
                key = engine, next(readers) if engine == "tma" else None
                found.setdefault(key, Feed(engine, block, path)).writes.append(op)
        yield from found.values()

    def engine_for(
        self, write: ops.Write, block: Block, path: tuple[tuple[Block, Op], ...]
    ) -> Engine | None:
        load, kind = write.tile.op, write.buffer.shared
        if not isinstance(load, ops.Load) or load.fill or self.uses[load.result] != [write]:
            return None
        if not is_repeatable(load, self.written):
            return None
        if self.has_loader and kind.swizzle and not tma_obstacle(load, self.facts):
            steering = [index.origin for index in load.indices]
            for _, op in path:
                steering += op.operands[:3] if isinstance(op, ops.For) else op.operands
                steering += op.body.yields if isinstance(op, ops.For) and op.unordered else ()
            looping = any(isinstance(op, ops.While) for _, op in path)
            if not looping and self.beyond_loader.isdisjoint(steering):
                return "tma"
        loop = path[-1][1] if path else None
        if not self.target.async_copy or not isinstance(loop, ops.For):
            return None
        if loop.unordered and any(x.axis for x in block.find(ops.For)):
            return None  # The serial loop inside has better use for the memory.
        needed = dependencies(load.operands, block.ops)
        used = {value for op in (*needed, load) for value in op.operands}
        ahead = all(is_repeatable(op, self.written) for op in needed)
        _, width = vector_of(load, self.facts) or ("", 1)
        wide = width * kind.dtype.bytes >= 4
        return "copy" if ahead and wide and used.isdisjoint(loop.carried) else None
