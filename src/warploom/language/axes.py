"""The functions that make axes and loops. `control` traces the loops that they describe."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Reversible
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, cast, overload

from warploom.ir import constant_of, ops
from warploom.ir.types import LONGEST_DIMENSION
from warploom.language.extents import Span, as_integer, as_span, measured, pinned
from warploom.language.tiles import Axis, Scalar, Tile
from warploom.language.tracer import active, refuse

Extent: TypeAlias = int | Tile | tuple[int | Tile, int | Tile]
"""A size, or a `(start, stop)` pair."""


class Loop:
    """A run-time loop, which only a `for` statement can walk."""

    def __iter__(self) -> Iterator[Any]:
        refuse(
            f"{self} runs at run time, so it must stand directly in a for statement",
            "comprehensions, zip and enumerate take compile-time sequences",
        )


@dataclass(frozen=True, repr=False)
class SpanLoop(Loop):
    construct: Literal["parallel", "grid", "serial"]
    extents: tuple[object, ...]
    reverse: bool = False

    def __repr__(self) -> str:
        return f"a wl.{self.construct} loop"

    def __reversed__(self) -> Iterator[Any]:
        if self.construct != "serial":
            refuse(f"{self} runs in no order, so it cannot be reversed", "use wl.serial")
        return cast(Iterator[Any], replace(self, reverse=not self.reverse))

    def spans(self) -> list[Span]:
        """With no extents it runs once, as `wl.parallel(*x.shape)` should for any rank."""
        return [as_span(extent) for extent in self.extents or (1,)]


@dataclass(frozen=True, repr=False)
class RangeLoop(Loop):
    start: Scalar
    stop: Scalar
    step: Scalar

    def __repr__(self) -> str:
        return "a range with run-time bounds"


@overload
def parallel(extent: Extent, /) -> Iterable[Axis]: ...
@overload
def parallel(first: Extent, second: Extent, /, *more: Extent) -> Iterable[tuple[Axis, ...]]: ...
def parallel(*extents: Extent) -> Iterable[Any]:
    """Spread tiles over blocks, in no order: `for m, n in wl.parallel(rows, columns)`."""
    active()
    return SpanLoop("parallel", extents)


def serial(extent: Extent) -> Reversible[Axis]:
    """Walk the tiles of an axis in order: `for k in wl.serial(depth)`. `reversed` turns it."""
    active()
    return SpanLoop("serial", (extent,))


def grid(*extents: Extent) -> Iterable[Scalar]:
    """A parallel loop over scalars. One `wl.parallel` loop may stand directly inside it."""
    active()
    return SpanLoop("grid", extents)


def whole(extent: int | Tile) -> Axis:
    """An axis that is not tiled. As a rule, the code is specialised on its extent."""
    tracer = active()
    if isinstance(extent, tuple | list):
        refuse("wl.whole takes one size", "add an offset in the index, as in x[start + d]")
    stop = as_integer(extent, "an extent")
    if len(tracer.declarations.wholes) in tracer.open_axes and constant_of(stop) is None:
        tracer.builder.emit(declaration := ops.Whole("", LONGEST_DIMENSION, stop))
    else:
        declaration = ops.Whole("", max(pinned(stop), 0))
        declaration.location = tracer.builder.location
    tracer.declarations.wholes.append(declaration)
    return Axis(declaration, 0, stop, measured(extent))
