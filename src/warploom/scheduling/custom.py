"""Workloads that users write in Python: a class with a plugin's life cycle, or a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from warploom.jit import Kernel
from warploom.runtime.streams import Dimensions
from warploom.scheduling.config import Benchmark


class Parameters(NamedTuple):
    """What a workload class's `initialize` is given."""

    block_dim: Dimensions
    grid_dim: Dimensions
    data_size: int
    additional_info: Any
    """As JSON decodes it, or None."""
    cuda_device: int
    stream: int
    """A `CUstream` with the benchmark's priority and mask."""


class KernelTimes(NamedTuple):
    """One launch, as a workload class's `copy_out` reports it."""

    kernel_name: str
    thread_count: int
    block_times: ArrayLike
    """Each block's start and end, in nanoseconds of `%globaltimer`."""
    block_smids: ArrayLike
    shared_memory: int = 0
    cuda_launch_times: Sequence[float] = (0.0, 0.0, 0.0)
    """Seconds of `CLOCK_MONOTONIC_RAW` before the launch, after it, and after waiting for it."""


class KernelCall(NamedTuple):
    """A Warploom kernel, and host arrays and numbers to call it with."""

    kernel: Kernel
    arguments: tuple[Any, ...]


class WorkloadClass(NamedTuple):
    kind: type
    guard: Callable[[str], AbstractContextManager[None]]
    """Turns what the user's code raises, while doing the named thing, into a `WarploomError`."""


Loader = Callable[[Benchmark], KernelCall | WorkloadClass]
"""Finds what a `filename` that is no `.so` stands for. It must be picklable."""
