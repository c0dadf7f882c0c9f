"""Turns the sums that a stencil's loads become into one stencil of the incoming gradient.

    grad_x[i - 1] += a[i]; grad_x[i + 1] += b[i]      →      grad_x[j] = a[j + 1] + b[j - 1]

That needs no zeros and no atomics, but computes each term's sources once for each term.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from warploom.gradients.footprints import Footprints
from warploom.gradients.graph import Graph, Position, Write, axes_of, tile_of
from warploom.gradients.linear import Linear
from warploom.ir import Index, Value, ops
from warploom.ir.memo import Memo, Recursion, each
from warploom.language.meaning.polynomials import ONE

MOST_OPS = 600
"""For each element. Beyond that, atomics cost less."""


def as_one_window(lin: Linear, footprints: Footprints, writes: Sequence[Write]) -> Write | None:
    """One sum for all those into a tensor, if they are element-wise and at shifted positions."""
    g, tensor = lin.graph, writes[0].tensor
    g.location, indices = writes[0].location, g.everywhere(tensor)
    for number, column in enumerate(zip(*(write.indices for write in writes), strict=True)):
        if len(set(column)) == 1 and isinstance(column[0].op, Position):
            indices[number] = column[0]
    terms, work = [], 0
    for write in writes:
        moves = _moves(footprints, write, indices)
        sources = g.upstream([write.value], g.obtained_from)
        moved = [x for x in sources if axes_of(x).intersection(moves) and x not in g.stand_ins]
        work += len(moved)
        kinds = ops.Apply | ops.Broadcast | ops.Load | Position
        if not moves or work > MOST_OPS or not all(isinstance(x.op, kinds) for x in moved):
            return None
        ends = ((g.apply("le", 0, x), g.less(x, g.spans[axis].extent)) for axis, x in moves.items())
        exists = g.all_of(test for pair in ends for test in pair)
        assert exists
        term = lin.where(exists, _at(g, write.value, moves))
        kept = axes_of(*indices)
        terms.append(lin.total(term, write.axes - moves.keys() | kept, kept))
    total = g.spread(reduce(lin.plus, terms), axes_of(*indices))
    return g.write(tensor, indices, total, adds=True)


def _moves(footprints: Footprints, write: Write, indices: Sequence[Value]) -> dict[str, Value]:
    """For each axis that slides, its position that reaches `indices`. Empty if one is unknown."""
    g, moves = footprints.graph, {}
    for old, new in zip(write.indices, indices, strict=True):
        if old is new:
            continue
        tiled = [axis for axis in axes_of(old) if g.spans[axis].kind == "tiled"]
        axis = next(iter(tiled), None)
        atom = axis and footprints.form(g.position(axis)).atom
        if (
            not axis
            or len(tiled) > 1
            or not atom
            or not (parts := footprints.form(old).split(atom))
        ):
            return {}
        offset = footprints.value(parts[1])
        others = axes_of(offset, *(x for x in write.indices if x is not old))
        is_plain = g.is_on_host(offset, axes_of(offset)) and g.is_on_host(g.spans[axis].extent)
        if parts[0] != ONE or axis in others or axis in moves or not is_plain:
            return {}
        moves[axis] = g.sub(new, offset)
    return moves


def _at(g: Graph, value: Value, moves: dict[str, Value]) -> Value:
    """An element-wise value at other positions."""

    def moved(value: Value) -> Recursion[Value, Value]:
        op, kept = value.op, axes_of(value) - moves.keys()
        if kept == axes_of(value) or not op:
            return value
        if value in g.stand_ins:
            return (yield g.stand_ins[value])
        if isinstance(op, Position):
            return moves[op.axis]
        if isinstance(op, ops.Load):
            indices = yield from each([index.origin for index in op.indices])
            mask, fill = op.mask and (yield op.mask), op.fill and (yield op.fill)
            load = ops.Load(op.tensor, tuple(map(Index, indices)), mask, fill)
            return g.value(load, tile_of(value.dtype, axes_of(*load.operands)))
        operands: list[Value] = yield from each(op.operands)
        if isinstance(op, ops.Apply):
            return g.apply(op.function, *operands, dtype=value.dtype)
        return operands[0]

    return Memo(moved)(value)
