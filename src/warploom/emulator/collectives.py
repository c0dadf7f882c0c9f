"""Reductions and scans, at either level."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from warploom.emulator.interpreter import Frame, handles
from warploom.ir import ops
from warploom.ir.arithmetic import Array

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "max": np.maximum, "min": np.minimum}


class _Rows:
    """An op's tiles with its axis first, and its combiner on such arrays."""

    def __init__(self, frame: Frame, op: ops.Collective) -> None:
        self.monoid, self.dimension = op.monoid, 1 + list(op.tile.tile.sizes).index(op.axis)
        self.parts = [np.moveaxis(frame[x], self.dimension, 0) for x in op.tiles]
        self.captures = [frame.aligned(x, op.total_types[0].axes) for x in op.captures]

    def combined(self, a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        results = self.monoid.evaluate([*a, *b, *self.captures])
        return [np.broadcast_to(x, a[0].shape) for x in results]

    def identity(self) -> list[Array]:
        pairs = zip(self.parts, self.monoid.identity, strict=True)
        return [np.full(part.shape[1:], number, part.dtype) for part, number in pairs]


@handles(ops.Reduce)
def _reduce(frame: Frame, op: ops.Reduce) -> None:
    rows = _Rows(frame, op)
    parts = rows.parts
    if op.kind and op.runs:
        runs = parts[0].reshape(op.runs.size, -1, *parts[0].shape[1:])
        totals = _UFUNCS[op.kind].reduce(runs, 1, runs.dtype, initial=op.monoid.identity[0])
        frame.give(np.moveaxis(totals, 0, 1 + op.result.axes.index(op.runs)))
        return
    if op.kind:
        frame.give(
            _UFUNCS[op.kind].reduce(parts[0], 0, parts[0].dtype, initial=op.monoid.identity[0])
        )
        return
    while (count := len(parts[0])) > 1:
        pairs = rows.combined([x[: count - 1 : 2] for x in parts], [x[1::2] for x in parts])
        odd = (x[count - count % 2 :] for x in parts)
        parts = list(map(np.concatenate, zip(pairs, odd, strict=True)))
    frame.bind(op.results, [x[0] for x in parts] if count else rows.identity())


@handles(ops.Scan)
def _scan(frame: Frame, op: ops.Scan) -> None:
    rows, direction = _Rows(frame, op), -1 if op.reverse else 1
    parts, distance = [x[::direction] for x in rows.parts], 1
    if op.kind:
        parts = [_UFUNCS[op.kind].accumulate(parts[0], 0, parts[0].dtype)]
    while not op.kind and distance < len(parts[0]):
        longer = rows.combined([x[:-distance] for x in parts], [x[distance:] for x in parts])
        parts = list(map(np.concatenate, zip((x[:distance] for x in parts), longer, strict=True)))
        distance *= 2
    results = [np.moveaxis(x[::direction], 0, rows.dimension) for x in parts]
    if op.totals:
        results += [x[-1] for x in parts] if len(parts[0]) else rows.identity()
    frame.bind(op.results, results)
