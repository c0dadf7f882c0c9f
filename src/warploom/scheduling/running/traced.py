"""A Warploom kernel as a workload, with the compiler's own record of its blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from warploom.jit.tracing import Tracer
from warploom.runtime import copies, streams
from warploom.runtime.cuda import CudaDevice
from warploom.runtime.device import BlockShape
from warploom.runtime.streams import DriverCall
from warploom.scheduling.custom import KernelCall
from warploom.scheduling.masks import Mask
from warploom.scheduling.running.gpu import Gpu
from warploom.scheduling.running.workload import Phases, RawIteration, RawKernel, Workload


class _Rehearsal(CudaDevice):
    """A GPU that notes launches instead of making them, so that the native loop can."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu.device.driver, gpu.device.index)
        self._gpu = gpu
        self.calls: list[DriverCall] = []

    def launcher(
        self, function: int, grid: int, block: BlockShape, parameters: Sequence[int]
    ) -> Callable[[int], None]:
        shape = (grid, 1, 1), (block.threads, 1, 1), block.shared_bytes
        return lambda stream: self.calls.append(
            streams.launch(function, *shape, stream, parameters)
        )

    def allocate_on(self, stream: int, size: int) -> int:
        return self._gpu.allocate(size)

    def free_on(self, stream: int, address: int) -> None:
        """Temporaries last for the whole run."""


class KernelWorkload(Workload):
    """The arguments go to the GPU once. Each iteration launches the kernel and waits for it."""

    def __init__(
        self, gpu: Gpu, found: KernelCall, priority: int | None, mask: Mask | None
    ) -> None:
        self.name, self._mask = found.kernel.__name__, mask
        built = found.kernel.compile(*found.arguments, target=gpu.device.target)
        device = _Rehearsal(gpu)
        self._tracer: Tracer = built.tracer(device, *found.arguments)
        call = self._tracer.call
        addresses = call.addresses
        if call.device is None:
            addresses = gpu.enter_context(copies.on_device(device, list(call.views.values()), ()))
        self._records = gpu.records(self._tracer.rows)
        stream = gpu.lane(priority, mask).stream
        # A block's end is an atomic maximum, so only the first iteration needs zeros.
        gpu.streams.make(streams.fill(self._records.address, 0, self._records.table.nbytes, None))
        device.synchronize(0)
        self._tracer.plan.launch([*addresses, self._records.address], call.floats, stream)
        execute, fetch = [*device.calls, streams.wait(stream)], self._records.fetch(stream)
        self._phases = Phases([], [*map(gpu.step, execute)], [*map(gpu.step, fetch)])

    def iterate(self, release: int) -> RawIteration:
        boundaries, times = self._phases.run(release)
        kernels = []
        for launch, (before, after) in zip(self._tracer.launches, times[:-1].tolist(), strict=True):
            kernel, rows = launch.kernel, self._records.table[launch.rows].copy()
            shape = kernel.name, kernel.threads, kernel.shared_bytes
            launch_times = before, after, boundaries[2]
            kernels.append(RawKernel(*shape, launch_times, rows, self._mask, launch.resident))
        return RawIteration(boundaries, kernels)
