"""Axes, loops and branches, at either level."""

from __future__ import annotations

from itertools import product

import numpy as np

from warploom.emulator.interpreter import Fault, Frame, execute, handles
from warploom.emulator.values import scalar
from warploom.emulator.waiting import Coroutine, interleave
from warploom.ir import Value, ops
from warploom.ir.arithmetic import Array

PATIENCE = 64
"""How often a `while` may come back to an earlier state before it counts as stuck. Once is not
proof, since its barriers may be letting other threads get on."""


@handles(ops.TileSize)
def _tile_size(frame: Frame, op: ops.TileSize) -> None:
    frame.give(scalar(frame.run.tile, op.result))


@handles(ops.Whole)
def _whole(frame: Frame, op: ops.Whole) -> None:
    stop = frame.uniform(op.stop, "an extent") if op.stop else op.extent
    frame.extents[op.axis] = max(stop, 0)


def _range(frame: Frame, *bounds: Value | int) -> range:
    start, stop, step = (
        x if isinstance(x, int) else frame.uniform(x, "a loop's bound") for x in bounds
    )
    if step <= 0:
        raise Fault(f"a loop's step is {step}, and must be positive")
    frame.run.trips_left -= max(-((start - stop) // step), 0)
    if frame.run.trips_left < 0:
        raise Fault("the loops take too many trips")
    return range(start, stop, step)


def _enter(frame: Frame, counter: Value, axis: str | None, start: int, starts: range) -> None:
    frame.values[counter] = scalar(start, counter)
    if axis:
        frame.extents[axis] = min(starts.step, starts.stop - start)


@handles(ops.For)
def _for(frame: Frame, op: ops.For) -> Coroutine:
    if (longest := _longest_of_warps(frame, op.stop)) is not None and not op.reverse:
        yield from _ragged_for(frame, op, longest)
        return
    carried, starts = frame.held(op.initial), _range(frame, op.start, op.stop, op.step)
    for start in reversed(starts) if op.reverse else starts:
        _enter(frame, op.counter, op.axis, start, starts)
        frame.bind(op.carried, carried)
        yield from execute(frame, op.body)
        carried = frame.held(op.body.yields)
    frame.bind(op.results, carried)


def _longest_of_warps(frame: Frame, stop: Value) -> int | None:
    """The greatest of a loop's stops, if they differ from warp to warp and within none."""
    stops = frame[stop]
    if len(stops) == 1:
        return None
    threads = np.arange(len(stops)) if frame.active is None else np.flatnonzero(frame.active)
    steps, warps = np.diff(stops[threads]) != 0, threads // frame.run.lanes
    return int(stops[threads].max()) if steps.any() and np.diff(warps)[steps].all() else None


def _ragged_for(frame: Frame, op: ops.For, longest: int) -> Coroutine:
    """Warps with different stops leave one by one, and keep the values that they left with."""
    carried, running = frame.held(op.initial), np.True_ if frame.active is None else frame.active
    for start in _range(frame, op.start, longest, op.step):
        staying = (start < frame[op.stop]) & running
        rest = frame.narrowed(staying)
        rest.values[op.counter] = scalar(start, op.counter)
        rest.bind(op.carried, carried)
        yield from execute(rest, op.body)
        pairs = zip(rest.held(op.body.yields), carried, strict=True)
        carried = [_chosen(staying, *pair) for pair in pairs]
    frame.bind(op.results, carried)


@handles(ops.Parallel)
def _parallel(frame: Frame, op: ops.Parallel) -> Coroutine:
    ranges = [_range(frame, *each) for each in zip(op.starts, op.stops, op.steps, strict=True)]
    for corner in product(*ranges):
        for dimension in zip(op.body.arguments, op.axes, corner, ranges, strict=True):
            _enter(frame, *dimension)
        yield from execute(frame, op.body)


@handles(ops.While)
def _while(frame: Frame, op: ops.While) -> Coroutine:
    """Threads may leave one by one, and then keep the values that they left with."""
    carried, watch, rest = frame.held(op.initial), _Watch(frame), frame
    while True:
        rest.bind(op.test.arguments, carried)
        yield from execute(rest, op.test)
        running = np.True_ if rest.active is None else rest.active
        staying = rest[op.test.yields[0]] & running
        if not staying.any():
            break
        rest = rest if (staying == running).all() else frame.narrowed(staying)
        rest.bind(op.body.arguments, carried)
        yield from execute(rest, op.body)
        olds, carried = carried, rest.held(op.body.yields)
        if rest is not frame:
            carried = [_chosen(staying, *pair) for pair in zip(carried, olds, strict=True)]
        yield from watch.iteration(tuple(tile.tobytes() for tile in carried))
    frame.bind(op.results, carried)


def _chosen(threads: Array, a: Array, b: Array) -> Array:
    return np.where(threads.reshape(-1, *(1 for _ in a.shape[1:])), a, b)


class _Watch:
    """Stops a loop that goes round in circles, until someone else changes global memory."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.changes, self.repeats = frame, frame.run.changes, 0
        self.seen: set[int] = set()

    def iteration(self, carried: tuple[bytes, ...]) -> Coroutine:
        run = self.frame.run
        if run.changes != self.changes:
            self.changes, self.seen = run.changes, set()
        state = hash((carried, self.frame.private_state()))
        self.repeats = self.repeats + 1 if state in self.seen else 0
        self.seen.add(state)
        if self.repeats < PATIENCE:
            return self.frame.pause()
        return self.frame.until(
            lambda: run.changes != self.changes, lambda: "in a while loop that changes nothing"
        )


@handles(ops.If)
def _if(frame: Frame, op: ops.If) -> Coroutine:
    condition = frame[op.condition]
    if len(condition) > 1:
        running = np.True_ if frame.active is None else frame.active
        taken, skipped = condition & running, ~condition & running
        if taken.any() and skipped.any():
            branches = (taken, op.then), (skipped, op.otherwise)
            yield from interleave(
                execute(frame.narrowed(active), block) for active, block in branches if block.ops
            )
            for result, *sides in zip(op.results, op.then.yields, op.otherwise.yields, strict=True):
                frame.values[result] = _chosen(condition, frame[sides[0]], frame[sides[1]])
            return
    block = op.then if frame.uniform(op.condition, "the condition of an if") else op.otherwise
    yield from execute(frame, block)
    frame.bind(op.results, frame.held(block.yields))
