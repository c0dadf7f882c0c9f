"""A kernel without its loops: each value is one tile that covers all positions of its axes.

No tiling changes a kernel's result, so a tiled loop means what its body does to a single tile. The
counter of a `grid` or a `range` is an axis too. Only a true recurrence keeps an order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from warploom.errors import Location
from warploom.ir import Axis, Block, Builder, DType, Index, Op, Tile, Type, Value, constant_of, ops
from warploom.ir.builder import Operand, narrowest
from warploom.ir.dtypes import int64
from warploom.language.extents import temporary_type
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.simplify.axes import fresh_axis

Axes = frozenset[str]


class Span(NamedTuple):
    """The positions of an axis, which are 0 to `extent` - 1."""

    kind: Literal["whole", "tiled", "scalar"]
    extent: Value
    """It has the axes of a `grid` or a `range` where the span is *ragged*."""
    start: Value | None = None
    """What the kernel calls position 0, where its positions are consecutive."""


class Position(Op):
    """The positions along an axis."""

    axis: str


class Read(ops.Load):
    """A load of a tensor that the kernel writes, so that it matters when it happens."""


class Opaque(Op):
    """A result that only the forward kernel can give. No gradient passes through it."""

    what: str
    sources: tuple[Value, ...] = ()


class State(Op):
    """What a recurrence carries into each of its steps."""

    axis: str


class Recurrence(Op):
    """The last states, where each step along an axis replaces the `states` by their `updates`."""

    axis: str
    initial: tuple[Value, ...]
    states: tuple[Value, ...]
    updates: tuple[Value, ...]
    reverse: bool


class Write(Op):
    """A store, or a sum into memory. Its axes are those of its indices and its mask."""

    tensor: Value
    indices: tuple[Value, ...]
    value: Value
    mask: Value | None = None
    adds: bool = False
    greatest: bool = False
    """It keeps the greatest of what is written to each element."""

    @property
    def axes(self) -> Axes:
        return axes_of(*self.operands)


@dataclass
class Repeat:
    """Steps that must run for one position of an axis after another, as they meet in memory."""

    axis: str
    reverse: bool
    location: Location
    steps: list[list[Write] | Repeat] = field(default_factory=list)
    """A list's writes may run in any order, since none reads what another writes."""


class Boundary(Op):
    """Where the ops of a `Repeat` begin, or end."""

    axis: str
    reverse: bool
    begins: bool


def axes_of(*values: Value) -> Axes:
    return frozenset(axis.name for value in values for axis in value.axes)


def tile_of(dtype: DType, axes: Iterable[str]) -> Tile:
    return Tile.of(dtype, map(Axis, axes))


def uncast(value: Value) -> Value:
    """A float as it was before any conversion or broadcast."""
    while True:
        match (value := narrowest(value)).op:
            case ops.Apply("cast", (source,)) if source.dtype.is_float and value.dtype.is_float:
                value = source
            case _:
                return value


_SHARED = ops.Constant, ops.Measure, ops.Apply, ops.Broadcast, ops.Dot, ops.Reduce, ops.Scan


class Graph(Builder):
    """Builds each value once. Its block lists all ops, in the order of the kernel."""

    def __init__(self, ranges: ValueRanges) -> None:
        super().__init__(Block())
        self.names = {*ranges.axes, *ranges.wholes}
        """Of all axes, those that the kernel declares later too."""
        self.spans: dict[str, Span] = {}
        """An axis comes after those that its extent has."""
        self.recurrences: dict[Op, Recurrence] = {}
        """By their `State`."""
        self.stand_ins: dict[Value, Value] = {}
        """Cheaper ways to have some values, such as a load of what the forward kernel kept."""
        self.shapes: dict[Value, tuple[Value, ...]] = {}
        """Of temporaries and gradients."""
        self.temporaries: set[Value] = set()
        """Those that the forward kernel lacks."""
        self._ranges, self._dimensions = ranges, dict[tuple[int, Value], Value]()
        self._known: dict[object, tuple[Value, ...]] = {}

    def emit(self, op: Op, *types: Type) -> tuple[Value, ...]:
        if not isinstance(op, (*_SHARED, Position, ops.Take)) and type(op) is not ops.Load:
            return super().emit(op, *types)
        fields = (getattr(op, name) for name in op.field_names)
        key: object = (
            type(op),
            types,
            tuple(repr(x) if isinstance(x, float) else x for x in fields),
        )
        if key not in self._known:
            self._known[key] = super().emit(op, *types)
        return self._known[key]

    def apply(self, function: str, *operands: Operand, dtype: DType | None = None) -> Value:
        """Broadcasts stay outermost, so each function is computed where it varies."""
        values = [x for x in operands if isinstance(x, Value)]
        narrow = (narrowest(x) if isinstance(x, Value) else x for x in operands)
        return self.spread(super().apply(function, *narrow, dtype=dtype), axes_of(*values))

    def simplified(self, function: str, values: list[Value], dtype: DType) -> Value | None:
        """A sum that starts at 0 leaves no trace of that."""
        zeros = [constant_of(value) == 0 for value in values]
        if function == "mul" and any(zeros):
            return self.constant(0, dtype)
        if function == "add" and any(zeros):
            return values[zeros[0]]
        match function, values[0].op:
            case "cast", ops.Apply("cast", (source,)) if source.dtype == dtype and dtype.is_float:
                if values[0].dtype.is_float and values[0].dtype.bits > dtype.bits:
                    return source
        return super().simplified(function, values, dtype)

    def broadcast(self, value: Value, like: Tile) -> Value:
        return super().broadcast(value if value.axes == like.axes else narrowest(value), like)

    def spread(self, value: Value, axes: Iterable[str]) -> Value:
        """A value that is repeated along some more axes."""
        return self.broadcast(value, tile_of(value.dtype, axes_of(value).union(axes)))

    def new_axis(self, label: str, span: Span) -> str:
        name = fresh_axis(label, self.names)
        self.spans[name] = span
        return name

    def closed(self, axes: Iterable[str]) -> Axes:
        """Some axes, and those on which their extents depend."""
        axes = frozenset(axes)
        return axes.union(*(axes_of(self.spans[axis].extent) for axis in axes))

    def ordered(self, axes: Iterable[str]) -> list[str]:
        """Outermost first."""
        return [*filter(frozenset(axes).__contains__, self.spans)]

    def long(self, axes: Iterable[str]) -> Axes:
        """Those that need a loop."""
        return frozenset(axis for axis in axes if self.spans[axis].kind != "whole")

    def position(self, axis: str) -> Value:
        return self.value(Position(axis), tile_of(int64, self.closed([axis])))

    def size(self, tensor: Value, dimension: int) -> Value:
        if tensor in self.shapes:
            return self.shapes[tensor][dimension]
        return self._ranges.size(self, tensor, dimension)

    def shape(self, tensor: Value) -> tuple[Value, ...]:
        return tuple(self.size(tensor, dimension) for dimension in range(tensor.tensor.rank))

    def everywhere(self, tensor: Value) -> list[Value]:
        """The indices of all a tensor's elements."""
        return [self.along(*dimension) for dimension in enumerate(self.shape(tensor))]

    def along(self, dimension: int, extent: Value) -> Value:
        """The positions of an axis that copies and fills share, so that they can share a loop."""
        if (dimension, extent) not in self._dimensions:
            axis = self.new_axis(f"_dim{dimension}", Span("tiled", extent))
            self._dimensions[dimension, extent] = self.position(axis)
        return self._dimensions[dimension, extent]

    def temporary(self, hint: str, dtype: DType, shape: Sequence[Value], zeroed: bool) -> Value:
        made = self.value(ops.Temporary(tuple(shape), zeroed), temporary_type(dtype, shape))
        made.hint, self.shapes[made] = hint, tuple(shape)
        self.temporaries.add(made)
        return made

    def load(
        self,
        tensor: Value,
        indices: Sequence[Value],
        mask: Value | None = None,
        axes: Iterable[str] = (),
    ) -> Value:
        """0 outside the tensor or the mask."""
        tile = tile_of(tensor.dtype, axes_of(*indices, *filter(None, [mask])).union(axes))
        return self.value(ops.Load(tensor, tuple(map(Index, indices)), mask), tile)

    def write(
        self,
        tensor: Value,
        indices: Sequence[Value],
        value: Value,
        mask: Value | None = None,
        adds: bool = False,
    ) -> Write:
        """One that is in no block yet."""
        op = Write(tensor, tuple(indices), value, mask, adds)
        op.location = self.location
        return op

    def sources(self, op: Op) -> list[Value]:
        """All that it takes to carry out an op."""
        if isinstance(op, State):
            op = self.recurrences.get(op, op)  # It may not be complete yet.
        own = [op.axis] if hasattr(op, "axis") else op.axes if isinstance(op, Write) else ()
        return op.operands + [self.spans[axis].extent for axis in self.ordered(own)]

    def upstream(
        self, values: Iterable[Value], step: Callable[[Value], Iterable[Value]] | None = None
    ) -> Iterator[Value]:
        """Some values and all that they are computed from, or that `step` leads to. Once each."""
        seen, pending = set[Value](), [*values][::-1]
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                yield value
                pending += step(value) if step else self.computed_from(value)

    def computed_from(self, value: Value) -> list[Value]:
        return self.sources(value.op) if value.op and isinstance(value.type, Tile) else []

    def obtained_from(self, value: Value) -> list[Value]:
        """The same, where a value's stand-in takes its place."""
        return [self.stand_ins[value]] if value in self.stand_ins else self.computed_from(value)

    def is_on_host(self, value: Value, given: Axes = frozenset()) -> bool:
        """Whether a scalar follows from the arguments, and from the positions along some axes."""
        kinds = ops.Constant, ops.Measure, ops.Apply, ops.Broadcast, ops.Temporary, Position
        return all(
            axes_of(x) <= given and (x.op is None or isinstance(x.op, kinds))
            for x in self.upstream([value])
        )
