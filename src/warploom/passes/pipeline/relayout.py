"""Computes indices and masks again in another layout, once layouts have been chosen."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace

from warploom.ir import Block, Builder, Layout, Tile, Value, ops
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
        operands, twin = (yield from each((x, own) for x in op.operands)), copy(op)
        twin.map_operands(dict(zip(op.operands, operands, strict=True)).__getitem__)
        result = Builder(b.block, op.location).value(twin, replace(value.tile, layout=layout))
        result.hint = value.hint
        return result

    return Memo(again)


def _is_vector(value: Value) -> bool:
    return isinstance(value.type, Tile) and bool(value.axes)
