"""Says whether a serial loop is an associative reduction, so that several blocks can share it.

Each value that the loop carries must be of one of these kinds. `t` depends on nothing carried.

| Kind | Update | A share starts from | Two shares merge by |
|---|---|---|---|
| Fold | `x + t`, `max(x, t)` and the like | The identity | The same function |
| Selection | Comparisons and choices, as for an argmax | The initial value | The same update |
| Rescaled sum | `x * h(r') / h(r) + t * h(r')` | 0 | `x * h(merged r) / h(r)`, added up |

In the last, `r` is a carried maximum or minimum that moves to `r'`, and `h` is an exponential. So
`x / h(r)` is a plain sum. That is the online softmax, which `formulas.py` finds in any spelling.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from math import inf
from typing import NamedTuple, cast

from warploom.ir import Block, Builder, Effect, Op, Value, constant_of, ops
from warploom.ir.rewrite import clone, dependencies, effects, rewrite, substitute, values_in
from warploom.passes.analysis.formulas import (
    Formula,
    Formulas,
    Term,
    following,
    minus,
    times,
    weight,
)
from warploom.passes.analysis.selections import selection

State = Sequence[Value]
"""One value for each that a loop carries."""

_IDEMPOTENT = ("max", "min", "and", "or")
_IDENTITIES = {"add": 0, "xor": 0, "mul": 1}


class _Rescaled(NamedTuple):
    """A sum that is proportional to `2 ** (-rate * r)`, for the carried `r` at `reference`."""

    reference: int
    rate: Formula


class Reduction:
    """A loop's carried values by kind. It is one if there is no `stranger`."""

    def __init__(self, loop: ops.For) -> None:
        self.loop, self.folds = loop, dict[int, str]()
        dependent = following(loop.carried, loop.body.ops)
        for place, (old, new) in enumerate(zip(loop.carried, loop.body.yields, strict=True)):
            if function := _fold(old, new, dependent):
                self.folds[place] = function
        self.selections = _selections(loop, self.folds, dependent)
        extremes = [place for place, function in self.folds.items() if function in ("max", "min")]
        extremes += [place for places in self.selections for place in places]
        ends = [row[place] for place in extremes for row in (loop.carried, loop.body.yields)]
        self.formulas, self.sums = Formulas(ends, dependent), dict[int, _Rescaled]()
        self.stranger: Value | None = None
        """A carried value of no known kind."""
        for place, new in enumerate(loop.body.yields):
            if place not in self.folds and place not in extremes and not self._sum(place, extremes):
                self.stranger = self.stranger or new

    def _sum(self, place: int, extremes: list[int]) -> bool:
        """Note a value's kind if it is a sum, whether plain or rescaled."""
        loop, formulas = self.loop, self.formulas
        old, update = loop.carried[place], formulas.of(loop.body.yields[place])
        shrink = formulas.rate(update, old)
        if len(shrink) != 1 or shrink[0][0].powers or shrink[0][1] != 1:
            return False
        added, exponent = minus(update, times(shrink, formulas.atom(old))), shrink[0][0].exponent
        if not exponent and formulas.is_free(added):
            self.folds[place] = "add"
            return True
        varying = following([loop.counter, *loop.carried], loop.body.ops)
        for reference in extremes:
            before, after = loop.carried[reference], loop.body.yields[reference]
            rate = formulas.rate(exponent, before)
            if any(x in varying or loop.axis in x.tile.sizes for x in formulas.values(rate)):
                continue
            was, now = (times(rate, formulas.atom(x)) for x in (before, after))
            unscaled = times(added, ((Term((), now), 1.0),))
            if not minus(exponent, minus(was, now)) and formulas.is_free(unscaled):
                self.sums[place] = _Rescaled(reference, rate)
                return True
        return False

    def identity(self, b: Builder) -> tuple[Value, ...]:
        """The state that a share starts from. Merging the initial values with it changes nothing.

        A maximum starts from its initial value, which keeps it as finite as the author made it.
        """
        functions = self.folds | dict.fromkeys(self.sums, "add")
        return tuple(
            b.broadcast(b.constant(_IDENTITIES[functions[place]], first.dtype), first.tile)
            if functions.get(place) in _IDENTITIES
            else first
            for place, first in enumerate(self.loop.initial)
        )

    def merge(self, b: Builder, states: Sequence[State], across: str | None = None) -> list[Value]:
        """One state for several in order. A state with the axis `across` counts as many."""

        def fold(function: str, values: Sequence[Value]) -> Value:
            return reduce(partial(b.apply, function), (along(function, x) for x in values))

        def along(function: str, value: Value) -> Value:
            if not across or across not in value.tile.sizes:
                return value
            op = ops.Reduce(cast(ops.Combiner, function), value, across)
            return b.value(op, value.tile.without(across))

        columns = list(zip(*states, strict=True))
        merged = {place: fold(function, columns[place]) for place, function in self.folds.items()}
        for places, combiner in self.selections.items():
            rows = ([state[place] for place in places] for state in states)
            merged |= zip(places, reduce(partial(_combine, b, combiner), rows), strict=True)
        for place, (reference, rate) in self.sums.items():
            dtype = columns[place][0].dtype
            factor, top = self._invariant(b, rate, columns[place][0]), merged[reference]
            terms = []
            for total, own in zip(columns[place], columns[reference], strict=True):
                if constant_of(total) != 0 or len(states) == 1:
                    distance = b.sub(b.cast(own, dtype), b.cast(top, dtype))
                    distance = b.select(b.equal(own, top), 0.0, distance)  # Both may be -inf.
                    terms.append(b.mul(total, weight(b, distance, factor, bounded=True)))
            merged[place] = fold("add", terms)
        return [merged[place] for place in range(len(columns))]

    @property
    def merges_along_an_axis(self) -> bool:
        """Whether `merge` takes `across`."""
        narrow = any(self.loop.carried[place].dtype.bits < 32 for place in self.folds | self.sums)
        plain = set(self.folds.values()) <= {"add", "max", "min"}
        return plain and not narrow and not self.selections

    def _invariant(self, b: Builder, formula: Formula, like: Value) -> Value:
        """A formula's value outside the loop, where the loop's body may compute parts of it."""
        mapping: dict[Value, Value] = {}
        recipe = dependencies(self.formulas.values(formula), self.loop.body.ops)
        b.block.ops += [clone(op, mapping) for op in recipe]
        with b.inside(Block()) as built:
            built.yields = (self.formulas.build(b, formula, like.dtype),)
        substitute(built, mapping)
        b.block.ops += built.ops
        return built.yields[0]

    def guard_shifts(self) -> None:
        """Change the loop so that a share whose scores are all -inf has weights of 0, not NaN.

        The whole loop may never meet that case, as under a causal mask.
        """
        loop, formulas = self.loop, self.formulas
        tops = {
            loop.body.yields[x.reference]: loop.initial[x.reference] for x in self.sums.values()
        }

        def guarded(b: Builder, shift: Value) -> Value:
            top = next((x for x in formulas.values(formulas.of(shift)) if x in tops), None)
            if not top or not formulas.is_shift(shift):
                return shift
            is_finite = shift is top and (x := constant_of(tops[top])) is not None and abs(x) < inf
            if is_finite or (shift is not top and getattr(shift.op, "function", "") == "select"):
                return shift
            overflows = b.equal(b.apply("abs", shift), inf)
            return b.select(b.apply("and", overflows, b.equal(top, tops[top])), 0.0, shift)

        def rule(b: Builder, op: Op) -> None:
            if isinstance(op, ops.Apply) and op.function in ("add", "sub"):
                op.arguments = tuple(guarded(b, x) for x in op.arguments)

        if tops:
            rewrite(loop.body, rule)


def _fold(old: Value, new: Value, dependent: set[Value]) -> str | None:
    """The function, if a value is combined by one with what depends on nothing carried."""
    function, value = getattr(new.op, "function", ""), new
    while isinstance(op := value.op, ops.Apply) and op.function == function:
        if len(inner := [x for x in op.arguments if x in dependent]) != 1:
            return None
        (value,) = inner
    return function if value is old and function in (*_IDEMPOTENT, *_IDENTITIES) else None


def _selections(
    loop: ops.For, folds: dict[int, str], dependent: set[Value]
) -> dict[tuple[int, ...], Block]:
    """Each selection, by the places of the values that take part in it."""
    found = {}
    for place, new in enumerate(loop.body.yields):
        if place not in folds and getattr(new.op, "function", "") == "select":
            read = {x for op in dependencies([new], loop.body.ops) for x in op.operands}
            places = tuple(i for i, old in enumerate(loop.carried) if old in read)
            if place in places and (combiner := selection(loop, places, dependent)):
                found[places] = combiner
    return found


def _combine(b: Builder, combiner: Block, first: State, second: State) -> list[Value]:
    """A function of scalars, applied to tiles."""
    known = dict(zip(combiner.arguments, [*first, *second], strict=True))
    for op in combiner.find(ops.Apply):
        known[op.result] = b.apply(op.function, *(known[x] for x in op.arguments))
    return [known[value] for value in combiner.yields]


def shared_reduction(loop: ops.Parallel) -> Reduction | None:
    """The serial loop of a parallel one that several blocks could share, if there is one."""
    candidates = (op for op in loop.body.ops if isinstance(op, ops.For) and op.axis)
    return next((Reduction(op) for op in candidates if not why_not_shared(op, loop)), None)


def why_not_shared(serial: ops.For, loop: ops.Parallel) -> str | None:
    """Why several blocks cannot share a serial loop that is somewhere within a parallel one."""
    if serial not in loop.body.ops or loop.body.find(ops.Parallel):
        return "it is not directly within a lone parallel loop"
    before = loop.body.ops[: loop.body.ops.index(serial)]
    if not serial.results or any(effects(op) & ~Effect.READ for op in (*before, serial)):
        return "it carries nothing, or something is written before its end"
    if any(op.blocks for op in before):
        return "another loop or a branch comes before it"
    if not all(set(filter(None, loop.axes)) <= set(x.tile.sizes) for x in serial.results):
        return "it carries a tile that lacks one of the parallel axes"
    if stranger := Reduction(serial).stranger:
        name = stranger.hint or "a value that it carries"
        return (
            f"{name} is no sum, maximum or minimum, no position of one, "
            "and no sum of exponentials that are measured from a running maximum"
        )
    return None


def has_own_bounds(serial: ops.For, loop: ops.Parallel) -> bool:
    """Whether a serial loop's bounds may differ between the iterations of the parallel one."""
    return not set(values_in(loop.body)).isdisjoint((serial.start, serial.stop))


def explain_refusal(loops: Sequence[ops.Parallel], axis: str | None = None) -> str:
    """A hint for a schedule that asks to share the loop over an axis, or any loop."""
    for loop in loops:
        for serial in loop.body.find(ops.For):
            if serial.axis and axis in (None, serial.axis):
                return why_not_shared(serial, loop) or "its parallel loop runs more than once"
    return "it must be a wl.serial loop that carries sums, maxima or an online softmax"
