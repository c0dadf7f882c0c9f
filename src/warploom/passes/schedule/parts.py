"""Among how many blocks a reduction is split, where the schedule does not say."""

from __future__ import annotations

from math import inf

from warploom.passes.context import Context
from warploom.passes.schedule.candidates import candidates
from warploom.passes.schedule.cost_model import CostModel
from warploom.passes.schedule.memory_bound import MemoryBound

_PARTS = (1, 2, 4, 8, 16, 32, 64)
_SPLIT_WAVES = 2
"""With more tiles, a split sum gains little, and its workspace is larger than the result."""


def best_parts(model: CostModel, context: Context, axis: str) -> int:
    """Among how many blocks a sum over `axis` is best split."""
    if not model.products:
        return MemoryBound(model.info, context).parts(axis)
    found = candidates(model, context)
    few, teams = _SPLIT_WAVES * context.target.multiprocessors, context.schedule.team_count or 1
    splittable = [x for x in found if x.teams <= teams and model.info.tiles(x.tiles) <= few]

    def cycles(parts: int) -> float:
        usable = found if parts == 1 else splittable
        return min((model.cycles(x, parts) for x in usable), default=inf)

    return min(_PARTS, key=cycles)
