"""Which SM takes a block."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.scheduling.actions import Launch
from warploom.targets import Target
from warploom.targets.occupancy import occupancy

KIB = 1024


class Footprint(NamedTuple):
    """What each block of a kernel takes, and where it may go."""

    demand: NDArray[np.int64]
    """Of each of an SM's resources: block slots, warps, registers and shared memory."""
    most: int
    """The blocks that fit an empty SM."""
    allowed: NDArray[np.bool_]


def footprint(launch: Launch, target: Target) -> Footprint:
    launch.check(target)
    fit = occupancy(target, launch.threads, launch.registers, launch.shared_bytes)
    registers = fit.allocated_registers * fit.warps_per_block
    demand = np.array([1, fit.warps_per_block, registers, fit.allocated_shared_bytes])
    sms = range(target.multiprocessors)
    allowed = np.isin(sms, list(launch.mask.select(sms) if launch.mask else sms))
    return Footprint(demand, fit.blocks, allowed)


class Multiprocessors:
    def __init__(self, target: Target) -> None:
        self.count = target.multiprocessors
        whole = [
            target.blocks_per_multiprocessor,
            target.threads_per_multiprocessor // target.lanes,
            target.registers_per_multiprocessor,
            target.shared_per_multiprocessor,
        ]
        self._free = np.tile(whole, (self.count, 1))
        self._order = _preference(target)

    def place(self, block: Footprint, count: int, usable: NDArray[np.bool_]) -> NDArray[np.int64]:
        used = block.demand > 0
        room = (self._free[:, used] // block.demand[used]).min(axis=1)
        room = np.where(usable, np.minimum(room, block.most), 0)[self._order]
        levels = np.arange(room.max(), 0, -1)[:, None]
        sms: NDArray[np.int64] = self._order[np.nonzero(room >= levels)[1][:count]]
        self._free -= np.bincount(sms, minlength=self.count)[:, None] * block.demand
        return sms

    def release(self, block: Footprint, sms: NDArray[np.int64]) -> None:
        self._free += np.bincount(sms, minlength=self.count)[:, None] * block.demand


def _preference(target: Target) -> NDArray[np.int64]:
    """The order that breaks ties: one SM of every TPC, then the other."""
    count = target.multiprocessors
    paired = count - 8 if count == 132 else count
    order: NDArray[np.int64] = np.r_[paired:count, 0:paired:2, 1:paired:2]
    return order
