"""Has each block fetch into L2 the tiles of a block that starts a little later.

    %x = load(%t, [%m, %c0 + n])      →      if %block + 512 < %blocks {
                                               prefetch_global(%t, a line of that block's row) }
                                             %x = load_global(%t, …)

A block that holds its tiles in registers asks nothing of memory while it computes, and then too few
bytes are in flight. A prefetch needs no register to wait in. The threads share out the lines of a
tile's box, whatever its layout, so most have one to ask for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from math import prod

from warploom.ir import Axis, Block, Op, Value, ops
from warploom.ir.dtypes import int32, int64, uint64
from warploom.ir.rewrite import clone, dependencies, values_in
from warploom.passes.analysis.accesses import contiguous_axis
from warploom.passes.lower.global_memory import stride_of
from warploom.passes.lower.threads import Threads

_AHEAD_BYTES = 0
"""How far the prefetches lead the loads: what memory delivers in about twice its latency."""
_LINE_BYTES = 128
_SMALL_SHARE = 4
"""A tile that is so many times smaller than another is one of weights, which are in L2."""
_MOST_LINES = 16
"""For each thread and load."""


def look_ahead(b: Threads) -> None:
    launch = b.launch
    if not _AHEAD_BYTES or not b.target.early_launch or launch.persistent or b.has_roles:
        return
    blocks = launch.spread[1] if launch.spread else 1
    threads = blocks * launch.warps * b.target.lanes
    work = list(_flattened(launch.body, []))
    tickets = [op.result for op, _ in work if _takes_a_ticket(op)]
    scalar_work = [op for op, _ in work if _is_scalar_work(op)]
    (block, count), tests = launch.body.arguments, dict(work)
    needs = {x: [*_origins(x), *tests[x]] for x in tests if isinstance(x, ops.Load)}
    unknown = set(values_in(launch.body)) - {block, count, *tickets}
    unknown.difference_update(op.result for op in scalar_work)

    def is_foreseen(load: ops.Load) -> bool:
        """Whether its place follows from the block's number, and from nothing in memory."""
        used = {
            *needs[load],
            *(x for op in dependencies(needs[load], scalar_work) for x in op.operands),
        }
        return used.isdisjoint(unknown) and not used.isdisjoint([block, *tickets])

    boxes = _boxes([x for x in needs if contiguous_axis(x) and is_foreseen(x)], threads)
    if not boxes:
        return
    size = sum(prod(box) * load.tile.dtype.bytes for load, box in boxes.items())
    distance = -(-_AHEAD_BYTES // size)
    with b.when(b.less(b.get(block), b.sub(b.get(count), distance))):
        later = b.add(b.get(block), distance)
        known = {block: later, count: b.get(count)} | {x: b.cast(later, x.dtype) for x in tickets}
        thread = b.add(b.thread, b.mul(b.rank, threads // blocks)) if blocks > 1 else b.thread
        for op in dependencies((x for load in boxes for x in needs[load]), scalar_work):
            b.block.ops.append(clone(op, known))
        for load, box in boxes.items():
            b.location = load.location
            origins = [known.get(x, x) for x in _origins(load)]
            offset, masks = _places(b, load, box, origins, thread, threads)
            masks += [known.get(x, x) for x in tests[load]]
            b.emit(ops.PrefetchGlobal(load.tensor, offset, b.all_of(masks)))


def _flattened(block: Block, tests: list[Value]) -> Iterator[tuple[Op, list[Value]]]:
    """The ops outside loops and `else` branches, with the conditions on which they run."""
    for op in block.ops:
        yield op, tests
        if isinstance(op, ops.If):
            yield from _flattened(op.blocks[0], [*tests, op.condition])


def _takes_a_ticket(op: Op) -> bool:
    """Blocks start in order, so a ticket from the launch's own counter is near a block's number."""
    if not isinstance(op, ops.Atomic) or not isinstance(op.tensor.op, ops.Temporary):
        return False
    return op.tensor.op.stamped and op.function == "add" and not op.mask


def _is_scalar_work(op: Op) -> bool:
    return isinstance(op, ops.Constant | ops.Measure | ops.Apply) and not op.result.axes


def _origins(load: ops.Load) -> list[Value]:
    return [index.origin for index in load.indices]


def _boxes(loads: list[ops.Load], threads: int) -> dict[ops.Load, list[int]]:
    """Those of the loads that are worth prefetching."""
    most = max((load.tile.elements for load in loads), default=0)
    boxes = {x: box for x in loads if x.tile.elements * _SMALL_SHARE > most and (box := _box(x))}
    return {x: box for x, box in boxes.items() if prod(_lines(x, box)) <= _MOST_LINES * threads}


def _box(load: ops.Load) -> list[int] | None:
    """The extent of a load along each dimension, if it leaves no gaps."""
    sizes, box = load.tile.sizes, []
    if max(Counter(axis for _, steps in load.indices for axis, _ in steps).values()) > 1:
        return None
    for _, steps in load.indices:
        box.append(1 + sum(step * (sizes[axis] - 1) for axis, step in steps))
        if any(step < 0 for _, step in steps) or box[-1] > prod(sizes[x] for x, _ in steps):
            return None
    return box


def _pitches(load: ops.Load) -> list[int]:
    """The positions from one prefetch to the next, along each dimension."""
    along, line = (contiguous_axis(load), 1), _LINE_BYTES // load.tile.dtype.bytes
    return [line if along in steps else 1 for _, steps in load.indices]


def _lines(load: ops.Load, box: list[int]) -> list[int]:
    return [-(-extent // pitch) for extent, pitch in zip(box, _pitches(load), strict=True)]


def _places(
    b: Threads, load: ops.Load, box: list[int], origins: list[Value], thread: Value, threads: int
) -> tuple[Value, list[Value]]:
    """The offsets of a thread's lines, and the masks that keep them in the box and the tensor."""
    counts, pitches = _lines(load, box), _pitches(load)
    trips = -(-prod(counts) // threads)
    number = b.add(thread, b.mul(b.iota(Axis("line", trips), int32), threads))
    offset, masks = b.constant(0), [b.less(number, prod(counts))]
    for dimension in sorted(range(len(box)), key=lambda dimension: -pitches[dimension]):
        place = b.mul(b.remainder(number, counts[dimension]), pitches[dimension])
        number = b.quotient(number, counts[dimension])
        index = b.add(origins[dimension], b.cast(place, int64))
        size = b.ranges.size(b, load.tensor, dimension)
        masks.append(b.less(b.cast(index, uint64), b.cast(size, uint64)))
        offset = b.add(offset, b.mul(index, stride_of(b, load.tensor, dimension)))
    return offset, masks
