"""NVIDIA GPUs, through their primary contexts, which PyTorch and CuPy use too."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p, create_string_buffer, pointer
from dataclasses import replace
from functools import cached_property

from warploom.errors import DeviceError, LimitError
from warploom.ir.host import TensorMap
from warploom.runtime import libcuda
from warploom.runtime.device import BlockShape, Device
from warploom.runtime.libcuda import Attribute, Driver, LaunchAttribute, LaunchConfig
from warploom.targets import TARGETS, Target

_LIMITS = {
    "multiprocessors": Attribute.MULTIPROCESSOR_COUNT,
    "shared_per_block": Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    "shared_per_multiprocessor": Attribute.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
    "shared_reserved": Attribute.RESERVED_SHARED_MEMORY_PER_BLOCK,
    "threads_per_block": Attribute.MAX_THREADS_PER_BLOCK,
    "threads_per_multiprocessor": Attribute.MAX_THREADS_PER_MULTIPROCESSOR,
    "blocks_per_multiprocessor": Attribute.MAX_BLOCKS_PER_MULTIPROCESSOR,
    "registers_per_multiprocessor": Attribute.MAX_REGISTERS_PER_MULTIPROCESSOR,
    "blocks_per_grid": Attribute.MAX_GRID_DIM_X,
}
_MAP_STRIDE_LIMIT = 1 << 40


def _architecture(target: Target) -> tuple[tuple[int, int], bool] | None:
    """An NVIDIA target's compute capability, and whether its code runs on no other."""
    match = re.fullmatch(r"sm_(\d+)(\d)(a?)", target.name)
    return match and ((int(match[1]), int(match[2])), bool(match[3]))


def _table_entry(capability: tuple[int, int]) -> Target | None:
    """The chip's own entry, or else that of the nearest older chip under this one's name."""
    name = "sm_{}{}".format(*capability)
    if own := TARGETS.get(f"{name}a") or TARGETS.get(name):
        return own
    older = {
        found[0]: target
        for target in TARGETS.values()
        if (found := _architecture(target)) and not found[1] and found[0] < capability
    }
    return replace(older[max(older)], name=name) if older else None


def _map_strides(tensor_map: TensorMap) -> list[int]:
    """The bytes between neighbours along each dimension but the innermost.

    The stride of a dimension of size 1 reaches no element, so it gets one that the driver takes.
    """
    tensor = tensor_map.tensor
    strides, reach = [], 16
    for dimension in tensor_map.dimensions:
        size, stride = tensor.shape[dimension], tensor.strides[dimension] * tensor.dtype.bytes
        if size == 1:
            stride = min(-(-reach // 16) * 16, _MAP_STRIDE_LIMIT - 16)
        strides.append(stride)
        reach = max(reach, size * stride)
    return strides[1:]


class _Current(AbstractContextManager[None]):
    """Pushes a context unless it is current already, which costs one call to find out."""

    def __init__(self, driver: Driver, context: int) -> None:
        self.driver, self.context, self.pushed = driver, context, False
        self.found = c_void_p()
        self.reference, self.get_current = byref(self.found), driver.bare("cuCtxGetCurrent")

    def __enter__(self) -> None:
        if self.get_current(self.reference) or self.found.value != self.context:
            self.driver.call("cuCtxPushCurrent_v2", self.context)
            self.pushed = True

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.pushed:
            self.pushed = False
            self.driver.get("cuCtxPopCurrent_v2")


class CudaDevice(Device):
    """One NVIDIA GPU. Its context is not made until there is work for it."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self.index = driver, index
        self._handle = driver.get("cuDeviceGet", index)
        name = create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self._handle)
        self.name = name.value.decode(errors="replace")
        self.memory_bytes = driver.get("cuDeviceTotalMem_v2", self._handle)
        version = driver.get("cuDriverGetVersion")
        self.driver_version = f"{version // 1000}.{version % 1000 // 10}"
        self.capability = (
            self.attribute(Attribute.COMPUTE_CAPABILITY_MAJOR),
            self.attribute(Attribute.COMPUTE_CAPABILITY_MINOR),
        )
        self._modules: dict[bytes, int] = {}
        self._functions: dict[tuple[bytes, str, int], int] = {}
        self._lock = threading.Lock()

    def attribute(self, attribute: int) -> int:
        """The driver's answer for a `CUdevice_attribute`."""
        return int(self.driver.get("cuDeviceGetAttribute", attribute, self._handle))

    @cached_property
    def target(self) -> Target:
        entry = _table_entry(self.capability)
        if entry is None:
            capability = "{}.{}".format(*self.capability)
            raise DeviceError(
                f"{self} has compute capability {capability}, and Warploom needs 7.5 or later",
                hint="set WARPLOOM_EMULATE=1 to run host arrays on the emulator",
            )
        if not self.attribute(Attribute.CLUSTER_LAUNCH):
            entry = replace(entry, blocks_per_cluster=1)
        answers = {field: self.attribute(attribute) for field, attribute in _LIMITS.items()}
        return replace(entry, **answers)  # type: ignore[arg-type]

    def runs(self, target: Target) -> bool:
        found = _architecture(target)
        if found is None:
            return False
        capability, exclusive = found
        if exclusive:
            return capability == self.capability
        return capability[0] == self.capability[0] and capability <= self.capability

    @cached_property
    def _context(self) -> int:
        with self._outside_capture():
            return int(self.driver.get("cuDevicePrimaryCtxRetain", self._handle))

    def current(self) -> AbstractContextManager[None]:
        return _Current(self.driver, self._context)

    @contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """Allows calls that a graph capture forbids, for setting up what no graph needs to hold."""
        mode = c_int(libcuda.CAPTURE_MODE_RELAXED)
        self.driver.call("cuThreadExchangeStreamCaptureMode", mode)
        try:
            yield
        finally:
            self.driver.call("cuThreadExchangeStreamCaptureMode", mode)

    def load(self, image: bytes, name: str, shared_bytes: int = 0) -> int:
        key = image, name, shared_bytes
        with self._lock:
            if key not in self._functions:
                with self._outside_capture():
                    self._functions[key] = self._load(*key)
            return self._functions[key]

    def _load(self, image: bytes, name: str, shared_bytes: int) -> int:
        if image not in self._modules:
            self._modules[image] = self.driver.get("cuModuleLoadData", image)
        function: int = self.driver.get("cuModuleGetFunction", self._modules[image], name.encode())
        if shared_bytes:
            attribute = libcuda.FUNCTION_MAX_DYNAMIC_SHARED_BYTES
            self.driver.call("cuFuncSetAttribute", function, attribute, shared_bytes)
        return function

    def resident_blocks(self, function: int, block: BlockShape) -> int:
        threads, shared_bytes, cluster, *_ = block
        multiprocessors = self.target.multiprocessors
        with self._outside_capture():
            if cluster == 1:
                query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
                return multiprocessors * int(
                    self.driver.get(query, function, threads, shared_bytes)
                )
            size = LaunchAttribute(libcuda.LAUNCH_CLUSTER_DIMENSION, 0, (cluster, 1, 1))
            grid = (cluster * multiprocessors, 1, 1)
            config = LaunchConfig(grid, (threads, 1, 1), shared_bytes, None, pointer(size), 1)
            return cluster * int(self.driver.get("cuOccupancyMaxActiveClusters", function, config))

    def multiprocessors_of(self, stream: int) -> int:
        """A green context's stream has its share. Under MIG or MPS, the device itself is small."""
        context, group = c_void_p(), libcuda.Group()
        # Most questions about a stream spoil its capture, but this one does not.
        self.driver.call("cuStreamGetCtx", stream, context)
        if context.value == self._context:
            return self.target.multiprocessors
        with self._outside_capture():
            self.driver.call("cuCtxGetDevResource", context, group, libcuda.RESOURCE_TYPE_SM)
        return int(group.size)

    def launcher(
        self, function: int, grid: int, block: BlockShape, parameters: Sequence[int]
    ) -> Callable[[int], None]:
        # The kernel declares its own cluster size, so the launch needs no attribute for it.
        config = LaunchConfig((grid, 1, 1), (block.threads, 1, 1), block.shared_bytes)
        if block.early or block.cooperative:
            switch = libcuda.LAUNCH_COOPERATIVE if block.cooperative else libcuda.LAUNCH_EARLY
            config.attributes = pointer(LaunchAttribute(switch, 0, (1,)))
            config.attribute_count = 1
        pointers = (c_void_p * len(parameters))(*parameters)
        arguments = byref(config), c_void_p.from_param(function), byref(pointers), None
        driver, launch_kernel = self.driver, self.driver.bare("cuLaunchKernelEx")

        def launch(stream: int) -> None:
            config.stream = stream
            if status := launch_kernel(*arguments):
                if status == libcuda.COOPERATIVE_LAUNCH_TOO_LARGE:
                    raise LimitError(
                        f"{grid} blocks that wait for one another could deadlock, since they do "
                        f"not all fit this process's share of {self}",
                        hint="use a schedule without .persistent() and .stream_k()",
                    )
                raise driver.error("cuLaunchKernelEx", status)

        return launch

    def encode_map(self, destination: int, tensor_map: TensorMap, address: int) -> None:
        tensor, dimensions, box, swizzle = tensor_map
        rank = len(dimensions)
        self.driver.call(
            "cuTensorMapEncodeTiled",
            destination,
            libcuda.MAP_TYPE_BY_BYTES[tensor.dtype.bytes],
            rank,
            address,
            (c_uint64 * rank)(*(tensor.shape[dimension] for dimension in dimensions)),
            (c_uint64 * rank)(*_map_strides(tensor_map)),
            (c_uint * rank)(*box),
            (c_uint * rank)(*[1] * rank),
            libcuda.MAP_NO_INTERLEAVE,
            libcuda.MAP_SWIZZLE_BY_BYTES[swizzle],
            libcuda.MAP_L2_PROMOTION_128B,
            libcuda.MAP_FILL_ZEROS,
        )

    def move_map(self, destination: int, address: int) -> None:
        self.driver.call("cuTensorMapReplaceAddress", destination, address)

    def allocate(self, size: int) -> int:
        return int(self.driver.get("cuMemAlloc_v2", max(size, 1)))

    def free(self, address: int) -> None:
        self.driver.call("cuMemFree_v2", address)

    @cached_property
    def _pool(self) -> int:
        """A pool of our own, so that telling it to keep its memory changes nobody else's."""
        properties = libcuda.PoolProperties(
            libcuda.ALLOCATION_PINNED, 0, libcuda.LOCATION_DEVICE, self.index
        )
        keep_all = byref(c_uint64(2**64 - 1))
        with self._outside_capture():
            pool: int = self.driver.get("cuMemPoolCreate", properties)
            self.driver.call(
                "cuMemPoolSetAttribute", pool, libcuda.POOL_RELEASE_THRESHOLD, keep_all
            )
        return pool

    def allocate_on(self, stream: int, size: int) -> int:
        return int(self.driver.get("cuMemAllocFromPoolAsync", max(size, 1), self._pool, stream))

    def free_on(self, stream: int, address: int) -> None:
        self.driver.call("cuMemFreeAsync", address, stream)

    def fill(self, stream: int, address: int, size: int, byte: int = 0) -> None:
        self.driver.call("cuMemsetD8Async", address, byte, size, stream)

    def upload(self, address: int, source: int, size: int) -> None:
        self.driver.call("cuMemcpyHtoD_v2", address, source, size)

    def download(self, destination: int, address: int, size: int) -> None:
        self.driver.call("cuMemcpyDtoH_v2", destination, address, size)

    def synchronize(self, stream: int) -> None:
        self.driver.call("cuStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self.driver.call("cuStreamIsCapturing", stream, status)
        return bool(status.value)

    def order(self, first: int, then: int) -> None:
        event = self.driver.get("cuEventCreate", libcuda.EVENT_DISABLE_TIMING)
        try:
            self.record(event, first)
            self.driver.call("cuStreamWaitEvent", then, event, 0)
        finally:
            self.destroy_event(event)

    def create_event(self) -> int:
        return int(self.driver.get("cuEventCreate", 0))

    def destroy_event(self, event: int) -> None:
        self.driver.call("cuEventDestroy_v2", event)

    def record(self, event: int, stream: int) -> None:
        self.driver.call("cuEventRecord", event, stream)

    def seconds_between(self, start: int, stop: int) -> float:
        self.driver.call("cuEventSynchronize", stop)
        return float(self.driver.get("cuEventElapsedTime", start, stop)) / 1000

    def owner_of(self, address: int) -> int:
        """The index of the GPU that holds an address, which need not be this one."""
        index = c_int()
        attribute = libcuda.POINTER_DEVICE_ORDINAL
        self.driver.call("cuPointerGetAttribute", byref(index), attribute, address)
        return index.value
