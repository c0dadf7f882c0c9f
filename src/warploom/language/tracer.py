"""The program that is being written, which the `wl.*` functions find through `active()`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NoReturn

from warploom.errors import KernelError, Location
from warploom.ir import Block, Builder, Op, Program, Value, ops
from warploom.language.aliases import Aliases

Construct = Literal["kernel", "parallel", "grid", "drain", "serial", "range", "while", "if"]
UNORDERED = ("parallel", "grid", "drain")
"""The loops whose iterations are shared among blocks."""


class Region(NamedTuple):
    construct: Construct
    block: Block


class Dimension(NamedTuple):
    """One dimension of a tensor or, with None for a number, an `int` parameter."""

    value: Value
    number: int | None


class Spelling(NamedTuple):
    """One way to compute an expression."""

    ops: list[Op]
    result: Value


@dataclass
class Declarations:
    """What holds for the whole program, wherever in the source it arose."""

    axes: dict[str, Block] = field(default_factory=dict)
    """Each axis's name, and the block in which it exists."""
    wholes: list[ops.Whole] = field(default_factory=list)
    size_checks: dict[object, ops.SameSize] = field(default_factory=dict)
    pins: dict[Dimension, int] = field(default_factory=dict)

    def copy(self) -> Declarations:
        return Declarations(
            dict(self.axes), list(self.wholes), dict(self.size_checks), dict(self.pins)
        )


class Tracer:
    """Appends to a program, and knows which loops and branches are open."""

    def __init__(self, program: Program, open_axes: Collection[int] = ()) -> None:
        self.program, self.open_axes = program, open_axes
        self.sizes: dict[Dimension, int] = {}
        """This call's tensor sizes and `int` arguments."""
        self.builder = Builder(program.body, program.location)
        self.regions = [Region("kernel", program.body)]
        self.declarations, self.aliases = Declarations(), Aliases()
        self.positions: dict[str, Callable[[], Value]] = {}
        """What gives the positions of each axis that some tile has."""
        self.narrowings: dict[Op, tuple[float, float]] = {}
        """Each cast of a weak integer, and the limits that the integer must keep."""
        self.updates: dict[ops.Store, ops.Load] = {}
        """The store and the load of each statement such as `t[indices] += v`."""
        self.spellings: list[tuple[Spelling, Spelling]] = []
        """For some expressions, the form that is compiled and the plain one."""
        self.clamps: set[Location] = set()

    @contextmanager
    def activated(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    @contextmanager
    def region(self, construct: Construct, block: Block) -> Iterator[Block]:
        """Write into the body of a loop or branch, then return to the construct's location."""
        location = self.builder.location
        self.regions.append(Region(construct, block))
        try:
            with self.builder.inside(block):
                yield block
        finally:
            self.regions.pop()
        self.builder.location = location

    @contextmanager
    def discarded(self, construct: Construct) -> Iterator[Block]:
        """Trace code only to see what it does."""
        declarations, block = self.declarations.copy(), Block()
        try:
            with self.region(construct, block):
                yield block
        finally:
            self.declarations = declarations

    def spelled_twice(self, compiled: Callable[[], Value], plain: Callable[[], Value]) -> Value:
        """Trace an expression in the form to compile, and in the plain one that identifies it.

        Tuning records are filed under the plain form, so they outlast a better way to compute it.
        """
        found = []
        for write in compiled, plain:
            start, result = len(self.builder.block.ops), write()
            found.append(Spelling(self.builder.block.ops[start:], result))
        if found[0].result.op in found[0].ops:
            self.spellings.append((found[0], found[1]))
        else:
            del self.builder.block.ops[start:]
        return found[0].result

    def is_open(self, block: Block) -> bool:
        """Whether what was defined in a block can be used here."""
        return any(region.block is block for region in self.regions)

    def declare_axis(self, label: str) -> str:
        """A name that no other axis has, for one that exists in the current block."""
        name = label
        while name in self.declarations.axes:
            name += "'"
        self.declarations.axes[name] = self.builder.block
        return name


_ACTIVE: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def active() -> Tracer:
    tracer = _ACTIVE.get()
    if tracer is None:
        raise KernelError(
            "tiles, axes and the functions on them exist only inside a kernel",
            hint="use them in a function marked @wl.kernel, or in a helper that it calls",
        )
    return tracer


def refuse(message: str, hint: str = "") -> NoReturn:
    """Raise an error at the expression that is being traced."""
    raise KernelError(message, active().builder.location, hint)
