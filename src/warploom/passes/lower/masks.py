"""Comparisons and conversions of positions, as each register's constant and one narrow number."""

from __future__ import annotations

from math import gcd, prod

from warploom.ir import Tile, Value, constant_of, ops
from warploom.ir.dtypes import float32, int32, int64, uint32, uint64
from warploom.ir.ranges import MODERATE
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.comparisons import inequality
from warploom.passes.lower.threads import Threads, held

_NEAR = 2**29
_FEWEST_SHARERS = 4
"""Narrowing a number costs about as much as this many comparisons of int64s."""
_LOW_PART = 2**22
_EXACT = 2**23
"""A float32 holds any sum of two integers below this."""


def narrowed(b: Threads, op: ops.Apply) -> Value | None:
    """Just what an op on positions gives, without int64 work for each element, if possible."""
    if op.function == "cast" and (op.arguments[0].dtype, op.result.dtype) == (int64, float32):
        return _as_float(b, op.arguments[0])
    if op.function == "and":
        return _low_bits(b, op) or _in_range(b, op)
    return _matched(b, op) if op.function in ("eq", "ne") else _compared(b, op)


def _low_bits(b: Threads, op: ops.Apply) -> Value | None:
    """Those of positions are each register's own constant, within a thread's run of neighbours."""
    tile, mask = op.result.tile, constant_of(op.arguments[1])
    if tile.dtype != int64 or len(tile.axes) != 1 or not tile.layout or not mask or mask < 0:
        return None
    (axis,), sum_, period = tile.axes, b.ranges.affine(op.arguments[0]), 1 << int(mask).bit_length()
    if sum_.steps != {axis: 1} or not sum_.is_regular:
        return None
    if gcd(b.ranges.divisor(sum_), tile.layout.run(*axis)) % period:
        return None
    return b.apply("and", b.offsets(tile, axis.name, int64), mask)


def _in_range(b: Threads, op: ops.Apply) -> Value | None:
    """A gather's `0 <= index` and `index < size`, as one comparison without signs."""
    (low, high), others = op.arguments, []
    if isinstance(low.op, ops.Apply) and low.op.function == "and":
        *others, low = low.op.arguments
    match low.op, high.op:
        case ops.Apply("le", (zero, index)), ops.Apply("lt", (same, size)) if (
            index is same
            and index.dtype == int64
            and constant_of(zero) == 0
            and b.ranges.never_negative(size)
            and not b.ranges.affine(index).is_regular
        ):
            is_narrow = all(b.ranges.interval(x).fits(int32) for x in (index, size))
            sides = (b.cast(b.get(x), uint32 if is_narrow else uint64) for x in (index, size))
            return b.all_of([*map(b.get, others), b.less(*sides)])
    return None


def _as_float(b: Threads, value: Value) -> Value | None:
    """Positions as a sum of two exact floats, which rounds once, just as a conversion does."""
    if isinstance(value.op, ops.Apply) and value.op.function == "abs":
        signed = _as_float(b, value.op.arguments[0])
        return signed and b.apply("abs", signed)
    sum_, tile = b.ranges.affine(value), value.tile
    if not sum_.is_regular or not sum_.steps or held(tile).elements < 2 * _FEWEST_SHARERS:
        return None
    if _reach(sum_) >= _EXACT or b.ranges.interval(sum_.origin).magnitude >= _EXACT * _LOW_PART:
        return None
    origin = Affine(sum_.constant, {}, {b.get(x): f for x, f in sum_.terms.items()}).build(b)
    high, low = b.apply("and", origin, -_LOW_PART), b.apply("and", origin, _LOW_PART - 1)
    own, offsets = _steps(b, sum_, tile, b.cast(low, int32), "add")
    near = b.add(b.cast(own, float32), b.cast(offsets, float32))
    return b.broadcast(b.add(b.cast(high, float32), near), held(tile))


def _reach(sum_: Affine) -> int:
    return sum(abs(step) * axis.size for axis, step in sum_.steps.items())


def _steps(b: Threads, sum_: Affine, tile: Tile, base: Value, function: str) -> tuple[Value, Value]:
    """An int32 with the thread's part of a sum's steps added or subtracted, and the registers'."""
    offsets = b.number(0)
    for (axis, _), step in sum_.steps.items():
        base = b.apply(function, base, b.mul(b.origin(tile.layout, axis), step))
        offsets = b.add(offsets, b.mul(b.offsets(tile, axis), step))
    return base, offsets


def _matched(b: Threads, op: ops.Apply) -> Value | None:
    """Positions and a number, as in `n == label`. Wrapping around keeps equal things equal."""
    if op.arguments[0].dtype != int64:
        return None
    tile, (left, right) = op.result.tile, map(b.ranges.affine, op.arguments)
    sum_ = left - right
    rest = Tile.of(int64, (axis for term in sum_.terms for axis in term.axes), tile.layout)
    if not 0 < _reach(sum_) < _NEAR or held(tile).elements < _FEWEST_SHARERS * held(rest).elements:
        return None
    wanted = Affine(-sum_.constant, {}, {b.get(x): -f for x, f in sum_.terms.items()}).build(b)
    own, offsets = _steps(b, sum_, tile, b.cast(b.clamp(wanted, -_NEAR, _NEAR), int32), "sub")
    return b.broadcast(b.apply(op.function, offsets, own), held(tile))


def _compared(b: Threads, op: ops.Apply) -> Value | None:
    tile, found = op.result.tile, inequality(op.result, b.ranges)
    if not found or not found.is_regular:
        return None
    sum_, wide = found.shortfall, None
    if found.wide:
        # A side that may wrap around is computed as it is written, and stands as one term.
        sides = [found.left, found.right]
        places = [i for i, side in enumerate(sides) if not b.ranges.interval(side).is_moderate]
        if len(places) == 2:
            return None
        for place in places:
            wide = op.arguments[place]
            sides[place] = Affine(terms={wide: 1})
        sum_ = sides[0] - sides[1] - Affine(int(op.function == "le"))
    sharers = prod(axis.size for axis in held(tile).axes) // (
        held(wide.tile).elements if wide else 1
    )
    if held(tile).elements == 1:
        return None
    if not 0 < _reach(sum_) < _NEAR or (wide and wide.axes and sharers < _FEWEST_SHARERS):
        return None

    rest = sum_.origin * -1
    terms = {b.get(term): factor for term, factor in rest.terms.items()}
    if wide and not b.ranges.interval(rest).fits():
        # So far out, it decides the answer whatever the other side is.
        terms[b.clamp(b.get(wide), -2 * MODERATE, 2 * MODERATE)] = terms.pop(b.get(wide))
    exact = Affine(rest.constant, {}, terms).build(b)
    room, offsets = _steps(b, sum_, tile, b.cast(b.clamp(exact, -_NEAR, _NEAR), int32), "sub")
    return b.broadcast(b.less(offsets, room), held(tile))
