"""Branches round the selects that few threads need, as for the label in a row of logits.

    %hit = eq(iota, %label)                     %g = if %label is in the thread's span
    %g = sub(%p, select(%hit, 1, 0))      →          { sub(%p, select(eq(iota, %label), 1, 0)) }
                                                     else { sub(%p, 0) }

A select between a long tile and a constant, on a scalar condition, becomes a branch too, and so
does a division's care for extreme divisors. Comparisons and selects run at half the rate of
arithmetic, and would set the pace of a fused loss.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from warploom.ir import Block, Builder, Op, Program, Tile, Value, constant_of, ops
from warploom.ir.dtypes import bool_, float32
from warploom.ir.layout import expand
from warploom.ir.rewrite import rewrite
from warploom.passes.context import Context
from warploom.passes.lower.math.terms import Term
from warploom.passes.simplify.cse import drop_unused
from warploom.passes.simplify.fold_scales import LEAST_NORMAL

_LEAST_ELEMENTS = 32
"""With fewer in a thread, the branch would cost about what it saves."""
_LEAST_SHARERS = 8
"""The elements that each divisor must serve."""


def skip_selects(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch) if context.target.runs_ptx else ():
        # ptxas starts no load ahead of a branch, so only the work after the last one is open to it.
        body = launch.body.ops
        loads = [n for n, op in enumerate(body) if any(map(_loads_a_tile, op.walk()))]
        rewrite(launch.body, partial(_rule, set(body[max(loads, default=len(body)) :])))
        drop_unused(launch.body)


def _loads_a_tile(op: Op) -> bool:
    return isinstance(op, ops.LoadGlobal) and op.result.tile.elements > 1


def _rule(late: set[Op], b: Builder, op: Op) -> Value | None:
    if op not in late or not isinstance(op, ops.Apply) or _recipe(op.result):
        return None
    tile = op.result.tile
    if tile.elements < _LEAST_ELEMENTS:
        return None
    match op.function, op.arguments:
        case "select", (condition, then, otherwise) if not condition.axes:
            if constant_of(then) is not None or constant_of(otherwise) is not None:
                return _branch(b, condition, tile, lambda: then, lambda: otherwise)
        case "fastdiv", (dividend, divisor) if tile.dtype == float32:
            if divisor.tile.elements * _LEAST_SHARERS <= tile.elements:
                return _divided(Term(b, dividend), Term(b, divisor), tile)
    recipe = next(filter(None, map(_recipe, op.arguments)), None)
    return _unless_matched(b, [*recipe, op]) if recipe else None


def _branch(b: Builder, condition: Value, tile: Tile, *ways: Callable[[], Value]) -> Value:
    blocks = Block(), Block()
    for block, way in zip(blocks, ways, strict=True):
        with b.inside(block):
            block.yields = (b.broadcast(way(), tile),)
    return b.value(ops.If(condition, *blocks), tile)


def _divided(x: Term, divisor: Term, tile: Tile) -> Value:
    """`div.full` multiplies by a reciprocal too, but first scales each element in case of need."""
    is_extreme = (abs(divisor) < LEAST_NORMAL) | (abs(divisor) > 1 / LEAST_NORMAL)

    def scaled() -> Value:
        return x.apply("fastdiv", divisor).value

    def plain() -> Value:
        return (x * x.like(1).apply("fastdiv", divisor)).value

    return _branch(x.builder, is_extreme.any().value, tile, scaled, plain)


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

    def replayed(known: dict[Value, Value]) -> Value:
        for op in (op for op in recipe if op.result not in known):
            operands = (known.get(x, x) for x in op.arguments)
            known[op.result] = b.apply(op.function, *operands, dtype=op.result.dtype)
        return known[result]

    far = {comparison.result: b.constant(comparison.function == "ne", bool_)}
    return _branch(b, is_near, result.tile, lambda: replayed({}), lambda: replayed(far))
