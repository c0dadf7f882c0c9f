"""What a trace holds. Times are seconds from an origin that all traces of a scenario share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Span = tuple[float, float]
"""A start and an end."""

SiteKind = Literal["role", "loop", "wait", "sum", "dropped"]
TILES = "tiles"
"""The name of a block's loop over its share of a parallel loop."""
SPAN = np.dtype([("block", "i8"), ("site", "i8"), ("depth", "i8"), ("start", "f8"), ("end", "f8")])


class Site(NamedTuple):
    """What a span is of. Line 0 is no place.

    A `sum` is all that one run of a loop waited there. Its length is measured, but not its place:
    a loop's sums lie end to end from its start. `dropped` is the time after a role's last record.
    """

    kind: SiteKind
    what: str
    """A role's or a loop's name, or what was waited for."""
    file: str = ""
    line: int = 0
    op: str = ""
    """For a wait, the name of its op in the IR. Waits that share one are of one kind."""

    @property
    def is_wait(self) -> bool:
        return self.kind in ("wait", "sum")


@dataclass(frozen=True, eq=False)
class Detail:
    """What the roles of some of a launch's blocks did."""

    sites: tuple[Site, ...]
    spans: NDArray[np.void]
    """With the fields of `SPAN`. A role's has depth 0, and each is followed by those within it."""

    @classmethod
    def empty(cls) -> Detail:
        return cls((), np.zeros(0, SPAN))

    @property
    def blocks(self) -> list[int]:
        return list(map(int, np.unique(self.spans["block"])))


@dataclass(frozen=True, eq=False)
class KernelRun:
    """One launch. The three arrays have an element for each block, in the grid's order."""

    name: str
    threads: int
    """In each block."""
    shared_bytes: int
    launch_times: tuple[float, float, float]
    """The host's time before the launch, after it, and after waiting for it (or 0)."""
    starts: NDArray[np.float64]
    ends: NDArray[np.float64]
    sms: NDArray[np.int64]
    cpu_core: int = -1
    resident: int = 0
    """How many of its blocks the chip can hold at once, or 0 if that is unknown."""
    detail: Detail | None = None

    @property
    def blocks(self) -> int:
        return len(self.sms)


@dataclass(frozen=True)
class Iteration:
    """The host's times for the three phases, and the kernels that they launched."""

    copy_in: Span
    execute: Span
    copy_out: Span
    kernels: tuple[KernelRun, ...] = ()


@dataclass(frozen=True)
class Trace:
    """One benchmark's log, or one call of a kernel."""

    scenario: str
    benchmark: str
    multiprocessors: int
    iterations: tuple[Iteration, ...] = ()
    label: str | None = None
    data_size: int = 0
    release_time: float = 0.0
    """As it was asked for, so counted from `start_time`."""
    process: int = 0
    thread: int | None = None

    # The original examiner's logs have none of the rest.
    device: str = ""
    threads_per_multiprocessor: int = 2048
    simulated: bool = False
    start_time: float | None = None
    """When the scenario's benchmarks were let go."""
    clock_error: float | None = None
    """How far a block's time may be off against the host's times."""
    clock_step: float | None = None
    """The resolution of the GPU's timer."""
    stopped: str = ""
    """Why the run was cut short, if it was."""
    overhead: float | None = None
    """By what part recording in detail lengthened the call, where that was measured."""

    @property
    def title(self) -> str:
        return self.label or self.benchmark

    @property
    def kernels(self) -> list[KernelRun]:
        """The launches of all iterations, in order."""
        return [kernel for iteration in self.iterations for kernel in iteration.kernels]
