"""One launch for a whole program, and grid barriers for the nests that counters cannot order.

Every block runs the loops, branches and scalar loads around the parallel loops for itself. All get
the same scalars, since a barrier or a wait lies between such a load and its tensor's next write.
"""

from __future__ import annotations

from warploom.ir import Block, Builder, Effect, Op, Value, ops
from warploom.ir.aliasing import read_only
from warploom.ir.rewrite import effects, inputs, written_tensors
from warploom.passes.analysis.loop_info import holds_parallel

Pending = frozenset[Op]
"""The parallel loops and the loads since the last barrier."""


def take_device_work(program: Block) -> list[Op]:
    """Remove the ops that the host cannot run, and give them."""
    on_device: set[Value] = set()
    taken = []
    for op in program.ops:
        if holds_parallel(op) or Effect.READ in effects(op) or on_device.intersection(inputs(op)):
            on_device.update(op.results)
            taken.append(op)
    gone = set(taken)
    program.ops = [op for op in program.ops if op not in gone]
    return taken


def separate(body: Block, arrivals: Value) -> None:
    """Put a barrier between any two steps that share a tensor which either of them writes."""
    blocks = body.arguments[1]

    def visit(block: Block, pending: Pending) -> Pending:
        builder, old = Builder(block), block.ops
        block.ops = []
        for op in old:
            if isinstance(op, ops.GridBarrier):
                pending = frozenset()
            elif isinstance(op, ops.If) and holds_parallel(op):
                pending = visit(op.then, pending) | visit(op.otherwise, pending)
            elif isinstance(op, ops.For | ops.While) and holds_parallel(op):
                pending = go_round(op, pending)
            elif isinstance(op, ops.Parallel) or Effect.READ in effects(op):
                if any(clash(op, earlier) for earlier in pending):
                    builder.location, pending = op.location, frozenset()
                    builder.emit(ops.GridBarrier(arrivals, blocks))
                pending |= {op}
            block.ops.append(op)
        return pending

    def go_round(loop: ops.For | ops.While, start: Pending) -> Pending:
        while True:
            leaving = visit(loop.test, start) if isinstance(loop, ops.While) else start
            carried = visit(loop.body, leaving)
            if carried <= start:
                return leaving
            start |= carried

    visit(body, frozenset())


def clash(a: Op, b: Op) -> bool:
    """A loop clashes with its own next run, which reuses its tile scheduler's workspace."""
    return (a is b and holds_parallel(a)) or bool(contested(a, b))


def contested(a: Op, b: Op) -> list[Value]:
    """The tensors that one of two ops touches and the other may write."""
    return list(dict.fromkeys(_disturbed(b, by=a) + _disturbed(a, by=b)))


def _disturbed(op: Op, by: Op) -> list[Value]:
    written = written_tensors(Block((), [by]))
    touched = (x.tensor for x in op.walk() if isinstance(x, ops.Access))
    return [tensor for tensor in touched if not read_only(tensor, written)]
