"""Runs a program on the CPU after any pass, and reports what would go wrong on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from random import Random

import numpy as np

# Importing a module of ops registers its handlers.
from warploom.emulator import (  # noqa: F401
    accesses,
    amd,
    collectives,
    control,
    fragments,
    machine,
    probes,
    registers,
    reordering,
    reports,
    staging,
    synchronisation,
    tensors,
    tiles,
    tma,
    values,
    wgmma,
)
from warploom.emulator.arguments import Argument, accept
from warploom.emulator.interpreter import Frame, Run, execute
from warploom.emulator.waiting import finish
from warploom.errors import ArgumentError
from warploom.ir import Program, logs, ops

__all__ = ["run"]


def run(
    program: Program,
    arguments: Sequence[Argument],
    *,
    lanes: int = 32,
    tile: int = 32,
    resident: int = 2,
    block_order: int | None = None,
    most_trips: float = inf,
) -> None:
    """Run a program on NumPy arrays, which it updates in place, and numbers.

    A warp has `lanes` threads, an axis whose size is not chosen yet has tiles of `tile`, and a
    persistent launch starts at most `resident` clusters. `block_order` seeds a shuffle of the
    blocks, and adds up to three to `resident`. A fault raises `EmulationError`, as do more than
    `most_trips` iterations of all `for` loops together.
    """
    parameters = program.body.arguments
    if len(arguments) != len(parameters):
        raise ArgumentError(
            f"{program.name} takes {len(parameters)} arguments, and got {len(arguments)}"
        )
    call = Run(program.level, program.masked, lanes, tile, resident, most_trips)
    if block_order is not None:
        call.chance = Random(block_order)
        call.resident += call.chance.randrange(4)
    host = Frame(call, program.name, {})
    for parameter, argument in zip(parameters, arguments, strict=True):
        host.values[parameter] = accept(call, parameter, argument)
    for check in program.body.find(ops.SameSize):
        if check.source in host.values and check.tensor in host.values:
            tensors.same_size(host, check)
    with np.errstate(all="ignore"):
        try:
            finish(execute(host, program.body))
        finally:
            # What was printed helps to explain a fault, and a failed assert may be its cause.
            logs.deliver(reports.heard(host, program.body))
