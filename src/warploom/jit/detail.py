"""Calls in which each role of each block records its loops and waits, and what that costs."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from warploom import codegen, passes
from warploom.ir import Program, host, ops
from warploom.jit.arguments import Call
from warploom.jit.compiler import Code
from warploom.jit.tracing import Instrumented, Tracer, with_scalars
from warploom.passes.grid.mark_spans import mark_spans
from warploom.passes.grid.record_spans import record_spans
from warploom.passes.grid.trace_blocks import END, START
from warploom.runtime import copies
from warploom.runtime.device import Device
from warploom.runtime.plan import Plan
from warploom.runtime.timer import time_interleaved
from warploom.runtime.writes import Writes
from warploom.targets.occupancy import occupancy
from warploom.trace import Trace, tracks

_TIMING_SECONDS = 0.3
_FEWEST_REPEATS, _MOST_REPEATS = 3, 41
_FILLED_BYTES = 2**27
"""The GPU fills so many before each timed call, which is queued by the time that it has."""


class Detailed(Instrumented):
    """Some code lowered again with `mark-spans` and `record-spans`, and then `trace-blocks`."""

    def _program_of(self, code: Code) -> Program:
        names = [step.name for step in passes.LOWER]
        last_on_tiles = names[names.index("lower-to-threads") - 1]
        program = code.lowered(lambda name, x: mark_spans(x) if name == last_on_tiles else None)
        self.plain, self.legends = code, record_spans(program)
        self.region = program.body.arguments[-len(tracks.Region._fields) :]
        return program

    def _build(self, code: Code) -> codegen.Binary:
        """Where recording takes so many registers that fewer blocks would fit, they are capped."""
        binary, capped = super()._build(code), False
        launches = self.program.body.find(ops.Launch)
        pairs = zip(code.build().kernels, binary.kernels, strict=True)
        for launch, kernels in zip(launches, pairs, strict=True):
            before, after = (
                occupancy(self.target, x.threads, x.registers, x.shared_bytes).blocks
                for x in kernels
            )
            if after < before:
                launch.resident, capped = before, True
        return super()._build(code) if capped else binary


class DetailTracer(Tracer):
    """Its launches take the addresses of the spans' records and the blocks' after the tensors'."""

    def __init__(self, device: Device, code: Detailed, call: Call, writes: Writes) -> None:
        self._code, self._writes = code, writes
        super().__init__(device, code, call)

    def _finish(self, launches: list[host.Launch]) -> list[host.Launch]:
        self._legends = [self._code.legends[launch.op] for launch in launches]
        blocks = [rows.stop - rows.start for _, rows, _ in self.launches]
        self._regions, self._size = tracks.lay_out(list(zip(self._legends, blocks, strict=True)))
        return [
            with_scalars(launch, dict(zip(self._code.region, region, strict=True)))
            for launch, region in zip(launches, self._regions, strict=True)
        ]

    def run(self, addresses: list[int]) -> Trace:
        device, call = self._device, self.call
        words = np.zeros(self._size or 1, np.uint64)
        with self.records() as (rows, fetch), copies.allocated(device, words.nbytes) as records:
            self._wait_for_arrays()
            overhead = None
            with suppress(copies.NoRoomError):
                overhead = self._overhead(addresses, [records, rows])
            # Only the blocks' ends depend on what was there, and each run's are later.
            device.fill(call.stream, records, words.nbytes)
            self.plan.launch([*addresses, records, rows], call.floats, call.stream)
            device.synchronize(call.stream)
            device.download(words.ctypes.data, records, words.nbytes)
            table = fetch()
        origin = int(table[:, START].min()) if len(table) else 0
        details = [
            tracks.read_detail(words, legend, region, table[rows][:, [START, END]], origin)
            for legend, region, (_, rows, _) in zip(
                self._legends, self._regions, self.launches, strict=True
            )
        ]
        return replace(self._trace(table, details), overhead=overhead)

    def _overhead(self, addresses: list[int], records: list[int]) -> float | None:
        """Time the call with and without recording. These runs write to copies, and say nothing."""
        device, call, code = self._device, self.call, self._code
        if not self.launches:
            return None
        names = {op: kernel.name for op, kernel in code.plain.kernels(device.target).items()}
        work = replace(host.run(code.plain.program, call.host_values), logs={})
        plain = Plan(device, work, code.plain.build().image, names, len(addresses))
        recording = self._plan(code, replace(self.work, logs={}))
        views = [x._replace(address=a) for x, a in zip(call.views.values(), addresses, strict=True)]
        with ExitStack() as stack:
            own, reset = stack.enter_context(copies.for_rehearsal(device, views, self._writes))
            filled = stack.enter_context(copies.allocated(device, _FILLED_BYTES))

            def prepare() -> None:
                device.synchronize(call.stream)
                reset()
                device.fill(call.stream, filled, _FILLED_BYTES)

            calls = {
                "plain": partial(plain.launch, own, call.floats, call.stream),
                "recording": partial(recording.launch, own + records, call.floats, call.stream),
            }
            time = partial(time_interleaved, calls, call.stream, device=device, before=prepare)
            began = perf_counter()
            time(warmups=0, repeats=1)
            affordable = int(_TIMING_SECONDS / (perf_counter() - began))
            times = time(warmups=0, repeats=min(max(affordable, _FEWEST_REPEATS), _MOST_REPEATS))
        without = times["plain"].median
        return times["recording"].median / without - 1 if without else None
