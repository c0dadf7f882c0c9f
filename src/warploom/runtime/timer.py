"""The one timer: device events around contenders that take turns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

from warploom.errors import ArgumentError
from warploom.runtime.device import Device
from warploom.runtime.discovery import get_device


class Timing(NamedTuple):
    """Seconds a call: the median, the least and the greatest of the repeats."""

    median: float
    low: float
    high: float


def time_interleaved(
    contenders: Mapping[str, Callable[[], object]],
    stream: int,
    *,
    warmups: int = 5,
    repeats: int = 20,
    device: Device | None = None,
    before: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """Time functions that each put work on `stream`, which belongs to `device` or the first GPU.

    Each round calls every contender once, and starts one further along than the round before, so
    that a chip that warms up favours nobody. The host never waits between calls. Work that is
    shorter than its own launch is best given as the replay of a graph that repeats it. `before`
    runs ahead of each call, and is not timed.
    """
    if warmups < 0 or repeats < 1:
        raise ArgumentError(
            f"cannot time with {warmups} warmups and {repeats} repeats",
            hint="use 0 or more warmups and 1 or more repeats",
        )
    device = device or get_device()
    names = list(contenders)
    with device.current(), ExitStack() as events:

        def event() -> int:
            handle = device.create_event(stream)
            events.callback(device.destroy_event, handle)
            return handle

        pairs = {name: [(event(), event()) for _ in range(repeats)] for name in names}
        for round_ in range(-warmups, repeats):
            for turn in range(len(names)):
                name = names[(round_ + turn) % len(names)]
                before()
                if round_ < 0:
                    contenders[name]()
                    continue
                start, stop = pairs[name][round_]
                device.record(start, stream)
                contenders[name]()
                device.record(stop, stream)
        samples = {name: [device.seconds_between(*pair) for pair in pairs[name]] for name in names}
    return {name: Timing(median(times), min(times), max(times)) for name, times in samples.items()}
