"""How a tile lies in global memory: its contiguous axis, its vectors, and what TMA needs."""

from __future__ import annotations

from collections.abc import Mapping
from math import gcd, inf
from typing import Literal

from warploom.ir import Index, Value, constant_of, ops
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.comparisons import conjuncts, inequality
from warploom.passes.analysis.value_ranges import ValueRanges, divisor_of

VECTOR_BYTES = 16
TMA_RANK = 5
TMA_ALIGNMENT = 128
TMA_BOX_SIDE = 256
"""The most elements that one copy takes along a dimension."""
PANEL_BYTES = 128
"""The widest swizzle."""
SWIZZLE_ROWS = 8
"""The rows after which a swizzle repeats."""
_SMALLEST_COPY = 4


def contiguous_axis(access: ops.Access) -> str | None:
    """The axis along which neighbouring positions are neighbours in memory."""
    gathered = {axis.name for index in access.indices for axis in index.origin.axes}
    moves: dict[str, list[tuple[int, int | None]]] = {}
    for index, stride in zip(access.indices, access.tensor.tensor.strides, strict=True):
        for axis, step in index.steps:
            if step and stride.value != 0:
                moves.setdefault(axis, []).append((step, stride.value))
    return next((a for a in reversed(moves) if moves[a] == [(1, 1)] and a not in gathered), None)


def nearest_axis(access: ops.Access) -> str | None:
    """The axis along which neighbouring positions are likely to be closest in memory."""
    pairs = zip(access.indices, access.tensor.tensor.strides, strict=True)
    ranked = sorted((pair for pair in pairs if pair[1].value != 0), key=lambda p: p[1].value == 1)
    names = [name for index, _ in ranked for name, _ in (*index.origin.axes, *index.steps)]
    return contiguous_axis(access) or (names[-1] if names else None)


def never_repeats(index: Index, sizes: Mapping[str, int]) -> bool:
    """Whether each step of an index is longer than all the shorter ones can go together.

    An axis without a size may have any.
    """
    reach = 0.0
    for step, size in sorted((step, sizes.get(axis, inf)) for axis, step in index.steps):
        if step <= reach:
            return False
        reach += step * (size - 1)
    return not index.origin.axes


def aligned_width(access: ops.Access, ranges: ValueRanges) -> int:
    """The most elements along the contiguous axis that are sure to form an aligned vector."""
    axis = contiguous_axis(access)
    return gcd(aligned_start(access, ranges, {axis}), access.tile.sizes[axis]) if axis else 1


def aligned_start(
    access: ops.Access, ranges: ValueRanges, along: set[str | None], less_constant: bool = False
) -> int:
    """The most elements that divide the address of every position that is 0 along some axes.

    With `less_constant`, a constant that is added along the contiguous dimension does not count.
    """
    tensor = access.tensor.tensor
    width = max(min(tensor.align, VECTOR_BYTES) // tensor.dtype.bytes, 1)
    for (origin, steps), stride in zip(access.indices, tensor.strides, strict=True):
        is_moved = less_constant and stride.value == 1
        start = ranges.divisor(Affine(0, {}, ranges.affine(origin).terms) if is_moved else origin)
        moves = gcd(start, *(step for axis, step in steps if axis not in along))
        width = gcd(width, moves * divisor_of(stride))
    return width


def row_alignment(access: ops.Access, ranges: ValueRanges) -> int:
    """The bytes that divide the address of each row of a tile, before its axes have sizes.

    It counts on the sizes to be whole vectors. It is one element's if no axis is contiguous.
    """
    axis, tensor = contiguous_axis(access), access.tensor.tensor
    width = max(min(tensor.align, VECTOR_BYTES) // tensor.dtype.bytes, 1) if axis else 1
    for index, stride in zip(access.indices, tensor.strides, strict=True):
        if (axis, 1) not in index.steps:
            width = gcd(width, divisor_of(stride))
            continue
        origin = ranges.affine(index.origin)
        tiled = {ranges.axes[axis].step} if axis in ranges.axes else set()
        for term, factor in origin.terms.items():
            span = ranges.spans.get(term)
            start = span.start if span and span.step in tiled else term
            if not any(_is_multiple(start, step) for step in tiled):
                width = gcd(width, factor * ranges.divisor(start))
        width = gcd(width, origin.constant)
    return width * tensor.dtype.bytes


def _is_multiple(value: Value, factor: Value) -> bool:
    match value.op:
        case ops.Apply("mul", arguments):
            return any(_is_multiple(x, factor) for x in arguments)
    return value is factor


def likely_engine(load: ops.Load, ranges: ValueRanges) -> Literal["tma", "copy", "registers"]:
    """The best way to shared memory that a load's addresses allow, before its axes have sizes."""
    alignment, tensor = row_alignment(load, ranges), load.tensor.tensor
    gathers = any(index.origin.axes for index in load.indices)
    addressable = ranges.is_regular(load.tensor) and tensor.rank <= TMA_RANK and not gathers
    if alignment == VECTOR_BYTES and addressable:
        return "tma"
    return "copy" if alignment >= _SMALLEST_COPY else "registers"


def uniform_width(mask: Value | None, axis: str, ranges: ValueRanges) -> int:
    """A width such that a mask never changes within an aligned group of it along an axis."""
    width = VECTOR_BYTES
    for part in conjuncts(mask):
        if axis not in part.tile.sizes or constant_of(part) is not None:
            continue
        if not (found := inequality(part, ranges)):
            return 1
        # A side jumps where it wraps around, which modulo a width is also between -1 and 0.
        jumping = [side for side in (found.left, found.right) if not ranges.interval(side).fits()]
        width = gcd(width, *(_steady_width(x, axis, ranges) for x in (found.shortfall, *jumping)))
    return width


def _steady_width(sum_: Affine, axis: str, ranges: ValueRanges) -> int:
    """A width such that a sum never passes between -1 and 0 within an aligned group of it."""
    if any(axis in term.tile.sizes for term in sum_.terms):
        return 1
    steps = {along.name: step for along, step in sum_.steps.items()}
    own = steps.pop(axis, 0)
    if abs(own) != 1:
        return 1 if own else VECTOR_BYTES
    # `-1 - x` passes there when x does, and rises if x falls.
    return gcd(ranges.divisor(sum_ if own > 0 else Affine(-1) - sum_), *steps.values())


def vector_of(access: ops.Load | ops.Store | ops.Atomic, ranges: ValueRanges) -> ops.Vector | None:
    """The widest vector that the addresses, the mask and the layout all allow."""
    axis, tile = contiguous_axis(access), access.tile
    if axis is None or tile.layout is None:
        return None
    run = tile.layout.run(axis, tile.sizes[axis])
    width = gcd(aligned_width(access, ranges), uniform_width(access.mask, axis, ranges), run)
    return (axis, width) if width > 1 else None


def suits_cp_async(load: ops.Load, ranges: ValueRanges) -> bool:
    _, width = vector_of(load, ranges) or ("", 1)
    return width * load.tile.dtype.bytes >= _SMALLEST_COPY


def tma_obstacle(access: ops.Access, ranges: ValueRanges) -> str | None:
    """Why TMA cannot address a tile, if it cannot."""
    tensor, indices, inner = access.tensor.tensor, access.indices, contiguous_axis(access)
    unit = VECTOR_BYTES // tensor.dtype.bytes
    steps = [index.steps for index in indices if index.steps]
    if any(index.origin.axes for index in indices):
        return "it is a gather"
    if sorted(steps) != [((axis.name, 1),) for axis in access.tile.axes] or len(steps) > 2:
        return "Warploom uses it only for one or two axes that each step by 1 along a dimension"
    if tensor.rank > TMA_RANK:
        return f"the tensor has more than {TMA_RANK} dimensions"
    if not ranges.is_regular(access.tensor):
        return "the tensor may be empty, broadcast, reversed or too large"
    if inner is None:
        return "no axis is contiguous"
    for index, stride in zip(indices, tensor.strides, strict=True):
        moves = ranges.divisor(index.origin) if (inner, 1) in index.steps else divisor_of(stride)
        if moves % unit or tensor.align < VECTOR_BYTES:
            return "its rows are not known to start at multiples of 16 bytes"
    return None


def widened_row(load: ops.Load, sizes: Mapping[str, int], ranges: ValueRanges) -> int | None:
    """The bytes in which TMA had better fetch each row of a tile, if those are more than it has.

    TMA's time goes by requests, and panels of 32 bytes or misaligned ones of 64 take too many.
    Where a tile holds a tensor's whole rows, what the widest panels fetch beyond them is free.
    """
    axis, width = contiguous_axis(load), load.tile.dtype.bytes
    for dimension, index in enumerate(load.indices):
        length = ranges.size_fact(load.tensor, dimension).value
        if axis and (axis, 1) in index.steps and length and length <= sizes[axis]:
            held, half = sizes[axis] * width, PANEL_BYTES // 2
            if held > half and held % PANEL_BYTES and length * width % half:
                return held + -held % PANEL_BYTES
    return None


def start_within(part: ops.Load, whole: ops.Load, sizes: Mapping[str, int]) -> int | None:
    """Where one load's rows start in another's, if they are a shorter piece of the same rows."""
    short, long = contiguous_axis(part), contiguous_axis(whole)
    if part.tensor is not whole.tensor or not short or not long or sizes[short] >= sizes[long]:
        return None
    match [pair for pair in zip(part.indices, whole.indices, strict=True) if pair[0] != pair[1]]:
        case [(own, other)] if (own.steps, other.steps) == (((short, 1),), ((long, 1),)):
            first, base = constant_of(own.origin), constant_of(other.origin)
            if first is not None and base is not None:
                start = int(first - base)
                return start if 0 <= start <= sizes[long] - sizes[short] else None
    return None
