"""Moves all work on the device into parallel loops, leaving the host only scalars and launches.

    %w = load(%weight, [%c0 + n])            parallel m {
    parallel m { … %w … }             →        %w = load(%weight, [%c0 + n]) … }
    store(%done, [], %c1)                    parallel { store(%done, [], %c1) }

A value that is cheap to compute again is copied into each loop that uses it. Other work runs in a
loop of one iteration, and hands its results on through temporaries. A `grid` and the `parallel`
inside it become one loop where the host can count the inner tiles.

The host cannot follow a loop or a branch that the contents of tensors steer. A program that has
one around a parallel loop is marked to be one cooperative launch, and keeps its scalar loads.
"""

from __future__ import annotations

from warploom.errors import KernelError
from warploom.ir import Block, Builder, Effect, Index, Op, Program, Value, ops
from warploom.ir.rewrite import (
    captures,
    clone,
    dependencies,
    effects,
    inputs,
    substitute,
    written_tensors,
)
from warploom.passes.analysis.effects import is_repeatable
from warploom.passes.analysis.loop_info import holds_parallel, outer_loops
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.simplify.cse import tidy
from warploom.passes.simplify.hoist import hoist_scalars


def outline(program: Program, context: Context) -> None:
    hoist_scalars(program.body)
    outliner = _Outliner(program, cooperative=_is_steered(program.body, set()))
    outliner.host_block(program.body)
    program.body.ops[:0] = outliner.top.block.ops
    for loop in outer_loops(program):
        loop.cooperative |= outliner.cooperative
    tidy(program)


def _is_scalar_work(op: Op) -> bool:
    """Whether an op has no tiles, and neither writes nor prints."""
    return (
        Effect.WRITE not in effects(op)
        and not any(isinstance(x, ops.Report) and x.kind == "print" for x in op.walk())
        and not any(value.axes for inner in op.walk() for value in inner.results)
        and not any(isinstance(inner, ops.For) and inner.axis for inner in op.walk())
    )


def _suits_host(op: Op, on_device: set[Value]) -> bool:
    reads = Effect.READ in effects(op)
    return _is_scalar_work(op) and not reads and on_device.isdisjoint(inputs(op))


def _steering(op: Op) -> list[Value]:
    return op.operands + [value for block in op.blocks for value in block.yields]


def _is_steered(block: Block, on_device: set[Value]) -> bool:
    """Whether the device's values decide how often some parallel loop runs."""
    for op in block.ops:
        if not holds_parallel(op):
            on_device.update(() if _suits_host(op, on_device) else op.results)
        elif not isinstance(op, ops.Parallel):
            within = any(_is_steered(inner, on_device) for inner in op.blocks)
            if within or not on_device.isdisjoint(_steering(op)):
                return True
    return False


def _is_written_last(op: Op, stray: list[Op], rest: list[Op]) -> bool:
    """Whether a scalar's load gives the same in each later loop, as nothing writes it until then.

    `stray` are the ops before it that have no loop yet, and `rest` all from it on.
    """
    loops = [place for place, later in enumerate(rest) if holds_parallel(later)]
    if not isinstance(op, ops.Load) or op.result.axes or not loops:
        return False
    return is_repeatable(op, written_tensors(Block((), stray + rest[: loops[-1] + 1])))


class _Outliner:
    def __init__(self, program: Program, cooperative: bool) -> None:
        self.ranges, self.cooperative = ValueRanges(program), cooperative
        self.body = program.body
        self.top = Builder(Block(), program.location)
        self.recipes: list[Op] = []
        """The ops that a loop copies to get the values that are `on_device`."""
        self.on_device: set[Value] = set()

    def host_block(self, block: Block) -> None:
        builder, old = Builder(block), block.ops
        block.ops = []
        stray: list[Op] = []
        for position, op in enumerate(old):
            if _suits_host(op, self.on_device) and not holds_parallel(op):
                block.ops.append(op)
            elif holds_parallel(op) or self.suits_every_block(op):
                later = captures(Block((), old[position:], block.yields))
                self.run_once(builder, stray, later)
                stray = []
                block.ops.append(self.launcher(op) if holds_parallel(op) else op)
            else:
                self.on_device.update(op.results)
                made = {value for earlier in stray for value in earlier.results}
                steady = is_repeatable(op, self.ranges.written) or (
                    block is self.body and _is_written_last(op, stray, old[position:])
                )
                cheap = steady and made.isdisjoint(op.operands)
                (self.recipes if cheap else stray).append(op)
        self.run_once(builder, stray, list(block.yields))

    def suits_every_block(self, op: Op) -> bool:
        return self.cooperative and _is_scalar_work(op) and not any(x.axes for x in inputs(op))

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
        if not self.on_device.isdisjoint(_steering(op)) or (isinstance(op, ops.For) and op.axis):
            raise KernelError(
                "this statement holds a parallel loop, so only scalars can change in it",
                op.location,
                "keep the tile in a wl.temporary, or move the statement inside the parallel loop",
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
        host.location, reloads = loop.location, []
        for value in (value for value in used_later if value in made):
            extents = [self.ranges.wholes[axis.name] for axis in value.axes]
            spill = self.top.workspace("spill", value.dtype, *extents)
            indices = tuple(Index(host.constant(0), ((axis.name, 1),)) for axis in value.axes)
            Builder(loop.body, loop.location).emit(ops.Store(spill, indices, value))
            reload = ops.Load(spill, indices)
            reload.results, reload.location = (value,), loop.location
            reloads.append(reload)
        # The loop gets its own copies, since the values now also stand for their reloads.
        loop = clone(loop, {})
        self.supply(loop.body)
        host.block.ops.append(loop)
        for reload in reloads:
            if self.suits_every_block(reload):
                reload.result.op = reload
                self.on_device.remove(reload.result)
                host.block.ops.append(reload)
            else:
                self.recipes.append(reload)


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
