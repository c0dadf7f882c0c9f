"""What a kernel's blocks ask of an SM, with the split of shared memory and L1 that they want."""

from __future__ import annotations

from typing import NamedTuple

from warploom.scheduling.actions import Launch
from warploom.targets import Target
from warploom.targets.occupancy import Occupancy, occupancy

KIB = 1024
_CARVE_OUTS = tuple(size * KIB for size in (8, 16, 32, 64, 100, 132, 164, 196, 228))
"""The sizes that an SM's shared memory can be set to, from the CUDA programming guide."""

# What the driver chooses was measured on an H200, by which other kernels could join an SM.
_MOST_WITH_HEADROOM, _MOST_WARPS_WITH_HEADROOM = 132 * KIB, 28
"""A kernel gets room for twice its blocks, up to this size, unless they have more warps."""
_WITHOUT_SHARED_MEMORY = (15, 32 * KIB), (23, 16 * KIB), (32, 8 * KIB)
"""For a kernel that declares none: the most warps in a block, and the carve-out."""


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
    """The least that gives the kernel its full occupancy, and the one that the driver chooses."""
    target, whole = fit.target, fit.target.shared_per_multiprocessor

    def holding(blocks: int) -> int:
        size = min(blocks, target.blocks_per_multiprocessor) * fit.allocated_shared_bytes
        return min(each for each in (*_CARVE_OUTS, whole) if each >= min(size, whole))

    least, warps = holding(fit.blocks), fit.warps_per_block
    if not fit.demand.shared_bytes:
        chosen = next(size for most, size in _WITHOUT_SHARED_MEMORY if warps <= most)
    elif warps <= _MOST_WARPS_WITH_HEADROOM:
        chosen = min(holding(2 * fit.blocks), _MOST_WITH_HEADROOM)
    else:
        chosen = least
    return least, max(least, chosen)
