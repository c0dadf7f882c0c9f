"""Shares a top-k along a long axis among blocks, and sorts only what may belong to it.

Cut the axis into groups of G neighbours. The k greatest elements lie in the k groups with the
greatest maxima, so one pass at the speed of memory leaves two short sorts.

    parallel m {                           parallel m, g {
      %x = load(%t, [%m + m, n])    →        store(%maxima, [m, g], max(load(%t, [m, G*g + j]), j))
      %v, %i = sort(%x, n, k) }            }
                                           parallel m {
                                             _, %groups = sort(load(%maxima, [m, g]), g, k)
                                             %n = G * take(%groups, k, c // G) + c % G
                                             %v, %i = sort(load(%t, [m, %n]), c, k, labels=%n) }

That needs a tile that is an element-wise function of loads. So a large dot or reduction that feeds
it, as in a search for nearest neighbours, first gets a loop of its own. Any other tile is stored
to a temporary, and one block does it all.

A `take` along a long axis likewise computes only the elements that it takes. A sort whose positions
nobody uses loses its labels.
"""

from __future__ import annotations

from copy import copy
from math import prod

from warploom.errors import LimitError
from warploom.ir import (
    Axis,
    Block,
    Builder,
    Index,
    Op,
    Program,
    Tile,
    Value,
    ops,
)
from warploom.ir.arithmetic import identity
from warploom.ir.dtypes import float32, int32, int64
from warploom.ir.rewrite import (
    dependencies,
    substitute,
    users,
    written_tensors,
)
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.products import LONGEST_MATRIX_SIDE
from warploom.passes.analysis.reordering import Keys
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule.choice import power_of_two_from
from warploom.passes.schedule.loop_fission import Fission, Rows
from warploom.passes.simplify.canonicalize import canonicalize
from warploom.passes.simplify.cse import drop_unused, tidy

SHORT = 4096
"""An axis of up to so many positions is sorted as it is."""
_LONGEST = 16384
"""The most keys that a block's registers hold."""
_WIDEST_DOT = 128
"""Beside a wider result of a dot, the registers have no room for its keys."""
_CHUNK = 8192
"""The most elements whose groups' maxima a block finds at once."""
_GROUP_SIZES = (2, 4, *range(8, 1025, 8))


def split_topk(program: Program, context: Context) -> None:
    if not any(isinstance(op, ops.Sort | ops.Take) for op in program.body.walk()):
        return
    done = set[Op]()
    while pending := [
        (loop, op)
        for loop in outer_loops(program)
        for op in loop.body.walk()
        if isinstance(op, ops.Sort | ops.Take) and op not in done
    ]:
        loop, op = pending[0]
        done.add(op)
        fission = Fission(program, loop, op.location)
        while _move_a_product(fission, op):
            drop_unused(program.body)
            fission = Fission(program, loop, op.location)
        if fission.ranges.wholes[op.axis] > SHORT:
            _Splitter(fission, op, context).run()
    drop_unused(program.body)
    uses, wholes = users(program.body), ValueRanges(program).wholes
    for op in program.body.find(ops.Sort):
        if op.labels and not uses[op.results[1]]:
            op.labels, op.limit, op.results = None, 0, op.results[:1]
        _check_length(op, wholes[op.axis], context)
    canonicalize(program, context)
    tidy(program)


def _check_length(op: ops.Sort, extent: int, context: Context) -> None:
    room = context.target.shared_per_block // Keys.of(op, context.target).bytes
    if extent > (most := min(power_of_two_from(room + 1) // 2, _LONGEST)):
        raise LimitError(
            f"this sorts {extent:,} elements at once, and a block of {context.target.name} can "
            f"sort {most:,} of them",
            op.location,
            f"use wl.topk with up to {most // 2:,} places, or sort pieces and merge them",
        )


def _group_size(extent: int, count: int) -> int | None:
    """The one that leaves the least to sort, if that is less than the whole axis."""

    def work(size: int) -> int:
        return power_of_two_from(-(-extent // size)) + power_of_two_from(count * size)

    sizes = [x for x in _GROUP_SIZES if 0 < count * x <= min(max(SHORT, 2 * count), extent - 1)]
    best = min(sizes, key=lambda x: (work(x), x.bit_count(), -x), default=None)
    return best if best and work(best) < power_of_two_from(extent) else None


def _move_a_product(fission: Fission, op: ops.Sort | ops.Take) -> bool:
    """Give a loop of its own to the last large dot or reduction that feeds an op, if one does."""
    wholes = fission.ranges.wholes

    def is_large(inner: Op) -> bool:
        if isinstance(inner, ops.Dot) and op.axis in inner.result.tile.sizes:
            widest = _WIDEST_DOT if isinstance(op, ops.Sort) else LONGEST_MATRIX_SIDE
            return wholes[op.axis] > widest
        if isinstance(inner, ops.Reduce) and op.axis in inner.results[0].tile.sizes:
            return prod(wholes.get(axis, 1) for axis in inner.tile.tile.sizes) > _CHUNK
        return False

    body = fission.loop.body
    uses, feeding = users(body), set(dependencies([op.tile], list(body.walk())))
    for maker in reversed([x for x in body.ops if x in feeding and any(map(is_large, x.walk()))]):
        for tile in (x for x in maker.results if op.axis in x.tile.sizes and uses[x]):
            recipe = None if fission.why_no_rows(tile.tile) else fission.recipe(tile)
            inner = Block((), recipe or []).walk()
            if recipe and not any(op.axis in _axes_of(x) or isinstance(x, ops.Sort) for x in inner):
                fission.compute_before(tile, op.axis, recipe)
                return True
    return False


def _axes_of(op: Op) -> list[str]:
    """Those along which it combines or moves elements."""
    return [op.axis] if isinstance(op, ops.Reduce | ops.Scan | ops.Dot | ops.Take) else []


class _Splitter:
    def __init__(self, fission: Fission, op: ops.Sort | ops.Take, context: Context) -> None:
        self.fission, self.op, self.context = fission, op, context
        self.wholes, self.body = fission.ranges.wholes, fission.loop.body
        self.extent, self.tile = self.wholes[op.axis], op.tile
        self.b = Builder(Block(), op.location)
        """For what goes before the op."""

    def run(self) -> None:
        b, op = self.b, self.op
        if isinstance(op, ops.Sort):
            self.split(op)
        elif self.is_elementwise():
            inside = b.apply("and", b.apply("le", 0, op.index), b.less(op.index, op.extent))
            found = b.select(inside, self.at(b, op.index), 0)
            substitute(self.body, {op.result: b.broadcast(found, op.result.tile)})
        self.fission.before(op, b.block)

    def along(self) -> list[Op]:
        """The ops with the axis that the tile is computed from."""
        every, axis = [*self.body.walk(), *self.b.block.ops], self.op.axis
        having = [op for op in every if any(axis in x.tile.sizes for x in op.results)]
        return dependencies([self.tile], having)

    def is_elementwise(self) -> bool:
        """Whether the tile can be computed again, for any positions."""
        recipe, written = self.along(), written_tensors(self.body)
        needed = [self.tile, *(value for op in recipe for value in op.operands)]
        makers = {x.op for x in needed if self.op.axis in dict(x.axes)}
        return all(is_repeatable(op, written) or isinstance(op, ops.InlinePtx) for op in makers)

    def at(self, b: Builder, positions: Value) -> Value:
        """The tile, computed afresh for these positions along its axis."""
        axis, found = self.op.axis, dict[Value, Value]()
        for original in self.along():
            op, result = copy(original), original.result
            op.map_operands(lambda value: found.get(value, value))
            kind = Tile.of(result.dtype, result.tile.without(axis).axes + positions.axes)
            if isinstance(op, ops.Load):
                op.indices = tuple(_index_at(b, index, axis, positions) for index in op.indices)
            if isinstance(op, ops.Iota):
                found[result] = b.cast(positions, result.dtype)
            else:
                found[result] = Builder(b.block, op.location).value(op, kind)
        return found[self.tile]

    def split(self, op: ops.Sort) -> None:
        fission, b, others = self.fission, self.b, self.tile.tile.without(op.axis)
        if not op.descending or not (size := _group_size(self.extent, self.wholes[op.places])):
            return
        if reason := fission.why_no_rows(others):
            self.context.remark(op.location, "grid", f"this top-k sorts its whole axis: {reason}")
            return
        recipe = fission.recipe(self.tile) if self.is_elementwise() else None
        along = set(self.along())
        uniform = [x for x in recipe or () if x not in along]
        is_shared = recipe and all(is_repeatable(x, set()) for x in uniform)
        groups, chunk = -(-self.extent // size), Value(Tile(int64), "chunk")
        maxima = fission.rows("maxima", others, groups)
        if is_shared:
            body = Block((*self.body.arguments, chunk), uniform)
            fission.emit(body, self.store_maxima(body, maxima, size))
            text = f"blocks share this top-k: a launch before it takes the maximum of each {size}"
        else:
            elements, body = fission.rows("elements", others, self.extent), Block((chunk,))
            elements.store(b, self.tile, Axis(op.axis))
            self.tile = elements.load(b, Axis(op.axis))
            chunks = b.constant(self.store_maxima(body, maxima, size))
            b.emit(ops.For(b.constant(0), chunks, b.constant(1), (), body))
            text = (
                "one block does each row of this top-k, through a temporary: its tile is not an "
                "element-wise function of tensors that the loop only reads"
            )
        self.context.remark(op.location, "grid", text)
        self.sort_best_groups(op, maxima, groups, size)

    def store_maxima(self, body: Block, maxima: Rows, size: int) -> int:
        """Fill a loop's body, whose last counter numbers chunks of groups. Give their count."""
        b, dtype = Builder(body, self.op.location), self.tile.dtype
        rows = prod(power_of_two_from(self.wholes.get(axis, 1)) for axis, _ in maxima.axes)
        count = max(_CHUNK // power_of_two_from(size) // rows, 1)
        group, member = self.fission.whole("_group", count), self.fission.whole("_member", size)
        first = b.mul(body.arguments[-1], count)
        positions = b.add(b.mul(b.add(first, b.iota(group)), size), b.iota(member))
        is_half = dtype.is_float and dtype.bits < 32
        elements = b.cast(self.at(b, positions), float32 if is_half else dtype)
        if self.extent % size:
            lowest = identity("max", elements.dtype)
            elements = b.select(b.less(positions, self.extent), elements, lowest)
        maxima.store(b, b.cast(b.reduce("max", elements, member.name), dtype), group, first)
        return -(-self.extent // (count * size))

    def sort_best_groups(self, op: ops.Sort, maxima: Rows, groups: int, size: int) -> None:
        b, count = self.b, self.wholes[op.places]
        group = self.fission.whole("_group", groups)
        candidate = self.fission.whole("_candidate", count * size)
        first = ops.Sort(
            maxima.load(b, group), group.name, op.places, True, b.iota(group, int32), groups
        )
        best, number = b.emit(first, *(x.type for x in op.results))[1], b.iota(candidate)
        taken = ops.Take(best, op.places, b.floordiv(number, size), count)
        chosen = b.cast(b.value(taken, Tile.of(int32, (*maxima.axes, candidate))), int64)
        positions = b.add(b.mul(chosen, size), b.mod(number, size))
        op.tile, op.labels = self.at(b, positions), b.cast(positions, int32)
        op.mask = b.less(positions, self.extent) if self.extent % size else None
        op.axis = candidate.name


def _index_at(b: Builder, index: Index, axis: str, positions: Value) -> Index:
    steps = dict(index.steps)
    if axis not in steps:
        return index
    return Index(b.add(index.origin, b.mul(positions, steps.pop(axis))), tuple(steps.items()))
