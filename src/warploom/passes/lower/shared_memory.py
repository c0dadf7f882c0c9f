"""Addresses in swizzled buffers, and moving tiles between them and registers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from warploom.ir import Axis, Digit, Layout, Shared, Tile, Value, ops
from warploom.passes.analysis.accesses import SWIZZLE_ROWS, VECTOR_BYTES, uniform_width
from warploom.passes.lower import registers
from warploom.passes.lower.registers import Numbers
from warploom.passes.lower.threads import Threads, held


class Buffer(NamedTuple):
    """A buffer, or a window on it that starts at `corner`."""

    kind: Shared
    address: Value
    corner: Mapping[str, int] = {}


def buffer(b: Threads, value: Value) -> Buffer:
    return Buffer(value.shared, b.get(value))


def linear(b: Threads, kind: Shared, positions: Mapping[str, Value]) -> Value:
    """The byte offset of a position before the swizzle. Axes that are left out are at 0."""
    if not kind.axes:
        return b.number(0)
    *outer, inner = kind.axes
    row_bytes = kind.swizzle or inner.size // kind.blocks * kind.dtype.bytes
    total, stride = b.number(0), row_bytes
    for name, size in reversed(outer):
        if name in positions:
            total = b.add(total, b.mul(positions[name], stride))
        stride *= size
    if inner.name not in positions:
        return total
    column = b.mul(positions[inner.name], kind.dtype.bytes)
    if 0 < kind.swizzle < inner.size * kind.dtype.bytes:
        total = b.add(total, b.mul(b.quotient(column, row_bytes), stride))
        column = b.remainder(column, row_bytes)
    return b.add(total, column)


def _chunk_bits(kind: Shared) -> int:
    """The address bits that the swizzle changes."""
    return max(kind.swizzle - VECTOR_BYTES, 0)


def _swizzled(b: Threads, kind: Shared, offset: Value) -> Value:
    return b.apply("xor", offset, b.apply("and", b.apply("shr", offset, 3), _chunk_bits(kind)))


def addresses(b: Threads, target: Buffer, tile: Tile, vector: ops.Vector | None) -> Value:
    """The address of each of a thread's vectors."""
    kind = target.kind
    layout = replace(tile.layout, blocks=()) if tile.layout and kind.blocks > 1 else tile.layout
    origins = {axis: b.origin(layout, axis) for axis in tile.sizes}
    steps = {
        axis: b.add(b.offsets(tile, axis, vector=vector), target.corner.get(axis, 0))
        for axis in tile.sizes
    }
    if not _separates(kind, tile):
        positions = {axis: b.add(origins[axis], steps[axis]) for axis in tile.sizes}
        return b.add(target.address, _swizzled(b, kind, linear(b, kind, positions)))
    # XOR distributes over bits that do not meet, so the registers share a few bases.
    own, constant = (_swizzled(b, kind, linear(b, kind, part)) for part in (origins, steps))
    bases = b.apply("xor", own, b.apply("and", constant, _chunk_bits(kind)))
    return b.add(b.add(target.address, bases), b.apply("and", constant, ~_chunk_bits(kind)))


def _separates(kind: Shared, tile: Tile) -> bool:
    """Whether a thread's origin and a register's offset never carry within the swizzle."""
    if not kind.swizzle or not tile.layout:
        return True
    periods = SWIZZLE_ROWS, kind.swizzle // kind.dtype.bytes
    for (axis, _), period in zip(kind.axes[-2:], periods, strict=True):
        strides = [digit.stride for digit in tile.layout.digits if digit.axis == axis]
        strides += [stride for _, stride in tile.layout.registers(axis, tile.sizes[axis])]
        if any(stride % period and period % stride for stride in strides):
            return False
    return True


def _vector(kind: Shared, tile: Tile) -> ops.Vector | None:
    if not tile.layout:
        return None
    axis = kind.axes[-1].name
    width = gcd(tile.layout.run(axis, tile.sizes[axis]), VECTOR_BYTES // kind.dtype.bytes)
    return (axis, width) if width > 1 else None


def read(b: Threads, source: Buffer, tile: Tile, first: str | None = None) -> Value:
    """A tile in its layout. `ldmatrix` fills neighbouring registers along `first` if it can."""
    if b.target.ldmatrix and _in_matrices(source.kind, tile):
        fragments = []
        for address, numbers, transpose in _matrices(b, source, tile, first):
            kind = Tile(tile.dtype, (Axis("r", len(numbers)),))
            fragments.append((b.value(ops.LoadMatrix(address, transpose), kind), numbers))
        return registers.assembled(b, fragments, tile)
    vector = _vector(source.kind, tile)
    return b.value(ops.LoadShared(addresses(b, source, tile, vector), vector), held(tile))


def write_tile(b: Threads, op: ops.Write) -> None:
    """A mask that never changes within a vector needs only the first register of each."""
    target, tile = buffer(b, op.buffer), op.tile.tile
    mask, vector = op.mask and b.get(op.mask), _vector(target.kind, tile)
    if mask and vector and uniform_width(op.mask, vector[0], b.ranges) >= vector[1]:
        mask = b.all_of([registers.heads(b, mask, vector), b.owner(tile.layout)])
        b.emit(ops.StoreShared(addresses(b, target, tile, vector), b.get(op.tile), mask, vector))
    else:
        write(b, target, tile, b.get(op.tile), mask)


def write(
    b: Threads,
    target: Buffer,
    tile: Tile,
    value: Value,
    mask: Value | None = None,
) -> None:
    """A tile of this type, from the one thread that owns each element."""
    owner = b.owner(tile.layout)
    if b.target.stmatrix and _in_matrices(target.kind, tile) and not mask:
        with b.when(owner) if owner else nullcontext():
            for address, numbers, transpose in _matrices(b, target, tile, None):
                b.emit(ops.StoreMatrix(address, registers.fragment(b, value, numbers), transpose))
        return
    vector = _vector(target.kind, tile)
    if mask and vector and vector[0] in mask.tile.sizes:
        vector = None
    address = addresses(b, target, tile, vector)
    b.emit(ops.StoreShared(address, value, b.all_of([mask, owner]), vector))


def send(b: Threads, target: Buffer, tile: Tile, value: Value, mbarrier: Value) -> None:
    """A tile to the same buffer in every block of the cluster, and word of it to their mbarrier."""
    assert b.launch.spread
    owner, address = b.owner(tile.layout), addresses(b, target, tile, None)
    with b.when(owner) if owner else nullcontext():
        for rank in range(b.launch.spread[1]):
            b.emit(ops.StoreShared(address, value, block=b.number(rank), mbarrier=mbarrier))


def update(b: Threads, op: ops.Update) -> None:
    address = b.add(b.get(op.buffer), b.mul(b.get(op.positions), op.tile.dtype.bytes))
    owner = b.owner(op.tile.tile.layout)
    with b.when(owner) if owner else nullcontext():
        b.emit(ops.AtomicShared(address, op.combiner, b.get(op.tile)))


def _in_matrices(kind: Shared, tile: Tile) -> bool:
    """Whether each warp holds the tile as matrices of 8 rows of 16 bytes, a word to a lane.

    Those of 16-bit elements may also be transposed.
    """
    if not tile.layout or not len(tile.axes) == len(kind.axes) == 2:
        return False
    if kind.dtype.bytes > 4 or kind.dtype.kind == "bool":
        return False
    (outer, _), (inner, _) = kind.axes
    ways = [(inner, outer), *[(outer, inner)] * (kind.dtype.bytes == 2)]
    word = 4 // kind.dtype.bytes
    return tile.layout.lanes in [(Digit(p, 4, word), Digit(q, 8, 1)) for p, q in ways]


def _matrices(
    b: Threads, target: Buffer, tile: Tile, first: str | None
) -> Iterator[tuple[Value, Numbers, bool]]:
    """For each `ldmatrix` or `stmatrix`: this lane's address, the registers, and `.trans`."""
    assert tile.layout
    pairs, (outer, inner) = tile.layout.lanes[0].axis, (axis.name for axis in target.kind.axes)
    sides = {outer: 8, inner: VECTOR_BYTES // tile.dtype.bytes}
    halves = [
        Digit(axis, 2, stride << bit)
        for axis, size in tile.axes
        for count, stride in tile.layout.registers(axis, size)
        for bit in range((count & -count).bit_length() - 1)
        if stride >= sides[axis]
    ]
    together = sorted(
        halves, key=lambda digit: (digit.stride // sides[digit.axis or outer], digit.axis != first)
    )[:2]
    # Each lane names one 16-byte row of one matrix, which makes a layout of its own.
    lanes = [Digit(outer, 8, 1), *together, Digit(None, 4 // prod(d.size for d in together))]
    rows = Tile(tile.dtype, tile.axes, Layout.of(lanes, tile.layout.warps, tile.layout.blocks))
    address = addresses(b, target, rows, (inner, sides[inner]))
    starts = [registers.corners(rows, axis, sides[axis]) for axis in tile.sizes]
    for place, corner in enumerate(product(*starts)):
        one = registers.pick(
            b, [address], registers.numbered(address.tile).ravel()[[place]], Tile(address.dtype)
        )
        at = dict(zip(tile.sizes, corner, strict=True))
        word = Digit(pairs, sides[inner] // 4, 1)
        yield one, registers.locate(tile, [word, *together], at), pairs != inner
