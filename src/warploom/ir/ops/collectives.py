"""Reductions and scans, and the regions that say how they combine two elements."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal, get_args

from warploom.ir import arithmetic
from warploom.ir.arithmetic import Array, Number
from warploom.ir.core import Block, Op, SharedValue, TileValue, Value
from warploom.ir.dtypes import DType
from warploom.ir.ops.values import Apply, Broadcast, Combiner, Constant, misfit
from warploom.ir.types import Axis, Tile

_COMMUTATIVE = ("add", "mul", "max", "min", "and", "or", "xor", "eq", "ne")


@dataclass(frozen=True, eq=False)
class Monoid:
    """An associative function on tuples of scalars, with the tuple that it ignores.

    The body takes the parts of `a`, those of `b`, and then whatever else it uses, and yields the
    parts of the result. It has only `constant` and `apply` ops, and uses nothing from outside.
    So it is a value that never changes: passes do not walk into it, and copies of an op share it.
    """

    name: str
    """For people to read. Monoids that compute alike are equal, whatever their names."""
    identity: tuple[Number, ...]
    body: Block

    @staticmethod
    @cache
    def plain(function: Combiner, dtype: DType) -> Monoid:
        """The sum, the maximum or the minimum."""
        arguments = Value(Tile(dtype), "a"), Value(Tile(dtype), "b")
        op = Apply(function, arguments)
        body = Block(arguments, [op], op.define(Tile(dtype)))
        return Monoid(function, (arithmetic.identity(function, dtype),), body)

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Monoid)
            and self.identity == other.identity
            and [x.type for x in self.body.arguments] == [x.type for x in other.body.arguments]
            and self.computes(other.body.yields, other.body.arguments, other.body.ops)
        )

    @cached_property
    def kind(self) -> Combiner | None:
        """Whether it is the sum, the maximum or the minimum."""
        dtype = self.body.arguments[0].dtype
        return next((x for x in get_args(Combiner) if self == Monoid.plain(x, dtype)), None)

    @cached_property
    def flipped(self) -> Monoid:
        """The monoid that combines `b` with `a`."""
        count, arguments = len(self.identity), self.body.arguments
        swapped = *arguments[count : 2 * count], *arguments[:count], *arguments[2 * count :]
        return replace(self, body=replace(self.body, arguments=swapped))

    @cached_property
    def commutes(self) -> bool:
        """Whether its form shows that `a` and `b` may change places, to the last bit."""
        return self == self.flipped

    def computes(
        self, results: Sequence[Value], arguments: Sequence[Value], among: Iterable[Op]
    ) -> bool:
        """Whether some ops make `results` from `arguments` just as the body does."""
        table: dict[Hashable, int] = {}
        own = _numbered(self.body.yields, self.body.arguments, self.body.ops, table)
        return own == _numbered(results, arguments, among, table)

    def evaluate(self, arguments: Sequence[Array]) -> list[Array]:
        """The body's results for arrays of elements, which broadcast as NumPy's do."""
        known = dict(zip(self.body.arguments, arguments, strict=True))
        for op in self.body.ops:
            dtype = op.result.dtype
            if isinstance(op, Apply):
                operands = [known[value] for value in op.arguments]
                known[op.result] = arithmetic.apply(op.function, operands, dtype)
            elif isinstance(op, Constant):
                known[op.result] = dtype.numpy.type(op.value)[...]
        return [known[value] for value in self.body.yields]

    def check(self) -> str | None:
        body, count = self.body, len(self.identity)
        parts = [value.type for value in body.yields]
        if len(parts) != count or [x.type for x in body.arguments[: 2 * count]] != 2 * parts:
            return "it must take two tuples like the one that it yields, and like its identity"
        known = set(body.arguments)
        for op in body.ops:
            if not isinstance(op, Constant | Apply) or not known.issuperset(op.operands):
                return "it can only apply functions to its own arguments and to constants"
            if problem := op.check():
                return problem
            known.add(op.result)
        if not count or any(type(x.type) is not Tile or x.axes for x in known):
            return "it must work on scalars"
        return None if known.issuperset(body.yields) else "it must yield its own values"


def _numbered(
    results: Sequence[Value],
    arguments: Sequence[Value],
    among: Iterable[Op],
    table: dict[Hashable, int],
) -> list[int]:
    """Value numbering: results get equal numbers if they are computed alike from the arguments."""
    numbers = {x: table.setdefault(place, len(table)) for place, x in enumerate(arguments)}

    def number(value: Value) -> int:
        while value not in numbers and isinstance(value.op, Broadcast):
            value = value.op.tile
        key = (repr(value.op.value), value.dtype) if isinstance(value.op, Constant) else value
        return numbers[value] if value in numbers else table.setdefault(key, len(table))

    for op in among:
        if isinstance(op, Apply) and op.result not in numbers:
            operands = [number(value) for value in op.arguments]
            ordered = sorted(operands) if op.function in _COMMUTATIVE else operands
            key = op.function, op.result.dtype, *ordered
            numbers[op.result] = table.setdefault(key, len(table))
    return [number(value) for value in results]


class Collective:
    """What `reduce` and `scan` share. The `tiles` have the same axes, and make one tile of tuples.

    The combiner is a region, or the name that stands for a sum's, a maximum's or a minimum's.
    `captures` are its further arguments, which lack the axis. No dtype is bool or a 16-bit float.
    Warps exchange partial results through `scratch`, which has a buffer for each of the tiles.

    At the thread level the combiner is a name, and a thread's own registers are combined.
    """

    combiner: Combiner | Monoid
    tiles: tuple[TileValue, ...]
    axis: str
    captures: tuple[TileValue, ...]
    scratch: tuple[SharedValue, ...]

    @property
    def tile(self) -> Value:
        """The first of the tiles."""
        return self.tiles[0]

    @property
    def monoid(self) -> Monoid:
        combiner = self.combiner
        return Monoid.plain(combiner, self.tile.dtype) if isinstance(combiner, str) else combiner

    @property
    def kind(self) -> Combiner | None:
        """Whether it is a plain sum, maximum or minimum, of one tile."""
        return self.combiner if isinstance(self.combiner, str) else self.combiner.kind

    @property
    def total_types(self) -> list[Tile]:
        return [value.tile.without(self.axis) for value in self.tiles]

    def operand_problem(self) -> str | None:
        first, monoid = self.tile.tile, self.monoid
        if problem := monoid.check():
            return f"the combiner is malformed: {problem}"
        given = [value.dtype for value in (*self.tiles, *self.tiles, *self.captures)]
        if given != [value.dtype for value in monoid.body.arguments]:
            return "the tiles and captures must have the dtypes that the combiner takes"
        if self.axis not in first.sizes or any(x.type != first.astype(x.dtype) for x in self.tiles):
            return f"the tiles must have the same axes, and {self.axis} among them"
        if self.scratch and len(self.scratch) != len(self.tiles):
            return "it needs scratch space for all the tiles or for none"
        misfits = (misfit(value, first.without(self.axis)) for value in self.captures)
        return next(filter(None, misfits), None)


class Reduce(Op, Collective, name="reduce", returns="many"):
    """Tiles combined along one axis, with the lower position as the combiner's `a`.

    Blocks use the two slots of `scratch` in turn, each with one of the two `mbarriers`.
    """

    combiner: Combiner | Monoid
    tiles: tuple[TileValue, ...]
    axis: str
    captures: tuple[TileValue, ...] = ()
    scratch: tuple[SharedValue, ...] = ()
    mbarriers: SharedValue | None = None
    steers: Literal["block", "warp", "thread"] | None = None
    """It only decides how long some threads go on, and need cover no more than these hold."""
    runs: Axis | None = None
    """The axis is cut into so many equal runs, which each get a result along this new axis."""

    @property
    def total_types(self) -> list[Tile]:
        if not self.runs or not (layout := self.tile.tile.layout):
            return super().total_types
        length = self.tile.tile.sizes[self.axis] // self.runs.size
        layout = layout.coarsened(self.axis, self.runs.name, length)
        return [Tile.of(x.dtype, (*x.axes, self.runs), layout) for x in super().total_types]

    def check(self) -> str | None:
        if [value.type for value in self.results] != self.total_types:
            return f"{self.tile.type} along {self.axis} does not give {self.results[0].type}"
        if self.runs and not (self.kind and self.tile.tile.layout):
            return "only a sum, a maximum or a minimum with a layout has runs"
        return self.operand_problem()


class Scan(Op, Collective, name="scan", returns="many"):
    """For each position, the tiles combined up to and with it, starting at either end of the axis.

    The combiner's `a` is the part that the scan meets first. There is a result for each tile.
    As many may follow with the totals, which are those results at the last position met.
    """

    tiles: tuple[TileValue, ...]
    axis: str
    combiner: Combiner | Monoid = "add"
    reverse: bool = False
    captures: tuple[TileValue, ...] = ()
    scratch: tuple[SharedValue, ...] = ()

    @property
    def totals(self) -> tuple[Value, ...]:
        return self.results[len(self.tiles) :]

    def reduction(self) -> Reduce:
        """A new op that gives the totals alone."""
        combiner = self.kind or (self.monoid.flipped if self.reverse else self.monoid)
        return Reduce(combiner, self.tiles, self.axis, self.captures)

    def check(self) -> str | None:
        types = [value.type for value in self.tiles]
        if [value.type for value in self.results] not in (types, [*types, *self.total_types]):
            return f"{self.tile.type} along {self.axis} gives no {self.results[0].type}"
        return self.operand_problem()
