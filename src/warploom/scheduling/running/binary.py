"""A user's `.so`, through the original examiner's binary interface."""

from __future__ import annotations

import ctypes
import json
import os
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_uint32, c_uint64, c_void_p

import numpy as np

from warploom.errors import ArgumentError, KernelError
from warploom.scheduling.config import NO_PRIORITY, Benchmark
from warploom.scheduling.custom import KernelTimes
from warploom.scheduling.running.classes import raw_kernel
from warploom.scheduling.running.gpu import Gpu
from warploom.scheduling.running.native import Step
from warploom.scheduling.running.workload import Phases, RawIteration, Workload

_SLOTS = "initialize", "copy_in", "execute", "copy_out", "cleanup", "get_name"
_REQUIRED_SLOTS = "initialize", "copy_out", "get_name"


class _Functions(ctypes.Structure):
    _fields_ = tuple((slot, c_void_p) for slot in _SLOTS)


class _InitializationParameters(ctypes.Structure):
    _fields_ = (
        ("block_dim", c_int * 3),
        ("grid_dim", c_int * 3),
        ("data_size", c_uint64),
        ("additional_info", c_char_p),
        ("cuda_device", c_int),
        ("stream_priority", c_int),
        ("sm_mask", c_uint64),
    )


class _KernelTimes(ctypes.Structure):
    _fields_ = (
        ("kernel_name", c_char_p),
        ("thread_count", c_int),
        ("block_count", c_int),
        ("shared_memory", c_int),
        ("cuda_launch_times", c_double * 3),
        ("block_times", POINTER(c_uint64)),
        ("block_smids", POINTER(c_uint32)),
    )


class _TimingInformation(ctypes.Structure):
    _fields_ = (
        ("kernel_count", c_int),
        ("kernel_info", POINTER(_KernelTimes)),
        ("resulting_data_size", c_uint64),
        ("resulting_data", c_void_p),
    )


class BinaryWorkload(Workload):
    """The plugin makes its own streams. A mask reaches them only through the current context."""

    def __init__(self, gpu: Gpu, benchmark: Benchmark) -> None:
        self._benchmark, self._timing = benchmark, _TimingInformation()
        functions = _register(benchmark.filename)
        self.name = _text(CFUNCTYPE(c_char_p)(functions.get_name)())
        if benchmark.mask:
            gpu.enter_context(gpu.confine(benchmark.mask).current())
        self._parameters = _parameters(benchmark, gpu.device.index)
        initialize = CFUNCTYPE(c_void_p, c_void_p)(functions.initialize)
        if not (state := initialize(ctypes.addressof(self._parameters))):
            raise KernelError("the plugin's initialize failed")
        self.data_size = self._parameters.data_size
        if functions.cleanup:
            gpu.callback(CFUNCTYPE(None, c_void_p)(functions.cleanup), state)

        def phase(slot: str) -> list[Step]:
            error = KernelError(f"the plugin's {slot} failed")
            arguments, function = (state, ctypes.addressof(self._timing)), getattr(functions, slot)
            return [Step(function, arguments, lambda _: error, truthy=True)] if function else []

        self._phases = Phases(*map(phase, ("copy_in", "execute", "copy_out")))

    def iterate(self, release: int) -> RawIteration:
        timing = self._timing
        timing.kernel_count = 0
        boundaries, _ = self._phases.run(release)
        if timing.kernel_count < 0 or (timing.kernel_count and not timing.kernel_info):
            raise KernelError(f"the plugin reports {timing.kernel_count} kernels, but gives none")
        times = map(self._kernel_times, timing.kernel_info[: timing.kernel_count])
        return RawIteration(boundaries, [raw_kernel(x, self._benchmark.mask) for x in times])

    def _kernel_times(self, info: _KernelTimes) -> KernelTimes:
        blocks = info.block_count
        if blocks < 0 or (blocks and not (info.block_times and info.block_smids)):
            raise KernelError(f"the plugin reports {blocks} blocks, but not their times and SMs")
        return KernelTimes(
            _text(info.kernel_name) or self._benchmark.label or self.name,
            info.thread_count,
            np.ctypeslib.as_array(info.block_times, (2 * blocks,)) if blocks else [],
            np.ctypeslib.as_array(info.block_smids, (blocks,)) if blocks else [],
            info.shared_memory,
            list(info.cuda_launch_times),
        )


def _register(filename: str) -> _Functions:
    # Given a bare name, the loader would not look in the working directory.
    path = os.path.abspath(filename) if os.path.exists(filename) else filename  # noqa: PTH100, PTH110
    try:
        register = ctypes.CDLL(path, os.RTLD_NOW).RegisterFunctions
    except (OSError, AttributeError) as error:
        raise ArgumentError(f"cannot load the plugin: {error}") from None
    functions = _Functions()
    if not register(ctypes.byref(functions)):
        raise KernelError("the plugin's RegisterFunctions failed")
    if missing := [slot for slot in _REQUIRED_SLOTS if not getattr(functions, slot)]:
        raise KernelError(f"the plugin registers no {' and no '.join(missing)}")
    return functions


def _parameters(benchmark: Benchmark, device: int) -> _InitializationParameters:
    info = None
    if "additional_info" in benchmark.node:
        value = _whole_numbers(benchmark.node.get("additional_info").value)
        text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        info = text.encode(errors="replace")
    return _InitializationParameters(
        benchmark.block,
        benchmark.grid,
        benchmark.data_size,
        info,
        device,
        NO_PRIORITY if benchmark.priority is None else benchmark.priority,
        benchmark.mask.disabled % 2**64 if benchmark.mask else 0,
    )


def _whole_numbers(value: object) -> object:
    """Plugins read counts as integers, so `1e9` must reach them as `1000000000`."""
    match value:
        case float() if value.is_integer() and abs(value) < 2**63:
            return int(value)
        case list():
            return [_whole_numbers(item) for item in value]
        case dict():
            return {key: _whole_numbers(item) for key, item in value.items()}
    return value


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")
