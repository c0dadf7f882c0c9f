"""Lets a scan give the total that a reduction of the same tiles would work out again.

    %sums = scan(%x, t)               →      %sums, %total = scan(%x, t)
    %total = reduce(add, %x, t)

A scan that a serial loop carries from tile to tile then takes one exchange between threads.
"""

from __future__ import annotations

from warploom.ir import Program, ops
from warploom.ir.rewrite import Mapping, blocks_in, substitute
from warploom.passes.context import Context


def share_totals(program: Program, context: Context) -> None:
    totals: Mapping = {}
    for block in blocks_in(program.body):
        for scan in [op for op in block.ops if isinstance(op, ops.Scan) and not op.totals]:
            wanted = scan.reduction()
            twins = (x for x in block.ops if isinstance(x, ops.Reduce) and _same(x, wanted))
            if twin := next(twins, None):
                old = *scan.results, *twin.results
                totals.update(zip(old, scan.define(*(x.type for x in old)), strict=True))
                first, second = sorted(map(block.ops.index, (scan, twin)))
                block.ops[first] = scan
                del block.ops[second]
    for old_value, new_value in totals.items():
        new_value.hint = old_value.hint
    substitute(program.body, totals)


def _same(a: ops.Reduce, b: ops.Reduce) -> bool:
    return (a.tiles, a.axis, a.captures) == (b.tiles, b.axis, b.captures) and a.monoid == b.monoid
