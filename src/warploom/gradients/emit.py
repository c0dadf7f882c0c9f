"""Writes planned nests as tile IR. Each value goes to the outermost loop that has its axes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace

from warploom.gradients.frames import Frame, LoopBuilder, Step, Values
from warploom.gradients.graph import (
    Axes,
    Graph,
    Position,
    Recurrence,
    State,
    Write,
    axes_of,
    tile_of,
)
from warploom.gradients.loops import LONGEST_SCANNED
from warploom.gradients.nests import HostLoop, Nest, loop_axis, reach, sums_of
from warploom.ir import (
    Axis,
    Block,
    DType,
    Index,
    Op,
    Tensor,
    Tile,
    Value,
    constant_of,
    ops,
)
from warploom.ir.builder import narrowest
from warploom.ir.dtypes import float64, int32, int64


class Emitter:
    def __init__(self, graph: Graph, block: Block, taken: set[str]) -> None:
        self.graph, self.b = graph, LoopBuilder(block, taken)
        self.updates: dict[ops.Store, ops.Load] = {}
        """The statements `t[indices] += v`."""
        self.sums: list[ops.For] = []
        """The serial loops that only add up."""
        self.checks: dict[Value, Op] = {}
        """The errors to report, each only if some tensor is used."""
        self._root = self._host = Frame(None, block)
        self._given: Axes = frozenset()
        self._parents = axes_of(*(span.extent for span in graph.spans.values()))
        self._nest, self._contents, self._busy = Nest([], []), list[Value](), set[Op]()

    def run(self, steps: Iterable[Nest | HostLoop]) -> None:
        for step in steps:
            if isinstance(step, Nest):
                self._parallel(step)
            else:
                self._repeat(step)

    def tensor(self, tensor: Value) -> Value:
        op, root = tensor.op, self._root
        if tensor in self.graph.temporaries and tensor not in root.values:
            assert isinstance(op, ops.Temporary)
            shape = tuple(self._value(size, root) for size in op.shape)
            with self.b.at(root, op):
                root.values[tensor] = self.b.value(replace(op, shape=shape), tensor.type)
            root.values[tensor].hint = tensor.hint
        return root.values.get(tensor, tensor)

    # Loops

    def _extent(self, axis: str, frame: Frame) -> Value:
        return self._value(self.graph.spans[axis].extent, frame)

    def _is_scalar(self, axis: str) -> bool:
        """Loops with dots keep their `grid`. Others are free to tile it."""
        has_dots = any(isinstance(value.op, ops.Dot) for value in self._contents)
        unkept = (x.op for x in self._contents if x not in self._nest.stand_ins)
        recurs = any(isinstance(op, State) and op.axis == axis for op in unkept)
        is_grid = self.graph.spans[axis].kind == "scalar"
        return axis in self._parents or recurs or (has_dots and is_grid)

    def _repeat(self, loop: HostLoop) -> None:
        def step(inner: Frame, _: Values) -> Values:
            self._host = inner
            self.run(loop.steps)
            return ()

        outer, given, self.b.location = self._host, self._given, loop.repeat.location
        self._given |= {loop.repeat.axis}
        self._for(outer, loop.repeat.axis, True, (), step, loop.repeat.reverse)
        self._host, self._given = outer, given

    def _parallel(self, nest: Nest) -> None:
        g, given = self.graph, self._given
        self._nest, self._contents = nest, [*reach(g, nest)]
        self.b.location = nest.writes[0].location
        extents = {axis: g.spans[axis].extent for axis in nest.axes}
        known = {axis for axis, extent in extents.items() if g.is_on_host(extent, given)}
        grid = [axis for axis in nest.axes if self._is_scalar(axis) and axis in known]
        tiled = [x for x in nest.axes if not self._is_scalar(x)]
        tiled = [x for x in tiled if axes_of(extents[x]) <= given.union(grid)]
        has_grid = bool(grid) or not known.issuperset(tiled)
        tiled += self._free_to_tile(nest)
        frame = self._host
        with ExitStack() as loops:
            for axes in [grid] * (has_grid or not tiled) + [tiled] * bool(tiled):
                stops = {axis: self._extent(axis, frame) for axis in axes}
                frame = loops.enter_context(self.b.parallel(frame, stops, scalar=axes is grid))
            self._place(frame, nest.writes, lambda: ())

    def _free_to_tile(self, nest: Nest) -> list[str]:
        """The long whole axes along which nothing is reduced or moved any more."""
        g, own = self.graph, (x.op for x in self._contents if x not in nest.stand_ins)
        used = {
            getattr(op, name, None)
            for op in own
            if not isinstance(op, Position)
            for name in ("axis", "places")
        }
        shared = frozenset.intersection(*(write.axes for write in nest.writes))
        wholes = g.ordered(shared - g.long(shared) - used)
        return [x for x in wholes if (constant_of(g.spans[x].extent) or 0) > LONGEST_SCANNED]

    def _for(
        self,
        frame: Frame,
        axis: str,
        scalar: bool,
        initial: Values,
        step: Step,
        reverse: bool = False,
        bounds: Values = (),
    ) -> Values:
        with self.b.at(frame):
            start, stop = bounds or (self.b.constant(0), self._extent(axis, frame))
        return self.b.loop(frame, axis, scalar, (start, stop), initial, step, reverse)

    def _place(self, frame: Frame, writes: list[Write], first: Callable[[], Values]) -> Values:
        """Carry out some writes in a frame or in loops within it, after whatever else it is for."""
        walk, here = self._nest.walk, []
        for write in writes:
            axes = self.graph.ordered(
                self.graph.long(write.axes | self._nest.riders.get(write, set()))
            )
            missing = [axis for axis in axes if not frame.find(axis)]
            if missing := sorted(missing, key=lambda axis: bool(walk and axis == walk.axis)):
                frame.waiting.setdefault(missing[0], []).append(write)
            else:
                here.append(write)
        results = first()
        for write in here:
            self._write(write, frame)
        while frame.waiting:
            axis = next(iter(frame.waiting))
            if isinstance(walk, Recurrence) and axis == walk.axis:
                self._recur(walk, frame, frame.waiting.pop(axis))
            elif isinstance(walk, ops.Scan) and axis == walk.axis:
                self._walk_scan(walk, frame, frame.waiting.pop(axis))
            else:
                self._reduce(frame, axis, [], frame.waiting.pop(axis))
        return results

    def _reduce_with_others(self, op: ops.Reduce | ops.Dot, frame: Frame) -> None:
        """One loop serves all reductions and writes along the axis that can share it."""
        g, group = self.graph, [op]

        def needs(values: Values) -> set[Op | None]:
            return {value.op for value in reach(g, self._nest, values)}

        earlier = needs(op.operands)
        partial = {x for write in self._nest.riders for x in sums_of(g, self._nest, write)}
        for value in self._contents:
            other, is_open = value.op, all(map(frame.find, g.long(axes_of(value))))
            if (
                isinstance(other, ops.Reduce | ops.Dot)
                and other.axis == op.axis
                and is_open
                and self._home(value, frame) is frame
                and not (value in frame.values or value in self._nest.stand_ins)
                and value not in partial
                and other not in {*group, *earlier, *self._busy}
                and (own := needs(other.operands)).isdisjoint([*group, *self._busy])
            ):
                group.append(other)
                earlier |= own
        group.sort(key=lambda op: len(needs(op.operands)))  # The one that can start soonest.
        self._busy.update(group)
        waiting = frame.waiting.pop(op.axis, []) if not self._nest.walk else []
        writes = [x for x in waiting if needs(x.operands).isdisjoint(self._busy)]
        if later := [x for x in waiting if x not in writes]:
            frame.waiting[op.axis] = later
        self._reduce(frame, op.axis, group, writes)
        self._busy.difference_update(group)

    def _reduce(
        self, frame: Frame, axis: str, group: list[ops.Reduce | ops.Dot], writes: list[Write]
    ) -> None:
        b, initial = self.b, list[Value]()
        for op in group:
            monoid = (
                op.monoid
                if isinstance(op, ops.Reduce)
                else ops.Monoid.plain("add", op.result.dtype)
            )
            with self.b.at(frame, op):
                initial += b.identity(monoid, frame.tile(op.results[0]))

        def step(inner: Frame, carried: Values) -> Values:
            def updates() -> Values:
                found: list[Value] = []
                for op in group:
                    part = self._in_one_tile(
                        op, [self._value(x, inner) for x in op.operands], inner
                    )
                    old = carried[len(found) :][: len(part)]
                    with self.b.at(inner, op):
                        found += self._combine(op, old, part, inner)
                return found

            return self._place(inner, writes, updates)

        roots = [x for op in (*group, *writes) for x in op.operands]
        dots = [x.op for x in reach(self.graph, self._nest, roots) if isinstance(x.op, ops.Dot)]
        dots = [dot for dot in dots if axis in axes_of(dot.a, dot.b)]
        is_batch = bool(dots) and all(
            axis
            in axes_of(x.a)
            & axes_of(
                x.b,
            )
            - {x.axis}
            for x in dots
        )
        totals = self._for(frame, axis, is_batch or self._is_scalar(axis), initial, step)
        frame.values.update(zip((x for op in group for x in op.results), totals, strict=True))
        if isinstance(loop := frame.block.ops[-1], ops.For) and loop.axis:
            self.sums.append(loop)

    def _combine(self, op: Op, a: Values, b: Values, frame: Frame) -> Values:
        if isinstance(op, ops.Reduce | ops.Scan):
            return self.b.combine(op.monoid, a, b, [self._value(x, frame) for x in op.captures])
        return [self.b.add(a[0], b[0])]

    def _in_one_tile(self, op: Op, operands: Values, frame: Frame) -> Values:
        """An op on the tiles that are open, given its operands there."""
        b, twin, known = self.b, copy.copy(op), iter(operands)
        twin.map_operands(lambda _: next(known))
        kinds = [frame.tile(result) for result in op.results]
        with self.b.at(frame, op):
            if isinstance(twin, ops.Apply):
                return [b.apply(twin.function, *operands, dtype=op.result.dtype)]
            if isinstance(twin, ops.Broadcast):
                return [b.broadcast(narrowest(operands[0]), kinds[0])]
            if isinstance(twin, ops.Load):
                return [self._load(twin, kinds[0])]
            if isinstance(twin, ops.Reduce | ops.Dot | ops.Scan) and (at := frame.find(twin.axis)):
                if not at.tile and isinstance(twin, ops.Dot):
                    return [b.mul(*(b.cast(x, op.result.dtype) for x in operands))]
                if not at.tile:
                    return operands[: len(kinds)]
                twin.axis = at.tile
            return b.emit(twin, *kinds)

    def _recur(
        self, op: Recurrence, frame: Frame, writes: list[Write], bounds: Values = ()
    ) -> Values:
        def step(inner: Frame, carried: Values) -> Values:
            inner.values.update(zip(op.states, carried, strict=True))
            return self._place(inner, writes, lambda: [self._value(x, inner) for x in op.updates])

        initial = [self._value(value, frame) for value in op.initial]
        with self.b.at(frame, op):
            return self._for(frame, op.axis, True, initial, step, op.reverse, bounds)

    def _walk_scan(self, op: ops.Scan, frame: Frame, writes: list[Write]) -> None:
        total = op.reduction()
        total.results, total.location = total.define(*op.total_types), op.location

        def step(inner: Frame, carried: Values) -> Values:
            operands = [self._value(x, inner) for x in op.operands]
            prefixes = self._combine(op, carried, self._in_one_tile(op, operands, inner), inner)
            inner.values.update(zip(op.results, prefixes, strict=True))
            self._place(inner, writes, lambda: ())
            return self._combine(op, carried, self._in_one_tile(total, operands, inner), inner)

        with self.b.at(frame, op):
            initial = self.b.identity(op.monoid, frame.tile(total.results[0]))
            self._for(frame, op.axis, False, initial, step, op.reverse)

    def _afresh(self, op: State | ops.Scan | ops.Take, frame: Frame) -> Values:
        """What no temporary can hold takes a loop of its own, for each position that needs it."""
        b, g, position = self.b, self.graph, self.graph.position(op.axis)
        own = self._value(op.index if isinstance(op, ops.Take) else position, frame)
        if isinstance(op, State):
            whole = g.recurrences[op]
            later = b.add(own, 1), self._extent(op.axis, frame)
            return self._recur(whole, frame, [], later if whole.reverse else (b.constant(0), own))
        kind = frame.tile(op.results[0])
        if isinstance(op, ops.Scan):
            tiles, total, comparison = op.tiles, op.reduction(), "le"
        else:
            dtype: DType = float64 if kind.dtype.is_float else int64
            wide = kind.dtype if kind.dtype.bits >= 32 else dtype
            tiles, comparison = (g.cast(op.tile, wide),), "eq"
            total = ops.Reduce("add", tiles, op.axis)
        monoid, backwards = total.monoid, getattr(op, "reverse", False)

        def step(inner: Frame, carried: Values) -> Values:
            name, pair = inner.axes[op.axis].tile or "", [self._value(position, inner), own]
            mask = b.apply(comparison, *(pair[::-1] if backwards else pair))
            like = Tile.of(kind.dtype, (*kind.axes, Axis(name)))
            parts = zip(tiles, monoid.identity, strict=True)
            kept = tuple(
                b.broadcast(b.select(mask, self._value(x, inner), y), like) for x, y in parts
            )
            captures = tuple(self._value(x, inner) for x in total.captures)
            part = ops.Reduce(total.combiner, kept, name, captures)
            return b.combine(monoid, carried, b.emit(part, *part.total_types), captures)

        totals = self._for(frame, op.axis, False, b.identity(monoid, kind), step)
        return [b.cast(x, result.dtype) for x, result in zip(totals, op.results, strict=True)]

    # Values

    def _home(self, value: Value, frame: Frame) -> Frame:
        axes = axes_of(value)
        while frame.parent and axes.isdisjoint(frame.axes):
            if frame.is_parallel and not self.graph.is_on_host(value, self._given):
                break
            frame = frame.parent
        return frame

    def _known(self, value: Value, frame: Frame) -> Value | None:
        if isinstance(value.type, Tensor):
            return self.tensor(value)
        return self._home(value, frame).values.get(value) if value.op else value

    def _value(self, wanted: Value, frame: Frame) -> Value:
        pending = [wanted]
        while not (found := self._known(wanted, frame)):
            value = pending[-1]
            op, stand_in = value.op, self._nest.stand_ins.get(value)
            if not op or self._known(value, frame):
                pending.pop()
                continue
            needed = [stand_in] if stand_in else [] if loop_axis(self.graph, op) else op.operands
            operands = [self._known(x, frame) for x in needed]
            if None in operands:
                pending += [x for x, y in zip(needed, operands, strict=True) if not y][::-1]
                continue
            home, given = self._home(value, frame), [*filter(None, operands)]
            with self.b.at(home, op):
                if stand_in:
                    home.values[value] = self.b.broadcast(given[0], home.tile(value))
                else:
                    home.values.update(zip(op.results, self._make(op, given, home), strict=False))
            home.values[value].hint = home.values[value].hint or value.hint
        return found

    def _make(self, op: Op, operands: Values, frame: Frame) -> Values:
        b = self.b
        if isinstance(op, Position):
            at = frame.find(op.axis)
            if at and not at.tile:
                return [at.counter]
            return [b.add(at.counter, b.iota(Axis(at.tile or ""))) if at else b.iota(Axis(op.axis))]
        if not loop_axis(self.graph, op):
            return self._in_one_tile(op, operands, frame)
        if isinstance(op, ops.Reduce | ops.Dot):
            self._reduce_with_others(op, frame)
            return ()
        if isinstance(op, Recurrence):
            return self._recur(op, frame, [])
        assert isinstance(op, State | ops.Scan | ops.Take)
        return self._afresh(op, frame)

    # Memory

    def _load(self, op: ops.Load, kind: Tile) -> Value:
        b, indices = self.b, [index.origin for index in op.indices]
        if not indices:
            value = b.value(ops.Load(op.tensor, ()), Tile(kind.dtype))
            return b.broadcast(b.select(op.mask, value, op.fill or 0) if op.mask else value, kind)
        tile = tile_of(kind.dtype, axes_of(*op.operands))
        if axes_of(*indices) != axes_of(*op.operands):
            indices[0] = b.broadcast(indices[0], tile)
        load = ops.Load(op.tensor, tuple(map(Index, indices)), op.mask, op.fill)
        return b.broadcast(b.value(load, tile), kind)

    def _write(self, write: Write, frame: Frame) -> None:
        b, value = self.b, None
        chain = sums_of(self.graph, self._nest, write) if write in self._nest.riders else []
        for op in (x.op for x in reversed(chain) if x.op):
            first, *rest = op.operands
            operands = [value or self._value(first, frame), *(self._value(x, frame) for x in rest)]
            (value,) = self._in_one_tile(op, operands, frame)
        value = value or self._value(write.value, frame)
        tensor, mask = self.tensor(write.tensor), write.mask and self._value(write.mask, frame)
        origins = [self._value(index, frame) for index in write.indices]
        indices, tile = tuple(map(Index, origins)), tile_of(tensor.dtype, axes_of(*origins))
        with self.b.at(frame, write):
            for axis in axes_of(mask) - axes_of(*origins) if mask else ():
                assert mask
                mask = b.equal(b.reduce("max", b.cast(mask, int32), axis), 1)
            value = b.broadcast(b.cast(narrowest(value), tensor.dtype), tile)
            if self._nest.walk and not all(isinstance(x.op, Position) for x in write.indices):
                self._check_inside(tensor, origins)
            if write.greatest:
                b.emit(ops.Atomic(tensor, indices, "max", value), tile)
            elif write.adds:
                old = b.value(load := ops.Load(tensor, indices), tile)
                total = b.value(ops.Apply("add", (old, value)), tile)
                b.emit(store := ops.Store(tensor, indices, total))
                self.updates[store] = load
            else:
                b.emit(ops.Store(tensor, indices, value, mask))

    def _check_inside(self, tensor: Value, indices: Values) -> None:
        """A ragged walk keeps its states in the rows of an output, and needs one for each step."""
        b = self.b
        assert isinstance(tensor.op, ops.Temporary)
        pairs = zip(indices, tensor.op.shape, strict=True)
        inside = b.all_of(x for i, size in pairs for x in (b.apply("le", 0, i), b.less(i, size)))
        assert inside
        text = "the gradient needs a row of the output for each step, and this loop runs past it"
        b.emit(check := ops.Report("error", text, (), b.apply("not", inside)))
        self.checks[tensor] = check
