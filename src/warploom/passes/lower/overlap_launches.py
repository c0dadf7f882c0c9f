"""Lets a launch run beside the one before it, if neither writes what the other touches.

    launch(%first) { … }               launch(%first) { … }
    launch(%second) {                  launch(%second) {
      grid_dependency(wait)      →       if %first < 1 or %block + 1 == %blocks {
      … }                                  grid_dependency(wait) } … }

The first lets the second start only once it has itself waited for all earlier work, unless it has
no blocks. The last block still waits, so that whatever waits for the second waits for both.
"""

from __future__ import annotations

from warploom.ir import Builder, Effect, Op, Program, Tensor, Value, ops
from warploom.ir.aliasing import read_only
from warploom.ir.dtypes import int32
from warploom.ir.rewrite import captures, effects, rewrite, written_tensors
from warploom.passes.context import Context


def overlap_launches(program: Program, context: Context) -> None:
    previous: ops.Launch | None = None
    for op in program.body.ops:
        if isinstance(op, ops.Launch):
            if previous and previous.early and op.early and _are_independent(previous, op):
                _wait_less(op, previous.grid)
            previous = op
        elif op.blocks or effects(op) & Effect.WRITE:
            previous = None


def _touched(launch: ops.Launch) -> list[Value]:
    given = (x.op.tensor if isinstance(x.op, ops.TensorMap) else x for x in captures(launch.body))
    return [x for x in given if isinstance(x.type, Tensor)]


def _are_independent(first: ops.Launch, second: ops.Launch) -> bool:
    pairs = (written_tensors(first.body), second), (written_tensors(second.body), first)
    return all(read_only(x, written) for written, other in pairs for x in _touched(other))


def _wait_less(launch: ops.Launch, earlier_blocks: Value) -> None:
    block, blocks = launch.body.arguments

    def rule(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, ops.GridDependency) or op.action != "wait":
            return None
        is_last = b.equal(b.add(block, b.constant(1, int32)), blocks)
        with b.when(b.apply("or", b.less(earlier_blocks, 1), is_last)):
            b.emit(ops.GridDependency("wait"))
        return []

    rewrite(launch.body, rule)
