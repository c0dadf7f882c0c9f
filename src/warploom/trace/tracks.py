"""The records that a launch writes for a trace in detail: where they lie, and the spans they give.

A *track* is the records of one role of one block, in order and followed by zeros. A record is a
u64: a number that wraps round in the low 48 bits, and above it a code.

| Code | Number | Meaning |
|---|---|---|
| A site's | Nanoseconds | A role, a loop or a wait starts |
| `END` | Nanoseconds | The last one to start ends |
| `CYCLES` | The cycle count | One at each end of a loop that sums its waits |
| A site's, of the kind `sum` | Cycles | How long that loop waited there |
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.trace.records import SPAN, Detail, Site

END, CYCLES, FIRST_SITE = 1, 2, 3
NUMBER_BITS, SHARE_BITS = 48, 31
MOST_RECORDS = 1 << 22
MOST_BLOCKS = 10_000
"""A call with more has an even sample of each launch's blocks recorded."""
_MOST_IN_A_TRACK = 1 << 16
_TIME_WRAP, _CYCLES_WRAP = 1 << NUMBER_BITS, 1 << 32


class Legend(NamedTuple):
    """What the compiler knows of a launch's records."""

    roles: int
    sites: tuple[Site, ...]
    """In the order of their codes."""
    longest: int
    """The most records that are written at once."""


class Region(NamedTuple):
    """A launch's tracks, which lie one after another from `first` on."""

    first: int
    capacity: int
    """Of each track: a power of two, of which `first` is a multiple."""
    full: int
    """A place with all these bits set is too near to its track's end for more records."""
    share: int
    """The part of the blocks that record, as a fraction of 2 ** SHARE_BITS."""

    def recorded(self, blocks: int) -> list[int]:
        scaled = np.arange(blocks, dtype=np.int64) * self.share
        return list(map(int, np.flatnonzero(scaled % 2**SHARE_BITS < self.share)))


def lay_out(launches: Sequence[tuple[Legend, int]]) -> tuple[list[Region], int]:
    """Share the records evenly among launches with so many blocks each, and say how many."""
    quota, left = MOST_BLOCKS, MOST_BLOCKS
    for done, blocks in enumerate(sorted(blocks for _, blocks in launches)):
        quota = max(left // (len(launches) - done), 1)
        left -= min(blocks, quota)
    tracks = [legend.roles * min(blocks, quota) for legend, blocks in launches]
    margin = 1 << (max((legend.longest for legend, _ in launches), default=1) - 1).bit_length()
    affordable = min(max(MOST_RECORDS // max(sum(tracks), 1), 2 * margin), _MOST_IN_A_TRACK)
    each = 1 << affordable.bit_length() - 1
    regions, first = [], 0
    for (_, blocks), count in zip(launches, tracks, strict=True):
        share = (min(blocks, quota) << SHARE_BITS) // blocks
        regions.append(Region(first, each, each - margin, share))
        first += count * each
    return regions, first


def read_detail(
    records: NDArray[np.uint64],
    legend: Legend,
    region: Region,
    times: NDArray[np.int64],
    origin: int,
) -> Detail:
    """`times` has each block's start and end. They and `origin` are the timer's nanoseconds."""
    recorded = region.recorded(len(times))
    stop = region.first + len(recorded) * legend.roles * region.capacity
    table = records[region.first : stop].reshape(-1, region.capacity)
    lengths, reader = np.count_nonzero(table, axis=1), _Reader(legend.sites)
    for row, block in enumerate(recorded):
        for track in range(row * legend.roles, (row + 1) * legend.roles):
            reader.read(block, table[track, : lengths[track]].tolist(), *times[block].tolist())
    spans = np.zeros(len(reader.spans), SPAN)
    block_, site, depth, start, end = np.array(reader.spans, np.int64).reshape(-1, 5).T
    spans["block"], spans["site"], spans["depth"] = block_, site, depth
    spans["start"], spans["end"] = (start - origin) / 1e9, (end - origin) / 1e9
    return Detail(tuple(reader.sites), spans)


class _Reader:
    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites, self.spans = list(sites), list[list[int]]()
        self.setting_up, self.dropped = len(sites), len(sites) + 1
        self.sites += [Site("wait", "set-up, or the launch before"), Site("dropped", "no records")]

    def read(self, block: int, records: list[int], start: int, end: int) -> None:
        spans, now = self.spans, start
        unfinished, cycles, sums = list[list[int]](), list[int](), list[tuple[int, int]]()
        for record in records:
            code, number = divmod(record, _TIME_WRAP)
            site = code - FIRST_SITE
            if code == CYCLES:
                cycles.append(number)
                continue
            if code != END and self.sites[site].kind == "sum":
                sums.append((site, number))
                continue
            # A warp may read the timer before the thread that gives its block's start.
            now += max((number - now + _TIME_WRAP // 2) % _TIME_WRAP - _TIME_WRAP // 2, 0)
            if code == END:
                (span := unfinished.pop())[-1] = now
                if sums:
                    self.divide(span, sums, (cycles[1] - cycles[0]) % _CYCLES_WRAP)
                    cycles, sums = [], []
            elif unfinished:
                unfinished.append([block, site, len(unfinished), now, now])
                spans.append(unfinished[-1])
            else:
                unfinished.append([block, site, 0, start, end])
                spans += [unfinished[0], [block, self.setting_up, 1, start, now]]
        if unfinished:
            for span in unfinished[1:]:
                span[-1] = now
            spans.append([block, self.dropped, 1, now, max(end, now)])

    def divide(self, loop: list[int], sums: list[tuple[int, int]], cycles: int) -> None:
        """Give each sum its share of a loop's time, so that no clock rate need be known."""
        block, _, depth, start, end = loop
        whole, place = max(cycles, sum(waited for _, waited in sums), 1), start
        for site, waited in sums:
            if length := (end - start) * waited // whole:
                self.spans.append([block, site, depth + 1, place, place + length])
                place += length
