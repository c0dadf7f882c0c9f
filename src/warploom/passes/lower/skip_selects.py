"""Branches round the selects that few threads need, as for the label in a row of logits.

    %hit = eq(iota, %label)                     %g = if %label is in the thread's span
    %g = sub(%p, select(%hit, 1, 0))      →          { sub(%p, select(eq(iota, %label), 1, 0)) }
                                                     else { sub(%p, 0) }

A select between a long tile and a constant, on a scalar's say, becomes a branch too. Comparisons
and selects run at half the rate of arithmetic, and would set the pace of a fused loss.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from warploom.ir import Block, Builder, Op, Program, Value, constant_of, ops
from warploom.ir.dtypes import bool_
from warploom.ir.layout import expand
from warploom.ir.rewrite import Rule, clone, rewrite
from warploom.passes.context import Context
from warploom.passes.lower.fold_exponents import skip_unit_factor
from warploom.passes.simplify.cse import drop_unused
from warploom.passes.simplify.fold_scales import divide_by_reciprocal

_LEAST_ELEMENTS = 32
"""With fewer in a thread, the branch would cost about what it saves."""


def skip_selects(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch) if context.target.runs_ptx else ():
        # ptxas starts no load ahead of a branch, so only the work after the last one is open to it.
        for rule in (divide_by_reciprocal, skip_unit_factor, _skip_select):
            rewrite(launch.body, partial(_only, _late_work(launch.body), rule))
        drop_unused(launch.body)


def _late_work(body: Block) -> set[Op]:
    loads = [n for n, op in enumerate(body.ops) if any(map(_loads_a_tile, op.walk()))]
    late = (op for op in body.ops[max(loads, default=len(body.ops)) :] if isinstance(op, ops.Apply))
    return {op for op in late if op.result.tile.elements >= _LEAST_ELEMENTS}


def _only(chosen: set[Op], rule: Rule, b: Builder, op: Op) -> Value | Sequence[Value] | None:
    return rule(b, op) if op in chosen else None


def _loads_a_tile(op: Op) -> bool:
    return isinstance(op, ops.LoadGlobal) and op.result.tile.elements > 1


def _skip_select(b: Builder, op: Op) -> Value | None:
    if not isinstance(op, ops.Apply) or _recipe(op.result):
        return None
    if op.function == "select" and not op.arguments[0].axes:
        condition, *sides = op.arguments
        if all(constant_of(side) is None for side in sides):
            return None
        blocks = Block(), Block()
        for block, side in zip(blocks, sides, strict=True):
            with b.inside(block):
                block.yields = (b.broadcast(side, op.result.tile),)
        return b.value(ops.If(condition, *blocks), op.result.type)
    recipe = next(filter(None, map(_recipe, op.arguments)), None)
    return _unless_matched(b, [*recipe, op]) if recipe else None


def _recipe(value: Value) -> list[ops.Apply]:
    """The ops that make a tile which has one value at all positions but one, if it is such."""
    match op := value.op:
        case ops.Apply("eq" | "ne", (Value(op=ops.Iota()), wanted)) if not wanted.axes:
            return [op]
        case ops.Apply(_, arguments) if len(tiles := [x for x in arguments if x.axes]) == 1:
            earlier = _recipe(tiles[0]) if op.function in ("select", "cast", "mul") else []
            return earlier and [*earlier, op]
    return []


def _unless_matched(b: Builder, recipe: list[ops.Apply]) -> Value:
    comparison, result = recipe[0], recipe[-1].result
    positions, wanted = comparison.arguments
    assert isinstance(positions.op, ops.Iota)
    pattern = positions.op.pattern
    last = int(expand(pattern).max()) if pattern else positions.tile.elements - 1
    is_near = b.apply("and", b.apply("le", 0, wanted), b.apply("le", wanted, last))
    with b.inside(Block()) as rare:
        copies: dict[Value, Value] = {}
        rare.ops += [clone(op, copies) for op in recipe]
        rare.yields = (copies[result],)
    with b.inside(Block()) as usual:
        known = {comparison.result: b.constant(comparison.function == "ne", bool_)}
        for op in recipe[1:]:
            operands = (known.get(x, x) for x in op.arguments)
            known[op.result] = b.apply(op.function, *operands, dtype=op.result.dtype)
        usual.yields = (b.broadcast(known[result], result.tile),)
    return b.value(ops.If(is_near, rare, usual), result.type)
