"""One benchmark's hold on the GPU: its memory, its streams and the stock kernels."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom import runtime
from warploom.errors import DeviceError, NoDeviceError
from warploom.runtime import green, streams
from warploom.runtime.cuda import CudaDevice
from warploom.runtime.libcuda import Group
from warploom.runtime.streams import Dimensions, DriverCall, Streams
from warploom.scheduling.actions import RECORD_BYTES
from warploom.scheduling.masks import Mask
from warploom.scheduling.running import kernels
from warploom.scheduling.running.native import Step

_PROBE_BLOCKS_PER_SM = 4
_PROBE_NANOSECONDS = 20_000
_shared_work = threading.RLock()
"""Held for what a process's benchmarks need done only once."""
_groups: dict[int, list[tuple[Group, set[int]]]] = {}
"""For each GPU, its groups of SMs with the ids that probing found in them."""


class Records(NamedTuple):
    """Where blocks write their start, end and SM, and a pinned copy with a row for each."""

    address: int
    table: NDArray[np.int64]

    def fetch(self, stream: int) -> list[DriverCall]:
        copy = streams.copy(self.table.ctypes.data, self.address, self.table.nbytes, stream)
        return [copy, streams.wait(stream)]


class Lane(NamedTuple):
    """A stream, and an event with which another can be made to wait for it."""

    stream: int
    marker: int


class Gpu(ExitStack):
    """Makes the GPU current in this thread. All that it hands out is released when it closes."""

    def __init__(self, index: int) -> None:
        super().__init__()
        with _shared_work:
            device = runtime.get_device(index)
            if not isinstance(device, CudaDevice):
                raise NoDeviceError(f"the examiner needs an NVIDIA GPU, and {device} is none")
            self._cubin = kernels.assemble(device.target.name).cubin
            self.enter_context(device.current())
        self.device, self.streams = device, Streams(device)
        self.polls = False
        """Steps wait for a stream by polling it between naps, since CPUs are too few to spin on.

        The driver's own way of sleeping would change the experiment: each wait takes up a channel.
        """

    def later(self, release: Callable[..., object], *arguments: object) -> None:
        """Release something at the end. After a fault every call fails, which is no news."""

        def quietly() -> None:
            with suppress(DeviceError):
                release(*arguments)

        self.callback(quietly)

    def step(self, call: DriverCall) -> Step:
        retry_on = 0
        if self.polls and call.name == streams.wait(0).name:
            call, retry_on = streams.query(*call.arguments), streams.NOT_READY
        function = self.streams.entry_point(call.name)
        failure = partial(self.device.driver.error, call.name)
        return Step(function, call.arguments, failure, retry_on=retry_on, memory=call)

    def allocate(self, size: int, pinned: bool = False) -> int:
        address = ctypes.c_uint64()
        self.streams.make(streams.allocate(ctypes.addressof(address), size, pinned))
        self.later(self.streams.make, streams.free(address.value, pinned))
        return address.value

    def records(self, blocks: int) -> Records:
        size = blocks * RECORD_BYTES
        pinned = (ctypes.c_int64 * 3 * blocks).from_address(self.allocate(size, pinned=True))
        return Records(self.allocate(size), np.ctypeslib.as_array(pinned))

    def launch(
        self,
        entry: str,
        grid: Dimensions,
        block: Dimensions,
        stream: int,
        arguments: Sequence[int],
        shared_bytes: int = 0,
    ) -> DriverCall:
        """A stock kernel's launch. The first argument is the address of its records."""
        allowance = 0
        if shared_bytes > kernels.PLAIN_SHARED_BYTES:
            entry, allowance = entry + kernels.WIDE, self.device.target.shared_per_block
        function = self.device.load(self._cubin, entry, allowance)
        values = (ctypes.c_uint64 * (1 + kernels.ARGUMENTS))(*arguments)
        places = [ctypes.addressof(values) + 8 * number for number in range(len(values))]
        return streams.launch(function, grid, block, shared_bytes, stream, places, values)

    def lane(self, priority: int | None, mask: Mask | None = None) -> Lane:
        """A stream. Only one with neither priority nor mask takes turns with the NULL stream."""
        if mask is None:
            stream = self.streams.create(priority or 0, blocking=priority is None)
            marker = self.streams.create_marker()
        else:
            context = self.confine(mask)
            stream = context.create_stream(priority or 0)
            with context.current():
                marker = self.streams.create_marker()
        self.later(self.streams.destroy, stream)
        self.later(self.device.destroy_event, marker)
        self._spin(stream, 1, 0)  # A stream's first launch is slow, so it must not be the release.
        return Lane(stream, marker)

    def confine(self, mask: Mask) -> green.GreenContext:
        """A context with exactly the SMs that a mask allows."""
        try:
            groups = self._probed_groups()
        except DeviceError as error:
            raise DeviceError(f"{mask.place} needs green contexts, but {error.message}") from None
        allowed = mask.select(sm for _, sms in groups for sm in sms)
        for _, sms in groups:
            if sms & allowed and sms - allowed:
                raise DeviceError(
                    f"{mask.place} cannot be honoured: it divides SMs {sorted(sms)}, which the "
                    f"driver hands out only together on {self.device}"
                )
        context = green.GreenContext(
            self.streams, [group for group, sms in groups if sms & allowed]
        )
        self.later(context.destroy)
        return context

    def _probed_groups(self) -> list[tuple[Group, set[int]]]:
        with _shared_work:
            if self.device.index not in _groups:
                records = self.records(_PROBE_BLOCKS_PER_SM * self.device.target.multiprocessors)
                groups = green.split(self.streams)
                _groups[self.device.index] = [(x, self._probe(x, records)) for x in groups]
            return _groups[self.device.index]

    def _probe(self, group: Group, records: Records) -> set[int]:
        """The ids of a group's SMs, which only a kernel can tell."""
        with ExitStack() as undo:
            context = green.GreenContext(self.streams, [group])
            undo.callback(context.destroy)
            stream = context.create_stream()
            undo.callback(self.streams.destroy, stream)
            blocks = _PROBE_BLOCKS_PER_SM * group.size
            sms = set(self._spin(stream, blocks, _PROBE_NANOSECONDS, records)[:, 2].tolist())
        if len(sms) != group.size:
            raise DeviceError(f"a kernel in a group of {group.size} SMs ran on {len(sms)}")
        return sms

    def _spin(
        self, stream: int, blocks: int, nanoseconds: int, records: Records | None = None
    ) -> NDArray[np.int64]:
        records = records or self.records(blocks)
        arguments = records.address, nanoseconds
        launch = self.launch("spin", (blocks, 1, 1), (32, 1, 1), stream, arguments)
        for call in (launch, *records.fetch(stream)):
            self.streams.make(call)
        return records.table[:blocks]
