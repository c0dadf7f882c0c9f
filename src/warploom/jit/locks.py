"""A lock that the child of a fork can take, whichever of its parent's threads held it."""

from __future__ import annotations

import os
from threading import RLock
from weakref import WeakSet


class Lock:
    """Re-entrant. What it guards must be sound at every step, since a child finds it midway."""

    def __init__(self) -> None:
        self._lock = RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()


_locks: WeakSet[Lock] = WeakSet()


def _free_from_lost_threads() -> None:
    for lock in _locks:
        if lock._lock.acquire(blocking=False):
            lock._lock.release()
        else:
            lock._lock = RLock()


os.register_at_fork(after_in_child=_free_from_lost_threads)
