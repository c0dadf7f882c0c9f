"""Ping-pong: warpgroups take the tensor cores in turn, so one computes while another multiplies.

Within a tile, each warpgroup takes its turn to start an iteration's dots:

    %s = dot(…); %acc = dot(…)      →      ping_pong(take); %s = dot(…); %acc = dot(…)
                                           ping_pong(pass)

From tile to tile, a *team* of warpgroups has each tile to itself, so its epilogue runs under the
next team's dots. The teams share the load role, and empty its slots one tile after the other:

    for %tile {                            for %tile { next_team {
      for %k { wait(…); … }         →        ping_pong(take); for %k { … }; ping_pong(pass)
      store(…)                               store(…)
    }                                      } }
"""

from __future__ import annotations

from typing import Literal

from warploom.errors import Location
from warploom.ir import Block, Builder, Effect, Op, ops
from warploom.ir.rewrite import effects
from warploom.passes.analysis.dots import runs_ahead
from warploom.passes.analysis.register_budget import GROUP_WARPS
from warploom.passes.context import Context
from warploom.passes.pipeline.assign_roles import compute_body


def insert_ping_pong(launch: ops.Launch, context: Context) -> None:
    """A launch whose teams cannot work as such is left with one."""
    body = compute_body(launch)
    if launch.teams > 1 and (obstacle := _obstacle_to_teams(launch, body)):
        context.remark(launch.location, "ping-pong", f"no teams take turns, as {obstacle}")
        launch.teams = 1
    if launch.teams > 1:
        _alternate_tiles(_tile_loops(body)[-1])
        text = f"{launch.teams} teams take tiles in turn, so an epilogue runs under another's dots"
        context.remark(launch.location, "ping-pong", text)
    elif launch.warps > GROUP_WARPS:
        apart = {loop for op in body.find(ops.If) if op.warps for loop in op.walk()}
        for loop in (loop for loop in body.find(ops.For) if loop not in apart):
            _alternate_dots(loop, context, has_loader=body is not launch.body)
    if body.find(ops.PingPong):
        body.ops = [_step("open", launch.location), *body.ops, _step("close", launch.location)]


def _step(action: Literal["open", "take", "pass", "close"], location: Location) -> Op:
    op = ops.PingPong(action)
    op.location = location
    return op


def _alternate_dots(loop: ops.For, context: Context, has_loader: bool) -> None:
    """It pays where the threads compute an operand in each iteration."""
    dots, body = loop.body.find(ops.Dot), loop.body.ops
    if not all(dot in body and runs_ahead(dot) for dot in dots):
        return
    if not any(dot.a.axes and (dot.a.op in body or dot.a in loop.carried) for dot in dots):
        return
    start, stop = body.index(dots[0]), body.index(dots[-1]) + 1
    if has_loader and stop - start == len(dots):
        take, give = (_step(action, dots[0].location) for action in ("take", "pass"))
        body[start:stop] = [take, *dots, give]
        context.remark(
            dots[0].location, "ping-pong", "the warpgroups take the tensor cores in turn"
        )
        return
    reason = "other work lies between the loop's dots" if has_loader else "TMA loads nothing"
    text = f"the warpgroups do not take the tensor cores in turn, as {reason}"
    context.remark(dots[0].location, "ping-pong", text)


def _tile_loops(body: Block) -> list[ops.For]:
    return [loop for loop in body.find(ops.For) if loop.unordered]


def _obstacle_to_teams(launch: ops.Launch, body: Block) -> str | None:
    engines = {pipeline.engine for pipeline in launch.body.find(ops.Pipeline)}
    if engines != {"tma"}:
        return "Warploom forms teams only where TMA fills every pipeline"
    if launch.cooperative:
        return "its blocks wait for one another"
    loops = _tile_loops(body)
    if not loops or loops[-1].initial or not loops[-1].body.find(ops.Wait):
        return "its blocks do not each load and multiply one tile after another"
    if any(loop.tile_counter for loop in loops):
        return "its tile scheduler is dynamic"
    inside = set(loops[-1].walk())
    around = (op for op in body.walk() if op not in inside and not op.blocks)
    if any(effects(op) & ~Effect.READ and not isinstance(op, ops.Allocate) for op in around):
        return "its warps also work outside the loop over tiles"
    return None


def _alternate_tiles(loop: ops.For) -> None:
    work = loop.body.ops
    waits = [n for n, op in enumerate(work) if any(isinstance(x, ops.Wait) for x in op.walk())]
    # The turn ends with the last wait, so the epilogue's waits go before the rest of the epilogue.
    end = max((n for n in waits if work[n].blocks), default=waits[-1]) + 1
    late = [work[n] for n in waits if n >= end]
    work[end:] = [*late, _step("pass", loop.location), *(x for x in work[end:] if x not in late)]
    work.insert(waits[0], _step("take", loop.location))
    loop.body.ops = []
    Builder(loop.body, loop.location).emit(ops.NextTeam(Block((), work)))
