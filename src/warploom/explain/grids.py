"""Launches that leave most of the chip idle."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from warploom.errors import Location, WarploomError
from warploom.explain.remarks import last_with
from warploom.ir import Program, constant_of, host, ops
from warploom.ir.arithmetic import Number
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.reductions import shared_reduction, why_not_shared
from warploom.passes.context import Remark
from warploom.targets import Target


def grid_remarks(
    stages: Sequence[Program], arguments: Sequence[host.Strided | Number], target: Target
) -> Iterator[Remark]:
    """Brief launches beside the main one, which clear an output or finish a sum, are left out."""
    try:
        launches = host.run(stages[-1], arguments).launches
    except WarploomError:
        return  # A call with these arguments is refused, and launches nothing.
    grids: dict[Location, int] = {}
    for launch, grid, _ in launches:
        grids[launch.location] = max(grid, grids.get(launch.location, 0))
    tiled = last_with(ops.Parallel, stages)
    loops = {loop.location: loop for loop in reversed([*outer_loops(tiled)])} if tiled else {}
    widest = max(reversed(grids), key=grids.__getitem__, default=None)
    for location, blocks in grids.items():
        loop = loops.get(location)
        if loop and 2 * blocks < target.multiprocessors and (location == widest or _lasts(loop)):
            count = f"{blocks} block{'s' * (blocks > 1)}"
            text = f"only {count} for {target.multiprocessors} multiprocessors at these sizes"
            yield Remark(location, "grid", f"{text}; try {' or '.join(_remedies(loop))}")
            yield from _unsplit(loop)


def _unsplit(loop: ops.Parallel) -> Iterator[Remark]:
    """Why a lone serial loop that looks like a reduction is not one."""
    match [op for op in loop.body.find(ops.For) if op.axis]:
        case [serial] if not serial.body.find(ops.Store) and (why := why_not_shared(serial, loop)):
            yield Remark(serial.location, "grid", f"blocks cannot share this loop: {why}")


def _lasts(loop: ops.Parallel) -> bool:
    return any(isinstance(op, ops.For | ops.While | ops.Dot) for op in loop.body.walk())


def _remedies(loop: ops.Parallel) -> Iterator[str]:
    """The axes that start with an underscore are the compiler's own. A schedule has no primes."""
    steps = zip(loop.axes, map(constant_of, loop.steps), strict=True)
    if tiled := [axis for axis, step in steps if axis and axis[0] != "_" and step != 1]:
        yield f"smaller tiles ({', '.join(tiled)})".replace("'", "")
    if reduction := shared_reduction(loop):
        yield f"a schedule that splits {reduction.loop.axis}".replace("'", "")
    yield "more parallel work in one call"
