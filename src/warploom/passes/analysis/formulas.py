"""Tiles as sums of products and powers of two, which show whether a reduction separates.

With `r` a running maximum, `sum(exp2((s - r) * c) * v, n)` has the formula `g * 2 ** (-c * r)`,
where `g` stands for a sum that does not depend on `r`. So one factor repairs the sum when `r`
moves. Products and exponentials get the same formula however they are grouped.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from warploom.ir import Builder, DType, Op, Value, constant_of, ops
from warploom.ir.memo import Memo, Recursion, each
from warploom.ir.rewrite import inputs

LOG2E = math.log2(math.e)
BASES = {"exp": LOG2E, "exp2": 1.0}
LARGEST_EXPONENT = 126.0
"""An exponent that is kept below this counts as itself, since more would soon overflow."""
_MOST_TERMS = 16
_ROUNDING = 2.0**-21
"""Constants that differ by less than this share are taken for roundings of one number."""
FAR = 1e29
"""A maximum beyond this stands for one that has seen nothing."""


class Term(NamedTuple):
    """`2 ** exponent`, times powers of atoms. An atom is the number of an opaque value."""

    powers: tuple[tuple[int, int], ...] = ()
    exponent: Formula = ()


Formula: TypeAlias = tuple[tuple[Term, float], ...]
"""A sum of terms, each with its coefficient. It is sorted, so equal sums compare equal."""


def number(value: float) -> Formula:
    return ((Term(), value),) if value else ()


def plus(*formulas: Formula) -> Formula:
    found: dict[Term, float] = {}
    for term, coefficient in (pair for formula in formulas for pair in formula):
        total = found.get(term, 0.0) + coefficient
        found[term] = total if abs(total) > _ROUNDING * abs(coefficient) else 0.0
    return tuple(sorted(pair for pair in found.items() if pair[1]))


def minus(a: Formula, b: Formula) -> Formula:
    return plus(a, times(b, number(-1)))


def times(a: Formula, b: Formula) -> Formula:
    def product(x: Term, y: Term) -> Term:
        powers = Counter(dict(x.powers))
        powers.update(dict(y.powers))
        return Term(tuple(sorted(p for p in powers.items() if p[1])), plus(x.exponent, y.exponent))

    return plus(tuple((product(x, y), c * d) for x, c in a for y, d in b))


def following(values: Iterable[Value], among: Sequence[Op]) -> set[Value]:
    """Some values, and all that a sequence of ops computes from them."""
    found = set(values)
    for op in among:
        if not found.isdisjoint(inputs(op)):
            found.update(op.results)
    return found


class Formulas:
    """The formulas of values, some of which are `dependent` on what a loop is still computing.

    Of those, `references` are the maxima or minima that others may be measured from.
    """

    def __init__(self, references: Iterable[Value], dependent: set[Value]) -> None:
        self.references, self.dependent = set(references), dependent
        self.of = Memo(self._find)
        self._atoms: list[Value] = []
        self._numbers: dict[tuple[Value, bool], int] = {}
        self._free: set[int] = set()

    def atom(self, value: Value, free: bool = False) -> Formula:
        """A value as it is or, if `free`, the factor of it that depends on nothing."""
        if (value, free) not in self._numbers:
            self._numbers[value, free] = len(self._atoms)
            if free or value not in self.dependent:
                self._free.add(len(self._atoms))
            self._atoms.append(value)
        return ((Term(((self._numbers[value, free], 1),)), 1.0),)

    def values(self, formula: Formula) -> list[Value]:
        """The values that a formula is written in."""
        return [self._atoms[atom] for atom in dict.fromkeys(_atoms(formula))]

    def is_free(self, formula: Formula) -> bool:
        return self._free.issuperset(_atoms(formula))

    def rate(self, formula: Formula, value: Value) -> Formula:
        """The factor of a value, in the terms of a sum that have its first power."""
        ((((own,), _), _),) = self.atom(value)
        linear = tuple((term, c) for term, c in formula if own in term.powers)
        return times(linear, _inverse(self.atom(value)))

    def build(self, b: Builder, formula: Formula, dtype: DType) -> Value:
        """The ops that compute a formula from its `values`."""
        total = None
        for term, coefficient in formula:
            value = b.constant(coefficient, dtype)
            for atom, power in sorted(term.powers, key=lambda pair: pair[1] < 0):
                for _ in range(abs(power)):
                    factor = b.cast(self._atoms[atom], dtype)
                    value = b.apply("mul" if power > 0 else "div", value, factor)
            if term.exponent:
                value = b.mul(value, b.apply("exp2", self.build(b, term.exponent, dtype)))
            total = b.add(total, value) if total else value
        return total or b.constant(0, dtype)

    def usual_choice(self, select: ops.Apply) -> Value | None:
        """What a select gives once a maximum is finite, if it is a guard against an empty one."""
        condition, *choices = select.arguments
        if (answer := self._usual_answer(condition)) is None:
            return None
        usual, rare = choices if answer else choices[::-1]
        is_measured = not any(self.is_free((term,)) for term in self.of(usual))
        return usual if is_measured and constant_of(rare) in (0, 1) else None

    def _usual_answer(self, condition: Value, depth: int = 3) -> bool | None:
        match condition.op if depth else None:
            case ops.Broadcast(tile=tile):
                return self._usual_answer(tile, depth - 1)
            case ops.Apply("not", (operand,)):
                answer = self._usual_answer(operand, depth - 1)
                return None if answer is None else not answer
            case ops.Apply("and" | "or" as function, operands):
                answers = {self._usual_answer(x, depth - 1) for x in operands}
                decisive = function == "or"
                return (
                    decisive if decisive in answers else None if None in answers else not decisive
                )
            case ops.Apply("eq" | "ne" | "lt" | "le" as function, (a, b)):
                for tested, limit, sign in (a, constant_of(b), 1), (b, constant_of(a), -1):
                    if limit and abs(limit) >= FAR and self.is_shift(tested):
                        return function == "ne" if function in ("eq", "ne") else sign * limit > 0
        return None

    def is_shift(self, value: Value) -> bool:
        """Whether a value is a multiple of a reference, or the magnitude of one."""
        if isinstance(value.op, ops.Apply) and value.op.function == "abs":
            (value,) = value.op.arguments
        formula = self.of(value)
        return any(
            self.is_free(rate) and not minus(formula, times(rate, self.atom(reference)))
            for reference in self.references.intersection(self.values(formula))
            for rate in [self.rate(formula, reference)]
        )

    def _find(self, value: Value) -> Recursion[Value, Formula]:
        found, op = None, value.op
        if value in self.references or not op:
            return self.atom(value)
        if isinstance(op, ops.Constant) and math.isfinite(op.value):
            return number(float(op.value))
        if isinstance(op, ops.Broadcast):
            return (yield op.tile)
        if isinstance(op, ops.Apply):
            found = self._applied(op, (yield from each(op.arguments)))
        elif value in self.dependent and isinstance(op, ops.Reduce) and op.kind == "add":
            found = self._summed(op.result, (yield op.tile), op.axis)
        elif value in self.dependent and isinstance(op, ops.Dot):
            found = self._summed(op.result, times((yield op.a), (yield op.b)), op.axis)
            if found is not None and op.accumulator:
                found = plus(found, (yield op.accumulator))
        return found if found is not None and len(found) <= _MOST_TERMS else self.atom(value)

    def _applied(self, op: ops.Apply, operands: list[Formula]) -> Formula | None:
        match op.function, operands:
            case "add", _:
                return plus(*operands)
            case "sub", (a, b):
                return minus(a, b)
            case "neg", (a,):
                return minus((), a)
            case "select", (_, a, b) if op.result in self.dependent:
                if (condition := op.arguments[0]) not in self.dependent:
                    return plus(b, times(self.atom(condition), minus(a, b)))
                return self.of(usual) if (usual := self.usual_choice(op)) else None
        if not op.result.dtype.is_float:
            return None
        match op.function, operands:
            case "mul", (a, b):
                return times(a, b)
            case "div" | "fastdiv", (a, b):
                return times(a, _inverse(b if len(b) == 1 else self.atom(op.arguments[1])))
            case "exp" | "exp2" as function, (a,):
                match op.arguments[0].op:
                    case ops.Apply("min", (x, most)) if constant_of(most) == LARGEST_EXPONENT:
                        a = self.of(x) if function == "exp2" else a
                return ((Term((), times(a, number(BASES[function]))), 1.0),)
            case "cast", (a,) if (source := op.arguments[0].dtype).is_float:
                # To round a weight is harmless. A rounded maximum is another maximum.
                factors = tuple((Term(term.powers), c) for term, c in a)
                is_exact = source.bits < op.result.dtype.bits or _was(op.arguments[0], op.result)
                return a if is_exact or self.is_free(factors) else None
        return None

    def _summed(self, total: Value, formula: Formula, axis: str) -> Formula | None:
        """A sum along an axis, if all its terms depend on the rest by one factor without it."""
        exponents = set()
        for term, _ in formula:
            exponents.add(tuple(pair for pair in term.exponent if not self.is_free((pair,))))
            if not self.is_free(((Term(term.powers), 1.0),)):
                return None
        if len(exponents) != 1 or any(axis in x.tile.sizes for x in self.values(*exponents)):
            return None
        return times(self.atom(total, free=True), ((Term((), *exponents), 1.0),))


def _was(extreme: Value, narrow: Value) -> bool:
    """Whether a value is the maximum or minimum of elements that were of a narrower dtype."""
    match extreme.op:
        case ops.Reduce("max" | "min", (Value(op=ops.Apply("cast", (elements,))),)):
            return elements.dtype == narrow.dtype
    return False


def _atoms(formula: Formula) -> Iterable[int]:
    for term, _ in formula:
        yield from (atom for atom, _ in term.powers)
        yield from _atoms(term.exponent)


def _inverse(formula: Formula) -> Formula:
    ((term, coefficient),) = formula
    powers = tuple((atom, -power) for atom, power in term.powers)
    return ((Term(powers, minus((), term.exponent)), 1 / coefficient),)


def weight(b: Builder, distance: Value, rate: Value, bounded: bool = False) -> Value:
    """`2 ** (distance * rate)`. A `bounded` one stays finite, so that it turns 0 into 0."""
    if bounded:
        return b.apply("exp2", b.apply("min", b.mul(distance, rate), LARGEST_EXPONENT))
    known = constant_of(rate)
    if known and math.isclose(known, LOG2E, rel_tol=2.0 ** (9 - distance.dtype.bits)):
        return b.apply("exp", distance)
    return b.apply("exp2", b.mul(distance, rate))
