"""A call's launches with their parameters laid out, so that repeating it costs almost nothing."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warploom.errors import LimitError
from warploom.ir import host, logs, ops
from warploom.runtime.device import TENSOR_MAP_BYTES, BlockShape, Device
from warploom.runtime.workspaces import Allocator
from warploom.targets import limits

_TEMPORARY_ALIGNMENT = 256


class Plan:
    """The work of a call, ready to launch with any addresses and floats, from any thread.

    Each parameter has a fixed place in host memory that the driver reads at a launch. A call
    rewrites only those places whose contents differ from the last call's.
    """

    def __init__(
        self,
        device: Device,
        work: host.Work,
        image: bytes,
        names: Mapping[ops.Launch, str],
        tensors: int,
    ) -> None:
        """`names` has the kernel in `image` for each launch, and `tensors` counts the arguments."""
        self.device, self._work = device, work
        self._lock, self._current = threading.Lock(), device.current()

        sizes = [size + -size % _TEMPORARY_ALIGNMENT for size in work.temporaries]
        # Those that start as zeros lie first, where one call clears them all.
        self._kept = work.stamped or work.restored
        """Those that the stream's own memory can serve. Each is the only one of its launch."""
        order = sorted(range(len(sizes)), key=lambda n: (n not in work.zeroed, n in self._kept))
        *starts, self._workspace_bytes = accumulate((sizes[n] for n in order), initial=0)
        self._offsets = [start for _, start in sorted(zip(order, starts, strict=True))]
        self._zeroed_bytes = sum(sizes[number] for number in work.zeroed)
        self._stamped_bytes = sum(sizes[number] for number in self._kept)
        if self._workspace_bytes > device.memory_bytes:
            raise LimitError(
                f"the kernel needs {self._workspace_bytes} bytes of temporaries, but {device} "
                f"has {device.memory_bytes}"
            )
        self._buffers: Any = (ctypes.c_uint64 * (tensors + len(sizes)))()
        self._addresses: list[int] | None = None

        maps = work.tensor_maps
        self._map_memory = ctypes.create_string_buffer((len(maps) + 1) * TENSOR_MAP_BYTES)
        first = ctypes.addressof(self._map_memory)
        first += -first % TENSOR_MAP_BYTES
        self._maps = [(item, first + n * TENSOR_MAP_BYTES) for n, item in enumerate(maps)]

        self._cells: list[NDArray[Any]] = []
        self._varying: list[tuple[NDArray[Any], int]] = []
        self._floats: Sequence[float] = ()

        with self._current:
            self._launchers = [self._launcher(x, image, names[x.op]) for x in work.launches]

    def _launcher(self, launch: host.Launch, image: bytes, name: str) -> Callable[[int], None]:
        device, target, op = self.device, self.device.target, launch.op
        threads = op.warps * target.lanes
        block = BlockShape(threads, op.shared_bytes, op.cluster, op.early, op.cooperative)
        function = device.load(image, name, op.shared_bytes)
        resident = device.resident_blocks(function, block) if op.persistent or op.cooperative else 0
        places = [self._place(parameter) for parameter in launch.parameters]

        @cache
        def on(multiprocessors: int) -> Callable[[int], None]:
            fitting = resident * multiprocessors // target.multiprocessors
            if op.persistent and not op.cooperative:
                fitting = max(fitting, min(resident, op.cluster))
            blocks = limits.blocks_to_start(op, target, launch.grid, fitting)
            return device.launcher(function, blocks, block, places)

        granted: dict[int, int] = {}
        """For a stream's multiprocessors, how many the driver has let a cooperative launch use."""

        def together(stream: int) -> None:
            """Only a refusal tells of a tighter limit, as under MPS. Fewer blocks then start."""
            own = device.multiprocessors_of(stream)
            share = granted.get(own, own)
            while True:
                try:
                    on(share)(stream)
                except LimitError:
                    if not op.persistent or not (share := share * 7 // 8):
                        raise
                else:
                    granted[own] = share
                    return

        on_all = on(target.multiprocessors)
        if op.cooperative:
            return together
        if op.persistent:
            return lambda stream: on(device.likely_multiprocessors_of(stream))(stream)
        return on_all

    def _place(self, parameter: host.Parameter) -> int:
        if isinstance(parameter, host.Tensor):
            return ctypes.addressof(self._buffers) + 8 * parameter.buffer
        if isinstance(parameter, host.TensorMap):
            return dict(self._maps)[parameter]
        cell = np.array([parameter.number], parameter.dtype.numpy)
        self._cells.append(cell)
        if parameter.slot is not None:
            self._varying.append((cell, parameter.slot))
        return cell.ctypes.data

    def launch(
        self,
        addresses: list[int],
        floats: Sequence[float],
        stream: int,
        allocator: Allocator | None = None,
    ) -> None:
        """Start the work on a stream. The caller must not change the two sequences afterwards.

        Temporaries come from `allocator`, which must be for that stream, or else from the device.
        """
        with self._lock, self._current:
            # 0.0 equals -0.0, so equality does not show that a zero is unchanged.
            if self._varying and (floats != self._floats or 0.0 in floats):
                self._set_floats(floats)
            if self._offsets:
                self._launch_with_temporaries(addresses, stream, allocator)
                return
            if addresses != self._addresses:
                self._set_addresses(addresses)
            for launch in self._launchers:
                launch(stream)

    def _launch_with_temporaries(
        self, addresses: list[int], stream: int, allocator: Allocator | None
    ) -> None:
        if not self._launchers:
            return
        size, restored = self._stamped_bytes, not self._work.stamped
        stamped = self.device.stamped_on(stream, size, restored) if self._kept else None
        if stamped and len(self._kept) == len(self._offsets):
            self._launch_in(0, stamped, addresses, stream)
            return
        # A graph must own its temporaries. An allocator may not know of the capture, and would
        # then hand them out again between replays. Stream 0 cannot be captured.
        if allocator and not (stream and self.device.is_capturing(stream)):
            workspace, _holder = allocator(self._workspace_bytes or 1)
            self._launch_in(workspace, stamped, addresses, stream)
            return
        workspace = self.device.allocate_on(stream, self._workspace_bytes)
        try:
            self._launch_in(workspace, stamped, addresses, stream)
        finally:
            self.device.free_on(stream, workspace)

    def _launch_in(
        self, workspace: int, stamped: int | None, addresses: list[int], stream: int
    ) -> None:
        places = [workspace + offset for offset in self._offsets]
        for number in self._kept:
            places[number] = stamped or places[number]
        addresses = addresses + places
        if addresses != self._addresses:
            self._set_addresses(addresses)
        if dirty := self._zeroed_bytes - (self._stamped_bytes if stamped else 0):
            self.device.fill(stream, workspace, dirty)
        if self._work.logs:
            self._launch_and_listen(addresses, stream)
            return
        for launch in self._launchers:
            launch(stream)

    def _launch_and_listen(self, addresses: list[int], stream: int) -> None:
        """Wait for the launches, and pass on what they report. A graph cannot be waited for."""
        device, captured = self.device, self.device.is_capturing(stream)
        for log in self._work.logs if captured else ():
            device.fill(stream, addresses[log.buffer] + logs.UNHEARD * log.dtype.bytes, 1, byte=1)
        for launch in self._launchers:
            launch(stream)
        if captured:
            return
        device.synchronize(stream)

        def fetch(log: host.Tensor, count: int) -> logs.Rows:
            rows = np.empty((count, log.shape[1]), np.int64)
            device.download(rows.ctypes.data, addresses[log.buffer], rows.nbytes)
            return rows

        heard = [logs.read(own, partial(fetch, log)) for log, own in self._work.logs.items()]
        logs.deliver(chain(*heard))

    def _set_floats(self, floats: Sequence[float]) -> None:
        self._floats = ()
        slots = self._work.recompute(floats)
        for cell, slot in self._varying:
            cell[0] = slots[slot]
        self._floats = floats

    def _set_addresses(self, addresses: list[int]) -> None:
        # Should the driver refuse a map, the next call must start afresh.
        before, self._addresses = self._addresses, None
        self._buffers[:] = addresses
        for tensor_map, place in self._maps:
            buffer = tensor_map.tensor.buffer
            if before is None:
                self.device.encode_map(place, tensor_map, addresses[buffer])
            elif before[buffer] != addresses[buffer]:
                self.device.move_map(place, addresses[buffer])
        self._addresses = addresses
