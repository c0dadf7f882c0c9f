"""A user's Python class with a plugin's life cycle."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from warploom.errors import KernelError
from warploom.scheduling.config import Benchmark
from warploom.scheduling.custom import KernelTimes, Parameters, WorkloadClass
from warploom.scheduling.masks import Mask
from warploom.scheduling.running.gpu import Gpu
from warploom.scheduling.running.native import python_step
from warploom.scheduling.running.workload import Phases, RawIteration, RawKernel, Workload
from warploom.trace.logs import MOST_MULTIPROCESSORS


class ClassWorkload(Workload):
    """Every method but `execute` may be left out."""

    def __init__(
        self, gpu: Gpu, found: WorkloadClass, benchmark: Benchmark, priority: int | None
    ) -> None:
        self._guard, self._mask, self._kind = found.guard, benchmark.mask, found.kind.__name__
        if not hasattr(found.kind, "execute"):
            raise KernelError(f"{self._kind} has no method execute")
        with self._guard(f"making {self._kind}"):
            self._instance = found.kind()
        self._results: dict[str, Any] = {}
        info = benchmark.node.get("additional_info", None).value
        stream = gpu.lane(priority, benchmark.mask).stream
        shape = benchmark.block, benchmark.grid, benchmark.data_size
        self._call("initialize", Parameters(*shape, info, gpu.device.index, stream))
        gpu.callback(self._call, "cleanup")
        self.name = str(getattr(self._instance, "name", self._kind))
        phases = "copy_in", "execute", "copy_out"
        self._phases = Phases(*([python_step(partial(self._call, name))] for name in phases))

    def _call(self, method: str, *arguments: object) -> None:
        if hasattr(self._instance, method):
            with self._guard(f"{self._kind}.{method}"):
                self._results[method] = getattr(self._instance, method)(*arguments)

    def iterate(self, release: int) -> RawIteration:
        boundaries, _ = self._phases.run(release)
        reported = self._results.get("copy_out") or []
        if not isinstance(reported, list) or not all(type(x) is KernelTimes for x in reported):
            raise KernelError(f"{self._kind}.copy_out must return a list of KernelTimes, or None")
        return RawIteration(boundaries, [raw_kernel(times, self._mask) for times in reported])


def raw_kernel(times: KernelTimes, mask: Mask | None) -> RawKernel:
    """What a user's workload reports of a launch, checked and copied."""
    name = str(times.kernel_name)
    try:
        sms = np.asarray(times.block_smids).astype(np.int64).ravel()
        spans = np.asarray(times.block_times).astype(np.int64).reshape(len(sms), 2)
        before, after, waited = (round(1e9 * seconds) for seconds in times.cuda_launch_times)
        threads, shared_bytes = int(times.thread_count), int(times.shared_memory)
    except (TypeError, ValueError, OverflowError) as error:
        hint = "give each block two times and one SM, and the launch three times"
        raise KernelError(f"the times of {name} are malformed: {error}", hint=hint) from None
    if min(threads, shared_bytes) < 0 or ((sms < 0) | (sms >= MOST_MULTIPROCESSORS)).any():
        raise KernelError(f"the record of {name} has a negative size, or an SM that no GPU has")
    return RawKernel(name, threads, shared_bytes, (before, after, waited), np.c_[spans, sms], mask)
