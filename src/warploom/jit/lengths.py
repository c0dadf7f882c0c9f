"""Leaves the extent of a `whole` axis to run time, where one pass along it does all the work.

That is tried for an axis that one dot makes and another contracts, with a maximum between them. Its
extent is as a rule the length of a sequence, which changes from call to call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from warploom import language, passes
from warploom.errors import WarploomError
from warploom.ir import Program, ops
from warploom.ir.rewrite import clone_program
from warploom.targets import get_target


def open_lengths(
    function: Callable[..., Any], arguments: Sequence[object], pinned: language.Traced
) -> tuple[language.Traced, Program | None]:
    """The trace to compile, with its program after `PREPARE` if that has been needed."""
    body = pinned.program.body
    dots = body.find(ops.Dot)
    axes = {op.axis for op in body.find(ops.Reduce) if op.kind in ("max", "min")}
    axes &= {dot.axis for dot in dots} & {axis for dot in dots for axis in dot.result.tile.sizes}
    numbers = [number for number, op in enumerate(body.find(ops.Whole)) if op.axis in axes]
    if not numbers or pinned.doubts:
        return pinned, None
    try:
        traced = language.trace(function, arguments, numbers)
        prepared = clone_program(traced.program)
        passes.run(prepared, passes.Context(get_target("sm_90a")), passes.PREPARE)  # Any will do.
    except WarploomError:
        return pinned, None
    return (pinned, None) if traced.doubts else (traced, prepared)
