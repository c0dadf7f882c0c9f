"""IR values with Python's operators, so that a formula reads as one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from warploom.ir import Block, Builder, DType, Value, ops
from warploom.ir.arithmetic import exact
from warploom.ir.dtypes import bool_, int32, int64


@dataclass(frozen=True, eq=False)
class Term:
    """A value, and the builder that gets the ops made from it."""

    builder: Builder
    value: Value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def fraction_bits(self) -> int:
        """The bits that a float has after its leading one."""
        return {32: 23, 64: 52}[self.dtype.bits]

    def apply(self, function: str, *others: Term | float, dtype: DType | None = None) -> Term:
        operands = [other.value if isinstance(other, Term) else other for other in others]
        return Term(self.builder, self.builder.apply(function, self.value, *operands, dtype=dtype))

    def like(self, number: float) -> Term:
        """A constant of the same dtype."""
        return Term(self.builder, self.builder.constant(number, self.dtype))

    def cast(self, dtype: DType) -> Term:
        return self.apply("cast", dtype=dtype)

    def bitcast(self, dtype: DType) -> Term:
        return self.apply("bitcast", dtype=dtype)

    def bits(self) -> Term:
        return self.bitcast(int32 if self.dtype.bits == 32 else int64)

    def fma(self, factor: Term | float, addend: Term | float) -> Term:
        return self.apply("fma", factor, addend)

    def equals(self, other: Term | float) -> Term:
        return self.apply("eq", other)

    def select(self, then: Term | float, otherwise: Term | float) -> Term:
        return self.apply("select", then, otherwise)

    def shaped_like(self, other: Term) -> Term:
        return Term(self.builder, self.builder.broadcast(self.value, other.value.tile))

    def reduce(self, combiner: ops.Combiner) -> Term:
        """All the elements, combined into a scalar."""
        value = self.value
        for axis in value.tile.sizes:
            value = self.builder.reduce(combiner, value, axis)
        return Term(self.builder, value)

    def any(self) -> Term:
        return self.cast(int32).reduce("max").cast(bool_)

    def clamp(self, low: float, high: float) -> Term:
        return self.apply("max", low).apply("min", high)

    def signed_like(self, other: Term) -> Term:
        """This float, made negative if the other is."""
        sign = other.bits() & -(1 << (self.dtype.bits - 1))
        return (self.bits() | sign).bitcast(self.dtype)

    def __add__(self, other: Term | float) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __mul__(self, other: Term | float) -> Term:
        return self.apply("mul", other)

    def __truediv__(self, other: Term) -> Term:
        return self.apply("div", other)

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __abs__(self) -> Term:
        return self.apply("abs")

    def __lt__(self, other: Term | float) -> Term:
        return self.apply("lt", other)

    def __gt__(self, other: float) -> Term:
        return self.like(other) < self

    def __and__(self, other: Term | int) -> Term:
        return self.apply("and", other)

    def __or__(self, other: Term) -> Term:
        return self.apply("or", other)

    def __xor__(self, other: Term | int) -> Term:
        return self.apply("xor", other)

    def __invert__(self) -> Term:
        return self.apply("not")

    def __lshift__(self, places: Term | int) -> Term:
        return self.apply("shl", places)

    def __rshift__(self, places: Term | int) -> Term:
        return self.apply("shr", places)


def choose(
    condition: Term, rare: Callable[[], Sequence[Term]], usual: Sequence[Term]
) -> list[Term]:
    """`usual`, unless a scalar condition holds. Only then does the code of `rare` run."""
    b = condition.builder
    with b.inside(Block()) as then:
        then.yields = tuple(term.value for term in rare())
    otherwise = Block(yields=tuple(term.value for term in usual))
    results = b.emit(ops.If(condition.value, then, otherwise), *(x.type for x in then.yields))
    return [Term(b, value) for value in results]


def iterate(count: int, step: Callable[[Term, Term], Term], start: Term) -> Term:
    """`step(number, term)` applied `count` times, in a loop that is never unrolled."""
    b, first = start.builder, start.builder.constant(0, int32)
    test, body = (Block((Value(first.type), Value(start.value.type))) for _ in range(2))
    with b.inside(test):
        test.yields = (b.less(test.arguments[0], count),)
    with b.inside(body):
        number, term = (Term(b, value) for value in body.arguments)
        body.yields = (number + 1).value, step(number, term).value
    loop = ops.While((first, start.value), test, body)
    return Term(b, b.emit(loop, first.type, start.value.type)[1])


def each(function: Callable[[Term], Term], tile: Term) -> Term:
    """A function of one float, on each element in turn, so its code and registers count once."""
    b, places = tile.builder, Term(tile.builder, tile.builder.constant(0, int32))
    for axis in tile.value.axes:
        places = places * axis.size + Term(b, b.iota(axis, int32))

    def step(number: Term, elements: Term) -> Term:
        here = places.equals(number)
        element = here.select(elements.bits(), 0).reduce("add").bitcast(tile.dtype)
        return here.select(function(element), elements)

    return iterate(tile.value.tile.elements, step, tile) if tile.value.axes else function(tile)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Horner's rule. The lowest power comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def nearest(x: Term, factor: float) -> tuple[Term, Term]:
    """The integer nearest to `x * factor`, as a float and as an integer.

    Adding a number whose last place is worth 1 rounds it, and leaves it in the low bits.
    """
    shift = x.like(1.5 * 2.0**x.fraction_bits)
    shifted = x.fma(factor, shift)
    return shifted - shift, shifted.bits() - shift.bits()


def pieces(number: Fraction, dtype: DType, count: int, bits: int) -> list[float]:
    """Floats that add up to a number near 1. All but the last are cut to `bits` more places."""
    found = []
    for index in range(1, count):
        scale = 1 << (index * bits)
        piece = Fraction(number * scale // 1, scale)
        found.append(float(piece))
        number -= piece
    return [*found, float(exact(float(number), dtype))]
