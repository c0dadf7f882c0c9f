"""Gives an axis to a `range` loop that only gathers sums, maxima or minima, for lanes to share.

for %p (%sum) {                          for %p (%sum), axis=_p {
  %x = load(%t, [%p]) : f32        →       %x = load(%t, [%p + _p]) : f32[_p]
  yield add(%sum, %x) }                    yield add(%sum, reduce(add, %x, _p)) }
"""

from __future__ import annotations

from warploom.ir import Axis, Block, Builder, Tile, Value, constant_of, ops
from warploom.ir.dtypes import int64
from warploom.ir.rewrite import users
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.schedule.lockstep import Lockstep, only_reads

_Fold = tuple[ops.Combiner, Value]


def folds(loop: ops.For, ranges: ValueRanges) -> list[_Fold] | None:
    """Each carried value's combiner and the term that it takes in, if that is all that it does."""
    body, found = loop.body, list[_Fold]()
    if loop.axis or constant_of(loop.step) != 1 or not body.find(ops.Load):
        return None
    is_nest = any(isinstance(op, ops.For | ops.While) for op in body.walk())
    if is_nest or not only_reads(loop, ranges.written):
        return None
    uses = users(body)
    for old, new in zip(loop.carried, body.yields, strict=True):
        match new.op:
            case ops.Apply("add" | "max" | "min" as combiner, (a, b)) if (
                uses[old] == [new.op] and uses[new] == [body] and new.dtype.bytes >= 4
            ):
                found.append((combiner, b if a is old else a))
            case _:
                return None
    return found


def give_axis(host: Builder, loop: ops.For, axis: str, ranges: ValueRanges) -> None:
    """Change a loop that has `folds`."""
    old, terms = loop.body, folds(loop, ranges)
    assert terms is not None
    b = Builder(Block(old.arguments), loop.location)
    lanes = Lockstep(b, old, {loop.counter: b.add(loop.counter, b.iota(Axis(axis)))}, ranges)
    lanes.run(op for op in old.ops if set(op.results).isdisjoint(old.yields))
    for carried, (combiner, term) in zip(loop.carried, terms, strict=True):
        total = b.reduce(combiner, lanes.widened(lanes.get(term), lanes.axes), axis)
        b.block.yields += (b.apply(combiner, carried, total),)
    loop.body, loop.axis, loop.step = b.block, axis, host.value(ops.TileSize(axis), Tile(int64))
