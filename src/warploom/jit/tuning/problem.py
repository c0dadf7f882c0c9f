"""A private copy of one call, and code for it, as plain values that can travel between processes.

Code travels as IR text, so no worker imports the user's Python.
"""

from __future__ import annotations

import ctypes
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from warploom import passes, runtime
from warploom.ir import DType, Program, host, ops, to_text
from warploom.ir.arithmetic import Array, Number
from warploom.ir.dtypes import float16
from warploom.jit.arguments import Call
from warploom.jit.checking import tensors_read
from warploom.jit.compiler import Code, Variant
from warploom.jit.facts import VECTOR_BYTES
from warploom.measure.checker import POISON
from warploom.runtime import View
from warploom.targets import Target


class Built(NamedTuple):
    """A compiled schedule."""

    program: str
    binary: bytes
    names: tuple[str, ...]
    """The kernel in the binary for each launch."""

    @staticmethod
    def of(code: Code) -> Built:
        binary = code.build().image
        names = tuple(kernel.name for kernel in code.kernels(code.target).values())
        return Built(to_text(code.program), binary, names)


def build(text: str, target: Target) -> Built:
    """Compile IR whose schedule is chosen. A later call finds the result in the disk cache."""
    return Built.of(Code(text, passes.Context(target)))


class Placed(NamedTuple):
    """A tensor in one of a problem's buffers."""

    name: str
    buffer: int
    view: View
    """Its address counts from the buffer's start."""
    written: bool

    def within(self, memory: Array) -> Array:
        return self.view._replace(address=memory.ctypes.data + self.view.address).numpy()


@dataclass(frozen=True, eq=False)
class Problem:
    """The buffers keep the tensors' strides, alignment and overlaps."""

    device_name: str
    device_index: int
    buffers: list[Array]
    tensors: list[Placed]
    host_values: list[host.Strided | Number]
    floats: list[float]
    roundings: set[DType]
    """The float types that the kernel converts to on its way."""
    baseline: Built
    """The kernel's own schedule, with which all others are compared."""
    token: str = field(default_factory=lambda: os.urandom(16).hex())


def copy_call(call: Call, variant: Variant, baseline: Built, device_name: str) -> Problem:
    """Only reads the caller's arrays."""
    groups: defaultdict[object, list[str]] = defaultdict(list)
    for name, kind in variant.types.items():
        groups[kind.overlap or name].append(name)
    program, buffers, placed = variant.traced.program, [], {}
    read = tensors_read(program)
    for number, names in enumerate(groups.values()):
        start, memory = _copy([call.views[name] for name in names], call)
        if read.isdisjoint(names):
            memory.fill(POISON)  # Or code that skips an element might find it right already.
        buffers.append(memory)
        for name in names:
            view = call.views[name]
            view = View(view.address - start, view.shape, view.strides, view.dtype, None)
            placed[name] = Placed(name, number, view, name in variant.outputs)
    return Problem(
        device_name,
        call.device or 0,
        buffers,
        [placed[name] for name in call.views],
        call.host_values,
        call.floats,
        _roundings(program),
        baseline,
    )


def _copy(views: Sequence[View], call: Call) -> tuple[int, Array]:
    """The memory that some views lie in, and the aligned address at which it starts."""
    low = min(view.address + view.reach[0] for view in views)
    high = max(view.address + view.reach[1] for view in views)
    lead = low % VECTOR_BYTES
    memory = np.zeros(lead + high - low, np.uint8)
    if call.device is None:
        ctypes.memmove(memory.ctypes.data + lead, low, high - low)
    elif high > low:
        device = runtime.get_device(call.device)
        with device.current():
            for stream in {call.stream, *(view.stream or 0 for view in views)}:
                device.synchronize(stream)
            device.download(memory.ctypes.data + lead, low, high - low)
    return low - lead, memory


def _roundings(program: Program) -> set[DType]:
    casts = [op for op in program.body.find(ops.Apply) if op.function == "cast"]
    # What short sums of fp8 lose depends on the schedule, and is about as much as these do.
    dots = (dot for dot in program.body.find(ops.Dot) if dot.a.dtype.is_narrow)
    short = {dot.a.dtype if dot.precision == "fast" else float16 for dot in dots}
    return short | {op.result.dtype for op in casts if op.result.dtype.is_float}
