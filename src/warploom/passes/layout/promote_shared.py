"""Routes through shared memory whatever has to pass between threads.

    %b = load(…)                        %b = load(…)
    %c = dot(%a, %b, k)          →      %buffer = allocate() : shared(bf16[k:64, n:256])
    %t = convert(%b)                    write(%buffer, %b)
                                        %c = dot(%a, %buffer, k)
                                        %t = read(%buffer)

A tile is written once, where it is made, for all who read it. Reductions, scans and atomics that
involve several warps get scratch space.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from math import gcd, prod

from warploom.ir import Axis, Block, Builder, DType, Op, Program, Shared, Tile, Value, ops
from warploom.ir.dtypes import float64, int32, int64
from warploom.ir.rewrite import blocks_in, rewrite, users, written_tensors
from warploom.passes.analysis.accesses import (
    PANEL_BYTES,
    TMA_ALIGNMENT,
    contiguous_axis,
    nearest_axis,
    start_within,
    suits_cp_async,
    vector_of,
)
from warploom.passes.analysis.comparisons import conjuncts
from warploom.passes.analysis.dots import is_wgmma, loads_behind
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.analysis.prefetchable import streaming_loads
from warploom.passes.analysis.reordering import scratch_for
from warploom.passes.analysis.streams import piece_of
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.layout.anchors import doubled_run, layout_for_b
from warploom.passes.layout.patches import apply_patches
from warploom.passes.simplify.cse import drop_unused, tidy
from warploom.targets import Target

PARTS = "_part"
"""The axis of a scratch buffer along which the warps' partial results lie."""


def promote_shared(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)
    for launch in program.body.find(ops.Launch):
        if any(load.streamed for load in launch.body.find(ops.Load)):
            rewrite(launch.body, partial(_stage_stream, ranges))
        elif context.target.async_copy and not launch.body.find(ops.Dot):
            _stage(launch, {*_rows(launch, ranges), *_walks(launch, ranges)})
        _promote(launch, context.target)
        apply_patches(launch.body)
    tidy(program)


def _rows(launch: ops.Launch, ranges: ValueRanges) -> Iterator[ops.Load]:
    """What a persistent block reduces or scans, tile after tile."""
    if not launch.persistent:
        return
    collectives = (op for op in launch.body.walk() if isinstance(op, ops.Collective))
    reduced = set(loads_behind(tile for op in collectives for tile in op.tiles))
    for loop in launch.body.find(ops.For):
        if loop.unordered and not loop.tile_counter:
            loads = reduced.intersection(loop.body.ops)
            yield from (
                x for x in loads if is_repeatable(x, ranges.written) and vector_of(x, ranges)
            )


def _walks(launch: ops.Launch, ranges: ValueRanges) -> Iterator[ops.Load]:
    """What the loops within a tile load, if the schedule gives them stages."""
    extracted = (op.tile.op for op in launch.body.find(ops.Extract))
    strips = {op.tile for op in extracted if isinstance(op, ops.Convert)}  # These have buffers.
    for loop in launch.body.find(ops.For) if launch.stages > 1 else ():
        loads = streaming_loads(loop, ranges.written)
        yield from (x for x in loads if x.result not in strips and suits_cp_async(x, ranges))


def _stage(launch: ops.Launch, loads: set[ops.Load]) -> None:
    """Send some loads through buffers, so that they can start ahead."""

    def rule(builder: Builder, op: Op) -> Value | None:
        if not isinstance(op, ops.Load) or op not in loads:
            return None
        return builder.value(ops.Convert(builder.value(replace(op), op.tile)), op.tile)

    rewrite(launch.body, rule)


def _stage_stream(ranges: ValueRanges, builder: Builder, op: Op) -> Value | None:
    """Send a stream through a buffer that lies as it does, or in panels if its rows cannot be cut.

    TMA takes no mask, and needs none for rows that do not exist or for what lies beyond the tensor.
    """
    if not isinstance(op, ops.Load) or not op.streamed or not (along := contiguous_axis(op)):
        return None
    axes = sorted(op.tile.axes, key=lambda axis: axis.name == along)
    tile = builder.value(replace(op, clipped=True), op.tile)
    kind = Shared(op.tile.dtype, tuple(axes), align=TMA_ALIGNMENT)
    is_plain = len(axes) == 1 or piece_of(op, axes[-1].size, ranges)
    buffer = builder.value(ops.Allocate(), kind if is_plain else _buffer_for(op.result))
    buffer.hint = f"{op.tensor.hint}_shared"
    builder.emit(ops.Write(buffer, tile))
    tile = builder.value(ops.Read(buffer), op.tile)
    mask = builder.all_of(x for x in conjuncts(op.mask) if along in x.tile.sizes)
    return builder.select(mask, tile, 0) if mask and not op.clipped else tile


def _promote(launch: ops.Launch, target: Target) -> None:
    body, dots = launch.body, launch.body.find(ops.Dot)
    in_shared = {dot for dot in dots if not dot.instruction or isinstance(dot.a.op, ops.Load)}
    for dot in filter(is_wgmma, dots):
        # wgmma can read a tile from the buffer through which it would change its layout.
        if isinstance(convert := dot.a.op, ops.Convert) and _wgmma_can_read(convert.tile):
            dot.a = convert.tile
            in_shared.add(dot)
    drop_unused(body)
    fragments = {dot for dot in dots if dot.b.tile.layout == layout_for_b(dot, target)}
    wanted = {dot.b for dot in dots if dot not in fragments} | {dot.a for dot in in_shared}
    wanted |= {op.tile for op in body.find(ops.Convert) if isinstance(op.tile.op, ops.Load)}
    pieces = _pieces(body, wanted)
    wanted -= set(pieces)
    buffers: dict[Value, Value] = {}
    for block in blocks_in(body):
        builder, old = Builder(block, launch.location), block.ops
        block.ops = []
        buffers |= {x: _stored(builder, x) for x in block.arguments if x in wanted}
        for op in old:
            block.ops.append(op)
            builder.location = op.location
            buffers |= {x: _stored(builder, x) for x in op.results if x in wanted}
    for dot in dots:
        _narrow_panels(dot, [buffers[x] for x in (dot.a, dot.b) if x in buffers])
    uses = users(body)

    def operand(builder: Builder, tile: Value) -> Value:
        if tile not in pieces:
            return buffers[tile]
        whole, start = pieces[tile]
        kind = replace(_buffer_for(tile), swizzle=buffers[whole].shared.swizzle)
        return builder.value(ops.View(buffers[whole], start), kind)

    def rule(builder: Builder, op: Op) -> Value | None:
        match op:
            case ops.Dot():
                op.a = operand(builder, op.a) if op in in_shared else op.a
                op.b = op.b if op in fragments else operand(builder, op.b)
            case ops.Convert() if op.tile in buffers or not doubled_run(
                op.tile.tile, op.result.tile
            ):
                buffer = buffers.get(op.tile) or _stored(builder, op.tile, _unstacked_axis(op))
                read = builder.value(ops.Read(buffer), op.result.type)
                if op.result in buffers:
                    buffers[read] = buffers[op.result]
                return read
            case ops.Reduce() | ops.Scan():
                if (parts := _parts(op)) > 1:
                    kinds = [_buffer_for_parts(x.tile, op.axis, parts) for x in op.tiles]
                    if isinstance(op, ops.Reduce) and launch.spread and op.axis == launch.spread[0]:
                        kinds = [replace(x, dtype=_word(x.dtype), slots=2) for x in kinds]
                        op.mbarriers = _scratch(builder, Shared(int64, (), slots=2))
                    op.scratch = tuple(_scratch(builder, kind) for kind in kinds)
            case ops.Sort() | ops.Take() if room := scratch_for(op, target):
                op.scratch = _scratch(builder, room)
            case ops.Poll():
                pass
            case ops.Atomic() if uses[op.result] and is_replicated(op.tile):
                op.scratch = _scratch(builder, Shared(op.tile.dtype, op.tile.axes))
        return None

    rewrite(body, rule)


def _narrow_panels(dot: ops.Dot, buffers: list[Value]) -> None:
    """Spare the operands of a float64 matrix instruction bank conflicts.

    Lanes that read pairs along a buffer's rows take 64 bytes from each of two rows at a time, which
    share banks in wider panels. Lanes with a gap need such panels in either order.
    """
    for buffer in buffers if dot.instruction and dot.a.dtype == float64 else ():
        if (kind := buffer.shared).axes[-1].name == dot.axis or dot.depth_gap:
            buffer.type = replace(kind, swizzle=min(kind.swizzle, PANEL_BYTES // 2))


def _pieces(body: Block, buffered: set[Value]) -> dict[Value, tuple[Value, int]]:
    """The operands that lie within an earlier one's buffer, each with that one and its start there.

    The values of multi-head latent attention, for one, are the first columns of its keys.
    """
    uses, written, found = users(body), written_tensors(body), {}
    for block in blocks_in(body):
        loads = [op for op in block.ops if isinstance(op, ops.Load) and op.result in buffered]
        loads = [x for x in loads if is_repeatable(x, written) and _has_whole_rows(x)]
        for whole, part in combinations(loads, 2):
            start = start_within(part, whole, whole.tile.sizes | part.tile.sizes)
            multiplied = all(isinstance(user, ops.Dot) for user in uses[part.result])
            if start is None or not multiplied or whole.result in found:
                continue
            kind, width = _buffer_for(whole.result), _buffer_for(part.result).axes[-1].size
            if kind.swizzle and gcd(start, width) * kind.dtype.bytes % kind.swizzle == 0:
                found[part.result] = whole.result, start
    return found


def _has_whole_rows(load: ops.Load) -> bool:
    """Whether a load reads each row of its tile in full, or not at all."""
    masked = load.mask and contiguous_axis(load) in load.mask.tile.sizes
    return not (masked or load.conditional or load.fill or load.patch)


def _buffer_for_parts(tile: Tile, axis: str, parts: int) -> Shared:
    """Neighbouring lanes get neighbouring banks: a result's parts, or else neighbouring results."""
    assert tile.layout
    inner = tile.layout.lanes[0].axis
    axes = [*(kept for kept in tile.axes if kept.name != axis), Axis(PARTS, parts)]
    return Shared(tile.dtype, tuple(sorted(axes, key=lambda each: each.name == inner)))


def _parts(op: ops.Reduce | ops.Scan) -> int:
    """How many partial results warps and blocks exchange for each result.

    Where order matters, each part covers one run of neighbouring positions.
    """
    tile = op.tile.tile
    assert tile.layout
    distant = [digit for digit in tile.layout.warps + tile.layout.blocks if digit.axis == op.axis]
    if isinstance(op, ops.Reduce) and op.runs:
        return 1
    if not distant or (isinstance(op, ops.Reduce) and op.monoid.commutes):
        return prod(digit.size for digit in distant)
    return tile.sizes[op.axis] // min(digit.stride for digit in distant)


def _word(dtype: DType) -> DType:
    return dtype if dtype.bytes >= int32.bytes else int32


def is_replicated(tile: Tile) -> bool:
    return not tile.layout or any(digit.axis is None for digit in tile.layout.digits)


def _wgmma_can_read(tile: Value) -> bool:
    """Elements of 16 bits may lie along either axis."""
    return tile.dtype.bytes == 2 and bool(_buffer_for(tile).swizzle)


def _scratch(builder: Builder, kind: Shared) -> Value:
    buffer = builder.value(ops.Allocate(), kind)
    buffer.hint = "scratch"
    return buffer


def _unstacked_axis(convert: ops.Convert) -> str | None:
    """An axis that writers hold whole and readers lie along, so that both can move vectors."""
    stack, layout = convert.tile.op, convert.result.tile.layout
    is_along = isinstance(stack, ops.Stack) and layout and layout.lanes[0].axis == stack.axis
    return layout.lanes[0].axis if layout and is_along else None


def _stored(builder: Builder, tile: Value, inner: str | None = None) -> Value:
    buffer = builder.value(ops.Allocate(), _buffer_for(tile, inner))
    loaded = tile.op.tensor.hint if isinstance(tile.op, ops.Load) else tile.hint
    buffer.hint = f"{loaded}_shared" if loaded else "shared"
    builder.emit(ops.Write(buffer, tile))
    return buffer


def _buffer_for(value: Value, inner: str | None = None) -> Shared:
    """A buffer that lies as the tile does in memory, or as its threads hold it."""
    tile = value.tile
    assert tile.layout
    inner = inner or next((digit.axis for digit in tile.layout.lanes if digit.axis), None)
    if isinstance(value.op, ops.Load):
        inner = nearest_axis(value.op) or inner
    axes = sorted(tile.axes, key=lambda axis: axis.name == inner)
    for digit in tile.layout.blocks:
        if digit.axis == axes[-1].name:
            return Shared(tile.dtype, tuple(axes), blocks=digit.size)
    return Shared(tile.dtype, tuple(axes), swizzle_for(axes, tile.dtype.bytes))


def swizzle_for(axes: list[Axis], element_bytes: int) -> int:
    if len(axes) < 2 or axes[-2].size % 8:
        return 0
    return next((n for n in (128, 64, 32) if axes[-1].size * element_bytes % n == 0), 0)
