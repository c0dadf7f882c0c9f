"""The dots whose sums cannot simply stay in the tensor cores' accumulator.

Those of fp8 must move to float32 before they lose too many bits. Others are scaled in each step, as
with block scales. Either kind needs registers for a partial sum, beside those of the whole.
"""

from __future__ import annotations

from typing import NamedTuple

from warploom.ir import Block, Value, ops
from warploom.ir.rewrite import Uses
from warploom.targets.matrix import MatrixInstruction

SHORT_TERMS = 128
"""So many products may be summed in a short accumulator."""
_MOST_REGISTERS = 200
"""Of each thread, for a sum and one piece of its partial sum."""


class Scaling(NamedTuple):
    """`accumulator + dot * scales[0] * scales[1] …`, which `total` ends."""

    scales: tuple[Value, ...]
    accumulator: Value
    total: ops.Apply


def loses_bits(dot: ops.Dot, instruction: MatrixInstruction) -> bool:
    """Whether its sums have to move to float32 after every `SHORT_TERMS`."""
    return instruction.sums_short and dot.precision != "fast"


def scaling_of(dot: ops.Dot, body: Block, uses: Uses) -> Scaling | None:
    """How a loop's dot is scaled and added to a sum, if that is all that becomes of it."""
    value, scales = dot.result, list[Value]()
    while not dot.accumulator:
        match uses[value]:
            case [ops.Apply() as step] if step in body.ops and step.result.axes == value.axes:
                others = [x for x in step.arguments if x is not value]
            case _:
                return None
        match step.function, others:
            case "cast", [] if value.dtype.is_integer and step.result.dtype.bits == 32:
                pass
            case "mul", [scale] if value.dtype.is_float:
                scales.append(scale)
            case "add", [total] if scales and total.type == value.type:
                return Scaling(tuple(scales), total, step)
            case _:
                return None
        value = step.result
    return None


def piece_width(bands: int, width: int) -> int:
    """The columns of a wgmma's partial sum, where a warp has so many bands of 16 rows."""
    return width // 2 if (bands + 1) * width // 2 > _MOST_REGISTERS and width % 32 == 0 else width
