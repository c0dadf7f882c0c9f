"""The arithmetic of adjoints, which keeps factors outside sums and dots for as long as it can."""

from __future__ import annotations

from collections.abc import Container, Iterable

from warploom.gradients.graph import Axes, Graph, axes_of, tile_of, uncast
from warploom.gradients.spellings import is_exponential
from warploom.ir import Block, DType, Value, constant_of, ops
from warploom.ir.builder import narrowest
from warploom.ir.dtypes import bfloat16, float32, float64
from warploom.passes.analysis.hidden_tiles import hiding_masks


def wide(dtype: DType) -> DType:
    """The dtype of a value's adjoint."""
    return float64 if dtype == float64 else float32


class Linear:
    """An adjoint may lack axes of its value, along which it is then the same."""

    def __init__(self, graph: Graph, branches: Container[Value]) -> None:
        self.graph, self._branches = graph, branches

    def split(self, value: Value) -> tuple[Value, Value]:
        """A tile and a scalar whose product is the value."""
        g, value = self.graph, narrowest(value)
        match value.op:
            case ops.Apply("mul", (tile, factor)) if tile.axes and not factor.axes:
                return tile, factor
        one = g.constant(1.0, value.dtype)
        return (value, one) if value.axes else (one, value)

    def scaled(self, tile: Value, factor: Value) -> Value:
        tile, own = self.split(tile)
        return self.graph.mul(tile, self.graph.mul(own, factor))

    def times(self, adjoint: Value, other: Value | float) -> Value:
        g = self.graph
        other = other if isinstance(other, Value) else g.constant(other, adjoint.dtype)
        (x, a), (y, b) = self.split(adjoint), self.split(g.cast(other, adjoint.dtype))
        return self.scaled(g.mul(x, y), g.mul(a, b))

    def over(self, adjoint: Value, divisor: Value, axes: Axes) -> Value:
        """Elements that share a divisor share its reciprocal."""
        g, divisor = self.graph, narrowest(self.graph.cast(divisor, adjoint.dtype))
        if axes_of(divisor) != axes:
            return self.times(adjoint, g.apply("div", 1.0, divisor))
        tile, factor = self.split(adjoint)
        return self.scaled(g.apply("div", tile, divisor), factor)

    def plus(self, a: Value, b: Value) -> Value:
        if narrowest(a) is narrowest(b):
            return self.times(a, 2.0)
        (x, p), (y, q) = self.split(a), self.split(b)
        if p is q:
            return self.scaled(self.graph.add(x, y), p)
        return self.graph.add(self._multiplied(x, p), self._multiplied(y, q))

    def _multiplied(self, tile: Value, factor: Value) -> Value:
        """A scalar goes into the smaller factor of a product."""
        g = self.graph
        match tile.op:
            case ops.Apply("mul", operands) if constant_of(factor) != 1:
                small, large = sorted(operands, key=lambda x: len(x.axes))
                if small.axes != tile.axes:
                    return g.mul(large, g.mul(small, factor))
        return g.mul(tile, factor)

    def where(self, mask: Value, adjoint: Value, holds: bool = True) -> Value:
        """In a branch that is not taken, even a factor may be NaN."""
        g, one = self.graph, self.graph.constant(1.0, adjoint.dtype)
        if holds and self._is_hidden(self.split(adjoint)[0], mask):
            return adjoint
        tile, factor = (adjoint, one) if narrowest(mask) in self._branches else self.split(adjoint)
        return self.scaled(g.select(mask, *((tile, 0.0) if holds else (0.0, tile))), factor)

    def _is_hidden(self, tile: Value, mask: Value) -> bool:
        """Whether a mask of -inf has made one factor 0 already, and has no part in the other."""
        if not isinstance(product := tile.op, ops.Apply) or product.function != "mul":
            return False
        g, axes = self.graph, axes_of(mask)
        others, weights = (
            {*g.upstream([x], lambda x: g.obtained_from(x) * (axes <= axes_of(x)))}
            for x in product.arguments
        )
        steps = Block((), [op for op in g.block.ops if not weights.isdisjoint(op.results)])
        hiding = hiding_masks(steps, {product.arguments[1]: 0})
        return (
            is_exponential(product.arguments[1]) and mask not in others and (mask, True) in hiding
        )

    def cast(self, adjoint: Value, dtype: DType) -> Value:
        return self.graph.cast(adjoint, wide(dtype))

    def total(self, adjoint: Value, axes: Axes, kept: Axes) -> Value:
        """The sum over those of a value's axes that are not kept: whole ones first."""
        g, summed = self.graph, self.graph.ordered(axes - kept)[::-1]
        for axis in sorted(summed, key=lambda axis: g.spans[axis].kind != "whole"):
            tile, factor = self.split(adjoint)
            factors = [factor]
            while parts := self._apart(tile, [axis]):
                tile = parts[0]
                factors.insert(0, parts[1])
            adjoint = g.reduce("add", g.spread(tile, g.closed([axis])), axis)
            for factor in factors:
                adjoint = self.times(adjoint, factor)
        return adjoint

    def _apart(self, tile: Value, axes: Iterable[str]) -> tuple[Value, Value] | None:
        """The two factors of a product, if the second lacks some axes that the first has."""
        axes = frozenset(axes)
        match tile.op:
            case ops.Apply("mul", (a, b)):
                for x, y in (a, b), (b, a):
                    if axes <= axes_of(x) and axes.isdisjoint(axes_of(y)):
                        return x, y
        return None

    def through_dot(self, adjoint: Value, dot: ops.Dot, own: Value, other: Value) -> Value:
        """The adjoint of the operand `own`."""
        g, (tile, factor) = self.graph, self.split(adjoint)
        summed = axes_of(other) - axes_of(own)
        axis = next((x for x in g.ordered(summed)[::-1] if g.spans[x].kind != "scalar"), None)
        if not axis:
            return self.total(self.times(adjoint, other), axes_of(own, other), axes_of(own))
        # A loaded tile goes to the tensor cores as it is, if a factor of it can go elsewhere.
        outer = None
        match tile.op:
            case ops.Apply("mul", (x, y)) if _is_loaded(x) and axes_of(y) < axes_of(x):
                if summed.isdisjoint(axes_of(y)):
                    tile, outer = x, y
                elif axes_of(y) <= axes_of(other) and not _is_loaded(other):
                    tile, other = x, g.mul(g.cast(uncast(other), y.dtype), y)
        dtype = bfloat16 if own.dtype.is_narrow else own.dtype
        tile, other = g.cast(g.spread(tile, axes_of(dot.result)), dtype), g.cast(other, dtype)
        operands = (other, tile) if own is dot.b else (tile, other)
        precision = "tf32" if dot.precision == "tf32" else "full"
        axes = axes_of(*operands) - {axis}
        op = ops.Dot(*operands, axis, precision=precision)  # type: ignore[arg-type]
        product = self.total(g.value(op, tile_of(adjoint.dtype, axes)), axes, axes_of(own))
        return self.scaled(g.mul(product, outer) if outer else product, factor)


def _is_loaded(value: Value) -> bool:
    return isinstance(uncast(value).op, ops.Load)


def is_zero(value: Value | None) -> bool:
    return value is None or constant_of(value) == 0
