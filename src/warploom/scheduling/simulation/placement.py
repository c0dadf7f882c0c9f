"""The SMs: which of them takes a block, when it starts there, and when the scheduler hears of it.

The delays are nanoseconds, but they settle races that last for a block's whole life. They were
fitted to recordings from an H200.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from warploom.scheduling.masks import SMS_PER_TPC
from warploom.scheduling.simulation.footprints import Footprint
from warploom.targets import Target

_TPC_LAUNCH, _WARP_LAUNCH = 6.1e-9, 1.15e-9
"""What starting a block takes of its TPC's time, and each of its warps of its SM's."""
_LAST_WARPS, _LAST_WARPS_DELAY = 4, 196e-9
"""A block that takes any of an SM's last few warps starts this much later."""
_SKEW, _SKEW_STRIDE = 44.9e-9, 37
"""SMs lag by up to this much. The stride only scatters the lags, and names no real SM's."""
_GPC_REPORT = 6.66e-9
"""What a GPC takes to tell the scheduler of one block's end."""

_TPCS_PER_GPC = 9
_KNOWN_LAYOUTS = {132: ((4, 8, 8, 8, 8, 8, 9, 9), 4)}
"""By the number of SMs: the TPCs of each GPC, and those that are served apart, and first."""


@dataclass(eq=False, slots=True)
class _Gate:
    """Lets one thing through at a time."""

    last: float = 0.0

    def admit(self, time: float, gap: float) -> float:
        self.last = max(time, self.last + gap)
        return self.last


@dataclass(eq=False, slots=True)
class Multiprocessor:
    """One SM, and what its resident blocks hold."""

    target: Target
    number: int
    rank: int
    """Among SMs with equal room, the lowest is chosen."""
    lag: float
    tpc: _Gate
    gpc: _Gate
    blocks: int = 0
    warps: int = 0
    registers: int = 0
    shared_bytes: int = 0
    carve_out: int = 0
    launching_until: float = 0.0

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

    def take(self, block: Footprint, now: float) -> float:
        """Gives the time at which the block starts."""
        if not self.blocks:
            self.carve_out = block.carve_out
        self._hold(block, 1)
        start = self.tpc.admit(max(now, self.launching_until), _TPC_LAUNCH)
        self.launching_until = start + _WARP_LAUNCH * block.warps
        spare = self.target.threads_per_multiprocessor // self.target.lanes - self.warps
        return start + self.lag + (_LAST_WARPS_DELAY if spare < _LAST_WARPS else 0.0)

    def report(self, end: float) -> float:
        """When the scheduler hears that a block has ended. Ends must come in order."""
        return self.gpc.admit(end, _GPC_REPORT)

    def release(self, block: Footprint) -> None:
        self._hold(block, -1)

    def _hold(self, block: Footprint, count: int) -> None:
        self.blocks += count
        self.warps += count * block.warps
        self.registers += count * block.registers
        self.shared_bytes += count * block.shared_bytes


def multiprocessors(target: Target) -> list[Multiprocessor]:
    """A chip's SMs. TPCs are numbered round the GPCs, and ties go to each TPC's first SM."""
    count = target.multiprocessors
    tpcs = -(-count // SMS_PER_TPC)
    gpcs = -(-tpcs // _TPCS_PER_GPC)
    even = tuple(len(range(gpc, tpcs, gpcs)) for gpc in range(gpcs))
    sizes, apart = _KNOWN_LAYOUTS.get(count, (even, 0))
    owners = [gpc for row in range(max(sizes)) for gpc, size in enumerate(sizes) if row < size]
    owners += [len(sizes)] * apart
    tpc_gates, gpc_gates = [_Gate() for _ in owners], [_Gate() for _ in range(len(sizes) + 1)]
    paired = count - SMS_PER_TPC * apart
    order = [*range(paired, count), *range(0, paired, 2), *range(1, paired, 2)]
    sms = []
    for rank, number in enumerate(order):
        tpc, lag = number // SMS_PER_TPC, _SKEW * (rank * _SKEW_STRIDE % count) / count
        sms.append(
            Multiprocessor(target, number, rank, lag, tpc_gates[tpc], gpc_gates[owners[tpc]])
        )
    return sms


def choose(sms: Iterable[Multiprocessor], block: Footprint, count: int) -> list[Multiprocessor]:
    """An SM for each of up to `count` blocks: each time, the one with room for the most."""
    rooms = [(room, sm) for sm in sms if (room := sm.room(block))]
    rooms.sort(key=lambda pair: pair[1].rank)
    chosen: list[Multiprocessor] = []
    for level in range(max((room for room, _ in rooms), default=0), 0, -1):
        chosen += [sm for room, sm in rooms if room >= level]
        if len(chosen) >= count:
            break
    return chosen[:count]
