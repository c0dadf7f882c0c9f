"""What Warploom asks of a GPU's driver, whoever makes it.

Addresses, streams, events and functions are plain integers. Stream 0 is the default stream.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from warploom.ir.host import TensorMap
from warploom.targets import Target

TENSOR_MAP_BYTES = 128


class BlockShape(NamedTuple):
    """What each block of a launch takes, and how many blocks make a cluster."""

    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    early: bool = False
    """The kernel itself waits for the one before it, so it may start before that one ends."""
    cooperative: bool = False
    """The driver must start all blocks together, or refuse."""


class Device(ABC):
    """One GPU. The methods after `current` must be called within `with device.current():`."""

    platform = "CUDA"
    """Or HIP."""
    index: int
    name: str
    """The card's name, such as "NVIDIA H200"."""
    memory_bytes: int
    driver_version: str
    """The newest version of the vendor's platform that the driver serves, such as "13.0"."""

    def __repr__(self) -> str:
        return f"GPU {self.index} ({self.name})"

    @property
    @abstractmethod
    def target(self) -> Target:
        """The device table's entry for this chip, corrected by the driver's answers."""

    @abstractmethod
    def runs(self, target: Target) -> bool:
        """Whether binaries for a target run here."""

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Makes this the calling thread's device, and afterwards puts back what was before.

        A context of this device that is current already stays so, since it owns stream 0.

        It may be entered again and again, but by one thread at a time.
        """

    @abstractmethod
    def load(self, image: bytes, name: str, shared_bytes: int = 0) -> int:
        """A kernel of a binary. The binary stays loaded, as a captured graph may hold it."""

    @abstractmethod
    def resident_blocks(self, function: int, block: BlockShape) -> int:
        """How many blocks of a kernel the whole chip holds at once, in whole clusters."""

    def multiprocessors_of(self, stream: int) -> int:
        """How many multiprocessors a stream's work may use."""
        return self.target.multiprocessors

    def likely_multiprocessors_of(self, stream: int) -> int:
        """The same at less cost, but wrong for a new stream that has a destroyed one's handle."""
        return self.target.multiprocessors

    @abstractmethod
    def launcher(
        self, function: int, grid: int, block: BlockShape, parameters: Sequence[int]
    ) -> Callable[[int], None]:
        """A function that launches a kernel on a stream, for one thread at a time.

        `parameters` are the host addresses of the kernel's parameters, read at each launch.
        """

    @abstractmethod
    def encode_map(self, destination: int, tensor_map: TensorMap, address: int) -> None:
        """Write a tensor map for the tensor at `address` to host memory aligned to its size."""

    @abstractmethod
    def move_map(self, destination: int, address: int) -> None:
        """Point an encoded tensor map at another tensor of the same shape and strides."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """Memory on a 256-byte boundary, which `free` gives back to the system."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def allocate_on(self, stream: int, size: int) -> int:
        """Memory on a 256-byte boundary for later work on a stream. A graph can capture this."""

    @abstractmethod
    def free_on(self, stream: int, address: int) -> None:
        """Give memory from `allocate_on` back once the stream's work so far is done."""

    def stamped_on(self, stream: int, size: int, restored: bool = False) -> int | None:
        """Memory that starts as zeros and is kept for a stream's launches, if any can be.

        Launches that leave it `restored` to zeros have theirs apart from those that stamp it.
        """
        return None

    @abstractmethod
    def fill(self, stream: int, address: int, size: int, byte: int = 0) -> None:
        """Set each byte of some memory, in order with a stream."""

    @abstractmethod
    def upload(self, address: int, source: int, size: int) -> None:
        """Copy host memory to the device, in order with the default stream."""

    @abstractmethod
    def download(self, destination: int, address: int, size: int) -> None:
        """Copy device memory to the host, after the default stream's work so far."""

    @abstractmethod
    def synchronize(self, stream: int) -> None:
        """Wait for a stream's work."""

    @abstractmethod
    def is_capturing(self, stream: int) -> bool:
        """Whether a stream's work goes into a graph instead of running."""

    @abstractmethod
    def order(self, first: int, then: int) -> None:
        """Make later work on the stream `then` wait for the work so far on `first`."""

    @abstractmethod
    def create_event(self, stream: int = 0) -> int:
        """An event that can be recorded on a stream."""

    @abstractmethod
    def destroy_event(self, event: int) -> None: ...

    @abstractmethod
    def record(self, event: int, stream: int) -> None: ...

    @abstractmethod
    def seconds_between(self, start: int, stop: int) -> float:
        """The time from one recorded event to another, once the second has happened."""
