"""The arrays and streams of NumPy, PyTorch, CuPy and the two exchange protocols.

No framework is imported here: whoever holds one of its arrays has imported it already.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from warploom.errors import ArgumentError
from warploom.ir.dtypes import DType, bfloat16
from warploom.runtime import dlpack
from warploom.runtime.arrays import View, as_dtype, in_elements, misaligned, row_major
from warploom.runtime.discovery import device_holding, get_device

Glance = tuple[tuple[object, ...], list[int]]

GLANCES: dict[type, Callable[[Sequence[Any]], Glance]] = {}
"""For the classes of device arrays seen so far, the quickest way to a key that settles some arrays'
views but for their addresses, and to those."""


def _is(array: object, module: str, class_name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), class_name, ()))


def _torch_glance(tensors: Sequence[Any]) -> Glance:
    key: tuple[object, ...] = ()
    addresses = []
    for x in tensors:
        addresses.append(x.data_ptr())
        key += type(x), x.shape, x.stride(), x.dtype, x.device, x.is_neg()
    return key, addresses


def _cupy_glance(arrays: Sequence[Any]) -> Glance:
    key: tuple[object, ...] = ()
    addresses = []
    for x in arrays:
        memory = x.data
        addresses.append(memory.ptr)
        key += type(x), x.shape, x.strides, x.dtype, memory.device_id
    return key, addresses


def likeness(arrays: Sequence[Any]) -> Callable[..., bool] | None:
    """A test that as many PyTorch tensors have the key that these have, far quicker than a glance.

    It is the guard of `torch.compile`, which is not public, so there may be none.
    """
    try:
        sizes, strides = [list(x.shape) for x in arrays], [list(x.stride()) for x in arrays]
        guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
        test: Callable[..., bool] = guards(
            *arrays, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        ).check
    except (KeyError, AttributeError, TypeError):
        return None
    return test


def _torch_stream(device: int) -> Callable[[], int]:
    torch = sys.modules["torch"]
    # The public way builds a Stream object, which takes longer than the launch itself.
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return partial(raw, device)
    return lambda: int(torch.cuda.current_stream(device).cuda_stream)


def _cupy_stream(device: int) -> Callable[[], int]:
    current = sys.modules["cupy"].cuda.get_current_stream
    return lambda: int(current(device).ptr)


def stream_source(array: object, device: int) -> Callable[[], int] | None:
    """What gives the current stream of an array's framework, if that is PyTorch or CuPy."""
    if _is(array, "torch", "Tensor"):
        return _torch_stream(device)
    return _cupy_stream(device) if _is(array, "cupy", "ndarray") else None


def _ambient_stream(device: int) -> int:
    """The stream for arrays that name none: PyTorch's or CuPy's if the program has chosen one."""
    torch, stream = sys.modules.get("torch"), 0
    if torch and torch.cuda.is_initialized():
        stream = _torch_stream(device)()
    return _cupy_stream(device)() if not stream and sys.modules.get("cupy") else stream


def _numpy_view(array: Any, name: str) -> View:
    dtype = as_dtype(array.dtype, name)
    strides = in_elements(name, array.shape, array.strides, dtype)
    read_only = not array.flags.writeable
    return View(array.ctypes.data, array.shape, strides, dtype, None, read_only, owner=array)


def _torch_view(tensor: Any, name: str) -> View:
    dtype, place = as_dtype(tensor.dtype, name), tensor.device
    if place.type not in ("cpu", "cuda"):
        raise ArgumentError(f"{name} is on the device {place}: neither the host nor CUDA")
    if tensor.is_neg():
        raise ArgumentError(f"{name} is a lazily negated view", hint="pass .resolve_neg()")
    try:
        address, shape, strides = tensor.data_ptr(), tuple(tensor.shape), tuple(tensor.stride())
    except RuntimeError as error:
        raise ArgumentError(f"{name} is no dense tensor with memory of its own") from error
    if place.type == "cpu":
        return View(address, shape, strides, dtype, None, owner=tensor)
    GLANCES[type(tensor)] = _torch_glance
    stream = _torch_stream(place.index)()
    return View(address, shape, strides, dtype, place.index, stream=stream, owner=tensor)


def _cupy_view(array: Any, name: str) -> View:
    dtype, device = as_dtype(array.dtype, name), array.data.device_id
    strides = in_elements(name, array.shape, array.strides, dtype)
    GLANCES[type(array)] = _cupy_glance
    stream = _cupy_stream(device)()
    return View(array.data.ptr, array.shape, strides, dtype, device, stream=stream, owner=array)


def _interface_view(array: Any, name: str) -> View:
    interface = array.__cuda_array_interface__
    try:
        (address, read_only), typestr = interface["data"], interface["typestr"]
        shape = tuple(map(int, interface["shape"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} has a malformed __cuda_array_interface__") from error
    if interface.get("mask") is not None:
        raise ArgumentError(f"{name} is a masked array", hint="pass its data and its mask apart")
    # The interface has no code for bfloat16, and producers call it two opaque bytes.
    dtype = bfloat16 if typestr[1:] == "V2" else as_dtype(typestr, name)
    given = interface.get("strides")
    strides = in_elements(name, shape, given, dtype) if given else row_major(shape)
    device = device_holding(address) if address and prod(shape) else 0
    return View(address, shape, strides, dtype, device, read_only, interface.get("stream"), array)


def _direct_view(array: object, name: str) -> View | None:
    """A view of any array but a DLPack producer's, which must first be told the stream."""
    if isinstance(array, np.ndarray):
        return _numpy_view(array, name)
    if _is(array, "torch", "Tensor"):
        return _torch_view(array, name)
    if _is(array, "cupy", "ndarray"):
        return _cupy_view(array, name)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return None
    if hasattr(array, "__cuda_array_interface__"):
        return _interface_view(array, name)
    raise ArgumentError(
        f"{name} must be an array, not {type(array).__name__}",
        hint="pass an array of NumPy, PyTorch or CuPy, or any that speaks DLPack",
    )


def _common_device(places: Mapping[str, int | None]) -> int | None:
    first = next(iter(places), "")
    for name, place in places.items():
        if place != places[first]:
            here, there = ("the host" if x is None else f"GPU {x}" for x in (places[first], place))
            raise ArgumentError(
                f"{first} is on {here}, but {name} is on {there}",
                hint="move all arrays to one device",
            )
    return places.get(first)


def views(arrays: Mapping[str, object]) -> tuple[list[View], int]:
    """Views of named arrays on one device, and the stream on which to use them.

    That is the stream of the first array that names one.
    """
    direct = {name: _direct_view(array, name) for name, array in arrays.items()}
    places = {
        name: seen.device if seen else dlpack.device_of(arrays[name], name)
        for name, seen in direct.items()
    }
    device = _common_device(places)
    named = [seen.stream for seen in direct.values() if seen and seen.stream is not None]
    stream = named[0] if named else 0 if device is None else _ambient_stream(device)
    found = [seen or dlpack.borrow(arrays[name], name, stream) for name, seen in direct.items()]
    for name, seen in zip(arrays, found, strict=True):
        if prod(seen.shape) and not seen.address:
            raise ArgumentError(f"{name} has elements but no memory")
        if prod(seen.shape) and seen.address % seen.dtype.bytes:
            raise misaligned(name, seen.dtype)
    return found, stream


def view(array: object, name: str = "the array") -> View:
    """Where an array's elements are. Nothing is copied. `name` is for errors."""
    return views({name: array})[0][0]


def current_stream(array: object) -> int:
    """The stream on which a kernel would run with this array: 0 for a host array."""
    return views({"the array": array})[1]


def empty_like(prototype: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """A new contiguous array of the prototype's framework, on its device.

    Where that framework cannot make one, it is a NumPy array on the host and else a DeviceArray.
    """
    dtype = as_dtype(dtype)
    if _is(prototype, "torch", "Tensor"):
        return prototype.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
    if _is(prototype, "cupy", "ndarray"):
        with prototype.device:
            return sys.modules["cupy"].empty(shape, dtype.numpy)
    if isinstance(prototype, np.ndarray):
        return np.empty(shape, dtype.numpy)
    return _foreign_empty(prototype, tuple(shape), dtype)


def _foreign_empty(prototype: Any, shape: tuple[int, ...], dtype: DType) -> Any:
    if hasattr(prototype, "__array_namespace__"):
        namespace = prototype.__array_namespace__()
        if hasattr(namespace, dtype.name):
            theirs = getattr(namespace, dtype.name)
            return namespace.empty(shape, dtype=theirs, device=prototype.device)
    device = view(prototype, "the prototype").device
    if device is None:
        return np.empty(shape, dtype.numpy)
    return dlpack.DeviceArray(get_device(device), shape, dtype)
