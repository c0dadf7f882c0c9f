"""Thread-level ops that tell when and where a thread runs."""

from __future__ import annotations

from warploom.ir.core import Effect, Op


class GlobalTime(Op, name="global_time", returns="scalar", effects=Effect.STATE, level="threads"):
    """The int64 nanoseconds, above 0, on a clock that all multiprocessors share."""


class MultiprocessorId(
    Op, name="multiprocessor_id", returns="scalar", effects=Effect.STATE, level="threads"
):
    """The int32 number of the multiprocessor that the thread is on."""
