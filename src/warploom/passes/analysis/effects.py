"""Which ops may run again, or in another order, without a change to the result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from warploom.ir import Block, Value, ops
from warploom.ir.aliasing import read_only, same_view
from warploom.ir.ops.memory import RELEASING
from warploom.ir.rewrite import written_tensors
from warploom.passes.analysis.dots import sources


def accesses_by_memory(block: Block) -> list[list[ops.Access]]:
    """A block's accesses, in groups such that no two groups may touch the same memory."""
    groups = defaultdict[Hashable, list[ops.Access]](list)
    for access in block.find(ops.Access):
        groups[access.tensor.tensor.overlap or access.tensor].append(access)
    return list(groups.values())


def sole_accesses(block: Block) -> list[ops.Access]:
    """The accesses of a block whose memory no other one of them may touch."""
    return [group[0] for group in accesses_by_memory(block) if len(group) == 1]


def updated_in_place(block: Block) -> set[ops.Access]:
    """The loads and stores of updates like `c[m, n] += x`, which each tile makes once.

    Nothing else touches that memory. So the load may start early, and the store may end late,
    unless an atomic then releases the result to another tile, as a lock does.
    """
    loops = (op for op in block.walk() if isinstance(op, ops.For | ops.While))
    serial = (loop for loop in loops if not (isinstance(loop, ops.For) and loop.unordered))
    repeated, found = {op for loop in serial for op in loop.walk()}, set[ops.Access]()
    order = block.find(ops.Access)
    releases = (
        n for n, x in enumerate(order) if isinstance(x, ops.Atomic) and x.order in RELEASING
    )
    released = set(order[: max(releases, default=0)])
    for group in accesses_by_memory(block):
        match group:
            case [ops.Load() as load, ops.Store() as store] if repeated.isdisjoint(group):
                alike = same_view(load.tensor, store.tensor) and load.indices == store.indices
                if (
                    alike
                    and store not in released
                    and _is_made_from(store.value, load.result, block)
                ):
                    found.update(group)
    return found


def disturbing_tensors(block: Block) -> set[Value]:
    """The written tensors, less those that a tile only walks, and writes when its walks have ended.

    No other tile writes what those walks read, so they may load as early as from an input.
    """
    order = list(block.walk())
    loops = [op for op in order if isinstance(op, ops.For | ops.While)]
    serial = [loop for loop in loops if not (isinstance(loop, ops.For) and loop.unordered)]
    repeated, found = {op for loop in serial for op in loop.walk()}, written_tensors(block)
    if any(isinstance(op, ops.Atomic) and op.order != "relaxed" for op in order):
        return found
    for group in accesses_by_memory(block):
        loads = [access for access in group if isinstance(access, ops.Load)]
        walked, rest = group[: len(loads)], group[len(loads) :]
        if loads and loads == walked and repeated.issuperset(loads) and repeated.isdisjoint(rest):
            found -= {access.tensor for access in rest}
    return found


def _is_made_from(tile: Value, loaded: Value, block: Block) -> bool:
    """Element by element, though the loaded tile may pass through shared memory."""
    buffers = {write.buffer for write in block.find(ops.Write) if write.tile is loaded}
    return any(
        x is loaded or (isinstance(x.op, ops.Read) and x.op.buffer in buffers)
        for x in sources([tile])
    )


def is_repeatable(op: object, written: set[Value]) -> bool:
    """Whether an op without regions gives the same result wherever and however often it runs."""
    if isinstance(op, ops.Load):
        return read_only(op.tensor, written)
    views = ops.Broadcast | ops.Repeat | ops.Window | ops.Extract
    return isinstance(op, ops.Constant | ops.Measure | ops.Iota | ops.Apply | views)
