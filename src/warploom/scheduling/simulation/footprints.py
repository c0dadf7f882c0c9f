"""What a kernel's blocks ask of an SM, with the split of shared memory and L1 that they want."""

from __future__ import annotations

from typing import NamedTuple

from warploom.scheduling.actions import Launch
from warploom.targets import Target
from warploom.targets.occupancy import Occupancy, occupancy

KIB = 1024
_CARVE_OUTS = tuple(size * KIB for size in (8, 16, 32, 64, 100, 132, 164, 196, 228))
"""The sizes that an SM's shared memory can be set to, from the CUDA programming guide."""
_MOST_WITH_HEADROOM = 132 * KIB


class Footprint(NamedTuple):
    """One block of a kernel."""

    warps: int
    registers: int
    shared_bytes: int
    most: int
    """The blocks that fit an empty SM."""
    least_carve_out: int
    """It joins no SM whose carve-out is smaller, however much of that is free."""
    carve_out: int
    """What it sets an idle SM's to."""
    allowed: frozenset[int]


def footprint(launch: Launch, target: Target) -> Footprint:
    launch.check(target)
    fit = occupancy(target, launch.threads, launch.registers, launch.shared_bytes)
    sms = range(target.multiprocessors)
    return Footprint(
        fit.warps_per_block,
        fit.allocated_registers * fit.warps_per_block,
        fit.allocated_shared_bytes,
        fit.blocks,
        *_carve_outs(fit),
        frozenset(launch.mask.select(sms) if launch.mask else sms),
    )


def _carve_outs(fit: Occupancy) -> tuple[int, int]:
    """The least that gives the kernel its full occupancy, and that with the driver's headroom."""
    target, whole = fit.target, fit.target.shared_per_multiprocessor

    def holding(blocks: int) -> int:
        size = min(blocks, target.blocks_per_multiprocessor) * fit.allocated_shared_bytes
        return min(each for each in (*_CARVE_OUTS, whole) if each >= min(size, whole))

    headroom = 1 if fit.demand.threads == 1024 else 2 if fit.demand.shared_bytes else 4
    least = holding(fit.blocks)
    return least, max(least, min(holding(headroom * fit.blocks), _MOST_WITH_HEADROOM))
