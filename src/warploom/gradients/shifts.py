"""Finds the maxima that only keep exponentials in range, so that no gradient need pass them.

Raising such a `top` by δ adds a multiple of δ to some values, and multiplies others by a power of
two. If all that cancels before any store, `top` may be any number. For a softmax of products the
best number is the log-sum-exp, under which the weights add up to 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf
from typing import Literal, NamedTuple

from warploom.gradients.flatten import Flattened
from warploom.gradients.graph import Graph, Opaque, Recurrence, Write, axes_of, uncast
from warploom.gradients.memory import Memory
from warploom.gradients.spellings import is_exponential
from warploom.ir import Op, Value, constant_of, ops
from warploom.ir.builder import narrowest
from warploom.passes.analysis.formulas import (
    BASES,
    FAR,
    Formula,
    Formulas,
    minus,
    number,
    plus,
    times,
)


class _Change(NamedTuple):
    """`rate * δ` is added, or `2 ** (rate * δ)` multiplies. A guard tests for an empty row."""

    kind: Literal["adds", "scales", "guard", "unknown"]
    rate: Formula = ()


_UNKNOWN, _GUARD = _Change("unknown"), _Change("guard")


def free_shifts(flat: Flattened, memory: Memory) -> set[Value]:
    """The maxima and minima that change no result. It may give them stand-ins."""
    g, found = flat.graph, set()
    for top in reversed([*_extremes(memory.ops)]):
        if _Shift(g, top).cancels(memory.ops):
            found.add(top)
            if (shift := _Shift(g, top, guarded=True)).cancels(memory.ops):
                shift.normalise(flat, memory)
    return found


def _extremes(among: Sequence[Op]) -> Iterator[Value]:
    found: set[Value] = set()
    for op in among:
        is_reduced = isinstance(op, ops.Reduce) and op.kind in ("max", "min")
        is_raised = isinstance(op, ops.Apply) and op.function in ("max", "min")
        if is_reduced or (is_raised and any(uncast(x) in found for x in op.operands)):
            found.add(op.result)
            yield from [op.result] * op.result.dtype.is_float


class _Shift:
    def __init__(self, graph: Graph, top: Value, guarded: bool = False) -> None:
        """A `guarded` one keeps the factors of the shift from 0, so as to divide by them."""
        self.graph, self.top, self.formulas = graph, top, Formulas((), set())
        self.changes = {top: _Change("adds", number(1))}
        """Of the values that change."""
        self._guarded, self._products = guarded, dict[Value, Value]()

    def cancels(self, forward: Sequence[Op]) -> bool:
        for op in forward:
            changes = [self.changes.get(x) for x in op.operands]
            if not any(changes):
                continue
            if isinstance(op, Recurrence) or (isinstance(op, Write) and op.tensor.dtype.is_float):
                return False
            change = self._change(op, changes)
            if change and (change.rate or change in (_UNKNOWN, _GUARD)):
                self.changes |= dict.fromkeys(op.results, change)
        return not any(span.extent in self.changes for span in self.graph.spans.values())

    def _change(self, op: Op, changes: list[_Change | None]) -> _Change | None:
        kinds = [change and change.kind for change in changes]
        rates = [change.rate if change else () for change in changes]
        if isinstance(op, ops.Broadcast):
            return changes[0]
        if isinstance(op, ops.Apply):
            return self._applied(op, kinds, rates)
        if not isinstance(op, ops.Dot | ops.Reduce):
            return _UNKNOWN
        function = op.kind if isinstance(op, ops.Reduce) else "add"
        allowed = {"scales", None} if function == "add" else {"scales", "adds"}
        rate = plus(*rates)
        if not function or not allowed.issuperset(kinds) or self._varies(rate, op.axis):
            return _UNKNOWN
        return _Change("adds" if "adds" in kinds else "scales", rate)

    def _varies(self, rate: Formula, axis: str) -> bool:
        return axis in axes_of(*self.formulas.values(rate))

    def _applied(self, op: ops.Apply, kinds: Sequence[str | None], rates: list[Formula]) -> _Change:
        given, numbers = set(kinds) - {None}, [constant_of(x) for x in op.arguments]
        adds, scales = given == {"adds"}, given == {"scales"}
        same = _Change("adds" if adds else "scales", max(rates))
        match op.function:
            case "add" | "sub" if adds:
                return _Change("adds", plus(*rates) if op.function == "add" else minus(*rates))
            case "mul" | "div" if scales:
                return _Change("scales", plus(*rates) if op.function == "mul" else minus(*rates))
            case "mul" if adds and None in kinds:
                factor, shifted = op.arguments if kinds[1] else op.arguments[::-1]
                if self._guarded and not constant_of(factor):
                    g = self.graph
                    factor = g.select(g.less(g.apply("abs", factor), 1 / FAR), 1 / FAR, factor)
                    self._products[op.result] = _distributed(g, shifted, factor)
                return _Change("adds", times(same.rate, self.formulas.of(factor)))
            case "div" if adds and not kinds[1]:
                inverse = self.graph.apply("div", 1.0, op.arguments[1])
                return _Change("adds", times(same.rate, self.formulas.of(inverse)))
            case "neg" if adds:
                return _Change("adds", minus((), same.rate))
            case "cast" | "neg" | "abs" if op.result.dtype.is_float and scales:
                return same
            case "cast" if op.result.dtype.is_float and adds:
                return same
            case "exp" | "exp2" if adds:
                return _Change("scales", times(same.rate, number(BASES[op.function])))
            case "log" | "log2" if scales:
                base = BASES[op.function.replace("log", "exp")]
                return _Change("adds", times(same.rate, number(1 / base)))
            case "eq" | "ne" | "lt" | "le" if (adds or scales) and _has_limit(same, numbers):
                return _GUARD
            case "and" | "or" | "not" if given == {"guard"}:
                return _GUARD
            case "select" if kinds[0] == "guard" and numbers[1:].count(None) == 1:
                usual = numbers.index(None, 1)
                return self.changes.get(op.arguments[usual], _Change("adds"))
            case "select" | "add" | "sub" | "max" | "min" if adds or scales:
                start = op.function == "select"
                is_free = not start or not kinds[0]
                agree = not minus(*rates[start:]) or _has_limit(same, numbers[start:])
                return same if is_free and agree else _UNKNOWN
        return _UNKNOWN

    def normalise(self, flat: Flattened, memory: Memory) -> None:
        """Make the shift the log-sum-exp, unless rounding that might change the weights."""
        g, top = self.graph, self.top
        reduced = next(x.op for x in g.upstream([top]) if isinstance(x.op, ops.Reduce))
        totals = (
            value
            for value, change in self.changes.items()
            if isinstance(value.op, ops.Reduce) and change.kind == "scales"
            if value.op.kind == "add" and is_exponential(value.op.tile) and value.type == top.type
        )
        total = next(totals, None)
        kept = [flat.totals.get(x) for x in (top, total) if x]
        if not total or not all(kept):
            return
        if not _is_product(reduced.tile) and not _is_stored(total, memory):
            return
        rate = self.changes[total].rate
        factors = self.formulas.values(rate)
        if axes_of(*factors) - axes_of(top) or not memory.active.isdisjoint(g.upstream(factors)):
            return
        g.stand_ins |= self._products
        for value in self.changes:
            flat.totals.pop(value, None)
        g.location = reduced.location
        old = g.emit(Opaque("a statistic", (reduced.tile,)), top.type, total.type)
        for value, like, origin in zip(old, (top, total), filter(None, kept), strict=True):
            flat.origins[value], flat.totals[value], value.hint = origin, origin, like.hint
        distance = g.apply("div", g.apply("log2", old[1]), self.formulas.build(g, rate, top.dtype))
        g.stand_ins[top] = g.select(g.equal(old[1], 0.0), 0.0, g.sub(old[0], distance))
        g.stand_ins[top].hint = "lse"
        g.stand_ins[total] = g.spread(g.constant(1.0, total.dtype), axes_of(total))
        for value in self.changes:
            if isinstance(op := value.op, ops.Apply | ops.Broadcast) and value is not top:
                known = [g.stand_ins.get(x, x) for x in op.operands]
                if isinstance(op, ops.Apply):
                    known = [g.apply(op.function, *known, dtype=value.dtype)]
                if constant_of(known[0]) is not None:
                    g.stand_ins[value] = g.spread(known[0], axes_of(value))


def _distributed(g: Graph, shifted: Value, factor: Value) -> Value:
    """With the scores scaled first, their row's shift need not be in registers so soon."""
    match shifted.op:
        case ops.Apply("sub", (scores, shift)):
            return g.sub(g.mul(scores, factor), g.mul(shift, factor))
    return g.mul(shifted, factor)


def _has_limit(change: _Change, numbers: Sequence[float | None]) -> bool:
    """Whether one of some operands is a number that the change would leave alone."""
    return any(
        x is not None and (abs(x) >= FAR if change.kind == "adds" else not x) for x in numbers
    )


def _is_product(scores: Value) -> bool:
    """Whether scores come from a dot with nothing added, such as a mask of -1e9."""
    match uncast(scores).op:
        case ops.Dot():
            return True
        case ops.Apply("select", (_, *choices)):
            return all(abs(constant_of(x) or 0) == inf or _is_product(x) for x in choices)
        case ops.Apply("mul" | "div" | "tanh" | "fasttanh", operands):
            return any(_is_product(narrowest(x)) for x in operands)
    return False


def _is_stored(total: Value, memory: Memory) -> bool:
    """Whether an output holds the terms of a total, each divided by it."""
    for write in memory.whole_outputs():
        match uncast(write.value).op:
            case ops.Apply("div", (terms, divisor)) if divisor is total and total.op:
                return terms is total.op.operands[0]
    return False
