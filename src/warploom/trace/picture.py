"""A trace in detail as coloured boxes in rows, for the figure, the page and the pad to draw.

A loop over tiles and all within it are a *family*, which has a hue. So is any other innermost loop,
and a block that has but one tile. The waits that a loop only summed have no place in time, so they
take their share of its height, in pale tints of that hue. Every other wait is a box of its own,
with a dull colour for each kind.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.errors import ArgumentError
from warploom.trace.breakdown import site_label
from warploom.trace.records import TILES, KernelRun, Site

BOX = np.dtype(
    [(name, "i8") for name in ("row", "activity", "block", "sm")]
    + [(name, "f8") for name in ("start", "end", "bottom", "height")]
)
_MOST_ROWS = 528
"""For each role."""
_LOOPS = "#2b6fd6", "#1d9e57", "#e8790c", "#8f4fd8", "#0aa6bd", "#d63384", "#a39a00", "#a0623a"
_WAITS = "#d5d7dc", "#7d828c", "#f3e3a1", "#a9adb5", "#e9b8b8", "#565b64"
_TINTS, _SHADE = (0.7, 0.45, 0.86, 0.58, 0.3), 0.4
_OTHER_WORK, _SETTING_UP, _DROPPED = "#30343c", "#ececef", "#e01010"
_OUTSIDE_LOOPS = Site("role", "other work")

_Key = tuple[Site, Site | None, str]
"""A site, the loop at the head of its family, and for a sum its role."""
_Place = tuple[int, int]
"""An SM and which of the blocks that it holds at once, or else a block's number and 0."""


class Activity(NamedTuple):
    label: str
    colour: str


class Picture(NamedTuple):
    rows: list[tuple[str, str]]
    """From the top, each one's role and its block or SM."""
    activities: list[Activity]
    """Family by family in the order of the source, and then the rest."""
    boxes: NDArray[np.void]
    """With the fields of `BOX`. `bottom` and `height` are shares of a row."""
    caption: str


def picture_of(launches: Sequence[KernelRun], blocks: Collection[int] | None = None) -> Picture:
    """All blocks that there is room for, or those of each launch whose numbers are in `blocks`."""
    recorded = chosen_blocks(launches, blocks)
    places, name, caption = _places(launches, recorded)
    if any(run.detail and len(run.detail.blocks) < run.blocks for run in launches):
        caption += "; only a sample of blocks recorded"
    keys, roles, found = dict[_Key, int](), dict[str, int](), []
    order = {place: number for number, place in enumerate(sorted(set(places.values())))}
    for number, run in enumerate(launches):
        sms = run.sms.tolist()
        for role, block, key, *shape in _boxes(run, {b for n, b in places if n == number}):
            row = roles.setdefault(role, len(roles)) * len(order) + order[places[number, block]]
            found.append((row, keys.setdefault(key, len(keys)), block, sms[block], *shape))
    boxes = np.array(found, BOX)
    used, boxes["row"] = np.unique(boxes["row"], return_inverse=True)
    rows = [(role, f"{name} {place[0]}") for role in roles for place in order]
    areas = np.bincount(boxes["activity"], (boxes["end"] - boxes["start"]) * boxes["height"])
    colours = _colours(sorted(keys, key=lambda key: -areas[keys[key]]))
    listed = sorted(keys, key=_legend_order)
    boxes["activity"] = np.argsort([keys[key] for key in listed])[boxes["activity"]]
    files = (x.file for run in launches if run.detail for x in run.detail.sites if x.kind == "role")
    file = next(files)
    activities = [Activity(site_label(key[0], file), colours[key]) for key in listed]
    return Picture([rows[row] for row in used], activities, boxes, caption)


def _legend_order(key: _Key) -> tuple[object, ...]:
    site, family, role = key
    return not family, family.line if family else 0, role, site.op, site.line


def chosen_blocks(
    launches: Sequence[KernelRun], blocks: Collection[int] | None
) -> list[tuple[int, int]]:
    """Each block that has detail and is wanted, as its launch's number and its own."""
    recorded = [(n, x) for n, run in enumerate(launches) if run.detail for x in run.detail.blocks]
    if not recorded:
        raise ArgumentError("the logs hold no detail", hint="record it with run --trace --detail")
    if not (chosen := [x for x in recorded if blocks is None or x[1] in blocks]):
        numbers = sorted({block for _, block in recorded})
        known = ", ".join(map(str, numbers[:5])) + f" ... {numbers[-1]}" * (len(numbers) > 5)
        raise ArgumentError("none of those blocks has detail", hint=f"there are {known}")
    return chosen


def _places(
    launches: Sequence[KernelRun], recorded: list[tuple[int, int]]
) -> tuple[dict[tuple[int, int], _Place], str, str]:
    """Few blocks get a row each. Many take turns in the rows of their SMs, as far as those go."""
    if (count := len({block for _, block in recorded})) <= _MOST_ROWS:
        return {x: (x[1], 0) for x in recorded}, "block", f"a row for each of {count} blocks"
    free_from, places = defaultdict[int, list[float]](list), {}
    for number, block in sorted(recorded, key=lambda x: launches[x[0]].starts[x[1]]):
        run = launches[number]
        times = free_from[sm := int(run.sms[block])]
        row = next((n for n, time in enumerate(times) if time <= run.starts[block]), len(times))
        times[row : row + 1] = [run.ends[block]]
        places[number, block] = sm, row
    sms = sorted(free_from)
    fit = np.cumsum([len(free_from[sm]) for sm in sms]) <= _MOST_ROWS // 4
    shown = set(sms[: max(int(fit.sum()), 1)])
    caption = f"{len(shown)} of {len(sms)} SMs"
    return {x: place for x, place in places.items() if place[0] in shown}, "SM", caption


def _boxes(
    run: KernelRun, blocks: set[int]
) -> Iterator[tuple[str, int, _Key, float, float, float, float]]:
    """Each box's role, block, key, start, end, bottom and height."""
    if not run.detail:
        return
    sites, spans = run.detail.sites, run.detail.spans
    rows, around = spans[np.isin(spans["block"], list(blocks))].tolist(), list[int]()
    within, role = defaultdict[int, list[int]](list), ""
    tiles: list[Site | None] = []
    persists = any(site[:2] == ("loop", TILES) for site in sites)
    for number, (_, site_number, depth, _, _) in enumerate(rows):
        around[depth:], site = [number], sites[site_number]
        one_tile = None if persists else Site("loop", "a tile", site.file, site.line)
        above = tiles[around[-2]] if depth else one_tile
        tiles.append(site if site[:2] == ("loop", TILES) else above)
        if depth:
            within[around[-2]].append(number)
    for number, (block, site_number, depth, start, end) in enumerate(rows):
        site, top = sites[site_number], 1.0
        if site.kind == "sum" or (depth and end <= start):
            continue
        role, site = (role, site) if depth else (site.what, tiles[number] or _OUTSIDE_LOOPS)
        now, family = start, tiles[number] if site.kind == "loop" else None
        if site.kind == "loop" and not family:
            holds_loops = any(sites[rows[x][1]].kind == "loop" for x in within.get(number, ()))
            site, family = (_OUTSIDE_LOOPS, None) if holds_loops else (site, site)
        for _, inner, _, first, last in (rows[x] for x in within.get(number, ())):
            if sites[inner].kind == "sum":
                top -= (share := min(max(last - first, 0) / (end - start or 1), top))
                yield role, block, (sites[inner], family, role), start, end, top, share
                continue
            if first > now:
                yield role, block, (site, family, ""), now, first, 0, 1
            now = max(now, last)
        if end > now:
            yield role, block, (site, family, ""), now, end, 0, top


def _colours(keys: list[_Key]) -> dict[_Key, str]:
    """The first keys, which cover the most, get the colours that differ the most."""
    for_loops, for_waits = cycle(_LOOPS), cycle(_WAITS)
    hues = defaultdict[Site, str](lambda: next(for_loops))
    waits = defaultdict[str, str](lambda: next(for_waits))
    tints = defaultdict[tuple[Site, str], Iterator[float]](lambda: cycle(_TINTS))
    with_loops = {family for site, family, _ in keys if site.kind == "loop" and site != family}

    def colour(site: Site, family: Site | None, role: str) -> str:
        if site.kind == "wait":
            return waits[site.op or site.what] if site.line else _SETTING_UP
        if not family:
            return _DROPPED if site.kind == "dropped" else _OTHER_WORK
        if site.kind == "sum":
            return _mixed(hues[family], 255, next(tints[family, role]))
        return _mixed(hues[family], 0, _SHADE * (site in with_loops))

    return {key: colour(*key) for key in keys}


def _mixed(colour: str, grey: int, share: float) -> str:
    return "#" + bytes(round(x + (grey - x) * share) for x in bytes.fromhex(colour[1:])).hex()
