"""The instruction that each dot got, and why not a faster one."""

from __future__ import annotations

from collections.abc import Iterator

from warploom.explain.transfers import shape_text
from warploom.ir import Program, ops
from warploom.ir.dtypes import float32, float64
from warploom.passes.analysis.dots import can_read, free_axes, is_wgmma
from warploom.passes.context import Remark
from warploom.passes.layout.anchors import size_obstacle
from warploom.targets import Target
from warploom.targets.matrix import MatrixInstruction
from warploom.targets.table import capability

_HOPPER = 90
_TCGEN05 = range(100, 120)
"""The compute capabilities that have it."""


def dot_remarks(program: Program) -> Iterator[Remark]:
    for dot in program.body.find(ops.Dot):
        how = (dot.instruction or "fused multiply-adds") + ", asynchronous" * dot.asynchronous
        yield Remark(dot.location, "dot", f"{shape_text(dot.result.tile)} over {dot.axis}: {how}")


def declined_instructions(program: Program, target: Target) -> Iterator[Remark]:
    """`program` has its layouts, and its dots' operands are not in buffers yet."""
    for dot in program.body.find(ops.Dot):
        layout = None if is_wgmma(dot) else dot.result.tile.layout
        if layout and (text := _declined(dot, layout.warp_count, target)):
            yield Remark(dot.location, "dot", text)


def _declined(dot: ops.Dot, warps: int, target: Target) -> str | None:
    typed = [x for x in target.matrix if x.dtype == dot.a.dtype]
    if not dot.instruction:
        return f"no matrix instruction, as {_why_no_instruction(dot, typed, warps, target)}"
    if typed[0].family == "wgmma":
        return f"not wgmma, as {_misfit(dot, typed[0], warps)}"
    if dot.a.dtype == float64:
        return None  # Neither wgmma nor tcgen05 takes it.
    generation = capability(target.name) if target.vendor == "nvidia" else 0
    if generation == _HOPPER:
        return f"not wgmma, as that needs the target {target.name}a"
    return "not tcgen05, as Warploom does not use it yet" if generation in _TCGEN05 else None


def _why_no_instruction(
    dot: ops.Dot, typed: list[MatrixInstruction], warps: int, target: Target
) -> str:
    if not typed:
        return f"Warploom does not use one for {dot.a.dtype.name} on {target.name}"
    if dot.a.dtype == float32 and dot.precision != "tf32":
        return 'the tensor cores take float32 only with precision="tf32"'
    rows, columns = free_axes(dot)
    if (len(rows), len(columns), len(dot.result.axes)) != (1, 1, 2):
        return "Warploom uses one only where a tile has one axis from each operand, and no other"
    return _misfit(dot, typed[-1], warps)


def _misfit(dot: ops.Dot, instruction: MatrixInstruction, warps: int) -> str:
    _, (columns,) = free_axes(dot)
    if not can_read(instruction, dot.b, dot.axis):
        return (
            f"it takes {instruction.dtype.name} only along {dot.axis}, and the operand with "
            f"{columns} is not loaded straight from memory that is contiguous that way"
        )
    return size_obstacle(dot, instruction, warps) or (
        f"Warploom gives a warpgroup a multiple of 16 columns up to {instruction.widest}, "
        f"and cannot divide {columns}={dot.b.tile.sizes[columns]} so"
    )
