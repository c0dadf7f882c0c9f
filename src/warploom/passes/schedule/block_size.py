"""How many warps the block of a cooperative launch has, and which of its loops use fewer."""

from __future__ import annotations

from dataclasses import replace

from warploom.passes.analysis.loop_info import LoopInfo
from warploom.passes.analysis.products import matrix_dots
from warploom.passes.analysis.register_budget import register_split, registers_per_thread
from warploom.passes.context import Context
from warploom.passes.schedule.choice import Choice
from warploom.passes.schedule.cost_model import CostModel
from warploom.passes.schedule.defaults import choose
from warploom.passes.schedule.stream_tiles import for_streams

_COOPERATIVE_THREADS = 512
"""Each block signals the end of a loop with an atomic, so the blocks had better be few."""


def choose_together(loop_infos: list[LoopInfo], context: Context) -> list[Choice]:
    """A choice for each loop of a program.

    A cooperative block is as large as its products and streams want. Any other loop lives on the
    loads that its threads have under way, so it gets tiles for all of the block's warps.
    """
    own = [choose(info, context) for info in loop_infos]
    if context.schedule.warp_count or not any(info.loop.cooperative for info in loop_infos):
        return own
    is_fed = [bool(matrix_dots(info) or for_streams(info, context)) for info in loop_infos]
    warps = max(x.warps for x, fed in zip(own, is_fed, strict=True) if fed or not any(is_fed))
    if warps > 1 and not any(is_fed) and not any(info.loop.every_block for info in loop_infos):
        warps = max(warps, _COOPERATIVE_THREADS // context.target.lanes)
    on_all = replace(context, schedule=context.schedule.warps(warps))
    return [
        choice if fed and _can_keep(info, choice, warps, context) else choose(info, on_all)
        for info, choice, fed in zip(loop_infos, own, is_fed, strict=True)
    ]


def _can_keep(info: LoopInfo, choice: Choice, warps: int, context: Context) -> bool:
    """Fewer warps need a barrier of their own, and have no more registers than the others."""
    loop, target = info.loop, context.target
    if choice.warps == warps:
        return True
    if not target.runs_ptx or loop.dynamic or loop.streamed or loop.every_block:
        return False
    budget = register_split(target, warps).compute if target.tma else None
    needed = CostModel(info, target).registers(choice).needed
    return needed <= (budget or registers_per_thread(target, warps))
