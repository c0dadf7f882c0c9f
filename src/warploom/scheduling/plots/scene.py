"""A scenario's traces, arranged for drawing."""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.errors import ArgumentError, LimitError
from warploom.scheduling.comparison import start_time
from warploom.trace import KernelRun, Trace
from warploom.trace.picture import Picture, picture_of
from warploom.trace.records import Span

MOST_TRACES = 256
WARP = 32
_MOST_WARPS_IN_A_LANE = 1024
_LONGEST_NAME = 48
_COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f"),
    *("#bcbd22", "#17becf", "#aec7e8", "#ffbb78", "#98df8a", "#ff9896", "#c5b0d5", "#c49c94"),
    *("#f7b6d2", "#c7c7c7", "#dbdb8d", "#9edae5", "#0b2f6b", "#9a4a00", "#0f4d1c", "#7a0c14"),
    *("#4b1d7a", "#ffe119", "#c2009b", "#2b2b2b", "#6b6b00", "#00e5a0", "#5555ff", "#006d75"),
)


class Blocks(NamedTuple):
    """Every block of a scene, in seconds from its start."""

    kernel: NDArray[np.int64]
    """Its launch's index in `Scene.kernels`."""
    number: NDArray[np.int64]
    sm: NDArray[np.int64]
    start: NDArray[np.float64]
    end: NDArray[np.float64]


class Boxes(NamedTuple):
    """Where blocks lie within their SM's lane, in warps. A block may fill several gaps."""

    block: NDArray[np.int64]
    """Its index in `Scene.blocks`."""
    bottom: NDArray[np.int64]
    height: NDArray[np.int64]


class Lanes(NamedTuple):
    """The rows of a picture of blocks."""

    sms: list[int]
    warps: int
    """How many a row's height stands for."""
    caption: str


class Scene:
    """Traces that share a time origin, in the natural order of their titles."""

    def __init__(self, traces: Iterable[Trace]) -> None:
        self.traces = sorted(traces, key=lambda trace: _natural(trace.title))
        if not 0 < len(self.traces) <= MOST_TRACES:
            raise LimitError(f"a plot shows 1 to {MOST_TRACES} logs, not {len(self.traces)}")
        first = self.traces[0]
        self.name = first.scenario + (" (simulated)" if first.simulated else "")
        self.title = printable(first.scenario, 2 * _LONGEST_NAME)
        if first.device:
            self.title += (
                f" \N{EM DASH} {'simulated for ' * first.simulated}{printable(first.device)}"
            )
        self.names = [printable(trace.title) for trace in self.traces]
        self.colours = [_COLOURS[index % len(_COLOURS)] for index in range(len(self.traces))]
        self.multiprocessors = max(1, *(trace.multiprocessors for trace in self.traces))
        self.threads_per_multiprocessor = first.threads_per_multiprocessor
        self.origin = start_time(self.traces)
        self.kernels: list[tuple[int, KernelRun]] = [
            (index, kernel) for index, trace in enumerate(self.traces) for kernel in trace.kernels
        ]
        """Each launch, with the index of its trace."""

    @cached_property
    def blocks(self) -> Blocks:
        runs = [kernel for _, kernel in self.kernels]
        counts, none = np.array([run.blocks for run in runs], np.int64), np.zeros(0, np.int64)
        starts = np.concatenate([np.zeros(0), *(run.starts for run in runs)]) - self.origin
        ends = np.concatenate([np.zeros(0), *(run.ends for run in runs)]) - self.origin
        return Blocks(
            np.repeat(np.arange(len(runs)), counts),
            np.concatenate([none, *map(np.arange, counts)]),
            np.concatenate([none, *(run.sms for run in runs)]),
            starts,
            np.maximum(starts, ends),
        )

    @cached_property
    def owners(self) -> NDArray[np.int64]:
        """The index of each block's trace."""
        return np.array([index for index, _ in self.kernels], np.int64)[self.blocks.kernel]

    @cached_property
    def threads(self) -> NDArray[np.int64]:
        """Each block's."""
        return np.array([run.threads for _, run in self.kernels], np.int64)[self.blocks.kernel]

    @cached_property
    def span(self) -> Span:
        """From the scenario's start to its last block's end, or to its last iteration's."""
        ends = [x.iterations[-1].copy_out[1] - self.origin for x in self.traces if x.iterations]
        first = float(self.blocks.start.min(initial=0))
        last = float(self.blocks.end.max()) if len(self.owners) else max(ends, default=0)
        return first, max(last, first + 1e-9)

    def window(self, start: float | None = None, end: float | None = None) -> Span:
        """The seconds to show. Uncropped, a wait that is longer than the work is left out."""
        first, last = self.span
        if start is None and end is None and len(self.owners):
            busy = float(self.blocks.start.min())
            first = busy if 0 < last - busy < busy - first else first
        margin = (last - first) / 100
        low, high = (
            first - margin if start is None else start,
            last + margin if end is None else end,
        )
        if not -1e12 < low < high < 1e12:
            raise ArgumentError(
                f"the plot would show no time: from {low:g} s to {high:g} s",
                hint=f"the scenario lasts {last:g} s",
            )
        return low, high

    @cached_property
    def boxes(self) -> Boxes:
        """Each block takes the lowest places in its lane that are free when it starts."""
        blocks = self.blocks
        warps = np.clip(-(-self.threads // WARP), 1, _MOST_WARPS_IN_A_LANE).tolist()
        sms, starts, ends = blocks.sm.tolist(), blocks.start.tolist(), blocks.end.tolist()
        taken: defaultdict[int, int] = defaultdict(int)
        leaving: defaultdict[int, list[tuple[float, int]]] = defaultdict(list)
        found = []
        for block in np.argsort(blocks.start, kind="stable").tolist():
            sm, own = sms[block], 0
            while leaving[sm] and leaving[sm][0][0] <= starts[block]:
                taken[sm] &= ~heapq.heappop(leaving[sm])[1]
            if taken[sm].bit_length() > _MOST_WARPS_IN_A_LANE:
                taken[sm] = 0  # No GPU's log gets here. Its blocks are drawn over one another.
            for bottom, height in _gaps(taken[sm], warps[block]):
                own |= (1 << height) - 1 << bottom
                found.append((block, bottom, height))
            taken[sm] |= own
            heapq.heappush(leaving[sm], (ends[block], own))
        return Boxes(*np.array(found, np.int64).reshape(-1, 3).T)

    def lanes(self, fitted: bool) -> Lanes:
        """Every SM at its full height or, if `fitted`, only the SMs and warps that were used."""
        sms, capacity = range(self.multiprocessors), -(-self.threads_per_multiprocessor // WARP)
        # Blocks pile up beyond an SM's capacity where processes take turns on the chip.
        peak = int((self.boxes.bottom + self.boxes.height).max(initial=0))
        if not (fitted and peak):
            warps = max(peak, capacity)
            return Lanes(list(sms), warps, f"{len(sms)} SMs; a lane is {warps} warps")
        used = np.unique(self.blocks.sm).tolist()
        caption = f"{len(used)} of {len(sms)} SMs in use; a lane is {peak} of {capacity} warps"
        return Lanes(used, peak, caption)

    @property
    def has_detail(self) -> bool:
        return any(run.detail and len(run.detail.spans) for _, run in self.kernels)

    def picture(self, blocks: Collection[int] | None = None) -> Picture:
        """What the roles of some blocks did, in seconds from the scene's start."""
        picture = picture_of([run for _, run in self.kernels], blocks)
        for edge in ("start", "end"):
            picture.boxes[edge] -= self.origin
        return picture

    @property
    def is_sparse(self) -> bool:
        """Whether at least half of a picture of the whole chip would be empty."""
        fitted, whole = self.lanes(fitted=True), self.lanes(fitted=False)
        return 2 * len(fitted.sms) * fitted.warps <= len(whole.sms) * whole.warps


def scenes(traces: Iterable[Trace]) -> list[Scene]:
    """One for each scenario name, with predictions apart from recordings."""
    groups = defaultdict(list)
    for trace in traces:
        groups[trace.scenario, trace.simulated].append(trace)
    return [Scene(group) for group in groups.values()]


def crop(start: float | None, end: float | None) -> Span:
    """The seconds whose events count, with no bound on a side that is not given."""
    return -np.inf if start is None else start, np.inf if end is None else end


def printable(text: str, longest: int = _LONGEST_NAME) -> str:
    """Text on one line, and of a length that leaves room for the picture."""
    plain = "".join(letter if letter.isprintable() else " " for letter in text[: longest + 1])
    return plain if len(plain) <= longest else plain[: longest - 1] + "\N{HORIZONTAL ELLIPSIS}"


def _natural(text: str) -> list[str]:
    """A key that puts K2 before K10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def _gaps(taken: int, wanted: int) -> Iterator[tuple[int, int]]:
    """The lowest runs of clear bits that add up to `wanted`, each as its start and its length."""
    while wanted:
        bottom = (~taken & taken + 1).bit_length() - 1
        above = taken >> bottom
        height = min((above & -above).bit_length() - 1, wanted) if above else wanted
        yield bottom, height
        taken, wanted = taken | (1 << height) - 1 << bottom, wanted - height
