"""From the host's calls to the chip: streams, the NULL stream, copy engines and time slices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from random import Random

from warploom.scheduling.simulation.chip import Chip, Grid
from warploom.scheduling.simulation.events import Signal, Timeline, all_of
from warploom.targets import Target

START_LATENCY = 2e-6
"""Seconds from when nothing holds an operation back to when it begins."""
CHANNELS = 8
"""The hardware queues that a process's streams share: CUDA_DEVICE_MAX_CONNECTIONS's default."""
TIME_SLICE = 2.3e-3
"""Seconds for which one process has the chip while another wants it."""


def _done() -> Signal:
    return all_of([])


@dataclass(eq=False)
class _Channel:
    """Issues operations in order, so one that waits holds up those of other streams behind it."""

    issued: Signal = field(default_factory=_done)
    """Its newest operation has begun."""


@dataclass(eq=False)
class Stream:
    priority: int = 0
    blocking: bool = True
    """It takes turns with the NULL stream."""
    last: Signal = field(default_factory=_done)
    """The end of its newest operation."""
    channel: _Channel | None = None


class Gpu:
    """What all processes share: the copy engines, and the chip, which they have in turns."""

    def __init__(self, timeline: Timeline, target: Target, chance: Random) -> None:
        self.timeline, self.target, self.chance = timeline, target, chance
        self._engines_free_at: defaultdict[Hashable, float] = defaultdict(float)
        self._turns: list[Chip] = []
        self._turn_began, self._turns_ended = 0.0, 0

    def transfer(self, engine: Hashable, seconds: float, done: Signal) -> None:
        """An engine does one copy at a time, in the order that they become ready."""
        now = self.timeline.now
        end = self._engines_free_at[engine] = max(self._engines_free_at[engine], now) + seconds
        self.timeline.after(end - now, done.fire)

    def wanted_by(self, chip: Chip) -> None:
        if chip in self._turns:
            return
        self._turns.append(chip)
        if len(self._turns) == 1:
            self._begin_turn()
        elif len(self._turns) == 2:
            self._limit_turn(self._turn_began + TIME_SLICE - self.timeline.now)

    def _begin_turn(self) -> None:
        self._turn_began = self.timeline.now
        self._turns[0].resume(on_idle=self._end_turn)
        if len(self._turns) > 1:
            self._limit_turn(TIME_SLICE)

    def _limit_turn(self, seconds: float) -> None:
        turn = self._turns_ended
        self.timeline.after(
            seconds, lambda: self._end_turn() if self._turns_ended == turn else None
        )

    def _end_turn(self) -> None:
        self._turns_ended += 1
        chip = self._turns.pop(0)
        chip.suspend()
        if chip.busy:
            self._turns.append(chip)
        if self._turns:
            self._begin_turn()


class Context:
    """One process's streams."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._chip = gpu, Chip(gpu.timeline, gpu.target, gpu.chance)
        self.null_stream = Stream()
        self.unlocked = _done()
        """While one thread frees memory, the others' calls wait for this."""
        self._streams = [self.null_stream]
        self._channels = [_Channel() for _ in range(CHANNELS)]
        """The one that was used longest ago is first."""

    def create_stream(self, priority: int, blocking: bool) -> Stream:
        self._streams.append(Stream(priority, blocking))
        return self._streams[-1]

    def all_work(self) -> Signal:
        return all_of([stream.last for stream in self._streams])

    def launch(self, stream: Stream, grid: Grid) -> None:
        def begin() -> None:
            self._chip.enqueue(grid)
            self._gpu.wanted_by(self._chip)

        self._submit(stream, begin, grid.done)

    def transfer(self, stream: Stream, engine: Hashable, seconds: float) -> None:
        done = Signal()
        self._submit(stream, lambda: self._gpu.transfer(engine, seconds, done), done)

    def _submit(self, stream: Stream, begin: Callable[[], None], done: Signal) -> None:
        before = [stream]
        if stream is self.null_stream:
            before = [other for other in self._streams if other.blocking]
        elif stream.blocking:
            before.append(self.null_stream)
        channel = self._channel_for(stream)
        ready = all_of([channel.issued, *(other.last for other in before)])
        channel.issued, stream.last = Signal(), done
        ready.then(partial(self._gpu.timeline.after, 0, channel.issued.fire))
        ready.then(partial(self._gpu.timeline.after, START_LATENCY, begin))

    def _channel_for(self, stream: Stream) -> _Channel:
        """A stream keeps its channel while it has work, and else takes a clear one if it can."""
        if stream.channel is None or stream.last.happened:
            clear = (channel for channel in self._channels if channel.issued.happened)
            stream.channel = next(clear, self._channels[0])
        self._channels.remove(stream.channel)
        self._channels.append(stream.channel)
        return stream.channel
