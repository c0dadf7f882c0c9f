"""Carried values that are only compared and chosen from, such as a maximum and its position.

Such an update sees no more of its operands than their order. Three operands have few orders, so
trying them all proves that it is associative.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from warploom.ir import Block, Builder, Tile, Value, arithmetic, ops
from warploom.ir.arithmetic import Array
from warploom.ir.dtypes import bool_, int32
from warploom.ir.rewrite import dependencies

_COMPARISONS = ("lt", "le", "eq", "ne")
_FUNCTIONS = ("select", "max", "min", "and", "or", "not", *_COMPARISONS)
_MOST_VALUES = 4


def selection(loop: ops.For, places: Sequence[int], dependent: set[Value]) -> Block | None:
    """The update of some carried values as a function of two states, if that merges shares.

    Each share may then start from the loop's initial values.
    """
    olds, news = ([row[i] for i in places] for row in (loop.carried, loop.body.yields))
    steps = dependencies(news, [op for op in loop.body.ops if dependent.intersection(op.results)])
    owners, offers = {old: i for i, old in enumerate(olds)}, dict[int, Value]()
    combiner = Block(tuple(Value(Tile(old.dtype)) for old in olds * 2))
    b, scalars = Builder(combiner), dict(zip(olds, combiner.arguments, strict=False))
    for op in steps:
        if not isinstance(op, ops.Apply) or op.function not in _FUNCTIONS:
            return None
        data = [x for x in op.arguments if x.dtype != bool_]
        # Each value meets only its own kind: its earlier self, and what the tile offers for it.
        if len(kinds := {owners[x] for x in data if x in owners}) != bool(data):
            return None
        for kind in kinds:
            for value in (x for x in data if x not in dependent):
                if offers.setdefault(kind, value) is not value:
                    return None
                owners[value], scalars[value] = kind, combiner.arguments[len(olds) + kind]
            owners |= {} if op.function in _COMPARISONS else {op.result: kind}
        if not all(x in scalars for x in op.arguments):
            return None
        scalars[op.result] = b.apply(op.function, *(scalars[x] for x in op.arguments))
    if len(olds) > _MOST_VALUES or [owners.get(new) for new in news] != list(range(len(olds))):
        return None
    combiner.yields = tuple(scalars[new] for new in news)
    return combiner if len(offers) == len(olds) and _merges_shares(combiner) else None


def _merges_shares(combiner: Block) -> bool:
    """Whether it is associative, and a state that starts from `a` is unchanged by `a` again."""
    count = len(combiner.yields)
    a, b, c = np.indices((3,) * 3 * count, np.int32).reshape(3, count, -1)

    def combine(first: Array, second: Array) -> Array:
        known = dict(zip(combiner.arguments, [*first, *second], strict=True))
        for op in combiner.find(ops.Apply):
            dtype = bool_ if op.result.dtype == bool_ else int32
            known[op.result] = arithmetic.apply(op.function, [known[x] for x in op.operands], dtype)
        return np.stack([known[value] for value in combiner.yields])

    both = combine(a, b)
    laws = (combine(both, c), combine(a, combine(b, c))), (combine(both, a), both)
    return all(np.array_equal(*sides) for sides in laws)
