"""Has one thread of each role write down when it passes the marks of `mark-spans`.

    mark(loop, …)                       record(time, cycles); %sum = 0
    for %k { mark(wait, …)              for %k { if not mbarrier_test(…) {
             mbarrier_wait(…)     →                %sum -= cycles; mbarrier_wait(…); %sum += cycles
             mark(end); … }                      } … }
    mark(end)                           record(cycles, %sum, time)

Within an innermost marked loop, waits are only summed, in a register for each site. Any other wait
is a span of its own. An op that waits and that lowering added is timed by its own account.

`trace/tracks.py` describes the records. They go straight to global memory, and one register, the
cursor, says where a thread writes next and whether it may. No barrier or shared memory is added.

A warp runs on past a barrier until it next touches memory, and would read the clock too early. So a
store comes between a barrier and the clock.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from warploom.errors import Location
from warploom.ir import Block, Builder, Fact, Handle, Op, Program, Tensor, Tile, Value, ops
from warploom.ir.dtypes import bool_, int64, uint32, uint64
from warploom.ir.ops.probes import Cycles, GlobalTime, Mark, MbarrierTest, Track
from warploom.ir.rewrite import blocks_in, rewrite
from warploom.trace.records import Site, SiteKind
from warploom.trace.tracks import CYCLES, END, FIRST_SITE, NUMBER_BITS, SHARE_BITS, Legend, Region

_WORD = Tile(uint32)
_Record = tuple[int | Value, Value | None]
"""A code and a number. None is the time when the records before it have been stored."""


class _Table(NamedTuple):
    """The parameters that the program gains. All but the first are the fields of a `Region`."""

    records: Value
    first: Value
    capacity: Value
    full: Value
    share: Value


def record_spans(program: Program) -> dict[ops.Launch, Legend]:
    records = Value(Tensor(uint64, (Fact(),), (Fact(1),), align=8), "span_records")
    table = _Table(records, *(Value(_WORD, f"span_{name}") for name in Region._fields))
    program.body.arguments += table
    return {launch: _instrument(launch, table) for launch in program.body.find(ops.Launch)}


def _instrument(launch: ops.Launch, table: _Table) -> Legend:
    heads = [(x, op) for x in blocks_in(launch.body) for op in x.ops if isinstance(op, Track)]
    roles = list(dict.fromkeys(name for _, track in heads for name in _names(track)))
    sites, longest = list[Site](), 1
    for block, track in heads:
        place = block.ops.index(track)
        block.ops, work = block.ops[:place], block.ops[place + 1 :]
        recorder = _Recorder(Builder(block, track.location), table, FIRST_SITE + len(sites))
        recorder.open(track, launch.body.arguments[0], roles)
        recorder.run(work)
        recorder.close(track.location)
        sites, longest = [*sites, *recorder.codes], max(longest, recorder.longest)
    return Legend(len(roles), tuple(sites), longest)


def _names(track: Track) -> list[str]:
    teams = [f"{track.role}, team {team}" for team in range(track.teams)]
    return teams if track.teams > 1 else [track.role]


def _spans(work: list[Op]) -> Iterator[tuple[Op, list[Op]]]:
    """Each outermost mark with the ops up to its end, and each other op by itself."""
    rest = iter(work)
    for op in rest:
        inside: list[Op] = []
        depth = int(isinstance(op, Mark))
        while depth:
            inside.append(step := next(rest))
            if isinstance(step, Mark):
                depth += -1 if step.kind == "end" else 1
        yield op, inside[:-1] if isinstance(op, Mark) else [op]


def _bounds(work: list[Op]) -> tuple[Value, Value] | None:
    """The start and the stop of a marked loop, if they are known where it is marked."""
    match [op for op in work if isinstance(op, ops.For)]:
        case [loop] if loop.start.op not in work and loop.stop.op not in work:
            return loop.start, loop.stop
    return None


class _Recorder:
    """Rebuilds the work of one role."""

    cursor: Value

    def __init__(self, builder: Builder, table: _Table, first_code: int) -> None:
        self.b, self.table, self.first_code, self.longest = builder, table, first_code, 0
        self.codes: dict[Site, int] = {}
        self.sums: dict[int, Value] = {}
        self.before_loop: Block | None = None
        """Within an innermost loop, where its sums start."""

    def open(self, track: Track, block: Value, roles: list[str]) -> None:
        b, table, names = self.b, self.table, _names(track)
        scaled = b.mul(b.cast(b.cast(block, uint32), uint64), share := b.cast(table.share, uint64))
        is_sampled = b.less(b.apply("and", scaled, 2**SHARE_BITS - 1), share)
        chosen = b.all_of([is_sampled, track.recorder])
        assert chosen
        assert track.team
        team, row = b.cast(track.team, uint32), b.cast(b.apply("shr", scaled, SHARE_BITS), uint32)
        number = b.add(b.mul(row, len(roles)), b.add(team, roles.index(names[0])))
        start = b.add(table.first, b.mul(number, table.capacity))
        self.cursor = self.variable(b.select(chosen, start, table.full))
        first, *_ = [self.code("role", name) for name in names]
        self.record((b.add(team, first), self.time()))

    def close(self, location: Location) -> None:
        self.b.location = location
        self.record((END, self.time()))

    def run(self, work: list[Op]) -> None:
        b = self.b
        for op, inside in _spans(work):
            b.location = op.location
            if isinstance(op, Mark) and op.kind == "loop":
                self.loop(op, inside)
            elif isinstance(op, Mark):
                self.wait(op.what, op.op, inside)
            elif op.waits_for:
                self.wait(op.waits_for, op.name, inside)
            else:
                for block in op.blocks:
                    old, block.ops = block.ops, []
                    with b.inside(block):
                        self.run(old)
                b.block.ops.append(op)

    def loop(self, mark: Mark, work: list[Op]) -> None:
        """One that takes no trips leaves no span."""
        b, code, bounds = self.b, self.code("loop", mark.what), _bounds(work)
        if not any(x.kind == "loop" for x in Block((), work).find(Mark)):
            self.before_loop = b.block
        with b.inside(Block()) as timed:
            self.run(work)
        b.location, runs = mark.location, bounds and b.less(*bounds)

        def cycles() -> list[_Record]:
            return [(CYCLES, self.cycles())] if self.sums else []

        with b.when(runs) if runs else nullcontext():
            self.record((code, self.time()), *cycles())
        b.block.ops += timed.ops
        with b.when(runs) if runs else nullcontext():
            sums = [(code, self.get(total)) for code, total in self.sums.items()]
            self.record(*cycles(), *sums, (END, self.time()))
        self.before_loop, self.sums = None, {}

    def wait(self, what: str, name: str, work: list[Op]) -> None:
        """An mbarrier is tested first, so a wait that need not wait costs nothing."""
        b = self.b
        if not what:
            b.block.ops += work
            return
        code = self.code("sum" if self.before_loop else "wait", what, name)
        steps = [x for x in Block((), work).walk() if x.waits_for or isinstance(x, ops.While)]
        if not steps or not all(isinstance(x, ops.MbarrierWait) for x in steps):
            self.timed(code, work)
            return

        def test_first(inner: Builder, op: Op) -> list[Value] | None:
            if not isinstance(op, ops.MbarrierWait):
                return None
            with b.inside(Block()) as waiting:
                self.timed(code, [op])
            passes = inner.value(MbarrierTest(op.address, op.parity), Tile(bool_))
            inner.emit(ops.If(passes, Block(), waiting))
            return []

        rewrite(whole := Block((), work), test_first)
        b.block.ops += whole.ops

    def timed(self, code: int, work: list[Op]) -> None:
        b = self.b
        if not self.before_loop:
            start = self.time()
            b.block.ops += work
            self.record((code, start), (END, None))
            return
        if code not in self.sums:
            with b.inside(self.before_loop):
                self.sums[code] = self.variable(b.constant(0, uint32))
        total = self.sums[code]
        b.emit(ops.Set(total, b.sub(self.get(total), self.cycles())))
        b.block.ops += work
        if Block((), work).find(ops.Barrier):
            cursor, has_room = self.place()
            nothing = b.constant(0, uint64)
            b.emit(ops.StoreGlobal(self.table.records, b.cast(cursor, int64), nothing, has_room))
        b.emit(ops.Set(total, b.add(self.get(total), self.cycles())))

    def place(self) -> tuple[Value, Value]:
        """The cursor, and whether there is room after it."""
        b, cursor, full = self.b, self.get(self.cursor), self.table.full
        return cursor, b.apply("ne", b.apply("and", cursor, full), full)

    def record(self, *records: _Record) -> None:
        b, (cursor, has_room) = self.b, self.place()
        for number, (code, word) in enumerate(records):
            low = b.apply("and", b.cast(word or self.time(), uint64), 2**NUMBER_BITS - 1)
            high = b.constant(code, uint64) if isinstance(code, int) else b.cast(code, uint64)
            record = b.apply("or", low, b.apply("shl", high, NUMBER_BITS))
            offset = b.add(b.cast(cursor, int64), number)
            b.emit(ops.StoreGlobal(self.table.records, offset, record, has_room))
        b.emit(ops.Set(self.cursor, b.select(has_room, b.add(cursor, len(records)), cursor)))
        self.longest = max(self.longest, len(records))

    def code(self, kind: SiteKind, what: str, op: str = "") -> int:
        site = Site(kind, what, self.b.location.file, self.b.location.line, op)
        return self.codes.setdefault(site, self.first_code + len(self.codes))

    def time(self) -> Value:
        return self.b.value(GlobalTime(), Tile(int64))

    def cycles(self) -> Value:
        return self.b.value(Cycles(), _WORD)

    def variable(self, initial: Value) -> Value:
        return self.b.value(ops.Variable(initial), Handle("variable"))

    def get(self, variable: Value) -> Value:
        return self.b.value(ops.Get(variable), _WORD)
