"""Tiles moved by TMA, one panel of a buffer at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

from warploom.ir import Axis, Block, Handle, Index, Layout, Shared, Tile, Value, ops
from warploom.ir.dtypes import int32, int64, uint16
from warploom.ir.types import LONGEST_REGULAR_DIMENSION
from warploom.passes.analysis.accesses import SWIZZLE_ROWS, TMA_BOX_SIDE
from warploom.passes.analysis.pixels import upper_corner
from warploom.passes.analysis.streams import piece_of
from warploom.passes.lower import registers, shared_memory
from warploom.passes.lower.math.division import wide_by_reciprocal
from warploom.passes.lower.math.terms import Term
from warploom.passes.lower.shared_memory import Buffer
from warploom.passes.lower.threads import Threads, held

_FAR = LONGEST_REGULAR_DIMENSION
"""A coordinate that is outside any tensor, on either side, and still fits."""


class _Boxes:
    """The tensor map for an access whose boxes have so many rows of one panel."""

    def __init__(self, b: Threads, access: ops.Access, kind: Shared, rows: int) -> None:
        self.builder, self.access = b, access
        self.axes = [steps[0][0] if steps else None for _, steps in access.indices]
        self.order = [self.axes.index(axis.name) for axis in reversed(kind.axes)]
        self.order += [d for d in reversed(range(len(self.axes))) if d not in self.order]
        sides = (_box_width(b, access, kind), rows)[: len(kind.axes)]
        box = sides + (1,) * (len(self.order) - len(sides))
        self.piece = piece_of(access, box[0], b.ranges) if box[0] > TMA_BOX_SIDE else None
        box = (self.piece, box[0] // self.piece, *box[1:]) if self.piece else box
        adds = isinstance(access, ops.CopyOut | ops.CopyOutSlot) and access.add
        encode = ops.TensorMap(access.tensor, tuple(self.order), box, kind.swizzle, typed=adds)
        encode.cut = bool(self.piece)
        self.map = b.named(f"{access.tensor.hint}_map", b.value(encode, Handle("tensor_map")))

    def coordinates(self, corner: Mapping[str, Value]) -> tuple[Value, ...]:
        b, found = self.builder, []
        for dimension in self.order:
            origin, axis = _coordinate(b, self.access.indices[dimension]), self.axes[dimension]
            found.append(b.add(origin, corner[axis]) if axis else origin)
        if self.piece:
            found[:1] = b.number(0), b.floordiv(found[0], self.piece)
        return tuple(found)


def _coordinate(b: Threads, index: Index) -> Value:
    origin, reach = b.get(index.origin), b.ranges.interval(index.origin)
    if reach.low < 0 or not reach.fits(int32) or not b.ranges.span_of(index):
        origin = b.clamp(origin, -_FAR, _FAR)
    return b.cast(origin, int32)


def _panel_width(kind: Shared) -> int:
    return kind.swizzle // kind.dtype.bytes or kind.axes[-1].size


def _box_width(b: Threads, access: ops.Access, kind: Shared) -> int:
    """A long vector that cannot be cut into pieces comes as several boxes."""
    width = _panel_width(kind)
    return width if piece_of(access, width, b.ranges) else TMA_BOX_SIDE


class _Part:
    """The boxes of a slot that one block moves.

    The blocks that share a tile each fetch some of its panels, or else some of its rows.
    """

    def __init__(self, b: Threads, op: ops.CopyIn | ops.CopyOutSlot, sharers: int = 1) -> None:
        self.builder, self.op, self.sharers, kind = b, op, sharers, op.buffer.shared
        (self.outer, height), (self.inner, width) = (Axis("", 1), *kind.axes)[-2:]
        panel = _box_width(b, op, kind)
        width += -width % panel
        self.height, self.width = height, width
        if width // panel % sharers:
            height //= sharers
            self.first = {self.outer: b.mul(b.rank, height), self.inner: b.number(0)}
        else:
            width //= sharers
            left = b.mul(b.rank, width if sharers > 1 else 0)
            self.first = {self.outer: b.number(0), self.inner: left}
        heights = range(SWIZZLE_ROWS, TMA_BOX_SIDE + 1, SWIZZLE_ROWS)
        self.rows = max(n for n in heights if height % n == 0) if kind.swizzle else height
        self.tops, self.lefts = range(0, height, self.rows), range(0, width, panel)
        if isinstance(op, ops.CopyIn) and op.rows:
            self.tops, self.rows = range(op.rows[0], op.rows[0] + 1), op.rows[1]
        self.boxes = _Boxes(b, op, kind, self.rows)

    def requests(self) -> Iterator[tuple[tuple[Value, ...], Value]]:
        """The coordinates and the shared address of each box."""
        b, buffer = self.builder, self.op.buffer
        for place in product(self.tops, self.lefts):
            corner = {x: b.add(self.first[x], n) for x, n in zip(self.first, place, strict=True)}
            address = b.add(b.get(buffer), shared_memory.linear(b, buffer.shared, corner))
            yield self.boxes.coordinates(corner), address


def copy_in(b: Threads, op: ops.CopyIn, mbarrier: Value) -> None:
    part = _Part(b, op, b.launch.cluster if op.multicast else 1)

    def load(map_: Value, coordinates: Sequence[Value], address: Value) -> None:
        receivers = 2**part.sharers - 1 if op.multicast else 0
        b.emit(ops.TmaLoad(map_, tuple(coordinates), address, mbarrier, receivers))

    if op.trimmed in (part.inner, part.outer):
        _copy_trimmed(b, op, part, mbarrier, load)
        return
    for request in part.requests():
        load(part.boxes.map, *request)


def _copy_trimmed(
    b: Threads,
    op: ops.CopyIn,
    part: _Part,
    mbarrier: Value,
    load: Callable[[Value, Sequence[Value], Value], None],
) -> None:
    """Spare TMA the zeros beyond a tensor's edge, which take it longer than real data does.

    A box that lies wholly outside fetches the tensor's start instead. One whose rows the edge cuts
    has a second map, with only the rows that exist.
    """
    side, map_ = int(op.trimmed == part.outer), part.boxes.map
    dimension = part.boxes.order[side]
    size = b.ranges.size(b, op.tensor, dimension)
    end, last = b.cast(size, int32), b.add(b.mod(b.sub(size, 1), part.rows), 1)
    assert isinstance(map_.op, ops.TensorMap)
    short = b.named(f"{op.tensor.hint}_edge", b.value(replace(map_.op, rows=last), map_.type))
    edge = b.cast(b.sub(size, last), int32)
    for coordinates, address in part.requests():
        inside = list(coordinates)
        inside[side] = b.select(b.less(coordinates[side], end), coordinates[side], 0)
        if not side:
            load(map_, inside, address)
            continue
        with b.inside(Block()) as whole:
            load(map_, coordinates, address)
        with b.inside(Block()) as cut:
            load(short, inside, address)
        b.emit(ops.If(b.less(coordinates[side], edge), whole, cut))
    if side:
        top, tops = _coordinate(b, op.indices[dimension]), range(0, part.height, part.rows)
        cuts = (b.cast(b.apply("le", edge, b.add(top, n)), int32) for n in tops)
        lacking = b.mul(b.cast(b.sub(part.rows, last), int32), part.width * op.tile.dtype.bytes)
        missing = b.mul(reduce(b.add, cuts), lacking)
        with b.when(b.less(0, missing)):
            b.emit(ops.MbarrierComplete(mbarrier, missing))


def copy_pixels(b: Threads, op: ops.CopyPixels, mbarrier: Value) -> None:
    kind, panel, images = op.buffer.shared, _panel_width(op.buffer.shared), op.dimensions[-1]
    (_, height), (inner, width) = kind.axes
    number, im2col, pixel, offsets = Term(b, b.get(op.first)), [], [], []
    for dimension, *side in zip(op.dimensions, op.counts, op.strides, op.lowest, strict=False):
        count, stride, lowest = map(b.get, side)
        size = b.ranges.size(b, op.tensor, dimension)
        im2col += [lowest, upper_corner(b, size, count, stride, lowest), stride]
        number, digit = wide_by_reciprocal(number, Term(b, count))
        pixel.append(b.cast(b.add(b.mul(digit.value, stride), lowest), int32))
        offsets.append(b.cast(b.sub(b.get(op.indices[dimension].origin), lowest), uint16))
    image = b.add(b.clamp(number.value, 0, _FAR), b.cast(_coordinate(b, op.indices[images]), int64))
    pixel.append(b.cast(b.apply("min", image, b.ranges.size(b, op.tensor, images)), int32))

    (channels,) = set(range(len(op.indices))) - set(op.dimensions)
    order = channels, *op.dimensions
    encode = ops.TensorMap(op.tensor, order, (panel, height), kind.swizzle, im2col=tuple(im2col))
    map_ = b.named(f"{op.tensor.hint}_map", b.value(encode, Handle("tensor_map")))
    for left in range(0, width, panel):
        corner = b.add(_coordinate(b, op.indices[channels]), left), *pixel
        address = b.add(b.get(op.buffer), shared_memory.linear(b, kind, {inner: b.number(left)}))
        with b.tma_thread():
            b.emit(ops.TmaLoad(map_, corner, address, mbarrier, offsets=tuple(offsets)))


def copy_out_slot(b: Threads, op: ops.CopyOutSlot) -> None:
    part = _Part(b, op)
    for request in part.requests():
        b.emit(ops.TmaStore(part.boxes.map, *request, op.add))
    b.emit(ops.CommitGroup("bulk"))
    b.emit(ops.WaitGroup("bulk", 0))


def copy_out(b: Threads, op: ops.CopyOut) -> None:
    kind, tile = op.staging.shared, op.tile
    assert tile.layout
    (outer, height), (inner, width) = kind.axes
    slots, boxes = kind.slots // b.launch.warps, _Boxes(b, op, kind, height)
    own = b.add(b.get(op.staging), b.mul(b.warp, slots * kind.slot_bytes))
    warps = Layout((), tile.layout.warps)
    piece = Tile.of(tile.dtype, kind.axes, Layout(tile.layout.lanes))
    starts = product(registers.corners(tile, outer, height), registers.corners(tile, inner, width))
    for number, (top, left) in enumerate(starts):
        address = b.add(own, number % slots * kind.slot_bytes)
        spans = {outer: span_of(tile, outer, top, height), inner: span_of(tile, inner, left, width)}
        value = b.broadcast(registers.window(b, b.get(op.value), spans), held(piece))
        b.emit(ops.WaitGroup("bulk", slots - 1))
        b.emit(ops.Barrier("warp"))
        shared_memory.write(b, Buffer(kind, address), piece, value)
        b.emit(ops.Fence("proxy"))
        b.emit(ops.Barrier("warp"))
        corner = {
            outer: b.add(b.origin(warps, outer), top),
            inner: b.add(b.origin(warps, inner), left),
        }
        with b.one_lane():
            b.emit(ops.TmaStore(boxes.map, boxes.coordinates(corner), address, op.add))
            b.emit(ops.CommitGroup("bulk"))


def span_of(tile: Tile, axis: str, start: int, size: int) -> slice:
    """A thread's registers along an axis that lie in a piece of a tile."""
    return slice(*registers.offsets_of(tile, axis).searchsorted([start, start + size]))
