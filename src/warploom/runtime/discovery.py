"""Finds this machine's GPUs, once."""

from __future__ import annotations

from ctypes import CDLL
from functools import cache

from warploom.errors import DeviceError, NoDeviceError
from warploom.runtime import libhip
from warploom.runtime.cuda import CudaDevice
from warploom.runtime.device import Device
from warploom.runtime.hip import HipDevice
from warploom.runtime.libcuda import Driver

Found = tuple[tuple[CudaDevice | HipDevice, ...], str]
"""The GPUs, or else why there are none."""


@cache
def _search() -> Found:
    """One vendor's GPUs, since arrays name theirs only by number. NVIDIA's come first."""
    found, reason = _nvidia()
    if found:
        return found, ""
    library = libhip.open_library()
    if library is None:
        neither = reason.endswith("is not installed")
        return (), f"{reason}, nor is AMD's HIP runtime" if neither else reason
    found, other_reason = _amd(library)
    return found, "" if found else f"{reason}, and {other_reason}"


def _nvidia() -> Found:
    try:
        driver = Driver()
        found = tuple(CudaDevice(driver, index) for index in range(driver.get("cuDeviceGetCount")))
    except DeviceError as error:
        return (), error.message
    return found, "the NVIDIA driver sees no GPU"


def _amd(library: CDLL) -> Found:
    try:
        hip = libhip.Runtime(library)
        found = tuple(HipDevice(hip, index) for index in range(hip.get("hipGetDeviceCount")))
    except DeviceError as error:
        return (), error.message
    return found, "AMD's HIP runtime sees no GPU"


def devices() -> tuple[Device, ...]:
    """Every GPU, in the driver's order. There are none without a working driver."""
    return _search()[0]


def why_no_device() -> str:
    """What stands in the way if `devices()` is empty, and else nothing."""
    return _search()[1]


def get_device(index: int = 0) -> Device:
    """One GPU, or NoDeviceError."""
    found = devices()
    if not 0 <= index < len(found):
        reason = why_no_device() or f"this machine has {len(found)}"
        raise NoDeviceError(f"there is no GPU {index}: {reason}")
    return found[index]


def device_holding(address: int) -> int:
    """The index of the GPU whose memory an address is in."""
    get_device()
    return _search()[0][0].owner_of(address)
