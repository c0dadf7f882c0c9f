"""Computes the reductions along a `whole` axis in one serial loop, even if some need the others.

    %top = reduce(max, %s, n)            %top, %total, %acc = for %n {
    %e = exp(sub(%s, %top))                %new = max(%top, reduce(max, %s, n))
    %total = reduce(add, %e, n)    →       %e, %shrink = exp(%s - %new), exp(%top - %new)
    %out = dot(%e / %total, %v, n)         yield %new, %total * %shrink + reduce(add, %e, n),
                                                 dot(%e, %v, n, accumulator=%acc * %shrink) }
                                         %out = %acc * (1 / %total)

A later sum joins the loop if `separate.py` can part it from the earlier results. The loop leaves
out the tiles that a mask hides. The pass does this for open axes, and `reread` for long ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import compress
from math import inf, nan

import numpy as np

from warploom.errors import LimitError
from warploom.ir import Axis, Block, Builder, DType, Op, Program, Tile, Value, constant_of, ops
from warploom.ir.aliasing import read_only
from warploom.ir.arithmetic import Number
from warploom.ir.dtypes import float32, int64
from warploom.ir.rewrite import (
    blocks_in,
    captures,
    clone,
    dependencies,
    inline,
    inputs,
    rewrite,
    substitute,
    users,
    values_in,
    written_tensors,
)
from warploom.ir.types import labels
from warploom.passes.analysis.comparisons import plain_comparisons
from warploom.passes.analysis.formulas import BASES, Formula, Formulas, Term, following, weight
from warploom.passes.analysis.hidden_tiles import VisibleRange, hiding_masks
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.products import LONGEST_MATRIX_SIDE
from warploom.passes.analysis.reductions import LONGEST_REPEATED
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.simplify.axes import axis_names, fresh_axis, rename_axes, start_at
from warploom.passes.simplify.cse import drop_unused, tidy
from warploom.passes.simplify.hoist import hoist_scalars
from warploom.passes.simplify.separate import Piece, Separator, extreme

_SAMPLES = LONGEST_REPEATED
"""The positions, spread evenly along the axis, from which a pivot is estimated."""
_BY_POSITION = ops.Constant | ops.Measure | ops.Iota | ops.Apply | ops.Broadcast | ops.For | ops.If


def one_pass(program: Program, context: Context) -> None:
    products = {axis for dot in program.body.find(ops.Dot) for axis in dot.result.tile.sizes}
    if products and program.body.find(ops.Take):
        rewrite(program.body, partial(_take_by_a_sum, products))
    for whole in [op for op in program.body.find(ops.Whole) if op.stop]:
        loops = [x for x in outer_loops(program) if _mentions(x.body, whole.axis)]
        passes = [fuse_reductions(program, loop, whole.axis, context) for loop in loops]
        if _mentions(program.body, whole.axis) or max(passes, default=1) > 1:
            message = f"the open axis {whole.axis!r} takes more than one pass of reductions"
            raise LimitError(message, whole.location, "give it a fixed extent")
        for block in blocks_in(program.body):
            block.ops = [op for op in block.ops if op is not whole]


def _take_by_a_sum(products: set[str], b: Builder, op: Op) -> Value | None:
    """One element of each long row of a product, as a reduction that can share the others' loop."""
    if not isinstance(op, ops.Take) or op.axis not in products or op.extent <= LONGEST_MATRIX_SIDE:
        return None
    if op.result.type != op.tile.tile.without(op.axis) or op.result.dtype.bits < 32:
        return None
    is_chosen = b.equal(b.iota(Axis(op.axis)), op.index)
    return b.reduce("add", b.select(is_chosen, op.tile, 0), op.axis)


def _mentions(block: Block, axis: str) -> bool:
    return any(Axis(axis) in value.axes for value in values_in(block))


def fuse_reductions(program: Program, loop: ops.Parallel, axis: str, context: Context) -> int:
    """Give loops to the reductions along an axis that gain by it, and count those loops."""
    made: list[ops.For] = []
    for block in list(blocks_in(loop.body)):
        for first in [op for op in block.ops if _reduces(op, axis)]:
            if first in block.ops and (
                walk := _Walk(program, loop, block, axis).run(first, context)
            ):
                made.append(walk)
    drop_unused(loop.body)
    for walk in reversed(made):
        _drop_idle_values(walk, loop.body)
        drop_unused(loop.body)
    if made:
        hoist_scalars(program.body)
        tidy(program)
    return len(made)


def _reduces(op: Op, axis: str) -> bool:
    return isinstance(op, ops.Reduce | ops.Dot) and op.axis == axis


def _positions(block: Block, axis: str) -> list[Op]:
    """The positions along other axes, which cost less to compute in a loop than to keep."""
    found: dict[Op | None, None] = {}
    for op in block.walk():
        if isinstance(op, ops.Iota | ops.Apply) and op.result.axes and op.result.dtype == int64:
            is_own = Axis(axis) in op.result.axes
            if not is_own and all(x.op in found or not x.axes for x in op.operands):
                found[op] = None
    return [op for op in found if op]


def _weigh_last(body: Block) -> None:
    """Start with the reductions that need no weights, which can then replace their scores."""
    powers = [op.result for op in body.ops if getattr(op, "function", "") in BASES]
    weighted = following(powers, body.ops)
    plain = [x for op in body.ops if isinstance(op, ops.Reduce) for x in op.results]
    first = dependencies([x for x in plain if x not in weighted], body.ops)
    body.ops = [*dict.fromkeys(first + body.ops)]


def _far(top: Value) -> float:
    """The finite number that a maximum or a minimum is least likely to be."""
    limits = np.finfo(top.dtype.numpy)
    return float(limits.min if extreme(top) == "max" else limits.max)


def _drop_idle_values(loop: ops.For, around: Block) -> None:
    uses, kept = users(around), [False] * len(loop.results)
    needed = {result for result in loop.results if uses[result]}
    for _ in kept:
        kept = [x in needed or y in needed for x, y in zip(loop.results, loop.carried, strict=True)]
        recipe = dependencies(compress(loop.body.yields, kept), loop.body.ops)
        needed.update(value for op in recipe for value in inputs(op))
    loop.results, loop.initial = (tuple(compress(x, kept)) for x in (loop.results, loop.initial))
    loop.body.arguments = loop.counter, *compress(loop.carried, kept)
    loop.body.yields = tuple(compress(loop.body.yields, kept))


class _Walk:
    """One loop, at the place of the first reduction that it stands for."""

    def __init__(self, program: Program, loop: ops.Parallel, block: Block, axis: str) -> None:
        self.program, self.block, self.axis = program, block, axis
        self.written, self.taken = written_tensors(loop.body), axis_names(program)
        self.makers = self._find_makers(loop.body)
        self._repeated = [*_positions(loop.body, axis), *self.makers]
        self.whole = next(op for op in program.body.find(ops.Whole) if op.axis == axis)
        self.before, self.inside = Builder(Block()), Builder(Block((Value(Tile(int64), axis),)))
        self.stop = self.whole.stop or self.before.constant(self.whole.extent)
        self.loop = ops.For(self.stop, self.stop, self.stop, (), self.inside.block, axis)

        self.late: set[Value] = set()
        self.tops: dict[Value, Value] = {}
        self.formulas = Formulas((), self.late)
        self.members: list[Op] = []
        self.identities: dict[Value, Number] = {}
        """What each tile takes in, and the number that would change nothing."""
        self._copies: dict[Value, Value] = {}
        self._running: dict[Value, tuple[Value, Value]] = {}
        self._floors: dict[Value, tuple[Value, ...]] = {}
        self._totals: dict[Value, tuple[Value, bool]] = {}
        """For a top, the sum of its weights, and whether those are known to shrink."""
        self._lasts: dict[Value, Value] = {}
        self._pivots: dict[Value, tuple[Value, Value] | None] = {}

    def _find_makers(self, block: Block) -> list[Op]:
        """The ops whose results have the axis. A loop that carries it counts as one."""
        found = []
        for op in block.ops:
            if any(Axis(self.axis) in value.axes for value in op.results):
                found.append(op)
            else:
                found += [maker for inner in op.blocks for maker in self._find_makers(inner)]
        return found

    def run(self, first: Op, context: Context) -> ops.For | None:
        place = self.block.ops.index(first)
        self.rest = rest = self.block.ops[place:]
        self.before.location = self.loop.location = first.location
        after, results, new_rest = Builder(Block()), dict[Value, Value](), list[Op]()
        separator, left_out = Separator(self, self.formulas, after), []
        for op in rest:
            totals = None
            if _reduces(op, self.axis) and self._can_join(op):
                self.inside.location = after.location = op.location
                totals = self._join(op, separator)
                left_out += [] if totals else [op]
            new_rest += after.block.ops if totals else [*after.block.ops, op]
            after.block.ops = []
            if totals:
                self.members.append(op)
                results |= zip(op.results, totals, strict=True)
                self.late |= following(op.results, rest)
            elif op is first:
                return None
            self._note_top(op)
        start, stop = self._visible_part(context)
        is_plain = len(self.members) == 1 and not any(op.blocks for op in self.loop.body.ops)
        label = labels(self.axis)[0]
        for op in left_out:
            text = "takes a pass of its own, as it does not separate from the earlier reductions"
            context.remark(op.location, "schedule", f"{label}: this {text}")
        if is_plain and not self.whole.stop and not start and stop is self.stop:
            return None
        if len(self.members) > 1:
            text = f"{label}: walked in tiles, with {len(self.members)} reductions in one pass"
            context.remark(first.location, "schedule", text)

        self._finish(self.loop, start or self.before.constant(0), stop)
        hoisted = dependencies(captures(self.before.block), rest)
        new_rest = [op for op in new_rest if op not in hoisted]
        self.block.ops[place:] = [*hoisted, *self.before.block.ops, *new_rest]
        substitute(self.block, results)
        return self.loop

    def _can_join(self, op: Op) -> bool:
        """Whether all that a reduction needs can be computed a tile at a time, or beforehand."""
        makers, rest = set(self.makers), set(self.rest)
        among = [*(x for x in self.makers if x not in rest), *self.rest]
        needed = [x for x in dependencies(inputs(op), among) if x not in self.members]
        for each in (inner for x in needed for inner in x.walk()):
            is_read = isinstance(each, ops.Load) and read_only(each.tensor, self.written)
            is_across = isinstance(each, ops.Reduce | ops.Scan | ops.Dot) and each.axis != self.axis
            if not (is_read or is_across or isinstance(each, _BY_POSITION)):
                return False
        tiles = {x for each in (op, *needed) for x in inputs(each) if Axis(self.axis) in x.axes}
        made = [x for each in needed if each in makers for x in each.results]
        return tiles <= set(made) and all(Axis(self.axis) in x.axes for x in made)

    def _join(self, op: Op, separator: Separator) -> Sequence[Value] | None:
        """Add a reduction to the loop, and give its results."""
        b = self.inside
        if isinstance(op, ops.Reduce) and op.kind != "add":
            if not self.late.isdisjoint(op.operands):
                return None
            tiles = tuple(map(self.early, op.tiles))
            own = b.emit(replace(op, tiles=tiles), *op.total_types)
            olds = [Value(x.type) for x in own]
            news = b.combine(op.monoid, olds, own, op.captures)
            self.identities |= zip(tiles, op.monoid.identity, strict=True)
            firsts = self.before.identity(op.monoid, op.total_types[0])
            return [self._carry(*each) for each in zip(firsts, olds, news, strict=True)]

        assert isinstance(op, ops.Reduce | ops.Dot)
        operands = [op.tile] if isinstance(op, ops.Reduce) else [op.a, op.b]
        sides = [separator.pieces(x) or [] for x in operands]
        extra = op.accumulator if isinstance(op, ops.Dot) else None
        if not all(sides) or extra in self.late:
            return None
        if isinstance(op, ops.Reduce):
            terms = [(piece, [piece]) for piece in sides[0]]
        elif (both := separator.times(*sides)) and len(sides[0]) == len(sides[1]) == 1:
            terms = [(both[0], [*sides[0], *sides[1]])]
        else:
            return None
        if any(x.top and self.early(self.tops[x.top]) in x.inner for x, _ in terms):
            return None  # Scores that a mask has made huge would overflow while they weigh 1.
        after, total = separator.after, extra
        for piece, parts in terms:
            pairs = zip(parts, operands, strict=True)
            tiles = tuple(b.broadcast(separator.product(x, y.dtype), y.tile) for x, y in pairs)
            inner = self._sum(op, tiles, piece)
            term = self._scaled(after, inner, piece)
            if piece.top and piece.is_unguarded:
                is_plain = len(tiles) == 1 and getattr(tiles[0].op, "function", "") in BASES
                if is_plain and piece.top not in self._floors:
                    self._totals[piece.top] = inner, self._shrinks(piece)
                if not self._is_ratio(op):
                    is_empty = self._has_no_scores(after, piece.top)
                    term = after.select(
                        after.apply("and", is_empty, self._has_terms(piece, after)), nan, term
                    )
            total = after.add(total, term) if total else term
        assert total
        return [total]

    def _has_no_scores(self, b: Builder, top: Value) -> Value:
        """Whether a row's weights are all `exp(-inf - -inf)`. Their total tells that for free."""
        if top not in self._totals:
            return b.equal(top, -inf if extreme(top) == "max" else inf)
        total, shrinks = self._totals[top]
        overflowed = b.apply("and", b.equal(total, inf), b.equal(self._lasts[top], _far(top)))
        return b.equal(total, 0.0) if shrinks else b.apply("or", b.equal(total, 0.0), overflowed)

    def _has_terms(self, piece: Piece, after: Builder) -> Value:
        """Whether a row has any position that a piece's masks leave."""
        b, before = self.inside, self.before
        if not (mask := b.all_of(piece.masks)):
            return after.less(0, self.stop)
        like = Tile.of(float32, (*mask.axes, Axis(self.axis)))
        shown = b.select(b.broadcast(mask, like), b.constant(1, float32), 0)
        self.identities[shown] = 0
        old = Value(like.without(self.axis))
        new = b.apply("max", old, b.reduce("max", shown, self.axis))
        none = before.broadcast(before.constant(0, float32), old.tile)
        return after.less(0, self._carry(none, old, new))

    def _shrinks(self, piece: Piece) -> bool:
        """Whether its weights are known to fall with their distance from its top."""
        assert piece.top
        rate = constant_of(self.rate(piece.rate, piece.top.dtype)) or 0
        return rate > 0 if extreme(piece.top) == "max" else rate < 0

    def _is_ratio(self, op: ops.Reduce | ops.Dot) -> bool:
        """Whether a sum only counts in quotients of weights, where 0 / 0 is NaN by itself."""
        formulas, uses = Formulas(self.tops, self.late), users(self.block)[op.result]
        quotients = [x for x in uses if isinstance(x, ops.Apply) and "div" in x.function]
        return formulas.is_free(formulas.of(op.result)) or (
            len(quotients) == len(uses)
            and all(formulas.is_free(formulas.of(x.result)) for x in quotients)
        )

    def _sum(self, op: ops.Reduce | ops.Dot, tiles: Sequence[Value], piece: Piece) -> Value:
        b, old = self.inside, Value(op.result.type)
        kept = old
        if piece.top:
            was, now = self._running[piece.top]
            rate, may_grow = self.rate(piece.rate, now.dtype), not self._shrinks(piece)
            moved = b.sub(was, now)
            if piece.masks:  # They may hide the infinite score that the top has reached.
                moved = b.select(b.equal(was, now), 0.0, moved)
            kept = b.mul(old, b.cast(weight(b, moved, rate, may_grow), old.dtype))
        if isinstance(op, ops.Dot):
            own = b.value(replace(op, a=tiles[0], b=tiles[1], accumulator=None), old.type)
            new = b.value(replace(op, a=tiles[0], b=tiles[1], accumulator=kept), old.type)
        else:
            own, new = tiles[0], b.add(kept, b.reduce("add", tiles[0], self.axis))
        self.identities[own] = 0
        zero = self.before.broadcast(self.before.constant(0, old.dtype), old.tile)
        return self._carry(zero, old, new)

    def _scaled(self, after: Builder, total: Value, piece: Piece) -> Value:
        """A sum times its outer factor. A sum of nothing stays 0, whatever that is."""
        if not piece.outer:
            return total
        outer = after.cast(piece.outer, total.dtype)
        if piece.masks:
            return after.select(after.equal(total, 0.0), total, after.mul(total, outer))
        return after.mul(total, after.select(after.less(0, self.stop), outer, 0.0))

    def _carry(self, first: Value, old: Value, new: Value) -> Value:
        loop = self.loop
        loop.initial += (first,)
        loop.body.arguments += (old,)
        loop.body.yields += (new,)
        loop.results += (Value(old.type, op=loop),)
        return loop.results[-1]

    def early(self, value: Value) -> Value:
        missing = [op for op in self._repeated if op.results[0] not in self._copies]
        self.inside.block.ops += [clone(op, self._copies) for op in dependencies([value], missing)]
        return self._copies.get(value, value)

    def _note_top(self, op: Op) -> None:
        """A maximum stays one to measure from if it is raised to a floor, such as a sink's."""
        match op:
            case ops.Reduce("max" | "min", (tile,)) if op in self.members and tile.dtype.is_float:
                self.tops[op.result] = tile
            case ops.Apply("max" | "min" as function, arguments):
                for top, floor in arguments, arguments[::-1]:
                    fits = top in self.tops and top.type == op.result.type
                    if fits and extreme(top) == function and floor not in self.late:
                        self.tops[op.result] = self.tops[top]
                        self._floors[op.result] = (*self._floors.get(top, ()), floor)
        self.formulas.references.update(self.tops)

    def running(self, top: Value) -> Value:
        """It starts from a finite number, so that no tile has to test for `-inf - -inf`."""
        if top not in self._running:
            b, before, old, kind = self.inside, self.before, Value(top.type, "top"), extreme(top)
            own = b.reduce(kind, self.early(self.tops[top]), self.axis)
            self._running[top] = old, b.apply(kind, old, own)
            far = before.constant(_far(top), top.dtype)
            first = reduce(partial(before.apply, kind), self._floors.get(top, ()), far)
            self._lasts[top] = self._carry(before.broadcast(first, top.tile), *self._running[top])
        return self._running[top][1]

    def rate(self, formula: Formula, dtype: DType) -> Value:
        return self.formulas.build(self.before, formula, dtype)

    def pivot(self, value: Value) -> tuple[Value, Value] | None:
        if value not in self._pivots:
            self._pivots[value] = None
            if self._is_mean(value) and (estimate := self._estimate(value)):
                # It leaves through the loop, so that a merge of shares gets the very same bits.
                before, old = self.before, Value(value.type, "pivot")
                first = before.broadcast(before.constant(-inf, value.dtype), value.tile)
                last = self._carry(first, old, self.inside.apply("max", old, estimate))
                self._pivots[value] = estimate, last
        return self._pivots[value]

    def _estimate(self, value: Value) -> Value | None:
        """What a function of plain sums comes to, if a sample is taken for the whole axis."""
        steps = [op for op in self.rest if self.late.intersection(op.results)]
        recipe = dependencies([value], steps)
        sums = [op for op in recipe if isinstance(op, ops.Reduce) and op in self.members]
        makers = dependencies([op.tile for op in sums], self.makers)
        is_plain = all(op.kind == "add" and op.tile not in self.late for op in sums)
        if not is_plain or any(op.blocks or isinstance(op, ops.Dot) for op in recipe + makers):
            return None
        b, counter = self.before, Value(Tile(int64), "sample")
        olds = [Value(op.result.type) for op in sums]
        with b.inside(Block((counter, *olds))) as body:
            tiles = inline(b, Block((), makers, tuple(op.tile for op in sums)), ())
            totals = (b.reduce("add", tile, self.axis) for tile in tiles)
            body.yields = tuple(map(b.add, olds, totals))
        with b.inside(Block()) as spread:
            iota = b.iota(Axis(self.axis))
            odd = b.add(b.mul(b.add(counter, iota), 2), 1)
            first = b.sub(b.floordiv(b.mul(odd, self.stop), 2 * _SAMPLES), iota)
        start_at(body, self.axis, first)
        body.ops[:0] = spread.ops
        zeros = tuple(b.broadcast(b.constant(0, x.dtype), x.tile) for x in olds)
        loop = ops.For(b.constant(0), b.constant(_SAMPLES), self.stop, zeros, body, self.axis)
        self._name(loop, "_sample")
        known = {}
        for op, total in zip(sums, b.emit(loop, *(x.type for x in olds)), strict=True):
            if not total.dtype.is_float:
                known[op.result] = b.floordiv(b.mul(total, self.stop), _SAMPLES)
            else:
                known[op.result] = b.mul(total, b.mul(b.cast(self.stop, total.dtype), 1 / _SAMPLES))
        b.block.ops += [clone(op, known) for op in recipe if op not in sums]
        return b.select(b.less(b.apply("abs", known[value]), inf), known[value], 0.0)

    def _is_mean(self, value: Value) -> bool:
        """A sum that is divided by less than the extent has few terms, which a sample may miss."""
        match Formulas((), set()).of(value):
            case ((Term(((_, 1),), ()), share),):
                return not self.whole.stop and abs(share) * self.whole.extent < 1.01
        return False

    def _visible_part(self, context: Context) -> tuple[Value | None, Value]:
        """Where the loop starts, if not at 0, and where it stops."""
        b, body, ranges = self.before, self.loop.body, ValueRanges(self.program)
        rewrite(body, partial(plain_comparisons, ranges))
        masks = list(hiding_masks(body, self.identities))
        visible = VisibleRange(b, self.axis, ranges, body)
        ends = visible.of_all(masks)
        for mask, _ in masks if any(ends) else ():
            text = "the tiles that this mask hides are skipped"
            context.remark((mask.op or self.loop).location, "mask", text)
        return visible.within(ends, self.stop)

    def _finish(self, loop: ops.For, start: Value, stop: Value) -> None:
        loop.start, loop.stop = start, stop
        _weigh_last(loop.body)
        start_at(loop.body, self.axis, loop.counter)
        for inner in loop.body.find(ops.For):
            if inner.axis:
                substitute(inner.body, {inner.step: self._name(inner, inner.axis)})
        self._name(loop, self.axis)
        self.before.block.ops.append(loop)

    def _name(self, loop: ops.For, label: str) -> Value:
        """Give a loop an axis of its own, and that axis's step."""
        name = fresh_axis(label, self.taken)
        rename_axes(loop.body, {loop.axis or "": name})
        loop.axis, loop.step = name, self.before.value(ops.TileSize(name), Tile(int64))
        return loop.step
