"""Finds registers that are used before they are ready: a missing wait, or too short a stall.

It reports only what ptxas never does, so silence is no proof that code is safe.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from warploom.sass.encoding.table import Habits
from warploom.sass.errors import Notice
from warploom.sass.instruction import Instruction
from warploom.sass.timing.stalls import short_stalls
from warploom.sass.timing.waits import missing_waits

MAX_NOTICES = 100
"""For one kernel."""


def check(
    code: Sequence[Instruction], jumps: Mapping[int, int], habits: Mapping[str, Habits]
) -> list[Notice]:
    """`jumps` gives the position of the target for the position of each direct branch."""
    found = {**short_stalls(code, habits), **missing_waits(code, jumps, MAX_NOTICES)}
    notices = [Notice(text, each.statement.location) for each, text in found.items()]
    return sorted(notices, key=lambda notice: notice.location[:3])[:MAX_NOTICES]
