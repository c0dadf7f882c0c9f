"""Calls in which every block records where and when it ran."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom import codegen
from warploom.errors import ArgumentError, DeviceError, LimitError
from warploom.ir import Program, Tensor, Value, host, ops
from warploom.ir.rewrite import clone_program, parameters
from warploom.jit.arguments import Call
from warploom.jit.compiler import Code
from warploom.passes.grid.trace_blocks import COLUMNS, END, MULTIPROCESSOR, START, trace_blocks
from warploom.runtime.device import BlockShape, Device
from warploom.runtime.plan import Plan
from warploom.targets import limits
from warploom.trace import Iteration, KernelRun, Trace
from warploom.trace.records import Detail

MOST_BLOCKS = 1 << 22


class Instrumented:
    """A copy of some code with the pass `trace-blocks` run on it, and its binary."""

    def __init__(self, code: Code) -> None:
        if code.target.vendor != "nvidia":
            raise ArgumentError(f"only NVIDIA's GPUs can be traced, and not {code.target.name}")
        self.target, self.program = code.target, self._program_of(code)
        trace_blocks(self.program, code.context)
        self.binary = self._build(code)
        self.kernels = dict(
            zip(self.program.body.find(ops.Launch), self.binary.kernels, strict=True)
        )

    def _program_of(self, code: Code) -> Program:
        return clone_program(code.program)

    def _build(self, code: Code) -> codegen.Binary:
        return codegen.build(self.program, self.target, code.via)


class TracedLaunch(NamedTuple):
    """One launch of a call, and its rows of the records."""

    kernel: codegen.Resources
    rows: slice
    resident: int


class Tracer:
    """The instrumented launches of one call. It takes the records' address after the tensors'."""

    def __init__(self, device: Device, code: Instrumented, call: Call) -> None:
        if not device.runs(code.target):
            hint = f"compile it for {device.target.name}"
            raise DeviceError(f"code for {code.target.name} does not run on {device}", hint=hint)
        self._device, self._name, self.call = device, code.program.name, call
        self.launches: list[TracedLaunch] = []
        self.rows = 0
        added = code.program.body.arguments[len(call.host_values) :]
        blanks = [host.Strided((0,), (1,)) if isinstance(x.type, Tensor) else 0 for x in added]
        self.work = host.run(code.program, [*call.host_values, *blanks])
        with device.current():
            launches = [self._give_rows(code, each) for each in self.work.launches]
        if self.rows > MOST_BLOCKS:
            message = f"the call has {self.rows:,} blocks, but a trace holds {MOST_BLOCKS:,}"
            raise LimitError(message, code.program.location, "trace a smaller problem")
        self.work.launches = self._finish(launches)
        self.plan = self._plan(code, self.work)

    def _finish(self, launches: list[host.Launch]) -> list[host.Launch]:
        """The launches with any parameters that depend on the blocks of them all."""
        return launches

    def _plan(self, code: Instrumented, work: host.Work) -> Plan:
        names = {op: kernel.name for op, kernel in code.kernels.items()}
        tensors = sum(isinstance(x.type, Tensor) for x in code.program.body.arguments)
        return Plan(self._device, work, code.binary.image, names, tensors)

    def _give_rows(self, code: Instrumented, launch: host.Launch) -> host.Launch:
        device, kernel = self._device, code.kernels[launch.op]
        limits.check_block(launch.op, device.target, kernel.registers)
        function = device.load(code.binary.image, kernel.name, kernel.shared_bytes)
        shape = BlockShape(kernel.threads, kernel.shared_bytes, kernel.cluster)
        resident = device.resident_blocks(function, shape)
        first = self.rows
        self.rows += limits.blocks_to_start(launch.op, device.target, launch.grid, resident)
        self.launches.append(TracedLaunch(kernel, slice(first, self.rows), resident))
        return with_scalars(launch, {code.program.body.arguments[-1]: first})

    @contextmanager
    def records(self) -> Iterator[tuple[int, Callable[[], NDArray[np.int64]]]]:
        """Zeroed records on the GPU: their address, and a function that fetches them."""
        device, table = self._device, np.zeros((self.rows, COLUMNS), np.int64)

        def fetch() -> NDArray[np.int64]:
            device.download(table.ctypes.data, address, table.nbytes)
            return table

        with device.current():
            address = device.allocate(table.nbytes)
            try:
                device.upload(address, table.ctypes.data, table.nbytes)
                device.synchronize(0)
                yield address, fetch
            finally:
                device.free(address)

    def run(self, addresses: list[int]) -> Trace:
        """Launch once, after all that the arrays' streams hold, and wait for it."""
        call = self.call
        with self.records() as (address, fetch):
            self._wait_for_arrays()
            self.plan.launch([*addresses, address], call.floats, call.stream)
            self._device.synchronize(call.stream)
            return self._trace(fetch(), [None] * len(self.launches))

    def _wait_for_arrays(self) -> None:
        for stream in {view.stream for view in self.call.views.values()}:
            self._device.synchronize(stream or 0)

    def _trace(self, table: NDArray[np.int64], details: Sequence[Detail | None]) -> Trace:
        """The origin is the first block's start. No host clock is read: launches take no time."""
        device, origin = self._device, table[:, START].min() if len(table) else 0
        kernels = []
        for (kernel, rows, resident), detail in zip(self.launches, details, strict=True):
            starts, ends = ((table[rows, column] - origin) / 1e9 for column in (START, END))
            times = float(starts.min()), float(starts.min()), float(ends.max())
            shape = kernel.name, kernel.threads, kernel.shared_bytes
            blocks = starts, ends, table[rows, MULTIPROCESSOR]
            kernels.append(KernelRun(*shape, times, *blocks, resident=resident, detail=detail))
        end = max((kernel.launch_times[2] for kernel in kernels), default=0.0)
        return Trace(
            scenario=self._name,
            benchmark=self._name,
            multiprocessors=device.target.multiprocessors,
            iterations=(Iteration((0.0, 0.0), (0.0, end), (end, end), tuple(kernels)),),
            process=os.getpid(),
            device=device.name,
            threads_per_multiprocessor=device.target.threads_per_multiprocessor,
            start_time=0.0,
        )


def with_scalars(launch: host.Launch, numbers: Mapping[Value, int]) -> host.Launch:
    """A launch with its own numbers for some of the program's parameters."""
    pairs = zip(parameters(launch.op), launch.parameters, strict=True)
    given = (host.Scalar(x.dtype, numbers[x]) if x in numbers else old for x, old in pairs)
    return launch._replace(parameters=tuple(given))
