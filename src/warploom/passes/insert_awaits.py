"""Makes each wgmma dot asynchronous, and awaits it as late as possible.

    for %k {                                 %sum = for %k {
      %slot = wait(%ring)                      %slot = wait(%ring)
      %acc = dot(…)                   →        %acc = dot(…, asynchronous=true)
      release(%ring)                           await([], pending=1)
    }                                          release(%ring, when=%not_first) }
                                             await([%sum]); release(%ring, when=%any)

A slot is released only once the dots that read it are done. A loop that does nothing with its dots
but accumulate keeps one iteration's in flight, so the tensor cores never wait for the loop.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.rewrite import Mapping, inputs, substitute, users
from warploom.passes.analysis.dots import is_wgmma
from warploom.passes.analysis.sharing import ring_of
from warploom.passes.context import Context


def insert_awaits(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch):
        if any(map(is_wgmma, launch.body.walk())):
            _Scheduler(launch.body).run()


@dataclass
class _Flight:
    """A dot that has started, and the releases that wait for it."""

    dot: ops.Dot
    releases: list[ops.Release] = field(default_factory=list)


def _interrupts(op: Op) -> bool:
    """Whether an op may disturb the dots in flight, or start dots that cannot be counted."""
    for inner in op.walk():
        if isinstance(inner, ops.Write) and ring_of(inner.buffer):
            continue
        if isinstance(inner, ops.Write | ops.Drain) or getattr(inner, "scratch", None):
            return True
        if inner is not op and isinstance(inner, ops.Dot | ops.Wait):
            return True
    return False


class _Scheduler:
    def __init__(self, block: Block) -> None:
        self.block, self.builder = block, Builder(block)
        self.flights: list[_Flight] = []
        self.landed: Mapping = {}
        self.uses: dict[Value | None, list[Op | Block]] = dict(users(block).items())

    def run(self, loop: ops.For | None = None) -> list[_Flight]:
        """Rewrite the block. For the body of `loop`, give the dots that stay in flight."""
        old, self.block.ops = self.block.ops, []
        for op in old:
            self.builder.location = op.location
            self.place(op)
        if loop and self.can_stay(loop):
            self.builder.emit(ops.Await((), len(self.flights)))
            self.release_all(self.flights, self.builder.less(loop.start, loop.counter))
        else:
            self.land(len(self.flights))
        self.block.yields = tuple(self.landed.get(value, value) for value in self.block.yields)
        return self.flights

    def place(self, op: Op) -> None:
        needed = set(inputs(op))
        if isinstance(op, ops.Dot) and is_wgmma(op) and self.uses.get(op.accumulator) == [op]:
            needed.discard(op.accumulator)
        used = [i + 1 for i, flight in enumerate(self.flights) if flight.dot.result in needed]
        self.land(len(self.flights) if _interrupts(op) else max(used, default=0))
        substitute(Block((), [op]), self.landed)

        if isinstance(op, ops.Release):
            readers = [x for x in self.flights if op.ring.op in list(map(ring_of, x.dot.operands))]
            if readers and isinstance(op.ring.op, ops.Ring) and op.ring.op.engine == "tma":
                readers[-1].releases.append(op)
                return
            self.land(self.flights.index(readers[-1]) + 1 if readers else 0)
        self.block.ops.append(op)
        if isinstance(op, ops.Dot) and is_wgmma(op):
            op.asynchronous = True
            self.flights.append(_Flight(op))
        for inner in op.blocks:
            loop = op if isinstance(op, ops.For) else None
            if (staying := _Scheduler(inner).run(loop)) and loop:
                self.await_loop(loop, staying)

    def land(self, count: int) -> None:
        """Await the oldest dots."""
        done, self.flights = self.flights[:count], self.flights[count:]
        if done:
            # A dot that a later one accumulates into is still in flight in that one's registers.
            taken = {flight.dot.accumulator for flight in done + self.flights}
            tiles = tuple(x.dot.result for x in done if x.dot.result not in taken)
            self.give_back(tiles, len(self.flights))
            self.block.ops += [release for flight in done for release in flight.releases]

    def give_back(self, tiles: tuple[Value, ...], pending: int) -> None:
        results = self.builder.emit(ops.Await(tiles, pending), *(tile.type for tile in tiles))
        for tile, result in zip(tiles, results, strict=True):
            self.landed[tile], result.hint = result, tile.hint

    def can_stay(self, loop: ops.For) -> bool:
        dots, uses = [flight.dot for flight in self.flights], users(self.block)
        if not dots or dots != self.block.find(ops.Dot) or any(map(_interrupts, self.block.ops)):
            return False
        rings = [release.ring.op for flight in self.flights for release in flight.releases]
        return all(isinstance(ring, ops.Ring) and ring.slots > 1 for ring in rings) and all(
            not dot.a.axes
            and uses[dot.result] == [self.block]
            and dot.accumulator is loop.carried[self.block.yields.index(dot.result)]
            and uses[dot.accumulator] == [dot]
            for dot in dots
        )

    def await_loop(self, loop: ops.For, staying: list[_Flight]) -> None:
        places = [loop.body.yields.index(flight.dot.result) for flight in staying]
        self.give_back(tuple(loop.results[place] for place in places), 0)
        self.release_all(staying, self.builder.less(loop.start, loop.stop))

    def release_all(self, flights: list[_Flight], when: Value) -> None:
        for release in (release for flight in flights for release in flight.releases):
            self.builder.emit(ops.Release(release.ring, when))
