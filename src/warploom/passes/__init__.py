"""The passes, in the order that they run. Each one's file shows the IR before and after."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

from warploom.ir import Program
from warploom.passes.context import Context


class Pass(NamedTuple):
    """`Pass("layout", "a-b")` is the function `a_b` of the module `layout/a_b.py`.

    It is imported when it first runs, since a kernel found in the disk cache needs few passes.
    """

    folder: str
    name: str

    def run(self, program: Program, context: Context) -> None:
        name = self.name.replace("-", "_")
        getattr(import_module(f"{__name__}.{self.folder}.{name}"), name)(program, context)


def _passes(folder: str, *names: str) -> tuple[Pass, ...]:
    return tuple(Pass(folder, name) for name in names)


PREPARE = (
    *_passes("simplify", "canonicalize", "cse", "fuse", "outline", "guard-writes"),
    *_passes("simplify", "pad-rows", "one-pass", "unroll-windows"),
)
"""These depend on the program alone."""

CHOOSE = (
    *_passes("schedule", "split-topk", "persist", "unflatten-sums", "flatten-axes"),
    *_passes("schedule", "cover", "walk-scans", "reread"),
    *_passes("schedule", "prepare-operands", "orient", "forward-stores"),
    *_passes("schedule", "split-reduction", "tile-grid"),
    *_passes("simplify", "extremes-first"),
    *_passes("schedule", "walk-rows", "tile", "choose-grain", "strip-mine"),
    *_passes("simplify", "drop-facts"),
)
"""These read the schedule and the sizes, and write every choice into the program."""

LOWER = (
    *_passes("schedule", "coarsen", "share-loads", "merge-accesses", "mask-edges", "reverse-loops"),
    *_passes("grid", "spread-scans", "distribute", "log-reports", "privatize"),
    *_passes("simplify", "share-totals", "defer-reductions", "hoist"),
    *_passes("layout", "infer-layouts", "defer-exchanges"),
    *_passes("pipeline", "promote-sums"),
    *_passes("layout", "promote-shared"),
    *_passes("pipeline", "pipeline"),
    *_passes("simplify", "fold-scales"),
    *_passes("grid", "dynamic-scheduler"),
    *_passes("layout", "free-warps", "allocate-shared", "insert-barriers", "vectorize"),
    *_passes("layout", "realign"),
    *_passes("layout", "batch-loads"),
    *_passes("lower", "lower-to-threads", "overlap-launches", "prefetch-l2", "defer-shuffles"),
    *_passes("lower", "fold-exponents", "skip-selects", "expand-math", "unroll"),
)
"""These depend on the program and the target."""

PASSES = PREPARE + CHOOSE + LOWER


def run(
    program: Program,
    context: Context,
    passes: Sequence[Pass] = PASSES,
    after: Callable[[str, Program], None] | None = None,
) -> None:
    """Transform a program in place, and show it to `after` when each pass is done."""
    for step in passes:
        step.run(program, context)
        if after:
            after(step.name, program)


__all__ = ["CHOOSE", "LOWER", "PASSES", "PREPARE", "Context", "Pass", "run"]
