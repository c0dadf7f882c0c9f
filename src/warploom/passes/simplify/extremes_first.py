"""Makes plain reductions of one whose combiner weighs its operands against their maximum.

    %top, %at = reduce(argmax, [%x, %i], n)    →    %top = reduce(max, %x, n)
                                                    %at = reduce(min, select(%x == %top, %i, …), n)

Such a combiner has a *key*, of which it takes the maximum or the minimum. Each other part is a sum,
a maximum or a minimum of `f(a, key)` and `f(b, key)`. Since it is associative, `f` may as well take
the key of the whole axis. Each element is then weighed once, and not at every step of the way.

A loop that gathers the tuples keeps them, so that its threads can meet after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, get_args

from warploom.ir import Builder, Op, Program, Value, ops
from warploom.ir.carries import carriers
from warploom.ir.rewrite import dependencies, rewrite
from warploom.passes.context import Context
from warploom.passes.simplify.cse import tidy


class _Part(NamedTuple):
    kind: ops.Combiner
    term: Value
    """What `a` adds to it, in the monoid's body."""


def extremes_first(program: Program, context: Context) -> None:
    tuples = [op for op in program.body.find(ops.Reduce) if len(op.tiles) > 1]
    loops = program.body.find(ops.For)
    gathered = {op for op in tuples for x in loops if op in x.body.ops and carriers(x, op)}

    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ops.Reduce) or op not in tuples or op in gathered:
            return None
        for key in range(len(op.tiles)):
            if parts := _parts(op.monoid, key):
                return _reduced(b, op, key, parts)
        return None

    if tuples:
        rewrite(program.body, rule)
        tidy(program)


def _parts(monoid: ops.Monoid, key: int) -> list[_Part] | None:
    """Each part of a monoid as a plain reduction, if the part at this place is a key."""
    body, count = monoid.body, len(monoid.identity)
    a, b = body.arguments[:count], body.arguments[count : 2 * count]
    rest = [op for op in body.ops if op is not body.yields[key].op]

    def uses(value: Value, side: Sequence[Value]) -> bool:
        operands = {x for op in dependencies([value], rest) for x in op.operands}
        return not {value, *operands}.isdisjoint(side)

    parts = []
    for result, identity in zip(body.yields, monoid.identity, strict=True):
        kind = next(
            (x for x in get_args(ops.Combiner) if x == getattr(result.op, "function", "")), None
        )
        if (
            not result.op
            or not kind
            or ops.Monoid.plain(kind, result.dtype).identity != (identity,)
        ):
            return None
        terms = [x for x in result.op.operands if uses(x, a) and not uses(x, b)]
        if len(terms) != 1:
            return None
        parts.append(_Part(kind, terms[0]))
    is_key = parts[key].kind != "add" and parts[key].term is a[key]
    return parts if is_key and monoid.commutes else None


def _reduced(b: Builder, op: ops.Reduce, key: int, parts: list[_Part]) -> list[Value]:
    body = op.monoid.body
    extreme = b.reduce(parts[key].kind, op.tiles[key], op.axis)
    known = dict(zip(body.arguments, (*op.tiles, *op.tiles, *op.captures), strict=True))
    known[body.yields[key]] = extreme
    rest = [step for step in body.ops if step.result not in known]
    b.replay(dependencies((part.term for part in parts), rest), known)
    terms = (b.broadcast(known[part.term], op.tile.tile) for part in parts)
    return [b.reduce(part.kind, term, op.axis) for part, term in zip(parts, terms, strict=True)]
