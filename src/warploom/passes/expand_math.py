"""Rewrites float functions in terms of those that the chip has instructions for.

    %y = exp(%x) : bf16         →       %wide = cast(%x) : f32
                                        %e = exp2(mul(%wide, 1.442695)) : f32
                                        %y = cast(%e) : bf16

Afterwards a 16-bit float is only converted, selected or moved, or added and multiplied where the
chip can do that. The host's scalars are left alone.
`docs/numerics.md` gives the error of each function.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from warploom.ir import Block, Builder, DType, Op, Program, Value, constant_of, ops
from warploom.ir.dtypes import bfloat16, float16, float32
from warploom.ir.rewrite import rewrite, users
from warploom.passes.context import Context
from warploom.passes.cse import drop_unused
from warploom.passes.math import division, exponential, logarithm, trigonometry
from warploom.passes.math.terms import Term

EXPANSIONS: dict[str, Callable[..., Term]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "log": logarithm.log,
    "pow": logarithm.power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "floordiv": division.floordiv,
    "mod": division.mod,
}


def expand_math(program: Program, context: Context | None = None) -> None:
    native = context.target.paired_floats if context else ()
    for launch in program.body.find(ops.Launch):
        _hasten_divisions(launch.body)
        rewrite(launch.body, _combine)
        drop_unused(launch.body)
        rewrite(launch.body, partial(_expand, native))


def _hasten_divisions(body: Block) -> None:
    """A quotient that only becomes 16 bits, as in SiLU, is not worth a branch to round exactly."""
    divisions = [op for op in body.find(ops.Apply) if op.function == "div"]
    uses = users(body) if divisions else {}

    def only_narrows(user: Op | Block) -> bool:
        if not isinstance(user, ops.Apply):
            return False
        if user.function in ("mul", "neg"):
            return all(map(only_narrows, uses[user.result]))
        return user.function == "cast" and user.result.dtype in (float16, bfloat16)

    for op in divisions:
        if op.result.dtype == float32 and all(map(only_narrows, uses[op.result])):
            op.function = "fastdiv"


def _combine(builder: Builder, op: Op) -> Value | None:
    """`1 + erf(x)`, as in GELU and the normal distribution, is cheaper than `erf(x)` alone."""
    if isinstance(op, ops.Apply) and op.function == "add" and op.result.dtype == float32:
        for one, other in (op.arguments, op.arguments[::-1]):
            match other.op:
                case ops.Apply("erf", (x,)) if constant_of(one) == 1 and x.type == op.result.type:
                    return exponential.one_plus_erf(Term(builder, x)).value
    return None


def _expand(native: tuple[DType, ...], builder: Builder, op: Op) -> Value | None:
    if not isinstance(op, ops.Apply) or op.function in ("cast", "bitcast", "select"):
        return None
    dtype, result = op.arguments[0].dtype, op.result.tile
    if not dtype.is_float or (dtype.bytes > 2 and op.function not in EXPANSIONS):
        return None
    if dtype in native and op.function in ("add", "sub", "mul"):
        return None
    terms = [Term(builder, value) for value in op.arguments]
    if dtype.bytes == 2:
        terms = [term.cast(float32) for term in terms]
    if result.layout:
        # Operands with different axes do not tell the builder which layout they meet in.
        terms = [Term(builder, builder.broadcast(term.value, result)) for term in terms]
    if op.function in EXPANSIONS:
        outcome = EXPANSIONS[op.function](*terms)
    else:
        outcome = terms[0].apply(op.function, *terms[1:])
    return builder.broadcast(outcome.cast(result.dtype).value, result)
