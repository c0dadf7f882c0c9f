"""What a stock workload does, as data. The runner performs it and the simulator predicts it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from numpy.typing import NDArray

from warploom.runtime.streams import Dimensions
from warploom.scheduling.masks import Mask
from warploom.targets import Target
from warploom.trace.documents import Node

MOST_BLOCKS = 1 << 22
"""In one launch, and in one log."""
RECORD_BYTES = 24
"""A block's start, end and SM, as three 64-bit integers."""
_MOST_ALONG_Y_AND_Z = 65535


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that lasts for the whole run."""

    size: int
    on_host: bool = False
    contents: Callable[[], NDArray[Any]] | None = None


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel whose blocks record their times."""

    node: Node
    """What asks for it."""
    name: str
    entry: str
    grid: Dimensions
    block: Dimensions
    arguments: tuple[int | Buffer, ...] = ()
    shared_bytes: int = 0
    duration: float | None = None
    """The seconds that each block takes, if that is known."""
    mask: Mask | None = None
    registers: int = 0
    """For each thread, where they can limit how many blocks fit."""

    @property
    def blocks(self) -> int:
        return prod(self.grid)

    @property
    def threads(self) -> int:
        return prod(self.block)

    def check(self, target: Target) -> None:
        limits = (
            ("threads a block (thread_count)", self.threads, 1, target.threads_per_block),
            ("blocks (block_count)", self.blocks, 1, MOST_BLOCKS),
            ("blocks along y or z", max(self.grid[1:]), 1, _MOST_ALONG_Y_AND_Z),
            ("bytes of shared memory a block", self.shared_bytes, 0, target.shared_per_block),
        )
        for what, asked, least, most in limits:
            if not least <= asked <= most:
                self.node.refuse(f"asks for {asked:,} {what}; the range is {least} to {most:,}")


class Copy(NamedTuple):
    destination: Buffer
    source: Buffer
    size: int
    in_stream: bool = True
    """If not, it is the synchronous call, which uses the NULL stream."""


class Fill(NamedTuple):
    buffer: Buffer
    in_stream: bool = True


class Allocate(NamedTuple):
    size: int
    on_host: bool


class Free(NamedTuple):
    """The newest allocation."""

    on_host: bool


class Sleep(NamedTuple):
    seconds: float


class Wait(NamedTuple):
    """For the workload's stream, or for all work on the device."""

    device: bool = False


class HostWalk(NamedTuple):
    """Dependent loads by the CPU, round a ring of indices."""

    ring: Buffer
    loads: int


Action = Launch | Copy | Fill | Allocate | Free | Sleep | Wait | HostWalk


@dataclass(frozen=True)
class Routine:
    """One iteration. After `copy_out`, the blocks' records are fetched and awaited."""

    name: str
    execute: tuple[Action, ...]
    copy_in: tuple[Action, ...] = ()
    copy_out: tuple[Action, ...] = ()
    setup: tuple[Action, ...] = ()
    """Done once, and not logged."""
    null_stream: bool = False
    """`execute` uses the NULL stream instead of the workload's own."""
    logs_wait: bool = False
    """The end of `execute` is logged as its kernels' third launch time."""

    @property
    def launches(self) -> list[Launch]:
        return [action for action in self.execute if isinstance(action, Launch)]

    def __iter__(self) -> Iterator[Action]:
        return iter((*self.setup, *self.copy_in, *self.execute, *self.copy_out))
