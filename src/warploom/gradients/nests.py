"""Chooses the loops of a backward kernel, so as to leave the fewest atomics and repeat the least.

Each write is parallel over its own axes, and walks those that it sums over. Then:

- A value that such a loop would compute again and again goes to a temporary first.
- Writes that are parallel over the same axes share a loop, and so what they compute.
- A sum whose terms another loop computes anyway *rides* in that loop, with atomics.

For attention that keeps `sum(out * grad_out)`, walks the queries for each tile of keys, and lets
the queries' gradient ride: FlashAttention's backward pass.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from warploom.gradients.graph import (
    Axes,
    Graph,
    Recurrence,
    Repeat,
    State,
    Write,
    axes_of,
    uncast,
)
from warploom.gradients.storage import Storage
from warploom.ir import Op, Value, ops

_COSTLY = ops.Reduce, ops.Dot, ops.Scan, ops.Sort, Recurrence


@dataclass(eq=False)
class Nest:
    """One parallel loop."""

    axes: list[str]
    writes: list[Write]
    own: set[Value] = field(default_factory=set)
    """What it computes although a temporary is to hold it."""
    walk: ops.Scan | Recurrence | None = None
    """The op whose value at each position it writes."""
    riders: dict[Write, Axes] = field(default_factory=dict)
    """The writes that add a part for each tile along some axes."""
    stand_ins: dict[Value, Value] = field(default_factory=dict)


class HostLoop(NamedTuple):
    repeat: Repeat
    steps: list[Nest | HostLoop]


def nests_in(steps: Iterable[Nest | HostLoop]) -> Iterator[Nest]:
    for step in steps:
        yield from [step] if isinstance(step, Nest) else nests_in(step.steps)


def reach(graph: Graph, nest: Nest, values: Iterable[Value] | None = None) -> Iterator[Value]:
    """All that a nest computes or loads, or all of it that some values need."""

    def step(value: Value) -> list[Value]:
        stand_in = nest.stand_ins.get(value)
        return [stand_in] if stand_in else graph.computed_from(value)

    roots = (x for write in nest.writes for x in graph.sources(write))
    return graph.upstream(roots if values is None else values, step)


def loop_axis(graph: Graph, op: Op | None) -> str | None:
    """The axis that an op needs a loop over."""
    kinds = ops.Reduce | ops.Dot | ops.Scan | ops.Take | Recurrence | State
    return op.axis if isinstance(op, kinds) and graph.spans[op.axis].kind != "whole" else None


class Planner:
    def __init__(self, graph: Graph, storage: Storage, rides: bool) -> None:
        self.graph, self.storage, self._rides = graph, storage, rides
        self._given: Axes = frozenset()
        self._kept: dict[Value, tuple[Value, list[Value]]] = {}
        self._loads: dict[Value, Value] = {}
        self._nests: list[Nest] = []

    def plan(self, steps: Iterable[list[Write] | Repeat]) -> list[Nest | HostLoop]:
        planned: list[Nest | HostLoop] = []
        for step in steps:
            if not isinstance(step, Repeat):
                planned += self._batch(step)
                continue
            outer = self._given, dict(self._kept), dict(self._loads)
            self._given |= {step.axis}
            planned.append(HostLoop(step, self.plan(step.steps)))
            self._given, self._kept, self._loads = outer
        return planned

    def _nest(self, writes: list[Write], walked: str | None = None) -> Nest:
        g, write = self.graph, writes[0]
        order = [axis for x in (*write.indices, write.value) for axis in g.ordered(axes_of(x))]
        axes = g.long(write.axes) - self._given - {walked}
        dots = _dots(g.upstream([write.value], g.obtained_from))
        batch = axes.intersection(*(axes_of(x) for dot in dots if dot.op for x in dot.op.operands))
        order = g.ordered(batch) * bool(dots) + order  # So that neighbours share operands in L2.
        self._nests.append(nest := Nest([x for x in dict.fromkeys(order) if x in axes], writes))
        return nest

    def _batch(self, writes: list[Write]) -> list[Nest]:
        self._nests = []
        last = [self._nest([write]) for write in writes]
        for nest in self._nests:  # It grows.
            self._keep_for(nest)
        for nest in self._nests:
            nest.stand_ins = self._stand_ins(nest)
        contents = {nest: set(reach(self.graph, nest)) for nest in self._nests}
        makers = {x.tensor: nest for nest in self._nests if nest not in last for x in nest.writes}

        @cache
        def earliest(nest: Nest) -> int:
            needed = {makers[x] for x in contents[nest] if x in makers} - {nest}
            return max((earliest(other) + 1 for other in needed), default=0)

        final = max(map(earliest, self._nests), default=0)
        levels = {nest: final if nest in last else earliest(nest) for nest in self._nests}
        hosts: list[Nest] = []
        for nest in self._nests:
            mates = (x for x in hosts if levels[x] == levels[nest] and {*x.axes} == {*nest.axes})
            if mate := next((x for x in mates if self._go_together(x, nest, contents)), None):
                _join(mate, nest, contents)
            else:
                hosts.append(nest)
        # Sums of dots along different axes would all need atomics in a loop that has all of those.
        summing = [x for x in hosts if x.axes and self._sums_dots(x)]
        first = summing if len(summing) > 1 else []
        hosts.sort(key=lambda x: (x not in first, -len(x.axes), -len(x.writes)))
        for nest in reversed([x for x in hosts if x in last]):
            least = max((levels[makers[x]] + 1 for x in contents[nest] if x in makers), default=0)
            others = [x for x in hosts if x is not nest and levels[x] >= least]
            others = [x for x in others if x not in last or hosts.index(x) < hosts.index(nest)]
            if self._ride(nest, others, contents):
                hosts.remove(nest)
        return sorted(hosts, key=levels.__getitem__)

    def _stand_ins(self, nest: Nest) -> dict[Value, Value]:
        return self.graph.stand_ins | {x: y for x, y in self._loads.items() if x not in nest.own}

    # Temporaries

    def _keep_for(self, nest: Nest) -> None:
        """Follow each value to the loop in which it would be computed."""
        g, nest.stand_ins = self.graph, self._stand_ins(nest)
        has_dots = any(isinstance(x.op, ops.Dot) for x in reach(g, nest))
        outermost: tuple[Axes, ...] = (g.long(nest.writes[0].axes) - self._given,)
        pending = [(x, outermost) for write in nest.writes for x in g.sources(write)]
        seen = set()
        while pending:
            value, loops = pending.pop()
            while len(loops) > 1 and loops[-1].isdisjoint(axes_of(value)):
                loops = loops[:-1]
            if (value, loops) in seen:
                continue
            seen.add((value, loops))
            if value not in nest.own and value not in nest.stand_ins:
                is_repeated = not frozenset().union(*loops) <= axes_of(value)
                self._consider(value, nest, is_repeated, has_dots and len(loops) > 1)
                nest.stand_ins |= {value: self._loads[value]} if value in self._loads else {}
            if value in nest.stand_ins:
                pending.append((nest.stand_ins[value], loops))
                continue
            axis = loop_axis(g, value.op)
            inner = (*loops, frozenset([axis])) if axis and {axis} not in loops[1:] else loops
            pending += [(x, inner) for x in g.computed_from(value)]

    def _consider(self, value: Value, nest: Nest, is_repeated: bool, beside_dots: bool) -> None:
        g, op = self.graph, value.op
        if value in self._loads or not op:
            return
        if isinstance(op, State | ops.Scan) and loop_axis(g, op):
            self._keep_walk(op)
        elif isinstance(op, ops.Take) and loop_axis(g, op):
            self._gather(op)
        elif is_repeated and not isinstance(op, ops.Broadcast):
            is_costly = any(isinstance(x.op, _COSTLY) for x in reach(g, nest, [value]))
            source = uncast(nest.stand_ins.get(uncast(value), value))
            is_arithmetic = source.dtype.is_float and isinstance(source.op, ops.Apply)
            if is_costly or (beside_dots and is_arithmetic and value.axes):
                self._keep(value)

    def _write_for(self, value: Value) -> Write | None:
        g = self.graph
        g.location = value.op.location if value.op else g.location
        if not (made := self.storage.temporary(value, self._given)):
            return None
        self._kept[value], self._loads[value] = (
            made,
            g.load(*made, axes=axes_of(value) & self._given),
        )
        return g.write(*made, value)

    def _keep(self, value: Value) -> None:
        if isinstance(value.op, State | ops.Scan) and loop_axis(self.graph, value.op):
            self._keep_walk(value.op)
        elif write := self._write_for(value):
            self._nest([write]).own.add(value)

    def _keep_walk(self, op: State | ops.Scan) -> None:
        g = self.graph
        if not (writes := [write for x in op.results if (write := self._write_for(x))]):
            return
        nest = self._nest(writes, op.axis)
        nest.walk, nest.own = g.recurrences[op] if isinstance(op, State) else op, {*op.results}
        # What follows from a state exists only within the walk.
        around = axes_of(*op.results) - {op.axis}

        def sources(value: Value) -> list[Value]:
            is_outer = isinstance(value.op, State) and value.op.axis in around
            return [] if is_outer else g.obtained_from(value)

        inside = {x: sources(x) for x in g.upstream(op.results, sources)}
        while more := {x for x, y in inside.items() if not nest.own.isdisjoint(y)} - nest.own:
            nest.own |= more

    def _gather(self, op: ops.Take) -> None:
        g = self.graph
        if op.tile not in self._kept:
            self._keep(op.tile)
        if op.tile not in self._kept:
            return
        (tensor, indices), position = self._kept[op.tile], g.position(op.axis)
        extent, start = g.spans[op.axis].extent, g.spans[op.axis].start
        moved = {position: op.index}
        mask = None
        if position not in indices and start:
            moved[g.add(start, position)] = g.add(start, op.index)
            mask = g.all_of([g.apply("le", 0, op.index), g.less(op.index, extent)])
        given = axes_of(op.result) & self._given
        self._loads[op.result] = g.load(tensor, [moved.get(x, x) for x in indices], mask, given)

    # Sharing a loop

    def _go_together(self, a: Nest, b: Nest, contents: dict[Nest, set[Value]]) -> bool:
        """Each dot has an accumulator, so only those that share another are worth one loop."""
        first, second = (_dots(contents[nest]) for nest in (a, b))
        return not (a.walk or b.walk) and (bool(first & second) or not (first or second))

    def _sums_dots(self, nest: Nest) -> bool:
        return any(_dots(sums_of(self.graph, nest, write)) for write in nest.writes)

    def _summed(self, chain: Iterable[Value]) -> Axes:
        return frozenset(filter(None, (loop_axis(self.graph, value.op) for value in chain)))

    def _ride(self, nest: Nest, hosts: list[Nest], contents: dict[Nest, set[Value]]) -> bool:
        """Move a nest's writes into the first host that has their terms."""
        g = self.graph
        axes, *others = {self._summed(sums_of(g, nest, write)) for write in nest.writes}
        if others or nest.riders or axes.intersection(nest.axes) or (axes and not self._rides):
            return False
        domain, has_dots = axes.union(nest.axes), self._sums_dots(nest)
        for host in (x for x in hosts if not x.walk and domain.issuperset(x.axes)):
            shared = [x for x in contents[nest] & contents[host] if domain <= axes_of(x)]
            has_loads = any(isinstance(x.op, ops.Load) for x in shared)
            is_light = bool(axes) and not has_dots and not self._sums_dots(host)
            if _dots(shared) or (has_loads and is_light):
                nest.riders |= dict.fromkeys(nest.writes, axes) if axes else {}
                _join(host, nest, contents)
                return True
        if not has_dots and any(axes_of(span.extent) & axes for span in g.spans.values()):
            # Or one block would walk a whole grid.
            nest.axes, nest.riders = g.ordered(domain), dict.fromkeys(nest.writes, axes)
        return False


def sums_of(graph: Graph, nest: Nest, write: Write) -> list[Value]:
    """The steps back from a write's value, as far as they are linear in sums that need loops."""
    chain, value = list[Value](), write.value
    while write.adds and (op := value.op) and value not in nest.stand_ins:
        is_sum = isinstance(op, ops.Dot) or (isinstance(op, ops.Reduce) and op.kind == "add")
        is_scaling = isinstance(op, ops.Broadcast) or getattr(op, "function", "") == "mul"
        if not (is_scaling or (is_sum and loop_axis(graph, op))):
            break
        chain.append(value)
        if isinstance(op, ops.Dot):
            break
        value = op.operands[0]
    while chain and not loop_axis(graph, chain[-1].op):
        chain.pop()
    return chain


def _dots(values: Iterable[Value]) -> set[Value]:
    return {value for value in values if isinstance(value.op, ops.Dot)}


def _join(host: Nest, nest: Nest, contents: dict[Nest, set[Value]]) -> None:
    host.writes += nest.writes
    host.own |= nest.own
    host.riders |= nest.riders
    host.stand_ins = {x: y for x, y in host.stand_ins.items() if x not in nest.own}
    contents[host] |= contents[nest]
