"""Gives each buffer its place in shared memory. Large ones that are never live together share.

    %a = allocate() : shared(…)       →       %a = allocate(offset=16384) : shared(…)

A ring comes first, and grows into what the others leave. The offset of a buffer in it is that
within an entry.

This is also where a tile that is too large for the chip is refused.
"""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass

from warploom.errors import LimitError
from warploom.ir import Program, Tile, ops
from warploom.ir.ops.staging import MOST_PAGES
from warploom.passes.analysis.buffers import allocation_of, pipeline_of
from warploom.passes.analysis.register_budget import most_for_a_tile
from warploom.passes.context import Context
from warploom.targets import Target

MBARRIER_BYTES = 8
CURSOR_BYTES = 4
"""After a pipeline's mbarriers lies a word for each team: the next slot that it waits for."""
RING_BYTES = MOST_PAGES * (4 * MBARRIER_BYTES + CURSOR_BYTES)
"""A ring has four mbarriers and a word for each page."""
SMALL = 1024
"""Reusing a buffer costs a barrier, which this few bytes are not worth."""


_Entries = dict[ops.Pipeline, list[ops.Allocate]]
"""The buffers of each pipeline that takes its slots from a ring."""


@dataclass
class _Claim:
    op: ops.Allocate | ops.Pipeline
    bytes: int
    alignment: int
    first: float = 0
    last: float = float("inf")


def allocate_shared(program: Program, context: Context) -> None:
    for launch in program.body.find(ops.Launch):
        _check_registers(launch, context.target)
        placed: list[tuple[int, _Claim]] = []
        entries = _entries(launch)
        claims = sorted(_claims(launch, entries), key=lambda c: (-c.alignment, -c.bytes))
        if entries:  # The ring was planned for the lasting buffers, and one loop's beside them.
            claims.sort(key=lambda claim: claim.last != float("inf"))
        for claim in claims:
            offset = 0
            for start, other in placed:
                together = claim.first <= other.last and other.first <= claim.last
                if together and offset < start + other.bytes and start < offset + claim.bytes:
                    offset = -(-(start + other.bytes) // claim.alignment) * claim.alignment
            claim.op.offset = offset
            insort(placed, (offset, claim), key=lambda pair: pair[0])
        launch.shared_bytes = max((start + claim.bytes for start, claim in placed), default=0)
        if entries:
            _put_ring_first(launch, entries, [claim.op for claim in claims], context.target)
        if launch.shared_bytes > context.target.shared_per_block:
            largest = max((claim for _, claim in placed), key=lambda claim: claim.bytes)
            raise LimitError(
                f"the kernel needs {launch.shared_bytes:,} bytes of shared memory, "
                f"{largest.bytes:,} of them for this tile, and a block of {context.target.name} "
                f"has at most {context.target.shared_per_block:,}",
                largest.op.location,
                "use smaller tiles or fewer stages",
            )


def team_stride(op: ops.Allocate) -> int:
    """The bytes from one team's copy of a buffer to the next team's."""
    kind = op.result.shared
    return kind.bytes + -kind.bytes % kind.alignment


def _entries(launch: ops.Launch) -> _Entries:
    found: _Entries = {}
    for slot in (op.result for op in launch.body.find(ops.Slot)):
        pipeline, buffer = pipeline_of(slot), allocation_of(slot)
        if pipeline and pipeline.ring and buffer and buffer not in found.setdefault(pipeline, []):
            found[pipeline].append(buffer)
    return found


def _put_ring_first(
    launch: ops.Launch, entries: _Entries, others: list[ops.Allocate | ops.Pipeline], target: Target
) -> None:
    first = next(iter(entries))
    ring = first.ring
    assert ring
    if not launch.stages:
        fitting = (target.shared_per_block - launch.shared_bytes) // ring.page_bytes
        ring = ring._replace(pages=max(ring.pages, min(fitting, MOST_PAGES)))
    launch.shared_bytes += ring.bytes
    for op in others:
        op.offset = (op.offset or 0) + ring.bytes
    for pipeline, buffers in entries.items():
        pipeline.ring, pipeline.offset, offset = ring, first.offset, 0
        for buffer in sorted(buffers, key=lambda op: -op.result.shared.alignment):
            buffer.offset, offset = offset, offset + buffer.result.shared.slot_bytes


def _claims(launch: ops.Launch, entries: _Entries) -> list[_Claim]:
    body, teams = launch.body, launch.teams
    order = list(body.walk())
    number = {op: place for place, op in enumerate(order)}
    loops = [op for op in order if isinstance(op, ops.For | ops.While)]
    spans = [(number[loop], number[loop] + sum(1 for _ in loop.walk()) - 1) for loop in loops]
    drains = {op.pipeline.op: number[op] for op in body.find(ops.Drain)}
    ends: dict[ops.Allocate, float] = {}
    for op in order:
        for operand in op.operands:
            if allocation := allocation_of(operand):
                born, used, pipeline = number[allocation], number[op], pipeline_of(operand)
                end = max([used] + [last for first, last in spans if born < first <= used <= last])
                if pipeline:
                    end = max(end, drains.get(pipeline, 0))
                # Other roles and other blocks keep no step with this one's order.
                remote = isinstance(op, ops.StoreRows)
                remote |= isinstance(op, ops.CopyOut | ops.Reduce) and not entries
                remote |= pipeline is not None and pipeline.engine != "copy"
                ends[allocation] = max(ends.get(allocation, 0), float("inf") if remote else end)

    cursors = teams * CURSOR_BYTES if teams > 1 else 0
    claims = [
        _Claim(pipeline, 2 * pipeline.slots * MBARRIER_BYTES + cursors, MBARRIER_BYTES)
        for pipeline in body.find(ops.Pipeline)
        if pipeline.engine != "copy" and not pipeline.ring
    ]
    claims += [_Claim(pipeline, RING_BYTES, MBARRIER_BYTES) for pipeline in list(entries)[:1]]
    in_ring = {buffer for buffers in entries.values() for buffer in buffers}
    for op in (op for op in body.find(ops.Allocate) if op not in in_ring):
        kind, death = op.result.shared, ends.get(op, 0)
        claims.append(_Claim(op, kind.bytes, kind.alignment))
        if teams > 1 and op not in body.ops:
            claims[-1].bytes = teams * team_stride(op)
        elif kind.bytes > SMALL and death != float("inf"):
            claims[-1].first, claims[-1].last = number[op], death
    return claims


def _check_registers(launch: ops.Launch, target: Target) -> None:
    threads, most = launch.warps * target.lanes, most_for_a_tile(target, launch.warps, launch.teams)
    for op in launch.body.walk():
        if isinstance(op, ops.Load | ops.Dot | ops.Store):
            tile = op.result.tile if isinstance(op, ops.Dot) else op.tile
            if (needed := tile.registers) > most:
                raise LimitError(
                    f"a tile of {Tile(tile.dtype, tile.axes)} takes {needed:,} registers in each "
                    f"of {threads} threads, and {target.name} has at most {most} for each",
                    op.location,
                    "use smaller tiles or more warps",
                )
