"""Calls that run on the CPU."""

from __future__ import annotations

import os
import warnings

from warploom import runtime
from warploom.errors import ArgumentError
from warploom.ir import Program, host
from warploom.jit.arguments import Call
from warploom.targets import Target, get_target, limits

TARGET = get_target("sm_90a")
"""What is compiled for where no GPU says otherwise."""
_announced = False


class EmulationWarning(UserWarning):
    """Kernels run on the emulator. This is said once in a process."""


def reason() -> str:
    """Why host arrays go to the emulator, or nothing if they go to a GPU."""
    if os.environ.get("WARPLOOM_EMULATE", "0") not in ("", "0"):
        return "WARPLOOM_EMULATE is set"
    return runtime.why_no_device()


def target_for(call: Call, target: Target | str | None) -> Target:
    """The target that is asked for, or else that of the GPU or the emulator that gets the call."""
    if target is None:
        emulated = call.device is None and reason()
        return TARGET if emulated else runtime.get_device(call.device or 0).target
    return target if isinstance(target, Target) else get_target(target)


def announce(why: str, stacklevel: int) -> None:
    global _announced
    if not _announced:
        _announced = True
        message = f"kernels run on the {TARGET.name} emulator, which is slow: {why}"
        warnings.warn(message, EmulationWarning, stacklevel=stacklevel + 1)


def emulate(program: Program, call: Call, target: Target, block_order: int | None = None) -> None:
    """Run a program of any stage on a call's host arrays."""
    from warploom import emulator

    if call.device is not None:
        raise ArgumentError(
            f"{next(iter(call.views))} is on GPU {call.device}, out of the emulator's reach",
            hint="pass host arrays",
        )
    if program.level == "threads":
        for op, grid, _ in host.run(program, call.host_values).launches:
            limits.blocks_to_start(op, target, grid, resident=max(grid, op.cluster))
    values = [x.numpy() if isinstance(x, runtime.View) else x for x in call.runtime_values]
    emulator.run(program, values, lanes=target.lanes, block_order=block_order)
