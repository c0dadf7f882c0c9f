"""The way from the scheduler to an SM and back: when a block starts, and when its end is heard.

The delays are nanoseconds, but they settle races that last for a block's whole life. They were
fitted together to recordings from an H200, so none is a measurement by itself.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from math import inf
from random import Random
from typing import NamedTuple

from warploom.scheduling.masks import SMS_PER_TPC
from warploom.scheduling.simulation.layout import Site


class _Cost(NamedTuple):
    """Nanoseconds."""

    fixed: float
    each_warp: float = 0.0

    def seconds(self, warps: int = 0) -> float:
        return (self.fixed + self.each_warp * warps) * 1e-9


_FAR_GPC = 36e-9
_CPC_LAUNCH, _SM_LAUNCH = _Cost(4.8, 0.31), _Cost(5.1, 2.4)

_CPC_LOAD, _LOAD, _SECOND_SM_LOAD = _Cost(11), 34e-9, 13e-9
"""An SM that was idle, or whose last block was another kernel's, has to load the kernel."""
_BURST, _BURST_WARPS = 250e-9, range(43, 60)
"""For this long after a load, it starts only so many warps. The number differs each time."""
_STALL = _Cost(190, 6.5)
"""From the load to the start of warps that were too many, by how many were."""

_TIMER_STEP, _EXIT_WARP, _EXIT_JITTER = 32e-9, 1.9e-9, 33e-9
_SM_REPORT, _GPC_REPORT, _HEARING = _Cost(3.9, 0.42), _Cost(3.7), 145e-9


class Start(NamedTuple):
    """When a block's first warps start, and how many stall and for how much longer."""

    time: float
    stalled_warps: int = 0
    stall: float = 0.0


@dataclass(eq=False, slots=True)
class _Gate:
    """Lets one thing through at a time."""

    cost: _Cost
    free_at: float = -inf

    def admit(self, time: float, warps: int = 0) -> float:
        time = max(time, self.free_at)
        self.free_at = time + self.cost.seconds(warps)
        return time


class Network:
    """What the routes of one chip share."""

    def __init__(self, chance: Random) -> None:
        self.chance, self.timer_phase = chance, chance.uniform(0, _TIMER_STEP)
        self.launches = defaultdict[tuple[int, int], _Gate](lambda: _Gate(_CPC_LAUNCH))
        self.loads = defaultdict[tuple[int, int], _Gate](lambda: _Gate(_CPC_LOAD))
        self.reports = defaultdict[int, _Gate](lambda: _Gate(_GPC_REPORT))


class Route:
    """One SM's. Launches, and reports, must come in the order of their times."""

    def __init__(self, network: Network, site: Site) -> None:
        self._network, self._site, cpc = network, site, (site.gpc, site.cpc)
        self._cpc_launches, self._cpc_loads = network.launches[cpc], network.loads[cpc]
        self._launches, self._reports = _Gate(_SM_LAUNCH), _Gate(_SM_REPORT)
        self._gpc_reports = network.reports[site.gpc]
        self._kernel: object = None
        self._loaded_at, self._burst_left = -inf, 0

    def launch(self, now: float, kernel: object, warps: int, idle: bool) -> Start:
        time = self._cpc_launches.admit(now + _FAR_GPC * self._site.far, warps)
        time = self._launches.admit(time, warps)
        if idle or kernel is not self._kernel:
            self._load(time, kernel)
        start = max(time, self._loaded_at)
        if time < self._loaded_at + _BURST:
            self._burst_left -= warps
            if (excess := -self._burst_left) > 0:
                late = max(start, self._loaded_at + _STALL.seconds(excess))
                return Start(late) if excess >= warps else Start(start, excess, late - start)
        return Start(start)

    def _load(self, time: float, kernel: object) -> None:
        seconds = _LOAD + _SECOND_SM_LOAD * (self._site.number % SMS_PER_TPC)
        self._loaded_at = self._cpc_loads.admit(time) + seconds
        self._kernel, self._burst_left = kernel, self._network.chance.choice(_BURST_WARPS)

    def exit_delay(self, end: float, warps: int, timed: bool) -> float:
        """From a block's end to its leaving. Blocks that watch the timer go at its next step."""
        seconds = _EXIT_WARP * warps + _EXIT_JITTER * self._network.chance.random()
        return seconds + ((self._network.timer_phase - end) % _TIMER_STEP if timed else 0.0)

    def report(self, now: float, warps: int) -> float:
        """When the scheduler hears that these warps have left."""
        return self._gpc_reports.admit(self._reports.admit(now, warps)) + _HEARING
