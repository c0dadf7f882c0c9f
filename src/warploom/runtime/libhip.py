"""The HIP runtime's C interface, as `hip_runtime_api.h` declares it from ROCm 6 on."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from ctypes import POINTER, c_char, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from warploom.errors import DeviceError, NoDeviceError

LIBRARY = "libamdhip64.so"

POINTER_DEVICE_ORDINAL = 9
EVENT_DISABLE_TIMING = 2
CAPTURE_MODE_RELAXED = 2


class Properties(ctypes.Structure):
    """`hipDeviceProp_tR0600`. The fields that matter here have HIP's names."""

    _fields_ = (
        ("name", c_char * 256),
        ("_identities", c_char * 32),
        ("totalGlobalMem", c_size_t),
        ("_block_limits", c_char * 92),
        ("multiProcessorCount", c_int),
        ("_features", c_char * 768),
        ("gcnArchName", c_char * 256),
        ("_rest", c_char * 56),
    )


_INT_OUT, _POINTER_OUT = POINTER(c_int), POINTER(c_void_p)

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "hipRuntimeGetVersion": (_INT_OUT,),
    "hipGetDeviceCount": (_INT_OUT,),
    "hipGetDevicePropertiesR0600": (POINTER(Properties), c_int),
    "hipGetDevice": (_INT_OUT,),
    "hipSetDevice": (c_int,),
    "hipPointerGetAttribute": (c_void_p, c_int, c_void_p),
    "hipModuleLoadData": (_POINTER_OUT, c_char_p),
    "hipModuleGetFunction": (_POINTER_OUT, c_void_p, c_char_p),
    "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor": (_INT_OUT, c_void_p, c_int, c_size_t),
    "hipModuleLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, _POINTER_OUT, _POINTER_OUT),
    "hipModuleLaunchCooperativeKernel": (c_void_p, *[c_uint] * 7, c_void_p, _POINTER_OUT),
    "hipMalloc": (_POINTER_OUT, c_size_t),
    "hipFree": (c_void_p,),
    "hipMallocAsync": (_POINTER_OUT, c_size_t, c_void_p),
    "hipFreeAsync": (c_void_p, c_void_p),
    "hipMemsetD8Async": (c_void_p, ctypes.c_ubyte, c_size_t, c_void_p),
    "hipMemcpyHtoD": (c_void_p, c_void_p, c_size_t),
    "hipMemcpyDtoH": (c_void_p, c_void_p, c_size_t),
    "hipStreamSynchronize": (c_void_p,),
    "hipStreamIsCapturing": (c_void_p, _INT_OUT),
    "hipStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "hipThreadExchangeStreamCaptureMode": (_INT_OUT,),
    "hipEventCreateWithFlags": (_POINTER_OUT, c_uint),
    "hipEventDestroy": (c_void_p,),
    "hipEventRecord": (c_void_p, c_void_p),
    "hipEventSynchronize": (c_void_p,),
    "hipEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),
}
"""The parameters of each function, by its symbol. All return a `hipError_t`."""


def candidates() -> Iterator[str]:
    """Where the library may be. PyTorch's copy is first, as streams mean nothing to another."""
    with suppress(ImportError, ValueError):
        torch = find_spec("torch")
        for package in (torch and torch.submodule_search_locations) or ():
            yield str(Path(package, "lib", LIBRARY))
    yield str(Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", LIBRARY))
    yield from (f"{LIBRARY}.7", f"{LIBRARY}.6", LIBRARY)


def open_library() -> ctypes.CDLL | None:
    for path in candidates():
        with suppress(OSError):
            return ctypes.CDLL(path)
    return None


class Runtime:
    """The loaded library, which initialises itself at its first call."""

    def __init__(self, library: ctypes.CDLL) -> None:
        if missing := [name for name in SIGNATURES if not hasattr(library, name)]:
            raise NoDeviceError(f"AMD's HIP runtime is older than ROCm 6: it has no {missing[0]}")
        self.functions: dict[str, Callable[..., int]] = {}
        for name, parameters in SIGNATURES.items():
            self.functions[name] = function = library[name]
            function.argtypes = parameters
        self._describe = library["hipGetErrorName"], library["hipGetErrorString"]
        for function in self._describe:
            function.restype = c_char_p

    def call(self, name: str, *arguments: object) -> None:
        """Call a function, and raise DeviceError if it fails."""
        if status := self.functions[name](*arguments):
            label, meaning = (function(status).decode() for function in self._describe)
            raise DeviceError(f"{name} failed: {meaning} ({label})")

    def get(self, name: str, *arguments: object) -> Any:
        """Call a function whose first parameter points at its result, and give that."""
        result = SIGNATURES[name][0]._type_()
        self.call(name, result, *arguments)
        return result if isinstance(result, ctypes.Structure) else result.value
