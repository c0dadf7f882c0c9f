"""The arrays and streams of NumPy, PyTorch, CuPy and the two exchange protocols.

No framework is imported here: whoever holds one of its arrays has imported it already.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np

from warploom.errors import ArgumentError
from warploom.ir.dtypes import DType, bfloat16
from warploom.runtime import dlpack
from warploom.runtime.arrays import View, as_dtype, in_elements, misaligned, row_major
from warploom.runtime.discovery import device_holding, get_device
from warploom.runtime.dynamo import untraced

KeyAndAddresses = tuple[tuple[object, ...], list[int]]
Follower = Literal["autograd", "tracer"]

KEY_READERS: dict[type, Callable[[Sequence[Any]], KeyAndAddresses]] = {}
"""For the classes of device arrays seen so far, the quickest way to a key that settles some arrays'
views but for their addresses, and whether they require grad, and to the addresses."""

_IMMUTABLE = (("jax", "Array"), ("tensorflow", "Tensor"), ("pyarrow", "Array"))
"""Classes whose arrays never change, though their DLPack capsules do not say so."""
_unwritten: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""By id, those of them that `empty_like` has made and that have yet to get their value."""


def _is(array: object, module: str, class_name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), class_name, ()))


def is_tensor(array: object) -> bool:
    return _is(array, "torch", "Tensor")


def is_cupy(array: object) -> bool:
    return _is(array, "cupy", "ndarray")


def _is_immutable(array: object) -> bool:
    return any(_is(array, *kind) for kind in _IMMUTABLE)


def freeze(array: object) -> None:
    """An array has been written. If it is of an immutable class, that was the last time."""
    _unwritten.pop(id(array), None)


def _torch_key(tensors: Sequence[Any]) -> KeyAndAddresses:
    key: tuple[object, ...] = ()
    addresses = []
    for x in tensors:
        addresses.append(x.data_ptr())
        key += type(x), x.shape, x.stride(), x.dtype, x.device, x.is_neg(), x.requires_grad
    return key, addresses


def _cupy_key(arrays: Sequence[Any]) -> KeyAndAddresses:
    key: tuple[object, ...] = ()
    addresses = []
    for x in arrays:
        memory = x.data
        addresses.append(memory.ptr)
        key += type(x), x.shape, x.strides, x.dtype, memory.device_id
    return key, addresses


def guard_for(arrays: Sequence[Any]) -> Callable[..., bool] | None:
    """A test that other PyTorch tensors have the same key, much quicker than reading theirs.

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


def stream_source(array: object, device: int) -> Callable[[], int]:
    """What gives the current stream of an array's framework, which is PyTorch or CuPy."""
    return _torch_stream(device) if is_tensor(array) else _cupy_stream(device)


def _ambient_stream(device: int) -> int:
    """The stream for arrays that name none: PyTorch's or CuPy's if the program has chosen one."""
    torch, stream = sys.modules.get("torch"), 0
    if torch and torch.cuda.is_initialized():
        stream = _torch_stream(device)()
    return _cupy_stream(device)() if not stream and sys.modules.get("cupy") else stream


def check(array: Any, name: str, traced: bool = False) -> None:
    """Refuse an array that means more than its memory holds, or that has none.

    With `traced`, the caller can deal with the tensors of PyTorch's tracers and transforms.
    """
    if isinstance(array, np.ndarray):
        _check_numpy(array, name)
    elif is_tensor(array):
        _check_tensor(array, name, traced)
    elif _is(array, "jax.core", "Tracer"):
        hint = "call the kernel outside jax.jit, jax.grad and jax.vmap"
        raise ArgumentError(f"{name} is being traced by JAX, and has no memory", hint=hint)


def _masked(name: str) -> ArgumentError:
    return ArgumentError(f"{name} is a masked array", hint="pass its data and its mask apart")


def _check_numpy(array: Any, name: str) -> None:
    kind = type(array)
    if _is(array, "numpy.ma", "MaskedArray") and np.ma.is_masked(array):
        raise _masked(name)
    hooks = "__array_ufunc__", "__array_function__"
    if any(getattr(kind, hook) is not getattr(np.ndarray, hook) for hook in hooks):
        raise ArgumentError(
            f"{name} is a {kind.__name__}, whose own arithmetic a kernel would not follow",
            hint="pass numpy.asarray() of it, if its bare numbers are what you mean",
        )


def _check_tensor(tensor: Any, name: str, traced: bool) -> None:
    torch, kind = sys.modules["torch"], type(tensor)
    if torch._C._is_tracing():
        problem = "is being traced by torch.jit.trace, which cannot see a direct call of a kernel"
        hint = "use torch.export, or make the kernel an operator with warploom.pytorch.custom_op"
    elif not traced and is_traced(tensor):
        problem = f"is being traced by {tracer() or 'PyTorch'}, which cannot see this use of it"
        hint = "it sees a call of a kernel whose arrays are all PyTorch's"
    elif kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not is_fake(tensor):
        problem = f"is a {kind.__name__}, whose own arithmetic a kernel would not follow"
        hint = "pass the plain tensor that it holds, or use warploom.pytorch.custom_op"
    elif tensor.is_nested or tensor.layout != torch.strided:
        problem = f"is no dense tensor: it is {'nested' if tensor.is_nested else tensor.layout}"
        hint = "pass a dense copy, or the tensors that it is made of"
    elif tensor.is_neg():
        problem, hint = "is a lazily negated view", "pass .resolve_neg()"
    else:
        return
    raise ArgumentError(f"{name} {problem}", hint=hint)


def is_fake(tensor: Any) -> bool:
    """Whether a tensor is one of those without data on which PyTorch traces a function."""
    fake = _is(tensor, "torch._subclasses.fake_tensor", "FakeTensor")
    return fake or _is(tensor, "torch._subclasses.functional_tensor", "FunctionalTensor")


def is_symbol(number: object, kind: Literal["SymInt", "SymFloat"]) -> bool:
    """Whether a number is a variable of a graph that PyTorch is tracing."""
    return _is(number, "torch", kind)


def is_traced(tensor: Any) -> bool:
    """Whether PyTorch must see all that is done to a tensor, for a graph or for `torch.func`."""
    is_wrapped = sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor)
    return bool(is_wrapped or is_fake(tensor) or tracer())


def follower(arrays: Sequence[Any], makes_more: bool = False) -> Follower | None:
    """What of PyTorch's must see a call. `makes_more` says that the call makes a tensor itself."""
    if not (arrays and all(map(is_tensor, arrays))):
        return None
    torch = sys.modules["torch"]
    wanted = torch.is_grad_enabled() and any(x.requires_grad for x in arrays)
    transformed = (wanted or makes_more) and torch._C._are_functorch_transforms_active()
    if transformed or any(map(is_traced, arrays)):
        return "tracer"
    return "autograd" if wanted else None


def tracer() -> str | None:
    """What records PyTorch's operators in this thread, and would leave a launch out."""
    torch = sys.modules["torch"]
    if torch._C._is_tracing():
        return "torch.jit.trace"
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if proxies and proxies.get_proxy_mode():
        return "make_fx or torch.export"
    fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return "FakeTensorMode" if fake else None


def _numpy_view(array: Any, name: str) -> View:
    dtype = as_dtype(array.dtype, name)
    strides = in_elements(name, array.shape, array.strides, dtype)
    read_only = not array.flags.writeable
    return View(array.ctypes.data, array.shape, strides, dtype, None, read_only, owner=array)


def _torch_view(tensor: Any, name: str) -> View:
    dtype, place = as_dtype(tensor.dtype, name), tensor.device
    if place.type not in ("cpu", "cuda"):
        raise ArgumentError(f"{name} is on the device {place}: neither the host nor CUDA")
    try:
        address, shape, strides = tensor.data_ptr(), tuple(tensor.shape), tuple(tensor.stride())
    except RuntimeError as error:
        raise ArgumentError(f"{name} is no dense tensor with memory of its own") from error
    if place.type == "cpu":
        return View(address, shape, strides, dtype, None, owner=tensor)
    KEY_READERS[type(tensor)] = _torch_key
    stream = _torch_stream(place.index)()
    return View(address, shape, strides, dtype, place.index, stream=stream, owner=tensor)


def _cupy_view(array: Any, name: str) -> View:
    dtype, device = as_dtype(array.dtype, name), array.data.device_id
    strides = in_elements(name, array.shape, array.strides, dtype)
    KEY_READERS[type(array)] = _cupy_key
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
        raise _masked(name)
    # The interface has no code for bfloat16, and producers call it two opaque bytes.
    dtype = bfloat16 if typestr[1:] == "V2" else as_dtype(typestr, name)
    given = interface.get("strides")
    strides = in_elements(name, shape, given, dtype) if given else row_major(shape)
    device = device_holding(address) if address and prod(shape) else 0
    return View(address, shape, strides, dtype, device, read_only, interface.get("stream"), array)


def _direct_view(array: object, name: str) -> View | None:
    """A view of any array but a DLPack producer's, which must first be told the stream."""
    check(array, name)
    if isinstance(array, np.ndarray):
        return _numpy_view(array, name)
    if is_tensor(array):
        return _torch_view(array, name)
    if is_cupy(array):
        return _cupy_view(array, name)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return None
    if hasattr(array, "__cuda_array_interface__"):
        return _interface_view(array, name)
    raise ArgumentError(
        f"{name} must be an array, not {type(array).__name__}",
        hint="pass an array of NumPy, PyTorch or CuPy, or any that speaks DLPack",
    )


def _borrowed_view(array: object, name: str, stream: int) -> View:
    seen = dlpack.borrow(array, name, stream)
    if _is_immutable(array):
        return seen._replace(read_only=id(array) not in _unwritten)
    return seen


def common_device(places: Mapping[str, int | None]) -> int | None:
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
    device = common_device(places)
    named = [seen.stream for seen in direct.values() if seen and seen.stream is not None]
    stream = named[0] if named else 0 if device is None else _ambient_stream(device)
    found = [seen or _borrowed_view(arrays[name], name, stream) for name, seen in direct.items()]
    for name, seen in zip(arrays, found, strict=True):
        if prod(seen.shape) and not seen.address:
            raise ArgumentError(f"{name} has elements but no memory")
        if prod(seen.shape) and seen.address % seen.dtype.bytes:
            raise misaligned(name, seen.dtype)
    return found, stream


@untraced
def view(array: object, name: str = "the array") -> View:
    """Where an array's elements are. Nothing is copied. `name` is for errors."""
    return views({name: array})[0][0]


@untraced
def current_stream(array: object) -> int:
    """The stream on which a kernel would run with this array: 0 for a host array."""
    return views({"the array": array})[1]


@untraced
def empty_like(prototype: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """A new contiguous array of the prototype's framework, on its device.

    Where that framework cannot make one, it is a NumPy array on the host and else a DeviceArray.
    An immutable array that is made here may be written once.
    """
    dtype = as_dtype(dtype)
    if is_tensor(prototype):
        return prototype.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
    if is_cupy(prototype):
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
            made = namespace.empty(shape, dtype=theirs, device=prototype.device)
            if _is_immutable(made):
                _unwritten[id(made)] = made
            return made
    device = view(prototype, "the prototype").device
    if device is None:
        return np.empty(shape, dtype.numpy)
    return dlpack.DeviceArray(get_device(device), shape, dtype)
