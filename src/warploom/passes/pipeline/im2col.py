"""Consecutive pixels of images, which TMA's im2col mode copies with one request.

    %i, %j = add(%p // %w % %h, %r), add(%p % %w, %s)
    %a = load(%x, [%p // (%h * %w), %i, %j, %c + c])      →     copy_pixels(%x, [0, %r, %s, %c + c],
    write(%buffer, %a)                                            %slot, …, %p, counts=[%w, %h])

The mode takes only small strides, paddings and windows. Where those depend on the call's sizes, the
host tests them, and the load role has a second form that copies the tile row by row.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from warploom.ir import Block, Builder, Index, Shared, Value, ops
from warploom.passes.analysis.accesses import TMA_BOX_SIDE, contiguous_axis
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.pixels import (
    Pixels,
    Product,
    Walked,
    is_positive,
    pixels_of,
    upper_corner,
)
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.pipeline.runs import box_obstacle

_SMALL = 2**20
"""Sums of products of two such numbers cannot wrap around."""


class Window(NamedTuple):
    """What `copy_pixels` takes, with the host's ops that compute it."""

    pixels: Pixels
    counts: tuple[Value, ...]
    strides: tuple[Value, ...]
    lowest: tuple[Value, ...]
    condition: Value | None
    """True if they are within the mode's limits, unless that is sure."""
    recipe: Block


class _Unbounded(Exception):
    """The host cannot tell what range a scalar has."""


def window_of(
    load: ops.Load, buffer: Shared, on_device: set[Value], ranges: ValueRanges
) -> Window | None:
    if len(buffer.axes) != 2 or not buffer.swizzle or buffer.axes[0].size > TMA_BOX_SIDE:
        return None
    if load.conditional or contiguous_axis(load) != buffer.axes[1].name:
        return None
    if not (pixels := pixels_of(load, ranges)) or box_obstacle(
        load, buffer, pixels.images.dimension, ranges
    ):
        return None
    if any(ranges.interval(x).low < 0 for x in (pixels.first, pixels.images.rest)):
        return None
    host = _Host(load, on_device, ranges)
    try:
        sides = [host.side(walked) for walked in pixels.spatial]
    except _Unbounded:
        return None
    b, condition = host.builder, host.builder.all_of(host.tests)
    if condition:  # The host encodes the tensor map in any case, so it must be a legal one.
        for walked, side in zip(pixels.spatial, sides, strict=True):
            plain = ranges.size(b, load.tensor, walked.dimension), b.constant(1), b.constant(0)
            side[:] = (b.select(condition, *pair) for pair in zip(side, plain, strict=True))
    counts, strides, lowest = zip(*sides, strict=True)
    return Window(pixels, counts, strides, lowest, condition, b.block)


def copy_pixels(b: Builder, load: ops.Load, slot: Value, pipeline: Value, window: Window) -> None:
    pixels, indices = window.pixels, list(load.indices)
    for walked in pixels.spatial:
        indices[walked.dimension] = Index(walked.rest.build(b))
    along_rows = ((slot.shared.axes[0].name, 0),)
    indices[pixels.images.dimension] = Index(pixels.images.rest.build(b), along_rows)
    dimensions = tuple(walked.dimension for walked in (*pixels.spatial, pixels.images))
    sides = window.counts, window.strides, window.lowest
    first = pixels.first.build(b)
    b.emit(ops.CopyPixels(load.tensor, tuple(indices), slot, pipeline, first, dimensions, *sides))


class _Host:
    """Builds the numbers of a tensor map, and the tests that they must pass."""

    def __init__(self, load: ops.Load, on_device: set[Value], ranges: ValueRanges) -> None:
        self.tensor, self.on_device, self.ranges = load.tensor, on_device, ranges
        self.builder, self.tests = Builder(Block(), load.location), list[Value]()

    def side(self, walked: Walked) -> list[Value]:
        """A dimension's count, its stride and the least that is added to its digit."""
        assert walked.radix
        b, reach = self.builder, 2 ** ops.IM2COL_BITS[self.tensor.tensor.rank]
        count, stride = self.product(walked.radix), self.product(walked.stride)
        lowest, highest = self.bounds(walked.rest)
        size = count
        if not self.ranges.is_size(count, self.tensor, walked.dimension):
            size = self.ranges.size(b, self.tensor, walked.dimension)
            self.require(count, 1, _SMALL)
        self.require(stride, 1, ops.IM2COL_STRIDE)
        self.require(b.sub(highest, lowest), 0, reach - 1)
        for corner in (lowest, upper_corner(b, size, count, stride, lowest)):
            self.require(corner, -reach // 2, reach // 2 - 1)
        return [count, stride, lowest]

    def product(self, product: Product) -> Value:
        b, values = self.builder, list(product.values.elements())
        if not self.on_device.isdisjoint(values):
            raise _Unbounded
        for value in values:
            if not is_positive(value, self.ranges):
                self.require(value, 1, _SMALL)
        return reduce(b.mul, values, b.constant(product.number))

    def require(self, value: Value, low: int, high: int) -> None:
        known = self.ranges.interval(self.ranges.affine(value))
        if known.high < low or high < known.low:
            raise _Unbounded
        if known.low < low:
            self.tests.append(self.builder.apply("le", low, value))
        if high < known.high:
            self.tests.append(self.builder.apply("le", value, high))

    def bounds(self, sum_: Affine) -> tuple[Value, Value]:
        """The least and the greatest that a scalar of the device can be."""
        b = self.builder
        low = high = b.constant(sum_.constant)
        for term, factor in sum_.terms.items():
            ends = self.bounds_of_term(term) if term in self.on_device else (term, term)
            if term in self.on_device and abs(factor) > _SMALL:
                raise _Unbounded
            least, most = (b.mul(end, factor) for end in ends[:: 1 if factor > 0 else -1])
            low, high = b.add(low, least), b.add(high, most)
        return low, high

    def bounds_of_term(self, term: Value) -> tuple[Value, Value]:
        b, known = self.builder, self.ranges.interval(term)
        if known.magnitude <= _SMALL:
            return b.constant(known.low), b.constant(known.high)
        if span := self.ranges.spans.get(term):
            low, high = self.small(span.start)[0], b.sub(self.small(span.stop)[1], 1)
        elif isinstance(term.op, ops.Apply) and term.op.function == "mul":
            left, right = map(self.small, term.op.arguments)
            ends = [b.mul(x, y) for x in left for y in right]
            low, high = (reduce(partial(b.apply, name), ends) for name in ("min", "max"))
        else:
            raise _Unbounded
        return low, high

    def small(self, value: Value) -> tuple[Value, Value]:
        """Its bounds, which must be small."""
        low, high = self.bounds(self.ranges.affine(value))
        for end in dict.fromkeys((low, high)):
            self.require(end, -_SMALL, _SMALL)
        return low, high
