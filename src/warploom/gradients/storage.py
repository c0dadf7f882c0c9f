"""Memory for a value of the graph: which dimensions it has, and how positions map to them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from warploom.gradients.graph import Axes, Graph, Position, Write, axes_of, uncast
from warploom.ir import Value, constant_of, ops


class Dimension(NamedTuple):
    axis: str
    size: Value
    absolute: bool = False
    """The index is the kernel's own name for a position, and not its distance from the start."""


class Storage:
    """Lays values out like the kernel's own tensors, whose contiguous axes they then share."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._writes = graph.block.find(Write)
        dots = graph.block.find(ops.Dot)
        self._batch = {x for op in dots for x in axes_of(op.a) & axes_of(op.b) - {op.axis}}
        loads = ([index.origin for index in op.indices] for op in graph.block.find(ops.Load))
        accesses = [*(op.indices for op in self._writes), *loads]
        self._orders = [
            [*dict.fromkeys(axis for index in indices for axis in graph.ordered(axes_of(index)))]
            for indices in accesses
        ]

    def dimensions(self, axes: Axes) -> list[Dimension] | None:
        """None where the host cannot know how much memory it takes."""
        g, found, implied = self.graph, [], set[str]()
        order = next((x for x in self._orders if axes.issubset(x)), None) or g.ordered(axes)
        if order and order[-1] not in axes:  # A value for each row, which dots want side by side.
            order = sorted(order, key=lambda axis: axis not in self._batch)
        for axis in filter(axes.__contains__, order):
            extent = g.spans[axis].extent
            if bound := _bound(g, extent, upper=True):
                is_size = isinstance(bound.op, ops.Size) or (constant_of(bound) or 0) > 0
                found.append(Dimension(axis, bound if is_size else g.apply("max", bound, 0)))
            elif place := self._place(axis):
                write, number = place
                found.append(Dimension(axis, g.size(write.tensor, number), absolute=True))
                others = (x for i, x in enumerate(write.indices) if i != number)
                implied |= axes_of(write.indices[number]) - axes_of(*others) - {axis}
            else:
                return None
        if sum(x.absolute for x in found) > 1:
            return found
        return [x for x in found if x.axis not in implied]

    def _place(self, axis: str) -> tuple[Write, int] | None:
        """A store that has one row for each position of a ragged axis, and its dimension."""
        if not self.graph.spans[axis].start:
            return None
        index = self._index(Dimension(axis, self.graph.spans[axis].extent, absolute=True))
        for write in self._writes:
            if index in write.indices and not write.adds and not write.mask:
                return write, write.indices.index(index)
        return None

    def _index(self, dimension: Dimension) -> Value:
        g, start = self.graph, self.graph.spans[dimension.axis].start
        position = g.position(dimension.axis)
        return g.add(start, position) if start and dimension.absolute else position

    def indices(self, dimensions: Iterable[Dimension]) -> list[Value]:
        return [*map(self._index, dimensions)]

    def temporary(
        self, like: Value, given: Axes = frozenset(), zeroed: bool = False
    ) -> tuple[Value, list[Value]] | None:
        """A tensor for a value at one position of the `given` axes, and its indices."""
        dimensions = self.dimensions(axes_of(like) - given)
        if dimensions is None:
            return None
        shape = [x.size for x in dimensions]
        return self.graph.temporary(
            like.hint or uncast(like).hint, like.dtype, shape, zeroed
        ), self.indices(dimensions)


def _bound(g: Graph, value: Value, upper: bool) -> Value | None:
    """A limit of an integer at all its positions, if the host can work one out."""
    if g.is_on_host(value):
        return value
    match value.op:
        case ops.Broadcast(tile):
            return _bound(g, tile, upper)
        case Position(axis):
            return _bound(g, g.spans[axis].extent, upper) if upper else g.constant(0)
        case ops.Apply("add" | "sub" | "min" | "max" as function, (a, b)):
            x, y = _bound(g, a, upper), _bound(g, b, upper != (function == "sub"))
            if function == ("min" if upper else "max") and not (x and y):
                return x or y
            return g.apply(function, x, y) if x and y else None
        case ops.Apply("mul" | "floordiv" as function, (a, b)) if number := constant_of(b):
            limit = _bound(g, a, upper == (number > 0))
            return limit and g.apply(function, limit, b)
    return None
