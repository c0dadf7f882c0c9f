"""Runs the iterations that need no masks in a loop of their own.

    for %n in 0..%stop {                     for %n in 0..%stop - 127 { … %s … }
      %live = lt(iota(n), %stop - %n)   →    for %n in the rest { … select(%live, %s, -inf) … }
      … select(%live, %s, -inf) … }

It works from the comparisons themselves, so a causal mask that the author wrote leaves the main
loop just as the compiler's own do. Where masks would stop a parallel loop's accesses from being
vectors, the tiles inside the edges likewise get a branch of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.dtypes import bool_, int64
from warploom.ir.rewrite import Mapping, clone_block, dependencies, rewrite, values_in
from warploom.passes.analysis.accesses import aligned_width, contiguous_axis, uniform_width
from warploom.passes.analysis.affine import Affine, conjuncts, shortfall
from warploom.passes.analysis.facts import Facts, is_repeatable
from warploom.passes.canonicalize import fold
from warploom.passes.context import Context
from warploom.passes.cse import tidy


def split_edges(program: Program, context: Context) -> None:
    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        innermost = isinstance(op, ops.For) and not any(x.axis for x in op.body.find(ops.For))
        if isinstance(op, ops.For) and op.axis and innermost and op.counter.dtype == int64:
            return _split_loop(builder, op)
        return None

    rewrite(program.body, rule)
    facts = Facts(program)
    for launch in program.body.find(ops.Launch):
        if not launch.body.find(ops.Dot):
            loops = [loop for loop in launch.body.find(ops.For) if loop.unordered]
            tiles = [x.body for x in loops if not any(y in loops for y in x.body.walk())]
            for tile in tiles or [launch.body]:
                _split_tile(tile, facts)
    tidy(program)


def _assuming(block: Block, known: dict[Value, bool]) -> Block:
    """A simplified copy of a block in which some masks are constant."""
    mapping: Mapping = {}
    twin = clone_block(block, mapping)
    answers = {mapping[mask].op: answer for mask, answer in known.items()}

    def rule(builder: Builder, op: Op) -> Value | Sequence[Value] | None:
        if op in answers:
            return builder.broadcast(builder.constant(answers[op], bool_), op.result.tile)
        return fold(builder, op)

    rewrite(twin, rule)
    return twin


def _split_loop(builder: Builder, loop: ops.For) -> Sequence[Value] | None:
    inside = set(values_in(loop.body))
    # Each of these comparisons has one answer throughout while `rate * counter < room`.
    early: dict[Value, tuple[bool, int, Affine]] = {}
    for op in loop.body.find(ops.Apply):
        sum_ = shortfall(op.result)
        rate = sum_.terms.get(loop.counter, 0) if sum_ else 0
        if sum_ and rate and sum_.is_regular and inside & set(sum_.terms) == {loop.counter}:
            rising = sum_ if rate > 0 else Affine(-1) - sum_
            room = Affine(terms={loop.counter: abs(rate)}) - rising.highest
            early[op.result] = rate > 0, abs(rate), room
    # A mask for the low edge holds only from some iteration on, so it cannot end the main loop.
    hiding = {x for op in loop.body.walk() for x in conjuncts(getattr(op, "mask", None))}
    early = {mask: form for mask, form in early.items() if form[0] or mask not in hiding}
    limits = [(rate, room) for mask, (_, rate, room) in early.items() if mask.axes]
    if not limits:
        return None

    def implied(rate: int, room: Affine) -> bool:
        slacks = [room - other for own, other in limits if own == rate]
        return any(slack.is_constant and slack.constant >= 0 for slack in slacks)

    known = {mask: answer for mask, (answer, rate, room) in early.items() if implied(rate, room)}
    bounds = [builder.ceildiv(room.build(builder), rate) for rate, room in limits]
    stop = reduce(lambda a, b: builder.apply("min", a, b), bounds, loop.stop)
    main = ops.For(
        loop.start, stop, loop.step, loop.initial, _assuming(loop.body, known), loop.axis
    )
    done = builder.ceildiv(builder.apply("max", builder.sub(stop, loop.start), 0), loop.step)
    loop.start = builder.add(loop.start, builder.mul(done, loop.step))
    loop.initial = builder.emit(main, *(value.type for value in loop.results))
    return None


def _split_tile(block: Block, facts: Facts) -> None:
    narrowing = [
        mask
        for access in block.walk()
        if isinstance(access, ops.Load | ops.Store) and (axis := contiguous_axis(access))
        for mask in conjuncts(access.mask)
        if uniform_width(mask, axis, facts) < aligned_width(access, facts)
    ]
    inside, known, reaches, recipe = set(values_in(block)), {}, [], set()
    steady = set(block.arguments)
    for op in block.ops:
        if is_repeatable(op, facts.written) and inside.intersection(op.operands) <= steady:
            steady.add(op.result)
    for mask in narrowing:
        sum_ = shortfall(mask)
        if sum_ and sum_.is_regular and sum_.terms and inside.intersection(sum_.terms) <= steady:
            known[mask] = True
            reaches.append(sum_.highest)
            recipe.update(dependencies(sum_.terms, block.ops))
    if not known or block.yields or not inside.issuperset(known):
        return
    edge = Block((), [op for op in block.ops if op not in recipe])
    builder = Builder(block, block.ops[-1].location)
    block.ops = [op for op in block.ops if op in recipe]
    interior = builder.all_of([builder.less(reach.build(builder), 0) for reach in reaches])
    assert interior
    builder.emit(ops.If(interior, _assuming(edge, known), edge))
