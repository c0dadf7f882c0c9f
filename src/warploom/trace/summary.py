"""How well each launch filled the chip: its waves, its tail and its idle share."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from warploom.trace.records import KernelRun, Trace


class Summary(NamedTuple):
    """One launch. Times are seconds."""

    name: str
    blocks: int
    multiprocessors_used: int
    duration: float
    """From the first block's start to the last one's end."""
    waves: float
    """The blocks, over the number that the chip holds at once."""
    tail: float
    """From when the first SM that had work ran out of it for good, to the end."""
    idle_share: float
    """The part of all SMs' time during the launch in which they held none of its blocks."""

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.blocks:,} blocks on {self.multiprocessors_used} SMs in "
            f"{self.duration * 1e6:,.1f} us; {self.waves:.2f} waves, "
            f"tail {self.tail * 1e6:,.1f} us, idle {self.idle_share:.1%}"
        )


def summarise(trace: Trace) -> list[Summary]:
    """A summary of each launch that has blocks."""
    return [_summary(kernel, trace.multiprocessors) for kernel in trace.kernels if kernel.blocks]


def _summary(kernel: KernelRun, multiprocessors: int) -> Summary:
    busy, deepest, finishes = 0.0, 1, []
    order = np.argsort(kernel.sms, kind="stable")
    for blocks in np.split(order, np.flatnonzero(np.diff(kernel.sms[order])) + 1):
        # Ends come first, so a block that starts as another ends does not count as beside it.
        times = np.concatenate([kernel.ends[blocks], kernel.starts[blocks]])
        in_time = np.argsort(times, kind="stable")
        depth = np.cumsum(np.repeat([-1, 1], len(blocks))[in_time])
        busy += float(np.diff(times[in_time])[depth[:-1] > 0].sum())
        deepest = max(deepest, int(depth.max()))
        finishes.append(float(kernel.ends[blocks].max()))
    duration = max(finishes) - float(kernel.starts.min())
    return Summary(
        kernel.name,
        kernel.blocks,
        len(finishes),
        duration,
        waves=kernel.blocks / (kernel.resident or deepest * multiprocessors),
        tail=max(finishes) - min(finishes),
        idle_share=max(1 - busy / (duration * multiprocessors), 0.0) if duration else 0.0,
    )
