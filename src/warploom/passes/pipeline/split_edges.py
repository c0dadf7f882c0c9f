"""Runs the iterations that need no masks in a loop of their own.

    for %n in 0..%stop {                     for %n in 0..%stop - 127 { … %s … }
      %live = lt(iota(n), %stop - %n)   →    for %n in the rest { … select(%live, %s, -inf) … }
      … select(%live, %s, -inf) … }

It works from the comparisons themselves, so a mask that the author wrote leaves the main loop just
as the compiler's own do. If masked iterations also come first, as in a sliding window, an outer
loop lets one copy of the masked body serve both edges:

    for %edge in 0..2 {
      for %n in the first or the last iterations { … select(%live, %s, -inf) … }
      for %n in those between, or in none { … %s … } }

Where masks would stop a parallel loop's accesses from being vectors, the tiles inside the edges
likewise get a branch of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.dtypes import bool_, int32, int64
from warploom.ir.rewrite import Mapping, clone_block, dependencies, rewrite, values_in
from warploom.passes.analysis.accesses import aligned_width, contiguous_axis, uniform_width
from warploom.passes.analysis.comparisons import conjuncts, inequality, plain_comparisons
from warploom.passes.analysis.dense_rows import dense_rows, uniform_rows
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.analysis.moving_masks import MovingMasks
from warploom.passes.analysis.trip_counts import trips
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.simplify.canonicalize import fold
from warploom.passes.simplify.cse import tidy


def split_edges(program: Program, context: Context) -> None:
    rewrite(program.body, partial(plain_comparisons, ValueRanges(program)))
    rewrite(program.body, partial(_split_loop, ValueRanges(program), context))
    ranges = ValueRanges(program)
    for launch in program.body.find(ops.Launch):
        if not launch.body.find(ops.Dot):
            loops = [loop for loop in launch.body.find(ops.For) if loop.unordered]
            tiles = [x.body for x in loops if not any(y in loops for y in x.body.walk())]
            for tile in tiles or [launch.body]:
                _split_tile(tile, ranges)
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


def _split_loop(
    ranges: ValueRanges, context: Context, builder: Builder, loop: Op
) -> Sequence[Value] | None:
    if not isinstance(loop, ops.For) or not loop.axis or loop.counter.dtype != int64:
        return None
    if any(inner.axis for inner in loop.body.find(ops.For)) or loop.body.find(ops.CopyRows):
        return None
    # Without a dot, a loop waits for memory, and the low edge's masks cost it little.
    has_dot = bool(loop.body.find(ops.Dot))
    masks = MovingMasks(loop, ranges, may_start_late=has_dot)
    for mask, reason in masks.staying.items():
        if has_dot and mask.op and mask not in masks.known:
            text = f"a mask or bounds check stays in the main loop, as {reason}"
            context.remark(mask.op.location, "mask", text)
    if not masks.goals:
        return None
    first, last = masks.build(builder)
    main, types = _assuming(loop.body, masks.known), [value.type for value in loop.results]

    def run(body: Block, start: Value, stop: Value, state: Sequence[Value]) -> tuple[Value, ...]:
        # The masks that stay can be compared as int32 only if the counter keeps its known range.
        if body is loop.body and not ranges.interval(start).is_moderate:
            start = builder.apply("max", start, loop.start)
            stop = builder.apply("min", stop, loop.stop)
        return builder.emit(ops.For(start, stop, loop.step, tuple(state), body, loop.axis), *types)

    def counter_after(start: Value, stop: Value) -> Value:
        done = trips(builder, ranges, start, stop, loop.step)
        return builder.add(start, builder.mul(done, loop.step))

    if not masks.starts_late:
        resume = counter_after(loop.start, last)
        return run(loop.body, resume, loop.stop, run(main, loop.start, last, loop.initial))
    begin = counter_after(loop.start, builder.apply("min", first, last))
    resume = counter_after(begin, last)
    zero, one, two = (builder.constant(number, int32) for number in range(3))
    carried = [Value(value.type, value.hint) for value in loop.carried]
    with builder.inside(Block((Value(zero.type, "edge"), *carried))) as edges:
        either = partial(builder.select, builder.equal(edges.arguments[0], zero))
        state = run(loop.body, either(loop.start, resume), either(begin, loop.stop), carried)
        edges.yields = run(main, begin, either(resume, begin), state)
    return builder.emit(ops.For(zero, two, one, loop.initial, edges), *types)


def _narrowing(access: ops.Load | ops.Store, ranges: ValueRanges) -> list[Value]:
    """The parts of an access's mask that may change within the widest of its vectors."""
    masks = conjuncts(access.mask)
    if rows := dense_rows(access, ranges):
        return [x for x in masks if uniform_rows(x, rows, ranges) < rows.run]
    axis, width = contiguous_axis(access), aligned_width(access, ranges)
    layout = access.tile.layout
    if not axis or not layout or layout.run(axis, access.tile.sizes[axis]) == 1:
        return []
    return [x for x in masks if uniform_width(x, axis, ranges) < width]


def _split_tile(block: Block, ranges: ValueRanges) -> None:
    narrowing = [
        mask
        for access in block.walk()
        if isinstance(access, ops.Load | ops.Store)
        for mask in _narrowing(access, ranges)
    ]
    inside, steady = set(values_in(block)), set(block.arguments)
    for op in block.ops:
        if is_repeatable(op, ranges.written) and inside.intersection(op.operands) <= steady:
            steady.add(op.result)
    known = {
        mask: form
        for mask in narrowing
        if (form := inequality(mask, ranges)) and form.is_regular and form.shortfall.terms
        if inside.intersection(form.terms) <= steady
    }
    if not known or block.yields or not inside.issuperset(known):
        return
    recipe = set(dependencies((x for form in known.values() for x in form.terms), block.ops))
    edge = Block((), [op for op in block.ops if op not in recipe])
    builder = Builder(block, block.ops[-1].location)
    block.ops = [op for op in block.ops if op in recipe]
    interior = builder.all_of([x for form in known.values() for x in form.everywhere(builder)])
    assert interior
    builder.emit(ops.If(interior, _assuming(edge, dict.fromkeys(known, True)), edge))
