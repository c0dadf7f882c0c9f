"""Finding and regrouping registers. All of it becomes `pick`, which costs nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from warploom.ir import Axis, Builder, Digit, Tile, Value, constant_of, ops
from warploom.ir.layout import compress, expand
from warploom.ir.memo import Memo, Recursion, each
from warploom.passes.lower.threads import held

Numbers = NDArray[np.int64]


def pick(builder: Builder, sources: Sequence[Value], numbers: Numbers, kind: Tile) -> Value:
    flat = numbers.ravel()
    if len(sources) == 1 and sources[0].type == kind and (flat == np.arange(len(flat))).all():
        return sources[0]
    if len(sources) == 1 and (known := constant_of(sources[0])) is not None:
        return builder.broadcast(builder.constant(known, kind.dtype), kind)
    return builder.value(ops.Pick(tuple(sources), compress(flat), int(flat[0])), kind)


def numbered(tile: Tile) -> Numbers:
    return np.arange(tile.elements).reshape(tile.shape)


def along(builder: Builder, value: Value, axis: str, where: slice | int) -> Value:
    """Some of a value's registers along an axis. With an int, the result lacks the axis."""
    tile = value.tile
    if axis not in tile.sizes:
        return value
    dimension = list(tile.sizes).index(axis)
    numbers = numbered(tile)[(slice(None),) * dimension + (where,)]
    names = [name for name in tile.sizes if name != axis or isinstance(where, slice)]
    return pick(builder, [value], numbers, Tile(tile.dtype, tuple(map(Axis, names, numbers.shape))))


def window(builder: Builder, value: Value, spans: Mapping[str, slice]) -> Value:
    """Some of a value's registers, computed here if it comes of element-wise work.

    An epilogue that is worked out one window at a time needs few registers beside the sums.
    """

    def part(whole: Value) -> Recursion[Value, Value]:
        if isinstance(op := whole.op, ops.Apply) and whole.axes:
            arguments = yield from each(op.arguments)
            at_its_line = Builder(builder.block, op.location)
            return at_its_line.apply(op.function, *arguments, dtype=whole.dtype)
        for axis, span in spans.items():
            whole = along(builder, whole, axis, span)
        return whole

    return Memo(part)(value)


def heads(builder: Builder, value: Value, vector: ops.Vector | None) -> Value:
    """The first register of each vector."""
    return along(builder, value, vector[0], slice(None, None, vector[1])) if vector else value


def interleaved(builder: Builder, values: Sequence[Value], axis: str) -> Value:
    """Values of one type, which take turns along an axis that they have."""
    part = values[0].tile
    longer = Axis(axis, len(values) * part.sizes[axis])
    numbers = np.arange(len(values) * part.elements).reshape(len(values), *part.shape)
    numbers = np.moveaxis(numbers, 0, list(part.sizes).index(axis) + 1)
    return pick(builder, values, numbers, Tile.of(part.dtype, (*part.without(axis).axes, longer)))


def renamed(builder: Builder, value: Value, old: str, new: str) -> Value:
    """A value with another name for one of its axes."""
    tile = value.tile
    kind = Tile.of(tile.dtype, (*tile.without(old).axes, Axis(new, tile.sizes[old])))
    before, after = list(tile.sizes).index(old), list(kind.sizes).index(new)
    return pick(builder, [value], np.moveaxis(numbered(tile), before, after), kind)


def stacked(builder: Builder, values: Sequence[Value], axis: str) -> Value:
    """Values of one type, side by side along a new axis."""
    part = values[0].tile
    kind = Tile.of(part.dtype, (*part.axes, Axis(axis, len(values))))
    numbers = np.arange(kind.elements).reshape(len(values), *part.shape)
    return pick(builder, values, np.moveaxis(numbers, 0, list(kind.sizes).index(axis)), kind)


def split(builder: Builder, value: Value, axis: str, parts: Sequence[Axis]) -> Value:
    """A value with several axes in place of one, the slowest first."""
    order = [x for own in value.axes for x in (parts if own.name == axis else [own])]
    kind = Tile.of(value.dtype, order)
    numbers = numbered(value.tile).reshape([size for _, size in order])
    return pick(builder, [value], numbers.transpose([order.index(x) for x in kind.axes]), kind)


def offsets_of(tile: Tile, axis: str) -> Numbers:
    """Where a thread's registers lie along an axis, from its origin."""
    assert tile.layout
    return expand(tile.layout.registers(axis, tile.sizes[axis]))


def corners(tile: Tile, axis: str, size: int) -> list[int]:
    """Where the pieces of this size start, of those that a thread has a share in."""
    return [int(offset) for offset in offsets_of(tile, axis) if offset % size == 0]


def locate(tile: Tile, digits: Iterable[Digit], corner: Mapping[str, int]) -> Numbers:
    """The numbers of the registers that hold a fragment, given its digits and its corner."""
    digits = list(digits)
    places = []
    for axis in tile.sizes:
        within = expand(tuple((d.size, d.stride * (d.axis == axis)) for d in digits))
        places.append(np.searchsorted(offsets_of(tile, axis), corner[axis] + within))
    return numbered(held(tile))[tuple(places)]


def fragment(builder: Builder, value: Value, numbers: Numbers) -> Value:
    return pick(builder, [value], numbers, Tile(value.dtype, (Axis("r", len(numbers)),)))


def repeated(builder: Builder, value: Value, op: ops.Repeat) -> Value:
    coarse, fine = op.tile.tile, op.result.tile
    places = np.searchsorted(offsets_of(coarse, op.coarse), offsets_of(fine, op.fine) // op.factor)
    before, after = list(coarse.sizes).index(op.coarse), list(fine.sizes).index(op.fine)
    numbers = np.moveaxis(numbered(value.tile).take(places, before), before, after)
    return pick(builder, [value], numbers, held(fine))


def windowed(builder: Builder, value: Value, op: ops.Window) -> Value:
    halo, tile = op.tile.tile, op.result.tile
    own = np.meshgrid(*(offsets_of(tile, axis) for axis in tile.sizes), indexing="ij")
    places = op.places(dict(zip(tile.sizes, own, strict=True)))
    numbers = tuple(np.searchsorted(offsets_of(halo, axis), places[axis]) for axis in halo.sizes)
    return pick(builder, [value], numbered(value.tile)[numbers], held(tile))


def assembled(builder: Builder, fragments: Sequence[tuple[Value, Numbers]], tile: Tile) -> Value:
    """A thread's share of a tile, from fragments and the register numbers that each one holds."""
    order = np.argsort(np.concatenate([numbers for _, numbers in fragments]))
    return pick(builder, [value for value, _ in fragments], order, held(tile))
