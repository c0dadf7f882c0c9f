"""The ways to run a parallel loop that are worth weighing, best first.

The default schedule takes the first, and the tuner starts from all. A loop with dots gets a short
list of tiles for its kind of multiplier, ranked by the cost model. Any other loop gets the one that
the rules of `memory_bound.py`, `stream_tiles.py` or `work_queues.py` make. What the user's schedule
says holds in all.
"""

from __future__ import annotations

from warploom.passes.context import Context
from warploom.passes.schedule.choice import Choice
from warploom.passes.schedule.cost_model import CostModel
from warploom.passes.schedule.lockstep_tiles import for_lockstep
from warploom.passes.schedule.memory_bound import MemoryBound
from warploom.passes.schedule.product_choices import ProductChoices
from warploom.passes.schedule.stream_tiles import for_streams
from warploom.passes.schedule.work_queues import for_queue

TIE = 1.02
"""The model cannot tell apart times this close. The menus' larger tiles then move fewer bytes."""


def candidates(model: CostModel, context: Context) -> list[Choice]:
    info, found = model.info, []
    if model.products:
        found = _ranked(model, ProductChoices(model, model.products, context).all())
    if info.loop.lockstep:
        return [MemoryBound(info, context).in_strips() or for_lockstep(info, context)]
    if info.loop.every_block:
        return [for_queue(info, context, found[0] if found else None)]
    return found or [for_streams(info, context) or MemoryBound(info, context).choose()]


def _ranked(model: CostModel, choices: list[Choice]) -> list[Choice]:
    """Fastest first. A near tie goes to the earlier one, unless its tiles exceed their axes."""
    times = [round(model.cycles(choice), 3) for choice in choices]

    def rank(place: int) -> float:
        tiles = choices[place].tiles.items()
        filled = all(size <= model.info.extents[axis] for axis, size in tiles)
        return min(times) if filled and times[place] <= TIE * min(times) else times[place]

    return [choices[place] for place in sorted(range(len(choices)), key=rank)]
