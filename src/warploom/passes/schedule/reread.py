"""Turns a `whole` axis that cannot stay on chip into serial loops that read it again.

    %x = load(%t, [%m + m, %c0 + n])         %s = for %n { %x = load(…); yield %s + sum(%x) }
    %s = reduce(add, %x, n)           →      for %n { %x = load(…); store(…, div(%x, %s)) }
    store(…, div(%x, %s))

Each op that ends the axis, by reducing over it or writing along it, gets a loop of its own, which
computes all that the op needs from memory, one tile at a time. Before that, `one_pass.py` gives one
loop to the reductions that can share it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain, compress

from warploom.errors import LimitError
from warploom.ir import Axis, Block, Builder, Index, Op, Program, Tile, Value, ops
from warploom.ir.aliasing import may_overlap, same_view
from warploom.ir.dtypes import int64
from warploom.ir.ops.memory import RELEASING
from warploom.ir.rewrite import blocks_in, clone, dependencies, rewrite, users
from warploom.passes.analysis.loop_info import LoopInfo, loop_info, outer_loops
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule.defaults import oversized_axis
from warploom.passes.simplify.axes import axis_names, fresh_axis, rename_axes
from warploom.passes.simplify.cse import tidy
from warploom.passes.simplify.one_pass import fuse_reductions


def reread(program: Program, context: Context) -> None:
    ranges = ValueRanges(program)
    for loop in outer_loops(program):
        while axis := oversized_axis(info := loop_info(loop, ranges, context), context):
            _drop_idle_results(loop.body, axis)
            fuse_reductions(program, loop, axis, context)
            _check(info, axis)
            _Rereader(info, axis, axis_names(program)).run()
            tidy(program)
            ranges = ValueRanges(program)


def _has(value: Value, axis: str) -> bool:
    return any(own.name == axis for own in value.axes)


def _drop_idle_results(body: Block, axis: str) -> None:
    """Stop loops and branches from handing on tiles along the axis that nothing takes."""
    uses = users(body)
    for op in reversed([op for op in body.walk() if isinstance(op, ops.For | ops.If)]):
        carried = op.carried if isinstance(op, ops.For) else op.results
        kept = [
            not _has(result, axis) or bool(uses[result] or uses[argument])
            for result, argument in zip(op.results, carried, strict=True)
        ]
        op.results = tuple(compress(op.results, kept))
        for block in op.blocks:
            block.yields = tuple(compress(block.yields, kept))
        if isinstance(op, ops.For):
            op.initial = tuple(compress(op.initial, kept))
            op.body.arguments = op.counter, *compress(carried, kept)


def _check(info: LoopInfo, axis: str) -> None:
    def refuse(op: Op, reason: str) -> LimitError:
        return LimitError(
            f"the whole axis {axis!r} has {info.wholes[axis]:,} positions, too many to keep on "
            f"chip, and it cannot be read again because {reason}",
            op.location,
            "walk it with wl.serial",
        )

    body = info.loop.body
    uses, accesses, order = users(body), body.find(ops.Access), list(body.walk())
    for op in order:
        if op.blocks and any(_has(value, axis) for value in op.results):
            raise refuse(op, "this statement carries it")
        if isinstance(op, ops.Sort | ops.Take) and op.axis == axis:
            raise refuse(op, "this needs all of it at once")
        if isinstance(op, ops.Atomic) and _has(op.result, axis) and uses[op.result]:
            raise refuse(op, "the result of this atomic is used")
    taking = [place for place, op in enumerate(order) if any(_has(x, axis) for x in op.operands)]
    ending = set(order[max(taking, default=0) :]).intersection(body.ops)
    writes = [access for access in accesses if not isinstance(access, ops.Load)]
    along = [access for access in accesses if axis in access.tile.sizes]
    for load in (access for access in along if isinstance(access, ops.Load)):
        name, waiting = load.tensor.hint, order[order.index(load) : max(taking, default=0) + 1]
        rivals = [write for write in writes if may_overlap(write.tensor, load.tensor)]
        for op in waiting if rivals else ():
            if isinstance(op, ops.Atomic) and op.order in RELEASING:
                raise refuse(op, f"this lets other iterations overwrite {name}")
        for write in (write for write in rivals if order.index(write) > order.index(load)):
            in_place = same_view(write.tensor, load.tensor) and write.indices == load.indices
            if not (in_place and write in ending):
                raise refuse(write, f"this overwrites {name}")
            if not any(_tells_apart(index, axis, info.wholes) for index in load.indices):
                raise refuse(write, f"this may overwrite an element of {name} twice")


def _tells_apart(index: Index, axis: str, wholes: Mapping[str, int]) -> bool:
    """Whether an index differs for all positions of an axis, whatever the other whole axes' are."""
    steps = {name: abs(step) for name, step in index.steps if step and name in wholes}
    if axis not in steps or any(name in wholes for name, _ in index.origin.axes):
        return False
    reach = 0
    for name in sorted(steps, key=steps.__getitem__):
        if wholes[name] > 1 and steps[name] <= reach:
            return False
        reach += steps[name] * (wholes[name] - 1)
    return True


class _Rereader:
    def __init__(self, info: LoopInfo, axis: str, taken: set[str]) -> None:
        self.body, self.axis, self.taken = info.loop.body, axis, taken
        self.extent = info.wholes[axis]
        self.makers = [op for op in self.body.walk() if any(_has(x, axis) for x in op.results)]

    def run(self) -> None:
        rewrite(self.body, self.loop_for)
        gone = set(self.makers)
        for block in blocks_in(self.body):
            block.ops = [op for op in block.ops if op not in gone]

    def loop_for(self, builder: Builder, op: Op) -> Sequence[Value] | None:
        """The loop that stands in for an op, if the op ends the axis."""
        writes = isinstance(op, ops.Store | ops.Atomic | ops.Report) and self.axis in op.tile.sizes
        reduces = isinstance(op, ops.Reduce | ops.Dot) and op.axis == self.axis
        if not writes and not reduces:
            return None
        needed = dependencies(op.operands, self.makers)
        scans = [x for x in needed if isinstance(x, ops.Scan) and x.axis == self.axis]
        if any(scan.reverse != scans[0].reverse for scan in scans):
            raise LimitError(
                f"the whole axis {self.axis!r} has {self.extent:,} positions, too many to keep on "
                "chip, and this needs scans along it in both directions",
                op.location,
                "store one scan's result to a wl.temporary, and load that in another parallel loop",
            )
        reverse = any(scan.reverse for scan in scans)
        folds: list[ops.Scan | ops.Reduce] = [*scans, *([op] if isinstance(op, ops.Reduce) else [])]
        firsts: dict[Op, Sequence[Value]] = {
            x: builder.identity(x.monoid, x.total_types[0]) for x in folds
        }
        if isinstance(op, ops.Dot):
            zero = builder.constant(0, op.result.dtype)
            firsts[op] = [op.accumulator or builder.broadcast(zero, op.result.tile)]
        olds = {x: [Value(value.type) for value in values] for x, values in firsts.items()}
        initial, carried = (tuple(chain(*each.values())) for each in (firsts, olds))

        name = fresh_axis(self.axis, self.taken)
        counter = Value(Tile(int64), self.axis)
        mapping: dict[Value, Value] = {}
        with builder.inside(Block((counter, *carried))) as body:
            for original in [*needed, op]:
                twin = self.copy(builder, original, mapping, counter)
                if original in olds:
                    news, scanned = _carry(builder, twin, olds[original], reverse)
                    body.yields += news
                    mapping.update(zip(original.results, scanned, strict=False))
        rename_axes(body, {self.axis: name})
        bounds = builder.constant(0), builder.constant(self.extent)
        step = builder.value(ops.TileSize(name), Tile(int64))
        loop = ops.For(*bounds, step, initial, body, name, reverse=reverse)
        results = builder.emit(loop, *(value.type for value in initial))
        return results[-len(op.results) :] if reduces else op.results

    def copy(
        self, builder: Builder, original: Op, mapping: dict[Value, Value], counter: Value
    ) -> Op:
        """Copy an op for the tile at `counter`."""
        op = clone(original, mapping)
        builder.location = op.location
        if isinstance(op, ops.Access):
            op.indices = tuple(
                Index(
                    builder.add(origin, builder.mul(counter, dict(steps).get(self.axis, 0))), steps
                )
                for origin, steps in op.indices
            )
        builder.block.ops.append(op)
        if isinstance(op, ops.Iota) and op.result.axes == (Axis(self.axis),):
            mapping[original.result] = builder.add(
                op.result, builder.cast(counter, op.result.dtype)
            )
        return op


def _carry(
    b: Builder, op: Op, olds: Sequence[Value], reverse: bool
) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """Join one tile's op to the tiles before. Give what to carry on, and a scan's true results."""
    if isinstance(op, ops.Scan):
        scanned = b.combine(op.monoid, olds, op.results, op.captures)
        totals = b.emit(op.reduction(), *op.total_types)
        return b.combine(op.monoid, olds, totals, op.captures), scanned
    if isinstance(op, ops.Reduce):
        monoid = op.monoid.flipped if reverse else op.monoid
        return b.combine(monoid, olds, op.results, op.captures), ()
    assert isinstance(op, ops.Dot)
    (op.accumulator,) = olds
    return op.results, ()
