"""Finds where a form keeps its values and flags, by flipping one bit at a time."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from tools.sass_tables.oracle import Answer
from warploom.sass.encoding import floats, shapes
from warploom.sass.encoding.fields import REGISTER_KINDS, Field
from warploom.sass.encoding.table import Entry, Layout
from warploom.sass.encoding.words import INSTRUCTION_BYTES
from warploom.sass.errors import Refusal

BITS = (9, 10, 11, *range(16, 105), *range(122, 126))
"""All but the mnemonic's bits, the guard and the control code."""


class Reading(NamedTuple):
    """nvdisasm's text for a word, taken apart. The guard's number is not among the values."""

    word: int
    shape: shapes.Shape
    values: list[str]
    address: int


def read(answer: Answer) -> Reading | None:
    if not answer.text:
        return None
    shape, values = shapes.split(answer.text)
    return Reading(answer.word, shape, values[bool(shape.guard) :], answer.address)


class Numbers:
    """Turns a reading's values into integers."""

    def __init__(self, uniform_zero: int) -> None:
        self.zeros = {"R": 255, "UR": uniform_zero, "P": 7, "UP": 7}

    def of(self, reading: Reading, index: int, kind: str) -> int | None:
        """Nothing for a NaN, whose bits nvdisasm does not print, or for another kind of value."""
        text = reading.values[index]
        if kind in REGISTER_KINDS:
            return self.zeros[kind] if text in "ZT" else int(text)
        if kind in floats.FORMATS:
            try:
                return None if "x" in text else floats.to_bits(text, kind)
            except Refusal:
                return None
        if "x" not in text:
            return int(text) if text.isdecimal() else None
        value = int(text, 16)
        if kind == "target":
            value -= reading.address + INSTRUCTION_BYTES
        return (value + 2**63) % 2**64 - 2**63

    def base(self, reading: Reading, layout: Layout) -> int | None:
        """The reading's word less its values and flags, if the layout can hold them."""
        flags = dict(layout.flags)
        if not reading.shape.flags <= flags.keys():
            return None
        bits = sum(1 << flags[flag] for flag in reading.shape.flags)
        for index, place in enumerate(layout.fields):
            value = self.of(reading, index, place.kind)
            if value is None and place.kind in floats.FORMATS and "NAN" in reading.values[index]:
                value = place.gather(reading.word)
            if value is None or place.gather(place.scatter(value)) != value:
                return None
            bits |= place.scatter(value)
        return reading.word ^ bits

    def sample(self, entry: Entry, rng: Random) -> int:
        """A word of the form with ordinary values: none that nvdisasm would leave out."""
        bits = 0
        for place in entry.layout.fields:
            for _ in range(20):
                part = rng.getrandbits(128) & place.mask
                value = place.gather(part)
                if place.kind in floats.FORMATS:
                    if math.isfinite(floats.value_of(value, place.kind)):
                        break
                elif place.kind == "SB":  # Any flip of 0 or 1 is another of the six barriers.
                    part = place.scatter(value & 1)
                    break
                elif part not in (0, place.mask):
                    break
            bits |= part
        return entry.base ^ bits


@dataclass
class Study:
    """What flipping the bits of one form has shown."""

    numbers: Numbers
    seed: Reading
    kinds: list[str] = field(default_factory=list)
    places: dict[int, dict[int, int]] = field(default_factory=dict)
    """For each value, the bit of the word that holds each of its bits."""
    flags: dict[str, int] = field(default_factory=dict)
    seen: list[Reading] = field(default_factory=list)
    steering: list[int] = field(default_factory=list)
    """Bits that make another form, or an illegal word."""

    def run(self, rng: Random) -> Generator[list[int], list[Answer], Entry | None]:
        """A second round, from ordinary values, finds bits that special ones hid in the first."""
        word, bits, entry = self.seed.word, list(BITS), None
        for _ in range(4):
            answers = yield [word, word, *(word ^ 1 << bit for bit in bits)]
            start, again, *flipped = map(read, answers)
            if not (start and again and start.shape.key == self.seed.shape.key):
                break
            self.kinds = self.kinds or _kinds(start, again)
            self.steering.clear()
            bits = [
                bit
                for bit, reading in zip(bits, flipped, strict=True)
                if not self._explain(bit, start, reading)
            ]
            self.seen.append(start)
            layout = self._layout(start)
            if (base := self.numbers.base(start, layout)) is None:
                # A NaN hides its mantissa, and `!PT` its flag: try again with other values.
                found = sum(
                    {1 << bit for places in self.places.values() for bit in places.values()}
                )
                word ^= found & rng.getrandbits(128)
                continue
            if entry:
                return Entry(base, layout)
            entry = Entry(base, layout)
            word = self.numbers.sample(entry, rng)
        return entry

    def _explain(self, bit: int, start: Reading, reading: Reading | None) -> bool:
        """Whether the bit belongs to a value or a flag."""
        if reading is None or reading.shape.key != start.shape.key:
            self.steering.append(bit)
            return False
        if reading.shape.guard != start.shape.guard:
            return False
        flags = reading.shape.flags ^ start.shape.flags
        changes = {}
        for index, kind in enumerate(self.kinds):
            if kind == "float" and reading.values[index] != start.values[index]:
                changes[index] = 1 << bit
            elif kind == "target" or reading.values[index] != start.values[index]:
                before, after = (self.numbers.of(each, index, kind) for each in (start, reading))
                if before != after:
                    changes[index] = 0 if before is None or after is None else before ^ after
        if not flags and not changes:
            return False
        if len(flags) == 1 and not changes:
            self.flags.setdefault(min(flags), bit)
            return True
        if flags or any(change.bit_count() != 1 for change in changes.values()):
            return False
        for index, change in changes.items():
            self.places.setdefault(index, {}).setdefault(change.bit_length() - 1, bit)
            if change < 0 and self.kinds[index] == "unsigned":
                self.kinds[index] = "signed"
        self.seen.append(reading)
        return True

    def _layout(self, start: Reading) -> Layout:
        fields = []
        for index, kind in enumerate(self.kinds):
            places = self.places.get(index, {})
            if kind == "float":
                fields.append(self._float_field(index, sorted(places.values())))
                continue
            found = Field(kind, _runs(places))
            value = self.numbers.of(start, index, kind) or 0
            fields.append(found._replace(fixed=value ^ found.gather(found.scatter(value))))
        return Layout(start.shape.guard, tuple(fields), tuple(sorted(self.flags.items())))

    def _float_field(self, index: int, bits: list[int]) -> Field:
        """The format under which every reading's text is what its bits say."""
        for kind, (_, size) in floats.FORMATS.items():
            found = Field(kind, _runs(dict(enumerate(bits))))
            if len(bits) == 8 * size and all(
                "NAN" in reading.values[index]
                or self.numbers.of(reading, index, kind) == found.gather(reading.word)
                for reading in self.seen
            ):
                return found
        return Field("unsigned", ())


def _kinds(start: Reading, again: Reading) -> list[str]:
    """`again` is the same word at another address, where only a branch target reads otherwise."""
    files = shapes.files_of(start.shape.key)
    return [
        file or ("target" if one != other else "unsigned" if "x" in one else "float")
        for file, one, other in zip(files, start.values, again.values, strict=True)
    ]


def _runs(places: dict[int, int]) -> tuple[tuple[int, int, int], ...]:
    runs: list[tuple[int, int, int]] = []
    for in_value, in_word in sorted(places.items()):
        length, *start = runs[-1] if runs else (0, -1, -1)
        if start == [in_word - length, in_value - length]:
            runs[-1] = length + 1, start[0], start[1]
        else:
            runs.append((1, in_word, in_value))
    return tuple(runs)
