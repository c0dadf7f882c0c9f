"""Gives each tile of a carried scan its own block, which learns from the others what came before.

    parallel c {                              launch {
      for %t (%h = %first) {                    %c, %t = the next tile, by an atomic counter
        %x = load(…)                            %x = load(…)
        store(…, f(%h, scan(%x, t)))     →      publish reduce(%x, t)
        yield g(%h, reduce(%x, t)) }            %h = g(%first, the totals of the tiles before)
      rest }                                    store(…, f(%h, scan(%x, t)))
                                                if %t is the last { rest } }

It is one pass over memory, as in decoupled look-back (Merrill and Garland, 2016). `look_back.py`
says how the totals meet. A block waits only for blocks that took their tiles before it did, and so
are running, whatever order the chip starts them in.

Waiting for the tile just before one's own is what makes such scans slow. So with a *lead*, a block
sums a tile that lies some way ahead, and scans one that an earlier block summed and left in L2.
That does some work twice. The other remedy is *persistent* blocks, which load their next tiles
while they wait. Those are launched cooperatively, so all of them are running.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.dtypes import int64, uint32
from warploom.ir.rewrite import Mapping, clone, clone_block, dependencies, rewrite
from warploom.passes.analysis.prefetchable import prefetchable_loads
from warploom.passes.analysis.scans import CarriedScan, carried_scan
from warploom.passes.analysis.trip_counts import capped_product, trips
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.grid.distribute import launch_body
from warploom.passes.grid.look_back import LookBack
from warploom.passes.grid.tile_order import TileOrder, divide, tile_loop
from warploom.passes.simplify.cse import tidy


def spread_scans(program: Program, context: Context) -> None:
    if not any(loop.spread_scan for loop in program.body.find(ops.Parallel)):
        return
    ranges = ValueRanges(program)

    def rule(host: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, ops.Parallel) or not op.spread_scan or not (scan := carried_scan(op)):
            return None
        _Spreader(host, op, scan, ranges, op.warps * context.target.lanes).run(op.spread_scan[1])
        text = "each tile of this scan has its own block, which looks back for the totals before it"
        context.remark(scan.loop.location, "grid", text)
        return []

    rewrite(program.body, rule)
    tidy(program)


class _Spreader:
    """A *row* is one iteration of the parallel loop. Rows take turns, tile by tile."""

    def __init__(
        self,
        b: Builder,
        parallel: ops.Parallel,
        scan: CarriedScan,
        ranges: ValueRanges,
        threads: int,
    ) -> None:
        self.b, self.parallel, self.scan, self.loop = b, parallel, scan, scan.loop
        loop, place = scan.loop, parallel.body.ops.index(scan.loop)
        self.earlier, self.later = parallel.body.ops[:place], parallel.body.ops[place + 1 :]
        self.rows, self.ranges = TileOrder(b, parallel, ranges), ranges
        self.steps = trips(b, ranges, loop.start, loop.stop, loop.step)
        self.count = capped_product(b, ranges, self.rows.count, self.steps)
        self.look_back = LookBack(b, scan, self.rows.count, self.steps, threads)

    def run(self, lead: int) -> None:
        b, old, grid = self.b, self.parallel, self.b.add(self.count, lead)
        with b.inside(launch_body()) as body:
            b.location = self.loop.location
            blocks, count = b.cast(body.arguments[1], uint32), b.cast(self.count, uint32)
            ticket = self.look_back.take_ticket(blocks)
            turns = tile_loop(b, ticket, b.cast(grid, uint32), blocks)
            with turns if old.persistent else nullcontext(ticket) as number:
                with b.when(b.less(number, count)) if lead else nullcontext():
                    self.sum_tile(number)
                with b.when(b.apply("le", lead, number)) if lead else nullcontext():
                    self.scan_tile(b.sub(number, lead))
        b.location = old.location
        launch = ops.Launch(grid, body, old.warps, old.stages, resident=old.resident)
        launch.persistent = launch.cooperative = old.persistent
        b.emit(launch)
        length = self.ranges.interval(self.loop.stop).minus(self.ranges.interval(self.loop.start))
        if self.later and length.low <= 0:
            self.finish_empty_rows()

    def finish_empty_rows(self) -> None:
        """With no tiles there is no last one, so what follows the loop needs blocks of its own."""
        old = self.parallel
        body = clone_block(Block(old.body.arguments, self.earlier), known := Mapping())
        known.update(zip(self.loop.results, _among(known, self.loop.initial), strict=True))
        body.ops += [clone(op, known) for op in self.later]
        with self.b.when(self.b.equal(self.steps, 0)):
            self.b.emit(ops.Parallel(old.axes, old.starts, old.stops, old.steps, body, old.warps))

    def enter(self, number: Value) -> tuple[Value, Value, Mapping]:
        """The row and the step of a tile, and the values that are known as its step begins."""
        b, loop = self.b, self.loop
        step, row = divide(b, number, b.cast(self.rows.count, uint32))
        starts = self.rows.starts(b, row, b.constant(0, uint32))
        known = dict(zip(self.parallel.body.arguments, starts, strict=True))
        self.copy(self.earlier, known)
        place = (
            b.sub(b.sub(self.steps, 1), b.cast(step, int64))
            if loop.reverse
            else b.cast(step, int64)
        )
        known[loop.counter] = b.add(loop.start, b.mul(place, loop.step))
        return row, step, known

    def copy(self, originals: Iterable[Op], known: Mapping) -> None:
        """Append copies of the ops that have none yet."""
        for op in originals:
            if not op.results or op.results[0] not in known:
                self.b.block.ops.append(clone(op, known))

    def sum_tile(self, number: Value) -> None:
        row, step, known = self.enter(number)
        totals = [result for op in self.scan.reductions for result in op.results]
        self.copy(dependencies(totals, self.loop.body.ops), known)
        self.look_back.publish(row, step, known)

    def scan_tile(self, number: Value) -> None:
        b, loop, body = self.b, self.loop, self.loop.body
        row, step, known = self.enter(number)
        # These are on their way while the block looks back.
        loads = (load.result for load in prefetchable_loads(loop, self.ranges.written))
        captures = (x for op in self.scan.reductions for x in op.captures)
        self.copy(dependencies([*loads, *captures], body.ops), known)
        firsts = _among(known, loop.initial)
        before = dict(zip(loop.carried, firsts, strict=True))
        before |= known | self.look_back.totals_before(row, step, known)
        self.copy(self.scan.update, before)
        pairs = zip(loop.carried, firsts, _among(before, body.yields), strict=True)
        known |= {old: b.select(b.equal(step, 0), first, new) for old, first, new in pairs}
        self.copy(body.ops, known)
        known.update(zip(loop.results, _among(known, body.yields), strict=True))
        with b.when(b.equal(b.add(b.cast(step, int64), 1), self.steps)):
            self.copy(self.later, known)


def _among(known: Mapping, values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(known.get(value, value) for value in values)
