"""What the choice of a schedule needs to know about a loop's matrix products."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from itertools import combinations
from math import prod
from typing import Literal

from warploom.ir import Op, Value, constant_of, ops
from warploom.ir.aliasing import read_only
from warploom.ir.rewrite import users
from warploom.passes.analysis.accesses import (
    VECTOR_BYTES,
    contiguous_axis,
    likely_engine,
    row_alignment,
    start_within,
    widened_row,
)
from warploom.passes.analysis.dots import (
    free_axes,
    instructions_for,
    is_chained,
    loads_behind,
    unpacked_along,
)
from warploom.passes.analysis.effects import disturbing_tensors
from warploom.passes.analysis.loop_info import LoopInfo, behind
from warploom.passes.analysis.misalignment import is_misaligned
from warploom.passes.analysis.partial_sums import loses_bits, scaling_of
from warploom.passes.analysis.pixels import pixels_of
from warploom.targets import Target

Sizes = Mapping[str, int]
Unit = Literal["wgmma", "mma", "scalar"]
"""What multiplies: a warpgroup's instruction, a single warp's, or each thread's multiply-adds."""
LONGEST_MATRIX_SIDE = 256
WARPGROUP_ROWS = 64
SLOTS_BESIDE_EPILOGUE = 4
"""An epilogue's loads go through shared memory only if the operands keep so many slots."""
_LARGE_OPERAND_BYTES = 2 << 20
_STAGING_BYTES = 4096
"""What each warp takes of shared memory to store a result by TMA."""


def matrix_dots(info: LoopInfo) -> list[ops.Dot]:
    return [dot for dot in info.loop.body.find(ops.Dot) if all(free_axes(dot))]


class Products:
    """The dots of a parallel loop, before its axes have sizes. The first one sets the terms."""

    def __init__(self, info: LoopInfo, target: Target, dots: list[ops.Dot]) -> None:
        self.info, self.target, self.dots = info, target, dots
        self.instructions = {dot: x for dot in dots for x in instructions_for(dot, target)[:1]}
        self.instruction = best = self.instructions.get(dots[0])
        self.unit: Unit = "scalar" if not best else "wgmma" if best.warps > 1 else "mma"
        self.rows, self.columns = (info.main(axes) for axes in free_axes(dots[0]))
        self.operands = list(dict.fromkeys(x for dot in dots for x in (dot.a, dot.b)))
        self.walked = [a for a in info.serial if any(a in x.tile.sizes for x in self.operands)]
        """The serial axes that the operands have."""

    @staticmethod
    def of(info: LoopInfo, target: Target) -> Products | None:
        dots = matrix_dots(info)
        return Products(info, target, dots) if dots else None

    @cached_property
    def chained(self) -> bool:
        return is_chained(self.info.loop.body)

    @cached_property
    def scaled(self) -> list[ops.Dot]:
        """The wgmma dots whose results are only scaled, and added to a loop's sum."""
        if self.unit != "wgmma" or self.chained:
            return []
        uses = users(self.info.loop.body)
        homes = (
            (dot, loop.body) for loop in self.loops for dot in self.dots if dot in loop.body.ops
        )
        return [dot for dot, body in homes if scaling_of(dot, body, uses)]

    @cached_property
    def sums(self) -> list[Value]:
        """The dots' results that a loop adds up, scaled or not."""
        return [dot.result for dot in self.dots if dot.accumulator or dot in self.scaled]

    @cached_property
    def promoted(self) -> list[ops.Dot]:
        """The dots that accumulate by way of a partial sum, since their accumulator is short."""
        return [x for x, how in self.instructions.items() if x.accumulator and loses_bits(x, how)]

    @cached_property
    def unpacked(self) -> list[Value]:
        """The operands whose unpacking sets the pace, as `orient` has found."""
        return [
            x for dot in self.dots if dot.instruction for x in (dot.a, dot.b) if unpacked_along(x)
        ]

    @cached_property
    def nested(self) -> bool:
        """Whether the tiles are an inner parallel loop's, which only the device can count."""
        return bool(self.info.loop.body.find(ops.Parallel))

    @cached_property
    def evenly_fed(self) -> bool:
        """Whether a load role brings all of wgmma's operands, for parallel tiles of one length."""
        fed = all(self.engines.get(operand.op) in ("tma", "rows") for operand in self.operands)
        tiled = {self.rows, self.columns} <= set(self.info.parallel)
        return self.unit == "wgmma" and fed and tiled and self.info.even

    @cached_property
    def plain(self) -> bool:
        """Whether wgmma only adds up what a load role brings, in tiles that the host counts."""
        does_more = self.chained or self.promoted or self.scaled
        return self.evenly_fed and bool(self.moving) and not self.nested and not does_more

    @cached_property
    def has_fine_columns(self) -> bool:
        """Whether a plain product's columns may come in eights, as no access runs along them."""
        accesses = self.info.loop.body.find(ops.Access)
        matrices = (access for access in accesses if len(access.tile.axes) > 1)
        across = any(contiguous_axis(access) == self.columns for access in matrices)
        are_halves = self.share_a_tile and self.dots[0].a.dtype.bytes == 2
        return self.plain and are_halves and not across and not self.gathers

    @cached_property
    def trimmable(self) -> dict[ops.Load, str]:
        """A plain product's operands that TMA need not fill with zeros, each with its free axis."""
        if not self.plain:
            return {}
        uses, ranges = users(self.info.loop.body), self.info.ranges
        sides = {self.rows, self.columns} - {dot.axis for dot in self.dots}
        return {
            load: axis
            for load in self.moving
            if self.engines.get(load) == "tma" and set(uses[load.result]) <= set(self.dots)
            for dimension, index in enumerate(load.indices)
            for axis, _ in index.steps
            if axis in sides and ranges.span_of(index)
            if ranges.never_beyond(index, load.tensor, dimension)
        }

    @cached_property
    def realigned(self) -> list[ops.Load]:
        """A wgmma's large misaligned operands, which are read too seldom for an aligned copy."""
        moving = self.moving if self.unit == "wgmma" and not self.chained else []
        narrow = (x for x in moving if self.engines.get(x) == "registers" and is_misaligned(x))
        return [x for x in narrow if loaded_bytes(x, self.info.extents) >= _LARGE_OPERAND_BYTES]

    @cached_property
    def share_a_tile(self) -> bool:
        """Whether all dots have the first one's rows, columns and instruction."""
        sides = {tuple(map(self.info.main, free_axes(dot))) for dot in self.dots}
        return len(sides) == 1 and all(
            self.instructions.get(x) == self.instruction for x in self.dots
        )

    @cached_property
    def accumulators(self) -> int:
        """How many results the dots leave. One that another dot goes on adding to is none."""
        onward: dict[Value | None, Value] = {dot.accumulator: dot.result for dot in self.dots}
        for loop in self.loops:
            onward.update(zip(loop.initial, loop.carried, strict=True))
            onward.update(zip(loop.body.yields, loop.results, strict=True))

        def is_last(value: Value) -> bool:
            return value not in onward or (
                not isinstance(onward[value].op, ops.Dot) and is_last(onward[value])
            )

        return sum(is_last(dot.result) for dot in self.dots)

    @cached_property
    def loops(self) -> list[ops.For]:
        """The loops around dots."""
        return [x for x in self.info.loop.body.find(ops.For) if x.body.find(ops.Dot)]

    @cached_property
    def walks(self) -> list[list[str]]:
        """For each dot of a plain product, the axes that the loops around it walk.

        Other dots all count as being within every loop.
        """
        if not self.plain:
            return [self.walked]
        around = ({x.axis for x in self.loops if dot in x.body.find(ops.Dot)} for dot in self.dots)
        return [[axis for axis in self.walked if axis in axes] for axes in around]

    @cached_property
    def main_loop(self) -> set[Op]:
        """The ops of those loops. The others are the prologue and the epilogue."""
        return {op for loop in self.loops for op in loop.body.walk()}

    @cached_property
    def loads(self) -> list[ops.Load]:
        """Those behind the operands, apart from any that is a piece of an earlier one."""
        loads, sizes = loads_behind(self.operands), self.info.extents
        pairs = combinations(loads, 2)
        pieces = {part for whole, part in pairs if start_within(part, whole, sizes) is not None}
        return [load for load in loads if load not in pieces]

    @cached_property
    def splits_columns(self) -> bool:
        """Whether some dot's result is wider than a wgmma, so that warpgroups must share rows."""
        widths = (self.info.wholes.get(axis, 0) for dot in self.dots for axis in free_axes(dot)[1])
        return max(widths) > LONGEST_MATRIX_SIDE

    @cached_property
    def moving(self) -> list[ops.Load]:
        """The loads behind the operands that change with each step."""
        return [load for load in self.loads if any(_moves(loop, load) for loop in self.loops)]

    @cached_property
    def trips(self) -> int:
        """How often operands move on in loops without an axis, as far as that is known."""
        walks = (x for x in self.loops if any(_moves(x, load) for load in self.moving))
        return prod(self.info.trips.get(loop, 1) for loop in walks)

    @cached_property
    def resting(self) -> list[ops.Load]:
        """Those that are the same in all of a tile's steps."""
        return [load for load in self.loads if load not in self.moving]

    @cached_property
    def epilogue_loads(self) -> list[ops.Load]:
        """The matrices that are loaded outside the loops for no dot, as a residual is."""
        others = (x for x in self.info.loop.body.find(ops.Load) if x not in self.main_loop)
        sides = {self.rows, self.columns}
        return [x for x in others if sides <= set(x.tile.sizes) and x not in self.loads]

    def buffer_bytes(self, load: ops.Load, sizes: Sizes) -> int:
        """What an operand takes of shared memory."""
        size, axis = loaded_bytes(load, sizes), contiguous_axis(load)
        fed = self.unit == "wgmma" and self.engines.get(load) == "tma"
        if fed and axis and (row := widened_row(load, sizes, self.info.ranges)):
            return size // (sizes[axis] * load.tile.dtype.bytes) * row
        return size

    def stages_epilogue(self, sizes: Sizes, warps: int) -> bool:
        """Whether the `epilogue_loads` are likely to come by TMA."""
        loads, ranges = self.epilogue_loads, self.info.ranges
        step = sum(loaded_bytes(load, sizes) for load in self.moving)
        once = sum(loaded_bytes(load, sizes) for load in loads + self.resting)
        total = SLOTS_BESIDE_EPILOGUE * step + once + _STAGING_BYTES * warps
        fed = self.unit == "wgmma" and all(likely_engine(x, ranges) == "tma" for x in loads)
        return fed and total < self.target.shared_per_block

    @cached_property
    def engines(self) -> dict[Op | None, str]:
        """How each operand that is loaded, and not computed, is likely to reach shared memory."""
        ranges, engines = self.info.ranges, dict[Op | None, str]()
        written = disturbing_tensors(self.info.loop.body)
        for load in (x.op for x in self.operands if isinstance(x.op, ops.Load)):
            engine = likely_engine(load, ranges)
            barred = not self.target.tma or not read_only(load.tensor, written)
            engines[load] = "copy" if engine == "tma" and barred else engine
            whole_vectors = row_alignment(load, ranges) == VECTOR_BYTES
            steps = (step for index in load.indices for step in index.steps)
            skips = any(axis in (self.rows, self.columns) and n != 1 for axis, n in steps)
            no_box = engine == "copy" or skips or load.mask
            if no_box and whole_vectors and self.unit == "wgmma" and not barred:
                engines[load] = "rows" if load in self.moving or not self.loops else engine
        return engines

    @property
    def gathers(self) -> bool:
        """Whether a load role of four warps may copy some operand row by row."""
        return "rows" in self.engines.values()

    @cached_property
    def row_by_row(self) -> list[ops.Load]:
        """The operands that it is likely to copy so, as TMA's im2col mode cannot."""
        gathered = (load for load in self.moving if self.engines.get(load) == "rows")
        return [load for load in gathered if not pixels_of(load, self.info.ranges)]

    @property
    def has_loader(self) -> bool:
        return self.gathers or "tma" in self.engines.values()


def _moves(loop: ops.For, load: ops.Load) -> bool:
    return any(loop.counter in behind(index.origin) for index in load.indices)


def elements(value: Value, sizes: Sizes) -> int:
    return prod(sizes[axis.name] for axis in value.axes)


def loaded_bytes(load: ops.Load, sizes: Sizes) -> int:
    """A tile's bytes, less the repeats of an index that divides its axis."""
    repeats = 1
    for index in load.indices:
        op = index.origin.op
        if isinstance(op, ops.Apply) and op.function == "floordiv" and index.origin.axes:
            repeats *= max(int(constant_of(op.arguments[1]) or 1), 1)
    return load.tile.dtype.bytes * elements(load.result, sizes) // repeats
