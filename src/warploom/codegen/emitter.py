"""Walks the body of one kernel, and gives each op to the rule for its class."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from warploom.codegen.fields import Fields
from warploom.codegen.function import GLOBAL, Function, Operand, llvm_type
from warploom.codegen.pairs import Pairs
from warploom.codegen.registers import Register, Registers, pack, read, tile_of, unpack
from warploom.errors import IRError, Location
from warploom.ir import Axis, Block, Handle, Op, Tensor, Value, ops
from warploom.ir.rewrite import captures, users
from warploom.targets import Target

Rule = Callable[["Emitter", Any], None]
RuleT = TypeVar("RuleT", bound=Rule)


class Rules(dict[type[Op], Rule]):
    """How to emit each class of op. A rule defines its op's results."""

    def of(self, kind: type[Op]) -> Callable[[RuleT], RuleT]:
        def register(rule: RuleT) -> RuleT:
            self[kind] = rule
            return rule

        return register


@dataclass(frozen=True)
class Backend:
    """All that depends on the vendor."""

    triple: str
    features: Callable[[Target], str]
    convention: str
    stack_space: int
    static_shared: bool
    """A kernel declares its shared memory, where otherwise the launch asks for it."""
    read_only_path: bool
    """Loads gain from knowing that nothing writes their memory."""
    symbol: Callable[[str], str]
    """Turns a kernel's name into one that the assembler takes."""
    attributes: Callable[[ops.Launch, Target], dict[str, str]]
    thread_number: str
    """The intrinsic that gives a thread's number within its block."""
    block_arguments: Callable[[Function], list[Operand]]
    """The block's number and the number of blocks."""
    approximations: Mapping[str, str]
    """The float32 functions that the chip approximates: an intrinsic's name, or else assembly."""
    permute: Callable[[Function, Operand, Operand, Sequence[int]], Operand]
    """Four of the eight bytes of two words, which are numbered from the first's lowest."""
    rules: Mapping[type[Op], Rule]


class Emitter:
    """The state that rules share."""

    def __init__(
        self, launch: ops.Launch, target: Target, backend: Backend, code: Function
    ) -> None:
        self.launch, self.target, self.backend, self.code = launch, target, backend, code
        self.pairs, self.fields = Pairs(launch.body), Fields(code)
        self.pointers: dict[Value, Operand] = {}
        """Where each tensor, tensor map and variable is."""
        self._tiles: dict[Value, Registers] = {}

    @cached_property
    def used(self) -> set[Value]:
        """The values that some op takes or some block yields."""
        return set(users(self.launch.body))

    @cached_property
    def unpacks(self) -> bool:
        """Whether `fields` matter: integers become floats, and some of either kind are short."""
        applied = self.launch.body.find(ops.Apply)
        changes = {(x.arguments[-1].dtype, x.result.dtype) for x in applied}
        has_bytes = any(old.is_integer and old.bytes == 1 for old, _ in changes)
        return any(
            old.is_integer and new.is_float and (has_bytes or new.bytes <= 2)
            for old, new in changes
        )

    def kernel(self, fallback: Location) -> dict[Value, Operand]:
        """Write the launch's body, and give its parameters, which are `ir.rewrite.parameters`.

        A tensor is its address, a scalar has its own width, a bool is a byte, and a 16-bit float
        is its bits. A tensor map is passed by value, and is seen through a plain `ptr`.
        """
        launch, code = self.launch, self.code
        code.location = code.spell(launch.location if launch.location.line else fallback)
        parameters: dict[Value, Operand] = {}
        for value in captures(launch.body):
            if isinstance(value.op, ops.Constant):
                self.op(value.op)
            else:
                parameters[value] = self._parameter(value, f"%p{len(parameters)}")
        self.define_words(launch.body.arguments, self.backend.block_arguments(code))
        self.block(launch.body)
        return parameters

    def _parameter(self, value: Value, name: str) -> Operand:
        if isinstance(value.type, Tensor | Handle):
            self.pointers[value] = Operand(GLOBAL if type(value.type) is Tensor else "ptr", name)
            return self.pointers[value]
        is_bool = value.dtype.kind == "bool"
        parameter = Operand("i8" if is_bool else llvm_type(value.dtype), name)
        self.define(value, [self.code.binary("icmp ne", parameter, 0) if is_bool else parameter])
        return parameter

    def block(self, block: Block) -> None:
        outer = self.code.location
        for op in block.ops:
            self.code.location = self.code.spell(op.location) or outer
            self.op(op)
        self.code.location = outer

    def op(self, op: Op) -> None:
        if type(op) not in self.backend.rules:
            message = f"`{op.name}` cannot appear in a thread-level kernel for {self.target.name}"
            raise IRError(message, op.location)
        self.backend.rules[type(op)](self, op)

    def define(self, value: Value, registers: Registers | Iterable[Register]) -> None:
        """Give a tile its registers: an array that broadcasts to it, or all in row-major order."""
        shape = value.tile.shape
        if isinstance(registers, np.ndarray):
            self._tiles[value] = np.broadcast_to(registers, shape)
        else:
            self._tiles[value] = tile_of(registers, shape)

    def tile(self, value: Value) -> Registers:
        return self._tiles[value]

    def flat(self, value: Value) -> list[Register]:
        return list(self._tiles[value].flat)

    def scalar(self, value: Value) -> Operand:
        return read(self.code, self._tiles[value].item())

    def spread(self, value: Value, axes: Sequence[Axis]) -> Registers:
        """A tile's registers, broadcast by name to sorted `axes`."""
        sizes = value.tile.sizes
        registers = self._tiles[value].reshape([sizes.get(axis.name, 1) for axis in axes])
        return np.broadcast_to(registers, [axis.size for axis in axes])

    def words(self, values: Sequence[Value], like: Sequence[Value]) -> list[Operand]:
        """Tiles as the LLVM values that carry them through a phi or an instruction.

        Narrow registers go in the groups that the tiles `like` have, which receive them.
        """
        words = []
        for value, receiver in zip(values, like, strict=True):
            groups = self._tiles[value].ravel()[self.pairs.groups(receiver)]
            words += [pack(self.code, group) for group in groups.tolist()]
        return words

    def define_words(
        self, values: Sequence[Value], words: Iterable[Operand], like: Sequence[Value] = ()
    ) -> None:
        """The reverse of `words`. By default, the tiles have their own pairs."""
        remaining = iter(words)
        for value, receiver in zip(values, like or values, strict=True):
            type_, registers = llvm_type(value.dtype), np.empty(value.tile.elements, object)
            for group in self.pairs.groups(receiver).tolist():
                registers[group] = unpack(next(remaining), type_)
            self.define(value, registers.reshape(value.tile.shape))
