"""`sort`, as a bitonic network whose comparisons all happen within threads.

Number the keys along the axis in binary. Each step of the network compares the pairs that differ
in one bit of that number. A bit is held either by a thread's registers or by the thread's own
number. Before a step on a bit that threads hold, that bit trades places with one of the registers:

    thread 0 has keys 0 1        each sends one        thread 0 has keys 0 2
    thread 1 has keys 2 3      ───────────────→        thread 1 has keys 1 3

So only half the keys move, by a shuffle or, between warps, through shared memory. The step before
puts each key where it is to be kept or sent, at no cost. Since each key holds its label, it does
not matter which thread starts with which.

Where only the first K keys are wanted, runs of K are sorted. Then pairs of runs are merged, and
only the lesser half of each pair is kept, so the work halves in each round.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import gcd
from typing import NamedTuple

from warploom.ir import Axis, Tile, Value, ops
from warploom.ir.dtypes import bool_, float64, int32
from warploom.passes.analysis.accesses import VECTOR_BYTES
from warploom.passes.analysis.reordering import Keys, sort_bytes
from warploom.passes.lower import registers, sort_keys
from warploom.passes.lower.math.terms import Term
from warploom.passes.lower.threads import Threads, held

Words = list[Term]
"""Some keys, with the most significant word first."""

_CHUNK_BITS = 0x70
"""The bits of an address that choose one of the 8 vectors in a row of the banks."""
_BY_ARITHMETIC = (False, True, False, True, False)
"""Which steps, in turn, order keys by sums and not by selects. That keeps two units busy."""


class _Step(NamedTuple):
    bit: int
    direction: int | None = None
    """Where this other bit is set, the greater key goes first."""
    halves: bool = False
    """Only the lesser key of each pair is kept."""


class _ThreadBit(NamedTuple):
    """One bit of a thread's position along the axis."""

    is_set: Term
    distance: int
    """Between the numbers of two threads that differ only in it."""


def _steps(bits: int, kept: int) -> Iterator[_Step]:
    """The network that leaves the least 2**kept of 2**bits keys, in order."""
    for level in range(bits):
        if level >= kept:
            yield _Step(level, halves=True)
        for bit in reversed(range(min(level + 1, kept))):
            yield _Step(bit, level + 1 if level + 1 < bits else None)


def sort(b: Threads, op: ops.Sort) -> list[Value]:
    keys, tile = Keys.of(op, b.target), held(op.tile.tile)
    labels, mask = (Term(b, b.get(x)) if x else None for x in (op.labels, op.mask))
    words = sort_keys.pack(op, keys, Term(b, b.get(op.tile)), labels, mask)
    network = _Network(b, op, [b.broadcast(word.value, tile) for word in words])
    network.run()
    network.write()
    layouts = dict.fromkeys(result.tile.astype(int32) for result in op.results)
    found = {like: sort_keys.unpack(op, keys, network.read(like)) for like in layouts}
    return [found[x.tile.astype(int32)][place].value for place, x in enumerate(op.results)]


class _Network:
    def __init__(self, b: Threads, op: ops.Sort, words: Sequence[Value]) -> None:
        assert op.scratch
        self.b, self.op = b, op
        count = words[0].tile.sizes[op.axis].bit_length() - 1
        axes = [Axis(f"{op.axis}/{bit}", 2) for bit in range(count)]
        self.words = [Term(b, registers.split(b, word, op.axis, axes)) for word in words]
        self.holders: dict[int, Axis | _ThreadBit] = dict(enumerate([*axes, *self.thread_bits()]))
        self.length = min(op.results[0].tile.sizes.get(op.places, 1), 2 ** len(self.holders))
        self.spare: list[Term] = []
        """Where one of these holds, a thread has only copies."""
        sizes = (sort_bytes(op, word.dtype) for word in words[:-1])
        self.buffers = [
            Term(b, b.get(op.scratch)) + start for start in accumulate(sizes, initial=0)
        ]
        self.is_being_read = False

    def thread_bits(self) -> Iterator[_ThreadBit]:
        layout, distance = self.op.tile.tile.layout, 1
        assert layout
        for digit, own in self.b.digits(layout):
            for bit in range(digit.size.bit_length() - 1) if digit.axis == self.op.axis else ():
                yield _ThreadBit((Term(self.b, own) & 1 << bit) > 0, distance << bit)
            distance *= digit.size

    def is_set(self, bit: int | None) -> Term:
        b, holder = self.b, None if bit is None else self.holders[bit]
        if isinstance(holder, Axis):
            return Term(b, b.iota(holder, int32)) > 0
        return holder.is_set if holder else Term(b, b.constant(False, bool_))

    def run(self) -> None:
        steps = list(_steps(len(self.holders), self.length.bit_length() - 1))
        for number, (step, following) in enumerate(pairwise([*steps, None])):
            assert step
            holder, is_reversed = self.holders[step.bit], self.is_set(step.direction)
            if isinstance(holder, _ThreadBit):
                self.with_partner(step, holder, is_reversed)
                continue
            first, second = (self.half(holder, side) for side in (0, 1))
            if step.halves:
                self.words = _chosen(_less(second, first), second, first)
                del self.holders[step.bit]
                continue
            across = self.holders[following.bit] if following else None
            if isinstance(across, _ThreadBit):
                is_reversed ^= across.is_set
            is_turn = _BY_ARITHMETIC[number % len(_BY_ARITHMETIC)]
            order = (
                _by_arithmetic if is_turn and self.suits_arithmetic(step, across) else _by_selects
            )
            first, second = order(first, second, is_reversed)
            if following and isinstance(across, _ThreadBit):
                second = self.exchanged(second, across)
                self.holders[step.bit], self.holders[following.bit] = across, holder
            pairs = ([x.value, y.value] for x, y in zip(first, second, strict=True))
            self.words = [Term(self.b, registers.stacked(self.b, x, holder.name)) for x in pairs]

    def suits_arithmetic(self, step: _Step, across: Axis | _ThreadBit | None) -> bool:
        """Integers must not overflow, and `min` and `max` are quicker where all threads agree."""
        dtype, direction = self.words[0].dtype, self.holders.get(step.direction or -1)
        differs = isinstance(direction, _ThreadBit) or isinstance(across, _ThreadBit)
        is_small = self.op.tile.dtype.bits + Keys.of(self.op, self.b.target).low_bits < int32.bits
        return dtype == float64 or (is_small and differs)

    def half(self, axis: Axis, side: int) -> Words:
        return [Term(self.b, registers.along(self.b, x.value, axis.name, side)) for x in self.words]

    def with_partner(self, step: _Step, holder: _ThreadBit, is_reversed: Term) -> None:
        """A step with no bit of the registers at hand to trade: both threads compare every pair."""
        other = self.exchanged(self.words, holder)
        is_better = _less(other, self.words)
        if step.halves:
            self.spare.append(holder.is_set)
            del self.holders[step.bit]
        else:
            is_better ^= is_reversed ^ holder.is_set
        self.words = _chosen(is_better, other, self.words)

    def exchanged(self, words: Words, across: _ThreadBit) -> Words:
        """What the thread that differs in one bit has."""
        b = self.b
        if across.distance < b.target.lanes:
            return [Term(b, b.shuffle("xor", x.value, b.number(across.distance))) for x in words]
        own = Term(b, b.thread)
        partner = across.is_set.select(own - across.distance, own + across.distance)
        self.before_writing()
        for word, buffer in zip(words, self.buffers, strict=True):
            address, vector = self.slots(word, buffer, own)
            b.emit(ops.StoreShared(address, word.value, vector=vector))
        self.after_writing()
        places = (self.slots(*pair, partner) for pair in zip(words, self.buffers, strict=True))
        return [
            Term(b, b.value(ops.LoadShared(*place), word.value.type))
            for word, place in zip(words, places, strict=True)
        ]

    def slots(self, word: Term, buffer: Term, thread: Term) -> tuple[Value, ops.Vector | None]:
        """Where a thread leaves its keys for another, beside its neighbours' vectors."""
        b, axes = self.b, word.value.axes
        paired = next((axis for axis in axes if axis.size % 2 == 0), None)
        size, number = word.dtype.bytes * (2 if paired else 1), thread.like(0)
        for axis in axes:
            count = axis.size // 2 if axis == paired else axis.size
            number = number * count + Term(b, b.iota(Axis(axis.name, count), int32))
        address = buffer + thread * size + number * (size * b.launch.warps * b.target.lanes)
        return address.value, (paired.name, 2) if paired else None

    def before_writing(self) -> None:
        if self.is_being_read:
            self.b.block_barrier()

    def after_writing(self) -> None:
        self.b.block_barrier()
        self.is_being_read = True

    def write(self) -> None:
        """Put the sorted keys in shared memory, from where any layout can take them."""
        b, tile = self.b, self.op.tile.tile
        origin = offset = Term(b, b.number(0))
        lowest = self.holders.get(0)
        vector = (lowest.name, 2) if isinstance(lowest, Axis) else None
        for bit, holder in self.holders.items():
            if isinstance(holder, _ThreadBit):
                origin += holder.is_set.cast(int32) << bit
            else:
                offset += Term(b, b.iota(Axis(holder.name, 2 if bit else 1), int32)) << bit
        mask = b.all_of([b.owner(tile.layout), *((~x).value for x in self.spare)])
        self.before_writing()
        for word, buffer in zip(self.words, self.buffers, strict=True):
            address = self.address(word, buffer, tile, origin, offset)
            b.emit(ops.StoreShared(address, word.value, mask, vector))
        self.after_writing()

    def read(self, tile: Tile) -> Words:
        b, places, found = self.b, self.op.places, []
        for word, buffer in zip(self.words, self.buffers, strict=True):
            origin, offset, vector = b.origin(tile.layout, places), b.number(0), None
            if tile.layout and places in tile.sizes:
                run = tile.layout.run(places, tile.sizes[places])
                width = gcd(run, self.length, VECTOR_BYTES // word.dtype.bytes)
                vector = (places, width) if width > 1 else None
                offset = b.offsets(tile, places, vector=vector)
            within = (Term(b, x) & self.length - 1 for x in (origin, offset))
            address = self.address(word, buffer, tile, *within)
            kind = held(tile).astype(word.dtype)
            found.append(Term(b, b.value(ops.LoadShared(address, vector), kind)))
        return found

    def address(self, word: Term, buffer: Term, tile: Tile, origin: Term, offset: Term) -> Value:
        """Of the keys at a thread's origin plus each register's offset, in each of its rows."""
        b, size = self.b, word.dtype.bytes
        first = step = origin.like(0)
        for name, count in self.op.tile.tile.without(self.op.axis).axes:
            first = first * count + Term(b, b.origin(tile.layout, name))
            step = step * count + Term(b, b.offsets(tile, name))
        own, constant = (_swizzled(x * size, self.length * size) for x in (origin, offset))
        # XOR distributes over bits that do not meet, so the registers share a few bases.
        bases = buffer + first * (self.length * size) + (own ^ constant & _CHUNK_BITS)
        return (bases + (step * (self.length * size) + (constant & ~_CHUNK_BITS))).value


def _swizzled(offset: Term, limit: int) -> Term:
    """Lanes that differ in any three neighbouring bits of a position then meet different banks."""
    result = offset
    for shift in range(3, limit.bit_length() - 5, 3):
        result ^= (offset >> shift) & _CHUNK_BITS
    return result


def _less(a: Words, b: Words) -> Term:
    is_less = a[0] < b[0]
    return is_less | (a[0].equals(b[0]) & _less(a[1:], b[1:])) if a[1:] else is_less


def _chosen(condition: Term, a: Words, b: Words) -> Words:
    return [condition.select(x, y) for x, y in zip(a, b, strict=True)]


def _by_selects(a: Words, b: Words, is_reversed: Term) -> tuple[Words, Words]:
    """The lesser and the greater key of each pair, or the other way round."""
    swaps = _less(b, a) ^ is_reversed
    return _chosen(swaps, b, a), _chosen(swaps, a, b)


def _by_arithmetic(a: Words, b: Words, is_reversed: Term) -> tuple[Words, Words]:
    """The same for keys of one word. As float64 they are integers, so nothing rounds."""
    (x,), (y,) = a, b
    sign = is_reversed.select(x.like(-1), 1)
    if x.dtype == float64:
        twice = abs(x - y).fma(sign, x - y)
        return [twice.fma(-0.5, x)], [twice.fma(0.5, y)]
    excess = ((x - y) * sign).bitcast(int32).apply("max", 0).bitcast(x.dtype)
    return [excess * -sign + x], [excess * sign + y]
