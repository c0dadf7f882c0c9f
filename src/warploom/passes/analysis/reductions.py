"""Says whether a serial loop is an associative reduction, so that several blocks can share it.

Each value that the loop carries must be of one of these kinds. `t` depends on nothing carried.

| Kind | Update | A share starts from | Two shares merge by |
|---|---|---|---|
| Fold | `x + t`, `max(x, t)` and the like | The identity | The same function |
| Combined | `combine(x, wl.reduce(combine, t))` | Its identity | The author's combiner |
| Selection | Comparisons and choices, as for an argmax | The initial value | The same update |
| Rescaled sum | `x * h(r') / h(r) + t * h(r')` | 0 | `x * h(merged r) / h(r)`, added up |

In the last, `r` is a carried maximum or minimum that moves to `r'`, and `h` is an exponential. So
`x / h(r)` is a plain sum. That is the online softmax, which `formulas.py` finds in any spelling.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import inf
from typing import NamedTuple, cast

from warploom.ir import Block, Builder, Effect, Op, Value, constant_of, ops
from warploom.ir.aliasing import may_overlap
from warploom.ir.arithmetic import Number
from warploom.ir.carries import carriers
from warploom.ir.rewrite import captures, dependencies, effects, inline, inputs, rewrite, values_in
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
Places = tuple[int, ...]

LONGEST_REPEATED = 256
"""The positions of an earlier loop that each share may walk again."""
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
        self.varying = following([loop.counter, *loop.carried], loop.body.ops)
        self.combined = dict(self._find_combined(dependent))
        taken = {*self.folds, *(place for places in self.combined for place in places)}
        self.selections = _selections(loop, taken, dependent)
        extremes = [place for place, function in self.folds.items() if function in ("max", "min")]
        extremes += [place for places in self.selections for place in places]
        ends = [row[place] for place in extremes for row in (loop.carried, loop.body.yields)]
        self.formulas, self.sums = Formulas(ends, dependent), dict[int, _Rescaled]()
        self.stranger: Value | None = None
        """A carried value of no known kind."""
        for place, new in enumerate(loop.body.yields):
            if place not in {*taken, *extremes} and not self._sum(place, extremes):
                self.stranger = self.stranger or new

    def _is_invariant(self, values: Sequence[Value]) -> bool:
        return not any(x in self.varying or self.loop.axis in x.tile.sizes for x in values)

    def _find_combined(self, dependent: set[Value]) -> Iterator[tuple[Places, ops.Reduce]]:
        for op in self.loop.body.ops:
            if isinstance(op, ops.Reduce) and not op.kind and dependent.isdisjoint(op.results):
                for monoid in (op.monoid, op.monoid.flipped) * self._is_invariant(op.captures):
                    twin = replace(op, combiner=monoid)
                    twin.results = op.results
                    if places := carriers(self.loop, twin):
                        yield tuple(places), twin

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
        for reference in extremes:
            before, after = loop.carried[reference], loop.body.yields[reference]
            rate = formulas.rate(exponent, before)
            if not self._is_invariant(formulas.values(rate)):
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
        numbers: dict[int, Number] = dict.fromkeys(self.sums, 0)
        numbers |= {place: _IDENTITIES[x] for place, x in self.folds.items() if x in _IDENTITIES}
        for places, op in self.combined.items():
            numbers |= zip(places, op.monoid.identity, strict=True)
        return tuple(
            b.broadcast(b.constant(numbers[place], x.dtype), x.tile) if place in numbers else x
            for place, x in enumerate(self.loop.initial)
        )

    def merge(self, b: Builder, states: Sequence[State], across: str | None = None) -> list[Value]:
        """One state for several, in the loop's order.

        A state with the axis `across` stands for one at each position, in ascending order.
        """

        def is_stack(value: Value) -> bool:
            return across in value.tile.sizes

        def fold(function: str, values: Sequence[Value]) -> Value:
            combiner = cast(ops.Combiner, function)
            parts = (b.reduce(combiner, x, across) if across and is_stack(x) else x for x in values)
            return reduce(partial(b.apply, function), parts)

        def combine(places: Places, monoid: ops.Monoid, more: State) -> State:
            rows: list[State] = [[state[place] for place in places] for state in states]
            for number, row in enumerate(rows):
                if across and is_stack(row[0]):
                    ordered = monoid.flipped if self.loop.reverse else monoid
                    op = ops.Reduce(ordered, tuple(row), across, tuple(more))
                    rows[number] = b.emit(op, *op.total_types)
            return reduce(lambda x, y: b.combine(monoid, x, y, more), rows)

        columns = list(zip(*states, strict=True))
        merged = {place: fold(function, columns[place]) for place, function in self.folds.items()}
        for places, monoid in self.selections.items():
            merged |= zip(places, combine(places, monoid, ()), strict=True)
        for places, op in self.combined.items():
            more = self._outside(b, Block(yields=op.captures))
            merged |= zip(places, combine(places, op.monoid, more), strict=True)
        for place, (reference, rate) in self.sums.items():
            dtype, top, terms = columns[place][0].dtype, merged[reference], []
            with b.inside(Block()) as recipe:
                recipe.yields = (self.formulas.build(b, rate, dtype),)
            (factor,) = self._outside(b, recipe)
            for total, own in zip(columns[place], columns[reference], strict=True):
                if constant_of(total) != 0:
                    distance = b.sub(b.cast(own, dtype), b.cast(top, dtype))
                    distance = b.select(b.equal(own, top), 0.0, distance)  # Both may be -inf.
                    terms.append(b.mul(total, weight(b, distance, factor, bounded=True)))
            merged[place] = fold("add", terms)
        return [merged[place] for place in range(len(columns))]

    @property
    def only_adds(self) -> bool:
        return [*self.folds.values()] == ["add"] * len(self.loop.carried)

    def merges_along_an_axis(self, around: ops.Parallel) -> bool:
        """Whether `merge` takes `across`. The tiles of a later loop's dots have no room for it."""
        loop, chosen = self.loop, [place for places in self.selections for place in places]
        return (
            all(value.dtype.bits >= 32 for value in loop.carried)
            and set(self.folds.values()) <= {"add", "max", "min"}
            and all(constant_of(loop.initial[place]) is not None for place in chosen)
            and not any(walk.body.find(ops.Dot) for walk in later_walks(loop, around))
        )

    def _outside(self, b: Builder, block: Block) -> State:
        """What a block yields, outside the loop, although it uses the loop's invariant values."""
        recipe = dependencies(captures(block), self.loop.body.ops)
        return inline(b, Block((), recipe + block.ops, block.yields), ())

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


def _selections(loop: ops.For, taken: set[int], dependent: set[Value]) -> dict[Places, ops.Monoid]:
    """Each selection, by the places of the values that take part in it."""
    found = {}
    for place, new in enumerate(loop.body.yields):
        if place not in taken and getattr(new.op, "function", "") == "select":
            read = {x for op in dependencies([new], loop.body.ops) for x in op.operands}
            places = tuple(i for i, old in enumerate(loop.carried) if old in read)
            if place in places and (combiner := selection(loop, places, dependent)):
                found[places] = combiner
    return found


def shared_reduction(
    loop: ops.Parallel, wanted: Container[str | None] = (), with_fission: bool = False
) -> Reduction | None:
    """The last serial loop of a parallel one that blocks could share, or one over a wanted axis."""
    candidates = [op for op in reversed(loop.body.ops) if isinstance(op, ops.For) and op.axis]
    candidates.sort(key=lambda op: op.axis not in wanted)
    possible = (op for op in candidates if not why_not_shared(op, loop, with_fission))
    return next(map(Reduction, possible), None)


def stores_before(serial: ops.For, body: Block) -> list[ops.Store]:
    """The stores of a block that precede one of its loops, if nothing else writes until its end."""
    writers = [op for op in body.ops[: body.ops.index(serial) + 1] if effects(op) & ~Effect.READ]
    stores = [op for op in writers if isinstance(op, ops.Store)]
    return stores if stores == writers else []


def _overwrite_inputs(stores: list[ops.Store], serial: ops.For, body: Block) -> bool:
    """Whether some stores could not run before all else that a block does."""
    rest = [op for op in body.ops if op not in stores]
    kept = dependencies([x for op in rest[rest.index(serial) :] for x in inputs(op)], rest)
    return any(
        may_overlap(load.tensor, store.tensor)
        for store in stores
        for op in kept
        if body.ops.index(op) < body.ops.index(store)
        for load in Block((), [op]).find(ops.Load)
    )


def why_not_shared(serial: ops.For, loop: ops.Parallel, with_fission: bool = False) -> str | None:
    """Why several blocks cannot share a serial loop that is somewhere within a parallel one.

    `with_fission`, the stores that come before it would get a parallel loop of their own.
    """
    if serial not in loop.body.ops or loop.body.find(ops.Parallel):
        return "it is not directly within a lone parallel loop"
    before = loop.body.ops[: loop.body.ops.index(serial)]
    moved = stores_before(serial, loop.body) if with_fission else []
    others = [op for op in (*before, serial) if op not in moved]
    if not serial.results or any(effects(op) & ~Effect.READ for op in others):
        return "it carries nothing, or something is written before its end"
    if _overwrite_inputs(moved, serial, loop.body):
        return "a store before it overwrites what an earlier load reads"
    if any(op.blocks and not _is_short(op) for op in before):
        return "each share would repeat the loop or branch that comes before it"
    if not all(set(filter(None, loop.axes)) <= set(x.tile.sizes) for x in serial.results):
        return "it carries a tile that lacks one of the parallel axes"
    if stranger := Reduction(serial).stranger:
        name = stranger.hint or "a value that it carries"
        return (
            f"{name} is no sum, maximum, position of one or result of wl.reduce, "
            "and no sum of exponentials that are measured from a running maximum"
        )
    return None


def _is_short(op: Op) -> bool:
    if not isinstance(op, ops.For) or any(inner.blocks for inner in op.body.ops):
        return False
    return constant_of(op.start) == 0 and (constant_of(op.stop) or inf) <= LONGEST_REPEATED


def later_walks(serial: ops.For, loop: ops.Parallel) -> list[ops.For]:
    """The serial loops that follow one in a parallel loop."""
    later = loop.body.ops[loop.body.ops.index(serial) + 1 :]
    return [op for op in Block((), later).find(ops.For) if op.axis]


def has_own_bounds(serial: ops.For, loop: ops.Parallel) -> bool:
    """Whether a serial loop's bounds may differ between the iterations of the parallel one."""
    return not set(values_in(loop.body)).isdisjoint((serial.start, serial.stop, serial.step))


def explain_refusal(loops: Sequence[ops.Parallel], axis: str | None = None) -> str:
    """A hint for a schedule that asks to share the loop over an axis, or any loop."""
    for loop in loops:
        for serial in loop.body.find(ops.For):
            if serial.axis and axis in (None, serial.axis):
                reason = why_not_shared(serial, loop, with_fission=axis is not None)
                return reason or "its parallel loop's extents change from one run to the next"
    return "it must be a wl.serial loop that carries sums, maxima or an online softmax"
