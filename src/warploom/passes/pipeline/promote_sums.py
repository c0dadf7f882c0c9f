"""Adds each step's partial sum to the whole in registers, where a wgmma cannot accumulate it.

    %p = dot(%a, %b, k)
    %q = mul(%p, %scale)          →       %new = scaled_dot(%a, %b, k, %acc, scales=[%scale])
    %new = add(%acc, %q)

The same goes for a dot of fp8 that has no scale, since its accumulator is short. One warpgroup adds
while another multiplies. Where dots are chained, the pipeliner has other work to put under them:

    %new = dot(%p, %v, n, %acc)   →       %new = add(%acc, dot(%p, %v, n))
"""

from __future__ import annotations

from dataclasses import replace

from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.rewrite import rewrite, users
from warploom.passes.analysis.dots import is_chained, is_wgmma
from warploom.passes.analysis.partial_sums import SHORT_TERMS, Scaling, loses_bits, scaling_of
from warploom.passes.context import Context
from warploom.passes.simplify.cse import drop_unused


def promote_sums(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch):
        if any(map(is_wgmma, launch.body.walk())):
            _promote(launch.body, context)


def _promote(body: Block, context: Context) -> None:
    uses, chained = users(body), is_chained(body)
    scalings: dict[Op, tuple[ops.Dot, Scaling]] = {}
    for loop in body.find(ops.For) if not chained else ():
        for dot in (op for op in loop.body.ops if isinstance(op, ops.Dot) and is_wgmma(op)):
            if not loop.unordered and (found := scaling_of(dot, loop.body, uses)):
                scalings[found.total] = dot, found
    scaled = {dot for dot, _ in scalings.values()}

    def rule(b: Builder, op: Op) -> Value | None:
        if op in scalings:
            dot, (scales, accumulator, _) = scalings[op]
            b.location = dot.location
            return b.value(_in_pieces(dot, accumulator, scales), op.result.type)
        if not isinstance(op, ops.Dot) or not is_wgmma(op) or op in scaled:
            return None
        is_deep = op.a.tile.sizes[op.axis] > SHORT_TERMS
        loses = loses_bits(op, context.target.instruction(op.instruction))
        if not loses or not (op.accumulator or is_deep):
            return None
        text = f'its sums move to float32 every {SHORT_TERMS} terms; precision="fast" spares that'
        context.remark(op.location, "dot", text)
        if op.accumulator and chained and not is_deep:
            return b.add(op.accumulator, b.value(replace(op, accumulator=None), op.result.type))
        return b.value(_in_pieces(op, op.accumulator, ()), op.result.type)

    rewrite(body, rule)
    drop_unused(body)


def _in_pieces(dot: ops.Dot, accumulator: Value | None, scales: tuple[Value, ...]) -> Op:
    return ops.ScaledDot(
        dot.a, dot.b, dot.axis, accumulator, dot.precision, dot.instruction, scales=scales
    )
