"""Has one thread of each role write down when it passes the marks of `mark-spans`.

    mark(loop, …)                       record(site, time); record(CYCLES, cycles); %sum = 0
    for %k { mark(wait, …)              for %k { %sum -= cycles
             mbarrier_wait(…)     →              mbarrier_wait(…)
             mark(end); … }                      %sum += cycles; … }
    mark(end)                           record(CYCLES, cycles); record(site, %sum)
                                        record(END, time)

Within an innermost marked loop, waits are only summed, in a register for each site. Any other wait
is a span of its own. An op that waits and that lowering added is timed by its own account.

A record is a u64 of global memory, as `trace/tracks.py` says. A *track* is the records of one
role of one block. The tracks are interleaved, so that one register, the cursor, says where a thread
writes next and whether it may. No branch, barrier or shared memory is added.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from warploom.errors import Location
from warploom.ir import Block, Builder, Fact, Handle, Op, Program, Tensor, Tile, Value, ops
from warploom.ir.dtypes import int64, uint32, uint64
from warploom.ir.ops.probes import Cycles, GlobalTime, Mark, Track
from warploom.ir.rewrite import blocks_in
from warploom.trace.records import Site, SiteKind
from warploom.trace.tracks import CODE_BITS, CYCLES, END, FIRST_SITE, SHARE_BITS, Legend, Region

_WORD = Tile(uint32)


class _Table(NamedTuple):
    """The parameters that the program gains. All but the first are the fields of a `Region`."""

    records: Value
    first: Value
    tracks: Value
    stop: Value
    share: Value


def record_spans(program: Program) -> dict[ops.Launch, Legend]:
    records = Value(Tensor(uint64, (Fact(),), (Fact(1),), align=8), "span_records")
    table = _Table(records, *(Value(_WORD, f"span_{name}") for name in Region._fields))
    program.body.arguments += table
    return {launch: _instrument(launch, table) for launch in program.body.find(ops.Launch)}


def _instrument(launch: ops.Launch, table: _Table) -> Legend:
    heads = [(x, op) for x in blocks_in(launch.body) for op in x.ops if isinstance(op, Track)]
    roles = list(dict.fromkeys(name for _, track in heads for name in _names(track)))
    codes: dict[Site, int] = {}
    for block, track in heads:
        place = block.ops.index(track)
        block.ops, work = block.ops[:place], block.ops[place + 1 :]
        recorder = _Recorder(Builder(block, track.location), table, codes)
        recorder.open(track, launch.body.arguments[0], roles)
        recorder.run(work)
        recorder.close(track.location)
    return Legend(len(roles), tuple(codes))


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


class _Recorder:
    """Rebuilds the work of one role."""

    cursor: Value

    def __init__(self, builder: Builder, table: _Table, codes: dict[Site, int]) -> None:
        self.b, self.table, self.codes = builder, table, codes
        self.sums: dict[int, Value] = {}
        self.before_loop: Block | None = None
        """Within an innermost loop, where its sums start."""

    def open(self, track: Track, block: Value, roles: list[str]) -> None:
        b, table, names = self.b, self.table, _names(track)
        scaled = b.mul(b.cast(b.cast(block, uint32), uint64), share := b.cast(table.share, uint64))
        chosen = b.all_of(
            [b.less(b.apply("and", scaled, 2**SHARE_BITS - 1), share), track.recorder]
        )
        assert chosen
        assert track.team
        team, row = b.cast(track.team, uint32), b.cast(b.apply("shr", scaled, SHARE_BITS), uint32)
        number = b.add(b.mul(row, len(roles)), b.add(team, roles.index(names[0])))
        self.cursor = self.variable(b.select(chosen, b.add(table.first, number), table.stop))
        codes = [self.code("role", name, track.location) for name in names]
        self.record(b.add(team, codes[0]), self.time())

    def close(self, location: Location) -> None:
        self.b.location = location
        self.record(END, self.time())

    def run(self, work: list[Op]) -> None:
        b = self.b
        for op, inside in _spans(work):
            b.location = op.location
            if isinstance(op, Mark) and op.kind == "loop":
                self.loop(op, inside)
            elif what := op.what if isinstance(op, Mark) else op.waits_for:
                self.wait(what, inside)
            else:
                for block in op.blocks:
                    old, block.ops = block.ops, []
                    with b.inside(block):
                        self.run(old)
                b.block.ops.append(op)

    def loop(self, mark: Mark, work: list[Op]) -> None:
        b = self.b
        self.record(self.code("loop", mark.what, mark.location), self.time())
        if not any(x.kind == "loop" for x in Block((), work).find(Mark)):
            self.before_loop = b.block
        with b.inside(Block()) as timed:
            self.run(work)
        b.location = mark.location
        if self.sums:
            self.record(CYCLES, self.cycles())
        b.block.ops += timed.ops
        if self.sums:
            self.record(CYCLES, self.cycles())
        for code, total in self.sums.items():
            self.record(code, self.get(total))
        self.record(END, self.time())
        self.before_loop, self.sums = None, {}

    def wait(self, what: str, work: list[Op]) -> None:
        b = self.b
        if not self.before_loop:
            self.record(self.code("wait", what, b.location), self.time())
            b.block.ops += work
            self.record(END, self.time())
            return
        if (code := self.code("sum", what, b.location)) not in self.sums:
            with b.inside(self.before_loop):
                self.sums[code] = self.variable(b.constant(0, uint32))
        total = self.sums[code]
        b.emit(ops.Set(total, b.sub(self.get(total), self.cycles())))
        b.block.ops += work
        b.emit(ops.Set(total, b.add(self.get(total), self.cycles())))

    def record(self, code: int | Value, word: Value) -> None:
        b, table, cursor = self.b, self.table, self.get(self.cursor)
        low = code if isinstance(code, int) else b.cast(code, uint64)
        record = b.apply("or", b.apply("shl", b.cast(word, uint64), CODE_BITS), low)
        has_room = b.less(cursor, table.stop)
        b.emit(ops.StoreGlobal(table.records, b.cast(cursor, int64), record, has_room))
        b.emit(ops.Set(self.cursor, b.apply("min", b.add(cursor, table.tracks), table.stop)))

    def code(self, kind: SiteKind, what: str, location: Location) -> int:
        site = Site(kind, what, location.file, location.line)
        return self.codes.setdefault(site, FIRST_SITE + len(self.codes))

    def time(self) -> Value:
        return self.b.value(GlobalTime(), Tile(int64))

    def cycles(self) -> Value:
        return self.b.value(Cycles(), _WORD)

    def variable(self, initial: Value) -> Value:
        return self.b.value(ops.Variable(initial), Handle("variable"))

    def get(self, variable: Value) -> Value:
        return self.b.value(ops.Get(variable), _WORD)
