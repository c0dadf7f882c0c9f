"""Gathers whose rows are consecutive pixels of some images, as a convolution's are.

In `x[p // (h * w), 2 * (p // w % h) + r, 2 * (p % w) + s, c]`, each gathered index is a multiple
of one *digit* of the position `p` in mixed radix, plus a scalar. TMA's im2col mode walks such rows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from warploom.ir import Builder, Value, constant_of, ops
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.value_ranges import ValueRanges

_RANKS = (3, 4, 5)


def factors(value: Value) -> Iterator[Value]:
    if isinstance(value.op, ops.Apply) and value.op.function == "mul":
        for argument in value.op.arguments:
            yield from factors(argument)
    else:
        yield value


def is_positive(length: Value, ranges: ValueRanges) -> bool:
    """Whether it is a product of positive constants and sizes. A regular tensor is not empty."""
    return all(
        ranges.is_regular(x.op.tensor) if isinstance(x.op, ops.Size) else (constant_of(x) or 0) > 0
        for x in factors(length)
    )


class Product(NamedTuple):
    number: int
    values: Counter[Value]

    def times(self, value: Value) -> Product:
        number, values = self.number, self.values.copy()
        for factor in factors(value):
            if (known := constant_of(factor)) is None:
                values[factor] += 1
            else:
                number *= int(known)
        return Product(number, values)

    def over(self, other: Product) -> Product | None:
        """The quotient, if it is exact."""
        exact = other.number > 0 and not self.number % other.number and other.values <= self.values
        return Product(self.number // other.number, self.values - other.values) if exact else None


_ONE = Product(1, Counter())


class _Digit(NamedTuple):
    """`position % high // low`, where there is a `high`."""

    position: Affine
    low: Product
    high: Product | None


class Walked(NamedTuple):
    """A dimension whose index is `digit * stride + rest`, where the digit is below `radix`."""

    dimension: int
    radix: Product | None
    stride: Product
    rest: Affine


class Pixels(NamedTuple):
    first: Affine
    """The position of the tile's first row."""
    spatial: list[Walked]
    """The fastest first."""
    images: Walked


def pixels_of(load: ops.Load, ranges: ValueRanges) -> Pixels | None:
    """How a load walks images, if all of its dimensions but one are indexed so."""
    gathered = [(d, index) for d, index in enumerate(load.indices) if index.origin.axes]
    if len(load.indices) not in _RANKS or len(gathered) + 1 != len(load.indices):
        return None
    left = []
    for dimension, (origin, steps) in gathered:
        sum_ = ranges.affine(origin)
        tiles = [term for term in sum_.terms if term.axes]
        if steps or sum_.steps or len(tiles) != 1:
            return None
        scalars = [x for x in factors(tiles[0]) if not x.axes]
        digits = [_digit(x, ranges) for x in factors(tiles[0]) if x.axes]
        if len(digits) != 1 or not digits[0]:
            return None
        stride = Product(sum_.terms[tiles[0]], Counter())
        for scalar in scalars:
            stride = stride.times(scalar)
        rest = sum_ - Affine(terms={tiles[0]: sum_.terms[tiles[0]]})
        low, high = digits[0][1:]
        left.append((digits[0], Walked(dimension, high and high.over(low), stride, rest)))

    position, walked = left[0][0].position, []
    reached: Product | None = _ONE
    while following := [x for x in left if x[0].low == reached and x[0].position == position]:
        left.remove(following[0])
        reached = following[0][0].high
        walked.append(following[0][1])
    if left or reached or walked[-1].stride != _ONE:
        return None
    return Pixels(position.origin, walked[:-1], walked[-1])


def _digit(value: Value, ranges: ValueRanges) -> _Digit | None:
    sum_ = ranges.affine(value)
    if sum_.is_regular:
        return _Digit(sum_, _ONE, None) if list(sum_.steps.values()) == [1] else None
    match value.op:
        case ops.Apply("floordiv" | "mod", (dividend, divisor)) if not divisor.axes:
            if not (digit := _digit(dividend, ranges)):
                return None
            place = digit.low.times(divisor)
            if place.number <= 0 or (digit.high and not digit.high.over(place)):
                return None
            is_quotient = value.op.function == "floordiv"
            return digit._replace(low=place) if is_quotient else digit._replace(high=place)
    return None


def upper_corner(b: Builder, size: Value, count: Value, stride: Value, lowest: Value) -> Value:
    """How far past an image's last pixel the walk along a dimension ends."""
    return b.sub(b.add(lowest, b.mul(b.sub(count, 1), stride)), b.sub(size, 1))
