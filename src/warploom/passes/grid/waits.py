"""The phases and tiles that each step of a cooperative launch waits for, less what is implied."""

from __future__ import annotations

from collections import defaultdict
from itertools import product

from warploom.ir import Op, ops
from warploom.passes.analysis.loop_info import holds_parallel
from warploom.passes.grid.phases import Phase
from warploom.passes.grid.tile_needs import COSTLY, Box, TileNeeds, counted_axes, is_static, merged

Pair = tuple[Op, Op]
"""An earlier step and a later one. In a loop they may be two runs of the same step."""
Over = dict[Phase, set[Phase]]
"""For each phase, those whose last run is over when it starts."""


class Waits:
    def __init__(self, phases: list[Phase], needs: TileNeeds) -> None:
        self.phase_of = {step: phase for phase in phases for step in phase.steps}
        self.reasons: dict[Pair, str] = {}
        """The pairs whose later step needs all of the earlier one, and why."""
        self.boxes: dict[Pair, list[Box]] = {}
        for earlier, later in product(self.phase_of, repeat=2):
            # Other schedulers use their workspaces again.
            reuses = earlier is later and holds_parallel(later) and not is_static(later)
            follows = self.phase_of[later].can_follow(self.phase_of[earlier])
            if follows and (reuses or any(needs.conflicts(earlier, later))):
                if isinstance(found := needs.boxes(earlier, later), str):
                    self.reasons[earlier, later] = found
                else:
                    self.boxes[earlier, later] = found
        self.axes: dict[Op, tuple[int, ...]] = {}
        """The loops whose tiles signal, and the axes along which they have counters."""
        self.over = self._settle(phases)
        self.boxes = {pair: merged(x, self.axes[pair[0]]) for pair, x in self.boxes.items()}
        self.whole = {
            later: sorted(
                (x for x in over if not _is_implied(x, later, self.over)),
                key=lambda x: (x.number - later.number) % len(phases),
            )
            for later, over in self.over.items()
        }
        """For each phase, those that it waits for as a whole, with the longest ago first."""

    def _settle(self, phases: list[Phase]) -> Over:
        """Drop the boxes that whole waits cover, and give up those that do not pay."""
        while True:
            over = self._over(phases)
            waiters = defaultdict[Op, list[Pair]](list)
            for earlier, later in list(self.boxes):
                if self.phase_of[earlier] in over[self.phase_of[later]]:
                    del self.boxes[earlier, later]
                else:
                    waiters[earlier].append((earlier, later))
            self.axes = {
                x: counted_axes([self.boxes[y] for y in own]) for x, own in waiters.items()
            }
            if not (wasteful := [x for x in self.boxes if not self._pays(x, over)]):
                return over
            self.reasons |= dict.fromkeys(wasteful, COSTLY)

    def _pays(self, pair: Pair, over: Over) -> bool:
        """Short tiles have counters only in place of their loop's, and not beside it."""
        assert isinstance(pair[0], ops.Parallel) and isinstance(pair[1], ops.Parallel)
        earlier, later = map(self.phase_of.__getitem__, pair)
        signals_twice = any(earlier in over[x] and x.can_follow(earlier) for x in over)
        waits_twice = any(
            x.repeats or not later.repeats for x in over[later] if later.can_follow(x)
        )
        is_dear = (signals_twice and not pair[0].long_tiles) or (
            waits_twice and not pair[1].long_tiles
        )
        return bool(self.axes[pair[0]]) and not is_dear

    def _over(self, phases: list[Phase]) -> Over:
        over: Over = {phase: set() for phase in phases}
        for earlier, later in (map(self.phase_of.__getitem__, pair) for pair in self.reasons):
            over[later].add(earlier)
            # A fast block's signal from a later run must not stand in for a slow one's.
            over[earlier] |= {earlier} if earlier.repeats else set()
        while more := [
            (x, y) for x in over for y in over.keys() - over[x] if _is_implied(y, x, over)
        ]:
            for later, earlier in more:
                over[later].add(earlier)
        return over


def _is_implied(earlier: Phase, later: Phase, over: Over) -> bool:
    """Whether each way between two phases has a third that is over, and knew the first to be."""
    witnesses = {x for x in over[later] if x is not earlier and earlier in over[x]}
    return not later.can_follow(earlier, avoiding=witnesses)
