"""Turns each parallel loop into a launch whose blocks find their tiles from their numbers.

    parallel([m, n], …) body(%m, %n) { … }    →    launch(%tiles) body(%block, %blocks) {
                                                     %m = …; %n = …; … }

A persistent block loops over every `%blocks`-th tile. Where only the device can count the tiles,
as for a `parallel` inside a `grid`, all blocks walk the outer loop and share out the inner tiles.
Cooperative loops all go into one launch, where `tile_dependencies` orders them. Its block
has the warps of the largest, and a smaller loop stands in a branch that only its own warps take.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce
from math import prod

from warploom.errors import KernelError
from warploom.ir import Block, Builder, Op, Program, Tile, Value, ops
from warploom.ir.dtypes import bool_, int32
from warploom.ir.rewrite import rewrite, values_in
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.grid.grid_sync import take_device_work
from warploom.passes.grid.tile_dependencies import tile_dependencies
from warploom.passes.grid.tile_scheduler import TileScheduler
from warploom.passes.simplify.cse import tidy


def distribute(program: Program, context: Context) -> None:
    top = Builder(Block(), program.location)
    ranges = ValueRanges(program)
    schedulers = {
        loop: TileScheduler(top, loop, ranges, context.target) for loop in outer_loops(program)
    }
    if any(loop.cooperative for loop in schedulers):
        _launch_together(program, schedulers, ranges, context)
    else:
        _each_loop(program.body, schedulers, _launch_alone)
    program.body.ops[:0] = top.block.ops
    tidy(program)


def _each_loop(
    block: Block,
    schedulers: dict[ops.Parallel, TileScheduler],
    replace: Callable[[Builder, TileScheduler], None],
) -> None:
    def rule(builder: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, ops.Parallel) or op not in schedulers:
            return None
        replace(builder, schedulers[op])
        return []

    rewrite(block, rule)


def launch_body() -> Block:
    return Block((Value(Tile(int32), "block"), Value(Tile(int32), "blocks")))


def _launch_alone(host: Builder, scheduler: TileScheduler) -> None:
    loop, grid = scheduler.loop, scheduler.grid(host)
    with host.inside(launch_body()) as body:
        scheduler.work(host, *body.arguments)
    launch = ops.Launch(grid, body, loop.warps, loop.stages, prod(loop.cluster), loop.spread)
    launch.persistent, launch.resident = loop.persistent or scheduler.nested, loop.resident
    launch.cooperative, launch.teams = bool(loop.streamed), loop.teams
    launch.levelled, launch.register_tile = scheduler.is_level, loop.register_tile
    host.emit(launch)


@contextmanager
def _on_warps(builder: Builder, warps: int) -> Iterator[None]:
    """Leave some work to the block's first warps. Its own barriers do not reach the others."""
    builder.emit(ops.Barrier())
    with builder.inside(Block()) as then:
        yield
    builder.emit(ops.If(builder.constant(True, bool_), then, Block(), warps))
    builder.emit(ops.Barrier())


def _launch_together(
    program: Program,
    schedulers: dict[ops.Parallel, TileScheduler],
    ranges: ValueRanges,
    context: Context,
) -> None:
    host, body = Builder(program.body, next(iter(schedulers)).location), launch_body()
    body.ops = take_device_work(program.body)
    for temporary in body.find(ops.Temporary):
        raise KernelError(
            "the size of a temporary is needed before launch, and this one is computed in a loop "
            "or branch of the kernel's one cooperative launch",
            temporary.location,
            "use an upper bound made from shapes and int parameters",
        )
    on_device = set(values_in(body))
    grids = [
        scheduler.grid(host)
        if on_device.isdisjoint(scheduler.bounds)
        else host.constant(scheduler.most_blocks)
        for scheduler in schedulers.values()
    ]
    tile_dependencies(host, body, dict(schedulers.items()), ranges, context)
    warps, stages = max(loop.warps for loop in schedulers), max(loop.stages for loop in schedulers)

    def work(builder: Builder, scheduler: TileScheduler) -> None:
        own = scheduler.loop.warps
        with _on_warps(builder, own) if own < warps else nullcontext():
            scheduler.work(builder, *body.arguments)

    _each_loop(body, schedulers, work)
    grid = reduce(lambda a, b: host.apply("max", a, b), grids)
    launch = ops.Launch(grid, body, warps, stages, persistent=True, cooperative=True)
    launch.register_tile = tuple(run for loop in schedulers for run in loop.register_tile)
    host.emit(launch)
