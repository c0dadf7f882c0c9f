"""The launch check: does a kernel, as compiled and as launched, fit its target?"""

from __future__ import annotations

from warploom.errors import LimitError
from warploom.ir import ops
from warploom.ir.limits import check_limits
from warploom.targets.table import Target

_SMALLER = "use smaller tiles or fewer stages"


def check_block(launch: ops.Launch, target: Target, registers: int = 0) -> None:
    """Refuse a thread-level launch whose blocks or clusters are too large.

    `registers` is each thread's, which only the assembler knows.
    """
    check_limits(launch, target)
    threads = launch.warps * target.lanes
    limits = (
        ("registers a thread", registers, target.registers_per_thread, "use smaller tiles"),
        (
            "registers a block",
            registers * threads,
            target.registers_per_multiprocessor,
            "use smaller tiles, or fewer warps or teams",
        ),
    )
    for what, needed, most, hint in limits:
        if needed > most:
            message = f"the kernel needs {needed} {what}, but {target.name} allows {most}"
            raise LimitError(message, launch.location, hint)


def blocks_to_start(launch: ops.Launch, target: Target, grid: int, resident: int) -> int:
    """How many blocks to launch for `grid`, if `resident` of them fit the chip at once.

    Only a persistent or cooperative launch looks at `resident`. A grid that the target cannot
    start, or whose blocks could wait for ever for one that does not fit, is refused.
    """
    cluster = launch.cluster
    if grid <= 0:
        return 0
    if grid > target.blocks_per_grid:
        raise LimitError(
            f"the kernel needs {grid} blocks a grid, but {target.name} allows "
            f"{target.blocks_per_grid}",
            launch.location,
            "use larger tiles",
        )
    if launch.persistent:
        if resident < cluster:
            message = f"not even one cluster of {cluster} blocks fits this {target.name} at once"
            raise LimitError(message, launch.location, f"{_SMALLER}, or smaller clusters")
        tiles = -(-grid // cluster)
        clusters = min(tiles, resident // cluster)
        enough = -(-tiles // -(-tiles // clusters))
        return (enough if launch.levelled and 8 * enough >= 7 * clusters else clusters) * cluster
    if launch.cooperative and grid > resident:
        message = f"{grid} blocks that wait for one another could deadlock where {resident} fit"
        raise LimitError(message, launch.location, "make the launch persistent")
    if grid % cluster:
        message = f"a grid of {grid} blocks is no whole number of clusters of {cluster}"
        raise LimitError(message, launch.location)
    return grid
