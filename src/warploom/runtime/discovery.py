"""Finds this machine's GPUs, once."""

from __future__ import annotations

from functools import cache

from warploom.errors import DeviceError, NoDeviceError
from warploom.runtime.cuda import CudaDevice
from warploom.runtime.device import Device
from warploom.runtime.libcuda import Driver


@cache
def _search() -> tuple[tuple[CudaDevice, ...], str]:
    try:
        driver = Driver()
        found = tuple(CudaDevice(driver, index) for index in range(driver.get("cuDeviceGetCount")))
    except DeviceError as error:
        return (), error.message
    return found, "" if found else "the NVIDIA driver sees no GPU"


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
    """The index of the NVIDIA GPU whose memory an address is in."""
    get_device()
    return _search()[0][0].owner_of(address)
