"""What the choice of a schedule needs to know about one parallel loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from warploom.ir import Op, Program, Value, arithmetic, ops
from warploom.ir.memo import Memo, Recursion, each
from warploom.ir.rewrite import values_in
from warploom.passes.analysis.prefetchable import streaming_loads
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context

UNKNOWN_EXTENT = 4096
_TYPICAL_TILE = 128


class StreamingLoop(NamedTuple):
    """An innermost loop that could start its loads early."""

    axis: str | None
    extent: int
    loads: list[ops.Load]


class Diagonal(NamedTuple):
    """A serial loop whose bounds follow a parallel axis, as under a causal mask."""

    along: str
    starts: bool
    stops: bool
    """Which of its bounds do."""
    length: int
    """Its mean length for a single position of that axis."""

    def crossings(self, height: int, width: int) -> float:
        """The mean number of steps of `width` that straddle a bound, for `height` positions."""
        return (self.starts + self.stops) * (height + width - gcd(height, width)) / width


@dataclass
class LoopInfo:
    loop: ops.Parallel
    parallel: list[str]
    serial: list[str]
    wholes: dict[str, int]
    extents: dict[str, int]
    """Estimates, for every axis."""
    grid: int
    """The iterations of the dimensions that are not axes."""
    shapes: set[frozenset[str]]
    """The sets of axes that its tiles have."""
    even: bool
    """Every iteration walks serial loops of the same lengths, but for the last of several parts."""
    streaming: list[StreamingLoop]
    diagonals: dict[str, Diagonal]
    """By serial axis."""
    trips: dict[ops.For, int]
    """Estimates for the loops without an axis, where there are any."""
    ranges: ValueRanges
    dimensions: dict[Value, int]
    """Estimates for the dimensions that are not axes, by their counters."""

    @cached_property
    def shapes_with(self) -> defaultdict[str, list[frozenset[str]]]:
        """For each axis, the shapes that have it."""
        found = defaultdict(list)
        for shape in self.shapes:
            for axis in shape:
                found[axis].append(shape)
        return found

    def largest(self, sizes: Mapping[str, int]) -> int:
        """The elements of its largest tile. Axes without a size count as 1."""
        return max((prod(sizes.get(a, 1) for a in shape) for shape in self.shapes), default=1)

    def tiles(self, sizes: Mapping[str, int]) -> int:
        return self.grid * prod(-(-self.extents[a] // sizes.get(a, 1)) for a in self.parallel)

    def main(self, axes: list[str]) -> str:
        """Of the free axes of a dot's operand, the one that is given a size."""
        order = [*self.parallel, *self.serial, *self.wholes]
        return max(axes, key=lambda axis: (min(self.extents[axis], 16), order.index(axis)))

    def spans(self, axis: str) -> bool:
        """Whether everything that it writes has this axis."""
        writes = [x for x in self.loop.body.find(ops.Access) if not isinstance(x, ops.Load)]
        return all(axis in write.tile.sizes for write in writes)


def holds_parallel(op: Op) -> bool:
    """Whether an op is a parallel loop, or has one inside."""
    return any(isinstance(inner, ops.Parallel) for inner in op.walk())


def outer_loops(program: Program) -> list[ops.Parallel]:
    """The parallel loops that each become a launch."""
    loops = program.body.find(ops.Parallel)
    nested = {inner for loop in loops for inner in loop.body.find(ops.Parallel)}
    return [loop for loop in loops if loop not in nested]


def skipped_loops(program: Program, ranges: ValueRanges, context: Context) -> set[ops.Parallel]:
    """Those in branches that the call at hand does not take."""
    estimate, found = Memo(partial(_estimate, ranges, context, _TYPICAL_TILE)), set[ops.Parallel]()
    for branch in (op for op in program.body.ops if isinstance(op, ops.If)):
        if (taken := estimate(branch.condition)) is not None:
            found.update((branch.otherwise if taken else branch.then).find(ops.Parallel))
    return found


def loop_runs(program: Program, ranges: ValueRanges, context: Context) -> dict[ops.Parallel, int]:
    """How often each outer loop runs in the call at hand, if at all. A `while` counts as once."""
    estimate = Memo(partial(_estimate, ranges, context, _TYPICAL_TILE))
    runs, skipped = dict.fromkeys(outer_loops(program), 1), skipped_loops(program, ranges, context)
    for around in filter(holds_parallel, program.body.find(ops.For)):
        start, stop, step = map(estimate, (around.start, around.stop, around.step))
        if start is not None and stop is not None and step:
            for loop in filter(runs.__contains__, around.body.find(ops.Parallel)):
                runs[loop] *= max(-((start - stop) // step), 0)
    return {loop: count for loop, count in runs.items() if count and loop not in skipped}


def loop_info(loop: ops.Parallel, ranges: ValueRanges, context: Context) -> LoopInfo:
    estimates = {n: Memo(partial(_estimate, ranges, context, n)) for n in (0, 1, _TYPICAL_TILE)}

    def extent(start: Value, stop: Value, tile: int = _TYPICAL_TILE) -> int:
        ends = estimates[tile](start), estimates[tile](_usual_stop(start, stop))
        return UNKNOWN_EXTENT if ends[0] is None or ends[1] is None else max(ends[1] - ends[0], 1)

    nest = [loop, *loop.body.find(ops.Parallel)]
    bounds = [item for x in nest for item in zip(x.axes, x.starts, x.stops, strict=True)]
    parallel = [axis for axis, _, _ in bounds if axis]
    serial = [x.axis for x in loop.body.find(ops.For) if x.axis]
    inside = set(values_in(loop.body))
    shapes = {frozenset(value.tile.sizes) for value in inside if value.axes}
    used = set[str]().union(*shapes)
    wholes = {axis: extent for axis, extent in ranges.wholes.items() if axis in used}
    extents = {a: extent(ranges.axes[a].start, ranges.axes[a].stop) for a in parallel + serial}
    extents |= {x.axis: x.mean_length for x in loop.body.find(ops.For) if x.axis and x.mean_length}
    own = zip((counter for x in nest for counter in x.body.arguments), bounds, strict=True)
    dimensions = {counter: extent(start, stop) for counter, (axis, start, stop) in own if not axis}
    walks = [(x.start, _usual_stop(x.start, x.stop)) for x in loop.body.find(ops.For)]
    lengths = [ranges.affine(stop) - ranges.affine(start) for start, stop in walks]
    even = all(inside.isdisjoint(length.terms) for length in lengths)
    streaming = [
        StreamingLoop(x.axis, extent(x.start, x.stop), loads)
        for x in loop.body.find(ops.For)
        if (loads := streaming_loads(x, ranges.written))
    ]
    counters = {c: a for x in nest for a, c in zip(x.axes, x.body.arguments, strict=True) if a}
    diagonals, trips = {}, {}
    for x in loop.body.find(ops.For):
        if x.axis and loop.cooperative and not x.mean_length:
            is_part = x.step in (sources := behind(x.start))
            if estimates[1](x.stop) is None:
                parts = [n for counter, n in dimensions.items() if is_part and counter in sources]
                extents[x.axis] = -(-_longest_walk(x, context) // prod(parts))
            elif is_part:
                extents[x.axis] = extent(x.start, x.stop, 1)  # It is rounded up to steps.
        if x.axis and not even:
            low, high = (behind(end).intersection(counters) for end in (x.start, x.stop))
            if len(followed := [counters[counter] for counter in low | high]) == 1:
                length = extent(x.start, x.stop, 0)
                diagonals[x.axis] = Diagonal(followed[0], bool(low), bool(high), length)
        elif not x.axis and None not in map(estimates[_TYPICAL_TILE], (x.start, x.stop, x.step)):
            trips[x] = -(-extent(x.start, x.stop) // max(estimates[_TYPICAL_TILE](x.step) or 1, 1))
    extents |= wholes
    return LoopInfo(
        loop,
        parallel,
        serial,
        wholes,
        extents,
        prod(dimensions.values()),
        shapes,
        even,
        streaming,
        diagonals,
        trips,
        ranges,
        dimensions,
    )


def _longest_walk(walk: ops.For, context: Context) -> int:
    """A guess at a length that only the device knows. It stays within what the loop indexes."""
    lengths = [UNKNOWN_EXTENT]
    for load in walk.body.find(ops.Load):
        for dimension, index in enumerate(load.indices):
            if index.origin is walk.counter:
                shape = context.sizes.get(load.tensor.hint)
                lengths += [shape[dimension]] if isinstance(shape, tuple) else []
    return max(min(lengths), 1)


def _usual_stop(start: Value, stop: Value) -> Value:
    """Where a range is cut into runs of one length, only the last run is shorter."""
    match stop.op:
        case ops.Apply("min", (Value(op=ops.Apply("add", (first, _))) as end, _)) if first is start:
            return end
    return stop


def behind(value: Value) -> set[Value]:
    """An index, and all that it is computed from by arithmetic alone."""
    found, pending = {value}, [value]
    while pending:
        if isinstance(op := pending.pop().op, ops.Apply | ops.Broadcast):
            pending += set(op.operands) - found
            found.update(op.operands)
    return found


def _estimate(
    ranges: ValueRanges, context: Context, tile: int, value: Value
) -> Recursion[Value, int | None]:
    """An integer's value in the call at hand, with counters half way through their loops."""
    if span := ranges.spans.get(value):
        start, stop = (yield span.start), (yield span.stop)
        return None if start is None or stop is None else (start + stop) // 2
    match value.op:
        case None:
            given = context.sizes.get(value.hint)
            return given if isinstance(given, int) else None
        case ops.Constant(value=int(number)):
            return number
        case ops.TileSize():
            return tile
        case ops.Size(tensor=tensor, dimension=dimension):
            shape = context.sizes.get(tensor.hint)
            return shape[dimension] if isinstance(shape, tuple) else None
        case ops.Apply(function, arguments) if not any(
            x.dtype.is_float for x in (value, *arguments)
        ):
            numbers = yield from each(arguments)
            if None not in numbers:
                pairs = zip(numbers, arguments, strict=True)
                arrays = [np.asarray(number, x.dtype.numpy) for number, x in pairs]
                return int(arithmetic.apply(function, arrays, value.dtype))
    return None
