"""Whether a kernel's several parallel loops are faster as one launch, or as a launch each.

    several    │ ramp  weights  tail │ ramp  weights  tail │
    one        │ ramp  weights       ┆  weights       ┆         ┆ is a dependence

A launch costs about what a dependence between loops does, and the host queues the next meanwhile.
So one launch gains only the time that memory would idle there, and only for streams. The
operands of dots run ahead too, but such loops lose as much as they gain, so they are not counted.
It loses where a loop is slower on one block for each multiprocessor, within that block's registers
and with no clusters. Whatever else the cost model finds in its favour is not counted.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from warploom import passes
from warploom.errors import LimitError, Location, ScheduleError
from warploom.ir import Block, Program, ops
from warploom.ir.rewrite import clone_program
from warploom.passes.analysis.loop_info import (
    LoopInfo,
    holds_parallel,
    loop_info,
    loop_runs,
    outer_loops,
)
from warploom.passes.analysis.products import loaded_bytes
from warploom.passes.analysis.streams import runs_ahead
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.analysis.work import work_of
from warploom.passes.context import Context
from warploom.passes.schedule.block_size import choose_together
from warploom.passes.schedule.choice import Choice
from warploom.passes.schedule.cost_model import CostModel

_CLEAR_GAIN = 0.04
"""The share of the time that one launch must save."""
_FEW_WARPS = 2
"""How many times as long arithmetic takes where a single block hides its latencies."""
_UNMODELLED = 4
"""The same for a loop that spills, or whose usual mechanisms need a launch of its own."""


class Verdict(NamedTuple):
    is_one_launch: bool
    reason: str


@dataclass
class _Reading:
    """Of the loops at one place in the source, over all their runs. Each is in cycles."""

    ahead: float = 0
    """For memory to deliver the loads that could run ahead."""
    hidden: float = 0
    """The part of that which fits between two launches."""
    arithmetic: float = 0


@dataclass
class _Cost:
    """What the passes make of the loops at one place."""

    cycles: float = 0
    between: float = 0
    """The cycles of the launches or dependences before them."""
    streams: bool = False
    gathers: bool = False


def weigh_launches(program: Program, context: Context) -> Verdict:
    """For a program whose loops are not yet cooperative."""
    if obstacle := _obstacle(program, context):
        return Verdict(False, obstacle)
    readings = _readings(program, context)
    # Nothing comes before the first loop, and a cooperative launch overlaps no other kernel.
    saved = -2 * context.target.rates.launch_cycles
    if saved + sum(x.hidden for x in readings.values()) <= 0:
        return Verdict(False, "too few of their loads could run ahead of the earlier loops")
    try:
        apart, together = (_costs(program, context, is_one) for is_one in (False, True))
    except (LimitError, ScheduleError) as error:
        return Verdict(False, f"one is refused: {error.message}")
    if any(cost.gathers for cost in together.values()):
        return Verdict(False, "a loop gathers rows, so no load would run ahead")

    losses = {}
    for place, shared in together.items():
        reading, alone = readings[place], apart[place]
        if reading.ahead and shared.streams:
            # The gain counts as far as those loads set the pace.
            saved += reading.hidden * reading.ahead / max(alone.cycles, reading.ahead)
        cycles = _FEW_WARPS * reading.arithmetic if shared.streams else 0
        cycles += shared.cycles + shared.between
        losses[place] = max(cycles - alone.cycles - alone.between, 0)
    total = sum(cost.cycles + cost.between for cost in apart.values())
    if saved - sum(losses.values()) >= _CLEAR_GAIN * total:
        return Verdict(True, "their loads then run ahead, where memory would idle between launches")
    if saved >= _CLEAR_GAIN * total:
        worst = max(losses, key=losses.__getitem__)
        return Verdict(False, f"the loop at line {worst.line} would be slower in one")
    return Verdict(False, "their streams would keep memory busy for too little more of the time")


def _obstacle(program: Program, context: Context) -> str | None:
    if not context.target.tma:
        return f"{context.target.name} has no TMA, by which loads would run ahead"
    device_work = Block((), [op for op in program.body.ops if holds_parallel(op)])
    if any(loop.every_block for loop in device_work.find(ops.Parallel)):
        return "a loop drains a queue"
    return "the kernel prints or asserts among them" if device_work.find(ops.Report) else None


def _loops(program: Program, context: Context) -> Iterator[tuple[LoopInfo, int]]:
    ranges = ValueRanges(program)
    for loop, runs in loop_runs(program, ranges, context).items():
        yield loop_info(loop, ranges, context), runs


def _readings(program: Program, context: Context) -> dict[Location, _Reading]:
    rates, chips = context.target.rates, context.target.multiprocessors
    found = defaultdict[Location, _Reading](_Reading)
    for info, runs in _loops(program, context):
        loads = (x for x in info.loop.body.find(ops.Load) if runs_ahead(x, info.ranges))
        size = info.grid * sum(loaded_bytes(load, info.extents) for load in loads)
        cycles, work = size / (rates.memory_bytes * chips), work_of(info, info.extents)
        operations = info.grid * (work.arithmetic + work.multiply_adds)
        reading = found[info.loop.location]
        reading.ahead += runs * cycles
        reading.hidden += runs * min(cycles, rates.launch_cycles)
        reading.arithmetic += runs * operations / (rates.scalar_multiply_adds * chips)
    return found


class _LoneBlockModel(CostModel):
    """The ring of a cooperative launch takes all of each multiprocessor's shared memory."""

    def resident(self, choice: Choice) -> int:
        return 1


def _costs(program: Program, context: Context, is_one: bool) -> dict[Location, _Cost]:
    """Each way splits and orients its loops differently, so the passes run on a copy."""
    program, context = clone_program(program), replace(context, on_remark=None)
    for loop in outer_loops(program):
        loop.cooperative = is_one
    names = [step.name for step in passes.CHOOSE]
    passes.run(program, context, passes.CHOOSE[names.index("persist") + 1 : names.index("tile")])
    loops, found = [*_loops(program, context)], defaultdict[Location, _Cost](_Cost)
    choices = choose_together([info for info, _ in loops], context)
    for (info, runs), choice in zip(loops, choices, strict=True):
        model, cost = CostModel(info, context.target), found[info.loop.location]
        cost.between += runs * model.merge_cycles
        cost.streams |= bool(choice.streams)
        cost.gathers |= bool(model.products and model.products.gathers)
        if is_one and not choice.streams:
            slowing = _UNMODELLED if _is_unmodelled(model, choice) else 1
            cost.cycles += runs * slowing * _LoneBlockModel(info, context.target).cycles(choice)
        elif not is_one:
            cost.cycles += runs * model.cycles(choice)
    return found


def _is_unmodelled(model: CostModel, choice: Choice) -> bool:
    loop, special = model.info.loop, ops.Atomic | ops.Scan | ops.Sort | ops.Parallel | ops.While
    is_special = loop.lockstep or any(isinstance(op, special) for op in loop.body.walk())
    has_range = any(not op.axis for op in loop.body.find(ops.For))
    return bool(is_special or has_range or model.registers(choice).spills)
