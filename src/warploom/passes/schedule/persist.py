"""Says how persistent blocks are to share the loops, which the later choices must allow for.

    for %step {                     for %step {
      parallel([i], …) { … }   →      parallel([i], …, cooperative=true, dynamic=true) { … }
    }                               }

A persistent kernel is one launch, so loops that would be several launches become cooperative. So do
those of a kernel with no schedule, where `launch_model` expects that to be faster.
"""

from __future__ import annotations

from warploom.errors import ScheduleError
from warploom.ir import Program, ops
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.reductions import explain_refusal, shared_reduction
from warploom.passes.context import Context
from warploom.passes.schedule.launch_model import weigh_launches
from warploom.schedule import Schedule


def persist(program: Program, context: Context) -> None:
    schedule, loops = context.schedule, outer_loops(program)
    is_one_launch = has_several_launches(program) and _is_one_launch(program, context)
    for loop in loops:
        loop.cooperative |= is_one_launch
        if schedule.is_stream_k and (reduction := shared_reduction(loop)):
            if reduction.loop.reverse and (reduction.combined or reduction.selections):
                raise ScheduleError(
                    "stream_k: it walks forwards, and this reversed loop depends on its order",
                    reduction.loop.location,
                    "use .split",
                )
            loop.streamed = reduction.loop.axis
        elif schedule.is_dynamic and loop.axes and not loop.body.find(ops.Parallel):
            loop.dynamic = True
    if not schedule.is_stream_k:
        return
    if schedule.is_persistent is False or any(parts > 1 for _, parts in schedule.splits):
        raise ScheduleError(
            "stream_k: its blocks are persistent, and it splits the sum itself",
            hint="leave .persistent(False) and .split out of the schedule",
        )
    if not any(loop.streamed for loop in loops):
        message = f"stream_k: {program.name} has no loop that can be shared among blocks"
        raise ScheduleError(message, program.location, explain_refusal(loops))


def has_several_launches(program: Program) -> bool:
    """Whether it may, unless `persist` makes them one."""
    loops = [loop for loop in outer_loops(program) if not loop.cooperative]
    return len(loops) > 1 or any(loop not in program.body.ops for loop in loops)


def _is_one_launch(program: Program, context: Context) -> bool:
    """A schedule that leaves out `.persistent` keeps the launches that it was written for."""
    if context.schedule != Schedule():
        return bool(context.schedule.is_persistent)
    is_one, reason = weigh_launches(program, context)
    form = "are one launch" if is_one else "are launched one by one"
    context.remark(program.location, "schedule", f"the parallel loops {form}, as {reason}")
    return is_one
