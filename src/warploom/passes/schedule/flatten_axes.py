"""Makes one axis of several short ones that together number the rows, or the columns, of a dot.

    parallel([i, j, f], …, [%h, %w, %n]) {         parallel([i_j, f], …, [%h * %w, %n]) {
      %a = load(%x, [%i + i, %j + j, …])     →       %a = load(%x, [%p // %w, %p % %w, …])
      … dot(%a, %b, k) : f32[f, i, j] }              … dot(%a, %b, k) : f32[f, i_j] }

A dot's tile is long along only one axis of each operand, so an image that is 28 wide would fill few
of its rows. Flattened, the rows are a gather. A dimension of `wl.grid` is flattened like an axis.
It is done where the cost model expects a clear gain, or where the schedule names the new axis.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import TypeVar

from warploom.ir import Axis, Block, Builder, Index, Op, Program, Tile, Value, ops
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import blocks_in, captures, clone_program, rewrite, substitute, values_in
from warploom.ir.types import labels
from warploom.passes.analysis.accesses import contiguous_axis
from warploom.passes.analysis.dots import free_axes, is_chained
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule.choice import given
from warploom.passes.schedule.cover import cycles_of
from warploom.passes.simplify.axes import axis_names, fresh_axis
from warploom.passes.simplify.cse import tidy

T = TypeVar("T")
_ELEMENT_WISE = ops.Apply | ops.Broadcast | ops.Iota
_CLEAR_GAIN = 1.15
"""The rows then come by `cp.async` and not by TMA, which the cost model does not tell apart."""


def flatten_axes(program: Program, context: Context) -> None:
    said = context.schedule.tiles + context.schedule.clusters
    for place, loop in enumerate(outer_loops(program)):
        group = _rows_or_columns(loop)
        names = [loop.axes[d] or loop.body.arguments[d].hint or "grid" for d in group]
        if not group or given(said, names):
            continue
        parts = [labels(axis)[0] for axis in names]
        name = fresh_axis("_".join(parts), axis_names(program))
        if obstacle := _obstacle(loop, group):
            text = f"{', '.join(parts)} are not flattened into one axis, as {obstacle}"
            context.remark(loop.location, "schedule", text)
        elif given(said, [name]) or _pays(program, place, group, name, context):
            _flatten(program, loop, group, name)
            text = f"{', '.join(parts)} are flattened into {name}, which fills the dots' tiles"
            context.remark(loop.location, "schedule", text)


def _names(loop: ops.Parallel, group: Iterable[int]) -> list[str]:
    return [axis for dimension in group if (axis := loop.axes[dimension])]


def _rows_or_columns(loop: ops.Parallel) -> list[int]:
    """The most dimensions, if several, along which one operand of each dot changes but not both."""
    dots, groups = loop.body.find(ops.Dot), defaultdict(list)
    if len(loop.axes) < 3 or not dots or is_chained(loop.body):
        return []
    for dimension in range(len(loop.axes)):
        varying = _varying(loop, [dimension])
        if all((dot.a in varying) != (dot.b in varying) and all(free_axes(dot)) for dot in dots):
            groups[tuple(dot.a in varying for dot in dots)].append(dimension)
    found = (group for group in groups.values() if len(group) > 1 and _names(loop, group))
    return max(found, key=len, default=[])


def _varying(loop: ops.Parallel, group: list[int]) -> set[Value]:
    """The values of a loop's body that change along some of its dimensions."""
    names = set(_names(loop, group))
    found = {x for x in values_in(loop.body) if names.intersection(name for name, _ in x.axes)}
    found.update(loop.body.arguments[dimension] for dimension in group)
    count = 0
    while count < len(found):
        count = len(found)
        for op in loop.body.walk():
            if isinstance(op, ops.For):
                for tied in zip(op.initial, op.carried, op.body.yields, op.results, strict=True):
                    found.update(tied[1::2] if found.intersection(tied) else ())
            elif found.intersection(op.operands):
                found.update(op.results)
    return found


def _obstacle(loop: ops.Parallel, group: list[int]) -> str | None:
    names, varying = _names(loop, group), _varying(loop, group)
    if any(isinstance(x.op, ops.TileSize) and x.op.axis in names for x in captures(loop.body)):
        return "the loop uses the size of their tiles"
    for op in loop.body.walk():
        varies = bool(varying.intersection([*op.operands, *op.results]))
        if isinstance(op, ops.For):
            if varying.intersection((op.start, op.stop, op.step)):
                return "the bounds of a loop depend on them"
        elif isinstance(op, ops.Load | ops.Store):
            indexed = varying.intersection(index.origin for index in op.indices)
            if (varies or isinstance(op, ops.Store)) and not indexed:
                return f"they are not among the indices of {op.tensor.hint}"
            if contiguous_axis(op) in names:
                return f"{op.tensor.hint} is contiguous along one of them"
        elif isinstance(op, ops.Reduce | ops.Dot):
            if op.axis in names or (varies and len(op.results) > 1):
                return "the loop reduces along one of them, or reduces several tiles at once"
        elif op.effects or op.blocks or (varies and not isinstance(op, _ELEMENT_WISE)):
            return f"the loop has an op `{op.name}`"
    return None


def _pays(program: Program, place: int, group: list[int], name: str, context: Context) -> bool:
    plain, trial = clone_program(program), clone_program(program)
    _flatten(trial, outer_loops(trial)[place], group, name)
    return _CLEAR_GAIN * cycles_of(trial, place, context) < cycles_of(plain, place, context)


def _flatten(program: Program, loop: ops.Parallel, group: list[int], name: str) -> None:
    """The body means the same with tiles of 1, and then each counter is a position."""
    names, flat, counter = _names(loop, group), Axis(name), Value(Tile(int64), name)
    host, b = Builder(Block(), loop.location), Builder(Block(), loop.location)
    ranges, lengths = (
        ValueRanges(program),
        {d: host.sub(loop.stops[d], loop.starts[d]) for d in group},
    )
    counts = {
        d: n if ranges.never_negative(n) else host.apply("max", n, 0) for d, n in lengths.items()
    }
    rest, positions = b.add(counter, b.iota(flat)), {}
    for d in reversed(group):
        own = b.mod(rest, counts[d]) if d != group[0] else rest
        positions[loop.body.arguments[d]] = b.add(own, loop.starts[d])
        rest = b.floordiv(rest, counts[d])
    for value in _varying(loop, group).difference(positions):
        value.type = Tile.of(value.dtype, [flat, *(x for x in value.axes if x.name not in names)])
    substitute(loop.body, positions)
    rewrite(loop.body, lambda builder, op: _refitted(builder, op, names, flat))

    def merged(items: tuple[T, ...], new: T) -> tuple[T, ...]:
        kept = (d for d in range(len(items)) if d not in group[:-1])
        return tuple(new if d == group[-1] else items[d] for d in kept)

    loop.body = Block(merged(loop.body.arguments, counter), b.block.ops + loop.body.ops)
    loop.axes, loop.starts = merged(loop.axes, name), merged(loop.starts, host.constant(0))
    loop.stops = merged(loop.stops, reduce(host.mul, counts.values()))
    loop.steps = merged(loop.steps, host.value(ops.TileSize(name), Tile(int64)))
    block = next(block for block in blocks_in(program.body) if loop in block.ops)
    block.ops[block.ops.index(loop) : block.ops.index(loop)] = host.block.ops
    tidy(program)


def _refitted(b: Builder, op: Op, names: list[str], flat: Axis) -> Value | None:
    """Make an op agree with the new types of its results and operands."""
    match op:
        case ops.Iota() if flat in op.result.axes:
            return b.broadcast(b.constant(0, op.result.dtype), op.result.tile)
        case ops.Broadcast():
            return b.broadcast(op.tile, op.result.tile)
        case ops.For():
            kinds = [value.tile for value in op.carried]
            op.initial = tuple(map(b.broadcast, op.initial, kinds))
            op.body.yields = tuple(
                map(Builder(op.body, op.location).broadcast, op.body.yields, kinds)
            )
        case ops.Dot() if op.accumulator:
            op.accumulator = b.broadcast(op.accumulator, op.result.tile)
        case ops.Store() if flat not in op.value.axes:
            op.value = b.broadcast(op.value, Tile.of(op.value.dtype, [flat, *op.value.axes]))
    if isinstance(op, ops.Access):
        op.indices = tuple(
            Index(origin, tuple(step for step in steps if step[0] not in names))
            for origin, steps in op.indices
        )
    return None
