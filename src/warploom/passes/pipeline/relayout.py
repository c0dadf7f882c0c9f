"""Computes indices and masks again after `infer-layouts`: in another layout, or as scalars."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace

from warploom.ir import Block, Builder, Index, Layout, Op, Tile, Value, ops
from warploom.ir.memo import Memo, Recursion, each
from warploom.ir.rewrite import Uses
from warploom.passes.analysis.effects import is_repeatable

Originals = Mapping[Value, Value]
"""For each tile that is another one in a new layout, that other one."""


def originals(body: Block, uses: Uses) -> Originals:
    found = {op.result: op.tile for op in body.find(ops.Convert)}
    for read in body.find(ops.Read):
        match [op for op in uses[read.buffer] if not isinstance(op, ops.Read | ops.Dot)]:
            case [ops.Write(mask=None) as write]:
                found[read.result] = write.tile
    return found


def scalars_behind(
    values: Iterable[Value], sources: Originals, written: set[Value]
) -> set[Value] | None:
    """What some vectors are computed from, or None if some step on the way cannot be repeated."""
    pending, seen = list(values), set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value in sources:
            pending.append(sources[value])
        elif _is_vector(value):
            if not value.op or not is_repeatable(value.op, written):
                return None
            pending += value.op.operands
    return {value for value in seen if isinstance(value.type, Tile) and not value.axes}


def recomputer(b: Builder, sources: Originals) -> Memo[tuple[Value, Layout], Value]:
    """Gives a vector that has `scalars_behind` it in a layout. A scalar stays as it is."""

    def again(wanted: tuple[Value, Layout]) -> Recursion[tuple[Value, Layout], Value]:
        value, layout = wanted
        if value in sources:
            return (yield sources[value], layout)
        if not (op := value.op) or not _is_vector(value):
            return value
        own = (
            layout.coarsened(op.fine, op.coarse, op.factor)
            if isinstance(op, ops.Repeat)
            else layout
        )
        twin = _with_operands(op, (yield from each((x, own) for x in op.operands)))
        result = Builder(b.block, op.location).value(twin, replace(value.tile, layout=layout))
        result.hint = value.hint
        return result

    return Memo(again)


def element_finder(b: Builder, sources: Originals) -> Memo[tuple[Value, int], Value]:
    """Gives one element of such a vector, as a scalar."""

    def element(wanted: tuple[Value, int]) -> Recursion[tuple[Value, int], Value]:
        value, position = wanted
        if value in sources:
            return (yield sources[value], position)
        if not (op := value.op) or not _is_vector(value):
            return value
        if isinstance(op, ops.Repeat | ops.Broadcast):
            return (
                yield op.tile, position // op.factor if isinstance(op, ops.Repeat) else position
            )
        operands = yield from each((x, position) for x in op.operands)
        at_its_line = Builder(b.block, op.location)
        if isinstance(op, ops.Iota):
            return at_its_line.constant(position, value.dtype)
        if isinstance(op, ops.Apply):
            return at_its_line.apply(op.function, *operands, dtype=value.dtype)
        load = _with_operands(op, operands)
        assert isinstance(load, ops.Load)
        load.indices = tuple(
            Index(at_its_line.add(origin, position * sum(step for _, step in steps)))
            for origin, steps in load.indices
        )
        return at_its_line.value(load, Tile(value.dtype))

    return Memo(element)


def _with_operands(op: Op, operands: Iterable[Value]) -> Op:
    twin = copy(op)
    twin.map_operands(dict(zip(op.operands, operands, strict=True)).__getitem__)
    return twin


def _is_vector(value: Value) -> bool:
    return isinstance(value.type, Tile) and bool(value.axes)
