"""The order of a kernel's reads and writes, and which values a gradient can reach."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from warploom.gradients.footprints import Footprints
from warploom.gradients.graph import Boundary, Graph, Position, Read, Recurrence, Write
from warploom.ir import Op, Tile, Value, ops

Access = Read | Write
_FLAT = ("floor", "round", "floordiv", "bitcast")


def indices_of(op: ops.Load | Write) -> tuple[Value, ...]:
    return op.indices if isinstance(op, Write) else tuple(index.origin for index in op.indices)


class Memory:
    """A snapshot of the forward kernel. `wanted` are the tensors whose gradients are asked for."""

    def __init__(self, graph: Graph, footprints: Footprints, wanted: Collection[Value]) -> None:
        self.graph, self.footprints, self.wanted = graph, footprints, wanted
        self.ops = [*graph.block.ops]
        self.accesses: defaultdict[Value, list[Access]] = defaultdict(list)
        self.repeats: dict[Op, Op] = {}
        """The outermost `Repeat` around each access that is in one."""
        within: list[Op] = []
        for op in self.ops:
            if isinstance(op, Boundary):
                within = [*within, op] if op.begins else within[:-1]
            elif isinstance(op, Read | Write):
                self.accesses[op.tensor].append(op)
                self.repeats |= dict.fromkeys([op] * bool(within), *within[:1])
        self.active: set[Value | Write] = set()
        """What changes with the wanted tensors."""
        while self._spread_activity():
            pass

    def _meeting(self, op: Access, others: list[Access]) -> Iterator[Access]:
        around = self.repeats.get(op)
        again = [x for x in self.accesses[op.tensor] if around and self.repeats.get(x) is around]
        meets = self.footprints.may_meet
        return (x for x in (*others, *again) if meets(indices_of(x), indices_of(op)))

    def before(self, op: Access) -> Iterator[Access]:
        """The accesses that may reach one of its elements earlier."""
        own = self.accesses[op.tensor]
        return self._meeting(op, own[: own.index(op)])

    def is_overwritten(self, op: Access) -> bool:
        own = self.accesses[op.tensor]
        return any(isinstance(x, Write) for x in self._meeting(op, own[own.index(op) + 1 :]))

    def outputs(self) -> Iterator[Write]:
        """The plain stores whose values are still in a parameter when the kernel ends."""
        for op in (op for op in self.ops if isinstance(op, Write)):
            is_plain = not (op.adds or op.mask or op in self.repeats)
            if is_plain and not (op.tensor.op or self.is_overwritten(op)):
                yield op

    def whole_outputs(self) -> Iterator[Write]:
        """Those that drop no position, and round no more than the inputs were rounded."""
        g = self.graph
        for op in self.outputs():
            spans = (g.spans[x.op.axis] if isinstance(x.op, Position) else None for x in op.indices)
            loads = (x for x in g.upstream([op.value]) if isinstance(x.op, ops.Load))
            bits = max((x.dtype.bits for x in loads if x.dtype.is_float), default=0)
            is_inside = [span and span.extent for span in spans] == [*g.shape(op.tensor)]
            if is_inside and op.tensor.dtype.bits >= max(bits, 16):
                yield op

    def finds_active(self, op: Access) -> bool:
        """Whether the elements that an access finds may change with the wanted tensors."""
        return op.tensor in self.wanted or any(x in self.active for x in self.before(op))

    def _spread_activity(self) -> bool:
        active, known = self.active, len(self.active)
        changing = {*self.wanted, *(x.tensor for x in active if isinstance(x, Write))}
        for op in self.ops:
            if isinstance(op, Write):
                active.update([op] * (op.value in active and op.tensor.dtype.is_float))
            elif isinstance(op, Recurrence):
                rows = zip(op.initial, op.updates, op.states, op.results, strict=True)
                active.update(x for row in rows if not active.isdisjoint(row[:2]) for x in row[2:])
            elif (
                self.finds_active(op) or op.fill in active
                if isinstance(op, Read)
                else getattr(op, "function", "") not in _FLAT
                and not isinstance(op, ops.Measure)
                and any(x in active or x in changing for x in op.operands)
            ):
                active.update(
                    x for x in op.results if isinstance(x.type, Tile) and x.dtype.is_float
                )
        return len(active) > known
