"""Aligns the GPU's global timer with the host's clock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.runtime import streams
from warploom.scheduling.running.gpu import Gpu
from warploom.scheduling.running.native import Script

_SAMPLES = 64


class Alignment(NamedTuple):
    """At the GPU's time `at`, the host's was `at + offset`, give or take `error`. Nanoseconds."""

    at: int
    offset: int
    error: int
    step: int
    """What the GPU's timer counts in."""


class Aligner:
    """A kernel's readings of the timer fall between its launch and the end of the wait for it.

    So each of many empty kernels bounds the offset from both sides, and the tightest bounds count.
    """

    def __init__(self, gpu: Gpu) -> None:
        stream, self._records = gpu.lane(priority=0).stream, gpu.records(_SAMPLES)
        calls = []
        for row in range(_SAMPLES):
            address = self._records.address + row * self._records.table.strides[0]
            calls.append(gpu.launch("spin", (1, 1, 1), (1, 1, 1), stream, [address]))
            calls.append(streams.wait(stream))
        self._script = Script([gpu.step(call) for call in calls + self._records.fetch(stream)])

    def align(self) -> Alignment:
        host, table = self._script.run()[: 2 * _SAMPLES], self._records.table
        low = int((host[0::2, 0] - table[:, 0]).max())
        high = int((host[1::2, 1] - table[:, 1]).min())
        step = int(np.gcd.reduce(table[:, 0] - table[0, 0]))
        return Alignment(int(table[-1, 0]), (low + high) // 2, abs(high - low) // 2 + step, step)


def to_host(times: NDArray[np.int64], alignments: Sequence[Alignment]) -> NDArray[np.int64]:
    """The host's times for the GPU's. Two alignments correct the drift between them too."""
    first, last = alignments[0], alignments[-1]
    drift = (last.offset - first.offset) / (last.at - first.at or 1)
    correction: NDArray[np.int64] = np.rint((times - first.at) * drift).astype(np.int64)
    return times + first.offset + correction
