"""Stores and atomic adds that leave through shared memory and TMA, while the warps go on.

After a loop, each warp sends its own rows, which needs no barrier and little shared memory:

    store(%c, …, %tile)            →      copy_out(%c, …, %tile, %staging)

Within a loop, the warps hand the tile to a store role, and do not wait for TMA at all:

    atomic(%dq, …, add, %tile)     →      write(slot(%buffer, acquire(%pipeline)), %tile); commit(…)
                                          copy_out_slot(%dq, …, slot(%buffer, wait(…)), add=true)

A tile that a mask cuts short, other than at the tensor's edge, takes the original way.
"""

from __future__ import annotations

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
from warploom.ir.dtypes import float32, int32
from warploom.ir.rewrite import Uses, rewrite, users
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


def _obstacles(launch: ops.Launch, ranges: ValueRanges) -> dict[Output, str | None]:
    """For each matrix that is stored or added to a tensor, why TMA cannot do that, or None."""
    uses, in_place = users(launch.body), updated_in_place(launch.body)
    found: dict[Output, str | None] = {}
    for accesses in accesses_by_memory(launch.body):
        unordered = len(accesses) == 1 or all(_only_adds(op, uses) for op in accesses)
        for op in (x for x in accesses if isinstance(x, Output) and len(x.tile.axes) == 2):
            if isinstance(op, ops.Atomic) and not _only_adds(op, uses):
                found[op] = "Warploom uses it only for relaxed float32 adds whose results go unused"
            elif not unordered and op not in in_place:
                found[op] = "TMA would keep no order with the other accesses to the same memory"
            else:
                found[op] = _obstacle(op, launch, ranges)
    return found


def _obstacle(store: Output, launch: ops.Launch, ranges: ValueRanges) -> str | None:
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
        for op in launch.body.walk()
        if isinstance(op, ops.For | ops.While) and store in op.body.walk()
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


def tma_stores(launch: ops.Launch, ranges: ValueRanges) -> list[Output]:
    return [op for op, obstacle in _obstacles(launch, ranges).items() if not obstacle]


def staging_bytes(store: Output, warps: int) -> int:
    """Two panels for each warp, so that it can fill one while the other leaves."""
    panel = panel_of(store)
    return 2 * warps * panel.bytes if panel else 0


def use_tma(engines: Engines, spare_bytes: int, context: Context) -> None:
    launch, ranges = engines.launch, engines.ranges
    obstacles = _obstacles(launch, ranges)
    possible = [op for op, obstacle in obstacles.items() if not obstacle]
    by_role: dict[Op, Shared] = {}
    for op in possible:
        if _suits_store_role(op, engines) and (kind := _slot_for(op)) and kind.bytes <= spare_bytes:
            by_role[op], spare_bytes = kind, spare_bytes - kind.bytes
    others = [op for op in possible if op not in by_role and panel_of(op)]
    unsuited = "Warploom uses it only for tensor cores' results of 16 or 32 bits, in 32-byte rows"
    if any(dot.instruction for dot in launch.body.find(ops.Dot)):
        obstacles |= {op: unsuited for op in possible if op not in by_role and op not in others}
    by_warps = {op: _staging(op, launch, spare_bytes // len(others)) for op in others}
    obstacles |= {op: "shared memory is full" for op, kind in by_warps.items() if not kind}
    for op, obstacle in obstacles.items():
        if obstacle:
            topic: Topic = "store" if isinstance(op, ops.Store) else "atomic"
            context.remark(op.location, topic, f"{op.tensor.hint}: not TMA, as {obstacle}")
    prelude = Builder(Block())

    def rule(builder: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Output) or not (kind := by_role.get(op) or by_warps.get(op)):
            return None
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
                builder.emit(ops.CopyOut(op.tensor, op.indices, tile, buffer, add))
        if unmasked:
            builder.emit(ops.If(unmasked, block, Block((), [op])))
        return list(op.results)

    rewrite(launch.body, rule)
    launch.body.ops[:0] = prelude.block.ops


def _slot_for(store: Output) -> Shared | None:
    """Where lanes write 32 bytes of each of eight rows, wider panels would have bank conflicts."""
    kind, panel = tma_buffer(store), panel_of(store)
    if kind and panel and store.tile.dtype.bytes == 4 and _is_upright(store):
        return replace(kind, swizzle=32)
    return kind


def _suits_store_role(store: Output, engines: Engines) -> bool:
    """One role cannot serve several teams, nor follow a dynamic tile scheduler."""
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
    pieces = store.tile.elements // (launch.warps * panel.tile.elements)
    most = min(room // (launch.all_warps * panel.bytes), pieces)
    slots = max((count for count in range(1, most + 1) if pieces % count == 0), default=0)
    return Shared(panel.dtype, panel.axes, panel.swizzle, slots * launch.warps) if slots else None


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
