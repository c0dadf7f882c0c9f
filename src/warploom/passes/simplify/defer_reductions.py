"""Moves the reductions that a loop only gathers to its end, so that its threads never meet.

    %total = for %k (%acc = %first) {             %parts = for %k (%acc = 0 : f32[k, m]) {
      yield add(%acc, reduce(add, %x, k))    →      yield add(%acc, %x) }
    }                                             %total = add(%first, reduce(add, %parts, k))

The price is a register for each element that a thread holds, so it stops at a budget.
The combiner must commute, since each position of the tile gathers its own elements first.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from warploom.ir import Block, Builder, Op, Program, Value, constant_of, ops
from warploom.ir.carries import carriers
from warploom.ir.rewrite import Uses, dependencies, rewrite, users
from warploom.passes.analysis.dots import has_few_rows
from warploom.passes.analysis.streams import streams_in
from warploom.passes.context import Context
from warploom.passes.simplify.cse import drop_unused, tidy

_MOST_REGISTERS = 64
_SHARE_OF_REGISTERS = 3
"""The parts take at most a third of what a thread may have."""


def defer_reductions(program: Program, context: Context) -> None:
    target = context.target
    for launch in program.body.find(ops.Launch):
        if launch.spread:
            continue
        threads = launch.warps * target.lanes
        each = target.registers_per_multiprocessor // (threads * (launch.resident or 1))
        budget = 4 * threads * min(each // _SHARE_OF_REGISTERS, _MOST_REGISTERS)
        rewrite(launch.body, _Deferrer(budget, bool(launch.body.find(ops.Dot))).rule)
        if launch.cooperative:  # No other block runs while its warps wait for one another.
            rewrite(launch.body, _defer_rescaled)
    tidy(program)


def _defer_rescaled(b: Builder, loop: Op) -> list[Value] | None:
    """A softmax's `total * shrink + sum(p)`, where the rows are so few that warps share them."""
    if not isinstance(loop, ops.For) or not any(map(has_few_rows, loop.body.find(ops.Dot))):
        return None
    uses, body = users(loop.body), loop.body
    for place, old in enumerate(loop.carried):
        found = _rescaled_sum(old, body.yields[place], uses)
        if found and found[1] in body.ops and constant_of(loop.initial[place]) == 0:
            scaled, op = found
            parts, inner = Value(op.tile.type, "parts"), Builder(body, op.location)
            shrunk = inner.mul(*(parts if x is old else x for x in scaled.arguments))
            body.yields = _with(body.yields, place, inner.add(shrunk, op.tile))
            body.arguments = _with(body.arguments, place + 1, parts)
            loop.initial = _with(loop.initial, place, b.identity(op.monoid, parts.tile)[0])
            drop_unused(body)
            results = b.emit(loop, *(value.type for value in loop.carried))
            return list(_with(results, place, b.reduce("add", results[place], op.axis)))
    return None


def _rescaled_sum(old: Value, new: Value, uses: Uses) -> tuple[ops.Apply, ops.Reduce] | None:
    """The product and the sum that are added to make a carried value, if nothing else sees them."""
    match uses[old], uses[new], new.op:
        case [ops.Apply("mul") as scaled], [Block()], ops.Apply("add", terms):
            for op in (x.op for x in terms if x.type == old.type):
                if isinstance(op, ops.Reduce) and op.kind == "add":
                    return (
                        (scaled, op) if uses[scaled.result] == uses[op.result] == [new.op] else None
                    )
    return None


def _with(values: tuple[Value, ...], place: int, value: Value) -> tuple[Value, ...]:
    return *values[:place], value, *values[place + 1 :]


class _Gathered(NamedTuple):
    """Carried values that take in nothing but one reduction's results, by its own combiner."""

    places: list[int]
    chain: list[ops.Reduce]
    """That reduction comes last, after those along other axes that lead to it."""


class _Deferrer:
    def __init__(self, budget: int, has_dots: bool) -> None:
        self.budget, self.spare_bytes, self.has_dots = budget, budget, has_dots

    def rule(self, b: Builder, loop: Op) -> list[Value] | None:
        if not isinstance(loop, ops.For) or not loop.carried:
            return None
        if streams_in(loop):
            self.spare_bytes = 2 * self.budget  # Its tile has no other use for registers.
        elif self.has_dots:
            return None  # The dots have better use for the registers.
        uses, body = users(loop.body), loop.body
        found = (_gathered(loop, op, uses) for op in body.ops if isinstance(op, ops.Reduce))
        deferred = [each for each in found if each and self.can_afford(each.chain[0])]
        if not deferred:
            return None

        firsts = loop.initial
        initial, carried, yields = list(firsts), list(loop.carried), list(body.yields)
        for places, (op, *_) in deferred:
            parts = [Value(tile.type, "parts") for tile in op.tiles]
            updated = _updated(Builder(body, op.location), loop, op, parts)
            ends = zip(places, b.identity(op.monoid, op.tile.tile), parts, updated, strict=True)
            for place, *values in ends:
                initial[place], carried[place], yields[place] = values
        loop.initial, body.yields = tuple(initial), tuple(yields)
        body.arguments = loop.counter, *carried
        drop_unused(body)
        results = list(b.emit(loop, *(value.type for value in carried)))
        for places, chain in deferred:
            totals = tuple(results[place] for place in places)
            for step in chain:
                b.location = step.location
                totals = b.emit(replace(step, tiles=totals), *step.total_types)
            totals = b.combine(chain[0].monoid, [firsts[place] for place in places], totals)
            for place, total in zip(places, totals, strict=True):
                results[place] = total
        return results

    def can_afford(self, op: ops.Reduce) -> bool:
        size = op.tile.tile.elements * sum(tile.dtype.bytes for tile in op.tiles)
        if size > self.spare_bytes:
            return False
        self.spare_bytes -= size
        return True


def _updated(b: Builder, loop: ops.For, op: ops.Reduce, parts: list[Value]) -> tuple[Value, ...]:
    """In a ragged loop, a mask goes on the update, which is then one predicated instruction."""
    match op.tile.op:
        case ops.Apply("select", (mask, tile, fill)) if (
            loop.mean_length and op.kind and (constant_of(fill),) == op.monoid.identity
        ):
            return (b.select(mask, b.apply(op.kind, parts[0], tile), parts[0]),)
    return b.combine(op.monoid, parts, op.tiles)


def _gathered(loop: ops.For, op: ops.Reduce, uses: Uses) -> _Gathered | None:
    if op.captures or not op.monoid.commutes or not (places := carriers(loop, op)):
        return None
    olds, news = ([values[x] for x in places] for values in (loop.carried, loop.body.yields))
    update = dependencies(news, [x for x in loop.body.ops if isinstance(x, ops.Apply)])
    seen = {*olds, *op.results}
    for each in update:
        seen.update(each.results if not seen.isdisjoint(each.operands) else ())
    is_private = all(x in update or x is loop.body for value in seen for x in uses[value])
    if not is_private or sum(value in seen for value in loop.body.yields) > len(places):
        return None
    chain = [op]
    while isinstance(step := chain[0].tile.op, ops.Reduce) and step in loop.body.ops:
        is_alone = all(len(uses[result]) == 1 for result in step.results)
        if step.monoid != op.monoid or step.results != chain[0].tiles or not is_alone:
            break
        chain.insert(0, step)
    return _Gathered(places, chain)
