"""Launches recorded as a CUDA graph, since a short kernel is over before Python starts the next.

On a device without graphs, the launches are simply made again.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import byref, c_uint64, c_void_p

from warploom.runtime import Device, libcuda
from warploom.runtime.cuda import CudaDevice


def new_stream(device: Device) -> int:
    """A stream that can be recorded, and that keeps order with the default one."""
    stream = c_void_p()
    if isinstance(device, CudaDevice):
        _call(device, "cuStreamCreate", byref(stream), 0)
    return stream.value or 0


def record(device: Device, stream: int, work: Callable[[], None]) -> Callable[[], None]:
    """A function that puts on the stream what `work` would."""
    if not isinstance(device, CudaDevice):
        return work
    handle, graph, runnable = c_void_p(stream), c_void_p(), c_void_p()
    _call(device, "cuStreamBeginCapture_v2", handle, libcuda.CAPTURE_MODE_RELAXED)
    try:
        work()
    finally:
        _call(device, "cuStreamEndCapture", handle, byref(graph))
    _call(device, "cuGraphInstantiateWithFlags", byref(runnable), graph, c_uint64(0))
    _call(device, "cuGraphDestroy", graph)
    return lambda: _call(device, "cuGraphLaunch", runnable, handle)


def _call(device: CudaDevice, name: str, *arguments: object) -> None:
    if status := device.driver.bare(name)(*arguments):
        raise device.driver.error(name, status)
