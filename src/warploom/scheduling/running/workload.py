"""What the runner asks of any kind of workload."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.scheduling.masks import Mask
from warploom.scheduling.running.native import Script, Step


class RawKernel(NamedTuple):
    """A launch, with its times in nanoseconds of the host's clock and of the GPU's."""

    name: str
    threads: int
    shared_bytes: int
    launch_times: tuple[int, int, int]
    """0 stands for a time that was not taken."""
    records: NDArray[np.int64]
    """A row for each block: its start, its end and its SM."""
    mask: Mask | None
    resident: int = 0


class RawIteration(NamedTuple):
    boundaries: list[int]
    """The host's times before the three phases, and after the last."""
    kernels: list[RawKernel]


class Phases:
    """The steps of copy_in, execute and copy_out as one script."""

    def __init__(self, *phases: Sequence[Step]) -> None:
        steps, self._marks = [Step()], [0]
        for phase in phases:
            steps += [*phase, Step()]
            self._marks.append(len(steps) - 1)
        self._script = Script(steps)

    def run(self, release: int) -> tuple[list[int], NDArray[np.int64]]:
        """The phases' boundaries, and the times before and after each step of execute."""
        times = self._script.run(release)
        return times[self._marks, 0].tolist(), times[self._marks[1] + 1 : self._marks[2]]


class Workload(ABC):
    """Making one initialises it. It is cleaned up when its `Gpu` closes."""

    name: str
    data_size: int | None = None
    """What to log instead of the configuration's."""

    @abstractmethod
    def iterate(self, release: int) -> RawIteration:
        """Wait for the host's time `release`, then copy in, execute and copy out."""
