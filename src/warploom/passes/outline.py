"""Moves all work on the device into parallel loops, leaving the host only scalars and launches.

    %w = load(%weight, [%c0 + n])            parallel m {
    parallel m { … %w … }             →        %w = load(%weight, [%c0 + n]) … }
    store(%done, [], %c1)                    parallel { store(%done, [], %c1) }

A value that is cheap to compute again is copied into each loop that uses it. Other work runs in a
loop of one iteration, and hands its results on through temporaries. A `grid` and the `parallel`
inside it become one loop where the host can count the inner tiles.
"""

from __future__ import annotations

from warploom.errors import KernelError
from warploom.ir import Block, Builder, Effect, Fact, Index, Op, Program, Tensor, Value, ops
from warploom.ir.rewrite import captures, clone, dependencies, effects, inputs, substitute
from warploom.passes.analysis.facts import Facts, is_repeatable
from warploom.passes.context import Context
from warploom.passes.cse import tidy
from warploom.passes.hoist import hoist_scalars


def outline(program: Program, context: Context) -> None:
    hoist_scalars(program.body)
    _Outliner(Facts(program)).host_block(program.body)
    tidy(program)


class _Outliner:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.recipes: list[Op] = []
        """The ops that a loop copies to get the values that are `on_device`."""
        self.on_device: set[Value] = set()

    def host_block(self, block: Block) -> None:
        builder, old = Builder(block), block.ops
        block.ops = []
        stray: list[Op] = []
        for position, op in enumerate(old):
            if any(isinstance(inner, ops.Parallel) for inner in op.walk()):
                later = captures(Block((), old[position:], block.yields))
                self.run_once(builder, stray, later)
                stray = []
                block.ops.append(self.launcher(op))
            elif self.suits_host(op):
                block.ops.append(op)
            else:
                self.on_device.update(op.results)
                made = {value for earlier in stray for value in earlier.results}
                cheap = is_repeatable(op, self.facts.written) and made.isdisjoint(op.operands)
                (self.recipes if cheap else stray).append(op)
        self.run_once(builder, stray, [])

    def suits_host(self, op: Op) -> bool:
        return (
            not effects(op) & (Effect.READ | Effect.WRITE)
            and self.on_device.isdisjoint(inputs(op))
            and not any(value.axes for inner in op.walk() for value in inner.results)
            and not any(isinstance(inner, ops.For) and inner.axis for inner in op.walk())
        )

    def launcher(self, op: Op) -> Op:
        """An op that is or holds a parallel loop, made ready for the host."""
        if isinstance(op, ops.Parallel):
            _merge_nest(op)
            if not self.on_device.isdisjoint(op.operands):
                op = _once([op])
            self.supply(op.body)
            return op
        for block in op.blocks:
            self.host_block(block)
        steering = op.operands + [value for block in op.blocks for value in block.yields]
        if not self.on_device.isdisjoint(steering) or (isinstance(op, ops.For) and op.axis):
            raise KernelError(
                "this statement holds a parallel loop, so it runs on the host, which cannot see "
                "tiles or the contents of tensors",
                op.location,
                "steer it by shapes and int parameters, or move it inside the parallel loop",
            )
        return op

    def supply(self, body: Block) -> None:
        """Compute the device values that a loop's body uses at its start."""
        mapping: dict[Value, Value] = {}
        copies = [clone(op, mapping) for op in dependencies(captures(body), self.recipes)]
        substitute(body, mapping)
        body.ops[:0] = copies

    def run_once(self, host: Builder, stray: list[Op], used_later: list[Value]) -> None:
        """Give stray ops a launch, and leave a recipe for each result that is used later."""
        if not stray:
            return
        loop, made = _once(stray), {value for op in stray for value in op.results}
        host.location = loop.location
        for value in (value for value in used_later if value in made):
            extents = [self.facts.wholes[axis.name] for axis in value.axes]
            kind = Tensor(value.dtype, tuple(map(Fact, extents)), (Fact(),) * len(extents))
            spill = host.value(ops.Temporary(tuple(map(host.constant, extents))), kind)
            indices = tuple(Index(host.constant(0), ((axis.name, 1),)) for axis in value.axes)
            Builder(loop.body, loop.location).emit(ops.Store(spill, indices, value))
            reload = ops.Load(spill, indices)
            reload.results, reload.location = (value,), loop.location
            self.recipes.append(reload)
        # The loop gets its own copies, since the values now also stand for their reloads.
        loop = clone(loop, {})
        self.supply(loop.body)
        host.block.ops.append(loop)


def _once(body: list[Op]) -> ops.Parallel:
    loop = ops.Parallel((), (), (), (), Block((), list(body)))
    loop.location = body[0].location
    return loop


def _merge_nest(outer: ops.Parallel) -> None:
    nested = outer.body.find(ops.Parallel)
    if not nested:
        return
    inner = nested[0]
    if len(nested) > 1 or inner not in outer.body.ops:
        raise KernelError(
            "a grid loop can hold only one parallel loop, directly in its body",
            nested[-1].location,
            "give this parallel loop a grid loop of its own",
        )
    if set(inner.operands) <= set(captures(outer.body)):
        position = outer.body.ops.index(inner)
        outer.body.ops[position : position + 1] = inner.body.ops
        outer.body.arguments += inner.body.arguments
        outer.axes, outer.steps = outer.axes + inner.axes, outer.steps + inner.steps
        outer.starts, outer.stops = outer.starts + inner.starts, outer.stops + inner.stops
