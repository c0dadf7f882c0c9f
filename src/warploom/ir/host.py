"""Runs the host part of a program: all that lies outside its launches.

Nothing here touches memory. The result says which temporaries, tensor maps and launches one call
needs, and holds for any addresses. It holds for any floats too, unless they steer the host.
"""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from warploom.errors import ArgumentError, IRError, LimitError
from warploom.ir import arithmetic, logs, ops
from warploom.ir.arithmetic import Number
from warploom.ir.core import Block, Op, Program, Value
from warploom.ir.dtypes import DType, float32, float64, int64
from warploom.ir.memo import Memo, Recursion, each
from warploom.ir.rewrite import parameters
from warploom.ir.types import LONGEST_DIMENSION

MOST_ITERATIONS = 1 << 20
"""How often the loops outside a program's launches may go round in one call, all told."""


class Strided(NamedTuple):
    """A tensor argument's shape, and its strides in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Tensor(NamedTuple):
    """A tensor in one of a call's buffers: first the tensor arguments, then the temporaries."""

    buffer: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def cut(self, order: tuple[int, ...], piece: int) -> tuple[Tensor, tuple[int, ...]]:
        """The view in which the first of some dimensions counts pieces, and their new order."""
        shape, strides, inner = [*self.shape, piece], [*self.strides, 1], order[0]
        shape[inner], strides[inner] = shape[inner] // piece, piece
        return self._replace(shape=tuple(shape), strides=tuple(strides)), (len(order), *order)


class Scalar(NamedTuple):
    dtype: DType
    number: Number
    slot: int | None = None
    """If it depends on a float argument, its place in the result of `Work.recompute`."""


class TensorMap(NamedTuple):
    """What the `tensor_map` op says, for a known tensor."""

    tensor: Tensor
    dimensions: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    typed: bool = False
    im2col: tuple[int, ...] = ()


Parameter = Tensor | Scalar | TensorMap


class Launch(NamedTuple):
    op: ops.Launch
    grid: int
    parameters: tuple[Parameter, ...]


class _Formula(NamedTuple):
    compute: Callable[..., Number]
    operands: tuple[Scalar, ...]


@dataclass
class Work:
    """What one call asks of the device. Launches of no blocks are left out."""

    temporaries: list[int] = field(default_factory=list)
    """The bytes of each. One that is made in a loop uses the same memory each time round."""
    zeroed: set[int] = field(default_factory=set)
    """The places in `temporaries` of those that must be cleared before the first launch."""
    stamped: set[int] = field(default_factory=set)
    """Those of them that may instead be the memory that the stream's earlier launches stamped."""
    restored: set[int] = field(default_factory=set)
    """Those of them that their launch leaves as zeros."""
    launches: list[Launch] = field(default_factory=list)
    logs: dict[Tensor, list[ops.Message]] = field(default_factory=dict)
    """The temporaries that the caller must read when the launches are done."""
    steered: bool = False
    """A float argument decided a branch, a loop, a size or a grid."""
    formulas: list[_Formula] = field(default_factory=list)

    @property
    def tensor_maps(self) -> list[TensorMap]:
        used = (item for launch in self.launches for item in launch.parameters)
        return list(dict.fromkeys(item for item in used if isinstance(item, TensorMap)))

    def recompute(self, floats: Sequence[float]) -> list[Number]:
        """The number in each slot, had the float arguments been these."""
        slots: list[Number] = [float(number) for number in floats]
        for compute, operands in self.formulas:
            slots.append(
                compute(*[x.number if x.slot is None else slots[x.slot] for x in operands])
            )
        return slots


def run(
    program: Program,
    arguments: Sequence[Strided | Number],
    known_parameters: Mapping[ops.Launch, Sequence[Value]] | None = None,
) -> Work:
    """The work of a program whose launches are outlined, for one argument a parameter.

    Finding a launch's parameters takes a walk through its body, which `known_parameters` spares.
    """
    host = _Host(program, arguments)
    host.parameters.update(known_parameters or {})
    host.block(program.body, [host.known[value] for value in program.body.arguments])
    return host.work


def check_sizes(program: Program, arguments: Sequence[Strided | Number]) -> None:
    """Run only the `same_size` ops of a program at any stage, wherever they stand."""
    host = _Host(program, arguments)
    derive = Memo(host.derive)
    for op in program.body.find(ops.SameSize):
        if derive(op.source) and derive(op.tensor):
            host.same_size(op)


_SIMPLE: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "cast": float,
}
_ON_INDICES: dict[str, Callable[[Any, Any], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "floordiv": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
}


def _function(op: ops.Apply) -> Callable[..., Number]:
    """`arithmetic.apply` on Python numbers. The commonest cases need no NumPy."""
    dtype, dtypes = op.result.dtype, [value.dtype for value in op.arguments]
    simple = _SIMPLE.get(op.function) if dtypes[0].is_float else None
    if simple and dtype == float64:
        return simple
    if simple and dtype == float32:
        return lambda *numbers: ctypes.c_float(simple(*numbers)).value
    if dtype == int64 and (exact := _ON_INDICES.get(op.function)):
        return lambda a, b: ctypes.c_int64(exact(a, b)).value

    def compute(*numbers: Number) -> Number:
        arrays = [np.asarray(x, kind.numpy) for x, kind in zip(numbers, dtypes, strict=True)]
        result: Number = arithmetic.apply(op.function, arrays, dtype).item()
        return result

    return compute


class _Host:
    def __init__(self, program: Program, arguments: Sequence[Strided | Number]) -> None:
        self.work = Work()
        self.known: dict[Value, Any] = {}
        self.temporaries: dict[Op, int] = {}
        self.parameters: dict[ops.Launch, Sequence[Value]] = {}
        self.tensors = self.slots = self.iterations = 0
        for value, argument in zip(program.body.arguments, arguments, strict=True):
            if isinstance(argument, Strided):
                if (longest := max(argument.shape, default=0)) > LONGEST_DIMENSION:
                    raise ArgumentError(
                        f"{value.hint} has a dimension of {longest:,}, and the limit is 2**48"
                    )
                self.known[value] = Tensor(self.tensors, value.dtype, *argument)
                self.tensors += 1
            elif value.dtype.is_float:
                self.known[value] = Scalar(value.dtype, float(argument), self.new_slot())
            else:
                self.known[value] = Scalar(value.dtype, argument)

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def integer(self, value: Value) -> int:
        """A scalar that the shape of the work depends on."""
        scalar = self.known[value]
        self.work.steered |= scalar.slot is not None
        return int(scalar.number)

    def block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self.known.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            self.known.update(zip(op.results, self.op(op), strict=True))
        return [self.known[value] for value in block.yields]

    def derive(self, value: Value) -> Recursion[Value, bool]:
        """Compute one value alone. False if it needs a loop, a branch or the device."""
        op = value.op
        plain = isinstance(op, ops.Constant | ops.Measure | ops.Apply | ops.Temporary)
        if value not in self.known and op and plain and all((yield from each(op.operands))):
            (self.known[value],) = self.op(op)
        return value in self.known

    def op(self, op: Op) -> Sequence[Any]:
        match op:
            case ops.Constant():
                return [Scalar(op.result.dtype, op.value)]
            case ops.Measure():
                tensor = self.known[op.tensor]
                measures = tensor.shape if isinstance(op, ops.Size) else tensor.strides
                return [Scalar(op.result.dtype, measures[op.dimension])]
            case ops.Apply() if not op.result.axes:
                return [self.apply(op)]
            case ops.InlinePtx():
                return [self.known[op.meaning]]
            case ops.If():
                return self.block(op.then if self.integer(op.condition) else op.otherwise, ())
            case ops.For():
                return self.counted_loop(op)
            case ops.While():
                return self.tested_loop(op)
            case ops.Temporary():
                return [self.temporary(op)]
            case ops.TensorMap():
                tensor, im2col = self.known[op.tensor], tuple(map(self.integer, op.im2col))
                box = (op.box[0], self.integer(op.rows), *op.box[2:]) if op.rows else op.box
                tensor, order = (
                    tensor.cut(op.dimensions, box[0]) if op.cut else (tensor, op.dimensions)
                )
                return [TensorMap(tensor, order, box, op.swizzle, op.typed, im2col)]
            case ops.SameSize():
                self.same_size(op)
            case ops.Launch():
                self.launch(op)
            case ops.Message():
                self.work.logs.setdefault(self.known[op.log], []).append(op)
            case ops.Report(kind="error") if not op.mask.axes:
                if self.integer(op.mask):
                    values = [x.dtype.numpy.type(self.known[x].number) for x in op.values]
                    logs.deliver([logs.Line(op, values)])
            case _:
                raise IRError(f"the host cannot run {op.name} outside a launch", op.location)
        return ()

    def apply(self, op: ops.Apply) -> Scalar:
        compute, operands = _function(op), tuple(self.known[value] for value in op.arguments)
        number = compute(*(operand.number for operand in operands))
        if all(operand.slot is None for operand in operands):
            return Scalar(op.result.dtype, number)
        self.work.formulas.append(_Formula(compute, operands))
        return Scalar(op.result.dtype, number, self.new_slot())

    def rounds(self, op: Op) -> Iterator[None]:
        while self.iterations < MOST_ITERATIONS:
            self.iterations += 1
            yield
        raise LimitError(
            f"the loops around the parallel loops go round more than {MOST_ITERATIONS} times",
            op.location,
            hint="move the loop inside the parallel loop, or call the kernel several times",
        )

    def counted_loop(self, op: ops.For) -> list[Any]:
        start, stop, step = map(self.integer, (op.start, op.stop, op.step))
        if step <= 0:
            raise ArgumentError(f"the loop's step is {step}, but must be positive", op.location)
        carried = [self.known[value] for value in op.initial]
        for counter, _ in zip(range(start, stop, step), self.rounds(op), strict=False):
            carried = self.block(op.body, [Scalar(op.counter.dtype, counter), *carried])
        return carried

    def tested_loop(self, op: ops.While) -> list[Any]:
        carried = [self.known[value] for value in op.initial]
        for _ in self.rounds(op):
            self.block(op.test, carried)
            if not self.integer(op.test.yields[0]):
                break
            carried = self.block(op.body, carried)
        return carried

    def temporary(self, op: ops.Temporary) -> Tensor:
        shape = tuple(max(self.integer(size), 0) for size in op.shape)
        strides, elements = op.memory(shape)
        sizes = self.work.temporaries
        number = self.temporaries.setdefault(op, len(sizes))
        if number == len(sizes):
            sizes.append(0)
        if op.zeroed:
            self.work.zeroed.add(number)
        if op.stamped:
            self.work.stamped.add(number)
        if op.restored:
            self.work.restored.add(number)
        sizes[number] = max(sizes[number], elements * op.result.dtype.bytes)
        return Tensor(self.tensors + number, op.result.dtype, shape, strides)

    def launch(self, op: ops.Launch) -> None:
        if op not in self.parameters:
            self.parameters[op] = parameters(op)
        if (grid := self.integer(op.grid)) > 0:
            given = tuple(self.known[value] for value in self.parameters[op])
            self.work.launches.append(Launch(op, grid, given))

    def same_size(self, op: ops.SameSize) -> None:
        extent = self.known[op.source].shape[op.source_dimension]
        size = self.known[op.tensor].shape[op.dimension]
        if size != extent:
            source, tensor = (value.hint or "temporary" for value in (op.source, op.tensor))
            label = op.axis.replace("'", "")
            raise ArgumentError(
                f"{tensor}.shape[{op.dimension}] is {size}, but its axis {label} is made from "
                f"{source}.shape[{op.source_dimension}], which is {extent}",
                op.location,
                hint=f"make the sizes equal, or index with {label} + 0 to touch only a part",
            )
