"""DLPack in both directions: a view of any producer's array, and a small array of our own."""

from __future__ import annotations

import ctypes
import weakref
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warploom.errors import ArgumentError
from warploom.ir.dtypes import DTYPES, DType, float4_e2m1fn
from warploom.runtime.arrays import View, row_major, unsupported
from warploom.runtime.device import Device

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
ROCM, ROCM_HOST = 10, 11
DEFAULT_STREAM = 1
"""The protocol's name for the stream that CUDA also calls 0. For ROCm it is 0."""
_VERSION = (1, 0)
_READ_ONLY, _COPIED = 1, 2
_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_CODES |= {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12, "float8_e8m0fnu": 14}
_CODE_OF = {x: _CODES.get(x.name, _CODES[x.kind]) for x in DTYPES.values() if x != float4_e2m1fn}
"""DLPack's fp4 is packed, where ours takes a byte."""
_DTYPE_OF = {(code, dtype.bits, 1): dtype for dtype, code in _CODE_OF.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: object, name: str) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags. It lasts as long as the capsule does."""
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_contents(capsule, b"dltensor")), 0
    if not _is_named(capsule, b"dltensor_versioned"):
        raise ArgumentError(f"{name}.__dlpack__() gave no DLPack capsule")
    managed = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
    if managed.major != _VERSION[0]:
        raise ArgumentError(f"{name} speaks DLPack {managed.major}, and Warploom only version 1")
    return managed.tensor, managed.flags


def device_of(array: Any, name: str) -> int | None:
    """The index of a producer's GPU, or None for the host."""
    kind, index = array.__dlpack_device__()
    if kind not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED, ROCM, ROCM_HOST):
        raise ArgumentError(f"{name} is on DLPack device type {kind}: neither the host nor CUDA")
    return int(index) if kind in (CUDA, CUDA_MANAGED, ROCM) else None


def borrow(array: Any, name: str, stream: int) -> View:
    """A view of a producer's array, which the producer makes ready for work on `stream`."""
    device = device_of(array, name)
    default = 0 if array.__dlpack_device__()[0] == ROCM else DEFAULT_STREAM
    options = {} if device is None else {"stream": stream or default}
    try:
        try:
            capsule = array.__dlpack__(max_version=_VERSION, **options)
        except TypeError:
            capsule = array.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be shared through DLPack: {error}") from error
    tensor, flags = _opened(capsule, name)
    dtype = _DTYPE_OF.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise unsupported(name, f"(DLPack code {tensor.code}, {tensor.lanes}x{tensor.bits} bits)")
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else row_major(shape)
    # What is written to a copy would be lost, so a copy can only be read.
    read_only = bool(flags & (_READ_ONLY | _COPIED))
    address = tensor.data + tensor.byte_offset
    return View(address, shape, strides, dtype, device, read_only, owner=capsule)


def _release(device: Device, address: int) -> None:
    with device.current():
        device.free(address)


class DeviceArray:
    """Contiguous GPU memory, for results where the caller's framework cannot make an array.

    Any framework's `from_dlpack` takes it without a copy.
    """

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: DType) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype
        with device.current():
            self.address = device.allocate(prod(shape) * dtype.bytes)
        weakref.finalize(self, _release, device, self.address).atexit = False

    def __repr__(self) -> str:
        return f"DeviceArray({self.shape}, {self.dtype}, on {self.device})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return ROCM if self.device.platform == "HIP" else CUDA, self.device.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """No stream has to wait: a call that writes this array ends before it returns."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is shared where it is, and never copied")
        if self.dtype not in _CODE_OF:
            raise BufferError(f"DLPack has no code for {self.dtype} in whole bytes")
        # NumPy makes the capsule, since a deleter must be C code. Only the labels are ours.
        bits = DTYPES[f"uint{self.dtype.bits}"]
        view = View(self.address, self.shape, row_major(self.shape), bits, None, owner=self)
        options: dict[str, Any] = {"max_version": max_version} if max_version else {}
        capsule = view.numpy().__dlpack__(**options)
        tensor, _ = _opened(capsule, "a DeviceArray")
        tensor.data, tensor.code = self.address, _CODE_OF[self.dtype]
        tensor.device_type, tensor.device = self.__dlpack_device__()
        return capsule

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        copy = np.empty(self.shape, self.dtype.numpy)
        if copy.size:
            with self.device.current():
                self.device.download(copy.ctypes.data, self.address, copy.nbytes)
        return copy
