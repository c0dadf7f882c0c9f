"""Whether an op stays within what a chip has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from warploom.errors import LimitError
from warploom.ir import ops
from warploom.ir.core import Op


class Instruction(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def family(self) -> str: ...


class Limits(Protocol):
    """What the verifier reads of a chip. `targets.Target` has all of it."""

    @property
    def name(self) -> str: ...
    @property
    def lanes(self) -> int: ...
    @property
    def threads_per_block(self) -> int: ...
    @property
    def shared_per_block(self) -> int: ...
    @property
    def blocks_per_cluster(self) -> int: ...
    @property
    def matrix(self) -> Sequence[Instruction]: ...
    @property
    def async_copy(self) -> bool: ...
    @property
    def vector_atomics(self) -> bool: ...
    @property
    def ldmatrix(self) -> bool: ...
    @property
    def stmatrix(self) -> bool: ...
    @property
    def early_launch(self) -> bool: ...
    @property
    def tma(self) -> bool: ...


def check_limits(op: Op, limits: Limits) -> None:
    if isinstance(op, ops.Launch):
        _check_launch(op, limits)
    elif feature := _lacking(op, limits):
        problem = f"{op.name} needs {feature}, which {limits.name} does not have"
        raise LimitError(problem, op.location, "compile the kernel for this target")


def _check_launch(launch: ops.Launch, limits: Limits) -> None:
    threads = launch.warps * limits.lanes
    needs = (
        (threads, limits.threads_per_block, "threads a block", "use fewer warps or teams"),
        (
            launch.shared_bytes,
            limits.shared_per_block,
            "bytes of shared memory a block",
            "use smaller tiles or fewer stages",
        ),
        (launch.cluster, limits.blocks_per_cluster, "blocks a cluster", "use a smaller cluster"),
    )
    for needed, limit, what, hint in needs:
        if needed > limit:
            problem = f"the kernel needs {needed} {what}, but {limits.name} allows {limit}"
            raise LimitError(problem, launch.location, hint)


def _lacking(op: Op, limits: Limits) -> str | None:
    """The hardware feature that an op needs, if the chip lacks it."""
    match op:
        case ops.TensorMap() | ops.PrefetchMap() | ops.TmaLoad() | ops.TmaStore() | ops.CopyOut():
            return None if limits.tma else "TMA"
        case ops.CopyOutSlot() | ops.Pipeline(engine="tma" | "store"):
            return None if limits.tma else "TMA"
        case (
            ops.MbarrierInit() | ops.MbarrierArrive() | ops.MbarrierComplete() | ops.MbarrierWait()
        ):
            return None if limits.blocks_per_cluster > 1 or limits.tma else "mbarriers"
        case ops.SetRegisters():
            return None if limits.tma else "the register controls that come with TMA"
        case ops.WaitGroup(queue="bulk") | ops.CommitGroup(queue="bulk"):
            return None if limits.tma else "TMA"
        case ops.Pipeline() | ops.CopyAsync() | ops.WaitGroup() | ops.CommitGroup(queue="copy"):
            return None if limits.async_copy else "cp.async"
        case ops.GridDependency() | ops.PrefetchGlobal():
            return None if limits.early_launch else "programmatic dependent launch"
        case ops.AtomicGlobal() if op.vector:
            return None if limits.vector_atomics else "vector atomics"
        case ops.LoadMatrix():
            return None if limits.ldmatrix else "ldmatrix"
        case ops.StoreMatrix():
            return None if limits.stmatrix else "stmatrix"
        case ops.Mma():
            return None if any(one.family == "mma" for one in limits.matrix) else "mma.sync"
        case ops.Wmma() | ops.Mfma():
            return None if any(one.family == op.name for one in limits.matrix) else op.name.upper()
        case ops.Wgmma() | ops.WgmmaFence() | ops.CommitGroup():
            return None if any(one.family == "wgmma" for one in limits.matrix) else "wgmma"
        case ops.Dot(instruction=name) if name:
            return None if any(one.name == name for one in limits.matrix) else name
    return None
