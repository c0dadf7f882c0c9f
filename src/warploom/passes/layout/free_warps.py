"""Lets each warp, or each thread, leave a ragged loop when its own iterations are done.

    %n = reduce(max, %lengths, row, scratch=…, steers=block)      %n = reduce(…, steers=warp)
    for %k in 0..%n { … }                                     →   for %k in 0..%n { … }

The trips that it skips would have changed nothing that it holds. So all that the loop holds must
lie as the lengths do, and nothing in it may need another warp, or a barrier.
"""

from __future__ import annotations

from warploom.ir import Block, Effect, Op, Program, Shared, Value, ops
from warploom.ir.rewrite import Uses, blocks_in, users, values_in, written_tensors
from warploom.passes.analysis.accesses import contiguous_axis
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.context import Context


def free_warps(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch):
        steering = [op for op in launch.body.find(ops.Reduce) if op.steers]
        if not steering:
            continue
        uses, written, freed = users(launch.body), written_tensors(launch.body), set[Op | None]()
        tests = {loop.test: loop for loop in launch.body.find(ops.While)}
        # Inner loops come later than what steers the outer ones.
        for first in (op for op in reversed(steering) if op.tile.op not in steering):
            chain, steered = _steered(first, uses, tests)
            if steered and all(_can_part(op, chain, written) for op in steered):
                is_alone = all(_needs_no_lanes(op, chain) for op in steered)
                for op in chain:
                    freed.update(buffer.op for buffer in op.scratch)
                    op.scratch, op.steers = (), "thread" if is_alone else "warp"
        for block in blocks_in(launch.body):
            block.ops = [op for op in block.ops if op not in freed]


def _steered(
    first: ops.Reduce, uses: Uses, tests: dict[Block, ops.While]
) -> tuple[list[ops.Reduce], list[Op]]:
    """The reductions that go on from one, and the ops that they steer, if they do nothing else."""
    chain, steered, values = [first], list[Op](), [first.result]
    for value in values:
        for user in uses[value]:
            match user:
                case ops.Reduce() if user.steers:
                    chain.append(user)
                    values.append(user.result)
                case ops.Apply() if not user.result.axes:
                    values += [user.result] * (user.result not in values)
                case ops.For() if value not in (user.start, user.step, *user.initial):
                    steered.append(user)
                case ops.If():
                    steered.append(user)
                case Block() if user in tests:
                    steered.append(tests[user])
                case _:
                    return chain, []
    return chain, steered


def _can_part(op: Op, chain: list[ops.Reduce], written: set[Value]) -> bool:
    own = {buffer.op for reduction in chain for buffer in reduction.scratch}
    for inner in (x for x in op.walk() if x not in chain and x not in own):
        if isinstance(inner, ops.Allocate):
            continue  # What counts is whether anything still uses it.
        if any(isinstance(x.type, Shared) for x in inner.operands):
            return False
        if inner.effects != Effect.NONE and not is_repeatable(inner, written):
            return False
    layout, axes = chain[0].tile.tile.layout, {reduction.axis for reduction in chain}
    tiles = [x.tile for block in op.blocks for x in values_in(block) if x.axes]
    return (
        layout is not None
        and all(axes <= set(result.tile.sizes) for result in op.results)
        and all(
            tile.layout and tile.layout.project(shared) == layout.project(shared)
            for tile in tiles
            if (shared := axes.intersection(tile.sizes))
        )
    )


def _needs_no_lanes(op: Op, chain: list[ops.Reduce]) -> bool:
    """Lanes stay together in a `for`, for `batch-loads`, and in a load that `realign` may take."""
    plain = ops.Constant | ops.Measure | ops.Iota | ops.Apply | ops.Broadcast | ops.InlinePtx
    return all(
        not contiguous_axis(x)
        if isinstance(x, ops.Load)
        else isinstance(x, plain | ops.If | ops.While | ops.Allocate) or x in chain
        for x in op.walk()
    )
