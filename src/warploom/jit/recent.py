"""A bound for the caches in memory."""

from __future__ import annotations

from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


def remember(cache: dict[Key, Item], key: Key, item: Item, most: float) -> Item:
    """Add an entry, and forget the oldest beyond `most`. Writers must hold the cache's lock."""
    cache.pop(key, None)
    cache[key] = item
    if len(cache) > most:
        del cache[next(iter(cache))]
    return item
