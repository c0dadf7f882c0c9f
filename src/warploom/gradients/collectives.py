"""The adjoints of reductions, scans, takes and sorts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import prod

import numpy as np

from warploom.gradients.derivatives import pull
from warploom.gradients.graph import Graph, Position, axes_of, tile_of
from warploom.gradients.linear import Linear, is_zero, wide
from warploom.ir import Block, Builder, DType, Tile, Value, arithmetic, constant_of, ops
from warploom.ir.builder import narrowest
from warploom.ir.dtypes import int64
from warploom.ir.memo import Memo, Recursion, each
from warploom.language.reductions import first_extreme

Adjoints = Sequence[Value | None]
Scatter = Callable[[Value, Value, str, Value], Value | None]
"""Given an adjoint, the tile that was taken from, the axis and the index, adds through memory."""

MOST_COMPARED = 8
"""Up to so many taken elements find their place by comparing it with every position."""
_REPEATABLE = ("cast", "neg", "abs", "select", "max", "min")


def through_extreme(lin: Linear, op: ops.Reduce, adjoint: Value) -> Value:
    """Equal elements share it, as under `torch.amax`."""
    g, tile, axis = lin.graph, op.tile, op.axis
    wins = g.equal(tile, op.result)
    floats = (x.op for x in g.upstream([tile]) if x.axes and x.dtype.is_float)
    if not all(
        isinstance(x, ops.Load | ops.Broadcast) or getattr(x, "function", "") in _REPEATABLE
        for x in floats
    ):
        # Computed a second time, the winner might round otherwise.
        pairs = tile, g.spread(g.position(axis), axes_of(tile))
        assert op.kind
        first = ops.Reduce(first_extreme(op.kind, tile.dtype, int64), pairs, axis)
        best, place = g.emit(first, *first.total_types)
        wins = g.apply("or", g.equal(tile, best), g.equal(g.position(axis), place))
    count = g.reduce("add", g.cast(wins, adjoint.dtype), axis)
    return lin.where(wins, lin.times(adjoint, g.apply("div", 1.0, g.apply("max", count, 1.0))))


def through_combiner(lin: Linear, op: ops.Reduce | ops.Scan, adjoints: Adjoints) -> Adjoints:
    """For the tiles and the captures. A reduction is the last element of a scan.

    With `y[i] = f(y[i - 1], x[i])`, what `y[i]` hands back to `y[i - 1]` is an affine function of
    what it gets from `y[i + 1]`. Affine functions compose, so that is a scan the other way.
    """
    g, axis, monoid, axes = lin.graph, op.axis, op.monoid, axes_of(op.tile)
    backwards, count = isinstance(op, ops.Scan) and op.reverse, len(op.tiles)
    if isinstance(op, ops.Reduce):
        is_last = g.equal(g.position(axis), g.sub(g.spans[axis].extent, 1))
        adjoints = [x and lin.where(is_last, x) for x in adjoints]
    elif op.kind == "add" and adjoints[0]:
        tile, factor = lin.split(adjoints[0])
        scan = ops.Scan((g.spread(tile, axes),), axis, "add", not backwards)
        return [lin.scaled(g.value(scan, op.tile.type), factor)]
    scan = ops.Scan(op.tiles, axis, op.combiner, backwards, op.captures)
    prefixes, step = g.emit(scan, *(x.type for x in op.tiles)), 1 if backwards else -1
    before = [_shifted(g, x, axis, step, y) for x, y in zip(prefixes, monoid.identity, strict=True)]
    known = dict(zip(monoid.body.arguments, (*before, *op.tiles, *op.captures), strict=True))
    g.replay(monoid.body.ops, known)
    known = {scalar: g.spread(value, axes) for scalar, value in known.items()}

    def pulled(seeds: Adjoints) -> list[Value | None]:
        return _pull_combiner(lin, monoid.body, known, seeds)

    dtype = wide(max((x.dtype for x in op.tiles if x.dtype.is_float), key=lambda x: x.bits))
    offsets, columns = pulled(adjoints)[:count], dict[int, Adjoints]()
    live = [part for part in range(count) if not is_zero(offsets[part])]
    for part in live:  # It grows.
        one = g.constant(1.0, wide(op.tiles[part].dtype))
        columns[part] = pulled([one if i == part else None for i in range(count)])
        live += [i for i in range(count) if i not in live and not is_zero(columns[part][i])]
    adjoints = [*adjoints]
    if live:
        pairs = {(i, j) for i, j in product(live, live) if i == j or not is_zero(columns[j][i])}
        for k, i, j in product(live, repeat=3):
            pairs |= {(i, j)} if {(i, k), (k, j)} <= pairs else set()
        entries = sorted(pairs)
        parts = [*(columns[j][i] for i, j in entries), *(offsets[i] for i in live)]
        tiles = tuple(
            g.spread(g.cast(x, dtype) if x else g.constant(0, dtype), axes) for x in parts
        )
        scan = ops.Scan(tiles, axis, _affine(entries, live, dtype), not backwards)
        handed = g.emit(scan, *(x.type for x in tiles))[len(entries) :]
        for part, value in zip(live, handed, strict=True):
            later, own = (
                lin.cast(_shifted(g, value, axis, -step, 0), op.tiles[part].dtype),
                adjoints[part],
            )
            adjoints[part] = lin.plus(own, later) if own else later
    found = zip(pulled(adjoints)[count:], (*op.tiles, *op.captures), strict=True)
    return [x and lin.total(x, axes, axes_of(value)) for x, value in found]


def _pull_combiner(
    lin: Linear, body: Block, known: dict[Value, Value], seeds: Adjoints
) -> list[Value | None]:
    adjoints: dict[Value, Value] = {}

    def add(value: Value, part: Value | None) -> None:
        if part:
            adjoints[value] = lin.plus(adjoints[value], part) if value in adjoints else part

    for value, seed in zip(body.yields, seeds, strict=True):
        add(value, seed)
    for op in reversed(body.ops):
        if isinstance(op, ops.Apply) and op.result in adjoints:
            operands, result = [known[x] for x in op.arguments], known[op.result]
            for place, value in enumerate(op.arguments):
                if value.dtype.is_float and not isinstance(value.op, ops.Constant):
                    add(value, pull(lin, op.function, place, adjoints[op.result], operands, result))
    return [adjoints.get(value) for value in body.arguments]


def _affine(entries: list[tuple[int, int]], rows: list[int], dtype: DType) -> ops.Monoid:
    """Composition of `v -> matrix @ v + offset`, where the matrix has only some entries."""
    keys = [*entries, *((i, -1) for i in rows)]
    first, second = ({key: Value(Tile(dtype)) for key in keys} for _ in range(2))
    b = Builder(Block((*first.values(), *second.values())))
    results = []
    for i, j in keys:
        inner = (k for k in rows if (i, k) in second and (k, j) in first)
        terms = [b.mul(second[i, k], first[k, j]) for k in inner] + [second[i, j]] * (j < 0)
        results.append(reduce(b.add, terms))
    b.block.yields = tuple(results)
    return ops.Monoid("affine", tuple(float(i == j) for i, j in keys), b.block)


def take(g: Graph, tile: Value, axis: str, index: Value) -> Value:
    """The extent of a tiled axis is in its span alone."""
    extent = int(constant_of(g.spans[axis].extent) or 1)
    kind = tile_of(tile.dtype, axes_of(tile) - {axis} | axes_of(index))
    return g.value(ops.Take(g.spread(tile, g.closed([axis])), axis, index, extent), kind)


def _shifted(g: Graph, tile: Value, axis: str, step: int, fill: arithmetic.Number) -> Value:
    index = g.add(g.position(axis), step)
    exists = g.less(index, g.spans[axis].extent) if step > 0 else g.apply("le", 0, index)
    return g.select(exists, take(g, tile, axis, index), fill)


def through_take(
    lin: Linear, adjoint: Value, tile: Value, axis: str, index: Value, scatter: Scatter
) -> Value:
    """The adjoint of the tile that `index` takes from."""
    g, kept = lin.graph, axes_of(tile)
    new = axes_of(index) - (kept - {axis})
    axes, (core, factor) = kept - {axis} | new, lin.split(adjoint)
    is_renaming = axes_of(narrowest(index)) == new and all(g.spans[x].kind != "scalar" for x in new)
    if is_renaming and (inverse := _inverse(g, narrowest(index), axis)):
        (source,) = axes_of(narrowest(index))
        moved = take(g, g.spread(core, axes), source, inverse)
        return lin.scaled(lin.total(moved, axes_of(moved), kept), factor)
    extents = [constant_of(g.spans[x].extent) or MOST_COMPARED + 1 for x in new]
    is_few = prod(extents) <= MOST_COMPARED
    if not is_few and (summed := scatter(g.spread(core, axes), tile, axis, index)):
        return lin.scaled(summed, factor)
    if axis in new:
        twin = g.position(g.new_axis(axis, g.spans[axis]))
        adjoint, index = take(g, g.spread(adjoint, axes), axis, twin), take(g, index, axis, twin)
        axes = axes_of(adjoint)
    return lin.total(lin.where(g.equal(g.position(axis), index), adjoint), axes | {axis}, kept)


def _inverse(g: Graph, index: Value, axis: str) -> Value | None:
    """Where each position went, if the index is its own inverse, a shift or a rotation."""
    leaves = [x for x in g.upstream([index]) if not isinstance(x.op, ops.Apply | ops.Constant)]
    if len(leaves) != 1 or not isinstance(leaves[0].op, Position):
        return None
    extents = [constant_of(g.spans[x].extent) for x in (leaves[0].op.axis, axis)]
    if not all(x and x <= 2**20 for x in extents):
        return None
    sources, targets = (np.arange(int(x or 0)) for x in extents)
    taken, position = _evaluated(index, sources), g.position(axis)
    shift, is_taken = int(taken[0]), (taken >= 0) & (taken < len(targets))
    wanted = np.full(len(targets), -1)
    wanted[taken[is_taken]] = sources[is_taken]
    if len(set(taken[is_taken])) < is_taken.sum():
        return None

    def moved(value: Value) -> Recursion[Value, Value]:
        if not isinstance(op := value.op, ops.Apply):
            return position if isinstance(op, Position) else value
        return g.apply(op.function, *(yield from each(op.arguments)), dtype=value.dtype)

    back = g.sub(position, shift)
    for guess in Memo(moved)(index), back, g.mod(back, len(targets)):
        found = _evaluated(guess, targets)
        if np.array_equal(np.where((found >= 0) & (found < len(sources)), found, -1), wanted):
            return guess
    return None


def _evaluated(index: Value, positions: arithmetic.Array) -> arithmetic.Array:
    def evaluate(value: Value) -> Recursion[Value, arithmetic.Array]:
        if isinstance(op := value.op, ops.Apply):
            return arithmetic.apply(op.function, (yield from each(op.arguments)), value.dtype)
        return (
            np.asarray(op.value, value.dtype.numpy) if isinstance(op, ops.Constant) else positions
        )

    return Memo(evaluate)(index)
