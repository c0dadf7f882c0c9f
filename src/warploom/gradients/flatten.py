"""Turns a traced kernel into a `Graph`, and remembers where in the kernel each value came from."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from warploom.errors import KernelError, Location
from warploom.gradients.graph import (
    Axes,
    Boundary,
    Graph,
    Opaque,
    Read,
    Recurrence,
    Span,
    State,
    Write,
    axes_of,
    tile_of,
)
from warploom.gradients.loops import Loops
from warploom.gradients.spellings import dot, quotient
from warploom.ir import Block, Index, Op, Program, Tile, Value, constant_of, ops
from warploom.ir.builder import narrowest
from warploom.ir.rewrite import captures, inputs, written_tensors
from warploom.passes.analysis.value_ranges import ValueRanges


class Counter(NamedTuple):
    """One dimension of a loop of the traced kernel."""

    axis: str
    loop: ops.For | ops.Parallel
    value: Value
    start: Value
    stop: Value
    step: Value
    is_tiled: bool


class Origin(NamedTuple):
    """A value of the traced kernel that no tiling changes, and the loops around it."""

    value: Value
    counters: tuple[Counter, ...]


class Flattened:
    def __init__(self, program: Program, clamps: Collection[Location]) -> None:
        self.program, self.graph, self.clamps = program, Graph(ValueRanges(program)), clamps
        self.origins: dict[Value, Origin] = {}
        """For each read, sort and opaque result."""
        self.totals: dict[Value, Origin | None] = {}
        """For the results of loops and reductions, unless several places compute one."""
        self.branches: set[Value] = set()
        """The conditions of branches, which the graph takes both sides of."""
        self.hidden: set[Value] = set()
        """Tensors that only the graph has, through which values enter and leave a `Repeat`."""
        self._loops, self._written = Loops(program), written_tensors(program.body)
        self._known: dict[Value, Value] = {}
        self._counters: tuple[Counter, ...] = ()
        self._repeated: Axes = frozenset()
        self._condition: Value | None = None
        for op in program.body.find(ops.Whole):
            if not op.stop:
                self._declare(op, self.graph.constant(op.extent))
        self._block(program.body)

    def _of(self, value: Value) -> Value:
        return self._known.get(value, value)

    def _all(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(map(self._of, values))

    def _declare(self, op: ops.Whole, extent: Value) -> None:
        is_long, zero = op.axis in self._loops.long_wholes, self.graph.constant(0)
        self.graph.spans[op.axis] = Span("tiled" if is_long else "whole", extent, zero)

    def _block(self, block: Block, arguments: Sequence[Value] = ()) -> tuple[Value, ...]:
        self._known.update(zip(block.arguments, arguments, strict=False))
        for op in block.ops:
            self.graph.location = op.location
            if op not in self._loops.idle:
                for result, value in zip(op.results, self._op(op), strict=False):
                    self._known[result], value.hint = value, value.hint or result.hint
                    self._note(op, result, value)
        return self._all(block.yields)

    def _note(self, op: Op, result: Value, value: Value) -> None:
        origin = Origin(result, self._counters)
        if isinstance(value.op, Read | Opaque | ops.Sort):
            self.origins.setdefault(value, origin)
        is_total = isinstance(op, ops.For) or (
            isinstance(op, ops.Reduce) and op.axis in self._loops.wholes
        )
        # In another loop, it may hold what the earlier steps came to, or never be reached.
        in_a_loop = any(isinstance(x.loop, ops.For) for x in self._counters)
        if is_total and not in_a_loop and not self._condition:
            self.totals[value] = None if value in self.totals else origin

    def _op(self, op: Op) -> Sequence[Value]:
        g = self.graph
        match op:
            case ops.Parallel():
                return self._parallel(op)
            case ops.For():
                return self._serial(op) if op.axis else self._range(op)
            case ops.If():
                return self._branch(op)
            case ops.While():
                if any(written_tensors(block) for block in op.blocks):
                    raise cannot_differentiate("a while loop that writes", op)
                return self._opaque("a while loop", op, self._all(inputs(op)))
            case ops.Load():
                return [self._load(op)]
            case ops.Store() | ops.Atomic():
                return self._write(op)
            case ops.Whole() if op.stop:
                self._declare(op, self._of(op.stop))
            case ops.Constant(number):
                return [g.constant(number, op.result.dtype)]
            case ops.Size(tensor, dimension):
                return [g.size(tensor, dimension)]
            case ops.Temporary(shape):
                g.shapes[op.result] = self._all(shape)
            case ops.Iota():
                return [g.cast(g.position(op.result.axes[0].name), op.result.dtype)]
            case ops.Apply("div" | "fastdiv", arguments):
                return [quotient(g, *self._all(arguments))]
            case ops.Apply(function, arguments):
                return [g.apply(function, *self._all(arguments), dtype=op.result.dtype)]
            case ops.Broadcast(tile):
                return [g.spread(self._of(tile), g.closed(axes_of(op.result)))]
            case ops.InlinePtx():
                return [self._of(op.meaning)]
            case ops.Dot():
                product = dot(g, self._of(op.a), self._of(op.b), op)
                return [g.add(self._of(op.accumulator), product) if op.accumulator else product]
            case ops.Reduce() | ops.Scan() | ops.Take() | ops.Sort():
                return self._along_an_axis(op)
        return ()

    def _along_an_axis(self, op: ops.Reduce | ops.Scan | ops.Take | ops.Sort) -> Sequence[Value]:
        g, twin = self.graph, copy.copy(op)
        twin.map_operands(self._of)
        if isinstance(twin, ops.Take):
            kept = axes_of(twin.tile) - {op.axis} | axes_of(twin.index)
            return g.emit(twin, tile_of(op.result.dtype, kept))
        axes = axes_of(*twin.operands)
        if isinstance(twin, ops.Sort):
            twin.tile = g.spread(twin.tile, axes)
            axes = axes - {op.axis} | {twin.places}
        else:
            twin.tiles = tuple(g.spread(tile, axes) for tile in twin.tiles)
            axes = axes - {op.axis} if isinstance(op, ops.Reduce) else axes
        return g.emit(twin, *(tile_of(result.dtype, axes) for result in op.results))

    def _opaque(self, what: str, op: Op, sources: Sequence[Value]) -> Sequence[Value]:
        axes = self._scalar_axes()
        tiles = (tile_of(x.dtype, self.graph.closed(axes_of(x) | axes)) for x in op.results)
        return self.graph.emit(Opaque(what, tuple(sources)), *tiles)

    def _scalar_axes(self) -> Axes:
        return frozenset(x.axis for x in self._counters if not x.is_tiled)

    # Memory

    def _indices(self, op: ops.Access) -> list[Value]:
        g, found = self.graph, []
        for origin, steps in op.indices:
            index = self._of(origin)
            for axis, step in steps:
                index = g.add(index, g.mul(g.position(axis), step))
            found.append(index)
        return found

    def _mask(self, op: ops.Load | ops.Store | ops.Atomic) -> Value | None:
        return self.graph.all_of([op.mask and self._of(op.mask), self._condition])

    def _load(self, op: ops.Load) -> Value:
        g, indices, mask = self.graph, self._indices(op), self._mask(op)
        fill = op.fill and self._of(op.fill)
        axes = axes_of(*indices, *filter(None, (mask, fill))) | self._repeated
        kind = Read if op.tensor in self._written else ops.Load
        load = kind(op.tensor, tuple(map(Index, indices)), mask, fill)
        return g.value(load, tile_of(op.tensor.dtype, axes))

    def _write(self, op: ops.Store | ops.Atomic) -> Sequence[Value]:
        g, indices, masks = self.graph, self._indices(op), [self._mask(op)]
        function = op.function if isinstance(op, ops.Atomic) else "store"
        if function == "load":
            return self._opaque("the result of an atomic", op, [op.tensor])
        assert op.value
        value, adds = self._of(op.value), function == "add"
        if added := self._loops.additions.get(op):
            value, adds = self._of(added.value), True
            value = g.apply("neg", value) if added.negated else value
        elif function not in ("store", "add", "exchange"):
            value = g.value(Opaque(f"wl.atomic_{function}", (value,)), value.type)
        axes = axes_of(*indices, value) | self._repeated | (self._scalar_axes() if adds else set())
        for counter in self._counters:
            if counter.axis not in axes:  # An empty loop writes nothing.
                masks.append(g.less(0, g.spans[counter.axis].extent))
        g.emit(Write(op.tensor, tuple(indices), g.spread(value, axes), g.all_of(masks), adds))
        return self._opaque("the result of an atomic", op, [op.tensor]) if op.results else ()

    # Loops and branches

    @contextmanager
    def _inside(self, loop: ops.For | ops.Parallel) -> Iterator[list[Value]]:
        """Declare a loop's axes, and give the values of its counters."""
        g, outer, values = self.graph, self._counters, []
        rows = (
            zip(loop.axes, loop.body.arguments, loop.starts, loop.stops, loop.steps, strict=True)
            if isinstance(loop, ops.Parallel)
            else [(loop.axis, loop.counter, loop.start, loop.stop, loop.step)]
        )
        for axis, counter, first, last, stride in rows:
            start, stop, step = self._all((first, last, stride))
            extent = narrowest(g.sub(stop, start))
            extent = extent if axis else g.ceildiv(extent, step)
            if self._condition and not g.is_on_host(extent):
                extent = g.select(self._condition, extent, 0)
            if axis:
                name, g.spans[axis], self._known[stride] = (
                    axis,
                    Span("tiled", extent, start),
                    extent,
                )
                values.append(start)
            else:
                span = Span("scalar", extent, start if constant_of(step) == 1 else None)
                name = g.new_axis(counter.hint or "i", span)
                values.append(g.add(start, g.mul(g.position(name), step)))
            self._counters += (Counter(name, loop, counter, first, last, stride, bool(axis)),)
        yield values
        self._counters, g.location = outer, loop.location

    def _parallel(self, loop: ops.Parallel) -> Sequence[Value]:
        if loop.every_block:
            raise cannot_differentiate("a work queue", loop)
        with self._inside(loop) as counters:
            return self._block(loop.body, counters)

    def _serial(self, loop: ops.For) -> Sequence[Value]:
        with self._inside(loop) as counters:
            return self._block(loop.body, (*counters, *self._all(loop.initial)))

    def _range(self, loop: ops.For) -> Sequence[Value]:
        with self._inside(loop) as (counter,):
            axis = self._counters[-1].axis
            if self._loops.meets_in_memory(loop):
                return self._repeat(loop, counter, axis)
            return self._recur(loop, counter, axis)

    def _recur(self, loop: ops.For, counter: Value, axis: str) -> Sequence[Value]:
        """What only gathers terms becomes a sum. The rest is a recurrence for each set of axes."""
        g, sums = self.graph, self._loops.sums(loop)
        axes = [g.closed(axes_of(x) | self._scalar_axes()) for x in loop.carried]
        initial = [
            g.spread(x, y - {axis}) for x, y in zip(self._all(loop.initial), axes, strict=True)
        ]
        carried = [g.constant(0, x.dtype) for x in loop.carried]
        groups: dict[Axes, list[int]] = {}
        for place in (place for place in range(len(carried)) if place not in sums):
            groups.setdefault(g.long(axes[place]), []).append(place)
        for places in groups.values():
            states = g.emit(State(axis), *(tile_of(carried[i].dtype, axes[i]) for i in places))
            for place, state in zip(places, states, strict=True):
                carried[place], state.hint = state, loop.carried[place].hint
        updates = [*map(g.spread, self._block(loop.body, (counter, *carried)), axes)]
        g.location = loop.location
        results = {i: g.add(initial[i], g.reduce("add", updates[i], axis)) for i in sums}
        for places in groups.values():
            first, states, then = (tuple(x[i] for i in places) for x in (initial, carried, updates))
            op = Recurrence(axis, first, states, then, loop.reverse)
            results |= zip(places, g.emit(op, *(x.type for x in first)), strict=True)
            assert states[0].op
            g.recurrences[states[0].op] = op
        return [results[place] for place in range(len(carried))]

    def _repeat(self, loop: ops.For, counter: Value, axis: str) -> Sequence[Value]:
        """All that the steps use and carry passes through memory, as their gradients will."""
        g, outer, known = self.graph, self._repeated, dict(self._known)
        if not g.is_on_host(g.spans[axis].extent, outer):
            raise cannot_differentiate(
                "a loop of a loaded length whose steps pass values through memory",
                loop,
                "carry the values in variables",
            )
        used = [x for x in captures(loop.body) if _is_float_tile(x)]
        used = [x for x in used if not g.is_on_host(self._of(x), outer)]
        around = self._scalar_axes() - {axis}
        cells = [self._cell(x, g.closed(axes_of(x) | around)) for x in (*loop.initial, *used)]
        own, shared = cells[: len(loop.initial)], cells[len(loop.initial) :]
        g.emit(Boundary(axis, loop.reverse, begins=True))
        self._repeated |= {axis}
        for value, cell in zip(used, shared, strict=True):
            read = self._read_cell(cell)
            g.stand_ins[read], self._known[value] = g.spread(self._of(value), axes_of(read)), read
        carried = [*map(self._read_cell, own)]
        for read, argument in zip(carried, loop.carried, strict=True):
            self.origins[read] = Origin(argument, self._counters)
        for cell, value in zip(own, self._block(loop.body, (counter, *carried)), strict=True):
            g.emit(Write(cell.tensor, cell.indices, g.spread(value, cell.axes | self._repeated)))
        self._repeated, self._known = outer, known
        g.emit(Boundary(axis, loop.reverse, begins=False))
        return [*map(self._read_cell, own)]

    def _cell(self, value: Value, axes: Axes) -> Write:
        g, own = self.graph, self.graph.ordered(axes - self._repeated)
        extents = [g.spans[axis].extent for axis in own]
        if not all(map(g.is_on_host, extents)):
            where = value.op or g.block.ops[-1]
            raise cannot_differentiate("a ragged tile in a loop that recurs through memory", where)
        tensor = g.temporary(
            value.hint, value.dtype, [g.apply("max", x, 0) for x in extents], False
        )
        self.hidden.add(tensor)
        indices = tuple(map(g.position, own))
        g.emit(write := Write(tensor, indices, g.spread(self._of(value), axes | self._repeated)))
        return write

    def _read_cell(self, cell: Write) -> Value:
        tile = tile_of(cell.tensor.dtype, cell.axes | self._repeated)
        return self.graph.value(Read(cell.tensor, tuple(map(Index, cell.indices))), tile)

    def _branch(self, op: ops.If) -> Sequence[Value]:
        """Each side sees 0 where it is not taken, which keeps its NaNs out of the gradients."""
        g, outer, known, sides = self.graph, self._condition, self._known, []
        condition = self._of(op.condition)
        for taken, block in (condition, op.then), (g.apply("not", condition), op.otherwise):
            self._condition, self._known = g.all_of([outer, taken]), dict(known)
            self.branches.update(filter(None, (narrowest(taken), self._condition)))
            for value in filter(_is_float_tile, captures(block)):
                if not g.is_on_host(self._of(value)):
                    self._known[value] = g.select(taken, self._of(value), 0.0)
            sides.append(self._block(block))
        self._condition, self._known, g.location = outer, known, op.location
        return [g.select(condition, a, b) for a, b in zip(*sides, strict=True)]


def _is_float_tile(value: Value) -> bool:
    return isinstance(value.type, Tile) and value.dtype.is_float


def cannot_differentiate(what: str, op: Op, hint: str = "") -> KernelError:
    hint = hint or "write a backward kernel, and give it to custom_op"
    return KernelError(f"{what} cannot be differentiated", op.location, hint)
