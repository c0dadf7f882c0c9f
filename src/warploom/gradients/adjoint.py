"""The reverse sweep: from the gradients of a kernel's outputs to writes of those of its inputs.

A load becomes a sum into the gradient of its tensor, and a store becomes a load from there. The
result is a graph still. Which loops compute it, and in what order, is for `nests.py` to say.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from warploom.errors import KernelError
from warploom.gradients.collectives import through_combiner, through_extreme, through_take
from warploom.gradients.derivatives import CLAMPING, pull
from warploom.gradients.flatten import Flattened, cannot_differentiate
from warploom.gradients.graph import (
    Boundary,
    Opaque,
    Position,
    Read,
    Recurrence,
    Repeat,
    State,
    Write,
    axes_of,
    tile_of,
)
from warploom.gradients.linear import Linear, is_zero, wide
from warploom.gradients.memory import Memory, indices_of
from warploom.gradients.storage import Storage
from warploom.ir import Op, Value, constant_of, ops
from warploom.ir.dtypes import int64


class Sweep:
    """`given` has the gradients of outputs, and `wanted` the tensors that receive the others."""

    def __init__(
        self,
        flat: Flattened,
        memory: Memory,
        storage: Storage,
        shifts: Collection[Value],
        given: Mapping[Value, Value],
        wanted: Mapping[Value, Value],
    ) -> None:
        self.flat, self.graph, self.memory, self.storage = flat, flat.graph, memory, storage
        self.lin, self.shifts = Linear(flat.graph, flat.branches), shifts
        self.adjoints: dict[Value, Value] = {}
        self.refusals: list[KernelError] = []
        self.root = Repeat("", False, flat.program.location)
        self._open, self._pending = [self.root], [list[Write]()]
        self._carried: dict[Op, dict[int, Value]] = {}
        """The adjoints of the updates of each recurrence that the sweep is within."""
        self.buffers = {x: y for x, y in wanted.items() if x not in memory.accesses}
        self.empty = [*self.buffers.values()]
        """The tensors that only collect sums, from zero."""
        for tensor in memory.accesses:
            self._open_buffer(tensor, given.get(tensor))
        for op in reversed(memory.ops):
            self.graph.location = op.location
            self._visit(op)
        assert not self.adjoints, "an adjoint came after its value's turn"
        self._flush()
        for tensor in filter(memory.accesses.__contains__, wanted):
            self._copy(tensor, self.buffers[tensor], wanted[tensor])

    # The gradients of tensors

    def _open_buffer(self, tensor: Value, given: Value | None) -> None:
        """An output's gradient is read where it is, unless the sweep would change it."""
        g, memory, accesses = self.graph, self.memory, self.memory.accesses[tensor]
        is_read = any(isinstance(x, Read) and x.result in memory.active for x in accesses)
        changes = is_read or tensor in memory.wanted or any(map(self._clears, accesses))
        if not changes or not (given or is_read or tensor in memory.wanted):
            self.buffers |= {tensor: given} if given else {}
            return
        buffer = g.temporary(f"grad_{tensor.hint}", wide(tensor.dtype), g.shape(tensor), not given)
        self.buffers[tensor] = buffer
        if given:
            self._copy(tensor, given, buffer)

    def _copy(self, like: Value, source: Value, target: Value) -> None:
        g, indices = self.graph, self.graph.everywhere(like)
        self._open[-1].steps.append([g.write(target, indices, g.load(source, indices))])

    def _changes_gradient(self, op: Read | Write) -> bool:
        return op.result in self.memory.active if isinstance(op, Read) else self._clears(op)

    def _clears(self, op: Op) -> bool:
        return isinstance(op, Write) and not op.adds and self.memory.finds_active(op)

    def _flush(self, tensor: Value | None = None) -> None:
        """Carry out the sums into one tensor, or all. The later the rest run, the more can fuse."""
        pending = self._pending[-1]
        if due := [x for x in pending if tensor in (None, x.tensor)]:
            self._open[-1].steps.append(self._merged(due))
            pending[:] = [x for x in pending if x not in due]

    def _merged(self, writes: list[Write]) -> list[Write]:
        """Sums into the same elements become one, and take in a gather from their rows."""
        g, lin, found = self.graph, self.lin, list[Write]()
        for write in sorted(writes, key=lambda x: -len(x.axes)):
            g.location = write.location
            for host in (x for x in found if x.tensor is write.tensor):
                if value := self._along(write, host):
                    host.value = g.spread(lin.plus(host.value, value), host.axes)
                    break
            else:
                found.append(write)
        return found

    def _along(self, write: Write, host: Write) -> Value | None:
        """What a write adds at the positions of another, if those have all that it reaches."""
        g = self.graph
        pairs = [
            (i, x, y) for i, (x, y) in enumerate(zip(write.indices, host.indices, strict=True))
        ]
        match [(i, x, y) for i, x, y in pairs if x is not y]:
            case [] if write.axes == host.axes:
                return write.value
            case [(number, index, Value(op=Position(axis)) as position)]:
                covers = g.spans[axis].extent is g.size(host.tensor, number)
                if covers and write.axes == host.axes - {axis}:
                    return self.lin.where(g.equal(position, index), write.value)
        return None

    def _given_axes(self) -> frozenset[str]:
        return frozenset(repeat.axis for repeat in self._open[1:])

    def _through_write(self, op: Write) -> None:
        g, memory, buffer = self.graph, self.memory, self.buffers.get(op.tensor)
        if not buffer:
            return
        self._flush(buffer)
        if op in memory.active:
            adjoint = g.load(buffer, op.indices, op.mask, self._given_axes())
            adjoint = g.cast(adjoint, wide(op.value.dtype))
            if any(map(self._changes_gradient, (op, *memory.before(op)))):
                adjoint = self._snapshot(adjoint, op)
            self._add(op.value, self.lin.total(adjoint, op.axes, axes_of(op.value)))
        if self._clears(op):
            zero = g.spread(g.constant(0, buffer.dtype), op.axes)
            self._open[-1].steps.append([g.write(buffer, op.indices, zero, op.mask)])

    def _snapshot(self, value: Value, op: Write) -> Value:
        """A copy of what is read now from a gradient that later steps change."""
        g, given = self.graph, self._given_axes()
        if not (made := self.storage.temporary(value, given)):
            raise cannot_differentiate("a ragged store that replaces what the kernel used", op)
        self._open[-1].steps.append([g.write(*made, value)])
        return g.load(*made, axes=axes_of(value))

    def _through_load(self, op: ops.Load, adjoint: Value) -> None:
        g, lin, indices, axes = self.graph, self.lin, indices_of(op), axes_of(op.result)
        if op.fill in self.memory.active:
            sizes = (g.size(op.tensor, i) for i in range(len(indices)))
            ends = (
                (g.apply("le", 0, x), g.less(x, n)) for x, n in zip(indices, sizes, strict=True)
            )
            is_read = g.all_of([op.mask, *(x for pair in ends for x in pair)])
            if op.fill and is_read:
                filled = lin.where(is_read, adjoint, holds=False)
                self._add(op.fill, lin.total(filled, axes, axes_of(op.fill)))
        if (
            self.memory.finds_active(op)
            if isinstance(op, Read)
            else op.tensor in self.memory.wanted
        ):
            kept = axes_of(*indices) | self._given_axes()
            value = lin.total(lin.where(op.mask, adjoint) if op.mask else adjoint, axes, kept)
            write = g.write(self.buffers[op.tensor], indices, g.spread(value, kept), adds=True)
            self._pending[-1].append(write)

    def _scatter(self, adjoint: Value, tile: Value, axis: str, index: Value) -> Value | None:
        g, given = self.graph, self._given_axes()
        like = Value(tile.tile.astype(adjoint.dtype), f"grad_{tile.hint}")
        if self._carried or given or not (made := self.storage.temporary(like, zeroed=True)):
            return None
        tensor, indices = made
        moved = [index if x is g.position(axis) else x for x in indices]
        self._open[-1].steps.append([g.write(tensor, moved, adjoint, adds=True)])
        return g.load(tensor, indices, axes=axes_of(tile))

    # The adjoints of values

    def _add(self, value: Value, part: Value | None) -> None:
        if part and not is_zero(part) and value in self.memory.active and value not in self.shifts:
            part, known = self.lin.cast(part, value.dtype), self.adjoints.get(value)
            self.adjoints[value] = total = self.lin.plus(known, part) if known else part
            total.hint = total.hint or (value.hint and f"grad_{value.hint}")

    def _add_all(self, values: Iterable[Value], parts: Iterable[Value | None]) -> None:
        for value, part in zip(values, parts, strict=True):
            self._add(value, part)

    def _visit(self, op: Op) -> None:
        adjoints = [self.adjoints.pop(result, None) for result in op.results]
        match op:
            case Write():
                self._through_write(op)
            case Boundary():
                self._cross(op)
            case Recurrence():
                self._enter(op, adjoints)
            case State():
                self._leave(op, adjoints)
            case _ if any(adjoints):
                self._through(op, adjoints)

    def _through(self, op: Op, adjoints: Sequence[Value | None]) -> None:
        g, lin, adjoint = self.graph, self.lin, next(filter(None, adjoints))
        match op:
            case ops.Apply(function, arguments):
                operands = [self._folded(x) for x in arguments]
                if op.location in self.flat.clamps:
                    function = CLAMPING.get(function, function)
                if function == "mul" and arguments[0] is arguments[1]:
                    arguments, adjoint = arguments[:1], lin.times(adjoint, 2.0)
                for place, value in enumerate(arguments):
                    if value in self.memory.active and value not in self.shifts:
                        self._add(value, pull(lin, function, place, adjoint, operands, op.result))
            case ops.Broadcast(tile):
                self._add(tile, lin.total(adjoint, axes_of(op.result), axes_of(tile)))
            case ops.Load():
                self._through_load(op, adjoint)
            case ops.Dot(a, b):
                for own, other in (b, a), (a, b):
                    if own in self.memory.active:
                        self._add(own, lin.through_dot(adjoint, op, own, other))
            case ops.Reduce() if op.kind:
                self._add(
                    op.tile, adjoint if op.kind == "add" else through_extreme(lin, op, adjoint)
                )
            case ops.Reduce() | ops.Scan():
                self._add_all((*op.tiles, *op.captures), through_combiner(lin, op, adjoints))
            case ops.Take() | ops.Sort():
                index = op.index if isinstance(op, ops.Take) else g.cast(op.results[1], int64)
                self._add(
                    op.tile, through_take(lin, adjoint, op.tile, op.axis, index, self._scatter)
                )
            case _:
                assert isinstance(op, Opaque)
                self.refusals.append(cannot_differentiate(op.what, op))

    def _folded(self, value: Value) -> Value:
        stand_in = self.graph.stand_ins.get(value, value)
        return value if constant_of(stand_in) is None else stand_in

    # Order

    def _cross(self, op: Boundary) -> None:
        if op.begins:
            self._flush()
            del self._open[-1], self._pending[-1]
            return
        self._flush()
        self._open[-1].steps.append(repeat := Repeat(op.axis, not op.reverse, op.location))
        self._open.append(repeat)
        self._pending.append([])

    def _enter(self, op: Recurrence, adjoints: Sequence[Value | None]) -> None:
        """The adjoints of a recurrence's updates are the states of one that runs backwards."""
        places = [i for i, state in enumerate(op.states) if state in self.memory.active]
        if not places:
            return
        g, kinds = self.graph, (op.states[i].tile.astype(wide(op.states[i].dtype)) for i in places)
        states = dict(zip(places, g.emit(State(op.axis), *kinds), strict=True))
        self._carried[op] = states
        for place, state in states.items():
            self._add(op.updates[place], state)
            if adjoint := adjoints[place]:
                self.adjoints[state] = adjoint

    def _leave(self, state: State, adjoints: Sequence[Value | None]) -> None:
        g, op = self.graph, self.graph.recurrences[state]
        if not (states := self._carried.pop(op, None)):
            return
        initial, updates = [], []
        for place, own in states.items():
            zero, axes = g.constant(0, own.dtype), axes_of(own)
            initial.append(g.spread(self.adjoints.pop(own, zero), axes - {op.axis}))
            updates.append(g.spread(adjoints[place] or zero, axes))
        back = Recurrence(
            op.axis, tuple(initial), (*states.values(),), tuple(updates), not op.reverse
        )
        results = g.emit(back, *(tile_of(x.dtype, axes_of(x)) for x in initial))
        assert back.states[0].op
        g.recurrences[back.states[0].op] = back
        self._add_all((op.initial[place] for place in states), results)
