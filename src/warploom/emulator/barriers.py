"""The hardware's barriers. Each carries clocks from those who arrive to those who wait."""

from __future__ import annotations

from dataclasses import dataclass, field

from warploom.emulator.clocks import BOTH_MEMORIES, Clocks, blank, join
from warploom.emulator.interpreter import Fault
from warploom.ir.arithmetic import Array

_MBARRIER_LIMIT = 1 << 20
"""Counts of arrivals and of bytes have 20 bits (PTX ISA, "Contents of the mbarrier object")."""


@dataclass
class Meeting:
    """One use of a barrier."""

    expected: int = 0
    """How many warps complete it, or 0 for all that have not exited."""
    warps: list[int] = field(default_factory=list)
    clock: Array = field(default_factory=blank)
    complete: bool = False


class Barrier:
    """A named barrier, or a cluster's. Both count whole warps."""

    def __init__(self, running: set[int]) -> None:
        self.running, self.meeting = running, Meeting()

    def arrive(self, warp: int, clock: Array, expected: int = 0) -> Meeting:
        meeting = self.meeting
        if not meeting.warps:
            meeting.expected = expected
        elif (meeting.expected or len(self.running)) != (expected or len(self.running)):
            raise Fault("the warps at this barrier disagree about how many threads it counts")
        meeting.warps.append(warp)
        meeting.clock = join(meeting.clock, clock)
        self.settle()
        return meeting

    def missing(self, meeting: Meeting) -> int:
        """How many more warps must arrive."""
        if meeting.expected:
            return meeting.expected - len(meeting.warps)
        return len(self.running.difference(meeting.warps))

    def settle(self) -> None:
        """Complete the meeting if an arrival or an exit has left nobody to wait for."""
        if not self.missing(self.meeting):
            self.meeting.complete, self.meeting = True, Meeting()


class Mbarrier:
    """A phase completes once `count` arrivals and all expected bytes have come."""

    def __init__(self, clocks: Clocks, address: int, count: int, stamp: int) -> None:
        if not 0 < count < _MBARRIER_LIMIT:
            raise Fault(f"an mbarrier counts 1 to {_MBARRIER_LIMIT - 1} arrivals, not {count}")
        self.clocks, self.address, self.count, self.stamp = clocks, address, count, stamp
        self.actor = clocks.add_mbarrier()
        self.phase, self.arrivals, self.bytes = 0, count, 0
        self.gathered, self.completed = blank(), blank()
        self.observed = True

    def __str__(self) -> str:
        return (
            f"the mbarrier at shared address {self.address} (phase {self.phase} lacks "
            f"{self.arrivals} of {self.count} arrivals and {self.bytes} bytes)"
        )

    def arrive(self, clock: Array, arrivals: int, expected_bytes: int) -> None:
        if arrivals > self.arrivals:
            raise Fault(f"too many arrivals: {arrivals} more at {self}")
        if not self.observed:
            raise Fault(f"too many arrivals: nobody has waited for the last phase of {self}")
        self._advance(clock, arrivals, expected_bytes)

    def deliver(self, clock: Array, landed_bytes: int) -> None:
        """Count a TMA load. Whoever sees it land also knows what its issuer knew."""
        clock[BOTH_MEMORIES, self.actor] = self.clocks.now
        self._advance(clock, 0, -landed_bytes)

    def excuse(self, missing_bytes: int) -> None:
        self._advance(blank(), 0, -missing_bytes)

    def _advance(self, clock: Array, arrivals: int, expected_bytes: int) -> None:
        self.gathered = join(self.gathered, clock)
        self.arrivals, self.bytes = self.arrivals - arrivals, self.bytes + expected_bytes
        if abs(self.bytes) >= _MBARRIER_LIMIT:
            raise Fault(f"the count of bytes overflows in {self}")
        if not self.arrivals and not self.bytes:
            self.phase, self.arrivals, self.observed = self.phase + 1, self.count, False
            self.completed = self.gathered.copy()

    def passes(self, parity: int) -> bool:
        """Whether the phase before the current one has this parity."""
        return self.phase % 2 != parity

    def observe(self, warp: int) -> None:
        self.clocks.learn(warp, self.completed)
        self.observed = True
