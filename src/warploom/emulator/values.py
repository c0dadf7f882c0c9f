"""The ops that compute values, at either level."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from warploom.emulator.interpreter import Frame, handles
from warploom.ir import Axis, Value, arithmetic, ops
from warploom.ir.arithmetic import Array
from warploom.ir.layout import expand


def scalar(number: float, like: Value) -> Array:
    """A number that all threads agree on, in a value's dtype."""
    return np.array([number], like.dtype.numpy)


def to_tf32(x: Array) -> Array:
    """Float32 without the 13 bits of mantissa that tensor cores ignore."""
    return np.asarray(x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


@handles(ops.Constant)
def _constant(frame: Frame, op: ops.Constant) -> None:
    frame.give(scalar(op.value, op.result))


@handles(ops.Iota)
def _iota(frame: Frame, op: ops.Iota) -> None:
    positions = expand(op.pattern) if op.pattern else np.arange(*frame.shape(op.result.axes))
    frame.give(positions.astype(op.result.dtype.numpy)[None])


@handles(ops.Apply)
def _apply(frame: Frame, op: ops.Apply) -> None:
    tile = op.result.tile
    operands = [frame.aligned(value, tile.axes) for value in op.arguments]
    frame.give(arithmetic.apply(op.function, operands, tile.dtype))


@handles(ops.InlinePtx)
def _inline_ptx(frame: Frame, op: ops.InlinePtx) -> None:
    frame.give(frame[op.meaning])


@handles(ops.Broadcast)
def _broadcast(frame: Frame, op: ops.Broadcast) -> None:
    axes = op.result.axes
    tile = frame.aligned(op.tile, axes)
    frame.give(np.broadcast_to(tile, (len(tile), *frame.shape(axes))))


@handles(ops.Repeat)
def _repeat(frame: Frame, op: ops.Repeat) -> None:
    fine, before = op.result.axes, _dimension(op.tile, op.coarse)
    after = _dimension(op.result, op.fine)
    tile = np.moveaxis(np.repeat(frame[op.tile], op.factor, before), before, after)
    frame.give(tile.take(range(frame.shape(fine)[after - 1]), after))


@handles(ops.Window)
def _window(frame: Frame, op: ops.Window) -> None:
    shape = frame.shape(op.result.axes)
    positions = dict(zip(op.result.tile.sizes, np.indices(shape), strict=True))
    places = (np.broadcast_to(place, shape) for place in op.places(positions).values())
    frame.give(np.moveaxis(np.moveaxis(frame[op.tile], 0, -1)[tuple(places)], -1, 0))


@handles(ops.Extract)
def _extract(frame: Frame, op: ops.Extract) -> None:
    frame.give(frame[op.tile].take(op.position, _dimension(op.tile, op.axis)))


@handles(ops.Stack)
def _stack(frame: Frame, op: ops.Stack) -> None:
    parts = np.broadcast_arrays(*(frame[tile] for tile in op.tiles))
    frame.give(np.stack(parts, _dimension(op.result, op.axis)))


@handles(ops.Convert)
def _convert(frame: Frame, op: ops.Convert) -> None:
    frame.give(frame[op.tile])


def _dimension(value: Value, axis: str) -> int:
    return 1 + list(value.tile.sizes).index(axis)


class _Product(NamedTuple):
    """How to transpose a dot's operands into stacks of matrices, and their product back."""

    stack: int
    """How many dimensions the threads and the batch axes take."""
    a: tuple[int, ...]
    b: tuple[int, ...]
    result: tuple[int, ...]


@cache
def _product(a: tuple[Axis, ...], b: tuple[Axis, ...], contracted: str) -> _Product:
    left, right = ["", *(axis.name for axis in a)], ["", *(axis.name for axis in b)]
    stack = [name for name in left if name in right and name != contracted]
    rows = [name for name in left if name not in right]
    columns = [name for name in right if name not in left]
    made = stack + rows + columns
    return _Product(
        len(stack),
        tuple(map(left.index, [*stack, *rows, contracted])),
        tuple(map(right.index, [*stack, contracted, *columns])),
        tuple(map(made.index, sorted(made))),
    )


@handles(ops.Dot, ops.ScaledDot)
def _dot(frame: Frame, op: ops.Dot) -> None:
    stack, order_a, order_b, order = _product(op.a.tile.axes, op.b.tile.axes, op.axis)
    dtype = op.result.dtype.numpy
    a, b = frame[op.a].transpose(order_a), frame[op.b].transpose(order_b)
    if op.precision == "tf32" and a.dtype == np.float32:
        a, b = to_tf32(a), to_tf32(b)
    rows, depth, columns = a.shape[stack:-1], a.shape[-1], b.shape[stack + 1 :]
    a = a.astype(dtype).reshape(*a.shape[:stack], prod(rows), depth)
    b = b.astype(dtype).reshape(*b.shape[:stack], depth, prod(columns))
    product = a @ b
    result = product.reshape(*product.shape[:stack], *rows, *columns).transpose(order)
    for scale in op.scales if isinstance(op, ops.ScaledDot) else ():
        result = result * frame.aligned(scale, op.result.axes)
    frame.give(result + frame[op.accumulator] if op.accumulator else result)
