"""Decides which thread holds which element of every tile.

    %x = load(…) : f32[m:64, n:64]        %x = load(…) : f32[m:64, n:64] lanes(n:16*4, m:2*1) …
    store(%y, [%n + n, %m + m], %x)   →   %t = convert(%x) : f32[m:64, n:64] lanes(m:16*4, …) …
                                          store(%y, [%n + n, %m + m], %t)

Layouts spread outward from dots, and then from the largest tiles that remain, which get the
layout that their memory accesses like best. Where two layouts meet, a tile is converted. Masks,
positions and constants are computed afresh in each layout that wants them.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from math import gcd

from warploom.ir import Axis, Block, Builder, Layout, Op, Program, Tile, Value, ops
from warploom.ir.memo import Memo, Recursion, each
from warploom.ir.rewrite import Uses, rewrite, users, values_in
from warploom.passes.analysis.accesses import (
    VECTOR_BYTES,
    aligned_width,
    contiguous_axis,
    nearest_axis,
)
from warploom.passes.analysis.dense_rows import dense_rows, stacked_axes
from warploom.passes.analysis.dots import (
    can_read,
    is_chained,
    loads_behind,
    operand_loads,
    prepared_operands,
)
from warploom.passes.analysis.misalignment import segments_of, worth_realigning
from warploom.passes.analysis.streams import streams_in
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.layout.anchors import (
    BlockThreads,
    blocked,
    coalesces,
    extended,
    in_patches,
    in_segments,
    in_vectors,
    layout_for_b,
    operand_layout,
    product_layout,
    register_tiled,
    short_rows,
    squares,
)
from warploom.passes.layout.vectorize import has_vectors
from warploom.passes.simplify.cse import tidy
from warploom.targets import Target

_SCALES, _BYTE_SCALES = 2, 4
"""The most that a tile of scales has for each thread."""
_STREAM_RUN = 4
"""A stream comes from shared memory, so its runs can suit the float32 vectors that it meets."""
_SMALL = 2
"""With up to so many elements for each thread, a tile's own accesses hardly matter."""
_LONG_RUN = 8
"""So many neighbours along a scanned axis are worth narrower vectors along another."""
_SQUARE_SIDE = 8
"""Of the square that a thread turns in its registers. One of bytes would otherwise be too large."""
_VECTORS_IN_A_RUN = 4
"""Loads that lie so far apart still share their lines in L1. Stores would not."""


def infer_layouts(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)
    for launch in program.body.find(ops.Launch):
        # No tile enters or leaves a branch that has its own warps, so it is laid out apart.
        parts = {op: launch.narrowed(op) for op in launch.body.find(ops.If) if op.warps}
        for branch in parts:
            branch.then = Block()
        for part in launch, *parts.values():
            inference = _Inference(part, ranges, context.target)
            inference.spread()
            inference.apply()
        for branch, part in parts.items():
            branch.then = part.body
        rewrite(launch.body, partial(_within_warps_first, users(launch.body)))
    tidy(program)


def _within_warps_first(uses: Uses, b: Builder, op: Op) -> Value | None:
    """Of two like reductions in a row, the one that joins warps goes last, when least is left."""
    match op:
        case ops.Reduce(tiles=(Value(op=ops.Reduce() as first) as half,)) if op.kind:
            layout = first.tile.tile.layout
            across = {digit.axis for digit in layout.warps + layout.blocks} if layout else set()
            if (
                first.kind == op.kind
                and len(uses[half]) == 1
                and first.axis in across
                and op.axis not in across
            ):
                return b.reduce(op.kind, b.reduce(op.kind, first.tile, op.axis), first.axis)
    return None


def _ties(op: Op) -> Iterator[tuple[Value, ...]]:
    """Groups of values whose layouts must agree, each with the one of most axes first."""
    match op:
        case ops.Apply() | ops.InlinePtx() | ops.Broadcast() | ops.Load() | ops.Atomic():
            yield op.result, *op.operands
        case ops.Store():
            yield op.value, *op.operands
        case ops.Update():
            yield op.tile, op.positions
        case ops.Extract():
            yield op.tile, op.result
        case ops.Stack():
            yield op.result, *op.tiles
        case ops.Scan():
            yield *op.results, *op.operands
        case ops.Reduce():
            for tile in op.tiles:
                yield tile, *op.results, *(x for x in op.operands if x is not tile)
        case ops.Sort():
            yield op.tile, *op.operands[1:]
            yield op.results
        case ops.Take():
            yield op.result, op.index, *[op.tile] * (op.tile.axes == op.result.axes)
        case ops.Dot() if op.accumulator:
            yield op.result, op.accumulator
        case ops.For():
            yield from zip(op.results, op.initial, op.carried, op.body.yields, strict=True)
        case ops.While():
            carried = op.test.arguments, op.body.arguments, op.body.yields
            yield from zip(op.results, op.initial, *carried, strict=True)
        case ops.If():
            yield from zip(op.results, op.then.yields, op.otherwise.yields, strict=True)


class _Inference:
    def __init__(self, launch: ops.Launch, ranges: ValueRanges, target: Target) -> None:
        self.body, self.ranges, self.target = launch.body, ranges, target
        self.threads = BlockThreads(target.lanes, launch.warps, launch.spread)
        self.reduced = {x.axis for x in self.body.walk() if isinstance(x, ops.Reduce | ops.Scan)}
        self.reduced |= {x.axis for x in self.body.find(ops.Sort)}
        self.ordered = {x.axis for x in self.body.find(ops.Scan)}
        self.ordered |= {x.axis for x in self.body.find(ops.Reduce) if not x.monoid.commutes}
        self.ordered -= {x.axis for x in self.body.find(ops.Sort)}
        """The axes along which only neighbours can be combined."""
        self.ragged = {x.axis for x in self.body.find(ops.For) if x.mean_length}
        self.stored = {contiguous_axis(store) for store in self.body.find(ops.Store)}
        kinds = ops.Dot | ops.Sort | ops.Scan | ops.For
        self.has_short_rows = not any(isinstance(op, kinds) for op in self.body.walk())
        """Its reductions each have a whole row at hand, so their shuffles are what they cost."""
        self.register_tile = dict(launch.register_tile)
        self.uses = users(self.body)
        self.stacked = stacked_axes(self.body)
        """The axes that each thread must hold whole."""
        self.converted = {x for op in self.body.find(ops.Convert) for x in (op.tile, op.result)}
        """An access to one of these need suit only memory, even along a stacked axis."""
        self.layouts: dict[Value, Layout] = {}
        self.brought: dict[tuple[Builder, Layout | None], Memo[Value, Value]] = {}
        self.cheap: set[Value] = set()
        """Tiles computed from scalars and positions alone. They have no layout of their own."""
        self.neighbours: defaultdict[Value, list[Value]] = defaultdict(list)
        for op in self.body.walk():
            tiles = {operand for operand in op.operands if operand.axes}
            if isinstance(op, ops.Iota | ops.Apply | ops.Broadcast) and tiles <= self.cheap:
                self.cheap.add(op.result)
        for op in self.body.walk():
            for first, *others in _ties(op):
                for other in others:
                    if other.axes and not {first, other} & self.cheap:
                        self.neighbours[first].append(other)
                        self.neighbours[other].append(first)
        self.twins: dict[Value, tuple[Value, ...]] = {}
        """A loop's result and the arguments that carry it, which no conversion can separate."""
        for loop in self.body.walk():
            if isinstance(loop, ops.For | ops.While):
                carried = [block.arguments[isinstance(loop, ops.For) :] for block in loop.blocks]
                for group in zip(loop.results, *carried, strict=True):
                    self.twins.update(dict.fromkeys(group, group))
        self.prepared = prepared_operands(self.body, self.uses)
        """These are computed as their loads lie, and then change their layout once."""
        # An operand that waits in shared memory gets to its other users from there.
        direct = set(loads_behind(self.prepared))
        loads = (x for x in operand_loads(self.body) if x not in direct)
        self.staged = [x.result for x in loads if not self.is_of_scales(x)]
        self.readers = {load: self.neighbours.pop(load, []) for load in self.staged}
        for load in self.staged:
            self.layouts[load] = self.suited(load.tile, [load.op])

    def spread(self) -> None:
        dots, chained = self.body.find(ops.Dot), is_chained(self.body)
        for dot in dots:
            dot.instruction, layout = product_layout(dot, self.threads, self.target, chained)
            dot.result.type = replace(dot.result.tile, layout=layout)
        self.flood((dot.result, dot.result.tile.layout) for dot in dots)
        for operand in self.prepared:
            axis = nearest_axis(loads_behind([operand])[0]) or operand.axes[-1].name
            self.flood([(operand, in_vectors(operand.tile, self.threads, axis))])
        self.flood((dot.a, self.wanted_for_a(dot)) for dot in dots)
        self.flood((dot.b, layout_for_b(dot, self.target)) for dot in dots)
        for load in self.staged:
            assert load.op
            self.flood((x, self.layouts[load]) for x in load.op.operands if x.axes)
        for dot in dots:
            self.flood(self.beside_a(dot))
            widened = (x.result for x in loads_behind([dot.b]) if x.tile.dtype.is_narrow)
            self.flood((dot.b, self.layouts[x]) for x in widened if x.axes == dot.b.axes)

        for loop in self.body.find(ops.For):
            self.spread_from_streams(loop)
        tiles = [value for value in values_in(self.body) if value.axes and value not in self.cheap]
        rows = (x.tile for x in self.body.find(ops.Extract) if not x.result.axes)
        self.flood((x, in_patches(x.tile, self.threads, x.tile.sizes, [], set())) for x in rows)
        followers = {window.tile for window in self.body.find(ops.Window)} | self.converted
        if self.register_tile or self.ragged:
            followers |= {x for x in tiles if self.stacked.intersection(x.axes)}
        for value in sorted(tiles, key=lambda value: (value in followers, -value.tile.elements)):
            if value not in self.layouts:
                layout = self.inherited(value) or self.suited(value.tile, self.accesses_near(value))
                self.flood([(value, layout)])

    def spread_from_streams(self, loop: ops.For) -> None:
        """A row's total stays in the warps that find it. Their lanes keep those of many rows."""
        streams = [load.result for load in streams_in(loop)]
        if not loop.axis or not streams:
            return
        widest = max(streams, key=lambda value: value.tile.elements)
        self.flood([(widest, self.suited(widest.tile, self.accesses_near(widest)))])
        for value in (
            x for x in loop.carried if widest.tile.sizes.keys() & x.tile.sizes <= {loop.axis}
        ):
            own = self.layouts[widest].project(value.tile.sizes)
            lanes = extended(own, widest.tile, value.tile).lanes
            self.flood([(value, replace(own, lanes=lanes))] if value.axes else [])

    def flood(self, seeds: Iterable[tuple[Value, Layout | None]]) -> None:
        pending = deque(seeds)
        while pending:
            value, layout = pending.popleft()
            if layout and value not in self.layouts and value not in self.cheap:
                layout = layout.project(value.tile.sizes)
                for twin in self.twins.get(value, [value]):
                    self.layouts[twin] = layout
                    known = self.stacked.union(value.axes)
                    within = (x for x in self.neighbours[twin] if known.issuperset(x.axes))
                    pending += ((neighbour, layout) for neighbour in within)
                if isinstance(op := value.op, ops.Repeat):
                    pending.append((op.tile, layout.coarsened(op.fine, op.coarse, op.factor)))
                elif isinstance(op, ops.Window):
                    pending.append((op.tile, op.source_layout(layout)))

    def wanted_for_a(self, dot: ops.Dot) -> Layout | None:
        """The layout of a first operand that goes to a matrix instruction in registers."""
        if not dot.instruction:
            return None
        instruction = self.target.instruction(dot.instruction)
        if isinstance(dot.a.op, ops.Load) and can_read(instruction, dot.a, dot.axis):
            return None
        return operand_layout(dot, instruction, first=True)

    def beside_a(self, dot: ops.Dot) -> Iterator[tuple[Value, Layout]]:
        """What else is made of a first operand lies as it does, so its rows meet the result's."""
        for load in loads_behind([dot.a]) if dot.instruction else ():
            layout = operand_layout(dot, self.target.instruction(dot.instruction), first=True)
            readers = self.readers.get(load.result, [])
            yield from ((x, layout) for x in readers if x.axes == dot.a.axes)

    def inherited(self, value: Value) -> Layout | None:
        """A small tile lies as the rows' totals that it is made of do, which spares barriers."""
        tile = value.tile
        if tile.elements > _SMALL * self.threads.lanes * self.threads.warps:
            return None
        parts = (x for member in self.sharing(value) for x in self.neighbours[member])
        totals = (x for x in parts if x in self.layouts and set(x.axes) < set(tile.axes))
        is_free = self.has_short_rows and self.stacked.isdisjoint(tile.axes)
        part = next(totals, None) if is_free else None
        return extended(self.layouts[part], part.tile, tile) if part else None

    def accesses_near(self, value: Value) -> list[Op | None]:
        """The ops that make or take the tiles that will share a value's layout."""
        group = self.sharing(value)
        takers = [user for member in group for user in self.uses[member] if isinstance(user, Op)]
        return [member.op for member in group] + takers

    def sharing(self, value: Value) -> list[Value]:
        """The tiles that will share a value's layout."""
        group, seen = [value], {value}
        for member in group:
            same = (x for x in self.neighbours[member] if x.axes == value.axes)
            fresh = [x for x in dict.fromkeys(same) if x not in seen and x not in self.layouts]
            group += fresh
            seen.update(fresh)
        return group

    def suited(self, tile: Tile, near: Iterable[Op | None]) -> Layout:
        """The layout that coalesces the first of some accesses, and as many others as it can."""
        accesses = [x for x in near if isinstance(x, ops.Access) and x.tile.axes == tile.axes]
        is_free = any(not self.converted.isdisjoint((*x.results, *x.operands)) for x in accesses)
        if not is_free and (layout := self.in_whole_rows(tile, accesses)):
            return layout
        accesses.sort(key=lambda access: contiguous_axis(access) is None)
        if narrow := worth_realigning(
            accesses, self.threads.lanes * self.threads.warps, self.ranges
        ):
            wide = replace(tile, layout=self.for_accesses(tile, accesses, narrow))
            if all(segments_of(wide.astype(x.tile.dtype), contiguous_axis(x)) for x in narrow):
                assert wide.layout
                return wide.layout
        return self.for_accesses(tile, accesses, [])

    def for_accesses(
        self, tile: Tile, accesses: list[ops.Access], realigned: list[ops.Access]
    ) -> Layout:
        """The same, where some accesses are to have whole vectors whatever their addresses."""
        order = [axis for access in accesses if (axis := nearest_axis(access))]
        kept = [axis for axis in reversed(tile.sizes) if axis not in self.reduced]
        if not accesses and len(tile.axes) > len(kept) > 1:
            # A thread's patch of results shares its operands, and it reduces them by itself.
            order = sorted(kept, key=lambda axis: axis not in self.stored)
        if not accesses and self.converted:
            # The steps of a strip reduce within warps, and otherwise lie as their buffers do.
            near = set(map(nearest_axis, self.body.find(ops.Access)))
            order = sorted(tile.sizes, key=lambda x: (x not in self.reduced, x not in near))
        first = order or kept
        if layout := register_tiled(tile, self.threads, self.register_tile, first, self.reduced):
            return layout
        runs: dict[str, int] = {}
        for access in accesses:
            axis, width = contiguous_axis(access), aligned_width(access, self.ranges)
            width = VECTOR_BYTES // access.tile.dtype.bytes if access in realigned else width
            if isinstance(access, ops.Load) and access.streamed:
                width = min(width, _STREAM_RUN)
            if axis and isinstance(access, ops.Atomic):
                # L2 works on each sector that an instruction touches, so lanes leave no gaps.
                width = width if has_vectors(access, self.target) else 1
            if axis and (width > 1 or isinstance(access, ops.Atomic)):
                runs[axis] = min(width, runs.get(axis, width))
        if ordered := [axis for axis in tile.sizes if axis in self.ordered]:
            return self.in_runs(tile, accesses, ordered[-1], runs)
        if len(tile.axes) > 1 and (ragged := [x for x in tile.sizes if x in self.ragged]):
            return self.few_lanes_each(tile, ragged[-1], order or [ragged[-1]], runs)
        if self.has_short_rows and order and self.reduced & {*tile.sizes} == {order[0]}:
            run = runs.get(order[0], 1)
            if (
                len(runs) < 2
                and not realigned
                and (layout := short_rows(tile, self.threads, order[0], run))
            ):
                return layout
        sides = {axis: min(run, _SQUARE_SIDE) for axis, run in runs.items()}
        if len(runs) == 2 and (layout := squares(tile, self.threads, sides)):
            return layout
        run = runs.get(order[0], 1) if order else 1
        return (in_segments if realigned else blocked)(tile, self.threads, order, run, self.reduced)

    def few_lanes_each(
        self, tile: Tile, axis: str, order: list[str], runs: dict[str, int]
    ) -> Layout:
        """Only spare threads go along a ragged axis, since a thread needs each row's bounds."""
        run = runs.get(order[0], 1) if order[0] != axis else 1
        threads, rows = self.threads.lanes * self.threads.warps, tile.without(axis)
        spare = Axis(axis, gcd(threads // gcd(rows.elements // run, threads), tile.sizes[axis]))
        narrow = Tile.of(tile.dtype, (*rows.axes, spare))
        return blocked(narrow, self.threads, [order[0], axis, *order], run, self.reduced)

    def in_whole_rows(self, tile: Tile, accesses: list[ops.Access]) -> Layout | None:
        """A layout that gives each thread whole rows, if they are stacked or shorter than a vector.

        It has enough neighbouring ones for vectors, but no more than other accesses can move.
        """
        found = [rows for x in accesses if (rows := dense_rows(x, self.ranges))]
        inner = [rows.inner for rows in found[:1] if not self.register_tile and not self.ragged]
        whole = {x for x in tile.axes if x in self.stacked or x.name in inner}
        if not whole or (self.threads.spread and self.threads.spread[0] in inner):
            return None
        rest = Tile.of(tile.dtype, set(tile.axes) - whole)
        if not found:
            indices = (index for access in accesses for index in reversed(access.indices))
            names = (name for x in indices for name, _ in reversed((*x.origin.axes, *x.steps)))
            order = [name for name in names if name in rest.sizes]
            return blocked(rest, self.threads, order, 1, self.reduced)
        outer, others = found[0].outer, self.body.find(ops.Access)
        runs = [aligned_width(x, self.ranges) for x in others if contiguous_axis(x) == outer]
        runs += [y.run for x in others if (y := dense_rows(x, self.ranges)) and y.outer == outer]
        run = min((x for x in runs if x > 1), default=1)
        return blocked(rest, self.threads, [outer], run, self.reduced)

    def in_runs(
        self, tile: Tile, accesses: list[ops.Access], axis: str, runs: dict[str, int]
    ) -> Layout:
        """A layout that gives a thread many neighbours along an axis, as far as memory allows."""
        others = sorted(set(tile.sizes) - {axis}, key=lambda x: (x in self.reduced, x))
        nearest = next(filter(None, map(nearest_axis, accesses)), None) or [*others, axis][0]
        held = max(tile.elements // (self.threads.lanes * self.threads.warps), 1)
        run = runs.get(nearest, 1)
        if nearest != axis:
            run = min(run, max(held // _LONG_RUN, 2))
            order = [nearest, *others, axis]
            return blocked(tile, self.threads, order, 1 << run.bit_length() - 1, self.reduced, axis)
        if all(isinstance(x, ops.Load) for x in accesses) and not self.body.find(ops.Scan):
            run *= _VECTORS_IN_A_RUN
        order = [nearest, *filter(None, map(nearest_axis, accesses))]
        return blocked(tile, self.threads, order, run, self.reduced)

    def apply(self) -> None:
        for value, layout in self.layouts.items():
            value.type = Tile.of(value.dtype, value.axes, layout)
        rewrite(self.body, self.reconcile)

    def reconcile(self, builder: Builder, op: Op) -> Value | list[Value] | None:
        """Bring an op's operands into the layouts that it needs."""
        match op:
            case ops.Store():
                self.bring_operands(builder, op, self.layout_for(op, op.value))
            case ops.Load():
                wanted, own = op.result.tile, self.layout_for(op, op.result)
                self.bring_operands(builder, op, own)
                if own != wanted.layout:
                    return self.bring(
                        builder, builder.value(op, replace(wanted, layout=own)), wanted.layout
                    )
            case ops.Apply() if dot := self.prepared.get(op.result):
                self.bring_operands(builder, op, op.result.tile.layout)
                return self.bring(
                    builder, builder.value(op, op.result.type), self.wanted_for_a(dot)
                )
            case ops.Apply() | ops.InlinePtx() | ops.Broadcast() | ops.Atomic():
                self.bring_operands(builder, op, op.result.tile.layout)
            case ops.Extract() | ops.Stack():
                self.bring_operands(builder, op, op.result.tile.layout)
            case ops.Write() | ops.Update() | ops.Sort():
                self.bring_operands(builder, op, self.placed(builder, op.tile).tile.layout)
            case ops.Take():
                op.tile = self.placed(builder, op.tile)
                op.index = self.bring(builder, op.index, op.result.tile.layout)
            case ops.Repeat():
                assert op.result.tile.layout
                coarse = op.result.tile.layout.coarsened(op.fine, op.coarse, op.factor)
                op.tile = self.bring(builder, op.tile, coarse)
            case ops.Window():
                return self.reconcile_window(builder, op)
            case ops.Reduce() | ops.Scan():
                return self.reconcile_collective(builder, op)
            case ops.Dot():
                op.a = self.placed(builder, self.bring(builder, op.a, self.wanted_for_a(op)))
                op.b = self.placed(
                    builder, self.bring(builder, op.b, layout_for_b(op, self.target))
                )
                if op.accumulator:
                    op.accumulator = self.bring(builder, op.accumulator, op.result.tile.layout)
            case ops.For() | ops.While() | ops.If():
                self.reconcile_carried(builder, op)
        return None

    def reconcile_collective(self, builder: Builder, op: ops.Reduce | ops.Scan) -> list[Value]:
        """All its tiles take one layout, and its results go from there to where they are wanted."""
        wanted = [result.tile for result in op.results]
        full = [x.tile for x in (*op.results, *op.tiles) if x.axes == op.tile.axes]
        layout = next((x.layout for x in full if x.layout), None) or self.suited(full[0], [])
        self.bring_operands(builder, op, layout)
        results = builder.emit(op, *(Tile.of(x.dtype, x.axes, layout) for x in wanted))
        return [self.bring(builder, x, own.layout) for x, own in zip(results, wanted, strict=True)]

    def reconcile_window(self, builder: Builder, op: ops.Window) -> Value:
        wanted = op.result.tile
        own = wanted.layout
        if not own or not op.source_layout(own):
            own = in_patches(wanted, self.threads, op.runs, [], self.reduced)
        op.tile = self.bring(builder, op.tile, op.source_layout(own))
        return self.bring(builder, builder.value(op, replace(wanted, layout=own)), wanted.layout)

    def reconcile_carried(self, builder: Builder, op: ops.For | ops.While | ops.If) -> None:
        def brought(at: Builder, values: tuple[Value, ...]) -> tuple[Value, ...]:
            pairs = zip(values, op.results, strict=True)
            return tuple(self.bring(at, value, result.tile.layout) for value, result in pairs)

        if not isinstance(op, ops.If):
            op.initial = brought(builder, op.initial)
        for block in op.blocks:
            if not (isinstance(op, ops.While) and block is op.test):
                block.yields = brought(Builder(block, op.location), block.yields)

    def layout_for(self, access: ops.Load | ops.Store, value: Value) -> Layout | None:
        """The layout that an access is offered, unless that would scatter it over memory."""
        tile, axis = value.tile, contiguous_axis(access)
        if not tile.axes:
            return None
        small = tile.elements <= self.threads.lanes * self.threads.warps or len(tile.axes) == 1
        small = small or self.is_of_scales(access) or bool(self.register_tile)
        if tile.layout and (small or not axis or coalesces(tile.layout, tile, axis)):
            return tile.layout
        return self.suited(tile, [access])

    def is_of_scales(self, access: ops.Access) -> bool:
        """Whether it loads a few values to repeat. They are not worth a barrier in each step."""
        each = _BYTE_SCALES if access.tile.dtype.bytes == 1 else _SCALES
        return (
            isinstance(access, ops.Load)
            and access.tile.elements <= each * self.threads.lanes * self.threads.warps
            and all(isinstance(user, ops.Repeat) for user in self.uses[access.result])
        )

    def placed(self, builder: Builder, value: Value) -> Value:
        """A tile in some layout. A scalar needs none."""
        if value.tile.layout or not value.axes:
            return value
        return self.bring(builder, value, self.suited(value.tile, []))

    def bring_operands(self, builder: Builder, op: Op, layout: Layout | None) -> None:
        op.map_operands(lambda operand: self.bring(builder, operand, layout))

    def bring(self, builder: Builder, value: Value, layout: Layout | None) -> Value:
        """A tile in as much of a layout as concerns it."""

        def brought(value: Value) -> Recursion[Value, Value]:
            if not value.axes or not layout:
                return value
            wanted = Tile.of(value.dtype, value.axes, layout)
            if value.type == wanted:
                return value
            op: Op = ops.Convert(value)
            if value in self.cheap:
                assert value.op
                op = copy(value.op)
                made = dict(zip(op.operands, (yield from each(op.operands)), strict=True))
                op.map_operands(made.__getitem__)
            return builder.value(op, wanted)

        return self.brought.setdefault((builder, layout), Memo(brought))(value)
