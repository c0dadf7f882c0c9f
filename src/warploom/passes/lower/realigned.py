"""Loads and stores of misaligned rows, as aligned vectors whose bytes pass between lanes.

Some lanes of one warp hold a *segment* of a row. It starts `shift` elements into an aligned vector
of memory, and only the device knows how many. With vectors of 4 elements and a shift of 3:

    the lanes' vectors          a a a a b b b b c c c c d d d d
    memory's vectors      . . . a│a a a b│b b b c│c c c d│d d d . │
                            head    whole   whole   whole    tail

Each lane moves whole vectors, and shuffles bring it the bytes that it lacks. The head and the tail
move element by element, so nothing outside the row is touched. A load of memory that the launch
never writes may read on past its segment, and so has a head and a tail only at the row's ends.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise, product

import numpy as np

from warploom.ir import Axis, Block, DType, Effect, Op, Tile, Value, constant_of, ops
from warploom.ir.aliasing import may_overlap, read_only
from warploom.ir.dtypes import int32, int64, uint32, uint64
from warploom.ir.ranges import MODERATE
from warploom.ir.rewrite import effects, inputs
from warploom.passes.analysis.accesses import aligned_width
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.comparisons import conjuncts
from warploom.passes.analysis.misalignment import WORD_BYTES, Bound, bounds_of, segments_of
from warploom.passes.lower import registers
from warploom.passes.lower.coalesce import chosen
from warploom.passes.lower.global_memory import offsets
from warploom.passes.lower.threads import Threads, held

Words = list[Value]
"""Some vectors of one lane: for each word of a vector, a u32 tile along `_VECTORS`."""

_VECTORS, _ELEMENTS = "v", "x"
"""The axes of a lane's vectors, and of what each one holds. They are in alphabetical order."""
_FEW_LANES, _ALIGNED_BYTES = 4, 64
"""Where so few lanes share a row, each of their stores starts at a multiple of so many bytes."""


class Loads:
    """The realigned loads of one block. Finishing one waits for memory, so that is put off."""

    def __init__(self, b: Threads) -> None:
        self.b = b
        self.started: dict[ops.Load, tuple[_Access, list[tuple[_Row, Value]]]] = {}

    def start(self, op: ops.Load) -> None:
        access = _Access(self.b, op)
        access.order_lanes()
        self.started[op] = access, [(row, row.start_load()) for row in access.rows()]

    def finish_before(self, op: Op | None) -> None:
        """Finish those that an op needs or may disturb, or all at the end of the block."""
        for load in list(self.started):
            writes = op and effects(op) & ~Effect.READ
            disturbs = writes and not read_only(load.tensor, self.b.written)
            if not op or disturbs or load.result in inputs(op):
                self.finish(load)

    def finish(self, op: ops.Load) -> None:
        b, (access, rows) = self.b, self.started.pop(op)
        b.location = op.location
        parts = [(row.finish_load(vectors), row.numbers) for row, vectors in rows]
        access.order_lanes()
        tile = registers.assembled(b, parts, op.tile)
        if op.fill and op.mask:
            tile = b.select(b.get(op.mask), tile, b.get(op.fill))
        b.lowered[op.result] = b.named(op.result.hint, tile)


def store(b: Threads, op: ops.Store) -> None:
    access = _Access(b, op)
    access.order_lanes()
    for row in access.rows():
        spans = {axis: slice(place, place + 1) for axis, place in row.place.items()}
        value = registers.window(b, b.get(op.value), spans) if spans else b.get(op.value)
        row.store(value)
    access.order_lanes()


class _Access:
    """What all rows of one access share."""

    def __init__(self, b: Threads, op: ops.Load | ops.Store) -> None:
        assert op.vector and op.tile.layout
        tile, axis = op.tile, op.vector[0]
        segments, bounds = segments_of(tile, axis), bounds_of(op.mask, axis, b.ranges)
        assert segments and bounds is not None
        self.b, self.op, self.segments, self.dtype = b, op, segments, tile.dtype
        self.width, self.lanes, self.length = segments.width, segments.lanes, segments.length
        self.count = self.length // (self.lanes * self.width)
        """The vectors that each lane holds of a segment."""
        self.per_word = WORD_BYTES // tile.dtype.bytes
        self.grain = min(aligned_width(op, b.ranges), self.width)
        """Every shift is a multiple of this."""

        self.member = b.remainder(b.quotient(b.lane, segments.spacing), self.lanes)
        self.place = self.rotated(self.member, self.width // segments.run)
        """Which of the vectors that lie side by side is this lane's."""
        self.first = b.cast(b.origin(replace(op.tile.layout, lanes=()), axis), int64)
        """The segment's first position in the tile."""
        across = replace(tile, layout=op.tile.layout.project(set(tile.sizes) - {axis}))
        self.starts = offsets(b, op, across, (axis, tile.sizes[axis]))
        masks = [b.get(x) for x in conjuncts(op.mask) if axis not in x.tile.sizes]
        owner = b.owner(tile.layout, in_cluster=True) if isinstance(op, ops.Store) else None
        self.mask = b.all_of([*masks, owner])
        """The rows to move."""
        self.starts_late = any(bound.sign < 0 for bound in bounds)
        self.ends_early = any(bound.sign > 0 for bound in bounds)
        self.margin = self.width if self.reads_on() else 0
        low, high = self.interval(bounds)
        self.end = None if self.starts_late or self.grain < self.width else constant_of(high)
        """The position at which all rows end, if they are aligned and it is a constant."""
        self.low = self.near(low) if self.starts_late or self.margin else b.number(0)
        self.high = self.near(high)

    def shifts_alike(self) -> bool:
        """Whether all rows that a warp moves at once have one shift."""
        assert self.op.tile.layout
        gathered = {axis for index in self.op.indices for axis in index.origin.tile.sizes}
        across = (x for x in self.op.tile.layout.lanes if x.axis not in (None, self.segments.axis))
        return all(x.stride % self.width == 0 and x.axis not in gathered for x in across)

    def reads_on(self) -> bool:
        op = self.op
        steady = isinstance(op, ops.Load) and read_only(op.tensor, self.b.written)
        return steady and self.grain < self.width

    def interval(self, bounds: list[Bound]) -> tuple[Value, Value]:
        """The positions of the tile between which each row may be touched."""
        b, op, axis = self.b, self.op, self.segments.axis
        low, high = b.constant(0), b.constant(op.tile.sizes[axis])
        for dimension, (origin, steps) in enumerate(op.indices):
            # Parts of a temporary may never have been written.
            plain = steps == ((axis, 1),) and not origin.axes and not op.tensor.op
            if self.margin and plain and op.tensor.tensor.strides[dimension].value == 1:
                low = b.sub(0, b.clamp(b.get(origin), -MODERATE, MODERATE))
                high = b.add(low, b.ranges.size(b, op.tensor, dimension))
        for sign, rest, wide in bounds:
            terms = {b.get(term): factor for term, factor in rest.terms.items()}
            if wide:
                terms[b.clamp(b.get(wide), -2 * MODERATE, 2 * MODERATE)] = terms.pop(b.get(wide))
            for (other, _), step in rest.steps.items():
                own = b.add(b.origin(op.tile.layout, other), b.offsets(op.tile, other))
                terms[b.cast(own, int64)] = step
            total = Affine(rest.constant, {}, terms).build(b)
            if sign > 0:
                high = b.apply("min", high, b.sub(0, total))
            else:
                low = b.apply("max", low, b.add(total, 1))
        return low, high

    def near(self, position: Value) -> Value:
        """A position of the tile as an int32 from the segment's first, within the margin."""
        b, most = self.b, self.length + self.margin
        return b.cast(b.clamp(b.sub(position, self.first), -self.margin, most), int32)

    def rows(self) -> list[_Row]:
        others = held(self.op.tile).without(self.segments.axis).sizes
        places = product(*map(range, others.values()))
        return [_Row(self, dict(zip(others, place, strict=True))) for place in places]

    def order_lanes(self) -> None:
        """Other accesses to the same memory count on each element being one thread's alone."""
        b, tensor = self.b, self.op.tensor
        rivals = [x for x in b.launch.body.find(ops.Access) if may_overlap(x.tensor, tensor)]
        if len(rivals) > 1 and not read_only(tensor, b.written):
            b.emit(ops.Barrier("warp"))

    def rotated(self, number: Value, low: int) -> Value:
        """A number below `lanes`, with its remainder by `low` as its upper digit."""
        b = self.b
        if low in (1, self.lanes):
            return number
        return b.add(b.mul(b.remainder(number, low), self.lanes // low), b.quotient(number, low))

    def from_place(self, value: Value, place: Value) -> Value:
        """What the lane at a place in this segment has. Places wrap around."""
        b, spacing = self.b, self.segments.spacing
        exchanged = self.width // self.segments.run
        member = self.rotated(b.remainder(place, self.lanes), self.lanes // exchanged)
        return b.shuffle("index", value, b.add(b.lane, b.mul(b.sub(member, self.member), spacing)))

    def exchanged(self, words: Words) -> Words:
        """Short runs as whole vectors, or the reverse: a transposition among neighbouring lanes."""
        b, words, bit = self.b, list(words), 1
        while (distance := bit * self.segments.run // self.per_word) < len(words):
            is_upper = b.less(0, b.apply("and", self.member, bit))
            partner = b.number(bit * self.segments.spacing)
            for i in (i for i in range(len(words)) if not i & distance):
                lower, upper = words[i], words[i + distance]
                got = b.shuffle("xor", b.select(is_upper, lower, upper), partner)
                if distance:
                    words[i] = b.select(is_upper, got, lower)
                    words[i + distance] = b.select(is_upper, upper, got)
                else:  # The runs are the halves of one word.
                    kept = b.select(is_upper, b.constant(0xFFFF0000, uint32), 0xFFFF)
                    got = b.select(is_upper, b.apply("shr", got, 16), b.apply("shl", got, 16))
                    words[i] = b.apply("or", b.apply("and", lower, kept), got)
            bit *= 2
        return words

    def words_of(self, elements: Value) -> Words:
        """The vectors that some registers make, in their order."""
        b, each = self.b, self.width // self.per_word
        whole = _repacked(b, elements, _vectors(uint32, elements.tile.elements // self.width, each))
        return [registers.along(b, whole, _ELEMENTS, i) for i in range(each)]

    def elements_of(self, words: Words) -> Value:
        kind = _vectors(self.dtype, words[0].tile.elements, self.width)
        return _repacked(self.b, registers.stacked(self.b, words, _ELEMENTS), kind)


class _Row:
    """One segment. Its positions count from the start of the vector of memory that it starts in."""

    def __init__(self, access: _Access, place: dict[str, int]) -> None:
        self.access, self.place, self.b = access, place, access.b
        b, width, tile = access.b, access.width, held(access.op.tile)
        self.numbers = registers.numbered(tile)[
            tuple(place.get(axis, slice(None)) for axis in tile.sizes)
        ]
        """Those of its registers, among the tile's."""
        start, tensor = self.own(access.starts), access.op.tensor
        address = b.cast(start, int32)
        if tensor.tensor.align < width * access.dtype.bytes:
            base = b.value(ops.BaseAddress(tensor), Tile(int64))
            address = b.add(address, b.quotient(b.cast(base, int32), access.dtype.bytes))
        if access.lanes < b.target.lanes and access.shifts_alike():
            address = b.shuffle("index", address, b.number(0))  # So that ptxas knows it too.
        self.shift = b.named("shift", b.apply("and", address, width - access.grain))
        self.offset = b.add(start, b.sub(access.first, b.cast(self.shift, int64)))
        high = self.own(access.high)
        if access.mask:
            high = b.select(self.own(access.mask), high, -access.margin)
        self.low, self.high = b.add(self.own(access.low), self.shift), b.add(high, self.shift)

    def own(self, value: Value) -> Value:
        for axis in value.tile.sizes:
            value = registers.along(self.b, value, axis, self.place.get(axis, 0))
        return value

    def live(self, positions: Value) -> Value:
        b = self.b
        return b.apply("and", b.apply("le", self.low, positions), b.less(positions, self.high))

    def whole_vectors(self, place: Value, count: int) -> tuple[Value, Value]:
        """The offsets of this lane's vectors of memory, and which of them are live throughout."""
        b, access = self.b, self.access
        own, apart = b.mul(place, access.width), access.lanes * access.width
        steps = b.mul(b.iota(Axis(_VECTORS, count), int32), apart)
        ends = b.apply("le", b.add(steps, access.width), b.sub(self.high, own))
        begun = b.apply("le", b.sub(self.low, own), steps)
        if not access.starts_late:
            begun = b.apply("or", begun, b.less(0 if place is access.place else apart, steps))
        offset = b.add(b.add(self.offset, b.cast(own, int64)), b.cast(steps, int64))
        return offset, b.apply("and", begun, ends)

    def start_load(self) -> Value:
        b, access = self.b, self.access
        count = access.count + (access.grain < access.width)
        load = ops.LoadGlobal(access.op.tensor, *self.whole_vectors(access.place, count))
        load.vector = _ELEMENTS, access.width
        return b.value(load, _vectors(access.dtype, count, access.width))

    def finish_load(self, vectors: Value) -> Value:
        b, access = self.b, self.access
        words = access.words_of(vectors)
        if access.end is None:
            words = _either(b, self.has_ends(), partial(self.with_ends, words), lambda: words)
        elif access.end > 0 and access.end % access.width:
            words = self.with_known_end(words, int(access.end))
        if access.grain < access.width:
            is_first, following = b.equal(access.place, 0), b.add(access.place, 1)
            own = [registers.along(b, x, _VECTORS, slice(-1)) for x in words]
            later = [registers.along(b, x, _VECTORS, slice(1, None)) for x in words]

            def neighbour(i: int) -> Value:
                return access.from_place(b.select(is_first, later[i], own[i]), following)

            words = self.shifted(own, neighbour, "shr")
        return access.elements_of(access.exchanged(words))

    def has_ends(self) -> Value:
        """Whether the interval ends within reach. All lanes of a warp get the same answer."""
        b, access = self.b, self.access
        if access.low.axes or access.high.axes:
            return b.less(b.number(0), 1)
        if isinstance(access.op, ops.Load) and access.grain < access.width and not access.margin:
            return b.less(b.number(0), 1)
        inside = b.less(access.high, access.length + access.margin)
        inside = b.apply("or", inside, b.less(-access.margin, access.low))
        return b.apply("and", inside, b.less(access.low, access.high))

    def with_ends(self, words: Words) -> Words:
        """Loaded vectors, with the two that the interval's ends may cut filled in."""
        b, access = self.b, self.access
        own = b.add(
            b.iota(Axis(_ELEMENTS, access.per_word), int32), b.mul(access.place, access.per_word)
        )
        cuts = [self.high]
        cuts += [self.low] * (access.starts_late or access.grain < access.width)
        loaded = []
        for start in (b.apply("and", cut, -access.width) for cut in cuts):
            positions = b.add(own, start)
            mask = b.apply("and", self.live(positions), b.less(access.place, len(words)))
            load = ops.LoadGlobal(access.op.tensor, self.at(positions), mask)
            loaded.append((start, b.value(load, positions.tile.astype(access.dtype))))
        steps = b.mul(b.iota(words[0].axes[0], int32), access.lanes * access.width)
        for cut, (start, elements) in zip(cuts, loaded, strict=True):
            word = _repacked(b, elements, Tile(uint32))
            is_cut = b.equal(steps, b.sub(start, b.mul(access.place, access.width)))
            if cut is self.low and not access.starts_late:
                is_cut = b.apply("and", is_cut, b.equal(steps, 0))
            parts = [access.from_place(word, b.number(i)) for i in range(len(words))]
            words = [b.select(is_cut, *pair) for pair in zip(parts, words, strict=True)]
        return words

    def with_known_end(self, words: Words, end: int) -> Words:
        """The same without a branch, which would keep all the vectors in registers at once."""
        b, access = self.b, self.access
        start, count = end % access.length // access.width * access.width, end % access.width
        number, place = divmod(start // access.width, access.lanes)
        mask = b.apply("and", b.equal(self.high, start + count), b.equal(access.place, place))
        positions = b.add(b.iota(Axis(_ELEMENTS, count)), start)
        load = ops.LoadGlobal(access.op.tensor, self.at(positions), mask)
        kind = _vectors(access.dtype, 1, access.width)
        zeros = b.broadcast(b.constant(0, access.dtype), kind)
        parts = b.value(load, positions.tile.astype(access.dtype)), zeros
        cut = access.words_of(registers.pick(b, parts, np.arange(access.width), kind))
        is_cut = b.equal(b.iota(words[0].axes[0], int32), number)
        return [
            b.select(is_cut, b.apply("or", word, registers.along(b, part, _VECTORS, 0)), word)
            for word, part in zip(words, cut, strict=True)
        ]

    def at(self, positions: Value) -> Value:
        return self.b.add(self.offset, self.b.cast(positions, int64))

    def store(self, value: Value) -> None:
        b, access = self.b, self.access
        kind = _vectors(access.dtype, access.count, access.width)
        elements = registers.pick(b, [value], np.arange(kind.elements), kind)
        words = access.exchanged(access.words_of(elements))
        if access.grain < access.width:
            is_last, previous = b.equal(access.place, access.lanes - 1), b.sub(access.place, 1)
            own = words[::-1]

            def neighbour(i: int) -> Value:
                sent = b.select(is_last, _cycled(b, own[i], -1, access.count), own[i])
                return access.from_place(sent, previous)

            words = self.shifted(own, neighbour, "shl")[::-1]
        self.store_whole_vectors(words)
        if access.grain < access.width:
            self.store_head_and_tail(words)
        if access.starts_late or access.ends_early:
            _either(b, self.has_ends(), partial(self.store_cut_vectors, words), list)

    def store_whole_vectors(self, words: Words) -> None:
        """The last of a few lanes lag by an instruction, so that each writes whole sectors."""
        b, access = self.b, self.access
        place, count = access.place, access.count
        span = min(_ALIGNED_BYTES // (access.width * access.dtype.bytes), access.lanes)
        if span > 1 and access.lanes <= _FEW_LANES:
            base = b.cast(b.value(ops.BaseAddress(access.op.tensor), Tile(int64)), int32)
            address = b.add(b.cast(self.offset, int32), b.quotient(base, access.dtype.bytes))
            ahead = b.remainder(b.quotient(address, access.width), span)
            lags = b.apply("le", access.lanes, b.add(place, ahead))
            place, count = b.select(lags, b.sub(place, access.lanes), place), count + 1
            words = [
                b.select(lags, _cycled(b, x, -1, count), _cycled(b, x, 0, count)) for x in words
            ]
        offset, mask = self.whole_vectors(place, count)
        vector = _ELEMENTS, access.width
        b.emit(ops.StoreGlobal(access.op.tensor, offset, access.elements_of(words), mask, vector))

    def store_head_and_tail(self, words: Words) -> None:
        """The shift has wrapped the segment's tail around, so the first vector holds both."""
        b, access = self.b, self.access
        first = [registers.along(b, x, _VECTORS, 0) for x in words]
        elements, within = self.spread(first, b.number(0))
        positions = b.select(b.less(within, self.shift), b.add(within, access.length), within)
        self.store_elements(elements, positions, b.less(0, self.shift))

    def store_cut_vectors(self, words: Words) -> Words:
        """Those between the head and the tail that the interval's ends cut."""
        b, access, width = self.b, self.access, self.access.width
        head_end = b.apply("and", b.add(self.shift, width - 1), -width)
        low_end = b.apply("and", b.add(self.low, width - 1), -width)
        cuts = [(self.high, low_end)] * access.ends_early + [
            (self.low, head_end)
        ] * access.starts_late
        for cut, least in cuts:
            start = b.apply("and", cut, -width)
            number = b.quotient(start, access.lanes * width)
            vector = [
                chosen(b, [registers.along(b, x, _VECTORS, k) for k in range(access.count)], number)
                for x in words
            ]
            elements, within = self.spread(vector, b.quotient(start, width))
            between = b.apply("le", least, start), b.less(start, access.length)
            self.store_elements(elements, b.add(within, start), b.less(start, cut), *between)
        return []

    def spread(self, vector: Words, place: Value) -> tuple[Value, Value]:
        """This lane's share of another's vector, and where in the vector that lies."""
        b, access = self.b, self.access
        share = max(access.width // access.lanes, 1)
        first = b.mul(access.place, share)
        parts = [access.from_place(word, place) for word in vector]
        word = chosen(b, parts, b.quotient(first, access.per_word))
        bits = b.mul(b.remainder(first, access.per_word), access.dtype.bits)
        kind = Tile(access.dtype, (Axis(_ELEMENTS, access.per_word),))
        elements = _repacked(b, b.apply("shr", word, b.cast(bits, uint32)), kind)
        within = b.add(b.iota(Axis(_ELEMENTS, share), int32), first)
        return registers.along(b, elements, _ELEMENTS, slice(share)), within

    def store_elements(self, elements: Value, positions: Value, *masks: Value) -> None:
        b, access = self.b, self.access
        mask = b.all_of([*masks, b.less(access.place, access.width), self.live(positions)])
        b.emit(ops.StoreGlobal(access.op.tensor, self.at(positions), elements, mask))

    def shifted(self, own: Words, neighbour: Callable[[int], Value], function: str) -> Words:
        """A lane's words and then its neighbour's, without the first `shift` elements.

        A warp that has one shift branches on its whole words, and shuffles only what it
        needs. Otherwise, each bit of that number takes a round of selects.
        """
        b, access = self.b, self.access
        count, splits = len(own), access.grain < access.per_word
        skips = [n for n in (2, 1) if access.grain <= n * access.per_word < access.width]
        tests = {n: b.less(0, b.apply("and", self.shift, n * access.per_word)) for n in skips}

        def word(i: int) -> Value:
            return own[i] if i < count else neighbour(i - count)

        def selected(source: Callable[[int], Value], skip: int, i: int) -> Value:
            return b.select(tests[skip], source(i + skip), source(i))

        def from_word(first: int, skips: Sequence[int]) -> Words:
            if skips and access.shifts_alike():
                ways = (partial(from_word, first + n, skips[1:]) for n in (skips[0], 0))
                return _either(b, tests[skips[0]], *ways)
            source = cache(word)
            for skip in skips:
                source = cache(partial(selected, source, skip))
            words = [source(first + i) for i in range(count + splits)]
            return self.funnelled(words, function) if splits else words

        return from_word(0, skips)

    def funnelled(self, words: Words, function: str) -> Words:
        """Each word but the last, moved by the rest of the shift and filled from the next."""
        b, access, found = self.b, self.access, []
        bits = b.cast(b.mul(b.remainder(self.shift, access.per_word), access.dtype.bits), uint64)
        for pair in pairwise(words):
            lower, upper = (b.cast(x, uint64) for x in (pair if function == "shr" else pair[::-1]))
            both = b.apply(function, b.apply("or", b.apply("shl", upper, 32), lower), bits)
            found.append(b.cast(both if function == "shr" else b.apply("shr", both, 32), uint32))
        return found


def _vectors(dtype: DType, count: int, width: int) -> Tile:
    return Tile(dtype, (Axis(_VECTORS, count), Axis(_ELEMENTS, width)))


def _repacked(b: Threads, value: Value, kind: Tile) -> Value:
    return b.value(ops.Repack(value), kind)


def _cycled(b: Threads, words: Value, first: int, count: int) -> Value:
    """So many of some vectors' words, from the `first` on, where the first follows the last."""
    numbers = np.arange(count) + first % words.tile.elements
    return registers.pick(b, [words] * 3, numbers, Tile(words.dtype, (Axis(_VECTORS, count),)))


def _either(
    b: Threads, condition: Value, then: Callable[[], Words], otherwise: Callable[[], Words]
) -> Words:
    """A branch on a condition that is the same throughout each warp."""
    if (known := constant_of(condition)) is not None:
        return then() if known else otherwise()
    blocks = Block(), Block()
    for block, build in zip(blocks, (then, otherwise), strict=True):
        with b.inside(block):
            block.yields = tuple(build())
    return list(b.emit(ops.If(condition, *blocks), *(x.type for x in blocks[0].yields)))
