"""Makes each wgmma dot asynchronous, and awaits it as late as possible.

    for %k {                                 %sum = for %k {
      %slot = wait(%pipeline)                      %slot = wait(%pipeline)
      %acc = dot(…)                   →        %acc = dot(…, asynchronous=true)
      release(%pipeline)                           await([], pending=1)
    }                                          release(%pipeline, when=%not_first) }
                                             await([%sum]); release(%pipeline, when=%any)

A slot is released only once the dots that read it are done. A loop that does nothing with its dots
but accumulate keeps one iteration's in flight, so the tensor cores never wait for the loop.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from warploom.ir import Block, Builder, Op, Value, ops
from warploom.ir.rewrite import Mapping, inputs, substitute, users
from warploom.passes.analysis.buffers import allocation_of, pipeline_of
from warploom.passes.analysis.dots import runs_ahead


def place_awaits(body: Block) -> None:
    if any(map(runs_ahead, body.walk())):
        _AwaitPlacer(body).run()


@dataclass
class _Flight:
    """A dot that has started, and the releases that wait for it."""

    dot: ops.Dot
    releases: list[ops.Release] = field(default_factory=list)


def _interrupts(op: Op, dots: Iterable[ops.Dot]) -> bool:
    """Whether an op may disturb some dots in flight, or start dots that cannot be counted.

    A buffer outside a pipeline may come to share its memory with any other that is written later.
    """
    buffers = [x for dot in dots for x in dot.operands if allocation_of(x)]
    exposed = not all(map(pipeline_of, buffers))
    for inner in op.walk():
        writes = isinstance(inner, ops.Write) and not pipeline_of(inner.buffer)
        writes |= isinstance(inner, ops.CopyIn)
        if exposed and (writes or getattr(inner, "scratch", None)):
            return True
        if isinstance(inner, ops.Drain | ops.ScaledDot) or (
            inner is not op and isinstance(inner, ops.Dot | ops.Wait)
        ):
            return True
    return False


def _holds_up(wait: ops.Wait, flights: list[_Flight]) -> bool:
    """The warps hold a ring's entries of only one pipeline at a time."""
    pipelines = {wait.pipeline.op} | {x.pipeline.op for flight in flights for x in flight.releases}
    return sum(isinstance(op, ops.Pipeline) and bool(op.ring) for op in pipelines) > 1


class _AwaitPlacer:
    def __init__(self, block: Block, loop: ops.For | None = None) -> None:
        self.block, self.loop, self.builder = block, loop, Builder(block)
        self.flights: list[_Flight] = []
        self.awaited: Mapping = {}
        self.uses: dict[Value | None, list[Op | Block]] = dict(users(block).items())

    def run(self) -> list[_Flight]:
        """Rewrite the block. For a loop's body, give the dots that stay in flight."""
        loop, old, self.block.ops = self.loop, self.block.ops, []
        for op in old:
            self.builder.location = op.location
            self.place(op)
        if loop and self.can_stay_in_flight(loop):
            self.builder.emit(ops.Await((), len(self.flights)))
            self.release_all(self.flights, self.builder.less(loop.start, loop.counter))
        else:
            self.await_oldest(len(self.flights))
        self.block.yields = tuple(self.awaited.get(value, value) for value in self.block.yields)
        return self.flights

    def place(self, op: Op) -> None:
        needed = set(inputs(op))
        if isinstance(op, ops.Dot) and runs_ahead(op) and self.uses.get(op.accumulator) == [op]:
            needed.discard(op.accumulator)
        used = [
            place + 1
            for place, flight in enumerate(self.flights)
            if flight.dot.result in needed or self.overwriter(flight.dot) is op
        ]
        interrupts = _interrupts(op, [flight.dot for flight in self.flights])
        interrupts |= isinstance(op, ops.Wait) and _holds_up(op, self.flights)
        self.await_oldest(len(self.flights) if interrupts else max(used, default=0))
        substitute(Block((), [op]), self.awaited)

        if isinstance(op, ops.Release):
            readers = [
                x for x in self.flights if op.pipeline.op in list(map(pipeline_of, x.dot.operands))
            ]
            if (
                readers
                and isinstance(op.pipeline.op, ops.Pipeline)
                and op.pipeline.op.engine == "tma"
            ):
                readers[-1].releases.append(op)
                return
            self.await_oldest(self.flights.index(readers[-1]) + 1 if readers else 0)
        if isinstance(op, ops.For):
            self.place_loop(op)
            return
        self.block.ops.append(op)
        if isinstance(op, ops.Dot) and runs_ahead(op):
            op.asynchronous = True
            self.flights.append(_Flight(op))
        for inner in op.blocks:
            _AwaitPlacer(inner).run()

    def await_oldest(self, count: int) -> None:
        done, self.flights = self.flights[:count], self.flights[count:]
        if done:
            # A dot that a later one accumulates into is still in flight in that one's registers.
            taken = {flight.dot.accumulator for flight in done + self.flights}
            tiles = tuple(x.dot.result for x in done if x.dot.result not in taken)
            tiles += tuple(x for flight in done for x in self.held_back(flight.dot))
            self.emit_await(tiles, len(self.flights))
            self.block.ops += [release for flight in done for release in flight.releases]

    def overwriter(self, dot: ops.Dot) -> Op | None:
        """The op that makes the next iteration's value of a dot's register operand."""
        if not self.loop or dot.a not in self.loop.carried:
            return None
        return self.block.yields[self.loop.carried.index(dot.a)].op

    def held_back(self, dot: ops.Dot) -> list[Value]:
        """The `overwriter`'s operands. They pass through the wait, or LLVM would move it up."""
        maker = self.overwriter(dot)
        if not isinstance(maker, ops.Apply) or maker in self.block.ops:
            return []
        return [x for x in maker.arguments if x.axes and x.op in self.block.ops]

    def emit_await(self, tiles: tuple[Value, ...], pending: int) -> None:
        results = self.builder.emit(ops.Await(tiles, pending), *(tile.type for tile in tiles))
        for tile, result in zip(tiles, results, strict=True):
            self.awaited[tile], result.hint = result, tile.hint

    def can_stay_in_flight(self, loop: ops.For) -> bool:
        dots, uses = [flight.dot for flight in self.flights], users(self.block)
        if not dots or dots != self.block.find(ops.Dot):
            return False
        if any(_interrupts(op, dots) for op in self.block.ops):
            return False
        pipelines = [release.pipeline.op for flight in self.flights for release in flight.releases]
        return all(
            isinstance(pipeline, ops.Pipeline) and pipeline.slots > 1 for pipeline in pipelines
        ) and all(
            not dot.a.axes
            and uses[dot.result] == [self.block]
            and dot.accumulator is loop.carried[self.block.yields.index(dot.result)]
            and uses[dot.accumulator] == [dot]
            for dot in dots
        )

    def place_loop(self, loop: ops.For) -> None:
        staying = _AwaitPlacer(loop.body, loop).run()
        if not staying:
            self.block.ops.append(loop)
            return
        # Settle the first values here. Set on the path that skips the loop, just before the last
        # wait, they would make ptxas run every multiply of the kernel one at a time.
        first = ops.Await(loop.initial)
        loop.initial = self.builder.emit(first, *(value.type for value in loop.initial))
        self.block.ops.append(loop)
        places = [loop.body.yields.index(flight.dot.result) for flight in staying]
        self.emit_await(tuple(loop.results[place] for place in places), 0)
        self.release_all(staying, self.builder.less(loop.start, loop.stop))

    def release_all(self, flights: list[_Flight], when: Value) -> None:
        for release in (release for flight in flights for release in flight.releases):
            self.builder.emit(ops.Release(release.pipeline, when))
