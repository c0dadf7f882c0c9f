"""The roles that a dot gives its axes and operands."""

from __future__ import annotations

from collections.abc import Iterable

from warploom.ir import Block, Op, Tile, Value, ops
from warploom.ir.dtypes import float32
from warploom.ir.rewrite import Uses
from warploom.passes.analysis.accesses import contiguous_axis, nearest_axis
from warploom.targets import Target
from warploom.targets.matrix import MatrixInstruction

_WARP_ROWS = 16


def free_axes(dot: ops.Dot) -> tuple[list[str], list[str]]:
    """The rows and the columns: the axes that only `a` has, and those that only `b` has."""
    a, b = dot.a.tile.sizes, dot.b.tile.sizes
    return [name for name in a if name not in b], [name for name in b if name not in a]


def instructions_for(dot: ops.Dot, target: Target) -> list[MatrixInstruction]:
    """The matrix instructions that compute a dot as precisely as it asks, best first."""
    if dot.a.dtype == float32 and dot.precision != "tf32":
        return []
    typed = (instruction for instruction in target.matrix if instruction.dtype == dot.a.dtype)
    if dot.instruction and not is_wgmma(dot):
        typed = (instruction for instruction in typed if instruction.warps == 1)
    return [instruction for instruction in typed if can_read(instruction, dot.b, dot.axis)]


def can_read(instruction: MatrixInstruction, operand: Value, axis: str) -> bool:
    """Whether an instruction that contracts `axis` can take an operand from its buffer."""
    load = operand.op
    return instruction.transposes or (isinstance(load, ops.Load) and contiguous_axis(load) == axis)


def is_wgmma(op: Op) -> bool:
    return isinstance(op, ops.Dot) and op.instruction.startswith("wgmma")


def runs_ahead(op: Op) -> bool:
    """Whether it is a dot that threads start, and await later."""
    return is_wgmma(op) and not isinstance(op, ops.ScaledDot)


def distinct_dots(dots: list[ops.Dot]) -> list[ops.Dot]:
    """One dot for each set of registers that holds a result.

    The copies of a loop's body use the same ones, and so does a dot that adds to another's result.
    """
    added_to = {dot.accumulator for dot in dots}
    last = (dot for dot in dots if dot.result not in added_to)
    return list({(dot.location, dot.result.type): dot for dot in last}.values())


def sources(values: Iterable[Value], any_rank: bool = False) -> list[Value]:
    """Some tiles, and those of their rank that they are computed from element by element."""
    found: dict[Value, None] = {}
    for value in values:
        pending = [] if value in found else [value]
        found[value] = None
        while pending:
            op = pending.pop().op
            if isinstance(op, ops.Apply | ops.Broadcast | ops.Convert | ops.Repeat):
                fewest = 1 if any_rank else max(len(value.axes), 1)
                fresh = [x for x in op.operands if len(x.axes) >= fewest and x not in found]
                found.update(dict.fromkeys(fresh))
                pending += fresh
    return list(found)


def follows_a_dot(*values: Value) -> bool:
    """Whether any of some tiles is computed from a dot's result, element by element."""
    return any(isinstance(source.op, ops.Dot) for source in sources(values))


def loads_behind(values: Iterable[Value]) -> list[ops.Load]:
    """The loads of some tiles' own rank that they are computed from element by element."""
    return [source.op for source in sources(values) if isinstance(source.op, ops.Load)]


def unpacked_along(operand: Value) -> str | None:
    """If a 16-bit operand is made from bytes or packed integers, the axis along their words."""
    made_of = sources([operand]) if operand.dtype.bytes == 2 else []
    fine = {x.op.coarse: x.op.fine for x in made_of if isinstance(x.op, ops.Repeat)}
    for load in (x.op for x in made_of if isinstance(x.op, ops.Load)):
        dtype, origins = load.tile.dtype, (index.origin for index in load.indices)
        divided = [
            x.axes[0].name
            for x in origins
            if x.axes and getattr(x.op, "function", "") == "floordiv"
        ]
        packed = [*divided, *(fine[axis] for axis in load.tile.sizes if axis in fine)]
        if packed and (dtype.is_integer or dtype.is_narrow):
            return packed[0]
        if dtype.bytes == 1:
            return nearest_axis(load)
    return None


def scale_loads(body: Block) -> set[Op | None]:
    """The loads that a lone dot waits for. Its steps are shorter than their latency."""
    dots = [] if is_chained(body) else body.find(ops.Dot)
    factors = [x for dot in dots for x in (dot.a, dot.b, *getattr(dot, "scales", ()))]
    made_of = sources((x for x in factors if isinstance(x.type, Tile)), any_rank=True)
    return {value.op for value in made_of if isinstance(value.op, ops.Load)}


def _operands(block: Block) -> list[Value]:
    return [operand for dot in block.find(ops.Dot) for operand in (dot.a, dot.b)]


def is_chained(block: Block) -> bool:
    """Whether one dot's result becomes another's operand, as in attention."""
    return any(isinstance(tile.op, ops.Dot) for tile in sources(_operands(block), any_rank=True))


def has_few_rows(dot: ops.Dot) -> bool:
    """Whether its rows are those of one warp's instruction, as in decoding."""
    rows, columns = free_axes(dot)
    return len(rows) == len(columns) == 1 and dot.a.tile.sizes[rows[0]] <= _WARP_ROWS


def prepared_operands(block: Block, uses: Uses) -> dict[Value, ops.Dot]:
    """The small first operands that are made from wider loads, or several, ahead of a loop."""
    found = {}
    for loop in (op for op in block.find(ops.For) if op.axis):
        for dot in (op for op in loop.body.ops if isinstance(op, ops.Dot) and has_few_rows(op)):
            loaded = sum(load.tile.dtype.bytes for load in loads_behind([dot.a]))
            is_ahead = isinstance(dot.a.op, ops.Apply) and dot.a.op not in loop.body.ops
            is_plain = uses[dot.a] == [dot] and not dot.instruction and not follows_a_dot(dot.a)
            if is_ahead and is_plain and loaded > dot.a.dtype.bytes:
                found[dot.a] = dot
    return found


def operand_loads(block: Block) -> list[ops.Load]:
    """The loads that end up in a dot's operands."""
    return loads_behind(_operands(block))
