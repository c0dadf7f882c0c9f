"""Values, ops, blocks and programs: the structure that every stage shares.

An op is declared once, as a class. Its fields are its operands (`Value`, `Index`), its regions
(`Block`) and its attributes (the rest), and the printer, parser and verifier work from them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, dataclass_transform

from warploom.errors import UNKNOWN, Location
from warploom.ir.dtypes import DType
from warploom.ir.types import Axis, Shared, Tensor, Tile, Type


@dataclass(eq=False)
class Value:
    """An SSA value: a result of `op`, or else an argument of a block."""

    type: Type
    hint: str = ""
    """The name that it had in the source, for the printer."""
    op: Op | None = field(default=None, repr=False)

    @property
    def tile(self) -> Tile:
        """Its type if it is a tile, and the type of its contents if it is a shared buffer."""
        if isinstance(self.type, Shared):
            return self.type.tile
        assert isinstance(self.type, Tile), self.type
        return self.type

    @property
    def tensor(self) -> Tensor:
        assert isinstance(self.type, Tensor), self.type
        return self.type

    @property
    def shared(self) -> Shared:
        assert isinstance(self.type, Shared), self.type
        return self.type

    @property
    def dtype(self) -> DType:
        return self.type.dtype if isinstance(self.type, Tensor) else self.tile.dtype

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Its axes if it is a tile in registers, else none."""
        return self.type.axes if isinstance(self.type, Tile) else ()


Kind = Literal[
    "any",
    "tile",
    "scalar",
    "mask",
    "tensor",
    "shared",
    "matrix",
    "pipeline",
    "tensor_map",
    "variable",
]
"""What an operand or a result must be. A mask is a bool tile; a matrix is a tile or a buffer."""

TileValue = Annotated[Value, "tile"]
ScalarValue = Annotated[Value, "scalar"]
MaskValue = Annotated[Value, "mask"]
TensorValue = Annotated[Value, "tensor"]
SharedValue = Annotated[Value, "shared"]
MatrixValue = Annotated[Value, "matrix"]
PipelineValue = Annotated[Value, "pipeline"]
TensorMapValue = Annotated[Value, "tensor_map"]
VariableValue = Annotated[Value, "variable"]


class Index(NamedTuple):
    """The positions along one dimension of a tensor: `%origin + 2*d` is origin + 2 * iota(d).

    The origin is int64. It is a scalar in a block access, and has axes of its own in a gather.
    """

    origin: Value
    steps: tuple[tuple[str, int], ...] = ()


class Effect(Flag):
    """What an op does beyond making its results. Ops with regions add what is inside."""

    NONE = 0
    READ = auto()
    """It reads global memory. It may be dropped if unused, but not moved past a write."""
    WRITE = auto()
    """It writes global memory."""
    STATE = auto()
    """It touches on-chip state or synchronises, so it is never moved, merged or dropped."""


Level = Literal["tiles", "threads"]
OPS: dict[str, type[Op]] = {}
"""Every op class, by its name in IR text."""


@dataclass_transform(eq_default=False)
class Op:
    """The base of all ops."""

    name: ClassVar[str]
    effects: ClassVar[Effect]
    returns: ClassVar[Kind | Literal["many"] | None]
    level: ClassVar[Level | None]
    """The one level at which it may appear, if there is one."""
    field_names: ClassVar[tuple[str, ...]]
    block_names: ClassVar[tuple[str, ...]]

    results: tuple[Value, ...] = ()
    location: Location = UNKNOWN

    def __init_subclass__(
        cls,
        name: str = "",
        returns: Kind | Literal["many"] | None = None,
        effects: Effect = Effect.NONE,
        level: Level | None = None,
    ) -> None:
        cls.name, cls.returns, cls.effects, cls.level = name, returns, effects, level
        declared: Any = dataclass(eq=False)(cls)
        cls.field_names = tuple(declaration.name for declaration in fields(declared))
        cls.block_names = tuple(x.name for x in fields(declared) if x.type in ("Block", Block))
        if name:
            OPS[name] = cls

    def check(self) -> str | None:
        """What is wrong with how its operands, attributes and results relate, if anything."""
        return None

    @property
    def waits_for(self) -> str:
        """What a thread may have to wait for here, as a trace in detail names it.

        `{tensors}` stands for those that pass through the op's pipeline.
        """
        return ""

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def define(self, *types: Type) -> tuple[Value, ...]:
        """Give it fresh results."""
        self.results = tuple([Value(type_, "", self) for type_ in types])
        return self.results

    @property
    def operands(self) -> list[Value]:
        found: list[Value] = []
        for name in self.field_names:
            if type(item := getattr(self, name)) is Value:
                found.append(item)
            elif isinstance(item, tuple):
                _collect(item, found)
        return found

    @property
    def blocks(self) -> list[Block]:
        return [getattr(self, name) for name in self.block_names] if self.block_names else []

    def map_operands(self, change: Callable[[Value], Value]) -> None:
        """Replace each operand, in place. Regions are left alone."""
        for name in self.field_names:
            if type(item := getattr(self, name)) is Value:
                setattr(self, name, change(item))
            elif isinstance(item, tuple):
                setattr(self, name, _mapped(item, change))

    def walk(self) -> Iterator[Op]:
        """This op and all within it, in program order."""
        yield self
        for block in self.blocks:
            yield from block.walk()


def _collect(item: object, found: list[Value]) -> None:
    if type(item) is Value:
        found.append(item)
    elif type(item) is Index:
        found.append(item.origin)
    elif type(item) is tuple:
        for part in item:
            _collect(part, found)


def _mapped(item: object, change: Callable[[Value], Value]) -> object:
    if type(item) is Value:
        return change(item)
    if type(item) is Index:
        return Index(change(item.origin), item.steps)
    if type(item) is tuple:
        return tuple([_mapped(part, change) for part in item])
    return item


OpT = TypeVar("OpT", bound=Op)


@dataclass(eq=False)
class Block:
    """Ops that run in order, then hand `yields` to the op that owns the block."""

    arguments: tuple[Value, ...] = ()
    ops: list[Op] = field(default_factory=list)
    yields: tuple[Value, ...] = ()

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for name in op.block_names:
                yield from getattr(op, name).walk()

    def find(self, kind: type[OpT]) -> list[OpT]:
        """All ops of a class, at any depth."""
        return [op for op in self.walk() if isinstance(op, kind)]


@dataclass(eq=False)
class Program:
    """One kernel. The body's arguments are its run-time parameters, and their hints the names.

    Ops outside `parallel` and `launch` run on the host once `outline` has run.
    """

    name: str
    body: Block
    location: Location = UNKNOWN
    masked: bool = False
    """Before `mask-edges`, a tile has only the positions that exist, and accesses outside a
    tensor read the fill and drop writes. After it, tiles have their full size and masks say all.
    """
    level: Level = "tiles"
