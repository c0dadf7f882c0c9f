"""NVIDIA GPUs, through the CUDA driver."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p, create_string_buffer, pointer
from dataclasses import replace
from functools import cached_property, partial

from warploom.errors import DeviceError, LimitError
from warploom.ir.host import TensorMap
from warploom.runtime import libcuda
from warploom.runtime.contexts import LAST_DEFAULT_STREAM, Contexts, Current
from warploom.runtime.device import BlockShape, Device
from warploom.runtime.libcuda import Attribute, Driver, LaunchAttribute, LaunchConfig
from warploom.runtime.modules import Modules
from warploom.runtime.stamped import GraphLifetime, StampedMemory
from warploom.targets import TARGETS, Target
from warploom.targets.table import chips_up_to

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
_MOST_REMEMBERED_STREAMS = 1024


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Whether a chip runs the cubins of a target. Those of one like sm_90a run on no other."""
    if not (match := re.fullmatch(r"sm_(\d+)(\d)([af]?)", architecture)):
        return False
    major, minor = int(match[1]), int(match[2])
    if match[3] == "a":
        return (major, minor) == capability
    return major == capability[0] and minor <= capability[1]


def _table_entry(capability: tuple[int, int]) -> Target | None:
    """The chip's own entry, or else that of the nearest older chip under this one's name."""
    name = "sm_{}{}".format(*capability)
    if own := TARGETS.get(name):
        # An architecture-specific target is worth its narrower reach only if it can do more.
        specific = TARGETS.get(f"{name}a", own)
        return own if replace(specific, name=name) == own else specific
    older = chips_up_to(name)
    return replace(older[0], name=name) if older else None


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


class CudaDevice(Device):
    """One NVIDIA GPU. Its context is not made until there is work for it."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self.index = driver, index
        self._handle = driver.get("cuDeviceGet", index)
        name = create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self._handle)
        self.name = name.value.decode(errors="replace")
        self.memory_bytes = driver.get("cuDeviceTotalMem_v2", self._handle)
        self.driver_version = "{}.{}".format(*driver.version)
        self.capability = (
            self.attribute(Attribute.COMPUTE_CAPABILITY_MAJOR),
            self.attribute(Attribute.COMPUTE_CAPABILITY_MINOR),
        )
        self._shares: dict[int, int] = {}
        self._opened: tuple[Contexts, Modules] | None = None
        self._lock = threading.Lock()
        self._of_streams, self._of_graphs = StampedMemory(), StampedMemory()
        self._restored = StampedMemory(), StampedMemory()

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
        return _runs_on(target.name, self.capability)

    def _open(self) -> tuple[Contexts, Modules]:
        with self._lock:  # Threads must share them, and `cached_property` does not see to that.
            if self._opened is None:
                contexts = Contexts(self.driver, self._handle)
                self._opened = contexts, Modules(contexts)
            return self._opened

    @cached_property
    def _contexts(self) -> Contexts:
        return self._open()[0]

    @cached_property
    def _modules(self) -> Modules:
        return self._open()[1]

    def current(self) -> AbstractContextManager[None]:
        return Current(self._contexts)

    def load(self, image: bytes, name: str, shared_bytes: int = 0) -> int:
        return self._modules.load(image, name, shared_bytes)

    def resident_blocks(self, function: int, block: BlockShape) -> int:
        threads, shared_bytes, cluster, *_ = block
        multiprocessors = self.target.multiprocessors
        with self._contexts.pushed(self._contexts.primary), self.driver.outside_capture():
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
        return self._contexts.multiprocessors(stream) or self.target.multiprocessors

    def likely_multiprocessors_of(self, stream: int) -> int:
        if stream <= LAST_DEFAULT_STREAM:
            if self._contexts.outside_primary:
                return self.multiprocessors_of(stream)
            return self.target.multiprocessors
        if not (share := self._shares.get(stream)):
            if len(self._shares) >= _MOST_REMEMBERED_STREAMS:
                self._shares.clear()
            share = self._shares[stream] = self.multiprocessors_of(stream)
        return share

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
        launch_kernel = self.driver.bare("cuLaunchKernelEx")

        def launch(stream: int) -> None:
            config.stream = stream
            if status := launch_kernel(*arguments):
                self.relaunch(status, config, function, byref(pointers))

        return launch

    def relaunch(self, status: int, config: LaunchConfig, function: int, pointers: object) -> None:
        """After a failed launch: try the context that owns the stream if that may help, or raise.

        The primary context's function serves it and its green contexts, so warm calls ask nothing.
        """
        if status in (libcuda.INVALID_CONTEXT, libcuda.INVALID_HANDLE):
            context = self._contexts.owner(config.stream or 0)
            own = c_void_p(self._modules.copy_in(context, function))
            with self._contexts.pushed(context):
                status = self.driver.bare("cuLaunchKernelEx")(byref(config), own, pointers, None)
        if status == libcuda.COOPERATIVE_LAUNCH_TOO_LARGE:
            raise LimitError(
                f"{config.grid[0]} blocks that wait for one another could deadlock, since they do "
                f"not all fit this process's share of {self}",
                hint="use a schedule without .persistent() and .stream_k()",
            )
        if status:
            raise self.driver.error("cuLaunchKernelEx", status)

    def encode_map(self, destination: int, tensor_map: TensorMap, address: int) -> None:
        tensor, dimensions, box, swizzle, typed, im2col = tensor_map
        rank = len(dimensions)
        walk: list[object] = [(c_uint * rank)(*box), (c_uint * rank)(*[1] * rank)]
        if im2col:
            corners = ((c_int * (rank - 2))(*im2col[side::3]) for side in (0, 1))
            walk = [*corners, *box, (c_uint * rank)(1, *im2col[2::3], 1)]
        self.driver.call(
            "cuTensorMapEncodeIm2col" if im2col else "cuTensorMapEncodeTiled",
            destination,
            libcuda.MAP_FLOAT32 if typed else libcuda.MAP_TYPE_BY_BYTES[tensor.dtype.bytes],
            rank,
            address,
            (c_uint64 * rank)(*(tensor.shape[dimension] for dimension in dimensions)),
            (c_uint64 * rank)(*_map_strides(tensor_map)),
            *walk,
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
        with self.driver.outside_capture():
            pool: int = self.driver.get("cuMemPoolCreate", properties)
            self.driver.call(
                "cuMemPoolSetAttribute", pool, libcuda.POOL_RELEASE_THRESHOLD, keep_all
            )
        return pool

    def allocate_on(self, stream: int, size: int) -> int:
        return int(self.driver.get("cuMemAllocFromPoolAsync", max(size, 1), self._pool, stream))

    def free_on(self, stream: int, address: int) -> None:
        self.driver.call("cuMemFreeAsync", address, stream)

    def stamped_on(self, stream: int, size: int, restored: bool = False) -> int | None:
        of_streams, of_graphs = self._restored if restored else (self._of_streams, self._of_graphs)
        status, number, graph, aside = c_int(), c_uint64(), c_void_p(), libcuda.STREAM_PER_THREAD

        def zeros(on: int, size: int) -> int:
            # A capture on any other stream, even another thread's, would forbid these calls.
            with self.driver.outside_capture():
                self.fill(on, address := self.allocate_on(on, size), size)
                if on != stream:
                    self.synchronize(on)
            return address

        self.driver.call("cuStreamGetCaptureInfo_v2", stream, status, number, graph, None, None)
        if not status.value:
            # A new stream may get an old one's handle, but never its number.
            self.driver.call("cuStreamGetId", stream, number)
            return of_streams.of(number.value, size, partial(zeros, stream))
        if self.is_capturing(aside):
            return None
        watch = partial(GraphLifetime, self.driver, graph)
        return of_graphs.of((number.value, stream), size, partial(zeros, aside), watch)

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
        event = self._event(first, libcuda.EVENT_DISABLE_TIMING)
        try:
            self.record(event, first)
            self.driver.call("cuStreamWaitEvent", then, event, 0)
        finally:
            self.destroy_event(event)

    def create_event(self, stream: int = 0) -> int:
        return self._event(stream, 0)

    def _event(self, stream: int, flags: int) -> int:
        """An event can be recorded only on the streams of the context that made it."""
        with self._contexts.pushed(self._contexts.owner(stream)):
            return int(self.driver.get("cuEventCreate", flags))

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
