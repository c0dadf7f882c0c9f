"""`trace`: from a Python function and its arguments to a tile-level program."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from warploom import ir
from warploom.errors import UNKNOWN, ArgumentError, KernelError, Location, WarploomError
from warploom.ir import Block, Fact, Op, Program, Value, ops, rewrite
from warploom.ir.dtypes import float64, int64
from warploom.language.expressions import MAX_NESTING
from warploom.language.extents import temporary_type
from warploom.language.interpreter import Interpreter
from warploom.language.meaning import Dependences, Doubt, settle
from warploom.language.narrowing import check_narrowings
from warploom.language.parameters import Flag, Parameter, as_function, as_given, signature
from warploom.language.reads import Reads
from warploom.language.scopes import Scope
from warploom.language.source import assigned_names, definition_of
from warploom.language.tensors import Tensor
from warploom.language.tiles import Tile, describe
from warploom.language.tracer import Declarations, Dimension, Spelling, Tracer, refuse

_PYTHON_FRAMES = 20 * MAX_NESTING
_RECURSION_LOCK = threading.Lock()


class TensorArgument(NamedTuple):
    """A tensor as `trace` needs it. Only `wl.whole` looks at `shape`."""

    type: ir.Tensor
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Traced:
    program: Program
    pins: dict[tuple[str, int | None], int]
    """The sizes, by (parameter, dimension), and the `int` arguments, by (parameter, None), that
    `wl.whole` built into the program."""
    is_current: Callable[[], bool]
    """Whether the globals, cells, attributes and items that the kernel read are unchanged."""
    as_written: Program
    """What identifies the kernel: no locations, and no checks or rewrites of the language's."""
    dependences: Dependences
    doubts: Sequence[Doubt]
    clamps: Collection[Location]
    """Where a maximum or a minimum is `wl.clamp`, whose gradient differs at the bound."""


def trace(
    function: Callable[..., object], arguments: Sequence[object], open_axes: Collection[int] = ()
) -> Traced:
    """The IR of a kernel, given one argument for each parameter.

    `open_axes` numbers the `whole` axes whose extents are not to be built in, from 0.
    """
    function, parameters = as_function(function), signature(function)
    if len(arguments) != len(parameters):
        raise ArgumentError(
            f"{function.__name__} takes {len(parameters)} arguments, not {len(arguments)}"
        )
    source, definition = definition_of(function)
    program = Program(function.__name__, Block(), source.locate(definition))
    tracer, reads = Tracer(program, open_axes), Reads()
    scope = Scope(function, source, own_names=assigned_names(definition))
    reads.attribute(reads.adopt(function), "__code__")
    with tracer.activated(), _room_for_nesting():
        for parameter, argument in zip(parameters, arguments, strict=True):
            scope.variables[parameter.name] = _receive(parameter, argument, tracer, reads)
        try:
            Interpreter(tracer, reads, scope).run(definition, scope)
        except WarploomError:
            raise
        except Exception as error:
            # Compile-time code is plain Python, and can fail in any of Python's ways.
            message = f"{type(error).__name__}: {error}"
            raise KernelError(message, tracer.builder.location) from error
        if not reads.is_current():
            refuse(
                "something that the kernel reads from outside changed while it was compiled",
                "let the kernel and what it calls change only their own objects",
            )
    checks = check_narrowings(program, tracer.narrowings)
    _declare(program.body, tracer.declarations)
    as_written = _as_written(program, checks, tracer.spellings)
    _remove(program.body, {op for _, plain in tracer.spellings for op in plain.ops})
    dependences, doubts = settle(program, tracer.declarations.pins, tracer.updates)
    _drop_unused_numbers(program.body)
    pins = {(pin.value.hint, pin.number): size for pin, size in tracer.declarations.pins.items()}
    return Traced(program, pins, reads.is_current, as_written, dependences, doubts, tracer.clamps)


def _as_written(
    program: Program, checks: Sequence[Op], spellings: Sequence[tuple[Spelling, Spelling]]
) -> Program:
    """A copy with the plain spellings, and without the host's checks or any location."""
    twin = rewrite.clone_program(program)
    copies = dict(zip(program.body.walk(), twin.body.walk(), strict=True))
    values = dict(zip(*map(rewrite.values_in, (program.body, twin.body)), strict=True))
    plainer, spare = dict[Value, Value](), {copies[op] for op in checks}
    for compiled, plain in spellings:
        if compiled.result in values and plain.result in values:
            old, new = values[compiled.result], values[plain.result]
            plainer[old], new.hint = new, new.hint or old.hint
            spare.update(copies[op] for op in compiled.ops if op in copies)
    rewrite.substitute(twin.body, plainer)
    _remove(twin.body, spare)
    _drop_unused_numbers(twin.body)
    twin.location = UNKNOWN
    for op in twin.body.walk():
        op.location = UNKNOWN
    return twin


@contextmanager
def _room_for_nesting() -> Iterator[None]:
    """Python's own limit on recursion would come before the language's on nesting."""
    with _RECURSION_LOCK:
        sys.setrecursionlimit(sys.getrecursionlimit() + _PYTHON_FRAMES)
    try:
        yield
    finally:
        with _RECURSION_LOCK:
            sys.setrecursionlimit(sys.getrecursionlimit() - _PYTHON_FRAMES)


def _receive(parameter: Parameter, argument: Any, tracer: Tracer, reads: Reads) -> object:
    """What the kernel sees of an argument."""
    name, kind, body = parameter.name, as_given(parameter, argument).kind, tracer.program.body
    if isinstance(parameter, Flag) and not isinstance(argument, bool | np.bool_):
        hint = "annotate it as wl.Const to take any value"
        raise ArgumentError(f"{name} must be True or False, not {describe(argument)}", hint=hint)
    if kind == "const":
        return reads.adopt(argument)
    expected: Any = {"tensor": TensorArgument, "int": Integral, "float": Real}[kind]
    if not isinstance(argument, expected):
        article = "an" if kind == "int" else "a"
        raise ArgumentError(f"{name} must be {article} {kind}, not {describe(argument)}")
    if isinstance(argument, TensorArgument):
        value = Value(argument.type, name)
        tracer.sizes |= {Dimension(value, i): size for i, size in enumerate(argument.shape)}
    else:
        value = Value(ir.Tile(int64 if kind == "int" else float64), name)
    if kind == "int":
        tracer.sizes[Dimension(value, None)] = int(argument)
    body.arguments += (value,)
    return Tensor(value) if kind == "tensor" else Tile(value, weak=True)


def _declare(body: Block, declarations: Declarations) -> None:
    """Put whole axes first, and each size check as early as its tensors allow."""
    for (value, dimension), size in declarations.pins.items():
        if dimension is not None:
            shape = list(value.tensor.shape)
            shape[dimension] = Fact(size)
            value.type = replace(value.tensor, shape=tuple(shape))
    for temporary in body.find(ops.Temporary):
        temporary.result.type = temporary_type(temporary.result.dtype, temporary.shape)
    for check in reversed(declarations.size_checks.values()):
        makers = [tensor.op for tensor in check.operands if tensor.op]
        body.ops.insert(max((body.ops.index(op) + 1 for op in makers), default=0), check)
    body.ops[:0] = [whole for whole in declarations.wholes if not whole.stop]


def _remove(body: Block, spare: set[Op]) -> None:
    """Remove some ops, but for those whose results another op has come to use."""
    users = rewrite.users(body)
    for op in reversed([op for op in body.walk() if op in spare]):
        if any(user not in spare for result in op.results for user in users[result]):
            spare.remove(op)
    for block in rewrite.blocks_in(body):
        block.ops = [op for op in block.ops if op not in spare]


def _drop_unused_numbers(body: Block) -> None:
    """`t.shape` gives every size and folding leaves constants behind, but nobody asked for them."""
    users = rewrite.users(body)
    for block in rewrite.blocks_in(body):
        block.ops = [
            op
            for op in block.ops
            if not isinstance(op, ops.Constant | ops.Size) or op.result in users
        ]
