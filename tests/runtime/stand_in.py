"""Python's side of `stand_in.c`, and stand-ins for the frameworks whose arrays live on a GPU."""

import ctypes
import shutil
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

STREAM = 0x7E00_0000_0010
"""A stream that does not survive being cut to 32 bits."""
GREEN, OTHER = 0x10, 0x20
"""Two more contexts of the first GPU, as `launch_context` names them. Its primary one is 0."""
OTHER_STREAM = 0x7E00_0000_0020

_ON_CALL = ctypes.CFUNCTYPE(None, c_char_p)
_ON_LAUNCH = ctypes.CFUNCTYPE(
    c_int, c_char_p, c_uint, c_uint, c_uint, c_void_p, c_int, POINTER(c_void_p)
)


def headers() -> Path:
    """The directory of cuda.h. It skips the test without that or a C compiler."""
    roots = [*(Path(entry) / "nvidia/cu13" for entry in sys.path), Path("/usr/local/cuda")]
    header = next((root / "include" for root in roots if (root / "include/cuda.h").exists()), None)
    if not (header and shutil.which("cc")):
        pytest.skip("the stand-in driver needs a C compiler and cuda.h")
    return header


def build(directory: Path, *options: str) -> Path:
    source, library = Path(__file__).with_suffix(".c"), directory / "stand_in.so"
    flags = ["-shared", "-fPIC", "-std=gnu11", "-Wall", "-Werror", f"-I{headers()}"]
    subprocess.run(["cc", *flags, *options, source, "-o", library], check=True, timeout=120)
    return library


class Map(ctypes.Structure):
    """What the stand-in puts in a tensor map."""

    _fields_ = (
        ("address", c_uint64),
        ("sizes", c_uint64 * 5),
        ("strides", c_uint64 * 4),
        ("box", c_uint32 * 5),
        ("rank", c_uint32),
        ("width", c_uint32),
        ("swizzle", c_uint32),
        ("type", c_uint32),
    )


class Launch(NamedTuple):
    name: str
    grid: int
    threads: int
    shared_bytes: int
    stream: int
    device: int
    parameters: list


class Driver:
    """One loaded copy of the stand-in.

    `expect` lists the ctypes of the parameters to read at a launch, and `kernel` is what it does.
    """

    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))
        self.log: list[str] = []
        self.launches: list[Launch] = []
        self.expect: list = []
        self.kernel: Callable[..., int | None] = lambda *parameters: None
        self._hooks = {"on_call": _ON_CALL(self._called), "on_launch": _ON_LAUNCH(self._launched)}
        for name, hook in self._hooks.items():
            c_void_p.in_dll(self.library, name).value = ctypes.cast(hook, c_void_p).value

    def __getitem__(self, name: str) -> int:
        return c_int.in_dll(self.library, name).value

    def __setitem__(self, name: str, value: int) -> None:
        c_int.in_dll(self.library, name).value = value

    def on_launch(self, hook: Callable[..., int]) -> None:
        """Give launches to a function with the parameters of `_launched`, in its place."""
        self._hooks["on_launch"] = pointer = _ON_LAUNCH(hook)
        c_void_p.in_dll(self.library, "on_launch").value = ctypes.cast(pointer, c_void_p).value

    def close(self) -> None:
        for name in self._hooks:
            c_void_p.in_dll(self.library, name).value = None

    @contextmanager
    def current(self, context: int) -> Iterator[None]:
        assert self.library.cuCtxPushCurrent_v2(c_void_p(0x7C00_0000_0000 + context)) == 0
        yield
        assert self.library.cuCtxPopCurrent_v2(ctypes.byref(popped := c_void_p())) == 0
        assert popped.value & 0xFF == context

    @property
    def last_ptx(self) -> str:
        return (c_char_p.in_dll(self.library, "last_ptx").value or b"").decode()

    def pass_time(self, milliseconds: float) -> None:
        ctypes.c_double.in_dll(self.library, "clock_ms").value += milliseconds

    def _called(self, line: bytes) -> None:
        self.log.append(line.decode())

    def _launched(self, name, grid, threads, shared_bytes, stream, device, places) -> int:
        copies = [
            kind.from_buffer_copy(ctypes.string_at(places[number], ctypes.sizeof(kind)))
            for number, kind in enumerate(self.expect)
        ]
        values = [getattr(copy, "value", copy) for copy in copies]
        launch = Launch(name.decode(), grid, threads, shared_bytes, stream or 0, device, values)
        self.launches.append(launch)
        self.log.append(f"launch on {launch.stream}")
        return self.kernel(*values) or 0


def aligned(shape, dtype=np.float32) -> np.ndarray:
    """Zeros on a 256-byte boundary."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 256, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:size].view(dtype).reshape(shape)


class Place(NamedTuple):
    type: str
    index: int


class TorchTensor:
    """As much of a CUDA `torch.Tensor` as Warploom uses, over a NumPy array."""

    __torch_dispatch__, layout, is_nested, requires_grad = None, "strided", False, False

    def __init__(self, array: np.ndarray, device: int = 0) -> None:
        self.array, self.shape = array, array.shape
        self.dtype, self.device = f"torch.{array.dtype}", Place("cuda", device)

    def data_ptr(self) -> int:
        return self.array.ctypes.data

    def stride(self) -> tuple[int, ...]:
        return tuple(stride // self.array.itemsize for stride in self.array.strides)

    def is_neg(self) -> bool:
        return False

    def is_contiguous(self) -> bool:
        return self.array.flags.c_contiguous

    def reshape(self, shape) -> "TorchTensor":
        return TorchTensor(self.array.reshape(shape), self.device.index)

    def new_empty(self, shape, dtype) -> "TorchTensor":
        return TorchTensor(aligned(shape, dtype), self.device.index)


class CupyArray:
    """As much of a `cupy.ndarray` as Warploom uses, over a NumPy array."""

    def __init__(self, array: np.ndarray, device: int = 0) -> None:
        self.array, self.shape, self.strides = array, array.shape, array.strides
        self.dtype = array.dtype
        self.data = SimpleNamespace(ptr=array.ctypes.data, device_id=device)


def install_frameworks(monkeypatch: pytest.MonkeyPatch) -> SimpleNamespace:
    """Put the two stand-ins in `sys.modules`. The result holds their current streams.

    It also lists what their allocators gave: the framework, the GPU and a weak reference to it.
    """
    streams = SimpleNamespace(torch=0, cupy=0, allocated=[], cupy_device=None)

    def allocate(framework, device, size):
        tensor = TorchTensor(aligned(size, np.uint8), device)
        tensor.ptr = tensor.data_ptr()
        streams.allocated.append((framework, device, weakref.ref(tensor)))
        return tensor

    def cupy_device(index):
        streams.cupy_device = index
        return nullcontext()

    core = SimpleNamespace(
        _cuda_getCurrentRawStream=lambda device: streams.torch,
        _functorch=SimpleNamespace(is_functorch_wrapped_tensor=lambda tensor: False),
        _get_dispatch_mode=lambda key: None,
        _TorchDispatchModeKey=SimpleNamespace(FAKE=0),
        _increment_version=lambda tensors: None,
        _is_tracing=bool,
        _are_functorch_transforms_active=bool,
        _len_torch_dispatch_stack=int,
        _len_torch_function_stack=int,
        is_grad_enabled=bool,
    )
    torch = SimpleNamespace(
        Tensor=TorchTensor,
        float16=np.float16,
        float32=np.float32,
        cuda=SimpleNamespace(is_initialized=lambda: True),
        uint8=np.uint8,
        strided="strided",
        device=Place,
        empty=lambda size, dtype, device: allocate("torch", device.index, size),
        no_grad=nullcontext,
        is_grad_enabled=bool,
        autograd=SimpleNamespace(forward_ad=SimpleNamespace(_current_level=-1)),
        _C=core,
    )
    cuda = SimpleNamespace(
        get_current_stream=lambda device: SimpleNamespace(ptr=streams.cupy),
        Device=cupy_device,
        alloc=lambda size: allocate("cupy", streams.cupy_device, size),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=CupyArray, cuda=cuda))
    return streams


class Producer:
    """Hides everything of an array but DLPack, and notes the streams that it is told."""

    def __init__(self, array) -> None:
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        self.streams.append(options.get("stream"))
        return self.array.__dlpack__(**options)
