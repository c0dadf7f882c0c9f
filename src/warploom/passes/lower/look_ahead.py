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
from functools import partial, reduce
from math import prod

from warploom.ir import Axis, Op, Value, ops
from warploom.ir.dtypes import int32, int64, uint64
from warploom.ir.rewrite import clone, dependencies, inputs
from warploom.passes.analysis.accesses import contiguous_axis
from warploom.passes.lower.global_memory import stride_of
from warploom.passes.lower.threads import Threads

_AHEAD_BYTES = 2**22
"""How far the prefetches lead the loads: what memory delivers in a few times its latency.

With twice as much, a norm runs slower than with none. Stores count too, as they pass through L2.
"""
_SHORT_LAUNCH = 12
"""A launch of up to so many leads has none, as much of it is in flight from the start."""
_LINE_BYTES = 128
_SMALL_SHARE = 4
"""A tile that is so many times smaller than another is one of weights, which are in L2."""
_MOST_HALO = 2
"""A stencil that loads so many times what it stores finds most of that in L2 already."""
_MOST_LINES = 16
"""For each thread and load."""
_LIGHT = "add", "sub", "mul", "neg", "cast", "select"


def look_ahead(b: Threads) -> None:
    launch = b.launch
    if not b.target.early_launch or launch.persistent or not _pauses(launch):
        return
    (block, count), lanes = launch.body.arguments, b.target.lanes
    blocks = launch.spread[1] if launch.spread else 1
    # A stencil is short of instructions, so only one of its warps works out the places.
    in_turn = bool(launch.register_tile) and blocks == 1
    threads = lanes if in_turn else blocks * launch.warps * lanes
    boxes = {x: box for x in _own_loads(launch) if (box := _box(x))}
    boxes = {x: box for x, box in boxes.items() if prod(_lines(x, box)) <= _MOST_LINES * threads}
    if not boxes:
        return
    loaded = sum(prod(box) * load.tile.dtype.bytes for load, box in boxes.items())
    stored = sum(x.tile.elements * x.tile.dtype.bytes for x in launch.body.find(ops.Store))
    if (in_turn and loaded > _MOST_HALO * stored) or (0 < stored < loaded and _is_brief(launch)):
        return
    distance = -(-_AHEAD_BYTES // max(loaded, (loaded + stored) // 2))
    tests = [b.less(b.get(block), b.sub(b.get(count), distance))]
    tests.append(b.less(_SHORT_LAUNCH * distance, b.get(count)))
    thread = b.add(b.thread, b.mul(b.rank, threads // blocks)) if blocks > 1 else b.thread
    if in_turn:
        tests.append(b.equal(b.warp, b.remainder(block, launch.warps)))
    with b.when(reduce(partial(b.apply, "and"), tests)):
        known = {block: b.add(b.get(block), distance), count: b.get(count)}
        for op in dependencies(_origins(*boxes), launch.body.ops):
            b.block.ops.append(clone(op, known))
        for load, box in boxes.items():
            b.location, origins = load.location, [known.get(x, x) for x in _origins(load)]
            _prefetch(b, load, box, origins, b.lane if in_turn else thread, threads)


def _pauses(launch: ops.Launch) -> bool:
    """Whether a block loads once, and then has much to do. A loop can load ahead for itself."""
    work = list(launch.body.walk())
    if any(isinstance(op, ops.For | ops.While | ops.Dot | ops.Roles) for op in work):
        return False
    return any(isinstance(op, ops.Window) or _exchanges(op) for op in work)


def _is_brief(launch: ops.Launch) -> bool:
    """Whether a block pauses for one plain reduction, and else only adds and multiplies.

    If it mostly loads, L2 is then what bounds it, and a prefetch is one more request for each line.
    """
    work = list(launch.body.walk())
    pauses = [op for op in work if isinstance(op, ops.Window) or _exchanges(op)]
    wide = (op for op in work if isinstance(op, ops.Apply) and op.result.axes)
    is_light = all(op.function in _LIGHT for op in wide if op.result.dtype.is_float)
    is_aligned = not any(isinstance(op, ops.Load | ops.Store) and op.realigned for op in work)
    return is_light and is_aligned and [type(op) for op in pauses] == [ops.Reduce]


def _exchanges(op: Op) -> bool:
    if not isinstance(op, ops.Reduce | ops.Scan | ops.Sort) or not op.tile.tile.layout:
        return False
    return any(digit.axis == op.axis for digit in op.tile.tile.layout.digits)


def _origins(*loads: ops.Load) -> list[Value]:
    return [index.origin for load in loads for index in load.indices]


def _own_loads(launch: ops.Launch) -> list[ops.Load]:
    """The loads whose places follow from the block's number alone."""
    found = []
    for load in (op for op in launch.body.ops if isinstance(op, ops.Load)):
        recipe = dependencies(_origins(load), launch.body.ops)
        is_own = any(launch.body.arguments[0] in inputs(op) for op in recipe)
        if is_own and all(map(_is_scalar_work, recipe)) and _has_whole_lines(load):
            found.append(load)
    most = max((load.tile.elements for load in found), default=0)
    return [load for load in found if load.tile.elements * _SMALL_SHARE > most]


def _has_whole_lines(load: ops.Load) -> bool:
    """With shorter rows, several blocks would ask for each line."""
    along, tile = (contiguous_axis(load), 1), load.tile
    rows = (prod(tile.sizes[x] for x, _ in steps) for _, steps in load.indices if along in steps)
    return max(rows, default=0) * tile.dtype.bytes >= _LINE_BYTES


def _is_scalar_work(op: Op) -> bool:
    return isinstance(op, ops.Constant | ops.Measure | ops.Apply) and not op.result.axes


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


def _prefetch(
    b: Threads, load: ops.Load, box: list[int], origins: list[Value], thread: Value, threads: int
) -> None:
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
    b.emit(ops.PrefetchGlobal(load.tensor, offset, b.all_of(masks)))
