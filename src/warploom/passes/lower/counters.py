"""Signals and waits, as atomics on the counters of a cooperative launch.

The first counter counts the roles that have left. The last of them sets all back to 0.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from warploom.ir import Block, Handle, Op, Tile, Value, constant_of, ops
from warploom.ir.dtypes import bool_, int32, int64
from warploom.passes.lower.threads import Threads

_COUNT = Tile(int64)
_LONG_PAUSE = 200
"""In nanoseconds. Where hundreds of blocks poll one counter, they delay the signals to it."""


def signal(b: Threads, op: ops.Signal) -> None:
    b.block_barrier()
    word, amount = _word(b, op.counters, b.get(op.place)), b.get(op.amount)
    b.value(ops.AtomicGlobal(*word, "add", amount, mask=b.owner(None), order="release"), _COUNT)


def wait_for(b: Threads, op: ops.WaitFor) -> None:
    """Each run of counters has a warp, and each counter a lane, so all take one round trip."""
    for number, run in enumerate(zip(op.firsts, op.stops, op.goals, strict=True)):
        first, stop, goal = map(b.get, run)
        if b.alone:
            with b.when(b.less(0, goal)):
                _poll(b, op.counters, (first, stop, 1), goal, ops.Pause())
            continue
        with b.when(b.equal(b.warp, number % b.launch.warps)), b.when(b.less(0, goal)):
            # A launch with roles has only one block on each multiprocessor.
            is_crowded = constant_of(first) is not None and not b.launch.body.find(ops.Roles)
            pause = ops.Pause(_LONG_PAUSE) if is_crowded else ops.Pause()
            if is_crowded:
                b.emit(replace(pause))
            own = b.add(first, b.cast(b.lane, int64))
            _poll(b, op.counters, (own, stop, b.target.lanes), goal, pause)
    if not b.alone:
        b.block_barrier()


def _poll(
    b: Threads, counters: Value, places: tuple[Value, Value, int], goal: Value, pause: ops.Pause
) -> None:
    first, stop, step = places
    with b.inside(Block((Value(_COUNT),))) as test:
        test.yields = (b.less(test.arguments[0], stop),)
    with b.inside(Block((place := Value(_COUNT, "counter"),))) as poll:
        load = ops.AtomicGlobal(*_word(b, counters, place), "load", order="acquire")
        early = b.less(b.value(load, _COUNT), goal)
        with b.when(early):
            b.emit(pause)
        poll.yields = (b.select(early, place, b.add(place, step)),)
    b.emit(ops.While((first,), test, poll), _COUNT)


class Departures:
    """Each role that signals or waits leaves once, after its last such op.

    That takes two round trips. So computing warps make them behind their last wait, where they
    have loads to wait for anyway, and not at the launch's end.
    """

    def __init__(self, b: Threads) -> None:
        self.builder, self.counters = b, dict[Block, Value]()
        self.last_waits: dict[Op, list[ops.For]] = {}
        roles = {role.kind: role.body for role in b.launch.body.find(ops.Role)}
        for kind, body in (roles or {"compute": b.launch.body}).items():
            for op, loops in list(_counter_ops(body, []))[-1:]:
                self.counters[body] = op.counters
                counted = [loop for loop in loops if isinstance(loop, ops.For)]
                if kind == "compute" and isinstance(op, ops.WaitFor) and counted == loops:
                    self.last_waits[op] = counted
        if self.counters:
            self.stays = b.value(ops.Variable(b.constant(True, bool_)), Handle("variable"))

    def after(self, op: ops.WaitFor) -> None:
        if (loops := self.last_waits.get(op)) is None:
            return
        b = self.builder
        ends = (b.apply("le", b.get(x.stop), b.add(b.get(x.counter), b.get(x.step))) for x in loops)
        with b.when(b.all_of(ends) or b.constant(True, bool_)):
            _leave(b, op.counters, len(self.counters))
            b.emit(ops.Set(self.stays, b.constant(False, bool_)))

    def at_end_of(self, block: Block) -> None:
        if block in self.counters:
            with (b := self.builder).when(b.value(ops.Get(self.stays), Tile(bool_))):
                _leave(b, self.counters[block], len(self.counters))


def _counter_ops(
    block: Block, loops: list[Op]
) -> Iterator[tuple[ops.Signal | ops.WaitFor, list[Op]]]:
    for op in block.ops:
        if isinstance(op, ops.Signal | ops.WaitFor):
            yield op, loops
        is_branch = isinstance(op, ops.If) and not (op.warps and op.otherwise.ops)
        for inner in op.blocks:
            yield from _counter_ops(inner, loops if is_branch else [*loops, op])


def _leave(b: Threads, counters: Value, roles: int) -> None:
    if b.alone:
        with b.when(_is_last(b, counters, roles)):
            _clear(b, counters, b.constant(0), 1)
        return
    with b.when(b.equal(b.warp, 0)):
        last = b.shuffle("index", b.cast(_is_last(b, counters, roles), int32), b.number(0))
        b.emit(ops.Barrier("warp"))
        with b.when(b.cast(last, bool_)):
            _clear(b, counters, b.cast(b.lane, int64), b.target.lanes)


def _is_last(b: Threads, counters: Value, roles: int) -> Value:
    word, one = (counters, b.constant(0)), b.constant(1)
    add = ops.AtomicGlobal(*word, "add", one, mask=b.owner(None), order="acq_rel")
    everyone = b.mul(b.cast(b.launch.body.arguments[1], int64), roles)
    return b.equal(b.add(b.value(add, _COUNT), 1), everyone)


def _clear(b: Threads, counters: Value, first: Value, step: int) -> None:
    with b.inside(Block((Value(_COUNT),))) as test:
        test.yields = (b.less(test.arguments[0], b.ranges.size(b, counters, 0)),)
    with b.inside(Block((place := Value(_COUNT, "counter"),))) as body:
        b.emit(ops.StoreGlobal(*_word(b, counters, place), b.constant(0)))
        body.yields = (b.add(place, step),)
    b.emit(ops.While((first,), test, body), _COUNT)


def _word(b: Threads, counters: Value, place: Value) -> tuple[Value, Value]:
    spacing = counters.tensor.strides[0].value or b.value(ops.Stride(counters, 0), _COUNT)
    return counters, b.mul(place, spacing)
