"""What can be proved about a program's integers and tensors."""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from warploom.ir import Block, Builder, Fact, Index, Program, Tile, Value, constant_of, ops
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import written_tensors
from warploom.passes.analysis.affine import Affine

Dimension = tuple[Value, int]
_LARGEST_DIVISOR = 1024


class Span(NamedTuple):
    """A loop's counter goes from `start` to below `stop`."""

    counter: Value
    start: Value
    stop: Value
    step: Value


def may_overlap(a: Value, b: Value) -> bool:
    return a is b or 0 != a.tensor.overlap == b.tensor.overlap


def same_view(a: Value, b: Value) -> bool:
    """Whether equal indices, and only those, name the same element of two tensors."""
    return a is b or (may_overlap(a, b) and not a.tensor.shifted)


def read_only(tensor: Value, written: set[Value]) -> bool:
    return not any(may_overlap(tensor, other) for other in written)


def is_repeatable(op: object, written: set[Value]) -> bool:
    """Whether an op without regions gives the same result wherever and however often it runs."""
    if isinstance(op, ops.Load):
        return read_only(op.tensor, written)
    return isinstance(
        op, ops.Constant | ops.Measure | ops.Iota | ops.Apply | ops.Broadcast | ops.Repeat
    )


class Facts:
    """A snapshot: build it again after adding loops."""

    def __init__(self, program: Program) -> None:
        self.spans: dict[Value, Span] = {}
        self.axes: dict[str, Span] = {}
        self.wholes: dict[str, int] = {}
        self._equal: dict[Dimension, list[Dimension]] = {}
        self._divisors: dict[Value, int] = {}
        self._survey(program.body)
        self.written = written_tensors(program.body)

    def _survey(self, block: Block) -> None:
        for op in block.walk():
            match op:
                case ops.For():
                    self._bind(op.axis, Span(op.counter, op.start, op.stop, op.step))
                case ops.Parallel():
                    spans = zip(op.body.arguments, op.starts, op.stops, op.steps, strict=True)
                    for axis, span in zip(op.axes, spans, strict=True):
                        self._bind(axis, Span(*span))
                case ops.Whole():
                    self.wholes[op.axis] = op.extent
                case ops.SameSize():
                    self._join((op.source, op.source_dimension), (op.tensor, op.dimension))
                case ops.Temporary():
                    for dimension, size in enumerate(op.shape):
                        if isinstance(size.op, ops.Size):
                            self._join((size.op.tensor, size.op.dimension), (op.result, dimension))

    def _bind(self, axis: str | None, span: Span) -> None:
        self.spans[span.counter] = span
        if axis:
            self.axes[axis] = span

    def _join(self, a: Dimension, b: Dimension) -> None:
        group = list(dict.fromkeys(self._equal.get(a, [a]) + self._equal.get(b, [b])))
        self._equal.update(dict.fromkeys(group, group))

    def _spokesman(self, dimension: Dimension) -> Dimension:
        """Of the dimensions that must be equal, the parameter's of which most is known."""

        def knowledge(candidate: Dimension) -> tuple[bool, bool, int]:
            fact = candidate[0].tensor.shape[candidate[1]]
            return candidate[0].op is None, fact.value is not None, fact.divisor

        return max(self._equal.get(dimension, [dimension]), key=knowledge)

    def size_fact(self, tensor: Value, dimension: int) -> Fact:
        tensor, dimension = self._spokesman((tensor, dimension))
        return tensor.tensor.shape[dimension]

    def size(self, builder: Builder, tensor: Value, dimension: int) -> Value:
        """A dimension's size, spelt the same way for all dimensions that must be equal."""
        tensor, dimension = self._spokesman((tensor, dimension))
        if (known := tensor.tensor.shape[dimension].value) is not None:
            return builder.constant(known)
        if isinstance(tensor.op, ops.Temporary):
            return tensor.op.shape[dimension]
        return builder.value(ops.Size(tensor, dimension), Tile(int64))

    def is_size(self, value: Value, tensor: Value, dimension: int) -> bool:
        if isinstance(value.op, ops.Size):
            own = self._spokesman((value.op.tensor, value.op.dimension))
            return own == self._spokesman((tensor, dimension))
        if isinstance(tensor.op, ops.Temporary) and tensor.op.shape[dimension] is value:
            return True
        known = self.size_fact(tensor, dimension).value
        return known is not None and constant_of(value) == known

    def at_most_size(self, value: Value, tensor: Value, dimension: int) -> bool:
        if isinstance(value.op, ops.Apply) and value.op.function == "min":
            return any(self.at_most_size(x, tensor, dimension) for x in value.op.arguments)
        number, size = constant_of(value), self.size_fact(tensor, dimension).value
        if number is not None and size is not None:
            return number <= size
        return self.is_size(value, tensor, dimension)

    def span_of(self, index: Index) -> Span | None:
        """The loop whose positions an index is, with nothing added."""
        span = self.spans.get(index.origin)
        if span and not index.steps:
            return span
        bare = len(index.steps) == 1 and index.steps[0][1] == 1
        return span if bare and self.axes.get(index.steps[0][0]) is span else None

    def never_negative(self, value: Value) -> bool:
        if (number := constant_of(value)) is not None:
            return number >= 0
        if span := self.spans.get(value):
            return self.never_negative(span.start)
        match value.op:
            case ops.Size() | ops.Iota() | ops.TileSize():
                return True
            case ops.Apply("max", arguments):
                return any(map(self.never_negative, arguments))
            case ops.Apply("add" | "mul" | "min" | "floordiv" | "mod", arguments):
                return value.dtype == int64 and all(map(self.never_negative, arguments))
        return False

    def never_below(self, index: Index) -> bool:
        """Whether an index is 0 or more."""
        return self.never_negative(index.origin) and all(step >= 0 for _, step in index.steps)

    def never_beyond(self, index: Index, tensor: Value, dimension: int) -> bool:
        """Whether an index is under the dimension's size, at the positions that exist."""
        if span := self.span_of(index):
            return self.at_most_size(span.stop, tensor, dimension)
        origin, size = constant_of(index.origin), self.size_fact(tensor, dimension).value
        if origin is None or size is None or any(a not in self.wholes for a, _ in index.steps):
            return False
        return origin + sum(max(s, 0) * (self.wholes[a] - 1) for a, s in index.steps) < size

    def divisor(self, value: Value | Affine) -> int:
        """A power of two that divides every element of an integer value, or a sum's origin."""
        if isinstance(value, Affine):
            parts = [factor * self.divisor(term) for term, factor in value.terms.items()]
            return gcd(_LARGEST_DIVISOR, value.constant, *parts)
        if value not in self._divisors:
            self._divisors[value] = gcd(_LARGEST_DIVISOR, self._any_divisor(value))
        return self._divisors[value]

    def _any_divisor(self, value: Value) -> int:
        if span := self.spans.get(value):
            return gcd(self.divisor(span.start), self.divisor(span.step))
        match value.op:
            case ops.Constant(value=number):
                return int(number)
            case ops.Size(tensor=tensor, dimension=dimension):
                return divisor_of(self.size_fact(tensor, dimension))
            case ops.Broadcast(tile=tile) | ops.Convert(tile=tile):
                return self.divisor(tile)
            case ops.Apply("mul", (a, b)):
                return self.divisor(a) * self.divisor(b)
            case ops.Apply("add" | "sub" | "neg" | "min" | "max" | "mod", arguments):
                return gcd(*map(self.divisor, arguments))
            case ops.Apply("floordiv", (a, b)) if known := constant_of(b):
                return self.divisor(a) // int(known) if self.divisor(a) % known == 0 else 1
            case ops.Apply("select", (_, a, b)):
                return gcd(self.divisor(a), self.divisor(b))
        return 1


def divisor_of(fact: Fact) -> int:
    return fact.divisor if fact.value is None else fact.value
