"""Host arrays on a GPU: there and back by copy."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from math import prod

import numpy as np

from warploom.errors import DeviceError
from warploom.runtime.arrays import View
from warploom.runtime.device import Device

_KEPT_ALIGNMENT = 16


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
