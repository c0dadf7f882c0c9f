"""How each load, store and atomic moves its data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

from warploom.ir import Program, Tile, Value, constant_of, ops
from warploom.passes.analysis import accesses
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Remark, Topic


def shape_text(tile: Tile) -> str:
    return " x ".join(f"{name}={size}" for name, size in tile.axes) or "a scalar"


def transfer_remarks(program: Program) -> Iterator[Remark]:
    """`program` is the last at the tile level, where an access may have several copies."""
    ranges, copies = ValueRanges(program), defaultdict[Hashable, list[ops.Access]](list)
    for op in program.body.find(ops.Access):
        copies[op.location, op.tensor, op.tile.axes, _topic(op)].append(op)
    for group in copies.values():
        has_interior = not all(map(_is_masked, group))
        for op in sorted(group, key=_is_masked):
            where = "in edge tiles, " * (has_interior and _is_masked(op))
            what = f"{op.tensor.hint or 'a temporary'}, {shape_text(op.tile)}"
            yield Remark(op.location, _topic(op), f"{what}: {where}{_how(op, ranges)}")


def _topic(op: ops.Access) -> Topic:
    if isinstance(op, ops.Load | ops.CopyIn | ops.CopyPixels | ops.CopyRows):
        return "load"
    adds = isinstance(op, ops.CopyOut | ops.CopyOutSlot) and op.add
    return "atomic" if adds or isinstance(op, ops.Atomic) else "store"


def _is_masked(op: ops.Access) -> bool:
    return isinstance(op, ops.Load | ops.Store | ops.Atomic | ops.CopyIn) and _hides(op.mask)


def _hides(mask: Value | None) -> bool:
    """`cp.async` always has a mask, which may be true throughout."""
    return mask is not None and not constant_of(mask)


def _how(op: ops.Access, ranges: ValueRanges) -> str:
    match op:
        case ops.CopyIn() | ops.CopyPixels() | ops.CopyRows() if isinstance(
            pipeline := op.pipeline.op, ops.Pipeline
        ):
            slots = f"into a pipeline of {pipeline.slots} slot" + "s" * (pipeline.slots > 1)
            if ring := pipeline.ring:
                slots = (
                    f"into the loops' ring of {ring.bytes >> 10} KB, which holds "
                    f"{ring.pages // pipeline.pages} of these steps"
                )
            if isinstance(op, ops.CopyPixels):
                return f"TMA in im2col mode {slots}" + ", if its window is small" * pipeline.gathers
            if isinstance(op, ops.CopyRows):
                return f"four loading warps copy its rows by cp.async {slots}"
            if pipeline.engine == "tma":
                runs = f", in runs of {op.rows[1]} rows" if op.rows else ""
                return f"TMA {slots}{runs}" + ", multicast to the cluster" * op.multicast
            return f"cp.async {slots}, {_width(op, ranges)}"
        case ops.CopyOut():
            return f"TMA {'adds' if op.add else 'stores'} it, through shared memory"
        case ops.StoreRows():
            return "each warp stores its rows through shared memory, 16 bytes an instruction"
        case ops.CopyOutSlot():
            verb = "adds" if op.add else "stores"
            return f"a store warp {verb} it with TMA, while the computing warps go on"
        case ops.Atomic():
            how = f"{op.vector[1]} elements" if op.vector else "one element"
            return f"{op.function}, {how} at a time"
    assert isinstance(op, ops.Load | ops.Store)
    return _width(op, ranges)


def _width(op: ops.Load | ops.Store | ops.CopyIn, ranges: ValueRanges) -> str:
    """How wide an access is, and what keeps it from being wider."""
    size, count = op.tensor.dtype.bytes, op.vector[1] if op.vector else 1
    text = f"{count * size} byte{'s' * (count * size > 1)} an instruction"
    if rows := getattr(op, "rows", None):
        text += f" (across rows of {rows[1]} that follow one another along {rows[0]})"
    elif op.vector:
        text += f" ({count} along {op.vector[0]})"
    text += ", masked" * _hides(op.mask)
    if not isinstance(op, ops.CopyIn) and op.realigned:
        return f"{text}, realigned between lanes, with each row's ends apart"
    if count * size >= accesses.VECTOR_BYTES or not op.tile.axes:
        return text
    axis = accesses.contiguous_axis(op)
    if rows:
        limit = "their alignment, the mask or a thread's share of the rows allows no more"
    elif axis is None:
        limit = "no axis is contiguous in memory"
    elif op.tile.sizes[axis] % (2 * count):
        limit = f"the tile has {op.tile.sizes[axis]} positions along {axis}"
    elif accesses.aligned_width(op, ranges) == count:
        limit = f"its addresses are only known to be multiples of {count * size} bytes"
    elif accesses.uniform_width(op.mask, axis, ranges) == count:
        limit = f"the mask may change within {2 * count} positions along {axis}"
    else:
        limit = f"a thread holds no more neighbours along {axis}"
    return f"{text}; no wider, as {limit}"
