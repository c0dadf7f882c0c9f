"""Global synchronisation: phases, each of which needs what other blocks did in the one before."""

from __future__ import annotations

from typing import Any

import numpy as np

import warploom as wl
from warploom.bench.persistent.experiment import Experiment, Version, over
from warploom.bench.persistent.load import ONE, THREADS, whole_numbers, work
from warploom.bench.persistent.runner import SuiteRunner
from warploom.measure.runner import Run
from warploom.runtime.device import BlockShape

SCHEDULE = wl.Schedule().tile(i=THREADS).warps(THREADS // 32)


@wl.kernel
def relay(x: wl.Tensor, rows: wl.Tensor, n: int, phases: int, fmas: int, one: float) -> None:
    """Each phase works on the last one's row, backwards, and writes the other of two."""
    for phase in range(phases):
        for i in wl.parallel(n):
            value = rows[(phase + 1) % 2, n - 1 - i] if phase > 0 else x[n - 1 - i]
            rows[phase % 2, i] = work(value, fmas, one)


@wl.kernel
def stamp(stamps: wl.Tensor, n: int, phases: int) -> None:
    """The least that needs a barrier: each phase overwrites what other blocks wrote.

    Its index does not tell which, so every block waits for all.
    """
    for phase in range(phases):
        for i in wl.parallel(n):
            stamps[wl.where(phase % 2 == 1, n - 1 - i, wl.index(i))] = phase + i


LAUNCHES = relay.with_schedule(SCHEDULE)
RELAY, STAMP = (kernel.with_schedule(SCHEDULE.persistent()) for kernel in (relay, stamp))


class Synchronised(Experiment):
    """A kernel of dependent phases, and its twin in `cooperative.cu` on the same grid."""

    kernel: wl.Kernel
    arguments: tuple[Any, ...]

    def with_barriers(self) -> Run:
        return self.runner.bind(self.kernel, *self.arguments)

    def with_groups(self) -> Run:
        blocks, threads = self.runner.grid_of(self.kernel, *self.arguments)
        self.note = f"{blocks} blocks of {threads} threads"
        block = BlockShape(threads, cooperative=True)
        name = self.kernel.__name__
        return self.runner.bind_cuda("cooperative.cu", name, blocks, block, *self.arguments)

    ours = Version("barriers", "persistent", with_barriers)
    groups = Version("grid.sync", "rival", with_groups)


class Phases(Synchronised):
    name, title = "phases", "Global synchronisation"
    sweep = over(per_sm=(1, 4), fmas=(16, 256, 1024, 4096), phases=(2, 8, 64, 512))
    timeline = {"per_sm": 1, "fmas": 256, "phases": 8}, ("launches", "barriers", "graph")

    def __init__(self, runner: SuiteRunner, per_sm: int, fmas: int, phases: int) -> None:
        n = per_sm * runner.target.multiprocessors * THREADS
        x, self.answer = whole_numbers(n), np.empty((2, n), np.float32)
        for done in (phases - 1, phases):
            self.answer[(done - 1) % 2] = x[:: (-1) ** done] + done * fmas
        self.runner, self.kernel, self.output = runner, RELAY, runner.empty("float32", 2, n)
        self.arguments = runner.array(x), self.output, n, phases, fmas, ONE

    launches = Version(
        "launches", "conventional", lambda job: job.runner.bind(LAUNCHES, *job.arguments)
    )
    versions = (
        launches,
        Synchronised.ours,
        Synchronised.ours.in_graph("barriers graph", "persistent"),
        launches.in_graph("graph", "rival"),
        Synchronised.groups,
    )


class Barrier(Synchronised):
    name, title = "barrier", "The cost of a grid barrier"
    sweep = over(per_sm=(1, 2, 4), phases=(256, 1024, 4096))
    versions = Synchronised.ours, Synchronised.groups

    def __init__(self, runner: SuiteRunner, per_sm: int, phases: int) -> None:
        n = per_sm * runner.target.multiprocessors * THREADS
        self.runner, self.kernel, self.output = runner, STAMP, runner.empty("int32", n)
        self.answer = np.arange(n)[:: (-1) ** (phases - 1)] + phases - 1
        self.arguments = self.output, n, phases
