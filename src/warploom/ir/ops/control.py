"""Axes, loops, branches and launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from warploom.ir.core import Block, Effect, Op, ScalarValue, TensorValue, TileValue, Value
from warploom.ir.dtypes import bool_
from warploom.ir.types import Tile


def _disagree(*groups: Sequence[Value]) -> str | None:
    types = [[str(value.type) for value in group] for group in groups]
    odd = next((group for group in types if group != types[0]), None)
    return None if odd is None else f"it carries ({', '.join(types[0])}) and ({', '.join(odd)})"


class TileSize(Op, name="tile_size", returns="scalar", level="tiles"):
    """The int64 step of a `parallel` or `serial` axis, until `tile` chooses it."""

    axis: str


class Whole(Op, name="whole", effects=Effect.STATE, level="tiles"):
    """Declares an untiled axis whose positions 0 to `extent` - 1 exist.

    An *open* one has only the positions below `stop`, until `one-pass` walks it in a loop.
    """

    axis: str
    extent: int
    stop: ScalarValue | None = None


class For(Op, name="for", returns="many"):
    """The body for `counter` in `range(start, stop, step)`, with a positive step.

    The body takes the counter and the carried values, and yields the next carried values. With an
    `axis` this is `wl.serial`: the tile covers counter + iota, below counter + step and stop.
    At the thread level, warps may have different stops.
    """

    start: ScalarValue
    stop: ScalarValue
    step: ScalarValue
    initial: tuple[TileValue, ...]
    body: Block
    axis: str | None = None
    unordered: bool = False
    """Its iterations are those of a parallel loop, so none depends on what another wrote."""
    tile_counter: TensorValue | None = None
    """The launch's `step` blocks share the iterations, and may claim the later ones from here."""
    reverse: bool = False
    """The counter takes the same values, from the last to the first."""
    mean_length: int = 0
    """An estimate, where the iterations of a `grid` each have their own bounds."""
    strip: int = 0
    """How many of its steps `strip-mine` is to put in one iteration."""

    @property
    def counter(self) -> Value:
        return self.body.arguments[0]

    @property
    def carried(self) -> tuple[Value, ...]:
        return self.body.arguments[1:]

    def check(self) -> str | None:
        if not self.body.arguments or not self.start.dtype.is_integer:
            return "it needs an integer counter"
        return _disagree([self.start], [self.stop], [self.step], [self.counter]) or _disagree(
            self.initial, self.carried, self.body.yields, self.results
        )


class While(Op, name="while", returns="many"):
    """The body for as long as `test` yields true. Both blocks take the carried values."""

    initial: tuple[TileValue, ...]
    test: Block
    body: Block

    def check(self) -> str | None:
        if [value.type for value in self.test.yields] != [Tile(bool_)]:
            return "the test must yield one bool scalar"
        body = self.body
        return _disagree(
            self.initial, self.test.arguments, body.arguments, body.yields, self.results
        )


class If(Op, name="if", returns="many"):
    """One of two blocks. At the thread level, threads may part ways."""

    condition: ScalarValue
    then: Block
    otherwise: Block
    warps: int = 0
    """At the tile level, only the first so many computing warps take `then`, and hold its tiles."""

    def check(self) -> str | None:
        if self.warps and self.results:
            return "a branch that only some warps take has no results"
        if self.condition.dtype != bool_ or self.then.arguments or self.otherwise.arguments:
            return "it needs a bool condition and blocks without arguments"
        return _disagree(self.results, self.then.yields, self.otherwise.yields)


class Parallel(Op, name="parallel", level="tiles"):
    """The body once for each tile, in no order. It takes each axis's int64 start.

    A dimension of `wl.grid` has None for an axis and a step of 1. The attributes after the body
    are the schedule that `tile` chose, and mean what they do on `launch`.
    """

    axes: tuple[str | None, ...]
    starts: tuple[ScalarValue, ...]
    stops: tuple[ScalarValue, ...]
    steps: tuple[ScalarValue, ...]
    body: Block
    warps: int = 0
    stages: int = 0
    cluster: tuple[int, ...] = ()
    """For each axis, how many neighbouring tiles run as one cluster."""
    spread: tuple[str, int] | None = None
    persistent: bool = False
    resident: int = 0
    band: int = 1
    """Tiles run in bands this many deep along the second-last axis, to share operands in L2."""
    cooperative: bool = False
    """It shares one launch with the program's other loops, and with the scalars between them."""
    fine_axes: tuple[int, ...] = ()
    """In such a launch, the axes along which its tiles may wait and signal for themselves."""
    long_tiles: bool = False
    """Beside a tile's work, a signal or a wait costs little."""
    dynamic: bool = False
    """Its blocks take each tile after their first from an atomic counter."""
    streamed: str | None = None
    """The axis of a serial sum whose steps are shared evenly among the blocks: stream-K."""
    every_block: bool = False
    """It drains a queue. It has no axes, and is right however many blocks run its body."""
    teams: int = 1
    spread_scan: tuple[str, int] | None = None
    """The axis of a carried scan whose tiles each get a block, and how far ahead those sum."""
    register_tile: tuple[tuple[str, int], ...] = ()
    lockstep: bool = False
    """It was a `grid`, and the iterations of a tile go through irregular loops together."""

    @property
    def must_persist(self) -> bool:
        """Its blocks work together across the chip, which they do singly and not in clusters."""
        return bool(self.cooperative or self.dynamic or self.streamed or self.every_block)

    def check(self) -> str | None:
        if len(self.axes) != len(self.starts) or self.body.yields:
            return "it needs one axis for each extent, and yields nothing"
        return _disagree(self.starts, self.stops, self.steps, self.body.arguments)


class Launch(Op, name="launch", effects=Effect.STATE):
    """One GPU kernel, run by `grid` (int64) blocks. None or fewer launch nothing.

    The body takes the block's number and the number of blocks, both int32. The values that it
    uses from outside are the kernel's parameters. Each `cluster` consecutive blocks run together.
    """

    grid: ScalarValue
    body: Block
    warps: int = 4
    """At the tile level, the warps that compute. At the thread level, all warps of a block."""
    stages: int = 0
    """The slots of each pipeline. With 0, `pipeline` takes as many as fit."""
    cluster: int = 1
    spread: tuple[str, int] | None = None
    """At the tile level, a whole axis and the number of blocks that hold it as if they were one."""
    persistent: bool = False
    """The body loops over its work, so no more whole clusters start than can be resident."""
    shared_bytes: int = 0
    resident: int = 0
    """The blocks that must fit one multiprocessor, which caps the registers. 0 sets no cap."""
    early: bool = False
    """It may start while the kernel before it ends, since it waits with `grid_dependency`."""
    cooperative: bool = False
    """Its blocks wait for one another, so it must start with all of them resident, or not."""
    teams: int = 1
    """At the tile level, how many sets of `warps` take the block's tiles in turn."""
    levelled: bool = False
    """A persistent launch of equal tiles leaves out a few blocks if that makes no round more."""
    register_tile: tuple[tuple[str, int], ...] = ()
    """At the tile level, how many neighbours along some axes each thread is to hold."""

    @property
    def all_warps(self) -> int:
        return self.warps * self.teams

    def narrowed(self, branch: If) -> Launch:
        """A branch that only some of its warps take, as if it were a launch of those."""
        return replace(self, body=branch.then, warps=branch.warps)

    def check(self) -> str | None:
        if [str(value.type) for value in self.body.arguments] != ["i32", "i32"]:
            return "the body must take the block's number and the number of blocks, as i32"
        if self.cooperative and (self.cluster > 1 or self.spread or self.early):
            return "a cooperative launch has no clusters, and cannot start early"
        least = min(self.warps, self.teams, self.cluster)
        return None if least > 0 else "it needs a warp, a team and a block"


class SameSize(Op, name="same_size", effects=Effect.STATE):
    """Fails before any launch unless the axis made from one dimension also fits another."""

    axis: str
    source: TensorValue
    source_dimension: int
    tensor: TensorValue
    dimension: int

    def check(self) -> str | None:
        pairs = (self.source, self.source_dimension), (self.tensor, self.dimension)
        known = all(0 <= dimension < value.tensor.rank for value, dimension in pairs)
        return None if known else "it names a dimension that the tensor lacks"


class Temporary(Op, name="temporary", returns="tensor"):
    """Row-major memory that lasts for one call. It starts on a 256-byte boundary.

    Its rows are padded where its type gives their stride a divisor that their size lacks.
    """

    shape: tuple[ScalarValue, ...]
    zeroed: bool = False
    """The host clears it before the call's first launch. Otherwise it is uninitialised."""
    stamped: bool = False
    """In place of zeros, it may hold what a finished launch left in any stamped temporary."""
    restored: bool = False
    """Its launch leaves it as zeros, so the next may have the same memory with no clearing."""

    def check(self) -> str | None:
        right = len(self.shape) == self.result.tensor.rank
        return None if right else "it needs one size for each dimension"

    def memory(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
        """The least strides that have the type's divisors, and the elements that they span."""
        strides, span = list[int](), 1
        for size, fact in zip(shape[::-1], self.result.tensor.strides[::-1], strict=True):
            strides.insert(0, span + -span % fact.divisor)
            span = size * strides[0]
        return tuple(strides), span
