"""Drops the facts about arguments that no later pass can use, so that more calls share the code.

    %lens: tensor(i32, [8?], [1], align=16)      →      %lens: tensor(i32, [?], [1], align=4)
    %n = load(%lens, [%b]) : i32                        %n = load(%lens, [%b]) : i32

A size's divisor serves masks and vectors along its dimension, and arithmetic on the size. An
alignment and a stride's divisor serve accesses to more than one element.
"""

from __future__ import annotations

from dataclasses import replace

from warploom.ir import Block, Fact, Op, Program, Tensor, Value, constant_of, ops
from warploom.ir.rewrite import users
from warploom.passes.analysis.value_ranges import Dimension, ValueRanges
from warploom.passes.context import Context


def drop_facts(program: Program, context: Context) -> None:
    uses, equal = users(program.body), ValueRanges(program).equal
    needed: set[Dimension] = set()
    for size in program.body.find(ops.Size):
        if not all(_only_counts_blocks(user, size.result) for user in uses[size.result]):
            needed.add((size.tensor, size.dimension))
    for access in program.body.find(ops.Access):
        tiled = (n for n, index in enumerate(access.indices) if index.steps or index.origin.axes)
        needed.update((access.tensor, dimension) for dimension in tiled)
    needed.update(*(equal.get(dimension, ()) for dimension in needed))

    for value in program.body.arguments:
        if isinstance(kind := value.type, Tensor):
            facts = enumerate(kind.shape)
            shape = tuple(x if (value, n) in needed else Fact(x.value) for n, x in facts)
            if all(map(_takes_no_tile, uses[value])):
                kind = kind.unaligned()
            value.type = replace(kind, shape=shape)


def _only_counts_blocks(user: Op | Block, size: Value) -> bool:
    """Whether a size is no more than the end of a parallel loop that takes one position a step."""
    if not isinstance(user, ops.Parallel) or user.cluster or size in user.starts + user.steps:
        return False
    ends = zip(user.stops, user.steps, strict=True)
    return all(constant_of(step) == 1 for stop, step in ends if stop is size)


def _takes_no_tile(user: Op | Block) -> bool:
    if isinstance(user, ops.Access):
        return not user.tile.axes
    return isinstance(user, ops.Size | ops.SameSize)
