"""`inline_ptx`: an instruction that the language lacks, for each element of some tiles."""

from __future__ import annotations

import re
from collections.abc import Callable

from warploom import ir
from warploom.ir import DType, ops
from warploom.language.tiles import (
    Operand,
    Tile,
    as_dtype,
    as_operand,
    axes_of,
    convert,
    describe,
    element_of,
)
from warploom.language.tracer import active, refuse

_OPERAND = re.compile(r"[$%](\d+)")


def inline_ptx(text: str, *tiles: Operand, dtype: DType, meaning: Callable[..., Operand]) -> Tile:
    """PTX that runs for each element. `$0` is its result, and `$1` on are the tiles' elements.

    `meaning(*tiles)` computes the same in the language. It stands in wherever PTX cannot run.
    """
    builder, dtype = active().builder, as_dtype(dtype)
    if not isinstance(text, str) or not text.isascii():
        refuse(f"the PTX must be ASCII text, not {describe(text)}", 'as in "popc.b32 $0, $1;"')
    numbers = set(map(int, _OPERAND.findall(text)))
    if 0 not in numbers or max(numbers) > len(tiles):
        problem = f"uses ${max(numbers)}" if 0 in numbers else "does not set $0"
        refuse(f"the PTX {problem}", f"$0 is the result, and {len(tiles)} operands follow it")
    if not callable(meaning):
        refuse(f"the meaning must be a function, not {describe(meaning)}", "as in lambda x: 1 / x")
    values = tuple(convert(tile, element_of(tile).strong.dtype) for tile in tiles)
    for each in (dtype, *(value.dtype for value in values)):
        if each.bits == 8 and each.kind != "bool":
            refuse(f"PTX has no registers for {each}", "convert it to 16 bits or more")
    like = ir.Tile.of(dtype, (axis for value in values for axis in value.axes))
    meant = as_operand(meaning(*map(Tile, values)))
    if not set(axes_of(meant)) <= set(like.axes):
        problem = f"the meaning gives {describe(meant)}, which has an axis that the operands lack"
        refuse(problem, "pass every tile that it uses as an operand")
    stand_in = builder.broadcast(convert(meant, dtype), like)
    statement = _OPERAND.sub(r"$\1", text).strip()
    statement += "" if statement.endswith((";", "}")) else ";"
    return Tile(builder.value(ops.InlinePtx(statement, values, stand_in), like))
