"""Neighbourhoods: loads of one tensor whose indices differ by small constants, as in a stencil."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod

from warploom.ir import Block, Index, Value, constant_of, ops
from warploom.ir.aliasing import read_only
from warploom.ir.rewrite import blocks_in, written_tensors
from warploom.passes.analysis.value_ranges import ValueRanges

WIDEST_SPAN = 16
"""Loads that lie farther apart share nothing within one thread."""


@dataclass
class Neighbourhood:
    """Some loads, each with the constant part of its indices."""

    offsets: dict[ops.Load, tuple[int, ...]]

    @property
    def first(self) -> ops.Load:
        return next(iter(self.offsets))

    def is_near(self, offsets: tuple[int, ...]) -> bool:
        pairs = (pair for own in self.offsets.values() for pair in zip(own, offsets, strict=True))
        return all(abs(a - b) <= WIDEST_SPAN for a, b in pairs)

    def sliding(self) -> list[int]:
        """The dimensions along which loads lie at several offsets, or which several axes move."""
        columns = zip(self.first.indices, *self.offsets.values(), strict=True)
        return [
            dimension
            for dimension, (index, *offsets) in enumerate(columns)
            if len(set(offsets)) > 1 or sum(step != 0 for _, step in index.steps) > 1
        ]

    def reach(self, load: ops.Load, dimension: int, runs: Mapping[str, int]) -> set[int]:
        """What a load reads along a dimension, for `runs` neighbours along each axis."""
        steps = load.indices[dimension].steps
        moves = ({step * n for n in range(runs.get(axis, 1))} for axis, step in steps)
        return {self.offsets[load][dimension] + sum(parts) for parts in product(*moves)}

    def overlaps(self, dimension: int, step: int, wholes: Mapping[str, int]) -> bool:
        """Whether positions that lie `step` apart along a dimension read some of the same."""
        reach = {x for load in self.offsets for x in self.reach(load, dimension, wholes)}
        return len({x % step for x in reach}) < len(reach)

    def elements(self, runs: Mapping[str, int]) -> int:
        """How many different elements the loads read for `runs` neighbours along each axis."""
        sliding, places = self.sliding(), set[tuple[int, ...]]()
        for load in self.offsets:
            places.update(product(*(self.reach(load, x, runs) for x in sliding)))
        moving = {axis for x in sliding for axis, _ in self.first.indices[x].steps}
        others = (axis for axis in self.first.tile.sizes if axis not in moving)
        return len(places) * prod(runs.get(axis, 1) for axis in others)


def neighbourhoods(body: Block, ranges: ValueRanges) -> list[Neighbourhood]:
    """The loads of a parallel loop, but for single integers. Most are alone in theirs."""
    written = written_tensors(body)
    groups: defaultdict[Hashable, list[Neighbourhood]] = defaultdict(list)
    for block in blocks_in(body):
        loads = (op for op in block.ops if isinstance(op, ops.Load))
        for load in (x for x in loads if x.tile.axes or x.tile.dtype.is_float):
            offsets = tuple(ranges.affine(index.origin).constant for index in load.indices)
            similar = groups[(block, *_shape(load, ranges)) if can_share(load, written) else load]
            if near := next((x for x in similar if x.is_near(offsets)), None):
                near.offsets[load] = offsets
            else:
                similar.append(Neighbourhood({load: offsets}))
    return [found for similar in groups.values() for found in similar]


def can_share(load: ops.Load, written: set[Value]) -> bool:
    """Whether its tensor and its fill never change, and each axis moves just one index."""
    axes = [axis for index in load.indices for axis, _ in (*index.steps, *index.origin.axes)]
    is_plain = not load.fill or (not load.fill.axes and constant_of(load.fill) is not None)
    moves = all(step for index in load.indices for _, step in index.steps)
    return is_plain and moves and len(axes) == len(set(axes)) and read_only(load.tensor, written)


def _shape(load: ops.Load, ranges: ValueRanges) -> tuple[Hashable, ...]:
    """What the loads of a neighbourhood have in common."""

    def common(index: Index, stride: int | None) -> Hashable:
        if index.origin.axes or not (index.steps or stride == 1):
            return index
        return index.steps, frozenset(ranges.affine(index.origin).terms.items())

    strides = (stride.value for stride in load.tensor.tensor.strides)
    return (
        load.tensor,
        repr(load.fill and constant_of(load.fill)),
        *map(common, load.indices, strides),
    )
