"""Moves the dear parts of a load role's addresses out of the loops in which they do not change.

LLVM leaves shuffles and ballots where they are, and so it does the divisions that find a pixel.
"""

from __future__ import annotations

from warploom.ir import Block, Op, ops
from warploom.ir.rewrite import dependencies
from warploom.passes.simplify.hoist import invariant

_MOST_KEPT_ROWS = 8
"""The starts of rows that a thread of the load role has registers for, beside its other work."""


def hoist_indices(block: Block) -> None:
    moved: list[Op] = []
    for op in block.ops:
        for inner in op.blocks:
            hoist_indices(inner)
        if isinstance(op, ops.For):
            steady = invariant(op.body, _is_arithmetic)
            shuffles = [x.result for x in steady if isinstance(x, ops.Shuffle)]
            kept = [x.result for x in steady if isinstance(x, ops.Ballot)]
            kept += [x for copy in op.body.find(ops.TmaLoad) if copy.offsets for x in copy.operands]
            kept += shuffles if len(shuffles) <= _MOST_KEPT_ROWS else []
            moved += (taken := dependencies(kept, steady))
            op.body.ops = [x for x in op.body.ops if x not in taken]
        moved.append(op)
    block.ops = moved


def _is_arithmetic(op: Op) -> bool:
    return isinstance(op, ops.Shuffle | ops.Ballot) or not (op.effects or op.blocks)
