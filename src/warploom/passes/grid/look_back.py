"""How the blocks of a spread scan pass on their tiles' totals.

Each block publishes its tile's total. The last block of a *group* of W tiles also publishes the
group's. The last block of W - 1 groups publishes the total of all tiles so far, as a first entry
before the next W - 1 groups. With W = 4, the block of tile 22 combines the entries with a star:

    tiles     0 1 2 3 │ 4 … 7 │ 8 … 11 ║          12 … 15 │ 16 … 19 │ 20* 21* 22 23
    groups    0-3     │ 4-7   │ 8-11   ║ 0-11*    12-15*  │ 16-19*  │

So a block reads at most 2W entries, all at once. Which ones depends on its tile alone, and never on
timing, so float results repeat from run to run. Only one block in W² waits in a chain.

An entry is made of 64-bit words, each with 32 bits of a total and the launch's *stamp*. A word is
there once it has that stamp, so it needs no flag and no fence. The first word of the memory counts
tickets in its lower half and launches in its upper half. The stamp follows from the latter, so what
earlier launches left never needs clearing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warploom.ir import Axis, Block, Builder, DType, Fact, Index, Tensor, Tile, Value, ops
from warploom.ir.dtypes import float32, float64, int64, uint32, uint64
from warploom.ir.rewrite import Mapping
from warploom.passes.analysis.scans import CarriedScan
from warploom.passes.grid.tile_order import divide

_HEADER = 16
"""Words. The counter has a cache line to itself."""
_USUAL_GROUP, _LEAST_GROUP = 16, 4


class _Field(NamedTuple):
    """The words of an entry that hold 32 bits of each element of one total."""

    total: Value
    offset: int
    shift: int


class LookBack:
    """It is made on the host, which gets the memory. Its methods write code for a block."""

    def __init__(
        self, b: Builder, scan: CarriedScan, rows: Value, steps: Value, threads: int
    ) -> None:
        self.b, self.scan, self.steps = b, scan, steps
        self.fields, self.width = list[_Field](), 0
        for total in (result for op in scan.reductions for result in op.results):
            for shift in range(0, total.dtype.bits, 32):
                self.fields.append(_Field(total, self.width, shift))
                self.width += total.tile.elements
        self.group = _group_size(self.width, threads)
        closings = b.floordiv(steps, self.group * (self.group - 1))
        self.entries = b.add(steps, b.mul(b.add(closings, 1), self.group))
        """In each row: those of the tiles, and then those of the groups."""
        size = b.add(b.mul(b.mul(rows, self.entries), self.width), _HEADER)
        kind = Tensor(uint64, (Fact(),), (Fact(1),), align=16)
        self.words = b.value(ops.Temporary((size,), zeroed=True, stamped=True), kind)
        self.words.hint = "totals"

    def take_ticket(self, blocks: Value) -> Value:
        """The block's uint32 place in the order of starting. The last one readies the counter."""
        b = self.b
        counter = self.words, (Index(b.constant(0)),)
        old = b.value(ops.Atomic(*counter, "add", b.constant(1, uint64)), Tile(uint64))
        ticket, launch = b.cast(old, uint32), b.cast(b.apply("shr", old, 32), uint32)
        is_last = b.equal(b.add(ticket, 1), blocks)
        rest = b.sub(1 << 32, b.cast(blocks, uint64))
        b.emit(ops.Atomic(*counter, "add", rest, mask=is_last), Tile(uint64))
        self.stamp = b.add(b.mul(launch, 2), 1)
        ticket.hint, self.stamp.hint = "ticket", "stamp"
        return ticket

    def publish(self, row: Value, step: Value, known: Mapping) -> None:
        """Publish a tile's totals, which `known` has, and those of the groups that it ends."""
        b, size = self.b, self.group
        self._store(row, b.cast(step, int64), known)
        tiles, place, groups, slot = self._position(step)
        ends = b.equal(place, size - 1)
        levels = b.add(
            b.cast(ends, uint32), b.cast(b.apply("and", ends, b.equal(slot, size - 1)), uint32)
        )
        with b.inside(Block((Value(Tile(uint32), "level"),))) as body:
            of_tiles, window = b.equal(body.arguments[0], 0), b.iota(Axis("_group", size))
            entries = b.add(b.select(of_tiles, tiles, groups), window)
            totals = self._gather(row, entries, b.apply("ne", entries, self.steps), known)
            self._store(row, b.add(groups, b.select(of_tiles, slot, size)), totals)
        b.emit(ops.For(b.constant(0, uint32), levels, b.constant(1, uint32), (), body))

    def totals_before(self, row: Value, step: Value, known: Mapping) -> Mapping:
        """What each reduction gives for all the tiles before one."""
        b, size = self.b, self.group
        tiles, place, groups, slot = self._position(step)
        window = b.iota(Axis("_window", 2 * size))
        of_groups = b.less(window, size)
        entries = b.add(b.select(of_groups, groups, b.sub(tiles, size)), window)
        wanted = b.less(window, b.select(of_groups, slot, b.add(place, size)))
        wanted = b.apply("and", wanted, b.apply("ne", entries, self.steps))
        return self._gather(row, entries, wanted, known)

    def _position(self, step: Value) -> tuple[Value, ...]:
        """The first entry of a tile's group and its place there, and the same for that group.

        The very first entry of the groups stands for no tiles, and is neither written nor read.
        """
        b, size = self.b, self.group
        group, place = divide(b, step, b.constant(size, uint32))
        closings, slot = divide(b, group, b.constant(size - 1, uint32))
        tiles, groups = (b.cast(b.mul(x, size), int64) for x in (group, closings))
        return tiles, b.cast(place, int64), b.add(self.steps, groups), b.cast(b.add(slot, 1), int64)

    def _places(self, row: Value, entries: Value) -> Iterator[tuple[_Field, Index, Tile]]:
        b = self.b
        start = b.mul(b.add(b.mul(b.cast(row, int64), self.entries), entries), self.width)
        for field in self.fields:
            steps, stride = [], 1
            for name, size in field.total.axes:
                steps.append((name, stride))
                stride *= size
            index = Index(b.add(start, _HEADER + field.offset), tuple(steps))
            yield field, index, Tile.of(uint64, (*field.total.axes, *entries.axes))

    def _store(self, row: Value, entry: Value, totals: Mapping) -> None:
        b = self.b
        stamp = b.apply("shl", b.cast(self.stamp, uint64), 32)
        for field, index, kind in self._places(row, entry):
            bits = b.apply("shr", _as_bits(b, totals[field.total]), field.shift)
            word = b.apply("or", b.cast(b.cast(bits, uint32), uint64), stamp)
            b.emit(ops.Atomic(self.words, (index,), "store", word), kind)

    def _gather(self, row: Value, entries: Value, wanted: Value, known: Mapping) -> Mapping:
        """Wait for some entries, and combine them in their order."""
        b, places = self.b, list(self._places(row, entries))
        tries = [
            b.value(ops.Poll(self.words, (index,), "load", mask=wanted), kind)
            for _, index, kind in places
        ]
        halves: dict[Value, list[Value]] = {}
        for (field, index, kind), seen in zip(places, tries, strict=True):
            word = b.value(ops.Poll(self.words, (index,), "load", seen, self.stamp, wanted), kind)
            halves.setdefault(field.total, []).append(b.cast(word, uint32))
        totals: Mapping = {}
        for op in self.scan.reductions:
            parts = zip(op.results, op.monoid.identity, strict=True)
            tiles = [b.select(wanted, _from_bits(b, halves[x], x.dtype), fill) for x, fill in parts]
            results = self._reduce(op, tiles, entries.axes[0].name, known)
            totals.update(zip(op.results, results, strict=True))
        return totals

    def _reduce(
        self, op: ops.Reduce, tiles: Sequence[Value], axis: str, known: Mapping
    ) -> Sequence[Value]:
        b = self.b
        if op.kind == "add" and op.tile.dtype == float32:
            # There are few totals, and a long sum's would swallow small ones.
            return [b.cast(b.reduce("add", b.cast(tiles[0], float64), axis), float32)]
        combiner = op.kind or (op.monoid.flipped if self.scan.loop.reverse else op.monoid)
        twin = ops.Reduce(combiner, tuple(tiles), axis, tuple(known.get(x, x) for x in op.captures))
        return b.emit(twin, *twin.total_types)


def _group_size(width: int, threads: int) -> int:
    """The most for which a thread polls 4 words, or up to 16 words for a group of usual size."""
    size = _LEAST_GROUP
    while size < threads and size * width <= (4 if size < _USUAL_GROUP else 1) * threads:
        size *= 2
    return size


def _as_bits(b: Builder, value: Value) -> Value:
    word = uint64 if value.dtype.bits > 32 else uint32
    return b.apply("bitcast" if value.dtype.is_float else "cast", value, dtype=word)


def _from_bits(b: Builder, halves: Sequence[Value], dtype: DType) -> Value:
    bits = halves[0]
    for high in halves[1:]:
        bits = b.apply("or", b.cast(bits, uint64), b.apply("shl", b.cast(high, uint64), 32))
    return b.apply("bitcast" if dtype.is_float else "cast", bits, dtype=dtype)
