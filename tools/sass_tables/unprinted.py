"""Finds the bits of each form that nvdisasm does not print, and what proves their values.

Only ptxas can. It proves a form that it used, always with the same bits. For any other form, each
unprinted bit needs witnesses, and they must all agree: the forms that ptxas used, and that do not
print the bit either, with the same opcode or, if there are none, the same mnemonic.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping
from functools import cache
from random import Random
from typing import NamedTuple

from tools.sass_tables.layouts import BITS, Numbers, Reading, read
from tools.sass_tables.oracle import Answer, Oracle, Task
from warploom.sass.encoding import shapes
from warploom.sass.encoding.control import REUSE_MASK
from warploom.sass.encoding.table import Entry
from warploom.sass.encoding.words import OPCODE_MASK

TRIES = 8
"""At a word of the form whose values do not make it another form."""


class _Seen(NamedTuple):
    """The unprinted bits that some witness has set, and those that some witness has clear."""

    ones: int = 0
    zeros: int = 0


def with_unprinted(
    oracle: Oracle, entries: dict[str, Entry], used: Mapping[str, list[Reading]]
) -> dict[str, Entry]:
    """`used` has ptxas's words by form. A form whose bits cannot be told apart is left out."""
    survey = _Survey(oracle, entries)
    bases = {
        key: filter(None, {survey.numbers.base(each, entries[key].layout) for each in used[key]})
        for key in used.keys() & entries.keys()
    }
    return settle(survey.run(), bases)


def settle(entries: dict[str, Entry], used: Mapping[str, Iterable[int]]) -> dict[str, Entry]:
    """Gives each unprinted bit its proved value. `used` has the bases of ptxas's words, by form.

    Unprinted reuse flags are a matter of scheduling, like the control code, and are left clear.
    """
    seen: dict[object, _Seen] = defaultdict(_Seen)
    ambiguous = set()
    for key in used.keys() & entries.keys():
        entry = entries[key]
        for base in used[key]:
            if (base ^ entry.base) & ~entry.unprinted:
                ambiguous.add(key)
            for circle in _circles(key, entry):
                ones, zeros = seen[circle]
                seen[circle] = _Seen(ones | base & entry.unprinted, zeros | ~base & entry.unprinted)
    settled = {}
    for key, entry in entries.items():
        left, ones, disputed = entry.unprinted & ~REUSE_MASK, 0, 0
        for witnesses in (seen[circle] for circle in _circles(key, entry)):
            ones |= left & witnesses.ones
            disputed |= left & witnesses.ones & witnesses.zeros
            left &= ~(witnesses.ones | witnesses.zeros)
        if key not in ambiguous:
            base = entry.base & ~entry.unprinted | ones & ~disputed
            settled[key] = entry._replace(base=base, proved=not left | disputed)
    return settled


def _circles(key: str, entry: Entry) -> tuple[object, ...]:
    """Where a form's witnesses are sought, the nearest first."""
    mnemonic = shapes.mnemonic_of(key)
    return key, (mnemonic, entry.base & OPCODE_MASK), (mnemonic,)


class _Survey:
    """Flips each fixed bit of each new form. Those that a like form does not print go together."""

    def __init__(self, oracle: Oracle, entries: dict[str, Entry]) -> None:
        self.oracle, self.entries, self.rng = oracle, entries, Random(0)
        self.numbers = Numbers(oracle.architecture.uniform_zero)
        self.found = {key: entry for key, entry in entries.items() if entry.unprinted}
        self.kinds = {key: (each.base & OPCODE_MASK, each.layout) for key, each in entries.items()}
        self.bases: dict[object, list[int]] = defaultdict(list)
        for key, kind in self.kinds.items():
            self.bases[kind].append(entries[key].base)
        self._known = cache(self._known_bases)

    def run(self) -> dict[str, Entry]:
        kinds, new = self.kinds, [key for key in self.entries if key not in self.found]
        leaders = {kinds[key]: key for key in new}
        self.oracle.serve([self._study(key, 0) for key in leaders.values()])
        likely = {kinds[key]: entry.unprinted for key, entry in self.found.items()}
        others = [key for key in new if leaders[kinds[key]] != key]
        self.oracle.serve([self._study(key, likely.get(kinds[key], 0)) for key in others])
        return self.found

    def _study(self, key: str, likely: int) -> Task:
        """Reuse flags are only flipped singly, as some sets of them are illegal."""
        entry = self.entries[key]
        for _ in range(TRIES):
            (start,) = yield [self.numbers.sample(entry, self.rng)]
            if start.text and shapes.split(start.text)[0].key == key:
                break
        else:
            return
        unprinted = sum((yield from self._silent(start, entry, [likely & ~REUSE_MASK])))
        fixed = entry.layout.fixed_bits & ~unprinted
        known = self._known(self.kinds[key], unprinted)
        flips = [1 << bit for bit in BITS if fixed >> bit & 1]
        flips = [flip for flip in flips if entry.base & ~unprinted ^ flip not in known]
        unprinted += sum((yield from self._silent(start, entry, flips)))
        others = unprinted & ~REUSE_MASK
        together = [others, unprinted & entry.base, others & self.rng.getrandbits(128)]
        if (yield from self._silent(start, entry, together)) == together:
            self.found[key] = entry._replace(unprinted=unprinted)

    def _known_bases(self, kind: object, unprinted: int) -> set[int]:
        """A flip that leads to one of these makes another form, so nvdisasm need not be asked."""
        return {base & ~unprinted for base in self.bases[kind]}

    def _silent(
        self, start: Answer, entry: Entry, flips: list[int]
    ) -> Generator[list[int], list[Answer], list[int]]:
        """Those of the flips that leave the text as it is."""
        answers = yield [start.word ^ flip for flip in flips]
        meaning = self._meaning(start, entry)
        pairs = zip(flips, answers, strict=True)
        return [flip for flip, answer in pairs if self._meaning(answer, entry) == meaning]

    def _meaning(self, answer: Answer, entry: Entry) -> object:
        """The text, but for a branch's target, which depends on where the word stands."""
        kinds = [field.kind for field in entry.layout.fields]
        reading = read(answer) if "target" in kinds else None
        if not reading or len(reading.values) != len(kinds):
            return answer.text
        return reading.shape, [self.numbers.of(reading, *each) for each in enumerate(kinds)]
