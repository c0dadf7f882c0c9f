"""What the scheduler believes each SM to hold, and which of them it gives a block to."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from warploom.scheduling.simulation.footprints import Footprint
from warploom.scheduling.simulation.routes import Route
from warploom.targets import Target


@dataclass(eq=False, slots=True)
class Multiprocessor:
    """One SM, and what its resident blocks hold."""

    target: Target
    number: int
    rank: int
    """Among SMs with equal room, the lowest is chosen."""
    route: Route
    blocks: int = 0
    warps: int = 0
    registers: int = 0
    shared_bytes: int = 0
    carve_out: int = 0

    def room(self, block: Footprint) -> int:
        """How many more such blocks it could take."""
        if not self.blocks:
            return block.most
        if self.carve_out < block.least_carve_out:
            return 0
        target = self.target
        spare = (
            (target.blocks_per_multiprocessor - self.blocks, 1),
            (target.threads_per_multiprocessor // target.lanes - self.warps, block.warps),
            (target.registers_per_multiprocessor - self.registers, block.registers),
            (self.carve_out - self.shared_bytes, block.shared_bytes),
        )
        return min(block.most, *[free // each for free, each in spare if each])

    def take(self, block: Footprint) -> None:
        if not self.blocks:
            self.carve_out = block.carve_out
        self._hold(block, block.warps, 1)

    def release(self, block: Footprint, warps: int, last: bool) -> None:
        """Warps give their room back as they end, and a block's `last` ones the rest."""
        self._hold(block, -warps, -last)

    def _hold(self, block: Footprint, warps: int, blocks: int) -> None:
        self.blocks += blocks
        self.warps += warps
        self.registers += warps * block.registers // block.warps
        self.shared_bytes += blocks * block.shared_bytes


def choose(
    sms: Iterable[Multiprocessor], block: Footprint, count: int
) -> list[list[Multiprocessor]]:
    """SMs for up to `count` blocks, in passes. Each gives a block to all with the most room."""
    rooms = [(room, sm) for sm in sms if (room := sm.room(block))]
    rooms.sort(key=lambda pair: pair[1].rank)
    passes: list[list[Multiprocessor]] = []
    for level in range(max((room for room, _ in rooms), default=0), 0, -1):
        passes.append([sm for room, sm in rooms if room >= level][:count])
        if not (count := count - len(passes[-1])):
            break
    return passes
