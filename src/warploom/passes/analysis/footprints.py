"""The least and the greatest index that one tile of a parallel loop can touch along a dimension.

    parallel i by 32 { for k in 0..3 { x[2 * i + k - 1] } }      →      2·i - 1  to  2·i + 63

Both are sums of the tile's own starts and of scalars that are known when the tile begins.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from warploom.ir import Axis, Block, Op, Value, constant_of, ops
from warploom.ir.ranges import Span
from warploom.ir.rewrite import values_in
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.value_ranges import ValueRanges

_LARGEST = 2**30
"""With factors and reaches up to this, no difference of two bounds wraps around."""

Walk = tuple[tuple[str | None, Span], ...]
"""The loops around an access, outermost first, each with its axis."""


class Extent(NamedTuple):
    low: Affine
    high: Affine

    def times(self, factor: int) -> Extent:
        low, high = self.low * factor, self.high * factor
        return Extent(low, high) if factor > 0 else Extent(high, low)

    def plus(self, other: Extent) -> Extent:
        return Extent(self.low + other.low, self.high + other.high)

    def replacing(self, term: Value, by: Extent) -> Extent:
        change = by.plus(Extent(*[Affine(terms={term: -1})] * 2))
        low, high = (change.times(end.terms.get(term, 0)) for end in self)
        return self.plus(Extent(low.low, high.high))

    @property
    def terms(self) -> list[Value]:
        return list(self.low.terms | self.high.terms)

    @property
    def width(self) -> int | None:
        """How far the greatest lies above the least, if that is a constant."""
        difference = self.high - self.low
        return difference.constant if difference.is_constant else None


def is_scalar_arithmetic(op: Op) -> bool:
    return isinstance(op, ops.Constant | ops.Measure | ops.Apply) and not op.result.axes


def computable(block: Block, unknown: set[Value]) -> set[Value]:
    """The scalars of a block that arithmetic gives from values which are not among `unknown`."""
    found = set[Value]()
    for op in block.walk():
        if is_scalar_arithmetic(op) and all(x in found or x not in unknown for x in op.operands):
            found.add(op.result)
    return found


class Footprints:
    """Those of one loop's accesses."""

    def __init__(self, loop: ops.Parallel, ranges: ValueRanges) -> None:
        self.loop, self.ranges = loop, ranges
        spans = zip(loop.body.arguments, loop.starts, loop.stops, loop.steps, strict=True)
        own = tuple(zip(loop.axes, (Span(*span) for span in spans), strict=True))
        self._walks = dict(_walks(loop.body, own))
        inside = set(values_in(loop.body))
        self._alike = computable(loop.body, inside)
        """The scalars that are the same in all tiles."""
        self._inside, later = inside, inside.difference(loop.body.arguments)
        self._late = later - computable(loop.body, later)

    def moves(self, extent: Extent) -> bool:
        """Whether both ends of an extent differ from tile to tile."""
        return all(any(map(self.varies, end.terms)) for end in extent)

    def varies(self, term: Value) -> bool:
        return term in self._inside and term not in self._alike

    def extent(self, access: ops.Access, dimension: int, fixed: Collection[Value]) -> Extent | None:
        """Over all tiles that agree in the `fixed` counters. None if the indices do not tell."""
        origin, steps = access.indices[dimension]
        sizes, walk = access.tile.sizes, self._walks[access]
        index = self.ranges.affine(origin) + Affine(0, {Axis(x, sizes[x]): n for x, n in steps})
        extent, spans = Extent(index.origin, index.origin), dict(walk)
        for (name, size), step in index.steps.items():
            span = spans.get(name)
            if span and span.counter not in fixed and index.terms.get(span.counter) == step:
                continue  # The counter stands for the positions, none of which reaches the stop.
            live = min(size, int((span and constant_of(span.step)) or size))
            extent = extent.plus(Extent(Affine(), Affine(live - 1)).times(step))
        for _, span in reversed(walk):
            if span.counter not in fixed:
                first, stop = self.ranges.affine(span.start), self.ranges.affine(span.stop)
                extent = extent.replacing(span.counter, Extent(first, stop - Affine(1)))
        for term in self._late.intersection(extent.terms) | {x for x in extent.terms if x.axes}:
            if (values := self.ranges.interval(term)).magnitude > _LARGEST:
                return None
            extent = extent.replacing(term, Extent(*(Affine(int(end)) for end in values)))
        numbers = [n for end in extent for n in (end.constant, *end.terms.values())]
        return extent if max(map(abs, numbers)) <= _LARGEST else None


def _walks(block: Block, walk: Walk) -> Iterator[tuple[ops.Access, Walk]]:
    for op in block.ops:
        if isinstance(op, ops.Access):
            yield op, walk
        elif isinstance(op, ops.For):
            own = op.axis, Span(op.counter, op.start, op.stop, op.step)
            yield from _walks(op.body, (*walk, own))
        else:
            for inner in op.blocks:
                yield from _walks(inner, walk)
