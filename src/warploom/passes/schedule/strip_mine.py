"""Makes each iteration of a long `range` loop do a strip of its steps, with wide accesses.

    for %t in 0..%n (%h), strip=2 {           for %t in 0..%n by 2 (%h) {
      %x = load(%in, [%t, %d + d])              %rows = convert(load(%in, [%t + _strip, %d + d]))
      %next = add(mul(%a, %h), %x)      →       %h0 = add(mul(%a, %h), extract(%rows, _strip, 0))
      store(%out, [%t, %d + d], %next)          %h1 = add(mul(%a, %h0), extract(%rows, _strip, 1))
      yield %next }                             %both = convert(stack([%h0, %h1], _strip))
                                                store(%out, [%t + _strip, %d + d], %both, %live)
                                                yield %h1 }

The arithmetic keeps its order. A thread computes all steps of its own elements, and `convert` lets
it move other elements, as vectors. Accesses that cannot join stay in their steps. Steps past the
loop's end run too, but store nothing and leave the loop's results as they were.
"""

from __future__ import annotations

from dataclasses import replace

from warploom.ir import Axis, Block, Builder, Index, Op, Program, Tile, Value, constant_of, ops
from warploom.ir.dtypes import int32
from warploom.ir.rewrite import clone, rewrite, users
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.strips import reads_an_input, strided_accesses
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.simplify.axes import axis_names, fresh_axis
from warploom.passes.simplify.canonicalize import fold
from warploom.passes.simplify.cse import tidy


def strip_mine(program: Program, context: Context) -> None:
    loops = [loop for loop in program.body.find(ops.For) if loop.strip]
    for loop in loops:
        axis, uses = (
            Axis(fresh_axis("_strip", axis_names(program)), loop.strip),
            users(program.body),
        )
        strip = _Strip(loop, axis, ValueRanges(program))
        loop.body, loop.strip = strip.build([bool(uses[x]) for x in loop.results]), 0
        head = Builder(Block(), loop.location)
        head.emit(ops.Whole(*axis))
        loop.step = head.constant(strip.step * axis.size)
        program.body.ops[:0] = head.block.ops
        text = f"each iteration takes {axis.size} steps, which share their loads' waits"
        context.remark(loop.location, "schedule", text)
    if loops:
        rewrite(program.body, fold)
        tidy(program)


class _Strip:
    def __init__(self, loop: ops.For, axis: Axis, ranges: ValueRanges) -> None:
        self.loop, self.axis, self.ranges = loop, axis, ranges
        self.step, self.strides = int(constant_of(loop.step) or 0), strided_accesses(loop, ranges)
        self.body = Block(tuple(replace(argument) for argument in loop.body.arguments))
        self.b = Builder(self.body, loop.location)
        self.left = self.b.sub(self.stop().build(self.b), self.body.arguments[0])
        self.indices: dict[Op, tuple[Index, ...]] = {}
        self.loaded: dict[Op, Value] = {}
        self.stored: dict[ops.Store, list[Value]] = {}

    def stop(self) -> Affine:
        """The loop's stop. That of a falling `range` is divided by -1, which hides its divisors."""
        total = self.ranges.affine(self.loop.stop)
        for term, factor in total.terms.items():
            match term.op:
                case ops.Apply("floordiv", (span, step)) if constant_of(step) == -1:
                    total -= (Affine(terms={term: 1}) + self.ranges.affine(span)) * factor
        return total

    def build(self, is_used: list[bool]) -> Block:
        """The loop's new body, given which of its results are used."""
        b, old, (counter, *carried) = self.b, self.loop.body, self.body.arguments
        left = b.cast(b.apply("min", self.left, self.step * self.axis.size), int32)
        for number in range(self.axis.size):
            own = b.add(counter, number * self.step)
            live = b.less(number * self.step, left) if number else None
            known = dict(zip(old.arguments, (own, *carried), strict=True))
            for op in old.ops:
                twin, b.location = clone(op, known), op.location
                if isinstance(op, ops.Access) and op in self.strides:
                    self.join(op, twin, number, known)
                    continue
                if isinstance(twin, ops.Load | ops.Store) and not reads_an_input(twin, self.ranges):
                    twin.mask = b.all_of([twin.mask, live])
                self.body.ops.append(twin)
            following = (known.get(value, value) for value in old.yields)
            carried = [
                b.select(live, new, before) if live and used else new
                for new, before, used in zip(following, carried, is_used, strict=True)
            ]
        for store, values in self.stored.items():
            kind, b.location = self.widened(store), store.location
            rising = values if self.strides[store].move > 0 else values[::-1]
            rows = b.value(
                ops.Convert(b.value(ops.Stack(tuple(rising), self.axis.name), kind)), kind
            )
            b.emit(ops.Store(store.tensor, self.indices[store], rows, self.live(store)))
        self.body.yields = tuple(carried)
        return self.body

    def join(self, access: ops.Access, twin: Op, number: int, known: dict[Value, Value]) -> None:
        """Let the strip's access stand for `twin`, which is that of one step."""
        assert isinstance(twin, ops.Load | ops.Store)
        b, kind = self.b, self.widened(access)
        if not number:
            self.indices[access] = self.spanning(access, twin.indices)
        if isinstance(twin, ops.Store):
            assert isinstance(access, ops.Store)
            self.stored.setdefault(access, []).append(twin.value)
            return
        if not number:
            mask = None if reads_an_input(access, self.ranges) else self.live(access)
            rows = b.value(ops.Load(access.tensor, self.indices[access], mask), kind)
            self.loaded[access] = b.value(ops.Convert(rows), kind)
        place = number if self.strides[access].move > 0 else self.axis.size - 1 - number
        row = b.value(ops.Extract(self.loaded[access], self.axis.name, place), access.tile)
        known[access.result] = b.select(twin.mask, row, 0) if twin.mask else row

    def live(self, access: ops.Access) -> Value:
        """The positions along the strip whose steps the loop has."""
        number = Affine(steps={self.axis: 1})
        if self.strides[access].move < 0:
            number = Affine(self.axis.size - 1) - number
        return self.b.less((number * self.step).build(self.b), self.left)

    def widened(self, access: ops.Access) -> Tile:
        return Tile.of(access.tile.dtype, (*access.tile.axes, self.axis))

    def spanning(self, access: ops.Access, first: tuple[Index, ...]) -> tuple[Index, ...]:
        """The indices of all steps, from those of the first. They rise along the strip's axis."""
        dimension, move = self.strides[access]
        origin, steps = first[dimension]
        lowest = self.ranges.affine(origin) + Affine(min(move, 0) * (self.axis.size - 1))
        index = Index(lowest.build(self.b), tuple(sorted((*steps, (self.axis.name, abs(move))))))
        return *first[:dimension], index, *first[dimension + 1 :]
