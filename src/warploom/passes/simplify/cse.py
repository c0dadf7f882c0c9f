"""Computes each value once, and drops what nothing uses.

    %a = add(%x, %y)                %a = add(%x, %y)
    %b = add(%x, %y)         →      store(%t, [%a], %a)
    %c = mul(%x, %y)
    store(%t, [%a], %b)

Loads take part where nothing in the program writes their tensor, or where they stand in one block
with no lasting effect between them.
"""

from __future__ import annotations

from collections.abc import Hashable

from warploom.ir import Block, Effect, Op, Program, Value, ops
from warploom.ir.aliasing import read_only
from warploom.ir.rewrite import Mapping, written_tensors
from warploom.passes.context import Context

_LASTING = Effect.WRITE | Effect.STATE


def cse(program: Program, context: Context) -> None:
    tidy(program)


def tidy(program: Program) -> None:
    """What most passes end with."""
    _merge(program.body, {}, {}, written_tensors(program.body))
    drop_unused(program.body)


def _key(op: Op, written: set[Value], since: Op | Block) -> Hashable | None:
    """`since` is the last op of the block that has a lasting effect, or else the block."""
    if isinstance(op, ops.Constant):
        return repr(op.value), op.result.type
    if (op.effects and not isinstance(op, ops.Load)) or op.blocks or isinstance(op, ops.Temporary):
        return None
    if isinstance(op, ops.Dot) and op.asynchronous:
        return None  # The awaits have counted it.
    fields = (getattr(op, name) for name in op.field_names)
    changes = isinstance(op, ops.Load) and not read_only(op.tensor, written)
    return op.name, changes and since, *(x.type for x in op.results), *fields


def _merge(block: Block, seen: dict[Hashable, Op], same: Mapping, written: set[Value]) -> None:
    kept, outside = [], len(seen)
    since: Op | Block = block
    for op in block.ops:
        op.map_operands(lambda value: same.get(value, value))
        for inner in op.blocks:
            _merge(inner, seen, same, written)
        key = _key(op, written, since)
        if op.blocks or (op.effects and _lasts(op)):
            since = op
        first = op if key is None else seen.setdefault(key, op)
        if first is op:
            kept.append(op)
        else:
            same.update(zip(op.results, first.results, strict=True))
    while len(seen) > outside:
        seen.popitem()
    block.ops, block.yields = kept, tuple(same.get(value, value) for value in block.yields)


def _lasts(op: Op) -> bool:
    return bool(op.effects & _LASTING) or (isinstance(op, ops.Dot) and op.asynchronous)


def drop_unused(block: Block, used: set[Value] | None = None) -> None:
    """Remove the ops that neither have a lasting effect nor lead to one."""
    used = set() if used is None else used
    used.update(block.yields)
    kept = []
    for op in reversed(block.ops):
        if used.isdisjoint(op.results) and not any(map(_lasts, op.walk())):
            continue
        for inner in op.blocks:
            drop_unused(inner, used)
        used.update(op.operands)
        kept.append(op)
    block.ops = kept[::-1]
