"""Timing a kernel on the GPU, with the very cubin that the listing shows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom import runtime
from warploom.errors import ArgumentError, DeviceError, LimitError
from warploom.ir import host
from warploom.ir.dtypes import DTYPES
from warploom.listing.resources import Resources
from warploom.pad import python_kernels
from warploom.pad.request import Assembly, Request
from warploom.runtime import copies, frameworks
from warploom.runtime.plan import Plan
from warploom.runtime.shaped import Size, shaped_launcher
from warploom.targets import TARGETS
from warploom.trace import Trace, describe
from warploom.trace.picture import picture_of
from warploom.trace.summary import summarise

FILLS = ("random", "zeros", "ones", "index")
MAX_BUFFER_BYTES = 2**30
REPEATS = 20

_SHOWN = 6
_MOST_DRAWN = 20_000
_ROWS = 8
_C_TYPES = {
    "double": "float64",
    "float[234]?": "float32",
    "(__)?(nv_)?bfloat162?": "bfloat16",
    "(__)?half2?": "float16",
    "bool|uint8_t|unsigned char": "uint8",
    "char|int8_t": "int8",
    "short|u?int16_t": "int16",
    "long|size_t|u?int64_t": "int64",
    "unsigned|uint32_t": "uint32",
    "int[234]?|int32_t": "int32",
}


class Argument(NamedTuple):
    name: str
    dtype: str
    value: str
    """A scalar's value, or how many elements a buffer has."""
    fill: str = ""
    """One of `FILLS` for a buffer, and nothing for a scalar."""


@dataclass(frozen=True)
class Launch:
    grid: Size
    block: Size
    shared_bytes: int = 0
    arguments: tuple[Argument, ...] = ()
    detail: bool = False
    """A Python kernel's trace also has the loops and waits within its blocks."""


@dataclass
class Outcome:
    device: str
    timing: runtime.Timing
    """Seconds."""
    outputs: dict[str, list[str]]
    """The first values of each buffer, after one launch."""
    trace: dict[str, Any] | None = None
    """For a Python kernel, where and when its blocks ran."""
    original: runtime.Timing | None = None
    """For edited SASS, the time of the code that it was before."""
    differences: dict[str, int] = field(default_factory=dict)
    """The buffers that the original leaves otherwise, each with how many elements differ."""


def describe_gpu() -> dict[str, str]:
    """The first GPU's name and target, or the reason that there is none."""
    try:
        device = runtime.get_device()
        return {"name": device.name, "target": device.target.name}
    except DeviceError as error:
        return {"reason": runtime.why_no_device() or error.message}


def suggest(name: str, declared: str, size: int) -> Argument:
    """A first guess at an argument, from its C++ type where that is known, and its size."""
    matches = (dtype for words, dtype in _C_TYPES.items() if re.search(rf"\b({words})\b", declared))
    dtype = next(matches, "")
    if "*" in declared or (size == 8 and not dtype):
        return Argument(name, dtype or "float32", str(2**20), "random")
    dtype = dtype or {1: "int8", 2: "int16"}.get(size, "int32")
    return Argument(name, dtype, "1.0" if "float" in dtype else "1" if size < 4 else "1024")


def run(request: Request, assembly: Assembly, symbol: str, launch: Launch) -> Outcome:
    """Edited SASS takes turns with its original, each on its own copy of the same inputs."""
    device = _device_for(assembly)
    python = request if request.language == "python" else request.origin
    cubins = {"own": assembly.cubin}
    if request.language == "sass" and request.cubin:
        cubins["original"] = request.cubin
    with ExitStack() as stack:
        ready = {
            name: stack.enter_context(
                _python_launch(device, cubin, python)
                if python
                else _form_launch(device, cubin, _kernel(assembly, symbol), launch)
            )
            for name, cubin in cubins.items()
        }
        results = {name: each.results(device, whole=len(ready) > 1) for name, each in ready.items()}
        starts = {name: each.start for name, each in ready.items()}
        timings = runtime.time_interleaved(starts, 0, repeats=REPEATS, device=device)
    heads = {name: _texts(array[:_SHOWN].tolist()) for name, array in results["own"].items()}
    outcome = Outcome(device.name, timings["own"], heads, original=timings.get("original"))
    for name, theirs in results.get("original", {}).items():
        bits = f"u{theirs.itemsize}"
        if count := np.count_nonzero(theirs.view(bits) != results["own"][name].view(bits)):
            outcome.differences[name] = int(count)
    if python is request:
        subject = python_kernels.compiled(request)
        with suppress(LimitError):
            arguments = deepcopy(subject.arguments)
            outcome.trace = _timeline(subject.built.trace(*arguments, detail=launch.detail))
    return outcome


class _Ready(NamedTuple):
    start: Callable[[], None]
    buffers: dict[str, tuple[int, Any, int]]
    """By name, the address, dtype and length of each array whose results count."""

    def results(self, device: runtime.Device, whole: bool) -> dict[str, NDArray[Any]]:
        """Launch once, and fetch the buffers or only their first elements."""
        self.start()
        device.synchronize(0)
        arrays = {}
        for name, (address, dtype, length) in self.buffers.items():
            array = arrays[name] = np.empty(length if whole else min(length, _SHOWN), dtype)
            device.download(array.ctypes.data, address, array.nbytes)
        return arrays


def _kernel(assembly: Assembly, symbol: str) -> Resources:
    kernels = [each for each in assembly.resources if each.is_kernel]
    if not kernels:
        raise ArgumentError("there is no kernel to run, only device functions")
    return next((each for each in kernels if each.symbol == symbol), kernels[0])


@contextmanager
def _form_launch(
    device: runtime.Device, cubin: bytes, kernel: Resources, launch: Launch
) -> Iterator[_Ready]:
    arguments, sizes = launch.arguments, kernel.parameter_sizes
    if len(arguments) != len(sizes):
        raise ArgumentError(f"the kernel takes {len(sizes)} arguments, not {len(arguments)}")
    random = np.random.default_rng(0)
    cells, arrays = [], {}
    for place, argument in enumerate(arguments):
        array = _make(argument, random)
        if argument.fill:
            arrays[place], array = array, np.zeros(1, np.uint64)
        if array.nbytes != sizes[place]:
            given = "a pointer" if argument.fill else argument.dtype
            raise ArgumentError(
                f"{argument.name} takes {sizes[place]} bytes, so it cannot be {given}"
            )
        cells.append(array)
    views, _ = frameworks.views({str(place): array for place, array in arrays.items()})
    with copies.on_device(device, views, ()) as addresses:
        buffers = {}
        for (place, array), address in zip(arrays.items(), addresses, strict=True):
            cells[place][0] = address
            buffers[arguments[place].name] = address, array.dtype, array.size
        function = device.load(cubin, kernel.symbol, launch.shared_bytes)
        shape = launch.grid, launch.block, launch.shared_bytes
        places = [cell.ctypes.data for cell in cells]
        yield _Ready(shaped_launcher(device, function, *shape, places), buffers)


@contextmanager
def _python_launch(device: runtime.Device, cubin: bytes, request: Request) -> Iterator[_Ready]:
    """The arguments are those that the kernel's `inputs` function makes."""
    subject = python_kernels.compiled(request)
    subject.make_ready()
    variant, call = subject.kernel.trace(*subject.arguments)
    if call.device is not None:
        raise ArgumentError("the pad runs a kernel on NumPy arrays, which it copies to the GPU")
    code = variant.code(call, subject.kernel.schedule, subject.built.target)
    names = {op: kernel.name for op, kernel in code.kernels(device.target).items()}
    work = host.run(code.program, call.host_values, code.launches)
    plan = Plan(device, work, cubin, names, len(call.views))
    with copies.on_device(device, list(call.views.values()), ()) as addresses:
        buffers = {
            name: (address, view.dtype.numpy, view.reach[1] // view.dtype.bytes)
            for address, (name, view) in zip(addresses, call.views.items(), strict=True)
            if name in subject.built.outputs and address
        }
        yield _Ready(lambda: plan.launch(addresses, call.floats, 0), buffers)


def _timeline(trace: Trace) -> dict[str, Any]:
    """The summaries count every block, but only `_MOST_DRAWN` of each launch are drawn."""
    blocks = []
    for kernel in trace.kernels:
        table = np.column_stack([kernel.sms, kernel.starts * 1e9, kernel.ends * 1e9])
        blocks += table[:: kernel.blocks // _MOST_DRAWN + 1].astype(np.int64).tolist()
    launches = [summary._asdict() for summary in summarise(trace)]
    found = {"launches": launches, "multiprocessors": trace.multiprocessors, "blocks": blocks}
    recorded = sorted({x for run in trace.kernels if run.detail for x in run.detail.blocks})
    return found | {"detail": _detail(trace, recorded) if recorded else None}


def _detail(trace: Trace, recorded: list[int]) -> dict[str, Any]:
    """The summary counts every recorded block, but only a few, evenly spaced, are drawn."""
    rows, activities, boxes, _ = picture_of(trace.kernels, recorded[:: len(recorded) // _ROWS + 1])
    boxes = boxes[np.argsort(boxes["start"] - boxes["end"])[:_MOST_DRAWN]]
    boxes["start"], boxes["end"] = (np.rint(boxes[edge] * 1e9) for edge in ("start", "end"))
    return {
        "summary": describe(trace),
        "rows": [", ".join(row) for row in rows],
        "activities": activities,
        "boxes": boxes[["row", "activity", "start", "end", "bottom", "height"]].tolist(),
    }


def _device_for(assembly: Assembly) -> runtime.Device:
    device, target = runtime.get_device(), TARGETS.get(assembly.target)
    if target and not device.runs(target):
        hint = f"choose the target {device.target.name}"
        raise DeviceError(f"code for {target.name} does not run on {device}", hint=hint)
    return device


def _texts(numbers: Sequence[float]) -> list[str]:
    return [
        str(number) if isinstance(number, int) else f"{float(number):.5g}" for number in numbers
    ]


def _make(argument: Argument, random: np.random.Generator) -> NDArray[Any]:
    name, dtype_name, value, fill = argument
    if dtype_name not in DTYPES or (fill and fill not in FILLS):
        raise ArgumentError(f"{name} cannot be {fill[:20]} {dtype_name[:20]}")
    dtype, is_float = DTYPES[dtype_name].numpy, "float" in dtype_name
    try:
        if not fill:
            return np.array([float(value) if is_float else int(value, 0)], dtype)
        count = int(value, 0)
    except (ValueError, OverflowError):
        wanted = "a count of elements" if fill else f"a value of {dtype_name}"
        raise ArgumentError(f"{name} needs {wanted}, not {value[:40]!r}") from None
    if not 0 < count <= (most := MAX_BUFFER_BYTES // np.dtype(dtype).itemsize):
        raise ArgumentError(f"{name} may have from 1 to {most:,} elements, not {count:,}")
    if fill == "index":
        return np.arange(count, dtype=np.int32).astype(dtype)
    if fill == "random":
        return (random.random(count, np.float32) * (1 if is_float else 100)).astype(dtype)
    return np.full(count, fill == "ones", dtype)
