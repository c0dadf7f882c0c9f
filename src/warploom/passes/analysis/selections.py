"""Carried values that are only compared and chosen from, such as a maximum and its position.

Such an update sees no more of its operands than their order. Three operands have few orders, so
trying them all proves that it is associative.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from warploom.ir import Block, Builder, Tile, Value, arithmetic, constant_of, ops
from warploom.ir.dtypes import bool_
from warploom.ir.rewrite import dependencies

_COMPARISONS = ("lt", "le", "eq", "ne")
_FUNCTIONS = ("select", "max", "min", "and", "or", "not", *_COMPARISONS)
_MOST_VALUES = 4


def selection(loop: ops.For, places: Sequence[int], dependent: set[Value]) -> ops.Monoid | None:
    """The update of some carried values as a function of two states, if that merges shares.

    Each share must start from the loop's initial values. They are its identity, if they are known.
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
    if len(offers) < len(olds) or len({old.axes for old in olds}) > 1:
        return None
    combiner.yields = tuple(scalars[new] for new in news)
    firsts = (loop.initial[place] for place in places)
    identity = tuple(arithmetic.exact(constant_of(x) or 0, x.dtype) for x in firsts)
    monoid = ops.Monoid("selection", identity, combiner)
    return monoid if _merges_shares(monoid) else None


def _merges_shares(monoid: ops.Monoid) -> bool:
    """Whether it is associative, and a state that starts from `a` is unchanged by `a` again."""
    dtypes = [value.dtype.numpy for value in monoid.body.yields]
    orders = np.indices((3,) * 3 * len(dtypes), np.int8).reshape(3, len(dtypes), -1)
    a, b, c = ([x.astype(dtype) for x, dtype in zip(row, dtypes, strict=True)] for row in orders)
    both = monoid.evaluate(a + b)
    is_associative = np.array_equal(
        monoid.evaluate(both + c), monoid.evaluate(a + monoid.evaluate(b + c))
    )
    return is_associative and np.array_equal(monoid.evaluate(both + a), both)
