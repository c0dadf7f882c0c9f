"""Plans that are kept for later calls, and the conditions under which each serves again."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet

from warploom.errors import DeviceError
from warploom.ir import host
from warploom.jit.arguments import Call, exact_key
from warploom.jit.compiler import Code, Variant
from warploom.jit.facts import Overlaps
from warploom.jit.locks import Lock
from warploom.jit.recent import remember
from warploom.jit.writes import writes_of
from warploom.runtime import Device
from warploom.runtime.frameworks import KEY_READERS, guard_for
from warploom.runtime.plan import Plan
from warploom.runtime.writes import Launch

MOST_KEYS = 4096
MOST_PLANS_A_KEY = 8

Item = TypeVar("Item")


class Warm(Protocol):
    """What makes the calls that have one key."""

    @property
    def launch(self) -> Launch: ...

    def fits(self, addresses: list[int]) -> bool: ...

    def serves(self, addresses: list[int], floats: Sequence[float]) -> bool: ...


class Prepared:
    """A plan, and the conditions beyond its key under which it may be used again."""

    launch: Launch
    """It is set when the plan joins the warm path."""

    def __init__(
        self, device: Device, call: Call, variant: Variant, code: Code, watch_source: bool
    ) -> None:
        if not device.runs(code.target):
            hint = f"compile it for {device.target.name}, or emulate it"
            raise DeviceError(f"code for {code.target.name} does not run on {device}", hint=hint)
        names = {op: kernel.name for op, kernel in code.kernels(device.target).items()}
        work = host.run(code.program, call.host_values, code.launches)
        self.plan = Plan(device, work, code.build().image, names, len(call.views))
        self.writes = writes_of(variant)

        self._is_current = variant.traced.is_current if watch_source else None
        self._floats = exact_key(tuple(call.floats)) if work.steered else None
        overlaps = Overlaps(call.views, variant.outputs)
        self._relations, self._relations_at = overlaps.at(call.addresses), overlaps.at
        # A tensor whose memory was taken away keeps its shape, and has the address 0.
        self._residues = [address & 15 if address else None for address in call.addresses]
        self._last_fit = call.addresses

    def fits(self, addresses: list[int]) -> bool:
        """Whether arrays at these addresses are aligned, and overlap, as the code assumes."""
        if addresses != self._last_fit:
            if [address & 15 if address else None for address in addresses] != self._residues:
                return False
            if self._relations_at(addresses) != self._relations:
                return False
            self._last_fit = addresses
        return True

    def serves(self, addresses: list[int], floats: Sequence[float]) -> bool:
        return (
            (addresses == self._last_fit or self.fits(addresses))
            and (self._floats is None or exact_key(tuple(floats)) == self._floats)
            and (self._is_current is None or self._is_current())
        )


@dataclass(slots=True)
class _Bucket(Generic[Item]):
    items: tuple[Item, ...] = ()
    others: Hashable = None
    guard: Callable[..., bool] | None = None
    kind: type | None = None


class PlanCache(Generic[Item]):
    """A few items under each of the newest keys. Readers take no lock."""

    def __init__(self) -> None:
        self._buckets: dict[Hashable, _Bucket[Item]] = {}
        self._latest: _Bucket[Item] = _Bucket()
        self._lock = Lock()
        _caches.add(self)

    def get(self, key: Hashable) -> tuple[Item, ...]:
        return bucket.items if (bucket := self._buckets.get(key)) else ()

    def add(self, key: Hashable, item: Item) -> _Bucket[Item]:
        with self._lock:
            bucket = self._buckets.get(key) or _Bucket()
            bucket.items = (item, *(x for x in bucket.items if x != item))[:MOST_PLANS_A_KEY]
            return remember(self._buckets, key, bucket, MOST_KEYS)

    def find(
        self, arrays: Sequence[Any], others: Hashable = ()
    ) -> tuple[tuple[Item, ...], list[int]]:
        """The items for device arrays like these and for the rest of a key, and their addresses."""
        bucket = self._latest
        if bucket.guard and bucket.others == others and type(arrays[0]) is bucket.kind:
            addresses = []
            for x in arrays:
                if x.is_nested:  # The guard would abort the process.
                    raise KeyError
                addresses.append(x.data_ptr())
            if bucket.guard(*arrays):
                return bucket.items, addresses
        layouts, addresses = KEY_READERS[type(arrays[0])](arrays)
        self._latest = bucket = self._buckets[layouts, others]
        return bucket.items, addresses

    def add_for(self, arrays: Sequence[Any], others: Hashable, item: Item) -> None:
        """Add an item for `find`. Every call to one cache must have as many arrays."""
        bucket = self.add((KEY_READERS[type(arrays[0])](arrays)[0], others), item)
        bucket.others, bucket.kind, bucket.guard = others, type(arrays[0]), guard_for(arrays)
        self._latest = bucket

    def clear(self) -> None:
        with self._lock:
            self._empty()

    def _empty(self) -> None:
        for bucket in (self._latest, *self._buckets.values()):
            bucket.items = ()
        self._buckets.clear()


_caches: WeakSet[PlanCache[Any]] = WeakSet()


def forget_all() -> None:
    """A fork's child starts with no plans: they are its parent's, whose threads may hold them."""
    for cache in _caches:
        cache._empty()


os.register_at_fork(after_in_child=forget_all)
