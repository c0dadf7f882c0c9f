"""Accesses whose rows do not start or end at multiples of 16 bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from warploom.ir import Axis, Tensor, Tile, Value, ops
from warploom.passes.analysis.accesses import VECTOR_BYTES, aligned_width, contiguous_axis
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.comparisons import conjuncts, inequality
from warploom.passes.analysis.value_ranges import ValueRanges, divisor_of

WORD_BYTES = 4
FEWEST_LANES = VECTOR_BYTES // WORD_BYTES
"""A partial vector moves by one word in each lane."""
NARROWEST_FAST_BYTES = 4
"""Accesses of so many bytes for each lane need no realigning, and `cp.async` can make them."""
_FEWEST_VECTORS = 2
"""With fewer for each thread, the heads and tails would cost more than the vectors save."""
_MOST_LOADS = 2
"""A tensor that is loaded more often, as by a stencil, comes from L1."""
_RUN_BYTES = 2, 4, 8, 16
_SECTOR_BYTES = 32
_MOST_ROWS = 16
"""Each row that a thread has a share in takes code of its own."""


def tensor_alignment(tensor: Tensor) -> int:
    """The bytes, up to 16, that divide the address of every row. It is 0 if there are no rows."""
    others = [stride for stride in tensor.strides if stride.value != 1]
    if len(others) == tensor.rank:
        return 0
    return gcd(VECTOR_BYTES, tensor.align, *(divisor_of(x) * tensor.dtype.bytes for x in others))


class Bound(NamedTuple):
    """A part of a mask that holds where `sign * position + rest < 0`, along one axis."""

    sign: int
    rest: Affine
    wide: Value | None = None
    """A term of `rest` that may be too large to add to. Far out, it decides the answer alone."""


def bounds_of(mask: Value | None, axis: str, ranges: ValueRanges) -> list[Bound] | None:
    """The parts of a mask that change along an axis, if they leave one interval of each row."""
    parts = [x for x in conjuncts(mask) if axis in x.tile.sizes]
    found = [_bound(part, Axis(axis, part.tile.sizes[axis]), ranges) for part in parts]
    return [bound for bound in found if bound] if all(found) else None


def _bound(mask: Value, axis: Axis, ranges: ValueRanges) -> Bound | None:
    if not (form := inequality(mask, ranges)) or not isinstance(op := mask.op, ops.Apply):
        return None
    sum_, wide = form.shortfall, None
    if form.wide:
        sides = [form.left, form.right]
        place = int(axis in form.left.steps)
        if axis in op.arguments[place].axes or not ranges.interval(sides[1 - place]).is_moderate:
            return None
        wide = op.arguments[place]
        sides[place] = Affine(terms={wide: 1})
        sum_ = sides[0] - sides[1] - Affine(int(op.function == "le"))
    sign = sum_.steps.get(axis, 0)
    if abs(sign) != 1 or any(axis in term.axes for term in sum_.terms):
        return None
    return Bound(sign, sum_ - Affine(steps={axis: sign}), wide)


def is_misaligned(access: ops.Access) -> bool:
    """Whether an access runs along rows that may start anywhere within 16 bytes."""
    return bool(contiguous_axis(access)) and tensor_alignment(access.tensor.tensor) < VECTOR_BYTES


def ends_within(access: ops.Access, width: int, ranges: ValueRanges) -> bool:
    """Whether the rows that an access runs along may end within a vector of so many elements."""
    step = contiguous_axis(access), 1
    lengths = (
        ranges.size_fact(access.tensor, dimension)
        for dimension, index in enumerate(access.indices)
        if step in index.steps
    )
    return any(divisor_of(length) % width for length in lengths)


def obstacle(access: ops.Load | ops.Store, ranges: ValueRanges) -> str | None:
    """Why no layout lets an access be realigned, if none does."""
    axis, dtype = contiguous_axis(access), access.tile.dtype
    if not axis:
        return "no axis is contiguous in memory"
    if dtype.kind == "bool" or dtype.bytes > WORD_BYTES:
        return f"its elements are {dtype}"
    if bounds_of(access.mask, axis, ranges) is None:
        return f"its mask is no interval along {axis}"
    return None


def needs_realigning(accesses: Sequence[ops.Access]) -> bool:
    """Whether some accesses of one shape would be slow without it. They need no sizes yet."""
    along = [x for x in accesses if contiguous_axis(x) and x.tile.dtype.kind != "bool"]
    loads = Counter(x.tensor for x in along if isinstance(x, ops.Load))
    if max(loads.values(), default=0) > _MOST_LOADS:
        return False
    return any(tensor_alignment(x.tensor.tensor) < NARROWEST_FAST_BYTES for x in along)


def worth_realigning(
    accesses: Sequence[ops.Access], threads: int, ranges: ValueRanges
) -> list[ops.Access]:
    """Of the accesses that will share a layout, those for whose sake it should have whole vectors.

    That would scatter any other narrow access over memory, so it is all of the narrow ones or none.
    """
    widths = {x: aligned_width(x, ranges) for x in accesses if contiguous_axis(x)}
    narrow = [x for x, width in widths.items() if width * x.tile.dtype.bytes < VECTOR_BYTES]
    if not narrow or not all(_can_have_vectors(x, threads, ranges) for x in narrow):
        return []
    uneven = len(set(widths.values())) > 1
    return narrow if uneven or needs_realigning(narrow) else []


def _can_have_vectors(access: ops.Access, threads: int, ranges: ValueRanges) -> bool:
    tile, axis = access.tile, contiguous_axis(access)
    if not isinstance(access, ops.Load | ops.Store) or not axis or not is_misaligned(access):
        return False
    is_long = tile.sizes[axis] * tile.dtype.bytes % (FEWEST_LANES * VECTOR_BYTES) == 0
    is_large = tile.elements * tile.dtype.bytes >= _FEWEST_VECTORS * VECTOR_BYTES * threads
    return is_long and is_large and not obstacle(access, ranges)


class Segments(NamedTuple):
    """How a layout divides the rows of a tile into segments, which each lie in one warp.

    A segment's lanes hold `run` neighbours each, side by side, and that pattern repeats.
    """

    axis: str
    lanes: int
    spacing: int
    """How far apart the numbers of those lanes are."""
    run: int
    length: int
    width: int
    """The elements of a vector. If that is more than a run, the lanes first exchange runs."""


def segments_of(tile: Tile, axis: str | None) -> Segments | None:
    """The segments of a tile along an axis, if its layout has any that vectors can move."""
    layout = tile.layout
    if not axis or not layout or len(own := [x for x in layout.lanes if x.axis == axis]) != 1:
        return None
    size, (_, lanes, run) = tile.sizes[axis], own[0]
    length = layout.held(axis, size) * lanes
    distant = [x.stride for x in layout.warps + layout.blocks if x.axis == axis]
    rows = tile.registers // layout.held(axis, size)
    if lanes < FEWEST_LANES or min(distant, default=size) != length or rows > _MOST_ROWS:
        return None
    if lanes.bit_count() != 1 or run * tile.dtype.bytes not in _RUN_BYTES:
        return None
    width = run
    is_scattered = lanes * run * tile.dtype.bytes <= _SECTOR_BYTES
    if is_scattered and run > 1 and all(x.axis for x in layout.lanes):
        width = gcd(VECTOR_BYTES // tile.dtype.bytes, length // lanes, lanes * run)
    spacing = prod(x.size for x in layout.lanes[: layout.lanes.index(own[0])])
    found = Segments(axis, lanes, spacing, run, length, width)
    return found if width > 2 or width * tile.dtype.bytes > WORD_BYTES else None
