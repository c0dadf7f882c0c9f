"""Finds the values in which a loop gathers a reduction's results."""

from __future__ import annotations

from itertools import islice, permutations

from warploom.ir import ops

_MOST_GUESSES = 720


def carriers(loop: ops.For, op: ops.Reduce) -> list[int] | None:
    """The places of the carried values that become `combine(old, results)`, by its own combiner."""
    types = [result.type for result in op.results]
    fitting = [place for place, value in enumerate(loop.carried) if value.type in types]
    for places in islice(permutations(fitting, len(types)), _MOST_GUESSES):
        olds, news = ([values[x] for x in places] for values in (loop.carried, loop.body.yields))
        arguments = *olds, *op.results, *op.captures
        if [x.type for x in olds] == types and op.monoid.computes(news, arguments, loop.body.ops):
            return list(places)
    return None
