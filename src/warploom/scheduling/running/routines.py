"""Performs a stock workload's routine."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from itertools import accumulate

from warploom.errors import LimitError
from warploom.runtime import streams
from warploom.runtime.streams import DriverCall
from warploom.scheduling import actions
from warploom.scheduling.actions import RECORD_BYTES, Action, Buffer, Launch, Routine
from warploom.scheduling.masks import Mask
from warploom.scheduling.running import native
from warploom.scheduling.running.gpu import Gpu, Lane
from warploom.scheduling.running.native import Script, Step
from warploom.scheduling.running.workload import Phases, RawIteration, RawKernel, Workload

_FIRST_ALLOCATIONS, _MOST_ALLOCATIONS = 4, 10
_FIRST_ALLOCATION_BYTES = 1024
_FILL_BYTE = 0xA5


class _Allocations:
    """The stack on which `malloc` and `free` work, in device memory or in pinned memory.

    What is left on it goes with the process.
    """

    def __init__(self, gpu: Gpu, on_host: bool) -> None:
        self._gpu, self._on_host = gpu, on_host
        self._slots, self._depth = (ctypes.c_uint64 * _MOST_ALLOCATIONS)(), 0
        Script([self.push(_FIRST_ALLOCATION_BYTES) for _ in range(_FIRST_ALLOCATIONS)]).run()

    def push(self, size: int) -> Step:
        if self._depth == _MOST_ALLOCATIONS:
            raise LimitError(f"malloc would hold more than {_MOST_ALLOCATIONS} allocations")
        self._depth += 1
        return self._gpu.step(streams.allocate(self._top(), size, self._on_host))

    def pop(self) -> Step:
        if self._depth == 0:
            raise LimitError("free finds no allocation left")
        step = self._gpu.step(streams.free(0, self._on_host))._replace(source=self._top())
        self._depth -= 1
        return step

    def _top(self) -> int:
        return ctypes.addressof(self._slots) + 8 * (self._depth - 1)


class RoutineWorkload(Workload):
    """A mask belongs to a stream, so each mask has a lane, and events keep the lanes in order."""

    def __init__(self, gpu: Gpu, routine: Routine, priority: int | None, mask: Mask | None) -> None:
        self.name, self._gpu, self._routine = routine.name, gpu, routine
        self._priority = None if routine.null_stream else priority
        self._lanes: dict[int, Lane] = {}
        self._addresses: dict[Buffer, int] = {}
        launches = [action for action in routine if isinstance(action, Launch)]
        for launch in launches:
            launch.check(gpu.device.target)
        *firsts, blocks = accumulate((launch.blocks for launch in launches), initial=0)
        self._first_rows = dict(zip(launches, firsts, strict=True))
        self._records = gpu.records(blocks) if blocks else None
        self._own = self._current = self._lane(launches[0].mask if launches else mask)
        self._stacks = {}
        if any(isinstance(action, actions.Allocate | actions.Free) for action in routine):
            self._stacks = {on_host: _Allocations(gpu, on_host) for on_host in (False, True)}
        self._launch_steps: dict[Launch, int] = {}
        Script(self._steps([*routine.setup, actions.Wait()])).run()
        self._phases: Phases | None = self._lay_out()

    def iterate(self, release: int) -> RawIteration:
        boundaries, times = (self._phases or self._lay_out()).run(release)
        if self._stacks:
            self._phases = None  # The next iteration finds the stacks at other depths.
        waited, kernels = boundaries[2] if self._routine.logs_wait else 0, []
        for launch in self._routine.launches:
            assert self._records
            before, after = times[self._launch_steps[launch]].tolist()
            rows = self._records.table[self._first_rows[launch] :][: launch.blocks].copy()
            shape = launch.name, launch.threads, launch.shared_bytes
            kernels.append(RawKernel(*shape, (before, after, waited), rows, launch.mask))
        return RawIteration(boundaries, kernels)

    def _lay_out(self) -> Phases:
        routine = self._routine
        copy_in = self._steps(routine.copy_in)
        if routine.null_stream:
            self._current = Lane(0, 0)
        execute = self._steps(routine.execute)
        if routine.null_stream:
            self._current = self._own  # It is blocking, so it waits for the NULL stream.
        copy_out = self._steps(routine.copy_out)
        if self._records:
            copy_out += map(self._gpu.step, self._records.fetch(self._current.stream))
        self._current = self._own
        return Phases(copy_in, execute, copy_out)

    def _steps(self, some: Iterable[Action]) -> list[Step]:
        steps: list[Step] = []
        for action in some:
            for step in self._perform(action):
                steps.append(self._gpu.step(step) if isinstance(step, DriverCall) else step)
            if isinstance(action, Launch):
                self._launch_steps[action] = len(steps) - 1
        return steps

    def _perform(self, action: Action) -> Iterator[DriverCall | Step]:
        stream = self._current.stream
        match action:
            case Launch():
                yield from self._launch(action)
            case actions.Copy(destination, source, size, in_stream):
                ends = self._address(destination), self._address(source)
                yield streams.copy(*ends, size, stream if in_stream else None)
            case actions.Fill(buffer, in_stream):
                address = self._address(buffer)
                yield streams.fill(address, _FILL_BYTE, buffer.size, stream if in_stream else None)
            case actions.Allocate(size, on_host):
                yield self._stacks[on_host].push(size)
            case actions.Free(on_host):
                yield self._stacks[on_host].pop()
            case actions.Sleep(seconds):
                yield Step(pause=seconds)
            case actions.Wait(device):
                yield streams.wait(None if device else stream)
            case actions.HostWalk(ring, loads):
                assert ring.contents
                memory = ring.contents()
                yield native.walk(memory.ctypes.data, loads)._replace(memory=memory)

    def _launch(self, launch: Launch) -> Iterator[DriverCall]:
        assert self._records
        if self._current.stream and (lane := self._lane(launch.mask)) != self._current:
            yield from streams.order(self._current.stream, lane.stream, self._current.marker)
            self._current = lane
        records = self._records.address + RECORD_BYTES * self._first_rows[launch]
        values = [self._address(x) if isinstance(x, Buffer) else x for x in launch.arguments]
        shape = launch.entry, launch.grid, launch.block
        stream = self._current.stream
        yield self._gpu.launch(*shape, stream, [records, *values], launch.shared_bytes)

    def _lane(self, mask: Mask | None) -> Lane:
        disabled = mask.disabled if mask else 0
        if disabled not in self._lanes:
            self._lanes[disabled] = self._gpu.lane(self._priority, mask)
        return self._lanes[disabled]

    def _address(self, buffer: Buffer) -> int:
        if buffer not in self._addresses:
            address = self._addresses[buffer] = self._gpu.allocate(buffer.size, buffer.on_host)
            if buffer.contents:
                contents, device = buffer.contents(), self._gpu.device
                write = ctypes.memmove if buffer.on_host else device.upload
                write(address, contents.ctypes.data, buffer.size)
                device.synchronize(0)
        return self._addresses[buffer]
