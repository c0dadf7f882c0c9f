"""Signals and waits, as atomics on the counters of a cooperative launch.

The first counter counts the roles that have left. The last of them sets all back to 0.
"""

from __future__ import annotations

from warploom.ir import Block, Tile, Value, ops
from warploom.ir.dtypes import bool_, int32, int64
from warploom.passes.lower.threads import Threads

_COUNT = Tile(int64)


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
                _poll(b, op.counters, first, stop, 1, goal)
            continue
        with b.when(b.equal(b.warp, number % b.launch.warps)), b.when(b.less(0, goal)):
            _poll(b, op.counters, b.add(first, b.cast(b.lane, int64)), stop, b.target.lanes, goal)
    if not b.alone:
        b.block_barrier()


def _poll(b: Threads, counters: Value, first: Value, stop: Value, step: int, goal: Value) -> None:
    with b.inside(Block((Value(_COUNT),))) as test:
        test.yields = (b.less(test.arguments[0], stop),)
    with b.inside(Block((place := Value(_COUNT, "counter"),))) as poll:
        load = ops.AtomicGlobal(*_word(b, counters, place), "load", order="acquire")
        early = b.less(b.value(load, _COUNT), goal)
        with b.when(early):
            b.emit(ops.Pause())
        poll.yields = (b.select(early, place, b.add(place, step)),)
    b.emit(ops.While((first,), test, poll), _COUNT)


def users_of_counters(launch: ops.Launch) -> dict[Block, Value]:
    """The bodies of the roles that signal or wait, or else the launch's, with their counters."""
    bodies = [role.body for role in launch.body.find(ops.Role)] or [launch.body]
    found = ((body, op) for body in bodies for op in body.walk())
    return {body: op.counters for body, op in found if isinstance(op, ops.Signal | ops.WaitFor)}


def leave(b: Threads, counters: Value, roles: int) -> None:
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
