"""Rewrites each launch as what one thread does with its own registers.

    %x = load(%t, [%i + i], vector=[i, 4]) : f32[i:1024] lanes(i:32*4) warps(i:4*256)
        →
    %offset = add(%base, iota(pattern=[[2, 128]])) : i64[i:2]
    %x = load_global(%t, %offset, vector=[i, 4]) : f32[i:8]

Tiles keep their axes, shrunk to the thread's share, so element-wise ops stay as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property

from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.ops.probes import Track
from warploom.ir.rewrite import rewrite
from warploom.passes.analysis.buffers import pipeline_of
from warploom.passes.analysis.register_budget import GROUP_WARPS, loader_warps
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.lower import (
    collectives,
    counters,
    global_memory,
    grid,
    products,
    random_bits,
    realigned,
    registers,
    roles,
    row_copies,
    shared_memory,
    shuffles,
    sort,
    take,
    tma,
)
from warploom.passes.lower.look_ahead import look_ahead
from warploom.passes.lower.masks import narrowed
from warploom.passes.lower.packed_rows import packed_rows
from warploom.passes.lower.phase_indices import is_phase, own_indices
from warploom.passes.lower.ping_pong import PingPong
from warploom.passes.lower.pipelines import (
    CopyPipeline,
    GatherPipeline,
    StorePipeline,
    TmaPipeline,
)
from warploom.passes.lower.ring import Pages, RingPipeline
from warploom.passes.lower.threads import Threads, held
from warploom.passes.simplify.cse import tidy
from warploom.passes.simplify.hoist import hoist_to_host

_Loaded = TmaPipeline | RingPipeline
_PIPELINES: dict[str, type[CopyPipeline | StorePipeline | TmaPipeline]] = {
    "copy": CopyPipeline,
    "store": StorePipeline,
    "tma": TmaPipeline,
}


def lower_to_threads(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)

    def rule(host: Builder, op: Op) -> None:
        if not isinstance(op, ops.Launch):
            return
        b = Threads(op, ranges, context.target)
        if op.spread:
            op.grid = host.mul(op.grid, op.spread[1])
            b.lowered |= {x: b.quotient(x, op.spread[1]) for x in op.body.arguments}
        lowering = _Lowering(b)
        look_ahead(b)
        if not b.has_roles:
            b.follow_previous_kernel()
        lowering.block(op.body)
        others = sum(role.kind != "compute" for role in op.body.find(ops.Role))
        op.body, op.stages, op.early = b.block, 0, b.starts_early
        if op.spread:
            op.cluster, op.spread = op.spread[1], None
        if b.has_roles:
            # Roles that trade registers share out all of a multiprocessor's.
            op.resident = 1 if op.all_warps > GROUP_WARPS else op.resident or 1
            loaders = loader_warps(op.all_warps, bool(b.role_warps))
            op.warps, op.teams = op.all_warps + max(loaders, others), 1

    rewrite(program.body, rule)
    program.level = "threads"
    hoist_to_host(program)
    tidy(program)


class _Lowering:
    def __init__(self, builder: Threads) -> None:
        self.builder = builder
        self.pipelines: dict[Value, CopyPipeline | StorePipeline | _Loaded] = {}
        self.pages: Pages | None = None
        self.unfinished: dict[Value, Callable[[], Value]] = {}
        self.departures = counters.Departures(builder)
        self.rounds = collectives.open_cluster(builder) if builder.launch.spread else {}

    @cached_property
    def ping_pong(self) -> PingPong:
        """It is made at the first `ping_pong` op, when all the pipelines exist."""
        return PingPong(
            self.builder, (x for x in self.pipelines.values() if isinstance(x, TmaPipeline))
        )

    def block(self, block: Block) -> tuple[Value, ...]:
        b = self.builder
        loads = realigned.Loads(b)
        for op in block.ops:
            loads.finish_before(op)
            b.location = op.location
            if isinstance(op, ops.Load) and op.realigned:
                loads.start(op)
                continue
            outcome = self.on_pipelines(op) if "pipeline" in op.field_names else self.op(op)
            values = [outcome] if isinstance(outcome, Value) else outcome or ()
            for result, value in zip(op.results, values, strict=False):
                b.lowered[result] = b.named(result.hint, value)
        loads.finish_before(None)
        self.departures.at_end_of(block)
        return tuple(map(b.get, block.yields))

    def op(self, op: Op) -> Value | Sequence[Value] | None:
        b = self.builder
        match op:
            case ops.Iota():
                tile = op.result.tile
                origin = b.cast(b.origin(tile.layout, tile.axes[0].name), tile.dtype)
                return b.add(origin, b.offsets(tile, tile.axes[0].name, tile.dtype))
            case ops.Apply("philox") if bits := random_bits.shared_blocks(b, op):
                return bits
            case ops.Apply():
                arguments = map(b.get, op.arguments)
                return narrowed(b, op) or b.apply(op.function, *arguments, dtype=op.result.dtype)
            case ops.Convert():
                return shuffles.double_runs(b, op)
            case ops.Repeat():
                return registers.repeated(b, b.get(op.tile), op)
            case ops.Window():
                return registers.windowed(b, b.get(op.tile), op)
            case ops.Extract():
                return registers.along(b, b.get(op.tile), op.axis, op.position)
            case ops.Stack():
                return registers.stacked(b, [b.get(tile) for tile in op.tiles], op.axis)
            case ops.Update():
                shared_memory.update(b, op)
            case ops.Load() | ops.Store() if rows := packed_rows(b, op):
                return rows.access()
            case ops.Load():
                return global_memory.load(b, op)
            case ops.Store(realigned=True):
                realigned.store(b, op)
            case ops.Store():
                global_memory.store(b, op)
            case ops.Poll():
                return grid.poll(b, op)
            case ops.Atomic():
                return global_memory.atomic(b, op)
            case ops.GridBarrier():
                grid.barrier(b, op)
            case ops.Signal():
                counters.signal(b, op)
            case ops.WaitFor():
                counters.wait_for(b, op)
                self.departures.after(op)
            case ops.ClaimTile():
                return grid.claim_tile(b, op)
            case ops.Reduce():
                return collectives.reduce(b, op, self.rounds.get(op))
            case ops.Scan():
                return collectives.scan(b, op)
            case ops.Sort():
                return sort.sort(b, op)
            case ops.Take():
                return take.take(b, op)
            case ops.ScaledDot():
                self.unfinished[op.result] = products.scaled_dot(b, op)
                return None if op.asynchronous else self.unfinished.pop(op.result)()
            case ops.Await(tiles=(tile,)) if tile in self.unfinished:
                return self.unfinished.pop(tile)()
            case ops.For() if b.target.runs_ptx:
                return products.after_loop(b, op, self.unchanged(op))
            case ops.Dot():
                return products.dot(b, op)
            case ops.Allocate():
                return b.address_of(op)
            case ops.Slot():
                ring = owner.ring if (owner := pipeline_of(op.result)) else None
                stride = ring.page_bytes if ring else op.buffer.shared.slot_bytes
                return b.add(b.get(op.buffer), b.mul(b.get(op.number), stride))
            case ops.View():
                corner = {op.buffer.shared.axes[-1].name: b.number(op.start)}
                return b.add(b.get(op.buffer), shared_memory.linear(b, op.buffer.shared, corner))
            case ops.Read():
                return shared_memory.read(b, shared_memory.buffer(b, op.buffer), op.result.tile)
            case ops.Write():
                shared_memory.write_tile(b, op)
            case ops.CopyOut():
                tma.copy_out(b, op)
            case ops.StoreRows():
                row_copies.store_rows(b, op)
            case ops.CopyOutSlot():
                tma.copy_out_slot(b, op)
            case ops.Pipeline() if op.ring:
                self.pages = self.pages or Pages(b, op)
                self.pipelines[op.result] = RingPipeline(self.pages, op)
            case ops.Fence("stores"):
                b.emit(ops.WaitGroup("bulk", 0, written=True))
            case ops.Pipeline():
                kind = GatherPipeline if op.gathers else _PIPELINES[op.engine]
                self.pipelines[op.result] = kind(b, op)
            case ops.Roles():
                roles.roles(b, op, self.block)
            case ops.If() if op.warps:
                roles.some_warps(b, op, self.block)
            case ops.If() if is_phase(op, self.builder.launch) and not b.alone:
                with b.when(b.get(op.condition)), own_indices(b):
                    self.block(op.then)
            case ops.PingPong():
                self.ping_pong.step(op)
            case ops.NextTeam():
                self.ping_pong.next_team(op, self.block)
            case ops.Barrier(scope="block"):
                b.block_barrier()
            case Track():
                b.emit(Track(op.role, op.teams, b.owner(None), b.team))
            case _:
                return self.unchanged(op)
        return None

    def on_pipelines(self, op: Op) -> Value | None:
        b = self.builder
        match op:
            case ops.Acquire(dependent=True) if isinstance(
                joint := self.pipelines[op.pipeline], RingPipeline
            ):
                return joint.follow(op.bytes)
            case ops.Acquire():
                return self.pipelines[op.pipeline].acquire(op.bytes)
            case ops.Wait():
                return self.pipelines[op.pipeline].wait()
            case ops.Oldest() if isinstance(pipeline := self.pipelines[op.pipeline], _Loaded):
                return pipeline.oldest()
            case ops.Commit():
                self.pipelines[op.pipeline].commit()
            case ops.Release():
                self.pipelines[op.pipeline].release(op.when and b.get(op.when))
            case ops.Drain():
                self.pipelines[op.pipeline].drain()
            case ops.CopyIn() if isinstance(pipeline := self.pipelines[op.pipeline], _Loaded):
                with b.tma_thread():
                    tma.copy_in(b, op, pipeline.filling)
            case ops.CopyPixels() if isinstance(pipeline := self.pipelines[op.pipeline], _Loaded):
                tma.copy_pixels(b, op, pipeline.filling)
            case ops.CopyRows():
                row_copies.copy_rows(b, op)
            case ops.CopyIn():
                global_memory.copy_async(b, op)
        return None

    def unchanged(self, op: Op) -> tuple[Value, ...]:
        """The same op on the thread's share of its tiles."""
        b, twin = self.builder, copy(op)
        twin.map_operands(b.get)
        for name, block in zip(op.block_names, op.blocks, strict=True):
            arguments = tuple(Value(held(value.tile), value.hint) for value in block.arguments)
            b.lowered |= zip(block.arguments, arguments, strict=True)
            with b.inside(Block(arguments)) as body:
                body.yields = self.block(block)
            setattr(twin, name, body)
        b.location = op.location
        return b.emit(twin, *(held(value.tile) for value in op.results))
