"""Finds the part of a whole axis outside which a mask hides everything from some reductions.

A position is hidden if it gives each reduction its identity: -inf to a maximum, and 0 to a sum.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from math import inf, isinf

from warploom.ir import Axis, Block, Builder, Value, constant_of, ops
from warploom.ir.arithmetic import Number
from warploom.ir.dtypes import bool_
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.comparisons import inequality, within
from warploom.passes.analysis.value_ranges import ValueRanges

Ends = tuple[Value | None, Value | None]
"""The first position that may be visible, and one past the last. None sets no limit."""

_ALIGNMENT = 16
"""A loop that starts late does so at a multiple of this, which keeps its vectors aligned."""
_DEEPEST_MASK = 8
_LONGEST_STEP = 1024


def hiding_masks(body: Block, identities: Mapping[Value, Number]) -> Iterator[tuple[Value, bool]]:
    """Each mask, with its answer at visible positions, whose other answer gives the identities."""
    applying = (op for op in body.ops if getattr(op, "function", "") in ("select", "cast"))
    for mask in dict.fromkeys(op.operands[0] for op in applying if op.operands[0].dtype == bool_):
        for visible in (True, False):
            known: dict[Value, Number | None] = {mask: not visible}
            for op in (op for op in body.ops if len(op.results) == 1 and op.result is not mask):
                known[op.result] = _number(op, [known.get(x, constant_of(x)) for x in op.operands])
            if all(known.get(value) == number for value, number in identities.items()):
                yield mask, visible


def _number(op: object, known: Sequence[Number | None]) -> Number | None:
    """An op's result if that is 0 or infinite. Unknown terms count as finite, factors as positive.

    Others would give NaN at a hidden position, which nobody wants of a mask.
    """
    match op, known:
        case ops.Constant(value=number), _:
            return number
        case ops.Broadcast(), (number,):
            return number
        case ops.Apply("cast"), (number,):
            return number if number == 0 or op.result.dtype.is_float else None
        case ops.Apply("select"), (condition, a, b):
            return (a if a == b else None) if condition is None else a if condition else b
        case ops.Apply("exp" | "exp2"), (number,):
            return 0 if number == -inf else None
        case ops.Apply("neg"), (number,):
            return number and -number
        case ops.Apply("add" | "sub" as function), (a, b):
            total = (a or 0) + (b or 0) * (1 if function == "add" else -1)
            return total if isinf(total) or None not in known else None
        case ops.Apply("mul"), (a, b):
            product = (1 if a is None else a) * (1 if b is None else b)
            return product if product == 0 or isinf(product) else None
        case ops.Apply("div" | "fastdiv"), (a, b) if a is not None and b != 0:
            return a / (b or 1) if a == 0 or isinf(a) else None
        case ops.Dot(), (a, b):
            return 0 if 0 in (a, b) else None
        case ops.Reduce("add"), (number,):
            return 0 if number == 0 else None
    return None


class VisibleRange:
    """Builds the ends of a whole axis's visible part, for the current tiles of the other axes.

    A mask may compare with tiles along the batch axes of `body`'s dots, which have one position at
    a time.
    """

    def __init__(self, b: Builder, axis: str, ranges: ValueRanges, body: Block) -> None:
        self.b, self.axis, self.ranges = b, Axis(axis), ranges
        dots = [set(dot.a.tile.sizes) & set(dot.b.tile.sizes) for dot in body.find(ops.Dot)]
        self.batch = set.intersection(*dots) - {axis} if dots else set[str]()

    def within(self, ends: Ends, stop: Value) -> tuple[Value | None, Value]:
        """Where a loop up to `stop` starts, if not at 0, and where it stops."""
        b, (first, last) = self.b, ends
        if first:
            first = b.mul(b.floordiv(b.clamp(first, 0, stop), _ALIGNMENT), _ALIGNMENT)
        return first, b.apply("min", last, stop) if last else stop

    def of_all(self, masks: Sequence[tuple[Value, bool]], depth: int = 0) -> Ends:
        ends = [self.of(*mask, depth) for mask in masks]
        firsts, lasts = ([x for x in side if x] for side in zip((None, None), *ends, strict=True))
        return self.joined("max", firsts), self.joined("min", lasts)

    def joined(self, function: str, values: Sequence[Value | None]) -> Value | None:
        present = [value for value in values if value]
        if not present or len(present) < len(values):
            return None
        return reduce(partial(self.b.apply, function), present)

    def of(self, mask: Value, answer: bool, depth: int) -> Ends:
        """Where a mask may have an answer."""
        match mask.op if depth < _DEEPEST_MASK else None:
            case ops.Broadcast(tile=operand):
                return self.of(operand, answer, depth + 1)
            case ops.Apply("not", (operand,)):
                return self.of(operand, not answer, depth + 1)
            case ops.Apply("and" | "or" as function, operands):
                if answer == (function == "and"):
                    return self.of_all([(x, answer) for x in operands], depth + 1)
                firsts, lasts = zip(*(self.of(x, answer, depth + 1) for x in operands), strict=True)
                return self.joined("min", firsts), self.joined("max", lasts)
        return self.of_comparison(mask, answer)

    def of_comparison(self, mask: Value, answer: bool) -> Ends:
        b, form = self.b, inequality(mask, self.ranges)
        if not form or any(x.axes for x in form.wide):
            return None, None
        shortfall = form.shortfall if answer else Affine(-1) - form.shortfall
        rate = shortfall.steps.get(self.axis, 0)
        steps = [*form.left.steps.values(), *form.right.steps.values()]
        if not rate or max(map(abs, steps)) > _LONGEST_STEP:
            return None, None
        if not (rest := self.least(shortfall - Affine(steps={self.axis: rate}))):
            return None, None
        if rate > 0:
            end, no_limit = b.ceildiv((rest * -1).build(b), rate), 2**62
        else:
            end, no_limit = b.add(b.floordiv(rest.build(b), -rate), 1), 0
        if safe := b.all_of(within(b, form.wide, form.limit)):  # Or the comparison might wrap.
            end = b.select(safe, end, no_limit)
        return (None, end) if rate > 0 else (end, None)

    def least(self, sum_: Affine) -> Affine | None:
        """A sum's least value over the positions that exist."""
        b, ranges, found = self.b, self.ranges, Affine(sum_.constant)
        for term, factor in sum_.terms.items():
            if not self.batch.issuperset(term.tile.sizes):
                return None
            for name in term.tile.sizes:
                term = b.reduce("min" if factor > 0 else "max", term, name)
            found += Affine(terms={term: factor})
        for (name, _), step in sum_.steps.items():
            if step > 0:
                continue
            if not (span := ranges.axes.get(name)):
                found += Affine(step * (ranges.wholes[name] - 1))
            elif ranges.interval(span.counter).is_moderate:
                stop = b.apply("min", b.add(span.counter, span.step), span.stop)
                found += Affine(-1, terms={stop: 1, span.counter: -1}) * step
            else:
                return None
        return found
