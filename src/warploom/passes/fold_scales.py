"""Moves a scale factor off the elements of a dot's result, which is where softmax spends its time.

    %t = mul(%s, %scale)                     %top = mul(reduce(max, %s, n), %scale)
    %top = reduce(max, %t, n)         →      %p = exp2(sub(mul(%s, %scale * log2 e),
    %p = exp(sub(%t, %top))                                %top * log2 e))

Each element then costs one multiply-add where it cost three instructions. The maximum is exact,
and takes the old way unless the scale is positive and finite. The exponent moves by about a unit in
the last place of `%top`, as it does when the multiply and the subtraction fuse.
"""

from __future__ import annotations

import math
from dataclasses import replace

from warploom.ir import Block, Builder, Op, Program, Value, constant_of, ops
from warploom.ir.dtypes import float32
from warploom.ir.rewrite import rewrite
from warploom.passes.context import Context
from warploom.passes.cse import tidy
from warploom.passes.hoist import hoist_scalars

_LOG2_E = math.log2(math.e)


def fold_scales(program: Program, context: Context) -> None:
    if program.body.find(ops.Dot):
        rewrite(program.body, _rule)
        hoist_scalars(program.body)
        tidy(program)


def _scaled(value: Value) -> tuple[Value, Value] | None:
    """The dot's result and the scalar that a value is the product of."""
    if isinstance(value.op, ops.Apply) and value.op.function == "mul" and value.dtype == float32:
        for tile, scale in (value.op.arguments, value.op.arguments[::-1]):
            if isinstance(tile.op, ops.Dot) and not scale.axes:
                return tile, scale
    return None


def _rule(b: Builder, op: Op) -> Value | None:
    match op:
        case ops.Apply("exp", (Value(op=ops.Apply("sub", (scaled, top))),)):
            if (found := _scaled(scaled)) and set(top.axes) < set(scaled.axes):
                tile, scale = found
                exponent = b.sub(b.mul(tile, b.mul(scale, _LOG2_E)), b.mul(top, _LOG2_E))
                return b.apply("exp2", exponent)
        case ops.Reduce("max" | "min", scratch=None) if found := _scaled(op.tile):
            tile, scale = found
            usual = b.apply("and", b.less(0.0, scale), b.less(scale, math.inf))
            with b.inside(b.block if constant_of(usual) else Block()) as fast:
                extreme = b.mul(b.value(replace(op, tile=tile), op.result.type), scale)
            if constant_of(usual):
                return extreme
            with b.inside(Block()) as slow:
                slow.yields = b.emit(replace(op, tile=b.mul(tile, scale)), op.result.type)
            fast.yields = (extreme,)
            return b.value(ops.If(usual, fast, slow), op.result.type)
    return None
