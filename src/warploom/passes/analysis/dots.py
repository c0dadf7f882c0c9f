"""The roles that a dot gives its axes and operands."""

from __future__ import annotations

from warploom.ir import Block, Op, Value, ops
from warploom.ir.dtypes import float32
from warploom.passes.analysis.accesses import contiguous_axis
from warploom.targets import Target
from warploom.targets.matrix import MatrixInstruction


def free_axes(dot: ops.Dot) -> tuple[list[str], list[str]]:
    """The rows and the columns: the axes that only `a` has, and those that only `b` has."""
    a, b = dot.a.tile.sizes, dot.b.tile.sizes
    return [name for name in a if name not in b], [name for name in b if name not in a]


def instructions_for(dot: ops.Dot, target: Target) -> list[MatrixInstruction]:
    """The matrix instructions that compute a dot as precisely as it asks, best first."""
    if dot.a.dtype == float32 and dot.precision != "tf32":
        return []
    typed = (instruction for instruction in target.matrix if instruction.dtype == dot.a.dtype)
    return [instruction for instruction in typed if can_read(instruction, dot.b, dot.axis)]


def can_read(instruction: MatrixInstruction, operand: Value, axis: str) -> bool:
    """Whether an instruction that contracts `axis` can take an operand from its buffer."""
    load = operand.op
    return instruction.transposes or (isinstance(load, ops.Load) and contiguous_axis(load) == axis)


def is_wgmma(op: Op) -> bool:
    return isinstance(op, ops.Dot) and op.instruction.startswith("wgmma")


def sources(value: Value) -> list[Value]:
    """The tiles that a tile is computed from element by element, itself first."""
    found = {value: None}
    pending = [value]
    while pending:
        op = pending.pop().op
        if isinstance(op, ops.Apply | ops.Broadcast | ops.Convert | ops.Repeat):
            fresh = [operand for operand in op.operands if operand.axes and operand not in found]
            found.update(dict.fromkeys(fresh))
            pending += fresh
    return list(found)


def loads_behind(value: Value) -> list[ops.Load]:
    """The loads of a tile's own rank that it is computed from element by element."""
    same = [source for source in sources(value) if len(source.axes) == len(value.axes)]
    return [source.op for source in same if isinstance(source.op, ops.Load)]


def is_chained(block: Block) -> bool:
    """Whether one dot's result becomes another's operand, as in attention."""
    operands = [operand for dot in block.find(ops.Dot) for operand in (dot.a, dot.b)]
    return any(isinstance(tile.op, ops.Dot) for operand in operands for tile in sources(operand))


def operand_loads(block: Block) -> list[ops.Load]:
    """The loads that end up in a dot's operands."""
    operands = [operand for dot in block.find(ops.Dot) for operand in (dot.a, dot.b)]
    return list(dict.fromkeys(load for operand in operands for load in loads_behind(operand)))
