"""Turns a `whole` axis that cannot stay on chip into serial loops that read it again.

    %x = load(%t, [%m + m, %c0 + n])         %s = for %n { %x = load(…); yield %s + sum(%x) }
    %s = reduce(add, %x, n)           →      for %n { %x = load(…); store(…, div(%x, %s)) }
    store(…, div(%x, %s))

Each op that ends the axis, by reducing over it or writing along it, gets a loop of its own, which
computes all that the op needs from memory, one tile at a time. Before that, `one_pass.py` gives one
loop to the reductions that can share it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from warploom.errors import LimitError
from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.aliasing import may_overlap, same_view
from warploom.ir.ops.memory import RELEASING
from warploom.ir.rewrite import blocks_in, dependencies, rewrite, users
from warploom.passes.analysis.loop_info import LoopInfo, loop_info, outer_loops
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.schedule.defaults import oversized_axis
from warploom.passes.schedule.walking import tells_apart, walk
from warploom.passes.simplify.axes import axis_names, fresh_axis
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
            if not any(tells_apart(index, axis, info.wholes) for index in load.indices):
                raise refuse(write, f"this may overwrite an element of {name} twice")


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
        totals = walk(
            builder, [*needed, op], self.axis, fresh_axis(self.axis, self.taken), self.extent
        )
        return totals[op] if reduces else op.results
