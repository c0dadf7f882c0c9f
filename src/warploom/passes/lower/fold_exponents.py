"""Decides where a multiply may fuse with the subtraction in an exponent, as in a softmax.

Fused, `s * scale - top` is not 0 at the greatest `s`. It is the rounding error of `top`, and for a
large `top` the exponential of that is 0 or infinity. So the back end may fuse no sum that is an
exponent, and no difference from a maximum. Beside matrix instructions, where a softmax's own
instructions set the pace, a thread tests its few rows, and spends one multiply-add on each element:

    %t = mul(%s, %scale)            %x, %k, %shift = if all(abs(%top * log2 e) < 256)
    %p = exp(sub(%t, %top))    →        { %s, %scale * log2 e, %top * log2 e }
                                        else { sub(mul(%s, %scale), %top), log2 e, 0 }
                                    %p = exp2(fma(%x, %k, -%shift))

Any chain of factors and added terms folds in this way, if they are few beside the tile: scalars,
and vectors along either axis. A factor that is left over and is usually 1 is skipped by a branch.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from itertools import pairwise
from math import prod

from warploom.errors import Location
from warploom.ir import Block, Builder, Op, Program, Value, constant_of, ops
from warploom.ir.dtypes import float32
from warploom.ir.rewrite import Uses, blocks_in, dependencies, effects, rewrite, users
from warploom.passes.analysis.linear import Step, chain
from warploom.passes.context import Context
from warploom.passes.lower.math.exponential import LOG2E
from warploom.passes.lower.math.terms import Term, choose
from warploom.passes.simplify.cse import drop_unused
from warploom.passes.simplify.fold_scales import LEAST_NORMAL, scale_extremes

SMALL = 256.0
"""Below this, rounding the shift moves the exponent by at most 2^-17."""
_LEAST_ELEMENTS = 8
"""With fewer of them in a thread, a branch costs more than it saves."""
_TEST, _BRANCH = 4, 16
"""About what it costs, in instructions, to scale and test each shift, and to branch."""

_BASES = {"exp": LOG2E, "exp2": 1.0}
_PRODUCTS = ops.Dot | ops.Mma | ops.Wgmma | ops.Mfma | ops.Wmma
_MOVES = ops.Broadcast | ops.Pick | ops.Shuffle
_SCALING = ("mul", "div", "fastdiv", "neg", "abs", "cast", "select", "min", "max")


def fold_exponents(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch):
        if any(isinstance(op, _PRODUCTS) for op in launch.body.walk()):
            scale_extremes(launch.body, per_thread=True)
            for block in blocks_in(launch.body):
                _advance_row_exponents(block)
            _fold_all(launch.body, context)
            rewrite(launch.body, partial(_fold_power_of_two, users(launch.body)))
        sums = _exponent_sums(launch.body) | _distances(launch.body)
        rewrite(launch.body, partial(_keep_apart, sums))
        drop_unused(launch.body)


def _fold_power_of_two(uses: Uses, b: Builder, op: Op) -> Value | None:
    """Weights that are scaled up for fp8 get that from their shift."""
    match op:
        case ops.Apply("mul", (Value(op=ops.Apply("exp2", (exponent,))) as power, factor)):
            fraction, places = math.frexp(constant_of(factor) or 0)
            fused = exponent.op if len(uses[power]) == 1 else None
            if isinstance(fused, ops.Apply) and fused.function == "fma" and fraction == 0.5:
                x, k, shift = fused.arguments
                if 0 < places <= math.log2(SMALL) + 1 and shift.axes != power.axes:
                    return b.apply("exp2", b.apply("fma", x, k, b.add(shift, places - 1.0)))
    return None


def _advance_row_exponents(block: Block) -> None:
    """Put an exponential of a few rows, such as the factor that rescales the sums, before the wide
    one. Behind the branch, ptxas would leave it and all that it scales until the end."""
    found = [op for op in block.ops if getattr(op, "function", "") in _BASES]
    for wide, narrow in pairwise(found):
        if wide.result.tile.elements >= _LEAST_ELEMENTS * narrow.result.tile.elements:
            place = block.ops.index(wide)
            recipe = dependencies(narrow.results, block.ops[place:])
            if wide not in recipe and not any(map(effects, recipe)):
                block.ops[place:] = recipe + [op for op in block.ops[place:] if op not in recipe]


def _fold_all(body: Block, context: Context) -> None:
    uses = users(body)
    declined: dict[Location, str] = {}
    folded: set[Location] = set()

    def rule(b: Builder, op: Op) -> Value | None:
        if not isinstance(op, ops.Apply) or op.function not in _BASES or op.result.dtype != float32:
            return None
        (exponent,) = op.arguments
        tile, steps = chain(exponent, uses, partial(_is_narrow, exponent))
        if len(uses[exponent]) > 1 or all(x.function in ("mul", "neg") for x in steps):
            return None
        saved = sum(x.function != "neg" for x in steps) + (op.function == "exp") - 1
        if tile.tile.elements < _LEAST_ELEMENTS:
            return None
        obstacle = _obstacle(op, steps, saved, uses) if saved else None
        if reason := _left_out(tile) or obstacle:
            declined[op.location] = reason
        elif saved:
            folded.add(op.location)
        if obstacle or not saved:
            return None
        return _folded(Term(b, tile), steps, _BASES[op.function]).value

    rewrite(body, rule)
    drop_unused(body)
    rewrite(body, _skip_unit_factor)
    for location, reason in declined.items():
        if location not in folded:
            context.remark(location, "fold", f"the exponent is not one multiply-add, as {reason}")


def _width(steps: list[Step]) -> int:
    """How many elements the operands of some steps have when they are broadcast together."""
    return prod(axis.size for axis in {a for _, x in steps if x for a in x.axes})


def _is_narrow(exponent: Value, steps: list[Step]) -> bool:
    return _width(steps) < exponent.tile.elements


def _left_out(tile: Value) -> str | None:
    """Why the tile that a chain starts from is still scaled element by element, if it is."""
    match tile.op:
        case ops.Apply("fastdiv"):
            return "it divides by a vector; multiply by the reciprocal instead"
        case ops.Apply("mul", (a, b)) if not a.axes or not b.axes:
            return "something else needs the scaled elements too"
    return None


def _obstacle(op: ops.Apply, steps: list[Step], saved: int, uses: Uses) -> str | None:
    """Why folding would not pay, though it saves so many instructions for each element."""
    if saved * op.result.tile.elements < _TEST * _width(steps) + _BRANCH:
        return "too few of a thread's elements share each shift to pay for testing its size"
    if any(getattr(user, "function", "") == "select" for user in uses[op.result]):
        # The masks would have to outlive the branch, and they do not fit predicates.
        return "its result is masked in every tile"
    return None


def _folded(tile: Term, steps: list[Step], base: float) -> Term:
    """2 to the power of `base` times what the steps make of a tile."""
    b, one = tile.builder, tile.like(1)
    factor, factors = tile.like(base), []
    terms = []  # Each term that is subtracted, with the factor that it then gets.
    for function, operand in reversed(steps):
        term = Term(b, operand) if operand else one
        if function == "mul":
            factors.append(factor := term * factor)
        elif operand and constant_of(operand) != 0:
            terms.append((term if function == "sub" else -term, factor))
        if function in ("neg", "from"):
            factor = -factor
    terms = terms or [(tile.like(0), factor)]
    shift = reduce(Term.__add__, (term * outer for term, outer in terms))

    # Each further step rounds once more, so it takes a smaller shift to be as accurate.
    small = tile.like(SMALL / max(len(factors) + len(terms) - 1, 1))
    normal = [~(abs(x) < LEAST_NORMAL) & (abs(x) < math.inf) for x in factors]
    small = reduce(Term.__and__, normal).select(small, 0) if normal else small
    large = reduce(Term.__or__, (_reaches(term, small / abs(outer)) for term, outer in terms))

    def as_written() -> list[Term]:
        written, last = steps, tile.like(base)
        if base == 1 and steps[-1].function == "mul" and steps[-1].operand:
            written, last = steps[:-1], Term(b, steps[-1].operand)
        elements = reduce(_unfused, written, tile)
        return [elements, last.shaped_like(factor), tile.like(0).shaped_like(shift)]

    elements, factor, shift = choose(large, as_written, [tile, factor, shift])
    return elements.fma(factor, -shift).apply("exp2")


def _reaches(term: Term, limit: Term) -> Term:
    """Whether any element is NaN, or of the limit's magnitude or more."""
    if limit.value.axes:
        return (~(abs(term) < limit)).any()
    return ~(abs(term).reduce("max") < limit)


def _unfused(x: Term, step: Step) -> Term:
    if not step.operand:
        return -x
    operand = Term(x.builder, step.operand)
    if step.function == "mul":
        return x * operand
    if step.function == "from":
        return _difference(operand, x)
    return _difference(x, operand if step.function == "sub" else -operand)


def _skip_unit_factor(b: Builder, op: Op) -> Value | None:
    """`x * select(%rare, k, 1)` as a branch round the multiplies."""
    match op:
        case ops.Apply("mul", (tile, Value(op=ops.Apply("select", (rare, k, one))) as factor)) if (
            constant_of(one) == 1 and not factor.axes and tile.tile.elements >= _LEAST_ELEMENTS
        ):
            x = Term(b, tile)
            return choose(Term(b, rare), lambda: [x * Term(b, k)], [x])[0].value
    return None


def _difference(a: Term, b: Term) -> Term:
    """`a - b` in a form that fuses with nothing. It is still one subtraction in machine code."""
    return b.fma(-1, a)


def _sources(value: Value) -> list[Value]:
    """The floats that a value is scaled or chosen from."""
    op, handed = value.op, []
    if isinstance(op, ops.For | ops.If):
        handed = [block.yields[op.results.index(value)] for block in op.blocks]
    elif isinstance(op, _MOVES) or (isinstance(op, ops.Apply) and op.function in _SCALING):
        handed = op.operands
    return [source for source in handed if source.dtype.is_float]


def _exponent_sums(body: Block) -> set[Op]:
    """The sums and differences that reach an exponential through no other."""
    waiting = [op.arguments[0] for op in body.find(ops.Apply) if op.function in _BASES]
    return {op for op in _origins(waiting) if getattr(op, "function", "") in ("add", "sub")}


def _distances(body: Block) -> set[Op]:
    """The differences from a row's maximum or minimum, which another kernel may exponentiate."""
    return {
        op
        for op in body.find(ops.Apply)
        if op.function == "sub"
        and op.result.dtype.is_float
        and any(isinstance(x, ops.Reduce) and x.kind != "add" for x in _origins(op.operands))
    }


def _origins(values: list[Value]) -> set[Op]:
    """The ops that some values come from by scaling and choosing alone."""
    found, waiting = set[Value](), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += _sources(value)
    return {value.op for value in found if value.op}


def _keep_apart(sums: set[Op], b: Builder, op: Op) -> Value | None:
    if not isinstance(op, ops.Apply) or op not in sums:
        return None
    left, right = (Term(b, value) for value in op.arguments)
    return _difference(left, right if op.function == "sub" else -right).value
