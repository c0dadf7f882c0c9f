"""Where on the chip each SM is, which decides whom it queues with and who wins a tie."""

from __future__ import annotations

from typing import NamedTuple

from warploom.scheduling.masks import SMS_PER_TPC

_TPCS_PER_GPC, _TPCS_PER_CPC = 9, 3


class _Plan(NamedTuple):
    sizes: tuple[int, ...]
    """The TPCs of each GPC, which are numbered round the GPCs."""
    apart: tuple[int, ...] = ()
    """The first GPC's other TPCs, which are numbered last and win ties: the place of each in it."""
    far: tuple[int, ...] = ()
    """The GPCs whose blocks start later."""


_KNOWN_PLANS = {132: _Plan((4, 8, 8, 8, 8, 8, 9, 9), apart=(7, 5, 6, 4), far=(1, 2, 3, 7))}
"""By the number of SMs. An H200's shows in the numbers and start times of a kernel's blocks."""


class Site(NamedTuple):
    number: int
    gpc: int
    cpc: int
    """Up to three TPCs of a GPC, which share a way in. They count from 0 in each GPC."""
    far: bool


def sites(count: int) -> list[Site]:
    """Those of a chip with this many SMs, in the order that they win ties."""
    tpcs = -(-count // SMS_PER_TPC)
    gpcs = -(-tpcs // _TPCS_PER_GPC)
    even = _Plan(tuple(len(range(gpc, tpcs, gpcs)) for gpc in range(gpcs)))
    sizes, apart, far = _KNOWN_PLANS.get(count, even)
    places = [(gpc, n) for n in range(max(sizes)) for gpc, size in enumerate(sizes) if n < size]
    places += [(0, place) for place in apart]

    def site(number: int) -> Site:
        gpc, place = places[number // SMS_PER_TPC]
        return Site(number, gpc, place // _TPCS_PER_CPC, gpc in far)

    dealt = count - SMS_PER_TPC * len(apart)
    return [site(n) for n in (*range(dealt, count), *range(0, dealt, 2), *range(1, dealt, 2))]
