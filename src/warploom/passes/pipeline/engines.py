"""Which engine can fetch a load ahead of its use, and why TMA cannot."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, cached_property
from typing import Literal

from warploom.ir import Block, Shared, Value, ops
from warploom.ir.rewrite import users, values_in, written_tensors
from warploom.passes.analysis.accesses import (
    TMA_ALIGNMENT,
    TMA_BOX_SIDE,
    VECTOR_BYTES,
    contiguous_axis,
    suits_cp_async,
    tma_obstacle,
)
from warploom.passes.analysis.comparisons import conjuncts
from warploom.passes.analysis.dots import is_wgmma
from warploom.passes.analysis.effects import disturbing_tensors, is_repeatable, updated_in_place
from warploom.passes.analysis.prefetchable import prefetchable_loads
from warploom.passes.analysis.register_budget import GROUP_WARPS, LOADED_WARPS
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.layout.promote_shared import swizzle_for
from warploom.passes.pipeline import gathers, relayout
from warploom.passes.pipeline.im2col import Window, window_of
from warploom.passes.pipeline.phases import Path, Phases
from warploom.passes.pipeline.runs import Runs, find_runs
from warploom.targets import Target

Engine = Literal["tma", "pixels", "runs", "rows", "copy"]
"""TMA for a box, for pixels or for runs of rows; `cp.async` by a load role or by the others."""

_MOST_RUNS, _MOST_RUNS_FOR_WGMMA = 8, 2
"""One thread holds the indices of two steps' runs, and beside wgmma it has few registers."""
SCALE_REGISTERS = 8
"""A matrix this small, as the scales of a few groups are, needs no swizzle and can come early."""


def tma_buffer(access: ops.Access) -> Shared | None:
    """A buffer for a matrix or a vector that lies as TMA needs, if the tile's sizes allow one."""
    tile, inner = access.tile, contiguous_axis(access)
    axes = sorted(tile.axes, key=lambda axis: axis.name == inner)
    if swizzle := swizzle_for(axes, tile.dtype.bytes):
        return Shared(tile.dtype, tuple(axes), swizzle)
    is_small = len(axes) == 1 or (
        isinstance(access, ops.Load) and tile.registers <= SCALE_REGISTERS
    )
    fits = max(tile.shape) <= TMA_BOX_SIDE and axes[-1].size * tile.dtype.bytes % VECTOR_BYTES == 0
    return Shared(tile.dtype, tuple(axes), align=TMA_ALIGNMENT) if is_small and fits else None


def why_no_buffer(access: ops.Access) -> str:
    """What `tma_buffer` asks of a tile like this one."""
    if len(access.tile.axes) > 1:
        return "the tile is no multiple of 8 rows of 32 bytes"
    return f"the vector is over {TMA_BOX_SIDE} elements, or no multiple of {VECTOR_BYTES} bytes"


def steering(path: Path) -> list[Value]:
    """The scalars that decide how often the end of a path is reached."""
    found: list[Value] = []
    for _, op in path:
        found += (op.start, op.stop, op.step) if isinstance(op, ops.For) else op.operands
    return found


def _inner_loops(path: Path) -> list[ops.For | ops.While]:
    """The loops of a path but the outermost."""
    return [op for _, op in path if isinstance(op, ops.For | ops.While)][1:]


class Engines:
    def __init__(self, launch: ops.Launch, ranges: ValueRanges, target: Target) -> None:
        self.launch, self.ranges, self.target = launch, ranges, target
        self.uses, self.written = users(launch.body), written_tensors(launch.body)
        self.phases = Phases(launch)
        self.places = self.phases.places
        self.multiplies = bool(launch.body.find(ops.Dot))
        self._in_place = updated_in_place(launch.body)
        self._written_in = cache(disturbing_tensors)
        self._copyable = cache(self._find_copyable)
        self._on_device = set(values_in(launch.body))
        self._compute_only = self._unrepeatable(launch.body)

    def _unrepeatable(self, block: Block) -> set[Value]:
        """The values that a second set of threads could not compute for itself."""
        loops = block.find(ops.For)
        steady = {*block.arguments, *(loop.counter for loop in loops)}
        steady |= {value for loop in loops if loop.unordered for value in loop.carried}
        found = set(values_in(block)) - steady
        at_entry = self.phases.at_entry()
        for op in block.walk():
            scalar = len(op.results) == 1 and not op.result.axes
            same = is_repeatable(op, self.written) or op in at_entry
            if scalar and same and found.isdisjoint(op.operands):
                found.remove(op.result)
        return found

    def choose(self, load: ops.Load) -> Engine | None:
        if not self.why_not_tma(load):
            return "tma"
        by_rows = not self.why_not_rows(load)
        if (window := self.window_of(load)) and (by_rows or not window.condition):
            return "pixels"
        if self.runs_of(load, _MOST_RUNS_FOR_WGMMA if by_rows else _MOST_RUNS):
            return "runs"
        if by_rows:
            return "rows"
        possible = self.write_of(load) and not self._why_not_ahead(load)
        return "copy" if possible and self._suits_cp_async(load) else None

    def write_of(self, load: ops.Load) -> ops.Write | None:
        """The write to shared memory that is a load's only use."""
        match self.uses[load.result]:
            case [ops.Write() as write]:
                return write
        return None

    def _why_not_ahead(self, load: ops.Load) -> str | None:
        if load.fill:
            return "its `fill` is not the 0 that TMA gives outside the tensor"
        changing, phase = self._written_in_phase(self.places[load][1]), self.phases.of(load)
        only_awaited = phase and phase not in map(self.phases.of, self.phases.writers(load))
        if not (is_repeatable(load, changing) or only_awaited or load in self._in_place):
            return "the kernel may write the same memory, so it cannot be read ahead"
        return None

    def _written_in_phase(self, path: Path) -> set[Value]:
        """What may change while the end of a path runs. Waits keep other phases away."""
        loops = (op for _, op in path if isinstance(op, ops.For) and op.unordered)
        phase = next(loops, None)
        return self._written_in((phase if phase and self.launch.cooperative else self.launch).body)

    def why_not_tma(self, load: ops.Load) -> str | None:
        if not self.target.tma:
            return f"Warploom uses it only for sm_90a, and not for {self.target.name}"
        if not self.multiplies and not load.streamed:
            return "Warploom uses it only in kernels with a dot"
        if not (write := self.write_of(load)):
            return "its values are needed in registers, and do not go straight to a dot"
        if reason := self.why_not_loader(load):
            return reason
        buffer = write.buffer.shared
        if not (buffer.swizzle or load.streamed or buffer == tma_buffer(load)):
            return why_no_buffer(load)
        return None

    def why_not_loader(self, load: ops.Load) -> str | None:
        """Why a load role could not fetch a tile with TMA, into a buffer that suits it."""
        if reason := self._why_not_ahead(load) or tma_obstacle(load, self.ranges):
            return reason
        if load.conditional:
            return "it has a `where`, and TMA takes no mask"
        origins = [index.origin for index in load.indices]
        if not self.is_dependent(load):
            return self._why_no_role(load, origins)
        return self._why_no_dependent_role(load) or self._why_no_thread(load, origins)

    def is_dependent(self, load: ops.Load) -> bool:
        """Whether it must wait for an earlier loop of the launch."""
        unwritten = is_repeatable(load, self._written_in(self.launch.body))
        return not (unwritten or load in self._in_place or self.phases.is_fresh(load))

    def _why_no_dependent_role(self, load: ops.Load) -> str | None:
        block, path = self.places[load]
        around = [block, *(outer for outer, _ in path)]
        waits = [op for outer in around for op in outer.ops if isinstance(op, ops.WaitFor)]
        reason = "an earlier loop of the launch may write it, and "
        if self.launch.body.find(ops.GridBarrier):
            return reason + "a loader waits for no grid barrier"
        if any(isinstance(op, ops.For) and op.tile_counter for _, op in path):
            return reason + "only one loader can follow the dynamic scheduler"
        if any(x in self._compute_only for op in waits for x in op.operands):
            return reason + "only the computing warps know how long to wait"
        return reason + "all loading warps gather rows" if self._gathers else None

    @cached_property
    def _gathers(self) -> bool:
        loads = (op for op in self.launch.body.find(ops.Load) if not self.is_dependent(op))
        return any(self.choose(load) in ("rows", "pixels") for load in loads)

    def window_of(self, load: ops.Load) -> Window | None:
        """The pixels that a gathered tile is, if TMA's im2col mode may be able to fetch them."""
        if not (buffer := self._buffer_for_tma(load)):
            return None
        window = window_of(load, buffer, self._on_device, self.ranges)
        return window if window and self._can_index(load) else None

    def _buffer_for_tma(self, load: ops.Load) -> Shared | None:
        write = self.write_of(load)
        possible = self.target.tma and self.multiplies and not self._why_not_ahead(load)
        return write.buffer.shared if write and possible else None

    def _can_index(self, load: ops.Load) -> bool:
        """Whether a load role of one thread could work out any row's indices."""
        origins = (index.origin for index in load.indices)
        scalars = relayout.scalars_behind(origins, self.originals, self.written)
        return not self._why_no_role(load, scalars)

    def runs_of(self, load: ops.Load, most: int = _MOST_RUNS) -> Runs | None:
        """The runs of rows in which TMA can fetch a gathered tile, if there are few enough."""
        if not (buffer := self._buffer_for_tma(load)):
            return None
        runs = find_runs(load, buffer, self.originals, self.ranges)
        few = runs and buffer.axes[0].size <= most * runs.length
        return runs if few and self._can_index(load) else None

    def why_not_rows(self, load: ops.Load) -> str | None:
        """Why a load role of four warps could not copy a tile row by row."""
        write, (_, path) = self.write_of(load), self.places[load]
        if reason := self._why_no_gathering_role:
            return reason
        if not write:
            return "its values are needed in registers"
        loops = [op for _, op in path if isinstance(op, ops.For)]
        if all(loop.unordered for loop in loops) and load not in self._copyable(path):
            return "it is loaded only once for each tile"
        threads = GROUP_WARPS * self.target.lanes
        shape = gathers.row_obstacle(load, write.buffer.shared, self.ranges, threads)
        vectors = [*(index.origin for index in load.indices), *conjuncts(load.mask)]
        scalars = relayout.scalars_behind(vectors, self.originals, self.written)
        return self._why_not_ahead(load) or shape or self._why_no_role(load, scalars)

    @cached_property
    def originals(self) -> relayout.Originals:
        return relayout.originals(self.launch.body, self.uses)

    @cached_property
    def _why_no_gathering_role(self) -> str | None:
        body = self.launch.body
        if not self.target.tma or not any(map(is_wgmma, body.walk())):
            return "Warploom has them only beside wgmma"
        if any(loop.tile_counter for loop in body.find(ops.For)):
            return "only a single thread can claim tiles from the dynamic scheduler"
        serial = (op for loop in body.find(ops.For) if not loop.unordered for op in loop.walk())
        outputs = (op for op in serial if isinstance(op, ops.Store | ops.Atomic))
        if any(len(op.tile.axes) == 2 and not tma_obstacle(op, self.ranges) for op in outputs):
            return "they would leave no warp for the role that stores a loop's results"
        return None

    def _why_no_role(self, load: ops.Load, scalars: Iterable[Value] | None) -> str | None:
        """`scalars` are those that the role would need, or None if it would need tiles too."""
        if self.is_dependent(load):
            return "an earlier loop of the launch may write it, and only a plain box can wait"
        return self._why_no_thread(load, scalars)

    def _why_no_thread(self, load: ops.Load, scalars: Iterable[Value] | None) -> str | None:
        warps, (_, path) = self.launch.warps, self.places[load]
        if any(isinstance(op, ops.For) and op.tile_counter for op in _inner_loops(path)):
            return (
                "its dynamic loop runs again, and a loader would claim the next run's tiles early"
            )
        if warps not in LOADED_WARPS:
            return f"a loader joins only 4, 8, 12 or 16 warps, and not {warps}"
        if scalars is None or not self._can_reach(path, scalars):
            return "its address or its loop depends on what the computing warps find"
        return None

    def another_role_can_follow(self, access: ops.Access, conditions: Iterable[Value] = ()) -> bool:
        """Whether a role could work out for itself when an access happens, and where."""
        origins = (index.origin for index in access.indices)
        return self._can_reach(self.places[access][1], [*conditions, *origins])

    def _can_reach(self, path: Path, scalars: Iterable[Value]) -> bool:
        needed = [*steering(path), *scalars]
        tile_loops = [op for _, op in path if isinstance(op, ops.For) and op.unordered]
        needed += [value for loop in tile_loops for value in loop.body.yields]
        waits = any(isinstance(op, ops.While) for _, op in path)
        return self._compute_only.isdisjoint(needed) and not waits

    def _suits_cp_async(self, load: ops.Load) -> bool:
        return load in self._copyable(self.places[load][1]) and suits_cp_async(load, self.ranges)

    def _find_copyable(self, path: Path) -> set[ops.Load]:
        """The loads at the end of a path that `cp.async` could start early."""
        loop = path[-1][1] if path else None
        if not self.target.async_copy or not isinstance(loop, ops.For) or loop.tile_counter:
            return set()
        if loop.unordered and any(inner.axis for inner in loop.body.find(ops.For)):
            return set()  # The serial loop inside has better use for the memory.
        return prefetchable_loads(loop, self._written_in_phase(path))
