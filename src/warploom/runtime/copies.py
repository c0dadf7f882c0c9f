"""Copies of arrays on a GPU: of the host's, there and back, and of its own for trial runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from warploom.errors import DeviceError
from warploom.runtime.arrays import View
from warploom.runtime.device import Device
from warploom.runtime.writes import Writes

_KEPT_ALIGNMENT = 16
_LINE_BYTES = 128


class NoRoomError(DeviceError):
    """The GPU refused an allocation."""


@dataclass
class _Region:
    """A stretch of host memory, and the numbers of the views that lie in it."""

    start: int
    stop: int
    members: list[int]


def _regions(views: Sequence[View]) -> list[_Region]:
    spans = [tuple(view.address + offset for offset in view.reach) for view in views]
    regions: list[_Region] = []
    for number in sorted(range(len(views)), key=spans.__getitem__):
        start, stop = spans[number]
        if start == stop:
            continue
        if not regions or start >= regions[-1].stop:
            regions.append(_Region(start, stop, []))
        regions[-1].stop = max(regions[-1].stop, stop)
        regions[-1].members.append(number)
    return regions


def _copy_back(device: Device, view: View, address: int) -> None:
    """Bring back a view's own elements, and leave whatever lies between them alone."""
    low, high = view.reach
    if high - low == prod(view.shape) * view.dtype.bytes:
        device.download(view.address + low, address + low, high - low)
        return
    scratch = np.empty(high - low, np.uint8)
    device.download(scratch.ctypes.data, address + low, high - low)
    view.numpy()[...] = view._replace(address=scratch.ctypes.data - low, owner=scratch).numpy()


def _free(device: Device, address: int) -> None:
    # After a fault every call fails, and the first failure is the one to report.
    with suppress(DeviceError):
        device.free(address)


@contextmanager
def allocated(device: Device, size: int) -> Iterator[int]:
    try:
        address = device.allocate(size)
    except DeviceError as error:
        raise NoRoomError(error.message, hint=error.hint) from None
    try:
        yield address
    finally:
        _free(device, address)


@contextmanager
def for_rehearsal(
    device: Device, views: Sequence[View], writes: Writes
) -> Iterator[tuple[list[int], Callable[[], None]]]:
    """Addresses at which a call on device views leaves them alone, and what undoes such a call.

    The views that it writes are copied, with all that overlap them. The device must be current.
    """
    addresses = [view.address for view in views]
    originals: list[tuple[int, NDArray[np.uint8]]] = []

    def reset() -> None:
        for start, contents in originals:
            device.upload(start, contents.ctypes.data, contents.nbytes)
        device.synchronize(0)

    with ExitStack() as allocations:
        for region in _regions(views):
            if set(writes.written).isdisjoint(region.members):
                continue
            lead, size = region.start % _LINE_BYTES, region.stop - region.start
            start = allocations.enter_context(allocated(device, lead + size)) + lead
            for number in region.members:
                addresses[number] += start - region.start
            if not set(writes.replaced).issuperset(region.members):
                originals.append((start, contents := np.empty(size, np.uint8)))
                device.download(contents.ctypes.data, region.start, size)
        yield addresses, reset


@contextmanager
def on_device(
    device: Device, views: Sequence[View], written: Collection[int]
) -> Iterator[list[int]]:
    """The addresses of copies of host views, for work on the default stream.

    The copies keep the views' strides, their alignment up to 16 bytes and their overlaps. Those
    whose numbers are in `written` are copied back at the end.
    """
    addresses = [0] * len(views)
    with device.current(), ExitStack() as allocations:
        for region in _regions(views):
            lead, size = region.start % _KEPT_ALIGNMENT, region.stop - region.start
            base = device.allocate(lead + size)
            allocations.callback(_free, device, base)
            device.upload(base + lead, region.start, size)
            for number in region.members:
                addresses[number] = base + lead + views[number].address - region.start
        yield addresses
        device.synchronize(0)
        for number in written:
            if addresses[number]:
                _copy_back(device, views[number], addresses[number])
