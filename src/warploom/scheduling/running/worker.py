"""One benchmark's thread: it initialises the workload, then iterates as it is conducted."""

from __future__ import annotations

import ctypes
import os
import threading
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection

from warploom.errors import DeviceError, WarploomError
from warploom.runtime.streams import MPS_ENABLED
from warploom.scheduling.custom import KernelCall
from warploom.scheduling.running import native
from warploom.scheduling.running.binary import BinaryWorkload
from warploom.scheduling.running.classes import ClassWorkload
from warploom.scheduling.running.clock import Aligner
from warploom.scheduling.running.conductor import Conductor
from warploom.scheduling.running.gpu import Gpu
from warploom.scheduling.running.messages import (
    Began,
    Failed,
    Go,
    Job,
    Measured,
    Note,
    Released,
    Signal,
)
from warploom.scheduling.running.routines import RoutineWorkload
from warploom.scheduling.running.traced import KernelWorkload
from warploom.scheduling.running.workload import Phases, RawIteration, RawKernel, Workload
from warploom.scheduling.stock import is_binary, stock_routine
from warploom.trace import Trace

WARM_UP_ITERATIONS = 4
_HANDOVER_NANOSECONDS = 20_000_000
"""Until this long before its release, a worker listens for a stop. Then the native loop waits."""


def work(connection: Connection) -> None:
    """Do the job that the connection brings. If the conductor goes away, so does the worker."""
    with connection, suppress(EOFError, ConnectionError):
        job: Job = connection.recv()
        try:
            if job.core is not None:
                os.sched_setaffinity(0, {job.core})
            with Gpu(job.scenario.device) as gpu:
                _Worker(connection, job, gpu).run()
            connection.send(Signal.DONE)
        except Exception as error:
            connection.send(Failed(_as_ours(error)))


def _as_ours(error: Exception) -> WarploomError:
    if isinstance(error, WarploomError):
        return error
    return WarploomError(f"{type(error).__name__}: {error}".removesuffix(": "))


class _Worker:
    def __init__(self, connection: Connection, job: Job, gpu: Gpu) -> None:
        self.connection, self.job, self.gpu = connection, job, gpu
        self.benchmark, self.place = job.benchmark, job.benchmark.node.path
        self.current_core = ctypes.CDLL(None).sched_getcpu
        self.stopped = self.warming = False
        self.aligner = Aligner(gpu) if job.aligns else None
        gpu.polls = len(job.scenario.benchmarks) > len(job.setting.cores)

    def run(self) -> None:
        try:
            workload = self.open_workload()
            self.connection.send(Began(self.place, self.header(workload)))
            self.warming = True
            for _ in range(WARM_UP_ITERATIONS if self.job.scenario.warm_up else 0):
                if not self.told_to_stop():
                    workload.iterate(0)
            self.warming = False
            if (start := self.meet()) is not None:
                self.connection.send(Released(self.place, start))
                self.iterate(workload, start + round(self.benchmark.release_time * 1e9))
            self.connection.send(Signal.DONE)
        except (EOFError, ConnectionError):
            raise
        except Exception as error:
            # Cleaning up waits for the others' kernels, so the news must go out first.
            self.connection.send(Failed(_as_ours(error)))
        while self.receive() is not Signal.LEAVE:
            pass

    def iterate(self, workload: Workload, release: int) -> None:
        benchmark = self.benchmark
        deadline = release + round(benchmark.max_time * 1e9)
        self.told_to_stop(until=release - _HANDOVER_NANOSECONDS)
        for _ in range(benchmark.max_iterations) if benchmark.max_iterations else count():
            if self.told_to_stop() or (benchmark.max_time and native.now() >= deadline):
                return
            if self.job.scenario.sync_every_iteration:
                if self.told_to_stop(until=release) or (together := self.meet()) is None:
                    return
                release = max(release, together)
            iteration = workload.iterate(release)
            self.connection.send(Measured(self.place, iteration, self.current_core()))
            for kernel in iteration.kernels:
                _check_mask(kernel, is_binary(benchmark))

    def receive(self) -> object:
        message = self.connection.recv()
        if message is Signal.ALIGN and self.aligner:
            self.connection.send(self.aligner.align())
        self.stopped |= message is Signal.STOP
        return message

    def told_to_stop(self, until: int = 0) -> bool:
        while not self.stopped and self.connection.poll(max(until - native.now(), 0) / 1e9):
            self.receive()
        return self.stopped

    def meet(self) -> int | None:
        """Wait for the others. Gives the time at which all go on, or None if they do not."""
        self.connection.send(Signal.ARRIVED)
        while not self.stopped:
            if isinstance(message := self.receive(), Go):
                return message.at
        return None

    def open_workload(self) -> Workload:
        gpu, benchmark = self.gpu, self.benchmark
        self.check_mps()
        if benchmark.nested:
            return _HostWorkload(self)
        if is_binary(benchmark):
            return BinaryWorkload(gpu, benchmark)
        if routine := stock_routine(benchmark):
            return RoutineWorkload(gpu, routine, self.priority(), benchmark.mask)
        assert self.job.setting.loader
        found = self.job.setting.loader(benchmark)
        if isinstance(found, KernelCall):
            return KernelWorkload(gpu, found, self.priority(), benchmark.mask)
        return ClassWorkload(gpu, found, benchmark, self.priority())

    def priority(self) -> int | None:
        priority, known = self.benchmark.priority, self.gpu.streams.priorities
        if priority is None or priority in known:
            return priority
        self.note(f"stream_priority is ignored, as the GPU has only {known[0]} to {known[-1]}")
        return None

    def check_mps(self) -> None:
        if self.benchmark.mps_percentage == 100:
            return
        if not self.job.scenario.use_processes:
            self.note("mps_thread_percentage has no effect without use_processes")
        elif not self.gpu.device.attribute(MPS_ENABLED):
            self.note("mps_thread_percentage has no effect, as no MPS daemon serves the GPU")

    def note(self, text: str) -> None:
        self.connection.send(Note(f"{self.place}.{text}"))

    def header(self, workload: Workload) -> Trace:
        scenario, benchmark, device = self.job.scenario, self.benchmark, self.gpu.device
        return Trace(
            scenario.name,
            workload.name,
            device.target.multiprocessors,
            label=benchmark.label,
            data_size=benchmark.data_size if workload.data_size is None else workload.data_size,
            release_time=benchmark.release_time,
            process=os.getpid(),
            thread=None if scenario.use_processes else threading.get_native_id(),
            device=device.name,
            threads_per_multiprocessor=device.target.threads_per_multiprocessor,
        )


class _HostWorkload(Workload):
    """`task_host`: each iteration conducts a nested scenario, whose threads are this process's."""

    name = "Benchmark host"

    def __init__(self, worker: _Worker) -> None:
        self._worker = worker
        self._phases = Phases([], [native.python_step(self._conduct)], [])

    def _conduct(self) -> None:
        worker = self._worker
        assert worker.benchmark.nested
        report = (lambda _: None) if worker.warming else worker.connection.send
        conductor = Conductor(worker.benchmark.nested, worker.job.setting, report, threads=work)
        conductor.run(worker.told_to_stop)

    def iterate(self, release: int) -> RawIteration:
        return RawIteration(self._phases.run(release)[0], [])


def _check_mask(kernel: RawKernel, by_plugin: bool) -> None:
    mask, used = kernel.mask, set(kernel.records[:, 2].tolist()) if kernel.mask else set()
    if mask and (forbidden := sorted(sm for sm in used if not mask.allows(sm))):
        hint = "launch on the stream that initialize is given"
        if by_plugin:
            hint = "a plugin leaves its green context by calling cudaSetDevice: remove that call"
        problem = f"{kernel.name} ran on {len(forbidden)} SMs that it disables, such as SM"
        raise DeviceError(f"{mask.place} was not honoured: {problem} {forbidden[0]}", hint=hint)
