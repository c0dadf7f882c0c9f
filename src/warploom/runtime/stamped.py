"""Memory that passes from launch to launch, for the temporaries that need no clearing between them.

Launches may share it only if they run one after the other. So each stream has its own, and so has
each stream of each captured graph, since a graph may be replayed anywhere.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable

MOST_BYTES = 64 << 20
"""For a GPU's streams, and again for its graphs. None is given back, as nobody sees them end."""
_LEAST_BYTES = 64 << 10


class StampedMemory:
    def __init__(self) -> None:
        self._lock, self._bytes = threading.Lock(), 0
        self._held: dict[Hashable, tuple[int, int]] = {}

    def of(self, owner: Hashable, size: int, allocate: Callable[[int], int]) -> int | None:
        """The address of an owner's memory, or None if no more can be kept.

        `allocate` gives so many bytes of zeros.
        """
        with self._lock:
            address, capacity = self._held.get(owner, (0, 0))
            if capacity < size:
                capacity = max(size, 2 * capacity, _LEAST_BYTES)
                if self._bytes + capacity > MOST_BYTES:
                    return None
                address = allocate(capacity)
                self._held[owner] = address, capacity
                self._bytes += capacity
            return address
