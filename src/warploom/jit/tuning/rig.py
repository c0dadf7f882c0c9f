"""A problem's data on a GPU, and the two things done with code there: one run, and timing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from warploom import runtime
from warploom.errors import RunError
from warploom.ir import host, ops
from warploom.ir.arithmetic import Array
from warploom.ir.parser import parse
from warploom.jit.tuning import graphs
from warploom.jit.tuning.problem import Built, Problem
from warploom.runtime import Timing
from warploom.runtime.plan import Plan
from warploom.targets import Target

ROTATION_BYTES = 256 << 20
"""Timing walks copies of the data that come to twice the largest L2."""
MOST_SETS = 128
SHORTEST_REPLAY = 500e-6
"""Seconds. A graph repeats its walk until the cost of launching it hardly counts."""


class Rig:
    """It never frees the GPU's memory, and so belongs in a process that ends with the search."""

    @staticmethod
    def identify(index: int) -> tuple[str, Target]:
        """A GPU's name and chip."""
        device = runtime.get_device(index)
        return device.name, device.target

    def __init__(self, problem: Problem) -> None:
        self._problem, self._device = problem, runtime.get_device(problem.device_index)
        self._written = {tensor.buffer for tensor in problem.tensors if tensor.written}
        size = sum(buffer.size for buffer in problem.buffers)
        wanted = min(max(math.ceil(ROTATION_BYTES / max(size, 1)), 2), MOST_SETS)
        count = wanted if 4 * size < self._device.memory_bytes else 1
        self._plans: dict[Built, Plan] = {}
        self._replays: dict[Built, Callable[[], None]] = {}
        with self._device.current():
            self._sets = [[self._uploaded(data) for data in problem.buffers] for _ in range(count)]
            self._stream = graphs.new_stream(self._device)
            self._rehearse()
        self._calls = count
        walk = self.time([problem.baseline], repeats=3)[0].median * count
        self._calls = count * math.ceil(SHORTEST_REPLAY / max(walk, count * 1e-6))
        self._replays.clear()

    def run(self, built: Built) -> dict[int, Array]:
        """The buffers that are written, after one call on the problem's own contents."""
        device, bases, buffers = self._device, self._sets[0], self._problem.buffers
        results = {number: np.empty_like(buffers[number]) for number in self._written}
        with device.current():
            for number in results:
                device.upload(bases[number], buffers[number].ctypes.data, buffers[number].size)
            self._launch(built, 0)
            device.synchronize(self._stream)
            for number, result in results.items():
                device.download(result.ctypes.data, bases[number], result.size)
        return results

    def time(self, builts: Sequence[Built], repeats: int) -> list[Timing]:
        """Seconds a call for each, measured in turns."""
        with self._device.current():
            runs = {str(number): self._replay(built) for number, built in enumerate(builts)}
        timings = runtime.time_interleaved(runs, self._stream, repeats=repeats, device=self._device)
        return [Timing(*(time / self._calls for time in timing)) for timing in timings.values()]

    def _rehearse(self) -> None:
        """Let an assert or a queue say why it fails, since in a graph it can only trap."""
        self._launch(self._problem.baseline, 0)
        try:
            self._launch(self._problem.baseline, 0)
        except RunError as error:
            hint = "timing calls the kernel again on its own results, so it must accept those"
            raise RunError(error.message, error.location, hint) from None

    def _uploaded(self, data: Array) -> int:
        base = self._device.allocate(data.size)
        self._device.upload(base, data.ctypes.data, data.size)
        return base

    def _plan(self, built: Built) -> Plan:
        if built not in self._plans:
            program, problem = parse(built.program, "a candidate"), self._problem
            names = dict(zip(program.body.find(ops.Launch), built.names, strict=True))
            work = host.run(program, problem.host_values)
            self._plans[built] = Plan(self._device, work, built.binary, names, len(problem.tensors))
        return self._plans[built]

    def _launch(self, built: Built, step: int) -> None:
        bases = self._sets[step % len(self._sets)]
        addresses = [bases[tensor.buffer] + tensor.view.address for tensor in self._problem.tensors]
        self._plan(built).launch(addresses, self._problem.floats, self._stream)

    def _walk(self, built: Built) -> None:
        for step in range(self._calls):
            self._launch(built, step)

    def _replay(self, built: Built) -> Callable[[], None]:
        if built not in self._replays:
            self._plan(built)  # It loads the binary, outside the graph.
            walk = partial(self._walk, built)
            self._replays[built] = graphs.record(self._device, self._stream, walk)
        return self._replays[built]
