"""The loops of a program while they are being written, and which axes of a graph they walk."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from warploom.gradients.graph import Write, axes_of, tile_of
from warploom.ir import Block, Builder, Op, Tile, Value, ops
from warploom.ir.dtypes import int64
from warploom.passes.simplify.axes import fresh_axis

Values = Sequence[Value]


class Open(NamedTuple):
    """An axis within its loop. That of a `grid` or a `range` has no tile."""

    counter: Value
    tile: str | None


@dataclass(eq=False)
class Frame:
    """The body of a loop. It joins its parent once it is whole, so values can still be hoisted."""

    parent: Frame | None
    block: Block
    axes: dict[str, Open] = field(default_factory=dict)
    is_parallel: bool = False
    values: dict[Value, Value] = field(default_factory=dict)
    """What each value of the graph is here."""
    waiting: dict[str, list[Write]] = field(default_factory=dict)
    """The writes that need one more loop here, by its axis."""

    def find(self, axis: str) -> Open | None:
        if axis in self.axes or not self.parent:
            return self.axes.get(axis)
        return self.parent.find(axis)

    def tile(self, value: Value) -> Tile:
        """The type that a value of the graph has here."""
        names = (at.tile if (at := self.find(axis)) else axis for axis in axes_of(value))
        return tile_of(value.dtype, filter(None, names))


Step = Callable[[Frame, Values], Values]
"""Writes a loop's body, given the carried values, and gives the next ones."""


class LoopBuilder(Builder):
    def __init__(self, block: Block, taken: set[str]) -> None:
        super().__init__(block)
        self._taken = taken

    @contextmanager
    def at(self, frame: Frame, op: Op | None = None) -> Iterator[None]:
        location = self.location
        self.location = op.location if op else location
        with self.inside(frame.block):
            yield
        self.location = location

    def _open(self, axis: str, scalar: bool) -> Open:
        name = None if scalar else fresh_axis(axis, self._taken)
        return Open(Value(Tile(int64), axis.rstrip("'")), name)

    def _step(self, opened: Open) -> Value:
        return (
            self.value(ops.TileSize(opened.tile), Tile(int64)) if opened.tile else self.constant(1)
        )

    @contextmanager
    def parallel(self, frame: Frame, stops: dict[str, Value], scalar: bool) -> Iterator[Frame]:
        """With no axes it runs once."""
        with self.at(frame):
            stops = stops or {"_": self.constant(1)}
        axes = {axis: self._open(axis, scalar) for axis in stops}
        body = Block(tuple(opened.counter for opened in axes.values()))
        yield Frame(frame, body, axes, is_parallel=True)
        with self.at(frame):
            names = tuple(opened.tile for opened in axes.values())
            steps = tuple(map(self._step, axes.values()))
            starts = (self.constant(0),) * len(axes)
            self.emit(ops.Parallel(names, starts, (*stops.values(),), steps, body))

    def loop(
        self,
        frame: Frame,
        axis: str,
        scalar: bool,
        bounds: tuple[Value, Value],
        initial: Values,
        step: Step,
        reverse: bool = False,
    ) -> Values:
        opened, carried = self._open(axis, scalar), [Value(x.type, x.hint) for x in initial]
        inner = Frame(frame, Block((opened.counter, *carried)), {axis: opened})
        with self.at(inner):
            updates = zip(step(inner, carried), carried, strict=True)
            inner.block.yields = tuple(self.broadcast(new, old.tile) for new, old in updates)
        with self.at(frame):
            op = ops.For(*bounds, self._step(opened), tuple(initial), inner.block, opened.tile)
            op.reverse = reverse
            return self.emit(op, *(value.type for value in initial))
