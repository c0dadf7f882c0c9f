"""Control and data flow within functions: jumps, live registers, precedents and dependents."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from warploom.listing.model import Function, Line, Listing

MAX_DISTANCE = 4
MAX_RELATIVES = 100


class Relatives(NamedTuple):
    """Rows, each with the number of steps that it is away."""

    precedents: dict[int, int]
    dependents: dict[int, int]


def jumps(listing: Listing) -> list[tuple[int, int]]:
    """The row of each branch, with the row of its label."""
    return [
        (start + row, start + target)
        for start, function in listing.spans()
        for row, target in _jumps(function.lines)
    ]


def live_registers(listing: Listing) -> list[int | None]:
    """For each instruction, the 32-bit registers that hold a value while it runs.

    They are those that it writes, and those that it or a later instruction may read.
    """
    return [count for function in listing.functions for count in _Liveness(function).counts()]


def relatives(listing: Listing, row: int, register: str = "") -> Relatives:
    """The instructions that feed a row, and that it feeds: through one register, or through all."""
    for start, function in listing.spans():
        if start <= row < start + len(function.lines):
            found = _Tracer(function.lines).relatives(row - start, register)
            return Relatives(*({start + at: far for at, far in side.items()} for side in found))
    return Relatives({}, {})


def _jumps(lines: list[Line]) -> Iterator[tuple[int, int]]:
    """A label may be defined again in another scope, so a branch takes the nearest."""
    labels: dict[str, list[int]] = {}
    for row, line in enumerate(lines):
        if line.label:
            labels.setdefault(line.label, []).append(row)
    for row, line in enumerate(lines):
        for target in line.targets:
            if rows := labels.get(target):
                after = bisect(rows, row)
                around = rows[max(after - 1, 0) : after + 1]
                yield row, min((abs(other - row), other) for other in around)[1]


def _successors(lines: list[Line]) -> list[list[int]]:
    last = len(lines) - 1
    after = [
        [row + 1] if line.falls_through and row < last else [] for row, line in enumerate(lines)
    ]
    for row, target in _jumps(lines):
        after[row].append(target)
    return after


class _Liveness:
    """Sets of registers are integers, with a bit for each 32 bits of a register."""

    def __init__(self, function: Function) -> None:
        self.lines, self.widths = function.lines, function.widths
        self.bits: dict[str, int] = {}
        self.used = 0
        self.reserved = self.mask(function.reserved)
        self.reads = [self.mask(line.reads) for line in self.lines]
        self.writes = [self.mask(line.writes) for line in self.lines]
        # A guarded write may not happen, so it ends no value's life.
        self.kills = [0 if line.guard else self.mask(line.writes) for line in self.lines]
        self.after = _successors(self.lines)
        starts = {0, len(self.lines)}
        for row, following in enumerate(self.after):
            if following != [row + 1]:
                starts.update(following, [row + 1])
        self.blocks = {start: range(start, stop) for start, stop in pairwise(sorted(starts))}

    def mask(self, registers: Iterable[str]) -> int:
        mask = 0
        for register in registers:
            if register not in self.bits:
                width = self.widths.get(register, 0)
                self.bits[register] = ((1 << width) - 1) << self.used
                self.used += width
            mask |= self.bits[register]
        return mask

    def counts(self) -> list[int | None]:
        counts: list[int | None] = [None] * len(self.lines)
        if not self.used:
            return counts
        live_in = self.live_in()
        for rows in self.blocks.values():
            live = self.leaving(rows, live_in)
            for row in reversed(rows):
                busy = live | self.reads[row] | self.writes[row] | self.reserved
                if self.lines[row].kind == "instruction":
                    counts[row] = busy.bit_count()
                live = live & ~self.kills[row] | self.reads[row]
        return counts

    def leaving(self, rows: range, live_in: dict[int, int]) -> int:
        live = 0
        for successor in self.after[rows[-1]]:
            live |= live_in[successor]
        return live

    def live_in(self) -> dict[int, int]:
        """For each block, what may be read before it is overwritten."""
        summaries = {}
        for start, rows in self.blocks.items():
            needed = killed = 0
            for row in reversed(rows):
                needed = needed & ~self.kills[row] | self.reads[row]
                killed |= self.kills[row]
            summaries[start] = needed, ~killed
        live_in, changed = dict.fromkeys(self.blocks, 0), True
        while changed:
            changed = False
            for start, rows in reversed(self.blocks.items()):
                needed, spared = summaries[start]
                live = self.leaving(rows, live_in) & spared | needed
                changed |= live != live_in[start]
                live_in[start] = live
        return live_in


class _Tracer:
    """Follows values along the paths that execution can take."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines, self.after = lines, _successors(lines)
        self.before: list[list[int]] = [[] for _ in lines]
        for row, following in enumerate(self.after):
            for successor in following:
                self.before[successor].append(row)

    def relatives(self, row: int, register: str) -> Relatives:
        line = self.lines[row]
        inputs, outputs = line.reads, line.writes
        if register in inputs and register not in outputs:
            inputs = outputs = (register,)
        elif register in outputs:
            outputs = (register,)
        return Relatives(self.spread(row, inputs, False), self.spread(row, outputs, True))

    def spread(self, row: int, registers: tuple[str, ...], forward: bool) -> dict[int, int]:
        distances, waiting = {row: 0}, [(row, registers)]
        for origin, names in waiting:
            for other in self.neighbours(origin, frozenset(names), forward):
                if other not in distances and len(distances) <= MAX_RELATIVES:
                    distances[other] = distances[origin] + 1
                    if distances[other] < MAX_DISTANCE:
                        line = self.lines[other]
                        waiting.append((other, line.writes if forward else line.reads))
        del distances[row]
        return distances

    def neighbours(self, origin: int, names: frozenset[str], forward: bool) -> Iterator[int]:
        """Those that read what `origin` leaves in registers, or that wrote what it finds."""
        edges = self.after if forward else self.before
        seen: dict[int, frozenset[str]] = {}
        waiting = [(row, names) for row in edges[origin]]
        while waiting:
            row, open_ = waiting.pop()
            if row in seen:
                open_ -= seen[row]
                seen[row] |= open_
            else:
                seen[row] = open_
            line = self.lines[row]
            if not open_.isdisjoint(line.reads if forward else line.writes):
                yield row
            if not line.guard and not open_.isdisjoint(line.writes):
                open_ = open_.difference(line.writes)
            if open_:
                waiting += [(other, open_) for other in edges[row]]
