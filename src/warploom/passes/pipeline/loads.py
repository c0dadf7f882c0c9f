"""Turns a group of loads into the producer's and the consumer's side of a pipeline.

    %a = load(…)                        %n = acquire(%pipeline)
    write(%buffer, %a)                  copy_in(…, slot(%buffers, %n)); commit(%pipeline)
    %c = dot(%buffer, …)         →      %n = wait(%pipeline)
                                        %c = dot(slot(%buffers, %n), …); release(%pipeline)

Both sides stand in the same iteration here. Later the producer of a TMA pipeline goes to the load
role, and that of a `cp.async` pipeline to an early stage.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from warploom.ir import Block, Builder, Effect, Op, Shared, Tile, Value, ops
from warploom.ir.dtypes import bool_, int32
from warploom.ir.rewrite import (
    blocks_in,
    dependencies,
    inputs,
    rewrite,
    substitute,
    written_tensors,
)
from warploom.passes.analysis.accesses import vector_of
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.buffers import take_slot
from warploom.passes.analysis.comparisons import conjuncts, inequality
from warploom.passes.analysis.dots import is_wgmma, scale_loads
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.pipeline.engines import Engines, tma_buffer, why_no_buffer
from warploom.passes.pipeline.gathers import copy_rows
from warploom.passes.pipeline.groups import LoadGroup, Plan
from warploom.passes.pipeline.im2col import copy_pixels
from warploom.passes.pipeline.runs import copy_runs

SMALL_VECTOR_REGISTERS = 4
"""A load of no more than this comes an iteration early, straight into registers."""
MOST_VECTORS = 32
_LONG_VECTOR_REGISTERS = 32
_MOST_REGISTERS_WITH_RESULTS = 160
_MOST_EARLY_REGISTERS = 32


def stage_register_loads(
    launch: ops.Launch, plan: Plan, ranges: ValueRanges, context: Context
) -> tuple[set[ops.Load], dict[ops.Load, str]]:
    """Send larger loads through shared memory: a bias for attention's scores, a gemm's residual.

    Loaded straight into registers, they would keep the warps waiting for global memory.
    It gives the loads that it sent, and why it left the others.
    """
    loops = {group.block for group in plan.groups if group.engine == "tma" and group.repeats}
    scales = scale_loads(launch.body)
    loops = {x for x in loops if any(is_wgmma(op) or op in scales for op in x.ops)}
    if not loops:
        return set(), {}
    engines = Engines(launch, ranges, context.target)
    buffers: dict[Op, Shared] = {}
    unstaged: dict[ops.Load, str] = {}

    def stage(candidates: Iterable[Op], room: int) -> None:
        for load in (op for op in candidates if isinstance(op, ops.Load) and op.tile.axes):
            is_small = load.tile.registers <= SMALL_VECTOR_REGISTERS
            if (is_small and load not in scales) or engines.write_of(load):
                continue
            reason, kind = engines.why_not_loader(load), tma_buffer(load)
            if not reason and kind and kind.bytes <= room:
                buffers[load], room = kind, room - kind.bytes
                text = "loaded ahead with the dots' operands, and then read into registers"
                context.remark(load.location, "load", f"{load.tensor.hint}: {text}")
            elif not is_small:
                unstaged[load] = reason or (
                    "shared memory is full" if kind else why_no_buffer(load)
                )

    blocks = list(blocks_in(launch.body))
    stage((op for block in blocks if block in loops for op in block.ops), plan.room_in_each_slot)
    if not buffers:
        stage(_epilogue_matrices(engines, loops), plan.room_for_tiles)
    staged, summed = set(), _summed_axes(launch)

    def rule(builder: Builder, op: Op) -> Value | None:
        if not isinstance(op, ops.Load) or op not in buffers:
            return None
        staged.add(load := replace(op, clipped=True))
        tile, buffer = builder.value(load, op.tile), builder.value(ops.Allocate(), buffers[op])
        buffer.hint = f"{op.tensor.hint}_shared"
        builder.emit(ops.Write(buffer, tile))
        tile = builder.value(ops.Read(buffer), op.tile)
        masks = [] if op.clipped else conjuncts(op.mask)
        mask = builder.all_of(mask for mask in masks if not summed.isdisjoint(mask.tile.sizes))
        return builder.select(mask, tile, 0) if mask else tile

    if buffers:
        rewrite(launch.body, rule)
    return staged, unstaged


def _epilogue_matrices(engines: Engines, loops: set[Block]) -> Iterator[ops.Load]:
    """The matrices and long vectors that a tile loads once, after one of some loops."""
    for load in engines.launch.body.find(ops.Load):
        block, _ = engines.places[load]
        once = all(isinstance(op, ops.For) and op.unordered for op in engines.phases.within(load))
        earlier = (inner for op in block.ops[: block.ops.index(load)] for inner in op.blocks)
        is_large = len(load.tile.axes) == 2 or load.tile.registers > _LONG_VECTOR_REGISTERS
        if once and is_large and not loops.isdisjoint(earlier):
            yield load


def _summed_axes(launch: ops.Launch) -> set[str]:
    """Along these, a loaded tile must be 0 where its positions do not exist. TMA takes no mask."""
    return {op.axis for op in launch.body.walk() if isinstance(op, ops.Dot | ops.Reduce)}


def connect(launch: ops.Launch, group: LoadGroup, ranges: ValueRanges, lanes: int) -> None:
    if group.engine == "tma":
        _connect_to_load_role(launch, group, ranges, lanes)
    else:
        _connect_by_cp_async(group, ranges)


def _connect_to_load_role(
    launch: ops.Launch, group: LoadGroup, ranges: ValueRanges, lanes: int
) -> None:
    loads = group.loads
    multicast = {
        load
        for load, write in zip(loads, group.writes, strict=True)
        if _can_multicast(launch, write) and load not in group.gathered | group.runs | group.windows
    }
    prelude, builder = (Builder(Block(), loads[0].location) for _ in range(2))
    pipeline, buffers = group.declare(prelude, bool(multicast))

    def fill(by_rows: Collection[ops.Load]) -> None:
        pairs = sorted(zip(loads, buffers, strict=True), key=lambda pair: pair[0] in by_rows)
        if group.ring and group.dependent:
            start([pair for pair in pairs if pair[0] not in group.dependent], by_rows, False)
            start([pair for pair in pairs if pair[0] in group.dependent], by_rows, True)
        else:
            start(pairs, by_rows, bool(group.dependent))

    def start(
        pairs: list[tuple[ops.Load, Value]], by_rows: Collection[ops.Load], waits: bool
    ) -> None:
        size = sum(buffer.shared.filled_bytes for load, buffer in pairs if load not in by_rows)
        number = builder.value(ops.Acquire(pipeline, size, waits), Tile(int32))
        for load, buffer in pairs:
            builder.location = load.location
            slot = take_slot(builder, buffer, number)
            if load in by_rows:
                copy_rows(builder, load, slot, pipeline, group.gathered[load], lanes)
            elif load in group.windows:
                copy_pixels(builder, load, slot, pipeline, group.windows[load])
            elif load in group.runs:
                copy_runs(builder, load, slot, pipeline, group.runs[load])
            else:
                copy = ops.CopyIn(load.tensor, load.indices, slot, pipeline, trimmed=load.trimmed)
                builder.emit(replace(copy, multicast=load in multicast))
        builder.emit(ops.Commit(pipeline, waits))

    prelude.block.ops += [op for window in group.windows.values() for op in window.recipe.ops]
    if condition := prelude.all_of(window.condition for window in group.windows.values()):
        with builder.inside(Block()) as then:
            fill(group.gathered.keys() - group.windows.keys())
        with builder.inside(Block()) as otherwise:
            fill(group.gathered)
        builder.emit(ops.If(condition, then, otherwise))
    else:
        fill(group.gathered)

    slots = _wait(builder, pipeline, buffers)
    summed = _summed_axes(launch)
    for load, slot in zip(loads, slots, strict=True):
        if load in group.windows or load not in group.gathered:
            _clear_overhang(builder, load, slot, ranges, summed)
    _redirect_readers(group, pipeline, builder.block.ops, slots)
    launch.body.ops[:0] = prelude.block.ops


def _connect_by_cp_async(group: LoadGroup, ranges: ValueRanges) -> None:
    """The wait comes first, since its barrier is what frees the slot that is filled next."""
    outer, loop = group.path[-1]
    prelude, builder = (Builder(Block(), group.loads[0].location) for _ in range(2))
    pipeline, buffers = group.declare(prelude)
    slots = _wait(builder, pipeline, buffers)
    number = builder.value(ops.Acquire(pipeline), Tile(int32))
    for load, buffer in zip(group.loads, buffers, strict=True):
        builder.location = load.location
        mask = builder.broadcast(load.mask or builder.constant(True, bool_), load.tile)
        slot, vector = take_slot(builder, buffer, number), vector_of(load, ranges)
        builder.emit(ops.CopyIn(load.tensor, load.indices, slot, pipeline, mask, vector=vector))
    builder.emit(ops.Commit(pipeline))
    _redirect_readers(group, pipeline, builder.block.ops, slots)

    drain, place = ops.Drain(pipeline), outer.ops.index(loop)
    drain.location = loop.location
    outer.ops[place : place + 1] = [*prelude.block.ops, loop, drain]


def _wait(builder: Builder, pipeline: Value, buffers: list[Value]) -> list[Value]:
    number = builder.value(ops.Wait(pipeline), Tile(int32))
    return [take_slot(builder, buffer, number) for buffer in buffers]


def _redirect_readers(
    group: LoadGroup, pipeline: Value, opening: list[Op], slots: list[Value]
) -> None:
    """Let the readers of a group's buffers use `slots`, between `opening` and a release."""
    first, last = group.remove_writes()
    body, release = group.block.ops, ops.Release(pipeline)
    release.location = body[last - 1].location
    # A later load's address may be computed after the first buffer's first use.
    addresses = dependencies([x for op in opening for x in inputs(op)], body[first:])
    ordered = [*body[:first], *addresses, *opening, *body[first:last], release, *body[last:]]
    group.block.ops = [*dict.fromkeys(ordered)]
    substitute(group.block, {w.buffer: slot for w, slot in zip(group.writes, slots, strict=True)})


def _can_multicast(launch: ops.Launch, write: ops.Write) -> bool:
    """Whether each block of a cluster can fetch some of a tile's rows for them all."""
    load, buffer = write.tile.op, write.buffer.shared
    common = isinstance(load, ops.Load) and load.common
    return common and bool(buffer.swizzle) and buffer.axes[0].size % (8 * launch.cluster) == 0


def _clear_overhang(
    builder: Builder, load: ops.Load, slot: Value, ranges: ValueRanges, summed: set[str]
) -> None:
    """Zero the positions that do not exist but lie inside the tensor, which TMA has fetched."""
    if load.clipped:
        return
    dimensions = {index.steps[0][0]: d for d, index in enumerate(load.indices) if index.steps}
    for mask in conjuncts(load.mask):
        form = inequality(mask, ranges)
        sum_ = form.shortfall if form else None
        if not sum_ or list(sum_.steps.values()) != [1] or not isinstance(mask.op, ops.Apply):
            continue
        (axis,), limit = sum_.steps, mask.op.arguments[1]
        if axis.name not in summed:
            continue
        live, ends_in_tensor = Affine() - sum_.origin, None
        if (dimension := dimensions.get(axis.name)) is not None:  # Or else it is gathered.
            end = ranges.affine(load.indices[dimension].origin) + live
            sizes = (x for x in (limit, *end.terms) if ranges.is_size(x, load.tensor, dimension))
            if any(end == ranges.affine(size) for size in sizes):
                continue
            size = ranges.size(builder, load.tensor, dimension)
            ends_in_tensor = builder.less(end.build(builder), size)
        ends_in_tile = builder.less(live.build(builder), axis.size)
        with builder.when(builder.all_of([ends_in_tile, ends_in_tensor]) or ends_in_tile):
            zeros = builder.broadcast(builder.constant(0, load.tile.dtype), load.tile)
            builder.emit(ops.Write(slot, zeros, builder.apply("not", mask)))
            builder.emit(ops.Fence("proxy"))
            builder.emit(ops.Barrier())


def hoist_epilogue_loads(launch: ops.Launch, body: Block) -> None:
    """Start a vector that is needed after a loop of dots, such as a bias, before that loop.

    In a cooperative launch, where other loops wait for each epilogue, a small matrix starts too.
    """
    if launch.warps > 8 or not all(map(is_wgmma, body.find(ops.Dot))):
        return  # There are no registers to spare.
    written = written_tensors(launch.body)
    for block in list(blocks_in(body)):
        for loop in [op for op in block.ops if isinstance(op, ops.For) and op.axis]:
            if any(isinstance(op, ops.Dot) for op in loop.body.ops):
                _hoist_before(loop, block, written)
                if launch.cooperative:
                    _hoist_small_matrices(loop, block)


def _hoist_small_matrices(loop: ops.For, block: Block) -> None:
    """The tile may go on to write what it loads, as `x += …` does."""
    place, spare = block.ops.index(loop), _MOST_EARLY_REGISTERS
    if any(dot.result.tile.registers > _MOST_EARLY_REGISTERS for dot in loop.body.find(ops.Dot)):
        return
    for op in block.ops[place:]:
        if any(isinstance(x, ops.WaitFor) or Effect.WRITE in x.effects for x in op.walk()):
            return
        if isinstance(op, ops.Load) and op.tile.axes and op.tile.registers <= spare:
            moved = dependencies(op.results, block.ops[place:])
            if all(is_repeatable(x, set()) for x in moved):
                block.ops[place:] = dict.fromkeys(moved + block.ops[place:])
                place, spare = place + len(moved), spare - op.tile.registers


def _hoist_before(loop: ops.For, block: Block, written: set[Value]) -> None:
    results = sum(dot.result.tile.registers for dot in loop.body.find(ops.Dot))
    spare, later = _MOST_REGISTERS_WITH_RESULTS - results, block.ops[block.ops.index(loop) :]
    vectors = [op for op in later if isinstance(op, ops.Load) and len(op.tile.axes) == 1]
    for load in vectors[:MOST_VECTORS]:
        place = block.ops.index(loop)
        moved = dependencies(load.results, block.ops[place:])
        if all(is_repeatable(op, written) for op in moved) and load.tile.registers <= spare:
            spare -= load.tile.registers
            block.ops[place:] = dict.fromkeys(moved + block.ops[place:])
