"""Appends ops to a block, working out their types and folding what is already known."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from math import prod

import numpy as np

from warploom.errors import UNKNOWN, Location
from warploom.ir import arithmetic, ops
from warploom.ir.arithmetic import FUNCTIONS, Number
from warploom.ir.core import Block, Op, Value
from warploom.ir.dtypes import DType, bool_, int64
from warploom.ir.types import Axis, Fact, Tensor, Tile, Type

Operand = Value | Number
"""A Python number takes the dtype of the value beside it."""

_NEUTRAL: dict[str, Number] = {"add": 0, "or": 0, "xor": 0, "mul": 1}
_NEUTRAL_ON_THE_RIGHT: dict[str, Number] = {"sub": 0, "shl": 0, "shr": 0, "floordiv": 1}


def constant_of(value: Value) -> Number | None:
    """The number in every position of a value, if it is known."""
    while isinstance(value.op, ops.Broadcast):
        value = value.op.tile
    return value.op.value if isinstance(value.op, ops.Constant) else None


def narrowest(value: Value) -> Value:
    """A value without its broadcast."""
    return value.op.tile if isinstance(value.op, ops.Broadcast) else value


class Builder:
    """New ops go to the end of `block`, and get `location`."""

    def __init__(self, block: Block, location: Location = UNKNOWN) -> None:
        self.block, self.location = block, location

    def emit(self, op: Op, *types: Type) -> tuple[Value, ...]:
        """Append an op with results of these types."""
        op.location = self.location
        self.block.ops.append(op)
        return op.define(*types)

    def value(self, op: Op, type_: Type) -> Value:
        """Append an op with one result."""
        return self.emit(op, type_)[0]

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Put the ops of a `with` statement under an `if`."""
        with self.inside(Block()) as then:
            yield
        self.emit(ops.If(condition, then, Block()))

    def constant(self, number: Number, dtype: DType = int64) -> Value:
        number = arithmetic.exact(number, dtype)
        value = self.value(ops.Constant(number), Tile(dtype))
        if dtype.is_integer:
            value.hint = f"c{number}".replace("-", "_")
        return value

    def workspace(self, hint: str, dtype: DType, *shape: int, zeroed: bool = False) -> Value:
        """A temporary of a known shape."""
        strides = tuple(Fact(prod(shape[after:])) for after in range(1, len(shape) + 1))
        kind = Tensor(dtype, tuple(map(Fact, shape)), strides, align=16)
        memory = self.value(ops.Temporary(tuple(map(self.constant, shape)), zeroed), kind)
        memory.hint = hint
        return memory

    def iota(self, axis: Axis, dtype: DType = int64) -> Value:
        return self.value(ops.Iota(), Tile(dtype, (axis,)))

    def broadcast(self, value: Value, like: Tile) -> Value:
        """A value with the axes and the layout of `like`."""
        if value.axes == like.axes:
            return value
        return self.value(ops.Broadcast(value), like.astype(value.dtype))

    def apply(self, function: str, *operands: Operand, dtype: DType | None = None) -> Value:
        """An element-wise function. `dtype` is the result's, for `cast` and `bitcast`."""
        data = operands[1:] if function == "select" else operands
        common = next(operand.dtype for operand in data if isinstance(operand, Value))
        values = [x if isinstance(x, Value) else self.constant(x, common) for x in operands]
        widest = max((value.tile for value in values), key=lambda tile: len(tile.axes))
        dtype = dtype or FUNCTIONS[function].result_dtype(common)
        assert dtype, f"{function} needs a dtype"
        axes = {axis for value in values for axis in value.axes}
        tile = widest.astype(dtype) if len(axes) == len(widest.axes) else Tile.of(dtype, axes)
        if simpler := self.simplified(function, values, dtype):
            return self.broadcast(simpler, tile)
        return self.value(ops.Apply(function, tuple(values)), tile)

    def simplified(self, function: str, values: list[Value], dtype: DType) -> Value | None:
        """A cheaper value that broadcasts to exactly the function's result, if there is one."""
        known = [constant_of(value) for value in values]
        if None not in known and not (function == "bitcast" and dtype.is_narrow):
            arrays = [np.asarray(k, v.dtype.numpy) for k, v in zip(known, values, strict=True)]
            return self.constant(arithmetic.apply(function, arrays, dtype).item(), dtype)
        if function in ("cast", "bitcast") and values[0].dtype == dtype:
            return values[0]
        if function == "select" and known[0] is not None:
            return values[1 if known[0] else 2]
        if len(values) != 2 or (dtype.is_float and function != "mul"):
            return None
        if function in ("max", "min", "and", "or") and values[0] is values[1]:
            return values[0]
        if function == "lt" and values[0] is values[1]:
            return self.constant(False, bool_)
        if known[1] is not None and known[1] == _NEUTRAL_ON_THE_RIGHT.get(function):
            return values[0]
        for number, value, other in zip(known, values, reversed(values), strict=True):
            if number is None:
                continue
            if number == _NEUTRAL.get(function) or (function == "and" and number is True):
                return other
            absorbs = number == 0 and function in ("mul", "and") and not dtype.is_float
            if absorbs or (function == "or" and number is True):
                return value
        return None

    def cast(self, value: Value, dtype: DType) -> Value:
        return self.apply("cast", value, dtype=dtype)

    def add(self, a: Operand, b: Operand) -> Value:
        return self.apply("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.apply("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.apply("mul", a, b)

    def floordiv(self, a: Operand, b: Operand) -> Value:
        return self.apply("floordiv", a, b)

    def ceildiv(self, a: Value, b: Operand) -> Value:
        """`a / b` rounded up, for a positive `b`."""
        return self.floordiv(self.add(a, self.sub(b, 1) if isinstance(b, Value) else b - 1), b)

    def mod(self, a: Operand, b: Operand) -> Value:
        return self.apply("mod", a, b)

    def less(self, a: Operand, b: Operand) -> Value:
        return self.apply("lt", a, b)

    def equal(self, a: Operand, b: Operand) -> Value:
        return self.apply("eq", a, b)

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        return self.apply("select", condition, a, b)

    def clamp(self, value: Value, low: Operand, high: Operand) -> Value:
        return self.apply("min", self.apply("max", value, low), high)

    def reduce(self, combiner: ops.Combiner, tile: Value, axis: str) -> Value:
        """The sum, the maximum or the minimum along an axis."""
        return self.value(ops.Reduce(combiner, (tile,), axis), tile.tile.without(axis))

    def identity(self, monoid: ops.Monoid, like: Tile | None = None) -> tuple[Value, ...]:
        """What a monoid ignores, as scalars or with the axes of `like`."""
        parts = zip(monoid.identity, monoid.body.yields, strict=True)
        scalars = (self.constant(number, part.dtype) for number, part in parts)
        return tuple(self.broadcast(scalar, like or scalar.tile) for scalar in scalars)

    def combine(
        self,
        monoid: ops.Monoid,
        a: Sequence[Value],
        b: Sequence[Value],
        captures: Sequence[Value] = (),
    ) -> tuple[Value, ...]:
        """A monoid's function, element by element. All results have the axes of all operands."""
        known = dict(zip(monoid.body.arguments, (*a, *b, *captures), strict=True))
        self.replay(monoid.body.ops, known)
        like = Tile.of(bool_, (axis for value in (*a, *b, *captures) for axis in value.axes))
        return tuple(self.broadcast(known[value], like) for value in monoid.body.yields)

    def replay(self, steps: Iterable[Op], known: dict[Value, Value]) -> None:
        """Apply a monoid's ops to the tiles that stand for its scalars, and add their results."""
        for op in steps:
            if isinstance(op, ops.Apply):
                operands = (known[value] for value in op.arguments)
                known[op.result] = self.apply(op.function, *operands, dtype=op.result.dtype)
            elif isinstance(op, ops.Constant):
                known[op.result] = self.constant(op.value, op.result.dtype)

    def all_of(self, masks: Iterable[Value | None]) -> Value | None:
        """The conjunction of masks, where None stands for true."""
        present = [mask for mask in masks if mask]
        assert all(mask.dtype == bool_ for mask in present)
        return reduce(lambda a, b: self.apply("and", a, b), present) if present else None
