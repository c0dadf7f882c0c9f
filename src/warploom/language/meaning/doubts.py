"""Finds the axes whose tiles are combined in a way that `tiling` neither refuses nor vouches for.

An online softmax is such a combination, and so is one that forgets to rescale its sum. No rule
tells them apart, so whoever compiles the kernel tries several tile sizes on sample data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from warploom.ir import Op, Value, ops
from warploom.ir.rewrite import Uses
from warploom.language.meaning.flow import unconverted
from warploom.language.meaning.partials import Partials


class Doubt(NamedTuple):
    axis: str
    label: str
    """The axis as the user named it."""
    steered: bool
    """A comparison looks at what the tiles give, as an early exit does."""


def doubt_of(partials: Partials, uses: Uses) -> Doubt | None:
    loop, axis = partials.loop, partials.axis
    inside = list(loop.body.walk())
    folds = [x for x in inside if isinstance(x, ops.Reduce | ops.Dot | ops.Scan) if x.axis == axis]
    plain = _carried_folds(loop, uses) if isinstance(loop, ops.For) else set()
    bounded = [op for op in inside if any(partials.has_edge(x) for x in _places(op))]
    is_plain = plain is not None and all(x in plain or _feeds_an_atomic(x, uses) for x in folds)
    if (is_plain and not bounded) or any(_rests_on_data(op, loop, axis) for op in bounded):
        return None
    compared = (x.result for x in loop.body.find(ops.Apply) if x.function in ("lt", "le"))
    steered = any(partials[value] for value in compared)
    return Doubt(axis, partials.nest.axes[axis].name, steered)


def _places(op: Op) -> Sequence[Value]:
    """The operands that say where an op works, or whether."""
    match op:
        case ops.For():
            return op.start, op.stop
        case ops.Parallel():
            return *op.starts, *op.stops
        case ops.If():
            return (op.condition,)
        case ops.Access():
            return [index.origin for index in op.indices if not index.steps]
    return ()


def _rests_on_data(op: Op, loop: ops.For | ops.Parallel, axis: str) -> bool:
    """Whether a use of a tile's bounds may be right for some data, as for a triangular matrix."""
    if not isinstance(op, ops.For) or not op.axis:
        return True
    return any(
        not load.result.dtype.is_float or {axis, op.axis} <= load.tile.sizes.keys()
        for load in loop.body.find(ops.Load)
    )


def _carried_folds(loop: ops.For, uses: Uses) -> set[Op] | None:
    """If all that a loop carries is like `total += wl.sum(...)`, those reductions."""
    found: set[Op] = set()
    for old, new in zip(loop.carried, loop.body.yields, strict=True):
        step = new.op
        if not isinstance(step, ops.Apply) or uses[old] != [step] or len(uses[new]) > 1:
            return None
        term = step.arguments[-1 if step.arguments[0] is old else 0]
        fold = unconverted(term)[0].op
        if not fold or not _suits(fold, step.function, new, uses):
            return None
        found.add(fold)
    return found


def _feeds_an_atomic(fold: Op, uses: Uses) -> bool:
    user = next(iter(uses[fold.results[0]]), None)
    return isinstance(user, ops.Atomic) and _suits(fold, user.function, user.result, uses)


def _suits(fold: Op, function: str, total: Value, uses: Uses) -> bool:
    combiner = (
        "add" if isinstance(fold, ops.Dot) else fold.kind if isinstance(fold, ops.Reduce) else None
    )
    return combiner == function and len(uses[fold.result]) == 1 and fold.result.dtype == total.dtype
