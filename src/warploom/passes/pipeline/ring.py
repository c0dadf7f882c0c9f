"""Plans the ring of pages from which the loops of a cooperative launch take their slots.

     pages   │ a │ a │ a │ a │ b   b   b │ b   b   b │ c │ · │     a, b, c: three loops' entries

An *entry* is one slot of one pipeline. It takes neighbouring pages, and starts again at page 0 if
it would pass the end. So each loop has as many stages as the whole ring holds of its entries, and
the load role runs on into later loops as far as there is room.

Entries are acquired, waited for and released in one order, and the computing warps hold those of
only one pipeline at a time. The ring cannot deadlock, since `slots` entries of a pipeline fit
wherever the first one starts, and the pipeliner never makes the warps hold more.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import reduce

from warploom.ir import Op, ops
from warploom.ir.ops.staging import MOST_PAGES, Ring
from warploom.passes.layout.allocate_shared import RING_BYTES, SMALL
from warploom.passes.pipeline.engines import Engines
from warploom.passes.pipeline.groups import MBARRIER_ROOM, MOST_SLOTS, LoadGroup, Plan
from warploom.passes.pipeline.scatters import staged_scatters
from warploom.passes.pipeline.stores import staging_bytes, tma_stores

_PAGE_UNIT = 1024
"""The widest swizzle repeats after so many bytes."""
_COPY_BYTES = 48 << 10
"""What a loop that loads by `cp.async` takes from the ring, unless two slots need more."""
_ENOUGH_ENTRIES = 3
_SMALL_ENTRY = 4096
"""In a serial loop, so few bytes join their neighbours, and need no page or wait of their own."""
_BYTES_IN_FLIGHT = 48 << 10
"""These keep memory busy. More only make a queue, in which the block's signals and polls wait."""
_SQUARE_SIDE = 64
"""A dot with so many rows and columns takes longer than its loads, which mostly come from L2."""


def plan_ring(engines: Engines, groups: list[LoadGroup]) -> Plan | None:
    """None where the launch has one loop, its load role gathers rows, or an entry would not fit."""
    launch, target = engines.launch, engines.target
    if not engines.phases.loops or launch.stages == 1 or any(group.gathered for group in groups):
        return None
    by_tma = [group for group in groups if group.engine == "tma"]
    outside = [group for group in groups if group.engine == "copy" or _is_held(group, by_tma)]
    entries = list(_entries([group for group in by_tma if group not in outside], groups))
    if not entries:
        return None
    for group in outside:
        wanted = min(max(_COPY_BYTES // group.bytes, 2), MOST_SLOTS["copy"])
        group.slots = launch.stages or wanted if group.engine == "copy" else 1
    scatters = sum(buffer.bytes for buffer in staged_scatters(engines).values())
    room = target.shared_per_block - _bytes_beside(engines, entries, outside) - scatters
    sizes = [group.bytes for group in entries]
    if room < _whole_units(max(sizes)):
        return None
    ring = _paged(min(room, launch.stages * _whole_units(max(sizes)) or room), sizes)
    for group in entries:
        group.ring, group.slots = ring, _sure_slots(ring, group.bytes)
        group.in_flight = _pages_in_flight(ring, group)
    largest = room // _ENOUGH_ENTRIES
    return Plan(entries + outside, scatters, max(largest - max(sizes), 0), largest)


def _pages_in_flight(ring: Ring, group: LoadGroup) -> int:
    """Never fewer than two entries. 0 sets no limit."""
    if any(min(dot.result.tile.shape) >= _SQUARE_SIDE for dot in group.block.find(ops.Dot)):
        return 0
    own = sum(x.buffer.shared.bytes for x in group.writes if x.tile.op not in group.dependent)
    pages = ring.pages_for(group.bytes)
    limit = max(round(_BYTES_IN_FLIGHT / (own or group.bytes)), 2) * pages
    return limit if limit < ring.pages - pages else 0


def _is_held(group: LoadGroup, others: list[LoadGroup]) -> bool:
    """Whether it is in use while an inner loop loads, so that the ring would come round to it."""
    during = {group.block.ops[place] for place in group.readers}
    return any(op in during for other in others for _, op in other.path)


def _entries(groups: list[LoadGroup], everything: list[LoadGroup]) -> Iterator[LoadGroup]:
    """Merge the groups that are in use together, and those whose dots may change their order."""
    for block in dict.fromkeys(group.block for group in groups):
        own = sorted((x for x in groups if x.block is block), key=lambda x: x.readers.start)
        innermost = not any(block is outer for x in everything for outer, _ in x.path)
        if innermost and any(isinstance(op, ops.Dot) for op in block.ops):
            yield reduce(LoadGroup.merged, own)
            continue
        entry = own[0]
        for group in own[1:]:
            is_small = group.repeats and min(group.bytes, entry.bytes) <= _SMALL_ENTRY
            if is_small or group.readers.start < entry.readers.stop:
                entry = entry.merged(group)
            else:
                yield entry
                entry = group
        yield entry


def _bytes_beside(engines: Engines, entries: list[LoadGroup], outside: list[LoadGroup]) -> int:
    """The buffers that last, and the large ones of the loop that has most."""
    fed = {write.buffer.op for group in entries + outside for write in group.writes}
    needs, phase_of = Counter[Op | None](), engines.phases.of
    for store in tma_stores(engines):
        needs[phase_of(store)] += staging_bytes(store)
    for op in engines.launch.body.find(ops.Allocate):
        if op not in fed:
            size = op.result.shared.bytes
            needs[phase_of(op) if size > SMALL else None] += size
    for group in outside:
        for size in (group.slots * write.buffer.shared.bytes for write in group.writes):
            shares = group.engine == "copy" and size > SMALL
            needs[phase_of(group.writes[0]) if shares else None] += size
    lasting = needs.pop(None, 0) + RING_BYTES + MBARRIER_ROOM
    return _whole_units(lasting) + max(needs.values(), default=0)


def _whole_units(size: int) -> int:
    return size + -size % _PAGE_UNIT


def _sure_slots(ring: Ring, size: int) -> int:
    """A skip to page 0 wastes less than one entry."""
    pages = ring.pages_for(size)
    return max((ring.pages - pages + 1) // pages, 1)


def _paged(room: int, sizes: list[int]) -> Ring:
    """The pages that keep most data in flight, where a loop counts by the size of its entries."""

    def worth(ring: Ring) -> tuple[int, ...]:
        counts = [ring.pages // ring.pages_for(size) for size in sizes]
        fewest = min(min(_sure_slots(ring, size) for size in sizes), min(counts), 2)
        in_flight = sum(count * size * size for count, size in zip(counts, sizes, strict=True))
        return fewest, in_flight, -sum(map(ring.pages_for, sizes))

    pages = range(_PAGE_UNIT, _whole_units(max(sizes)) + 1, _PAGE_UNIT)
    return max((Ring(min(room // size, MOST_PAGES), size) for size in pages), key=worth)
