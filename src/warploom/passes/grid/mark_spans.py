"""Marks the roles, loops and waits that a trace in detail is to time. It runs only on request.

    role(compute) {                       role(compute) { track(compute)
      for %k {                              mark(loop, "loop over k")
        %slot = wait(%pipeline)    →        for %k { mark(wait, "a load of a, b")
        … } }                                        %slot = wait(%pipeline); mark(end); … }
                                            mark(end) }

It comes just before `lower-to-threads`, when every choice is made and ops still know their purpose.
Each op says what it waits for. The marks pass through lowering, and `record-spans` replaces them.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TypeGuard

from warploom.ir import Block, Builder, Op, Program, Value, constant_of, ops
from warploom.ir.ops.probes import Mark, Track
from warploom.passes.analysis.buffers import pipeline_of
from warploom.trace.records import TILES

Loop = ops.For | ops.While
_FEW_TRIPS = 16


def mark_spans(program: Program) -> None:
    for launch in program.body.find(ops.Launch):
        roles = [(x.kind, x.body) for x in launch.body.find(ops.Role)]
        for kind, body in roles or [("compute", launch.body)]:
            _Marker(launch).mark(body, with_loops=True)
            head = Builder(Block(), launch.location)
            head.emit(Track(kind, launch.teams if kind == "compute" else 1))
            body.ops[:0] = head.block.ops


class _Marker:
    def __init__(self, launch: ops.Launch) -> None:
        self.teams, self.tensors = launch.teams, defaultdict[Op, list[str]](list)
        for copy in launch.body.find(ops.Access):
            for pipeline in filter(None, map(pipeline_of, copy.operands)):
                self.tensors[pipeline].append(copy.tensor.hint or "a temporary")

    def mark(self, block: Block, with_loops: bool) -> None:
        b, old = Builder(block), block.ops
        block.ops = []
        for op in old:
            b.location, mark, within = op.location, None, with_loops
            if op.waits_for:
                mark = Mark("wait", self.awaited(op), op.name)
            elif _is_loop(op) and with_loops:
                mark, within = Mark("loop", _name(op)), _shows_its_loops(op)
            for inner in op.blocks if not op.waits_for else ():
                self.mark(inner, within)
            if mark:
                b.emit(mark)
            block.ops.append(op)
            if mark:
                b.emit(Mark("end"))

    def awaited(self, op: Op) -> str:
        """Turns within a tile count as work, like all stalls on the tensor cores."""
        if isinstance(op, ops.PingPong) and self.teams == 1:
            return ""
        names = dict.fromkeys(name for x in op.operands if x.op for name in self.tensors[x.op])
        return op.waits_for.replace("{tensors}", ", ".join(names) or "its next tile's number")


def _is_loop(op: Op) -> TypeGuard[Loop]:
    return isinstance(op, Loop)


def _counter(loop: Loop) -> Value | None:
    return next(iter(loop.body.arguments), None)


def _takes_tiles(loop: Loop) -> bool:
    """A dynamic scheduler's `while` keeps the counter of the loop that it replaced."""
    if isinstance(loop, ops.For):
        return loop.unordered
    return (counter := _counter(loop)) is not None and counter.hint == "tile"


def _name(loop: Loop) -> str:
    if _takes_tiles(loop):
        return TILES
    if isinstance(loop, ops.While):
        return "while loop"
    name = (loop.axis or loop.counter.hint).strip("_'")
    return f"loop over {name}" if name else "loop"


def _shows_its_loops(loop: Loop) -> bool:
    """Spans go down to a tile's outermost loops, unless those are all short."""
    inner = list(filter(_is_loop, loop.body.walk()))
    return any(map(_takes_tiles, inner)) or (_takes_tiles(loop) and not all(map(_is_short, inner)))


def _is_short(loop: Loop) -> bool:
    if isinstance(loop, ops.While):
        return False
    start, stop, step = map(constant_of, (loop.start, loop.stop, loop.step))
    return None not in (start, stop, step) and (stop or 0) - (start or 0) <= _FEW_TRIPS * (
        step or 0
    )
