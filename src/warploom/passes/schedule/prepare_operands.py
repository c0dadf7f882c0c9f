"""Gives a dot's operands a form that the chip's matrix instructions take.

fp8 becomes float16 where the chip cannot multiply it. And an operand that many tiles would each
have to transpose, widen in shared memory, or realign because its rows do not start at multiples of
16 bytes, is copied in the right form by a launch of its own:

    parallel m, n { for %k {                  parallel _k, _n { %copy[_n, _k] = %b[_k, _n] }
      dot(%a[m, k], %b[k, n], k) } }    →     parallel m, n { for %k {
                                                dot(%a[m, k], %copy[n, k], k) } }

An operand with little reuse goes through registers instead: see `orient.py`.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import NamedTuple

from warploom.ir import (
    Axis,
    Block,
    Builder,
    DType,
    Fact,
    Index,
    Op,
    Program,
    Tensor,
    Tile,
    Value,
    constant_of,
    ops,
)
from warploom.ir.aliasing import read_only
from warploom.ir.dtypes import float16, float32, int64
from warploom.ir.rewrite import rewrite, written_tensors
from warploom.passes.analysis.accesses import (
    PANEL_BYTES,
    VECTOR_BYTES,
    contiguous_axis,
)
from warploom.passes.analysis.dots import free_axes, loads_behind
from warploom.passes.analysis.loop_info import loop_info, outer_loops, skipped_loops
from warploom.passes.analysis.misalignment import tensor_alignment
from warploom.passes.analysis.products import Products
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.simplify.axes import axis_names, fresh_axis
from warploom.passes.simplify.cse import tidy

_TYPICAL_SIDE = 128
_LEAST_REUSE = 8
"""A loop must read a tensor so many times over for a copy to pay."""
_LEAST_REUSE_OF_FLOATS, _FEWEST_FLOATS = 12, 1 << 21
"""The same for multiply-adds, which gain less than a tenth."""
_LEAST_REUSE_TO_ALIGN = 2
"""The same where the copy is what lets TMA fetch the tensor at all."""
_LEAST_BYTES_TO_ALIGN = 2 << 20
"""A loop that reads less of a tensor would gain less time than a launch takes."""
_MOST_PACKED = 8
"""An element that serves more positions than this is a scale, and is little of the traffic."""
_LONG_ROW_BYTES = 1024
"""A copy's longer rows start at a cache line, so that TMA's requests do not straddle two."""


class _Form(NamedTuple):
    """The copy that a load should read."""

    load: ops.Load
    last: int
    """The dimension of the load's tensor that is contiguous in the copy."""
    how: str


def prepare_operands(program: Program, context: Context) -> None:
    operands = [x for dot in program.body.find(ops.Dot) for x in (dot.a, dot.b)]
    has_bytes = any(_source(operand).dtype.bytes == 1 for operand in operands)
    has_floats = context.target.tma and any(x.dtype == float32 for x in operands)
    is_misaligned = any(_is_misaligned(x.tensor) for x in loads_behind(operands))
    if not (has_bytes or has_floats or is_misaligned):
        return
    native = {instruction.dtype for instruction in context.target.matrix}

    def widen(b: Builder, op: Op) -> None:
        if isinstance(op, ops.Dot) and op.a.dtype.is_narrow and op.a.dtype not in native:
            op.a, op.b, op.precision = b.cast(op.a, float16), b.cast(op.b, float16), "full"

    rewrite(program.body, widen)
    ranges = ValueRanges(program)
    taken, skipped = axis_names(program), skipped_loops(program, ranges, context)
    loops = [x for x in outer_loops(program) if not x.cooperative and x not in skipped]

    def copy(host: Builder, op: Op) -> None:
        if isinstance(op, ops.Parallel) and op in loops:
            products = Products.of(loop_info(op, ranges, context), context.target)
            if products and any(not x.transposes for x in context.target.matrix):
                _Copier(host, products, context, taken).run()

    rewrite(program.body, copy)
    tidy(program)


def _source(operand: Value) -> Value:
    """An operand before it was widened."""
    match operand.op:
        case ops.Apply("cast", (narrow,)) if narrow.dtype.is_narrow:
            return narrow
    return operand


def _is_misaligned(tensor: Value) -> bool:
    return tensor.tensor.rank > 1 and 0 < tensor_alignment(tensor.tensor) < VECTOR_BYTES


def _positions_per_element(index: Index) -> int:
    """2 for an index such as `k // 2`, 1 for a plain one, and 0 for any other gather."""
    match index.origin.op if index.origin.axes else None:
        case None:
            return 0 if index.origin.axes else 1
        case ops.Apply("floordiv", (_, divisor)):
            return max(int(constant_of(divisor) or 0), 0)
    return 0


class _Copier:
    def __init__(
        self, host: Builder, products: Products, context: Context, taken: set[str]
    ) -> None:
        self.host, self.products, self.context, self.taken = host, products, context, taken
        self.info, self.ranges = products.info, products.info.ranges
        self.written = written_tensors(self.info.loop.body)

    def run(self) -> None:
        wanted: dict[Op | None, _Form] = {}
        for load in self.products.loads if self.context.target.tma else ():
            if (last := self.misaligned_rows(load)) is not None:
                wanted[load] = _Form(load, last, "aligned")
        for dot in self.products.dots:
            for operand in dot.a, dot.b:
                source = _source(operand).op
                if isinstance(source, ops.Load) and (axis := self.new_rows(dot, operand, source)):
                    last = max(d for d, x in enumerate(source.indices) if axis in dict(x.steps))
                    how = "transposed" if operand is source.result else "widened"
                    wanted.pop(source, None)
                    wanted[operand.op] = _Form(source, last, how)
        copies: dict[tuple[Value, int, DType], Value] = {}

        def rule(b: Builder, op: Op) -> Value | None:
            if op not in wanted:
                return None
            load, last, how = wanted[op]
            text = f"{load.tensor.hint}: {how} once, by a launch of its own, as many tiles read it"
            self.context.remark(load.location, "load", text)
            order = sorted(range(len(load.indices)), key=lambda dimension: dimension == last)
            if (key := (load.tensor, last, op.result.dtype)) not in copies:
                copies[key] = self.copy_of(load, order, op.result.dtype)
            indices = tuple(load.indices[dimension] for dimension in order)
            return b.value(replace(load, tensor=copies[key], indices=indices), op.result.type)

        rewrite(self.info.loop.body, rule)

    def misaligned_rows(self, load: ops.Load) -> int | None:
        """The contiguous dimension of a load, if a copy with aligned rows would speed it up."""
        tensor, packed = load.tensor, [_positions_per_element(x) for x in load.indices]
        if not _is_misaligned(tensor) or not read_only(tensor, self.written) or load.fill:
            return None
        last = max(d for d, stride in enumerate(tensor.tensor.strides) if stride.value == 1)
        moves = load.indices[last].steps or load.indices[last].origin.axes
        if not moves or not self.ranges.is_regular(tensor) or not 0 < prod(packed) <= _MOST_PACKED:
            return None
        reads, elements = self.reads(load) // prod(packed), prod(self.shape(tensor))
        large = reads * tensor.dtype.bytes >= _LEAST_BYTES_TO_ALIGN
        return last if large and reads >= _LEAST_REUSE_TO_ALIGN * elements > 0 else None

    def new_rows(self, dot: ops.Dot, operand: Value, load: ops.Load) -> str | None:
        """The axis along which an operand's copy should be contiguous, if it should have one."""
        along = contiguous_axis(load)
        if self.products.unit == "scalar" and along == dot.axis and operand is load.result:
            along_sums = (x for x in self.products.loads if contiguous_axis(x) == dot.axis)
            sides = {x: self.rows_for_multiply_adds(x) for x in along_sums}
            return sides.get(load) if all(sides.values()) else None  # One alone gains nothing.
        if not along or load.tile.dtype.bytes > 1 or load.fill or load not in self.products.moving:
            return None
        is_reused = self.reads(load) >= _LEAST_REUSE * prod(self.shape(load.tensor)) > 0
        if not read_only(load.tensor, self.written) or not is_reused:
            return None
        if operand is not load.result:  # A lone product widens its first operand in registers.
            return along if self.products.chained and operand.dtype.bytes == 2 else None
        moves = [x for x in load.indices if dot.axis in dict((*x.steps, *x.origin.axes))]
        return (
            dot.axis
            if along != dot.axis and [x.steps for x in moves] == [((dot.axis, 1),)]
            else None
        )

    def rows_for_multiply_adds(self, load: ops.Load) -> str | None:
        """Vectors along the sum leave ptxas too few registers to avoid bank conflicts."""
        products, elements = self.products, prod(self.shape(load.tensor))
        is_plain = products.engines.get(load) == "tma" and not products.chained and not load.fill
        if not is_plain or load.tile.dtype != float32 or load not in products.moving:
            return None
        is_reused = self.reads(load) >= _LEAST_REUSE_OF_FLOATS * elements
        steps = {x.steps for x in load.indices}
        sides = (x for x in (products.rows, products.columns) if ((x, 1),) in steps)
        return next(sides, None) if is_reused and elements >= _FEWEST_FLOATS else None

    def shape(self, tensor: Value) -> tuple[int, ...]:
        """A tensor's shape in the call at hand. One that is not known counts as empty."""
        shape = self.context.sizes.get(tensor.hint)
        return shape if isinstance(shape, tuple) else (0,)

    def reads(self, load: ops.Load) -> int:
        """About how many positions a load reads in the whole loop."""
        info = self.info
        sides = {info.main(axes) for dot in self.products.dots for axes in free_axes(dot)}
        others = info.tiles({axis: _TYPICAL_SIDE for axis in sides if axis not in load.tile.sizes})
        own = prod(info.extents[axis] for axis in load.tile.sizes if axis not in info.parallel)
        return others * own * (self.products.trips if load in self.products.moving else 1)

    def copy_of(self, load: ops.Load, order: list[int], dtype: DType) -> Value:
        """A temporary with the dimensions of a load's tensor in another order."""
        b, tensor = self.host, load.tensor
        b.location = load.location
        sizes = tuple(self.ranges.size(b, tensor, dimension) for dimension in order)
        shape = tuple(self.ranges.size_fact(tensor, dimension) for dimension in order)
        is_long = self.shape(tensor)[order[-1]] * dtype.bytes >= _LONG_ROW_BYTES
        unit = (PANEL_BYTES if is_long else VECTOR_BYTES) // dtype.bytes
        strides = (*[Fact(None, unit)] * (len(order) - 1), Fact(1))
        copy = b.value(ops.Temporary(sizes), Tensor(dtype, shape, strides, VECTOR_BYTES))
        copy.hint = f"{tensor.hint}_copy"
        axes = tuple(fresh_axis(f"_{tensor.hint}{dimension}", self.taken) for dimension in order)
        steps = tuple(b.value(ops.TileSize(axis), Tile(int64)) for axis in axes)
        with b.inside(Block(tuple(Value(Tile(int64), axis) for axis in axes))) as body:
            new = tuple(
                Index(x, ((axis, 1),)) for x, axis in zip(body.arguments, axes, strict=True)
            )
            old = tuple(new[order.index(dimension)] for dimension in range(len(order)))
            tile = b.value(ops.Load(tensor, old), Tile.of(tensor.dtype, map(Axis, axes)))
            b.emit(ops.Store(copy, new, b.cast(tile, dtype)))
        b.emit(ops.Parallel(axes, (b.constant(0),) * len(axes), sizes, steps, body))
        return copy
