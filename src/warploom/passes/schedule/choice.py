"""One way to run a parallel loop, and the arithmetic of tile sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from warploom.ir import ops
from warploom.ir.types import labels
from warploom.passes.analysis.dots import free_axes
from warploom.passes.analysis.products import Products

UNROLLED_PARTS = 16
"""One thread adds so many plain parts. For more, or for other kinds, threads share them too."""


@dataclass
class Choice:
    tiles: dict[str, int]
    warps: int
    persistent: bool = False
    cluster: dict[str, int] = field(default_factory=dict)
    band: int = 1
    stages: int = 0
    resident: int = 0
    teams: int = 1
    bins: dict[ops.Atomic, int] = field(default_factory=dict)
    spread_scan: tuple[str, int] | None = None
    gathered: list[ops.Atomic] = field(default_factory=list)
    register_tile: dict[str, int] = field(default_factory=dict)
    trimmed: dict[ops.Load, str] = field(default_factory=dict)
    streams: list[ops.Load] = field(default_factory=list)
    strips: dict[ops.For, int] = field(default_factory=dict)


def given(pairs: tuple[tuple[str, int], ...], axes: list[str]) -> dict[str, int]:
    """What a schedule says by label, by axis."""
    said = dict(pairs)
    return {axis: said[label] for axis in axes for label in labels(axis)[::-1] if label in said}


def power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def padded(size: int) -> int:
    """The next size that is at most 8 times a power of two, so that threads can share it out."""
    unit = max(power_of_two_from(size) // 8, 1)
    return power_of_two_from(size) if size <= 32 else -(-size // unit) * unit


def padded_sizes(steps: Mapping[str, int], products: Products | None) -> dict[str, int]:
    """The positions that threads and matrix instructions need to share out each axis's step."""
    units: dict[str, int] = {}
    for dot, instruction in products.instructions.items() if products else ():
        assert products
        tiled = [axis for axis in dot.result.tile.sizes if steps[axis] > 1]
        for axis in [dot.axis, *tiled] if len(tiled) == 2 else []:
            is_fine = products.has_fine_columns and steps[axis] > instruction.m
            is_narrow = (dot.instruction or is_fine) and axis in free_axes(dot)[1]
            unit = max(
                instruction.k if axis == dot.axis else 0,
                instruction.n if is_narrow else instruction.m,
            )
            units[axis] = max(units.get(axis, 0), unit)
    return {
        axis: step + -step % units[axis] if axis in units and step > 1 else padded(step)
        for axis, step in steps.items()
    }
