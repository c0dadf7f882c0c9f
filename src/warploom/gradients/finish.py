"""What is left to do to a derived program once its loops are written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import compress

from warploom.gradients.graph import axes_of
from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.ir.rewrite import blocks_in, rewrite, substitute
from warploom.passes.analysis.affine import Affine
from warploom.passes.analysis.comparisons import plain_comparisons
from warploom.passes.analysis.hidden_tiles import VisibleRange, hiding_masks
from warploom.passes.analysis.value_ranges import ValueRanges


def prune(body: Block, outputs: Iterable[Value], checks: Mapping[Value, Op]) -> None:
    """Keep only what leads to some tensors, also by way of others and of carried values."""
    leads: defaultdict[Value | Op | str, list[Value | Op | str]] = defaultdict(list)
    for op in body.walk():
        own = [x for x in op.operands if x not in getattr(op, "initial", ())]
        leads[op] += (
            [*own, *axes_of(*op.results)] if not isinstance(op, ops.For) else op.operands[:3]
        )
        for block in op.blocks:
            for inner in block.ops:
                leads[inner].append(op)
        for result in op.results:
            leads[result] += [op, *axes_of(result)]
        if isinstance(op, ops.For):
            for first, old, new, last in zip(
                op.initial, op.carried, op.body.yields, op.results, strict=True
            ):
                leads[old] += [first, new, last]
                leads[last].append(old)
        elif op.blocks:
            leads[op] += [*op.operands, *(x for block in op.blocks for x in block.yields)]
        elif isinstance(op, ops.Store | ops.Atomic):
            leads[op.tensor].append(op)
        elif isinstance(op, ops.Whole):
            leads[op.axis].append(op)
    for value, check in checks.items():
        leads[value].append(check)
    sizes = [op for op in body.find(ops.SameSize) if not (op.source.op or op.tensor.op)]
    pending: list[Value | Op | str] = [*outputs, *sizes]
    live = set(pending)
    while pending:
        fresh = set(leads[pending.pop()]) - live
        live |= fresh
        pending += fresh
    for block in blocks_in(body):
        block.ops = [op for op in block.ops if op in live]
    for loop in body.find(ops.For):
        kept, block = [x in live for x in loop.results], loop.body
        loop.results, loop.initial, block.yields, carried = (
            tuple(compress(x, kept))
            for x in (loop.results, loop.initial, block.yields, loop.carried)
        )
        block.arguments = loop.counter, *carried


class _Visible(VisibleRange):
    """For an axis that a loop from 0 walks already, so that its counter is part of a position."""

    counter: Value

    def least(self, sum_: Affine) -> Affine | None:
        return super().least(sum_ - Affine(terms={self.counter: sum_.terms.get(self.counter, 0)}))


def skip_hidden_tiles(program: Program, loops: Iterable[ops.For]) -> None:
    """Start and stop each loop where a mask first and last lets it add anything."""
    homes = {op: block for block in blocks_in(program.body) for op in block.ops}
    for loop in filter(homes.__contains__, loops):
        body, ranges = loop.body, ValueRanges(program)
        rewrite(body, partial(plain_comparisons, ranges))
        if not loop.axis or not (terms := _terms(loop)):
            continue
        b = Builder(Block(), loop.location)
        visible = _Visible(b, loop.axis, ranges, body)
        visible.counter = loop.counter
        first, last = visible.of_all([*hiding_masks(body, dict.fromkeys(terms, 0))])
        substitute(b.block, {loop.counter: loop.stop})  # In the test of whether indices wrap.
        used = {x for op in b.block.ops for x in op.operands} | {first, last}
        if any(x in used for op in body.ops for x in op.results):
            continue
        start, loop.stop = visible.within((first, last), loop.stop)
        loop.start = start or loop.start
        place = homes[loop].ops.index(loop)
        homes[loop].ops[place:place] = b.block.ops


def _terms(loop: ops.For) -> list[Value] | None:
    """What a loop adds to its carried values and to memory, if it does nothing else."""
    found = []
    for old, new in zip(loop.carried, loop.body.yields, strict=True):
        match new.op:
            case ops.Apply("add", (first, term)) if first is old:
                found.append(term)
            case _:
                return None
    for op in loop.body.walk():
        if isinstance(op, ops.Atomic) and op.function == "add" and op.value:
            found.append(op.value)
        elif isinstance(op, ops.Store | ops.Atomic):
            return None
    return found
