"""A block's shared memory, with a record for each byte of who wrote it and who has read it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from warploom.emulator.clocks import FENCED, ORDERED, Agent, Clocks
from warploom.emulator.interpreter import Fault
from warploom.ir.arithmetic import FUNCTIONS, Array

BASE = 1024
"""The address of the first byte."""
CHUNK = 16
"""The bytes that swizzles, TMA and the matrix instructions keep together."""


UNSTATED = -1


def swizzled(addresses: Array, span: int) -> Array:
    """Bits 7 and up of an address, XORed into bits 4 and up: one, two or three of them."""
    return addresses ^ ((addresses >> 3) & (span - CHUNK)) if span else addresses


class Access(NamedTuple):
    """Pieces of `width` bytes that one op reads or writes."""

    addresses: Array
    width: int
    threads: Array
    """Who asks for each piece. It broadcasts against the addresses, and may add a dimension."""
    actors: Array | int
    """Whose access each piece is."""
    stamp: int
    proxy: bool = False
    """It reads through the asynchronous proxy, as TMA and wgmma do."""
    swizzle: int = UNSTATED
    """The swizzle that a tensor map or a descriptor names."""


class SharedMemory:
    """A byte's *mark* packs its last write: the stamp, then 16 bits each of actor and thread."""

    def __init__(self, size: int, clocks: Clocks) -> None:
        self.size, self.clocks = size, clocks
        padded = -(-size // BASE) * BASE
        self.data, self.marks = np.zeros(padded, np.uint8), np.zeros(padded, np.int64)
        self.reads: defaultdict[int, Array] = defaultdict(lambda: np.zeros(padded, np.int32))
        """For each actor, the stamp of its last read of each byte."""
        self.updates: defaultdict[int, Array] = defaultdict(lambda: np.zeros(padded, np.int32))
        """The same for its atomic updates."""
        self.swizzles = np.full(padded // CHUNK, UNSTATED, np.int16)
        """For each chunk, the swizzle that it was last written with."""
        self.last_read: dict[int, int] = {}

    def read(self, access: Access) -> Array:
        """The bytes of each piece."""
        pieces, width = self._pieces(access), access.width
        marks = self._marks(pieces, width)
        self._check_written(access, marks)
        self._check_writes(access, marks, "reads")
        self._check_updates(access, pieces)
        if access.swizzle != UNSTATED:
            self._check_swizzle(access, self.swizzles[pieces * width // CHUNK])
        if isinstance(access.actors, int):
            self._note_read(access.actors, pieces, access)
        else:
            for actor in np.unique(access.actors).tolist():
                self._note_read(actor, pieces[access.actors == actor], access)
        return self.data.reshape(-1, width).take(pieces, axis=0)

    def write(self, access: Access, values: Array) -> None:
        """Store an array, which has the pieces' bytes one after the other."""
        pieces, width = self._pieces(access), access.width
        if (marks := self._marks(pieces, width)).any():
            self._check_writes(access, marks, "overwrites")
            self._check_reads(access, pieces)
            self._check_updates(access, pieces)
        data = self.data.reshape(-1, width)
        data[pieces] = new = values.ravel().view(np.uint8).reshape(-1, width)
        if (lost := data.take(pieces, axis=0) != new).any():
            raise Fault(f"race: it writes two values to shared address {_first(access, lost)}")
        mark = access.stamp << 32 | access.actors << 16 | access.threads
        self.marks.reshape(-1, width)[pieces] = mark[:, None]
        self.swizzles[pieces * width // CHUNK] = access.swizzle

    def update(self, access: Access, combiner: str, values: Array) -> None:
        """Combine values in atomically. Updates race with reads and writes, but not each other."""
        pieces, width = self._pieces(access), access.width
        marks = self._marks(pieces, width)
        self._check_written(access, marks)
        self._check_writes(access, marks, "updates")
        self._check_reads(access, pieces)
        combine: Any = FUNCTIONS[combiner].compute
        combine.at(self.data.view(values.dtype), pieces, values)
        for actor in np.unique(access.actors).tolist():
            self.updates[actor].reshape(-1, width)[pieces[access.actors == actor]] = access.stamp

    def _check_updates(self, access: Access, pieces: Array) -> None:
        warps = access.threads[..., None] // self.clocks.lanes
        for actor, marks in self.updates.items():
            stamps = marks.reshape(-1, access.width).take(pieces, axis=0)
            if (early := stamps > self.clocks.known[warps, ORDERED, actor]).any():
                raise Fault(
                    f"race: it uses shared address {_first(access, early)}, which "
                    f"{self.clocks.describe(actor, _where(early, stamps))} updates, with no "
                    "barrier in between"
                )

    def _check_swizzle(self, access: Access, written: Array) -> None:
        if (wrong := (written != UNSTATED) & (written != access.swizzle)).any():
            raise Fault(
                f"wrong swizzle: it reads shared address {access.addresses[wrong][0]} with a "
                f"swizzle of {access.swizzle} bytes, and TMA wrote it with {written[wrong][0]}"
            )

    def _check_written(self, access: Access, marks: Array) -> None:
        if not marks.all():
            raise Fault(
                f"uninitialised: it reads shared address {_first(access, marks == 0)}, which "
                "nothing has written",
                "if another thread or a copy writes it, a barrier or a wait is missing",
            )

    def last_write(self, address: int, width: int) -> tuple[int, int, int]:
        """The stamp, actor and thread of the latest write to any of some bytes."""
        mark = int(self.marks[address - BASE : address - BASE + width].max())
        return mark >> 32, mark >> 16 & 0xFFFF, mark & 0xFFFF

    def _pieces(self, access: Access) -> Array:
        offsets, width = access.addresses - BASE, access.width
        if (outside := (offsets < 0) | (offsets > self.size - width)).any():
            raise Fault(
                f"out of bounds: {width} bytes at shared address {access.addresses[outside][0]}, "
                f"and the block has {self.size} bytes from address {BASE}"
            )
        pieces: Array = offsets // width
        if (misaligned := pieces * width != offsets).any():
            address = access.addresses[misaligned][0]
            raise Fault(f"misaligned: shared address {address} is no multiple of {width}")
        return pieces

    def _marks(self, pieces: Array, width: int) -> Array:
        """The marks of each piece's bytes, or one for each piece where that says it all."""
        marks = self.marks.reshape(-1, width).take(pieces, axis=0)
        return marks[:, :1] if (marks == marks[:, :1]).all() else marks

    def _note_read(self, actor: int, pieces: Array, access: Access) -> None:
        self.reads[actor].reshape(-1, access.width)[pieces] = access.stamp
        self.last_read[actor] = access.stamp

    def _check_writes(self, access: Access, marks: Array, verb: str) -> None:
        """Fault unless the last write to each byte is over."""
        clocks, threads = self.clocks, access.threads[..., None]
        stamps, actors, warps = marks >> 32, marks >> 16 & 0xFFFF, threads // clocks.lanes
        early = stamps > clocks.known[warps, ORDERED, actors]
        if early.any():
            early &= (marks & 0xFFFF != threads) | (stamps > clocks.private[actors])
        if early.any():
            actor, stamp, warp = (_where(early, each) for each in (actors, stamps, warps))
            landed = stamp <= clocks.private[actor]
            raise Fault(
                f"race: {clocks.warp_name(warp)} {verb} shared address {_first(access, early)}, "
                f"which {clocks.describe(actor, stamp)} writes, "
                + ("with no barrier in between" if landed else "and that copy may not have landed")
            )
        if access.proxy and (ordinary := actors < clocks.actor(Agent.BULK, 0)).any():
            unfenced = ordinary & (stamps > clocks.known[warps, FENCED, actors])
            if unfenced.any():
                writer = clocks.describe(_where(unfenced, actors), _where(unfenced, stamps))
                raise Fault(
                    f"missing proxy fence: it reads shared address {_first(access, unfenced)}, "
                    f"which {writer} writes, with no proxy fence in between"
                )

    def _check_reads(self, access: Access, pieces: Array) -> None:
        """Fault unless every read of each byte is over. Those of the same warp count as over."""
        clocks, warps = self.clocks, access.threads // self.clocks.lanes
        least = clocks.known[np.unique(warps), ORDERED].min(axis=0).tolist()
        for actor, last in self.last_read.items():
            if last <= least[actor]:
                continue
            stamps = self.reads[actor].reshape(-1, access.width).take(pieces, axis=0)
            known = np.where(warps == actor, last, clocks.known[warps, ORDERED, actor])
            if (early := stamps > known[:, None]).any():
                writer = clocks.warp_name(_where(early, warps[:, None]))
                reader = clocks.describe(actor, _where(early, stamps))
                raise Fault(
                    f"race: a buffer is refilled too early: {writer} overwrites shared address "
                    f"{_first(access, early)}, which {reader} may still be reading"
                )


def _where(wrong: Array, values: Array) -> int:
    """The value at the first place that is wrong."""
    return int(np.broadcast_to(values, wrong.shape)[wrong][0])


def _first(access: Access, wrong: Array) -> int:
    """The address of the first byte that is wrong."""
    return _where(wrong, access.addresses[:, None] + np.arange(wrong.shape[-1]))
