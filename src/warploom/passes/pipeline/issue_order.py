"""Orders a loop's body so that the tensor cores have work while the threads compute.

    %s = dot(%k, %q)                    %s = dot(%k, %q); %dp = dot(%v, %do)
    %p = exp(%s)                        %p = exp(%s)
    %dv = dot(%p, %do, %dv)      →      %dv = dot(%p, %do, %dv)
    %dp = dot(%v, %do)                  %ds = mul(%p, %dp)
    %ds = mul(%p, %dp)

Dots finish in the order that they start. So one whose result is needed starts as soon as its
operands are there. A *background* dot, for which nothing waits soon, is held back to follow one of
those, unless the tensor cores would run out of work first. What depends on it goes last. All else
keeps its order.

Where the registers are too few for that, `%dv` waits until nothing else needs `%p`. Where there are
some to spare, reads from shared memory start early.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from warploom.ir import Block, Op, Value, constant_of, ops
from warploom.ir.dtypes import bool_, int64
from warploom.ir.rewrite import captures, inputs
from warploom.passes.pipeline.dependence_graph import DependenceGraph


def unread_dots(graph: DependenceGraph) -> list[ops.Dot]:
    """The dots whose results are only carried on, or added to by other such dots."""
    found: list[ops.Dot] = []
    for dot in reversed([op for op in graph.ops if isinstance(op, ops.Dot)]):
        readers = [op for op in graph.ops if dot.result in graph.inputs[op]]
        if all(any(op is x and dot.result is x.accumulator for x in found) for op in readers):
            found.append(dot)
    return found[::-1]


def issue_order(graph: DependenceGraph, background: list[ops.Dot], registers: int) -> list[Op]:
    """`registers` are those that a thread has for tiles."""

    def peak(order: list[Op]) -> int:
        return peak_registers(replace(graph.body, ops=order))

    order = _ListScheduler(graph, background).run()
    if peak(order) > registers:
        thrifty = _ListScheduler(graph, background)
        thrifty.postpone_operands()
        order = min(order, thrifty.run(), key=peak)
    for read in [op for op in order if isinstance(op, ops.Read)]:
        earlier = _read_early(graph, order, read)
        order = earlier if peak(earlier) <= registers else order
    return order


def _read_early(graph: DependenceGraph, order: list[Op], read: ops.Read) -> list[Op]:
    """An order in which a read starts before the first dot that it can.

    Dots keep shared memory busy, so a read that follows them takes many times as long. But where
    all of a loop's dots start together, the threads have that time to spare, and it follows them.
    """
    moved = [op for op in graph.before[read] if isinstance(op, ops.Slot)] + [read]
    needed = {x for op in moved for x in graph.before[op]}.difference(moved)
    first = max((order.index(op) + 1 for op in needed), default=0)
    dots = [place for place, op in enumerate(order) if isinstance(op, ops.Dot)]
    if not (passed := [place for place in dots if first <= place < order.index(read)]):
        return order
    place = passed[-1] + 1 if dots[-1] - dots[0] < len(dots) else passed[0]
    return [*dict.fromkeys(order[:place] + moved + order[place:])]


def _holds_data(value: Value) -> bool:
    """Masks and positions take few registers for long, as they are made where they are needed."""
    return bool(value.axes) and value.dtype not in (bool_, int64) and constant_of(value) is None


def peak_registers(body: Block) -> int:
    """The most registers that tiles take just after a dot starts, when none can be reused."""
    last_use = {value: place for place, op in enumerate(body.ops) for value in inputs(op)}
    last_use |= dict.fromkeys([*captures(body), *body.yields], len(body.ops))
    dots = [(place, op) for place, op in enumerate(body.ops) if isinstance(op, ops.Dot)]
    for place, dot in dots:
        # An operand in registers is in use until this dot, or a later one, is read.
        results = {later.result for start, later in dots if start >= place}
        readers = (n for n, op in enumerate(body.ops) if _needs(op, inputs(op), results))
        last_use[dot.a] = max(last_use[dot.a], next(readers, len(body.ops)))
    born = {value: place for place, op in enumerate(body.ops) for value in op.results}
    tiles = [value for value in last_use if _holds_data(value)]
    return max(
        sum(x.tile.registers for x in tiles if born.get(x, -1) <= place < last_use[x])
        for place, _ in dots
    )


def _needs(op: Op, operands: Iterable[Value], results: set[Value]) -> bool:
    """Whether an op must wait for some dots. Another dot may add to a result that is in flight."""
    return not results.isdisjoint((op.a, op.b) if isinstance(op, ops.Dot) else operands)


class _ListScheduler:
    def __init__(self, graph: DependenceGraph, background: list[ops.Dot]) -> None:
        self.graph, self.background = graph, background
        self.foreground = [x for x in graph.ops if isinstance(x, ops.Dot) and x not in background]
        self.placed: dict[Op, None] = {}
        self.in_flight: list[ops.Dot] = []
        self.work = {op for op in graph.ops if self.is_work(op)}
        """The other ops cost next to nothing, and go wherever they are first needed."""
        self.late = set(graph.descendants(background))
        reading = set(graph.computed_from(dot.result for dot in background))
        steps = [op for op in graph.ops if op in self.work and op not in background]
        self.steps = sorted(steps, key=lambda op: (op in self.late, op in self.late - reading))

    def postpone_operands(self) -> None:
        """Make each background dot's operand only once it can replace what it is made from."""
        graph = self.graph
        for dot in self.background:
            own: list[Op] = [dot]  # With the steps that only it needs.
            for step in reversed(self.steps):
                readers = [op for op in graph.ops if step in graph.before[op]]
                carried = not set(step.results).isdisjoint(graph.body.yields)
                if isinstance(step, ops.Apply) and not carried and set(readers) <= set(own):
                    own.insert(0, step)
            sources = {x for op in own[:-1] for x in graph.inputs[op] if _holds_data(x)}
            needing = [n for n, op in enumerate(self.steps) if sources & {*graph.inputs[op]}]
            first = self.steps[: max(needing, default=-1) + 1]
            self.steps[: len(first)] = sorted(first, key=own.__contains__)

    def is_work(self, op: Op) -> bool:
        made = [value for inner in op.walk() for value in inner.results]
        return isinstance(op, ops.Dot) or any(map(_holds_data, made + self.graph.inputs[op]))

    def run(self) -> list[Op]:
        for op in self.steps:
            if op not in self.placed:
                self.start_dots()
                self.place_cheap_ops_before(op)
                self.place(op)
        self.start(self.ready(self.background, []))
        for op in self.graph.ops:
            self.place(op)
        return list(self.placed)

    def start_dots(self) -> None:
        starting = self.ready(self.foreground, [])
        if starting or self.would_run_dry():
            starting += self.ready(self.background, starting)
        self.start(starting)

    def ready(self, candidates: list[ops.Dot], starting: list[ops.Dot]) -> list[ops.Dot]:
        """Those that need no more work first."""
        found: list[ops.Dot] = []
        for dot in (dot for dot in candidates if dot not in self.placed):
            done = {*self.placed, *starting, *found, dot}
            if all(op in done or op not in self.work for op in self.graph.ancestors([dot])):
                found.append(dot)
        return found

    def would_run_dry(self) -> bool:
        """Whether all dots in flight will be waited for before a foreground one starts."""
        results = {dot.result for dot in self.in_flight}
        for op in (op for op in self.steps if op not in self.placed):
            if _needs(op, self.graph.inputs[op], results):
                return self.in_flight[-1].result in self.graph.inputs[op]
            if isinstance(op, ops.Dot):
                return False
        return not self.in_flight

    def start(self, dots: list[ops.Dot]) -> None:
        """Place some dots side by side, after the waits for their operands."""
        for dot in dots:
            for op in self.graph.ancestors([dot]):
                if set(dots).isdisjoint(self.graph.ancestors([op])):
                    self.place(op)
        for dot in dots:
            self.place(dot)
        self.release_slots()

    def place_cheap_ops_before(self, step: Op) -> None:
        for op in self.graph.ops[: self.graph.ops.index(step)]:
            unhurried = isinstance(op, ops.Wait | ops.Acquire | ops.Oldest) or op in self.work
            if not unhurried and self.graph.before[op] <= self.placed.keys():
                self.place(op)

    def release_slots(self) -> None:
        """In the order of their last readers, which is the order in which those finish."""
        places = {op: place for place, op in enumerate(self.placed)}
        releases = [op for op in self.graph.ops if isinstance(op, ops.Release | ops.Commit)]
        ready = [op for op in releases if self.graph.before[op] <= places.keys()]
        ready.sort(key=lambda op: max((places[x] for x in self.graph.before[op]), default=0))
        self.placed |= dict.fromkeys(ready)

    def place(self, last: Op) -> None:
        for op in self.graph.ancestors([last]):
            if op in self.placed:
                continue
            self.placed[op] = None
            while _needs(op, self.graph.inputs[op], {dot.result for dot in self.in_flight}):
                self.in_flight.pop(0)
            if isinstance(op, ops.Dot):
                self.in_flight.append(op)
            elif op in self.work:
                self.release_slots()
