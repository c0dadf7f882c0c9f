"""Finds the iterations of a loop in which the masks that move with its counter hide nothing.

A comparison of positions has one answer over a whole tile while the counter is on one side of a
bound. `&` intersects such ranges of the counter, `|` unites them, and `~` swaps the answers.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from math import inf

from warploom.ir import Builder, Op, Value, constant_of, ops
from warploom.ir.dtypes import bool_
from warploom.ir.rewrite import values_in
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.comparisons import inequality, within
from warploom.passes.analysis.dots import sources
from warploom.passes.analysis.value_ranges import ValueRanges

_DEEPEST_UNION = 6
"""How far below an `|` its operands are followed."""
_LIKE_INFINITY = 1e4
"""Authors hide a score with a constant of at least this magnitude."""
_POSITIONAL = ops.Iota | ops.Constant | ops.Apply | ops.Broadcast | ops.Convert | ops.Repeat


@dataclass(frozen=True, eq=False)
class _Bound:
    """A comparison has one answer throughout the tile while `excess` is negative."""

    comparison: Value
    excess: Affine
    rate: int
    """The counter's factor in `excess`. It is positive in an upper bound."""


@dataclass(frozen=True, eq=False)
class _Joined:
    """The intersection of some ranges, or else their union."""

    parts: tuple[_Range, ...]
    intersects: bool


_Range = _Bound | _Joined


def _bounds(range_: _Range) -> list[_Bound]:
    if isinstance(range_, _Bound):
        return [range_]
    return [bound for part in range_.parts for bound in _bounds(part)]


def _has_lower_bound(range_: _Range) -> bool:
    return any(bound.rate < 0 for bound in _bounds(range_))


class MovingMasks:
    """The range of a loop's counter that is free of masks, and what is known there.

    Unless it `may_start_late`, the masks of the low edge stay in it.
    """

    def __init__(self, loop: ops.For, ranges: ValueRanges, may_start_late: bool) -> None:
        self.loop, self.inside = loop, set(values_in(loop.body))
        self.forms = {
            op.result: form
            for op in loop.body.find(ops.Apply)
            if (form := inequality(op.result, ranges)) and form.is_regular
            if self.inside.intersection(form.terms) <= {loop.counter}
        }
        self.staying: dict[Value, str] = {}
        """Why a mask stays in every iteration."""
        self.goals = self._choose_goals(may_start_late)
        """The masks that set the range, each with its answer there."""
        self.known = self._implied() | {mask: answer for mask, (answer, _) in self.goals.items()}

    @property
    def starts_late(self) -> bool:
        return any(_has_lower_bound(range_) for _, range_ in self.goals.values())

    def build(self, builder: Builder) -> tuple[Value, Value]:
        """The least counter of the range, and the one at which it stops."""
        loop = self.loop
        whole = _Joined(tuple(range_ for _, range_ in self.goals.values()), intersects=True)
        first, last = self._ends(builder, whole)
        compared = [*(bound.comparison for bound in _bounds(whole)), *self.known]
        forms = [self.forms[mask] for mask in compared if mask in self.forms]
        wide = dict.fromkeys(term for form in forms for term in form.wide)
        terms = [x for y in wide for x in ((loop.start, loop.stop) if y is loop.counter else [y])]
        # Where a comparison might wrap around, the range is empty.
        if safe := builder.all_of(within(builder, terms, min(form.limit for form in forms))):
            last = builder.apply("min", last, builder.select(safe, loop.stop, loop.start))
        return first, last

    def _ends(self, builder: Builder, range_: _Range) -> tuple[Value, Value]:
        loop = self.loop
        if isinstance(range_, _Bound) and not range_.rate:
            holds = builder.less(range_.excess.build(builder), 0)
            return loop.start, builder.select(holds, loop.stop, loop.start)
        if isinstance(range_, _Bound):
            rest = range_.excess - Affine(terms={loop.counter: range_.rate})
            if range_.rate > 0:
                return loop.start, builder.ceildiv((rest * -1).build(builder), range_.rate)
            return builder.add(builder.floordiv(rest.build(builder), -range_.rate), 1), loop.stop
        firsts, lasts = zip(*(self._ends(builder, part) for part in range_.parts), strict=True)
        if range_.intersects:
            return (
                reduce(partial(builder.apply, "max"), firsts, loop.start),
                reduce(partial(builder.apply, "min"), lasts, loop.stop),
            )
        return reduce(partial(_union, builder), zip(firsts, lasts, strict=True))

    def _choose_goals(self, may_start_late: bool) -> dict[Value, tuple[bool, _Range]]:
        body = self.loop.body
        wanted: dict[Value, tuple[bool, _Range]] = {}
        for mask, answer in _parts([x for op in body.walk() if (x := _hides_nothing(op))]):
            if not mask.axes or mask not in self.inside:
                continue
            if range_ := self._range(mask, answer):
                wanted.setdefault(mask, (answer, range_))
            elif self.loop.axis in mask.tile.sizes and _compares_positions(mask):
                self.staying[mask] = "it is not an inequality between sums of positions and scalars"
        decided = {bound.comparison for _, x in wanted.values() for bound in _bounds(x)}
        if not may_start_late:
            wanted = {mask: goal for mask, goal in wanted.items() if not _has_lower_bound(goal[1])}
        singles = [x for _, x in wanted.values() if isinstance(x, _Bound)]
        for low, both in _without_counter(singles):
            if both.is_constant and both.constant >= 0 and low.comparison in wanted:
                del wanted[low.comparison]
                self.staying[low.comparison] = "it and another mask leave no tile whole"
        if not any(_has_lower_bound(range_) for _, range_ in wanted.values()):
            # The range starts with the loop, so other comparisons can keep their first answer.
            for mask in self.forms:
                if mask.axes and mask not in decided and (rate := self._bound(mask, True).rate):
                    wanted[mask] = rate > 0, self._bound(mask, rate > 0)
        if wanted:  # The few tiles at such an edge can run in the masked loop, if there is one.
            wanted |= {mask: (True, self._bound(mask, True)) for mask in self._summed_edges()}
        return {x: wanted[x] for op in body.walk() for x in op.results if x in wanted}

    def _summed_edges(self) -> Iterator[Value]:
        """The masks that zero an operand where a parallel axis ends, for a dot that sums it."""
        summed = [[dot.axis] for dot in self.loop.body.find(ops.Dot)]
        for op in self.loop.body.find(ops.Apply):
            if op.function == "select" and (mask := op.arguments[0]) in self.forms:
                bound = self._bound(mask, True)
                if bound.excess.terms and not bound.rate and [*mask.tile.sizes] in summed:
                    yield mask

    def _bound(self, comparison: Value, answer: bool) -> _Bound:
        shortfall = self.forms[comparison].shortfall
        excess = (shortfall if answer else Affine(-1) - shortfall).highest
        return _Bound(comparison, excess, excess.terms.get(self.loop.counter, 0))

    def _range(self, mask: Value, answer: bool, depth: int = 0) -> _Range | None:
        """Values of the counter for which a mask has an answer everywhere."""
        if mask in self.forms:
            bound = self._bound(mask, answer)
            return bound if bound.rate else None
        operands, needs_all = _operands(mask, answer)
        if depth > _DEEPEST_UNION:
            return None
        parts = tuple(filter(None, (self._range(*operand, depth + 1) for operand in operands)))
        if not parts or (needs_all and len(parts) < len(operands)):
            return None
        return parts[0] if len(parts) == 1 else _Joined(parts, needs_all)

    def _implied(self) -> dict[Value, bool]:
        """The comparisons whose answers follow from one bound, or from a lower and an upper one."""
        singles = [x for _, x in self.goals.values() if isinstance(x, _Bound)]
        tightest: dict[Hashable, float] = {}
        for excess in [x.excess for x in singles] + [x for _, x in _without_counter(singles)]:
            key = frozenset(excess.terms.items())
            tightest[key] = max(excess.constant, tightest.get(key, -inf))
        return {
            mask: answer
            for mask, answer in product(self.forms, (True, False))
            if (excess := self._bound(mask, answer).excess).terms
            and excess.constant <= tightest.get(frozenset(excess.terms.items()), -inf)
        }


def _without_counter(bounds: list[_Bound]) -> Iterator[tuple[_Bound, Affine]]:
    """Lower bounds, each with a sum that is negative if it and an upper bound both hold."""
    lower = [bound for bound in bounds if bound.rate < 0]
    for low, high in product(lower, bounds):
        if high.rate == -low.rate:
            yield low, low.excess + high.excess + Affine(1)


def _union(builder: Builder, a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
    """Two ranges as one if they meet, and otherwise the longer."""
    (a_first, a_last), (b_first, b_last) = a, b
    meet = builder.apply(
        "le", builder.apply("max", a_first, b_first), builder.apply("min", a_last, b_last)
    )
    longer = builder.less(builder.sub(b_last, b_first), builder.sub(a_last, a_first))
    first, last = (
        builder.select(meet, builder.apply(outer, x, y), builder.select(longer, x, y))
        for outer, x, y in (("min", a_first, b_first), ("max", a_last, b_last))
    )
    return first, last


def _operands(mask: Value, answer: bool) -> tuple[list[tuple[Value, bool]], bool]:
    """The answers of a mask's operands that give it an answer, and whether it needs them all."""
    match mask.op:
        case ops.Apply("and" | "or" as function, arguments):
            return [(x, answer) for x in arguments], answer == (function == "and")
        case ops.Apply("not", (operand,)):
            return [(operand, not answer)], True
        case ops.Broadcast(tile=operand) | ops.Convert(tile=operand):
            return [(operand, answer)], True
    return [], False


def _parts(goals: list[tuple[Value, bool]]) -> Iterator[tuple[Value, bool]]:
    """The smallest masks that must each have an answer, for some masks to have theirs."""
    pending, seen = goals[::-1], set()
    while pending:
        if (goal := pending.pop()) not in seen:
            seen.add(goal)
            operands, needs_all = _operands(*goal)
            if needs_all:
                pending += operands
            else:
                yield goal


def _hides_nothing(op: Op) -> tuple[Value, bool] | None:
    """The mask that an op applies, and its answer at the positions that are not hidden."""
    match op:
        case ops.Load() | ops.Store() | ops.Atomic() | ops.CopyIn() if op.mask:
            return op.mask, True
        case ops.Apply("cast", (mask,)) if mask.dtype == bool_:
            return mask, True
        case ops.Apply("select", (mask, a, b)) if _substance(a) != _substance(b):
            return mask, _substance(a) > _substance(b)
    return None


def _compares_positions(mask: Value) -> bool:
    """Nobody expects a mask that depends on a tile of data to leave the loop."""
    made_of = sources([mask], any_rank=True)
    return all(isinstance(x.op, _POSITIONAL) and not x.dtype.is_float for x in made_of)


def _substance(value: Value) -> tuple[int, bool, bool]:
    """Of a select's two choices, the one for hidden positions has less of this."""
    if (number := constant_of(value)) is not None:
        return -1, abs(number) < _LIKE_INFINITY, number != 0
    return len((value.op.tile if isinstance(value.op, ops.Broadcast) else value).axes), True, True
