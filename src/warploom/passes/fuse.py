"""Merges a parallel loop into the one whose results it reads, and drops the temporary between.

    parallel i { store(%t, [%i + i], %x) }
    parallel j { %y = load(%t, [%j + j]) … }     →     parallel i/j { … %x in place of %y … }

Two loops merge where they cover the same range and, in all memory that one writes and the other
touches, each iteration keeps to its own slice.
"""

from __future__ import annotations

from itertools import product

from warploom.ir import Block, Builder, Effect, Index, Op, Program, Value, ops
from warploom.ir.rewrite import rewrite, substitute, users
from warploom.ir.types import labels
from warploom.passes.analysis.facts import Facts, may_overlap, same_view
from warploom.passes.axes import axis_names, fresh_axis, rename_axes
from warploom.passes.context import Context
from warploom.passes.cse import tidy


def fuse(program: Program, context: Context) -> None:
    first: ops.Parallel | None = None
    for op in list(program.body.ops):
        if isinstance(op, ops.Parallel):
            if first and _can_fuse(first, op):
                _merge(program, first, op)
            first = op
        elif any(isinstance(inner, ops.Access | ops.Report) for inner in op.walk()):
            first = None
    tidy(program)
    facts = Facts(program)
    for loop in program.body.find(ops.Parallel):
        _forward(loop.body, facts)
    tidy(program)
    _drop_temporaries(program)
    tidy(program)


def _owned(access: ops.Access, loop: ops.Parallel) -> list[int | None]:
    """For each axis of a loop, the dimension in which an access keeps to the iteration's tile."""
    own = [
        Index(start, ((axis, 1),) if axis else ())
        for axis, start in zip(loop.axes, loop.body.arguments, strict=True)
    ]
    return [access.indices.index(index) if index in access.indices else None for index in own]


def _can_fuse(first: ops.Parallel, second: ops.Parallel) -> bool:
    ranges = [(x.starts, x.stops, [axis is None for axis in x.axes]) for x in (first, second)]
    if ranges[0] != ranges[1] or first.body.find(ops.Parallel) or second.body.find(ops.Parallel):
        return False
    if first.every_block or second.every_block:
        return False
    feeds = False
    for a, b in product(first.body.find(ops.Access), second.body.find(ops.Access)):
        if Effect.WRITE in a.effects | b.effects and may_overlap(a.tensor, b.tensor):
            owned = _owned(a, first)
            if not same_view(a.tensor, b.tensor) or None in owned or owned != _owned(b, second):
                return False
            feeds |= Effect.WRITE in a.effects and Effect.READ in b.effects
    return feeds


def _merge(program: Program, first: ops.Parallel, second: ops.Parallel) -> None:
    names, taken = {}, axis_names(program)
    for a, b in zip(first.axes, second.axes, strict=True):
        if a and b:
            known = labels(b)[0] in labels(a)
            names[a] = names[b] = a if known else fresh_axis(f"{a}/{b}", taken)
    substitute(first.body, dict(zip(first.body.arguments, second.body.arguments, strict=True)))
    second.body.ops[:0] = first.body.ops
    program.body.ops.remove(first)
    rename_axes(program.body, names)


def _forward(block: Block, facts: Facts) -> None:
    """Replace a load by the value that was just stored there."""
    stored: list[ops.Store] = []
    forwarded: dict[Value, Value] = {}
    for op in block.ops:
        if isinstance(op, ops.Load) and not op.mask:
            for store in stored:
                if store.tensor is op.tensor and store.indices == op.indices:
                    forwarded[op.result] = forwarded.get(store.value, store.value)
        for write in op.walk():
            if isinstance(write, ops.Store | ops.Atomic):
                stored = [store for store in stored if not may_overlap(store.tensor, write.tensor)]
        if isinstance(op, ops.Store) and not op.mask and _keeps_every_element(op, facts):
            stored.append(op)
    substitute(block, forwarded)


def _keeps_every_element(store: ops.Store, facts: Facts) -> bool:
    return all(
        not index.origin.axes
        and [step for _, step in index.steps] in ([], [1])
        and facts.never_below(index)
        and facts.never_beyond(index, store.tensor, dimension)
        for dimension, index in enumerate(store.indices)
    )


def _drop_temporaries(program: Program) -> None:
    """Drop the stores to temporaries that nothing reads, and check their sizes at the source."""
    uses = users(program.body)
    unread = {
        op.result
        for op in program.body.find(ops.Temporary)
        if all(isinstance(user, ops.Store | ops.SameSize) for user in uses[op.result])
    }

    def source(tensor: Value, dimension: int) -> tuple[Value, int]:
        size = tensor.op.shape[dimension].op if isinstance(tensor.op, ops.Temporary) else None
        return (size.tensor, size.dimension) if isinstance(size, ops.Size) else (tensor, dimension)

    facts = Facts(program)

    def rule(builder: Builder, op: Op) -> list[Value] | None:
        if isinstance(op, ops.SameSize) and not unread.isdisjoint(op.operands):
            sizes = [facts.size_fact(op.source, op.source_dimension).value]
            op.source, op.source_dimension = source(op.source, op.source_dimension)
            op.tensor, op.dimension = source(op.tensor, op.dimension)
            trivial = (op.source, op.source_dimension) == (op.tensor, op.dimension)
            if isinstance(op.tensor.op, ops.Temporary):
                size = op.tensor.op.shape[op.dimension].op
                trivial |= isinstance(size, ops.Constant) and [size.value] == sizes
            return [] if trivial else None
        return [] if isinstance(op, ops.Store) and op.tensor in unread else None

    rewrite(program.body, rule)
