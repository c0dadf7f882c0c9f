"""Spells out which positions exist, so that tiles can have their full size from here on.

    %x = load(%t, [%n + n])            %live = lt(iota(n), sub(%stop, %n))
    %s = reduce(max, %x, n)      →     %x = load(%t, [%n + n], mask=%live)
                                       %s = reduce(max, select(%live, %x, -inf), n)

An access is also masked by the bounds of its tensor, unless it provably stays inside.
"""

from __future__ import annotations

from functools import reduce

from warploom.ir import Axis, Builder, Index, Op, Program, Value, constant_of, ops
from warploom.ir.aliasing import read_only
from warploom.ir.arithmetic import Number
from warploom.ir.rewrite import rewrite
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.simplify.cse import tidy

_FARTHEST_ORIGIN = 2**30


def mask_edges(program: Program, context: Context) -> None:
    if not program.masked:
        rewrite(program.body, _Masker(program).rule)
        program.masked = True
        tidy(program)


class _Masker:
    def __init__(self, program: Program) -> None:
        self.ranges = ValueRanges(program)
        self.clustered = {counter for counter, span in self.ranges.spans.items() if span.strays}
        """Counters that may pass their stop, in the blocks that fill up the last cluster."""
        loops = outer_loops(program)
        self.iterations = {axis for loop in loops if loop.lockstep for axis in loop.axes}
        """A load that only gathers along these checks its bounds, and needs no more of a mask."""
        self.fillers = {
            report: [counter for counter in loop.body.arguments if counter in self.clustered]
            for loop in loops
            for report in loop.body.find(ops.Report)
        }

    def rule(self, builder: Builder, op: Op) -> list[Value] | None:
        match op:
            case ops.Whole():
                return []
            case ops.Load() | ops.Store() | ops.Atomic():
                self.mask_access(builder, op)
            case ops.Report():
                self.mask_report(builder, op)
            case ops.Reduce() | ops.Scan():
                parts = zip(op.tiles, op.monoid.identity, strict=True)
                op.tiles = tuple(self.neutralised(builder, x, op.axis, fill) for x, fill in parts)
            case ops.Sort():
                live = self.live(builder, Axis(op.axis, op.tile.tile.sizes[op.axis]))
                op.mask = builder.all_of([op.mask, live])
            case ops.Dot():
                op.a = self.neutralised(builder, op.a, op.axis, 0)
                op.b = self.neutralised(builder, op.b, op.axis, 0)
        return None

    def live(self, builder: Builder, axis: Axis) -> Value | None:
        """The positions of an axis that exist, or None if all do."""
        limits = []
        if span := self.ranges.axes.get(axis.name):
            step = int(constant_of(span.step) or 0)
            length = self.ranges.affine(span.stop) - self.ranges.affine(span.start)
            ragged = (length.constant if length.is_constant else self.ranges.divisor(length)) % step
            if ragged or span.counter in self.clustered:
                limits.append(builder.sub(span.stop, span.counter))
        else:
            step = self.ranges.wholes[axis.name]
        if step < axis.size:
            limits.append(builder.constant(step))
        return builder.all_of([builder.less(builder.iota(axis), limit) for limit in limits])

    def neutralised(self, builder: Builder, tile: Value, name: str, fill: Number) -> Value:
        # Zero stays zero in a cast, and 16-bit floats in pairs are dear to mask.
        dtypes = []
        while fill == 0 and isinstance(tile.op, ops.Apply) and tile.op.function == "cast":
            dtypes.append(tile.dtype)
            tile = tile.op.arguments[0]
        zeroed = fill == 0 and isinstance(tile.op, ops.Load) and not tile.op.fill
        zeroed &= name not in self.iterations
        if not zeroed and (live := self.live(builder, Axis(name, tile.tile.sizes[name]))):
            tile = builder.select(live, tile, fill)
        return reduce(builder.cast, reversed(dtypes), tile)

    def mask_report(self, builder: Builder, op: ops.Report) -> None:
        spans = [self.ranges.spans[counter] for counter in self.fillers.get(op, ())]
        masks = [builder.less(0, builder.sub(span.stop, span.counter)) for span in spans]
        edges = [self.live(builder, axis) for axis in op.tile.axes]
        op.mask = builder.all_of([op.mask, *edges, *masks]) or op.mask

    def mask_access(self, builder: Builder, op: ops.Load | ops.Store | ops.Atomic) -> None:
        spared = set[str | None]()
        if isinstance(op, ops.Load) and read_only(op.tensor, self.ranges.written):
            spared = self.iterations - {name for index in op.indices for name, _ in index.steps}
        edges = {x.name: self.live(builder, x) for x in op.tile.axes if x.name not in spared}
        masks = [op.mask, *edges.values()]
        for dimension in range(len(op.indices)):
            if isinstance(op, ops.Atomic) or dimension not in op.inside:
                masks += self.bounds(builder, op, dimension)
        if not isinstance(op, ops.Atomic):
            flush = {
                index.steps[0][0]
                for dimension, index in enumerate(op.indices)
                if self.ends_with_tensor(index, op, dimension)
            }
            op.clipped = not op.mask and all(a in flush for a, live in edges.items() if live)
            if isinstance(op, ops.Store):
                op.clipped &= all(self.stays_near(op, d) for d in range(len(op.indices)))
        if isinstance(op, ops.Load):
            op.conditional = bool(op.mask)
        op.mask = builder.all_of(masks)

    def bounds(self, builder: Builder, op: ops.Access, dimension: int) -> list[Value]:
        """The masks that together keep an index within its dimension."""
        ranges, index = self.ranges, op.indices[dimension]
        offsets = Affine(0, {Axis(name, op.tile.sizes[name]): step for name, step in index.steps})
        place = Affine(0, offsets.steps, {index.origin: 1})
        strays = index.origin in self.clustered and not index.steps
        low, high = (
            not ranges.never_below(index),
            not ranges.never_beyond(index, op.tensor, dimension),
        )
        masks, position = [], place.build(builder)
        size = ranges.size(builder, op.tensor, dimension)
        far = not ranges.interval(place).is_moderate and ranges.interval(offsets).is_moderate
        if far and offsets.steps and not index.origin.axes:
            # Only scalars wrap around in this form, and then one of the two masks hides all.
            position = offsets.build(builder)
            size = size if ranges.never_negative(size) else builder.apply("max", size, 0)
            if low:
                masks.append(
                    builder.less((offsets * -1).build(builder), builder.add(index.origin, 1))
                )
            if high or strays:
                masks.append(builder.less(position, builder.sub(size, index.origin)))
            return masks
        if low or (index.steps and not ranges.interval(place).fits()):
            masks.append(builder.apply("le", 0, position))
        if high or strays:
            masks.append(builder.less(position, size))
        return masks

    def stays_near(self, op: ops.Store, dimension: int) -> bool:
        """Whether an index is never negative, even as one of TMA's int32 coordinates."""
        ranges, index = self.ranges, op.indices[dimension]
        small = not index.steps or ranges.interval(index.origin).high <= _FARTHEST_ORIGIN
        near = small or ranges.never_beyond(index, op.tensor, dimension)
        return near and ranges.never_below(index)

    def ends_with_tensor(self, index: Index, op: ops.Access, dimension: int) -> bool:
        """Whether the positions of a bare axis that do not exist all lie outside the tensor."""
        if [step for _, step in index.steps] != [1]:
            return False
        axis = index.steps[0][0]
        if span := self.ranges.span_of(index):
            full = constant_of(span.step) == op.tile.sizes[axis]
            return full and self.ranges.is_size(span.stop, op.tensor, dimension)
        size = self.ranges.size_fact(op.tensor, dimension).value
        return constant_of(index.origin) == 0 and self.ranges.wholes.get(axis, -1) == size
