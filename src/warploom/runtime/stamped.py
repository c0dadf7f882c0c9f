"""Memory that passes from launch to launch, for the temporaries that need no clearing between them.

Launches may share it only if they run one after the other. So each stream has its own, and so has
each stream of each captured graph, since a graph may be replayed anywhere.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Hashable
from ctypes import c_void_p
from typing import NamedTuple

from warploom.runtime.libcuda import GRAPH_USER_OBJECT_MOVE, USER_OBJECT_NO_DESTRUCTOR_SYNC, Driver

MOST_BYTES = 64 << 20
"""For a GPU's streams, whose ends nobody sees, and again for its live graphs."""
_LEAST_BYTES = 64 << 10
_SEMAPHORE_BYTES = 32


class GraphLifetime:
    """Learns when a graph, its copies and their launches are all gone.

    The driver says so on a thread of its own, perhaps while Python exits. So it calls `sem_post`,
    on memory that Python does not own.
    """

    def __init__(self, driver: Driver, graph: c_void_p) -> None:
        self._libc = libc = ctypes.CDLL(None)
        libc.malloc.restype = c_void_p
        self._semaphore = c_void_p(libc.malloc(_SEMAPHORE_BYTES))
        libc.sem_init(self._semaphore, 0, 0)
        destructor, flags = ctypes.cast(libc.sem_post, c_void_p), USER_OBJECT_NO_DESTRUCTOR_SYNC
        token = driver.get("cuUserObjectCreate", self._semaphore, destructor, 1, flags)
        driver.call("cuGraphRetainUserObject", graph, token, 1, GRAPH_USER_OBJECT_MOVE)

    def has_ended(self) -> bool:
        """It must not be asked again once it has said so."""
        if self._libc.sem_trywait(self._semaphore):
            return False
        self._libc.free(self._semaphore)
        return True


class _Region(NamedTuple):
    size: int
    address: int


class StampedMemory:
    def __init__(self) -> None:
        self._lock, self._bytes = threading.Lock(), 0
        self._held: dict[Hashable, _Region] = {}
        self._loans: dict[_Region, tuple[Hashable, GraphLifetime]] = {}
        self._spare: list[_Region] = []

    def of(
        self,
        owner: Hashable,
        size: int,
        allocate: Callable[[int], int],
        watch: Callable[[], GraphLifetime] | None = None,
    ) -> int | None:
        """The address of an owner's memory, or None if no more can be kept.

        `allocate` gives so many bytes of zeros. If an owner can be watched, its memory goes to
        another once it has ended.
        """
        with self._lock:
            old = self._held.get(owner, _Region(0, 0))
            if old.size >= size:
                return old.address
            region = self._reused(size) or self._new(max(size, 2 * old.size), allocate)
            if not region:
                return None
            if watch:
                self._loans[region] = owner, watch()
            self._held[owner] = region
            return region.address

    def _reused(self, size: int) -> _Region | None:
        for ended in [x for x, (_, lifetime) in self._loans.items() if lifetime.has_ended()]:
            self._held.pop(self._loans.pop(ended)[0], None)
            self._spare.append(ended)
        if region := min((x for x in self._spare if x.size >= size), default=None):
            self._spare.remove(region)
        return region

    def _new(self, size: int, allocate: Callable[[int], int]) -> _Region | None:
        size = max(size, _LEAST_BYTES)
        if self._bytes + size > MOST_BYTES:
            return None
        region = _Region(size, allocate(size))
        self._bytes += size
        return region
