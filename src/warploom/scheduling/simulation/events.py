"""Simulated time, and host threads as generators that yield what they wait for."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Generator
from itertools import count


class Signal:
    """Something that happens once."""

    def __init__(self) -> None:
        self.happened = False
        self._listeners: list[Callable[[], None]] = []

    def then(self, listener: Callable[[], None]) -> None:
        """Call a function when it happens, or at once if it has."""
        if self.happened:
            listener()
        else:
            self._listeners.append(listener)

    def fire(self) -> None:
        self.happened, listeners, self._listeners = True, self._listeners, []
        for listener in listeners:
            listener()


Thread = Generator[float | Signal, None, None]
"""It yields seconds to sleep for, or a signal to wait for."""


def all_of(signals: list[Signal]) -> Signal:
    joint, left = Signal(), count(len(signals), -1)

    def one_more() -> None:
        if next(left) == 0:
            joint.fire()

    for signal in signals:
        signal.then(one_more)
    one_more()
    return joint


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        """Actions that are due at one time happen in the order that they were asked for."""
        heapq.heappush(self._due, (self.now + max(seconds, 0.0), next(self._numbers), action))

    def start(self, thread: Thread) -> Signal:
        """Gives the signal of the thread's end."""
        ended = Signal()

        def resume() -> None:
            awaited = next(thread, None)
            if awaited is None:
                ended.fire()
            elif isinstance(awaited, Signal):
                awaited.then(lambda: self.after(0, resume))
            else:
                self.after(awaited, resume)

        self.after(0, resume)
        return ended

    def run(self) -> None:
        while self._due:
            self.now, _, action = heapq.heappop(self._due)
            action()
