"""How many blocks a multiprocessor holds at once, what limits them, and what would let in more.

Every rule reads the device table and none the vendor. On NVIDIA's chips the answers are those of
`cuda_occupancy.h` for a kernel that may use all of the shared memory.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, NamedTuple

from warploom.errors import ArgumentError
from warploom.targets.table import Target


class Demand(NamedTuple):
    """What one block asks for."""

    threads: int
    registers: int = 0
    """For each thread."""
    shared_bytes: int = 0
    """Static and dynamic together."""
    barriers: int = 1
    scalar_registers: int = 0
    """AMD's SGPRs, for each warp."""


class Step(NamedTuple):
    """The least that a block must give up for more blocks to fit."""

    blocks: int
    at_most: dict[str, int]
    """The fields of `Demand` that must all shrink, each with its largest value that will do."""

    def __str__(self) -> str:
        cuts = [f"{amount:,} {_UNITS[field]}" for field, amount in self.at_most.items()]
        fit = "1 block fits" if self.blocks == 1 else f"{self.blocks} blocks fit"
        return f"{fit} with at most {' and '.join(cuts)}"


_UNITS = {
    "threads": "threads a block",
    "registers": "registers a thread",
    "shared_bytes": "bytes of shared memory",
    "barriers": "barriers",
    "scalar_registers": "scalar registers a warp",
}
_RELIEF = {
    "warps": "threads",
    "registers": "registers",
    "shared memory": "shared_bytes",
    "barriers": "barriers",
    "scalar registers": "scalar_registers",
}
"""For each resource, the field of `Demand` that uses it up."""


@dataclass(frozen=True)
class Occupancy:
    """One multiprocessor filled with equal blocks. None fits if `blocks` is 0."""

    target: Target
    demand: Demand

    @property
    def warps_per_block(self) -> int:
        return -(-self.demand.threads // self.target.lanes)

    @property
    def allocated_registers(self) -> int:
        """The registers that each of a block's warps takes from its partition."""
        return _round_up(self.demand.registers, self.target.register_unit) * self.target.lanes

    @property
    def allocated_shared_bytes(self) -> int:
        """The shared memory that a block takes, with the system's part."""
        target = self.target
        return _round_up(self.demand.shared_bytes + target.shared_reserved, target.shared_unit)

    @property
    def limits(self) -> dict[str, int]:
        """The blocks that each resource would allow by itself. Unused ones are left out."""
        target, demand = self.target, self.demand
        limits = {"warps": self.most_warps // self.warps_per_block}
        if demand.threads > target.threads_per_block:
            limits["warps"] = 0
        if demand.registers > target.registers_per_thread:
            limits["registers"] = 0
        elif demand.registers:
            partition = target.registers_per_multiprocessor // target.partitions
            warps = partition // self.allocated_registers * target.partitions
            limits["registers"] = warps // self.warps_per_block
        if demand.shared_bytes > target.shared_per_block:
            limits["shared memory"] = 0
        elif allocated := self.allocated_shared_bytes:
            limits["shared memory"] = target.shared_per_multiprocessor // allocated
        if demand.barriers and target.barriers_per_multiprocessor:
            limits["barriers"] = target.barriers_per_multiprocessor // demand.barriers
        if demand.scalar_registers and target.scalar_registers_per_partition:
            warps = target.scalar_registers_per_partition // demand.scalar_registers
            limits["scalar registers"] = warps * target.partitions // self.warps_per_block
        return limits | {"blocks": target.blocks_per_multiprocessor}

    @property
    def blocks(self) -> int:
        return min(self.limits.values())

    @property
    def warps(self) -> int:
        return self.blocks * self.warps_per_block

    @property
    def most_warps(self) -> int:
        return self.target.threads_per_multiprocessor // self.target.lanes

    @property
    def fraction(self) -> float:
        return self.warps / self.most_warps

    @property
    def limited_by(self) -> tuple[str, ...]:
        """The keys of `limits` that allow no further block."""
        blocks = self.blocks
        return tuple(resource for resource, limit in self.limits.items() if limit == blocks)

    @property
    def next_step(self) -> Step | None:
        """What would let more warps in, or None if no saving would."""
        if self.blocks and {"warps", "blocks"} & set(self.limited_by):
            return None
        wanted, fewer, at_most = self.blocks + 1, self, {}
        for resource, field in _RELIEF.items():
            if fewer.limits.get(resource, wanted) < wanted:
                at_most[field] = fewer._most(resource, wanted)
                fewer = fewer._with(field, at_most[field])
        return Step(fewer.blocks, at_most)

    def _with(self, field: str, amount: int) -> Occupancy:
        return Occupancy(self.target, self.demand._replace(**{field: amount}))

    def _most(self, resource: str, wanted: int) -> int:
        """The largest demand on a resource with which it allows `wanted` blocks."""
        field = _RELIEF[resource]

        def too_much(amount: int) -> bool:
            return self._with(field, amount).limits[resource] < wanted

        return bisect_left(range(1, getattr(self.demand, field) + 1), True, key=too_much)

    def to_json(self) -> dict[str, Any]:
        step = self.next_step
        return {
            "target": self.target.name,
            **self.demand._asdict(),
            "blocks": self.blocks,
            "warps": self.warps,
            "most_warps": self.most_warps,
            "fraction": self.fraction,
            "limits": self.limits,
            "limited_by": list(self.limited_by),
            "next_step": step and step._asdict(),
        }

    def __str__(self) -> str:
        blocks = "1 block" if self.blocks == 1 else f"{self.blocks} blocks"
        return (
            f"{blocks} and {self.warps} of {self.most_warps} warps a multiprocessor "
            f"({self.fraction:.0%}), limited by {' and '.join(self.limited_by)}"
        )


def occupancy(
    target: Target,
    threads: int,
    registers: int = 0,
    shared_bytes: int = 0,
    barriers: int = 1,
    scalar_registers: int = 0,
) -> Occupancy:
    """The occupancy of blocks of `threads` threads, each thread with `registers` registers."""
    demand = Demand(threads, registers, shared_bytes, barriers, scalar_registers)
    for (field, amount), least in zip(demand._asdict().items(), (1, 0, 0, 0, 0), strict=True):
        if not least <= amount < 2**31:
            raise ArgumentError(f"a kernel cannot have {amount:,} {_UNITS[field]}")
    return Occupancy(target, demand)


def _round_up(amount: int, unit: int) -> int:
    return amount + -amount % unit
