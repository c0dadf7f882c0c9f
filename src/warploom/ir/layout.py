"""Layouts: which thread holds which element of a tile.

A layout writes each position along an axis as a mixed-radix number and gives every digit an
owner: the lane in a warp, the warp in a block, the block in a cluster, or a register. Here is
the accumulator of two warpgroups that run wgmma on `f32[m:128, n:256]`:

    lanes(n:4*2, m:8*1) warps(m:8*16)

A lane's number is read fastest digit first, so `lane % 4` steps along `n` by 2 and `lane // 4`
along `m` by 1, while the warp's number steps along `m` by 16. A digit of no axis, such as `_:4`,
replicates: threads that differ only in it hold the same elements.

Registers own the digits that are left, here `m:2*8` and `n:2*1, n:32*8`, so they are never
written down, and two tiles can meet in one operation exactly when their layouts are equal.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pattern = tuple[tuple[int, int], ...]
"""A sequence of integers as (count, stride) digits, fastest first: ((2, 1), (2, 8)) is 0 1 8 9."""


def expand(pattern: Pattern) -> NDArray[np.int64]:
    """The integers that a pattern stands for."""
    values = np.zeros(1, np.int64)
    for count, stride in pattern:
        values = (np.arange(count)[:, None] * stride + values).ravel()
    return values


def compress(values: NDArray[np.int64]) -> Pattern:
    """The pattern that expands to `values - values[0]`."""
    pattern, rest = [], values - values[0]
    while len(rest) > 1:
        breaks = np.flatnonzero(np.diff(rest) != rest[1])
        count = int(np.gcd.reduce([len(rest), *(breaks + 1)]))
        assert count > 1, f"{values} is no mixed-radix sequence"
        pattern.append((count, int(rest[1])))
        rest = rest[::count]
    return tuple(pattern)


class Digit(NamedTuple):
    """`size` owners that step along `axis` by `stride`, or that replicate if it is None."""

    axis: str | None
    size: int
    stride: int = 0

    def __str__(self) -> str:
        return f"{self.axis}:{self.size}*{self.stride}" if self.axis else f"_:{self.size}"


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    merged: list[Digit] = []
    for digit in digits:
        last = merged[-1] if merged else None
        if last and last.axis == digit.axis and last.size * last.stride == digit.stride:
            merged[-1] = last._replace(size=last.size * digit.size)
        elif digit.size > 1:
            merged.append(digit)
    return tuple(merged)


@dataclass(frozen=True)
class Layout:
    """The digits that lanes, warps and blocks own, each fastest first."""

    lanes: tuple[Digit, ...]
    warps: tuple[Digit, ...] = ()
    blocks: tuple[Digit, ...] = ()

    @staticmethod
    def of(
        lanes: Iterable[Digit], warps: Iterable[Digit] = (), blocks: Iterable[Digit] = ()
    ) -> Layout:
        """The layout in its one canonical spelling, so that equal layouts compare equal."""
        return Layout(_merged(lanes), _merged(warps), _merged(blocks))

    def __str__(self) -> str:
        owners = {"lanes": self.lanes, "warps": self.warps, "blocks": self.blocks}
        return " ".join(f"{k}({', '.join(map(str, v))})" for k, v in owners.items() if v)

    @property
    def warp_count(self) -> int:
        return prod(digit.size for digit in self.warps)

    @property
    def digits(self) -> tuple[Digit, ...]:
        """The digits of a thread's number within its cluster."""
        return self.lanes + self.warps + self.blocks

    def project(self, axes: Collection[str]) -> Layout:
        """The layout that a tile with only `axes` needs to broadcast against this one."""
        return Layout.of(
            *(
                [digit if digit.axis in axes else Digit(None, digit.size) for digit in digits]
                for digits in (self.lanes, self.warps, self.blocks)
            )
        )

    def coarsened(self, fine: str, coarse: str, factor: int) -> Layout:
        """The layout in which each thread has, along `coarse`, its positions on `fine` / factor."""

        def divided(digits: tuple[Digit, ...]) -> Iterator[Digit]:
            for axis, size, stride in digits:
                if axis != fine:
                    yield Digit(axis, size, stride)
                    continue
                same = gcd(size, factor // gcd(factor, stride))
                yield from (Digit(None, same), Digit(coarse, size // same, stride * same // factor))

        return Layout.of(*map(divided, (self.lanes, self.warps, self.blocks)))

    def registers(self, axis: str, size: int) -> Pattern:
        """The positions that a thread holds along an axis, counted from its first."""
        pattern, reached = [], 1
        for stride, count in sorted((d.stride, d.size) for d in self.digits if d.axis == axis):
            pattern.append((stride // reached, reached))
            reached = stride * count
        pattern.append((size // reached, reached))
        return tuple(digit for digit in pattern if digit[0] != 1)

    def held(self, axis: str, size: int) -> int:
        """How many positions along an axis each thread holds."""
        return size // prod(digit.size for digit in self.digits if digit.axis == axis)

    def run(self, axis: str, size: int) -> int:
        """How many neighbouring positions along an axis each thread holds."""
        return min((digit.stride for digit in self.digits if digit.axis == axis), default=size)

    def covers(self, axis: str, size: int) -> bool:
        """Whether the digits give each position along an axis exactly one number."""
        owned = [(digit.size, digit.stride) for digit in self.digits if digit.axis == axis]
        reached = 1
        for count, stride in sorted([*owned, *self.registers(axis, size)], key=lambda d: d[1]):
            if stride != reached:
                return False
            reached *= count
        return reached == size

    def origins(self, axis: str) -> NDArray[np.int64]:
        """Each thread's first position along an axis."""
        return expand(tuple((d.size, d.stride * (d.axis == axis)) for d in self.digits))
