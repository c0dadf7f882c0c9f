"""The CUDA driver's C interface, as `cuda.h` declares it.

It is called through ctypes, which takes no time to import and launches from prebuilt arguments.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from warploom.errors import ArgumentError, DeviceError, NoDeviceError

LIBRARY = "libcuda.so.1"
OLDEST = (12, 0)
VERSION_VARIABLE = "WARPLOOM_DRIVER_VERSION"

FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8
POINTER_DEVICE_ORDINAL = 9
LAUNCH_COOPERATIVE = 2
LAUNCH_CLUSTER_DIMENSION = 4
LAUNCH_EARLY = 6
"""`CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`."""
POOL_RELEASE_THRESHOLD = 4
ALLOCATION_PINNED = 1
LOCATION_DEVICE = 1
EVENT_DISABLE_TIMING = 2
CAPTURE_MODE_RELAXED = 2
STREAM_PER_THREAD = 2
USER_OBJECT_NO_DESTRUCTOR_SYNC = 1
GRAPH_USER_OBJECT_MOVE = 1
MAP_TYPE_BY_BYTES = {1: 0, 2: 1, 4: 2, 8: 4}
MAP_FLOAT32 = 7
MAP_SWIZZLE_BY_BYTES = {0: 0, 32: 1, 64: 2, 128: 3}
MAP_NO_INTERLEAVE = 0
MAP_L2_PROMOTION_128B = 2
MAP_FILL_ZEROS = 0
RESOURCE_TYPE_SM = 1
INVALID_CONTEXT = 201
INVALID_HANDLE = 400
COOPERATIVE_LAUNCH_TOO_LARGE = 720


class Attribute(IntEnum):
    """`CUdevice_attribute`, less its prefix."""

    MAX_THREADS_PER_BLOCK = 1
    MAX_GRID_DIM_X = 5
    MULTIPROCESSOR_COUNT = 16
    MAX_THREADS_PER_MULTIPROCESSOR = 39
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81
    MAX_REGISTERS_PER_MULTIPROCESSOR = 82
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    MAX_BLOCKS_PER_MULTIPROCESSOR = 106
    RESERVED_SHARED_MEMORY_PER_BLOCK = 111
    CLUSTER_LAUNCH = 120


class LaunchAttribute(ctypes.Structure):
    """`CUlaunchAttribute`. Its value is a union of 64 bytes."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class PoolProperties(ctypes.Structure):
    """`CUmemPoolProps`. The fields that are not named here must be zero."""

    _fields_ = (
        ("allocation_type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location", c_int),
        ("rest", c_uint64 * 9),
    )


class Group(ctypes.Structure):
    """`CUdevResource`, for some SMs. The driver tells how many they are, but not which."""

    _fields_ = (
        ("type", c_int),
        ("internal", ctypes.c_ubyte * 92),
        ("size", c_uint),
        ("rest", ctypes.c_ubyte * 44),
    )


_HANDLE, _ADDRESS = c_void_p, c_uint64
_INT_OUT, _HANDLE_OUT, _ADDRESS_OUT = POINTER(c_int), POINTER(_HANDLE), POINTER(_ADDRESS)

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_INT_OUT,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (_INT_OUT,),
    "cuDeviceGet": (_INT_OUT, c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (_INT_OUT, c_int, c_int),
    "cuDeviceTotalMem_v2": (POINTER(c_size_t), c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLE_OUT, c_int),
    "cuCtxGetCurrent": (_HANDLE_OUT,),
    "cuCtxGetId": (_HANDLE, POINTER(c_uint64)),
    "cuCtxPushCurrent_v2": (_HANDLE,),
    "cuCtxPopCurrent_v2": (_HANDLE_OUT,),
    "cuPointerGetAttribute": (c_void_p, c_int, _ADDRESS),
    "cuModuleLoadData": (_HANDLE_OUT, c_char_p),
    "cuModuleGetFunction": (_HANDLE_OUT, _HANDLE, c_char_p),
    "cuFuncSetAttribute": (_HANDLE, c_int, c_int),
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": (_INT_OUT, _HANDLE, c_int, c_size_t),
    "cuOccupancyMaxActiveClusters": (_INT_OUT, _HANDLE, POINTER(LaunchConfig)),
    "cuLaunchKernelEx": (POINTER(LaunchConfig), _HANDLE, POINTER(c_void_p), POINTER(c_void_p)),
    "cuTensorMapEncodeTiled": (
        *(c_void_p, c_int, c_uint, c_void_p),
        *(POINTER(c_uint64), POINTER(c_uint64), POINTER(c_uint), POINTER(c_uint)),
        *(c_int, c_int, c_int, c_int),
    ),
    "cuTensorMapEncodeIm2col": (
        *(c_void_p, c_int, c_uint, c_void_p, POINTER(c_uint64), POINTER(c_uint64)),
        *(POINTER(c_int), POINTER(c_int), c_uint, c_uint, POINTER(c_uint)),
        *(c_int, c_int, c_int, c_int),
    ),
    "cuTensorMapReplaceAddress": (c_void_p, c_void_p),
    "cuMemAlloc_v2": (_ADDRESS_OUT, c_size_t),
    "cuMemFree_v2": (_ADDRESS,),
    "cuMemPoolCreate": (_HANDLE_OUT, POINTER(PoolProperties)),
    "cuMemPoolSetAttribute": (_HANDLE, c_int, c_void_p),
    "cuMemAllocFromPoolAsync": (_ADDRESS_OUT, c_size_t, _HANDLE, _HANDLE),
    "cuMemFreeAsync": (_ADDRESS, _HANDLE),
    "cuMemsetD8Async": (_ADDRESS, ctypes.c_ubyte, c_size_t, _HANDLE),
    "cuMemcpyHtoD_v2": (_ADDRESS, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, _ADDRESS, c_size_t),
    "cuStreamSynchronize": (_HANDLE,),
    "cuStreamIsCapturing": (_HANDLE, _INT_OUT),
    "cuStreamGetCaptureInfo_v2": (_HANDLE, _INT_OUT, _ADDRESS_OUT, _HANDLE_OUT, *[c_void_p] * 2),
    "cuUserObjectCreate": (_HANDLE_OUT, c_void_p, c_void_p, c_uint, c_uint),
    "cuGraphRetainUserObject": (_HANDLE, _HANDLE, c_uint, c_uint),
    "cuStreamGetId": (_HANDLE, POINTER(c_uint64)),
    "cuStreamGetCtx": (_HANDLE, _HANDLE_OUT),
    "cuCtxGetDevResource": (_HANDLE, POINTER(Group), c_int),
    "cuStreamWaitEvent": (_HANDLE, _HANDLE, c_uint),
    "cuThreadExchangeStreamCaptureMode": (_INT_OUT,),
    "cuEventCreate": (_HANDLE_OUT, c_uint),
    "cuEventDestroy_v2": (_HANDLE,),
    "cuEventRecord": (_HANDLE, _HANDLE),
    "cuEventSynchronize": (_HANDLE,),
    "cuEventElapsedTime": (POINTER(c_float), _HANDLE, _HANDLE),
}
"""The parameters of each function, by its symbol. All return a `CUresult`."""


class Driver:
    """The loaded and initialised driver.

    A function that it lacks is an error only when called: green contexts came with CUDA 12.4.
    """

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError:
            raise NoDeviceError(f"the NVIDIA driver ({LIBRARY}) is not installed") from None
        self._functions, self._process = {}, os.getpid()
        for name, parameters in SIGNATURES.items():
            if hasattr(self._library, name):
                self._functions[name] = self._library[name]
                self._functions[name].argtypes = parameters
        number = self.get("cuDriverGetVersion")
        self.version: tuple[int, int] = _capped((number // 1000, number % 1000 // 10))
        """The newest CUDA release that it serves."""
        self.call("cuInit", 0)
        if self.version < OLDEST:
            message = "the NVIDIA driver is for CUDA {}.{}, and Warploom needs {}.{} or later"
            raise NoDeviceError(message.format(*self.version, *OLDEST))

    def has(self, name: str) -> bool:
        """Whether it has one of the functions in `SIGNATURES`."""
        return name in self._functions

    def call(self, name: str, *arguments: object) -> None:
        """Call a function, and raise DeviceError if it fails."""
        if name not in self._functions:
            raise _too_old(name)
        if status := self._functions[name](*arguments):
            raise self.error(name, status)

    def get(self, name: str, *arguments: object) -> Any:
        """Call a function whose first parameter points at its result, and give that."""
        result = SIGNATURES[name][0]._type_()
        self.call(name, result, *arguments)
        return result.value

    def bare(self, name: str) -> Callable[..., int]:
        """A function that converts no arguments and checks no status, for the warm path."""
        try:
            return self._library[name]
        except AttributeError:
            raise _too_old(name) from None

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Allows calls that a graph capture forbids, for setting up what no graph needs to hold."""
        mode = c_int(CAPTURE_MODE_RELAXED)
        self.call("cuThreadExchangeStreamCaptureMode", mode)
        try:
            yield
        finally:
            self.call("cuThreadExchangeStreamCaptureMode", mode)

    def error(self, name: str, status: int) -> DeviceError:
        if os.getpid() != self._process:
            return DeviceError(
                f"{name} failed, as this process was forked after its parent had used CUDA",
                hint="use multiprocessing's 'spawn' method, or fork before the first kernel",
            )
        label, meaning = c_char_p(), c_char_p()
        self._functions["cuGetErrorName"](status, label)
        self._functions["cuGetErrorString"](status, meaning)
        if not (label.value and meaning.value):
            return DeviceError(f"{name} failed with status {status}")
        return DeviceError(f"{name} failed: {meaning.value.decode()} ({label.value.decode()})")


def _too_old(name: str) -> DeviceError:
    return DeviceError(f"the NVIDIA driver is too old: it has no {name}", hint="update the driver")


def _capped(version: tuple[int, int]) -> tuple[int, int]:
    """A driver can be treated as an older one, to try what would happen there."""
    if not (text := os.environ.get(VERSION_VARIABLE)):
        return version
    if not (found := re.fullmatch(r"(\d{1,3})\.(\d)", text)):
        hint = "write a CUDA release such as 12.0, or unset it"
        raise ArgumentError(f"{VERSION_VARIABLE} is {text!r}", hint=hint)
    return min(version, (int(found[1]), int(found[2])))
