"""Which tiles of an earlier loop a tile must wait for, as boxes in that loop's grid of tiles.

    parallel m, n { y[m, n] = … }                  the second's tile (i, j) needs
    parallel i, j { for k { … y[i, k] … } }   →    m from ⌊i / 128⌋ to ⌊(i + 63) / 128⌋, and all n

A dimension of a tensor *pins* an axis of the earlier loop if that loop's indices move along it by
a constant stride from tile to tile, and are the same in every run. A later tile's indices then
give a range of places along the axis. Only one of two accesses need write.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cache
from math import prod
from typing import NamedTuple

from warploom.ir import Block, Op, Value, constant_of, ops
from warploom.ir.aliasing import may_overlap, same_view
from warploom.ir.rewrite import values_in
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.footprints import Extent, Footprints, computable
from warploom.passes.analysis.value_ranges import ValueRanges

COSTLY = "counters for tiles would cost more than they save"
_MOST_RUNS = 16
"""Of consecutive counters, in one wait for one loop."""
_LONGEST_STRIDE = 2**30


class Side(NamedTuple):
    """The places along an axis whose multiples of `stride` lie within `extent`."""

    extent: Extent
    stride: int

    @property
    def most(self) -> int | None:
        """How many places it can have, if a constant bounds that."""
        return None if (width := self.extent.width) is None else max(width // self.stride + 1, 1)

    def joined(self, other: Side) -> Side | None:
        """The side that has the places of two, if they are always close together."""
        below, above = (b - a for a, b in zip(self.extent, other.extent, strict=True))
        gaps = [x.constant for x in (below, above) if x.is_constant]
        if self.stride != other.stride or len(gaps) < 2 or max(map(abs, gaps)) > 2 * self.stride:
            return None
        wider = Extent(Affine(min(gaps[0], 0)), Affine(max(gaps[1], 0)))
        return Side(self.extent.plus(wider), self.stride)


Box = dict[int, Side]
"""By the numbers of the earlier loop's axes. It has all places along the others."""


class _Pin(NamedTuple):
    """The tile at place p along `axis` touches `first` + p * `stride`."""

    axis: int
    first: Extent
    stride: int

    def side(self, extent: Extent) -> Side:
        overlaps = extent.plus(self.first.times(-1))
        return Side(overlaps.times(1 if self.stride > 0 else -1), abs(self.stride))


class TileNeeds:
    """Answers for the steps of one launch's `body`."""

    def __init__(self, body: Block, ranges: ValueRanges) -> None:
        on_device = set(values_in(body))
        self.ranges, self._unsteady = ranges, on_device - computable(body, on_device)
        self._footprints = cache(lambda loop: Footprints(loop, ranges))
        self._pin = cache(self._find_pin)

    def is_steady(self, values: Iterable[Value]) -> bool:
        """Whether the host could compute some scalars."""
        return self._unsteady.isdisjoint(values)

    def conflicts(self, earlier: Op, later: Op) -> Iterator[tuple[ops.Access, ops.Access]]:
        """The accesses of two steps that only a wait can keep in order.

        A static schedule gives a tile to the same block in each run, so it may overwrite its own.
        """
        firsts, seconds = (
            [x for x in y.walk() if isinstance(x, ops.Access)] for y in (earlier, later)
        )
        for a, b in ((a, b) for a in firsts for b in seconds if may_overlap(a.tensor, b.tensor)):
            if isinstance(b, ops.Load):
                if not isinstance(a, ops.Load):
                    yield a, b
            elif earlier is not later or not self._stays_in_its_tile(later, a, b):
                yield a, b

    def _stays_in_its_tile(self, loop: Op, a: ops.Access, b: ops.Access) -> bool:
        if not isinstance(loop, ops.Parallel) or not is_static(loop) or isinstance(b, ops.Atomic):
            return False
        own = set[int]()
        for dimension in range(len(a.indices)) if same_view(a.tensor, b.tensor) else ():
            first, second = self._pin(loop, a, dimension), self._pin(loop, b, dimension)
            if first and second and (first.axis, first.stride) == (second.axis, second.stride):
                ends = first.side(second.first).extent
                if all(x.is_constant and abs(x.constant) < abs(first.stride) for x in ends):
                    own.add(first.axis)
        return len(own) == len(loop.axes) and self.is_steady(loop.operands)

    def boxes(self, earlier: Op, later: Op) -> list[Box] | str:
        """The boxes that a tile of the later loop needs, or why it must wait for the whole loop."""
        if not isinstance(earlier, ops.Parallel) or not isinstance(later, ops.Parallel):
            return "every block runs one of the two"
        if not is_static(earlier) or not is_static(later):
            return "only static schedules have counters for tiles"
        if not self.is_steady(earlier.operands):
            return "the host does not know that loop's extents"
        found = []
        for a, b in self.conflicts(earlier, later):
            if not self._box(earlier, a, later, b, later.body.arguments):
                name = b.tensor.hint or "a temporary"
                return f"the indices into {name} do not limit its tiles to a few of that loop's"
            box = self._box(
                earlier, a, later, b, [later.body.arguments[x] for x in later.fine_axes]
            )
            found.append({axis: box[axis] for axis in earlier.fine_axes if axis in box})
        return found if all(found) else COSTLY

    def _box(
        self,
        earlier: ops.Parallel,
        a: ops.Access,
        later: ops.Parallel,
        b: ops.Access,
        fixed: Collection[Value],
    ) -> Box:
        box, footprints = Box(), self._footprints(later)
        for dimension in range(len(a.indices)) if same_view(a.tensor, b.tensor) else ():
            pin, extent = self._pin(earlier, a, dimension), footprints.extent(b, dimension, fixed)
            if pin and extent and footprints.moves(extent):
                box.setdefault(pin.axis, pin.side(extent))
        return box

    def _find_pin(self, loop: ops.Parallel, access: ops.Access, dimension: int) -> _Pin | None:
        """Of several of the loop's axes in one index, it pins that with the longest stride."""
        footprints, counters = self._footprints(loop), loop.body.arguments
        if not counters or not (own := footprints.extent(access, dimension, counters)):
            return None
        counter = max(counters, key=lambda x: abs(own.low.terms.get(x, 0)))
        axis, extent = counters.index(counter), footprints.extent(access, dimension, [counter])
        factor = own.low.terms.get(counter, 0)
        stride = factor * int(constant_of(loop.steps[axis]) or 0)
        if not extent or any(end.terms.get(counter) != factor for end in extent):
            return None
        first = extent.replacing(counter, Extent(*[self.ranges.affine(loop.starts[axis])] * 2))
        fits = 0 < abs(stride) <= _LONGEST_STRIDE and self.is_steady(first.terms)
        return _Pin(axis, first, stride) if fits else None


def is_static(step: Op) -> bool:
    """Whether it is a loop whose tiles go to the blocks by their numbers."""
    if not isinstance(step, ops.Parallel) or step.body.find(ops.Parallel):
        return False
    return not (step.dynamic or step.streamed or step.every_block)


def counted_axes(needs: list[list[Box]]) -> tuple[int, ...]:
    """The axes along which a loop's tiles get counters of their own, given all its waiters' boxes.

    Tiles that differ only along the others share one. A wait names each row of a box on its own.
    """
    axes = sorted(set.intersection(*(set(box) for boxes in needs for box in boxes)))
    while axes and any(_runs(merged(boxes, axes), axes) > _MOST_RUNS for boxes in needs):
        axes.pop()
    return tuple(axes)


def _runs(boxes: list[Box], axes: list[int]) -> int:
    return sum(prod(box[axis].most or _MOST_RUNS + 1 for axis in axes[:-1]) for box in boxes)


def merged(boxes: list[Box], axes: Iterable[int]) -> list[Box]:
    """Some boxes along fewer axes, with those that lie together made one."""
    found: list[Box] = []
    for box in boxes:
        for number, other in enumerate(found):
            sides = {axis: side for axis in other if (side := other[axis].joined(box[axis]))}
            if len(sides) == len(other):
                found[number] = sides
                break
        else:
            found.append({axis: box[axis] for axis in axes})
    return found
