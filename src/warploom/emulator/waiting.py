"""Coroutines that wait for one another, and the deadlock when none can go on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from random import Random
from typing import NamedTuple

from warploom.errors import EmulationError, Location

_SPEEDS = (1, 4, 16)
_CHANGE_OF_SPEED = 0.05


class Waiting(NamedTuple):
    """Who has stopped where, and until when."""

    who: str
    location: Location
    ready: Callable[[], bool]
    reason: Callable[[], str]


Coroutine = Iterator[list[Waiting]]
"""Yields whenever it stops, and is resumed once any of what it yielded is ready."""


def _can_run(stops: list[Waiting]) -> bool:
    return not stops or any(stop.ready() for stop in stops)


def interleave(coroutines: Iterable[Coroutine]) -> Coroutine:
    """One coroutine that runs several in turn, each for as long as it can."""
    stopped: dict[Coroutine, list[Waiting]] = {coroutine: [] for coroutine in coroutines}
    while True:
        for coroutine in list(stopped):
            if _can_run(stopped[coroutine]):
                try:
                    stopped[coroutine] = next(coroutine)
                except StopIteration:
                    del stopped[coroutine]
        if not stopped:
            return
        yield [stop for stops in stopped.values() for stop in stops]


def shuffle(coroutines: Iterator[Coroutine], resident: int, chance: Random) -> Coroutine:
    """One coroutine that runs up to `resident` at a time, some of them far faster than others."""
    stopped: dict[Coroutine, list[Waiting]] = {}
    speeds: dict[Coroutine, int] = {}
    while True:
        for coroutine in islice(coroutines, resident - len(stopped)):
            stopped[coroutine], speeds[coroutine] = [], chance.choice(_SPEEDS)
        if not stopped:
            return
        if not (ready := [coroutine for coroutine, stops in stopped.items() if _can_run(stops)]):
            yield [stop for stops in stopped.values() for stop in stops]
            continue
        (chosen,) = chance.choices(ready, [speeds[coroutine] for coroutine in ready])
        if chance.random() < _CHANGE_OF_SPEED:
            speeds[chosen] = chance.choice(_SPEEDS)
        try:
            stopped[chosen] = next(chosen)
        except StopIteration:
            del stopped[chosen], speeds[chosen]


def finish(coroutine: Coroutine) -> None:
    """Run a coroutine to its end, or report what each of its parts is stuck on."""
    for stops in coroutine:
        if not _can_run(stops):
            lines = [f"  {stop.who} waits {stop.reason()}{at(stop.location)}" for stop in stops]
            raise EmulationError("\n".join(["deadlock:", *lines]), stops[0].location)


def at(location: Location) -> str:
    """A place, as the end of a sentence."""
    return f" at {location}" if location.line else ""
