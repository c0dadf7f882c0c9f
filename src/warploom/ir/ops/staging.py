"""Tile-level ops on shared memory: buffers, the pipelines that pipeline them, and roles."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, NamedTuple

from warploom.ir.core import (
    Block,
    Effect,
    MaskValue,
    Op,
    PipelineValue,
    ScalarValue,
    SharedValue,
    TileValue,
)
from warploom.ir.ops.memory import Access, Vector
from warploom.ir.ops.values import Combiner, misfit
from warploom.ir.types import Tile

STATE = Effect.STATE
MOST_PAGES = 32
"""A word has a bit for each page of a ring."""


class Ring(NamedTuple):
    """Shared memory from which several pipelines take their slots, as runs of pages."""

    pages: int
    page_bytes: int

    @property
    def bytes(self) -> int:
        return self.pages * self.page_bytes

    def pages_for(self, size: int) -> int:
        return -(-size // self.page_bytes)


class Allocate(Op, name="allocate", returns="shared", effects=STATE, level="tiles"):
    """Uninitialised shared memory, `offset` bytes into the block's once that is chosen."""

    offset: int | None = None


class Slot(Op, name="slot", returns="shared", level="tiles"):
    """One of a buffer's slots, by its int32 number."""

    buffer: SharedValue
    number: ScalarValue


class View(Op, name="view", returns="shared", level="tiles"):
    """Some whole panels of a swizzled buffer: its last axis from `start` on, under another name."""

    buffer: SharedValue
    start: int = 0

    def check(self) -> str | None:
        whole, part = self.buffer.shared, self.result.shared
        if not whole.swizzle or replace(whole, axes=(*whole.axes[:-1], part.axes[-1])) != part:
            return "it must differ from a swizzled buffer only in the last axis"
        panel, stop = whole.swizzle // whole.dtype.bytes, self.start + part.axes[-1].size
        inside = self.start >= 0 and stop <= whole.axes[-1].size
        return None if inside and not self.start % panel + stop % panel else "it is no whole panels"


class Write(Op, name="write", effects=STATE, level="tiles"):
    """A tile to a buffer with the same axes, where `mask` is true."""

    buffer: SharedValue
    tile: TileValue
    mask: MaskValue | None = None

    def check(self) -> str | None:
        same = self.buffer.tile == Tile(self.tile.dtype, self.tile.axes)
        return None if same else f"{self.tile.type} does not fit {self.buffer.type}"


class Read(Op, name="read", returns="tile", effects=STATE, level="tiles"):
    """A buffer's tile, into registers."""

    buffer: SharedValue

    def check(self) -> str | None:
        same = self.buffer.tile == Tile(self.result.dtype, self.result.axes)
        return None if same else f"{self.buffer.type} does not hold {self.result.type}"


class Update(Op, name="update", effects=STATE, level="tiles"):
    """Atomically combines a tile into a buffer of one axis, at int32 `positions`."""

    buffer: SharedValue
    combiner: Combiner
    positions: TileValue
    tile: TileValue

    def check(self) -> str | None:
        if len(self.buffer.shared.axes) != 1 or self.buffer.dtype != self.tile.dtype:
            return f"{self.buffer.type} is no row of {self.tile.dtype}"
        return misfit(self.positions, self.tile.tile)


class Pipeline(Op, name="pipeline", returns="pipeline", effects=STATE, level="tiles"):
    """Hands the slots of some buffers from a producer to a consumer, in order and in a cycle.

    The producer does `acquire` and `commit` on each slot, and the consumer `wait` and `release`.

    | Engine | Producer | Consumer | They meet through |
    |---|---|---|---|
    | `tma` | The load role | The compute role | mbarriers, which lie at `offset` |
    | `store` | The compute role | The store role | The same |
    | `copy` | All threads, with `cp.async` | The same threads | A barrier in each `wait` |
    """

    engine: Literal["tma", "store", "copy"]
    slots: int
    multicast: bool = False
    """The other blocks of the cluster fill its slots too, so each release must reach them."""
    offset: int | None = None
    gathers: bool = False
    """`copy_rows` fills its slots, alone or beside TMA."""
    ring: Ring | None = None
    """Each slot takes `pages` of the launch's ring, and `slots` is how many are sure to fit.

    The ring's pipelines share one order, in which slots are acquired, waited for and released.
    """
    pages: int = 0
    in_flight: int = 0
    """Unless it is 0, an entry's copies wait for those so many pages behind to land."""
    joint: bool = False
    """The load role acquires each slot of the ring, and the dependent role then adds to it."""


class Acquire(Op, name="acquire", returns="scalar", effects=STATE, level="tiles"):
    """Waits for the next slot to be free, and gives its int32 number. TMA will bring `bytes`."""

    pipeline: PipelineValue
    bytes: int = 0
    dependent: bool = False
    """It and its copies are the dependent role's. If `joint`, it follows the load role's."""

    @property
    def waits_for(self) -> str:
        return {"tma": "a free slot", "store": "a store to {tensors}"}.get(_engine(self), "")


class Commit(Op, name="commit", effects=STATE, level="tiles"):
    """Says that all copies into the slot last acquired have started."""

    pipeline: PipelineValue
    dependent: bool = False


class Wait(Op, name="wait", returns="scalar", effects=STATE, level="tiles"):
    """Waits for the copies of the next committed slot to land, and gives its int32 number."""

    pipeline: PipelineValue

    @property
    def waits_for(self) -> str:
        return "a tile of {tensors}" if _engine(self) == "store" else "a load of {tensors}"


def _engine(op: Acquire | Wait) -> str:
    return op.pipeline.op.engine if isinstance(op.pipeline.op, Pipeline) else ""


class Oldest(Op, name="oldest", returns="scalar", effects=STATE, level="tiles"):
    """The int32 number of the oldest slot that has been waited for and not yet released."""

    pipeline: PipelineValue


class Release(Op, name="release", effects=STATE, level="tiles"):
    """Frees the oldest slot that has been waited for, if there is no `when` or it is true."""

    pipeline: PipelineValue
    when: ScalarValue | None = None


class Drain(Op, name="drain", effects=STATE, level="tiles"):
    """Leaves a pipeline empty. With `tma` it waits for the releases; `copy` drops its slots."""

    pipeline: PipelineValue

    waits_for = "its pipeline to empty"


class CopyIn(Access, name="copy_in", effects=Effect.READ | STATE, level="tiles"):
    """Starts to copy a tile into the slot last acquired from `pipeline`.

    TMA takes no mask, and zeroes the positions outside the tensor. For `cp.async`, masked
    positions become 0, and the mask has all axes: its layout says which thread copies what.
    """

    buffer: SharedValue
    pipeline: PipelineValue
    mask: MaskValue | None = None
    multicast: bool = False
    """Every block of the cluster wants this tile, so each fetches a part for all."""
    vector: Vector | None = None
    rows: tuple[int, int] | None = None
    """The first and the number of the buffer's rows that TMA copies, if not all."""
    trimmed: str | None = None
    """An axis along which TMA may leave anything in the positions beyond the tensor."""

    @property
    def tile(self) -> Tile:
        return self.buffer.tile


class CopyPixels(Access, name="copy_pixels", effects=Effect.READ | STATE, level="tiles"):
    """As `copy_in` by TMA, for rows that are the pixels of some images from the `first` on.

    A pixel's number has a digit for each of `dimensions`, the fastest first, and the last numbers
    the image. The others are below their `counts`, and are multiplied by their `strides`. Each is
    added to its dimension's index, which is never below `lowest`. The host knows all three.
    """

    buffer: SharedValue
    pipeline: PipelineValue
    first: ScalarValue
    dimensions: tuple[int, ...]
    counts: tuple[ScalarValue, ...]
    strides: tuple[ScalarValue, ...]
    lowest: tuple[ScalarValue, ...]

    @property
    def tile(self) -> Tile:
        return self.buffer.tile

    def check(self) -> str | None:
        spatial = {len(self.dimensions) - 1, *map(len, (self.counts, self.strides, self.lowest))}
        if spatial != {len(self.indices) - 2}:
            return "it must walk all dimensions but one, with numbers for all but the images'"
        return super().check()


class CopyRows(Access, name="copy_rows", effects=Effect.READ | STATE, level="tiles"):
    """As `copy_in`, for a matrix whose rows may lie anywhere, by the `cp.async` of a load role.

    Positions become 0 unless both masks are true. The layout of `rows`, which the indices share,
    says which lane finds each row. That of `columns` says which lanes copy each 16 bytes of it.
    """

    buffer: SharedValue
    pipeline: PipelineValue
    rows: MaskValue
    columns: MaskValue

    @property
    def tile(self) -> Tile:
        return self.buffer.tile

    def check(self) -> str | None:
        if self.rows.axes + self.columns.axes != self.buffer.shared.axes:
            return f"its masks must each have one of the two axes of {self.buffer.type}"
        if not isinstance(self.pipeline.op, Pipeline) or not self.pipeline.op.gathers:
            return "its pipeline must be one that `gathers`"
        return super().check()


class CopyOut(Access, name="copy_out", effects=Effect.WRITE | STATE, level="tiles"):
    """Stores a tile with TMA, which drops positions outside the tensor.

    Each warp sends its own rows, a panel at a time, through its own slots of `staging`.
    """

    value: TileValue
    staging: SharedValue
    add: bool = False
    """Each element is added to the tensor's atomically, and does not replace it."""

    @property
    def tile(self) -> Tile:
        return self.value.tile


class StoreRows(Access, name="store_rows", effects=Effect.WRITE | STATE, level="tiles"):
    """Stores a matrix whose rows may lie anywhere. Its masks and indices are as for `copy_rows`.

    Each warp passes its own rows, a panel at a time, through its own slot of `staging`.
    """

    value: TileValue
    staging: SharedValue
    rows: MaskValue
    columns: MaskValue

    @property
    def tile(self) -> Tile:
        return Tile(self.value.dtype, self.value.axes)

    def check(self) -> str | None:
        if (*self.rows.axes, *self.columns.axes) not in (self.value.axes, self.value.axes[::-1]):
            return f"its masks must each have one of the two axes of {self.value.type}"
        return super().check()


class CopyOutSlot(Access, name="copy_out_slot", effects=Effect.WRITE | STATE, level="tiles"):
    """As `copy_out`, for a store role and from a slot. The slot may be released after it."""

    buffer: SharedValue
    add: bool = False

    @property
    def tile(self) -> Tile:
        return self.buffer.tile


RoleKind = Literal["load", "dependent", "compute", "store"]


class Role(Op, name="role", effects=STATE, level="tiles"):
    """The program of some of a block's warps. All but `compute` are one thread each.

    `dependent` loads what earlier loops of the launch write, and waits for them as `load` must not.
    """

    kind: RoleKind
    body: Block
    warps: int = 0
    """A load role that gathers has so many whole warps instead, over which its tiles are laid."""


class Roles(Op, name="roles", effects=STATE, level="tiles"):
    """Warp specialisation: its `role` ops run side by side, and meet only through pipelines."""

    body: Block

    @property
    def by_kind(self) -> dict[RoleKind, Block]:
        return {role.kind: role.body for role in self.body.ops if isinstance(role, Role)}

    def check(self) -> str | None:
        sound = len(self.by_kind) == len(self.body.ops) and "compute" in self.by_kind
        return None if sound else "it must hold only roles, each of another kind, and `compute`"


class NextTeam(Op, name="next_team", effects=STATE, level="tiles"):
    """A block that the next of the launch's teams runs, while the other teams skip it."""

    body: Block


class PingPong(Op, name="ping_pong", effects=STATE, level="tiles"):
    """Makes warpgroups, or teams, use the tensor cores one after the other. It changes no result.

    Each use lies between `take` and `pass`, and all of them between `open` and `close`.
    """

    action: Literal["open", "take", "pass", "close"]

    @property
    def waits_for(self) -> str:
        return "its turn at the tensor cores" if self.action in ("take", "close") else ""


class Await(Op, name="await", returns="many", effects=STATE):
    """Waits until at most `pending` groups of asynchronous multiplies are unfinished.

    It gives back `tiles`, which may then be read. At the tile level each dot is a group. At the
    thread level it is `wgmma.wait_group`.
    """

    tiles: tuple[TileValue, ...]
    pending: int = 0

    def check(self) -> str | None:
        same = [value.type for value in self.tiles] == [value.type for value in self.results]
        return None if same else "it must give back the types that it takes"


class Barrier(Op, name="barrier", effects=STATE):
    """Waits for the other threads of the scope, and orders their memory accesses.

    At the tile level a block's barrier takes in the warps that compute. At the thread level it
    is named barrier `number` (int32, 0 by default) and counts `threads` (all by default).
    """

    scope: Literal["warp", "block", "cluster"] = "block"
    number: ScalarValue | None = None
    threads: int = 0
    part: Literal["both", "arrive", "wait"] = "both"
    """`arrive` does not wait. Only a cluster's barrier has a separate `wait`."""
    relaxed: bool = False
    """A cluster's barrier that orders no memory accesses, and so costs no fence."""

    @property
    def waits_for(self) -> str:
        others = {"block": "the other warps", "cluster": "the cluster's other blocks"}
        return "" if self.part == "arrive" else others.get(self.scope, "")


class Fence(Op, name="fence", effects=STATE):
    """Orders this thread's earlier accesses before later ones of another kind.

    `proxy`: ordinary shared-memory accesses before those of TMA and wgmma.
    `global`: ordinary accesses to global memory, and those that it has acquired, before TMA's.
    `stores`: at the tile level, its TMA stores before anything, since it waits for their end.
    `mbarrier`: the initialisation of mbarriers before their use from the rest of the cluster.
    """

    kind: Literal["proxy", "global", "stores", "mbarrier"]
