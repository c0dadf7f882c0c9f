"""What passes between a conductor and its workers. Times are nanoseconds of the host's clock.

    conductor   Job          (Align)  Go             Go     (Stop)     (Align)  Leave
    worker        Began Arrived           Measured Arrived ...     Done             Done

A worker arrives again only where every iteration has a barrier, and may send `Failed` at any time.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from warploom.errors import WarploomError
from warploom.scheduling.config import Benchmark, Scenario
from warploom.scheduling.custom import Loader
from warploom.scheduling.running.clock import Alignment
from warploom.scheduling.running.workload import RawIteration
from warploom.trace import Trace


class Signal(Enum):
    ALIGN = auto()
    STOP = auto()
    """Start no further iteration."""
    LEAVE = auto()
    ARRIVED = auto()
    DONE = auto()


class Setting(NamedTuple):
    """What holds for a whole run, nested scenarios included."""

    cores: tuple[int, ...]
    """The CPUs that it may use."""
    loader: Loader | None


class Job(NamedTuple):
    scenario: Scenario
    benchmark: Benchmark
    core: int | None
    setting: Setting
    aligns: bool


class Go(NamedTuple):
    at: int


class Failed(NamedTuple):
    error: WarploomError


class Began(NamedTuple):
    place: str
    """The benchmark's path in the configuration, as in the other reports."""
    header: Trace


class Released(NamedTuple):
    place: str
    start: int
    """The time from which `release_time` counts."""


class Measured(NamedTuple):
    place: str
    iteration: RawIteration
    core: int


class Note(NamedTuple):
    text: str


Report = Began | Released | Measured | Note | Alignment
"""What goes up through any nested conductors to the one that writes the logs."""
