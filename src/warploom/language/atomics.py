"""Atomic accesses.

Each acts once for each position of its indices, counts repeated indices, and gives the values
that were there before. Positions outside the tensor, or where `where` is false, give 0.
"""

from __future__ import annotations

from typing import get_args

from warploom.ir import ops
from warploom.ir.ops import Order
from warploom.language.tensors import Indices, Tensor, locate
from warploom.language.tiles import Operand, Tile, describe
from warploom.language.tracer import active, refuse

_ORDERS = {"load": ("relaxed", "acquire"), "store": ("relaxed", "release")}


def atomic_add(
    tensor: Tensor,
    indices: Indices,
    tile: Operand,
    *,
    where: Operand | None = None,
    order: Order = "relaxed",
) -> Tile:
    """Add `tile` to the elements, and give their old values."""
    return _atomic("add", tensor, indices, where, order, tile)


def atomic_min(
    tensor: Tensor,
    indices: Indices,
    tile: Operand,
    *,
    where: Operand | None = None,
    order: Order = "relaxed",
) -> Tile:
    """Lower the elements to at most `tile`, and give their old values."""
    return _atomic("min", tensor, indices, where, order, tile)


def atomic_max(
    tensor: Tensor,
    indices: Indices,
    tile: Operand,
    *,
    where: Operand | None = None,
    order: Order = "relaxed",
) -> Tile:
    """Raise the elements to at least `tile`, and give their old values."""
    return _atomic("max", tensor, indices, where, order, tile)


def atomic_and(
    tensor: Tensor,
    indices: Indices,
    tile: Operand,
    *,
    where: Operand | None = None,
    order: Order = "relaxed",
) -> Tile:
    """Clear the bits that `tile` lacks, and give the old values."""
    return _atomic("and", tensor, indices, where, order, tile)


def atomic_or(
    tensor: Tensor,
    indices: Indices,
    tile: Operand,
    *,
    where: Operand | None = None,
    order: Order = "relaxed",
) -> Tile:
    """Set the bits of `tile`, and give the old values."""
    return _atomic("or", tensor, indices, where, order, tile)


def atomic_exchange(
    tensor: Tensor,
    indices: Indices,
    tile: Operand,
    *,
    where: Operand | None = None,
    order: Order = "relaxed",
) -> Tile:
    """Replace the elements with `tile`, and give their old values."""
    return _atomic("exchange", tensor, indices, where, order, tile)


def atomic_cas(
    tensor: Tensor,
    indices: Indices,
    expected: Operand,
    tile: Operand,
    *,
    where: Operand | None = None,
    order: Order = "relaxed",
) -> Tile:
    """Replace the elements that equal `expected` with `tile`, and give the old values."""
    return _atomic("cas", tensor, indices, where, order, tile, expected)


def atomic_load(
    tensor: Tensor, indices: Indices, *, where: Operand | None = None, order: Order = "relaxed"
) -> Tile:
    """Read elements that other iterations write. `order` is `"relaxed"` or `"acquire"`."""
    return _atomic("load", tensor, indices, where, order)


def atomic_store(
    tensor: Tensor,
    indices: Indices,
    tile: Operand,
    *,
    where: Operand | None = None,
    order: Order = "relaxed",
) -> None:
    """Write elements that other iterations read. `order` is `"relaxed"` or `"release"`."""
    _atomic("store", tensor, indices, where, order, tile)


def _atomic(
    function: ops.AtomicFunction,
    tensor: Tensor,
    indices: Indices,
    where: Operand | None,
    order: Order,
    *operands: Operand,
) -> Tile:
    place = locate(tensor, indices)
    orders = _ORDERS.get(function, get_args(Order))
    if not isinstance(order, str) or order not in orders:
        refuse(
            f"atomic_{function} has no order {describe(order)}",
            f"use {' or '.join(map(repr, orders))}",
        )
    dtype = tensor.dtype
    if dtype.is_narrow:
        refuse(f"atomic_{function} does not take {dtype}", "use a tensor of a wider float")
    needs_bits, needs_numbers = function in ("and", "or"), function in ("add", "min", "max")
    if (needs_bits and dtype.is_float) or (needs_numbers and dtype.kind == "bool"):
        refuse(f"atomic_{function} does not take {dtype}", "use a tensor of integers")
    op = ops.Atomic(place.tensor, place.indices, function, mask=place.mask(where), order=order)
    values = [place.data(operand) for operand in operands]
    op.value, op.expected, *_ = *values, None, None
    return Tile(active().builder.value(op, place.tile))
