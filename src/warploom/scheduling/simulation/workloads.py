"""Any benchmark as a routine whose durations are all known."""

from __future__ import annotations

from dataclasses import replace
from pathlib import PurePath

from warploom.scheduling.actions import Action, HostWalk, Launch, Routine, Sleep, Wait
from warploom.scheduling.config import Benchmark
from warploom.scheduling.custom import KernelCall, Loader
from warploom.scheduling.stock import is_binary, stock_routine
from warploom.targets import Target

_HINT = 'give it "block_duration" in nanoseconds, or give all such workloads --block-duration'


def known_routine(
    benchmark: Benchmark, target: Target, loader: Loader | None, block_duration: float | None
) -> Routine:
    """`block_duration` is for a benchmark that needs one and has none of its own."""
    routine = stock_routine(benchmark) or _users_routine(benchmark, target, loader)
    seconds = block_duration if benchmark.block_duration is None else benchmark.block_duration

    def known(action: Action) -> Action:
        unknown = isinstance(action, Launch) and action.duration is None
        if not (unknown or isinstance(action, HostWalk)):
            return action
        if seconds is None:
            benchmark.node.refuse(f"runs {routine.name}, whose duration is unknown", _HINT)
        return replace(action, duration=seconds) if isinstance(action, Launch) else Sleep(seconds)

    return replace(routine, execute=tuple(map(known, routine.execute)))


def _users_routine(benchmark: Benchmark, target: Target, loader: Loader | None) -> Routine:
    """A Warploom kernel has the launches that it compiles to. Other code counts as one launch."""
    found = loader(benchmark) if loader and not is_binary(benchmark) else None
    name = PurePath(benchmark.filename).name
    plain = Launch(benchmark.node, name, "", benchmark.grid, benchmark.block, mask=benchmark.mask)
    if not isinstance(found, KernelCall):
        return Routine(name, (plain, Wait()), logs_wait=True)
    built = found.kernel.compile(*found.arguments, target=target)
    launches = [
        replace(
            plain,
            name=kernel.name,
            grid=(blocks, 1, 1),
            block=(kernel.threads, 1, 1),
            shared_bytes=kernel.shared_bytes,
            registers=kernel.registers,
        )
        for kernel, blocks in built.grids(*found.arguments)
    ]
    return Routine(found.kernel.__name__, (*launches, Wait()), logs_wait=True)
