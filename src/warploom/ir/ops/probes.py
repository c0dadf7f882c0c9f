"""Ops that tell when and where a thread runs, and that mark what a trace is to time."""

from __future__ import annotations

from typing import Literal

from warploom.ir.core import Effect, Op, ScalarValue


class GlobalTime(Op, name="global_time", returns="scalar", effects=Effect.STATE, level="threads"):
    """The int64 nanoseconds, above 0, on a clock that all multiprocessors share."""


class Cycles(Op, name="cycles", returns="scalar", effects=Effect.STATE, level="threads"):
    """A uint32 count of the multiprocessor's own cycles. It may skip one as it wraps round."""


class MultiprocessorId(
    Op, name="multiprocessor_id", returns="scalar", effects=Effect.STATE, level="threads"
):
    """The int32 number of the multiprocessor that the thread is on."""


class MbarrierTest(
    Op, name="mbarrier_test", returns="scalar", effects=Effect.STATE, level="threads"
):
    """`mbarrier.test_wait.parity`: true, and the same as a wait, if that would pass at once."""

    address: ScalarValue
    parity: ScalarValue


class Track(Op, name="track", effects=Effect.STATE):
    """The rest of its block is the work of a role, which one thread is to record.

    Lowering says which: the one in which `recorder` is true, if there is one, in each `team`.
    """

    role: str
    teams: int = 1
    recorder: ScalarValue | None = None
    team: ScalarValue | None = None


class Mark(Op, name="mark", effects=Effect.STATE):
    """The start of a loop or a wait that a trace is to time, or its `end` in the same block.

    A wait that does not say `what` for is not timed, and counts as work.
    """

    kind: Literal["loop", "wait", "end"]
    what: str = ""
    op: str = ""
    """The name of the op that waits."""
