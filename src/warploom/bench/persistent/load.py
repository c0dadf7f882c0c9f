"""The load that the experiments put on a block: a chain of multiply-adds that is exact."""

from __future__ import annotations

import numpy as np

import warploom as wl
from warploom.kernels.samples import Host

THREADS = 256
UNROLL = 16
ONE = 1.0
"""The factor and the term of every multiply-add. Kernels learn it only at run time."""


def work(value: wl.Tile, fmas: int, one: float) -> wl.Tile:
    """Adds `fmas`, a multiple of UNROLL, to whole numbers. Each step needs the one before it."""
    for _ in range(fmas // UNROLL):
        for _ in [None] * UNROLL:
            value = value * one + one
    return value


def whole_numbers(*shape: int) -> Host:
    """Random float32 values so small that all sums and chains of them are exact."""
    return np.random.default_rng(0).integers(-100, 101, shape, np.int8).astype(np.float32)


def chosen(count: int, percent: int) -> Host:
    """Flags, of which that percentage are set, in random places."""
    return np.random.default_rng(1).permutation(count) < count * percent / 100
