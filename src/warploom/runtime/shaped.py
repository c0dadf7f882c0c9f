"""Launches whose grid and blocks have three dimensions, as kernels in CUDA C++ expect."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_void_p

from warploom.errors import DeviceError
from warploom.runtime.cuda import CudaDevice
from warploom.runtime.device import Device
from warploom.runtime.libcuda import LaunchConfig

Size = tuple[int, int, int]


def shaped_launcher(
    device: Device,
    function: int,
    grid: Size,
    block: Size,
    shared_bytes: int,
    parameters: Sequence[int],
) -> Callable[[], None]:
    """A function that launches on the default stream. `parameters` are host addresses."""
    if not isinstance(device, CudaDevice):
        raise DeviceError(f"{device} cannot run a cubin")
    config = LaunchConfig(grid, block, shared_bytes)
    pointers = (c_void_p * len(parameters))(*parameters)
    return lambda: device.driver.call("cuLaunchKernelEx", config, function, pointers, None)
