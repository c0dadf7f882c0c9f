"""Beside a dot, moves scale factors off a tile's elements, and onto their maximum or minimum.

    %t = mul(mul(%s, %a), %b)
    %top = reduce(max, %t, n)        →      %top = mul(mul(reduce(max, %s, n), %a), %b)

The result is the same, and takes a longer way unless each factor is positive and finite. In a
softmax only the exponent then uses %t, so `fold-exponents` can fuse those multiplies.

First, each division by a scalar becomes such a chain. All of a launch's do, so that equal scores
stay equal:

    %t = fastdiv(%s, %c)             →      %t = mul(mul(%s, %unit), div(1, mul(%c, %unit)))

%unit is 1, or a power of two if the reciprocal of %c is not a normal number.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce

from warploom.ir import Block, Builder, Op, Program, Value, constant_of, ops
from warploom.ir.dtypes import bool_, float32, int32
from warploom.ir.rewrite import Uses, rewrite, users
from warploom.passes.analysis.linear import Step, chain
from warploom.passes.context import Context
from warploom.passes.simplify.cse import tidy
from warploom.passes.simplify.hoist import hoist_scalars

LEAST_NORMAL = 2.0**-126


def fold_scales(program: Program, context: Context) -> None:
    launches = [x for x in program.body.find(ops.Launch) if x.body.find(ops.Dot)]
    for launch in launches:
        rewrite(launch.body, _divide_by_reciprocal)
        scale_extremes(launch.body, per_thread=False)
    if launches:
        hoist_scalars(program.body)
        tidy(program)


def scale_extremes(body: Block, per_thread: bool) -> None:
    """Move the factors that are scalars or, in a thread's own code, that differ from row to row.

    The latter wait for the thread level, since only a thread can branch on the signs of its rows.
    """
    rewrite(body, partial(_scale_extreme, users(body), per_thread))


def _divide_by_reciprocal(b: Builder, op: Op) -> Value | None:
    match op:
        case ops.Apply("fastdiv", (tile, divisor)) if tile.dtype == float32 and not divisor.axes:
            size = b.apply("abs", divisor)
            up, down, one = (b.constant(x, float32) for x in (2.0**24, 0.25, 1.0))
            unusual = b.apply("or", b.less(size, LEAST_NORMAL), b.less(1 / LEAST_NORMAL, size))
            unit = b.select(unusual, b.select(b.less(size, one), up, down), one)
            return b.mul(b.mul(tile, unit), b.apply("div", one, b.mul(divisor, unit)))
    return None


def _scale_extreme(uses: Uses, per_thread: bool, b: Builder, op: Op) -> Value | None:
    if not isinstance(op, ops.Reduce) or op.kind not in ("max", "min") or op.scratch:
        return None

    def keeps_order(steps: list[Step]) -> bool:
        function, operand = steps[0]
        if not operand or (operand.axes and not per_thread) or op.axis in operand.tile.sizes:
            return False
        if (number := constant_of(operand)) is None:
            return function == "mul"
        # Where a mask that is added to the scores hides nothing, they have 0 added.
        return 0 < number < math.inf if function == "mul" else function == "add" and number == 0

    tile, steps = chain(op.tile, uses, keeps_order)
    factors = [x for function, x in steps if x and function == "mul"]
    if not factors or tile.dtype != float32 or (per_thread and not any(x.axes for x in factors)):
        return None
    usual = b.all_of(_all(b, b.apply("and", b.less(0.0, x), b.less(x, math.inf))) for x in factors)
    assert usual
    with b.inside(b.block if constant_of(usual) else Block()) as fast:
        extreme = _after(b, b.value(replace(op, tiles=(tile,)), op.result.type), steps)
    if constant_of(usual):
        return extreme
    with b.inside(Block()) as slow:
        slow.yields = (_for_any_factors(b, op, tile, steps),)
    fast.yields = (extreme,)
    return b.value(ops.If(usual, fast, slow), op.result.type)


def _all(b: Builder, mask: Value) -> Value:
    for axis in mask.tile.sizes:
        mask = b.reduce("min", b.cast(mask, int32), axis)
    return b.cast(mask, bool_)


def _for_any_factors(b: Builder, op: ops.Reduce, tile: Value, steps: list[Step]) -> Value:
    """The extreme product is that of the greatest or the least element, or is 0 times infinity.

    Scaling each element here would be merged with the usual path's, and keep that from fusing.
    """

    def along(combiner: ops.Combiner, elements: Value) -> Value:
        return b.reduce(combiner, elements, op.axis)

    high, low = along("max", tile), along("min", tile)
    smallest = along("min", b.apply("abs", tile))
    candidates = [(high, steps), (low, steps)]
    for place in range(len(steps)):
        has_zero = b.equal(_after(b, smallest, steps[:place]), 0.0)
        candidates.append((b.select(has_zero, 0.0, _after(b, high, steps[:place])), steps[place:]))
    assert op.kind
    return reduce(partial(b.apply, op.kind), (_after(b, *each) for each in candidates))


def _after(b: Builder, value: Value, steps: list[Step]) -> Value:
    for function, operand in steps:
        assert operand
        value = b.apply(function, value, operand)
    return value
