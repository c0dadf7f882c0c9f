"""The registers that each thread of a block gets, with and without a loader beside it."""

from __future__ import annotations

from typing import NamedTuple

from warploom.targets import Target

GROUP_WARPS = 4
"""A warpgroup: the warps that issue a wgmma, or trade registers by `setmaxnreg`, together."""
LOADED_WARPS = (4, 8, 12, 16)
"""The numbers of computing warps that a load role can join."""
ROOMY_RESULTS = 152
"""Dots whose results take more of a thread's registers than this are *crowded*."""
_LOADER_REGISTERS = 32
_CROWDED_LOADER_REGISTERS = 24
_GATHERING_LOADER_REGISTERS = 56


class RegisterSplit(NamedTuple):
    """The registers of each thread in either role."""

    loader: int
    compute: int


def loader_warps(compute_warps: int, gathers: bool = False) -> int:
    """A warpgroup gathers. One warp starts TMA, and takes three along to give registers away."""
    return GROUP_WARPS if gathers or compute_warps > GROUP_WARPS else 1


def registers_per_thread(target: Target, warps: int, blocks: int = 1) -> int:
    """The most that each thread can have, if a multiprocessor holds so many blocks of `warps`."""
    in_partition = -(-warps * blocks // target.partitions)
    each = target.registers_per_multiprocessor // (target.partitions * in_partition * target.lanes)
    return min(each - each % target.register_unit, target.registers_per_thread)


def most_for_a_tile(target: Target, warps: int, teams: int) -> int:
    """A tile that takes more registers than this in each thread is refused."""
    threads = teams * warps * target.lanes
    return min(target.registers_per_thread, target.registers_per_multiprocessor // threads)


def register_split(
    target: Target, compute_warps: int, crowded: bool = False, gathers: bool = False
) -> RegisterSplit:
    """How a block with a loader shares its registers. `compute_warps` counts those of all teams.

    On Hopper, 4, 8, 12 and 16 warps get 255, 232, 160 and 112 each. Where the dots are `crowded`,
    the loader keeps fewer, and 8 warps get 240. One that `gathers` keeps more, and they get 224.
    """
    at_launch = registers_per_thread(target, compute_warps + loader_warps(compute_warps, gathers))
    if compute_warps <= GROUP_WARPS:
        return RegisterSplit(at_launch, at_launch)
    groups, unit = compute_warps // GROUP_WARPS, target.register_unit
    pool = at_launch * (groups + 1)
    kept = _CROWDED_LOADER_REGISTERS if crowded else _LOADER_REGISTERS
    kept = _GATHERING_LOADER_REGISTERS if gathers else kept
    compute = min((pool - kept) // groups, target.registers_per_thread) // unit * unit
    return RegisterSplit((pool - groups * compute) // unit * unit, compute)
