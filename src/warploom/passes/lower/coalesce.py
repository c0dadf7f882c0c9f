"""Trades vectors between lanes, so that each store of a warp writes one stretch of memory.

With four lanes that each have three vectors in a row:

    memory    0 1 2 3 4 5 6 7 8 9 10 11
    before    a a a b b b c c c d d  d        a store writes half of each sector that it touches
    after     a b c d a b c d a b c  d

L1 merges no stores, so half sectors would double L2's traffic. In each round of shuffles every lane
sends one vector. Each gets one too, as the vectors are odd in number and the lanes a power of two.
"""

from __future__ import annotations

from collections.abc import Sequence

from warploom.ir import Value
from warploom.passes.lower.threads import Threads


def coalesced(b: Threads, vectors: Sequence[Value], lanes: int) -> list[Value]:
    """Given a lane's consecutive vectors, those at its place in each stretch of so many lanes."""
    count, own = len(vectors), b.remainder(b.lane, lanes)
    numbers = [b.add(own, place * lanes) for place in range(count)]
    senders = [b.quotient(number, count) for number in numbers]
    rounds = [b.remainder(number, count) for number in numbers]
    arrived = []
    for turn, vector in enumerate(vectors):
        sender = senders[0]
        for other, when in zip(senders[1:], rounds[1:], strict=True):
            sender = b.select(b.equal(when, turn), other, sender)
        arrived.append(b.shuffle("index", vector, b.add(b.sub(b.lane, own), sender)))
    return [chosen(b, arrived, when) for when in rounds]


def chosen(b: Threads, values: Sequence[Value], number: Value) -> Value:
    found = values[0]
    for place, value in enumerate(values[1:], 1):
        found = b.select(b.equal(number, place), value, found)
    return found
