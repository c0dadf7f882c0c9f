"""Separates a sum's terms from the results of earlier reductions along the same axis.

A tile that depends on such *late* results is written as a sum of pieces. A piece is a product of
inner factors, which a loop can compute, and an outer one, which lacks the axis and can wait.

| Tile | Inner | Outer |
|---|---|---|
| `x / total` | `x` | `1 / total` |
| `exp(s - top)` | `exp(s - running top)`, whose sum is repaired when that moves | |
| `x - mean` | `x - pivot`, for an estimate of the mean; and 1 | 1; and `pivot - mean` |

Products of these multiply out. Other sums do not, since their terms might cancel.
"""

from __future__ import annotations

from math import inf
from typing import NamedTuple, Protocol

from warploom.ir import Builder, DType, Value, constant_of, ops
from warploom.ir.dtypes import bfloat16, bool_, float32, float64
from warploom.ir.memo import Memo, Recursion
from warploom.passes.analysis.dots import sources
from warploom.passes.analysis.formulas import Formula, Formulas, minus, plus, times, weight

_MOST_PIECES = 6


class Piece(NamedTuple):
    inner: tuple[Value, ...] = ()
    outer: Value | None = None
    top: Value | None = None
    rate: Formula = ()
    """The inner product is proportional to `2 ** (-rate * top)`, at the running value of `top`."""
    is_weight: bool = False
    """It is no more than 1, but for scalars, so it fits any float."""
    masks: tuple[Value, ...] = ()
    """Where one of these is false it is 0, even if the outer factor is not finite."""
    is_unguarded: bool = False
    """It is NaN where `top` is infinite, although the loop makes it 0."""


class Loop(Protocol):
    """What the separation needs of the loop that is being built."""

    axis: str
    inside: Builder
    late: set[Value]
    tops: dict[Value, Value]
    """The maxima and minima so far, each with the tile that it is taken of."""

    def early(self, value: Value) -> Value:
        """The loop's own copy of a value that is not late."""

    def running(self, top: Value) -> Value:
        """A maximum over the tiles up to and with the current one."""

    def rate(self, formula: Formula, dtype: DType) -> Value:
        """The value of a formula of invariants."""

    def pivot(self, value: Value) -> tuple[Value, Value] | None:
        """An estimate of a late value, for use in the loop and for use after it."""


Pieces = list[Piece] | None
_Key = tuple[Value, bool]
"""A tile, and whether at most one of its positions counts, so that nothing can cancel."""


class Separator:
    """`after` takes the ops of outer factors, which are float32 or float64."""

    def __init__(self, loop: Loop, formulas: Formulas, after: Builder) -> None:
        self.loop, self.formulas, self.after, self.b = loop, formulas, after, loop.inside
        self._pieces, self._order = Memo(self._find), dict[Value, int]()

    def pieces(self, value: Value) -> Pieces:
        return self._pieces((value, False))

    def product(self, piece: Piece, dtype: DType) -> Value:
        """The inner factors, multiplied."""
        first, *others = piece.inner or [self.b.constant(1, dtype)]
        for factor in others:
            first = self.b.mul(first, factor)
        return first

    def outer(self, function: str, a: Value | None, b: Value | None) -> Value | None:
        """A product or a sum of outer factors, where None stands for 1."""
        if function == "mul" and not (a and b):
            return a or b
        dtype = float64 if any(x and x.dtype == float64 for x in (a, b)) else float32
        after = self.after
        operands = (after.cast(x, dtype) if x else after.constant(1, dtype) for x in (a, b))
        return after.apply(function, *operands)

    def times(self, a: Pieces, b: Pieces) -> Pieces:
        if not a or not b or any(x.top and y.top and x.top is not y.top for x in a for y in b):
            return None
        found: dict[tuple[Value, ...], Piece] = {}
        for x, y in ((x, y) for x in a for y in b):
            factors = x.inner + y.inner
            places = {v: self._order.setdefault(v, len(self._order)) for v in factors}
            inner = tuple(sorted(factors, key=places.__getitem__))
            outer = self.outer("mul", x.outer, y.outer)
            if inner in found:
                outer = self.outer("add", found[inner].outer, outer)
            is_weight = all(z.is_weight or not any(v.axes for v in z.inner) for z in (x, y))
            is_weight &= x.is_weight or y.is_weight
            flags = is_weight, x.masks + y.masks, x.is_unguarded or y.is_unguarded
            found[inner] = Piece(inner, outer, x.top or y.top, plus(x.rate, y.rate), *flags)
        return list(found.values()) if len(found) <= _MOST_PIECES else None

    def _find(self, key: _Key) -> Recursion[_Key, Pieces]:
        (value, is_single), loop = key, self.loop
        if value not in loop.late:
            return [Piece((loop.early(value),))]
        if not value.dtype.is_float:
            return None
        if loop.axis not in value.tile.sizes:
            return [Piece(outer=value)]
        match value.op:
            case ops.Broadcast(tile=tile):
                return (yield tile, is_single)
            case ops.Apply("mul", (a, b)):
                return self.times((yield a, is_single), (yield b, is_single))
            case ops.Apply("neg", (a,)):
                return self._negated((yield a, is_single))
            case ops.Apply("div" | "fastdiv" as function, (a, b)):
                if b not in loop.late:
                    inverse = Piece((self.b.apply(function, 1.0, loop.early(b)),))
                    return self.times((yield a, is_single), [inverse])
                if loop.axis not in b.tile.sizes:
                    return self.times(
                        (yield a, is_single), [Piece((), self.outer("fastdiv", None, b))]
                    )
            case ops.Apply("add" | "sub" as function, (a, b)) if is_single:
                first, second = (yield a, True), (yield b, True)
                second = self._negated(second) if function == "sub" else second
                return first + second if first and second else None
            case ops.Apply("add" | "sub" as function, (a, b)):
                return self._around_a_pivot(function, a, b)
            case ops.Apply("exp" | "exp2"):
                return self._weight(value)
            case ops.Apply("cast", (a,)):
                return self._cast((yield a, is_single), a.dtype, value.dtype)
            case ops.Apply("select", (mask, a, b)) if mask not in loop.late:
                if constant_of(b) == 0:
                    kept = yield a, is_single or self._is_one_hot(mask)
                    return self._masked(kept, loop.early(mask), value.dtype)
                if constant_of(a) == 0:
                    hidden = self.b.apply("not", loop.early(mask))
                    return self._masked((yield b, is_single), hidden, value.dtype)
        return None

    def _negated(self, pieces: Pieces) -> Pieces:
        return self.times(pieces, [Piece(outer=self.after.constant(-1, float32))])

    def _masked(self, pieces: Pieces, mask: Value, dtype: DType) -> Pieces:
        return pieces and [
            x._replace(
                inner=(self.b.select(mask, self.product(x, dtype), 0),), masks=(*x.masks, mask)
            )
            for x in pieces
        ]

    def _is_one_hot(self, mask: Value) -> bool:
        match mask.op:
            case ops.Apply("eq", sides):
                along = [x for x in sides if self.loop.axis in x.tile.sizes]
                return len(along) == 1 and isinstance(along[0].op, ops.Iota)
        return False

    def _cast(self, pieces: Pieces, source: DType, dtype: DType) -> Pieces:
        """Rounding commutes with a factor, as long as the rest does not leave the dtype's range."""
        if not pieces or len(pieces) > 1:
            return None
        (piece,) = pieces
        keeps_range = dtype.bits > source.bits or (source, dtype) == (float32, bfloat16)
        if piece.outer and not keeps_range and not piece.is_weight:
            return None
        return [piece._replace(inner=(self.b.cast(self.product(piece, source), dtype),))]

    def _around_a_pivot(self, function: str, a: Value, b: Value) -> Pieces:
        loop = self.loop
        tile, late = (a, b) if b in loop.late else (b, a)
        if tile in loop.late or loop.axis in late.tile.sizes or not (pivots := loop.pivot(late)):
            return None
        operands = [loop.early(tile), pivots[0]]
        near = self.b.apply(function, *(operands if late is b else operands[::-1]))
        ends = [late, pivots[1]]
        error = self.after.sub(*(ends[::-1] if function == "sub" and late is b else ends))
        return [Piece((near,)), Piece(outer=error)]

    def _weight(self, power: Value) -> Pieces:
        """An exponential of `rate * (s - top)`, and of terms that lack the axis.

        Only a distance from the maximum of `s` itself is sure not to overflow on the way.
        """
        loop, formulas = self.loop, self.formulas
        ((term, _),), guards = formulas.of(power), self._guards(power)
        for top, tile in loop.tops.items():
            rate = minus((), formulas.rate(term.exponent, top))
            rest = minus(term.exponent, times(rate, minus(formulas.of(tile), formulas.atom(top))))
            is_outer = not any(loop.axis in x.tile.sizes for x in formulas.values(rate + rest))
            is_exact = all(self._only_replaces_infinity(guard, top) for guard in guards)
            if rate and is_outer and is_exact and formulas.is_free(rate):
                distance = self.b.sub(loop.early(tile), loop.running(top))
                inner = weight(self.b, distance, loop.rate(rate, top.dtype))
                outer = self.after.apply("exp2", formulas.build(self.after, rest, top.dtype))
                piece = Piece(
                    (self.b.cast(inner, power.dtype),), outer if rest else None, top, rate
                )
                return [piece._replace(is_weight=True, is_unguarded=not guards)]
        return None

    def _guards(self, power: Value) -> list[ops.Apply]:
        """The tests of a maximum that an exponential's formula leaves out."""
        selects = (x.op for x in sources([power], any_rank=True) if x in self.loop.late)
        return [
            op
            for op in selects
            if isinstance(op, ops.Apply) and op.function == "select"
            if op.arguments[0] in self.loop.late and self.formulas.usual_choice(op)
        ]

    def _only_replaces_infinity(self, guard: ops.Apply, top: Value) -> bool:
        """Whether it gives weights of 0 to a row without scores, and leaves other rows alone."""
        empty = -inf if extreme(top) == "max" else inf
        tests = sources(guard.arguments[:1], any_rank=True)
        compared = (x.op.operands for x in tests if x.op and x.dtype == bool_)
        usual = self.formulas.usual_choice(guard)
        return bool(usual and self.formulas.is_shift(usual)) and all(
            x.dtype == bool_ or constant_of(x) == empty or self._grows_with(x, top)
            for operands in compared
            for x in operands
        )

    def _grows_with(self, value: Value, top: Value) -> bool:
        rate = self.formulas.rate(self.formulas.of(value), top)
        return bool(rate) and all(coefficient > 0 for _, coefficient in rate)


def extreme(top: Value) -> ops.Combiner:
    function = (
        top.op.combiner if isinstance(top.op, ops.Reduce) else getattr(top.op, "function", "")
    )
    return "max" if function == "max" else "min"
