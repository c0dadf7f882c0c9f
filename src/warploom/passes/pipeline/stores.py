"""Stores and atomic adds that leave through shared memory and TMA, while the warps go on.

After a loop, each warp sends its own rows, which needs no barrier and little shared memory:

    store(%c, …, %tile)            →      copy_out(%c, …, %tile, %staging)

Within a loop, the warps hand the tile to a store role, and do not wait for TMA at all:

    atomic(%dq, …, add, %tile)     →      write(slot(%buffer, acquire(%pipeline)), %tile); commit(…)
                                          copy_out_slot(%dq, …, slot(%buffer, wait(…)), add=true)

A tile that a mask cuts short, other than at the tensor's edge, takes the original way.

Where another phase of the launch touches the tensor, the stores end before the block's signal.
Beside a ring, each phase has its staging buffers only while it runs.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from math import gcd

from warploom.ir import (
    Axis,
    Block,
    Builder,
    Digit,
    Handle,
    Op,
    Shared,
    Tile,
    Value,
    constant_of,
    ops,
)
from warploom.ir.aliasing import may_overlap
from warploom.ir.dtypes import float32, int32
from warploom.ir.rewrite import Uses, blocks_in, rewrite, users
from warploom.passes.analysis.accesses import VECTOR_BYTES, contiguous_axis, tma_obstacle
from warploom.passes.analysis.buffers import take_slot
from warploom.passes.analysis.comparisons import Inequality, conjuncts, inequality
from warploom.passes.analysis.effects import accesses_by_memory, updated_in_place
from warploom.passes.analysis.value_ranges import ValueRanges, divisor_of
from warploom.passes.context import Context, Topic
from warploom.passes.layout.promote_shared import is_replicated, swizzle_for
from warploom.passes.pipeline.engines import Engines, tma_buffer

Output = ops.Store | ops.Atomic

ROWS = 16
"""A warp's rows of an accumulator lie together in bands of this many."""
_FEWEST_AWAITED_REGISTERS = 16
"""A smaller tile that another phase waits for is there sooner by plain stores."""


def _is_upright(store: Output) -> bool:
    """Whether neighbouring lanes hold neighbours in memory."""
    layout = store.tile.layout
    return bool(layout and layout.lanes[0].axis == contiguous_axis(store))


def panel_of(store: Output) -> Shared | None:
    """The piece that a warp sends at once, if the tile lies in its registers as accumulators do."""
    tile, inner = store.tile, contiguous_axis(store)
    if not tile.layout or is_replicated(tile) or not inner or len(tile.axes) != 2:
        return None
    (outer,) = set(tile.sizes) - {inner}
    upright = _is_upright(store)
    across, down = (inner, outer) if upright else (outer, inner)
    if tile.layout.lanes != (Digit(across, 4, 2), Digit(down, 8, 1)):
        return None
    width = min([d.stride for d in tile.layout.warps if d.axis == across] + [tile.sizes[across]])
    height, width = (ROWS, width) if upright else (gcd(width, 4 * ROWS), ROWS)
    swizzle = swizzle_for([Axis(outer, height), Axis(inner, width)], tile.dtype.bytes)
    axes = Axis(outer, height), Axis(inner, swizzle // tile.dtype.bytes)
    return Shared(tile.dtype, axes, swizzle) if swizzle and tile.dtype.bytes in (2, 4) else None


def _conditions(store: Output, ranges: ValueRanges) -> list[Inequality] | None:
    """The parts of a store's mask, if scalars can tell when they hide nothing."""
    if isinstance(store, ops.Store) and store.clipped:
        return []
    forms = [inequality(mask, ranges) for mask in conjuncts(store.mask)]
    return [x for x in forms if x] if all(x and x.is_regular for x in forms) else None


def _only_adds(op: ops.Access, uses: Uses) -> bool:
    adds = isinstance(op, ops.Atomic) and op.function == "add" and op.order == "relaxed"
    return adds and op.tensor.dtype == float32 and not uses[op.result]


def _is_awaited(store: Output, engines: Engines) -> bool:
    """Whether another phase, or another run of its own, may touch what it writes."""
    if not (phase := engines.phases.of(store)):
        return False
    if any(isinstance(op, ops.For | ops.While) for _, op in engines.places[phase][1]):
        return True
    accesses = engines.launch.body.find(ops.Access)
    rivals = (op for op in accesses if may_overlap(op.tensor, store.tensor))
    return any(engines.phases.of(op) is not phase for op in rivals)


def _obstacles(engines: Engines) -> dict[Output, str | None]:
    """For each matrix that is stored or added to a tensor, why TMA cannot do that, or None."""
    launch, phase_of = engines.launch, engines.phases.of
    uses, in_place = users(launch.body), updated_in_place(launch.body)
    found: dict[Output, str | None] = {}
    for accesses in accesses_by_memory(launch.body):
        for op in (x for x in accesses if isinstance(x, Output) and len(x.tile.axes) == 2):
            near = [x for x in accesses if not phase_of(op) or phase_of(x) in (None, phase_of(op))]
            unordered = len(near) == 1 or all(_only_adds(x, uses) for x in near)
            if isinstance(op, ops.Atomic) and not _only_adds(op, uses):
                found[op] = "Warploom uses it only for relaxed float32 adds whose results go unused"
            elif not unordered and op not in in_place:
                found[op] = "TMA would keep no order with the other accesses to the same memory"
            elif op.tile.registers < _FEWEST_AWAITED_REGISTERS and _is_awaited(op, engines):
                found[op] = "another loop waits for it, and so small a tile is there sooner without"
            else:
                found[op] = _obstacle(op, engines)
    return found


def _obstacle(store: Output, engines: Engines) -> str | None:
    ranges = engines.ranges
    if reason := tma_obstacle(store, ranges):
        return reason
    if _conditions(store, ranges) is None:
        return "TMA takes no mask, and no test of scalars tells when this one hides nothing"
    tensor, inner = store.tensor, (contiguous_axis(store), 1)
    dimension = next(d for d, index in enumerate(store.indices) if inner in index.steps)
    if divisor_of(ranges.size_fact(tensor, dimension)) * tensor.dtype.bytes % VECTOR_BYTES:
        return "TMA writes whole pieces of 16 bytes, and a row may end within one"
    overwrites = isinstance(store, ops.Store) and any(
        not (isinstance(op, ops.For) and (op.unordered or _moves_on(store, op)))
        for op in engines.phases.within(store)
        if isinstance(op, ops.For | ops.While)
    )
    return "its loop is not known to store each element only once" if overwrites else None


def _moves_on(store: Output, loop: ops.For) -> bool:
    """Whether each iteration of a loop stores past the elements of the one before."""
    step, sizes = constant_of(loop.step) or 1, store.tile.sizes
    return any(
        origin is loop.counter
        and all(axis == loop.axis or sizes[axis] <= step for axis, _ in steps)
        for origin, steps in store.indices
    )


def tma_stores(engines: Engines) -> list[Output]:
    return [op for op, obstacle in _obstacles(engines).items() if not obstacle]


def staging_bytes(store: Output) -> int:
    """Two panels for each warp, so that it can fill one while the other leaves."""
    panel, layout = panel_of(store), store.tile.layout
    return 2 * layout.warp_count * panel.bytes if panel and layout else 0


def use_tma(engines: Engines, spare_bytes: int | None, context: Context) -> None:
    """Beside a ring there are no `spare_bytes`, and each store has its `staging_bytes`."""
    launch, ranges, has_ring = engines.launch, engines.ranges, spare_bytes is None
    obstacles, spare_bytes = _obstacles(engines), spare_bytes or 0
    possible = [op for op, obstacle in obstacles.items() if not obstacle]
    by_role: dict[Op, Shared] = {}
    for op in possible:
        if _suits_store_role(op, engines) and (kind := _slot_for(op)) and kind.bytes <= spare_bytes:
            by_role[op], spare_bytes = kind, spare_bytes - kind.bytes
    others = [op for op in possible if op not in by_role and panel_of(op)]
    unsuited = "Warploom uses it only for tensor cores' results of 16 or 32 bits, in 32-byte rows"
    if any(dot.instruction for dot in launch.body.find(ops.Dot)):
        obstacles |= {op: unsuited for op in possible if op not in by_role and op not in others}
    share = spare_bytes // max(len(others), 1)
    by_warps = {op: _staging(op, launch, staging_bytes(op) if has_ring else share) for op in others}
    obstacles |= {op: "shared memory is full" for op, kind in by_warps.items() if not kind}
    for op, obstacle in obstacles.items():
        if obstacle:
            topic: Topic = "store" if isinstance(op, ops.Store) else "atomic"
            context.remark(op.location, topic, f"{op.tensor.hint}: not TMA, as {obstacle}")
    preludes = defaultdict[ops.For | None, Builder](lambda: Builder(Block()))
    awaited = {op for op, kind in by_warps.items() if kind and _is_awaited(op, engines)}

    def rule(builder: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Output) or not (kind := by_role.get(op) or by_warps.get(op)):
            return None
        prelude = preludes[engines.phases.of(op) if has_ring else None]
        prelude.location = op.location
        buffer = prelude.value(ops.Allocate(), kind)
        buffer.hint = "staging"
        forms = _conditions(op, ranges) or []
        unmasked = builder.all_of([x for form in forms for x in form.everywhere(builder)])
        with builder.inside(Block() if unmasked else builder.block) as block:
            assert op.value
            tile, add = builder.broadcast(op.value, op.tile), isinstance(op, ops.Atomic)
            if op in by_role:
                _hand_to_store_role(builder, prelude, op, tile, buffer)
            else:
                if op in awaited:
                    builder.emit(ops.Fence("global"))
                builder.emit(ops.CopyOut(op.tensor, op.indices, tile, buffer, add))
        if unmasked:
            builder.emit(ops.If(unmasked, block, Block((), [op])))
        return list(op.results)

    rewrite(launch.body, rule)
    launch.body.ops[:0] = preludes.pop(None, Builder(Block())).block.ops
    for phase in engines.phases.loops:
        is_awaited = phase in map(engines.phases.of, awaited)
        if is_awaited or phase in preludes:
            _enclose(engines, phase, preludes[phase].block.ops, is_awaited)


def _enclose(engines: Engines, phase: ops.For, buffers: list[Op], is_awaited: bool) -> None:
    """End a phase's TMA stores with it, and keep other phases' accesses from its buffers."""
    before, after = Builder(Block((), buffers), phase.location), Builder(Block(), phase.location)
    block, _ = engines.places[phase]
    place = block.ops.index(phase)
    if buffers:
        before.emit(ops.Barrier())
    if is_awaited or not _ends_launch(engines, phase):
        after.emit(ops.Fence("stores"))
        if buffers:
            after.emit(ops.Barrier())
    block.ops[place : place + 1] = [*before.block.ops, phase, *after.block.ops]
    for inner in blocks_in(phase.body) if is_awaited else ():
        for signal in [op for op in inner.ops if isinstance(op, ops.Signal)]:
            inner.ops.insert(inner.ops.index(signal), fence := ops.Fence("stores"))
            fence.location = signal.location


def _ends_launch(engines: Engines, loop: ops.For) -> bool:
    """Whether nothing follows a loop, whose stores then need only read their buffers."""
    block, path = engines.places[loop]
    is_repeated = any(isinstance(op, ops.For | ops.While) for _, op in path)
    return not is_repeated and all(outer.ops[-1] is op for outer, op in (*path, (block, loop)))


def _slot_for(store: Output) -> Shared | None:
    """Where lanes write 32 bytes of each of eight rows, wider panels would have bank conflicts."""
    kind, panel = tma_buffer(store), panel_of(store)
    if kind and panel and store.tile.dtype.bytes == 4 and _is_upright(store):
        return replace(kind, swizzle=32)
    return kind


def _suits_store_role(store: Output, engines: Engines) -> bool:
    """One role cannot serve several teams, follow a dynamic tile scheduler, or signal."""
    if _is_awaited(store, engines):
        return False
    loops = [op for _, op in engines.places[store][1] if isinstance(op, ops.For)]
    if all(loop.unordered for loop in loops) or engines.launch.teams > 1:
        return False
    if any(loop.tile_counter for loop in engines.launch.body.find(ops.For)):
        return False
    terms = [term for form in _conditions(store, engines.ranges) or [] for term in form.terms]
    return engines.another_role_can_follow(store, terms)


def _staging(store: Output, launch: ops.Launch, room: int) -> Shared | None:
    """A buffer with as many panels for each warp as fit, and as divide the warp's share."""
    panel = panel_of(store)
    assert panel
    assert store.tile.layout
    warps = store.tile.layout.warp_count
    pieces = store.tile.elements // (warps * panel.tile.elements)
    most = min(room // (launch.teams * warps * panel.bytes), pieces)
    slots = max((count for count in range(1, most + 1) if pieces % count == 0), default=0)
    return Shared(panel.dtype, panel.axes, panel.swizzle, slots * warps) if slots else None


def _hand_to_store_role(
    builder: Builder, prelude: Builder, store: Output, tile: Value, buffer: Value
) -> None:
    pipeline = prelude.value(ops.Pipeline("store", 1), Handle("pipeline"))
    pipeline.hint = "outgoing"
    slot = take_slot(builder, buffer, builder.value(ops.Acquire(pipeline), Tile(int32)))
    builder.emit(ops.Write(slot, tile))
    builder.emit(ops.Commit(pipeline))
    slot = take_slot(builder, buffer, builder.value(ops.Wait(pipeline), Tile(int32)))
    builder.emit(ops.CopyOutSlot(store.tensor, store.indices, slot, isinstance(store, ops.Atomic)))
    builder.emit(ops.Release(pipeline))
