"""Rewrites float functions in terms of those that the chip has instructions for.

    %y = exp(%x) : bf16         →       %wide = cast(%x) : f32
                                        %e = exp2(mul(%wide, 1.442695)) : f32
                                        %y = cast(%e) : bf16

Afterwards a 16-bit float is only converted, selected or moved, or added, multiplied and compared
for a maximum or minimum where the chip can do that. The host's scalars are left alone.
`docs/numerics.md` gives the error of each function.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from warploom.ir import Block, Builder, DType, Op, Program, Value, constant_of, ops
from warploom.ir.dtypes import bfloat16, float16, float32, int64, uint32
from warploom.ir.rewrite import parameters, rewrite, users
from warploom.passes.context import Context
from warploom.passes.lower.math import division, exponential, logarithm, random, trigonometry
from warploom.passes.lower.math.terms import Term
from warploom.passes.simplify.cse import drop_unused

EXPANSIONS: dict[str, Callable[..., Term]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "tanh": exponential.tanh,
    "sigmoid": exponential.sigmoid,
    "erf": exponential.erf,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log1p": logarithm.log1p,
    "pow": logarithm.power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "atan2": trigonometry.atan2,
    "floordiv": division.floordiv,
    "mod": division.mod,
}
_RANDOM: dict[str, Callable[..., Term]] = {
    "philox": random.random_bits,
    "uniform": random.uniform,
    "normal": random.normal,
}
_SAFE_TERM = 2.0**-64
"""A float32 sum with a term this large is never subnormal, even if it is fused with a product."""


def expand_math(program: Program, context: Context | None = None) -> None:
    native = context.target.paired_floats if context else ()
    runs_ptx = context is not None and context.target.runs_ptx
    for launch in program.body.find(ops.Launch):
        if not runs_ptx:
            rewrite(
                launch.body, lambda _, op: op.meaning if isinstance(op, ops.InlinePtx) else None
            )
        for op in launch.body.find(ops.Apply):
            if op.function == "fasttanh" and not (runs_ptx and op.result.dtype.bits <= 32):
                op.function = "tanh"
        rewrite(launch.body, partial(_shorten, _narrowed(launch.body), set(parameters(launch))))
        drop_unused(launch.body)
        rewrite(launch.body, partial(_expand, native))


def _narrowed(body: Block) -> set[Value]:
    """The floats that are only multiplied, if anything, and then converted to 16 bits."""
    uses, found = users(body), set[Value]()
    for op in reversed(body.find(ops.Apply)):
        if op.result.dtype == float32 and all(
            isinstance(user, ops.Apply)
            and (
                (user.function in ("mul", "neg") and user.result in found)
                or (user.function == "cast" and user.result.dtype in (float16, bfloat16))
            )
            for user in uses[op.result]
        ):
            found.add(op.result)
    return found


def _shorten(narrowed: set[Value], from_host: set[Value], builder: Builder, op: Op) -> Value | None:
    """The formulas that are cheaper for where an op stands than for the op alone."""
    match op:
        case ops.Apply("div") if op.result in narrowed:
            op.function = "fastdiv"  # As in SiLU, it is not worth a branch to round exactly.
        case ops.Apply("rsqrt", (Value(op=ops.Apply("add", addends)),)) if (
            op.result.dtype == float32
            and any(abs(constant_of(x) or 0) >= _SAFE_TERM for x in addends)
        ):
            op.function = "fastrsqrt"
        case ops.Apply("select", (mask, Value(op=ops.Apply("cast", (wide,))), other)) if (
            mask.axes == wide.axes
            and wide.dtype == float32
            and op.result.dtype in (float16, bfloat16)
            and (number := constant_of(other)) is not None
            and mask.axes
        ):
            # Chosen before they are packed in pairs, the halves need not be parted again.
            return builder.cast(builder.select(mask, wide, number), op.result.dtype)
        case ops.Apply("floordiv", (a, b)) if b.dtype == uint32 and b in from_host:
            return division.by_reciprocal(Term(builder, a), Term(builder, b)).value
        case ops.Apply("floordiv" | "mod", (a, b)) if (
            a.axes and b.dtype == int64 and b in from_host
        ):
            quotient, remainder = division.wide_by_reciprocal(Term(builder, a), Term(builder, b))
            return (quotient if op.function == "floordiv" else remainder).value
        case ops.Apply("lt" | "le", operands):
            for drawn, bound in (operands, operands[::-1]):
                match drawn.op:
                    case ops.Apply("uniform", (word,)) if drawn.axes and not bound.axes:
                        terms = Term(builder, word), Term(builder, bound)
                        is_first = bound is operands[0]
                        return random.compare_uniform(op.function, *terms, is_first).value
        case ops.Apply("add", operands) if op.result.dtype == float32:
            for one, other in (operands, operands[::-1]):
                match other.op:
                    case ops.Apply("erf", (x,)) if (
                        constant_of(one) == 1 and x.type == op.result.type
                    ):
                        x, scale = _unscaled(x)
                        bits = 16 if op.result in narrowed else 32
                        return exponential.one_plus_erf(Term(builder, x), scale, bits).value
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    """A value as another times a constant that is near enough to 1 to go into a polynomial."""
    match value.op:
        case ops.Apply("mul", operands):
            for factor, other in (operands, operands[::-1]):
                if 1 / 16 <= (scale := float(constant_of(factor) or 0)) <= 16:
                    return other, scale
    return value, 1.0


def _expand(native: tuple[DType, ...], builder: Builder, op: Op) -> Value | None:
    if not isinstance(op, ops.Apply) or op.function in ("cast", "bitcast", "select"):
        return None
    dtype, result = op.arguments[0].dtype, op.result.tile
    expansion = (EXPANSIONS if dtype.is_float else _RANDOM).get(op.function)
    is_half = dtype.is_float and dtype.bytes == 2
    if not (expansion or is_half):
        return None
    if dtype in native and op.function in ("add", "sub", "mul", "max", "min"):
        return None
    terms = [Term(builder, value) for value in op.arguments]
    if is_half:
        terms = [term.cast(float32) for term in terms]
    if result.layout:
        # Operands with different axes do not tell the builder which layout they meet in.
        terms = [Term(builder, builder.broadcast(term.value, result)) for term in terms]
    outcome = expansion(*terms) if expansion else terms[0].apply(op.function, *terms[1:])
    return builder.broadcast(outcome.cast(result.dtype).value, result)
